import numpy as np
import pytest
import torch

from pseudosig_cli.backbone.batches import MoleculeStore
from pseudosig_cli.data.io import sources


@pytest.fixture(scope="session")
def build_qm9_graph():
    """`build_qm9_graph(cutoff, dtype)`: the sample's largest molecule and three others, as one padded batch."""
    sample = sources.load_molecules("qm9-sample")
    molecules = sample.take(np.array([sample.sizes.argmax(), 0, 1, 2]))

    def build_graph(cutoff, dtype=torch.float32):
        store = MoleculeStore(molecules, cutoff, torch.device("cpu"))
        indices = np.arange(len(molecules))
        graph = store.build_batch(torch.from_numpy(indices), store.get_batch_shape(indices)).graph
        graph.positions = graph.positions.to(dtype)
        return graph

    return build_graph


@pytest.fixture(scope="session")
def randomize_parameters():
    """Add noise to every parameter, so that no bias or output layer is zero."""

    def randomize(model):
        generator = torch.Generator().manual_seed(0)
        for parameter in model.parameters():
            parameter.data += 0.02 * torch.randn(parameter.shape, generator=generator)
        return model

    return randomize


@pytest.fixture(scope="session")
def radius_graph():
    """PyG's neighbor search by brute force: no compiled extension, no neighbor limit, and no pseudosig code."""

    def find_edges(pos, r, batch, loop=False, max_num_neighbors=None):
        is_edge = ((pos[:, None] - pos).norm(dim=2) < r) & (batch[:, None] == batch)
        return is_edge.fill_diagonal_(loop).nonzero().T

    return find_edges


@pytest.fixture(scope="session")
def triplets():
    """PyG's list of all paths k → j → i with k ≠ i, by brute force."""

    def enumerate_paths(edge_index, num_nodes):
        source, target = edge_index
        ji, kj = ((source[:, None] == target) & (target[:, None] != source)).nonzero().T
        return target, source, target[ji], source[ji], source[kj], kj, ji

    return enumerate_paths


@pytest.fixture
def pyg_models(monkeypatch, radius_graph, triplets):
    """PyG's models, runnable without pyg-lib and torch-sparse."""
    from torch_geometric.nn import models

    for module in (models.schnet, models.dimenet, models.visnet):
        monkeypatch.setattr(module, "radius_graph", radius_graph)
    monkeypatch.setattr(models.dimenet, "triplets", triplets)
    return models
