"""Mistyped labels are found, and real labels with heavy tails are not."""

import csv

import ase.io
import numpy as np
import pytest
from rdkit import Chem

from pseudosig_cli.data.io import sources
from pseudosig_cli.data.outliers import find_outliers

SEEDS = range(40)
SAMPLE_SIZES = [30, 300, 2000]
DISTRIBUTIONS = {
    "log_normal": lambda rng, count: rng.lognormal(rng.normal(), rng.uniform(0.2, 3), count),
    "negative_log_normal": lambda rng, count: -rng.lognormal(0, 1.5, count),
    "zero_inflated": lambda rng, count: rng.lognormal(-3, 1.5, count) * (rng.random(count) < rng.uniform(0.1, 0.9)),
    "exponential": lambda rng, count: rng.exponential(size=count),
}


@pytest.fixture(scope="module")
def molecules():
    return sources.load_molecules("qm9-sample")


def sample_labels(molecules, name, count, seed):
    indices = np.random.default_rng(seed).permutation(len(molecules))[:count]
    return molecules.composition[indices].astype(int), molecules.labels[name].values[indices]


@pytest.mark.parametrize("count", SAMPLE_SIZES)
@pytest.mark.parametrize("mistyped_value", [-66886.0, -66.886])
def test_find_outliers_detects_mistyped_homo(molecules, count, mistyped_value):
    for seed in SEEDS:
        composition, labels = sample_labels(molecules, "homo", count, seed)
        labels[seed % count] = mistyped_value
        assert find_outliers(composition, labels).tolist() == [seed % count], seed


@pytest.mark.parametrize("count", SAMPLE_SIZES)
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_find_outliers_accepts_heavy_tails(molecules, name, count):
    for seed in SEEDS:
        labels = DISTRIBUTIONS[name](np.random.default_rng(seed), count)
        assert find_outliers(molecules.composition[:count], labels).tolist() == [], seed


@pytest.mark.parametrize("count", SAMPLE_SIZES)
def test_find_outliers_accepts_total_energies_of_heavy_and_large_molecules(molecules, count):
    for seed in SEEDS:
        composition, labels = sample_labels(molecules, "u0", count, seed)
        composition[0, 53] = 1
        labels[0] -= 188_300  # eV: an iodine atom with all its electrons
        composition[1] *= 20
        labels[1] *= 20
        assert find_outliers(composition, labels).tolist() == [], seed
        labels[2] *= 1000
        assert find_outliers(composition, labels).tolist() == [2], seed


@pytest.mark.parametrize("unit_factor", [1.0, 1 / 27.211])
@pytest.mark.parametrize(
    ("atomic_number", "atom_energy"), [(17, -12_520), (53, -188_300), (53, -8_100), (92, -765_000)]
)
def test_find_outliers_bounds_total_energy_with_unique_element(molecules, atomic_number, atom_energy, unit_factor):
    for seed in range(10):
        composition, labels = sample_labels(molecules, "u0", 300, seed)
        composition[0, atomic_number] = 1
        labels[0] += atom_energy  # eV; the second iodine has a core potential
        labels *= unit_factor
        assert find_outliers(composition, labels).tolist() == [], seed
        labels[0] *= 1000
        assert find_outliers(composition, labels).tolist() == [0], seed


def test_find_outliers_accepts_qm9_labels():
    molecules = sources.load_molecules("qm9")
    for name, label in molecules.labels.items():
        assert find_outliers(molecules.composition, label.values).tolist() == [], name


def read_benchmark(path):
    """Return the atomic numbers of each molecule in `path`, and its molecule labels by name."""
    if path.suffix == ".csv":
        with path.open(newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        numbers = [
            [atom.GetAtomicNum() for atom in Chem.AddHs(Chem.MolFromSmiles(row["smiles"])).GetAtoms()] for row in rows
        ]
        return numbers, {name: [float(row[name] or "nan") for row in rows] for name in rows[0] if "(" in name}
    frames = ase.io.read(path, ":")
    names = [name for name, value in frames[0].info.items() if isinstance(value, float)]
    return [frame.numbers for frame in frames], {name: [frame.info[name] for frame in frames] for name in names}


@pytest.mark.parametrize("name", ["chromophores", "dyes", "esol", "freesolv", "metals", "photoswitch"])
@pytest.mark.parametrize("split_name", ["train", "test"])
def test_find_outliers_accepts_benchmark_labels(shared, name, split_name):
    [path] = (shared / "benchmarks").glob(f"{name}.{split_name}.*")
    numbers, columns = read_benchmark(path)
    composition = np.array([np.bincount(atomic_numbers, minlength=119) for atomic_numbers in numbers])
    assert columns
    for column, values in columns.items():
        mask = np.isfinite(values)
        assert find_outliers(composition[mask], np.array(values)[mask]).tolist() == [], column
