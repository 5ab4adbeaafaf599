import numpy as np
import pytest

from pseudosig_cli.inference.baselines import compute_baseline_errors

FOLDS = np.split(np.arange(200), 5)


def test_each_baseline_finds_its_own_signal():
    rng = np.random.default_rng(0)
    features = {"xtb_levels": rng.normal(size=(200, 5)), "graph": rng.normal(size=(200, 8)) @ rng.normal(size=(8, 300))}
    features["xtb_energy"] = np.full((200, 1), np.nan)
    noise = 0.1 * rng.normal(size=200)
    for name, block in (("linear_xtb", "xtb_levels"), ("fingerprint_ridge", "graph")):
        errors = compute_baseline_errors(features, features[block][:, 0] + noise, FOLDS)
        assert errors.pop(name) == pytest.approx(np.abs(noise).mean(), rel=0.1)
        assert len(errors) == 2
        assert min(errors.values()) > 0.6


def test_baselines_do_not_see_held_out_labels():
    rng = np.random.default_rng(0)
    targets = rng.normal(size=200)
    errors = compute_baseline_errors({"graph": rng.normal(size=(200, 500))}, targets, FOLDS)
    expected = np.mean([np.abs(targets[fold] - np.median(np.delete(targets, fold))) for fold in FOLDS])
    assert errors["constant"] == pytest.approx(expected)
    assert errors["fingerprint_ridge"] > 0.95 * expected
