"""The banknote experiment of "In all Likelihoods" (Rodemann et al., ISIPTA 2023), with every criterion.

    python examples/banknote.py banknote.csv --plot banknote.png

The CSV holds the 200 Swiss notes of Flury and Riedwyl (1988), which the R package mclust ships:

    write.csv(mclust::banknote, "banknote.csv", row.names = FALSE)
"""

import argparse
import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
from logistic import LogisticData
from matplotlib.figure import Figure
from self_training import run_self_training

from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.config.choices import CRITERION_NAMES, Criterion
from pseudosig_cli.selection.criteria import CriterionConfig

FEATURES = ("Diagonal", "Bottom", "Length")  # columns 1 to 3, after the intercept
LABELED_SIZE = 16
POOL_SIZE = 64
TEST_SIZE = 80
FULL_MODEL = (0, 1, 2, 3)
CRITERION_CONFIG = CriterionConfig(
    models=((0, 1, 2), (0, 1, 3), (0, 2, 3), FULL_MODEL), nested_models=((0, 1), (0, 1, 2), FULL_MODEL)
)
GSD_CONFIG = replace(CRITERION_CONFIG, shortlist_size=8, use_credal_set=False, fill_count=False)

# Final accuracies as read from the authors' plot (github.com/rodemann/robust-pls), not measured here.
PUBLISHED_ACCURACIES = {
    "supervised": 0.966,
    "confidence": 0.969,
    "ppp": 0.969,
    "multi-model": 0.975,
    "multi-label-log": 0.960,
}


def read_banknotes(path: Path) -> tuple[FloatArray, FloatArray]:
    """Return measurements in mm, and +1 for a genuine note or −1 for a counterfeit."""
    with path.open(newline="") as file:
        banknotes = list(csv.DictReader(file, restval=""))
    if len(banknotes) < LABELED_SIZE + POOL_SIZE + TEST_SIZE or not {"Status", *FEATURES} <= banknotes[0].keys():
        raise ValueError(
            f"expected {LABELED_SIZE + POOL_SIZE + TEST_SIZE} or more rows with Status, {', '.join(FEATURES)}"
        )
    if {banknote["Status"] for banknote in banknotes} != {"genuine", "counterfeit"}:
        raise ValueError("expected the Status values genuine and counterfeit")
    measurements = np.array([[float(banknote[name]) for name in FEATURES] for banknote in banknotes])
    return measurements, np.array([1.0 if banknote["Status"] == "genuine" else -1.0 for banknote in banknotes])


def compute_learning_curve(
    criterion: Criterion, banknotes: tuple[FloatArray, FloatArray], precision: float, seed: int
) -> FloatArray:
    """Return test accuracy with 0 to 64 pseudo-labels. The split depends only on `seed`, so criteria are paired."""
    indices = np.random.default_rng(seed).permutation(len(banknotes[1]))[: LABELED_SIZE + POOL_SIZE + TEST_SIZE]
    X = banknotes[0][indices]
    y = banknotes[1][indices]
    training_features = X[:-TEST_SIZE]
    X = np.column_stack([np.ones(len(X)), (X - training_features.mean(0)) / training_features.std(0)])
    labeled = LogisticData(X[:LABELED_SIZE], y[:LABELED_SIZE], precision)
    pool = X[LABELED_SIZE:-TEST_SIZE]
    config, batch_size = (GSD_CONFIG, GSD_CONFIG.shortlist_size) if criterion == "gsd" else (CRITERION_CONFIG, 1)

    curve = np.full(POOL_SIZE + 1, np.mean(labeled.fit_posterior(FULL_MODEL).predict(X[-TEST_SIZE:]) == y[-TEST_SIZE:]))
    added_count = 0
    for step in run_self_training(criterion, labeled, pool, config, batch_size=batch_size, seed=seed):
        added_count += len(step.indices)
        curve[added_count:] = np.mean(step.posterior.predict(X[-TEST_SIZE:]) == y[-TEST_SIZE:])
    return curve


def compute_standard_error(values: FloatArray) -> FloatArray:
    return values.std(0, ddof=1) / np.sqrt(len(values))


