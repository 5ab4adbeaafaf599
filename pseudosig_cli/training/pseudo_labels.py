"""An episode's pseudo-labels and their weights."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pseudosig_cli.array_types import FloatArray, IndexArray
from pseudosig_cli.config.schedule import Schedule
from pseudosig_cli.config.schema import RunConfig
from pseudosig_cli.events import MessageEvent, emit_event
from pseudosig_cli.inference.ensemble import run_model
from pseudosig_cli.inference.predictor import EnsemblePrediction, compute_teacher_weights
from pseudosig_cli.nn.distributions import WEIGHTINGS
from pseudosig_cli.nn.model import PropertyModel
from pseudosig_cli.selection.selector import Selector
from pseudosig_cli.training.dataset import TrainingDataset
from pseudosig_cli.training.job import TrainingJob
from pseudosig_cli.training.losses import WeightedLabels
from pseudosig_cli.training.stacking import Stack


@dataclass(frozen=True)
class PseudoLabeler:
    config: RunConfig
    dataset: TrainingDataset
    schedule: Schedule
    stack: Stack | None

    def compute_pseudo_labels(
        self, student: PropertyModel, episode: int, previous_indices: IndexArray
    ) -> WeightedLabels:
        """`previous_indices` are the pool molecules on which the last episode trained."""
        indices = self._sample_pool(episode)
        rows = self.dataset.get_rows(indices)
        ensemble_std = None
        if self.stack and not self._is_student_more_accurate(student, self.stack):
            prediction = self._teacher_prediction
            weights = compute_teacher_weights(self.config.weighting, prediction.interval.std)
            if self.stack.predictor.uses_proxy_labels and self.dataset.proxy.labels:  # uncalibrated without them
                has_proxy = self.dataset.proxy.labels.valid_mask[self.dataset.all_rows.molecule_indices[rows]]
                weights = np.where(has_proxy, weights, np.fmin.reduce(weights, initial=np.nan))
            labels = WeightedLabels(indices, prediction.mean, weights)
            ensemble_std = prediction.ensemble_std
        else:
            output = run_model(student, self.dataset.store, indices)
            labels = WeightedLabels(
                indices, output.mean, WEIGHTINGS[self.config.weighting](output.distribution).numpy()
            )
        is_finite = np.isfinite(labels.values + labels.weights)
        if self.config.scope == "atom":
            is_finite &= np.isfinite(self.dataset.scales[rows])  # the element has labels
            masked = WeightedLabels(
                indices, np.where(is_finite, labels.values, np.nan), np.where(is_finite, labels.weights, 0)
            )
            return masked if is_finite.any() else masked.take(indices[:0])
        labels = labels.take(is_finite)
        if not self.config.select:
            return labels
        ensemble_std = None if ensemble_std is None else ensemble_std[is_finite]
        return self._select_labels(labels, ensemble_std, student, episode, previous_indices)

    def _sample_pool(self, episode: int) -> IndexArray:
        """The pool is shuffled, with proxy labels first. A student that labels it takes a new part each episode."""
        size = self.schedule.pool_size
        offset = 0 if self.stack or self.config.select else (episode - 1) * size
        return np.roll(self.dataset.split.pool, -offset)[:size]

    @cached_property
    def _teacher_prediction(self) -> EnsemblePrediction:
        assert self.stack
        return self.dataset.predict(self.stack.pool_predictor, self._sample_pool(1))

    def _is_student_more_accurate(self, student: PropertyModel, stack: Stack) -> bool:
        """By more than two standard errors on the validation set."""
        is_scored = np.isfinite(stack.validation_errors)
        if is_scored.sum() < 2:
            return False
        student_errors = self.dataset.compute_errors(student, self.dataset.valid_indices)[is_scored]
        differences = np.abs(stack.validation_errors[is_scored]) - np.abs(student_errors)
        is_more_accurate = bool(differences.mean() > 2 * differences.std(ddof=1) / np.sqrt(len(differences)))
        if is_more_accurate:
            emit_event(MessageEvent("The student is more accurate than its teacher, and labels the pool itself."))
        return is_more_accurate

    def _select_labels(
        self,
        pool: WeightedLabels,
        ensemble_std: FloatArray | None,
        student: PropertyModel,
        episode: int,
        previous_indices: IndexArray,
    ) -> WeightedLabels:
        """Keep `previous_indices`, and add an equal number of pseudo-labels in each episode."""
        assert self.config.select
        dataset = self.dataset
        valid_indices = dataset.valid_indices
        features = run_model(student, dataset.store, pool.indices, with_features=True).features
        is_selected = np.isin(pool.indices, previous_indices)
        selector = Selector.fit(
            _compute_labeled_features(student, dataset, dataset.reference_indices),
            validation=_compute_labeled_features(student, dataset, valid_indices) if len(valid_indices) else None,
            pool=(features, pool.values),
            selected_indices=np.flatnonzero(is_selected),
            seed=self.config.seed,
        )
        candidates = np.flatnonzero(~is_selected)
        episode_count = self.schedule.planned_episodes or self.config.episodes
        total_count = max(1, round(self.config.selection_fraction * len(is_selected) * episode / episode_count))
        result = selector.select_candidates(
            self.config.select,
            max(0, total_count - int(is_selected.sum())),
            features[candidates],
            pool.values[candidates],
            ensemble_std=None if ensemble_std is None else ensemble_std[candidates],
            seed=self.config.seed + episode,
        )
        is_selected[candidates[result.indices]] = True
        atom_counts = dataset.split.molecules.sizes[pool.indices]
        text = f"Episode {episode} trains on {is_selected.sum():,} of {len(is_selected):,} pseudo-labels"
        sizes = f"they average {atom_counts[is_selected].mean():.1f} atoms, and the pool {atom_counts.mean():.1f}"
        emit_event(MessageEvent(f"{text}: {sizes}."))
        return pool.take(is_selected)


def _compute_labeled_features(
    model: PropertyModel, dataset: TrainingDataset, indices: IndexArray
) -> tuple[FloatArray, FloatArray]:
    return run_model(model, dataset.store, indices, with_features=True).features, dataset.labels[indices]


def add_relabeling(job: TrainingJob, dataset: TrainingDataset, epochs_per_round: float) -> TrainingJob:
    """Return `job` with its model relabeling the pool, the last index set, at the start of every epoch."""
    labels = job.loss.terms[0].labels
    pool_draw_count = job.loss.sampler.draw_counts[-1]

    def relabel_pool(batches: IndexArray, step_index: int) -> None:
        steps_per_epoch = math.ceil(len(batches) / max(1.0, epochs_per_round))  # fewer in a scaled schedule
        if step_index % steps_per_epoch == 0:
            indices = np.unique(batches[step_index : step_index + steps_per_epoch, -pool_draw_count:])
            output = run_model(job.model, dataset.store, indices)
            labels[dataset.get_rows(indices), 0] = output.distribution.mean.to(labels)
            job.model.train()

    return replace(job, before_step=relabel_pool)
