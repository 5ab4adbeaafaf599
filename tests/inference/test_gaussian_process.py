from dataclasses import replace

import numpy as np
import pytest

from pseudosig_cli.inference import gaussian_process
from pseudosig_cli.inference.gaussian_process import fit_exact_gaussian_process, fit_gaussian_process, split_by_group


def make_data(row_count, seed=0):
    rng = np.random.default_rng(seed)
    features = {"signal": rng.normal(size=(row_count, 2)), "irrelevant": rng.normal(size=(row_count, 30))}
    targets = np.sin(features["signal"][:, 0]) + 0.5 * features["signal"][:, 1] + 0.05 * rng.normal(size=row_count)
    return features, targets


def compute_dense_covariance(model, first, second):
    linear = 1
    squared_distances = 0
    for name, block in model.blocks.items():
        x, y = ((features[name] - block.center) / block.scale for features in (first, second))
        linear += block.linear_weight * x @ y.T
        squared_distances += block.distance_weight * ((x[:, None] - y) ** 2).sum(2)
    radii = np.sqrt(3 * squared_distances)
    return linear + model.amplitude * (1 + radii) * np.exp(-radii)


def compute_dense_posterior(model, train, targets, test):
    covariance = compute_dense_covariance(model, train, train) + model.noise * np.eye(len(targets))
    cross = compute_dense_covariance(model, test, train)
    prior_variance = compute_dense_covariance(model, test, test).diagonal() + model.noise
    solved = np.linalg.solve(covariance, cross.T).T
    return solved @ targets, prior_variance - (solved * cross).sum(1)


def take_rows(features, indices):
    return {name: values[indices] for name, values in features.items()}


def test_posterior_matches_dense_formula(monkeypatch):
    monkeypatch.setattr(gaussian_process, "CHUNK_SIZE", 7)
    features, targets = make_data(60)
    test, _ = make_data(20, seed=1)
    model = fit_gaussian_process(features, targets).model
    expected_mean, expected_variance = compute_dense_posterior(model, features, targets, test)
    mean, variance = model.predict(test)
    np.testing.assert_allclose(mean, expected_mean, atol=2e-3)
    np.testing.assert_allclose(variance, expected_variance, rtol=2e-2)
    np.testing.assert_allclose(model.predict(take_rows(test, [9])), [mean[9:10], variance[9:10]], atol=1e-7)


@pytest.mark.parametrize("names", [["signal", "irrelevant"], ["signal"]])
def test_posterior_covariance_of_given_blocks_matches_dense_formula(names):
    features, targets = make_data(30)
    test, _ = make_data(10, seed=1)
    model = fit_gaussian_process(features, targets).model
    posterior = model.compute_posterior({name: test[name] for name in names})
    model = replace(model, blocks={name: model.blocks[name] for name in names})
    covariance = compute_dense_covariance(model, features, features) + model.noise * np.eye(30)
    cross = compute_dense_covariance(model, features, test)
    expected = compute_dense_covariance(model, test, test) - cross.T @ np.linalg.solve(covariance, cross)
    np.testing.assert_allclose(posterior.covariance, expected, atol=0.01 * expected.max())
    np.testing.assert_allclose(posterior.noise, model.noise, rtol=1e-2)


def test_posterior_counts_missing_block_as_noise():
    model = fit_gaussian_process(*make_data(30)).model
    test, _ = make_data(3, seed=1)
    test["signal"][0] = np.nan
    posterior = model.compute_posterior(test)
    assert posterior.noise[0] > 10 * posterior.noise[1]
    np.testing.assert_allclose(posterior.covariance.diagonal() + posterior.noise, model.predict(test)[1], rtol=2e-2)


def test_weights_identify_relevant_block_and_noise():
    model = fit_gaussian_process(*make_data(200)).model
    assert model.blocks["signal"].distance_weight > 100 * model.blocks["irrelevant"].distance_weight
    assert model.noise**0.5 == pytest.approx(0.05, rel=0.3)


