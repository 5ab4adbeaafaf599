"""The same function as PyTorch Geometric's SchNet, up to its last linear layer."""

from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from pseudosig_cli.backbone import ELEMENT_EMBEDDING_SIZE, Backbone, BackboneConfig, Graph, ops


class SchNetConfig(BackboneConfig):
    features: int = Field(128, ge=2)
    layers: PositiveInt = 6
    gaussians: int = Field(25, ge=2)
    cutoff: PositiveFloat = 5.0


class SchNet(Backbone):
    capturable = True
    batch_edges = 128_000
    basis: Tensor
    envelope: Tensor

    def __init__(self, config: SchNetConfig) -> None:
        super().__init__()
        self.cutoff = config.cutoff
        self.out_dim = config.features // 2
        self.embedding = nn.Embedding(ELEMENT_EMBEDDING_SIZE, config.features)
        self.interactions = nn.ModuleList(Interaction(config) for _ in range(config.layers))
        self.output = _build_linear(config.features, self.out_dim)
        basis, envelope = ops.gaussian_basis(config.cutoff, config.gaussians)
        self.register_buffer("basis", basis, persistent=False)
        self.register_buffer("envelope", envelope, persistent=False)

    def forward(self, graph: Graph) -> Tensor:
        features = self.embedding(graph.numbers)
        for interaction in self.interactions:
            features = features + interaction(graph, features, self.basis, self.envelope)
        return ops.shifted_softplus(self.output(features))


class Interaction(nn.Module):
    def __init__(self, config: SchNetConfig) -> None:
        super().__init__()
        width = config.features
        self.filter_in = _build_linear(config.gaussians, width)
        self.filter_out = _build_linear(width, width)
        self.send = _build_linear(width, width, bias=False)
        self.receive = _build_linear(width, width)
        self.update = _build_linear(width, width)

    def forward(self, graph: Graph, features: Tensor, basis: Tensor, envelope: Tensor) -> Tensor:
        table = self.filter_out(ops.shifted_softplus(self.filter_in(basis))) * envelope
        messages = ops.convolve(graph, self.send(features), table)
        return self.update(ops.shifted_softplus(self.receive(messages)))


def _build_linear(in_features: int, out_features: int, bias: bool = True) -> ops.Linear:
    layer = ops.Linear(in_features, out_features, bias)
    nn.init.xavier_uniform_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer
