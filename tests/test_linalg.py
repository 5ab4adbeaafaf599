"""Ridge regression against explicit refitting."""

import numpy as np
import pytest

from pseudosig_cli.linalg import RIDGE_PENALTIES, RidgeRegression


def test_ridge_leave_one_out_errors_match_refitting():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30, 4)) * [1, 10, 100, 0.1]
    y = x[:, 0] + rng.normal(size=30)
    design = np.column_stack([np.ones(30), (x - x.mean(0)) / x.std(0)])

    def solve_ridge(indices, penalty):
        return np.linalg.solve(
            design[indices].T @ design[indices] + np.diag([0, *[30 * penalty] * 4]), design[indices].T @ y[indices]
        )

    refitted = {p: [y[i] - design[i] @ solve_ridge(np.arange(30) != i, p) for i in range(30)] for p in RIDGE_PENALTIES}
    best = min(RIDGE_PENALTIES, key=lambda penalty: np.abs(refitted[penalty]).mean())
    regression, errors = RidgeRegression.fit(x, y)
    np.testing.assert_allclose(errors, refitted[best])
    np.testing.assert_allclose(regression.predict(x), design @ solve_ridge(slice(None), best))


def test_ridge_limits_coefficient_of_near_constant_column():
    y = np.random.default_rng(0).normal(size=100)
    assert RidgeRegression.fit(1e-3 * y[:, None], y)[0].coefficients[0] == pytest.approx(1000, rel=0.01)
    assert RidgeRegression.fit(1e-3 * y[:, None], y, limit_coefficients=True)[0].coefficients[0] < 2
