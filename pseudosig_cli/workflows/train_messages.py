"""What `train` reports before and after training."""

import shlex
from collections import Counter
from pathlib import Path

import numpy as np

from pseudosig_cli.config.choices import get_predictor_titles
from pseudosig_cli.data.io.unit_parsing import convert_unit
from pseudosig_cli.events import MessageEvent, emit_event
from pseudosig_cli.formatting import format_duration
from pseudosig_cli.inference.error_model import COVERAGE
from pseudosig_cli.training.dataset import TrainingDataset
from pseudosig_cli.training.result import TrainingResult
from pseudosig_cli.workflows.configure import Plan, ResolvedRun

MIN_RELIABLE_CALIBRATION_SIZE = 100


def report_data(run: ResolvedRun, output_directory: Path) -> None:
    config = run.config
    split = run.split
    method = f"{config.backbone}, recipe {config.recipe}, on {run.store.device}"
    validation = "cross-validated" if config.cross_validate else f"{len(split.valid):,} for validation"
    noun = "labels" if config.scope == "molecule" else "molecules with atom labels"
    counts = f"{len(split.train):,} {noun} for training, {validation}"
    counts += f", {len(run.test):,} for the test" if run.test else ""
    unit = split.target.display_unit or "no unit"
    _emit(f"Learning {split.target.name} ({unit}) with {method}, into {output_directory}.")
    _emit(f"Data: {counts}; {len(split.pool):,} in the pool.")
    for condition in split.conditions:
        values = f"one of {len(condition.categories):,} values" if condition.categories else condition.unit or "no unit"
        _emit(f"Condition {condition.name}: a {condition.kind} ({values}).")
    if config.episodes and not len(split.pool):
        _emit("There is no pool (--unlabeled), so only the labelled molecules are used.")


def report_plan(plan: Plan, first_stage_index: int) -> None:
    counts = Counter(stage.kind for stage in plan.schedule.stages)
    steps = {stage.kind: stage.step_count for stage in plan.schedule.stages}
    stages = ", ".join(f"{kind} {f'{count} × ' * (count > 1)}{steps[kind]:,}" for kind, count in counts.items())
    seconds = plan.planner.estimate_seconds(plan.schedule, first_stage_index)
    _emit(f"Plan: steps of {stages}. About {format_duration(seconds)}.")


def report_result(dataset: TrainingDataset, result: TrainingResult) -> None:
    """Report the held-out errors beside those of simple baselines."""
    artifacts = result.artifacts
    titles = get_predictor_titles(bool(dataset.scaler.element_offsets.any()))
    target = dataset.split.target
    factor = convert_unit(1.0, target.unit, target.source_unit, "difference")
    unit = f", in {target.display_unit}" if target.unit else ""
    for scope, maes in {
        f"Cross-validated MAE on {len(dataset.kernel_rows):,} labels": result.cross_validation_mae,
        f"MAE on {result.validation_count:,} validation {dataset.split.target.scope}s": result.validation_mae,
    }.items():
        if maes:
            _emit(
                f"{scope}{unit}: "
                + "; ".join(f"{factor * mae:.4g} for {titles[name]}" for name, mae in maes.items())
                + "."
            )
    unseen_count = len(np.setdiff1d(dataset.kernel_rows, dataset.get_rows(dataset.memorized_indices)))
    if "networks" in result.cross_validation_mae and len(dataset.memorized_indices):
        _emit(f"Networks are scored and calibrated on the {unseen_count:,} labels that the warm start left out.")
    if artifacts.stack:
        _emit(f"By default, {titles['student' if artifacts.prefers_student else 'stack']} predicts.")
    maes = result.validation_mae if "constant" not in result.cross_validation_mae else result.cross_validation_mae
    if "constant" in maes and min(maes.values()) > 0.9 * maes["constant"]:
        _emit(f"That is hardly better than {titles['constant']}. The model needs more time or more labels.")
    count = result.calibration_count
    if count < MIN_RELIABLE_CALIBRATION_SIZE:
        standard_error = 100 * np.sqrt(COVERAGE * (1 - COVERAGE) / count)
        _emit(f"Intervals are calibrated on {count} errors, so their coverage is 90% ± {standard_error:.0f} points.")


def report_interruption(command: str, directory: Path) -> None:
    _emit(f"Interrupted. Continue with: pseudosig {command} -o {shlex.quote(str(directory))} --resume")


def _emit(text: str) -> None:
    emit_event(MessageEvent(text))
