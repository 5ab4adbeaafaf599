import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load, save

from pseudosig_cli.config.choices import CRITERION_NAMES
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.selection import selector as selector_module
from pseudosig_cli.selection.selector import Selector


def make_labeled_features(count, width=16, seed=0):
    """Features of rank 6 around a large mean, with a constant column, and labels with noise 0.1."""
    rng = np.random.default_rng(seed)
    latents = rng.normal(size=(count, 6))
    features = 30 + latents @ np.random.default_rng(width).normal(size=(6, width))
    features[:, 3] = 7
    return features.astype(np.float32), latents.sum(1) - 6 + rng.normal(scale=0.1, size=count)


@pytest.mark.parametrize("name", CRITERION_NAMES)
@pytest.mark.parametrize("count", [0, 7, 50])
def test_stored_selector_returns_sorted_candidates(name, count):
    pool = make_labeled_features(25, width=200, seed=1)
    selector = Selector.fit(make_labeled_features(20, width=200), pool=pool, selected_indices=[1, 5])
    result = Selector.from_arrays(load(save(selector.to_arrays()))).select_candidates(name, count, *pool)
    assert {len(column) for column in result} == {len(set(result.indices))} == {min(count, 25)}
    order = list(zip(result.tiers, result.scores, strict=True))
    assert order == sorted(order, reverse=True) and np.isfinite(result.scores).all()
    if name != "gsd":  # too slow to run twice
        assert_array_equal(result.scores, selector.select_candidates(name, count, *pool).scores)


@pytest.mark.parametrize("name", CRITERION_NAMES)
def test_constant_features_yield_intercept_only_model(name):
    selector = Selector.fit((np.full((20, 16), 0.1, dtype=np.float32), np.ones(20)))
    assert selector.model_sizes.tolist() == [1]
    result = selector.select_candidates(name, 3, *make_labeled_features(5))
    assert len(result.indices) == 3 and np.isfinite(result.scores).all()


@pytest.mark.parametrize("name", ["ppp", "multi-model", "occam", "multi-label", "multi-data", "alpha-cut", "gsd"])
def test_inaccurate_pseudo_labels_are_not_selected(name):
    features, labels = make_labeled_features(40, seed=1)
    labels[::2] += 1.5
    assert (Selector.fit(make_labeled_features(60)).select_candidates(name, 5, features, labels).indices % 2 == 1).all()


@pytest.mark.parametrize("name", ["confidence", "multi-label", "gsd"])
def test_selection_is_invariant_to_units(name):
    (X, y) = make_labeled_features(60)
    (pool, pseudo_labels) = make_labeled_features(20, seed=1)
    label_std = np.linspace(0.3, 0.01, 20)
    unscaled = Selector.fit((X, y)).select_candidates(name, 10, pool, pseudo_labels, ensemble_std=label_std)
    scaled = Selector.fit((X / 64, 27 * y + 5)).select_candidates(
        name, 10, pool / 64, 27 * pseudo_labels + 5, ensemble_std=27 * label_std
    )
    assert_array_equal(unscaled.indices, scaled.indices)
    assert_allclose(unscaled.scores, scaled.scores, rtol=1e-6)


def test_component_count_limits():
    noise = np.random.default_rng(0).normal(size=(400, 150))
    assert Selector.fit(make_labeled_features(400)).model_sizes.tolist() == [2, 4, 7]
    assert Selector.fit((noise[:20], noise[:20, 0])).model_sizes.tolist() == [3, 6, 11]
    assert Selector.fit((noise, noise[:, 0])).model_sizes.tolist() == [33, 65, 129]


def test_design_matrix_is_decorrelated_and_sorted_across_chunks(monkeypatch):
    features, _ = make_labeled_features(100)
    projection = selector_module.fit_projection(features)
    monkeypatch.setattr(selector_module, "CHUNK_SIZE", 30)
    X = selector_module.build_design_matrix(features, *projection)
    moments = X.T @ X / 100
    assert_allclose(moments, np.diag([1, *np.sort(np.diag(moments)[1:])[::-1]]), atol=1e-9)
    assert np.trace(moments) == pytest.approx(7)


def test_noise_variance_uses_true_labels_only():
    labeled = make_labeled_features(300)
    (features, labels) = make_labeled_features(300, seed=1)

    def estimate_noise_std(**options):
        return np.sqrt(Selector.fit(labeled, **options).noise_variances[-1]) * labeled[1].std()

    assert estimate_noise_std() == pytest.approx(0.1, rel=0.1)
    assert estimate_noise_std(validation=(features, labels + 1)) == pytest.approx(1, rel=0.1)
    assert estimate_noise_std(validation=(features[:3], labels[:3] + 1)) == estimate_noise_std()
    assert estimate_noise_std(pool=(features, labels + 1), selected_indices=range(300)) == estimate_noise_std()


def test_multi_data_penalizes_selection_bias():
    labeled = make_labeled_features(20)
    pool = make_labeled_features(200, seed=1)

    def compute_score_gap(selected_indices):
        selector = Selector.fit(labeled, pool=pool, selected_indices=selected_indices)
        ppp, robust = (selector.select_candidates(name, 200, *pool) for name in ("ppp", "multi-data"))
        return ppp.scores[ppp.indices.argsort()] - robust.scores[robust.indices.argsort()]

    assert_allclose(compute_score_gap([]), 0, atol=1e-9)
    assert_allclose(compute_score_gap(np.arange(200)), 0, atol=1e-9)  # D′ draws from the whole pool, so now D′ = D
    biased_indices = np.argsort(pool[1])[-30:]
    pool[1][biased_indices] += 1
    assert compute_score_gap(biased_indices)[biased_indices].mean() > 1


def test_invalid_input_errors():
    features, labels = make_labeled_features(20)
    selector = Selector.fit((features, labels))
    with pytest.raises(PseudosigError, match="Choose one of: random, confidence"):
        selector.select_candidates("best", 1, features, labels)
    with pytest.raises(PseudosigError, match="Cannot select -1"):
        selector.select_candidates("ppp", -1, features, labels)
    with pytest.raises(PseudosigError, match="at least 2 true labels"):
        Selector.fit((features[:1], labels[:1]))
    with pytest.raises(ValueError, match="one value for each"):
        selector.select_candidates("ppp", 1, features, labels[:, None])
    labels[4] = np.nan
    with pytest.raises(PseudosigError, match="candidates are NaN"):
        selector.select_candidates("ppp", 1, features, labels)
