"""The pseudo-label weights that a report describes."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.inference.trained_model import Prediction
from pseudosig_cli.storage.checkpoint import read_checkpoint
from pseudosig_cli.storage.run_directory import CHECKPOINT_FILE, RunDirectory
from pseudosig_cli.training.losses import compute_effective_sample_size


@dataclass(frozen=True)
class WeightSummary:
    values: FloatArray
    is_from_training: bool  # the last episode's, or else those that the scored molecules would get

    @property
    def relative(self) -> FloatArray:
        """Divided by their mean, as in Eq. 5."""
        return self.values / self.values.mean()

    @property
    def effective_count(self) -> int:
        return compute_effective_sample_size(self.values)

    @property
    def top_decile_fraction(self) -> float:
        """The fraction of the total weight in the largest tenth of `values`."""
        cumulative = np.r_[0, np.cumsum(np.sort(self.values)[::-1])]
        return float(np.interp(len(self.values) / 10, np.arange(len(cumulative)), cumulative) / cumulative[-1])


def summarize_weights(run: RunDirectory, prediction: Prediction) -> WeightSummary:
    weights = read_episode_weights(run)
    return WeightSummary(weights if len(weights) else prediction.weight, is_from_training=bool(len(weights)))


def read_episode_weights(run: RunDirectory) -> FloatArray:
    # A finished run does not need its checkpoint, so a missing or corrupt one is not an error.
    with suppress(OSError, PseudosigError), read_checkpoint(run / CHECKPOINT_FILE) as (arrays, _):
        is_labeled = np.isfinite(arrays.get("pseudo_labels.values", np.empty(0)))  # not every atom is
        return arrays.get("pseudo_labels.weights", np.empty(0))[is_labeled].astype(float)
    return np.empty(0)
