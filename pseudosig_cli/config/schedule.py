"""The stages of a run, counted in steps, and the learning rate within each."""

import math
from enum import StrEnum

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

MAX_REFERENCE_SIZE = 4096
MAX_KERNEL_SIZE = 12_000
MAX_INTERIM_SIZE = 1000  # labels of a kernel model that is replaced after pretraining
# Kernel weights that saw a label understate its held-out error, by about 12% with 50 labels and 5% with 500.
MAX_NESTED_SIZE = 400  # labels up to which they are refitted without it
MAX_OMISSION_SIZE = 1500  # labels on which the kernel model is tried without each optional xTB calculation
WARMUP_FRACTION = 0.03  # of a linearly decaying stage


class StageKind(StrEnum):
    """The values are the stage names in config.json and history.jsonl."""

    PRETRAINING = "warm start"
    TEACHER = "teacher"
    SUPERVISED = "labels"
    EPISODE = "episode"


class StoredModel(BaseModel):
    """Aliases are the stored and documented keys, so fields can be renamed."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, validate_by_name=True, serialize_by_alias=True
    )


class Stage(StoredModel):
    kind: StageKind = Field(alias="name")
    index: NonNegativeInt = 0  # the teacher's fold, from 0, or the episode, from 1
    rounds: list[PositiveInt] = Field(min_length=1)  # step counts between validations
    halvings: NonNegativeFloat | None = None  # of the learning rate; None: linear decay to zero

    @property
    def step_count(self) -> int:
        return sum(self.rounds)

    @property
    def episode(self) -> int:
        """0 for the stages before the episodes."""
        return self.index if self.kind == StageKind.EPISODE else 0

    @property
    def title(self) -> str:
        number = {StageKind.TEACHER: self.index + 1, StageKind.EPISODE: self.index}.get(self.kind)
        return f"{self.kind} {number}" if number else str(self.kind)

    def compute_rate_factors(self, round_index: int, step_count: int) -> list[float]:
        """Return each step's multiple of the peak learning rate.

        Every round covers an equal part of the decay, so the rate anneals fully for any `step_count`.
        """
        fractions = [(round_index + (step + 0.5) / step_count) / len(self.rounds) for step in range(step_count)]
        if self.halvings is None:
            return [min(fraction / WARMUP_FRACTION, (1 - fraction) / (1 - WARMUP_FRACTION)) for fraction in fractions]
        return [0.5 ** math.floor(fraction * self.halvings) for fraction in fractions]


class Schedule(StoredModel):
    stages: list[Stage]
    valid_size: NonNegativeInt  # molecules scored after each round
    reference_size: PositiveInt = MAX_REFERENCE_SIZE  # training molecules in linear fits
    kernel_size: PositiveInt = MAX_KERNEL_SIZE  # training molecules in the kernel model
    pool_size: NonNegativeInt  # molecules pseudo-labeled for each episode
    proxy_size: NonNegativeInt = 0  # molecules with proxy labels: the labeled ones, then the pool
    auxiliary_size: NonNegativeInt | None = None  # labeled molecules that the auxiliary methods reach; None: all
    planned_episodes: NonNegativeInt = 0  # before early stopping
    settings_hash: str = Field(default="", alias="planned_for")  # empty: the schedule is valid for any settings

    @property
    def step_count(self) -> int:
        return sum(stage.step_count for stage in self.stages)

    def get_stage_indices(self, kind: StageKind) -> list[int]:
        return [index for index, stage in enumerate(self.stages) if stage.kind == kind]

    def drop_stages(self, *kinds: str) -> "Schedule":
        """Return a schedule without `kinds`, whose other stages are scaled to the same total step count."""
        remaining_stages = [stage for stage in self.stages if stage.kind not in kinds]
        factor = self.step_count / sum(stage.step_count for stage in remaining_stages)
        rounds = [[int(step_count * factor) for step_count in stage.rounds] for stage in remaining_stages]
        rounds[-1][-1] += self.step_count - sum(map(sum, rounds))
        stages = [
            stage.model_copy(update={"rounds": scaled}) for stage, scaled in zip(remaining_stages, rounds, strict=True)
        ]
        return self.model_copy(update={"stages": stages, "settings_hash": ""})


def build_stages(
    kind: StageKind, stage_count: int, step_count: int, round_count: int, halvings: float | None = None
) -> list[Stage]:
    """Return `stage_count` stages, each with `step_count` steps split evenly into at most `round_count` rounds."""
    first_index = int(kind == StageKind.EPISODE)
    round_count = min(round_count, step_count)
    rounds = [(step_count + round_index) // round_count for round_index in range(round_count)]
    return [
        Stage(name=kind, index=first_index + index, rounds=rounds, halvings=halvings) for index in range(stage_count)
    ]
