"""Pretraining structures from SMILES: one conformer each, with some ions, radicals and displaced geometries."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rdkit import Chem
from rdkit.Chem import rdDistGeom, rdMolDescriptors

from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.data.embedding.force_fields import relax_conformer
from pseudosig_cli.data.graph_hash import hash_adjacency, hash_geometry
from pseudosig_cli.data.io.records import InvalidRecord

MAX_ATOM_COUNT = 120  # xTB's cost is cubic in the atom count
EMBEDDING_ATTEMPTS = 10
FORCE_FIELD_ITERATIONS = 100
IONIZED_FRACTION = 0.08
RADICAL_ION_FRACTION = 0.015
NEUTRAL_RADICAL_FRACTION = 0.02
DISPLACEMENT_STDS = (0.0, 0.0, 0.01, 0.02, 0.03)  # Å; covers the bond lengths of other geometry sources

BASIC_SITE = Chem.MolFromSmarts("[$([NX3;+0;!$(N-a);!$(N-*=[O,N,S]);!$(N-[N,O])]),$([nX2;+0])]")
ACIDIC_SITE = Chem.MolFromSmarts("[$([OH]-*=O),$([OH]-a),$([SH]),$([nH]),$([NH]S=O)]")


@dataclass(frozen=True)
class Structure:
    numbers: NDArray[np.uint8]  # [atoms]
    positions: FloatArray  # [atoms, 3], Å
    charge: int
    multiplicity: int
    graph_hash: int
    parent_graph_hash: int  # of the corpus entry, before a hydrogen was added or removed
    crippen_logp: float = np.nan


def hash_molecule(molecule: Chem.Mol) -> int:
    """Return the graph hash of an RDKit molecule, which needs no conformer."""
    molecule = Chem.AddHs(molecule)
    return hash_adjacency(_get_atomic_numbers(molecule), Chem.GetAdjacencyMatrix(molecule))


def generate_structure(smiles: str, rng: np.random.Generator) -> Structure:
    """Embed `smiles` or, at the fractions above, an ion or a radical derived from it."""
    molecule = Chem.MolFromSmiles(smiles)
    if molecule is None or len(Chem.GetMolFrags(molecule)) != 1 or not _get_atomic_numbers(molecule).all():
        raise InvalidRecord(f"{smiles!r} is not the SMILES of a single fragment without dummy atoms")
    parent_graph_hash = hash_molecule(molecule)
    if rng.random() < IONIZED_FRACTION and Chem.GetFormalCharge(molecule) == 0:
        _ionize_site(molecule, rng)
    molecule = Chem.AddHs(molecule)
    numbers = _get_atomic_numbers(molecule)
    positions = _embed_conformer(molecule, seed=int(rng.integers(1 << 30)))
    graph_hash = hash_geometry(numbers, positions)
    if graph_hash != hash_molecule(molecule):
        raise InvalidRecord(f"the conformer of {smiles!r} has a different bond graph")
    structure = Structure(
        numbers,
        positions,
        Chem.GetFormalCharge(molecule),
        1 + sum(atom.GetNumRadicalElectrons() for atom in molecule.GetAtoms()),
        graph_hash,
        parent_graph_hash,
        rdMolDescriptors.CalcCrippenDescriptors(molecule)[0],
    )
    if (structure.charge, structure.multiplicity) == (0, 1):
        structure = _sample_radical(structure, rng)
    displacements = rng.normal(0, rng.choice(DISPLACEMENT_STDS), structure.positions.shape)
    return replace(structure, positions=structure.positions + displacements)


def _get_atomic_numbers(molecule: Chem.Mol) -> NDArray[np.uint8]:
    return np.array([atom.GetAtomicNum() for atom in molecule.GetAtoms()], np.uint8)


def _ionize_site(molecule: Chem.Mol, rng: np.random.Generator) -> None:
    """Protonate one basic site or deprotonate one acidic site, in place."""
    patterns = (BASIC_SITE, 1), (ACIDIC_SITE, -1)
    sites = [(match[0], charge) for pattern, charge in patterns for match in molecule.GetSubstructMatches(pattern)]
    if sites:
        index, charge = sites[rng.integers(len(sites))]
        atom = molecule.GetAtomWithIdx(index)
        atom.SetNumExplicitHs(atom.GetTotalNumHs() + charge)
        atom.SetNoImplicit(True)
        atom.SetFormalCharge(atom.GetFormalCharge() + charge)
        Chem.SanitizeMol(molecule)


def _embed_conformer(molecule: Chem.Mol, seed: int) -> FloatArray:
    if molecule.GetNumAtoms() > MAX_ATOM_COUNT:
        raise InvalidRecord(f"{molecule.GetNumAtoms()} atoms exceed the limit of {MAX_ATOM_COUNT}")
    parameters: Any = rdDistGeom.ETKDGv3()
    parameters.randomSeed = seed
    parameters.maxIterations = EMBEDDING_ATTEMPTS
    if rdDistGeom.EmbedMolecule(molecule, parameters) != 0:
        raise InvalidRecord(f"embedding failed in {EMBEDDING_ATTEMPTS} attempts")
    relax_conformer(molecule, FORCE_FIELD_ITERATIONS)
    return molecule.GetConformer().GetPositions()


def _sample_radical(structure: Structure, rng: np.random.Generator) -> Structure:
    """Usually `structure` itself; otherwise its radical ion, or the radical without one of its hydrogens."""
    draw = rng.random()
    hydrogen_indices = np.flatnonzero(structure.numbers == 1)
    doublet = replace(structure, multiplicity=2, crippen_logp=np.nan)
    if draw < RADICAL_ION_FRACTION:
        return replace(doublet, charge=int(rng.choice([-1, 1])))
    if draw < RADICAL_ION_FRACTION + NEUTRAL_RADICAL_FRACTION and len(hydrogen_indices):
        index = rng.choice(hydrogen_indices)
        numbers = np.delete(structure.numbers, index)
        positions = np.delete(structure.positions, index, axis=0)
        graph_hash = hash_geometry(numbers, positions)
        return replace(doublet, numbers=numbers, positions=positions, graph_hash=graph_hash)
    return structure
