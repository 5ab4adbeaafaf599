"""SchNetPack's representations, under the two-layer readout that its `Atomwise` builds."""

import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from typing import Any

from torch import Tensor, nn

from benchmarks.peers.batches import Batch, sum_over_atoms

REPRESENTATIONS = {"schnet": "SchNet", "painn": "PaiNN"}


class Network(nn.Module):
    def __init__(self, backbone: str, options: Mapping[str, Any]) -> None:
        super().__init__()
        layers = import_module("schnetpack.nn")
        self.keys = import_module("schnetpack.properties")
        representation = getattr(import_module(f"schnetpack.representation.{backbone}"), REPRESENTATIONS[backbone])
        self.representation = representation(
            n_atom_basis=options["features"],
            n_interactions=options["layers"],
            radial_basis=layers.GaussianRBF(options["gaussians"], options["cutoff"]),
            cutoff_fn=layers.CosineCutoff(options["cutoff"]),
        )
        self.readout = layers.build_mlp(options["features"], 1)

    def forward(self, batch: Batch) -> Tensor:
        keys = self.keys
        source, target = batch["edge_index"]
        inputs = {keys.Z: batch["numbers"], keys.Rij: batch["vectors"], keys.idx_i: target, keys.idx_j: source}
        return sum_over_atoms(self.readout(self.representation(inputs)["scalar_representation"]), batch)


def build_network(backbone: str, options: Mapping[str, Any]) -> nn.Module:
    # Registered without running their __init__, which imports Lightning and Hydra; the networks use neither.
    for package in ("schnetpack", "schnetpack.representation"):
        if package not in sys.modules and (spec := find_spec(package)):
            sys.modules[package] = module_from_spec(spec)
    return Network(backbone, options)
