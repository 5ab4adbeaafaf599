"""What a time limit turns off, with simulated speeds."""

import math

import numpy as np
import pytest

from pseudosig_cli.config.resolution import resolve_config
from pseudosig_cli.proxy.distributed import compute_proxy_labels
from pseudosig_cli.training import budget, proxy_data
from pseudosig_cli.training.planner import ThroughputEstimate
from pseudosig_cli.training.splitting import load_split

TIME_LIMIT = 1000


@pytest.fixture
def get_disabled_keys(make_settings, monkeypatch):
    """`xtb_fraction` is the part of the time limit that one GFN2 calculation of each labeled molecule takes."""
    config = resolve_config(make_settings("auto", time_limit=TIME_LIMIT, first_epochs=100, episode_epochs=10))
    config = config.model_copy(update={"pretraining_epochs": 100})
    split, _ = load_split(config)
    seconds = budget.estimate_xtb_seconds(split.molecules.sizes[: len(split.graph_hashes)]).sum()
    monkeypatch.setattr(budget, "get_core_count", lambda: 1)
    monkeypatch.setattr(budget, "compute_uncached_fraction", lambda *_: 1)

    def get_keys(xtb_fraction=1e-4, seconds_per_step=1e-3, explicit=()):
        monkeypatch.setattr(budget, "measure_xtb_slowdown", lambda *_: xtb_fraction * TIME_LIMIT / seconds)
        throughput = ThroughputEstimate(seconds_per_step, 1e-5)
        return set(budget.get_budget_defaults(config, dict.fromkeys(explicit), split, throughput, 0))

    return get_keys


@pytest.mark.parametrize(
    ("xtb_fraction", "expected"),
    [(0.01, set()), (0.25, {"full_correction"}), (0.55, {"full_correction", "solvation"}), (2, {"proxy"})],
)
def test_slow_xtb_drops_methods_in_order(xtb_fraction, expected, get_disabled_keys):
    assert get_disabled_keys(xtb_fraction) == expected


def test_slow_network_drops_stages_except_explicit_ones(get_disabled_keys):
    stages = {"warm_epochs", "episodes", "teachers"}
    assert get_disabled_keys(seconds_per_step=100) == stages
    assert get_disabled_keys(seconds_per_step=100, explicit=["teachers"]) == stages - {"teachers"}


def test_deadline_cuts_auxiliary_methods_before_gfn2(make_settings, monkeypatch):
    config = resolve_config(make_settings("auto", time_limit=TIME_LIMIT, unlabeled=None, label_fraction=None))
    split, _ = load_split(config)

    def stop_auxiliary_methods(name, molecules, indices, auxiliary_mask, solvation_mask, min_count, deadline):
        count = max(min_count, 30) if auxiliary_mask.any() and deadline < math.inf else len(indices)
        return compute_proxy_labels(name, molecules, indices[:count], auxiliary_mask, solvation_mask)

    monkeypatch.setattr(proxy_data, "compute_proxy_labels", stop_auxiliary_methods)
    timed = proxy_data.compute_proxy_data(config, split, None)
    assert timed.labels.valid_mask.all()
    assert np.isfinite(timed.labels.molecules).all(1).sum() == timed.auxiliary_count == 30
    repeated = proxy_data.compute_proxy_data(config, split, timed.attempted_count, timed.auxiliary_count)
    np.testing.assert_array_equal(repeated.labels.molecules, timed.labels.molecules)
