"""The report's plots. Each function draws on the `axes` it is given; the captions are in the templates."""

import math
from collections.abc import Mapping
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter
from scipy import stats

from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.config.schedule import StageKind
from pseudosig_cli.inference.error_model import COVERAGE
from pseudosig_cli.report.plot_style import (
    BLUE,
    GRAY,
    GREEN,
    LIGHT_GRAY,
    ORANGE,
    PURPLE,
    SKY,
    TEXT_COLOR,
    VERMILION,
    Scale,
    format_axis_title,
    has_variation,
    truncate_name,
)

History = list[dict[str, Any]]  # the entries of history.jsonl
VariantScores = Mapping[str, Mapping[str, Any]]  # the `arms` of `ablate --json`

MAX_SCATTER_POINTS = 1500
DENSITY_BIN_COUNT = 80  # along each axis
DENSITY_COLORMAP = ListedColormap(colormaps["Blues"](np.linspace(0.3, 1, 32)))  # no white, so outliers are visible
MAX_GROUP_COUNT = 10
MIN_GROUP_SIZE = 10
MIN_RELATIVE_ERROR = 0.01  # to the mean; one near-zero error would extend the log axis by decades
EPISODE_NUMBER_WIDTH = 0.05  # as a fraction of the axis
STAGE_STYLES: dict[str, dict[str, Any]] = {
    StageKind.PRETRAINING: {"label": "warm start", "color": ORANGE, "marker": "s"},
    StageKind.TEACHER: {"label": "teachers", "color": GREEN, "marker": "^", "markersize": 5, "linestyle": ""},
    StageKind.SUPERVISED: {"label": "labels", "color": BLUE, "marker": "o"},
    StageKind.EPISODE: {"label": "episodes", "color": VERMILION, "marker": "D"},
}
VARIANT_COLORS = (TEXT_COLOR, BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY)
VARIANT_LINE_STYLES = ("-", "--", "-.", ":")


def plot_parity(axes: Axes, labels: FloatArray, predicted: FloatArray, target: str, unit: str) -> None:
    scale = Scale.from_values(np.r_[labels, predicted])
    name = truncate_name(target)
    _plot_points(axes, labels, predicted, scale, scale)
    axes.plot([scale.low, scale.high], [scale.low, scale.high], "--", color=GRAY, linewidth=1)
    axes.set(xlabel=format_axis_title(f"true {name}", unit), ylabel=format_axis_title(f"predicted {name}", unit))


def plot_residuals(axes: Axes, labels: FloatArray, predicted: FloatArray, target: str, unit: str) -> None:
    """Total energies have such a wide range that their errors are invisible in the parity plot."""
    error = predicted - labels
    _plot_points(axes, predicted, error, Scale.from_values(predicted), Scale.from_values(np.r_[error, -error]))
    axes.axhline(0, linestyle="--", color=GRAY, linewidth=1)
    axes.set_xlabel(format_axis_title(f"predicted {truncate_name(target)}", unit))
    axes.set_ylabel(format_axis_title("predicted − true", unit))


