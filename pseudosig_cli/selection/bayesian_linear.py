"""The model interface of the criteria, and its implementation by Bayesian linear regression.

With θ ~ N(0, I/λ), y ~ N(xᵀθ, σ²) and A = λI + XᵀX/σ², the posterior is N(w, A⁻¹), where w = A⁻¹Xᵀy/σ².
The posterior predictive is N(μ, v), where μ = xᵀw and v = σ² + xᵀA⁻¹x.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, Self

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import roots_hermitenorm

from pseudosig_cli.array_types import FloatArray, IndexArray

FeatureSubset = tuple[int, ...]  # the columns of X that a linear model uses

PRECISION_SCALES = (0.1, 1.0, 10.0)
NOISE_SCALES = (0.5, 1.0, 2.0)
MIN_QUADRATURE_NODES = 9
MAX_QUADRATURE_NODES = 128
MIN_NOISE_VARIANCE = 1e-8  # of standardized labels; keeps the likelihood of an exact fit finite
NOISE_ITERATIONS = 3


class Prior(NamedTuple):
    """A member of the credal set Π, as multiples of the model family's λ and σ²."""

    precision_scale: float = 1.0
    noise_scale: float = 1.0


CENTRAL_PRIOR = Prior()


class Posterior(Protocol):
    """p(θ | D) for one model and one prior. X is [samples, columns]."""

    def predict(self, X: FloatArray) -> FloatArray:
        """Return the most probable label of each sample."""

    def compute_log_predictive(self, X: FloatArray, y: FloatArray) -> FloatArray:
        """Return log p(y | x, D) in the shape of y: [samples] or [labels, samples]."""

    def compute_alternative_labels(
        self, X: FloatArray, y: FloatArray, label_std: FloatArray, tolerance: float | None = None
    ) -> tuple[FloatArray, FloatArray]:
        """Return the possible true labels [labels, samples] for pseudo-labels y, and weights that sum to 1.

        Continuous labels are quadrature nodes of N(y, label_std²), enough to integrate the predictive
        within `tolerance` if it is given.
        """

    def sample_parameters(self, count: int, rng: np.random.Generator) -> FloatArray:
        """Sample θ from the posterior, [count, parameters]."""

    def compute_log_likelihood(self, X: FloatArray, y: FloatArray, theta: FloatArray) -> FloatArray:
        """Return log p(y | x, θ), [samples, len(theta)]."""


class LabeledData(Protocol):
    """The labeled set D, in the representation of its model family."""

    @property
    def credal_set(self) -> Sequence[Prior]: ...

    def fit_posterior(self, model: FeatureSubset, prior: Prior = CENTRAL_PRIOR) -> Posterior: ...

    def add_samples(self, X: FloatArray, y: FloatArray) -> Self:
        """Return a copy of D that includes these samples."""


def compute_normal_log_density(y: FloatArray, mean: FloatArray, variance: FloatArray | float) -> FloatArray:
    return -0.5 * (np.log(2 * np.pi * variance) + (y - mean) ** 2 / variance)


