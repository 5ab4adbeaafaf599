from functools import cache

import numpy as np
import pytest
import torch

from pseudosig_cli.backbone import neighbors
from pseudosig_cli.backbone.batches import MoleculeStore
from pseudosig_cli.data.io import sources
from pseudosig_cli.data.molecules import MoleculeSet, concatenate_molecules

CUTOFF = 5.0


@cache
def load_qm9_sample():
    return sources.load_molecules("qm9-sample")


def get_molecules_by_size(*sizes):
    return load_qm9_sample().take(np.array([np.flatnonzero(load_qm9_sample().sizes == size)[0] for size in sizes]))


def build_carbon_molecule(positions):
    ones = np.ones(1, np.int16)
    count = len(positions)
    return MoleculeSet(
        np.full(count, 6, np.uint8), np.array(positions, float), np.array([0, count]),
        np.array(["carbons"], object), 0 * ones, ones, np.zeros(1, bool),
    )  # fmt: skip


def build_isolated_atom():
    return build_carbon_molecule([[1.0, 2.0, 3.0]])


def build_dense_cluster():
    """300 atoms on a perturbed grid. Interior atoms have about 60 neighbors."""
    grid = 2.0 * np.indices((10, 6, 5)).reshape(3, -1).T
    return build_carbon_molecule(grid + np.random.default_rng(0).uniform(-0.3, 0.3, grid.shape))


def build_distant_fragments():
    fragment = get_molecules_by_size(9).positions
    return build_carbon_molecule(np.concatenate([fragment, [[0.0, 40.0, 0.0]], fragment + 80.0]))


CASES = {
    "qm9": lambda: load_qm9_sample().take(np.arange(6)),
    "only isolated atoms": lambda: concatenate_molecules([build_isolated_atom(), build_isolated_atom()]),
    "isolated atoms among molecules": lambda: concatenate_molecules(
        [
            build_isolated_atom(),
            get_molecules_by_size(12),
            build_isolated_atom(),
            get_molecules_by_size(9),
            build_isolated_atom(),
        ]
    ),
    "distant fragments": build_distant_fragments,
    "300 atoms": lambda: concatenate_molecules([get_molecules_by_size(9), build_dense_cluster()]),
}


def build_graph(molecules, device="cpu", cutoff=CUTOFF):
    store = MoleculeStore(molecules, cutoff, torch.device(device))
    indices = np.arange(len(molecules))
    return store.build_batch(torch.tensor(indices, device=device), store.get_batch_shape(indices)).graph


def run_search(search, graph):
    return search(graph.positions, graph.molecule, graph.offsets, graph.cutoff, graph.max_atom_count, graph.edge_count)


def find_edges_by_brute_force(molecules):
    """Return sources and targets, sorted by target."""
    distances = np.linalg.norm(molecules.positions[:, None] - molecules.positions, axis=2)
    is_edge = (distances < CUTOFF) & (molecules.molecule_indices[:, None] == molecules.molecule_indices)
    np.fill_diagonal(is_edge, False)
    return np.stack(np.nonzero(is_edge)[::-1])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("search", [neighbors.find_edges_torch, neighbors.find_edges_numba])
def test_find_edges_matches_brute_force_with_padding(search, case):
    molecules = CASES[case]()
    graph = build_graph(molecules)
    expected = find_edges_by_brute_force(molecules)
    edge_index, edge_offsets = run_search(search, graph)
    atom_count = len(graph.numbers)
    padding_count = graph.edge_count - expected.shape[1]
    np.testing.assert_array_equal(
        edge_index, np.hstack([expected, np.tile([[atom_count - 2], [atom_count - 1]], padding_count)])
    )
    np.testing.assert_array_equal(edge_offsets, np.searchsorted(expected[1], np.arange(atom_count + 1)))


@pytest.mark.parametrize("search", [neighbors.find_edges_torch, neighbors.find_edges_numba])
def test_find_edges_without_padding(search):
    molecules = get_molecules_by_size(12)
    graph = build_graph(molecules)
    expected = find_edges_by_brute_force(molecules)
    graph.edge_count = expected.shape[1]
    np.testing.assert_array_equal(run_search(search, graph)[0], expected)


def test_neighbor_count_is_unlimited():
    assert build_graph(build_dense_cluster()).edge_offsets.diff().max() > 32


@pytest.mark.parametrize("case", CASES)
def test_count_edges_matches_brute_force(case):
    molecules = CASES[case]()
    counts = neighbors.count_edges(torch.tensor(molecules.positions).float(), torch.tensor(molecules.offsets), CUTOFF)
    expected = np.bincount(
        molecules.molecule_indices[find_edges_by_brute_force(molecules)[1]], minlength=len(molecules)
    )
    np.testing.assert_array_equal(counts, expected)


def test_count_edges_includes_pair_at_cutoff():
    positions = torch.tensor([[0.0, 0.0, 0.0], [CUTOFF, 0.0, 0.0]])
    assert neighbors.count_edges(positions, torch.tensor([0, 2]), CUTOFF).tolist() == [2]
