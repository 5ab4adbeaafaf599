from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import expit, log_expit, softmax
from scipy.stats import multivariate_t

from examples.logistic import LogisticData


@pytest.mark.parametrize(("precision", "tolerance"), [(1.0, 0.021), (0.1, 0.08)])
def test_log_predictive_matches_importance_sampling(logistic, precision, tolerance):
    posterior = replace(logistic.data, precision=precision).fit_posterior(logistic.full_model)
    proposal = multivariate_t(posterior.mode, 2 * np.linalg.inv(posterior.hessian), df=5, seed=0)
    theta = proposal.rvs(100_000)
    joint = log_expit(theta @ (logistic.X.T * logistic.y)).sum(1) - precision / 2 * (theta**2).sum(1)
    expected = softmax(joint - proposal.logpdf(theta)) @ expit(theta @ (logistic.pool.T * logistic.pseudo_labels))
    assert_allclose(
        np.exp(posterior.compute_log_predictive(logistic.pool, logistic.pseudo_labels)), expected, atol=tolerance
    )


def test_log_predictive_equals_evidence_difference(logistic):

    def compute_log_evidence(X, y):  # λ = 1
        fit = minimize(lambda w: w @ w / 2 - log_expit(y * (X @ w)).sum(), np.zeros(4), tol=1e-9)
        hessian = np.eye(4) + (X.T * expit(X @ fit.x) * expit(-X @ fit.x)) @ X
        return -fit.fun - np.linalg.slogdet(hessian)[1] / 2

    updated_evidence = [
        compute_log_evidence(
            np.vstack([logistic.X, logistic.pool[i]]), np.append(logistic.y, logistic.pseudo_labels[i])
        )
        for i in range(5)
    ]
    expected = updated_evidence - compute_log_evidence(logistic.X, logistic.y)
    assert_allclose(
        logistic.data.fit_posterior(logistic.full_model).compute_log_predictive(logistic.pool, logistic.pseudo_labels)[
            :5
        ],
        expected,
        atol=1e-5,
    )


def test_newton_converges_on_separable_data(logistic):
    X = logistic.X
    y = np.sign(logistic.X[:, 1])
    posterior = LogisticData(X, y, 1e-6).fit_posterior(logistic.full_model)
    assert np.array_equal(posterior.predict(X), y)
    assert (posterior.compute_log_predictive(X, -y) < posterior.compute_log_predictive(X, y)).all()


def test_samples_match_laplace_mean_and_covariance(logistic):
    posterior = logistic.data.fit_posterior(logistic.full_model)
    theta = posterior.sample_parameters(50_000, np.random.default_rng(0))
    assert_allclose(theta.mean(0), posterior.mode, atol=0.015)
    assert_allclose(np.cov(theta.T) @ posterior.hessian, np.eye(4), atol=0.03)
