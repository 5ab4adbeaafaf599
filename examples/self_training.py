"""Standard self-training: the poster's algorithm."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from pseudosig_cli.array_types import FloatArray, IndexArray
from pseudosig_cli.config.choices import Criterion
from pseudosig_cli.selection.bayesian_linear import LabeledData, Posterior
from pseudosig_cli.selection.criteria import CRITERIA, CriterionConfig, SelectionProblem


class SelfTrainingRound(NamedTuple):
    indices: IndexArray  # into the pool, of the samples added to D in this round
    labels: FloatArray  # their pseudo-labels
    posterior: Posterior  # the working model, refitted with them


def run_self_training(
    criterion: Criterion,
    labeled: LabeledData,
    pool: FloatArray,
    config: CriterionConfig,
    *,
    batch_size: int = 1,
    seed: int = 0,
) -> Iterator[SelfTrainingRound]:
    """Move the pool into D, `batch_size` samples per round, until it is empty."""
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, not {batch_size}")
    rng = np.random.default_rng(seed)
    shuffled = rng.permutation(len(pool))
    data = labeled
    remaining = np.arange(len(pool))
    posterior = data.fit_posterior(config.models[-1])

    while len(remaining):
        labels = posterior.predict(pool)
        random_indices = shuffled[: len(pool) - len(remaining)]
        get_iid_data = partial(labeled.add_samples, pool[random_indices], labels[random_indices])
        result = CRITERIA[criterion](
            SelectionProblem(data, get_iid_data, pool[remaining], labels[remaining], batch_size, config, rng)
        )

        indices = remaining[result.indices]
        remaining = np.delete(remaining, result.indices)
        data = data.add_samples(pool[indices], labels[indices])
        posterior = data.fit_posterior(config.models[-1])
        yield SelfTrainingRound(indices, labels[indices], posterior)
