"""Batch selection and gradient sketches against exact computations."""

import numpy as np
import pytest
import torch

from pseudosig_cli.backbone.batches import MoleculeStore
from pseudosig_cli.config.resolution import resolve_config
from pseudosig_cli.data.io import sources
from pseudosig_cli.inference import acquisition
from pseudosig_cli.inference.gaussian_process import Posterior
from pseudosig_cli.nn.model import build_model


def compute_variances(posterior, labeled):
    covariance = posterior.covariance.astype(float)
    cross = covariance[labeled]
    explained = np.linalg.solve(cross[:, labeled] + np.diag(posterior.noise[labeled]), cross)
    return covariance.diagonal() - (explained * cross).sum(0) + posterior.noise


@pytest.mark.parametrize("scales", [[1], [1, 1000]])
def test_select_batch_matches_conditioning_on_every_candidate(scales):
    rng = np.random.default_rng(0)
    factors = [scale * rng.normal(size=(40, 15)) * rng.lognormal(size=(40, 1)) for scale in scales]
    posteriors = [
        Posterior((factor @ factor.T).astype(np.float32), scale**2 * rng.uniform(0.5, 2, 40))
        for factor, scale in zip(factors, scales, strict=True)
    ]
    expected = []

    def compute_relative_reduction(posterior, index):
        before, after = (compute_variances(posterior, labeled) for labeled in (expected, [*expected, index]))
        return ((before - after) / np.sqrt(before)).sum() / np.sqrt(before).sum()

    for _ in range(10):
        remaining = sorted(set(range(40)) - set(expected))
        expected.append(max(remaining, key=lambda i: sum(compute_relative_reduction(each, i) for each in posteriors)))
    assert acquisition.select_batch(posteriors, 10).tolist() == expected


def test_select_batch_orders_common_rows_then_outlier_then_duplicates():
    clusters = np.repeat([0, 1, 2], [1, 10, 20])
    covariance = (clusters[:, None] == clusters) * np.where(clusters == 0, 2, 1)
    selected = acquisition.select_batch([Posterior(covariance.astype(np.float32), np.full(31, 9.0))], 31)
    assert clusters[selected[:3]].tolist() == [2, 1, 0]
    assert sorted(selected) == list(range(31))


def test_gradient_sketches_preserve_distances(monkeypatch):
    monkeypatch.setattr(acquisition, "SKETCH_WIDTH", 20_000)
    store = MoleculeStore(sources.load_molecules("qm9-sample").take(np.arange(6)), 5.0, torch.device("cpu"))
    model = build_model(
        resolve_config({"recipe": "supervised", "backbone": "schnet", "backbone_options": {"features": 8}}), 0
    )
    weights = [
        p for name, p in model.named_parameters() if p.ndim == 2 and "filter" not in name and "embed" not in name
    ]
    gradients = []
    for batch in store.iterate_batches(np.arange(6), edges_per_batch=1):
        parts = torch.autograd.grad(model(batch.graph).head_outputs[0][0, 0], weights)
        gradients.append(torch.cat([part.flatten() for part in parts]))
    sketches = acquisition.compute_gradient_sketches(model, store)
    np.testing.assert_allclose(torch.pdist(sketches), torch.pdist(torch.stack(gradients)), rtol=0.05)
