"""Draw the README's picture: train on a table of QM9 SMILES, then plot the predictions for held-out rows.

Usage: python scripts/make_readme_figure.py DIRECTORY

DIRECTORY gets the table and the run, which is reused if it exists.
"""

import io
import sys
from pathlib import Path

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from PIL import Image
from rdkit import Chem
from rdkit.Chem import Draw

from pseudosig_cli import api
from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.data.io.sources import load_molecules
from pseudosig_cli.inference.trained_model import Prediction
from pseudosig_cli.report.plot_style import BLUE, GRAY, STYLE, VERMILION
from pseudosig_cli.report.structures import infer_lewis_structure

OUTPUT_FILE = Path(__file__).parents[1] / "docs/figures/example.png"
TRAIN_SIZE = 300
TEST_SIZE = 100
SETTINGS = {"first_epochs": 15, "time_limit": "1h"}  # the epochs end the run, so a slow machine gives the same stages
COLOR_COUNT = 64  # of the PNG's palette


def load_table() -> tuple[list[str], FloatArray]:
    """Return the SMILES and HOMO–LUMO gaps in eV of random molecules, if RDKit finds their bond orders."""
    molecules = load_molecules("qm9-sample")
    indices = np.random.default_rng(0).permutation(len(molecules))[: 2 * TRAIN_SIZE]
    structures = {index: infer_lewis_structure(molecules, index) for index in indices}
    indices = [index for index in indices if structures[index]][: TRAIN_SIZE + TEST_SIZE]
    smiles = [Chem.MolToSmiles(Chem.RemoveHs(structures[index])) for index in indices]
    return smiles, molecules.labels["gap"].values[indices]


def plot_parity(axes: Axes, labels: FloatArray, prediction: Prediction) -> None:
    is_predicted = np.isfinite(prediction.value)
    is_inside = (prediction.lower <= labels) & (labels <= prediction.upper)
    for mask, color, position in [(is_inside, BLUE, "inside"), (is_predicted & ~is_inside, VERMILION, "outside")]:
        axes.vlines(labels[mask], prediction.lower[mask], prediction.upper[mask], color, alpha=0.45, linewidth=1)
        title = f"{mask.sum()} {position} their 90% interval"
        axes.plot(labels[mask], prediction.value[mask], "o", color=color, markersize=3, label=title)
    axes.axline((labels[0], labels[0]), slope=1, color=GRAY, linewidth=0.7, zorder=0)
    axes.set(xlabel="DFT, eV", ylabel="predicted from SMILES, eV")
    summary = f"MAE {np.nanmean(abs(prediction.value - labels)):.2f} eV; {(~is_predicted).sum()} not predicted"
    axes.text(0.98, 0.04, summary, ha="right", fontsize=9, transform=axes.transAxes)
    axes.legend(loc="upper left")


def draw_molecules(figure: SubFigure, smiles: list[str], labels: FloatArray, prediction: Prediction) -> None:
    for axes, index in zip(figure.subplots(2, 3).flat, np.flatnonzero(np.isfinite(prediction.value)), strict=False):
        axes.imshow(Draw.MolToImage(Chem.MolFromSmiles(smiles[index]), size=(230, 160)))
        interval = f"{prediction.lower[index]:.1f} to {prediction.upper[index]:.1f}"
        axes.set_xlabel(f"{prediction.value[index]:.1f} eV ({interval})\nDFT: {labels[index]:.1f} eV", fontsize=9)
        axes.set(xticks=[], yticks=[], frame_on=False)


def main(directory: Path) -> None:
    smiles, labels = load_table()
    directory.mkdir(parents=True, exist_ok=True)
    rows = [f"{text},{label:.4f}\n" for text, label in zip(smiles[:TRAIN_SIZE], labels, strict=False)]
    (directory / "table.csv").write_text("".join(["smiles,gap (eV)\n", *rows]))
    run = api.train(directory / "run", labeled=directory / "table.csv", resume=True, **SETTINGS)
    prediction = api.load(run).predict(smiles[TRAIN_SIZE:])

    output = io.BytesIO()
    with style.context(["default", STYLE]):
        left, right = (figure := Figure(figsize=(9, 3.7))).subfigures(1, 2, width_ratios=[4, 5])
        left.suptitle(f"HOMO–LUMO gaps of new molecules, from {TRAIN_SIZE} labels", fontsize=10)
        plot_parity(left.add_subplot(), labels[TRAIN_SIZE:], prediction)
        right.suptitle("The first six, with their 90% intervals", fontsize=10)
        draw_molecules(right, smiles[TRAIN_SIZE:], labels[TRAIN_SIZE:], prediction)
        figure.savefig(output, dpi=140)
    image = Image.open(output).convert("RGB")
    image.quantize(COLOR_COUNT, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(OUTPUT_FILE, optimize=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
