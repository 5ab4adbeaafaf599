"""The defaults that depend on the size of the data."""

import math
from itertools import pairwise

import numpy as np
import pytest

from pseudosig_cli.config.recipes import FULL_DATA_MIN_LABELS, DataSize, get_recipe_defaults


def is_close(first, second, absolute_tolerance):
    if not all(isinstance(value, int | float) for value in (first, second)):
        return first == second
    return math.isclose(first, second, rel_tol=0.05, abs_tol=absolute_tolerance)


@pytest.mark.parametrize("pool_size", [0, 1000, 100_000])
def test_auto_defaults_jump_only_at_full_data_threshold(pool_size):
    label_counts = np.unique(np.geomspace(100, 200_000, 1500).astype(int)).tolist()  # at most 1% apart
    defaults = [get_recipe_defaults({}, DataSize(count, pool_size, 18)) for count in label_counts]
    jumps = [
        (key, smaller < FULL_DATA_MIN_LABELS <= larger)
        for (smaller, first), (larger, second) in pairwise(zip(label_counts, defaults, strict=True))
        for key in first.keys() | second.keys()
        if not is_close(first.get(key), second.get(key), 0.01 * (key == "frozen_share"))
    ]
    assert sorted(jumps) == [("correction", True), ("teachers", True)]
