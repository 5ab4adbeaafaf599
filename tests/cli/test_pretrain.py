"""`pseudosig pretrain`, on a few dozen small molecules."""

import gzip
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ase.build import molecule

from pseudosig_cli import api
from pseudosig_cli.backbone.batches import MoleculeStore
from pseudosig_cli.config.schema import ModelConfig
from pseudosig_cli.data import cache
from pseudosig_cli.data.graph_hash import compute_graph_hashes
from pseudosig_cli.data.io import sources
from pseudosig_cli.filesystem import get_cache_directory
from pseudosig_cli.inference.ensemble import run_model
from pseudosig_cli.nn.model import build_model
from pseudosig_cli.proxy.labels import MOLECULE_COLUMNS, compute_xtb_labels
from pseudosig_cli.storage.encoder_store import EncoderArtifact
from pseudosig_cli.storage.serialization import load_module_state
from pseudosig_cli.workflows import pretrain

SMILES = [f"{'C' * length}{end}" for length in range(1, 4) for end in ("O", "N", "F", "=O", "#N", "Cl")]
SMILES += ["C[NH3+]", "CC(=O)[O-]", "C[CH2]"]
SETTINGS = {"backbone_options": {"features": 32, "layers": 1}, "batch_size": 8, "device": "cpu", "max_steps": 3}
OPTIONS = [f"--set={key}={json.dumps(value)}" for key, value in SETTINGS.items()]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, sample):
    """An encoder of a SMILES file, with a header and two invalid entries, and of 20 QM9 structures."""
    directory = tmp_path_factory.mktemp("pretrain")
    lines = ["smiles name", "# comment", "CC.O", *(f"{smiles} name{index}" for index, smiles in enumerate(SMILES))]
    corpus = [directory / "corpus.smi.gz", directory / "structures.h5"]
    corpus[0].write_bytes(gzip.compress("\r\n".join(lines).encode("utf-8-sig")))
    pool = sources.load_molecules(sample.pool)
    is_held_out = compute_graph_hashes(pool) % 50 == 0
    molecules = pool.take(np.concatenate([np.flatnonzero(is_held_out)[:2], np.flatnonzero(~is_held_out)[:18]]))
    cache.write(corpus[1], molecules)
    events = []
    with api.listening(events.append):
        settings = SETTINGS | {"max_steps": 250, "learning_rate": 0.02}
        path = api.pretrain(corpus, directory / "encoder.safetensors", **settings)
    shards = {shard: shard.read_bytes() for shard in (get_cache_directory() / "corpus").iterdir()}
    return SimpleNamespace(corpus=corpus, molecules=molecules, path=path, summary=events[-1].text, shards=shards)


def test_encoder_predicts_xtb_labels_and_reports_validation_errors(trained):
    artifact = EncoderArtifact.load(trained.path)
    config = ModelConfig(backbone="painn", backbone_options=artifact.metadata["backbone_options"], pooling="mean")
    model = build_model(config, 0)
    load_module_state(model.encoder, artifact.weights)
    indices = np.arange(len(trained.molecules))
    store = MoleculeStore(trained.molecules, model.encoder.backbone.cutoff, torch.device("cpu"))
    channels = run_model(model, store, indices, with_features=True).channels[:, artifact.proxy_scaler.channels]
    expected = compute_xtb_labels(trained.molecules, indices)[0].molecules
    for name in ("lumo", "energy"):
        column = MOLECULE_COLUMNS.index(("GFN2", name))
        scaler = artifact.proxy_scaler.molecule_scalers[column]
        errors = np.abs(scaler.destandardize(trained.molecules.composition, channels[:, column]) - expected[:, column])
        assert errors[2:].mean() < 0.5 * np.abs(expected[2:, column] - np.median(expected[2:, column])).mean()
        reported = artifact.metadata["validation_mae"]["structures"][f"GFN2 {name}"]
        assert reported == pytest.approx(errors[:2].mean(), abs=1e-3)
    is_seen = np.isin(compute_graph_hashes(trained.molecules).astype(np.uint32), artifact.training_hashes)
    assert is_seen.tolist() == [False] * 2 + [True] * 18


