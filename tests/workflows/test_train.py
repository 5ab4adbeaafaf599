"""The `train` command."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

from pseudosig_cli.backbone import Graph
from pseudosig_cli.config.schedule import Stage
from pseudosig_cli.data import cache
from pseudosig_cli.data.io import sources
from pseudosig_cli.data.molecules import Label
from pseudosig_cli.storage.run_directory import RunDirectory
from pseudosig_cli.training.pseudo_labels import PseudoLabeler


def get_scores(cli, *arguments):
    return json.loads(cli("evaluate", *arguments, "--json").stdout)


def read_model_bytes(directory):
    return Path(directory, "model.safetensors").read_bytes()


def read_pseudo_labels(directory):
    arrays = safetensors.numpy.load_file(Path(directory, "checkpoint.safetensors"))
    return {name: arrays[f"pseudo_labels.{name}"] for name in ("indices", "values", "weights")}


@pytest.mark.parametrize("recipe", ["paper", "supervised", "auto"])
def test_train_learns_with_each_recipe(recipe, cli, make_options, sample):
    data = {"labeled": sample.pool, "unlabeled": sample.labeled, "test": sample.other, "target": "lumo"}
    # Recipe auto's default prediction would pass with an untrained network, so the student is scored, at
    # the learning rate of recipe supervised.
    overrides = (
        {"teachers": 0, "correction": False, "warm_epochs": 1, "learning_rate": 2e-3} if recipe == "auto" else {}
    )
    cli("train", *make_options(recipe, first_epochs=30, **data, **overrides), "-o", "run")
    labels = sources.load_molecules(sample.other).labels["lumo"].values
    assert get_scores(cli, "run")["mae"] < 0.55 * np.abs(labels - labels.mean()).mean()


@pytest.mark.parametrize("recipe", ["paper", "auto"])
def test_train_fits_total_energies_with_element_offsets(recipe, cli, make_options, sample):
    cli("train", *make_options(recipe, target="u0", episodes=0), "-o", "run")
    assert get_scores(cli, "run", sample.other)["mae"] < 1.5  # eV, for labels with a standard deviation over 1,000


def test_train_keeps_best_model_and_stops_early(cli, make_options, sample):
    output = cli(
        "train",
        *make_options("paper", first_epochs=40, episodes=9, patience=1, fresh_student=True, valid=sample.other),
        "-o",
        "run",
    )
    history = RunDirectory(Path("run")).read_history()
    assert "validation has not improved" in output.stderr
    assert 1 <= history[-1]["episode"] < 9
    assert set(history[0]) == {"stage", "episode", "step", "molecules", "seconds", "loss", "valid_mae"}
    result = get_scores(cli, "run")
    assert result["data"] == "validation"
    assert result["mae"] == pytest.approx(min(entry["valid_mae"] for entry in history), rel=1e-5)
    assert result["mae"] < history[-1]["valid_mae"]


def test_episode_uses_previous_model_labels_and_weights(cli, make_options, sample):
    cli("train", *make_options("paper", episodes=0), "-o", "teacher")
    cli("train", *make_options("paper", episodes=1, weighting="epistemic"), "-o", "student")
    cli("pseudolabel", "teacher", sample.pool, "-o", "pool.csv")
    table = np.genfromtxt("pool.csv", delimiter=",", names=True)
    pseudo_labels = read_pseudo_labels("student")
    scale = safetensors.numpy.load_file("student/model.safetensors")["scaling.scale"]
    np.testing.assert_allclose(
        np.diff(np.sort(pseudo_labels["values"])) * scale, np.diff(np.sort(table["homo"])), atol=1e-5
    )
    np.testing.assert_allclose(np.sort(pseudo_labels["weights"]) / scale**2, np.sort(1 / table["epistemic"]), rtol=1e-4)
    relative_variance = np.var(1 / table["epistemic"]) / np.mean(1 / table["epistemic"]) ** 2
    last_entry = RunDirectory(Path("student")).read_history()[-1]
    assert last_entry["effective_sample_size"] == round(len(table) / (1 + relative_variance))


@pytest.mark.parametrize("use_pool", [True, False])
def test_position_noise_applies_only_to_episode_batches(use_pool, cli, make_options, monkeypatch):
    squared_sums = []  # for each noisy batch: [16 molecules and the padding, (displacement², coordinate count)]

    def record_displacements(graph, displacements, displace_atoms=Graph.displace_atoms):
        columns = torch.stack([displacements.square().sum(1), torch.full((len(displacements),), 3)], 1)
        squared_sums.append(torch.zeros(17, 2).index_add(0, graph.molecule, columns).numpy())
        return displace_atoms(graph, displacements)

    monkeypatch.setattr(Graph, "displace_atoms", record_displacements)
    overrides = {"labeled_position_noise": 0.02, "pool_position_noise": 0.2, "use_pool": use_pool, "episodes": 1}
    cli("train", *make_options("paper", **overrides), "-o", "run")
    steps_by_stage = {entry["stage"]: entry["step"] for entry in RunDirectory(Path("run")).read_history()}
    assert len(squared_sums) == steps_by_stage["episode"] - steps_by_stage["labels"]
    stds = np.sqrt(np.divide(*np.sum(squared_sums, 0).T))
    np.testing.assert_allclose(stds, [0.02] * 8 + [0.2 if use_pool else 0.02] * 8 + [0], rtol=0.1)


@pytest.mark.parametrize("overrides", [{"weighting": "epistemic"}, {"weighting": "total"}, {"head": "gaussian"}])
def test_train_supports_other_heads_and_weightings(overrides, cli, make_options, get_trained_run):
    cli("train", *make_options("paper", test=0.2, **overrides), "-o", "run")
    assert not np.allclose(
        read_pseudo_labels("run")["weights"], read_pseudo_labels(get_trained_run("paper"))["weights"]
    )
    assert 0.5 < get_scores(cli, "run")["coverage90"] <= 1


def test_config_reproduces_time_limited_run(cli, make_options):
    cli("train", *make_options("paper", first_epochs=1e5, episode_epochs=1e5), "--time-limit", "4s", "-o", "timed")
    cli("train", "--config", "timed/config.json", "-o", "repeated")
    assert read_model_bytes("repeated") == read_model_bytes("timed")


def test_stored_schedule_is_replanned_for_changed_settings(cli, get_trained_run):
    cli("train", "--config", get_trained_run("paper") / "config.json", "--set", "episodes=1", "-o", "run")
    assert RunDirectory(Path("run")).read_history()[-1]["episode"] == 1


def test_options_override_toml_file(cli, sample):
    Path("c.toml").write_text('recipe = "supervised"\nseed = 1\nfirst_epochs = 1\n[backbone_options]\nfeatures = 32\n')
    output = cli(
        "train", "--config", "c.toml", "--labeled", sample.labeled, "--seed", 2, "--set", "backbone_options.layers=1"
    )
    (directory,) = Path("runs").iterdir()
    config = json.loads((directory / "config.json").read_text())
    assert (config["seed"], config["backbone_options"]["features"], config["backbone_options"]["layers"]) == (2, 32, 1)
    assert "108 labels for training, 12 for validation" in output.stderr


def test_seed_determines_model_bytes(cli, make_options, get_trained_run):
    for seed in (0, 1):
        cli("train", *make_options("paper", test=0.2, seed=seed), "-o", seed)
    assert read_model_bytes("0") == read_model_bytes(get_trained_run("paper")) != read_model_bytes("1")


def test_train_without_pool_skips_episodes(cli, make_options):
    assert "no pool" in cli("train", *make_options("paper", unlabeled=None), "-o", "run").stderr
    assert {entry["stage"] for entry in RunDirectory(Path("run")).read_history()} == {"labels"}


def test_init_transfers_weights_of_earlier_run(cli, make_options, sample):
    cli(
        "train",
        *make_options("supervised", labeled=sample.pool, unlabeled=None, target="lumo", first_epochs=30),
        "-o",
        "first",
    )
    for name, init in (("scratch", []), ("finetuned", ["--init", "first"])):
        cli("train", *make_options("supervised", target="lumo", first_epochs=0.5), *init, "-o", name)
    assert get_scores(cli, "finetuned", sample.other)["mae"] < 0.7 * get_scores(cli, "scratch", sample.other)["mae"]
    assert get_scores(cli, "finetuned", sample.pool)["seen"] == 180


@pytest.mark.parametrize("recipe", ["paper", "supervised", "auto"])
def test_select_grows_pseudo_labeled_set(recipe, cli, make_options, monkeypatch):
    results = []
    compute_labels = PseudoLabeler.compute_pseudo_labels
    monkeypatch.setattr(
        PseudoLabeler, "compute_pseudo_labels", lambda *args: results.append(compute_labels(*args)) or results[-1]
    )
    cli("train", *make_options(recipe), "--select", "occam", "-o", "run")
    selected = [set(labels.indices) for labels in results]
    assert list(map(len, selected)) == ([20, 40, 60, 80, 100][: len(selected)] if recipe == "supervised" else [50, 100])
    assert selected[0] < selected[1]
    assert results[1].weights.std() > 0


def test_diverged_model_is_not_saved(cli, make_options):
    assert "diverged" in cli("train", *make_options("paper", learning_rate=1e12), "-o", "run", code=1).stderr
    assert not Path("run/model.safetensors").exists()


def test_divergence_in_episode_keeps_best_model(cli, make_options, sample, monkeypatch):
    monkeypatch.setattr(Stage, "compute_rate_factors", lambda stage, _, count: [1e15 if stage.episode else 1.0] * count)
    assert (
        "diverged in stage 'episode 1'" in cli("train", *make_options("paper", valid=sample.other), "-o", "run").stderr
    )
    assert get_scores(cli, "run")["mae"] == pytest.approx(
        min(entry["valid_mae"] for entry in RunDirectory(Path("run")).read_history())
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "labeled=absent.xyz"], "absent.xyz: no such file"),
        (["--set", "labeled=empty.xyz"], "empty.xyz"),
        (["--backbone", "schnett"], "Unknown backbone 'schnett'. Installed: "),
        (["--target", "gaps"], "no label 'gaps'. Its labels are "),
        (["--set", "batchsize=3"], "Unknown setting 'batchsize'. Did you mean 'batch_size'?"),
        (["--set", "backbone_options.width=3"], "Unknown setting 'backbone_options.width'"),
        (["--set", "batch_size=many"], "batch_size='many'"),
        (["--labeled", "a.h5", "--labeled", "b.h5"], "prepare A B"),
        (["--set", "batch_size"], "KEY=VALUE"),
        (["--set", "head=gaussian", "--set", "weighting=epistemic"], "allows only"),
        (["--time-limit", "soon"], "such as 90s"),
        (["--label-fraction", "0.01"], "training needs 10"),
        (["--test", "1.5"], "between 0 and 1"),
        (["--set", "device=cuda:99"], "not available"),
        (["--select", "best"], "'ppp'"),
        (["--config", "empty.xyz"], "not a TOML or JSON"),
        (["--proxy", "xtb"], "--recipe auto"),
        (["--init", "."], "not a run"),
        (["--valid", "hartree.h5"], "is in eV in"),
        (["--set", "unlabeled=embedded.h5"], "mix_geometries"),
    ],
)
def test_invalid_input_gives_one_error_and_no_output(arguments, message, cli, make_options, sample):
    Path("empty.xyz").touch()
    molecules = sources.load_molecules(sample.other)
    cache.write(Path("hartree.h5"), replace(molecules, labels={"homo": Label(np.ones(60), "a.u.")}))
    cache.write(Path("embedded.h5"), replace(molecules, embedded=np.ones(60, bool)))
    output = cli("train", *make_options("paper"), *arguments, code=1).stderr
    assert message in output
    assert output.count("error:") == 1
    assert not Path("runs").exists()


@pytest.mark.parametrize("recipe", ["paper", "auto"])
@pytest.mark.parametrize("count", [10, 50])
def test_intervals_are_finite_for_few_labels(recipe, count, cli, make_options, sample):
    cache.write(Path("few.h5"), sources.load_molecules(sample.labeled).take(np.arange(count)))
    cli("train", *make_options(recipe, labeled="few.h5", unlabeled=None, teachers=5 * (recipe == "auto")), "-o", "run")
    assert get_scores(cli, "run", sample.other)["coverage90"] > 0.5


def test_stored_config_rederives_pooling_for_new_target(cli, get_trained_run):
    cli("train", "--config", get_trained_run("supervised") / "config.json", "--target", "u0", "-o", "run")
    assert RunDirectory(Path("run")).read_config().settings["pooling"] == "sum"


def test_init_excludes_learned_labels_from_validation(cli, make_options, sample, get_trained_run):
    source_run = get_trained_run("supervised")
    held_out_ids = {
        *sources.load_molecules(source_run / "valid.h5").ids,
        *sources.load_molecules(source_run / "test.h5").ids,
    }
    cli("train", *make_options("supervised", split_seed=5), "--init", source_run, "-o", "run")
    assert set(sources.load_molecules("run/valid.h5").ids) <= held_out_ids
