import runpy
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from examples.self_training import run_self_training
from pseudosig_cli.config.choices import CRITERION_NAMES
from pseudosig_cli.selection.criteria import CriterionConfig


@pytest.mark.parametrize("name", CRITERION_NAMES)
def test_self_training_adds_each_candidate_once(case, name):
    rounds = list(
        run_self_training(name, case.data, case.pool, CriterionConfig(case.models, state_count=3), batch_size=12)
    )
    assert [len(step.indices) for step in rounds] == [12, 12, 6]
    indices = np.concatenate([step.indices for step in rounds])
    labels = np.concatenate([step.labels for step in rounds])
    assert sorted(indices) == list(range(30))
    refit = case.data.add_samples(case.pool[indices], labels).fit_posterior(case.full_model)
    assert_allclose(
        rounds[-1].posterior.compute_log_predictive(case.X, case.y),
        refit.compute_log_predictive(case.X, case.y),
        atol=1e-5,
    )


@pytest.mark.parametrize("name", ["ppp", "multi-data"])
def test_self_training_refits_before_each_selection(case, name):
    data = case.data
    remaining = list(range(30))
    shuffled = np.random.default_rng(3).permutation(30)
    rounds = run_self_training(name, case.data, case.pool, CriterionConfig(case.models), seed=3)
    for added_count, step in enumerate(islice(rounds, 20)):
        labels = data.fit_posterior(case.full_model).predict(case.pool)
        random_indices = shuffled[:added_count]
        iid_data = case.data.add_samples(case.pool[random_indices], labels[random_indices])
        datasets = [data] if name == "ppp" else [data, iid_data]
        posteriors = [dataset.fit_posterior(case.full_model) for dataset in datasets]
        scores = np.min([posterior.compute_log_predictive(case.pool, labels) for posterior in posteriors], axis=0)
        index = remaining.pop(scores[remaining].argmax())
        assert step.indices.tolist() == [index] and step.labels == pytest.approx(labels[[index]])
        data = data.add_samples(case.pool[[index]], labels[[index]])


@pytest.fixture
def run_banknote_example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return runpy.run_path(str(Path(__file__).parents[2] / "examples/banknote.py"))["main"]


def test_banknote_example_prints_table_and_plot(run_banknote_example, shared, tmp_path, capsys):
    plot = tmp_path / "plot.png"
    options = ["--repetitions", "3", "--criteria", "ppp", "gsd", "--plot", str(plot)]
    run_banknote_example([str(shared / "data/banknote.csv"), *options])
    rows = [line.split("|")[1:] for line in capsys.readouterr().out.splitlines()[2:5]]
    accuracy = {cells[0].strip(): float(cells[1].split()[0]) for cells in rows}
    assert list(accuracy) == ["supervised", "ppp", "gsd"] and min(accuracy.values()) > 0.95
    assert float(rows[1][2].split()[0]) == pytest.approx(accuracy["ppp"] - accuracy["supervised"], abs=2e-4)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_banknote_example_names_required_columns(run_banknote_example, tmp_path, capsys):
    (tmp_path / "other.csv").write_text("variance,skewness\n1,2\n")
    with pytest.raises(SystemExit):
        run_banknote_example([str(tmp_path / "other.csv")])
    assert "Status, Diagonal, Bottom, Length" in capsys.readouterr().err
