"""The contract between the core and a backbone plug-in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pluggy
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn

from pseudosig_cli.backbone.graph import Graph

ENTRY_POINT_GROUP = "pseudosig"  # the entry-point group
API_VERSION = 1
ELEMENT_EMBEDDING_SIZE = 119  # rows of an embedding indexed by atomic number

hookimpl = pluggy.HookimplMarker(ENTRY_POINT_GROUP)


class Backbone(nn.Module):
    """Maps molecules to atom features. The core provides pooling, head, loss and training."""

    out_dim: int
    cutoff: float  # Å
    batch_edges: int = 16_000  # edges per inference batch on a CPU; multiplied by a constant on a GPU
    capturable: bool = False  # `forward` never reads tensor values on the host, so a CUDA graph can capture it

    def forward(self, graph: Graph) -> Tensor:
        """Return features [atoms, out_dim], invariant to rotation, translation and the rest of the batch."""
        raise NotImplementedError

    def compute_layer_features(self, graph: Graph) -> Tensor:
        """Return invariant features [atoms, any width] for the kernel model. Those of inner layers transfer best."""
        return self(graph)


class BackboneConfig(BaseModel):
    """A backbone's options, which users set with `--set backbone_options.NAME=VALUE`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


@dataclass(frozen=True)
class BackboneSpec:
    name: str
    config: type[BackboneConfig]
    build: Callable[[Any], Backbone]  # takes an instance of `config`
    api_version: int  # an integer literal: the contract version that the plug-in was written for
    state_version: int = 1  # increment when weights saved by an earlier release become incompatible


@pluggy.HookspecMarker(ENTRY_POINT_GROUP)
def pseudosig_backbones() -> list[BackboneSpec]:
    """Return the backbones that a package provides."""
    raise NotImplementedError