def plot_error_by_uncertainty(
    axes: Axes, uncertainty: FloatArray, error: FloatArray, name: str, unit: str, *, is_calibrated: bool
) -> None:
    """The paper's Figure 3. `uncertainty` is a standard deviation and `error` is absolute."""
    clipped_error = np.maximum(error, MIN_RELATIVE_ERROR * error.mean())
    x_scale = Scale.from_magnitudes(uncertainty)
    y_scale = Scale.from_magnitudes(np.r_[clipped_error, uncertainty] if is_calibrated else clipped_error)
    _plot_points(axes, uncertainty, clipped_error, x_scale, y_scale)
    group_count = min(MAX_GROUP_COUNT, len(error) // MIN_GROUP_SIZE)
    if group_count > 1 and has_variation(uncertainty):
        groups = np.array_split(np.argsort(uncertainty), group_count)
        x, y = ([_compute_rms(values[indices]) for indices in groups] for values in (uncertainty, error))
        axes.plot(x, y, "o-", color=VERMILION, markersize=5, markeredgecolor="white", label="RMSE by group", zorder=3)
    if is_calibrated:
        ideal = x_scale.get_bin_edges(100)
        axes.plot(ideal, ideal, "--", color=GRAY, linewidth=1, label="error = std")
    axes.set(xlabel=format_axis_title(name, unit), ylabel=format_axis_title("absolute error", unit))


def plot_calibration(axes: Axes, std: FloatArray, error: FloatArray, coverage90: float) -> None:
    levels = np.linspace(0, 1, 101)
    count = len(error)
    low, high = np.divide(stats.binom.interval(0.95, count, levels), count)
    axes.fill_between(levels, low, high, color=LIGHT_GRAY, linewidth=0, label="chance")
    axes.plot([0, 1], [0, 1], "--", color=GRAY, linewidth=1)
    axes.plot(levels, compute_normal_coverage(std, error, levels), color=BLUE, label="std, read as normal")
    axes.plot(COVERAGE, coverage90, "D", color=VERMILION, markersize=7, markeredgecolor="white", label="90% interval")
    axes.set(xlabel="coverage promised", ylabel="coverage found", xlim=(0, 1), ylim=(-0.03, 1.03))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))


def compute_normal_coverage(std: FloatArray, error: FloatArray, levels: FloatArray) -> FloatArray:
    """Return the fraction of absolute errors inside the central normal interval of each level."""
    return np.searchsorted(np.sort(error / std), stats.norm.ppf((1 + levels) / 2), side="right") / len(error)


def _compute_rms(values: FloatArray) -> float:
    return float(np.sqrt((values**2).mean()))


def plot_weight_histogram(axes: Axes, relative_weights: FloatArray) -> None:
    scale = Scale.from_magnitudes(relative_weights)
    bin_count = int(np.clip(np.sqrt(len(relative_weights)), 10, 50))
    counts, edges = np.histogram(relative_weights, scale.get_bin_edges(bin_count))
    axes.stairs(counts, edges, fill=True, color=BLUE, alpha=0.8)
    axes.axvline(1, linestyle="--", color=GRAY, linewidth=1, label="equal weights")
    scale.apply(axes.xaxis)
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="weight ÷ mean weight", ylabel="count")


def plot_history(axes: Axes, history: History, field: str, title: str) -> None:
    """Draw `field` as one line for each stage, on a band for each episode."""
    start = 0
    step_count = history[-1]["step"]
    last_number_position = -math.inf
    for (stage, episode), group in groupby(history, lambda entry: (entry["stage"], entry["episode"])):
        steps, values = zip(*((entry["step"], entry[field]) for entry in group), strict=True)
        style: dict[str, Any] = {"markersize": 2.5, "linewidth": 1.3, **STAGE_STYLES[stage]}
        if episode > 1:
            del style["label"]  # all episodes share one legend entry
        axes.plot(steps, values, **style)
        middle = (start + steps[-1]) / 2
        if episode % 2:
            axes.axvspan(start, steps[-1], color=LIGHT_GRAY, alpha=0.6, linewidth=0, zorder=0)
        if episode and middle - last_number_position > EPISODE_NUMBER_WIDTH * step_count:
            axes.text(middle, 1.01, str(episode), transform=axes.get_xaxis_transform(), ha="center", color=GRAY, size=8)
            last_number_position = middle
        start = steps[-1]
    _format_history_axes(axes, history, field, title)


def _format_history_axes(axes: Axes, history: History, field: str, title: str) -> None:
    Scale.from_magnitudes(np.array([entry[field] for entry in history])).apply(axes.yaxis)
    axes.set(xlabel="training step", ylabel=title, xlim=(0, 1.02 * max(entry["step"] for entry in history)))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.0f}")


def format_variant_title(name: str) -> str:
    return name if name == "full" else f"− {name}"


