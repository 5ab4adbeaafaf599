import numpy as np
import pytest

from pseudosig_cli.data import splits
from pseudosig_cli.events import register_listener


@pytest.mark.parametrize("seed", range(20))
def test_partitions_share_no_bond_graph(seed):
    rng = np.random.default_rng(seed)
    hashes = rng.zipf(1.3, 400).astype(np.uint64)
    indices = np.arange(400)
    for partitions in (
        splits.split_holdout(indices, hashes, 40, seed, "test"),
        splits.split_folds(indices, hashes, 5, seed),
    ):
        assert sorted(np.concatenate(partitions)) == list(indices)
        assert all(map(len, partitions))
        assert sum(len(set(hashes[partition])) for partition in partitions) == len(set(hashes))


def test_single_graph_is_split_by_row_with_message():
    events = []
    with register_listener(events.append):
        remaining, held_out = splits.split_holdout(np.arange(50), np.zeros(50, np.uint64), 5, 0, "validation")
    assert (len(remaining), len(held_out)) == (45, 5)
    assert "by row" in events[0].text
