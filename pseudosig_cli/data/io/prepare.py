"""`pseudosig prepare`: any sources into one cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pseudosig_cli import events, filesystem
from pseudosig_cli.data import cache
from pseudosig_cli.data.io.electronic_state import MAX_STATE_VALUE
from pseudosig_cli.data.io.label_requests import LabelRequest, format_label_option
from pseudosig_cli.data.io.label_table import LabelTable
from pseudosig_cli.data.io.labels import LabelCollector
from pseudosig_cli.data.io.loader import MoleculeLoader
from pseudosig_cli.data.io.records import Record
from pseudosig_cli.data.io.sources import CACHE_SUFFIXES, is_cache, locate_source
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.formatting import format_list


@dataclass(frozen=True)
class PrepareSummary:
    """The result of `prepare`. `records` always equals `molecules` plus the length of `skipped`."""

    output: Path
    records: int
    molecules: int
    atoms: int
    embedded: int
    charge_counts: dict[str, int]  # molecules per value
    multiplicity_counts: dict[str, int]
    labels: dict[str, cache.StoredLabel]
    atom_labels: dict[str, cache.StoredLabel]
    unstored: dict[str, str]  # numeric fields left out, and the option that would store each
    skipped: list[str]  # invalid records, each with its cause
    ignored: list[str]  # files in directories and archives that hold no molecules
    unused_ids: list[str]  # rows of `labels_from` that matched no molecule


def prepare(
    sources: str | Path | Sequence[str | Path],
    output: str | Path,
    *,
    labels: Sequence[str] = (),
    labels_from: str | Path | None = None,
    charge: int | None = None,
    multiplicity: int | None = None,
    embed: bool = False,
    embedding_protocol: str | None = None,
    skip_invalid: bool = False,
    overwrite: bool = False,
) -> PrepareSummary:
    """Read, validate and store molecules. `labels` are NAME[=KEY][:UNIT], as on the command line."""
    output = Path(output)
    sources = [sources] if isinstance(sources, str | Path) else sources
    _check_options(sources, output, charge, multiplicity)
    requests = [LabelRequest.parse(text) for text in labels]
    paths = [locate_source(source) for source in sources]
    extended_caches = [path for path in paths if is_cache(path) and filesystem.is_same_file(path, output)]
    other_inputs = [path for path in (*paths, labels_from) if path not in extended_caches]
    filesystem.check_inputs_preserved(output, other_inputs, unread_suffixes=CACHE_SUFFIXES)

    def read_records() -> Iterator[Record]:
        for path in paths:
            yield from MoleculeLoader().read_records(path)

    table = LabelTable(Path(labels_from), [request.key for request in requests], read_records) if labels_from else None
    loader = MoleculeLoader(
        requests,
        table,
        charge=charge,
        multiplicity=multiplicity,
        embed=embed or bool(embedding_protocol),
        embedding_protocol=embedding_protocol,
        skip_invalid=skip_invalid,
    )
    loader.labels.keep_cached_labels = bool(table or extended_caches)
    loader.keep_label_columns = False
    embedded_count = 0
    with cache.open_writer(output, overwrite=overwrite) as writer:
        for chunk in loader.load_sources(paths):
            writer.append(chunk)
            embedded_count += int(chunk.embedded.sum())
            detail = f"{loader.record_count:,} molecules"
            events.emit_event(events.ProgressEvent("Reading", loader.record_count, None, detail))
        unused_ids = table.finish() if table else []
        loader.labels.check_requests()
        if table:
            _check_table_used(table, loader.labels)
        for path in extended_caches:
            _check_cache_preserved(path, loader.skipped_records)
    description = cache.describe(output)
    return PrepareSummary(
        output=output,
        records=loader.record_count,
        molecules=writer.molecule_count,
        atoms=writer.atom_count,
        embedded=embedded_count,
        charge_counts=description["charge_counts"],
        multiplicity_counts=description["multiplicity_counts"],
        labels=writer.labels.statistics,
        atom_labels=writer.atom_labels.statistics,
        unstored={
            key: format_label_option(key).replace(":UNIT", "" if unit else ":UNIT")
            for key, unit in loader.labels.unstored.items()
        },
        skipped=loader.skipped_records,
        ignored=loader.ignored_files,
        unused_ids=unused_ids,
    )


def _check_options(sources: Sequence[str | Path], output: Path, charge: int | None, multiplicity: int | None) -> None:
    if not sources:
        raise PseudosigError("There is nothing to prepare. Give a file, a directory, an archive or a named set.")
    if output.suffix.lower() not in CACHE_SUFFIXES or output.is_dir():
        raise PseudosigError(f"{output}: a cache is a file whose name ends in .h5. Choose such a name.")
    if charge is not None and abs(charge) > MAX_STATE_VALUE:
        raise PseudosigError(f"--charge {charge} is out of range. Give the molecule's net charge.")
    if multiplicity is not None and not 1 <= multiplicity <= MAX_STATE_VALUE:
        raise PseudosigError(f"--multiplicity {multiplicity} is out of range. Give 2S + 1, which is 1 for a singlet.")


def _check_table_used(table: LabelTable, collector: LabelCollector) -> None:
    """Raise if the table supplied no label, unless it holds nothing but charges and spins."""
    keys = list(dict.fromkeys(field.key for field in table.fields))
    numeric_keys = [key for key in keys if key in collector.found_keys]
    if any(field.origin in collector.stored_origins for field in table.fields):
        return
    if table.has_state_columns and not numeric_keys:
        return
    are_predictions = any(key in collector.predicted_keys for key in keys)
    raise PseudosigError(
        f"{table.path}: none of its columns ({format_list(keys)}) would be stored. "
        + ("It holds predictions, which are not labels. To store them anyway, name" if are_predictions else "Name")
        + f" a column and its unit, as in {format_label_option(next(iter(numeric_keys + keys), 'COLUMN'))}."
    )


def _check_cache_preserved(path: Path, skipped_records: list[str]) -> None:
    """Raise if the cache at `path` has content that the output, which replaces it, lacks."""
    losses = [record.rstrip(".") for record in skipped_records if record.startswith(f"{path}, ")]
    description = cache.describe(path)
    if any(label.get("predicted") for key in ("labels", "atom_labels") for label in description[key].values()):
        losses.append("its predictions")
    if losses:
        raise PseudosigError(
            f"The output would overwrite the input {path} and lose {losses[0]}. Choose another output."
        )
