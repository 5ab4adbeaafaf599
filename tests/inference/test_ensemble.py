"""Running several models over shared batches."""

import numpy as np
import torch

from pseudosig_cli.backbone import neighbors
from pseudosig_cli.backbone.batches import MoleculeStore
from pseudosig_cli.config.resolution import resolve_config
from pseudosig_cli.data.io import sources
from pseudosig_cli.inference.ensemble import run_model, run_models
from pseudosig_cli.nn.model import build_model


def test_run_models_builds_one_neighbor_list_per_batch(monkeypatch):
    store = MoleculeStore(sources.load_molecules("qm9-sample").take(np.arange(60)), 5.0, torch.device("cpu"))
    config = resolve_config({"recipe": "supervised", "backbone_options": {"features": 32, "layers": 1}})
    models = [build_model(config, seed) for seed in range(3)]
    for model in models:
        model.encoder.backbone.batch_edges = 2000
    indices = np.random.default_rng(0).permutation(60)
    expected = [run_model(model, store, indices).mean for model in models]
    batch_count = len(list(store.iterate_batches(indices, 2000)))

    calls = []
    find_edges = neighbors.find_edges_numba
    monkeypatch.setattr(neighbors, "find_edges_numba", lambda *args: calls.append(args) or find_edges(*args))
    outputs = run_models(models, store, indices, feature_models=models[:1])
    assert len(calls) == batch_count > 1
    np.testing.assert_array_equal([outputs[model].mean for model in models], expected)
    assert [outputs[model].features.shape[1] > 0 for model in models] == [True, False, False]
