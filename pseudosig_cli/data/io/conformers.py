"""Embedding records: a 3D geometry for each bond graph, computed on every core and cached by content."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from rdkit import Chem, rdBase

from pseudosig_cli.data.embedding.canonical import CanonicalForm, assign_stereochemistry, canonicalize_graph
from pseudosig_cli.data.embedding.force_fields import create_force_field, find_distortion
from pseudosig_cli.data.embedding.parents import extract_parent
from pseudosig_cli.data.embedding.protocols import FORCE_FIELD_PROTOCOL, MAX_REFINED_ATOMS, PROTOCOLS, resolve_protocol
from pseudosig_cli.data.embedding.relaxation import relax_with_xtb
from pseudosig_cli.data.embedding.resonance import select_resonance_form
from pseudosig_cli.data.embedding.search import find_conformer
from pseudosig_cli.data.io.electronic_state import CHARGE
from pseudosig_cli.data.io.readers.bond_graphs import RADICAL_ORIGIN, get_graph_declarations
from pseudosig_cli.data.io.records import DUMMY_ATOM_MESSAGE, InvalidRecord, Record
from pseudosig_cli.record_cache import RecordCache
from pseudosig_cli.tblite_loader import import_tblite
from pseudosig_cli.worker_pool import WorkerPool

CACHE = RecordCache("geometries-1")  # increment the number whenever a geometry changes
MAX_EMBEDDED_ATOMS = 500  # above this, one distance-geometry attempt takes minutes
RECORDS_PER_COMMIT = 64
# A cached record is a prefix, then float64 positions in canonical order or the message of InvalidRecord.
GEOMETRY_PREFIX = b"G"
ERROR_PREFIX = b"F"  # change it when more molecules can be embedded, so that cached failures are retried
CRASH_RECORD = ERROR_PREFIX + b"the process that embedded it crashed. Check free memory, or supply a 3D geometry"


@dataclass(frozen=True)
class _Request:
    record: Record
    numbers: list[int]  # the parent's own atoms in input order, then the added hydrogens
    input_indices: list[int]  # of the parent's own atoms
    form: CanonicalForm
    protocol: str  # the simplest one that gives this molecule the same geometry

    @property
    def key(self) -> bytes:
        content = f"{self.form.smiles} {self.protocol} {rdBase.rdkitVersion}"
        return hashlib.blake2b(content.encode(), digest_size=16).digest()


def embed_records(
    records: Sequence[Record], protocol: str | None = None, report_progress: Callable[[int], None] = lambda _: None
) -> None:
    """Compute each record's geometry from its `graph`, or set its `error_message`.

    `protocol` is a key of PROTOCOLS, or None for the default. `report_progress` receives the count of finished records.
    """
    protocol = resolve_protocol(protocol)
    if PROTOCOLS[protocol].xtb_step_count:
        import_tblite()
    geometries: dict[bytes, bytes] = {}  # empty while in progress
    groups = []
    # RDKit's log state is global, and concurrent embeddings switch its warnings back on.
    with rdBase.BlockLogs(), WorkerPool(is_thread_safe=False) as pool:
        for start in range(0, len(records), RECORDS_PER_COMMIT):
            group = records[start : start + RECORDS_PER_COMMIT]
            requests = [request for record in group if (request := _create_request(record, protocol))]
            new = {request.key: request for request in requests if request.key not in geometries}
            cached = CACHE.read_records(new)
            geometries |= {key: cached[key] if _is_intact(cached.get(key, b""), new[key]) else b"" for key in new}
            pending = {key: request for key, request in new.items() if not geometries[key]}
            calls = [(request.form.smiles, request.protocol) for request in pending.values()]
            seconds = [estimate_embedding_seconds(len(request.numbers)) for request in pending.values()]
            results = zip(pending, pool.map(compute_geometry, calls, seconds), strict=True)
            groups.append((start + len(group), requests, results))
        for finished_count, requests, results in groups:
            computed = dict(results)
            CACHE.write_records({key: geometry for key, geometry in computed.items() if geometry})
            geometries |= {key: geometry or CRASH_RECORD for key, geometry in computed.items()}
            for request in requests:
                _apply_geometry(request, geometries[request.key], protocol)
            report_progress(finished_count)


def estimate_embedding_seconds(atom_count: int) -> float:
    return max(0.03, 3e-5 * atom_count**2)


def compute_geometry(smiles: str, protocol_name: str) -> bytes:
    """Return the cache record of the canonical `smiles`."""
    protocol = PROTOCOLS[protocol_name]
    try:
        with _translate_rdkit_errors():
            molecule = find_conformer(smiles, protocol.conformer_count)
            positions = molecule.GetConformer().GetPositions()
            if protocol.xtb_step_count and (force_field := create_force_field(molecule)):
                charge = Chem.GetFormalCharge(molecule)
                relaxed = relax_with_xtb(
                    force_field, _get_numbers(molecule), positions, charge, protocol.xtb_step_count
                )
                molecule.GetConformer().SetPositions(relaxed)
                positions = positions if find_distortion(molecule) else relaxed
    except InvalidRecord as error:
        return ERROR_PREFIX + str(error).encode()
    return GEOMETRY_PREFIX + positions.astype("<f8").tobytes()


def _create_request(record: Record, protocol: str) -> _Request | None:
    """Consume `record.graph`. Return None, and set `record.error_message`, if it cannot be embedded."""
    graph = record.graph
    record.graph = None
    try:
        with _translate_rdkit_errors():
            assign_stereochemistry(graph)
            parent, input_indices, record.note = extract_parent(graph)
            numbers = _get_numbers(Chem.AddHs(parent))
            if len(numbers) > MAX_EMBEDDED_ATOMS:
                raise InvalidRecord(
                    f"it is over the limit of {MAX_EMBEDDED_ATOMS} atoms for --embed. Supply a 3D geometry"
                )
            if 0 in numbers:
                raise InvalidRecord(DUMMY_ATOM_MESSAGE)
            form = canonicalize_graph(select_resonance_form(parent))
    except InvalidRecord as error:
        record.error_message = str(error)
        return None
    if parent is not graph:  # a declaration that describes the whole salt no longer applies
        salt_charge = CHARGE, (Chem.GetFormalCharge(graph),)
        kept = [each for each in record.declarations if each[:2] != salt_charge and RADICAL_ORIGIN not in each.origin]
        record.declarations = (*get_graph_declarations(parent, "its parent molecule"), *kept)
    is_refined = len(numbers) <= MAX_REFINED_ATOMS
    return _Request(record, numbers, input_indices, form, protocol if is_refined else FORCE_FIELD_PROTOCOL)


def _is_intact(geometry: bytes, request: _Request) -> bool:
    has_all_atoms = len(geometry) == len(GEOMETRY_PREFIX) + 24 * len(request.numbers)
    return geometry.startswith(ERROR_PREFIX) or (geometry.startswith(GEOMETRY_PREFIX) and has_all_atoms)


def _apply_geometry(request: _Request, geometry: bytes, protocol: str) -> None:
    record = request.record
    if geometry.startswith(ERROR_PREFIX):
        record.error_message = geometry.removeprefix(ERROR_PREFIX).decode(errors="replace")
        return
    positions = request.form.restore_positions(np.frombuffer(geometry, "<f8", offset=1).reshape(-1, 3))
    record.replace_geometry(request.numbers, positions.ravel().tolist(), request.input_indices)
    record.error_message = ""
    record.embedded = record.has_all_hydrogens = True
    record.embedding_protocol = protocol


def _get_numbers(molecule: Any) -> list[int]:
    return [atom.GetAtomicNum() for atom in molecule.GetAtoms()]


@contextmanager
def _translate_rdkit_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:100]
        raise InvalidRecord(f"RDKit rejects its bonds ({cause}). Correct the structure") from error
