"""Measure pseudosig's test error and intervals on real data sets, beside a forest, ridges and Chemprop.

Runs that are already in the results are skipped, so the suite can be stopped at any time. An interrupted run starts
again, because its time limit is part of the measurement.
"""

import argparse
import csv
import shutil
import sys
from importlib.metadata import version
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import commands, machine
from benchmarks.accuracy import baselines
from benchmarks.accuracy.atom_forest import predict_atom_forest
from benchmarks.accuracy.cases import CASES, DEFAULT_CASES, SPLITS, Case, load_split, read_smiles
from benchmarks.page.render import write_pages
from benchmarks.results_file import DOCS_DIRECTORY, REPOSITORY, add_result, read_results
from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.data import cache
from pseudosig_cli.data.graph_hash import compute_graph_hashes
from pseudosig_cli.data.molecules import MoleculeSet, concatenate_molecules
from pseudosig_cli.workflows.evaluate import compute_spearman

RESULTS_FILE = DOCS_DIRECTORY / "accuracy.json"
FIXED_EPISODES = {"warm_epochs": 0, "first_epochs": 8, "episodes": 2, "episode_epochs": 3, "time_limit": "1h"}
VARIANTS = {
    "pseudosig": {},
    "pseudosig-no-encoder": {"init": "none"},
    "pseudosig-episodes": FIXED_EPISODES,
    "pseudosig-episodes-no-pool": FIXED_EPISODES | {"use_pool": False},
    "pseudosig-no-condition": {"condition": []},
    "pseudosig-kernel": {"warm_epochs": 0, "teachers": 0, "first_epochs": 0.01, "time_limit": "1h"},  # no networks
}


def main(arguments: list[str] | None = None) -> int:
    """Return the exit code: 1 if a run failed."""
    options = _parse_options(arguments)
    sys.path.append(str(options.peers))
    (options.work / "data").mkdir(parents=True, exist_ok=True)
    failure_count = 0
    for name, split in product(options.cases, options.splits):
        case = CASES[name]
        if case.label_count and split != "random":
            continue
        sets = load_split(case, split, options.data, options.work / "data")
        for method, seed in product(_get_methods(case, options), options.seeds):
            cache_mode = options.xtb_cache if method in VARIANTS else None
            result = {"case": name, "split": split, "method": method, "cache": cache_mode, "seed": seed}
            if method.startswith("ridge"):
                result["seed"] = None
            key = "_".join(str(value) for value in result.values() if value is not None)
            if key in read_results(options.results) and not options.rerun:
                continue
            try:
                if method in VARIANTS:
                    overrides = VARIANTS[method] | {"seed": seed}
                    if split == "random" and case.suffix == "csv":  # embedding counts toward the time limit
                        overrides["labeled"] = options.data / f"{case.data_set}.train.csv"
                    result |= run_pseudosig(case, sets, overrides, options.work / key, options)
                else:
                    result |= run_baseline(case, sets, method, seed, options)
            except RuntimeError as error:
                print(f"{key}: {error}", flush=True)
                failure_count += 1
                continue
            result |= {"hardware": machine.format_hardware("cpu"), "version": version("pseudosig")}
            add_result(options.results, key, result)
            print(f"{key}: MAE {result['scores'][0]['mae']:.4g} {case.unit}", flush=True)
    if options.results == RESULTS_FILE:
        write_pages()
    return int(failure_count > 0)


