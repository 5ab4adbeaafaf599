"""Two gloo processes under torchrun give the results of one process."""

import json
import subprocess
import sys

import numpy as np
import pytest

from pseudosig_cli import api
from pseudosig_cli.storage.run_directory import RunDirectory


def run_torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    process = subprocess.run(
        [*launcher, "--nproc-per-node=2", "-m", "--", "pseudosig_cli", *map(str, arguments)],
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return process


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch, tmp_path):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("PSEUDOSIG_CACHE", str(tmp_path / "cache"))


@pytest.mark.slow
def test_train_and_pseudolabel_match_single_process(make_settings, make_options, sample, tmp_path):
    # Muon's bfloat16, or a high rate, would amplify rounding. A batch of 15 splits unevenly.
    overrides = {"optimizer": "adam", "learning_rate": 2e-4, "batch_size": 15, "full_correction": False}
    overrides |= {"unlabeled": None, "label_fraction": 0.3}
    output = run_torchrun("train", *make_options("auto", **overrides), "-o", tmp_path / "distributed").stderr
    assert output.count("Plan:") == 1
    single = RunDirectory(api.train(tmp_path / "single", **make_settings("auto", **overrides)))
    distributed = RunDirectory(tmp_path / "distributed")
    for key in ("molecules", "loss", "valid_mae"):
        assert [entry[key] or 0 for entry in distributed.read_history()] == pytest.approx(
            [entry[key] or 0 for entry in single.read_history()], rel=2e-3
        )

    run_torchrun("pseudolabel", distributed.path, sample.other, "-o", tmp_path / "distributed.csv")
    api.pseudolabel(single.path, sample.other, tmp_path / "single.csv")
    tables = [np.genfromtxt(tmp_path / name, delimiter=",", names=True) for name in ("single.csv", "distributed.csv")]
    values = [table["homo"] for table in tables]
    np.testing.assert_allclose(*values, atol=2e-3)


@pytest.mark.slow
def test_ablation_runs_go_to_different_ranks(make_settings, make_options, tmp_path):
    process = run_torchrun(
        "ablate", *make_options("paper"), "--drop=uniform", "--seeds=1", "--json", "-o", tmp_path / "a"
    )
    single = api.ablate(tmp_path / "single", drop=["uniform"], seeds=1, **make_settings("paper"))
    # Ranks that shared a run would sum its gradients in another order.
    assert json.loads(process.stdout)["arms"] == single["arms"]
    assert process.stderr.count("Plan:") == 2
