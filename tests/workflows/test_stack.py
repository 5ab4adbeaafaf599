"""The stack of recipe auto: cross-validation, the choice of the predictor, and initial weights."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from ase.build import molecule

from pseudosig_cli import api
from pseudosig_cli.data import cache
from pseudosig_cli.data.io import sources
from pseudosig_cli.data.molecules import Label, concatenate_molecules
from pseudosig_cli.filesystem import get_cache_directory
from pseudosig_cli.inference import descriptors
from pseudosig_cli.proxy import xtb_cache
from pseudosig_cli.proxy.labels import MOLECULE_COLUMNS, compute_xtb_labels
from pseudosig_cli.storage.run_directory import RunDirectory
from pseudosig_cli.training import pipeline
from pseudosig_cli.training.dataset import TrainingDataset
from pseudosig_cli.training.splitting import load_split

from .test_auto import SMALL_DATA, read_stages
from .test_train import get_scores, read_pseudo_labels


def read_metadata(directory):
    return RunDirectory(Path(directory)).read_config().metadata


def write_labels(path, molecules, **values):
    labels = {name: Label(column, "eV") for name, column in values.items()}
    cache.write(Path(path), replace(molecules, labels={**molecules.labels, **labels}))


@pytest.mark.parametrize("target", ["homo", "u0"])
def test_stack_is_no_worse_than_its_parts(target, make_settings, tmp_path):
    settings = make_settings(
        "auto", label_fraction=0.35, episodes=0, target=target
    )  # a pool of over 5 times the labels
    maes = read_metadata(api.train(tmp_path, **settings))["cross_validation_mae"]
    assert set(maes) == {"constant", "linear_xtb", "fingerprint_ridge", "kernel", "networks", "stack"}
    assert maes["stack"] <= min(maes["kernel"], maes["networks"]) + 1e-12
    assert maes["stack"] < maes["constant"]


def test_networks_are_scored_only_on_labels_outside_warm_start(get_trained_run):
    model = api.load(get_trained_run("auto")).model  # 96 labels; its pool is too small to replace them
    assert np.isfinite(model.artifacts.held_out_predictions["student"].mean).sum() == 24
    kernel = model.artifacts.stack.kernel
    assert len(kernel.features.pretraining_hashes) == 72
    assert not [name for name in kernel.process.blocks if "encoder" in name]


@pytest.mark.parametrize("are_teachers_exact", [False, True])
def test_stack_keeps_teachers_only_if_they_help(are_teachers_exact, make_settings, tmp_path, monkeypatch):
    def train_teachers(trainer, dataset, initial_model, train=pipeline.train_teachers):
        labels = dataset.labels[dataset.kernel_indices]
        mean = labels if are_teachers_exact else np.full(len(labels), 100.0)
        return replace(train(trainer, dataset, initial_model), out_of_fold_mean=mean)

    monkeypatch.setattr(pipeline, "train_teachers", train_teachers)
    model = api.load(api.train(tmp_path, **make_settings("auto", episodes=0, **SMALL_DATA))).model
    maes = model.metadata["cross_validation_mae"]
    assert len(model.artifacts.stack.members) == (2 if are_teachers_exact else 0)
    assert maes["stack"] == pytest.approx(0 if are_teachers_exact else maes["kernel"], abs=1e-9)


@pytest.mark.parametrize("target", ["homo", "u0"])
def test_evaluate_scores_held_out_predictions_of_every_label(target, cli, make_options):
    output = cli("train", *make_options("auto", target=target, episodes=0, **SMALL_DATA), "-o", "run").stderr
    scores = get_scores(cli, "run")
    assert read_metadata("run")["labels"] == {"train": 36, "valid": 0, "test": 0}
    assert (scores["data"], scores["n"]) == ("cross-validation", 36)
    assert f"{scores['mae']:.4g} for the stack" in " ".join(output.split())
    assert scores["mae"] == pytest.approx(api.info("run")["valid_mae"])
    [path] = [path for path in Path("run").glob("*.h5") if target in cache.read(path).labels]
    assert get_scores(cli, "run", path)["mae"] < scores["mae"]  # the stored model has learned these labels


@pytest.mark.parametrize("stack_bias", [0, 10])
def test_student_predicts_only_if_validation_prefers_it(stack_bias, cli, make_options, sample, monkeypatch):
    def predict_with_bias(dataset, predictor, indices, predict=TrainingDataset.predict):
        prediction = predict(dataset, predictor, indices)
        return replace(prediction, mean=prediction.mean + stack_bias)

    monkeypatch.setattr(TrainingDataset, "predict", predict_with_bias)
    output = cli("train", *make_options("auto", valid=sample.other, **SMALL_DATA), "-o", "run").stderr
    scores = get_scores(cli, "run")
    predictor = "student" if stack_bias else "stack"
    assert ("labels the pool itself" in " ".join(output.split())) == scores["network_only"] == bool(stack_bias)
    assert scores["mae"] == pytest.approx(read_metadata("run")["validation_mae"][predictor], rel=1e-4)
    assert abs(read_pseudo_labels("run")["values"].mean()) < 3


def test_validation_molecules_without_proxy_do_not_count_against_stack(cli, make_options, sample):
    for name, count in {"labeled": 120, "other": 25}.items():
        molecules = sources.load_molecules(getattr(sample, name))
        has_proxy = np.arange(len(molecules)) < count
        write_labels(f"{name}.h5", molecules, cheap=np.where(has_proxy, molecules.labels["homo"].values + 1, np.nan))
    options = make_options("auto", labeled="labeled.h5", valid="other.h5", proxy="cheap", **SMALL_DATA)
    assert "MAE on 25 validation molecules" in cli("train", *options, "-o", "run").stderr
    assert read_metadata("run")["validation_mae"]["stack"] < 0.01


def test_constant_label_is_predicted(cli, make_options, sample):
    write_labels("constant.h5", sources.load_molecules(sample.other), homo=np.full(60, -6.5))
    cli("train", *make_options("auto", labeled="constant.h5", unlabeled=None, label_fraction=0.5), "-o", "run")
    scores = get_scores(cli, "run", "constant.h5")
    assert scores["n"] > 55 and scores["mae"] < 1e-6


def test_kernel_model_refuses_other_rdkit_descriptors(cli, get_trained_run, sample, monkeypatch):
    run = get_trained_run("auto")
    probes = descriptors.compute_probe_descriptors()
    monkeypatch.setattr(descriptors, "compute_probe_descriptors", lambda: probes + 0.01)
    assert "computes other descriptors" in cli("evaluate", run, code=1).stderr
    assert get_scores(cli, run, "--network-only")["n"] == 24


def test_init_run_after_suggest_reuses_warm_start(cli, make_settings, get_trained_run, sample):
    source = get_trained_run("auto")
    cli("pseudolabel", source, sample.other, "--suggest", 10, "-o", "next.xyz")
    other = sources.load_molecules(sample.other)
    suggested = other.take(np.flatnonzero(np.isin(other.ids, sources.load_molecules("next.xyz").ids)))
    cache.write(Path("more.h5"), concatenate_molecules([sources.load_molecules(sample.labeled), suggested]))
    settings = make_settings("auto", labeled="more.h5", unlabeled=None, init=str(source))
    del settings["warm_epochs"]
    api.train("path with spaces", **settings)
    assert read_stages("path with spaces") == {"teacher", "labels"}
    assert read_metadata("path with spaces")["labels"]["train"] == 130
    assert get_scores(cli, "path with spaces", sample.other)["mae"] < 0.2


def test_init_run_that_learned_labels_gets_no_teachers(cli, make_settings, get_trained_run):
    source = get_trained_run("supervised")
    settings = make_settings("auto", init=str(source), unlabeled=None, proxy="none")
    with pytest.raises(api.PseudosigError, match="too narrow"):
        api.train("refused", **settings)
    del settings["teachers"]
    api.train("run", **settings)
    assert read_stages("run") == {"labels"}
    learned_ids = set(cache.read(source / "structures.h5").ids)
    assert not learned_ids & set(cache.read(Path("run/valid.h5")).ids)


@pytest.mark.parametrize("target", ["lumo", "u0"])
def test_init_file_replaces_warm_start(target, cli, make_settings, sample, clear_encoder_cache):
    settings = make_settings("auto", episodes=0, **SMALL_DATA)
    api.train("source", **settings, init="none")
    [cached] = (get_cache_directory() / "warm").glob("*.safetensors")  # an EncoderArtifact
    shutil.copy(cached, "encoder.safetensors")
    del settings["warm_epochs"], settings["backbone_options"]
    api.train("run", **settings, init="encoder.safetensors", target=target)
    assert read_stages("run") == read_stages("source") - {"warm start"} == {"teacher", "labels"}
    expected, actual = map(safetensors.numpy.load_file, ("encoder.safetensors", "run/model.safetensors"))
    name = "encoder.readout.output.weight"
    np.testing.assert_array_equal(actual[f"stack.pretrained.{name}"], expected[name])
    Path("encoder.safetensors").unlink()
    assert get_scores(cli, "run", sample.other)["mae"] < 1  # eV


def test_pseudo_labels_are_accurate_without_auxiliary_methods_on_the_pool(get_trained_run, sample):
    run = get_trained_run("auto")
    model = api.load(run).model
    split, _ = load_split(model.config)
    pseudo_labels = safetensors.numpy.load_file(run / "checkpoint.safetensors")
    molecules = split.molecules.take(pseudo_labels["pseudo_labels.indices"])
    values = model.artifacts.scaler.destandardize(molecules.composition, pseudo_labels["pseudo_labels.values"])
    pool = sources.load_molecules(sample.pool)
    labels = dict(zip(pool.ids, pool.labels["homo"].values, strict=True))
    mae = np.abs(values - [labels[name] for name in molecules.ids]).mean()
    assert mae < 1.5 * api.evaluate(run, sample.pool)["mae"]


def test_unfinished_run_predicts_with_its_kernel_model(make_settings, sample, tmp_path):
    def interrupt_training(event):
        if isinstance(event, api.Progress) and event.task == "training":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), api.listening(interrupt_training):
        api.train(tmp_path, **make_settings("auto", episodes=0))
    labels = cache.read(sample.other).labels["homo"].values
    scores = api.evaluate(tmp_path, sample.other)
    assert scores["mae"] < 0.5 * np.abs(labels - np.median(labels)).mean() and scores["coverage90"] > 0.75
    with pytest.raises(api.PseudosigError, match="has not finished"):
        api.pseudolabel(tmp_path, sample.other, tmp_path / "next.csv", suggest=3)


@pytest.mark.parametrize(
    ("source", "expected_methods"),
    [("GFN2", {"GFN2"}), ("IPEA1", {"GFN2", "GFN1", "IPEA1"}), ("solvation", {"GFN2", "GFN2/ALPB"})],
)
def test_prediction_runs_only_the_xtb_methods_that_help(source, expected_methods, sample, tmp_path, monkeypatch):
    monkeypatch.setattr("pseudosig_cli.training.stacking.MAX_OMISSION_SIZE", 100)  # of the 120 labels
    molecules = sources.load_molecules(sample.labeled)
    mask = np.ones(len(molecules), bool)
    proxy, _ = compute_xtb_labels(molecules, np.arange(len(molecules)), auxiliary_mask=mask, solvation_mask=mask)
    values = proxy.solvation_energy
    if source != "solvation":
        values = proxy.molecules[:, MOLECULE_COLUMNS.index((source, "lumo"))]
    noise = 0.1 * values.std() * np.random.default_rng(0).normal(size=len(values))
    write_labels(tmp_path / "labeled.h5", molecules, synthetic=values + noise)
    run = api.train(tmp_path / "run", labeled=tmp_path / "labeled.h5", target="synthetic", teachers=0, first_epochs=0.1)

    methods = set()

    def record_method(molecules, method, index, compute_key=xtb_cache.compute_key):
        methods.add(method)
        return compute_key(molecules, method, index)

    monkeypatch.setattr(xtb_cache, "compute_key", record_method)
    assert np.isfinite(api.load(run).predict(molecule("CH3CH2OH")).value).all()
    assert methods == expected_methods
    assert len(api.load(run).model.artifacts.stack.kernel.process.coefficients) == 120
