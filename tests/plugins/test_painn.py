import math

import pytest
import torch

from pseudosig_painn.model import PaiNN, PaiNNConfig


def compute_reference_painn(model, config, numbers, positions, charge, multiplicity):
    """Apply Eqs. 7 to 10 of Schütt et al. 2021 to one molecule, with exact filters and without `ops`."""
    width = config.features
    centers = torch.linspace(0, config.cutoff, config.gaussians, dtype=torch.float64)
    s = model.embedding.weight[numbers] + model.state.weight @ positions.new_tensor([charge, multiplicity - 1])
    v = s.new_zeros(len(s), 3, width)
    for message, update in zip(model.messages, model.updates, strict=True):
        phi = message.gates(message.norm(s))
        updated = []
        for i, target_position in enumerate(positions):
            sources = [
                j
                for j, source_position in enumerate(positions)
                if j != i and math.dist(target_position, source_position) < config.cutoff
            ]
            r = positions[sources] - target_position
            d = r.norm(dim=1, keepdim=True)
            gaussians = torch.exp(-((d - centers) ** 2) / (2 * centers[1] ** 2))
            filters = message.filters(gaussians) * torch.cos(math.pi * d / (2 * config.cutoff))[:, None] ** 2
            scalar_messages, vector_gates, radial_gates = (phi[sources] * filters).unbind(1)
            vector_message = torch.einsum("jf,jxf->xf", vector_gates, v[sources]) + torch.einsum(
                "jf,jx->xf", radial_gates, r / d
            )
            updated.append((s[i] + scalar_messages.sum(0), v[i] + vector_message))
        s, v = map(torch.stack, zip(*updated, strict=True))

        uv = v @ update.u.weight.T
        vv = v @ update.v.weight.T
        a_ss, a_sv, a_vv = update.gates(torch.cat([s, (vv.square().sum(1) + 1e-6).sqrt()], 1)).unbind(1)
        s = s + a_ss + a_sv * torch.einsum("ixf,ixf->if", uv, vv)
        v = v + a_vv[:, None] * uv
    return s


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["reference", "kernels"])
def test_painn_outputs_and_gradients_match_reference(dtype, build_qm9_graph, randomize_parameters, record_property):
    torch.manual_seed(0)
    config = PaiNNConfig()
    model = randomize_parameters(PaiNN(config)).double()
    graph = build_qm9_graph(config.cutoff, dtype)
    graph.charge[1] = -1
    graph.multiplicity[1:3] = 2
    molecules = map(slice, graph.offsets[:-2], graph.offsets[1:-1])
    expected = torch.cat(
        [
            compute_reference_painn(model, config, graph.numbers[atoms], graph.positions[atoms].double(), *state)
            for atoms, *state in zip(molecules, graph.charge, graph.multiplicity, strict=False)
        ]
    )
    direction = torch.randn(expected.shape)
    gradients = torch.autograd.grad((expected * direction).sum(), list(model.parameters()))

    features = model.to(dtype)(graph)[: len(expected)]
    actual_gradients = torch.autograd.grad((features * direction).sum(), list(model.parameters()))

    pairs = zip([features, *actual_gradients], [expected, *gradients], strict=True)
    errors = [((value - reference).norm() / reference.norm()).item() for value, reference in pairs]
    record_property("errors", {"outputs": errors[0], "gradients": max(errors[1:])})
    assert all(error < 1e-4 for error in errors)
