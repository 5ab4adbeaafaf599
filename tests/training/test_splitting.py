"""The QM9 split, and the refusal of implausible labels."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pseudosig_cli import api
from pseudosig_cli.config.resolution import resolve_config
from pseudosig_cli.data import cache
from pseudosig_cli.data.io import sources
from pseudosig_cli.training.splitting import load_split


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({"recipe": "paper"}, (110_000, 10_000, 0)),
        ({"recipe": "paper", "label_fraction": 0.01}, (1_100, 10_000, 108_900)),
        ({"recipe": "supervised", "label_fraction": 0.1}, (9_900, 1_100, 99_000)),
    ],
)
def test_load_split_matches_table_1(settings, sizes):
    split, test = load_split(resolve_config(settings))
    ids = sources.load_molecules("qm9").ids[np.random.RandomState(42).permutation(130_831)]
    assert (len(split.train), len(split.valid), len(split.pool)) == pytest.approx(sizes, abs=3)
    assert set(test.ids) == set(ids[120_000:])
    assert set(split.molecules.ids[split.pool]) == set(ids[110_000 - sizes[2] : 110_000])
    assert np.isnan(split.labels[split.pool]).all()


def write_mistyped_labels(source, path, ids, factor):
    molecules = sources.load_molecules(source)
    label = molecules.labels["homo"]
    values = np.where(np.isin(molecules.ids, ids), factor * label.values, label.values)
    cache.write(Path(path), replace(molecules, labels={"homo": replace(label, values=values)}))


@pytest.mark.parametrize(("key", "factor"), [("labeled", 10_000), ("labeled", 10), ("valid", 10)])
def test_train_refuses_implausible_label(key, factor, cli, make_options, sample):
    source = sample.labeled if key == "labeled" else sample.other
    molecules = sources.load_molecules(source)
    write_mistyped_labels(source, "typo.h5", molecules.ids[7], factor)
    error = " ".join(cli("train", *make_options("paper", **{key: "typo.h5"}), code=1).stderr.split())
    value = factor * molecules.labels["homo"].values[7]
    assert f"typo.h5: homo is implausible for {molecules.ids[7]} ({value:.6g})," in error
    assert "allow_outliers=true" in error
    assert not Path("runs").exists()


def test_allow_outliers_permits_training(cli, make_options, sample):
    write_mistyped_labels(sample.labeled, "typo.h5", sources.load_molecules(sample.labeled).ids[7], 10)
    cli("train", *make_options("supervised", labeled="typo.h5", allow_outliers=True), "-o", "run")
    assert api.info("run")["finished"]


def test_outlier_check_ignores_hidden_pool_and_test_labels(make_settings, sample, tmp_path):
    settings = make_settings("paper", test=0.2, label_fraction=0.5)
    expected, test = load_split(resolve_config(settings))
    hidden_id = np.intersect1d(expected.molecules.ids[expected.pool], sources.load_molecules(sample.labeled).ids)[0]
    write_mistyped_labels(sample.labeled, tmp_path / "labeled.h5", [hidden_id, test.ids[0]], 10_000)
    write_mistyped_labels(sample.pool, tmp_path / "pool.h5", sources.load_molecules(sample.pool).ids[0], 10_000)
    paths = {"labeled": str(tmp_path / "labeled.h5"), "unlabeled": str(tmp_path / "pool.h5")}
    split, test = load_split(resolve_config(settings | paths))
    np.testing.assert_array_equal(split.labels, expected.labels)
    assert test.labels["homo"].values[0] < -10_000
