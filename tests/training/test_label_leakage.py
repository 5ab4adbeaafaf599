"""Hidden, pool and test labels never influence a run, and overlap between splits is reported."""

from dataclasses import replace

import numpy as np
import pytest

from pseudosig_cli import api
from pseudosig_cli.config.resolution import resolve_config
from pseudosig_cli.data import cache
from pseudosig_cli.data.graph_hash import compute_graph_hashes
from pseudosig_cli.data.io import sources
from pseudosig_cli.data.molecules import concatenate_molecules
from pseudosig_cli.training.splitting import load_split


def write_randomized_labels(source, path, ids=None):
    """Write `source` to `path` with noise for every label of the molecules `ids`, or of all molecules."""
    molecules = sources.load_molecules(source)
    mask = np.isin(molecules.ids, ids) if ids is not None else True
    noise = np.random.default_rng(0).normal(size=len(molecules))
    labels = {
        name: replace(label, values=np.where(mask, noise, label.values)) for name, label in molecules.labels.items()
    }
    cache.write(path, replace(molecules, labels=labels))
    return str(path)


@pytest.mark.parametrize("recipe", ["paper", "auto"])
def test_model_is_independent_of_hidden_pool_and_test_labels(
    recipe, make_settings, sample, tmp_path, clear_encoder_cache
):
    settings = make_settings(recipe, unlabeled=str(sample.other), test=0.2, label_fraction=0.5, select="ppp")
    split, _ = load_split(resolve_config(settings))
    visible_ids = split.molecules.ids[np.concatenate([split.train, split.valid])]
    hidden_ids = np.setdiff1d(sources.load_molecules(sample.labeled).ids, visible_ids)
    assert (len(visible_ids), len(hidden_ids)) == (48, 72)

    def train_model(name, **overrides):
        clear_encoder_cache()
        return (api.train(tmp_path / name, **settings | overrides) / "model.safetensors").read_bytes()

    expected = train_model("original")
    pool = write_randomized_labels(sample.other, tmp_path / "pool.h5")
    assert (
        train_model(
            "randomized", labeled=write_randomized_labels(sample.labeled, tmp_path / "a.h5", hidden_ids), unlabeled=pool
        )
        == expected
    )
    assert (
        train_model("control", labeled=write_randomized_labels(sample.labeled, tmp_path / "b.h5", visible_ids[:1]))
        != expected
    )


def test_pool_excludes_test_molecules_unless_it_is_test_set(make_settings, sample, tmp_path):
    cache.write(
        tmp_path / "both.h5",
        concatenate_molecules([sources.load_molecules(sample.pool), sources.load_molecules(sample.other)]),
    )
    split, test = load_split(
        resolve_config(make_settings("paper", unlabeled=str(tmp_path / "both.h5"), test=str(sample.other)))
    )
    assert len(split.pool) == 200
    assert not np.isin(compute_graph_hashes(split.molecules), compute_graph_hashes(test)).any()

    split, test = load_split(
        resolve_config(make_settings("paper", unlabeled=str(sample.other), test=str(sample.other)))
    )
    assert set(split.molecules.ids[split.pool]) == set(test.ids)


def test_load_split_keeps_duplicates_together(make_settings, sample, tmp_path):
    cache.write(tmp_path / "twice.h5", concatenate_molecules([sources.load_molecules(sample.labeled)] * 2))
    split, test = load_split(resolve_config(make_settings("paper", labeled=str(tmp_path / "twice.h5"), test=0.2)))
    parts = [set(split.molecules.ids[split.train]), set(split.molecules.ids[split.valid]), set(test.ids)]
    assert sum(map(len, parts)) == 120


def test_training_overlap_is_reported(cli, make_options, sample):
    output = cli("train", *make_options("supervised", test=sample.labeled, valid=sample.labeled), "-o", "run").stderr
    assert "120 of 120 test molecules share a bond graph" in output
    assert "120 of 120 validation molecules share a bond graph" in output
    assert "120 of these 120 molecules share a bond graph" in cli("evaluate", "run", sample.labeled).stderr
    assert "share a bond graph" not in cli("evaluate", "run", sample.other).stderr


def test_other_level_of_theory_is_allowed_for_test_but_not_validation(cli, make_options, shared):
    pc9 = shared / "samples/pc9_raw"
    assert "Use one level" in cli("train", *make_options("supervised", valid=pc9), code=1).stderr
    assert "include the difference" in cli("train", *make_options("supervised", test=pc9), "-o", "run").stderr
    assert "include the difference" in cli("evaluate", "run").stderr
