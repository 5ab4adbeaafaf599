"""Which molecules get proxy labels within the time limit, and which of those the encoder is pretrained on."""

import math
import time
from dataclasses import dataclass

import numpy as np

from pseudosig_cli.array_types import BoolArray, IndexArray
from pseudosig_cli.config.schedule import MAX_KERNEL_SIZE, MAX_REFERENCE_SIZE
from pseudosig_cli.config.schema import RunConfig
from pseudosig_cli.data import splits
from pseudosig_cli.data.graph_hash import compute_graph_hashes
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.events import MessageEvent, emit_event
from pseudosig_cli.proxy.distributed import compute_proxy_labels
from pseudosig_cli.proxy.labels import ProxyLabels
from pseudosig_cli.training.splitting import MIN_HOLDOUT_SIZE, DataSplit

# Of the time limit. The kernel model's molecules come first, and may take the larger fraction.
MAX_LABELED_TIME_FRACTION = 0.7
MAX_PROXY_TIME_FRACTION = 0.25
MIN_PROXY_COUNT = 10  # labeled molecules that get proxy labels for any time limit
MIN_POOL_TO_LABEL_RATIO = 5  # from which pretraining from scratch needs no labeled molecule
PRETRAINING_HOLDOUT_FRACTION = 0.25  # of the labeled molecules, if the others are pretrained on
MAX_SOLVATED_POOL_SIZE = (
    10_000  # solvation doubles the cost, which a larger pool is better off spending on more molecules
)


@dataclass(frozen=True)
class ProxyData:
    labels: ProxyLabels | None  # None if the run uses none
    attempted_count: int  # the leading molecules of the split for which they were computed
    pretraining_indices: IndexArray
    auxiliary_count: int | None = None  # the labeled molecules that the auxiliary methods reached; None: all


def compute_proxy_data(
    config: RunConfig, split: DataSplit, count: int | None, auxiliary_count: int | None = None
) -> ProxyData:
    """Label the first `count` molecules of `split`, or with None as many as the time limit allows.

    The order is GFN2 and solvation on the labeled molecules, the auxiliary methods on those, and then the pool.
    """
    if config.proxy == "none" or not (config.has_pretraining or config.has_kernel_model):
        return ProxyData(None, 0, split.train[:0])
    uses_pool = config.has_pretraining or config.episodes
    indices = np.arange(len(split.molecules) if uses_pool else len(split.graph_hashes))[:count]
    start_time = time.monotonic()
    time_limit = config.time_limit if config.time_limit and count is None else math.inf
    auxiliary_mask, solvation_mask = _get_method_masks(config, split)

    def compute_labels(count: int, mask: BoolArray, min_count: int, fraction: float) -> tuple[ProxyLabels, int]:
        """Each call finds the results of the earlier ones in the cache."""
        deadline = start_time + fraction * time_limit
        return compute_proxy_labels(
            config.proxy, split.molecules, indices[:count], mask, solvation_mask, min_count, deadline
        )

    labeled_count = min(len(split.graph_hashes), MAX_KERNEL_SIZE if config.has_kernel_model else MIN_PROXY_COUNT)
    reached_count = labeled_count
    if time_limit < math.inf:
        _, reached_count = compute_labels(
            labeled_count, np.zeros_like(auxiliary_mask), MIN_PROXY_COUNT, MAX_LABELED_TIME_FRACTION
        )
        _, auxiliary_count = compute_labels(reached_count, auxiliary_mask, 0, MAX_LABELED_TIME_FRACTION)
    if auxiliary_count is not None:
        auxiliary_mask[auxiliary_count:labeled_count] = False
    total_count = len(indices) if reached_count == labeled_count else reached_count
    labels, attempted_count = compute_labels(total_count, auxiliary_mask, reached_count, MAX_PROXY_TIME_FRACTION)

    if not labels.valid_mask[split.train].any():
        raise PseudosigError(
            f"No training molecule has {config.proxy} values. Check charges and spins, or pass --proxy none."
        )
    if attempted_count < len(indices):
        text = f"xTB's share of the time was enough for {attempted_count:,} of {len(indices):,} molecules."
        emit_event(MessageEvent(text))
    if len(failed_ids := split.molecules.ids[:attempted_count][~labels.valid_mask[:attempted_count]]):
        text = f"{len(failed_ids):,} molecule(s) have no {config.proxy} values, such as {', '.join(failed_ids[:3])}"
        emit_event(MessageEvent(f"{text}; they are used without."))
    if not config.has_pretraining:
        return ProxyData(labels, attempted_count, split.train[:0], auxiliary_count)
    return ProxyData(
        labels, attempted_count, _select_pretraining_indices(config, split, labels.valid_mask), auxiliary_count
    )


def _select_pretraining_indices(config: RunConfig, split: DataSplit, has_proxy: BoolArray) -> IndexArray:
    """Leave out the labeled molecules, or without a large pool a part of them, to get out-of-sample errors."""
    indices = split.pool[has_proxy[split.pool] & config.use_pool]
    held_out_hashes = split.graph_hashes
    if len(indices) < (1 if config.init and config.proxy == "xtb" else MIN_POOL_TO_LABEL_RATIO * len(split.train)):
        candidates = split.train[:MAX_REFERENCE_SIZE]
        count = max(MIN_HOLDOUT_SIZE, round(PRETRAINING_HOLDOUT_FRACTION * len(candidates)))
        holdout = splits.split_holdout(candidates, split.graph_hashes, count, config.split_seed, "warm start")[1]
        indices = np.concatenate([split.train[has_proxy[split.train] & ~np.isin(split.train, holdout)], indices])
        held_out_hashes = split.graph_hashes[np.concatenate([holdout, split.valid])]
    # A pool often repeats the labeled molecules. If most of it does, it holds conformers, which have to stay.
    duplicate_mask = np.isin(compute_graph_hashes(split.molecules)[indices], held_out_hashes)
    return indices[~duplicate_mask] if duplicate_mask.sum() <= len(indices) / 2 else indices


def _get_method_masks(config: RunConfig, split: DataSplit) -> tuple[BoolArray, BoolArray]:
    """Return which molecules get the auxiliary methods, and which the solvation energy."""
    is_in_kernel = np.zeros(len(split.molecules), bool)
    is_in_kernel[np.concatenate([split.train[:MAX_KERNEL_SIZE], split.valid])] = config.has_kernel_model
    fraction = config.auxiliary_method_fraction * config.has_pretraining
    is_sampled = np.diff(np.ceil(np.arange(len(split.molecules) + 1) * fraction)) > 0  # evenly spaced
    has_small_pool = config.has_kernel_model and len(split.pool) <= MAX_SOLVATED_POOL_SIZE
    return is_sampled | (is_in_kernel & config.kernel_uses_auxiliary_methods), (
        is_in_kernel | has_small_pool
    ) & config.solvation
