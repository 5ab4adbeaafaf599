"""Conformal 90% intervals, calibrated on held-out errors from random and from shifted folds.

The log of the typical error is linear in the log of a Gaussian process's posterior deviation, in the caller's
covariates, and in two excesses over quantiles of the training molecules: of that deviation, and of the size.
Shifted folds (clusters, and the largest molecules) supply the errors from which the excesses' effects are fitted.

A predictor that is too costly to refit on shifted folds, such as a network or a stack, needs only its errors on
random folds. Its shifted error is that error plus the change in the Gaussian process's own prediction.
"""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy
from numpy.typing import NDArray

from pseudosig_cli.array_types import BoolArray, FloatArray, IndexArray
from pseudosig_cli.inference.error_model import COVERAGE, PredictionInterval, compute_conformal_quantile
from pseudosig_cli.inference.gaussian_process import FeatureBlocks, GaussianProcess, ProcessFit, split_by_group

EXCESS_QUANTILES = (0.6, 0.95)  # of the training rows' posterior deviations and sizes
FAMILIAR_QUANTILE = 0.98  # of the posterior deviations
CLUSTER_COUNT = 6
SIZE_FRACTIONS = (0.2, 0.4)
MIN_SHIFTED_FOLD_SIZE = 20
MAX_WIDENING = 1.7  # larger limits widen intervals on cluster splits without raising their coverage much
SHIFTED_WEIGHT = 0.5  # shifted folds repeat rows of the random folds
# Priors on the exponents of the two excesses and of the posterior deviation. They matter with few labels.
PRIOR_MEANS = (0.1, 1.0, 0.8)
PRIOR_STDS = (0.2, 0.2, 0.2)
COVARIATE_PRIOR_STD = 0.2  # of the effect over a covariate's whole range
COVARIATE_BLOCKS = ("xtb_gap", "xtb_solvation", "xtb_interactions", "rdkit_properties", "element")


