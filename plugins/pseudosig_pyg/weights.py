"""Import of PyTorch Geometric's SchNet and DimeNet++ weights into the built-in backbones."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pseudosig_cli.backbone import ELEMENT_EMBEDDING_SIZE, Backbone, BackboneConfig, PseudosigError
from pseudosig_dimenetpp.model import DimeNetPP, DimeNetPPConfig
from pseudosig_schnet.model import SchNet, SchNetConfig

# Components of parameter names: PyG → pseudosig.
SCHNET_NAMES = {
    "mlp.0": "filter_in",
    "mlp.2": "filter_out",
    "conv.lin1": "send",
    "conv.lin2": "receive",
    "lin": "update",
    "lin1": "output",
}
DIMENETPP_INTERACTION_NAMES = {
    "lin_rbf1": "radial_in",
    "lin_rbf2": "radial_out",
    "lin_sbf1": "spherical_in",
    "lin_sbf2": "spherical_out",
    "lin_ji": "keep",
    "lin_kj": "send",
    "lin_down": "down",
    "lin_up": "up",
    "layers_before_skip": "before_skip",
    "lin": "skip",
    "layers_after_skip": "after_skip",
    "lin1": "first",
    "lin2": "second",
}
DIMENETPP_OUTPUT_NAMES = {"lin_rbf": "radial", "lin_up": "up", "lins": "layers"}


class ImportedModel(NamedTuple):
    """`output_layer(backbone(graph))`, summed over a molecule's atoms, is the original model's prediction."""

    backbone: Backbone
    output_layer: nn.Linear
    config: BackboneConfig


def import_schnet(model: Any) -> ImportedModel:
    """Import a `torch_geometric.nn.SchNet`. Its `mean`, `std` and `scale` are folded into the output layer."""
    from torch_geometric.nn import SumAggregation, models

    _require_class(model, models.SchNet)
    _require_settings(
        model,
        {
            "num_filters equal to hidden_channels": model.num_filters == model.hidden_channels,
            "readout='add'": isinstance(model.readout, SumAggregation),
            "dipole=False": not model.dipole,
            "atomref=None (set model.atomref = None, and add those energies afterwards)": model.atomref is None,
        },
    )
    config = SchNetConfig(
        features=model.hidden_channels,
        layers=model.num_interactions,
        gaussians=model.num_gaussians,
        cutoff=model.cutoff,
    )
    backbone = SchNet(config)
    weights = _rename_parameters(model, SCHNET_NAMES, exclude=".lin2.")
    backbone.load_state_dict(weights | {"embedding.weight": _pad_embedding(model.embedding)})

    mean, std = (0, 1) if model.mean is None or model.std is None else (model.mean, model.std)
    scale = 1 if model.scale is None else model.scale
    output_layer = _build_linear(model.lin2.weight * std * scale, (model.lin2.bias * std + mean) * scale)
    return ImportedModel(backbone, output_layer, config)


def import_dimenetpp(model: Any) -> ImportedModel:
    """Import a `torch_geometric.nn.DimeNetPlusPlus`. The last layers of its output blocks are concatenated."""
    from torch_geometric.nn import models

    _require_class(model, models.DimeNetPlusPlus)
    interactions = model.interaction_blocks
    outputs = model.output_blocks
    test_input = torch.linspace(-3, 3, 7)
    _require_settings(
        model,
        {
            "num_blocks of 1 or more": len(interactions) > 0,
            "envelope_exponent=5": model.rbf.envelope.p == 5 + 1,
            "num_before_skip=1": all(len(block.layers_before_skip) == 1 for block in interactions),
            "num_after_skip=2": all(len(block.layers_after_skip) == 2 for block in interactions),
            "num_output_layers=3": len(outputs[0].lins) == 3,
            "act='swish'": torch.allclose(model.emb.act(test_input), nn.functional.silu(test_input)),
        },
    )
    config = DimeNetPPConfig(
        features=model.emb.lin.out_features,
        blocks=len(interactions),
        interaction_features=interactions[0].lin_down.out_features,
        basis_features=interactions[0].lin_rbf1.out_features,
        output_features=outputs[0].lin_up.out_features,
        spherical=model.sbf.num_spherical,
        radial=model.sbf.num_radial,
        cutoff=model.cutoff,
    )
    backbone = DimeNetPP(config)
    target, source, distance = model.emb.lin.weight.chunk(3, dim=1)
    weights = {
        "frequencies": model.rbf.freq,
        "embedding.elements.weight": _pad_embedding(model.emb.emb),
        "embedding.radial.weight": model.emb.lin_rbf.weight,
        "embedding.radial.bias": model.emb.lin_rbf.bias,
        "embedding.target.weight": target,
        "embedding.source.weight": source,
        "embedding.distance.weight": distance,
        "embedding.distance.bias": model.emb.lin.bias,
        **_rename_parameters(interactions, DIMENETPP_INTERACTION_NAMES, prefix="interactions"),
        **_rename_parameters(outputs, DIMENETPP_OUTPUT_NAMES, prefix="outputs", exclude=".lin."),
    }
    backbone.load_state_dict(weights)
    return ImportedModel(backbone, _build_linear(torch.cat([block.lin.weight for block in outputs], dim=1)), config)


def _require_class(model: object, expected: type) -> None:
    if not isinstance(model, expected):
        raise PseudosigError(
            f"Got a {type(model).__name__}, not PyTorch Geometric's {expected.__name__}. "
            "Construct that model, load its weights into it, and pass the model."
        )


def _require_settings(model: object, settings: Mapping[str, bool]) -> None:
    if unsatisfied := [setting for setting, is_satisfied in settings.items() if not is_satisfied]:
        raise PseudosigError(
            f"Cannot import this {type(model).__name__}: the built-in backbone needs {'; '.join(unsatisfied)}. "
            "To use the model unchanged, wrap it in pseudosig_pyg.PyGBackbone."
        )


def _rename_parameters(
    module: nn.Module, names: Mapping[str, str], prefix: str = "", exclude: str | None = None
) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for name, parameter in module.named_parameters(prefix):
        name = f".{name}"
        for pyg_name, pseudosig_name in names.items():
            name = name.replace(f".{pyg_name}.", f".{pseudosig_name}.")
        if exclude is None or exclude not in name:
            weights[name[1:]] = parameter
    return weights


def _pad_embedding(embedding: nn.Embedding) -> Tensor:
    return nn.functional.pad(embedding.weight, (0, 0, 0, ELEMENT_EMBEDDING_SIZE - embedding.num_embeddings))


def _build_linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias=bias is not None)
    layer.load_state_dict({"weight": weight} if bias is None else {"weight": weight, "bias": bias})
    return layer
