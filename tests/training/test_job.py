"""Freezing a backbone's parameters."""

import pytest
from ase.build import molecule

from pseudosig_cli.backbone.check import build_graph
from pseudosig_cli.config.resolution import resolve_config
from pseudosig_cli.nn.model import build_model
from pseudosig_cli.training.job import freeze_parameters

from .test_cuda_graphs import BACKBONE_OPTIONS


@pytest.mark.parametrize("backbone", ["painn", "schnet", "dimenetpp"])
def test_freeze_parameters_covers_and_restores_all_weights(backbone):
    module = build_model(
        resolve_config({"recipe": "supervised", "backbone": backbone, "backbone_options": BACKBONE_OPTIONS[backbone]}),
        0,
    ).encoder.backbone
    with freeze_parameters(module, 1, build_graph([molecule("H2O")], module.cutoff)):
        assert [name for name, weight in module.named_parameters() if weight.requires_grad] == []
    assert all(weight.requires_grad for weight in module.parameters())
