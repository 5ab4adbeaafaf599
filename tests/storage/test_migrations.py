"""A run of every released format opens, predicts the same values, and resumes."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from pseudosig_cli import api
from pseudosig_cli.data.io import sources
from pseudosig_cli.inference.ensemble import run_model
from pseudosig_cli.proxy.labels import compute_xtb_labels
from pseudosig_cli.storage.checkpoint import Checkpoint
from pseudosig_cli.storage.run_directory import CHECKPOINT_FILE, RunDirectory
from pseudosig_cli.storage.serialization import filter_by_prefix

STORED_DIRECTORY = Path(__file__).with_name("stored")
VERSIONS = sorted(int(path.name.removeprefix("format-")) for path in STORED_DIRECTORY.glob("format-*"))


def read_predictions(path):
    with path.open(newline="") as file:
        return np.array([[cell or "nan" for cell in row[1:8]] for row in list(csv.reader(file))[1:]], float)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("recipe", ["auto", "paper"])
def test_stored_run_reproduces_predictions(version, recipe, tmp_path):
    run = STORED_DIRECTORY / f"format-{version}" / recipe
    api.pseudolabel(run, run / "test.h5", tmp_path / "actual.csv")
    np.testing.assert_allclose(
        read_predictions(tmp_path / "actual.csv"), read_predictions(run / "predicted.csv"), rtol=2e-3
    )
    assert api.info(run)["finished"]
    assert api.pseudolabel(run, run / "test.h5", tmp_path / "next.xyz", suggest=2) == 2


@pytest.mark.parametrize("version", VERSIONS[4:])
def test_stored_run_with_several_targets_and_conditions_reproduces_predictions(version, tmp_path):
    run = STORED_DIRECTORY / f"format-{version}/several-targets"
    api.pseudolabel(run, run / "targets/1-homo/test.h5", tmp_path / "actual.csv")
    titles = ["homo", "homo_std", "shift", "shift_std"]
    actual, expected = (
        np.array(
            [[row[title] or "nan" for title in titles] for row in csv.DictReader(path.read_text().splitlines())], float
        )
        for path in (tmp_path / "actual.csv", run / "predicted.csv")
    )
    np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=1e-3)
    assert np.isfinite(expected).any(0).all()


@pytest.mark.parametrize("version", VERSIONS)
def test_stored_checkpoint_resumes(version, tmp_path):
    stored = STORED_DIRECTORY / f"format-{version}"
    resumed = api.train(shutil.copytree(stored / "interrupted", tmp_path / "run"), resume=True)
    assert api.evaluate(resumed)["mae"] == pytest.approx(api.evaluate(stored / "paper")["mae"], rel=0.02)


@pytest.mark.parametrize("version", VERSIONS)
def test_stored_config_reproduces_teacher_losses(version, tmp_path):
    stored = STORED_DIRECTORY / f"format-{version}/auto"
    schedule = RunDirectory(stored).read_config().settings["schedule"] | {"pool_size": 16}  # affects only the episodes
    repeated = api.train(tmp_path, config=stored / "config.json", schedule=schedule)
    actual, expected = (
        [entry["loss"] for entry in RunDirectory(run).read_history() if entry["stage"] in ("teacher", "labels")]
        for run in (repeated, stored)
    )
    assert actual == pytest.approx(expected, rel=0.02)
    assert RunDirectory(repeated).read_config().settings["full_correction"] == (version > 1)


@pytest.mark.parametrize("version", VERSIONS[3:])
def test_stored_muon_checkpoint_with_named_state_finishes(version, tmp_path):
    run = RunDirectory(shutil.copytree(STORED_DIRECTORY / f"format-{version}/interrupted-auto", tmp_path / "run"))
    stored_history = run.read_history()
    api.train(run.path, resume=True)
    assert run.is_finished
    assert run.read_history()[: len(stored_history)] == stored_history != run.read_history()


@pytest.mark.parametrize("version", [1, 2, 3])  # these store optimizer state by list index
def test_stored_muon_checkpoint_restores_optimizer_state_and_finishes(version, tmp_path, monkeypatch):
    run = RunDirectory(shutil.copytree(STORED_DIRECTORY / f"format-{version}/interrupted-auto", tmp_path / "run"))
    arrays = safetensors.numpy.load_file(run / CHECKPOINT_FILE)
    expected_state = filter_by_prefix(arrays, "optimizer")
    stored_history = run.read_history()
    restored = {}

    def record_state(checkpoint, stage_index, state, restore=Checkpoint.restore_optimizer_state):
        restore(checkpoint, stage_index, state)
        restored.update({name: tensor.numpy().copy() for name, tensor in state.items()})

    monkeypatch.setattr(Checkpoint, "restore_optimizer_state", record_state)
    api.train(run.path, resume=True)

    # The stored list: one stack of momenta for each matrix shape, then Adam's three kinds of state.
    momenta = {}
    for momentum in filter_by_prefix(restored, "momentum").values():
        momenta.setdefault(momentum.shape, []).append(momentum)
    adam_state = [filter_by_prefix(restored, kind) for kind in ("first_moment", "second_moment", "step_count")]
    actual_state = [*map(np.stack, momenta.values()), *(array for state in adam_state for array in state.values())]
    assert momenta and len(actual_state) == len(expected_state)
    for index, array in enumerate(actual_state):
        np.testing.assert_array_equal(array, expected_state[str(index)], strict=True)
    assert set(map(float, adam_state[2].values())) == {stored_history[-1]["step"] - stored_history[-2]["step"]}
    has_frozen_layers = not any("embedding" in name for name in restored)
    assert has_frozen_layers == (version > 1)  # format 1 could not freeze
    assert run.is_finished
    assert run.read_history()[:-1] == stored_history


def test_stored_correction_imputes_missing_auxiliary_methods(sample):
    model = api.load(STORED_DIRECTORY / "format-3/auto").model
    teachers = model.artifacts.stack
    indices = np.arange(4)
    molecules = sources.load_molecules(sample.other).take(indices)
    labels, _ = compute_xtb_labels(molecules, indices)
    channels = run_model(teachers.pretrained, model.build_store(molecules), indices, with_features=True).channels
    scaler = teachers.correction.proxy_scaler
    labels = scaler.impute_auxiliary_methods(molecules, labels, channels)
    residuals = scaler.compute_residuals(molecules, labels, channels)[:, scaler.get_columns(True)]
    assert residuals[:, :2].all()
    np.testing.assert_allclose(residuals[:, 6:], residuals[:, [0, 1, 0, 1]], atol=1e-12)
