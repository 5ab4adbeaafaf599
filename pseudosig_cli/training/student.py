"""PSEUDσ: training the student on the labels, then in episodes on the labels and the pool's pseudo-labels."""

import math
from dataclasses import asdict, replace

import torch

from pseudosig_cli.config.schedule import StageKind
from pseudosig_cli.events import MessageEvent, emit_event
from pseudosig_cli.nn.model import PropertyModel, build_model
from pseudosig_cli.training.dataset import TrainingDataset
from pseudosig_cli.training.finetuning import build_finetuning_job, build_label_job
from pseudosig_cli.training.job import TrainingJob
from pseudosig_cli.training.losses import WeightedLabels, compute_effective_sample_size
from pseudosig_cli.training.pseudo_labels import PseudoLabeler, add_relabeling
from pseudosig_cli.training.stacking import Stack
from pseudosig_cli.training.trainer import Trainer

MIN_MODEL_SELECTION_SIZE = 20


def train_student(
    trainer: Trainer, dataset: TrainingDataset, initial_model: PropertyModel | None, stack: Stack | None
) -> None:
    """Algorithm 1, which has neither `initial_model` nor `stack`. The result is the checkpoint's model `best`."""
    config = trainer.config
    checkpoint = trainer.checkpoint
    student = checkpoint.models["student"]
    labeler = PseudoLabeler(config, dataset, checkpoint.schedule, stack)

    for stage_index in checkpoint.schedule.get_stage_indices(StageKind.SUPERVISED):
        job = build_finetuning_job(trainer, dataset, stage_index, student, dataset.student_indices, initial_model)
        trainer.run([_add_model_selection(job, trainer, dataset)])

    for stage_index in checkpoint.schedule.get_stage_indices(StageKind.EPISODE):
        episode = checkpoint.schedule.stages[stage_index].episode
        if not checkpoint.is_stage_started(stage_index):
            if reason := _get_stop_reason(trainer, stage_index):
                emit_event(MessageEvent(f"Stopping before episode {episode}: {reason}."))
                checkpoint.drop_stages_from(stage_index)
                return
            if config.use_pool:  # pseudo-labels and weights stay fixed for the episode
                previous_indices = checkpoint.pseudo_labels.get("indices", dataset.split.pool[:0])
                checkpoint.pseudo_labels = asdict(labeler.compute_pseudo_labels(student, episode, previous_indices))
            if config.reinitialize_student:
                student.load_state_dict(build_model(config, trainer.derive_seed(stage_index)).state_dict())
        job = _build_episode_job(trainer, dataset, stage_index)  # Eq. 5, with a new optimizer at the peak rate
        trainer.run([_add_model_selection(job, trainer, dataset)])


def _build_episode_job(trainer: Trainer, dataset: TrainingDataset, stage_index: int) -> TrainingJob:
    config = trainer.config
    checkpoint = trainer.checkpoint
    label_sets = [dataset.get_labels(dataset.student_indices)]
    if len(checkpoint.pseudo_labels.get("indices", ())):
        label_sets.append(WeightedLabels(**checkpoint.pseudo_labels))
    job = build_label_job(trainer, dataset, stage_index, checkpoint.models["student"], label_sets)
    if config.labeled_position_noise or config.pool_position_noise:
        stds = torch.full((len(dataset.store),), config.pool_position_noise)
        stds[dataset.student_indices] = config.labeled_position_noise
        job = replace(job, loss=replace(job.loss, position_noise=stds.to(dataset.store.device)))
    if len(label_sets) == 1:
        return job
    job = replace(job, metrics={"effective_sample_size": compute_effective_sample_size(label_sets[1].weights)})
    if config.relabel == "epoch":
        round_count = len(checkpoint.schedule.stages[stage_index].rounds)
        return add_relabeling(job, dataset, config.episode_epochs / round_count)
    return job


def _add_model_selection(job: TrainingJob, trainer: Trainer, dataset: TrainingDataset) -> TrainingJob:
    config = trainer.config
    progress = trainer.checkpoint.progress
    episode = trainer.checkpoint.schedule.stages[job.stage_index].episode
    valid_size = len(dataset.valid_indices)
    # With few validation molecules, use the last round: model selection would bias calibration.
    select_best_round = valid_size >= MIN_MODEL_SELECTION_SIZE and not config.teacher_count
    # Episodes with teachers usually help, so an increase of the MAE within its noise does not reject one.
    tolerance = 0.5 / math.sqrt(valid_size) if config.teacher_count and valid_size else 0

    def select_checkpoint(mae: float | None, is_last_round: bool) -> None:
        is_first_candidate = episode and not progress.best_episode and not config.allow_supervised_checkpoint
        is_better = mae is None or mae < progress.best_mae * (1 + tolerance) or is_first_candidate
        if is_better and (select_best_round or is_last_round):
            progress.has_best_model = True
            progress.best_mae = math.inf if mae is None else mae
            progress.best_episode = episode
            trainer.checkpoint.models["best"].load_state_dict(job.model.state_dict())

    return replace(job, select_checkpoint=select_checkpoint)


def _get_stop_reason(trainer: Trainer, stage_index: int) -> str | None:
    checkpoint = trainer.checkpoint
    episodes_since_best = checkpoint.schedule.stages[stage_index].episode - 1 - checkpoint.progress.best_episode
    if trainer.config.patience and episodes_since_best >= trainer.config.patience:
        return f"validation has not improved for {episodes_since_best} episodes"
    if trainer.allocator and trainer.allocator.is_out_of_time(checkpoint, stage_index):
        return "the time limit is reached"
    return None
