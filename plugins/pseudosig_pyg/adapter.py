"""An adapter from any PyTorch Geometric model to a backbone."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from pseudosig_cli.backbone import Backbone, Graph

if TYPE_CHECKING:
    from torch_geometric.data import Data


class PyGBackbone(Backbone):
    """Converts each batch to a `Data`. `features(model, data)` runs `model` on it, and returns [atoms, out_dim]."""

    def __init__(
        self,
        model: nn.Module,
        features: Callable[[Any, "Data"], Tensor],
        *,
        out_dim: int,
        cutoff: float,
        self_loops: bool = False,
    ) -> None:
        super().__init__()
        self.model = model
        self.features = features
        self.out_dim = out_dim
        self.cutoff = cutoff
        self.self_loops = self_loops

    def forward(self, graph: Graph) -> Tensor:
        return self.features(self.model, convert_to_data(graph, self.self_loops))


def convert_to_data(graph: Graph, self_loops: bool) -> "Data":
    """The geometry is copied: some models modify it in place, and several networks may share a graph."""
    from torch_geometric.data import Data

    loop_count = len(graph.numbers) if self_loops else 0
    loop_atoms = torch.arange(loop_count, device=graph.numbers.device)
    return Data(
        z=graph.numbers,
        pos=graph.positions.clone(),
        batch=graph.molecule,
        charge=graph.charge,
        multiplicity=graph.multiplicity,
        edge_index=torch.cat([graph.edge_index, loop_atoms.expand(2, -1)], 1),
        edge_weight=torch.cat([graph.distances, graph.distances.new_zeros(loop_count)]),
        edge_vec=torch.cat([graph.vectors, graph.vectors.new_zeros(loop_count, 3)]),
    )
