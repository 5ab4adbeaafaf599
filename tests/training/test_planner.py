"""Schedules and step allocation, on a simulated clock."""

import math
from types import SimpleNamespace

import pytest

from pseudosig_cli.config.recipes import DataSize
from pseudosig_cli.config.resolution import resolve_config
from pseudosig_cli.config.schedule import StageKind
from pseudosig_cli.storage.checkpoint import Checkpoint
from pseudosig_cli.training.planner import Planner, SplitSizes, ThroughputEstimate
from pseudosig_cli.training.timing import StepAllocator

THROUGHPUT = ThroughputEstimate(seconds_per_step=0.025, seconds_per_molecule=6e-5)
ONE_PERCENT_SIZES = SplitSizes(train=1100, valid=10_000, pool=108_900, pretraining=108_900)
# Every kind of stage, stated explicitly so that these tests do not depend on the defaults of recipe auto.
ALL_STAGE_SETTINGS = {"recipe": "supervised", "proxy": "xtb", "warm_epochs": 100, "teachers": 5, "first_epochs": 40}
ALL_STAGE_SETTINGS |= {"episodes": 2, "episode_epochs": 5}


def build_planner(sizes=ONE_PERCENT_SIZES, **settings):
    return Planner(
        resolve_config({"recipe": "paper", **settings}, DataSize(sizes.train, sizes.pool)), sizes, THROUGHPUT
    )


def get_rate_factors(stage):
    return [factor for index, count in enumerate(stage.rounds) for factor in stage.compute_rate_factors(index, count)]


def simulate_run(planner, time_limit, get_step_seconds):
    """Return the actual schedule and the duration of a run whose steps take `get_step_seconds(stage)`."""
    schedule = planner.plan_schedule(time_limit)
    checkpoint = Checkpoint.create(schedule, {})
    timer = SimpleNamespace(elapsed=0.0)
    allocator = StepAllocator(planner, timer, time_limit)
    for index, stage in enumerate(schedule.stages):
        timer.elapsed += planner.estimate_overhead_seconds(schedule, index)
        timer.elapsed -= planner.estimate_overhead_seconds(schedule, index + 1)
        for _ in stage.rounds:
            step_count = allocator.allocate_steps(checkpoint, index)
            checkpoint.progress.completed_rounds[index].append(step_count)
            seconds = step_count * get_step_seconds(stage)
            allocator.record_round(stage, step_count, seconds)
            timer.elapsed += seconds + planner.estimate_validation_seconds(schedule, stage)
    return checkpoint.get_actual_schedule(), timer.elapsed


@pytest.mark.parametrize(
    ("train", "pool", "supervised_epochs", "episode_epochs", "halving_epochs"),
    [(1100, 108_900, 300, 50, 15), (110_000, 99_234, 100, 75, 25)],
)
def test_plan_schedule_without_limit_matches_paper(train, pool, supervised_epochs, episode_epochs, halving_epochs):
    schedule = build_planner(sizes=SplitSizes(train, 10_000, pool, 0)).plan_schedule(math.inf)
    steps_per_epoch = (train + pool) / 128
    assert [stage.step_count for stage in schedule.stages] == [math.ceil(supervised_epochs * train / 128)] + [
        math.ceil(episode_epochs * steps_per_epoch)
    ] * 15
    assert (schedule.valid_size, schedule.pool_size) == (10_000, pool)
    factors = get_rate_factors(schedule.stages[1])
    assert [
        factors[int(steps_per_epoch * epoch)]
        for epoch in (0, halving_epochs - 0.1, halving_epochs + 0.1, 2 * halving_epochs + 0.1)
    ] == [1, 1, 0.5, 0.25]


@pytest.mark.parametrize("settings", [{}, ALL_STAGE_SETTINGS], ids=["paper", "all_stages"])
@pytest.mark.parametrize("time_limit", [20, 120, 900, 1800])
def test_plan_schedule_fills_time_limit_and_anneals(settings, time_limit):
    schedule = build_planner(**settings).plan_schedule(time_limit)
    assert 0.93 * time_limit < build_planner(**settings).estimate_seconds(schedule) <= time_limit
    assert (
        sum(len(stage.rounds) for stage in schedule.stages) * schedule.valid_size * THROUGHPUT.seconds_per_molecule
        <= 0.1 * time_limit
    )
    assert all(get_rate_factors(stage)[-1] <= 0.125 for stage in schedule.stages)


def test_plan_schedule_reduces_episode_count_before_length():
    full, fewer, shorter = (build_planner().plan_schedule(limit).stages for limit in (math.inf, 7000, 900))
    assert (len(fewer), len(shorter)) == (7, 4)
    assert fewer[-1].step_count == full[-1].step_count > shorter[-1].step_count
    assert shorter[0].step_count == full[0].step_count


@pytest.mark.parametrize("slowdown", [0.7, 1.0, 3.0])
def test_step_allocator_meets_time_limit_despite_wrong_estimate(slowdown):
    _, seconds = simulate_run(build_planner(), 900, lambda stage: slowdown * THROUGHPUT.seconds_per_step)
    assert 880 < seconds < 900


def test_time_saved_by_frozen_layers_goes_to_pretraining():
    def get_step_seconds(stage):
        return THROUGHPUT.seconds_per_step * (0.67 if stage.kind in (StageKind.TEACHER, StageKind.SUPERVISED) else 1)

    frozen, seconds = simulate_run(build_planner(**ALL_STAGE_SETTINGS, frozen_share=0.5), 900, get_step_seconds)
    unfrozen = build_planner(**ALL_STAGE_SETTINGS).plan_schedule(900)
    assert 880 < seconds < 900
    assert frozen.stages[0].step_count > 1.03 * unfrozen.stages[0].step_count


def test_drop_stages_preserves_step_count():
    schedule = build_planner(**ALL_STAGE_SETTINGS).plan_schedule(600)
    reduced = schedule.drop_stages("warm start")
    assert reduced.step_count == schedule.step_count
    assert reduced.stages[0].kind == "teacher"


def test_atom_kernel_shrinks_with_the_time_limit():
    planner = build_planner(SplitSizes(500, 0, 0, 500, atom_labels_per_molecule=15), recipe="auto")
    schedules = {seconds: planner.plan_schedule(seconds) for seconds in (30, 90)}
    assert 100 < schedules[30].kernel_size < schedules[90].kernel_size == 500
    assert all(planner.estimate_seconds(schedule) <= seconds for seconds, schedule in schedules.items())


def test_episode_is_not_charged_for_the_kernel_model_before_it():
    planner = build_planner(SplitSizes(train=1100, valid=0, pool=5000, pretraining=5000), recipe="auto")
    schedule = planner.plan_schedule(240)
    index = schedule.get_stage_indices(StageKind.EPISODE)[0]
    remaining_seconds = planner.estimate_seconds(schedule, index)

    def is_out_of_time(elapsed):
        allocator = StepAllocator(planner, SimpleNamespace(elapsed=elapsed), 240)
        return allocator.is_out_of_time(Checkpoint.create(schedule, {}), index)

    assert not is_out_of_time(240 - remaining_seconds)
    assert is_out_of_time(239)
