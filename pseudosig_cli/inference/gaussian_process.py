"""Gaussian-process regression over named feature blocks.

With standardized blocks x_b, the kernel is

    1 + Σ_b linear_weight_b <x_b, x'_b> + amplitude · Matérn-3/2(sqrt(Σ_b distance_weight_b |x_b - x'_b|²)).

A row with a non-finite value is missing in that block. It is placed at unit distance from the block's mean, in a
direction of its own, so that it tells nothing about other rows and its variance includes the block's whole effect.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy  # loads its submodules on first use, which prediction never reaches
from numpy.typing import ArrayLike, NDArray

from pseudosig_cli.array_types import FloatArray, IndexArray
from pseudosig_cli.config.schedule import MAX_KERNEL_SIZE

FeatureBlocks = Mapping[str, NDArray[np.floating]]  # each [rows, width]

MAX_INDUCING_SIZE = 1500  # rows stored; the posterior is exact up to this many, and FITC's approximation beyond
MAX_LIKELIHOOD_SIZE = 1000  # rows on which the weights are fitted
MAX_ITERATIONS = 30
NESTED_FOLD_COUNT = 5
CHUNK_SIZE = 1000
MIN_PRESENT_FRACTION = 0.7  # a block that fewer training rows have is ignored
MAX_NARROW_WIDTH = 20  # wider blocks have nearly constant columns, whose scale needs a floor
MIN_COUNT_WIDTH = 1000  # sparse blocks this wide are hashed counts, whose columns share one scale
MAX_STANDARDIZED_VALUE = 1e4  # within the range of float16
MIN_NOISE = 1e-5
JITTER = 1e-7
# Log-normal priors: means for the linear weights, distance weights, amplitude and noise, and their deviation.
PRIOR_MEANS = (-6.0, -5.5, 1.0, -4.0)
PRIOR_STD = 2.0


@dataclass(frozen=True)
class BlockKernel:
    center: FloatArray  # [width]
    scale: FloatArray  # [width]; standardized training rows have a mean squared norm of 1
    reference: NDArray[np.float16]  # [reference rows, width], standardized; NaN where missing
    linear_weight: float = 0.0
    distance_weight: float = 0.0

    @classmethod
    def fit(cls, values: NDArray[np.floating], reference_indices: IndexArray) -> Self | None:
        """Fit the standardization. Return None if the block is constant or too often missing."""
        present = values[np.isfinite(values).all(1)]
        if len(present) < MIN_PRESENT_FRACTION * len(values):
            return None
        center = present.mean(0, np.float64)
        std = present.std(0, np.float64)
        is_varying = std > 1e-6 * (1 + np.abs(center))
        if not is_varying.any():
            return None
        typical_std = np.median(std[is_varying])
        scale = np.where(is_varying, std + 0.3 * typical_std * (len(std) > MAX_NARROW_WIDTH), typical_std)
        if len(std) >= MIN_COUNT_WIDTH and np.count_nonzero(present) < present.size / 2:
            scale = np.ones(len(std))
        block = cls(center, scale * np.linalg.norm(std / scale), np.empty((0, len(std)), np.float16))
        return replace(block, reference=block.standardize(values[reference_indices]).astype(np.float16))

    def standardize(self, values: NDArray[np.floating]) -> FloatArray:
        standardized = ((values - self.center) / self.scale).clip(-MAX_STANDARDIZED_VALUE, MAX_STANDARDIZED_VALUE)
        return np.where(np.isfinite(values), standardized, np.nan)


@dataclass(frozen=True)
class Posterior:
    covariance: NDArray[np.float32]  # [rows, rows]
    noise: FloatArray  # [rows]: the variance of a label that no other row shares, including that of missing blocks


@dataclass(frozen=True)
class GaussianProcess:
    blocks: dict[str, BlockKernel]  # only the blocks that prediction reads
    amplitude: float
    noise: float  # variance
    coefficients: FloatArray  # [reference rows]
    variance_reduction: FloatArray  # square, over the leading reference rows

    def predict(self, features: FeatureBlocks) -> tuple[FloatArray, FloatArray]:
        """Return the posterior mean and variance, noise included. `features` needs every one of `blocks`."""
        predictions = [np.empty((2, 0))]
        for covariance, prior_variance in self.iterate_covariances(features):
            leading = covariance[:, : len(self.variance_reduction)]
            reduction = ((leading @ self.variance_reduction) * leading).sum(1)
            variance = (prior_variance - reduction).clip(0) + self.noise
            predictions.append(np.stack([covariance @ self.coefficients, variance]))
        mean, variance = np.hstack(predictions)
        return mean, variance

    def iterate_covariances(self, features: FeatureBlocks) -> Iterable[tuple[FloatArray, FloatArray]]:
        """For each chunk of rows, yield their covariance with the reference rows and their prior variance."""
        for start in range(0, len(next(iter(features.values()))), CHUNK_SIZE):
            chunk = {name: values[start : start + CHUNK_SIZE] for name, values in features.items()}
            standardized = {name: block.standardize(chunk[name]) for name, block in self.blocks.items()}
            yield self.compute_covariance(standardized, len(next(iter(chunk.values()))))

    def compute_covariance(self, standardized: FeatureBlocks, row_count: int) -> tuple[FloatArray, FloatArray]:
        """Return the covariance [rows, reference rows] and the prior variance [rows]."""
        rows, (linear_norms, distance_norms) = self._join_blocks(standardized, row_count)
        references, (_, reference_norms) = self._joined_references
        widths = [len(block.center) for block in self.blocks.values()]
        linear, products = (rows * weights @ references.T for weights in np.repeat(self._weights, widths, axis=1))
        radii = np.sqrt(3 * (distance_norms[:, None] + reference_norms - 2 * products).clip(0))
        return 1 + linear + self.amplitude * (1 + radii) * np.exp(-radii), 1 + self.amplitude + linear_norms

    def compute_reference_covariance(self) -> FloatArray:
        """Return the covariance of the reference rows, without noise."""
        covariance, prior_variance = self._compute_shared_covariance()
        np.fill_diagonal(covariance, prior_variance * (1 + JITTER))
        return covariance

    def compute_posterior(self, features: FeatureBlocks) -> Posterior:
        """Condition the rows of `features` on the reference rows, under the kernel of the blocks that both have."""
        blocks = {
            name: replace(block, reference=np.vstack([block.reference, block.standardize(features[name])], dtype="f2"))
            for name, block in self.blocks.items()
            if name in features
        }
        count = len(self.coefficients)
        joint = replace(self, blocks=blocks, coefficients=np.zeros(count + len(next(iter(features.values())))))
        covariance, prior_variance = joint._compute_shared_covariance()
        noise = self.noise + prior_variance * (1 + JITTER) - covariance.diagonal()
        factor = np.linalg.cholesky(covariance[:count, :count] + np.diag(noise[:count]))
        explained = scipy.linalg.solve_triangular(factor, covariance[:count, count:], lower=True)
        return Posterior((covariance[count:, count:] - explained.T @ explained).astype(np.float32), noise[count:])

    def _compute_shared_covariance(self) -> tuple[FloatArray, FloatArray]:
        """Return the reference rows' covariance and prior variance. Missing blocks add only to the latter."""
        row_count = len(self.coefficients)
        covariance = np.empty((row_count, row_count))
        prior_variance = np.empty(row_count)
        for rows in np.array_split(np.arange(row_count), 1 + row_count // CHUNK_SIZE):
            chunk = {name: block.reference[rows] for name, block in self.blocks.items()}
            covariance[rows], prior_variance[rows] = self.compute_covariance(chunk, len(rows))
        return covariance, prior_variance

    @property
    def _weights(self) -> FloatArray:
        """[2, blocks]: the linear and the distance weights."""
        return np.reshape([(block.linear_weight, block.distance_weight) for block in self.blocks.values()], (-1, 2)).T

    @cached_property
    def _joined_references(self) -> tuple[FloatArray, FloatArray]:
        return self._join_blocks({name: block.reference for name, block in self.blocks.items()}, len(self.coefficients))

    def _join_blocks(self, standardized: FeatureBlocks, row_count: int) -> tuple[FloatArray, FloatArray]:
        """Return the blocks side by side, and their squared norms [2, rows] summed with each row of `_weights`."""
        filled = [_fill_missing(standardized[name]) for name in self.blocks]
        norms = np.reshape([norms for _, norms in filled], (len(filled), row_count))
        return np.hstack([np.empty((row_count, 0)), *(rows for rows, _ in filled)]), self._weights @ norms


@dataclass(frozen=True)
class GaussianProcessFit:
    """A model, and what closed-form cross-validation on its training rows needs. Only `model` is stored."""

    model: GaussianProcess
    targets: FloatArray  # [rows]
    noise_std: FloatArray  # [rows], including the variance that the reference rows do not explain
    hat_factor: FloatArray  # [rows, reference rows]; times its transpose, the hat matrix of targets / noise_std

    def predict_held_out(self, folds: Iterable[IndexArray]) -> tuple[FloatArray, FloatArray]:
        """Return the mean and variance [rows] of each fold given all other rows; NaN for rows in no fold.

        The folds are disjoint. The kernel's weights are not refitted.
        """
        scaled_targets = self.targets / self.noise_std
        residuals = scaled_targets - self.hat_factor @ (scaled_targets @ self.hat_factor)
        errors, variances = np.full((2, len(residuals)), np.nan)
        for fold in folds:
            factor = self.hat_factor[fold]
            if len(fold) <= factor.shape[1]:
                inverse = np.linalg.inv(np.eye(len(fold)) - factor @ factor.T)
                errors[fold] = inverse @ residuals[fold]
                variances[fold] = inverse.diagonal()
            else:  # Woodbury's identity keeps the matrix small
                solved = np.linalg.solve(np.eye(factor.shape[1]) - factor.T @ factor, factor.T).T
                errors[fold] = residuals[fold] + solved @ (residuals[fold] @ factor)
                variances[fold] = 1 + (solved * factor).sum(1)
        return self.targets - errors * self.noise_std, variances * self.noise_std**2


@dataclass(frozen=True)
class ExactGaussianProcessFit:
    """As GaussianProcessFit, for a model whose reference rows are all the training rows.

    The mean is exact. The variance is that given the leading reference rows: the exact one costs too much to predict.
    """

    model: GaussianProcess
    targets: FloatArray  # [rows]
    reference_indices: IndexArray  # [rows]: where each is among the reference rows, which index the arrays below
    precision: FloatArray  # [rows, rows]; only the upper triangle is valid
    leading_weights: FloatArray  # [rows, leading rows]: of the leading rows' targets in a prediction from them alone
    variance: FloatArray  # [rows], of that prediction

    def predict_held_out(self, folds: Iterable[IndexArray]) -> tuple[FloatArray, FloatArray]:
        errors, variances = np.full((2, len(self.targets)), np.nan)
        for fold in folds:
            rows = self.reference_indices[fold]
            order = np.argsort(rows)
            rows = rows[order]
            factor = scipy.linalg.cho_factor(self.precision[np.ix_(rows, rows)], check_finite=False)
            errors[fold[order]] = scipy.linalg.cho_solve(factor, self.model.coefficients[rows], check_finite=False)
            leading = rows[rows < len(self.model.variance_reduction)]
            weights = self.leading_weights[np.ix_(rows, leading)]
            solved = np.linalg.solve(self.model.variance_reduction[np.ix_(leading, leading)], weights.T).T
            variances[fold[order]] = self.variance[rows] + (solved * weights).sum(1).clip(0)
        return self.targets - errors, variances


ProcessFit = GaussianProcessFit | ExactGaussianProcessFit


def split_by_group(group_ids: NDArray[Any]) -> list[IndexArray]:
    """Return the rows of each group: the folds of leave-group-out cross-validation."""
    order = np.argsort(group_ids, kind="stable")
    return np.split(order, np.flatnonzero(group_ids[order][1:] != group_ids[order][:-1]) + 1)


def fit_gaussian_process(
    features: FeatureBlocks, targets: FloatArray, seed: int = 0, excluded_rows: ArrayLike = ()
) -> GaussianProcessFit:
    """Fit standardized, finite `targets` [rows], with the kernel's weights that maximize the marginal likelihood.

    The targets at `excluded_rows` enter the posterior, but do not influence those weights.
    """
    indices = np.random.default_rng(seed).permutation(len(targets))[:MAX_INDUCING_SIZE]
    model = _fit_prior(features, targets, indices, excluded_rows)

    # Bayesian linear regression on the basis in which the reference rows' covariance is the identity.
    identity = np.eye(len(indices))
    factor = np.linalg.cholesky(model.compute_reference_covariance())
    whitening = scipy.linalg.solve_triangular(factor, identity, lower=True).T
    chunks = [(rows @ whitening, variance) for rows, variance in model.iterate_covariances(features)]
    basis, prior_variance = (np.concatenate(parts) for parts in zip(*chunks, strict=True))
    del chunks
    noise_std = np.sqrt((prior_variance - np.einsum("ij,ij->i", basis, basis)).clip(0) + model.noise)
    basis /= noise_std[:, None]
    posterior_factor = scipy.linalg.solve_triangular(
        np.linalg.cholesky(identity + basis.T @ basis), identity, lower=True
    ).T
    hat_factor = basis @ posterior_factor
    projection = whitening @ posterior_factor
    model = replace(
        model,
        coefficients=projection @ (targets / noise_std @ hat_factor),
        variance_reduction=whitening @ whitening.T - projection @ projection.T,
    )
    return GaussianProcessFit(model, targets, noise_std, hat_factor)


def predict_nested(features: FeatureBlocks, targets: FloatArray, groups: list[IndexArray]) -> FloatArray:
    """Return the mean [rows] of each of `groups` given all other rows, under weights that were fitted without it."""
    mean = np.empty(len(targets))
    for start in range(min(NESTED_FOLD_COUNT, len(groups))):
        fold = groups[start::NESTED_FOLD_COUNT]
        rows = np.concatenate(fold)
        mean[rows] = fit_gaussian_process(features, targets, excluded_rows=rows).predict_held_out(fold)[0][rows]
    return mean


def fit_exact_gaussian_process(features: FeatureBlocks, targets: FloatArray, seed: int = 0) -> ExactGaussianProcessFit:
    """As `fit_gaussian_process`, in a time cubic in the row count. FITC is poor for many rows with little noise."""
    indices = np.random.default_rng(seed).permutation(len(targets))
    model = _fit_prior(features, targets, indices)
    covariance = model.compute_reference_covariance()
    leading = covariance[:, :MAX_INDUCING_SIZE].copy()
    covariance[np.diag_indices_from(covariance)] += model.noise
    leading_precision = scipy.linalg.inv(covariance[:MAX_INDUCING_SIZE, :MAX_INDUCING_SIZE], check_finite=False)
    leading_weights = leading @ leading_precision
    variance = (covariance.diagonal() - (leading_weights * leading).sum(1)).clip(model.noise)
    # LAPACK works in place on the transpose, which has its memory layout.
    factor = scipy.linalg.cholesky(covariance.T, lower=True, overwrite_a=True, check_finite=False)
    coefficients = scipy.linalg.cho_solve((factor, True), targets[indices], check_finite=False)
    precision = scipy.linalg.lapack.dpotri(factor, lower=True, overwrite_c=True)[0].T
    model = replace(model, coefficients=coefficients, variance_reduction=leading_precision)
    return ExactGaussianProcessFit(model, targets, np.argsort(indices), precision, leading_weights, variance)


def _fit_prior(
    features: FeatureBlocks, targets: FloatArray, indices: IndexArray, excluded_rows: ArrayLike = ()
) -> GaussianProcess:
    """Return the process before conditioning, with the rows at `indices` as its reference rows."""
    if not 0 < len(targets) <= MAX_KERNEL_SIZE or not np.isfinite(targets).all():
        raise ValueError(f"targets needs 1 to {MAX_KERNEL_SIZE} values, all finite; got {len(targets)} values.")
    blocks = {name: block for name in sorted(features) if (block := BlockKernel.fit(features[name], indices))}
    used = np.flatnonzero(~np.isin(indices, excluded_rows))[:MAX_LIKELIHOOD_SIZE]
    references = [block.reference[used] for block in blocks.values()]
    *weights, amplitude, noise = _maximize_likelihood(references, targets[indices[used]]).tolist()
    for index, (name, block) in enumerate(blocks.items()):
        blocks[name] = replace(block, linear_weight=weights[index], distance_weight=weights[len(blocks) + index])
    return GaussianProcess(blocks, amplitude, noise + MIN_NOISE, np.zeros(len(indices)), np.empty((0, 0)))


def _fill_missing(standardized: NDArray[np.floating]) -> tuple[FloatArray, FloatArray]:
    """Return the rows, zero where missing, and their squared norms, one where missing."""
    is_present = np.isfinite(standardized).all(1)
    rows = np.where(is_present[:, None], standardized, 0).astype(np.float64)
    return rows, np.where(is_present, np.einsum("ij,ij->i", rows, rows), 1)


def _maximize_likelihood(references: list[NDArray[np.float16]], targets: FloatArray) -> FloatArray:
    """Return the linear weights [blocks], distance weights [blocks], amplitude and noise, end to end."""
    rows, columns = np.tril_indices(len(targets))
    is_diagonal = rows == columns
    products, distances = np.empty((2, len(references), len(rows)))
    for index, reference in enumerate(references):
        filled, norms = _fill_missing(reference)
        products[index] = (filled @ filled.T)[rows, columns]
        products[index, is_diagonal] = norms
        distances[index] = (norms[rows] + norms[columns] - 2 * products[index]).clip(0)
    prior_means = np.repeat(PRIOR_MEANS, [len(references), len(references), 1, 1])

    def compute_loss_and_gradient(log_parameters: FloatArray) -> tuple[float, FloatArray]:
        parameters = np.exp(log_parameters)
        linear_weights, distance_weights = parameters[:-2].reshape(2, -1)
        amplitude, noise = parameters[-2:]
        radii = np.sqrt(3 * (distance_weights @ distances))
        decay = np.exp(-radii)
        matern = (1 + radii) * decay
        covariance = np.zeros((len(targets), len(targets)), order="F")
        covariance[rows, columns] = (
            1 + linear_weights @ products + amplitude * matern + (noise + MIN_NOISE) * is_diagonal
        )
        factor = scipy.linalg.cholesky(covariance, lower=True, overwrite_a=True, check_finite=False)
        solved = scipy.linalg.cho_solve((factor, True), targets, check_finite=False)
        precision = scipy.linalg.lapack.dpotri(factor, lower=True)[0]
        slopes = (precision[rows, columns] - solved[rows] * solved[columns]) * (1 - 0.5 * is_diagonal)
        gradient = (
            parameters
            * np.r_[
                products @ slopes,
                -1.5 * amplitude * (distances @ (decay * slopes)),
                matern @ slopes,
                slopes @ is_diagonal,
            ]
        )
        deviations = (log_parameters - prior_means) / PRIOR_STD
        loss = 0.5 * targets @ solved + np.log(factor.diagonal()).sum() + 0.5 * deviations @ deviations
        return loss, gradient + deviations / PRIOR_STD

    options = {"maxfun": MAX_ITERATIONS, "ftol": 1e-4}
    bounds = scipy.optimize.Bounds(-20, 8)  # keeps the covariance positive definite in float64
    return np.exp(
        scipy.optimize.minimize(compute_loss_and_gradient, prior_means, jac=True, bounds=bounds, options=options).x
    )
