"""Input molecules for the conformance checks, from ASE's G2 collection."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from ase import Atoms
from ase.collections import g2
from numpy.typing import NDArray

from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.backbone.batches import MoleculeStore
from pseudosig_cli.backbone.graph import Graph


@dataclass(frozen=True)
class _MoleculeArrays:
    numbers: NDArray[np.uint8]
    positions: FloatArray
    offsets: NDArray[np.int64]
    charge: NDArray[np.int16]
    multiplicity: NDArray[np.int16]


def build_graph(molecules: Sequence[Atoms], cutoff: float, padding: int = 0) -> Graph:
    """Build a batch as training does, with `padding` additional padding atoms and edges.

    Charge and multiplicity come from each molecule's `info`, and default to 0 and 1.
    """
    arrays = _MoleculeArrays(
        np.concatenate([atoms.numbers for atoms in molecules]).astype(np.uint8),
        np.concatenate([atoms.positions for atoms in molecules]),
        np.cumsum([0, *map(len, molecules)]),
        np.array([atoms.info.get("charge", 0) for atoms in molecules], np.int16),
        np.array([atoms.info.get("multiplicity", 1) for atoms in molecules], np.int16),
    )
    store = MoleculeStore(arrays, cutoff, torch.device("cpu"))
    indices = np.arange(len(molecules))
    shape = store.get_batch_shape(indices)
    shape = shape._replace(atom_count=shape.atom_count + padding, edge_count=shape.edge_count + padding)
    return store.build_batch(torch.from_numpy(indices), shape).graph


def build_asymmetric_molecules() -> list[Atoms]:
    """Positions are perturbed, since symmetry could mask defects. One molecule is an anion."""
    molecules = [g2[name] for name in ("CH3CH2OH", "H2O", "C5H5N", "CH3S", "CH3CONH2")]
    molecules[3].info["charge"] = -1
    for seed, atoms in enumerate(molecules):
        atoms.rattle(0.05, seed=seed)
    return molecules


def build_isolated_atoms() -> list[Atoms]:
    return [Atoms("H", info={"multiplicity": 2}), Atoms("Cl", info={"charge": -1})]


def build_linear_molecules() -> list[Atoms]:
    """Every angle is exactly 0 or π."""
    return [g2[name] for name in ("H2", "CO2", "C2H2")]


def build_distant_fragments(cutoff: float) -> list[Atoms]:
    """Two water molecules and an argon atom, 20 cutoffs apart."""
    distance = 20 * cutoff
    first_water = g2["H2O"]
    second_water = g2["H2O"]
    second_water.translate([distance, 0, 0])
    return [first_water + second_water + Atoms("Ar", [[0, distance, 0]])]


def build_labeled_molecules() -> tuple[list[Atoms], list[float]]:
    """Each molecule relaxed and stretched, with labels that depend on the geometry."""
    relaxed = [g2[name] for name in ("H2O", "H2CO", "NH3")]
    stretched = [Atoms(atoms.numbers, 1.3 * atoms.positions) for atoms in relaxed]
    return relaxed + stretched, [-1.5, 0.0, -0.5, 0.5, 1.5, 1.0]
