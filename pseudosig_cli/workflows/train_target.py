"""Training one target into a run directory."""

from pathlib import Path
from typing import Any

from threadpoolctl import ThreadpoolController

from pseudosig_cli import filesystem, runtime
from pseudosig_cli.config.choices import BUILTIN_ENCODER, BUILTIN_ENCODER_PATH
from pseudosig_cli.config.schedule import MAX_REFERENCE_SIZE
from pseudosig_cli.config.schema import Settings
from pseudosig_cli.data import cache
from pseudosig_cli.data.molecules import MoleculeSet
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.events import MessageEvent, emit_event
from pseudosig_cli.formatting import format_duration
from pseudosig_cli.inference.trained_model import ModelArtifacts
from pseudosig_cli.storage.checkpoint import Checkpoint, merge_checkpoint_update
from pseudosig_cli.storage.model_file import load_config
from pseudosig_cli.storage.run_directory import (
    CHECKPOINT_FILE,
    ENCODER_FILE,
    INTERIM_MODEL_FILE,
    MODEL_FILE,
    SPLIT_FILES,
    STRUCTURES_FILE,
    RunDirectory,
)
from pseudosig_cli.storage.serialization import write_arrays
from pseudosig_cli.training.dataset import TrainingDataset, build_training_dataset
from pseudosig_cli.training.pipeline import build_models, run_pipeline
from pseudosig_cli.training.timing import StepAllocator, Timer
from pseudosig_cli.training.trainer import Trainer
from pseudosig_cli.workflows import train_messages
from pseudosig_cli.workflows.configure import build_run_metadata, plan_run, resolve_run


