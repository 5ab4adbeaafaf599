"""The kernel model's leave-one-out error for each embedding effort, on training molecules only.

Usage: python -m benchmarks.accuracy.embedding DIRECTORY [EFFORT ...]

DIRECTORY holds SET.train.csv for each of TABLES. An EFFORT is `default`, or CONFORMERS,STEPS for molecules of any size.
"""

import csv
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import numpy as np
from rdkit import Chem
from rdkit.Chem import rdDetermineBonds

from pseudosig_cli import worker_pool
from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.data import splits
from pseudosig_cli.data.chemistry import SYMBOLS
from pseudosig_cli.data.embedding.protocols import PROTOCOLS, EmbeddingProtocol
from pseudosig_cli.data.graph_hash import compute_graph_hashes
from pseudosig_cli.data.io import conformers, sources
from pseudosig_cli.data.molecules import MoleculeSet
from pseudosig_cli.inference.features import Featurizer, select_target_blocks
from pseudosig_cli.inference.gaussian_process import fit_gaussian_process, split_by_group
from pseudosig_cli.proxy.labels import compute_xtb_labels

TABLES = ("freesolv", "photoswitch", "dyes")  # columns: id, SMILES, label
QM9_COUNT = 610
EFFORTS = ("1,0", "6,0", "1,2", "default")


def load_sets(directory: Path) -> Iterator[tuple[str, list[str], dict[str, FloatArray]]]:
    """Yield each set's name, SMILES and labels. QM9's SMILES come from its geometries, with their stereochemistry."""
    qm9 = sources.load_molecules("qm9").take(splits.get_qm9_split()[0][:QM9_COUNT])
    smiles = [_derive_smiles(qm9.take(np.array([index]))) for index in range(len(qm9))]
    yield "qm9", smiles, {name: 1000 * qm9.labels[name].values for name in ("homo", "lumo")}
    for name in TABLES:
        with (directory / f"{name}.train.csv").open(newline="") as file:
            header, *rows = csv.reader(file)
        yield name, [row[1] for row in rows], {header[2]: np.array([float(row[2]) for row in rows])}


def _derive_smiles(molecule: MoleculeSet) -> str:
    """Return an empty string if RDKit finds no bond orders."""
    lines = [
        f"{SYMBOLS[n]} {x:f} {y:f} {z:f}" for n, (x, y, z) in zip(molecule.numbers, molecule.positions, strict=True)
    ]
    graph = Chem.MolFromXYZBlock("\n".join([str(len(lines)), "", *lines, ""]))
    try:
        rdDetermineBonds.DetermineBonds(graph)
    except ValueError:
        return ""
    return Chem.MolToSmiles(Chem.RemoveHs(graph))


def embed_smiles(smiles: list[str], effort: str) -> MoleculeSet:
    if effort == "default":
        return sources.convert_molecules(smiles)
    with (
        patch.dict(PROTOCOLS, {effort: EmbeddingProtocol(*map(int, effort.split(",")))}),
        patch.object(conformers, "MAX_REFINED_ATOMS", conformers.MAX_EMBEDDED_ATOMS),
    ):
        return sources.convert_molecules(smiles, protocol=effort)


def compute_errors(molecules: MoleculeSet, labels: dict[str, FloatArray], uses_solvation: bool) -> dict[str, float]:
    """Return the leave-one-graph-out MAE of each label, from GFN2 and the structure."""
    mask = np.full(len(molecules), uses_solvation)
    proxy_labels, _ = compute_xtb_labels(molecules, np.arange(len(molecules)), solvation_mask=mask)
    blocks = Featurizer.fit(molecules, proxy_labels).compute_blocks(molecules, proxy_labels)
    folds = split_by_group(compute_graph_hashes(molecules))
    errors = {}
    for name, values in labels.items():
        targets = (values - values.mean()) / values.std()
        mean, _ = fit_gaussian_process(select_target_blocks(blocks, False), targets).predict_held_out(folds)
        errors[name] = float(np.abs(mean - targets).mean() * values.std())
    return errors


def main(directory: Path, efforts: list[str]) -> None:
    worker_pool.MAX_IN_PROCESS_SECONDS = np.inf  # worker processes would not see the added protocols
    for name, smiles, labels in load_sets(directory):
        for effort in efforts or EFFORTS:
            start_time = time.process_time()
            molecules = embed_smiles(smiles, effort)
            milliseconds = 1000 * (time.process_time() - start_time) / len(smiles)
            embedded_labels = {key: values[molecules.sizes > 0] for key, values in labels.items()}
            molecules = molecules.drop_empty()
            errors = compute_errors(molecules, embedded_labels, uses_solvation=name == "freesolv")
            cells = ", ".join(f"{key} {error:.4g}" for key, error in errors.items())
            print(f"{name}, {effort}: {len(molecules)} molecules, {milliseconds:.0f} ms each; {cells}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
