"""Cached xTB results, keyed by method and molecule content."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.data.molecules import MoleculeSet
from pseudosig_cli.proxy import xtb
from pseudosig_cli.record_cache import RecordCache

CACHE = RecordCache(f"xtb-{xtb.VERSION}")


def compute_key(molecules: MoleculeSet, method: str, index: int) -> bytes:
    atoms = molecules.get_atom_slice(index)
    parts = molecules.numbers[atoms], molecules.positions[atoms], molecules.charge[index], molecules.multiplicity[index]
    # Version 0.3.0 stored results for lanthanides with the wrong valence spin, under keys without this suffix.
    suffix = b"4f" if xtb.count_core_unpaired_electrons(molecules.numbers[atoms]) else b""
    content = b"".join(part.tobytes() for part in parts) + suffix
    return hashlib.blake2b(content, digest_size=16, person=method.encode()).digest()


def get_calculation_arguments(molecules: MoleculeSet, method: str, index: int) -> tuple[Any, ...]:
    """Return the arguments of `xtb.run_calculation`."""
    atoms = molecules.get_atom_slice(index)
    state = int(molecules.charge[index]), int(molecules.multiplicity[index])
    return method, molecules.numbers[atoms], molecules.positions[atoms], *state


def compute_record(*arguments: Any) -> bytes:
    """Run xTB. The record holds float64 molecule values, then float16 atom values; it is empty if xTB failed."""
    values = xtb.run_calculation(*arguments)
    return values[0].astype("<f8").tobytes() + values[1].astype("<f2").tobytes() if values else b""


def decode_record(record: bytes) -> tuple[FloatArray, NDArray[np.float16]]:
    values = np.frombuffer(record, "<f8", len(xtb.MOLECULE_COLUMNS))
    return values, np.frombuffer(record, "<f2", offset=values.nbytes).reshape(-1, len(xtb.ATOM_COLUMNS))


def read_records(atom_counts: dict[bytes, int]) -> dict[bytes, bytes]:
    """Return the stored records of the keys of `atom_counts`, except those whose length shows corruption."""
    return {
        key: record
        for key, record in CACHE.read_records(atom_counts).items()
        if len(record) in (0, 8 * len(xtb.MOLECULE_COLUMNS) + 2 * len(xtb.ATOM_COLUMNS) * atom_counts[key])
    }
