"""The encoder, which pretraining produces, and the property model, which adds one head for each target."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pseudosig_cli.backbone import Backbone, Graph, registry
from pseudosig_cli.config.schema import ModelConfig, validate_settings
from pseudosig_cli.nn.distributions import DISTRIBUTIONS
from pseudosig_cli.nn.heads import AtomHead, Head, MoleculeHead
from pseudosig_cli.nn.readout import ChannelReadout, ReadoutOutput, SumReadout


class Encoder(nn.Module):
    def __init__(self, backbone: Backbone, config: ModelConfig) -> None:
        super().__init__()
        self.backbone = backbone
        self.readout = (SumReadout if config.pooling == "paper" else ChannelReadout)(backbone.out_dim)
        self.uses_bfloat16 = config.precision == "bfloat16"

    def forward(self, graph: Graph) -> ReadoutOutput:
        # Only the backbone, and only in training: predictions and losses are always float32.
        use_autocast = self.uses_bfloat16 and self.training
        with torch.autocast(graph.positions.device.type, torch.bfloat16, use_autocast, cache_enabled=False):
            features = self.backbone(graph)
        return self.readout(graph, features.float() if use_autocast else features)

    def load_weights(self, source: "Encoder") -> None:
        """Copy the backbone of `source`, and its readout if that has the same type."""
        self.backbone.load_state_dict(source.backbone.state_dict())
        if type(self.readout) is type(source.readout):
            self.readout.load_state_dict(source.readout.state_dict())


@dataclass(frozen=True)
class ModelOutput:
    readout: ReadoutOutput
    head_inputs: list[Tensor]  # for each target: [molecules or atoms, in_features]
    head_outputs: list[Tensor]  # for each target: [molecules or atoms, parameter_count]


class PropertyModel(nn.Module):
    heads: Sequence[Head]

    def __init__(self, encoder: Encoder, heads: Sequence[Head]) -> None:
        super().__init__()
        self.encoder = encoder
        self.add_module("heads", nn.ModuleList(heads))

    def forward(self, graph: Graph) -> ModelOutput:
        readout = self.encoder(graph)
        inputs = [head.build_inputs(graph, readout) for head in self.heads]
        return ModelOutput(readout, inputs, [head(values) for head, values in zip(self.heads, inputs, strict=True)])

    def get_hidden_matrices(self) -> list[Tensor]:
        """Return the weights of all linear layers but the output layers: those to which Muon applies."""
        output_layer = getattr(self.encoder.readout, "output", None)
        layers = [layer for layer in self.encoder.modules() if isinstance(layer, nn.Linear)]
        return [layer.weight for layer in layers if layer is not output_layer]


def build_model(config: ModelConfig, seed: int, head: str | None = None, target_count: int = 1) -> PropertyModel:
    """Return a model whose initial weights depend only on `seed`. `head` overrides `config.head`."""
    _, spec = registry.find_backbone(config.backbone)
    options = validate_settings(spec.config, config.backbone_options, "backbone_options.")
    distribution_type = DISTRIBUTIONS[head or config.head]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        encoder = Encoder(spec.build(options), config)
        heads = [
            AtomHead(encoder.readout.hidden_width, distribution_type)
            if config.scope == "atom"
            else MoleculeHead(encoder.readout.channel_count, config.pooling, distribution_type)
            for _ in range(target_count)
        ]
    return PropertyModel(encoder, heads)
