"""The batch sampler, and the one masked loss over molecule and atom targets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pseudosig_cli.array_types import BoolArray, FloatArray, IndexArray
from pseudosig_cli.backbone.batches import Batch, MoleculeStore
from pseudosig_cli.config.schema import RunConfig
from pseudosig_cli.data.rows import Scope, count_rows, get_row_indices
from pseudosig_cli.data.targets import TargetSpec
from pseudosig_cli.nn.distributions import PointEstimate
from pseudosig_cli.nn.model import ModelOutput, PropertyModel

# Maps a model's output and labels [rows, targets] to their losses [rows, targets].
ElementwiseLoss = Callable[[ModelOutput, Tensor], Tensor]


class BatchSampler:
    """Draws every batch from one set of molecule indices, or from two, with `first_fraction` from the first."""

    def __init__(self, index_sets: Sequence[IndexArray], batch_size: int, first_fraction: float = 0.5) -> None:
        first_count = max(1, int(first_fraction * batch_size))
        counts = [first_count, batch_size - first_count] if len(index_sets) == 2 else [batch_size]
        self.index_sets = index_sets
        self.draw_counts = [min(len(indices), count) for indices, count in zip(index_sets, counts, strict=True)]

    def sample_batches(self, seed: int, first_step: int, step_count: int) -> IndexArray:
        """Return indices [step_count, batch size], which depend only on `seed` and the step."""
        columns = []
        for set_index, (indices, draw_count) in enumerate(zip(self.index_sets, self.draw_counts, strict=True)):
            start = first_step * draw_count
            length = step_count * draw_count
            epochs = range(start // len(indices), (start + length - 1) // len(indices) + 1)
            order = np.concatenate(
                [np.random.default_rng([seed, set_index, epoch]).permutation(indices) for epoch in epochs]
            )
            columns.append(order[start % len(indices) :][:length].reshape(step_count, draw_count))
        return np.hstack(columns)


@dataclass(frozen=True)
class LossTerm:
    """Targets of one scope that share an elementwise loss."""

    scope: Scope
    labels: Tensor  # [molecules or atoms of the store, targets]; NaN where missing
    target_weights: Tensor  # [targets]
    compute_losses: ElementwiseLoss
    row_weights: Tensor | None = None  # [molecules or atoms of the store]

    @classmethod
    def create(
        cls,
        targets: Sequence[TargetSpec],
        labels: Tensor,
        compute_losses: ElementwiseLoss,
        row_weights: Tensor | None = None,
    ) -> "LossTerm":
        target_weights = torch.tensor([target.loss_weight for target in targets], device=labels.device)
        return cls(targets[0].scope, labels, target_weights, compute_losses, row_weights)

    def compute_sum(self, output: ModelOutput, batch: Batch) -> Tensor:
        indices = batch.molecule_indices if self.scope == "molecule" else batch.atom_indices
        labels = self.labels.index_select(0, indices).float()
        weights = labels == labels
        if self.scope == "atom":
            weights = weights & (batch.graph.molecule < len(batch.molecule_indices))[:, None]  # not padding
        if self.row_weights is not None:
            weights = weights * self.row_weights[indices, None]
        return (self.compute_losses(output, labels.nan_to_num()) * weights).sum(0) @ self.target_weights


@dataclass(frozen=True)
class MaskedLoss:
    """A sum over the batch, so that the losses of several ranks add up. Missing labels contribute nothing."""

    sampler: BatchSampler
    terms: Sequence[LossTerm]
    divisor: int = 1
    position_noise: Tensor | None = None  # [molecules of the store], Å: the standard deviation of each coordinate

    def __call__(self, model: PropertyModel, batch: Batch) -> Tensor:
        graph = batch.graph
        if self.position_noise is not None:
            stds = torch.nn.functional.pad(self.position_noise[batch.molecule_indices], (0, 1))  # 0 for the padding
            graph = graph.displace_atoms(torch.randn_like(graph.positions) * stds[graph.molecule, None])
        output = model(graph)
        first, *others = (term.compute_sum(output, batch) for term in self.terms)
        return sum(others, first) / self.divisor


@dataclass(frozen=True)
class WeightedLabels:
    """True labels or pseudo-labels. The field names are keys of the checkpoint."""

    indices: IndexArray  # of molecules
    values: FloatArray  # standardized; [rows of those molecules], or [rows, targets]; NaN for unlabeled atoms
    weights: FloatArray  # [rows]

    def take(self, selection: NDArray[np.integer] | BoolArray) -> "WeightedLabels":
        """For a molecule target."""
        return WeightedLabels(self.indices[selection], self.values[selection], self.weights[selection])


def compute_effective_sample_size(weights: FloatArray) -> int:
    """Kish's formula: the number of equal weights that would reduce the variance of a mean as much as `weights`."""
    weights = weights.astype(float)  # squared evidential weights can leave the range of float32
    return round(weights.sum() ** 2 / (weights**2).sum())


def build_label_loss(
    label_sets: Sequence[WeightedLabels],
    targets: Sequence[TargetSpec],
    distribution_type: type[PointEstimate],
    store: MoleculeStore,
    config: RunConfig,
) -> MaskedLoss:
    """Eq. 5: the sum, over the labeled set and the pool, of each one's weighted mean loss.

    A `labeled_batch_fraction` below a half moves both molecules and weight from the first term to the second.
    """
    fraction = config.labeled_batch_fraction
    sampler = BatchSampler([labels.indices for labels in label_sets], config.batch_size, fraction)
    scope = targets[0].scope
    values = np.full((count_rows(store.atom_counts, scope).sum(), len(targets)), np.nan, np.float32)
    weights = np.zeros(len(values), np.float32)
    factors = [2 * fraction, 2 * (1 - fraction)] if len(label_sets) == 2 else [1]
    for labels, draw_count, factor in zip(label_sets, sampler.draw_counts, factors, strict=True):
        rows = get_row_indices(store.atom_counts, scope, labels.indices)
        values[rows] = labels.values.reshape(-1, len(targets))
        row_weights = np.where(np.isfinite(values[rows]).any(1) | (scope == "molecule"), labels.weights, 0)
        # Normalizing over the whole set keeps the estimate unbiased; normalizing over the batch would not.
        weights[rows] = factor * (row_weights / (row_weights.sum() / len(labels.indices) * draw_count))

    def compute_losses(output: ModelOutput, labels: Tensor) -> Tensor:
        pairs = zip(map(distribution_type.from_outputs, output.head_outputs), labels.unbind(1), strict=True)
        return torch.stack([distribution.compute_loss(y, config.evidence_penalty) for distribution, y in pairs], 1)

    values_tensor, weights_tensor = (torch.from_numpy(array).to(store.device) for array in (values, weights))
    return MaskedLoss(sampler, [LossTerm.create(targets, values_tensor, compute_losses, weights_tensor)])
