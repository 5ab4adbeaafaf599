"""Atom environments that the labeled molecules lack."""

from collections import Counter

import pytest
from ase.build import molecule
from ase.neighborlist import natural_cutoffs, neighbor_list

from pseudosig_cli import api
from pseudosig_cli.data.chemistry import BOND_RADIUS_FACTOR
from pseudosig_cli.data.graph_hash import compute_atom_environment_hashes, compute_graph_hashes
from pseudosig_cli.data.io import sources
from pseudosig_cli.inference.applicability import SATURATED_DEGREE, AtomEnvironmentCounts


def build_molecules(*names):
    return sources.convert_molecules([molecule(name) for name in names])


@pytest.mark.parametrize("saturated_degree", [0, SATURATED_DEGREE])
def test_environment_hashes_match_ase_neighbor_list(saturated_degree):
    names = ["CH3CH2OH", "CH3COOH", "C6H6", "CH3CONH2", "H2O2", "C5H5N", "CH3OCH3", "C3H4_D2d", "F2O"]
    expected = []
    for atoms in map(molecule, names):
        i, j = neighbor_list("ij", atoms, natural_cutoffs(atoms, BOND_RADIUS_FACTOR))
        degrees = Counter(i)
        for atom, number in enumerate(atoms.numbers):
            neighbors = [
                (atoms.numbers[other], degrees[atom] < saturated_degree and degrees[other]) for other in j[i == atom]
            ]
            expected.append((number, *sorted(neighbors)))
    actual = compute_atom_environment_hashes(build_molecules(*names), saturated_degree).tolist()
    assert len(set(zip(expected, actual, strict=True))) == len(set(expected)) == len(set(actual)) > 15


def test_count_unseen_counts_new_environments():
    labeled = build_molecules("CH3OH", "CH3OH", "CH3CH2OH")
    environments = AtomEnvironmentCounts.fit(labeled, compute_graph_hashes(labeled))
    assert Counter(environments.counts.tolist()) == {2: 3, 1: 3}  # the duplicate counts once
    assert environments.count_unseen(build_molecules("CH3OH", "C2H6", "H2O2")).tolist() == [0, 0, 1]


def test_count_unseen_distinguishes_allene_from_alkynes_and_alkenes():
    labeled = build_molecules("C3H4_C3v", "2-butyne", "C3H6_Cs", "butadiene")
    environments = AtomEnvironmentCounts.fit(labeled, compute_graph_hashes(labeled))
    assert environments.count_unseen(build_molecules("C3H4_D2d", "C2H4")).tolist() == [2, 0]
    element_hashes = compute_atom_environment_hashes(build_molecules("C3H4_D2d"), 0)  # without degrees
    assert set(element_hashes) <= set(compute_atom_environment_hashes(labeled, 0))


def test_unseen_environment_is_flagged_and_widens_interval(tmp_path):
    settings = {"backbone_options": {"features": 32, "layers": 1}, "first_epochs": 2, "label_fraction": 0.4}
    model = api.load(api.train(tmp_path, recipe="supervised", labeled="qm9-sample", **settings))
    alcohol = molecule("CH3CH2OH")
    peroxide = molecule("CH3CH2OH")
    peroxide.numbers[[0, 1]] = 6, 8  # the middle carbon becomes oxygen, and loses its hydrogens
    del peroxide[[4, 5]]
    prediction = model.predict([alcohol, peroxide])
    count_unseen = model.model.artifacts.student.calibrator.reference.environments.count_unseen
    assert (count_unseen(sources.convert_molecules([alcohol, peroxide])) > 0).tolist() == [False, True]
    assert prediction.unfamiliar[1]
    assert prediction.std[1] > 2 * prediction.std[0]
