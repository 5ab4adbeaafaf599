"""The data of a run on its device, with standardized labels. "Indices" are of molecules, and "rows" as in Rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pseudosig_cli.array_types import BoolArray, FloatArray, IndexArray
from pseudosig_cli.backbone.batches import MoleculeStore
from pseudosig_cli.config.schedule import MAX_KERNEL_SIZE, MAX_REFERENCE_SIZE, Schedule
from pseudosig_cli.config.schema import RunConfig
from pseudosig_cli.data import splits
from pseudosig_cli.data.graph_hash import HashArray
from pseudosig_cli.data.rows import Rows, get_row_indices
from pseudosig_cli.data.targets import LabelScaler, compute_offset_leverage, is_extensive
from pseudosig_cli.inference.ensemble import run_model
from pseudosig_cli.inference.predictor import EnsemblePrediction, Predictor, build_predictor_inputs
from pseudosig_cli.nn.model import PropertyModel
from pseudosig_cli.nn.proxy_scaler import ProxyScaler
from pseudosig_cli.training.initialization import InitialWeights
from pseudosig_cli.training.losses import WeightedLabels
from pseudosig_cli.training.proxy_data import ProxyData
from pseudosig_cli.training.splitting import MIN_HOLDOUT_SIZE, DataSplit, get_validation_size

MAX_OFFSET_LEVERAGE = 0.7


@dataclass(frozen=True)
class TrainingDataset:
    split: DataSplit
    store: MoleculeStore
    scaler: LabelScaler
    proxy: ProxyData
    proxy_scaler: ProxyScaler | None  # None if no encoder predicts the proxy labels
    pretraining_hashes: NDArray[np.uint32]  # of the molecules that the initial encoder has seen, and memorized ones
    memorized_indices: IndexArray  # labeled molecules of the warm start, on which a network's errors are too small
    student_indices: IndexArray  # the labels on which the student trains
    valid_indices: IndexArray  # labels that it does not; empty if the teachers' folds replace them
    kernel_indices: IndexArray  # the labels of the kernel model
    reference_size: int  # training molecules in linear fits

    @property
    def reference_indices(self) -> IndexArray:
        return self.student_indices[: self.reference_size]

    @cached_property
    def all_rows(self) -> Rows:
        return Rows.select_all(self.split.molecules, self.split.target.scope)

    @cached_property
    def _row_scaling(self) -> tuple[FloatArray, FloatArray]:
        return self.scaler.get_row_scaling(self.all_rows)

    @property
    def scales(self) -> FloatArray:
        """For all rows; NaN for atoms of elements without labels."""
        return self._row_scaling[1]

    @cached_property
    def labels(self) -> FloatArray:
        """Standardized, for all rows; NaN in the pool and for unlabeled atoms."""
        return (self.split.labels - self._row_scaling[0]) / self.scales

    @cached_property
    def kernel_rows(self) -> IndexArray:
        return self.get_labeled_rows(self.kernel_indices)

    @cached_property
    def valid_rows(self) -> IndexArray:
        return self.get_labeled_rows(self.valid_indices)

    @cached_property
    def kernel_subset(self) -> Rows:
        """`kernel_rows`, within a set of only the molecules at `kernel_indices`."""
        rows = Rows.select_all(self.split.molecules.take(self.kernel_indices), self.split.target.scope)
        return rows.take(self.get_labeled_mask(self.kernel_indices))

    @cached_property
    def kernel_groups(self) -> HashArray:
        """For `kernel_rows`. A group is held out whole: a bond graph, or a molecule if there are too few graphs."""
        hashes = self.split.graph_hashes[self.kernel_indices]
        has_enough_graphs = len(np.unique(hashes)) >= splits.MIN_GRAPH_COUNT
        groups = hashes if has_enough_graphs else np.arange(len(hashes), dtype=np.uint64)
        return groups[self.kernel_subset.molecule_indices]

    def get_rows(self, indices: IndexArray) -> IndexArray:
        return get_row_indices(self.split.molecules.sizes, self.split.target.scope, indices)

    def get_labeled_mask(self, indices: IndexArray) -> BoolArray:
        """Select the labeled rows from a model's output for `indices`."""
        return np.isfinite(self.labels[self.get_rows(indices)])

    def get_labeled_rows(self, indices: IndexArray) -> IndexArray:
        return self.get_rows(indices)[self.get_labeled_mask(indices)]

    def limit_label_count(self, indices: IndexArray, count: int) -> IndexArray:
        """Return the leading `indices` that have at most `count` labels in all, and at least one molecule."""
        owners = self.all_rows.molecule_indices[self.get_labeled_rows(indices)]
        return indices if len(owners) <= count else indices[: max(1, int(np.argmax(indices == owners[count])))]

    def limit_kernel_size(self, label_count: int) -> Self:
        indices = self.limit_label_count(self.kernel_indices, label_count)
        return self if len(indices) == len(self.kernel_indices) else replace(self, kernel_indices=indices)

    def add_validation_to_kernel(self) -> Self:
        """Return a dataset whose kernel molecules are a bounded sample of the validation and training molecules."""
        indices = np.r_[self.limit_label_count(self.valid_indices, MAX_REFERENCE_SIZE // 2), self.kernel_indices]
        return replace(self, kernel_indices=self.limit_label_count(indices, MAX_REFERENCE_SIZE))

    def get_labels(self, indices: IndexArray) -> WeightedLabels:
        rows = self.get_rows(indices)
        return WeightedLabels(indices, self.labels[rows], np.ones(len(rows)))

    def compute_errors(self, model: PropertyModel, indices: IndexArray) -> FloatArray:
        """At the labeled rows of `indices`."""
        errors = self.labels[self.get_rows(indices)] - run_model(model, self.store, indices).mean
        return errors[self.get_labeled_mask(indices)]

    def compute_mae(self, model: PropertyModel, indices: IndexArray) -> float:
        return self.to_mae(self.compute_errors(model, indices), self.get_labeled_rows(indices))

    def compute_validation_mae(self, model: PropertyModel) -> float | None:
        return self.compute_mae(model, self.valid_indices) if len(self.valid_indices) else None

    def compute_held_out_errors(self, mean: FloatArray) -> FloatArray:
        """Return the errors of held-out predictions `mean` at `kernel_rows`, standardized."""
        errors = self.labels[self.kernel_rows] - mean
        if not self.scaler.is_extensive:
            return errors
        # The per-element offsets were fitted to the training labels, held out or not.
        leverage = compute_offset_leverage(self.split.molecules.composition[self.split.train])
        leverage = np.pad(leverage, (0, len(self.split.valid)))[self.kernel_indices]
        return errors / (1 - leverage.clip(max=MAX_OFFSET_LEVERAGE))

    def to_mae(self, errors: FloatArray, rows: IndexArray) -> float:
        """Convert the standardized `errors` at `rows` to their MAE in the label's unit."""
        return float(np.abs(errors * self.scales[rows]).mean())

    def compute_held_out_mae(self, mean: FloatArray) -> float:
        """Return the MAE, in the label's unit, of the held-out predictions `mean` that are not NaN."""
        is_known = np.isfinite(mean)
        return self.to_mae(self.compute_held_out_errors(mean)[is_known], self.kernel_rows[is_known])

    def predict(self, predictor: Predictor, indices: IndexArray) -> EnsemblePrediction:
        inputs = build_predictor_inputs([predictor], self.split.molecules, self.store, indices, self.proxy.labels)
        return predictor.predict(inputs)


def build_training_dataset(
    config: RunConfig,
    split: DataSplit,
    store: MoleculeStore,
    initial: InitialWeights | None,
    proxy: ProxyData,
    schedule: Schedule,
) -> TrainingDataset:
    proxy_scaler = initial.get_proxy_scaler(config.proxy) if initial else None
    if config.has_pretraining and proxy.labels and not proxy_scaler:
        proxy_scaler = ProxyScaler.fit(split.molecules, proxy.labels, proxy.pretraining_indices)
    memorized_indices = _find_memorized_indices(split, initial, proxy)
    hashes = split.graph_hashes[memorized_indices].astype(np.uint32)
    if initial and initial.pretraining_hashes is not None:
        hashes = np.concatenate([initial.pretraining_hashes, hashes])

    student_indices = split.train
    valid_indices = split.valid[: schedule.valid_size]
    kernel_indices = split.train[: schedule.kernel_size]
    if not len(valid_indices) and not config.teacher_count:  # the student has no other held-out errors
        count = get_validation_size(len(kernel_indices))
        candidates = kernel_indices[~np.isin(kernel_indices, memorized_indices)]
        valid_indices = splits.split_holdout(candidates, split.graph_hashes, count, config.split_seed, "validation")[1]
        student_indices = split.train[~np.isin(split.train, valid_indices)]
    dataset = TrainingDataset(
        split,
        store,
        _fit_scaler(config, split),
        proxy,
        proxy_scaler,
        np.unique(hashes),
        memorized_indices,
        student_indices,
        valid_indices,
        kernel_indices,
        schedule.reference_size,
    )
    return dataset.limit_kernel_size(MAX_KERNEL_SIZE)  # the schedule counts molecules


def _fit_scaler(config: RunConfig, split: DataSplit) -> LabelScaler:
    rows = Rows.select_labeled(split.molecules.take(split.train), split.target.name)
    labels = rows.get_labels(split.target.name)
    if rows.scope == "atom":
        return LabelScaler.fit_atoms(rows.atom_numbers, labels)
    composition = rows.molecules.composition
    extensive = config.pooling == "sum" or (config.pooling == "paper" and is_extensive(composition, labels))
    return LabelScaler.fit(composition, labels, extensive)


def _find_memorized_indices(split: DataSplit, initial: InitialWeights | None, proxy: ProxyData) -> IndexArray:
    """Return the training molecules in the warm start of this run or of --init RUN, if they are the majority."""
    is_memorized = np.isin(split.train, proxy.pretraining_indices)
    if initial and not initial.checksum and initial.pretraining_hashes is not None:
        is_memorized |= np.isin(split.graph_hashes[split.train].astype(np.uint32), initial.pretraining_hashes)
    has_holdout = (~is_memorized).sum() >= MIN_HOLDOUT_SIZE
    return split.train[is_memorized & (has_holdout and is_memorized.mean() > 0.5)]
