"""A log-linear model of the error scale, with conformal intervals from its cross-fitted residuals."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from pseudosig_cli.array_types import BoolArray, FloatArray

COVERAGE = 0.9
NOVELTY_QUANTILE = 0.98  # held-out molecules above it count as out of distribution
INTERVAL_SCALE_EXPONENT = 1.5
MAX_INTERVAL_SCALE = 20.0
FOLD_COUNT = 5
PENALTIES = (10.0, 30.0, 100.0, 300.0, 1e3, 1e4)
MIN_TOTAL_PENALTY = 10_000  # penalty × error count: few errors can favor a weak penalty by chance


@dataclass(frozen=True)
class PredictionInterval:
    std: FloatArray
    half_width: FloatArray  # of the 90% interval
    is_out_of_distribution: BoolArray

    def widen(self, mask: BoolArray, factor: float) -> "PredictionInterval":
        """Multiply the intervals in `mask` by `factor`, and mark them as out of distribution."""
        factors = np.where(mask, factor, 1)
        return PredictionInterval(self.std * factors, self.half_width * factors, self.is_out_of_distribution | mask)


@dataclass(frozen=True)
class ErrorModel:
    coefficients: FloatArray  # [covariates]; the log of the error scale is linear in them
    intercept: FloatArray
    log_scale_range: FloatArray  # [2]: minimum and maximum over the held-out molecules
    std_ratio: FloatArray  # to the error scale
    interval_ratio: FloatArray
    novelty_thresholds: FloatArray  # [measures]
    max_novelty_ratios: FloatArray  # [measures]: the multiple of the threshold at which intervals stop growing

    @classmethod
    def fit(
        cls, covariates: FloatArray, novelty: FloatArray, errors: FloatArray, max_novelty_ratios: FloatArray
    ) -> Self:
        """Fit to held-out molecules: `covariates` [n, columns], positive `novelty` [n, measures] and `errors` [n]."""
        magnitudes = np.abs(errors) + 1e-3 * np.abs(errors).mean() + 1e-12
        center = covariates.mean(axis=0)
        scale = np.maximum(covariates.std(axis=0), 1e-6)
        design = np.column_stack([np.ones(len(errors)), (covariates - center) / scale])
        penalties = [penalty for penalty in PENALTIES if penalty * len(errors) >= MIN_TOTAL_PENALTY]
        cross_fitted = {penalty: _cross_fit(design, magnitudes, penalty) for penalty in penalties}
        penalty = min(penalties, key=lambda penalty: _compute_laplace_loss(cross_fitted[penalty], magnitudes))
        weights = _fit_log_linear(design, magnitudes, penalty)
        thresholds = np.quantile(novelty, NOVELTY_QUANTILE, axis=0, method="higher")
        interval_scales = _compute_interval_scales(novelty / thresholds, max_novelty_ratios)
        ratios = magnitudes / np.exp(cross_fitted[penalty]) / interval_scales
        return cls(
            coefficients=weights[1:] / scale,
            intercept=np.array(weights[0] - center / scale @ weights[1:]),
            log_scale_range=np.array([(design @ weights).min(), (design @ weights).max()]),
            std_ratio=np.array(np.sqrt((ratios**2).mean())),
            interval_ratio=np.array(compute_conformal_quantile(ratios)),
            novelty_thresholds=thresholds,
            max_novelty_ratios=max_novelty_ratios,
        )

    def predict(self, covariates: FloatArray, novelty: FloatArray) -> PredictionInterval:
        novelty_ratios = novelty / self.novelty_thresholds
        log_scales = np.clip(covariates @ self.coefficients + self.intercept, *self.log_scale_range)
        scales = np.exp(log_scales) * _compute_interval_scales(novelty_ratios, self.max_novelty_ratios)
        return PredictionInterval(scales * self.std_ratio, scales * self.interval_ratio, novelty_ratios.max(axis=1) > 1)


def compute_conformal_quantile(ratios: FloatArray) -> float:
    """Return the bound below which a new ratio falls with probability COVERAGE."""
    rank = math.ceil((len(ratios) + 1) * COVERAGE)
    if rank <= len(ratios):
        return float(np.sort(ratios)[rank - 1])
    from scipy.special import stdtrit

    # The ranks of fewer than nine ratios give no bound, so assume normal errors.
    return float(max(ratios.max(), stdtrit(len(ratios), (1 + COVERAGE) / 2) * np.sqrt((ratios**2).mean())))


def _compute_interval_scales(novelty_ratios: FloatArray, max_novelty_ratios: FloatArray) -> FloatArray:
    """Return the product of `novelty_ratios`, each clipped to [1, `max_novelty_ratios`], as a capped power."""
    product = novelty_ratios.clip(1, max_novelty_ratios).prod(axis=1)
    return np.minimum(product**INTERVAL_SCALE_EXPONENT, MAX_INTERVAL_SCALE)


def _cross_fit(design: FloatArray, magnitudes: FloatArray, penalty: float) -> FloatArray:
    folds = np.arange(len(design)) % FOLD_COUNT
    log_scales = np.empty(len(design))
    for fold in np.unique(folds):
        weights = _fit_log_linear(design[folds != fold], magnitudes[folds != fold], penalty)
        log_scales[folds == fold] = design[folds == fold] @ weights
    return log_scales


def _compute_laplace_loss(log_scales: FloatArray, magnitudes: FloatArray) -> float:
    return float((log_scales + magnitudes * np.exp(-log_scales)).sum())


def _fit_log_linear(design: FloatArray, magnitudes: FloatArray, penalty: float) -> FloatArray:
    """Minimize the penalized Laplace loss by Fisher scoring. Column 0 of `design` is the unpenalized intercept."""
    penalties = np.r_[0, np.full(design.shape[1] - 1, penalty)]
    inverse = np.linalg.inv(design.T @ design + np.diag(penalties))
    weights = np.r_[np.log(magnitudes.mean()), np.zeros(design.shape[1] - 1)]
    for _ in range(40):
        step = inverse @ (design.T @ (magnitudes * np.exp(-design @ weights) - 1) - penalties * weights)
        weights += 0.5 * step / max(1, np.abs(design @ step).max())
    return weights
