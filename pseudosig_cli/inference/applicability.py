"""What the training set covers: elements, charges, spins, kinds of geometry and atom environments."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pseudosig_cli.array_types import BoolArray, IndexArray
from pseudosig_cli.data.chemistry import SYMBOLS
from pseudosig_cli.data.graph_hash import HashArray, compute_atom_environment_hashes
from pseudosig_cli.data.molecules import MoleculeSet

# Measured by retraining without each element: unwidened intervals hold on average, but miss badly for some elements.
UNLABELED_ELEMENT_WIDENING = 1.5
SATURATED_DEGREE = 4  # as of an sp3 carbon


@dataclass(frozen=True)
class ApplicabilityDomain:
    """A molecule outside the domain gets no prediction."""

    elements: NDArray[np.uint8]
    charges: NDArray[np.int16]
    multiplicities: NDArray[np.int16]
    embedded: BoolArray  # the accepted values of MoleculeSet.embedded
    unlabeled_elements: NDArray[np.uint8] | None = None  # accepted too, because the initial encoder knows them

    @classmethod
    def fit(cls, molecules: MoleculeSet, mix_geometries: bool) -> Self:
        embedded = np.array([False, True]) if mix_geometries else np.unique(molecules.embedded)
        return cls(
            np.unique(molecules.numbers), np.unique(molecules.charge), np.unique(molecules.multiplicity), embedded
        )

    @property
    def accepted_elements(self) -> NDArray[np.uint8]:
        return self.elements if self.unlabeled_elements is None else np.union1d(self.elements, self.unlabeled_elements)

    def get_unlabeled_element_notes(self, molecules: MoleculeSet) -> NDArray[np.object_]:
        """Return for each molecule a note that names its elements that no label covers, or an empty string."""
        masks = {
            SYMBOLS[number]: molecules.composition[:, number] > 0
            for number in np.setdiff1d(molecules.numbers, self.elements)
        }
        return _join_causes("no labelled molecule has", masks, len(molecules))

    def get_rejection_reasons(self, molecules: MoleculeSet) -> NDArray[np.object_]:
        """Return for each molecule why it is outside the domain, or an empty string."""
        masks = {}
        for number in np.setdiff1d(molecules.numbers, self.accepted_elements):
            masks[f"element {SYMBOLS[number]}"] = molecules.composition[:, number] > 0
        for charge in np.setdiff1d(molecules.charge, self.charges):
            masks[f"charge {charge:+d}"] = molecules.charge == charge
        for multiplicity in np.setdiff1d(molecules.multiplicity, self.multiplicities):
            masks[f"multiplicity {multiplicity}"] = molecules.multiplicity == multiplicity
        for embedded in np.setdiff1d(molecules.embedded, self.embedded):
            masks[f"geometries {'built' if embedded else 'not built'} by --embed"] = molecules.embedded == embedded
        return _join_causes("training never saw", masks, len(molecules))


def _join_causes(prefix: str, masks: dict[str, BoolArray], count: int) -> NDArray[np.object_]:
    """Return for each of `count` molecules `prefix` and the causes whose mask selects it, or an empty string."""
    texts = np.full(count, "", dtype=object)
    for cause, mask in masks.items():
        texts[mask] += np.where(texts[mask] == "", f"{prefix} {cause}", f" or {cause}").astype(object)
    return texts


def format_rejections(reasons: NDArray[np.object_], ids: NDArray[np.object_]) -> str:
    """List the most common `reasons`, each with its count and the id of its first molecule."""
    counts = Counter(reasons[reasons != ""]).most_common(6)
    return "; ".join(f"{reason} ({count:,}, such as {ids[reasons == reason][0]})" for reason, count in counts)


@dataclass(frozen=True)
class AtomEnvironmentCounts:
    """The atom environments of the labeled molecules. Learned features can map a new one onto a known one."""

    hashes: HashArray
    counts: NDArray[np.int64]  # distinct bond graphs that contain each
    saturated_degree: NDArray[np.int64]  # the parameter with which `hashes` were computed

    @classmethod
    def fit(cls, molecules: MoleculeSet, graph_hashes: HashArray) -> Self:
        """Count over the first `len(graph_hashes)` molecules."""
        distinct = molecules.take(np.unique(graph_hashes, return_index=True)[1])
        hashes, counts = np.unique(_list_environments(distinct, SATURATED_DEGREE)[1], return_counts=True)
        return cls(hashes, counts, np.array(SATURATED_DEGREE))

    def count_unseen(self, molecules: MoleculeSet) -> NDArray[np.int64]:
        """Count each molecule's environments that no labeled one has."""
        molecule_indices, hashes = _list_environments(molecules, int(self.saturated_degree))
        is_seen = np.isin(hashes, self.hashes)
        return np.bincount(molecule_indices[~is_seen], minlength=len(molecules))


def _list_environments(molecules: MoleculeSet, saturated_degree: int) -> tuple[IndexArray, HashArray]:
    """Return the distinct pairs of molecule index and environment hash."""
    hashes, codes = np.unique(compute_atom_environment_hashes(molecules, saturated_degree), return_inverse=True)
    molecule_indices, codes = np.divmod(np.unique(molecules.molecule_indices * len(hashes) + codes), len(hashes))
    return molecule_indices, hashes[codes]
