"""A small backbone: each atom sums its neighbors' features, weighted by distance."""

from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from pseudosig_cli.backbone import ELEMENT_EMBEDDING_SIZE, Backbone, BackboneConfig, BackboneSpec, Graph, hookimpl, ops

GAUSSIAN_COUNT = 16


class TinyConfig(BackboneConfig):
    features: PositiveInt = 64
    layers: PositiveInt = 3
    cutoff: PositiveFloat = 4.0


class Tiny(Backbone):
    def __init__(self, config: TinyConfig) -> None:
        super().__init__()
        width = config.features
        self.out_dim = width
        self.cutoff = config.cutoff
        self.embedding = nn.Embedding(ELEMENT_EMBEDDING_SIZE, width)
        self.filters = nn.ModuleList(nn.Linear(GAUSSIAN_COUNT, width, bias=False) for _ in range(config.layers))
        self.updates = nn.ModuleList(
            nn.Sequential(ops.Linear(width, width), nn.SiLU(), ops.Linear(width, width)) for _ in range(config.layers)
        )
        gaussians, envelope = ops.gaussian_basis(config.cutoff, GAUSSIAN_COUNT)
        self.basis = nn.Buffer(gaussians * envelope, persistent=False)  # [knots, GAUSSIAN_COUNT]

    def forward(self, graph: Graph) -> Tensor:
        features = self.embedding(graph.numbers)
        for radial_filter, update in zip(self.filters, self.updates, strict=True):
            features = features + update(ops.convolve(graph, features, radial_filter(self.basis)))
        return features


@hookimpl
def pseudosig_backbones() -> list[BackboneSpec]:
    return [BackboneSpec("tiny", TinyConfig, Tiny, api_version=1)]
