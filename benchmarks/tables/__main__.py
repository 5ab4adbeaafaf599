"""Train the runs that the tables lack, add them to docs/results.json, and render docs/benchmarks.md.

It can be stopped at any time: finished runs are kept, and unfinished ones resume.
"""

import argparse
import re
import sys
from pathlib import Path

from benchmarks import machine
from benchmarks.page.render import write_pages
from benchmarks.results_file import read_results
from benchmarks.tables.experiments import RESULTS_FILE, Experiment, list_tables, load_experiments
from benchmarks.tables.scoring import run_experiment_job
from pseudosig_cli.cli.console import render_progress
from pseudosig_cli.workflows.job_runner import run_jobs


def main() -> int:
    options = _parse_options()
    requested = {experiment.name: experiment for table in options.tables for experiment in load_experiments(table)}
    results = read_results(options.results)
    queue = []
    for name, experiment in requested.items():
        if name in results or not re.search(options.only, name):
            continue
        if experiment["unlabeled"] and not (options.data / experiment["unlabeled"]).exists():
            print(f"Skipping {name}: {options.data} has no {experiment['unlabeled']}.")
        elif not machine.is_device_available(experiment["device"] or "cpu"):
            print(f"Skipping {name}: it needs a GPU.")
        else:
            queue.append(experiment)
    failure_count = _run_queue(queue, options)
    if options.results == RESULTS_FILE:
        write_pages()
    return int(failure_count > 0)


def _run_queue(queue: list[Experiment], options: argparse.Namespace) -> int:
    """Return the failure count. The first stages that experiments share are trained first, and are not scored."""
    errors = {}
    for experiments, results_path in [([item.base for item in queue if item.base], None), (queue, options.results)]:
        arguments = str(options.runs), str(options.data), options.device, results_path and str(results_path)
        jobs = {experiment.name: (experiment.parameters, *arguments) for experiment in experiments}
        with render_progress():
            errors |= run_jobs(run_experiment_job, jobs, options.jobs)
    for name, error in errors.items():
        print(f"{name}: {error or 'done'}")
    return sum(map(bool, errors.values()))


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tables", description=__doc__)
    tables = list_tables()
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"{', '.join(tables)}; none only writes the page")
    parser.add_argument("--only", default="", metavar="REGEX", help="for names such as paper-homo-uniform-0-1a2b3c4d")
    parser.add_argument("--jobs", type=int, default=1, help="concurrent runs")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--data", type=Path, default=Path(), help="the directory with pc9.h5 or didgen_ood.h5")
    parser.add_argument("--runs", type=Path, default=Path("runs/tables"))
    parser.add_argument("--results", type=Path, default=RESULTS_FILE)
    options = parser.parse_args()
    if unknown := [name for name in options.tables if name not in tables]:
        parser.error(f"unknown table {unknown[0]!r}; choose from {', '.join(tables)}")
    return options


if __name__ == "__main__":
    sys.exit(main())
