"""Force-field minimization, and the checks for molecules that a force field gets wrong."""

from itertools import combinations
from typing import Any

import numpy as np
from ase.data import covalent_radii
from rdkit import Chem
from rdkit.Chem import rdForceFieldHelpers, rdMolTransforms

from pseudosig_cli.data.io.readers.bond_graphs import NONMETALS
from pseudosig_cli.data.io.records import InvalidRecord

MAX_RELAXATION_STEPS = 1000
FORCE_TOLERANCE = 1e-3  # a tenth of this gave the same energies to 0.01 kcal/mol
RESTRAINT_FORCE_CONSTANT = 1e4  # kcal/mol/Å²
# Distances as multiples of the summed covalent radii.
MAX_BOND_RATIO = 1.4
MIN_BOND_RATIO = 0.6
MIN_NONBONDED_RATIO = 1.15  # the bridgeheads of bicyclo[1.1.1]pentane have 1.2
HYPERVALENT_ELEMENTS = {"P", "S", "Cl", "As", "Se", "Br", "Kr", "Sb", "Te", "I", "Xe"}


def check_force_field_support(molecule: Any) -> None:
    for atom in molecule.GetAtoms():
        if _is_hypervalent_with_lone_pair(atom):
            raise _create_force_field_error(atom)


def create_force_field(molecule: Any) -> Any:
    """Return MMFF94 or UFF on the conformer of `molecule`, or None if neither has all parameters."""
    has_octahedron = any(atom.GetDegree() == 6 for atom in molecule.GetAtoms())  # MMFF94 makes it a trigonal prism
    if not has_octahedron and rdForceFieldHelpers.MMFFHasAllMoleculeParams(molecule):
        properties = rdForceFieldHelpers.MMFFGetMoleculeProperties(molecule)
        return rdForceFieldHelpers.MMFFGetMoleculeForceField(molecule, properties)
    if rdForceFieldHelpers.UFFHasAllMoleculeParams(molecule):
        return rdForceFieldHelpers.UFFGetMoleculeForceField(molecule)
    return None


def relax_conformer(molecule: Any, max_steps: int = MAX_RELAXATION_STEPS) -> float:
    """Minimize in place, and return the energy in kcal/mol.

    Without a force field, only ordinary nonmetals keep the ETKDG geometry, and the energy is 0.
    """
    if force_field := create_force_field(molecule):
        force_field.Minimize(maxIts=max_steps, forceTol=FORCE_TOLERANCE)
        return float(force_field.CalcEnergy())
    if center_indices := [atom.GetIdx() for atom in molecule.GetAtoms() if atom.GetDegree() > 4]:
        return _relax_with_restraints(molecule, center_indices)
    for atom in molecule.GetAtoms():
        if atom.GetDegree() > 2 and atom.GetAtomicNum() not in NONMETALS:
            raise _create_force_field_error(atom)
    return 0.0


def _relax_with_restraints(molecule: Any, center_indices: list[int]) -> float:
    """Minimize with UFF's tetrahedral parameters for the centers, restrained to octahedra, as in SF5 groups."""
    copy = Chem.Mol(molecule)
    centers = [copy.GetAtomWithIdx(index) for index in center_indices]
    for center in centers:
        center.SetHybridization(Chem.HybridizationType.SP3)
    for center in centers:
        if center.GetDegree() != 6 or not rdForceFieldHelpers.UFFHasAllMoleculeParams(copy):
            raise _create_force_field_error(center)
    force_field = rdForceFieldHelpers.UFFGetMoleculeForceField(copy)
    for center in centers:
        radius = covalent_radii[center.GetAtomicNum()]
        lengths = {atom.GetIdx(): radius + covalent_radii[atom.GetAtomicNum()] for atom in center.GetNeighbors()}
        restraints = [(center.GetIdx(), ligand, length) for ligand, length in lengths.items()]
        angles = {
            (first, second): rdMolTransforms.GetAngleDeg(copy.GetConformer(), first, center.GetIdx(), second)
            for first, second in combinations(lengths, 2)
        }
        pairs = sorted(angles, key=angles.__getitem__, reverse=True)  # three trans pairs, then the cis pairs
        restraints += [(first, second, lengths[first] + lengths[second]) for first, second in pairs[:3]]
        restraints += [(first, second, np.hypot(lengths[first], lengths[second])) for first, second in pairs[3:]]
        for first, second, distance in restraints:
            force_field.AddDistanceConstraint(first, second, distance, distance, RESTRAINT_FORCE_CONSTANT)
    force_field.Initialize()
    force_field.Minimize(maxIts=MAX_RELAXATION_STEPS)
    molecule.GetConformer().SetPositions(copy.GetConformer().GetPositions())
    return float(force_field.CalcEnergy())


def _create_force_field_error(atom: Any) -> InvalidRecord:
    return InvalidRecord(
        f"no force field describes its {atom.GetDegree()}-coordinate {atom.GetSymbol()}. Supply a 3D geometry"
    )


def _is_hypervalent_with_lone_pair(atom: Any) -> bool:
    """Force fields have no lone pairs, so they make SF4 tetrahedral and XeF2 bent."""
    if atom.GetSymbol() not in HYPERVALENT_ELEMENTS:
        return False
    valence_electrons = Chem.GetPeriodicTable().GetNOuterElecs(atom.GetAtomicNum())
    lone_pair_count = (valence_electrons - atom.GetFormalCharge() - atom.GetTotalValence()) // 2
    return bool(lone_pair_count > 0 and atom.GetDegree() + lone_pair_count > 4)


def find_distortion(molecule: Any) -> str:
    """Describe an atom pair whose distance contradicts the bond graph, or return an empty string."""
    symbols = [atom.GetSymbol() for atom in molecule.GetAtoms()]
    radii = covalent_radii[[atom.GetAtomicNum() for atom in molecule.GetAtoms()]]
    distances = Chem.Get3DDistanceMatrix(molecule, force=True)
    ratios = distances / (radii[:, None] + radii)
    is_bonded = Chem.GetAdjacencyMatrix(molecule) > 0
    # The large radii of metals overstate contacts across a small ring.
    is_too_close = distances < MIN_NONBONDED_RATIO * np.add.outer(*[radii.clip(max=covalent_radii[17])] * 2)
    is_distorted = np.where(is_bonded, ~((ratios > MIN_BOND_RATIO) & (ratios < MAX_BOND_RATIO)), is_too_close)
    for first, second in np.argwhere(np.triu(is_distorted, 1)):
        relation = "bonded" if is_bonded[first, second] else "nonbonded"
        return f"{relation} {symbols[first]} and {symbols[second]} are {distances[first, second]:.2f} Å apart"
    return ""
