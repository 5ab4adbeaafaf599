"""PyTorch Geometric's networks. Each `forward` is PyG's own from the point where the geometry is known."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch_geometric.nn import models

from benchmarks.peers.batches import Batch, sum_over_atoms


class SchNet(nn.Module):
    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__()
        self.model = models.SchNet(
            hidden_channels=options["features"],
            num_filters=options["features"],
            num_interactions=options["layers"],
            num_gaussians=options["gaussians"],
            cutoff=options["cutoff"],
        )

    def forward(self, batch: Batch) -> Tensor:
        model = self.model
        distances = batch["distances"]
        features = model.embedding(batch["numbers"])
        basis = model.distance_expansion(distances)
        for interaction in model.interactions:
            features = features + interaction(features, batch["edge_index"], distances, basis)
        return sum_over_atoms(model.lin2(model.act(model.lin1(features))), batch)


class DimeNetPP(nn.Module):
    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__()
        self.model = models.DimeNetPlusPlus(
            hidden_channels=options["features"],
            out_channels=1,
            num_blocks=options["blocks"],
            int_emb_size=options["interaction_features"],
            basis_emb_size=options["basis_features"],
            out_emb_channels=options["output_features"],
            num_spherical=options["spherical"],
            num_radial=options["radial"],
            cutoff=options["cutoff"],
        )

    def forward(self, batch: Batch) -> Tensor:
        model = self.model
        source, target = batch["edge_index"].unbind()
        atom_count = batch["numbers"].shape[0]
        radial = model.rbf(batch["distances"])
        spherical = model.sbf(batch["distances"], batch["angles"], batch["kj"])
        messages = model.emb(batch["numbers"], radial, target, source)
        total = model.output_blocks[0](messages, radial, target, num_nodes=atom_count)
        for block, interaction in enumerate(model.interaction_blocks, start=1):
            messages = interaction(messages, radial, spherical, batch["kj"], batch["ji"])
            total = total + model.output_blocks[block](messages, radial, target, num_nodes=atom_count)
        return sum_over_atoms(total, batch)


def build_network(backbone: str, options: Mapping[str, Any]) -> nn.Module:
    return {"schnet": SchNet, "dimenetpp": DimeNetPP}[backbone](options)