def train_target(
    settings: Settings, destination: RunDirectory, shown_path: Path, is_resumed: bool, start_time: float
) -> float:
    """Train into `destination`, which messages call `shown_path`, and return the seconds that the run took."""
    resumed_metadata = None
    if is_resumed:
        stored_config, resumed_metadata = load_config(destination)
        settings = stored_config.to_settings() | {"device": settings.get("device", stored_config.device)}
    timer = Timer(start_time)
    # An unfinished run keeps its own copy, so that it resumes after an upgrade has replaced the built-in encoder.
    encoder_copy = destination / ENCODER_FILE
    encoder_path = encoder_copy if is_resumed and encoder_copy.exists() else BUILTIN_ENCODER_PATH
    resolved = resolve_run(settings, shown_path, timer, encoder_path)
    config = resolved.config
    split = resolved.split
    metadata = build_run_metadata(resolved)
    if resumed_metadata and resumed_metadata["fingerprints"] != metadata["fingerprints"]:
        raise PseudosigError(f"The data have changed since {shown_path} began. Restore them, or start a new run.")
    metadata = resumed_metadata or metadata
    train_messages.report_data(resolved, shown_path)

    models = {name: model.to(resolved.store.device) for name, model in build_models(config).items()}
    checkpoint = None
    if resumed_metadata and (destination / CHECKPOINT_FILE).exists():
        checkpoint = Checkpoint.load(destination / CHECKPOINT_FILE, models)
        timer = Timer(timer.start_time - checkpoint.progress.seconds)
        step_count = sum(map(sum, checkpoint.progress.completed_rounds))
        emit_event(
            MessageEvent(f"Resuming after step {step_count:,}, {format_duration(checkpoint.progress.seconds)} in.")
        )
    if not resumed_metadata and runtime.is_rank_zero():
        destination.remove_files()
        if config.init == BUILTIN_ENCODER:
            filesystem.copy_file(BUILTIN_ENCODER_PATH, encoder_copy)
        destination.write_config(config.to_settings(), metadata)  # from here on, --resume needs no other option
    try:
        plan = plan_run(resolved, timer, checkpoint.schedule if checkpoint else config.schedule)
    except PseudosigError:
        if not resumed_metadata:
            destination.remove_files()
        raise
    checkpoint = checkpoint or Checkpoint.create(plan.schedule, models)
    encoder_cache = resolved.encoder_cache
    is_cached = encoder_cache.load_matching(plan.schedule.stages[0], plan.schedule.proxy_size) is not None
    finished_count = sum(not checkpoint.get_remaining_rounds(index) for index in range(len(plan.schedule.stages)))
    train_messages.report_plan(plan, max(finished_count, is_cached))

    def write_config(metadata: dict[str, Any]) -> None:
        if runtime.is_rank_zero():
            schedule = checkpoint.get_actual_schedule().model_dump(mode="json")
            destination.write_config(config.to_settings() | {"schedule": schedule}, metadata)

    def save_checkpoint(checkpoint: Checkpoint) -> None:
        checkpoint.save(destination / CHECKPOINT_FILE)
        destination.write_history(checkpoint.progress.history)

    def save_interim_model(artifacts: ModelArtifacts) -> None:
        if runtime.is_rank_zero():
            write_arrays(destination / INTERIM_MODEL_FILE, artifacts)

    write_config(metadata)
    dataset = build_training_dataset(config, split, resolved.store, resolved.initial, plan.proxy, plan.schedule)
    allocator = StepAllocator(plan.planner, timer, config.time_limit or 0) if metadata["paced"] else None
    trainer = Trainer(config, resolved.store, checkpoint, save_checkpoint, timer, allocator, split.target.format_error)
    # On a busy machine, OpenBLAS's threads spin for far longer than the kernel model's matrices take on one.
    with ThreadpoolController().select(internal_api="openblas").limit(limits=1):
        result = run_pipeline(trainer, dataset, resolved.initial, encoder_cache, save_interim_model)

    default_name = "stack" if result.artifacts.stack and not result.artifacts.prefers_student else "student"
    maes = result.cross_validation_mae | result.validation_mae
    if config.cross_validate:
        maes |= result.cross_validation_mae
    scores = {"cross_validation_mae": result.cross_validation_mae, "validation_mae": result.validation_mae}
    write_config(metadata | {"valid_mae": maes[default_name], "predictor": default_name} | scores)
    if runtime.is_rank_zero():
        destination.write_history(checkpoint.progress.history)
        merge_checkpoint_update(destination / CHECKPOINT_FILE)
        _write_splits(destination, dataset, resolved.test)
        write_arrays(destination / MODEL_FILE, result.artifacts)
        for path in (destination / INTERIM_MODEL_FILE, encoder_copy):
            path.unlink(missing_ok=True)
    train_messages.report_result(dataset, result)
    return timer.elapsed


def branch_run(source: RunDirectory, destination: RunDirectory, overrides: Settings) -> None:
    """Start `destination` from the checkpoint of `source`, with `overrides`, whose schedule extends its own."""
    config, metadata = load_config(source)
    checkpoint = Checkpoint.load(source / CHECKPOINT_FILE, build_models(config))
    config = config.model_validate(config.to_settings() | dict(overrides))
    assert config.schedule
    checkpoint.progress.completed_rounds += [[] for _ in config.schedule.stages[len(checkpoint.schedule.stages) :]]
    checkpoint.schedule = config.schedule
    checkpoint.save(destination / CHECKPOINT_FILE)
    destination.write_config(config.to_settings(), metadata)


def _write_splits(run: RunDirectory, dataset: TrainingDataset, test: MoleculeSet | None) -> None:
    """So that `evaluate RUN` and --suggest work wherever the run is moved."""
    split = dataset.split
    if len(split.valid):
        cache.write(run / SPLIT_FILES["validation"], split.molecules.take(split.valid))
    else:
        cache.write(run / SPLIT_FILES["cross-validation"], split.molecules.take(dataset.kernel_indices))
    structures = split.molecules.take(split.train[:MAX_REFERENCE_SIZE])
    cache.write(run / STRUCTURES_FILE, structures.select_labels(*(condition.name for condition in split.conditions)))
    if test:
        cache.write(run / SPLIT_FILES["test"], test)
