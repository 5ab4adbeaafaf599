"""Suggested against random labels: three rounds of `pseudolabel --suggest`, each followed by training.

The pool is a set's training molecules with their labels hidden. Both arms start from the same random batch, and train
the kernel model without fine-tuned networks. Seeds that are already in the results are skipped.
"""

import argparse
import tempfile
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import machine
from benchmarks.accuracy.cases import CASES, Case, load_split
from benchmarks.accuracy.suite import VARIANTS
from benchmarks.results_file import DOCS_DIRECTORY, REPOSITORY, add_result, read_results
from pseudosig_cli import api
from pseudosig_cli.array_types import FloatArray, IndexArray
from pseudosig_cli.data import cache
from pseudosig_cli.data.molecules import MoleculeSet
from pseudosig_cli.workflows.predict import predict_molecules

ROUND_COUNT = 3
# The case, and the size of the initial batch and of each later one.
PROTOCOLS = {"dyes": (CASES["dyes"], 50), "qm9-homo": (replace(CASES["qm9-1100-homo"], label_count=2000), 100)}


def compare_acquisition(
    case: Case, sets: dict[str, MoleculeSet], batch_size: int, seed: int, directory: Path
) -> dict[str, Any]:
    """Return each arm's test errors before and after each round, on the molecules that every model predicts."""
    pool, test = sets["train"], sets["test"]
    run = directory / "run"

    def train_and_compute_errors(indices: IndexArray) -> FloatArray:
        cache.write(directory / "labeled.h5", pool.take(indices))
        settings = VARIANTS["pseudosig-kernel"] | {"target": case.target, "seed": seed, "device": "cpu"}
        api.train(run, labeled=directory / "labeled.h5", overwrite=True, **settings)
        [prediction] = predict_molecules(api.load(run, device="cpu").models, test.select_labels(), False)
        return case.unit_factor * (prediction.value - test.labels[case.target].values)

    order = np.random.default_rng(seed).permutation(len(pool))
    indices = order[:batch_size]
    suggested = [train_and_compute_errors(indices)]
    for _ in range(ROUND_COUNT):
        cache.write(directory / "pool.h5", pool.take(np.setdiff1d(order, indices)).select_labels())
        output = directory / "next.h5"
        api.pseudolabel(run, directory / "pool.h5", output, suggest=batch_size, device="cpu", overwrite=True)
        indices = np.r_[indices, [list(pool.ids).index(name) for name in cache.read(output).ids]]
        suggested.append(train_and_compute_errors(indices))
    label_counts = [batch_size * (index + 1) for index in range(ROUND_COUNT + 1)]
    assert len(set(indices)) == label_counts[-1]
    random = [suggested[0], *(train_and_compute_errors(order[:count]) for count in label_counts[1:])]
    errors = np.array([suggested, random])
    errors = errors[..., np.isfinite(errors).all((0, 1))]
    scores = {"mae": np.abs(errors).mean(2), "rmse": np.sqrt((errors**2).mean(2))}
    sizes = {"label_counts": label_counts, "pool_size": len(pool), "test_size": errors.shape[2]}
    return sizes | {
        name: dict(zip(("suggested", "random"), each.tolist(), strict=True)) for name, each in scores.items()
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy.suggestion", description=__doc__)
    add_option = parser.add_argument
    add_option("--cases", nargs="+", choices=PROTOCOLS, default=list(PROTOCOLS))
    add_option("--seeds", nargs="+", type=int, default=[0, 1, 2], help="of the initial batch and the random arm")
    add_option("--data", type=Path, default=REPOSITORY.parent / "shared/benchmarks", help="data set directory")
    add_option("--work", type=Path, default=Path("runs/accuracy"), help="directory for prepared data")
    add_option("--results", type=Path, default=DOCS_DIRECTORY / "suggestion.json")
    options = parser.parse_args(arguments)
    (options.work / "data").mkdir(parents=True, exist_ok=True)
    for name, seed in product(options.cases, options.seeds):
        if (key := f"{name}_{seed}") in read_results(options.results):
            continue
        case, batch_size = PROTOCOLS[name]
        sets = load_split(case, "random", options.data, options.work / "data")
        with tempfile.TemporaryDirectory() as directory:
            result = compare_acquisition(case, sets, batch_size, seed, Path(directory))
        description = {"case": name, "unit": case.unit, "seed": seed, "hardware": machine.format_hardware("cpu")}
        add_result(options.results, key, description | result)
        print(f"{key}: MAE in {case.unit}: {result['mae']}", flush=True)


if __name__ == "__main__":
    main()
