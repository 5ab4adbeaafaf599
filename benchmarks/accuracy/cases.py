"""The cases of the accuracy suite, and their training and test sets."""

import csv
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
from ase import units
from scipy.cluster.hierarchy import fcluster, linkage

from pseudosig_cli import api
from pseudosig_cli.array_types import BoolArray, FloatArray
from pseudosig_cli.data import cache, splits
from pseudosig_cli.data.graph_hash import compute_atom_environment_hashes
from pseudosig_cli.data.io.sources import load_molecules
from pseudosig_cli.data.molecules import MoleculeSet, concatenate_molecules
from pseudosig_cli.data.rows import Rows, Scope

SPLITS = ("random", "largest", "clusters", "elements")
HOLDOUT_FRACTION = 0.2
CLUSTER_COUNT = 20
QM9_TEST_SIZE = 2000
OTHER_QM9_UNITS = {"gap": "meV", "u0": "meV", "mu": "mD", "alpha": "0.001 bohr³"}


@dataclass(frozen=True)
class Case:
    data_set: str
    label: str  # as in `prepare --label`
    unit: str  # of the reported errors
    unit_factor: float = 1  # from the stored unit to `unit`
    suffix: str = "csv"
    time_limit: str = "3m"
    label_count: int = 0  # for QM9: the leading molecules of the paper's training split
    pool_size: int = 0  # likewise: the molecules after those, without their labels
    other_targets: tuple[str, ...] = ()  # learned in the same run, and with the same `unit_factor`
    scope: Scope = "molecule"
    conditions: tuple[str, ...] = ()

    @property
    def target(self) -> str:
        return self.label.partition(":")[0]

    @property
    def targets(self) -> list[str]:
        return [self.target, *self.other_targets]


DEFAULT_CASES = {
    "freesolv": Case("freesolv", "hydration", "kcal/mol", units.mol / units.kcal),
    "esol": Case("esol", "solubility:logS", "logS"),
    "photoswitch": Case("photoswitch", "pi_pi:nm", "nm"),
    "dyes": Case("dyes", "excitation", "eV"),
    "metals": Case("metals", "homo", "eV", suffix="extxyz.gz"),
    "nmr": Case("nmr", "shift_c", "ppm", suffix="extxyz.gz", time_limit="5m", other_targets=("shift_h",), scope="atom"),
    "chromophores": Case("chromophores", "absorption:nm", "nm", conditions=("solvent",)),
}
CASES = DEFAULT_CASES | {
    f"qm9-{count}-{target}": Case("qm9", target, "meV", 1000, "h5", time_limit, count)
    for (count, time_limit), target in product({100: "1m", 1100: "2m", 11_000: "15m"}.items(), ("homo", "lumo"))
}
CASES |= {
    f"qm9-1100-{target}": Case("qm9", target, unit, 1000, "h5", "2m", 1100) for target, unit in OTHER_QM9_UNITS.items()
}
CASES["qm9-1100-six"] = Case("qm9", "homo", "meV", 1000, "h5", "4m", 1100, 0, ("lumo", *OTHER_QM9_UNITS))
CASES["qm9-1100-homo-pool"] = Case("qm9", "homo", "meV", 1000, "h5", "4m", 1100, pool_size=5000)


def load_split(case: Case, split: str, data_directory: Path, cache_directory: Path) -> dict[str, MoleculeSet]:
    """Return the sets `train` and `test`, and for QM9 `didgen` and any `pool`. The targets are the only labels."""

    def load_prepared(source: Path, name: str, labels: list[str]) -> MoleculeSet:
        path = cache_directory / f"{name}.h5"
        if not path.exists():
            api.prepare(source, path, labels=labels, embed=True, skip_invalid=True)
        molecules = cache.read(path).select_labels(*case.targets)
        return molecules.take(np.unique(Rows.select_labeled(molecules, case.target).molecule_indices))

    if case.label_count:
        qm9 = load_molecules("qm9").select_labels(*case.targets)
        train_indices, _, test_indices = splits.get_qm9_split()
        sets = {
            "train": qm9.take(train_indices[: case.label_count]),
            "test": qm9.take(np.random.RandomState(0).permutation(test_indices)[:QM9_TEST_SIZE]),
        }
        if case.pool_size:
            sets["pool"] = qm9.take(train_indices[case.label_count :][: case.pool_size]).select_labels()
        didgen = data_directory.parent / "data/didgen_ood.extxyz"
        if didgen.exists() and case.targets in (["homo"], ["lumo"]):
            sets["didgen"] = load_prepared(didgen, "didgen", ["homo:eV", "lumo:eV"])
        return sets

    names = {part: f"{case.data_set}.{part}" for part in ("train", "test")}
    sets = {
        part: load_prepared(data_directory / f"{name}.{case.suffix}", name, [case.label, *case.other_targets])
        for part, name in names.items()
    }
    if split == "random":
        return sets
    molecules = concatenate_molecules(list(sets.values()))
    test_mask = {"largest": select_largest, "clusters": select_clusters, "elements": select_elements}[split](molecules)
    return {"train": molecules.take(np.flatnonzero(~test_mask)), "test": molecules.take(np.flatnonzero(test_mask))}


def read_smiles(case: Case, data_directory: Path) -> dict[str, str]:
    """Return the SMILES by molecule id; empty for a data set of geometries."""
    paths = [data_directory / f"{case.data_set}.{part}.csv" for part in ("train", "test") if case.suffix == "csv"]
    rows = [row for path in paths for row in csv.DictReader(path.read_text(encoding="utf-8").splitlines())]
    return {row["id"]: row["smiles"] for row in rows}


def select_largest(molecules: MoleculeSet) -> BoolArray:
    """Return the mask of the fifth with the most atoms. Molecules of equal size stay together."""
    return molecules.sizes > np.quantile(molecules.sizes, 1 - HOLDOUT_FRACTION)


def select_elements(molecules: MoleculeSet) -> BoolArray:
    """Return the mask of the molecules with any of the rarest elements, as many of them as make up about a fifth."""
    has_element = molecules.composition[:, molecules.composition.any(0)] > 0
    masks = np.logical_or.accumulate(has_element[:, np.argsort(has_element.sum(0), kind="stable")], axis=1)
    return masks[:, np.abs(masks.mean(0) - HOLDOUT_FRACTION).argmin()]


def select_clusters(molecules: MoleculeSet) -> BoolArray:
    """Return the mask of random whole clusters (Ward's, on environment frequencies) that add up to about a fifth."""
    counts = count_atom_environments(molecules)
    tree = linkage(np.sqrt(counts / counts.sum(1, keepdims=True)), "ward")
    clusters = fcluster(tree, CLUSTER_COUNT, "maxclust")
    order = np.random.RandomState(0).permutation(np.unique(clusters))
    fractions = np.cumsum(np.bincount(clusters)[order]) / len(molecules)
    return np.isin(clusters, order[: np.abs(fractions - HOLDOUT_FRACTION).argmin() + 1])


def count_atom_environments(molecules: MoleculeSet) -> FloatArray:
    """Return [molecules, environments]: the count of each combination of an element and its bonded elements."""
    environments, columns = np.unique(compute_atom_environment_hashes(molecules, 0), return_inverse=True)
    counts = np.zeros((len(molecules), len(environments)))
    np.add.at(counts, (molecules.molecule_indices, columns), 1)
    return counts
