"""Prediction heads: from the readout to a distribution over one target, for each molecule or each atom."""

import torch
from torch import Tensor, nn

from pseudosig_cli.backbone import Graph
from pseudosig_cli.data.rows import Scope
from pseudosig_cli.nn.distributions import PointEstimate
from pseudosig_cli.nn.readout import FIRST_SUM_CHANNEL, MEAN_CHANNEL_COUNT, ReadoutOutput, sum_over_atoms

STATE_INPUT_COUNT = 3  # charge, its square, and unpaired electrons


class MoleculeHead(nn.Linear):
    """A linear layer whose outputs parameterize `distribution_type` for the standardized label."""

    scope: Scope = "molecule"

    def __init__(self, channel_count: int, pooling: str, distribution_type: type[PointEstimate]) -> None:
        # An intensive target must not grow with the molecule, so it gets no sum channel.
        channel_count = FIRST_SUM_CHANNEL if pooling == "mean" else channel_count
        super().__init__(channel_count + STATE_INPUT_COUNT, distribution_type.parameter_count)
        self.channel_count = channel_count
        self.pooling = pooling
        self.distribution_type = distribution_type
        if pooling == "paper":  # a sum of random features would start far from unit scale
            nn.init.zeros_(self.weight)

    def build_inputs(self, graph: Graph, readout: ReadoutOutput) -> Tensor:
        """Return [molecules, in_features]."""
        return _append_state(readout.channels[:, : self.channel_count], _encode_state(graph))[:-1]

    def pool_features(self, graph: Graph, readout: ReadoutOutput) -> Tensor:
        """Return the hidden features [molecules, width], pooled with the weights that the prediction uses."""
        if readout.attention_weights is None:
            return readout.channels[:-1]
        if self.pooling == "sum":
            return sum_over_atoms(graph, readout.hidden)[:-1]
        channel_weights = self.weight[0, :MEAN_CHANNEL_COUNT].abs() + 1e-12
        atom_weights = readout.attention_weights @ (channel_weights / channel_weights.sum())
        return sum_over_atoms(graph, readout.hidden * atom_weights[:, None])[:-1]


class AtomHead(nn.Linear):
    """As MoleculeHead, on each atom's hidden features. Its rows include the padding atoms."""

    scope: Scope = "atom"

    def __init__(self, hidden_width: int, distribution_type: type[PointEstimate]) -> None:
        super().__init__(hidden_width + STATE_INPUT_COUNT, distribution_type.parameter_count)
        self.distribution_type = distribution_type

    def build_inputs(self, graph: Graph, readout: ReadoutOutput) -> Tensor:
        return _append_state(readout.hidden, _encode_state(graph)[graph.molecule])


Head = MoleculeHead | AtomHead


def _encode_state(graph: Graph) -> Tensor:
    """Charge and spin enter at the head, for backbones that ignore them."""
    return torch.stack([graph.charge, graph.charge**2, graph.multiplicity - 1], 1)


def _append_state(features: Tensor, state: Tensor) -> Tensor:
    return torch.cat([features, state.to(features.dtype)], 1)
