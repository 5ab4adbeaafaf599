"""Converting epochs and a time limit into a schedule of steps."""

import hashlib
import json
import math
from dataclasses import dataclass

from pseudosig_cli.config.schedule import (
    MAX_KERNEL_SIZE,
    MAX_NESTED_SIZE,
    MAX_OMISSION_SIZE,
    MAX_REFERENCE_SIZE,
    Schedule,
    Stage,
    StageKind,
    build_stages,
)
from pseudosig_cli.config.schema import RunConfig, Tag

PRETRAINING, TEACHER, SUPERVISED, EPISODE = StageKind

MAX_VALIDATION_TIME_FRACTION = 0.1
MAX_REFERENCE_TIME_FRACTION = 0.1
MAX_KERNEL_TIME_FRACTION = 0.3
MAX_PSEUDO_LABELING_TIME_FRACTION = 0.2  # of the episodes' time
MIN_EPISODE_COUNT = 3  # episodes are reduced to this number before they are shortened
MIN_VALIDATION_SIZE = 100
MIN_REFERENCE_SIZE = 200
MIN_KERNEL_SIZE = 500
MIN_PROXY_COVERAGE = 0.8  # of the kernel model's molecules; it ignores blocks that many lack
MIN_HALVING_COUNT = 5
MIN_STEPS_PER_ROUND = 20
ROUND_COUNT_RANGES = {PRETRAINING: (16, 40), TEACHER: (3, 3), SUPERVISED: (6, 50), EPISODE: (3, 50)}
BACKWARD_TIME_FRACTION = 2 / 3  # of a step; frozen weights need no backward pass
SHUTDOWN_SECONDS = 2.5  # writing the run and exiting Python
# The kernel model on one core: features and covariances of a molecule, and one fit of the kernel's weights.
KERNEL_SECONDS_PER_MOLECULE = 0.006
KERNEL_FIT_SECONDS = 4.0  # for 1,000 labels or more; quadratic below
KERNEL_REFIT_SECONDS_PER_MOLECULE = 0.004  # the covariances alone, which the stack computes again
NESTED_FIT_COST = 4  # in such fits
# For an atom target, which gains most from the kernel model: further costs, linear and cubic in the label count.
KERNEL_SECONDS_PER_ATOM = 0.002
KERNEL_SECONDS_PER_CUBED_ATOM = 3.5e-11
MAX_ATOM_KERNEL_TIME_FRACTION = 0.3  # for each of the two

StageCounts = dict[StageKind, int]


@dataclass(frozen=True)
class ThroughputEstimate:
    seconds_per_step: float  # of training
    seconds_per_molecule: float  # of inference
    teacher_speedup: float = 1.0  # from training the teachers side by side


@dataclass(frozen=True)
class SplitSizes:
    train: int
    valid: int
    pool: int
    pretraining: int
    with_proxy: int = MAX_KERNEL_SIZE  # leading molecules that have proxy labels, if the run uses any
    atom_labels_per_molecule: float = 0  # of an atom target


