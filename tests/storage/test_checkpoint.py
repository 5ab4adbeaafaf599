import numpy as np
import pytest
import safetensors.numpy
import torch

from pseudosig_cli.config.schedule import Schedule
from pseudosig_cli.storage.checkpoint import Checkpoint, merge_checkpoint_update
from pseudosig_cli.storage.run_directory import CHECKPOINT_FILE, CHECKPOINT_UPDATE_FILE


def build_models():
    return {name: torch.nn.Linear(8, 8) for name in "abc"}


def assert_loads_state(path, expected):
    actual = Checkpoint.load(path, build_models())
    for name, model in expected.models.items():
        torch.testing.assert_close(actual.models[name].state_dict(), model.state_dict(), rtol=0, atol=0)
    assert actual.progress == expected.progress and actual.pseudo_labels.keys() == expected.pseudo_labels.keys()


@pytest.fixture
def checkpoint(tmp_path):
    """Saved twice. In between, one matrix and the progress have changed, and an array has been removed."""
    schedule = Schedule(stages=[{"name": "labels", "rounds": [1, 1]}], valid_size=0, pool_size=0)
    checkpoint = Checkpoint.create(schedule, build_models())
    checkpoint.pseudo_labels = {"indices": np.arange(3)}
    checkpoint.save(tmp_path / CHECKPOINT_FILE)
    checkpoint.models["b"].weight.data += 1
    checkpoint.progress.completed_rounds[0].append(1)
    checkpoint.pseudo_labels = {}
    checkpoint.save(tmp_path / CHECKPOINT_FILE)
    return checkpoint


def test_update_holds_only_changed_arrays_and_merges(checkpoint, tmp_path):
    assert list(safetensors.numpy.load_file(tmp_path / CHECKPOINT_UPDATE_FILE)) == ["models.b.weight"]
    assert_loads_state(tmp_path / CHECKPOINT_FILE, checkpoint)
    merge_checkpoint_update(tmp_path / CHECKPOINT_FILE)
    assert [path.name for path in tmp_path.iterdir()] == [CHECKPOINT_FILE]
    assert_loads_state(tmp_path / CHECKPOINT_FILE, checkpoint)


def test_update_of_an_earlier_checkpoint_is_ignored(checkpoint, tmp_path):
    stale_update = (tmp_path / CHECKPOINT_UPDATE_FILE).read_bytes()
    for model in checkpoint.models.values():
        model.weight.data += 1
    checkpoint.save(tmp_path / CHECKPOINT_FILE)
    assert not (tmp_path / CHECKPOINT_UPDATE_FILE).exists()
    (tmp_path / CHECKPOINT_UPDATE_FILE).write_bytes(stale_update)  # as after a crash before its removal
    assert_loads_state(tmp_path / CHECKPOINT_FILE, checkpoint)
