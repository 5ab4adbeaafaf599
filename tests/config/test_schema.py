"""Parsing settings, and the tags that select them."""

from pathlib import Path

import pytest

from pseudosig_cli.config.schema import parse_duration
from pseudosig_cli.storage.model_file import load_config
from pseudosig_cli.storage.run_directory import RunDirectory
from pseudosig_cli.training.planner import compute_settings_hash

STORED_DIRECTORY = Path(__file__).parents[1] / "storage/stored"


def test_parse_duration_accepts_units():
    assert [parse_duration(text) for text in ("90", "90s", "15m", "15 min", "1.5H", "1h30m")] == [
        90,
        90,
        900,
        900,
        5400,
        5400,
    ]


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("name", ["paper", "auto", "interrupted-auto"])
def test_schedule_tags_reproduce_stored_settings_hash(version, name):
    config, metadata = load_config(RunDirectory(STORED_DIRECTORY / f"format-{version}" / name))
    sizes = metadata["labels"]["train"], metadata["pool"]
    assert compute_settings_hash(config, *sizes) == config.schedule.settings_hash
    assert compute_settings_hash(config.model_copy(update={"seed": 9}), *sizes) == config.schedule.settings_hash
    assert compute_settings_hash(config.model_copy(update={"batch_size": 9}), *sizes) != config.schedule.settings_hash
