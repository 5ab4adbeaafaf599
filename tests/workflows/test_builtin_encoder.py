import numpy as np
import pytest
from ase.build import molecule

from pseudosig_cli import api
from pseudosig_cli.config.choices import BUILTIN_ENCODER_PATH
from pseudosig_cli.data import splits
from pseudosig_cli.data.graph_hash import compute_graph_hashes
from pseudosig_cli.data.io import sources
from pseudosig_cli.storage.encoder_store import EncoderArtifact
from pseudosig_cli.storage.run_directory import RunDirectory
from pseudosig_cli.workflows import train_target


@pytest.fixture(scope="module")
def settings(sample):
    return {"labeled": str(sample.labeled), "proxy": "none", "teachers": 2, "first_epochs": 3, "device": "cpu"}


@pytest.fixture(scope="module")
def run(settings, tmp_path_factory):
    return api.train(tmp_path_factory.mktemp("run"), **settings)


@pytest.fixture
def new_molecules():
    return [molecule("CH3CH2SH"), molecule("Na2")]


def test_default_start_beats_random_weights_at_equal_steps(run, settings, sample, tmp_path):
    control = api.train(tmp_path, **settings, init="none")
    assert [RunDirectory(path).read_config().settings["init"] for path in (run, control)] == ["builtin", None]
    mae, control_mae = (api.evaluate(path, sample.other, network_only=True)["mae"] for path in (run, control))
    assert mae < 0.6 * control_mae


@pytest.mark.parametrize(
    "overrides", [{"recipe": "supervised"}, {"backbone": "schnet"}, {"backbone_options.layers": 1}]
)
def test_other_recipes_and_networks_start_from_random_weights(overrides, settings, tmp_path):
    api.train(tmp_path, **settings | {"teachers": 0, "correction": False, "first_epochs": 0.1} | overrides)
    assert RunDirectory(tmp_path).read_config().settings["init"] is None


@pytest.mark.parametrize("network_only", [False, True])
def test_element_without_labels_is_predicted_only_if_the_encoder_knows_it(network_only, run, new_molecules):
    prediction = api.load(run).predict(new_molecules, network_only=network_only)
    assert np.isfinite(prediction.value).tolist() == [True, False] and prediction.unfamiliar.all()
    assert prediction.note.tolist() == ["no labelled molecule has S", "training never saw element Na"]


def test_extensive_target_refuses_an_element_without_labels(settings, new_molecules, tmp_path):
    api.train(tmp_path, **settings | {"teachers": 0, "first_epochs": 0.1}, target="u0")
    assert np.isnan(api.load(tmp_path).predict(new_molecules).value).all()


def test_interrupted_run_resumes_after_the_encoder_is_replaced(run, settings, sample, tmp_path, monkeypatch):
    def interrupt_training(event):
        if isinstance(event, api.Progress) and event.task == "training":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), api.listening(interrupt_training):
        api.train(tmp_path, **settings)
    monkeypatch.setattr(train_target, "BUILTIN_ENCODER_PATH", tmp_path / "absent.safetensors")
    api.train(tmp_path, resume=True)
    assert api.evaluate(tmp_path, sample.other)["mae"] == pytest.approx(api.evaluate(run, sample.other)["mae"])


def test_encoder_has_seen_no_qm9_molecule_that_experiments_score():
    train, valid, test = splits.get_qm9_split()
    molecules = sources.load_molecules("qm9").take(np.concatenate([train[:11_000], valid, test]))
    seen_hashes = EncoderArtifact.load(BUILTIN_ENCODER_PATH).training_hashes
    # Of 10⁹ pairs of 32-bit hashes, one or two collide by chance.
    assert np.isin(compute_graph_hashes(molecules).astype(np.uint32), seen_hashes).sum() <= 3
    assert BUILTIN_ENCODER_PATH.stat().st_size < 10_000_000


def test_many_validation_labels_calibrate_the_students_own_variance(settings, sample, tmp_path, monkeypatch):
    monkeypatch.setattr("pseudosig_cli.training.result.MIN_VARIANCE_CALIBRATION_SIZE", 200)
    api.train(tmp_path, **settings | {"teachers": 0, "correction": False, "valid": str(sample.pool)})
    prediction, _ = api.load(tmp_path).model.predict(sources.load_molecules(sample.other))
    ratios = prediction.std / np.sqrt(prediction.epistemic + prediction.aleatoric)
    assert np.isclose(ratios, np.nanmin(ratios), rtol=0.2).mean() > 0.5
    assert api.evaluate(tmp_path, sample.other)["coverage90"] > 0.8
