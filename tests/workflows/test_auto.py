"""What is specific to recipe auto: pretraining, teachers, proxy labels and their share of the time."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from ase.build import molecule

from pseudosig_cli import api
from pseudosig_cli.config.resolution import resolve_config
from pseudosig_cli.data import cache
from pseudosig_cli.data.io import sources
from pseudosig_cli.data.molecules import Label, concatenate_molecules
from pseudosig_cli.filesystem import get_cache_directory
from pseudosig_cli.proxy import labels as proxy_labels
from pseudosig_cli.proxy import xtb
from pseudosig_cli.storage.run_directory import RunDirectory
from pseudosig_cli.training import budget, proxy_data, timing
from pseudosig_cli.training.planner import ThroughputEstimate
from pseudosig_cli.training.proxy_data import compute_proxy_data
from pseudosig_cli.training.splitting import load_split

from .test_train import get_scores, read_model_bytes

SMALL_DATA = {"unlabeled": None, "label_fraction": 0.3}  # 36 labels and a pool of 84
BACKBONE_OPTIONS = {
    "schnet": {"features": 32, "layers": 1},
    "dimenetpp": {"features": 32, "blocks": 1, "interaction_features": 32, "output_features": 16},
    "visnet": {"features": 16, "heads": 2, "layers": 2},
}


def read_stages(directory):
    return {entry["stage"] for entry in RunDirectory(Path(directory)).read_history()}


@pytest.mark.parametrize("backbone", BACKBONE_OPTIONS)
def test_auto_runs_every_stage_with_other_backbones(backbone, cli, make_options, sample):
    settings = {"warm_epochs": 1, "first_epochs": 1, "episodes": 1, "episode_epochs": 0.3, "frozen_share": 0.5}
    settings |= SMALL_DATA | {"backbone": backbone, "backbone_options": BACKBONE_OPTIONS[backbone]}
    cli("train", *make_options("auto", **settings), "-o", "run")
    assert read_stages("run") == {"warm start", "teacher", "labels", "episode"}
    stack, student = (get_scores(cli, "run", sample.other, *flag)["mae"] for flag in ([], ["--network-only"]))
    assert stack < 0.7 * student


def test_auto_without_pool_skips_episodes_and_reports_default_time_limit(cli, make_options, sample):
    output = cli("train", *make_options("auto", labeled=sample.other, unlabeled=None), "-o", "run").stderr
    assert "no pool" in output
    assert "allowing up to 3 min" in output
    assert RunDirectory(Path("run")).read_config().settings["time_limit"] == 180
    assert read_stages("run") == {"warm start", "teacher", "labels"}


def test_xtb_failure_is_reported_and_molecules_are_kept(cli, make_options, sample, monkeypatch):
    molecules = sources.load_molecules(sample.other)
    positions = molecules.positions.copy()
    positions[molecules.get_atom_indices(np.array([3, 43]))] += 1000
    molecules = replace(molecules, positions=positions)
    cache.write(Path("labeled.h5"), molecules.take(np.arange(40)))
    cache.write(Path("pool.h5"), molecules.take(np.arange(40, 60)))
    monkeypatch.setattr("pseudosig_cli.worker_pool.MAX_IN_PROCESS_SECONDS", np.inf)  # workers see no patch
    run_calculation = xtb.run_calculation
    monkeypatch.setattr(
        xtb, "run_calculation", lambda *arguments: run_calculation(*arguments) if arguments[2].min() < 500 else None
    )
    output = cli("train", *make_options("auto", labeled="labeled.h5", unlabeled="pool.h5"), "-o", "run").stderr
    assert f"2 molecule(s) have no xtb values, such as {', '.join(molecules.ids[[3, 43]])}" in " ".join(output.split())
    assert get_scores(cli, "run")["n"] == 40
    assert "1 molecule(s): no xtb values" in cli("evaluate", "run", "labeled.h5").stderr


def test_cached_encoder_gives_same_model_for_second_target(cli, make_options, clear_encoder_cache):
    cli("train", *make_options("auto", **SMALL_DATA), "-o", "homo")
    options = make_options("auto", target="lumo", **SMALL_DATA)
    assert "Reusing a warm start" in cli("train", *options, "-o", "reused").stderr
    assert "warm start" not in read_stages("reused")

    [path] = (get_cache_directory() / "warm").glob("*.safetensors")
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])  # a truncated entry is rebuilt
    assert "Reusing a warm start" not in cli("train", *options, "-o", "rebuilt").stderr
    assert path.read_bytes() == content
    assert read_model_bytes("rebuilt") == read_model_bytes("reused")


def test_second_target_runs_xtb_only_for_new_pretraining(cli, make_options, monkeypatch):
    monkeypatch.setenv("PSEUDOSIG_CACHE", "cache")
    monkeypatch.setattr(timing, "measure_throughput", lambda *_: ThroughputEstimate(2.0, 1e-6))
    overrides = {"proxy": "xtb", "full_correction": False, "warm_epochs": 60, "time_limit": 100}
    overrides |= {"unlabeled": None, "label_fraction": 0.15, "solvation": False, "episodes": 0}
    with monkeypatch.context() as patch:
        patch.setattr(proxy_data, "MAX_PROXY_TIME_FRACTION", 0)
        patch.setattr(proxy_labels, "SECONDS_PER_COMMIT", 0.01)
        patch.setattr(proxy_labels, "get_core_count", lambda: 1)
        assert "was enough for" in cli("train", *make_options("auto", **overrides), "-o", "homo").stderr

    calls = []
    monkeypatch.setattr(budget, "measure_xtb_slowdown", lambda *_: 1)
    monkeypatch.setattr("pseudosig_cli.worker_pool.MAX_IN_PROCESS_SECONDS", np.inf)  # workers see no patch
    monkeypatch.setattr(xtb, "run_calculation", lambda *arguments: calls.append(arguments))
    assert (
        "Reusing a warm start" in cli("train", *make_options("auto", target="lumo", **overrides), "-o", "lumo").stderr
    )
    assert not calls
    shorter = make_options("auto", target="gap", **overrides | {"warm_epochs": 0.1})
    assert "Reusing a warm start" not in cli("train", *shorter, "-o", "gap").stderr
    assert calls


def test_finetuning_preserves_frozen_layers(make_settings, tmp_path):
    settings = make_settings("auto", frozen_share=0.6, backbone_options={"features": 32, "layers": 2}, **SMALL_DATA)
    artifacts = api.load(api.train(tmp_path, **settings, correction=False)).model.artifacts
    pretrained = artifacts.stack.pretrained.encoder.backbone.state_dict()

    def get_changed_layers(model):
        weights = model.encoder.backbone.state_dict()
        return {
            ".".join(name.split(".")[:2]) for name in pretrained if not torch.equal(weights[name], pretrained[name])
        }

    assert get_changed_layers(artifacts.stack.members[0]) == {"messages.1", "updates.1"}
    # Episodes train all layers.
    assert get_changed_layers(artifacts.student.members[0]) > {"embedding.weight", "messages.0", "updates.0"}


@pytest.mark.parametrize(
    ("overrides", "methods"),
    [
        ({}, {"GFN2", "GFN1", "IPEA1", xtb.SOLVATED_METHOD}),
        ({"full_correction": False}, {"GFN2", xtb.SOLVATED_METHOD}),
        ({"second_opinions": 0, "solvation": False}, {"GFN2"}),
    ],
)
def test_predict_runs_only_required_xtb_methods(overrides, methods, make_settings, sample, tmp_path, monkeypatch):
    monkeypatch.setattr("pseudosig_cli.training.stacking.MAX_OMISSION_LOSS", -1)  # keeps every calculation
    model = api.load(api.train(tmp_path / "run", **make_settings("auto", episodes=0, **SMALL_DATA, **overrides))).model

    monkeypatch.setenv("PSEUDOSIG_CACHE", str(tmp_path / "empty"))
    called_methods = set()
    monkeypatch.setattr("pseudosig_cli.worker_pool.MAX_IN_PROCESS_SECONDS", np.inf)  # workers see no patch
    run_calculation = xtb.run_calculation
    monkeypatch.setattr(
        xtb, "run_calculation", lambda method, *args: called_methods.add(method) or run_calculation(method, *args)
    )
    model.predict(sources.load_molecules(sample.other).take(np.arange(2)))
    assert called_methods == methods


def test_schedule_must_have_stage_for_each_teacher(get_trained_run, tmp_path):
    schedule = RunDirectory(get_trained_run("auto")).read_config().settings["schedule"] | {"planned_for": ""}
    with pytest.raises(api.PseudosigError, match=r"2 stage.* 'teacher', and the settings need 3"):
        api.train(tmp_path, config=get_trained_run("auto") / "config.json", schedule=schedule, teachers=3)


def test_network_only_prediction_needs_no_xtb(get_trained_run, monkeypatch):
    predictor = api.load(get_trained_run("auto"))
    atoms = [molecule(name) for name in ("CH3OH", "C6H6", "CH3CN")]
    corrected = predictor.predict(atoms).value
    monkeypatch.setitem(sys.modules, "tblite.interface", None)
    assert (predictor.predict(atoms, network_only=True).value != corrected).all()
    with pytest.raises(api.PseudosigError, match="conda-forge"):
        predictor.predict(atoms)


def test_user_label_serves_as_proxy(cli, make_options, sample):
    for name in ("labeled", "other"):
        molecules = sources.load_molecules(getattr(sample, name))
        proxy_label = Label(0.9 * molecules.labels["homo"].values + 1, "eV")
        cache.write(Path(f"{name}.h5"), replace(molecules, labels={**molecules.labels, "low_level": proxy_label}))
    cli("train", *make_options("auto", labeled="labeled.h5", proxy="low_level", **SMALL_DATA), "-o", "run")
    assert "linear_proxy" in RunDirectory(Path("run")).read_config().metadata["cross_validation_mae"]
    assert get_scores(cli, "run", "other.h5")["mae"] < 0.01
    assert (
        get_scores(cli, "run", sample.other)["mae"]
        == get_scores(cli, "run", "other.h5", "--network-only")["mae"]
        > 0.05
    )
    cache.write(
        Path("volts.h5"), replace(molecules, labels={**molecules.labels, "low_level": replace(proxy_label, unit="V")})
    )
    assert "is in V in" in cli("evaluate", "run", "volts.h5", code=1).stderr


def test_auto_trains_with_sparse_proxy(cli, make_options, sample):
    molecules = sources.load_molecules(sample.labeled)
    proxy_label = Label(np.where(np.arange(120) < 4, molecules.labels["lumo"].values, np.nan), "eV")
    cache.write(Path("sparse.h5"), replace(molecules, labels={**molecules.labels, "low_level": proxy_label}))
    cli("train", *make_options("auto", labeled="sparse.h5", unlabeled=None, proxy="low_level"), "-o", "run")
    assert get_scores(cli, "run", sample.other)["n"] == 60


def test_missing_xtb_keeps_old_run_and_creates_none(cli, make_options, get_trained_run, monkeypatch):
    shutil.copytree(get_trained_run("paper"), "old")
    monkeypatch.setitem(sys.modules, "tblite.interface", None)
    for directory in ("old", "new"):
        assert "--proxy none" in cli("train", *make_options("auto"), "-o", directory, "--overwrite", code=1).stderr
    assert read_model_bytes("old") == read_model_bytes(get_trained_run("paper"))
    assert not Path("new").exists()
    cli("train", *make_options("auto", **SMALL_DATA), "--proxy", "none", "-o", "new")
    assert get_scores(cli, "new")["mae"] < 1


def test_conformers_of_one_molecule_stay_in_pool(cli, make_options, shared):
    cli("prepare", shared / "samples/ase_traj/opt.traj", "-o", "water.h5")
    settings = make_options("auto", labeled="water.h5", unlabeled=None, label_fraction=0.5, test=0.1)
    assert "by row" in cli("train", *settings, "-o", "run").stderr
    assert RunDirectory(Path("run")).read_config().metadata["pool"] == 43
    assert get_scores(cli, "run")["n"] == 9


def test_slow_network_leaves_kernel_model_and_student(cli, sample, monkeypatch):
    monkeypatch.setattr(timing, "measure_throughput", lambda *_: ThroughputEstimate(1000.0, 1e-4))
    options = [f"--labeled={sample.labeled}", "--label-fraction=0.3", "--set=backbone_options.layers=1"]
    assert "too short for stage 'teacher'" in cli("train", *options, "--time-limit=1h", "-o", "run").stderr
    assert read_stages("run") == {"labels"}
    stack, student = (get_scores(cli, "run", *flag) for flag in ([], ["--network-only"]))
    assert (stack["n"], student["n"], student["skipped"]) == (36, 4, 0)
    cli("train", "--config", "run/config.json", "-o", "repeated")
    assert read_model_bytes("repeated") == read_model_bytes("run")


@pytest.mark.parametrize("label_fraction", [0.3, 1])
def test_pretraining_excludes_labeled_molecules_if_pool_is_large(label_fraction, make_settings, sample, tmp_path):
    library = concatenate_molecules([sources.load_molecules(sample.pool), sources.load_molecules(sample.labeled)])
    cache.write(tmp_path / "library.h5", library)
    config = resolve_config(
        make_settings("auto", label_fraction=label_fraction, unlabeled=str(tmp_path / "library.h5"))
    )
    split, _ = load_split(config)
    ids = set(split.molecules.ids[compute_proxy_data(config, split, None).pretraining_indices])
    assert not ids & set(split.molecules.ids[split.valid])
    assert len(ids & set(split.molecules.ids[split.train])) == (81 if label_fraction == 1 else 0)  # of 108 or 32


def test_labeled_molecules_get_xtb_before_pool(make_settings, monkeypatch):
    monkeypatch.setattr(proxy_data, "MAX_PROXY_TIME_FRACTION", 0)
    monkeypatch.setattr(proxy_labels, "SECONDS_PER_COMMIT", 0.01)
    config = resolve_config(make_settings("auto", time_limit=3600))
    split, _ = load_split(config)
    has_xtb = compute_proxy_data(config, split, None).labels.valid_mask
    assert has_xtb[split.train].all() and has_xtb[split.valid].all()
    assert not has_xtb[split.pool].all()


def test_ablate_drops_each_auto_stage_at_equal_steps(cli, make_options):
    drops = [f"--drop={part}" for part in ("warm-start", "teachers", "correction", "episodes", "pseudo-label")]
    result = cli("ablate", *make_options("auto", **SMALL_DATA), *drops, "--seeds", 1, "--json", "-o", "out")
    assert result.stderr.count("No --time-limit") == 1
    variants = json.loads(result.stdout)["arms"]
    assert len({variant["steps"] for variant in variants.values()}) == 1
    assert len({variant["network_only_mae"] for variant in variants.values()}) == 6
    for name, stage in {"warm-start": "warm start", "teachers": "teacher", "episodes": "episode"}.items():
        assert stage not in read_stages(f"out/{name}-seed0")
    assert len({str(api.info(f"out/{name}-seed0")["labels"]) for name in variants}) == 1


@pytest.mark.parametrize(
    ("setting", "part"),
    [
        ("correction=false", "correction"),
        ("proxy=none", "warm-start"),
        ("weighting=uniform", "uniform"),
    ],
)
def test_ablate_refuses_variant_equal_to_full(setting, part, cli, make_options):
    assert (
        f"{part!r} would repeat"
        in cli("ablate", *make_options("auto"), "--set", setting, "--drop", part, code=1).stderr
    )
    assert not Path("runs").exists()
