"""Training, validation and test splits that keep each bond graph in one partition."""

import numpy as np

from pseudosig_cli.array_types import IndexArray
from pseudosig_cli.data.graph_hash import HashArray
from pseudosig_cli.events import MessageEvent, emit_event

MIN_GRAPH_COUNT = 10


def get_qm9_split() -> tuple[IndexArray, IndexArray, IndexArray]:
    """Return the paper's training, validation and test indices."""
    train, valid, test = np.split(np.random.RandomState(42).permutation(130_831), [110_000, 120_000])
    return train, valid, test


def shuffle_groups(
    indices: IndexArray, graph_hashes: HashArray, seed: int, split_name: str, max_group_size: int
) -> tuple[IndexArray, IndexArray]:
    """Return `indices` shuffled by bond graph, and the position at which each element's group starts.

    `split_name` is part of the seed. With fewer than MIN_GRAPH_COUNT graphs, or too few molecules in groups
    of at most `max_group_size`, each molecule is its own group.
    """
    rng = np.random.default_rng([seed, *split_name.encode()])
    _, group_indices, group_sizes = np.unique(graph_hashes[indices], return_inverse=True, return_counts=True)
    is_oversized = group_sizes > max_group_size
    if len(group_sizes) < min(MIN_GRAPH_COUNT, len(indices)) or group_sizes[~is_oversized].sum() < max_group_size:
        emit_event(
            MessageEvent(
                f"The {len(indices):,} molecules have only {len(group_sizes):,} bond graph(s), so the {split_name} "
                "split is by row: its errors apply to other geometries of these molecules, not to new molecules."
            )
        )
        return rng.permutation(indices), np.arange(len(indices))
    group_ranks = rng.permutation(len(group_sizes)) + len(group_sizes) * is_oversized  # oversized groups go last
    rank = group_ranks[group_indices]
    order = np.argsort(rank, kind="stable")
    return indices[order], np.searchsorted(rank[order], rank[order])


def split_holdout(
    indices: IndexArray, graph_hashes: HashArray, count: int, seed: int, split_name: str
) -> tuple[IndexArray, IndexArray]:
    """Return the remaining indices and about `count` held-out ones."""
    order, group_starts = shuffle_groups(indices, graph_hashes, seed, split_name, max(count, len(indices) // 5))
    return order[group_starts >= count], order[group_starts < count]


def split_folds(indices: IndexArray, graph_hashes: HashArray, count: int, seed: int) -> list[IndexArray]:
    """Return `count` cross-validation folds of nearly equal size."""
    order, group_starts = shuffle_groups(indices, graph_hashes, seed, "cross-validation", max(1, len(indices) // count))
    fold_indices = np.unique(group_starts * count // len(indices), return_inverse=True)[1]
    if fold_indices.max() + 1 < count:  # a large group left a fold empty
        fold_indices = np.unique(group_starts, return_inverse=True)[1] % count
    return [order[fold_indices == fold] for fold in range(count)]