def plot_variant_errors(axes: Axes, variants: VariantScores, unit: str) -> None:
    means, stds = np.array([(variant["mae"], variant["mae_std"] or 0) for variant in variants.values()]).T
    seed_maes = np.array([variant["maes"] for variant in variants.values()])
    positions = np.arange(len(variants))
    if seed_maes.shape[1] > 1:
        axes.errorbar(means, positions, xerr=stds, fmt="D", color=BLUE, markersize=6, capsize=3, label="mean ± std")
        y = positions.repeat(seed_maes.shape[1]) + 0.22
        axes.plot(seed_maes.ravel(), y, "o", color=VERMILION, markersize=4, fillstyle="none", label="one seed")
    else:
        axes.plot(means, positions, "D", color=BLUE, markersize=6, label="the one seed")
    scale = Scale.from_values(np.r_[seed_maes.ravel(), means - stds, means + stds])
    _format_variant_axes(axes, variants, "mae", scale, unit)


def plot_paper_errors(axes: Axes, variants: VariantScores, unit: str) -> None:
    """A separate plot, because the paper trained on far more labels than most runs have."""
    paper_maes = np.array([variant["paper_mae"] for variant in variants.values()], float)  # None becomes NaN
    axes.plot(paper_maes, range(len(variants)), "s", color=GRAY, markersize=6, label="quoted, not measured here")
    _format_variant_axes(axes, variants, "paper_mae", Scale.from_values(paper_maes[np.isfinite(paper_maes)]), unit)


def plot_variant_curves(axes: Axes, histories: Mapping[str, list[History]], unit: str) -> None:
    """Draw each variant's validation error, averaged over the seeds that reached each step."""
    averaged: History = []
    for index, (name, runs) in enumerate(histories.items()):
        maes_by_step: dict[int, list[float]] = {}
        for entry in (entry for history in runs for entry in history):
            maes_by_step.setdefault(entry["step"], []).append(entry["valid_mae"])
        steps = sorted(maes_by_step)
        maes = [np.mean(maes_by_step[step]) for step in steps]
        color = VARIANT_COLORS[index % len(VARIANT_COLORS)]
        line_style = VARIANT_LINE_STYLES[index % len(VARIANT_LINE_STYLES)]
        axes.plot(steps, maes, color=color, linestyle=line_style, linewidth=1.3, label=name)
        averaged += [{"step": step, "valid_mae": mae} for step, mae in zip(steps, maes, strict=True)]
    _format_history_axes(axes, averaged, "valid_mae", format_axis_title("validation MAE", unit))


def _format_variant_axes(axes: Axes, variants: VariantScores, field: str, scale: Scale, unit: str) -> None:
    axes.axvline(variants["full"][field], linestyle="--", color=GRAY, linewidth=1, zorder=0)
    scale.apply(axes.xaxis)
    axes.locator_params("x", nbins=4)
    axes.set_yticks(range(len(variants)), [format_variant_title(name) for name in variants], color=TEXT_COLOR)
    axes.set(xlabel=format_axis_title("test MAE", unit), ylim=(len(variants) - 0.4, -0.5))


def _plot_points(axes: Axes, x: FloatArray, y: FloatArray, x_scale: Scale, y_scale: Scale) -> None:
    """Draw a scatter plot or, for many points, a density whose file size does not grow with their number."""
    if len(x) <= MAX_SCATTER_POINTS:
        size, opacity = (5.5, 0.85) if len(x) <= 100 else (3.5, 0.45)
        axes.plot(x, y, "o", color=BLUE, markersize=size, alpha=opacity, markeredgewidth=0)
    else:
        bins = [scale.get_bin_edges(DENSITY_BIN_COUNT) for scale in (x_scale, y_scale)]
        counts, x_edges, y_edges = np.histogram2d(x, y, bins)
        norm = LogNorm(1, max(counts.max(), 10))
        mesh = axes.pcolormesh(x_edges, y_edges, counts.T, cmap=DENSITY_COLORMAP, norm=norm, rasterized=True)
        colorbar = axes.figure.colorbar(mesh, label="count", aspect=30, pad=0.02, format="{x:,.0f}")
        colorbar.ax.yaxis.set_minor_locator(NullLocator())
        colorbar.ax.spines[:].set_visible(False)
    x_scale.apply(axes.xaxis)
    y_scale.apply(axes.yaxis)
