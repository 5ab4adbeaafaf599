import numpy as np
import pytest
from scipy.stats import spearmanr

from pseudosig_cli.inference.error_model import PredictionInterval
from pseudosig_cli.inference.gaussian_process import fit_gaussian_process
from pseudosig_cli.inference.intervals import IntervalCalibrator, VarianceCalibrator, compute_conformal_quantile


def make_data(row_count, seed, size_range=(5, 30)):
    """The noise grows with a covariate, and with the size."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(*size_range, row_count).astype(float)
    features = {"graph": rng.normal(size=(row_count, 3))}
    covariates = rng.random((row_count, 1))
    noise_std = 0.003 * sizes * np.exp(2 * covariates[:, 0])
    return features, np.sin(features["graph"]).sum(1) + noise_std * rng.normal(size=row_count), sizes, covariates


@pytest.fixture(scope="module")
def predict():
    features, targets, sizes, covariates = make_data(400, seed=0)
    fit = fit_gaussian_process(features, targets)
    calibrator = IntervalCalibrator.fit(fit, features, sizes, np.arange(400), covariates=covariates)

    def compute_errors_and_intervals(features, targets, sizes, covariates):
        mean, variance = fit.model.predict(features)
        return np.abs(targets - mean), calibrator.predict(variance, sizes, covariates)

    return compute_errors_and_intervals


def test_intervals_cover_and_rank_errors(predict):
    errors, intervals = predict(*make_data(2000, seed=1))
    assert 0.86 < (errors < intervals.half_width).mean() < 0.94
    assert ((errors / intervals.std) ** 2).mean() == pytest.approx(1, abs=0.25)
    assert spearmanr(errors, intervals.std)[0] > 0.45
    assert intervals.is_out_of_distribution.mean() < 0.06


def test_intervals_cover_larger_molecules(predict):
    errors, intervals = predict(*make_data(500, seed=2, size_range=(40, 90)))
    assert (errors < intervals.half_width).mean() > 0.85
    assert intervals.is_out_of_distribution.all()


def test_intervals_cover_distant_features(predict):
    features, _, sizes, covariates = make_data(500, seed=3)
    features["graph"] += 5
    errors, intervals = predict(features, np.sin(features["graph"]).sum(1), sizes, covariates)
    assert (errors < intervals.half_width).mean() > 0.85
    assert intervals.is_out_of_distribution.mean() > 0.95


def test_partial_errors_of_another_predictor_set_the_width():
    features, targets, sizes, _ = make_data(400, seed=0)
    fit = fit_gaussian_process(features, targets)
    errors = np.where(np.arange(400) < 250, np.random.default_rng(1).normal(0, 3, 400), np.nan)
    calibrator = IntervalCalibrator.fit(fit, features, sizes, np.arange(400), errors)
    test, _, test_sizes, _ = make_data(500, seed=1)
    half_widths = calibrator.predict(fit.model.predict(test)[1], test_sizes).half_width
    assert np.median(half_widths) == pytest.approx(1.645 * 3, rel=0.2)


def test_duplicates_do_not_narrow_intervals():
    features, targets, sizes, _ = make_data(150, seed=0)
    indices = np.repeat(np.arange(150), 2)
    features = {"graph": features["graph"][indices]}
    fit = fit_gaussian_process(features, targets[indices])
    calibrator = IntervalCalibrator.fit(fit, features, sizes[indices], indices)
    test, test_targets, test_sizes, _ = make_data(1000, seed=1)
    mean, variance = fit.model.predict(test)
    assert (np.abs(test_targets - mean) < calibrator.predict(variance, test_sizes).half_width).mean() > 0.84


def test_three_labels_give_finite_intervals():
    features, targets, sizes, _ = make_data(3, seed=0)
    fit = fit_gaussian_process(features, targets)
    calibrator = IntervalCalibrator.fit(fit, features, sizes, np.arange(3))
    half_widths = calibrator.predict(fit.model.predict(features)[1], sizes).half_width
    assert (np.isfinite(half_widths) & (half_widths > 0)).all()


def test_conformal_quantile_uses_finite_sample_rank():
    assert compute_conformal_quantile(np.arange(19.0, 0, -1)) == 18
    assert compute_conformal_quantile(np.ones(3)) == pytest.approx(2.353, abs=1e-3)  # Student's t, 3 degrees


def test_variance_calibrator_covers_near_the_labels_and_only_widens_away_from_them():
    random = np.random.default_rng(0)
    variance = random.lognormal(size=4000)
    errors = 3 * np.sqrt(variance) * random.normal(size=4000)
    calibrator = VarianceCalibrator.fit(errors[:2000], variance[:2000])
    shifted = PredictionInterval(np.full(2000, 5.0), np.full(2000, 8.0), np.zeros(2000, bool))
    near, far = (calibrator.predict(variance[2000:], shifted, np.full(2000, novelty)) for novelty in (0.0, 1.0))
    assert (np.abs(errors[2000:]) < near.half_width).mean() == pytest.approx(0.9, abs=0.025)
    np.testing.assert_allclose(near.std, 3 * np.sqrt(variance[2000:]), rtol=0.05)
    np.testing.assert_allclose(far.half_width, np.maximum(near.half_width, 8))