@dataclass(frozen=True)
class IntervalCalibrator:
    """Its inputs are [log posterior deviation, log size, covariates]."""

    input_range: FloatArray  # [2, inputs]; the linear terms are clipped to the range on random folds
    excess_thresholds: FloatArray  # [2], of the first two inputs
    familiar_limits: FloatArray  # [2], likewise
    coefficients: FloatArray  # [2 excesses + inputs]
    std_ratio: float  # to the exponential of the linear model
    interval_ratio: float
    widening: float  # a further factor, reached at the familiar limit of the posterior deviation

    def predict(
        self, variance: FloatArray, sizes: FloatArray, covariates: FloatArray | None = None
    ) -> PredictionInterval:
        """The arguments are as in `fit`, with the `variance` of `GaussianProcess.predict`."""
        inputs = _stack_inputs(variance, sizes, covariates)
        design = _build_design(inputs, self.excess_thresholds, self.input_range)
        novelty = _compute_novelty(design, self.excess_thresholds, self.familiar_limits)
        scale = np.exp(design @ self.coefficients) * self.widening**novelty
        return PredictionInterval(scale * self.std_ratio, scale * self.interval_ratio, self._exceeds_limits(inputs))

    def compute_novelty(self, variance: FloatArray, sizes: FloatArray) -> FloatArray:
        """Return 0 for typical rows, rising to 1 for those that are out of distribution."""
        inputs = _stack_inputs(variance, sizes, None)
        novelty = _compute_novelty(
            (inputs - self.excess_thresholds).clip(0), self.excess_thresholds, self.familiar_limits
        )
        return np.where(self._exceeds_limits(inputs), 1, novelty)

    def _exceeds_limits(self, inputs: FloatArray) -> BoolArray:
        return (inputs[:, :2] - self.familiar_limits).max(1) > 0

    @classmethod
    def fit(
        cls,
        process: ProcessFit,
        features: FeatureBlocks,
        sizes: FloatArray,
        group_ids: NDArray[Any],
        errors: FloatArray | None = None,
        covariates: FloatArray | None = None,
    ) -> Self:
        """Calibrate on the training rows of `process`, with clusters from the block "graph" of their `features`.

        `sizes` are heavy-atom counts. Rows that share `group_ids` are held out together. `errors` are the labels
        minus the held-out predictions of the predictor to calibrate, NaN where unknown; by default, those of
        `process`. `covariates` [rows, columns] may correlate with the log of the error.
        """
        mean, variance = process.predict_held_out(split_by_group(group_ids))
        errors = process.targets - mean if errors is None else errors
        is_known = np.isfinite(errors)
        if not is_known.any():
            raise ValueError(f"errors needs at least one finite value; all {len(errors)} are missing.")
        inputs = _stack_inputs(variance, sizes, covariates)
        input_range = np.nan_to_num([np.fmin.reduce(inputs[is_known]), np.fmax.reduce(inputs[is_known])])
        thresholds = np.array([np.quantile(inputs[:, column], q) for column, q in enumerate(EXCESS_QUANTILES)])
        designs = [_build_design(inputs, thresholds, input_range)[is_known]]
        held_out_errors = [errors[is_known]]
        for fold, is_size_shift in _generate_shifted_folds(features, sizes, group_ids):
            shifted_mean, shifted_variance = process.predict_held_out([fold])
            fold_thresholds = thresholds.copy()
            if is_size_shift:
                fold_thresholds[1] = np.quantile(inputs[np.isnan(shifted_mean), 1], EXCESS_QUANTILES[1])
            is_used = is_known & np.isfinite(shifted_mean)
            shifted_inputs = _stack_inputs(shifted_variance, sizes, covariates)
            designs.append(_build_design(shifted_inputs, fold_thresholds, input_range)[is_used])
            held_out_errors.append((errors + mean - shifted_mean)[is_used])
        coefficients = _fit_log_scale(designs, held_out_errors)
        # The kernel's weights have seen the held-out labels; this is Akaike's final prediction error correction.
        optimism = math.sqrt(1 + 2 * len(process.model.blocks) / len(errors))
        ratios = optimism * np.abs(held_out_errors[0]) / np.exp(designs[0] @ coefficients) + 1e-12
        limits = np.array([np.quantile(inputs[:, 0], FAMILIAR_QUANTILE, method="higher"), inputs[:, 1].max()])
        std_ratio = math.sqrt((ratios**2).mean())
        interval_ratio = compute_conformal_quantile(ratios)
        # A new shift may resemble the worst fold rather than the average one.
        log_widening = 0.0
        for design, fold_errors in zip(designs[1:], held_out_errors[1:], strict=True):
            if len(design) >= MIN_SHIFTED_FOLD_SIZE:
                misses = optimism * np.abs(fold_errors) / (interval_ratio * np.exp(design @ coefficients))
                required = np.log(misses.clip(1)) / (_compute_novelty(design, thresholds, limits) + 1e-9)
                log_widening = max(log_widening, np.quantile(required, COVERAGE, method="higher"))
        widening = math.exp(min(log_widening, math.log(MAX_WIDENING)))
        return cls(input_range, thresholds, limits, coefficients, std_ratio, interval_ratio, widening)


@dataclass(frozen=True)
class VarianceCalibrator:
    """Scales a network's own variance. Near the labels it ranks the errors far better than a weaker model's does."""

    std_ratio: float
    interval_ratio: float

    @classmethod
    def fit(cls, errors: FloatArray, variance: FloatArray) -> Self:
        ratios = np.abs(errors) / np.sqrt(variance)
        return cls(math.sqrt((ratios**2).mean()), compute_conformal_quantile(ratios))

    def predict(self, variance: FloatArray, shifted: PredictionInterval, novelty: FloatArray) -> PredictionInterval:
        """With `novelty`, intervals grow toward the `shifted` ones, which are calibrated away from the labels."""
        scale = np.sqrt(variance)
        scale = scale * (shifted.half_width / (scale * self.interval_ratio)).clip(1) ** novelty
        return PredictionInterval(scale * self.std_ratio, scale * self.interval_ratio, shifted.is_out_of_distribution)


def build_covariates(model: GaussianProcess, features: FeatureBlocks, mean: FloatArray) -> FloatArray:
    """Return the default covariates: the predicted `mean`, and those of COVARIATE_BLOCKS that `model` reads."""
    return np.column_stack([mean, *(features[name] for name in COVARIATE_BLOCKS if name in model.blocks)])


