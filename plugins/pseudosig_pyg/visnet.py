"""PyTorch Geometric's ViSNet (Wang et al. 2024), through the adapter."""

from typing import Any, Literal, Self

import torch
from pydantic import PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from pseudosig_cli.backbone import ELEMENT_EMBEDDING_SIZE, BackboneConfig
from pseudosig_pyg.adapter import PyGBackbone


class ViSNetConfig(BackboneConfig):
    features: PositiveInt = 128
    layers: PositiveInt = 6
    heads: PositiveInt = 8
    radial: PositiveInt = 32
    lmax: Literal[1, 2] = 1
    cutoff: PositiveFloat = 5.0

    @model_validator(mode="after")
    def _validate_heads(self) -> Self:
        if self.features % self.heads:
            raise ValueError(f"features ({self.features}) must be a multiple of heads ({self.heads})")
        return self


def build_visnet(config: ViSNetConfig) -> PyGBackbone:
    from torch_geometric.nn.models.visnet import ViSNetBlock

    block = ViSNetBlock(
        hidden_channels=config.features,
        num_layers=config.layers,
        num_heads=config.heads,
        num_rbf=config.radial,
        lmax=config.lmax,
        cutoff=config.cutoff,
        max_z=ELEMENT_EMBEDDING_SIZE,
    )
    del block.distance  # its neighbor search needs a compiled extension, and is limited to 32 neighbors
    return PyGBackbone(block, _compute_features, out_dim=2 * config.features, cutoff=config.cutoff, self_loops=True)


def _compute_features(block: Any, data: Any) -> Tensor:
    block.distance = lambda *_: (data.edge_index, data.edge_weight, data.edge_vec)
    scalars, vectors = block(data.z, data.pos, data.batch)
    norms = (vectors.square().sum(1) + 1e-6).sqrt()  # the offset keeps an isolated atom's gradient finite
    return torch.cat([scalars, norms], 1)
