"""The molecules that Python callers pass: SMILES strings, RDKit molecules and ASE `Atoms`."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ase import Atoms

from pseudosig_cli.data.io.readers import atoms
from pseudosig_cli.data.io.records import Record
from pseudosig_cli.errors import PseudosigError

ACCEPTED_TYPES = "a SMILES, an RDKit molecule, an ase.Atoms, or a nonempty list of them"


def create_records(molecules: Any, conditions: Mapping[str, Any]) -> list[Record]:
    """Return unlabeled records. Each of the `conditions`, one value or one per molecule, becomes a column."""
    items = list(molecules) if _is_collection(molecules) and not isinstance(molecules, Atoms) else [molecules]
    if not items:
        raise PseudosigError(f"There are no molecules to predict. Pass {ACCEPTED_TYPES}.")
    columns = {name: _format_condition(name, values, len(items)) for name, values in conditions.items()}
    overridden_titles = {name.casefold() for name in conditions}
    records = []
    for index, item in enumerate(items):
        record = _create_record(item, index)
        row = {
            title: cell for title, cell in (record.columns or {}).items() if title.casefold() not in overridden_titles
        }
        row |= {name: cells[index] for name, cells in columns.items()}
        records.append(replace(record, file=f"atoms[{index}]", fields=(), values=(), columns=row))
    return records


def _create_record(item: Any, index: int) -> Record:
    if isinstance(item, Atoms):
        return atoms.create_record(item, item.info, {})
    # Importing RDKit is slow, and ASE molecules do not need it.
    from rdkit import Chem

    from pseudosig_cli.data.io.readers import connection_tables, smiles

    if isinstance(item, str):
        return smiles.create_record(item.strip(), "")
    if isinstance(item, Chem.Mol):
        return connection_tables.convert_rdkit_molecule(item)
    if _is_missing(item):  # RDKit returns None for text that it cannot parse, and pandas uses NaN for empty cells
        return Record(error_message=f"it is {item}, not a molecule. Check its source", needs_embedding=True)
    raise PseudosigError(f"atoms[{index}] has the type {type(item).__name__}. Pass {ACCEPTED_TYPES}.")


def _format_condition(name: str, values: Any, molecule_count: int) -> list[str]:
    values = list(values) if _is_collection(values) else [values] * molecule_count
    if len(values) != molecule_count:
        raise PseudosigError(
            f"conditions[{name!r}] has {len(values):,} values for {molecule_count:,} molecule(s). "
            "Pass one value, or one for each molecule."
        )
    return ["" if _is_missing(value) else str(value) for value in values]


def _is_collection(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))
