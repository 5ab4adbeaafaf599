"""Pooling of atom features into molecule channels."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pseudosig_cli.backbone import Graph, ops

# The layout of the channels. Stored weights depend on it, so pretraining assigns its targets to these.
MEAN_CHANNEL_COUNT = 12
SUM_CHANNEL_COUNT = 4
ATOM_OUTPUT_COUNT = 25
DIPOLE_CHANNEL = MEAN_CHANNEL_COUNT
FIRST_SUM_CHANNEL = MEAN_CHANNEL_COUNT + 1

POOLED_FEATURE_NAMES = ("mean", "sum", "homo", "lumo")
TYPICAL_ATOM_COUNT = 16.0  # keeps sums near unit scale


@dataclass(frozen=True)
class ReadoutOutput:
    """Molecule rows end with one for the padding."""

    channels: Tensor  # [molecules, channels]
    hidden: Tensor  # [atoms, width]
    attention_weights: Tensor | None = None  # [atoms, MEAN_CHANNEL_COUNT], summing to 1 over each molecule
    atom_outputs: Tensor | None = None  # [atoms, ATOM_OUTPUT_COUNT]


def sum_over_atoms(graph: Graph, values: Tensor) -> Tensor:
    """[atoms, columns] → [molecules and padding, columns]."""
    return values.new_zeros(len(graph.charge), values.shape[1]).index_add(0, graph.molecule, values)


def pool_atom_features(graph: Graph, readout: ReadoutOutput, features: Tensor) -> Tensor:
    """Return `features` pooled in each way of POOLED_FEATURE_NAMES, side by side. `readout` is a ChannelReadout's."""
    assert readout.attention_weights is not None
    sums = sum_over_atoms(graph, features)
    by_orbital = [sum_over_atoms(graph, features * readout.attention_weights[:, index, None]) for index in (0, 1)]
    return torch.cat([sums / graph.offsets.diff()[:, None], sums, *by_orbital], 1)[:-1]


class SumReadout(nn.Module):
    """The paper's readout: the sum of the atom features."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.channel_count = width
        self.hidden_width = width

    def forward(self, graph: Graph, features: Tensor) -> ReadoutOutput:
        return ReadoutOutput(sum_over_atoms(graph, features), features)


class ChannelReadout(nn.Module):
    """Attention-weighted means for intensive targets, the norm of a dipole, and sums for extensive targets."""

    channel_count = MEAN_CHANNEL_COUNT + 1 + SUM_CHANNEL_COUNT
    output_sizes = (MEAN_CHANNEL_COUNT, MEAN_CHANNEL_COUNT, 1, SUM_CHANNEL_COUNT, ATOM_OUTPUT_COUNT)

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden_width = min(2 * width, 256)
        self.hidden = nn.Sequential(nn.LayerNorm(width), ops.Linear(width, self.hidden_width), nn.SiLU())
        self.output = ops.Linear(self.hidden_width, sum(self.output_sizes))
        self.bias = nn.Parameter(torch.zeros(self.channel_count))

    def forward(self, graph: Graph, features: Tensor) -> ReadoutOutput:
        hidden = self.hidden(features)
        logits, values, charges, terms, atom_outputs = self.output(hidden).split(self.output_sizes, dim=1)
        weights = logits.clamp(-30, 30).exp()
        positions = graph.positions.to(hidden.dtype)
        columns = [weights, weights * values, terms, charges, charges * positions, positions]
        sums = sum_over_atoms(graph, torch.cat(columns, 1)).split([column.shape[1] for column in columns], 1)
        weight_sums, weighted_sums, term_sums, charge_sum, moment, position_sum = sums
        # Relative to the centroid, the dipole is translation-invariant for any net charge.
        dipole = moment - charge_sum * position_sum / graph.offsets.diff()[:, None]
        dipole_norm = (dipole.square().sum(1, keepdim=True) + 1e-4).sqrt()
        channels = torch.cat([weighted_sums / weight_sums, dipole_norm, term_sums / TYPICAL_ATOM_COUNT], 1) + self.bias
        return ReadoutOutput(channels, hidden, weights / weight_sums.index_select(0, graph.molecule), atom_outputs)
