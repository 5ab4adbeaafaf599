"""Conditions: input columns on which the label depends, such as the solvent, as feature blocks of the kernel model."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np

from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.data.io.number_parsing import MISSING_VALUES, normalize_numbers, parse_label_value
from pseudosig_cli.data.io.unit_parsing import convert_unit, split_title
from pseudosig_cli.data.molecules import MoleculeSet, TextArray, create_empty_texts
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.formatting import format_list

BLOCK_PREFIX = "condition_"
MAX_CATEGORY_COUNT = 500
MIN_PARSED_FRACTION = 0.5  # of the rows; with more numbers or solvents than this, the column has that kind


@dataclass(frozen=True)
class Condition:
    name: str
    kind: str  # number, solvent or category
    unit: str  # of a number
    categories: list[str]  # the training values; a solvent's is its SMILES, where known

    @classmethod
    def fit(cls, name: str, molecules: MoleculeSet, source: str) -> Self:
        """Infer the kind from the values of the labeled `molecules`, each of which must have a valid one."""
        from pseudosig_cli.data.solvents import find_solvent_smiles  # RDKit is slow to import

        columns = _find_columns(molecules, name, source)
        cells = _merge_cells(columns)
        if np.isfinite(_parse_numbers(cells)).mean() > MIN_PARSED_FRACTION:
            condition = cls(name, "number", columns[0][1], [])
        else:
            is_solvent = {cell: bool(find_solvent_smiles(cell)) for cell in set(cells)}
            kind = "solvent" if np.mean([is_solvent[cell] for cell in cells]) > MIN_PARSED_FRACTION else "category"
            condition = cls(name, kind, "", sorted(set(_normalize_categories(cells, kind)) - {""}))
        if len(condition.categories) > MAX_CATEGORY_COUNT:
            raise PseudosigError(
                f"{source}: the condition {name!r} has {len(condition.categories):,} distinct values, and the limit "
                f"is {MAX_CATEGORY_COUNT}. Merge rare values, or give a column of numbers."
            )
        reasons = condition.get_rejection_reasons(molecules)
        if len(indices := np.flatnonzero(reasons != "")):
            raise PseudosigError(
                f"{source}, {molecules.ids[indices[0]]}: {reasons[indices[0]]} ({len(indices):,} such row(s) in all). "
                f"Give every labelled row a {'number' if condition.kind == 'number' else 'value'}, or remove the row."
            )
        return condition

    def get_rejection_reasons(self, molecules: MoleculeSet) -> TextArray:
        """Return for each molecule why its value allows no prediction, or an empty string."""
        cells = _merge_cells(_find_columns(molecules, self.name, "The input"))
        template = "{} {!r} is not a number" if self.kind == "number" else "training never saw {} {!r}"
        is_valid = np.any([np.isfinite(block).all(1) for block in self.compute_blocks(molecules)], 0)
        reasons = create_empty_texts(len(molecules))
        for index in np.flatnonzero(~is_valid):
            reasons[index] = template.format(self.name, cells[index]) if cells[index] else f"no {self.name} is given"
        return reasons

    def compute_blocks(self, molecules: MoleculeSet) -> list[FloatArray]:
        """Return blocks [molecules, width]; NaN where the value is missing or unknown, as in a pool."""
        columns = _find_columns(molecules, self.name) or [(create_empty_texts(len(molecules)), "")]
        if self.kind == "number":
            values = np.array([self._convert_numbers(_parse_numbers(cells), unit) for cells, unit in columns])
            return [values[np.isfinite(values).argmax(0), np.arange(len(molecules)), None]]
        distinct_keys, key_indices = np.unique(
            _normalize_categories(_merge_cells(columns), self.kind), return_inverse=True
        )
        # Another RDKit version may have written other canonical SMILES.
        indicators = (distinct_keys[:, None] == _normalize_categories(self.categories, self.kind)).astype(float)
        indicators[~indicators.any(1)] = np.nan
        blocks = [indicators, _describe_solvents(distinct_keys)] if self.kind == "solvent" else [indicators]
        return [block[key_indices] for block in blocks]

    def _convert_numbers(self, values: FloatArray, unit: str) -> FloatArray:
        return convert_unit(values, unit, self.unit) if unit and self.unit and unit != self.unit else values


def compute_condition_blocks(conditions: Sequence[Condition], molecules: MoleculeSet) -> dict[str, FloatArray]:
    return {
        f"{BLOCK_PREFIX}{condition_index}_{block_index}": block
        for condition_index, condition in enumerate(conditions)
        for block_index, block in enumerate(condition.compute_blocks(molecules))
    }


def _find_columns(molecules: MoleculeSet, name: str, source: str | None = None) -> list[tuple[TextArray, str]]:
    """Return the cells and the unit of each column called `name`. With a `source` to name, there must be one."""
    key = split_title(name)[0].casefold()
    # Labels come first, because the text of the same field may lack the unit.
    columns = [(label.values.astype(str), title, label.unit) for title, label in molecules.labels.items()]
    columns += [(cells, *split_title(title)) for title, cells in molecules.columns.items()]
    matches = [(cells, unit) for cells, title, unit in columns if title.casefold() == key]
    if source and not matches:
        titles = format_list(dict.fromkeys(title for _, title, _ in columns)) or "none"
        raise PseudosigError(f"{source} has no column {name!r}, which is a condition. Its columns: {titles}. Add it.")
    return matches


def _merge_cells(columns: Sequence[tuple[TextArray, str]]) -> TextArray:
    """Return each row's first value. "none" is a value: it may be the name of a category."""
    rows = zip(*(cells for cells, _ in columns), strict=True)
    missing = MISSING_VALUES - {"none"}
    return np.array(
        [next((str(c).strip() for c in row if c.strip().lower() not in missing), "") for row in rows], object
    )


def _parse_numbers(cells: TextArray) -> FloatArray:
    values = np.full(len(cells), math.nan)
    for index, cell in enumerate(normalize_numbers([cell.strip() for cell in cells])):
        with suppress(ValueError):
            values[index] = parse_label_value(cell)
    return values


def _normalize_categories(cells: Sequence[str] | TextArray, kind: str) -> TextArray:
    from pseudosig_cli.data.solvents import find_solvent_smiles

    keys = {cell: (kind == "solvent" and find_solvent_smiles(cell)) or cell.casefold() for cell in set(cells)}
    return np.array([keys[cell] for cell in cells], object)


def _describe_solvents(keys: TextArray) -> FloatArray:
    from pseudosig_cli.data import solvents

    missing = np.full(solvents.DESCRIPTOR_COUNT, np.nan)
    smiles = map(solvents.find_solvent_smiles, keys)
    return np.array([solvents.compute_solvent_descriptors(each) if each else missing for each in smiles])
