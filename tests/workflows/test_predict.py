"""The `pseudolabel` and `evaluate` commands."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import spearmanr

from pseudosig_cli import api
from pseudosig_cli.config.choices import CRITERION_NAMES
from pseudosig_cli.data import cache
from pseudosig_cli.data.io import sources
from pseudosig_cli.workflows import select


def read_columns(path):
    with Path(path).open(newline="") as file:
        rows = list(csv.DictReader(file))
    return {name: [row[name] for row in rows] for name in rows[0]}


def parse_floats(table, *names):
    return np.array([table[name] for name in names], float)


@pytest.mark.parametrize("recipe", ["paper", "auto"])
def test_pseudolabel_preserves_order_and_matches_evaluate(recipe, cli, get_trained_run, sample, monkeypatch):
    monkeypatch.setattr("pseudosig_cli.workflows.predict.CHUNK_SIZE", 7)
    cli("pseudolabel", get_trained_run(recipe), sample.other, "-o", "out.csv")
    table = read_columns("out.csv")
    molecules = sources.load_molecules(sample.other)
    assert list(table)[:8] == ["id", "homo", "std", "lower", "upper", "epistemic", "aleatoric", "weight"]
    assert table["id"] == list(molecules.ids)

    labels = molecules.labels["homo"].values
    (value, std, lower, upper) = parse_floats(table, "homo", "std", "lower", "upper")
    error = np.abs(value - labels)
    expected = {"target": "homo", "unit": "eV", "n": 60, "mae": error.mean(), "rmse": np.sqrt((error**2).mean())}
    expected |= {"spearman": spearmanr(std, error)[0], "coverage90": np.mean((lower <= labels) & (labels <= upper))}
    scores = json.loads(cli("evaluate", get_trained_run(recipe), sample.other, "--json").stdout)
    assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("name", ["out.extxyz", "out.h5"])
def test_pseudolabel_output_round_trips_through_prepare(name, cli, get_trained_run, sample):
    for output in (name, "out.csv"):
        cli("pseudolabel", get_trained_run("paper"), sample.other, "-o", output)
    cli("prepare", name, "--label", "homo", "-o", "named.h5")
    label = sources.load_molecules("named.h5").labels["homo"]
    assert label.unit == "eV"
    np.testing.assert_allclose(label.values, parse_floats(read_columns("out.csv"), "homo")[0])


def test_unseen_element_gives_empty_prediction_and_note(cli, get_trained_run):
    Path("in.xyz").write_text("2\nid=000123\nH 0 0 0\nCl 0 0 1.28\n2\nid=b\nH 0 0 0\nH 0 0 0.74\n")
    assert "element Cl" in cli("pseudolabel", get_trained_run("auto"), "in.xyz", "-o", "out.csv").stderr
    table = read_columns("out.csv")
    assert (table["id"], table["homo"][0], table["note"]) == (
        ["000123", "b"],
        "",
        ["training never saw element Cl", ""],
    )
    assert float(table["std"][1]) > 0


def test_evaluate_works_after_run_is_moved_and_data_deleted(cli, make_options, sample):
    shutil.copy(sample.labeled, "data.h5")
    cli("train", *make_options("paper", labeled="data.h5", test=0.2), "-o", "run")
    original = cli("evaluate", "run", "--json")
    assert "test split" in original.stderr
    Path("data.h5").unlink()
    Path("run").rename("moved run")
    Path("moved run/checkpoint.safetensors").unlink()
    assert cli("evaluate", "moved run", "--json").stdout == original.stdout
    description = json.loads(cli("info", "moved run", "--json").stdout)
    assert (description["finished"], description["labels"]) == (True, {"train": 86, "valid": 10, "test": 24})


@pytest.mark.parametrize("criterion", CRITERION_NAMES)
def test_select_writes_top_molecules_with_scores(criterion, cli, get_trained_run, sample):
    cli("pseudolabel", get_trained_run("auto"), sample.other, "-o", "all.csv")
    cli("pseudolabel", get_trained_run("auto"), sample.other, "-o", "top.csv", "--select", criterion, "--top", 9)
    all_rows = read_columns("all.csv")
    top = read_columns("top.csv")
    assert len(set(top["id"])) == 9
    assert top["homo"] == [all_rows["homo"][all_rows["id"].index(name)] for name in top["id"]]
    assert np.isfinite(parse_floats(top, "score")).all()


@pytest.mark.parametrize(("recipe", "network_only"), [("auto", False), ("auto", True), ("paper", False)])
def test_suggest_selects_one_copy_of_each_repeated_molecule(recipe, network_only, get_trained_run, sample, tmp_path):
    molecules = cache.read(sample.other).take(np.repeat(np.arange(4), 5))
    cache.write(tmp_path / "pool.h5", molecules)
    output = tmp_path / "next.xyz"
    api.pseudolabel(get_trained_run(recipe), tmp_path / "pool.h5", output, suggest=4, network_only=network_only)
    assert set(sources.load_molecules(output).ids) == set(molecules.ids)


def test_suggest_fills_large_batch_from_disjoint_groups(get_trained_run, sample, tmp_path, monkeypatch):
    monkeypatch.setattr(select, "MAX_GROUP_SIZE", 8)
    monkeypatch.setattr(select, "MAX_GROUP_SELECTION_COUNT", 4)
    api.pseudolabel(get_trained_run("auto"), sample.other, tmp_path / "next.xyz", suggest=11, network_only=True)
    assert len(set(sources.load_molecules(tmp_path / "next.xyz").ids)) == 11


def test_suggest_writes_unlabeled_molecules_as_xyz(cli, get_trained_run, sample):
    cli("prepare", sample.labeled, sample.other, "-o", "both.h5")
    cli("pseudolabel", get_trained_run("paper"), "both.h5", "-o", "next.xyz", "--suggest", 30)
    suggested = set(sources.load_molecules("next.xyz").ids)
    assert len(suggested) == 30
    assert suggested <= {
        *sources.load_molecules(sample.other).ids,
        *sources.load_molecules(get_trained_run("paper") / "test.h5").ids,
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "out.txt"], ".csv"),
        (["-o", "kept.csv"], "--overwrite"),
        (["-o", "out.csv", "--select", "ppp"], "--top"),
        (["-o", "out.csv", "--select", "best", "--top", 3], "Unknown criterion"),
        (["-o", "out.csv", "--suggest", 0], "at least one"),
    ],
)
def test_invalid_request_writes_nothing(arguments, message, cli, get_trained_run, sample):
    Path("kept.csv").write_text("user content")
    assert message in cli("pseudolabel", get_trained_run("paper"), sample.other, *arguments, code=1).stderr
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("kept.csv", "user content")]


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("model.safetensors", lambda data: data[:-100], "damaged"),
        ("model.safetensors", lambda data: b"\x80\x04K\x01.", "damaged"),  # a pickle
        ("config.json", lambda data: data[:50], "damaged"),
        ("config.json", lambda data: data.replace(b'"features": 32', b'"features": 64'), "does not fit"),
        ("config.json", lambda data: data.replace(b'"format_version": ', b'"format_version": 9'), "Upgrade"),
    ],
)
def test_corrupt_or_newer_run_is_refused(name, corrupt, message, cli, get_trained_run):
    path = Path(shutil.copytree(get_trained_run("paper"), "run"), name)
    path.write_bytes(corrupt(path.read_bytes()))
    assert message in cli("evaluate", "run", code=1).stderr


def test_pseudolabel_accepts_mixed_levels_of_theory(cli, get_trained_run, shared):
    cli("pseudolabel", get_trained_run("paper"), shared / "samples/gaussian", "-o", "out.csv")
    assert np.isfinite(parse_floats(read_columns("out.csv"), "homo")).sum() == 3