@dataclass(frozen=True)
class Planner:
    config: RunConfig
    sizes: SplitSizes
    throughput: ThroughputEstimate

    def plan_schedule(self, seconds: float, cached_stage: Stage | None = None) -> Schedule:
        """Return the full schedule, scaled down to fit `seconds`. A `cached_stage` of pretraining takes no time."""
        counts = {
            PRETRAINING: int(self.config.has_pretraining and not cached_stage),
            TEACHER: self.config.teacher_count,
            SUPERVISED: 1,
            EPISODE: self.config.episodes if self.sizes.pool else 0,
        }
        schedule = self._build_schedule(counts, {kind: self.count_full_steps(kind) for kind in counts}, math.inf)
        if self.estimate_seconds(schedule) > seconds:
            # Bisection for the largest step budget that fits: rounds and samples make the cost a step function.
            low = 0.0
            high = 100 * max(seconds, 0) / self.throughput.seconds_per_step
            for _ in range(30):
                middle = (low + high) / 2
                fits = self.estimate_seconds(self._scale_schedule(counts, middle, seconds)) <= seconds
                low, high = (middle, high) if fits else (low, middle)
            schedule = self._scale_schedule(counts, low, seconds)
        stages = [cached_stage, *schedule.stages] if cached_stage else schedule.stages
        settings_hash = compute_settings_hash(self.config, self.sizes.train, self.sizes.pool)
        return schedule.model_copy(update={"stages": stages, "settings_hash": settings_hash})

    def count_full_steps(self, kind: StageKind) -> int:
        """Return the step count of one stage without a time limit."""
        epoch_count, molecule_count = {
            PRETRAINING: (self.config.pretraining_epochs, self.sizes.pretraining),
            TEACHER: (self.config.supervised_epochs, self.sizes.train),
            SUPERVISED: (self.config.supervised_epochs, self.sizes.train),
            EPISODE: (self.config.episode_epochs, self.sizes.train + self.sizes.pool),
        }[kind]
        return math.ceil(epoch_count * max(1, molecule_count / self.config.batch_size))

    def get_step_cost(self, stage: Stage) -> float:
        """Relative to a step that trains every weight."""
        cost = 1 - BACKWARD_TIME_FRACTION * self.config.get_frozen_fraction(stage.kind)
        return cost / self.throughput.teacher_speedup if stage.kind == TEACHER else cost

    def estimate_seconds(self, schedule: Schedule, first_index: int = 0) -> float:
        """Estimate the time of the stages from `first_index` on, and of finishing the run."""
        stages = schedule.stages[first_index:]
        validation = sum(len(stage.rounds) * self.estimate_validation_seconds(schedule, stage) for stage in stages)
        training = (
            sum(stage.step_count * self.get_step_cost(stage) for stage in stages) * self.throughput.seconds_per_step
        )
        return training + validation + self.estimate_overhead_seconds(schedule, first_index)

    def estimate_validation_seconds(self, schedule: Schedule, stage: Stage) -> float:
        molecule_count = schedule.valid_size + schedule.reference_size * (stage.kind == PRETRAINING)
        return molecule_count * self.throughput.seconds_per_molecule

    def estimate_overhead_seconds(self, schedule: Schedule, first_index: int) -> float:
        """Estimate the time outside the rounds: setting up the stages from `first_index` on, and finishing."""
        stages = schedule.stages[first_index:]
        model_count = self.config.teacher_count + 1
        episode_count = sum(stage.kind == EPISODE for stage in stages)
        molecule_count = self._count_reference_passes(stages) * schedule.reference_size
        molecule_count += (1 + model_count * any(stage.kind == SUPERVISED for stage in stages)) * schedule.valid_size
        if self.config.teacher_count:
            molecule_count += episode_count * schedule.valid_size
            molecule_count += model_count * schedule.pool_size * any(stage.episode == 1 for stage in stages)
        if not self.config.teacher_count or self.config.select:
            molecule_count += episode_count * schedule.pool_size
        seconds = molecule_count * self.throughput.seconds_per_molecule + SHUTDOWN_SECONDS
        return seconds + self._estimate_kernel_seconds(schedule, first_index)

    def _estimate_kernel_seconds(self, schedule: Schedule, first_index: int) -> float:
        """The kernel model precedes the first stage after pretraining, and the stack precedes the student."""
        config = self.config
        atom_count = min(schedule.kernel_size * self.sizes.atom_labels_per_molecule, MAX_KERNEL_SIZE)
        fit_seconds = KERNEL_FIT_SECONDS * min((atom_count or schedule.kernel_size) / 1000, 1) ** 2
        is_before_kernel = first_index == 0 or not config.has_kernel_model
        seconds = 0.4 * fit_seconds * (config.recipe == "auto" and is_before_kernel)  # the student's calibration
        if config.has_kernel_model:
            kinds = [stage.kind for stage in schedule.stages[first_index:]]
            molecule_count = schedule.kernel_size * (first_index <= config.has_pretraining)
            molecule_count += schedule.valid_size * (SUPERVISED in kinds)
            molecule_count += schedule.pool_size * any(stage.episode == 1 for stage in schedule.stages[first_index:])
            kernel_count = (first_index <= config.has_pretraining) + (config.has_pretraining and first_index == 0)
            # Each kernel model is also fitted without each optional xTB calculation.
            omission_count = 0 if atom_count else config.kernel_uses_auxiliary_methods + config.solvation
            omission_count += not atom_count and schedule.kernel_size > MAX_OMISSION_SIZE  # the sample's full fit
            stack_count = SUPERVISED in kinds and config.teacher_count > 0 and not atom_count
            nested_cost = NESTED_FIT_COST * ((atom_count or schedule.kernel_size) <= MAX_NESTED_SIZE)
            fit_count = kernel_count * omission_count + (kernel_count + stack_count) * (1 + nested_cost)
            seconds += molecule_count * self._kernel_seconds_per_molecule + fit_count * fit_seconds
            seconds += stack_count * KERNEL_REFIT_SECONDS_PER_MOLECULE * max(schedule.kernel_size - 1000, 0)
            atom_seconds = KERNEL_SECONDS_PER_ATOM * atom_count + KERNEL_SECONDS_PER_CUBED_ATOM * atom_count**3
            seconds += atom_seconds * (first_index <= config.has_pretraining)
        return seconds

    @property
    def _kernel_seconds_per_molecule(self) -> float:
        return KERNEL_SECONDS_PER_MOLECULE + self.throughput.seconds_per_molecule

    def _count_reference_passes(self, stages: list[Stage]) -> int:
        """Count the passes for finishing, for fitting each output layer, for cross-validation and for selection."""
        config = self.config
        passes = {
            TEACHER: config.is_finetuning,
            SUPERVISED: config.is_finetuning + 2 * bool(config.teacher_count),
            EPISODE: bool(config.select),
        }
        return 1 + sum(passes.get(stage.kind, 0) for stage in stages)

    def _get_time_weights(self) -> dict[StageKind, float]:
        """Return each kind of stage's relative claim on the time."""
        if not self.config.teacher_count and not self.config.has_pretraining:
            return {PRETRAINING: 0, TEACHER: 0, SUPERVISED: 0.7, EPISODE: 0.3}
        labeled_fraction = self.sizes.train / (self.sizes.train + self.sizes.pool)
        return {
            PRETRAINING: 0.3 if self.config.init else 0.6,
            TEACHER: 0.2 + labeled_fraction,
            SUPERVISED: 0.04 + labeled_fraction / 4,
            EPISODE: 0.15,
        }

    def _scale_schedule(self, counts: StageCounts, step_budget: float, seconds: float) -> Schedule:
        totals = {kind: step_budget * weight for kind, weight in self._get_time_weights().items()}
        full_episode_count = int(totals[EPISODE] / self.count_full_steps(EPISODE))
        counts = counts | {EPISODE: min(counts[EPISODE], max(MIN_EPISODE_COUNT, full_episode_count))}
        steps = {
            kind: min(self.count_full_steps(kind), 1 + int(totals[kind] / max(counts[kind], 1))) for kind in counts
        }
        return self._build_schedule(counts, steps, seconds)

    def _build_schedule(self, counts: StageCounts, step_counts: StageCounts, seconds: float) -> Schedule:
        stages = [
            stage
            for kind, count in counts.items()
            if count
            for stage in self._build_stages(kind, count, step_counts[kind])
        ]
        valid_size = self.sizes.valid
        pool_size = self.sizes.pool if counts[EPISODE] else 0
        reference_size = min(self.sizes.train, MAX_REFERENCE_SIZE)
        kernel_size = min(
            self.sizes.train, MAX_KERNEL_SIZE, max(int(self.sizes.with_proxy / MIN_PROXY_COVERAGE), MIN_REFERENCE_SIZE)
        )
        if not self.config.has_kernel_model:  # only the student's calibration needs one
            kernel_size = min(kernel_size, MAX_REFERENCE_SIZE)
        if seconds < math.inf:
            molecule_budget = seconds / self.throughput.seconds_per_molecule
            pass_count = self._count_reference_passes(stages) + counts[PRETRAINING] * len(stages[0].rounds)
            affordable = int(MAX_REFERENCE_TIME_FRACTION * molecule_budget / pass_count)
            reference_size = min(reference_size, max(MIN_REFERENCE_SIZE, affordable))
            affordable = int(
                MAX_VALIDATION_TIME_FRACTION * molecule_budget / sum(len(stage.rounds) for stage in stages)
            )
            if self.config.has_kernel_model:  # the stack predicts each validation molecule once
                seconds_for_stack = MAX_VALIDATION_TIME_FRACTION * seconds
                affordable = min(affordable, int(seconds_for_stack / self._kernel_seconds_per_molecule))
            valid_size = min(valid_size, max(MIN_VALIDATION_SIZE, affordable))
            passes = (self.config.teacher_count + 1) / max(counts[EPISODE], 1) if self.config.teacher_count else 1
            episode_seconds = step_counts[EPISODE] * self.throughput.seconds_per_step
            affordable = int(
                MAX_PSEUDO_LABELING_TIME_FRACTION * episode_seconds / self.throughput.seconds_per_molecule / passes
            )
            if self.config.has_kernel_model:
                seconds_per_molecule = (
                    self._kernel_seconds_per_molecule + self.config.teacher_count * self.throughput.seconds_per_molecule
                )
                affordable = int(MAX_PSEUDO_LABELING_TIME_FRACTION * seconds / 2 / seconds_per_molecule)
            pool_size = min(pool_size, max(self.config.batch_size, affordable))
            affordable = int(
                (MAX_KERNEL_TIME_FRACTION * seconds - KERNEL_FIT_SECONDS) / self._kernel_seconds_per_molecule
            )
            kernel_size = min(kernel_size, max(MIN_KERNEL_SIZE, affordable))
            if labels_per_molecule := self.sizes.atom_labels_per_molecule:
                limit = MAX_ATOM_KERNEL_TIME_FRACTION * max(seconds, 0)
                atom_count = min(limit / KERNEL_SECONDS_PER_ATOM, (limit / KERNEL_SECONDS_PER_CUBED_ATOM) ** (1 / 3))
                kernel_size = min(kernel_size, math.ceil(max(MIN_KERNEL_SIZE, atom_count) / labels_per_molecule))
        return Schedule(
            stages=stages,
            valid_size=valid_size,
            reference_size=reference_size,
            kernel_size=kernel_size,
            pool_size=pool_size,
            planned_episodes=counts[EPISODE],
        )

    def _build_stages(self, kind: StageKind, count: int, step_count: int) -> list[Stage]:
        """A round is long enough for validation, at a third of training's cost per molecule, to take a tenth of it."""
        config = self.config
        min_rounds, max_rounds = ROUND_COUNT_RANGES[kind]
        scored_count = self.sizes.valid + (min(self.sizes.train, MAX_REFERENCE_SIZE) if kind == PRETRAINING else 0)
        round_count = max(step_count * config.batch_size // (3 * scored_count), min_rounds) if scored_count else 3
        round_count = min(round_count, max_rounds, 1 + step_count // MIN_STEPS_PER_ROUND)
        halvings = None
        if config.learning_rate_halving_epochs and kind != PRETRAINING:
            epoch_count = config.episode_epochs if kind == EPISODE else config.supervised_epochs
            halvings = epoch_count / config.learning_rate_halving_epochs
            # A shortened stage keeps the length of each plateau, as long as the rate still anneals.
            halvings = max(halvings * step_count / self.count_full_steps(kind), min(halvings, MIN_HALVING_COUNT))
        return build_stages(kind, count, step_count, round_count, halvings)


def compute_settings_hash(config: RunConfig, label_count: int, pool_size: int) -> str:
    """Hash what a schedule depends on. A stored schedule is followed only while this is unchanged."""
    values = {key: float(v) if isinstance(v, int) else v for key, v in config.to_settings(Tag.SCHEDULE).items()}
    return hashlib.sha256(json.dumps([values, label_count, pool_size], sort_keys=True).encode()).hexdigest()[:16]
