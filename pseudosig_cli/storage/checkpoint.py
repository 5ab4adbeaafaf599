"""All state that changes during training. Batch order and random numbers follow from the seed and the progress.

It is stored as a complete checkpoint, which is valid alone, and an update with the arrays that have changed since.
"""

import math
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import BaseModel

from pseudosig_cli.config.schedule import Schedule
from pseudosig_cli.nn.model import PropertyModel
from pseudosig_cli.storage import migrations
from pseudosig_cli.storage.run_directory import CHECKPOINT_UPDATE_FILE
from pseudosig_cli.storage.serialization import (
    ArrayDict,
    encode_value,
    filter_by_prefix,
    load_module_state,
    read_arrays,
    write_arrays,
)

MAX_UPDATE_FRACTION = 0.5  # of the bytes; a larger update is written as a complete checkpoint


class TrainingProgress(BaseModel):
    """The checkpoint's header. Renaming a field needs an alias."""

    completed_rounds: list[list[int]]  # for each stage, the step count of each finished round
    seconds: float = 0.0
    has_best_model: bool = False
    best_mae: float = math.inf
    best_episode: int = 0
    history: list[dict[str, Any]] = []


@dataclass
class Checkpoint:
    schedule: Schedule  # as planned; under a time limit the step counts in `progress` differ
    models: dict[str, PropertyModel]
    progress: TrainingProgress
    optimizer_states: dict[int, ArrayDict] = field(default_factory=dict)  # by index of an unfinished stage
    pseudo_labels: ArrayDict = field(default_factory=dict)  # of the latest episode
    _base_id: str = ""  # of the complete checkpoint that `save` wrote last
    _base_bytes: dict[str, bytes] = field(default_factory=dict, repr=False)  # its arrays

    @classmethod
    def create(cls, schedule: Schedule, models: dict[str, PropertyModel]) -> Self:
        return cls(schedule, models, TrainingProgress(completed_rounds=[[] for _ in schedule.stages]))

    @classmethod
    def load(cls, path: Path, models: dict[str, PropertyModel]) -> Self:
        """Read `path`, loading its weights into `models`."""
        with read_checkpoint(path) as (arrays, header):
            if "position" in header:
                arrays, header = migrations.migrate_checkpoint_v3_to_v4(arrays, header)
            for name, model in models.items():
                load_module_state(model, filter_by_prefix(arrays, f"models.{name}"))
            stage_indices = {int(key.split(".")[0]) for key in filter_by_prefix(arrays, "optimizer")}
            return cls(
                Schedule(**header["schedule"]),
                models,
                TrainingProgress(**header["progress"]),
                {index: filter_by_prefix(arrays, f"optimizer.{index}") for index in stage_indices},
                filter_by_prefix(arrays, "pseudo_labels"),
            )

    def save(self, path: Path) -> None:
        """Every call must pass the same `path`."""
        content = {"models": self.models, "optimizer": self.optimizer_states, "pseudo_labels": self.pseudo_labels}
        arrays = encode_value(content)
        header = {"schedule": self.schedule.model_dump(), "progress": self.progress.model_dump()}
        changed = {key: array for key, array in arrays.items() if array.tobytes() != self._base_bytes.get(key)}
        if _count_bytes(changed) <= MAX_UPDATE_FRACTION * _count_bytes(arrays):
            header_fields = {"base_id": self._base_id, "keys": list(arrays)}
            write_arrays(path.with_name(CHECKPOINT_UPDATE_FILE), changed, header | header_fields)
        else:
            self._base_id = _write_complete_checkpoint(path, arrays, header)
            self._base_bytes = {key: array.tobytes() for key, array in arrays.items()}

    def is_stage_started(self, stage_index: int) -> bool:
        return bool(self.progress.completed_rounds[stage_index])

    def get_remaining_rounds(self, stage_index: int) -> list[int]:
        """Return the planned step counts of the stage's unfinished rounds."""
        return self.schedule.stages[stage_index].rounds[len(self.progress.completed_rounds[stage_index]) :]

    def skip_stage(self, stage_index: int) -> None:
        """Count the stage's remaining rounds as finished."""
        self.progress.completed_rounds[stage_index] += self.get_remaining_rounds(stage_index)

    def drop_stages_from(self, stage_index: int) -> None:
        self.schedule = self.schedule.model_copy(update={"stages": self.schedule.stages[:stage_index]})
        del self.progress.completed_rounds[stage_index:]

    def get_actual_schedule(self) -> Schedule:
        """Return the schedule with the step counts that the finished rounds took."""
        stages = [
            stage.model_copy(
                update={"rounds": self.progress.completed_rounds[index] + self.get_remaining_rounds(index)}
            )
            for index, stage in enumerate(self.schedule.stages)
        ]
        return self.schedule.model_copy(update={"stages": stages})

    def store_optimizer_state(self, stage_index: int, state: Mapping[str, torch.Tensor]) -> None:
        self.optimizer_states[stage_index] = encode_value(state) if self.get_remaining_rounds(stage_index) else {}

    def restore_optimizer_state(self, stage_index: int, state: Mapping[str, torch.Tensor]) -> None:
        for name, array in migrations.name_optimizer_state(self.optimizer_states.get(stage_index, {}), state).items():
            state[name].copy_(torch.from_numpy(array))


@contextmanager
def read_checkpoint(path: Path) -> Iterator[tuple[ArrayDict, Any]]:
    """Like `read_arrays`, with the update applied, unless a crash has left that of an earlier checkpoint."""
    update_path = path.with_name(CHECKPOINT_UPDATE_FILE)
    with read_arrays(path) as (arrays, header):
        if update_path.exists():
            with read_arrays(update_path) as (changed, update_header):
                if update_header.pop("base_id") == header.get("id"):
                    arrays |= changed
                    arrays = {key: arrays[key] for key in update_header.pop("keys")}
                    header = update_header
        yield arrays, header


def merge_checkpoint_update(path: Path) -> None:
    """Make `path` the only file of the checkpoint."""
    if path.with_name(CHECKPOINT_UPDATE_FILE).exists():
        with read_checkpoint(path) as (arrays, header):
            _write_complete_checkpoint(path, arrays, header)


def _write_complete_checkpoint(path: Path, arrays: ArrayDict, header: dict[str, Any]) -> str:
    """Return the ID by which updates refer to it."""
    checkpoint_id = secrets.token_hex(8)
    write_arrays(path, arrays, header | {"id": checkpoint_id})
    path.with_name(CHECKPOINT_UPDATE_FILE).unlink(missing_ok=True)
    return checkpoint_id


def _count_bytes(arrays: ArrayDict) -> int:
    return sum(array.nbytes for array in arrays.values())