def test_info_describes_encoder(cli, trained):
    description = json.loads(cli("info", trained.path, "--json").stdout)
    assert (description["steps"], description["molecules_seen"], description["finished"]) == (250, 2000, True)
    assert description["elements"] == ["H", "C", "N", "O", "F", "Cl"]
    assert description["ion_count"] >= 2 and description["radical_count"] >= 1
    columns = [(column["method"], column["name"]) for column in description["molecule_columns"]]
    assert columns[:10] == MOLECULE_COLUMNS and len(columns) == 17
    assert "Of 43 corpus entries" in trained.summary and " 2 excluded or invalid" in trained.summary
    assert "H, C, N, O, F, Cl" in cli("info", trained.path).stdout


def test_untrained_elements_get_group_or_mean_embedding(trained):
    table = EncoderArtifact.load(trained.path).weights["backbone.embedding.weight"]
    np.testing.assert_array_equal(table[[14, 15, 34, 35, 53]], table[[6, 7, 8, 17, 17]])  # Si, P, Se, Br, I
    for number in (2, 3, 5, 26, 63):  # He, Li, B, Fe, Eu
        np.testing.assert_allclose(table[number], table[[1, 6, 7, 8, 9, 17]].mean(0), atol=1e-6)


def test_resume_continues_weights_and_rebuilds_only_damaged_shard(cli, trained):
    path = Path(shutil.copy(trained.path, "encoder.safetensors"))
    assert "reached its limit" in cli("pretrain", *trained.corpus, "-o", path, "--resume").stderr
    assert path.read_bytes() == trained.path.read_bytes()

    damaged, intact = trained.shards
    damaged.write_bytes(trained.shards[damaged][:-8] + b"damaged!")
    inode = intact.stat().st_ino
    cli("pretrain", *trained.corpus, "-o", path, "--resume", "--set=max_steps=252", "--device=cpu")
    assert (damaged.read_bytes(), intact.stat().st_ino) == (trained.shards[damaged], inode)
    before, after = map(EncoderArtifact.load, (trained.path, path))
    assert after.metadata["history"][:-1] == before.metadata["history"]
    assert (after.metadata["steps"], after.metadata["settings"]["learning_rate"]) == (252, 0.02)
    assert 0 < max(np.abs(after.weights[key] - array).max() for key, array in before.weights.items()) < 0.01


def test_interrupted_run_resumes_to_its_limit(trained, tmp_path, monkeypatch):
    def interrupt(event):
        if isinstance(event, api.Progress) and event.detail.startswith("step 3,"):
            raise KeyboardInterrupt

    monkeypatch.setattr(pretrain, "MIN_ROUND_SECONDS", 0)
    monkeypatch.setattr(pretrain, "MAX_ROUND_SECONDS", 0)
    path = tmp_path / "encoder.safetensors"
    with api.listening(interrupt), pytest.raises(KeyboardInterrupt):
        api.pretrain(trained.corpus, path, resume=True, **SETTINGS | {"max_steps": 4})
    assert not api.info(path)["finished"]
    description = api.info(api.pretrain(trained.corpus, path, resume=True, device="cpu"))
    assert [record["steps"] for record in description["history"]] == [1, 2, 3, 4] and description["finished"]


def test_excluded_molecules_are_not_trained_on(cli, trained):
    Path("excluded.csv").write_text("smiles\nClC\nClCC\nClCCC\n")
    molecule("CH3CH2OH").write("ethanol.xyz")
    arguments = "pretrain", trained.corpus[0], "-o", "encoder.safetensors"
    cli(*arguments, "--exclude=excluded.csv", "--exclude=ethanol.xyz", *OPTIONS)
    artifact = EncoderArtifact.load(Path("encoder.safetensors"))
    [ethanol_hash] = compute_graph_hashes(sources.load_molecules("ethanol.xyz")).astype(np.uint32)
    assert "Cl" not in artifact.metadata["elements"] and ethanol_hash not in artifact.training_hashes
    assert ethanol_hash in EncoderArtifact.load(trained.path).training_hashes
    assert "same --exclude" in cli(*arguments, "--resume", "--set=max_steps=5", code=1).stderr


