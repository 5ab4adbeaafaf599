"""The teachers: one network for each fold of the labels, and their out-of-fold predictions."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.config.schedule import StageKind
from pseudosig_cli.data import splits
from pseudosig_cli.inference.ensemble import run_model
from pseudosig_cli.nn.model import PropertyModel
from pseudosig_cli.training.dataset import TrainingDataset
from pseudosig_cli.training.finetuning import build_finetuning_job
from pseudosig_cli.training.job import TrainingJob
from pseudosig_cli.training.trainer import Trainer


@dataclass(frozen=True)
class Teachers:
    members: list[PropertyModel]
    out_of_fold_mean: FloatArray  # at `TrainingDataset.kernel_rows`; NaN for its `memorized_indices`


def train_teachers(trainer: Trainer, dataset: TrainingDataset, initial_model: PropertyModel | None) -> Teachers:
    config = trainer.config
    split = dataset.split
    schedule = trainer.checkpoint.schedule
    folds = splits.split_folds(split.train, split.graph_hashes, config.teacher_count, config.seed)
    members = [trainer.checkpoint.models[f"teacher{index}"] for index in range(config.teacher_count)]

    def build_job(stage_index: int) -> TrainingJob:
        fold_index = schedule.stages[stage_index].index
        indices = np.setdiff1d(split.train, folds[fold_index])
        job = build_finetuning_job(trainer, dataset, stage_index, members[fold_index], indices, initial_model)
        if len(dataset.valid_indices):
            return job
        return replace(job, validate=partial(dataset.compute_mae, indices=folds[fold_index]))

    trainer.run([build_job(index) for index in schedule.get_stage_indices(StageKind.TEACHER)])
    means = np.empty(len(dataset.labels))
    for member, fold in zip(members, folds, strict=True):
        if len(indices := np.intersect1d(fold, dataset.kernel_indices)):
            means[dataset.get_rows(indices)] = run_model(member, dataset.store, indices).mean
    means[dataset.get_rows(dataset.memorized_indices)] = np.nan
    return Teachers(members, means[dataset.kernel_rows])