def run_pseudosig(
    case: Case, sets: dict[str, MoleculeSet], overrides: dict[str, Any], directory: Path, options: argparse.Namespace
) -> dict[str, Any]:
    """Train and predict through the command line, with all files in `directory`."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    cache.write(directory / "train.h5", sets["train"])
    settings = {"labeled": directory / "train.h5", "target": case.targets, "time_limit": case.time_limit}
    if "pool" in sets:
        settings["unlabeled"] = directory / "pool.h5"
        cache.write(directory / "pool.h5", sets["pool"])
    settings |= {"condition": case.conditions, "device": "cpu"}
    settings |= {"reuse_warm_start": False, **overrides}  # runs share at most geometries and xTB's results
    shared_cache = {"PSEUDOSIG_CACHE": str(options.work / "cache")}
    environment = shared_cache if options.xtb_cache == "shared" else {"PSEUDOSIG_CACHE": str(directory / "cache")}
    seconds = commands.run_train(directory / "run", settings, environment).seconds
    scores = []
    flag_sets = [[]] if overrides.get("teachers") == 0 else [[], ["--network-only"]]
    for name, flags in product([name for name in sets if name not in ("train", "pool")], flag_sets):
        source = directory / f"{name}.h5"
        output = directory / f"{name}{''.join(flags)}.csv"
        cache.write(source, sets[name].select_labels())
        commands.run_pseudosig("pseudolabel", directory / "run", source, "-o", output, *flags, environment=shared_cache)
        for target in case.targets:
            description = _describe_scores(case, name, target) | {"network_only": bool(flags)}
            scores.append(description | score_predictions(output, sets[name], case, target))
    return {"seconds": seconds, "scores": scores}


def score_predictions(path: Path, molecules: MoleculeSet, case: Case, target: str) -> dict[str, Any]:
    """Score the CSV file that `pseudolabel` wrote for `molecules`, in `case.unit`."""
    rows = list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))
    prefix = f"{target}_" if case.other_targets else ""
    titles = [target, *(prefix + name for name in ("std", "lower", "upper"))]
    table = np.array([[row[title] or "nan" for title in titles] for row in rows], float)
    table = case.unit_factor * np.column_stack([molecules.all_labels[target].values, table])
    shift_scores = {"shift_mae": compute_shift_mae(molecules, table[:, 1] - table[:, 0])} if case.conditions else {}
    table = table[np.isfinite(table[:, 0])]
    labels, predictions, std, lower, upper = table[np.isfinite(table[:, 1])].T
    if not len(labels):
        raise RuntimeError(f"{path} has no prediction: {rows[0][prefix + 'note']}")
    errors = np.abs(predictions - labels)
    return {
        "mae": errors.mean(),
        "coverage90": ((lower <= labels) & (labels <= upper)).mean(),
        "median_width": np.median(upper - lower),
        "spearman": compute_spearman(std, errors),
        "skipped": len(table) - len(labels),
    } | shift_scores


def compute_shift_mae(molecules: MoleculeSet, residuals: FloatArray) -> float:
    """Return the error of the differences between conditions: `residuals` minus their mean for each molecule."""
    is_known = np.isfinite(residuals)
    groups = np.unique(compute_graph_hashes(molecules)[is_known], return_inverse=True)[1]
    means = np.bincount(groups, residuals[is_known]) / np.bincount(groups)
    return float(np.abs(residuals[is_known] - means[groups]).mean())


def run_baseline(
    case: Case, sets: dict[str, MoleculeSet], method: str, seed: int, options: argparse.Namespace
) -> dict[str, Any]:
    molecules = concatenate_molecules([sets["train"], sets["test"]])
    smiles_by_id = read_smiles(case, options.data)
    smiles = [smiles_by_id[name] for name in molecules.ids] if smiles_by_id else []
    train_count = len(sets["train"].all_labels[case.target].values)
    scores = []
    for target in case.targets:
        train_labels, test_labels = np.split(case.unit_factor * molecules.all_labels[target].values, [train_count])
        if case.scope == "atom":
            predictions = predict_atom_forest(molecules, train_labels, seed)
        elif method == "chemprop":
            predictions = baselines.predict_chemprop(smiles, train_labels, seed, options.peers)
        else:
            predictions = baselines.predict_sklearn(method, molecules, smiles, train_labels, seed)
        errors = (predictions - test_labels)[np.isfinite(test_labels)]
        scores.append(_describe_scores(case, "test", target) | {"mae": np.abs(errors).mean()})
    return {"scores": scores}


def _describe_scores(case: Case, set_name: str, target: str) -> dict[str, Any]:
    return {"data": f"{set_name}, {target}" if case.other_targets else set_name}


def _get_methods(case: Case, options: argparse.Namespace) -> list[str]:
    """Return the requested methods that apply to `case` and are installed."""
    methods = []
    names = baselines.SMILES_BASELINES if case.suffix == "csv" else baselines.GEOMETRY_BASELINES
    for method in baselines.ATOM_BASELINES if case.scope == "atom" else names:
        if method.partition("-")[0] not in options.baselines:
            continue
        if (options.peers / baselines.CHEMPROP_PACKAGES).exists() if method == "chemprop" else find_spec("sklearn"):
            methods.append(method)
        else:
            print(f"Skipping {method}: it is not installed in {options.peers}. `make bench-accuracy` installs it.")
    return methods + options.variants


def _parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.accuracy.suite",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add_option = parser.add_argument
    add_option("--cases", nargs="*", choices=CASES, default=list(DEFAULT_CASES), help="none: only write the page")
    add_option("--variants", nargs="*", choices=VARIANTS, default=["pseudosig"], help="pseudosig's settings")
    add_option("--baselines", nargs="*", choices=baselines.MODELS, default=baselines.MODELS, help="none: skip them")
    add_option("--seeds", nargs="+", type=int, default=[0, 1, 2], help="of training; the splits are fixed")
    add_option("--splits", nargs="+", choices=SPLITS, default=["random"], help="QM9 has only `random`")
    add_option("--xtb-cache", choices=["empty", "shared"], default="empty", help="with which each run starts")
    add_option("--rerun", action="store_true", help="replace the results that exist")
    add_option("--data", type=Path, default=REPOSITORY.parent / "shared/benchmarks", help="data set directory")
    add_option("--work", type=Path, default=Path("runs/accuracy"), help="directory for prepared data and runs")
    add_option("--peers", type=Path, default=REPOSITORY / ".venv/peers", help="directory of the baselines' packages")
    add_option("--results", type=Path, default=RESULTS_FILE, help="only the default also renders the page")
    options = parser.parse_args(arguments)
    for case, part in product(map(CASES.get, options.cases), ("train", "test")):
        if not (case.label_count or (path := options.data / f"{case.data_set}.{part}.{case.suffix}").exists()):
            parser.error(f"{path} does not exist. Pass --data, or choose QM9 cases, which need no data directory.")
    return options


if __name__ == "__main__":
    sys.exit(main())
