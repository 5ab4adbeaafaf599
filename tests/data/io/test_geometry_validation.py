from dataclasses import replace

import ase.build
import numpy as np
import pytest
from ase.collections import g2, s22
from rdkit import Chem
from rdkit.Chem import AllChem

from pseudosig_cli.data.io import sources
from pseudosig_cli.data.io.geometry_validation import find_geometry_errors

BOHR = 0.529177


def embed_smiles(smiles):
    molecule = Chem.AddHs(Chem.MolFromSmiles(smiles))
    AllChem.EmbedMolecule(molecule, randomSeed=1)
    AllChem.MMFFOptimizeMolecule(molecule)
    return np.array([atom.GetAtomicNum() for atom in molecule.GetAtoms()]), molecule.GetConformer().GetPositions()


def build_ring(size, bond_length):
    angles = 2 * np.pi * np.arange(size) / size
    radius = bond_length / (2 * np.sin(np.pi / size))
    return np.stack([radius * np.cos(angles), radius * np.sin(angles), np.ones(size)], axis=1)


def build_chain(size, spacing):
    return np.outer(np.arange(size), [0, 0, spacing])


def build_dodecahedron(bond_length):
    phi = (1 + 5**0.5) / 2
    cube = [(x, y, z) for x in (1, -1) for y in (1, -1) for z in (1, -1)]
    rest = [np.roll([0, y / phi, z * phi], shift) for y in (1, -1) for z in (1, -1) for shift in range(3)]
    return np.array(cube + rest) * bond_length * phi / 2


def test_reference_molecules_and_complexes_pass():
    structures = [*g2, *s22, ase.build.molecule("C60")]
    assert len(sources.convert_molecules(structures)) == len(structures)


@pytest.mark.parametrize(
    ("numbers", "positions", "comment"),
    [
        ([18] * 3, build_ring(3, 3.8), ""),
        ([1] * 3, build_ring(3, 0.87), "charge=1"),
        ([1] * 3, build_chain(3, 0.93), "uhf=1"),
        ([9] * 3, build_chain(3, 1.74), "charge=-1"),
        ([1] * 2, build_chain(2, 5.0), ""),
        ([24] * 2, build_chain(2, 1.68), ""),
        ([8, 92, 8], build_chain(3, 1.70), "charge=2"),
        ([26], [[0, 0, 0]], "mult=5"),
        ([6] * 3, build_ring(3, 1.37), "mult=3"),
        ([6] * 4, [[1.23, 0, 1], [-1.23, 0, 1], [0, 0.75, 1], [0, -0.75, 1]], ""),
        ([6] * 5, build_chain(5, 1.29), ""),
        ([6] * 6, build_ring(6, 1.32), ""),
        ([6] * 10, build_ring(10, 1.29), ""),
        ([6] * 20, build_dodecahedron(1.45), ""),
        ([8, 1, 9, 1], [[0, 0, 0], [1, 0, 0], [500, 0, 0], [500.9, 0, 0]], "charge=0"),
        (*embed_smiles("FC(F)(F)C(F)=C(F)c1c(F)c(F)c(C#N)c(F)c1F"), ""),
        (*embed_smiles("F[C](F)C(F)(F)F"), "mult=2"),
        (*embed_smiles("OC(=O)C#CC(=O)O"), ""),
    ],
    ids="Ar3 H3+ H3 F3- stretched-H2 Cr2 uranyl Fe C3 C4 C5 C6 C10 C20 distant perfluoro C2F5 diacid".split(),  # noqa: SIM905
)
def test_unusual_real_species_passes(numbers, positions, comment, format_xyz, write_file):
    assert sources.load_molecules(write_file("m.xyz", format_xyz(numbers, positions, comment))).sizes == [len(numbers)]


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda z, r: (z, r / BOHR), "bohr"),
        (lambda z, r: (z, r * 100), "100 pm"),
        (lambda z, r: (z, r * BOHR), "unit is not Å"),
        (lambda z, r: (z, r / 10), "unit is not Å"),
        (lambda z, r: ([*z, 18], [*r / BOHR, [9, 9, 9]]), "bohr"),
        (lambda z, r: ([*z, 8], [*r, r[0] + [0, 0.4, 0.4]]), "overlap"),
        (lambda z, r: (z, np.where(r == r.max(), np.nan, r)), "finite"),
        (lambda z, r: (z, np.where(r == r.max(), np.inf, r)), "finite"),
        (lambda z, r: (z[z > 1], r[z > 1]), "hydrogens are missing"),
    ],
)
@pytest.mark.parametrize("name", ["CH3CH2OH", "C6H6", "CH3CN"])
def test_corrupted_geometry_is_refused(name, corrupt, cause, format_xyz, write_file, get_prepare_error):
    atoms = ase.build.molecule(name)
    assert cause in get_prepare_error(write_file("m.xyz", format_xyz(*corrupt(atoms.numbers, atoms.positions))))


def test_diatomic_in_picometers_is_refused(format_xyz, write_file, get_prepare_error):
    assert "100 pm" in get_prepare_error(write_file("co.xyz", format_xyz([6, 8], build_chain(2, 112.8))))


@pytest.mark.parametrize("smiles", ["Cc1ccccc1", "c1ccc2ccccc2c1", "c1ccncc1", "CC(=O)O", "C1CCCCC1", "CO", "C=CC=C"])
def test_declared_state_does_not_excuse_skeleton(smiles, format_xyz, write_file, get_prepare_error):
    numbers, positions = embed_smiles(smiles)
    path = write_file("m.xyz", format_xyz(numbers[numbers > 1], positions[numbers > 1], "charge=0"))
    assert "hydrogens are missing" in get_prepare_error(path, "--multiplicity", 1 + numbers[numbers > 1].sum() % 2)


@pytest.mark.parametrize(("smiles", "atom_count"), [("OCCCC", 6), ("CCCCCC", 10)], ids=["polar-only", "partial"])
def test_incomplete_hydrogens_are_refused(smiles, atom_count, format_xyz, write_file, get_prepare_error):
    numbers, positions = embed_smiles(smiles)
    path = write_file("m.xyz", format_xyz(numbers[:atom_count], positions[:atom_count]))
    assert "hydrogens are missing" in get_prepare_error(path)


@pytest.mark.parametrize("smiles", ["CCO", "c1ccccc1"])
def test_drawing_saved_as_xyz_is_refused(smiles, write_file, get_prepare_error):
    molecule = Chem.AddHs(Chem.MolFromSmiles(smiles))
    AllChem.Compute2DCoords(molecule)
    assert "2D" in get_prepare_error(write_file("m.xyz", Chem.MolToXYZBlock(molecule)))


def test_overlap_is_found_across_blocks(format_xyz, write_file, run_prepare, get_prepare_error):
    grid = 4.0 * np.indices((10, 10, 10)).reshape(3, -1).T
    assert run_prepare(write_file("ar.xyz", format_xyz([18] * 1000, grid))).sizes == [1000]
    grid[-1] = grid[500]
    assert "atoms 501 (Ar) and 1000 (Ar) overlap" in get_prepare_error(
        write_file("ar.xyz", format_xyz([18] * 1000, grid))
    )


@pytest.mark.parametrize(("factor", "cause"), [(1 / BOHR, "bohr"), (BOHR, "unit is not Å")])
def test_wrong_unit_is_detected_in_every_sample_molecule(factor, cause):
    sample = sources.load_molecules("qm9-sample")
    errors = find_geometry_errors(
        replace(sample, positions=sample.positions * factor), *np.ones((2, len(sample)), bool)
    )
    assert sum(cause in message for message in errors.values()) == len(sample)
