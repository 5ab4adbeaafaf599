"""Bayesian logistic regression by Laplace's approximation: θ ~ N(0, I/λ), p(y | x, θ) = sigmoid(y·xᵀθ).

Labels are −1 and +1, so a labeled sample enters only as z = y·x.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.special import expit, log_expit

from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.selection.bayesian_linear import CENTRAL_PRIOR, PRECISION_SCALES, FeatureSubset, Prior

MAX_NEWTON_STEPS = 500
CONVERGENCE_TOLERANCE = 1e-6  # the largest change in any logit


def fit_laplace(
    Z: FloatArray, extra_samples: FloatArray, initial_weights: FloatArray, precision: float
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Fit Z plus each one of `extra_samples` in turn, vectorized. Return modes, Hessians and log evidences."""
    count, width = extra_samples.shape
    outer = (Z[:, :, None] * Z[:, None, :]).reshape(len(Z), width**2)
    extra_outer = extra_samples[:, :, None] * extra_samples[:, None, :]
    prior = precision * np.eye(width)
    w = np.tile(initial_weights, (count, 1))
    for _ in range(MAX_NEWTON_STEPS):
        logits = w @ Z.T
        extra_logit = np.vecdot(w, extra_samples)
        error_probabilities = expit(-logits)
        extra_error_probability = expit(-extra_logit)
        gradient = error_probabilities @ Z + extra_error_probability[:, None] * extra_samples - precision * w
        hessian = ((error_probabilities * (1 - error_probabilities)) @ outer).reshape(count, width, width) + prior
        hessian += (extra_error_probability * (1 - extra_error_probability))[:, None, None] * extra_outer
        step = np.linalg.solve(hessian, gradient[..., None])[..., 0]
        max_logit_change = np.maximum(np.abs(step @ Z.T).max(1, initial=1e-300), np.abs(np.vecdot(step, extra_samples)))
        if max_logit_change.max() < CONVERGENCE_TOLERANCE:
            log_joint = log_expit(logits).sum(1) + log_expit(extra_logit) - precision / 2 * np.vecdot(w, w)
            return w, hessian, log_joint + (width * np.log(precision) - np.linalg.slogdet(hessian)[1]) / 2
        w += (
            step * (np.log1p(max_logit_change) / max_logit_change)[:, None]
        )  # damped: on separable data full steps can diverge
    raise ArithmeticError(f"Newton's method did not converge in {MAX_NEWTON_STEPS} steps")


class LogisticPosterior:
    """The posterior N(w, H⁻¹) around the mode w."""

    def __init__(self, Z: FloatArray, model: FeatureSubset, precision: float, initial_weights: FloatArray) -> None:
        self.Z = Z[:, model]
        self.model = model
        self.precision = precision
        # An all-zero sample has likelihood ½ for every θ, so it changes only the evidence.
        modes, hessians, evidences = fit_laplace(self.Z, np.zeros((1, len(model))), initial_weights, precision)
        self.mode = modes[0]
        self.hessian = hessians[0]
        self.log_evidence = evidences[0] + np.log(2)

    def predict(self, X: FloatArray) -> FloatArray:
        return np.where(X[:, self.model] @ self.mode > 0, 1.0, -1.0)

    def compute_log_predictive(self, X: FloatArray, y: FloatArray) -> FloatArray:
        """Return the log evidence of D with the sample, minus that of D."""
        extra_samples = (y[..., None] * X[:, self.model]).reshape(-1, len(self.model))
        _, _, evidences = fit_laplace(self.Z, extra_samples, self.mode, self.precision)
        return evidences.reshape(y.shape) - self.log_evidence

    def compute_alternative_labels(
        self, X: FloatArray, y: FloatArray, label_std: FloatArray, tolerance: float | None = None
    ) -> tuple[FloatArray, FloatArray]:
        """Return both labels, with their fitted probabilities."""
        labels = np.stack([y, -y])
        return labels, expit(labels * (X[:, self.model] @ self.mode))

    def sample_parameters(self, count: int, rng: np.random.Generator) -> FloatArray:
        noise = rng.standard_normal((len(self.model), count))
        return self.mode + np.linalg.solve(np.linalg.cholesky(self.hessian).T, noise).T

    def compute_log_likelihood(self, X: FloatArray, y: FloatArray, theta: FloatArray) -> FloatArray:
        return log_expit(y[:, None] * (X[:, self.model] @ theta.T))


@dataclass(frozen=True, eq=False)
class LogisticData:
    """D as its samples."""

    X: FloatArray
    y: FloatArray
    precision: float  # λ
    # Copied by `add_samples`, to initialize Newton's method near the solution.
    _modes: dict[tuple[FeatureSubset, Prior], FloatArray] = field(default_factory=dict, repr=False)

    @property
    def credal_set(self) -> Sequence[Prior]:
        return [Prior(precision) for precision in PRECISION_SCALES]

    def fit_posterior(self, model: FeatureSubset, prior: Prior = CENTRAL_PRIOR) -> LogisticPosterior:
        initial_weights = self._modes.get((model, prior), np.zeros(len(model)))
        posterior = LogisticPosterior(
            self.y[:, None] * self.X, model, self.precision * prior.precision_scale, initial_weights
        )
        self._modes[model, prior] = posterior.mode
        return posterior

    def add_samples(self, X: FloatArray, y: FloatArray) -> Self:
        return replace(self, X=np.vstack([self.X, X]), y=np.append(self.y, y), _modes=dict(self._modes))
