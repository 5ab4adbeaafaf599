"""The `ablate` command."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from pseudosig_cli.storage.run_directory import RunDirectory


def test_variants_share_steps_seeds_and_test_set(cli, make_options, sample):
    variants = json.loads(
        cli(
            "ablate", *make_options("paper", first_epochs=2, valid=sample.other), "--seeds", 2, "--json", "-o", "out"
        ).stdout
    )["arms"]
    assert list(variants) == ["full", "pseudo-label", "uncertainty", "student", "uniform"]
    assert len({variant["mae"] for variant in variants.values()}) == 5
    assert variants["uniform"]["paper_mae"] == 0.0372
    for name, variant in variants.items():
        runs = [RunDirectory(Path(f"out/{name}-seed{seed}")) for seed in (0, 1)]
        maes = [json.loads(cli("evaluate", run.path, "--json").stdout)["mae"] for run in runs]
        assert (variant["mae"], variant["mae_std"], variant["seeds"]) == pytest.approx(
            (np.mean(maes), np.std(maes, ddof=1), 2)
        )
        for run in runs:
            assert run.read_history()[-1]["step"] == variant["steps"] == variants["full"]["steps"]
            assert (
                run.read_config().metadata["fingerprints"]
                == RunDirectory(Path("out/full-seed0")).read_config().metadata["fingerprints"]
            )
            assert run.read_config().metadata["valid_mae"] == min(
                entry["valid_mae"] for entry in run.read_history() if entry["episode"]
            )


def test_ablate_resumes_and_prints_paper_results(cli, make_options):
    command = ["ablate", *make_options("paper"), "--drop", "uniform", "--seeds", 1, "--time-limit", "10m", "-o", "out"]
    table = cli(*command).stdout
    assert "32.9" in table
    shutil.rmtree("out/uniform-seed0")
    assert cli("ablate", "-o", "out", "--resume").stdout == cli(*command, "--resume").stdout == table
    assert "target=None" in cli("ablate", "-o", "out", "--resume", "--target", "lumo", code=1).stderr


def test_ablation_of_earlier_version_resumes_without_safeguards(cli, make_options):
    published = {"weighting": "epistemic", "labeled_position_noise": 0, "pool_position_noise": 0}
    table = cli("ablate", *make_options("paper", **published), "--drop", "student", "--seeds", 1, "-o", "out").stdout
    request = json.loads(Path("out/request.json").read_text())
    request["settings"] = {key: value for key, value in request["settings"].items() if key not in published}
    Path("out/request.json").write_text(json.dumps(request))
    shutil.rmtree("out/student-seed0")
    assert cli("ablate", "-o", "out", "--resume").stdout == table


def test_finished_ablation_resumes_without_data(cli, make_options, sample):
    labeled = Path(shutil.copy(sample.labeled, "moved.h5"))
    table = cli(
        "ablate", *make_options("paper", labeled=labeled), "--drop", "uniform", "--seeds", 1, "-o", "out"
    ).stdout
    labeled.unlink()
    assert cli("ablate", "-o", "out", "--resume").stdout == table


@pytest.mark.slow
def test_ablate_on_qm9_uses_local_pc9_cache(cli, shared):
    cli("prepare", shared / "samples/pc9_raw", "-o", "pc9.h5")
    overrides = [
        "backbone_options.features=32",
        "backbone_options.layers=1",
        "first_epochs=0.01",
        "episode_epochs=0.01",
        "episodes=1",
        "backbone_options.cutoff=2",
    ]
    cli("ablate", "--drop", "uniform", "--seeds", 1, *(f"--set={setting}" for setting in overrides), "-o", "out")
    _, settings, metadata = RunDirectory(Path("out/uniform-seed0")).read_config()
    assert (settings["backbone"], settings["recipe"], Path(settings["unlabeled"]).name) == ("schnet", "paper", "pc9.h5")
    assert metadata["labels"] == {"train": 110_000, "valid": 10_000, "test": 10_831}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--drop", "teachers"], "no part 'teachers'"), (["--set", "unlabeled=null"], "needs a pool")],
)
def test_ablate_refuses_invalid_request(arguments, message, cli, make_options):
    assert message in cli("ablate", *make_options("paper"), *arguments, code=1).stderr
    assert not Path("runs").exists()


def test_ablate_omits_variants_equal_to_full(cli, make_options):
    output = cli(
        "ablate", *make_options("paper", weighting="uniform", fresh_student=True), "--seeds", 1, "--json"
    ).stdout
    assert list(json.loads(output)["arms"]) == ["full", "pseudo-label", "uncertainty"]
