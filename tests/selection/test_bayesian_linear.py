from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal, norm

from benchmarks.rank_one import select_ppp_sequentially
from pseudosig_cli.selection.bayesian_linear import estimate_noise_variances, predict_nested_models


def compute_log_evidence(X, y, precision, noise):
    return multivariate_normal.logpdf(y, cov=X @ X.T / precision + noise * np.eye(len(y)))


def test_log_predictive_equals_evidence_difference(gaussian):
    for model in gaussian.models:
        for prior in gaussian.data.credal_set:
            constants = (
                gaussian.data.precision * prior.precision_scale,
                gaussian.data.noise_variances[model] * prior.noise_scale,
            )
            updated_evidence = [
                compute_log_evidence(np.vstack([gaussian.X, x])[:, model], np.append(gaussian.y, y), *constants)
                for x, y in zip(gaussian.pool[:4], gaussian.pseudo_labels[:4], strict=True)
            ]
            expected = updated_evidence - compute_log_evidence(gaussian.X[:, model], gaussian.y, *constants)
            assert_allclose(
                gaussian.data.fit_posterior(model, prior).compute_log_predictive(gaussian.pool, gaussian.pseudo_labels)[
                    :4
                ],
                expected,
                atol=1e-10,
            )


def test_projection_cache_is_keyed_by_input(gaussian):
    posterior = gaussian.data.fit_posterior(gaussian.full_model)
    forward = posterior.predict(gaussian.pool)
    assert_allclose(posterior.predict(gaussian.pool[::-1]), forward[::-1])


def test_rank_one_updates_match_refits(gaussian):
    data = gaussian.data
    remaining = list(range(30))
    for index, score in select_ppp_sequentially(
        data.fit_posterior(gaussian.full_model), gaussian.pool, gaussian.pseudo_labels
    ):
        scores = data.fit_posterior(gaussian.full_model).compute_log_predictive(
            gaussian.pool[remaining], gaussian.pseudo_labels[remaining]
        )
        assert index == remaining.pop(scores.argmax())
        assert score == pytest.approx(scores.max(), abs=1e-12)
        data = data.add_samples(gaussian.pool[[index]], gaussian.pseudo_labels[[index]])
    assert not remaining


def test_nested_predictions_match_refits(gaussian):
    data = replace(gaussian.data, noise_variances=dict.fromkeys(gaussian.models, 0.3))
    means, leverages = predict_nested_models(
        data.gram, data.cross_product, data.precision * 0.3, np.array([2, 3, 4]), gaussian.pool
    )
    assert_allclose(means, [data.fit_posterior(model).predict(gaussian.pool) for model in gaussian.models], atol=1e-12)
    assert_allclose(
        0.3 * (1 + leverages),
        [data.fit_posterior(model).predict_variance(gaussian.pool) for model in gaussian.models],
        atol=1e-12,
    )


def test_noise_variances_match_holdout_and_leave_one_out_errors(gaussian):
    sizes = np.array([2, 3, 4])

    def compute_residuals(size, train, X, y):
        return y - X[..., :size] @ np.linalg.lstsq(gaussian.X[train, :size], gaussian.y[train])[0]

    holdout_errors = [
        np.mean(compute_residuals(size, slice(None), gaussian.pool, gaussian.pseudo_labels) ** 2) for size in sizes
    ]
    leave_one_out_errors = [
        np.mean([compute_residuals(size, np.arange(16) != i, gaussian.X[i], gaussian.y[i]) ** 2 for i in range(16)])
        for size in sizes
    ]
    assert_allclose(
        estimate_noise_variances(
            (gaussian.X, gaussian.y), (gaussian.pool, gaussian.pseudo_labels), sizes, precision=1e-10
        ),
        holdout_errors,
    )
    assert_allclose(
        estimate_noise_variances((gaussian.X, gaussian.y), None, sizes, precision=1e-10), leave_one_out_errors
    )


def test_mean_sampled_likelihood_matches_predictive(gaussian):
    posterior = gaussian.data.fit_posterior(gaussian.models[1])
    theta = posterior.sample_parameters(50_000, np.random.default_rng(0))
    precision = gaussian.data.precision * np.eye(3) + gaussian.X[:, :3].T @ gaussian.X[:, :3] / posterior.noise_variance
    assert_allclose(np.cov(theta.T) @ precision, np.eye(3), atol=0.03)
    log_likelihoods = posterior.compute_log_likelihood(gaussian.pool, gaussian.pseudo_labels, theta)
    assert_allclose(
        log_likelihoods[:, 0],
        norm.logpdf(gaussian.pseudo_labels, gaussian.pool[:, :3] @ theta[0], np.sqrt(posterior.noise_variance)),
    )
    assert_allclose(
        np.exp(log_likelihoods).mean(1),
        np.exp(posterior.compute_log_predictive(gaussian.pool, gaussian.pseudo_labels)),
        atol=0.005,
    )
