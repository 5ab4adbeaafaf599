"""The rows of a target: the molecules or the atoms, each of which has one value of it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from pseudosig_cli.array_types import BoolArray, FloatArray, IndexArray
from pseudosig_cli.data.chemistry import SYMBOLS
from pseudosig_cli.data.molecules import MoleculeSet, compute_offsets, expand_ranges

Scope = Literal["molecule", "atom"]


@dataclass(frozen=True)
class Rows:
    """Some of the molecules, or some of the atoms, of a set."""

    molecules: MoleculeSet
    scope: Scope
    indices: IndexArray  # of molecules or of atoms

    @classmethod
    def select_all(cls, molecules: MoleculeSet, scope: Scope) -> Self:
        return cls(molecules, scope, np.arange(count_rows(molecules.sizes, scope).sum()))

    @classmethod
    def select_labeled(cls, molecules: MoleculeSet, name: str) -> Self:
        scope: Scope = "molecule" if name in molecules.labels else "atom"
        return cls(molecules, scope, np.flatnonzero(np.isfinite(molecules.all_labels[name].values)))

    def __len__(self) -> int:
        return len(self.indices)

    @cached_property
    def molecule_indices(self) -> IndexArray:
        return self.molecules.molecule_indices[self.indices] if self.scope == "atom" else self.indices

    @property
    def atom_numbers(self) -> NDArray[np.uint8]:
        """The atomic numbers, for scope "atom"."""
        return self.molecules.numbers[self.indices]

    @cached_property
    def atom_indices(self) -> IndexArray:
        """The index of each atom within its molecule, for scope "atom"."""
        return self.indices - self.molecules.offsets[self.molecule_indices]

    def get_labels(self, name: str) -> FloatArray:
        return self.molecules.all_labels[name].values[self.indices]

    def format_name(self, index: int) -> str:
        name = str(self.molecules.ids[self.molecule_indices[index]])
        if self.scope == "molecule":
            return name
        return f"{name}, atom {self.atom_indices[index]} ({SYMBOLS[self.atom_numbers[index]]})"

    def take(self, selection: IndexArray | BoolArray) -> Self:
        return replace(self, indices=self.indices[selection])

    def scatter(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return `values` [these rows] for all rows of the set. The others are NaN, or false in a mask."""
        fill_value = False if values.dtype == bool else np.nan
        result = np.full(count_rows(self.molecules.sizes, self.scope).sum(), fill_value, values.dtype)
        result[self.indices] = values
        return result


def count_rows(atom_counts: IndexArray, scope: Scope) -> IndexArray:
    """Return the row count of each molecule."""
    return atom_counts if scope == "atom" else np.ones_like(atom_counts)


def get_row_indices(atom_counts: IndexArray, scope: Scope, indices: IndexArray) -> IndexArray:
    """Return the rows of the molecules at `indices`, in that order, in a set whose molecules have `atom_counts`."""
    return expand_ranges(compute_offsets(atom_counts)[indices], atom_counts[indices]) if scope == "atom" else indices
