"""The effect of `--select`. Usage: python -m benchmarks.accuracy.selection RUN DIRECTORY [SEED...]

For each seed, recipe auto starts from RUN's encoder, with 1,100 QM9 labels and a random pool, and trains once under
each criterion for the same steps. The pool's labels only score the half of it that `pseudolabel` then selects.
Finished runs are reused.
"""

import csv
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pseudosig_cli import api
from pseudosig_cli.config.choices import CRITERION_NAMES
from pseudosig_cli.data import cache, splits
from pseudosig_cli.data.chemistry import ATOMIC_NUMBERS
from pseudosig_cli.data.io import sources
from pseudosig_cli.workflows.ablation_request import ABLATION_OVERRIDES

LABEL_COUNT = 1100
POOL_SIZE = 8000


def compare_criteria(source_run: Path, directory: Path, seed: int) -> Iterator[dict[str, Any]]:
    target = api.info(source_run)["target"]
    qm9 = sources.load_molecules("qm9")
    labeled_indices, other_indices = np.split(splits.get_qm9_split()[0], [LABEL_COUNT])
    pool = qm9.take(np.random.default_rng(seed).permutation(other_indices)[:POOL_SIZE])
    paths = {"labeled": directory / "labeled.h5", "unlabeled": directory / "pool.h5"}
    cache.write(paths["labeled"], qm9.take(labeled_indices))
    cache.write(paths["unlabeled"], pool.select_labels())
    index_by_id = {name: index for index, name in enumerate(pool.ids)}

    settings = {**paths, **ABLATION_OVERRIDES, "target": target, "init": source_run, "warm_epochs": 0, "seed": seed}
    first_run = api.train(directory / "all", resume=True, **settings)
    for name in (None, *CRITERION_NAMES):
        run = first_run
        if name:  # with the first run's schedule
            run = api.train(directory / name, config=first_run / "config.json", select=name, resume=True)
        output = directory / "selected.csv"
        api.pseudolabel(run, paths["unlabeled"], output, select=name, top=name and POOL_SIZE // 2, overwrite=True)
        rows = [row for row in csv.DictReader(output.read_text().splitlines()) if row[target]]
        selected = pool.take(np.array([index_by_id[row["id"]] for row in rows]))
        yield {
            "criterion": name or "all",
            "seed": seed,
            "test_mae": api.evaluate(run, source_run / "test.h5", network_only=True)["mae"],
            "pseudo_label_mae": np.abs([float(row[target]) for row in rows] - selected.labels[target].values).mean(),
            "atoms": selected.sizes.mean(),
            **{symbol: selected.composition[:, ATOMIC_NUMBERS[symbol]].mean() for symbol in "NOF"},
        }


def main(source_run: str, directory: str, *seeds: str) -> None:
    for seed in map(int, seeds or "012"):
        for result in compare_criteria(Path(source_run), Path(directory, f"seed{seed}"), seed):
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
