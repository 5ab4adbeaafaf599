"""From files to validated molecules: each record is returned in order, refused, or listed as skipped."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from pseudosig_cli import events
from pseudosig_cli.data.chemistry import MAX_ATOMIC_NUMBER
from pseudosig_cli.data.io import archives, limits, readers
from pseudosig_cli.data.io.electronic_state import CHARGE, MULTIPLICITY, Declaration, StateError, resolve_state
from pseudosig_cli.data.io.geometry_validation import find_geometry_errors
from pseudosig_cli.data.io.label_requests import LabelRequest
from pseudosig_cli.data.io.labels import LabelCollector
from pseudosig_cli.data.io.readers.sidecar_files import OrcaOutputs, Pc9SpinList, StateFiles
from pseudosig_cli.data.io.records import DUMMY_ATOM_MESSAGE, MISSING_SMILES_MESSAGE, UNIT_SUFFIX, InvalidRecord, Record
from pseudosig_cli.data.molecules import MoleculeSet, TextArray, compute_offsets, concatenate_molecules
from pseudosig_cli.errors import PseudosigError

if TYPE_CHECKING:
    from pseudosig_cli.data.io.label_table import LabelTable

DEFAULT_CHUNK_SIZE = 4096  # molecules
MAX_CHUNK_ATOMS = 2**18
VALID_ATOMIC_NUMBERS = frozenset(range(1, MAX_ATOMIC_NUMBER + 1))
FORMAT_NAMES = "xyz, extxyz, SDF, MOL, mol2, PDB, npz, ASE .db or .traj, SMILES, or a Gaussian or ORCA output"

# What happens to a SMILES or a drawing that fails. "skip" lists one that is missing or cannot be embedded in
# `skipped_records`, and refuses invalid text. "keep" turns each into a molecule with no atoms and the reason as note.
FailurePolicy = Literal["skip", "keep"]


class MoleculeLoader:
    """One pass over a list of sources. `charge` and `multiplicity` are declarations for every record.

    With `on_failure`, SMILES and drawings are embedded. `embed` also replaces geometries that lack hydrogens.
    """

    def __init__(
        self,
        labels: Sequence[LabelRequest] = (),
        table: "LabelTable | None" = None,
        *,
        charge: int | None = None,
        multiplicity: int | None = None,
        embed: bool = False,
        embedding_protocol: str | None = None,
        skip_invalid: bool = False,
        on_failure: FailurePolicy | None = None,
        only: Iterable[str | None] | None = None,
    ) -> None:
        self._table = table
        self._option_declarations = tuple(
            Declaration(quantity, (value,), f"--{quantity}")
            for quantity, value in ((CHARGE, charge), (MULTIPLICITY, multiplicity))
            if value is not None
        )
        self._embed = embed
        self._embedding_protocol = embedding_protocol
        self._on_failure = on_failure
        self._skip_invalid = skip_invalid
        self.labels = LabelCollector(labels, only)
        self.keep_label_columns = True  # also keep as text the fields that become labels
        self.record_count = 0
        self.skipped_records: list[str] = []  # the location and error message of each invalid record
        self.ignored_files: list[str] = []  # files in directories and archives that hold no molecules

    def load_sources(self, sources: Sequence[Path], size: int = DEFAULT_CHUNK_SIZE) -> Iterator[MoleculeSet]:
        return self.load_records(chain.from_iterable(map(self.read_records, sources)), size)

    def load_records(self, records: Iterable[Record], size: int = DEFAULT_CHUNK_SIZE) -> Iterator[MoleculeSet]:
        for batch in self._batch_records(records, size):
            self.record_count += len(batch)
            if molecules := self._load_batch(batch):
                yield molecules
        if self.record_count == len(self.skipped_records):
            raise PseudosigError(
                f"None of the {self.record_count:,} records is valid. The first: {self.skipped_records[0]}"
            )

    def read_records(self, source: Path) -> Iterator[Record]:
        state_files = StateFiles()
        with archives.translate_archive_errors(source):
            yield from state_files.add_declarations(self._read_entries(source, state_files))

    def _read_entries(self, source: Path, state_files: StateFiles) -> Iterator[Record]:
        spin_list = Pc9SpinList()
        orca_outputs = OrcaOutputs()
        has_records = False
        for entry in archives.iter_entries(source):
            if spin_list.consume_entry(entry) or state_files.consume_entry(entry):
                continue
            if not orca_outputs.is_superseded(entry) and (reader := readers.get_reader(entry)):
                if reader.__name__ == "read_orca":
                    orca_outputs.add_output(entry)
                has_records = True
                for record in _read_entry(reader, entry):
                    spin_list.add_declarations(record)
                    yield record
            elif entry.is_member:
                self.ignored_files.append(entry.name)
            else:
                raise PseudosigError(f"{source}: the format is not recognized. Use {FORMAT_NAMES}.")
        if not has_records:
            raise PseudosigError(f"{source} holds no molecules. Use {FORMAT_NAMES}.")

    def _batch_records(self, records: Iterable[Record], size: int) -> Iterator[list[Record]]:
        batch = []
        atom_count = 0
        for record in records:
            batch.append(record)
            atom_count += len(record.numbers)
            has_fatal_error = record.error_message and not (
                self._should_skip(record) or self._should_embed(record) or self._should_keep(record)
            )
            if len(batch) == size or atom_count > MAX_CHUNK_ATOMS or has_fatal_error:
                yield batch
                batch = []
                atom_count = 0
        if batch:
            yield batch

    def _should_embed(self, record: Record) -> bool:
        return record.graph is not None and (self._embed or bool(self._on_failure and record.needs_embedding))

    def _should_skip(self, record: Record) -> bool:
        """A row without a SMILES is a footnote, a subheading or a compound of unknown structure, not a typing error."""
        return self._skip_invalid or (self._on_failure == "skip" and record.error_message == MISSING_SMILES_MESSAGE)

    def _should_keep(self, record: Record) -> bool:
        return self._on_failure == "keep" and record.needs_embedding

    def _load_batch(self, batch: list[Record]) -> MoleculeSet | None:
        if self._embed or self._on_failure:
            batch = self._embed_graphs(batch)
        for record in batch:
            record.error_message = record.error_message or _check_atoms(record)
            if self._table and record.id:
                self._table.attach(record)
        candidates = [record for record in batch if not record.error_message]
        parts = []
        if candidates:
            labels, atom_labels = self.labels.collect(candidates)
            molecules = replace(self._validate_records(candidates), labels=labels, atom_labels=atom_labels)
            molecules = replace(molecules, columns=self._collect_columns(candidates), notes=_collect_notes(candidates))
            valid_indices = np.flatnonzero([not record.error_message for record in candidates])
            parts = [molecules.take(valid_indices) if len(valid_indices) < len(candidates) else molecules]
        for record in batch:
            if record.error_message and not self._should_keep(record):
                self._report_error(record)
        if failures := [record for record in batch if record.error_message and self._should_keep(record)]:
            failures = [replace(each, numbers=(), coordinates=(), note=each.error_message) for each in failures]
            columns = self._collect_columns(failures)
            parts.append(replace(_build_molecules(failures), columns=columns, notes=_collect_notes(failures)))
            batch_indices = np.argsort([bool(record.error_message) for record in batch], kind="stable")
            return concatenate_molecules(parts).take(np.argsort(batch_indices))
        return parts[0] if parts else None

    def _collect_columns(self, records: Sequence[Record]) -> dict[str, TextArray]:
        rows = [record.columns or {} for record in records]
        stored_keys = () if self.keep_label_columns else self.labels.stored_keys
        return {
            title: np.array([str(row.get(title, "")) for row in rows], dtype=object)
            for title in dict.fromkeys(chain.from_iterable(rows))
            if title not in stored_keys and title.removesuffix(UNIT_SUFFIX) not in stored_keys
        }

    def _report_error(self, record: Record) -> None:
        message = f"{record.source_location}: {record.error_message}."
        if self._should_skip(record):
            self.skipped_records.append(message)
        elif record.graph and "--embed" in message:
            raise PseudosigError(message)
        else:
            options = "--embed --skip-invalid" if record.needs_embedding else "--skip-invalid"
            raise PseudosigError(f"{message} `pseudosig prepare {options}` omits such records.")

    def _embed_graphs(self, batch: list[Record]) -> list[Record]:
        """Return `batch` without the records that the policy "skip" omits."""
        # A record with z = 0 is an undeclared drawing or a real planar molecule; only the former is embedded.
        if planar := [each for each in batch if each.graph and not (each.error_message or _check_atoms(each))]:
            all_true = np.ones(len(planar), dtype=bool)
            for index, message in find_geometry_errors(_build_molecules(planar), all_true, all_true).items():
                planar[index].error_message = message
                planar[index].needs_embedding = True
        pending = [record for record in batch if record.error_message and self._should_embed(record)]
        if not pending:
            return batch
        from pseudosig_cli.data.io import conformers

        def report_progress(count: int) -> None:
            events.emit_event(events.ProgressEvent("Embedding", self.record_count - len(pending) + count, None))

        conformers.embed_records(pending, self._embedding_protocol, report_progress)
        failures = {id(record): record for record in pending if record.error_message and self._on_failure == "skip"}
        self.skipped_records += [f"{each.source_location}: {each.error_message}." for each in failures.values()]
        return [record for record in batch if id(record) not in failures]

    def _validate_records(self, records: list[Record]) -> MoleculeSet:
        """Return `records` as one set, and set `error_message` where the geometry or the state is invalid."""
        molecules = _build_molecules(records)
        proton_counts = np.add.reduceat(molecules.numbers, molecules.offsets[:-1], dtype=np.int64)
        has_declared_state = np.array([bool(record.declarations or self._option_declarations) for record in records])
        errors = {}
        # The other records are neutral singlets.
        for index in np.flatnonzero(has_declared_state | (proton_counts % 2 == 1)).tolist():
            declarations = records[index].declarations + self._option_declarations
            try:
                state = resolve_state(declarations, int(proton_counts[index]))
                molecules.charge[index], molecules.multiplicity[index] = state
            except StateError as error:
                errors[index] = str(error)
        has_all_hydrogens = np.array([record.has_all_hydrogens for record in records])
        # A geometry error takes precedence, because missing hydrogens also cause an odd electron count.
        errors |= find_geometry_errors(molecules, has_all_hydrogens, has_declared_state)
        for index, message in errors.items():
            records[index].error_message = message
        return molecules


def _build_molecules(records: list[Record]) -> MoleculeSet:
    """Pack `records` into a set of unlabeled neutral singlets."""
    numbers = bytearray()
    coordinates = bytearray()
    for record in records:  # packing whole lists is faster than np.fromiter
        numbers.extend(record.numbers)
        coordinates += struct.pack(f"{len(record.coordinates)}d", *record.coordinates)
    protocols = [record.embedding_protocol for record in records]
    return MoleculeSet(
        numbers=np.frombuffer(numbers, np.uint8),
        positions=np.frombuffer(coordinates, np.float64).reshape(-1, 3),
        offsets=compute_offsets(np.array([len(record.numbers) for record in records])),
        ids=np.array([record.id for record in records], dtype=object),
        charge=np.zeros(len(records), np.int16),
        multiplicity=np.ones(len(records), np.int16),
        embedded=np.array([record.embedded for record in records], dtype=bool),
        embedding_protocols=np.array(protocols, dtype=object) if any(protocols) else None,
    )


def _collect_notes(records: Sequence[Record]) -> TextArray | None:
    notes = [record.note for record in records]
    return np.array(notes, dtype=object) if any(notes) else None


def _read_entry(reader: readers.Reader, entry: archives.Entry) -> Iterator[Record]:
    """Yield the entry's records with their location and id. The default id is the file name and record number."""
    records = _read_until_error(reader, entry)
    record = next(records, None)
    if record is None:
        yield Record(file=entry.name, error_message="it holds no molecules. Check the file")
    record_number = 1
    while record is not None:
        next_record = next(records, None)
        record.file = entry.name
        record.record_number = record_number
        if not record.id and (record.numbers or record.graph):
            is_only_record = record_number == 1 and next_record is None
            record.id = entry.stem if is_only_record else record.title or f"{entry.stem}:{record_number}"
        yield record
        record = next_record
        record_number += 1


def _read_until_error(reader: readers.Reader, entry: archives.Entry) -> Iterator[Record]:
    try:
        yield from reader(entry)
    except InvalidRecord as error:
        yield Record(error_message=str(error))


def _check_atoms(record: Record) -> str:
    """Return an error message, or an empty string."""
    if not record.numbers:
        return "it has no atoms. Remove it"
    if len(record.numbers) > limits.MAX_ATOM_COUNT:
        return limits.TOO_MANY_ATOMS
    if not VALID_ATOMIC_NUMBERS.issuperset(record.numbers):
        return DUMMY_ATOM_MESSAGE
    return ""
