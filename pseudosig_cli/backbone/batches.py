"""Molecules stored on a device as flat tensors, and padded batches built from them on that device."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pseudosig_cli.array_types import FloatArray, IndexArray
from pseudosig_cli.backbone import neighbors
from pseudosig_cli.backbone.graph import Graph


class MoleculeArrays(Protocol):
    @property
    def numbers(self) -> NDArray[np.uint8]: ...
    @property
    def positions(self) -> FloatArray: ...
    @property
    def offsets(self) -> NDArray[np.int64]: ...
    @property
    def charge(self) -> NDArray[np.int16]: ...
    @property
    def multiplicity(self) -> NDArray[np.int16]: ...


class BatchShape(NamedTuple):
    """The size of a padded batch. Few distinct shapes occur, so kernels and CUDA graphs are reused."""

    atom_count: int
    edge_count: int

    def coarsen(self) -> "BatchShape":
        """Round up by at most an eighth, which reduces the number of CUDA graphs to capture."""
        return BatchShape(*(_round_up(count, significant_bits=4) for count in self))


@dataclass(frozen=True)
class Batch:
    graph: Graph  # the molecules, followed by one padding molecule
    molecule_indices: Tensor  # [molecules], into the store
    atom_indices: Tensor  # [atoms], into the store; 0 for padding atoms


class MoleculeStore:
    def __init__(self, molecules: MoleculeArrays, cutoff: float, device: torch.device) -> None:
        self.cutoff = cutoff
        self.device = device
        self.atom_counts = np.diff(molecules.offsets)
        self.max_atom_count = int(self.atom_counts.max())
        # Centering in float64 avoids float32 rounding error for molecules far from the origin.
        centroids = np.add.reduceat(molecules.positions, molecules.offsets[:-1]) / self.atom_counts[:, None]
        positions = torch.empty(len(molecules.numbers), 3)
        for axis in range(3):
            positions.numpy()[:, axis] = molecules.positions[:, axis] - centroids[:, axis].repeat(self.atom_counts)
        offsets = torch.tensor(molecules.offsets)
        # Precomputed, so that the host can size every batch without synchronizing with the device.
        self.edge_counts = neighbors.count_edges(positions, offsets, cutoff)
        self.positions = positions.to(device)
        self.offsets = offsets.to(device)
        self.numbers = torch.tensor(molecules.numbers, device=device)
        self.electronic_states = torch.tensor(np.stack([molecules.charge, molecules.multiplicity])).long().to(device)

    def __len__(self) -> int:
        return len(self.atom_counts)

    def get_batch_shape(self, molecule_indices: IndexArray) -> BatchShape:
        atom_count = self.atom_counts[molecule_indices].sum() + 2  # padding edges need two padding atoms
        return BatchShape(_round_up(atom_count), _round_up(self.edge_counts[molecule_indices].sum()))

    def build_batch(self, molecule_indices: Tensor, shape: BatchShape) -> Batch:
        """Gather the molecules and pad them to `shape`, without host-device synchronization."""
        store_starts = self.offsets[molecule_indices]
        batch_ends = (self.offsets[molecule_indices + 1] - store_starts).cumsum(0)
        offsets = torch.cat([batch_ends.new_zeros(1), batch_ends, batch_ends.new_full((1,), shape.atom_count)])
        batch_indices = torch.arange(shape.atom_count, device=self.device)
        molecule = torch.bucketize(batch_indices, batch_ends, right=True)
        atom_mask = molecule < len(molecule_indices)
        atom_indices = (batch_indices + _append_value(store_starts - offsets[:-2], 0)[molecule]) * atom_mask
        # Padding atoms are collinear hydrogens. The last two, which padding edges connect, are 1.001 cutoffs apart.
        # The others are spaced twice as far, so that rounding at large coordinates cannot create an edge.
        multiples = torch.arange(2 * shape.atom_count - 3, -2, -2, device=self.device).clamp_(min=0)
        padding_positions = torch.nn.functional.pad(multiples[:, None] * (1.001 * self.cutoff), (0, 2))
        charge, multiplicity = self.electronic_states[:, molecule_indices]
        graph = Graph(
            torch.where(atom_mask, self.numbers[atom_indices], 1).long(),
            torch.where(atom_mask[:, None], self.positions.index_select(0, atom_indices), padding_positions),
            molecule,
            offsets,
            _append_value(charge, 0),
            _append_value(multiplicity, 1),
            self.cutoff,
            self.max_atom_count,
            shape.edge_count,
        )
        return Batch(graph, molecule_indices, atom_indices)

    def iterate_batches(self, molecule_indices: IndexArray, edges_per_batch: int) -> Iterator[Batch]:
        """Yield the molecules in order, in batches of about `edges_per_batch` edges."""
        costs = self.edge_counts[molecule_indices] + self.atom_counts[molecule_indices]
        boundaries = np.flatnonzero(np.diff(np.cumsum(costs) // edges_per_batch)) + 1
        device_chunks = torch.tensor(molecule_indices, device=self.device).tensor_split(boundaries.tolist())
        for host_chunk, device_chunk in zip(np.split(molecule_indices, boundaries), device_chunks, strict=True):
            yield self.build_batch(device_chunk, self.get_batch_shape(host_chunk))


def _append_value(values: Tensor, value: int) -> Tensor:
    return torch.nn.functional.pad(values, (0, 1), value=value)


def _round_up(count: int, significant_bits: int = 6) -> int:
    """Round up to a multiple of 16 with at most `significant_bits`. With 6, padding is under 3% of a full batch."""
    step = max(16, 1 << max(0, int(count).bit_length() - significant_bits))
    return max(1, -(-int(count) // step)) * step
