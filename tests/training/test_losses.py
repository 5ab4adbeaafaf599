"""Eq. 5, the batches that estimate it, and the masked loss against NumPy."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pseudosig_cli.backbone import ops
from pseudosig_cli.backbone.batches import BatchShape, MoleculeStore
from pseudosig_cli.config.resolution import resolve_config
from pseudosig_cli.data.io import sources
from pseudosig_cli.data.targets import TargetSpec
from pseudosig_cli.inference.ensemble import run_model, run_models
from pseudosig_cli.nn.distributions import NormalInverseGamma, PointEstimate
from pseudosig_cli.nn.model import build_model
from pseudosig_cli.training.job import TrainingJob
from pseudosig_cli.training.losses import BatchSampler, LossTerm, MaskedLoss, WeightedLabels, build_label_loss
from pseudosig_cli.training.pseudo_labels import add_relabeling

CONFIG = resolve_config({"recipe": "supervised", "batch_size": 12, "backbone_options": {"features": 32, "layers": 1}})
TARGETS = [TargetSpec("homo")]
RNG = np.random.default_rng(0)
LABELED = WeightedLabels(np.arange(12), RNG.normal(size=12), np.ones(12))
POOL = WeightedLabels(np.arange(12, 60), RNG.normal(size=48), RNG.lognormal(sigma=2, size=48))


@pytest.fixture(scope="module")
def molecules():
    return sources.load_molecules("qm9-sample").take(np.arange(60))


@pytest.fixture(scope="module")
def store(molecules):
    return MoleculeStore(molecules, 5.0, torch.device("cpu"))


def build_batch(store, indices):
    return store.build_batch(torch.tensor(indices), store.get_batch_shape(indices))


def compute_mean_loss(label_sets, store, step_count, config=CONFIG):
    model = build_model(CONFIG, 0)
    loss = build_label_loss(label_sets, TARGETS, NormalInverseGamma, store, config)
    batches = loss.sampler.sample_batches(0, 0, step_count)
    return np.mean([loss(model, build_batch(store, indices)).item() for indices in batches])


@pytest.mark.parametrize(("fraction", "step_count"), [(0.5, 8), (0.25, 16)])  # whole epochs of both sets
def test_label_loss_averages_to_equation_5(store, fraction, step_count):
    def compute_losses(labels):
        distribution = run_model(build_model(CONFIG, 0), store, labels.indices).distribution
        return distribution.compute_loss(torch.tensor(labels.values), 0.5).numpy()

    pool_loss = np.average(compute_losses(POOL), weights=POOL.weights)
    expected = 2 * fraction * compute_losses(LABELED).mean() + 2 * (1 - fraction) * pool_loss
    config = CONFIG.model_copy(update={"labeled_batch_fraction": fraction})
    assert compute_mean_loss([LABELED, POOL], store, step_count, config) == pytest.approx(expected, rel=1e-5)


def test_label_loss_depends_on_weight_order(store):
    permuted = WeightedLabels(POOL.indices, POOL.values, POOL.weights[::-1])
    assert compute_mean_loss([LABELED, permuted], store, 8) != pytest.approx(
        compute_mean_loss([LABELED, POOL], store, 8), rel=1e-3
    )


def test_label_loss_masks_missing_labels_of_each_target(store):
    rng = np.random.default_rng(0)
    indices = rng.permutation(60)[:12]
    values = rng.normal(size=(12, 2))
    values[[0, 3, 4], 0] = np.nan
    values[[4, 7], 1] = np.nan
    weights = rng.lognormal(size=12)
    targets = [TargetSpec("homo"), TargetSpec("lumo", loss_weight=0.25)]
    model = build_model(CONFIG, 0, "point", target_count=2)
    loss = build_label_loss([WeightedLabels(indices, values, weights)], targets, PointEstimate, store, CONFIG)
    actual = loss(model, build_batch(store, indices))

    means = np.column_stack([run_models([model], store, indices, target_index=index)[model].mean for index in (0, 1)])
    expected = np.nansum(np.abs(means - values) * [1, 0.25] * weights[:, None]) / weights.sum()
    assert actual.item() == pytest.approx(expected, rel=1e-5)
    gradients = torch.autograd.grad(actual, [head.bias for head in model.heads])
    expected_gradients = np.nansum(np.sign(means - values) * [1, 0.25] * weights[:, None], axis=0) / weights.sum()
    np.testing.assert_allclose(torch.cat(gradients), expected_gradients, atol=1e-6)


def test_atom_loss_masks_missing_labels_and_padding(molecules, store):
    rng = np.random.default_rng(0)
    labels = rng.normal(size=(len(molecules.numbers), 2))
    labels[molecules.numbers == 1, 0] = np.nan
    indices = np.array([41, 0, 17, 59])
    targets = [TargetSpec("shift", scope="atom"), TargetSpec("charge", scope="atom", loss_weight=3.0)]
    term = LossTerm.create(
        targets, torch.tensor(labels), lambda output, y: (output.readout.atom_outputs[:, :2] - y).abs()
    )
    model = build_model(CONFIG, 0)
    padded_batch = store.build_batch(torch.tensor(indices), BatchShape(256, 4096))
    actual = MaskedLoss(BatchSampler([indices], 4), [term], divisor=4)(model, padded_batch)

    expected = 0
    for index in indices:
        outputs = model(build_batch(store, np.array([index])).graph).readout.atom_outputs.detach().numpy()
        errors = outputs[: molecules.sizes[index], :2] - labels[molecules.get_atom_slice(index)]
        expected += np.nansum(np.abs(errors) * [1, 3]) / 4
    assert actual.item() == pytest.approx(expected, rel=1e-5)


def test_position_noise_matches_displaced_molecules(molecules):
    """With a cutoff that includes all pairs, the kept edges are also those of the displaced molecules."""
    store = MoleculeStore(molecules, 20.0, torch.device("cpu"))
    config = resolve_config({"recipe": "supervised", "backbone_options": {"features": 32, "layers": 1, "cutoff": 20}})
    model = build_model(config, 0)
    loss = build_label_loss([LABELED], TARGETS, NormalInverseGamma, store, CONFIG)
    batch = build_batch(store, LABELED.indices)
    torch.manual_seed(0)
    actual = replace(loss, position_noise=torch.full((60,), 0.3))(model, batch).item()
    assert actual != pytest.approx(loss(model, batch).item(), rel=1e-4)

    torch.manual_seed(0)
    atom_count = molecules.offsets[len(LABELED.indices)]
    store.positions[:atom_count] += 0.3 * torch.randn(batch.graph.positions.shape)[:atom_count]
    assert actual == pytest.approx(loss(model, build_batch(store, LABELED.indices)).item(), rel=1e-5)


def test_edges_displaced_beyond_cutoff_have_zero_filter(store):
    graph = build_batch(store, LABELED.indices).graph
    displaced = graph.displace_atoms(0.5 * graph.positions)
    expected = 0.5 + 0.5 * np.cos(np.pi * np.minimum(1.5 * graph.distances.numpy() / 5, 1))
    np.testing.assert_allclose(ops.lookup(displaced, ops.gaussian_basis(5.0, 2)[1])[:, 0], expected, atol=1e-5)


def test_sample_batches_depends_only_on_seed_and_step():
    sampler = BatchSampler([np.arange(7), np.arange(7, 40)], 10)
    batches = sampler.sample_batches(3, 0, 30)
    np.testing.assert_array_equal(sampler.sample_batches(3, 11, 9), batches[11:20])
    assert (sampler.sample_batches(4, 0, 30) != batches).any()
    assert sorted(batches[:, 5:].ravel()[:33]) == list(range(7, 40))


def test_relabeling_replaces_only_pool_labels(store):
    model = build_model(CONFIG, 0)
    loss = build_label_loss([LABELED, POOL], TARGETS, NormalInverseGamma, store, CONFIG)
    dataset = SimpleNamespace(store=store, get_rows=lambda indices: indices)
    job = add_relabeling(TrainingJob(0, model, loss, 1e-3, None), dataset, epochs_per_round=1)
    job.before_step(loss.sampler.sample_batches(0, 0, 8), 0)
    expected = [*LABELED.values, *run_model(model, store, POOL.indices).mean]
    np.testing.assert_allclose(loss.terms[0].labels[:, 0], expected, atol=1e-6)


@pytest.mark.parametrize("backbone", ["schnet", "dimenetpp", "painn"])
def test_bfloat16_affects_gradients_slightly_and_not_predictions(backbone, store):
    batch = build_batch(store, np.arange(60))
    loss = build_label_loss([LABELED, POOL], TARGETS, NormalInverseGamma, store, CONFIG)
    gradients = []
    means = []
    for precision in ("float32", "bfloat16"):
        settings = {"recipe": "supervised", "backbone": backbone, "precision": precision}
        model = build_model(resolve_config(settings | {"backbone_options": {"features": 32}}), 0)
        parts = torch.autograd.grad(loss(model.train(), batch), list(model.parameters()), materialize_grads=True)
        gradients.append(torch.cat([part.flatten() for part in parts]))
        means.append(run_model(model, store, POOL.indices).mean)
    assert 1e-5 < (gradients[0] - gradients[1]).norm() / gradients[0].norm() < 0.1
    np.testing.assert_array_equal(*means)
