"""The baselines of the accuracy suite. Each is fitted to the first `len(labels)` molecules and predicts the others."""

import csv
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from rdkit import Chem
from rdkit.Chem import Descriptors, rdFingerprintGenerator

from benchmarks.accuracy.cases import count_atom_environments
from benchmarks.commands import run_python
from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.data.molecules import MoleculeSet

MODELS = ("forest", "ridge", "chemprop")
SMILES_BASELINES = ("forest-descriptors", "ridge-descriptors", "ridge-morgan", "chemprop")
GEOMETRY_BASELINES = ("forest-graph", "ridge-graph", "ridge-elements")
ATOM_BASELINES = ("forest-atoms",)
CHEMPROP_PACKAGES = "chemprop-packages"  # in the peers directory
MAX_DESCRIPTOR_VALUE = 1e12  # Ipc overflows the float32 of scikit-learn's trees


def predict_sklearn(
    name: str, molecules: MoleculeSet, smiles: Sequence[str], labels: FloatArray, seed: int
) -> FloatArray:
    """`name` is MODEL-FEATURES. A ridge chooses its penalty by leave-one-out cross-validation."""
    from sklearn.ensemble import RandomForestRegressor
    from sklearn.linear_model import RidgeCV
    from sklearn.preprocessing import StandardScaler

    model_name, feature_name = name.split("-")
    train, test = np.split(_compute_features(feature_name, molecules, smiles), [len(labels)])
    if model_name == "forest":
        return RandomForestRegressor(random_state=seed).fit(train, labels).predict(test)
    if feature_name == "descriptors":  # they differ in unit, and some have extreme outliers
        scaler = StandardScaler().fit(train)
        test = scaler.transform(test.clip(train.min(0), train.max(0)))
        train = scaler.transform(train)
    return RidgeCV(np.logspace(-2, 4, 25)).fit(train, labels).predict(test)


def predict_chemprop(smiles: Sequence[str], labels: FloatArray, seed: int, peers_directory: Path) -> FloatArray:
    """Run Chemprop's command line with its defaults."""
    environment = {"PYTHONPATH": f"{peers_directory / CHEMPROP_PACKAGES}{os.pathsep}{peers_directory}"}
    chemprop = "-c", "from chemprop.cli.main import main; main()"
    with TemporaryDirectory() as directory:
        train, test, model, output = (Path(directory, name) for name in ("train.csv", "test.csv", "model", "out.csv"))
        train.write_text("smiles,label\n" + "".join(map("{},{}\n".format, smiles, labels)))
        test.write_text("\n".join(["smiles", *smiles[len(labels) :]]))
        seeds = "--data-seed", seed, "--pytorch-seed", seed
        run_python(*chemprop, "train", "-i", train, "-o", model, *seeds, environment=environment)
        weights = model / "model_0/best.pt"
        run_python(*chemprop, "predict", "-i", test, "-o", output, "--model-paths", weights, environment=environment)
        return np.array([row["label"] for row in csv.DictReader(output.read_text().splitlines())], float)


def _compute_features(name: str, molecules: MoleculeSet, smiles: Sequence[str]) -> FloatArray:
    if name == "descriptors":
        return np.array([compute_descriptors(text) for text in smiles])
    if name == "morgan":
        generator = rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=2048)
        return np.array([generator.GetCountFingerprintAsNumPy(Chem.MolFromSmiles(text)) for text in smiles], float)
    elements = np.column_stack([molecules.composition, molecules.charge, molecules.multiplicity]).astype(float)
    return elements if name == "elements" else np.hstack([elements, count_atom_environments(molecules)])


@cache
def compute_descriptors(smiles: str) -> FloatArray:
    values = np.array(list(Descriptors.CalcMolDescriptors(Chem.MolFromSmiles(smiles)).values()), float)
    return np.nan_to_num(values).clip(-MAX_DESCRIPTOR_VALUE, MAX_DESCRIPTOR_VALUE)
