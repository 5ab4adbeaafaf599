"""Ridge regression and principal component analysis."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pseudosig_cli.array_types import FloatArray

RIDGE_PENALTIES = np.logspace(-6, 2, 17)  # per sample, on standardized columns
LIMITED_RIDGE_PENALTIES = RIDGE_PENALTIES[6:]  # from 1e-3


@dataclass(frozen=True)
class RidgeRegression:
    coefficients: FloatArray  # [columns]
    intercept: FloatArray  # scalar

    def predict(self, x: FloatArray) -> FloatArray:
        return x @ self.coefficients + self.intercept

    @classmethod
    def fit(cls, x: FloatArray, y: FloatArray, *, limit_coefficients: bool = False) -> tuple[Self, FloatArray]:
        """Return the fit with the lowest leave-one-out MAE, and its leave-one-out residuals (y minus prediction).

        `limit_coefficients` is for columns of unit scale: low-variance columns are not scaled up.
        """
        mean = x.mean(axis=0)
        scale = np.maximum(x.std(axis=0), 1 if limit_coefficients else 1e-6)
        u, singular_values, vt = np.linalg.svd((x - mean) / scale, full_matrices=False)
        projected_targets = u.T @ (y - y.mean())

        def compute_leave_one_out_residuals(penalty: float) -> FloatArray:
            shrinkage = singular_values**2 / (singular_values**2 + penalty * len(y))
            leverage = u**2 @ shrinkage + 1 / len(y)
            return (y - y.mean() - u @ (shrinkage * projected_targets)) / np.maximum(1 - leverage, 1e-9)

        penalties = LIMITED_RIDGE_PENALTIES if limit_coefficients else RIDGE_PENALTIES
        penalty = min(penalties, key=lambda penalty: np.abs(compute_leave_one_out_residuals(penalty)).mean())
        coefficients = vt.T @ (singular_values / (singular_values**2 + penalty * len(y)) * projected_targets) / scale
        return cls(coefficients, np.array(y.mean() - mean @ coefficients)), compute_leave_one_out_residuals(penalty)


def compute_principal_axes(covariance: FloatArray, max_count: int) -> tuple[FloatArray, FloatArray]:
    """Return the `max_count` largest variances, descending, and their orthonormal axes [features, components]."""
    variances, axes = np.linalg.eigh(covariance)
    return variances[::-1][:max_count].clip(0), axes[:, ::-1][:, :max_count]
