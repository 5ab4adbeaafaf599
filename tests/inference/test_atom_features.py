from dataclasses import replace

import numpy as np
import pytest
from ase import Atoms
from ase.build import molecule as build_molecule
from rdkit import Chem
from rdkit.Chem import rdDetermineBonds

from pseudosig_cli.data.io import sources
from pseudosig_cli.data.rows import Rows
from pseudosig_cli.inference.atom_features import ATOM_BLOCKS, RING_SIZES, AtomFeaturizer
from pseudosig_cli.proxy.labels import compute_xtb_labels

pytest.importorskip("tblite")

ELEMENTS = np.array([1, 6, 7, 8, 9], np.uint8)
FEATURIZER = AtomFeaturizer(ELEMENTS, ELEMENTS)


@pytest.fixture(scope="module")
def molecules():
    return sources.load_molecules("qm9-sample").take(np.arange(0, 3000, 100))


@pytest.fixture(scope="module")
def labels(molecules):
    return compute_xtb_labels(molecules, np.arange(len(molecules)))[0]


def compute_all_atoms(molecules, labels=None):
    return FEATURIZER.compute_blocks(Rows.select_all(molecules, "atom"), labels)


def test_blocks_ignore_atom_order_orientation_and_mask(molecules, labels):
    rng = np.random.default_rng(0)
    order = np.lexsort((rng.random(len(molecules.numbers)), molecules.molecule_indices))
    positions = molecules.positions[order] @ np.linalg.qr(rng.normal(size=(3, 3)))[0] + 5
    moved = replace(molecules, numbers=molecules.numbers[order], positions=positions)
    mask = moved.numbers != 6
    actual = FEATURIZER.compute_blocks(
        Rows(moved, "atom", np.flatnonzero(mask)), replace(labels, atoms=labels.atoms[order])
    )
    expected = compute_all_atoms(molecules, labels)
    assert list(actual) == list(ATOM_BLOCKS)
    for name, values in expected.items():
        assert np.isfinite(values).all(), name
        np.testing.assert_allclose(actual[name], values[order][mask], atol=1e-5, err_msg=name)


def test_shells_and_rings_match_rdkit(molecules):
    for index in range(len(molecules)):
        single = molecules.take(np.array([index]))
        atoms = zip(single.numbers, single.positions, strict=True)
        lines = [f"{Chem.Atom(int(z)).GetSymbol()} {x} {y} {w}" for z, (x, y, w) in atoms]
        structure = Chem.MolFromXYZBlock("\n".join([str(len(lines)), "", *lines]))
        rdDetermineBonds.DetermineConnectivity(structure, covFactor=1.2, useVdw=True)
        Chem.GetSymmSSSR(structure)
        blocks = compute_all_atoms(single)
        expected_counts = (Chem.GetDistanceMatrix(structure) == 3) @ (single.numbers[:, None] == ELEMENTS).astype(int)
        np.testing.assert_array_equal(blocks["types_3"][:, : len(ELEMENTS)], expected_counts)
        for atom, actual in zip(structure.GetAtoms(), blocks["rings"][:, : len(RING_SIZES)], strict=True):
            sizes = [structure.GetRingInfo().MinBondRingSize(bond.GetIdx()) for bond in atom.GetBonds()]
            assert (2 * actual).tolist() == [sizes.count(size) for size in RING_SIZES]


def test_anisotropy_changes_sign_between_ring_axis_and_plane():
    probes = Atoms("H2", [(0, 0, 4), (5, 0, 0)])
    values = compute_all_atoms(sources.convert_molecules(build_molecule("C6H6") + probes))["anisotropy"][-2:, 1]
    assert values[0] < 0 < values[1]


def test_failed_xtb_leaves_structure_blocks(molecules, labels):
    failed = compute_all_atoms(molecules, replace(labels, atoms=np.full_like(labels.atoms, np.nan)))
    without_xtb = compute_all_atoms(molecules)
    for name, values in failed.items():
        assert (name in without_xtb) != name.startswith("xtb")
        assert (np.isfinite(values).all(1) == (name in without_xtb)).all(), name


def test_isolated_atom_has_finite_features():
    blocks = compute_all_atoms(sources.convert_molecules(Atoms("Ne")))
    assert all(len(values) == 1 and np.isfinite(values).all() for values in blocks.values())