def test_nested_predictions_ignore_their_own_targets():
    features, targets = make_data(30)
    groups = split_by_group(np.arange(30) // 2)
    changed_targets = targets + 3 * (np.arange(30) // 2 == 4)
    expected, actual = (gaussian_process.predict_nested(features, each, groups) for each in (targets, changed_targets))
    np.testing.assert_allclose(actual[8:10], expected[8:10], atol=1e-5)
    assert np.abs(expected - targets).mean() < 0.5 * np.abs(targets).mean()


def test_held_out_predictions_match_refits():
    features, targets = make_data(60)
    fit = fit_gaussian_process(features, targets)
    folds = split_by_group(np.arange(60) % 7)[:3]
    mean, variance = fit.predict_held_out(folds)
    for fold in folds:
        rest = np.setdiff1d(np.arange(60), fold)
        expected = compute_dense_posterior(
            fit.model, take_rows(features, rest), targets[rest], take_rows(features, fold)
        )
        np.testing.assert_allclose(mean[fold], expected[0], atol=2e-3)
        np.testing.assert_allclose(variance[fold], expected[1], rtol=2e-2)
    np.testing.assert_array_equal(np.isnan(mean), np.arange(60) % 7 >= 3)


def test_reference_limit_bounds_size_and_uses_every_label(monkeypatch):
    monkeypatch.setattr(gaussian_process, "MAX_INDUCING_SIZE", 60)
    features, targets = make_data(600)
    test, test_targets = make_data(300, seed=1)
    fit = fit_gaussian_process(features, targets)
    assert fit.model.variance_reduction.shape == (60, 60)
    subset_model = fit_gaussian_process(take_rows(features, slice(60)), targets[:60]).model
    full_error, subset_error = (np.abs(m.predict(test)[0] - test_targets).mean() for m in (fit.model, subset_model))
    assert full_error < subset_error

    fold = np.arange(200)  # larger than the reference set
    precision = (np.eye(600) - fit.hat_factor @ fit.hat_factor.T) / np.outer(fit.noise_std, fit.noise_std)
    covariance = np.linalg.inv(precision[:200, :200])
    mean, variance = fit.predict_held_out([fold])
    np.testing.assert_allclose(mean[fold], targets[fold] - covariance @ (precision @ targets)[fold], atol=1e-6)
    np.testing.assert_allclose(variance[fold], covariance.diagonal(), rtol=1e-6)


def test_exact_fit_matches_refits_with_variance_from_leading_rows(monkeypatch):
    monkeypatch.setattr(gaussian_process, "MAX_INDUCING_SIZE", 25)
    monkeypatch.setattr(gaussian_process, "CHUNK_SIZE", 16)
    features, targets = make_data(60)
    fit = fit_exact_gaussian_process(features, targets)
    leading = np.flatnonzero(fit.reference_indices < 25)

    def check_posterior(actual, test, excluded):
        rest = np.setdiff1d(np.arange(60), excluded)
        mean, _ = compute_dense_posterior(fit.model, take_rows(features, rest), targets[rest], test)
        rest = np.setdiff1d(leading, excluded)
        _, variance = compute_dense_posterior(fit.model, take_rows(features, rest), targets[rest], test)
        np.testing.assert_allclose(actual[0], mean, atol=2e-3)
        np.testing.assert_allclose(actual[1], variance, rtol=2e-2)

    test, _ = make_data(20, seed=1)
    check_posterior(fit.model.predict(test), test, [])
    folds = [*split_by_group(np.arange(50) % 3), np.setdiff1d(np.arange(50, 60), leading)]
    mean, variance = fit.predict_held_out(folds)
    for fold in folds:
        check_posterior((mean[fold], variance[fold]), take_rows(features, fold), fold)


def test_missing_block_raises_variance_to_match_errors():
    features, targets = make_data(200)
    features["signal"][:10] = np.nan
    model = fit_gaussian_process(features, targets).model
    test, test_targets = make_data(200, seed=1)
    assert np.abs(model.predict(test)[0] - test_targets).mean() < 0.08
    mean, variance = model.predict(test | {"signal": np.full((200, 2), np.nan)})
    assert 0.4 < np.sqrt(((mean - test_targets) ** 2 / variance).mean()) < 1.3


def test_constant_and_mostly_missing_blocks_are_ignored():
    features, targets = make_data(40)
    rare = np.where(np.arange(40)[:, None] < 10, features["signal"], np.nan)
    model = fit_gaussian_process(features | {"constant": np.ones((40, 3)), "rare": rare}, targets).model
    assert set(model.blocks) == set(features)


@pytest.mark.parametrize("row_count", [1, 3])
def test_identical_rows_give_finite_predictions(row_count):
    features = {"constant": np.ones((row_count, 2))}
    assert np.isfinite(fit_gaussian_process(features, np.zeros(row_count)).model.predict(features)).all()


def test_training_size_is_limited():
    with pytest.raises(ValueError, match="got 100000"):
        fit_gaussian_process({}, np.zeros(100_000))
