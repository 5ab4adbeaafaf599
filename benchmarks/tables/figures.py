"""The paper's Figures 2 and 3."""

import numpy as np
import torch
from matplotlib.axes import Axes

from benchmarks.tables.run_group import RunGroup
from pseudosig_cli.nn.distributions import WEIGHTINGS, NormalInverseGamma
from pseudosig_cli.report.plot_style import BLUE, GREEN, ORANGE, VERMILION

ALPHA_COLORS = {1.2: ORANGE, 2: VERMILION, 4: GREEN, 10: BLUE}


def plot_entropy(axes: Axes) -> None:
    for alpha, color in ALPHA_COLORS.items():
        distribution = _build_distribution(alpha)
        axes.plot(distribution.epistemic, distribution.compute_entropy(), color=color, label=f"α = {alpha}")
    axes.set(xlabel="epistemic variance", ylabel="entropy (Eq. 9)")


def plot_weights(axes: Axes) -> None:
    for alpha, color in ALPHA_COLORS.items():
        distribution = _build_distribution(alpha)
        axes.plot(distribution.epistemic, WEIGHTINGS["likelihood"](distribution), color=color, label=f"α = {alpha}")
    axes.set(xlabel="epistemic variance", ylabel="weight (Eq. 14)")


def plot_error_by_decile(axes: Axes, runs: RunGroup) -> None:
    for data, (title, color) in {"test": ("QM9 test", BLUE), "didgen": ("outside QM9", VERMILION)}.items():
        if deciles := list(runs.get_scores_by_seed("mae_by_epistemic", data=data).values()):
            axes.plot(range(1, 11), 1000 * np.mean(deciles, 0), "o-", color=color, label=title)
    axes.set(xlabel="decile of epistemic variance", ylabel="HOMO MAE, meV", xticks=range(1, 11), ylim=(0, None))


def _build_distribution(alpha: float) -> NormalInverseGamma:
    """Return distributions with an aleatoric variance of 1, as in the paper."""
    epistemic = torch.linspace(0.02, 10, 100, dtype=torch.float64)
    beta = torch.full_like(epistemic, alpha - 1)
    return NormalInverseGamma(torch.zeros_like(epistemic), 1 / epistemic, beta, beta)