class Eigenbasis:
    """The eigendecomposition of one model's XᵀX. A is diagonal in this basis under every prior."""

    def __init__(self, gram: FloatArray, cross_product: FloatArray, model: FeatureSubset) -> None:
        eigenvalues, self.eigenvectors = np.linalg.eigh(gram[np.ix_(model, model)])
        self.eigenvalues = eigenvalues.clip(min=0)
        self.axes = np.eye(len(gram))[:, model] @ self.eigenvectors  # [columns, parameters]
        self.cross_product = cross_product @ self.axes
        self._cache: tuple[FloatArray, FloatArray, FloatArray] | None = None

    def project_samples(self, X: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return X in this basis, and its square. Cached, so that each further prior costs O(Nd), not O(Nd²)."""
        if self._cache is None or self._cache[0] is not X:
            projected = X @ self.axes
            self._cache = X, projected, projected**2
        return self._cache[1:]


class GaussianPosterior:
    """The exact posterior, in the eigenbasis of XᵀX."""

    def __init__(self, basis: Eigenbasis, precision: float, noise_variance: float) -> None:
        self.basis = basis
        self.noise_variance = noise_variance  # σ²
        self.weight_variances = 1 / (precision + basis.eigenvalues / noise_variance)  # the diagonal of A⁻¹
        self.weights = self.weight_variances * basis.cross_product / noise_variance

    def predict(self, X: FloatArray) -> FloatArray:
        projected, _ = self.basis.project_samples(X)
        return projected @ self.weights

    def predict_variance(self, X: FloatArray) -> FloatArray:
        _, squared = self.basis.project_samples(X)
        return self.noise_variance + squared @ self.weight_variances

    def compute_log_predictive(self, X: FloatArray, y: FloatArray) -> FloatArray:
        return compute_normal_log_density(y, self.predict(X), self.predict_variance(X))

    def compute_alternative_labels(
        self, X: FloatArray, y: FloatArray, label_std: FloatArray, tolerance: float | None = None
    ) -> tuple[FloatArray, FloatArray]:
        """Return the Gauss-Hermite nodes and weights of N(y, label_std²)."""
        node_count = MIN_QUADRATURE_NODES
        if tolerance is not None:
            max_variance_ratio = np.max(label_std**2 / self.predict_variance(X), initial=0)
            convergence_rate = max_variance_ratio / (max_variance_ratio + 2)  # error factor per additional node
            while node_count < MAX_QUADRATURE_NODES and convergence_rate**node_count > tolerance:
                node_count += 1
        nodes, weights = roots_hermitenorm(node_count)
        return y + np.outer(nodes, label_std), (weights / weights.sum())[:, None]

    def sample_parameters(self, count: int, rng: np.random.Generator) -> FloatArray:
        # Rotating the noise makes θ independent of the arbitrary signs of the eigenvectors.
        eigenvectors = self.basis.eigenvectors
        noise = rng.standard_normal((count, len(eigenvectors))) @ eigenvectors
        return (self.weights + noise * np.sqrt(self.weight_variances)) @ eigenvectors.T

    def compute_log_likelihood(self, X: FloatArray, y: FloatArray, theta: FloatArray) -> FloatArray:
        projected, _ = self.basis.project_samples(X)
        means = projected @ (theta @ self.basis.eigenvectors).T
        return compute_normal_log_density(y[:, None], means, self.noise_variance)


@dataclass(frozen=True, eq=False)
class GaussianData:
    """D as sufficient statistics, whose size is independent of the sample count."""

    gram: FloatArray  # XᵀX
    cross_product: FloatArray  # Xᵀy
    precision: float  # λ
    noise_variances: Mapping[FeatureSubset, float]  # σ² per model; refitting on pseudo-labels would drive it to 0
    _bases: dict[FeatureSubset, Eigenbasis] = field(default_factory=dict, init=False, repr=False)

    @property
    def credal_set(self) -> Sequence[Prior]:
        return [Prior(precision, noise) for precision in PRECISION_SCALES for noise in NOISE_SCALES]

    def fit_posterior(self, model: FeatureSubset, prior: Prior = CENTRAL_PRIOR) -> GaussianPosterior:
        if model not in self._bases:
            self._bases[model] = Eigenbasis(self.gram, self.cross_product, model)
        noise_variance = self.noise_variances[model] * prior.noise_scale
        return GaussianPosterior(self._bases[model], self.precision * prior.precision_scale, noise_variance)

    def add_samples(self, X: FloatArray, y: FloatArray) -> Self:
        return replace(self, gram=self.gram + X.T @ X, cross_product=self.cross_product + X.T @ y)


def predict_nested_models(
    gram: FloatArray, cross_product: FloatArray, penalty: float, model_sizes: IndexArray, X: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return means and leverages, each [models, samples], of the models on the first `model_sizes` columns.

    `penalty` is λσ². A leading block of a Cholesky factor is the factor of that block, so one factor serves all.
    """
    cholesky = np.linalg.cholesky(gram + penalty * np.eye(len(gram)))
    whitened_samples = solve_triangular(cholesky, X.T, lower=True)
    whitened_labels = solve_triangular(cholesky, cross_product, lower=True)
    column_mask = np.arange(len(gram)) < model_sizes[:, None]
    return (column_mask * whitened_labels) @ whitened_samples, column_mask @ whitened_samples**2


def estimate_noise_variances(
    labeled: tuple[FloatArray, FloatArray],
    validation: tuple[FloatArray, FloatArray] | None,
    model_sizes: IndexArray,
    precision: float,
) -> FloatArray:
    """Return each nested model's mean squared error on `validation` or, if that is None, its leave-one-out error."""
    gram = labeled[0].T @ labeled[0]
    cross_product = labeled[0].T @ labeled[1]
    X, y = validation or labeled
    variances = np.ones(len(model_sizes))
    for _ in range(NOISE_ITERATIONS):  # the fit depends weakly on σ² through the penalty
        means, leverages = predict_nested_models(gram, cross_product, precision * variances[-1], model_sizes, X)
        residuals = y - means if validation else (y - means) / (1 - leverages)
        variances = np.mean(residuals**2, axis=1).clip(min=MIN_NOISE_VARIANCE)
    return variances
