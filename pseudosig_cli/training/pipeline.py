"""The order of the stages, from an initial model to the contents of model.safetensors."""

from collections.abc import Callable

import numpy as np

from pseudosig_cli.config.schedule import MAX_INTERIM_SIZE
from pseudosig_cli.config.schema import RunConfig
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.events import MessageEvent, emit_event
from pseudosig_cli.inference.trained_model import ModelArtifacts
from pseudosig_cli.nn.model import PropertyModel, build_model
from pseudosig_cli.storage.checkpoint import Checkpoint
from pseudosig_cli.storage.encoder_store import EncoderCache
from pseudosig_cli.training import stacking
from pseudosig_cli.training.cross_validation import train_teachers
from pseudosig_cli.training.dataset import TrainingDataset
from pseudosig_cli.training.initialization import InitialWeights
from pseudosig_cli.training.pretraining import pretrain_encoder
from pseudosig_cli.training.result import TrainingResult, build_interim_artifacts, build_result
from pseudosig_cli.training.student import train_student
from pseudosig_cli.training.trainer import DivergenceError, Trainer


def build_models(config: RunConfig) -> dict[str, PropertyModel]:
    """Return every model that a run trains, and `best`, which receives the selected weights of the student."""
    models = {name: build_model(config, config.seed) for name in ("student", "best")}
    if config.has_pretraining:
        models["pretrained"] = build_model(config, config.seed, "point")
    for index in range(config.teacher_count):
        models[f"teacher{index}"] = build_model(config, (config.seed + 1) * 1000 + index, "point")
    return models


def run_pipeline(
    trainer: Trainer,
    dataset: TrainingDataset,
    initial: InitialWeights | None,
    cache: EncoderCache,
    save_interim_model: Callable[[ModelArtifacts], None],
) -> TrainingResult:
    config = trainer.config
    initial_model = initial.model if initial else None
    pretrained = kernel = structure_kernel = teachers = stack = None
    if initial and not len(initial.label_hashes) and config.pooling != "paper":
        pretrained = build_model(config, 0, "point").to(dataset.store.device)  # with the head that `load_model` builds
        pretrained.encoder.load_weights(initial.model.encoder)
    # Pretraining gives the kernel model new features, unless it memorizes the labeled molecules.
    is_kernel_refitted = config.has_pretraining and not len(dataset.memorized_indices)
    if config.has_kernel_model:
        subset = dataset.limit_kernel_size(MAX_INTERIM_SIZE) if is_kernel_refitted else dataset
        kernel = stacking.fit_kernel(subset, pretrained, config.kernel_uses_auxiliary_methods)
        structure_kernel = stacking.fit_structure_kernel(dataset)
        save_interim_model(build_interim_artifacts(config, initial, kernel, structure_kernel, pretrained))
        stacking.report_kernel(kernel)
    held_out_maes: dict[str, float] = {}
    try:
        if config.has_pretraining:
            initial_model = pretrain_encoder(trainer, dataset, initial_model, cache)
            pretrained = initial_model if pretrained or not initial else None
        if kernel:
            if is_kernel_refitted:
                kernel = stacking.fit_kernel(dataset, pretrained, config.kernel_uses_auxiliary_methods)
            held_out_maes |= stacking.score_kernel(kernel)
        if config.teacher_count:
            teachers = train_teachers(trainer, dataset, initial_model)
            held_out_maes["networks"] = dataset.compute_held_out_mae(teachers.out_of_fold_mean)
        if kernel or teachers:
            stack = stacking.build_stack(config, dataset, kernel, teachers, pretrained)
            errors = dataset.labels[dataset.kernel_rows] - stack.held_out.mean
            is_known = np.isfinite(errors)
            held_out_maes["stack"] = dataset.to_mae(errors[is_known], dataset.kernel_rows[is_known])
        train_student(trainer, dataset, initial_model, stack)
    except DivergenceError as error:
        _handle_divergence(trainer.checkpoint, error.stage_index)
    return build_result(trainer, dataset, initial, teachers, stack, structure_kernel, held_out_maes)


def _handle_divergence(checkpoint: Checkpoint, stage_index: int) -> None:
    problem = f"Training diverged in stage {checkpoint.schedule.stages[stage_index].title!r}"
    remedy = "Lower learning_rate or set clip_norm, with --set."
    if not checkpoint.progress.has_best_model:
        raise PseudosigError(f"{problem}, so there is no model. {remedy}") from None
    emit_event(MessageEvent(f"{problem}; keeping the best model before that. {remedy}"))
    checkpoint.drop_stages_from(stage_index + 1)
