"""The pretraining targets of one structure: the proxy columns, then extra molecule columns."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.data.chemistry import BOHR, HARTREE, MAX_ATOMIC_NUMBER
from pseudosig_cli.data.io.records import InvalidRecord
from pseudosig_cli.data.targets import TargetSpec
from pseudosig_cli.proxy import labels, xtb
from pseudosig_cli.proxy.corpus.structures import Structure

# Sparse columns have larger loss weights.
EXTRA_TARGETS = [
    TargetSpec("homo-lumo overlap", level="GFN2", loss_weight=0.15),  # Σ_A sqrt(homo share_A · lumo share_A)
    TargetSpec("electron-hole attraction", "eV", "GFN2", loss_weight=0.15),  # damped Coulomb energy of the shares
    TargetSpec("homo shift in water", "eV", "GFN2", loss_weight=0.3),  # this and the next three with ALPB
    TargetSpec("lumo shift in water", "eV", "GFN2", loss_weight=0.3),
    TargetSpec("solvation energy in water", "eV", "GFN2", loss_weight=1.5),
    TargetSpec("solvation energy in hexadecane", "eV", "GFN2", loss_weight=1.0),
    TargetSpec("logp", level="Crippen", loss_weight=0.3),
]
MOLECULE_COLUMNS = labels.MOLECULE_COLUMNS + [(target.level, target.name) for target in EXTRA_TARGETS]

COULOMB_CONSTANT = HARTREE * BOHR  # eV Å
COULOMB_DAMPING = 1.3  # Å; gives carbon's on-site repulsion of 11 eV
HOMO_RANGE = (-30.0, 10.0)  # eV; outside this or MAX_ATOM_CHARGE, the SCF solution is unphysical
MAX_ATOM_CHARGE = 3.0
SOLVENT_SHIFT_COLUMNS = ("homo", "lumo", "energy")
MAX_SOLVATION_ENERGY = 30.0  # eV, in magnitude


@dataclass(frozen=True)
class TargetFractions:
    """The probability with which a structure gets each calculation beyond GFN2 in vacuum."""

    auxiliary_methods: float
    water: float
    hexadecane: float


def compute_targets(
    structure: Structure, fractions: TargetFractions, rng: np.random.Generator
) -> tuple[FloatArray, NDArray[np.float16]]:
    """Return values [MOLECULE_COLUMNS] and [atoms, labels.ATOM_COLUMNS]; NaN where not computed."""
    values = np.full(len(labels.MOLECULE_COLUMNS), np.nan)
    atom_values = np.full((len(structure.numbers), len(labels.ATOM_COLUMNS)), np.nan, np.float16)
    arguments = structure.numbers, structure.positions, structure.charge, structure.multiplicity
    for method in labels.METHODS if rng.random() < fractions.auxiliary_methods else [labels.PRIMARY_METHOD]:
        result = xtb.run_calculation(method, *arguments)
        if result and _is_physical(*result):
            (destination, source), (atom_destination, atom_source) = labels.get_column_maps(method)
            values[destination] = result[0][source]
            atom_values[:, atom_destination] = result[1][:, atom_source]
        elif method == labels.PRIMARY_METHOD:
            raise InvalidRecord(f"{method} did not converge to a physical solution")

    homo_share, lumo_share = atom_values[:, :2].astype(float).T
    distances = cdist(structure.positions, structure.positions)
    overlap = np.sqrt(homo_share * lumo_share).sum()
    attraction = homo_share @ (COULOMB_CONSTANT / np.hypot(distances, COULOMB_DAMPING)) @ lumo_share
    vacuum = values[[labels.MOLECULE_COLUMNS.index((labels.PRIMARY_METHOD, name)) for name in SOLVENT_SHIFT_COLUMNS]]
    water, hexadecane = (
        _compute_solvent_shifts(structure, solvent, vacuum) if rng.random() < fraction else np.full(3, np.nan)
        for solvent, fraction in (("water", fractions.water), ("hexadecane", fractions.hexadecane))
    )
    return np.array([*values, overlap, attraction, *water, hexadecane[2], structure.crippen_logp]), atom_values


def compute_free_atom_energies() -> FloatArray:
    """Return GFN2 energies [elements] in eV; 0 for an element on which GFN2 fails."""
    energies = np.zeros(MAX_ATOMIC_NUMBER + 1)
    for number in range(1, MAX_ATOMIC_NUMBER + 1):
        numbers = np.array([number], np.uint8)
        if result := xtb.run_calculation(labels.PRIMARY_METHOD, numbers, np.zeros((1, 3)), 0, 1 + number % 2):
            energies[number] = result[0][xtb.MOLECULE_COLUMNS.index("energy")]
    return energies


def _is_physical(values: FloatArray, atom_values: FloatArray) -> bool:
    charges = atom_values[:, xtb.ATOM_COLUMNS.index("charge")]
    return bool(HOMO_RANGE[0] < values[0] < HOMO_RANGE[1] and np.abs(charges).max() < MAX_ATOM_CHARGE)


def _compute_solvent_shifts(structure: Structure, solvent: str, vacuum: FloatArray) -> FloatArray:
    """Return SOLVENT_SHIFT_COLUMNS in `solvent` minus their values in `vacuum`, in eV; NaN on failure."""
    arguments = structure.numbers, structure.positions, structure.charge, structure.multiplicity
    if result := xtb.run_calculation(xtb.SOLVATED_METHOD, *arguments, solvent):
        shifts = result[0][[xtb.MOLECULE_COLUMNS.index(name) for name in SOLVENT_SHIFT_COLUMNS]] - vacuum
        if abs(shifts[2]) < MAX_SOLVATION_ENERGY:
            return shifts
    return np.full(3, np.nan)
