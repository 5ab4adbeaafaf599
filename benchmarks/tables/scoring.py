"""One experiment's entry in the results file."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import machine
from benchmarks.results_file import add_result
from benchmarks.tables.experiments import Experiment
from benchmarks.tables.training import train_experiment
from pseudosig_cli import api
from pseudosig_cli.report.weights import WeightSummary, read_episode_weights
from pseudosig_cli.storage.run_directory import RunDirectory
from pseudosig_cli.workflows.evaluate import Evaluation, compute_spearman, evaluate_model

SHIFTED_SETS = {"didgen": "didgen_ood.h5", "pc9": "pc9.h5"}  # also scored, if the data directory has them


def run_experiment_job(
    _start_time: float, parameters: dict[str, Any], runs: str, data: str, device: str, results_path: str | None
) -> str | None:
    """Train, and add the scores to `results_path` if there is one. An error is returned, so that other jobs go on."""
    experiment = Experiment(parameters)
    arguments = experiment, Path(runs), Path(data), experiment["device"] or device
    try:
        if results_path:
            add_result(Path(results_path), experiment.name, run_experiment(*arguments))
        else:
            train_experiment(*arguments)
    except Exception as error:
        return repr(error)
    return None


def run_experiment(experiment: Experiment, runs_directory: Path, data_directory: Path, device: str) -> dict[str, Any]:
    run = train_experiment(experiment, runs_directory, data_directory, device)
    model = api.load(run.path, device=device).model
    sources: dict[str, Path | None] = {"test": None}
    if experiment["target"] in ("homo", "lumo"):
        sources |= {name: path for name, file in SHIFTED_SETS.items() if (path := data_directory / file).exists()}
    step_counts = Counter[str]()
    for stage in model.config.schedule.stages:
        step_counts[stage.kind.value] += stage.step_count
    return {
        "asked": experiment.parameters,
        "labels": model.metadata["labels"],
        "steps": dict(step_counts),
        "batch_size": model.config.batch_size,
        "seconds": round(run.read_history()[-1]["seconds"]),
        "hardware": machine.format_hardware(model.device.type),
        "valid_mae": model.metadata["valid_mae"],
        "episodes": _summarize_episodes(run),
        "scores": {
            data: {"network": _compute_scores(evaluate_model(model, run, source, True))}
            for data, source in sources.items()
        },
    }


def _summarize_episodes(run: RunDirectory) -> dict[str, Any]:
    """Return the validation MAE before the episodes and after each, and their effective sample sizes."""
    maes = [entry["valid_mae"] for entry in run.read_history() if entry["stage"] == "labels"]
    last_entries = {entry["episode"]: entry for entry in run.read_history() if entry["episode"]}.values()
    summary: dict[str, Any] = {
        "valid_mae_before": min(filter(None, maes), default=None),
        "valid_maes": [entry["valid_mae"] for entry in last_entries],
        "effective_sample_sizes": [entry.get("effective_sample_size") for entry in last_entries],
    }
    if len(weights := read_episode_weights(run)):
        summary["effective_share"] = WeightSummary(weights, is_from_training=True).effective_count / len(weights)
    return summary


def _compute_scores(evaluation: Evaluation) -> dict[str, Any]:
    prediction = evaluation.prediction
    errors = np.abs(prediction.value - evaluation.labels)
    scores = {key: evaluation.scores[key] for key in ("mae", "spearman", "coverage90")}
    scores |= {"unfamiliar": prediction.unfamiliar.mean(), "half_width": np.median(prediction.upper - prediction.value)}
    if np.isfinite(prediction.epistemic).all():
        deciles = np.array_split(np.argsort(prediction.epistemic), 10)
        scores["spearman_epistemic"] = compute_spearman(prediction.epistemic, errors)
        scores["mae_by_epistemic"] = [errors[indices].mean() for indices in deciles]
    return scores
