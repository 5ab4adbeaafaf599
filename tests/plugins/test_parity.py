"""The built-in SchNet and DimeNet++ against PyTorch Geometric's, which runs in float64."""

import copy

import pytest
import torch
from torch_geometric.nn import DimeNetPlusPlus, SchNet

from pseudosig_cli.backbone import ops
from pseudosig_pyg import import_dimenetpp, import_schnet

MODELS = {
    "schnet": (lambda: SchNet(num_gaussians=25, cutoff=5.0), import_schnet),
    "schnet-pyg-defaults": (SchNet, import_schnet),
    "dimenetpp": (lambda: DimeNetPlusPlus(128, 3, 4, 64, 8, 256, 7, 6), import_dimenetpp),
}


@pytest.fixture(scope="module", params=MODELS)
def pyg_model_and_importer(request, randomize_parameters):
    """Built once: DimeNet++'s constructor spends many seconds in sympy."""
    construct, import_model = MODELS[request.param]
    torch.manual_seed(0)
    return randomize_parameters(construct()).double(), import_model


def count_nonzero(tensor):
    return tensor.float().count_nonzero()


def compute_relative_error(value, reference):
    return ((value - reference).norm() / reference.norm()).item()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["reference", "kernels"])
def test_outputs_and_gradients_match_pyg(
    pyg_model_and_importer, dtype, pyg_models, build_qm9_graph, monkeypatch, record_property
):
    pyg_model, import_model = pyg_model_and_importer
    float64_graph = build_qm9_graph(pyg_model.cutoff, torch.float64)
    graph = build_qm9_graph(pyg_model.cutoff, dtype)
    unpadded = slice(float64_graph.offsets[-2])
    expected = pyg_model(
        float64_graph.numbers[unpadded], float64_graph.positions[unpadded], float64_graph.molecule[unpadded]
    )
    direction = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    gradients = torch.autograd.grad((expected * direction).sum(), list(pyg_model.parameters()))

    if dtype == torch.float32:
        monkeypatch.setattr(ops, "reference", None)  # disables the fallback
    backbone, output_layer, _ = import_model(pyg_model)
    model = torch.nn.Sequential(backbone, output_layer).to(dtype)
    outputs = torch.stack([atoms.sum(0) for atoms in model(graph).split(graph.offsets.diff().tolist())[:-1]])
    (outputs * direction).sum().backward()

    # The import only rearranges values, so it also maps PyG's gradients to the built-in parameter names.
    gradient_model = copy.deepcopy(pyg_model)
    for parameter, gradient in zip(gradient_model.parameters(), gradients, strict=True):
        parameter.data = gradient
    expected_gradients = torch.nn.Sequential(*import_model(gradient_model)[:2]).state_dict()
    assert sum(map(count_nonzero, expected_gradients.values())) == sum(map(count_nonzero, gradients))  # all were mapped

    errors = {
        name: compute_relative_error(parameter.grad, expected_gradients[name])
        for name, parameter in model.named_parameters()
    }
    record_property("errors", {"outputs": compute_relative_error(outputs, expected), "gradients": max(errors.values())})
    assert compute_relative_error(outputs, expected) < 1e-4
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}
