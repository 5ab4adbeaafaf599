"""Any DATA argument as molecules: a cache, a molecule file, a directory, an archive or a named set."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from pseudosig_cli import events
from pseudosig_cli.data.datasets import NAMED_SETS
from pseudosig_cli.data.io.loader import DEFAULT_CHUNK_SIZE, MoleculeLoader
from pseudosig_cli.data.molecules import MoleculeSet, concatenate_molecules
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.formatting import format_ignored_files

CACHE_SUFFIXES = (".h5", ".hdf5")
MAX_SKIPPED_FRACTION = 0.2  # above it, the molecules that can be embedded no longer represent the source
MAX_LISTED_RECORDS = 10

_memoized_parser: ContextVar[Callable[..., Any] | None] = ContextVar("memoized_parser", default=None)


def locate_source(source: str | Path) -> Path:
    """Return the path of `source`. A named set takes precedence over a file of that name; `./qm9` selects the file."""
    if isinstance(source, str) and source in NAMED_SETS:
        return NAMED_SETS[source]()
    path = Path(source).expanduser()
    if source and path.exists():
        return path
    if str(source) in NAMED_SETS:
        return NAMED_SETS[str(source)]()
    raise PseudosigError(f"{source}: no such file or directory. Pass a path or a named set: {', '.join(NAMED_SETS)}.")


def load_molecules(
    source: str | Path,
    labels: Collection[str | None] | None = None,
    *,
    keep_failures: bool = False,
    protocol: str | None = None,
) -> MoleculeSet:
    """Return all molecules in order, with the labels whose unit the source defines, or at least `labels`.

    SMILES and drawings are embedded by `protocol`. Those that cannot be are skipped with a message, and an invalid
    SMILES is an error. With `keep_failures`, either becomes a molecule with no atoms, whose note gives the reason.
    """
    path = locate_source(source)
    if is_cache(path):
        from pseudosig_cli.data import cache

        return cache.read(path).unify_label_names(labels or ())
    if not (parse := _memoized_parser.get()):
        return _parse_files(path, labels, keep_failures, protocol)
    molecules, messages = parse(path, None if labels is None else tuple(labels), keep_failures, protocol)
    for message in messages:
        events.emit_event(message)
    return molecules


@contextmanager
def reuse_parsed_files() -> Iterator[None]:
    """Inside the block, a repeated `load_molecules` returns the first result and repeats its messages."""

    @functools.cache
    def parse(*arguments: Any) -> tuple[MoleculeSet, list[events.MessageEvent]]:
        messages: list[events.MessageEvent] = []
        with events.redirect_messages(messages.append):
            return _parse_files(*arguments), messages

    token = _memoized_parser.set(parse)
    try:
        yield
    finally:
        _memoized_parser.reset(token)


def _parse_files(
    path: Path, labels: Collection[str | None] | None, keep_failures: bool, protocol: str | None
) -> MoleculeSet:
    return concatenate_molecules(
        list(stream_molecules(path, labels=labels, keep_failures=keep_failures, protocol=protocol))
    )


def stream_molecules(
    source: str | Path,
    size: int = DEFAULT_CHUNK_SIZE,
    labels: Collection[str | None] | None = None,
    *,
    keep_failures: bool = False,
    protocol: str | None = None,
) -> Iterator[MoleculeSet]:
    """Yield the molecules of `load_molecules` in chunks of at most `size`. A chunk omits labels that it lacks."""
    path = locate_source(source)
    if is_cache(path):
        from pseudosig_cli.data import cache

        return (chunk.unify_label_names(labels or ()) for chunk in cache.read_chunks(path, size))
    loader = MoleculeLoader(only=labels, on_failure="keep" if keep_failures else "skip", embedding_protocol=protocol)
    return _stream_files(loader, path, size)


def convert_molecules(
    molecules: Any, conditions: Mapping[str, Any] | None = None, protocol: str | None = None
) -> MoleculeSet:
    """Validate SMILES, RDKit molecules or ASE `Atoms`, one or a list, as `load_molecules` does with `keep_failures`.

    Each of the `conditions` is one value, or one per molecule, and becomes a column.
    """
    from pseudosig_cli.data.io.readers.objects import create_records

    loader = MoleculeLoader(on_failure="keep", embedding_protocol=protocol)
    return concatenate_molecules(list(loader.load_records(create_records(molecules, conditions or {}))))


def _stream_files(loader: MoleculeLoader, path: Path, size: int) -> Iterator[MoleculeSet]:
    yield from loader.load_sources([path], size)
    if loader.ignored_files:
        events.emit_event(events.MessageEvent(format_ignored_files(loader.ignored_files)))
    if not (skipped := loader.skipped_records):
        return
    summary = f"{len(skipped):,} of the {loader.record_count:,} molecules of {path} cannot be embedded"
    if len(skipped) > max(1, MAX_SKIPPED_FRACTION * loader.record_count):
        raise PseudosigError(
            f"{summary}. The first: {skipped[0]} `pseudosig prepare --embed --skip-invalid` lists them and stores "
            "the others."
        )
    for message in skipped[:MAX_LISTED_RECORDS]:
        events.emit_event(events.MessageEvent(f"Skipped {message}"))
    events.emit_event(events.MessageEvent(f"{summary}, and were skipped."))


def is_cache(path: Path) -> bool:
    return path.suffix.lower() in CACHE_SUFFIXES and path.is_file()
