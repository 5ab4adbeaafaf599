"""The error scale and conformal intervals, on synthetic errors."""

import numpy as np
import pytest

from pseudosig_cli.inference.error_model import ErrorModel, compute_conformal_quantile

UNBOUNDED_RATIOS = np.array([np.inf])


def sample_errors(rng, count):
    """Return covariates, novelty, and heavy-tailed errors whose scale depends on the first covariate."""
    covariates = rng.normal(size=(count, 3))
    return covariates, np.ones((count, 1)), np.exp(0.7 * covariates[:, 0]) * rng.standard_t(5, count)


@pytest.mark.parametrize("count", [20, 500])
def test_intervals_have_nominal_coverage(count):
    rng = np.random.default_rng(0)
    coverages = []
    for _ in range(2000 // count + 10):
        error_model = ErrorModel.fit(*sample_errors(rng, count), UNBOUNDED_RATIOS)
        (*inputs, errors) = sample_errors(rng, 2000)
        coverages.append(np.mean(np.abs(errors) <= error_model.predict(*inputs).half_width))
    assert 0.88 < np.mean(coverages) < 0.93


def test_std_matches_true_error_scale():
    rng = np.random.default_rng(0)
    error_model = ErrorModel.fit(*sample_errors(rng, 4000), UNBOUNDED_RATIOS)
    (covariates, novelty, _) = sample_errors(rng, 100)
    np.testing.assert_allclose(
        error_model.predict(covariates, novelty).std, np.exp(0.7 * covariates[:, 0]) * (5 / 3) ** 0.5, 0.2
    )


def test_intervals_widen_out_of_distribution():
    error_model = ErrorModel.fit(*sample_errors(np.random.default_rng(0), 200), np.array([3.0]))
    intervals = error_model.predict(np.zeros((4, 3)), np.array([[1.0], [2.0], [3.0], [4.0]]))
    assert intervals.is_out_of_distribution.tolist() == [False, True, True, True]
    assert 2 * intervals.half_width[0] <= intervals.half_width[1] < intervals.half_width[2] == intervals.half_width[3]


def test_conformal_quantile_is_finite_for_three_errors():
    assert 3 < compute_conformal_quantile(np.array([1.0, 2.0, 3.0])) < 10


@pytest.mark.parametrize("seed", range(10))
def test_std_is_nearly_constant_for_uninformative_covariates(seed):
    rng = np.random.default_rng(seed)
    error_model = ErrorModel.fit(rng.normal(size=(30, 17)), np.ones((30, 1)), rng.normal(size=30), UNBOUNDED_RATIOS)
    std = error_model.predict(rng.standard_cauchy((1000, 17)), np.ones((1000, 1))).std
    assert std.max() < 1.6 * std.min()
