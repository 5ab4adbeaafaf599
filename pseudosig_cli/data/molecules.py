"""A set of molecules as flat arrays."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pseudosig_cli.array_types import BoolArray, FloatArray, IndexArray
from pseudosig_cli.data.chemistry import MAX_ATOMIC_NUMBER
from pseudosig_cli.data.embedding.protocols import FORCE_FIELD_PROTOCOL, MAX_REFINED_ATOMS

TextArray = NDArray[np.object_]  # of str


@dataclass(frozen=True)
class Label:
    values: FloatArray  # [molecules], or [atoms] in `atom_labels`; NaN where missing; energies in eV
    unit: str
    level: str = ""  # level of theory, where known
    is_predicted: bool = False  # written by `pseudolabel`
    source_unit: str = ""  # the unit of the input, such as kcal/mol, if `values` were converted from it


@dataclass(frozen=True)
class MoleculeSet:
    numbers: NDArray[np.uint8]  # [atoms], atomic numbers
    positions: FloatArray  # [atoms, 3], Å
    offsets: NDArray[np.int64]  # [molecules + 1]; molecule m owns atoms offsets[m]:offsets[m + 1]
    ids: TextArray  # [molecules]
    charge: NDArray[np.int16]  # [molecules]
    multiplicity: NDArray[np.int16]  # [molecules], 2S + 1
    embedded: BoolArray  # [molecules]; the geometry came from `prepare --embed`
    labels: Mapping[str, Label] = field(default_factory=dict)
    atom_labels: Mapping[str, Label] = field(default_factory=dict)
    # [molecules] each: the input's fields as written, by title; "" where absent. A cache omits those stored as labels.
    columns: Mapping[str, TextArray] = field(default_factory=dict)
    notes: TextArray | None = None  # [molecules]; how the molecule differs from its input. Read with `get_notes`
    embedding_protocols: TextArray | None = None  # [molecules]. Read with `get_embedding_protocols`

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    @property
    def heavy_atom_counts(self) -> FloatArray:
        """At least 1, so that it has a logarithm."""
        return np.maximum(self.sizes - self.composition[:, 1], 1.0)

    @property
    def molecule_indices(self) -> IndexArray:
        """[atoms]: the molecule index of each atom."""
        return np.repeat(np.arange(len(self)), self.sizes)

    @cached_property
    def composition(self) -> NDArray[np.uint16]:
        """[molecules, elements]: the atom count of each atomic number."""
        counts = np.zeros((len(self), MAX_ATOMIC_NUMBER + 1), np.uint16)
        for number in np.flatnonzero(np.bincount(self.numbers)):
            counts[:, number] = np.add.reduceat(self.numbers == number, self.offsets[:-1], dtype=np.uint16)
        return counts

    @property
    def all_labels(self) -> dict[str, Label]:
        """The labels of molecules, then those of atoms that have another name."""
        return {**self.labels, **self.atom_labels, **self.labels}

    def get_notes(self) -> TextArray:
        return create_empty_texts(len(self)) if self.notes is None else self.notes

    def get_embedding_protocols(self) -> TextArray:
        """Return the protocol of each embedded molecule, and "" for the others."""
        names = create_empty_texts(len(self)) if self.embedding_protocols is None else self.embedding_protocols
        return np.where(self.embedded & (names == ""), FORCE_FIELD_PROTOCOL, names)

    def get_main_embedding_protocol(self) -> str | None:
        """Return the most common protocol, or None if no molecule is embedded."""
        return (
            Counter(self.get_embedding_protocols()[self.embedded]).most_common(1)[0][0] if self.embedded.any() else None
        )

    def find_other_protocols(self, protocol: str | None) -> BoolArray:
        """Return the mask of the embedded molecules to which `protocol` would give another geometry."""
        return self.embedded & (self.sizes <= MAX_REFINED_ATOMS) & (self.get_embedding_protocols() != protocol)

    def get_atom_slice(self, index: int | np.integer) -> slice:
        return slice(self.offsets[index], self.offsets[index + 1])

    def get_atom_indices(self, indices: IndexArray) -> IndexArray:
        """Return the atom indices of the molecules at `indices`, in that order."""
        return expand_ranges(self.offsets[indices], self.sizes[indices])

    def take(self, indices: IndexArray) -> "MoleculeSet":
        atom_indices = self.get_atom_indices(indices)
        return MoleculeSet(
            self.numbers[atom_indices],
            self.positions[atom_indices],
            compute_offsets(self.sizes[indices]),
            self.ids[indices],
            self.charge[indices],
            self.multiplicity[indices],
            self.embedded[indices],
            {name: replace(label, values=label.values[indices]) for name, label in self.labels.items()},
            {name: replace(label, values=label.values[atom_indices]) for name, label in self.atom_labels.items()},
            {title: cells[indices] for title, cells in self.columns.items()},
            None if self.notes is None else self.notes[indices],
            None if self.embedding_protocols is None else self.embedding_protocols[indices],
        )

    def drop_empty(self) -> "MoleculeSet":
        """Remove the molecules without atoms, which stand for input rows that failed."""
        return self if self.sizes.all() else self.take(np.flatnonzero(self.sizes))

    def select_labels(self, *names: str) -> "MoleculeSet":
        """Keep only the molecule and atom labels in `names`."""
        return replace(
            self,
            labels={name: self.labels[name] for name in names if name in self.labels},
            atom_labels={name: self.atom_labels[name] for name in names if name in self.atom_labels},
        )

    def unify_label_names(self, names: Iterable[str | None]) -> "MoleculeSet":
        """Merge labels whose names differ only by case, under the spelling in `names` or else the first one.

        Labels that differ in unit, or that both have a value at some index, stay separate.
        """
        spellings = {name.casefold(): name for name in names if name}
        return replace(
            self, labels=_merge_labels(self.labels, spellings), atom_labels=_merge_labels(self.atom_labels, spellings)
        )

    def compute_fingerprint(self) -> str:
        """Hash the structures and labels, excluding the ids, columns and notes."""
        digest = hashlib.sha256()
        for array in (self.numbers, self.positions, self.offsets, self.charge, self.multiplicity):
            digest.update(np.ascontiguousarray(array).data)
        atom_labels = {f"atom/{name}": label for name, label in self.atom_labels.items()}
        for name, label in sorted({**self.labels, **atom_labels}.items()):
            digest.update(f"{name}:{label.unit}".encode())
            digest.update(np.ascontiguousarray(label.values).data)
        return digest.hexdigest()


def compute_offsets(sizes: NDArray[np.integer]) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def expand_ranges(starts: IndexArray, sizes: IndexArray) -> IndexArray:
    """Concatenate the ranges that begin at `starts` and have `sizes`."""
    return np.arange(sizes.sum()) + np.repeat(starts - compute_offsets(sizes)[:-1], sizes)


def create_empty_texts(count: int) -> TextArray:
    return np.full(count, "", dtype=object)


def concatenate_molecules(parts: Sequence[MoleculeSet]) -> MoleculeSet:
    """Concatenate `parts`. A label or column that a part lacks is missing there. The caller ensures equal units."""
    titles = dict.fromkeys(title for part in parts for title in part.columns)
    has_protocols = any(part.embedding_protocols is not None for part in parts)
    has_notes = any(part.notes is not None for part in parts)
    return MoleculeSet(
        np.concatenate([part.numbers for part in parts]),
        np.concatenate([part.positions for part in parts]),
        compute_offsets(np.concatenate([part.sizes for part in parts])),
        np.concatenate([part.ids for part in parts]),
        np.concatenate([part.charge for part in parts]),
        np.concatenate([part.multiplicity for part in parts]),
        np.concatenate([part.embedded for part in parts]),
        _concatenate_labels([(part.labels, len(part)) for part in parts]),
        _concatenate_labels([(part.atom_labels, len(part.numbers)) for part in parts]),
        {
            title: np.concatenate([part.columns.get(title, create_empty_texts(len(part))) for part in parts])
            for title in titles
        },
        np.concatenate([part.get_notes() for part in parts]) if has_notes else None,
        np.concatenate([part.get_embedding_protocols() for part in parts]) if has_protocols else None,
    )


def _concatenate_labels(parts: Sequence[tuple[Mapping[str, Label], int]]) -> dict[str, Label]:
    """`parts` holds the labels of each part, and their length."""

    def concatenate_values(name: str) -> FloatArray:
        return np.concatenate([each[name].values if name in each else np.full(size, np.nan) for each, size in parts])

    labels = {name: label for each, _ in parts for name, label in each.items()}
    return {name: replace(label, values=concatenate_values(name)) for name, label in labels.items()}


def _merge_labels(labels: Mapping[str, Label], preferred_spellings: Mapping[str, str]) -> Mapping[str, Label]:
    spellings = dict(preferred_spellings)
    merged: dict[str, Label] = {}
    for name, label in labels.items():
        spelling = spellings.setdefault(name.casefold(), name)
        if (first := merged.get(spelling)) is None:
            merged[spelling] = label
        elif first.unit == label.unit and np.isnan(first.values + label.values).all():
            merged[spelling] = replace(first, values=np.fmax(first.values, label.values))
        else:
            return labels
    return merged
