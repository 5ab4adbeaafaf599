import pytest
import torch
from torch import nn

from pseudosig_cli.backbone import ELEMENT_EMBEDDING_SIZE, Backbone, BackboneConfig, BackboneSpec, PseudosigError
from pseudosig_cli.backbone.check import check_backbone, run_checks
from pseudosig_cli.backbone.check.conformance import CHECKS

WIDTH = 16


class ValidBackbone(Backbone):
    """Passes every check. Each subclass adds one defect to it."""

    out_dim = WIDTH
    cutoff = 5.0

    def __init__(self, config):
        super().__init__()
        self.embedding = nn.Embedding(ELEMENT_EMBEDDING_SIZE, WIDTH)
        self.filter = nn.Linear(WIDTH, WIDTH)
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, graph):
        features = self.embedding(graph.numbers)
        messages = self.filter((graph.distances[:, None] * torch.linspace(1, 6, WIDTH)).sin())
        return self.apply_defect(graph, features.index_add(0, graph.edge_index[1], messages))

    def apply_defect(self, graph, features):
        return features


def make_defective_backbone(apply_defect):
    return type(apply_defect.__name__, (ValidBackbone,), {"apply_defect": apply_defect})


def sum_over_edges(graph, values):
    return values.new_zeros(len(graph.numbers), 1).index_add(0, graph.edge_index[1], values[:, None])


def get_next_atom_indices(graph):
    first = graph.offsets[graph.molecule]
    size = graph.offsets.diff()[graph.molecule]
    return first + (torch.arange(len(first)) - first + 1) % size


@make_defective_backbone
def truncate_features(self, graph, features):
    return features[:, 1:]


@make_defective_backbone
def cast_to_float64(self, graph, features):
    return features.double()


@make_defective_backbone
def add_x_component(self, graph, features):
    return features + 0.01 * sum_over_edges(graph, graph.vectors[:, 0])


@make_defective_backbone
def add_distance_to_origin(self, graph, features):
    return features + graph.positions.norm(dim=1, keepdim=True)


@make_defective_backbone
def add_next_atom_features(self, graph, features):
    return features + features[get_next_atom_indices(graph)]


@make_defective_backbone
def subtract_batch_mean(self, graph, features):
    return features - features[: graph.offsets[-2]].mean(0)


@make_defective_backbone
def add_padding_size(self, graph, features):
    return features + graph.offsets.diff()[-1] // 32


@make_defective_backbone
def normalize_batch_in_training(self, graph, features):
    return features - features.mean(0) if self.training else features


@make_defective_backbone
def add_sqrt_of_zero(self, graph, features):
    return features + (0 * self.gain).sqrt()


@make_defective_backbone
def detach_features(self, graph, features):
    return features.detach()


@make_defective_backbone
def divide_by_neighbor_count(self, graph, features):
    neighbor_counts = graph.edge_offsets.diff()
    neighbor_counts[graph.offsets[-2] :] = 1
    return features / neighbor_counts[:, None]


@make_defective_backbone
def fill_padding_with_nan(self, graph, features):
    return features.masked_fill((graph.molecule == len(graph.charge) - 1)[:, None], torch.nan)


@make_defective_backbone
def add_normal_vector_length(self, graph, features):
    """The length of a normal vector, whose gradient is undefined for collinear atoms."""
    moments = torch.zeros(len(features), 3, 3).index_add(
        0, graph.edge_index[1], graph.vectors[:, None] * graph.vectors[..., None]
    )
    area = moments.diagonal(dim1=1, dim2=2).sum(1) ** 2 - moments.square().sum((1, 2))
    return features + 1e-2 * (self.gain * (area.relu() + (graph.edge_offsets.diff() < 2))).sqrt()[:, None]


@make_defective_backbone
def add_exponential_of_distance(self, graph, features):
    distances = (graph.positions[:, None] - graph.positions).norm(dim=2)
    pair_mask = (graph.molecule[:, None] == graph.molecule) & (graph.molecule < len(graph.charge) - 1)
    growth = (distances * pair_mask).exp()
    return features + (pair_mask * growth / (1 + growth)).sum(1, keepdim=True)


