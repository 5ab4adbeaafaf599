"""Neighbor search with no limit on the neighbor count, into arrays of a predetermined size."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pseudosig_cli.array_types import IndexArray
from pseudosig_cli.host import jit


def count_edges(positions: Tensor, offsets: Tensor, cutoff: float) -> IndexArray:
    """Return an upper bound on each molecule's edge count. The 1e-5 margin covers rounding on other devices."""
    edge_offsets = _fill_edges(positions.numpy(), offsets.numpy(), cutoff * (1 + 1e-5), np.empty((2, 0), np.int64))
    return np.diff(edge_offsets[offsets.numpy()])


def find_edges_torch(
    positions: Tensor, molecule: Tensor, offsets: Tensor, cutoff: float, max_atom_count: int, edge_count: int
) -> tuple[Tensor, Tensor]:
    """Return `edge_index` and `edge_offsets` on any device, without host-device synchronization."""
    targets = torch.arange(len(positions), device=positions.device)
    candidates = offsets[molecule, None] + torch.arange(max_atom_count, device=positions.device)
    is_edge = (candidates < offsets[molecule + 1, None]) & (candidates != targets[:, None])  # [atoms, max_atom_count]
    candidates = candidates.clamp(max=len(targets) - 1)
    is_edge &= (positions[candidates] - positions[:, None]).square().sum(2) < cutoff**2
    # Edge e is where the cumulative count first exceeds e. Unlike `nonzero`, this has a static output size.
    cumulative_counts = is_edge.flatten().cumsum(0)
    flat_indices = torch.searchsorted(cumulative_counts, torch.arange(edge_count, device=positions.device), right=True)
    is_padding = flat_indices == len(cumulative_counts)
    flat_indices = flat_indices.clamp(max=len(cumulative_counts) - 1)
    sources = candidates.flatten()[flat_indices].masked_fill(is_padding, len(targets) - 2)
    edge_offsets = torch.nn.functional.pad(cumulative_counts[max_atom_count - 1 :: max_atom_count], (1, 0))
    return torch.stack([sources, flat_indices // max_atom_count]), edge_offsets


def find_edges_numba(
    positions: Tensor, molecule: Tensor, offsets: Tensor, cutoff: float, max_atom_count: int, edge_count: int
) -> tuple[Tensor, Tensor]:
    """The CPU equivalent of `find_edges_torch`, in memory proportional to `edge_count`."""
    edge_index = np.empty((2, edge_count), np.int64)
    edge_offsets = _fill_edges(positions.detach().numpy(), offsets.numpy(), cutoff, edge_index)
    edge_index[:, edge_offsets[-1] :] = [[len(positions) - 2], [len(positions) - 1]]
    return torch.from_numpy(edge_index), torch.from_numpy(edge_offsets)


@jit()
def _fill_edges(
    positions: NDArray[np.floating], offsets: IndexArray, cutoff: float, edge_index: IndexArray
) -> IndexArray:
    """Fill `edge_index` up to its capacity, and return the offset of each atom's first edge."""
    edge_offsets = np.zeros(len(positions) + 1, np.int64)
    edge = 0
    for molecule in range(len(offsets) - 1):
        for i in range(offsets[molecule], offsets[molecule + 1]):
            x = positions[i, 0]
            y = positions[i, 1]
            z = positions[i, 2]
            for j in range(offsets[molecule], offsets[molecule + 1]):
                if edge < edge_index.shape[1]:  # written speculatively, to avoid a mispredicted branch on the distance
                    edge_index[0, edge] = j
                    edge_index[1, edge] = i
                squared_distance = (positions[j, 0] - x) ** 2 + (positions[j, 1] - y) ** 2 + (positions[j, 2] - z) ** 2
                edge += (squared_distance < cutoff**2) & (i != j)
            edge_offsets[i + 1] = edge
    return edge_offsets
