"""Objects as named arrays."""

from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
import torch

from pseudosig_cli import api
from pseudosig_cli.data import cache
from pseudosig_cli.data.molecules import Label
from pseudosig_cli.storage.run_directory import MODEL_FILE, RunDirectory
from pseudosig_cli.storage.serialization import STORED_KEYS, write_arrays

STORED_AUTO_RUN = Path(__file__).with_name("stored") / "format-3/auto"


def assert_deep_equal(actual, expected):
    """Compare by Python field, independently of the stored keys, and return the stored types that were visited."""
    assert type(actual) is type(expected)
    if type(expected) in STORED_KEYS:
        pairs = [(getattr(actual, field.name), getattr(expected, field.name)) for field in fields(expected)]
        return {type(expected)}.union(*(assert_deep_equal(*pair) for pair in pairs))
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        return set().union(*(assert_deep_equal(actual[key], expected[key]) for key in expected))
    if isinstance(expected, list):
        return set().union(*(assert_deep_equal(*pair) for pair in zip(actual, expected, strict=True)))
    if isinstance(expected, torch.nn.Module):
        torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    else:
        np.testing.assert_equal(actual, expected)
    return set()


@pytest.mark.parametrize("value_type", STORED_KEYS, ids=lambda value_type: value_type.__name__)
def test_stored_keys_name_every_field_once(value_type):
    keys = STORED_KEYS[value_type].split()
    assert len(keys) == len(set(keys)) == len(fields(value_type))


def test_every_stored_type_round_trips(get_trained_run, sample, make_settings, tmp_path, monkeypatch):
    molecules = cache.read(sample.labeled).take(np.arange(15))
    atom_labels = {"x": Label(molecules.positions[:, 0], "")}
    cache.write(tmp_path / "atoms.h5", replace(molecules, atom_labels=atom_labels))
    settings = make_settings("supervised", labeled=str(tmp_path / "atoms.h5"), target="x", condition="gap")
    monkeypatch.setattr("pseudosig_cli.training.result.MIN_VARIANCE_CALIBRATION_SIZE", 1)
    variance_run = api.train(tmp_path / "variance", **settings | {"condition": []})
    atom_run = api.train(tmp_path / "atoms", **settings)
    visited_types = set()
    for index, source in enumerate(
        [STORED_AUTO_RUN, get_trained_run("auto"), get_trained_run("paper"), atom_run, variance_run]
    ):
        model = api.load(source).model
        run = RunDirectory(tmp_path / str(index))
        run.write_config(model.config.to_settings(), model.metadata)
        write_arrays(run / MODEL_FILE, model.artifacts)
        visited_types |= assert_deep_equal(api.load(run.path).model.artifacts, model.artifacts)
    assert visited_types == set(STORED_KEYS)
