"""Cross-validated errors of simple models, which show what the trained model is worth."""

from collections.abc import Sequence

import numpy as np

from pseudosig_cli.array_types import FloatArray, IndexArray
from pseudosig_cli.inference.gaussian_process import FeatureBlocks
from pseudosig_cli.linalg import RIDGE_PENALTIES

# The blocks that each ridge regression reads, and whether it standardizes their columns.
RIDGE_BASELINES = {
    "linear_xtb": (("xtb_levels", "xtb_energy", "xtb_solvation", "xtb_auxiliary", "xtb_charge", "xtb_states"), True),
    "linear_proxy": (("proxy", "proxy_residual"), True),
    "fingerprint_ridge": (("graph",), False),
}
MAX_FIT_SIZE = 2000


def compute_baseline_errors(
    features: FeatureBlocks, targets: FloatArray, folds: Sequence[IndexArray], scales: FloatArray | float = 1.0
) -> dict[str, float]:
    """Return the MAE over `folds` of "constant" and of each of RIDGE_BASELINES that has blocks in `features`.

    Each fold is predicted from a sample of at most MAX_FIT_SIZE other rows. Missing values become column means.
    Each row's error is multiplied by its entry of `scales`.
    """
    errors: dict[str, list[FloatArray]] = {}
    for fold in folds:
        train = np.random.default_rng(0).permutation(np.setdiff1d(np.arange(len(targets)), fold))[:MAX_FIT_SIZE]
        errors.setdefault("constant", []).append(targets[fold] - np.median(targets[train]))
        for name, (block_names, standardize) in RIDGE_BASELINES.items():
            blocks = [features[block] for block in block_names if block in features]
            if any(np.isfinite(block).any() for block in blocks):
                train_x, test_x = (np.hstack([block[rows] for block in blocks], dtype=float) for rows in (train, fold))
                predictions = _predict_ridge(train_x, targets[train], test_x, standardize)
                errors.setdefault(name, []).append(targets[fold] - predictions)
    scales = np.broadcast_to(scales, len(targets))[np.concatenate(folds)]
    return {name: float(np.abs(np.concatenate(parts) * scales).mean()) for name, parts in errors.items()}


def _predict_ridge(train_x: FloatArray, train_y: FloatArray, test_x: FloatArray, standardize: bool) -> FloatArray:
    """Choose the penalty by leave-one-out MAE. An eigendecomposition of the smaller Gram matrix serves all of them."""
    center = np.nansum(train_x, 0) / np.isfinite(train_x).sum(0).clip(1)
    train_x, test_x = (np.nan_to_num(x - center) for x in (train_x, test_x))
    std = train_x.std(0)
    scale = np.where(std > 1e-9, std if standardize else 1, np.inf)
    train_x, test_x = train_x / scale, test_x / scale
    is_wide = train_x.shape[1] > len(train_x)
    eigenvalues, vectors = np.linalg.eigh(train_x @ train_x.T if is_wide else train_x.T @ train_x)
    basis = vectors if is_wide else train_x @ vectors / np.sqrt(eigenvalues.clip(1e-12))
    centered_y = train_y - train_y.mean()
    penalties = RIDGE_PENALTIES * len(train_y)
    shrinkage = eigenvalues[:, None] / (eigenvalues[:, None] + penalties)
    residuals = centered_y[:, None] - basis @ (shrinkage * (centered_y @ basis)[:, None])
    leverages = basis**2 @ shrinkage + 1 / len(train_y)
    best = np.abs(residuals / (1 - leverages).clip(1e-9)).mean(0).argmin()
    return train_y.mean() + test_x @ (residuals[:, best] @ train_x) / penalties[best]
