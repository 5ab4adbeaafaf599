"""The accuracy suite's splits and scores."""

import importlib

import numpy as np
import pytest
from ase.build import molecule as build_molecule

from benchmarks.accuracy import atom_forest, cases, suite
from benchmarks.page.render import render_template
from benchmarks.results_file import read_results
from pseudosig_cli import api
from pseudosig_cli.data import cache
from pseudosig_cli.data.io import sources
from pseudosig_cli.data.molecules import concatenate_molecules


@pytest.mark.parametrize("name", ["embedding", "selection", "suggestion"])
def test_study_imports_resolve(name):
    assert callable(importlib.import_module(f"benchmarks.accuracy.{name}").main)


def test_shifted_splits_separate_sizes_and_keep_duplicates_together():
    molecules = sources.load_molecules("qm9-sample").take(np.arange(0, 4000, 20))
    largest_mask = cases.select_largest(molecules)
    assert molecules.sizes[largest_mask].min() > molecules.sizes[~largest_mask].max()
    cluster_mask, duplicate_mask = np.split(cases.select_clusters(concatenate_molecules([molecules, molecules])), 2)
    assert (cluster_mask == duplicate_mask).all()
    assert [largest_mask.mean(), cluster_mask.mean()] == pytest.approx([0.2, 0.2], abs=0.07)


def test_element_split_holds_out_every_molecule_with_some_element():
    molecules = sources.load_molecules("qm9-sample")
    mask = cases.select_elements(molecules)
    assert set(molecules.take(np.flatnonzero(~mask)).numbers) == {1, 6, 7, 8} and molecules.composition[mask, 9].all()


def test_shift_error_ignores_each_molecules_offset():
    molecules = sources.load_molecules("qm9-sample").take(np.array([0, 0, 1, 1, 2]))
    assert suite.compute_shift_mae(molecules, np.array([10, 12, -5, -5, np.nan])) == 0.5


def test_atom_environments_are_equal_only_for_equivalent_atoms():
    rows = atom_forest.describe_atom_environments(sources.convert_molecules(build_molecule("CH3CH2OH")))
    assert len(np.unique(rows.round(3), axis=0)) == 7  # a mirror plane pairs four of the nine atoms


def test_missing_data_directory_is_reported(tmp_path, capsys):
    with pytest.raises(SystemExit):
        suite.main(["--data", str(tmp_path / "absent")])
    assert "freesolv.train.csv does not exist. Pass --data" in capsys.readouterr().err


def test_suite_scores_match_evaluate_and_finished_runs_are_skipped(sample, tmp_path, monkeypatch, capsys):
    for part, path in {"train": sample.labeled, "test": sample.other}.items():
        cache.write(tmp_path / f"small.{part}.h5", cache.read(path))
    monkeypatch.setitem(cases.CASES, "small", cases.Case("small", "homo", "meV", 1000, "h5"))
    settings = {"recipe": "supervised", "backbone_options": {"features": 32, "layers": 1}, "first_epochs": 2}
    monkeypatch.setitem(suite.VARIANTS, "pseudosig", settings)
    arguments = ["--cases=small", "--seeds=0", "--baselines", f"--results={tmp_path / 'accuracy.json'}"]
    arguments += [f"--{name}={tmp_path}" for name in ("data", "work", "peers")]

    assert suite.main(arguments) == 0
    ((key, result),) = read_results(tmp_path / "accuracy.json").items()
    expected = api.evaluate(tmp_path / key / "run", sample.other)
    expected["mae"] *= 1000
    for name in ("mae", "coverage90", "spearman", "skipped"):
        assert result["scores"][0][name] == pytest.approx(expected[name], rel=1e-3, abs=1e-3)
    assert f"| `small`, meV | {expected['mae']:.0f} |" in render_template("accuracy", tmp_path)
    capsys.readouterr()
    assert suite.main(arguments) == 0 and not capsys.readouterr().out
