import csv
import json
import shutil
from dataclasses import replace

import ase.io
import numpy as np
import pytest

from pseudosig_cli import api
from pseudosig_cli.data import cache
from pseudosig_cli.data.io import sources
from pseudosig_cli.storage.run_directory import RunDirectory

TARGETS = ["homo", "lumo"]
KERNEL_ONLY = {"unlabeled": None, "warm_epochs": 0, "teachers": 0, "first_epochs": 1, "solvation": False}


@pytest.fixture(scope="module")
def settings(sample, make_settings, tmp_path_factory):
    """60 molecules, of which the first 20 have no LUMO."""
    molecules = cache.read(sample.labeled).take(np.arange(60))
    lumo = molecules.labels["lumo"]
    labels = {**molecules.labels, "lumo": replace(lumo, values=np.r_[np.full(20, np.nan), lumo.values[20:]])}
    path = tmp_path_factory.mktemp("targets") / "labeled.h5"
    cache.write(path, replace(molecules, labels=labels))
    return make_settings("auto", labeled=str(path), full_correction=False, **KERNEL_ONLY)


@pytest.fixture(scope="module")
def run(settings, tmp_path_factory):
    return api.train(tmp_path_factory.mktemp("run"), target=TARGETS, **settings)


def test_each_target_equals_its_own_run(run, settings, sample, tmp_path):
    own_run = api.train(tmp_path, target="lumo", **settings)
    scores = api.evaluate(run, sample.other)["targets"]
    assert list(scores) == TARGETS
    assert scores["lumo"] == pytest.approx(api.evaluate(own_run, sample.other))
    assert [target["labels"]["train"] for target in api.info(run)["targets"].values()] == [60, 40]


def test_output_has_prefixed_columns_that_match_the_python_api(run, sample, cli, tmp_path):
    cli("pseudolabel", run, sample.other, "-o", "out.csv")
    cli("pseudolabel", run, sample.other, "-o", "out.extxyz")
    with (tmp_path / "out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    predictor = api.load(run)
    predictions = predictor.predict(ase.io.read("out.extxyz", ":"))
    assert predictor.units == {"homo": "eV", "lumo": "eV"}
    for name in TARGETS:
        for title, field in {name: "value", f"{name}_std": "std", f"{name}_upper": "upper"}.items():
            actual = [float(row[title] or "nan") for row in rows]
            np.testing.assert_allclose(actual, getattr(predictions[name], field), rtol=1e-3, atol=1e-3)
    assert "predictions" in cli("train", "--labeled", "out.extxyz", "--target", "lumo", code=1).stderr


def test_report_and_scores_cover_the_targets_that_have_labels(run, sample, cli, tmp_path):
    cli("evaluate", run, "--report", "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.count("<h2>Error bars</h2>") == 2 and "<h1>lumo</h1>" in page
    cache.write(tmp_path / "lumo.h5", cache.read(sample.other).select_labels("lumo"))
    result = cli("evaluate", run, "lumo.h5", "--json")
    assert list(json.loads(result.stdout)["targets"]) == ["lumo"] and "no labels for homo" in result.stderr


def test_suggest_serves_all_targets_and_select_names_one(run, sample, cli):
    assert api.pseudolabel(run, sample.other, "next.csv", suggest=5) == 5
    error = cli("pseudolabel", run, sample.other, "-o", "best.csv", "--select", "ppp", "--top", 3, code=1).stderr
    assert "1-homo" in error
    assert api.pseudolabel(run / "targets/1-homo", sample.other, "best.csv", select="ppp", top=3) == 3


def test_interrupted_overwrite_keeps_the_old_run_and_resumes(run, settings, sample, tmp_path):
    directory = RunDirectory(shutil.copytree(run, tmp_path / "run"))

    def interrupt_second_target(event):
        if isinstance(event, api.Note) and "Learning homo" in event.text:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), api.listening(interrupt_second_target):
        api.train(directory.path, overwrite=True, target=TARGETS[::-1], **settings)
    assert list(api.load(directory.path).units) == TARGETS
    api.train(directory.path, resume=True)
    assert sorted(path.name for path in (directory / "targets").iterdir()) == ["1-lumo", "2-homo"]
    assert api.evaluate(directory.path)["targets"]["homo"] == pytest.approx(api.evaluate(run)["targets"]["homo"])
    api.train(directory.path, overwrite=True, target="homo", **settings)
    assert not (directory / "targets").exists() and api.load(directory.path).target == "homo"


def test_warm_start_is_trained_once(settings, tmp_path):
    run = RunDirectory(
        api.train(tmp_path, target=TARGETS, **settings | {"warm_epochs": 1, "episodes": 0, "init": "none"})
    )
    stages = [{entry["stage"] for entry in target_run.read_history()} for target_run in run.get_target_runs()]
    assert stages == [{"warm start", "labels"}, {"labels"}]


@pytest.mark.parametrize(
    ("names", "message"),
    [(["homo", "HOMO"], "repeats a target"), (["homo", "homo_std"], "column"), (["homo", "lumi"], "no label 'lumi'")],
)
def test_invalid_target_fails_before_training(names, message, sample, cli, tmp_path):
    options = [f"--target={name}" for name in names]
    assert message in cli("train", "--labeled", sample.labeled, *options, "-o", "run", code=1).stderr
    assert not (tmp_path / "run").exists()


def test_each_file_is_parsed_once_for_a_target(make_settings, tmp_path, monkeypatch):
    (tmp_path / "labeled.csv").write_text(
        "smiles,a,b\n" + "".join(f"{'C' * (n % 4)}{'OC' * (1 + n // 4)},{n % 7},{n % 5}\n" for n in range(12))
    )
    (tmp_path / "pool.csv").write_text("smiles\nCC\n")
    parsed_names = []

    def record_parsing(loader, path, size, stream=sources._stream_files):
        parsed_names.append(path.stem)
        return stream(loader, path, size)

    monkeypatch.setattr(sources, "_stream_files", record_parsing)
    paths = {"labeled": tmp_path / "labeled.csv", "unlabeled": tmp_path / "pool.csv"}
    api.train(tmp_path / "run", **make_settings("supervised", target=["a", "b"], first_epochs=1, **paths))
    assert parsed_names == ["labeled", "pool", "labeled"]