@make_defective_backbone
def discard_geometry(self, graph, features):
    return self.embedding(graph.numbers)


class UnsavedProjection(ValidBackbone):
    def __init__(self, config):
        super().__init__(config)
        self.projection = torch.randn(WIDTH, WIDTH)

    def apply_defect(self, graph, features):
        return features @ self.projection


class DefectMaskedByZeroParameter(ValidBackbone):
    def __init__(self, config):
        super().__init__(config)
        nn.init.zeros_(self.gain)

    def apply_defect(self, graph, features):
        return features + self.gain * sum_over_edges(graph, graph.vectors[:, 0])


class EquivariantLayerFeatures(ValidBackbone):
    def compute_layer_features(self, graph):
        return sum_over_edges(graph, graph.vectors[:, 0])


class InvalidOutputDimension(ValidBackbone):
    out_dim = -1


DEFECTS = {
    truncate_features: {"shapes"},
    cast_to_float64: {"shapes"},
    InvalidOutputDimension: {"shapes"},
    add_x_component: {"rotation"},
    EquivariantLayerFeatures: {"rotation"},
    DefectMaskedByZeroParameter: {"rotation"},
    add_distance_to_origin: {"translation"},
    add_next_atom_features: {"atom order"},
    subtract_batch_mean: {"batch company"},
    add_padding_size: {"batch company"},
    normalize_batch_in_training: {"batch company"},
    add_sqrt_of_zero: {"finite gradients", "lone atoms", "linear molecules", "distant fragments"},
    fill_padding_with_nan: {"finite gradients", "lone atoms", "linear molecules", "distant fragments"},
    detach_features: {"finite gradients"},
    divide_by_neighbor_count: {"lone atoms", "distant fragments"},
    add_normal_vector_length: {"linear molecules"},
    add_exponential_of_distance: {"distant fragments"},
    UnsavedProjection: {"save and load"},
    discard_geometry: {"overfit"},
}


def make_spec(model):
    return BackboneSpec("custom", BackboneConfig, model, api_version=1)


def get_failed_checks(model):
    return {result.name for result in run_checks(make_spec(model)) if result.error_message}


@pytest.mark.parametrize("model", DEFECTS, ids=lambda model: model.__name__)
def test_defect_fails_only_expected_checks(model):
    assert (
        DEFECTS[model] <= get_failed_checks(model) <= DEFECTS[model] | {"overfit"}
    )  # any defect may also prevent fitting


def test_every_check_is_covered_by_a_defect():
    assert set().union(*DEFECTS.values()) == set(CHECKS)


def test_dropout_passes_checks():
    assert not get_failed_checks(
        make_defective_backbone(lambda self, graph, features: nn.functional.dropout(features, 0.01, self.training))
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("schnet", {"features": 32, "layers": 2}),
        ("painn", {"features": 32, "layers": 2}),
        ("dimenetpp", {"features": 32, "blocks": 1, "interaction_features": 32, "output_features": 32}),
        ("visnet", {"features": 16, "heads": 2, "layers": 2}),
    ],
)
def test_built_in_backbones_pass_checks(name, options):
    check_backbone(name, **options)


def test_error_names_backbone_and_check():
    with pytest.raises(PseudosigError, match=r"'custom' violates the contract:\n  rotation: .* under rotation$"):
        check_backbone(make_spec(add_x_component))


def test_exception_is_reported_with_cause():
    with pytest.raises(PseudosigError, match="shapes: ZeroDivisionError") as raised:
        check_backbone(make_spec(lambda config: 1 / 0))
    assert isinstance(raised.value.__cause__, ZeroDivisionError)


def test_unknown_option_is_named():
    with pytest.raises(PseudosigError, match="depth"):
        check_backbone("schnet", depth=3)


def test_checks_preserve_rng_state():
    rng_state = torch.get_rng_state()
    check_backbone(make_spec(ValidBackbone))
    assert torch.equal(torch.get_rng_state(), rng_state)
