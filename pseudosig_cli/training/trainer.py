"""The one training loop. Every stage of every recipe is a job that `Trainer.run` advances."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch

from pseudosig_cli import runtime
from pseudosig_cli.backbone.batches import MoleculeStore
from pseudosig_cli.config.schedule import Stage
from pseudosig_cli.config.schema import RunConfig
from pseudosig_cli.events import ProgressEvent, emit_event
from pseudosig_cli.storage.checkpoint import Checkpoint
from pseudosig_cli.training.concurrency import count_workers, interleave_tasks
from pseudosig_cli.training.job import TrainingJob, TrainingStep, freeze_parameters
from pseudosig_cli.training.timing import StepAllocator, Timer

STEPS_PER_SLICE = 10  # between progress events, and between the turns of concurrent jobs


class DivergenceError(Exception):
    def __init__(self, stage_index: int) -> None:
        self.stage_index = stage_index


@dataclass
class RoundResult:
    step_count: int
    loss: float = math.nan  # the mean over the steps
    end_seconds: float = 0.0  # on the run's timer, before the validation
    valid_mae: float | None = math.nan


@dataclass(frozen=True)
class Trainer:
    config: RunConfig
    store: MoleculeStore
    checkpoint: Checkpoint
    save_checkpoint: Callable[[Checkpoint], None]
    timer: Timer
    allocator: StepAllocator | None = None  # None: every round takes its planned steps
    format_error: Callable[[float], str] = "{:.4g}".format  # for the validation MAE

    def run(self, jobs: Sequence[TrainingJob]) -> None:
        """Train `jobs`, which are independent, through their remaining rounds; side by side where that is faster.

        A validation and a checkpoint follow each round.
        """
        if not jobs:
            return
        example = next(self.store.iterate_batches(jobs[0].loss.sampler.index_sets[0][:1], 1)).graph
        worker_count = count_workers(len(jobs), jobs[0].model, example)
        for group in [jobs] if worker_count > 1 else [[job] for job in jobs]:
            with ExitStack() as stack:
                pairs = []
                for job in group:
                    stack.enter_context(freeze_parameters(job.model.encoder.backbone, job.frozen_fraction, example))
                    step = TrainingStep(job.model, self.store, job.loss, self.config)
                    self.checkpoint.restore_optimizer_state(job.stage_index, step.optimizer.get_state())
                    pairs.append((job, step))
                while any(self.checkpoint.get_remaining_rounds(job.stage_index) for job in group):
                    self._run_round(pairs, worker_count)

    def derive_seed(self, *keys: int) -> int:
        return int(np.random.SeedSequence([self.config.seed, *keys]).generate_state(1)[0])

    def _run_round(self, pairs: Sequence[tuple[TrainingJob, TrainingStep]], worker_count: int) -> None:
        """Train the next round of each job that has one."""
        checkpoint = self.checkpoint
        remaining = {job.stage_index: checkpoint.get_remaining_rounds(job.stage_index) for job, _ in pairs}
        step_counts = {index: rounds[0] for index, rounds in remaining.items() if rounds}
        stage = checkpoint.schedule.stages[min(step_counts)]
        if self.allocator:
            step_counts = dict.fromkeys(step_counts, self.allocator.allocate_steps(checkpoint, max(step_counts)))
        results = {index: RoundResult(step_count) for index, step_count in step_counts.items()}
        tasks = [
            self._train_and_validate(job, step, results[job.stage_index]) if job.stage_index in results else iter(())
            for job, step in pairs
        ]
        start_seconds = self.timer.elapsed
        self._emit_progress(stage, 0)
        with closing(interleave_tasks(tasks, worker_count, self.store.device)) as finished_counts:
            for finished_count in accumulate(finished_counts):
                self._emit_progress(stage, finished_count)
        if self.allocator:
            seconds = max(result.end_seconds for result in results.values()) - start_seconds
            self.allocator.record_round(stage, sum(step_counts.values()), seconds)
        for job, step in pairs:
            if job.stage_index in results:
                self._finish_round(job, step, results[job.stage_index])
        if runtime.is_rank_zero():
            self.save_checkpoint(checkpoint)

    def _finish_round(self, job: TrainingJob, step: TrainingStep, result: RoundResult) -> None:
        checkpoint = self.checkpoint
        stage = checkpoint.schedule.stages[job.stage_index]
        later_rounds = checkpoint.get_remaining_rounds(job.stage_index)[1:]
        step_count = result.step_count
        mae = result.valid_mae
        if mae is not None and not math.isfinite(mae):
            raise DivergenceError(job.stage_index)
        if job.select_checkpoint:
            job.select_checkpoint(mae, not later_rounds)

        progress = checkpoint.progress
        previous = progress.history[-1] if progress.history else {"step": 0, "molecules": 0}
        progress.completed_rounds[job.stage_index].append(step_count)
        progress.seconds = self.timer.elapsed
        progress.history.append(
            {
                "stage": stage.kind.value,
                "episode": stage.episode,
                "step": previous["step"] + step_count,
                "molecules": previous["molecules"] + step_count * sum(job.loss.sampler.draw_counts),
                "seconds": round(progress.seconds, 3),
                "loss": result.loss,
                "valid_mae": mae,
                **job.metrics,
            }
        )
        checkpoint.store_optimizer_state(job.stage_index, step.optimizer.get_state())

    def _train_and_validate(self, job: TrainingJob, step: TrainingStep, result: RoundResult) -> Iterator[int]:
        """Train one round in slices, whose step counts are yielded, then validate and fill in `result`."""
        step_count = result.step_count
        stage = self.checkpoint.schedule.stages[job.stage_index]
        completed = self.checkpoint.progress.completed_rounds[job.stage_index]
        batches = job.loss.sampler.sample_batches(self.derive_seed(job.stage_index), sum(completed), step_count)
        local_batches = batches[:, runtime.get_rank_slice()]
        factors = stage.compute_rate_factors(len(completed), step_count)
        # The whole round is copied to the device at once, so that no step synchronizes.
        indices = torch.tensor(local_batches, device=self.store.device)
        learning_rates = torch.tensor([job.peak_learning_rate * factor for factor in factors], device=self.store.device)

        torch.manual_seed(self.derive_seed(job.stage_index, len(completed), runtime.get_rank()))  # for dropout
        job.model.train()
        loss_sum = torch.zeros((), device=self.store.device)
        for start in range(0, step_count, STEPS_PER_SLICE):
            step_indices = range(start, min(start + STEPS_PER_SLICE, step_count))
            for index in step_indices:
                if job.before_step:
                    job.before_step(batches, index)
                shape = self.store.get_batch_shape(local_batches[index])
                loss_sum += step.run(indices[index], shape, learning_rates[index])
            yield len(step_indices)
        result.loss = runtime.all_reduce_sum(loss_sum).item() / step_count
        result.end_seconds = self.timer.elapsed
        if math.isfinite(result.loss):
            result.valid_mae = job.validate(job.model)

    def _emit_progress(self, stage: Stage, steps_into_round: int) -> None:
        progress = self.checkpoint.progress
        completed_count = sum(map(sum, progress.completed_rounds)) + steps_into_round
        total_count = max(self.checkpoint.get_actual_schedule().step_count, completed_count)
        mae = progress.history[-1]["valid_mae"] if progress.history else None
        score = "" if mae is None else f", validation MAE {self.format_error(mae)}"
        emit_event(ProgressEvent("training", completed_count, total_count, stage.title + score))
