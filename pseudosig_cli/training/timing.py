"""Measuring throughput, and keeping a time limit when throughput changes."""

import math
import time
from dataclasses import dataclass

import numpy as np
import torch

from pseudosig_cli import runtime
from pseudosig_cli.backbone.batches import MoleculeStore
from pseudosig_cli.config.schedule import Stage
from pseudosig_cli.config.schema import RunConfig
from pseudosig_cli.data.rows import count_rows
from pseudosig_cli.data.targets import TargetSpec
from pseudosig_cli.inference.ensemble import run_model
from pseudosig_cli.nn.model import build_model
from pseudosig_cli.storage.checkpoint import Checkpoint
from pseudosig_cli.training.concurrency import count_workers
from pseudosig_cli.training.job import TrainingStep
from pseudosig_cli.training.losses import WeightedLabels, build_label_loss
from pseudosig_cli.training.planner import Planner, ThroughputEstimate

MEASUREMENT_SECONDS = 0.15


@dataclass(frozen=True)
class Timer:
    start_time: float  # on the monotonic clock; before this command, for a resumed run

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start_time


def measure_throughput(config: RunConfig, store: MoleculeStore) -> ThroughputEstimate:
    """Time a temporary model on a typical batch."""
    model = build_model(config, 0).to(store.device)
    indices = np.random.default_rng(0).permutation(len(store))[: config.batch_size]
    row_count = count_rows(store.atom_counts[indices], config.scope).sum()
    labels = WeightedLabels(indices, np.zeros(row_count), np.ones(row_count))
    target = TargetSpec("", scope=config.scope)
    loss = build_label_loss([labels], [target], model.heads[0].distribution_type, store, config)
    step = TrainingStep(model, store, loss, config)
    local_indices = indices[runtime.get_rank_slice()]
    device_indices = torch.tensor(local_indices, device=store.device)
    arguments = device_indices, store.get_batch_shape(local_indices), torch.zeros((), device=store.device)
    medians = []
    for function in (lambda: step.run(*arguments), lambda: run_model(model, store, indices)):
        durations: list[float] = []  # the first call compiles
        while len(durations) < 2 or runtime.broadcast_json(sum(durations[1:]) < MEASUREMENT_SECONDS):
            start_time = time.perf_counter()
            function()
            runtime.synchronize_device(store.device)
            durations.append(time.perf_counter() - start_time)
        medians.append(float(np.median(durations[1:])))
    example = next(store.iterate_batches(indices[:1], 1)).graph
    speedup = math.sqrt(count_workers(config.teacher_count, model, example))  # the first round corrects this estimate
    return ThroughputEstimate(*runtime.broadcast_json([medians[0], medians[1] / len(indices), speedup]))


class StepAllocator:
    """Sizes each round as it starts, so that the remaining rounds fill the remaining time."""

    def __init__(self, planner: Planner, timer: Timer, time_limit: float) -> None:
        self.planner = planner
        self.timer = timer
        self.time_limit = time_limit
        self.seconds_per_step = planner.throughput.seconds_per_step

    def allocate_steps(self, checkpoint: Checkpoint, stage_index: int) -> int:
        """Return the step count of the stage's next round."""
        planner = self.planner
        schedule = checkpoint.schedule
        remaining = [
            (stage, step_count)
            for index, stage in enumerate(schedule.stages)
            for step_count in checkpoint.get_remaining_rounds(index)
        ]
        seconds = self.time_limit - self.timer.elapsed - planner.estimate_overhead_seconds(schedule, stage_index + 1)
        seconds -= sum(planner.estimate_validation_seconds(schedule, stage) for stage, _ in remaining)
        cost = sum(step_count * planner.get_step_cost(stage) for stage, step_count in remaining)
        stage, planned_count = remaining[0]
        affordable_count = math.floor(0.99 * planned_count * seconds / self.seconds_per_step / cost)
        max_count = max(planned_count, planner.count_full_steps(stage.kind) // len(stage.rounds))
        return runtime.broadcast_json(min(max(affordable_count, 1), max_count))

    def record_round(self, stage: Stage, step_count: int, seconds: float) -> None:
        """Update the moving average of the step time. A short round is a noisy measurement, so it has less weight."""
        weight = 0.7 * step_count / (step_count + 20)
        self.seconds_per_step += weight * (
            seconds / step_count / self.planner.get_step_cost(stage) - self.seconds_per_step
        )

    def is_out_of_time(self, checkpoint: Checkpoint, stage_index: int) -> bool:
        """Return whether the set-up of this stage alone would exceed the time limit."""
        schedule = checkpoint.schedule.model_copy(update={"stages": checkpoint.schedule.stages[: stage_index + 1]})
        seconds = self.timer.elapsed + self.planner.estimate_overhead_seconds(schedule, stage_index)
        return runtime.broadcast_json(seconds > self.time_limit)
