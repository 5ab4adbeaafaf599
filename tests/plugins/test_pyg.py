import copy

import pytest
import torch
from ase.collections import g2
from torch_geometric.nn import DimeNetPlusPlus, SchNet

from pseudosig_cli.backbone import PseudosigError
from pseudosig_cli.backbone.check import build_graph
from pseudosig_pyg import PyGBackbone, import_dimenetpp, import_schnet, visnet


def test_visnet_adapter_matches_pyg(pyg_models, build_qm9_graph):
    backbone = visnet.build_visnet(visnet.ViSNetConfig(features=16, heads=2, layers=2, lmax=2, cutoff=4.0))
    graph = build_qm9_graph(4.0)
    block = copy.deepcopy(backbone.model)
    block.distance = pyg_models.visnet.Distance(4.0)
    unpadded = slice(graph.offsets[-2])
    scalars, _ = block(graph.numbers[unpadded], graph.positions[unpadded], graph.molecule[unpadded])
    torch.testing.assert_close(backbone(graph)[unpadded, :16], scalars, atol=1e-4, rtol=1e-4)


def test_adapter_copies_geometry(build_qm9_graph):
    def overwrite_inputs(model, data):
        for tensor in (data.pos, data.edge_vec, data.edge_weight):
            tensor.zero_()
        return data.pos

    graph = build_qm9_graph(5.0)
    expected_graph = build_qm9_graph(5.0)
    PyGBackbone(torch.nn.Identity(), overwrite_inputs, out_dim=3, cutoff=5.0)(graph)
    for name in ("positions", "vectors", "distances"):
        assert torch.equal(getattr(graph, name), getattr(expected_graph, name))


def test_visnet_requires_heads_to_divide_features():
    with pytest.raises(ValueError, match="multiple of heads"):
        visnet.ViSNetConfig(features=20)


def test_import_schnet_preserves_mean_std_and_scale(pyg_models, randomize_parameters):
    pyg_model = randomize_parameters(SchNet(16, 16, 2, mean=-3.0, std=2.5))
    water = g2["H2O"]
    pyg_model.scale = 27.2
    backbone, output_layer, _ = import_schnet(pyg_model)
    actual = output_layer(backbone(build_graph([water], backbone.cutoff)))[:3].sum()
    expected = pyg_model(torch.tensor(water.numbers), torch.tensor(water.positions).float())
    assert actual.item() == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize(
    "setting", [{"num_filters": 8}, {"readout": "mean"}, {"dipole": True}, {"atomref": torch.ones(100, 1)}]
)
def test_import_schnet_rejects_unsupported_settings(setting):
    with pytest.raises(PseudosigError, match=f"needs {next(iter(setting))}.*PyGBackbone"):
        import_schnet(SchNet(**{"hidden_channels": 4, "num_filters": 4, "num_interactions": 1} | setting))


@pytest.mark.parametrize(
    "setting",
    [
        {"num_blocks": 0},
        {"envelope_exponent": 6},
        {"num_before_skip": 2},
        {"num_after_skip": 1},
        {"num_output_layers": 2},
        {"act": "relu"},
    ],
)
def test_import_dimenetpp_rejects_unsupported_settings(setting):
    sizes = {"num_blocks": 1, "int_emb_size": 4, "basis_emb_size": 4, "out_emb_channels": 4}
    with pytest.raises(PseudosigError, match=f"needs {next(iter(setting))}"):
        import_dimenetpp(DimeNetPlusPlus(4, 1, num_spherical=2, num_radial=1, **sizes | setting))


@pytest.mark.parametrize("import_model", [import_schnet, import_dimenetpp])
def test_import_rejects_state_dict(import_model):
    with pytest.raises(PseudosigError, match="load its weights into it"):
        import_model({"lin1.weight": torch.ones(1)})
