"""Training on a CUDA device, and predicting with the result on both devices."""

from pathlib import Path

import numpy as np
import pytest

from pseudosig_cli import api
from pseudosig_cli.storage.run_directory import RunDirectory

from ..backbone.test_neighbors import load_qm9_sample

SHORT_SCHEDULE = ["first_epochs=4", "episodes=1", "episode_epochs=0.2", "batch_size=32"]
RECIPE_OPTIONS = {
    "auto": ["--set=warm_epochs=0.5", "--set=teachers=2", "--set=frozen_share=0.5", "--set=full_correction=false"],
    "paper": ["--recipe", "paper"],
}


def train_on_device(cli, device, backbone, recipe):
    settings = [f"--set={setting}" for setting in SHORT_SCHEDULE]
    data = ["--labeled", "qm9-sample", "--label-fraction", 0.1, "--target", "homo"]
    cli("train", *data, "--backbone", backbone, *RECIPE_OPTIONS[recipe], *settings, "--device", device, "-o", "run")
    return RunDirectory(Path("run"))


def assert_learns_and_matches_cpu(run, device):
    losses = [entry["loss"] for entry in run.read_history() if entry["stage"] == "labels"]
    assert losses[-1] < losses[0]
    molecules = load_qm9_sample().take(np.arange(256))
    on_gpu, on_cpu = (api.load(run.path, device=name).model.predict(molecules)[0] for name in (device, "cpu"))
    assert np.isfinite(on_cpu.value).mean() > 0.9
    np.testing.assert_allclose(on_gpu.value, on_cpu.value, rtol=0, atol=1e-3)  # eV
    assert np.nanmedian(np.abs(on_gpu.std / on_cpu.std - 1)) < 1e-2


@pytest.mark.parametrize("recipe", RECIPE_OPTIONS)
@pytest.mark.parametrize("backbone", ["schnet", "dimenetpp", "painn"])
def test_train_with_triton_and_graphs_learns_and_matches_cpu(cli, cuda, fast, backbone, recipe):
    run = train_on_device(cli, cuda, backbone, recipe)
    assert_learns_and_matches_cpu(run, cuda)


@pytest.mark.parametrize(("backbone", "recipe"), [("schnet", "paper"), ("dimenetpp", "paper"), ("painn", "auto")])
def test_train_without_triton_or_graphs_learns_and_matches_cpu(cli, cuda, backbone, recipe):
    run = train_on_device(cli, cuda, backbone, recipe)
    assert_learns_and_matches_cpu(run, cuda)
