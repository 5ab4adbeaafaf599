"""PaiNN, with two changes for training stability: a layer norm before each message, and two-layer filters."""

from collections import deque
from collections.abc import Iterator

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from pseudosig_cli.backbone import ELEMENT_EMBEDDING_SIZE, Backbone, BackboneConfig, Graph, ops


class PaiNNConfig(BackboneConfig):
    features: PositiveInt = 64
    layers: PositiveInt = 4
    gaussians: int = Field(25, ge=2)
    cutoff: PositiveFloat = 5.0


class PaiNN(Backbone):
    capturable = True
    batch_edges = 128_000
    basis: Tensor
    envelope: Tensor

    def __init__(self, config: PaiNNConfig) -> None:
        super().__init__()
        self.cutoff = config.cutoff
        self.out_dim = config.features
        self.embedding = nn.Embedding(ELEMENT_EMBEDDING_SIZE, config.features)
        self.state = nn.Linear(2, config.features, bias=False)  # charge and unpaired electrons
        self.messages = nn.ModuleList(Message(config) for _ in range(config.layers))
        self.updates = nn.ModuleList(Update(config.features) for _ in range(config.layers))
        basis, envelope = ops.gaussian_basis(config.cutoff, config.gaussians)
        self.register_buffer("basis", basis, persistent=False)
        self.register_buffer("envelope", envelope, persistent=False)

    def forward(self, graph: Graph) -> Tensor:
        ((scalars, _),) = deque(self._iterate_layers(graph), maxlen=1)
        return scalars

    def compute_layer_features(self, graph: Graph) -> Tensor:
        layers = self._iterate_layers(graph)
        return torch.cat([part for scalars, vectors in layers for part in (scalars, vectors.square().sum(1).sqrt())], 1)

    def _iterate_layers(self, graph: Graph) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each layer's scalars [atoms, features] and vectors [atoms, 3, features]."""
        state = torch.stack([graph.charge, graph.multiplicity - 1], 1).to(self.basis.dtype)
        scalars = self.embedding(graph.numbers) + self.state(state[graph.molecule])
        vectors = scalars.new_zeros(len(scalars), 3, self.out_dim)
        for message, update in zip(self.messages, self.updates, strict=True):
            scalars, vectors = update(*message(graph, scalars, vectors, self.basis, self.envelope))
            yield scalars, vectors


class Message(nn.Module):
    def __init__(self, config: PaiNNConfig) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.features)
        self.gates = _build_gate_network(config.features, config.features)
        self.filters = _build_gate_network(config.gaussians, config.features)

    def forward(
        self, graph: Graph, scalars: Tensor, vectors: Tensor, basis: Tensor, envelope: Tensor
    ) -> tuple[Tensor, Tensor]:
        table = self.filters(basis) * envelope[:, None]
        scalar_messages, vector_messages = ops.vector_convolve(graph, self.gates(self.norm(scalars)), vectors, table)
        return scalars + scalar_messages, vectors + vector_messages


class Update(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.u = ops.Linear(width, width, bias=False)
        self.v = ops.Linear(width, width, bias=False)
        self.gates = _build_gate_network(2 * width, width)

    def forward(self, scalars: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        projections = ops.apply_linear(vectors, torch.cat([self.u.weight, self.v.weight]))
        return ops.apply_gates(scalars, vectors, projections, self.gates(ops.append_norms(scalars, projections)))


def _build_gate_network(in_features: int, width: int) -> nn.Module:
    """Build an MLP from [rows, in_features] to [rows, 3, width]."""
    return nn.Sequential(
        ops.Linear(in_features, width), nn.SiLU(), ops.Linear(width, 3 * width), nn.Unflatten(1, (3, width))
    )
