"""Training on true labels alone: the student's first stage, and each teacher's only stage."""

from collections.abc import Sequence

import numpy as np
import torch

from pseudosig_cli.array_types import IndexArray
from pseudosig_cli.config.schedule import MAX_REFERENCE_SIZE
from pseudosig_cli.inference.ensemble import run_model
from pseudosig_cli.linalg import RidgeRegression
from pseudosig_cli.nn.model import PropertyModel
from pseudosig_cli.training.dataset import TrainingDataset
from pseudosig_cli.training.job import TrainingJob
from pseudosig_cli.training.losses import WeightedLabels, build_label_loss
from pseudosig_cli.training.trainer import Trainer


def build_label_job(
    trainer: Trainer,
    dataset: TrainingDataset,
    stage_index: int,
    model: PropertyModel,
    label_sets: Sequence[WeightedLabels],
) -> TrainingJob:
    config = trainer.config
    loss = build_label_loss(label_sets, [dataset.split.target], model.heads[0].distribution_type, dataset.store, config)
    frozen_fraction = config.get_frozen_fraction(trainer.checkpoint.schedule.stages[stage_index].kind)
    return TrainingJob(stage_index, model, loss, config.learning_rate, dataset.compute_validation_mae, frozen_fraction)


def build_finetuning_job(
    trainer: Trainer,
    dataset: TrainingDataset,
    stage_index: int,
    model: PropertyModel,
    indices: IndexArray,
    initial_model: PropertyModel | None,
) -> TrainingJob:
    """Return the job for the labels at `indices`. Unless it is resumed, `model` starts from `initial_model`."""
    if initial_model and not trainer.checkpoint.is_stage_started(stage_index):
        model.encoder.load_weights(initial_model.encoder)
        fit_output_layer(model, dataset, indices)
    return build_label_job(trainer, dataset, stage_index, model, [dataset.get_labels(indices)])


@torch.no_grad()
def fit_output_layer(model: PropertyModel, dataset: TrainingDataset, indices: IndexArray) -> float:
    """Initialize the head by ridge regression of the labels at `indices`, and return its leave-one-out MAE."""
    indices = dataset.limit_label_count(indices[: dataset.reference_size], MAX_REFERENCE_SIZE)
    rows = dataset.get_labeled_rows(indices)
    inputs = run_model(model, dataset.store, indices, with_features=True).head_inputs[dataset.get_labeled_mask(indices)]
    if not np.isfinite(inputs).all():
        return np.nan
    # Large coefficients would make fine-tuning unstable.
    regression, errors = RidgeRegression.fit(inputs, dataset.labels[rows], limit_coefficients=True)
    head = model.heads[0]
    head.weight.zero_()[0] = torch.from_numpy(regression.coefficients)
    variance_outputs = head.distribution_type.get_variance_outputs(np.abs(errors).mean() / 2)  # fine-tuning halves them
    head.bias.copy_(torch.tensor([float(regression.intercept), *variance_outputs]))
    return dataset.to_mae(errors, rows)
