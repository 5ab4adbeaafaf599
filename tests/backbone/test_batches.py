from dataclasses import replace

import numpy as np
import pytest
import torch

from pseudosig_cli.backbone import registry
from pseudosig_cli.backbone.batches import BatchShape, MoleculeStore
from pseudosig_cli.data.molecules import concatenate_molecules

from .test_neighbors import CUTOFF, build_graph, build_isolated_atom, get_molecules_by_size, load_qm9_sample

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def store():
    return MoleculeStore(load_qm9_sample(), CUTOFF, CPU)


def test_build_batch_gathers_and_centers_molecules():
    molecules = replace(
        load_qm9_sample().take(np.arange(5)), charge=np.int16([0, 1, 0, -1, 2]), multiplicity=np.int16(range(1, 6))
    )
    store = MoleculeStore(molecules, CUTOFF, CPU)
    indices = np.array([3, 0, 3, 4])
    batch = store.build_batch(torch.tensor(indices), store.get_batch_shape(indices))
    selected = molecules.take(indices)
    graph = batch.graph
    atom_count = len(selected.numbers)
    centered = [positions - positions.mean(0) for positions in np.split(selected.positions, selected.offsets[1:-1])]
    np.testing.assert_allclose(graph.positions[:atom_count], np.concatenate(centered), atol=1e-6)
    np.testing.assert_array_equal(graph.numbers[:atom_count], selected.numbers)
    np.testing.assert_array_equal(batch.atom_indices[:atom_count], molecules.get_atom_indices(indices))
    assert graph.molecule.tolist() == [*selected.molecule_indices, *[len(indices)] * (len(graph.numbers) - atom_count)]
    assert graph.offsets.tolist() == [*selected.offsets, len(graph.numbers)]
    assert (graph.charge.tolist(), graph.multiplicity.tolist()) == ([-1, 0, -1, 2, 0], [4, 1, 4, 5, 1])


def test_distances_are_accurate_far_from_origin():
    original = get_molecules_by_size(12)
    translated = replace(original, positions=original.positions + 1e6)
    torch.testing.assert_close(build_graph(translated).distances, build_graph(original).distances)


@pytest.mark.parametrize("backbone", ["schnet", "dimenetpp", "painn"])
def test_padding_does_not_affect_outputs_or_gradients(backbone):
    _, spec = registry.find_backbone(backbone)
    torch.manual_seed(0)
    model = spec.build(spec.config())
    store = MoleculeStore(
        concatenate_molecules([get_molecules_by_size(9), build_isolated_atom(), get_molecules_by_size(12)]), CUTOFF, CPU
    )
    indices = np.arange(3)

    def compute_outputs(shape):
        features = model(store.build_batch(torch.tensor(indices), shape).graph)[: store.atom_counts.sum()]
        return features, *torch.autograd.grad(features.square().sum(), list(model.parameters()), materialize_grads=True)

    minimal_shape = BatchShape(store.atom_counts.sum() + 2, store.edge_counts.sum())
    for padded, expected in zip(compute_outputs(BatchShape(96, 512)), compute_outputs(minimal_shape), strict=True):
        torch.testing.assert_close(padded, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def test_padding_atoms_are_beyond_cutoff(store):
    graph = store.build_batch(torch.tensor([0]), BatchShape(50_000, 1024)).graph
    gaps = graph.positions[store.atom_counts[0] :].diff(dim=0).norm(dim=1)
    assert gaps.min() > CUTOFF


def test_batch_shapes_are_few_and_bound_padding(store):
    batches = np.random.default_rng(0).integers(len(store), size=(500, 128))
    required = np.stack([store.atom_counts[batches].sum(1) + 2, store.edge_counts[batches].sum(1)], 1)
    fine = [store.get_batch_shape(indices) for indices in batches]
    coarse = [shape.coarsen() for shape in fine]
    assert (required <= fine).all() and (fine <= 1.04 * required).all()
    assert (required <= coarse).all() and (coarse <= 1.125 * required).all()
    assert len(set(coarse)) <= 6 < len(set(fine))


def test_iterate_batches_preserves_order_and_edge_budget(store):
    indices = np.random.default_rng(0).permutation(200)
    batches = list(store.iterate_batches(indices, edges_per_batch=5000))
    assert torch.cat([batch.molecule_indices for batch in batches]).tolist() == indices.tolist()
    assert all(4000 < batch.graph.edge_count < 6000 for batch in batches[:-1])


def test_iterate_batches_isolates_oversized_molecules(store):
    batches = store.iterate_batches(np.arange(3), edges_per_batch=1)
    assert [batch.molecule_indices.tolist() for batch in batches] == [[0], [1], [2]]
