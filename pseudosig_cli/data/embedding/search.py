"""The search for a low-energy conformer, which also settles stereochemistry that the input leaves unstated."""

import math
from collections.abc import Iterator
from itertools import islice, product
from typing import Any

import numpy as np
from rdkit import Chem
from rdkit.Chem import rdDistGeom, rdMolTransforms

from pseudosig_cli.data.embedding import force_fields
from pseudosig_cli.data.embedding.canonical import canonicalize_graph, parse_canonical_smiles
from pseudosig_cli.data.embedding.protocols import MAX_REFINED_ATOMS
from pseudosig_cli.data.io.records import InvalidRecord

FIRST_SEED = 42
MAX_ATTEMPTS = 50  # of ETKDG, for each seed
MAX_REJECTED_COUNT = 3
# Applied in turn when ETKDG fails. Cages and long chains need random initial coordinates. ETKDG takes the flattened
# centers of fused small rings for inverted ones, so their configurations are checked after minimization instead.
FALLBACK_PARAMETERS = (("useRandomCoords", True), ("enforceChirality", False))
NO_GEOMETRY_MESSAGE = "RDKit finds no 3D geometry for it. Check its stereochemistry, or supply one"
# Each conformer has random configurations at the unstated centers, and costs time in proportion to the squared size.
MAX_DIASTEREOMER_SAMPLES = 16
DIASTEREOMER_BUDGET = 100**2  # conformers times squared atom count
MAX_FLIPPED_BONDS = 4
MIN_CIS_GAIN = 1.0  # kcal/mol; a force field cannot rank isomers that are closer

Torsion = tuple[int, int, int, int]  # atom indices: a substituent, both ends of a double bond, a substituent