def _compute_novelty(design: FloatArray, thresholds: FloatArray, limits: FloatArray) -> FloatArray:
    """Return the posterior deviation's excess as a fraction of that at its familiar limit, at most 1."""
    return np.minimum(design[:, 0] / (limits[0] - thresholds[0] + 1e-9), 1)


def _stack_inputs(variance: FloatArray, sizes: FloatArray, covariates: FloatArray | None) -> FloatArray:
    columns = [0.5 * np.log(variance), np.log(np.maximum(sizes, 1))]
    return np.column_stack(columns if covariates is None else [*columns, covariates])


def _build_design(inputs: FloatArray, thresholds: FloatArray, input_range: FloatArray) -> FloatArray:
    """Return the two excesses, then the inputs scaled to their range; 0 (the midpoint) where they are NaN."""
    upper_limits = np.r_[np.inf, thresholds[1], input_range[1, 2:]]  # beyond its threshold, size acts as an excess
    centered = np.nan_to_num(inputs.clip(input_range[0], upper_limits) - input_range.mean(0))
    centered[:, 1:] /= np.ptp(input_range[:, 1:], axis=0) + 1e-9
    return np.column_stack([(inputs[:, :2] - thresholds).clip(0), centered])


def _generate_shifted_folds(
    features: FeatureBlocks, sizes: FloatArray, group_ids: NDArray[Any]
) -> Iterator[tuple[IndexArray, bool]]:
    """Yield folds that keep groups whole, and whether each holds the largest molecules."""
    _, first_rows, groups = np.unique(group_ids, return_index=True, return_inverse=True)
    for fraction in SIZE_FRACTIONS:
        largest = np.flatnonzero(sizes > min(np.quantile(sizes, 1 - fraction), sizes.max() - 1))
        if 0 < len(largest) < len(sizes):
            yield largest, True
    if len(first_rows) > CLUSTER_COUNT:
        points = np.nan_to_num(features["graph"][first_rows]).astype(float)
        points /= np.linalg.norm(points, axis=1, keepdims=True) + 1e-9
        points = points @ np.random.default_rng(0).normal(size=(points.shape[1], 64))
        with warnings.catch_warnings(action="ignore"):  # an empty cluster is harmless
            clusters = scipy.cluster.vq.kmeans2(points, points[:CLUSTER_COUNT], minit="matrix")[1]
        yield from ((fold, False) for fold in split_by_group(clusters[groups]) if len(fold) < len(sizes))


def _fit_log_scale(designs: list[FloatArray], errors: list[FloatArray]) -> FloatArray:
    """Return the coefficients that maximize a Laplace likelihood under a normal prior.

    The first of `designs` is that of the random folds. The exponents of PRIOR_MEANS cannot be negative.
    """
    design = np.vstack(designs)
    design = np.column_stack([design, np.ones(len(design))])
    magnitudes = np.abs(np.concatenate(errors))
    magnitudes = magnitudes / (magnitudes.mean() + 1e-300) + 1e-3
    weights = np.where(np.arange(len(design)) < len(designs[0]), 1, SHIFTED_WEIGHT)
    covariate_count = design.shape[1] - len(PRIOR_MEANS) - 1
    prior_means = np.r_[PRIOR_MEANS, np.zeros(covariate_count + 1)]
    prior_stds = np.r_[PRIOR_STDS, np.full(covariate_count, COVARIATE_PRIOR_STD), np.inf]

    def compute_loss_and_gradient(coefficients: FloatArray) -> tuple[float, FloatArray]:
        log_scales = (design @ coefficients).clip(-50, 50)  # a line search may try a far point
        ratios = magnitudes * np.exp(-log_scales)
        deviations = (coefficients - prior_means) / prior_stds
        loss = weights @ (log_scales + ratios) + 0.5 * deviations @ deviations
        return loss, (weights * (1 - ratios)) @ design + deviations / prior_stds

    bounds = [(0, None)] * len(PRIOR_MEANS) + [(None, None)] * (covariate_count + 1)
    return scipy.optimize.minimize(compute_loss_and_gradient, prior_means, jac=True, bounds=bounds).x[:-1]
