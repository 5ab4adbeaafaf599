"""ASE's `Atoms` as a record. This is separate from ASE's file readers, which take half a second to import."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from ase import Atoms

from pseudosig_cli.data.io import limits
from pseudosig_cli.data.io.electronic_state import is_state_key
from pseudosig_cli.data.io.records import ATOM_ARRAY_NAMES, PERIODIC_MESSAGE, Record


def create_record(atoms: Atoms, properties: Mapping[str, Any], units: Mapping[str, str]) -> Record:
    """`units` holds the unit of each of the `properties` for which the file defines one."""
    if any(atoms.pbc.tolist()):
        return Record(error_message=PERIODIC_MESSAGE)
    if len(atoms) > limits.MAX_ATOM_COUNT:
        return Record(error_message=limits.TOO_MANY_ATOMS)
    record = Record(atoms.numbers.tolist(), atoms.positions.ravel().tolist())
    scalars = _select_scalars(properties)
    results = getattr(atoms.calc, "results", {})
    if "energy" in results:
        scalars["energy"] = results["energy"]
        units = {**units, "energy": "eV"}
    if scalars:
        record.parse_properties(scalars, units)
    if atoms.calc is not None:
        for key, value in _select_scalars({**(getattr(atoms.calc, "parameters", None) or {}), **results}).items():
            if is_state_key(key):
                record.declare_state(key, value, f"the calculator's '{key}'")
    arrays = {**atoms.arrays, **results}
    record.parse_atom_arrays(
        {name: list(arrays[name]) for name in ATOM_ARRAY_NAMES if name in arrays and np.ndim(arrays[name]) == 1},
    )
    for name, values in arrays.items():
        # A calculator's other results, such as the dipole of three atoms, can have this shape by chance.
        is_per_atom = name in atoms.arrays or name in ATOM_ARRAY_NAMES
        if is_per_atom and np.shape(values) == (len(atoms),) and np.asarray(values).dtype.kind == "f":
            record.add_atom_field(name, list(values), units.get(name, ""))
    return record


def _select_scalars(properties: Mapping[str, Any]) -> dict[str, Any]:
    return {key: np.asarray(value).item() for key, value in properties.items() if _is_scalar(value)}


def _is_scalar(value: Any) -> bool:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return isinstance(value, str | int | float | np.generic) or (isinstance(value, np.ndarray) and value.size == 1)
