"""Named data sets and their caches."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from pseudosig_cli import events, filesystem
from pseudosig_cli.data.molecules import MoleculeSet

# Part of the cache key. Increment it when a reader change alters the content of a named set.
REVISION = 1


def _get_qm9_path() -> Path:
    from pseudosig_cli.data.datasets import qm9

    if tables := qm9.find_packaged_tables():
        return _get_or_build_cache("qm9", _fingerprint_files(tables), lambda: qm9.read_tables(tables))
    return _get_or_build_cache("qm9", repr([qm9.ARCHIVE, qm9.UNCHARACTERIZED]), qm9.download_molecules)


def _get_pc9_path() -> Path:
    from pseudosig_cli.data.datasets import pc9

    return _get_or_build_cache("pc9", repr(pc9.ARCHIVE), pc9.download_molecules)


def _get_qm9_sample_path() -> Path:
    return Path(__file__).with_name("qm9-sample.h5")


# Each function returns the path of the set's cache, and builds it on first use.
NAMED_SETS: dict[str, Callable[[], Path]] = {
    "qm9": _get_qm9_path,
    "pc9": _get_pc9_path,
    "qm9-sample": _get_qm9_sample_path,
}


def _fingerprint_files(paths: list[Path]) -> str:
    return repr([(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths])


def _get_or_build_cache(name: str, fingerprint: str, build: Callable[[], Iterable[MoleculeSet]]) -> Path:
    from pseudosig_cli.data import cache

    key = hashlib.sha256(f"{cache.FORMAT_VERSION} {REVISION} {fingerprint}".encode()).hexdigest()[:16]
    path = filesystem.get_cache_directory(allow_read_only=True) / f"{name}-{key}.h5"
    if not path.exists():
        from filelock import FileLock

        path = filesystem.get_cache_directory() / path.name
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():  # another process may have built it while holding the lock
                events.emit_event(events.MessageEvent(f"Preparing {name} once, in {path.parent}"))
                cache.write(path, map(_clear_source_units, build()))
    return path


def _clear_source_units(molecules: MoleculeSet) -> MoleculeSet:
    """Named sets are documented in eV, whatever unit their download has."""
    return replace(molecules, labels={name: replace(label, source_unit="") for name, label in molecules.labels.items()})