def format_table(curves: dict[str, FloatArray]) -> str:
    """Final accuracies and paired differences in Markdown. Each curve is [repetitions, pseudo-labels]."""
    final_accuracies = {"supervised": next(iter(curves.values()))[:, 0]}
    final_accuracies |= {name: curve[:, -1] for name, curve in curves.items()}
    baselines = [name for name in ("supervised", "ppp") if name in final_accuracies]

    def format_cell(values: FloatArray, sign: str = "") -> str:
        return f"{values.mean():{sign}.4f} ({compute_standard_error(values):.4f})"

    rows = [["Criterion", "Accuracy", *(f"Minus {name}" for name in baselines), "Authors (quoted)"]]
    rows.append(["-" * 16] * len(rows[0]))
    for name, accuracies in final_accuracies.items():
        differences = [
            "" if name == base else format_cell(accuracies - final_accuracies[base], "+") for base in baselines
        ]
        rows.append(
            [
                name,
                format_cell(accuracies),
                *differences,
                f"{PUBLISHED_ACCURACIES[name]:.3f}" if name in PUBLISHED_ACCURACIES else "",
            ]
        )
    return "\n".join("| " + " | ".join(f"{text:16}" for text in row) + " |" for row in rows)


def plot_curves(curves: dict[str, FloatArray], path: Path) -> None:
    """One panel for each criterion: its paired gain over supervised learning, ± one standard error."""
    columns = min(5, len(curves))
    row_count = -(-len(curves) // columns)
    figure = Figure(figsize=(1.5 + 1.9 * columns, 1 + 1.8 * row_count), layout="constrained")
    panels = figure.subplots(row_count, columns, sharex=True, sharey=True, squeeze=False).ravel()
    legend = {}
    for panel, (name, curve) in zip(panels, curves.items(), strict=False):
        gain = 100 * (curve - curve[:, :1])
        mean = gain.mean(0)
        error = compute_standard_error(gain)
        panel.axhline(0, color="grey", linewidth=0.6)
        panel.fill_between(np.arange(POOL_SIZE + 1), mean - error, mean + error, alpha=0.25, linewidth=0)
        (legend["measured, ± standard error"],) = panel.plot(mean)
        if name in PUBLISHED_ACCURACIES:
            quoted = 100 * (PUBLISHED_ACCURACIES[name] - PUBLISHED_ACCURACIES["supervised"])
            (legend["authors (quoted)"],) = panel.plot(POOL_SIZE, quoted, "D", color="tab:red", markersize=4)
        panel.set_title(name, fontsize=10)
    for panel in panels[len(curves) :]:
        panel.remove()
    figure.legend(legend.values(), legend.keys(), loc="outside upper right", ncols=2, frameon=False)
    figure.supxlabel("Pseudo-labels added", fontsize=10)
    figure.supylabel("Accuracy minus supervised, points", fontsize=10)
    figure.savefig(path, dpi=100)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("csv", type=Path)
    parser.add_argument("--repetitions", type=int, default=100, help="default: %(default)s")
    parser.add_argument("--precision", type=float, default=0.1, help="the prior's λ (default: %(default)s)")
    parser.add_argument("--criteria", nargs="+", choices=CRITERION_NAMES, default=CRITERION_NAMES, metavar="NAME")
    parser.add_argument("--plot", type=Path, default=Path("banknote.png"), help="default: %(default)s")
    options = parser.parse_args(arguments)
    if options.repetitions < 2 or options.precision <= 0:
        parser.error("--repetitions must be at least 2, and --precision above 0")
    try:
        banknotes = read_banknotes(options.csv)
    except (OSError, ValueError) as error:
        parser.error(f"{options.csv}: {error}")

    seeds = range(options.repetitions)
    curves = {
        name: np.array([compute_learning_curve(name, banknotes, options.precision, seed) for seed in seeds])
        for name in options.criteria
    }
    print(format_table(curves))
    plot_curves(curves, options.plot)
    print(f"\nStandard errors in brackets, over {len(seeds)} paired repetitions. Plot: {options.plot}")


if __name__ == "__main__":
    main()
