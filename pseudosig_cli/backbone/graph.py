"""The input of a backbone: a batch of molecules with its neighbor graph."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from pseudosig_cli.backbone import neighbors

KNOT_SPACING = 0.025  # Å; the cubic interpolation error at this spacing is about 1e-5, also for trained filters


def get_spline_knots(cutoff: float) -> Tensor:
    """Return the distances [knots] at which a table samples a radial function."""
    return (torch.arange(_count_knots(cutoff), dtype=torch.float64) - 1) * KNOT_SPACING


def _count_knots(cutoff: float) -> int:
    return int(cutoff / KNOT_SPACING) + 4


@dataclass
class Graph:
    """Atoms, with edges in both directions between atoms of one molecule that are closer than `cutoff`.

    Edges are built on first use, and sorted by target, then source. The last molecule may be padding: isolated
    atoms, with padding edges between the last two. The core discards it, so a backbone needs no mask.
    """

    numbers: Tensor  # [atoms], int64
    positions: Tensor  # [atoms, 3], Å
    molecule: Tensor  # [atoms], the molecule of each atom, ascending
    offsets: Tensor  # [molecules + 1]; molecule m has atoms offsets[m]:offsets[m + 1]
    charge: Tensor  # [molecules], int64
    multiplicity: Tensor  # [molecules], int64
    cutoff: float  # Å
    max_atom_count: int  # upper bound for every molecule except the padding
    edge_count: int  # including padding edges

    @cached_property
    def _edges(self) -> tuple[Tensor, Tensor]:
        find_edges = neighbors.find_edges_numba if self.positions.is_cpu else neighbors.find_edges_torch
        return find_edges(
            self.positions, self.molecule, self.offsets, self.cutoff, self.max_atom_count, self.edge_count
        )

    def displace_atoms(self, displacements: Tensor) -> "Graph":
        """Add `displacements` [atoms, 3] in Å. The edges are kept, so one may become longer than `cutoff`."""
        graph = replace(self, positions=self.positions + displacements)
        graph._edges = self._edges  # a new search could exceed `edge_count`
        return graph

    @property
    def edge_index(self) -> Tensor:
        """[2, edges]: sources, then targets."""
        return self._edges[0]

    @property
    def edge_offsets(self) -> Tensor:
        """[atoms + 1]: atom i receives edges edge_offsets[i]:edge_offsets[i + 1]. Padding edges follow."""
        return self._edges[1]

    @cached_property
    def vectors(self) -> Tensor:
        """[edges, 3], Å: from each edge's target to its source."""
        source, target = self.edge_index
        return self.positions.index_select(0, source) - self.positions.index_select(0, target)

    @cached_property
    def distances(self) -> Tensor:
        """[edges], Å."""
        x, y, z = self.vectors.square().unbind(1)
        return (x + y + z).sqrt()

    @cached_property
    def directions(self) -> Tensor:
        """[edges, 3]: `vectors` at unit length."""
        return self.vectors / self.distances[:, None]

    @cached_property
    def reverse(self) -> Tensor:
        """[edges]: for j → i, the index of i → j."""
        return self.edge_index[0].argsort(stable=True)

    @cached_property
    def stencil(self) -> tuple[Tensor, Tensor]:
        """The cubic interpolation stencil: each edge's first knot [edges], and the weights [4, edges]."""
        grid_position = self.distances.clamp(max=self.cutoff) / KNOT_SPACING
        first_knots = grid_position.floor().clamp_(max=_count_knots(self.cutoff) - 4)
        t = grid_position - first_knots
        inner = t * (t - 1) / 6
        outer = (t + 1) * (t - 2) / 2
        return first_knots.long(), torch.stack([inner * (2 - t), outer * (t - 1), -outer * t, inner * (t + 1)])