def test_init_keeps_scaler_elements_and_hashes(cli, trained):
    options = "--set=max_steps=1", "--device=cpu"
    cli("pretrain", trained.corpus[1], "-o", "new.safetensors", "--init", trained.path, *options)
    before, after = map(EncoderArtifact.load, (trained.path, Path("new.safetensors")))
    assert (after.metadata["steps"], after.metadata["elements"]) == (1, before.metadata["elements"])
    counts = after.metadata["molecules_by_element"]
    assert all(counts[symbol] >= count for symbol, count in before.metadata["molecules_by_element"].items())
    np.testing.assert_array_equal(after.training_hashes, before.training_hashes)
    np.testing.assert_array_equal(after.proxy_scaler.atom_scales, before.proxy_scaler.atom_scales)
    np.testing.assert_allclose(after.weights["readout.bias"], before.weights["readout.bias"], atol=1e-4)


def test_overlapped_labeling_extends_training_set(trained, tmp_path, monkeypatch):
    def interrupt_after_growth(event):
        if path.exists() and api.info(path)["molecules"] > 18:
            raise KeyboardInterrupt

    monkeypatch.setattr(pretrain, "OVERLAPPING_DEVICES", {"cpu"})
    monkeypatch.setattr(pretrain, "LABELING_FRACTIONS", {"cpu": 0})
    monkeypatch.setattr(pretrain, "MIN_ROUND_SECONDS", 0.5)
    path = tmp_path / "encoder.safetensors"
    (tmp_path / "new.smi").write_text("CS\nCCS\n")
    settings = SETTINGS | {"backbone": "schnet", "max_steps": None, "time_limit": 300}
    with api.listening(interrupt_after_growth), pytest.raises(KeyboardInterrupt):
        api.pretrain([trained.corpus[1], tmp_path / "new.smi"], path, **settings)
    description = api.info(path)
    assert description["history"][0]["molecules"] == 18 and "S" in description["elements"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.smi -o new.safetensors", "missing.smi: no such file"),
        ("empty.smi -o new.safetensors", "empty.smi holds no SMILES"),
        ("names.smi -o new.safetensors", "names.smi starts with 'ethanol'"),
        ("names.smi.gz -o new.safetensors", "names.smi.gz"),
        ("salt.smi -o new.safetensors", "None of the 1 corpus entries is usable"),
        ("salt.smi -o salt.smi --overwrite", "would overwrite the input"),
        ("salt.smi -o old.safetensors --init old.safetensors --overwrite", "would overwrite the input"),
        ("salt.smi -o old.safetensors", "already exists"),
        ("salt.smi -o old.safetensors --resume --overwrite", "only one"),
        ("salt.smi -o old.safetensors --resume --backbone schnet", "holds painn"),
        ("salt.smi -o new.pt", "ends in .safetensors"),
        ("salt.smi -o new.safetensors --init salt.smi", "salt.smi is damaged"),
        ("salt.smi -o new.safetensors --init missing", "not a file"),
        ("salt.smi -o new.safetensors --exclude names.smi", "not a valid SMILES"),
        ("salt.smi -o new.safetensors --set episodes=1", "Unknown setting 'episodes'"),
        ("salt.smi -o new.safetensors --set backbone_options.width=1", "backbone_options.width"),
        ("salt.smi -o new.safetensors --time-limit soon", "write a duration"),
        ("cached.h5 -o new.safetensors --time-limit 0.000001", "before the first step"),
    ],
)
def test_bad_input_gets_one_error_and_changes_no_file(cli, trained, arguments, message):
    for name, text in {"empty.smi": "", "names.smi": "ethanol CCO\n", "salt.smi": "[Na+].[Cl-]\n"}.items():
        Path(name).write_text(text)
    Path("names.smi.gz").write_bytes(trained.corpus[0].read_bytes()[:-20])
    shutil.copy(trained.path, "old.safetensors")
    shutil.copy(trained.corpus[1], "cached.h5")
    files = {path: path.read_bytes() for path in Path().iterdir()}
    stderr = cli("pretrain", *arguments.split(), code=1).stderr
    assert message in stderr and stderr.count("error: ") == 1
    assert {path: path.read_bytes() for path in Path().iterdir()} == files
