"""Distances to labeled molecules, and local averages over them, in a network's feature space."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.linalg import compute_principal_axes

# Given when the queries begin with the reference points: points of one group are not each other's neighbors.
GroupIds = NDArray[np.integer] | None

COMPONENT_COUNT = 48
NEIGHBOR_COUNT = 5
KERNEL_DECAY_RATES = (2.0, 0.4)  # a narrow and a wide kernel
BLOCK_SIZE = 256  # queries whose distances fit in the processor's cache


@dataclass(frozen=True)
class NearestNeighborIndex:
    center: FloatArray  # [features]
    axes: FloatArray  # [features, components]
    points: FloatArray  # [molecules, components]

    @classmethod
    def fit(cls, features: FloatArray) -> Self:
        center = features.mean(axis=0)
        covariance = (features - center).T @ (features - center) / len(features)
        variances, axes = compute_principal_axes(covariance, COMPONENT_COUNT)
        # Partial whitening: low-variance directions contribute without dominating the distance.
        axes = axes / (variances + 1e-4 * variances[0] + 1e-30) ** 0.25
        return cls(center, axes, (features - center) @ axes)

    def project_features(self, features: NDArray[np.floating]) -> FloatArray:
        # In torch, because NumPy's BLAS threads would keep spinning beside the network's.
        return (torch.from_numpy(features - self.center) @ torch.from_numpy(self.axes)).numpy()

    def compute_distances(self, queries: FloatArray) -> FloatArray:
        """Return the root mean square distance of each projected query to its nearest points."""
        count = min(NEIGHBOR_COUNT, len(self.points) - 1)
        blocks = _compute_squared_distances(queries, self.points, None)
        return torch.cat([block.topk(count, largest=False).values.mean(1) for block in blocks]).sqrt().double().numpy()


def compute_local_means(
    queries: FloatArray, points: FloatArray, values: FloatArray, group_ids: GroupIds = None
) -> FloatArray:
    """Average `values` [points, columns] around each query: [queries, kernels, columns].

    Unlike a fixed number of neighbors, a kernel changes smoothly with the geometry.
    """
    columns = torch.from_numpy(np.column_stack([np.ones(len(values)), values])).float()
    means = []
    for block in _compute_squared_distances(queries, points, group_ids):
        nearest = block.amin(1, keepdim=True)
        excess = block.sub_(nearest).div_(nearest + 0.01 * points.var(axis=0).sum() + 1e-12)
        sums = torch.stack([(excess * -rate).clamp_(min=-60).exp_() @ columns for rate in KERNEL_DECAY_RATES], 1)
        means.append(sums[:, :, 1:] / sums[:, :, :1])
    return torch.cat(means).double().numpy()


def _compute_squared_distances(queries: FloatArray, points: FloatArray, group_ids: GroupIds) -> Iterator[Tensor]:
    """Yield blocks of [queries, points]."""
    reference = torch.from_numpy(points).float()
    squared_norms = reference.square().sum(1)
    for index, rows in enumerate(torch.from_numpy(queries).float().split(BLOCK_SIZE)):
        block = torch.addmm(squared_norms, rows, reference.T, alpha=-2)
        block.add_(rows.square().sum(1, keepdim=True)).clamp_(min=1e-12)
        if group_ids is not None:
            is_same_group = group_ids[index * BLOCK_SIZE :][:BLOCK_SIZE, None] == group_ids[: len(points)]
            block.masked_fill_(torch.from_numpy(is_same_group), torch.inf)
        yield block