def find_conformer(smiles: str, conformer_count: int) -> Any:
    """Return `parse_canonical_smiles(smiles)` with the lowest-energy of `conformer_count` force-field conformers."""
    molecule = parse_canonical_smiles(smiles)
    force_fields.check_force_field_support(molecule)
    torsions = _assign_trans_configurations(molecule)
    # Canonicalizing again gives an unstated double bond the geometry that its stated trans isomer has.
    form = canonicalize_graph(molecule)
    isomer = parse_canonical_smiles(form.smiles)
    if _has_unstated_diastereomers(isomer):
        sample_count = min(MAX_DIASTEREOMER_SAMPLES, DIASTEREOMER_BUDGET // isomer.GetNumAtoms() ** 2)
        conformer_count = max(conformer_count, sample_count)
    energy, positions = min(islice(_sample_conformers(isomer), conformer_count), key=lambda pair: pair[0])
    molecule.AddConformer(Chem.Conformer(molecule.GetNumAtoms()))
    molecule.GetConformer().SetPositions(form.restore_positions(positions))
    is_small = molecule.GetNumAtoms() <= MAX_REFINED_ATOMS
    if not is_small:  # in vacuum, a force field lets long chains fold through a cis bond that solution leaves trans
        torsions = [torsion for torsion in torsions if _has_third_substituent(molecule, torsion)]
    for torsion in torsions[:MAX_FLIPPED_BONDS]:
        trans_energy = min(energy, _relax_rotamers(molecule, torsion, is_cis=False)[0]) if is_small else energy
        cis_energy, cis_molecule = _relax_rotamers(molecule, torsion, is_cis=True)
        if cis_energy < trans_energy - MIN_CIS_GAIN:
            molecule = cis_molecule
            energy = cis_energy
    return molecule


def _has_third_substituent(molecule: Any, torsion: Torsion) -> bool:
    neighbors = [atom for index in torsion[1:3] for atom in molecule.GetAtomWithIdx(index).GetNeighbors()]
    return any(atom.GetAtomicNum() > 1 and atom.GetIdx() not in torsion for atom in neighbors)


def _relax_rotamers(molecule: Any, torsion: Torsion, is_cis: bool) -> tuple[float, Any]:
    """Return the lowest energy, or infinity, and the conformer of one configuration of a double bond.

    In a small molecule, each substituent is also turned over, which can close an intramolecular hydrogen bond.
    """
    turns = []
    for inner, center, substituent in (torsion[2::-1], torsion[1:]):
        outer = [atom.GetIdx() for atom in molecule.GetAtomWithIdx(substituent).GetNeighbors()]
        is_rotatable = len(outer) > 1 and not molecule.GetBondBetweenAtoms(center, substituent).IsInRing()
        if is_rotatable and molecule.GetNumAtoms() <= MAX_REFINED_ATOMS:
            turns.append((inner, center, substituent, min(set(outer) - {center})))
    results = [(math.inf, molecule)]
    for angles in product((0, 180), repeat=len(turns)):
        rotamer = Chem.Mol(molecule)
        conformer = rotamer.GetConformer()
        for turn, angle in zip(turns, angles, strict=True):
            rdMolTransforms.SetDihedralDeg(conformer, *turn, rdMolTransforms.GetDihedralDeg(conformer, *turn) + angle)
        rdMolTransforms.SetDihedralDeg(conformer, *torsion, 10 if is_cis else 170)  # planar can be a saddle point
        energy = force_fields.relax_conformer(rotamer)
        has_configuration = (abs(rdMolTransforms.GetDihedralDeg(conformer, *torsion)) < 90) == is_cis
        if has_configuration and not force_fields.find_distortion(rotamer):
            results.append((energy, rotamer))
    return min(results, key=lambda pair: pair[0])


def _assign_trans_configurations(molecule: Any) -> list[Torsion]:
    """Put the largest substituents of each unstated acyclic double bond trans, and return their torsions."""
    distances = Chem.GetDistanceMatrix(molecule)

    def find_largest_substituent(center: int, opposite: int) -> int:
        neighbors = [atom for atom in molecule.GetAtomWithIdx(center).GetNeighbors() if atom.GetIdx() != opposite]
        sizes = [np.count_nonzero(distances[atom.GetIdx()] < distances[center]) for atom in neighbors]
        return max((size, atom.GetAtomicNum(), atom.GetIdx()) for size, atom in zip(sizes, neighbors, strict=True))[2]

    torsions = []
    for element in Chem.FindPotentialStereo(molecule):
        if element.type != Chem.StereoType.Bond_Double or element.specified == Chem.StereoSpecified.Specified:
            continue
        bond = molecule.GetBondWithIdx(element.centeredOn)
        ends = bond.GetBeginAtom(), bond.GetEndAtom()
        if bond.IsInRing() or any(atom.GetHybridization() != Chem.HybridizationType.SP2 for atom in ends):
            continue
        begin, end = (atom.GetIdx() for atom in ends)
        torsion = find_largest_substituent(begin, end), begin, end, find_largest_substituent(end, begin)
        bond.SetStereoAtoms(torsion[0], torsion[3])
        bond.SetStereo(Chem.BondStereo.STEREOTRANS)
        torsions.append(torsion)
    return torsions


def _has_unstated_diastereomers(molecule: Any) -> bool:
    """Whether the conformers can differ in a macrocyclic double bond, or in the relative configuration of centers."""
    elements = Chem.FindPotentialStereo(Chem.RemoveHs(molecule))
    unstated_types = {each.type for each in elements if each.specified != Chem.StereoSpecified.Specified}
    center_count = sum(each.type == Chem.StereoType.Atom_Tetrahedral for each in elements)
    has_unstated_center = Chem.StereoType.Atom_Tetrahedral in unstated_types
    return Chem.StereoType.Bond_Double in unstated_types or (has_unstated_center and center_count > 1)


def _sample_conformers(molecule: Any) -> Iterator[tuple[float, Any]]:
    """Yield the energy and positions of one minimized conformer for each seed, at least once."""
    for atom in molecule.GetAtoms():
        if atom.GetDegree() == 6 and atom.GetChiralTag() == Chem.ChiralType.CHI_UNSPECIFIED:
            atom.SetChiralTag(Chem.ChiralType.CHI_OCTAHEDRAL)  # otherwise ETKDG leaves its bond angles unconstrained
            atom.SetUnsignedProp("_chiralPermutation", 1)
    parameters: Any = rdDistGeom.ETKDGv3()
    parameters.maxIterations = MAX_ATTEMPTS
    parameters.randomSeed = FIRST_SEED
    fallbacks = iter(FALLBACK_PARAMETERS)
    rejected_count = 0
    has_yielded = False
    error = NO_GEOMETRY_MESSAGE
    while rejected_count < MAX_REJECTED_COUNT:
        if rdDistGeom.EmbedMolecule(molecule, parameters) != 0:
            error = NO_GEOMETRY_MESSAGE
            if not (fallback := next(fallbacks, None)) or (has_yielded and parameters.useRandomCoords):
                break
            setattr(parameters, *fallback)
            continue
        parameters.randomSeed += 1
        relaxed = Chem.Mol(molecule)  # MMFF94 changes the aromaticity flags, which ETKDG reads
        energy = force_fields.relax_conformer(relaxed)
        if not parameters.enforceChirality and not _has_stated_configurations(molecule, relaxed.GetConformer()):
            rejected_count += 1
        elif distortion := force_fields.find_distortion(relaxed):
            error = f"its embedded geometry is distorted: {distortion}. Supply a 3D geometry"
            rejected_count += 1
        else:
            has_yielded = True
            yield energy, relaxed.GetConformer().GetPositions()
    if not has_yielded:
        raise InvalidRecord(error)


def _has_stated_configurations(molecule: Any, conformer: Any) -> bool:
    perceived = Chem.Mol(molecule, quickCopy=True)
    perceived.AddConformer(conformer)
    Chem.AssignStereochemistryFrom3D(perceived)
    return bool(perceived.HasSubstructMatch(molecule, useChirality=True))
