"""The tables' configs are valid, and their runs are trained, scored and aggregated correctly."""

import sys
from pathlib import Path

import pytest

from benchmarks.results_file import add_result, read_results
from benchmarks.tables import __main__ as command
from benchmarks.tables.experiments import RESULTS_FILE, list_tables, load_experiments
from benchmarks.tables.run_group import RunGroup
from benchmarks.tables.scoring import run_experiment
from benchmarks.tables.training import train_experiment
from pseudosig_cli import api
from pseudosig_cli.config.choices import PAPER_VARIANTS
from pseudosig_cli.config.resolution import resolve_config
from pseudosig_cli.storage.run_directory import MODEL_FILE

SMALL_SETTINGS = {
    "backbone_options": {"features": 32, "layers": 1},
    "labeled": "qm9-sample",
    "label_fraction": 0.02,
    "test": 0.01,
}


def build_group(*maes):
    scores = [{"test": {"network": {"mae": mae}}} for mae in maes]
    return RunGroup([{"asked": {"seed": seed}, "scores": item} for seed, item in enumerate(scores)])


def test_experiments_are_valid_and_cover_all_results():
    experiments = {experiment.name: experiment for table in list_tables() for experiment in load_experiments(table)}
    for experiment in experiments.values():
        resolve_config(experiment.build_settings(Path()))
    for name, result in read_results(RESULTS_FILE).items():
        assert result["asked"] == experiments[name].parameters


@pytest.mark.parametrize("table", ["safeguards", "table3", "table5"])
def test_compared_variants_have_equal_step_counts(table):
    step_counts = {}
    for experiment in load_experiments(table):
        group = tuple(experiment[key] for key in ("backbone", "label_fraction", "unlabeled"))
        step_counts.setdefault(group, set()).add(resolve_config(experiment.build_settings(Path())).schedule.step_count)
    assert {len(counts) for counts in step_counts.values()} == {1}


def test_run_group_aggregates_over_seeds():
    three_seeds = build_group(0.050, 0.052, 0.054)
    cells = [group.format_mae() for group in (three_seeds, build_group(0.05), build_group())]
    assert cells == ["52.0 ± 2.0", "50.0", ""]
    assert build_group(0.053, 0.056).format_difference(three_seeds) == "**+3.5 (0.5)**"
    assert build_group(0.053, 0.051).format_difference(build_group(0.050, 0.052)) == "+1.0 (2.0)"


def test_pc9_experiment_scores_match_evaluate(shared, tmp_path):
    api.prepare(shared / "samples/pc9_raw", tmp_path / "pc9.h5")
    overrides = SMALL_SETTINGS | {"first_epochs": 2, "episodes": 1, "episode_epochs": 0.1, "device": "cpu"}
    result = run_experiment(load_experiments("table2")[0].replace(**overrides), tmp_path, tmp_path, "cpu")
    (run,) = tmp_path.glob("paper-*")
    assert result["scores"]["pc9"]["network"]["mae"] == api.evaluate(run, tmp_path / "pc9.h5")["mae"]
    assert result["scores"]["test"]["network"]["mae"] == api.evaluate(run)["mae"]


@pytest.mark.parametrize("variant", ["full", *PAPER_VARIANTS])
def test_branched_run_equals_independent_run(variant, tmp_path):
    experiment = load_experiments("table5")[0].replace(**SMALL_SETTINGS, arm=variant, steps={"labels": 4, "episode": 2})
    branched = train_experiment(experiment, tmp_path, tmp_path, "cpu")
    independent = api.train(tmp_path / "independent", device="cpu", **experiment.build_settings(tmp_path))
    assert (branched / MODEL_FILE).read_bytes() == (independent / MODEL_FILE).read_bytes()


def test_command_trains_only_missing_runs(tmp_path, monkeypatch, capsys):
    finished, missing = (item.replace(**SMALL_SETTINGS, steps={"labels": 3}) for item in load_experiments("table3")[:2])
    path = tmp_path / "results.json"
    add_result(path, finished.name, {"asked": "unchanged"})
    monkeypatch.setattr(command, "load_experiments", lambda _: [finished, missing, missing.replace(unlabeled="no.h5")])
    monkeypatch.setattr(sys, "argv", ["", "table3", "--runs", str(tmp_path / "runs"), "--results", str(path)])
    assert command.main() == 0
    results = read_results(path)
    assert results.keys() == {finished.name, missing.name}
    assert results[finished.name] == {"asked": "unchanged"} and results[missing.name]["steps"] == {"labels": 3}
    assert "has no no.h5" in capsys.readouterr().out
