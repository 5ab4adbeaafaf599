"""Scoring a model's predictions and intervals on labeled molecules."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.data.graph_hash import compute_graph_hashes
from pseudosig_cli.data.io import sources
from pseudosig_cli.data.io.label_checks import check_comparable, get_labeled_indices
from pseudosig_cli.data.io.unit_parsing import convert_unit
from pseudosig_cli.data.molecules import Label, MoleculeSet
from pseudosig_cli.data.rows import Rows
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.events import MessageEvent, emit_event
from pseudosig_cli.formatting import format_list
from pseudosig_cli.inference.trained_model import Prediction, TrainedModel
from pseudosig_cli.storage.run_directory import SPLIT_FILES, RunDirectory
from pseudosig_cli.workflows.predict import predict_molecules

SPLIT_MESSAGES = {
    "test": "Scoring the run's test split.",
    "validation": "Scoring the run's validation split, on which training chose its model: it has no test split.",
    "cross-validation": "Scoring the run's cross-validated predictions: it has no test split.",
}


@dataclass(frozen=True)
class Evaluation:
    model: TrainedModel
    run: RunDirectory
    rows: Rows  # those with both a label and a prediction
    labels: FloatArray
    prediction: Prediction
    scores: dict[str, Any]  # the fields of `evaluate --json`

    def convert_unit(self, new_unit: str) -> "Evaluation":
        unit = self.scores["unit"]
        errors = {key: convert_unit(self.scores[key], unit, new_unit, "difference") for key in ("mae", "rmse")}
        return replace(
            self,
            labels=convert_unit(self.labels, unit, new_unit),
            prediction=self.prediction.convert_unit(unit, new_unit),  # only ratios of the weights are used
            scores=self.scores | errors | {"unit": new_unit},
        )


def evaluate_models(
    models: Sequence[TrainedModel], run: RunDirectory, source: str | Path | None, network_only: bool
) -> list[Evaluation]:
    """Score each target of `run` for which `source` has labels."""
    pairs = list(zip(models, run.get_target_runs(), strict=True))
    molecules = None
    if source is not None:
        molecules = _load_labeled(models, source)
        names = {name for name, label in molecules.all_labels.items() if np.isfinite(label.values).any()}
        missing_names = [model.target.name for model in models if model.target.name not in names]
        if 0 < len(missing_names) < len(models):
            emit_event(MessageEvent(f"{source} has no labels for {format_list(missing_names)}."))
            pairs = [pair for pair in pairs if pair[0].target.name in names]
    return [evaluate_model(model, target_run, source, network_only, molecules) for model, target_run in pairs]


def _load_labeled(models: Sequence[TrainedModel], source: str | Path) -> MoleculeSet:
    names = *(model.target.name for model in models), *models[0].input_names
    return sources.load_molecules(source, names, protocol=models[0].embedding_protocol)


def evaluate_model(
    model: TrainedModel,
    run: RunDirectory,
    source: str | Path | None,
    network_only: bool,
    molecules: MoleculeSet | None = None,
) -> Evaluation:
    """Score `source`, or with None the run's test split, or else its validation or cross-validation split.

    `molecules` are those of `source`, if they are already loaded.
    """
    target = model.target
    split_name = None
    if source is None:
        split_name = next((name for name, file in SPLIT_FILES.items() if (run / file).exists()), "validation")
        source = run / SPLIT_FILES[split_name]
        emit_event(MessageEvent(SPLIT_MESSAGES[split_name]))
    molecules = molecules or _load_labeled([model], source)
    molecules = molecules.take(get_labeled_indices(molecules, target.name, str(source), target.scope))
    rows = Rows.select_labeled(molecules, target.name)
    trained_label = Label(np.empty(0), target.unit, target.level)
    check_comparable(
        target.name, trained_label, str(run.path), molecules.all_labels[target.name], str(source), scoring=True
    )

    if split_name == "cross-validation":
        prediction = model.get_held_out_prediction(rows, network_only)
        if network_only and model.config.teacher_count:
            emit_event(MessageEvent("The student has learned every label, so these are its teachers' held-out errors."))
    else:
        prediction = predict_molecules([model], molecules, network_only)[0].take(rows.indices)
    indices = np.flatnonzero(np.isfinite(prediction.value))
    if not len(indices):
        raise PseudosigError(f"No {target.scope} of {source} can be predicted: {prediction.note[0]}.")
    # Networks may have held-out predictions for only a part of the cross-validation split.
    skipped_count = 0 if split_name == "cross-validation" else len(rows) - len(indices)
    rows = rows.take(indices)
    prediction = prediction.take(indices)
    hashes = compute_graph_hashes(molecules)[rows.molecule_indices]
    training_overlap_count = int(np.isin(hashes, model.artifacts.training_hashes).sum())
    if training_overlap_count and split_name in (None, "test"):
        counts = f"{training_overlap_count:,} of these {len(indices):,}"
        emit_event(MessageEvent(f"{counts} {target.scope}s share a bond graph with one the run learned from."))

    labels = rows.get_labels(target.name)
    errors = np.abs(prediction.value - labels)
    scores = {
        "target": target.name,
        "unit": target.unit,
        "n": len(indices),
        "mae": float(errors.mean()),
        "rmse": float(np.sqrt((errors**2).mean())),
        "spearman": compute_spearman(prediction.std, errors),
        "coverage90": float(((prediction.lower <= labels) & (labels <= prediction.upper)).mean()),
        "data": split_name or str(source),
        "skipped": skipped_count,
        "seen": training_overlap_count,
        "unfamiliar": int(prediction.unfamiliar.sum()),
        "network_only": not model.get_stack(network_only),
    }
    return Evaluation(model, run, rows, labels, prediction, scores)


def compute_spearman(first: FloatArray, second: FloatArray) -> float | None:
    """Return the rank correlation, or None if either array is constant."""
    from scipy.stats import spearmanr

    return float(spearmanr(first, second).statistic) if np.ptp(first) > 0 and np.ptp(second) > 0 else None
