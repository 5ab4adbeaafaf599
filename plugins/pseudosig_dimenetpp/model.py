"""The same function as PyTorch Geometric's DimeNet++, up to the last linear layer of each output block."""

import math

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from pseudosig_cli.backbone import ELEMENT_EMBEDDING_SIZE, Backbone, BackboneConfig, Graph, ops
from pseudosig_dimenetpp.basis import compute_bessel_table, compute_envelope


class DimeNetPPConfig(BackboneConfig):
    features: PositiveInt = 128
    blocks: PositiveInt = 4
    interaction_features: PositiveInt = 64
    basis_features: PositiveInt = 8
    output_features: PositiveInt = 256
    spherical: PositiveInt = 7
    radial: PositiveInt = 6
    cutoff: PositiveFloat = 5.0


class DimeNetPP(Backbone):
    batch_edges = 8_000  # keeps the [edges, features] arrays in the CPU cache
    bessel: Tensor

    def __init__(self, config: DimeNetPPConfig) -> None:
        super().__init__()
        self.cutoff = config.cutoff
        self.out_dim = (config.blocks + 1) * config.output_features
        self.capturable = ops.is_triton_enabled()  # the reference `angular_convolve` reads sizes on the host
        self.frequencies = nn.Parameter(torch.arange(1, config.radial + 1) * math.pi)
        self.embedding = EdgeEmbedding(config)
        self.interactions = nn.ModuleList(Interaction(config) for _ in range(config.blocks))
        self.outputs = nn.ModuleList(Output(config) for _ in range(config.blocks + 1))
        table = compute_bessel_table(
            ops.get_spline_knots(config.cutoff) / config.cutoff, config.spherical, config.radial
        )
        self.register_buffer("bessel", table, persistent=False)

    def forward(self, graph: Graph) -> Tensor:
        x = graph.distances[:, None] / self.cutoff
        envelope = compute_envelope(x)
        radial = envelope * torch.sin(self.frequencies * x)  # [edges, radial]
        spherical = envelope[:, None] * ops.lookup(graph, self.bessel)  # [edges, spherical, radial]

        messages = self.embedding(graph, radial)
        features = [self.outputs[0](graph, messages, radial)]
        for block, interaction in enumerate(self.interactions, start=1):
            messages = interaction(graph, messages, radial, spherical)
            features.append(self.outputs[block](graph, messages, radial))
        return torch.cat(features, dim=1)


class EdgeEmbedding(nn.Module):
    def __init__(self, config: DimeNetPPConfig) -> None:
        super().__init__()
        width = config.features
        self.elements = nn.Embedding(ELEMENT_EMBEDDING_SIZE, width)
        nn.init.uniform_(self.elements.weight, -math.sqrt(3), math.sqrt(3))
        self.radial = ops.Linear(config.radial, width)
        # One layer over (target, source, distance), split so that the first two blocks are computed per atom.
        self.target = ops.Linear(width, width, bias=False)
        self.source = ops.Linear(width, width, bias=False)
        self.distance = ops.Linear(width, width)
        bound = 1 / math.sqrt(3 * width)
        for parameter in (self.target.weight, self.source.weight, self.distance.weight, self.distance.bias):
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, graph: Graph, radial: Tensor) -> Tensor:
        source, target = graph.edge_index
        atoms = self.elements(graph.numbers)
        endpoint_features = self.target(atoms).index_select(0, target) + self.source(atoms).index_select(0, source)
        return silu(endpoint_features + self.distance(silu(self.radial(radial))))


class Interaction(nn.Module):
    def __init__(self, config: DimeNetPPConfig) -> None:
        super().__init__()
        width = config.features
        interaction_width = config.interaction_features
        basis_width = config.basis_features
        self.radial_in = _build_linear(config.radial, basis_width, False)
        self.radial_out = _build_linear(basis_width, width, False)
        self.spherical_in = _build_linear(config.spherical * config.radial, basis_width, False)
        self.spherical_out = _build_linear(basis_width, interaction_width, False)
        self.keep = _build_linear(width, width)
        self.send = _build_linear(width, width)
        self.down = _build_linear(width, interaction_width, False)
        self.up = _build_linear(interaction_width, width, False)
        self.before_skip = nn.Sequential(Residual(width))
        self.skip = _build_linear(width, width)
        self.after_skip = nn.Sequential(Residual(width), Residual(width))

    def forward(self, graph: Graph, messages: Tensor, radial: Tensor, spherical: Tensor) -> Tensor:
        source_messages = silu(self.down(silu(self.send(messages)) * self.radial_out(self.radial_in(radial))))
        # The two basis layers are linear, so they merge into one small weight.
        weight = (self.spherical_out.weight @ self.spherical_in.weight).T.unflatten(0, spherical.shape[1:])
        aggregated = silu(self.up(ops.angular_convolve(graph, source_messages, spherical, weight)))
        update = self.before_skip(silu(self.keep(messages)).add_(aggregated))
        return self.after_skip(silu(self.skip(update)).add_(messages))


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = _build_linear(width, width)
        self.second = _build_linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return silu(self.second(silu(self.first(x)))).add_(x)


class Output(nn.Module):
    def __init__(self, config: DimeNetPPConfig) -> None:
        super().__init__()
        output_width = config.output_features
        self.radial = _build_linear(config.radial, config.features, False)
        self.up = _build_linear(config.features, output_width, False)
        self.layers = nn.ModuleList(_build_linear(output_width, output_width) for _ in range(3))

    def forward(self, graph: Graph, messages: Tensor, radial: Tensor) -> Tensor:
        atoms = radial.new_zeros(len(graph.numbers), messages.shape[1])
        atoms = self.up(atoms.index_add(0, graph.edge_index[1], (self.radial(radial) * messages).to(atoms.dtype)))
        for layer in self.layers:
            atoms = silu(layer(atoms))
        return atoms


def silu(x: Tensor) -> Tensor:
    """In place unless autograd needs `x`: per-edge arrays exceed the CPU cache, so allocations are slow."""
    return nn.functional.silu(x, inplace=not x.requires_grad)


def _build_linear(in_features: int, out_features: int, bias: bool = True) -> ops.Linear:
    """Build a layer with orthogonal weights of Glorot variance."""
    layer = ops.Linear(in_features, out_features, bias)
    nn.init.orthogonal_(layer.weight, gain=math.sqrt(2 * max(in_features, out_features) / (in_features + out_features)))
    if bias:
        nn.init.zeros_(layer.bias)
    return layer
