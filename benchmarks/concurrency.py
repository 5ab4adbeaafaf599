"""Teachers and ablation arms side by side, against one at a time on all threads. Both take the same steps."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.measurement import Measurement, Results
from benchmarks.session import Session
from pseudosig_cli import api
from pseudosig_cli.events import Event
from pseudosig_cli.training import trainer
from pseudosig_cli.workflows import ablate

TEACHER_COUNT = 5
TEACHER_STEPS = {"cpu": 120, "cuda": 1500}
ARM_STEPS = 90  # approximately


def measure_concurrency(session: Session) -> Results:
    """The ratio is the speed-up. Each figure is one run."""
    common = {"labeled": str(session.get_labeled_cache(400)), "device": session.device}

    def measure_rate(time_steps: Callable[..., float], step_count: int) -> float:
        return time_steps(common, Path(tempfile.mkdtemp(dir=session.directory)), 3 if session.is_quick else step_count)

    cases = [(f"{TEACHER_COUNT} teachers", _train_teachers, TEACHER_STEPS[session.device], trainer, "count_workers")]
    if session.device == "cpu":
        cases.append(("2 ablation arms × 2 seeds", _train_arms, ARM_STEPS, ablate, "count_concurrent_runs"))
    for title, time_steps, step_count, module, counter_name in cases:
        with patch.object(module, counter_name, return_value=1):
            measure_rate(time_steps, 3)  # compiles the kernels
            sequential_rate = measure_rate(time_steps, step_count)
        yield Measurement(title, [measure_rate(time_steps, step_count)], "steps/s", "in turn", [sequential_rate])


def _train_teachers(settings: dict[str, Any], directory: Path, step_count: int) -> float:
    """Fine-tune the built-in encoder, and return the steps per second from the first to the last step of a teacher."""
    stages = [{"name": "teacher", "index": index, "rounds": [step_count // 3] * 3} for index in range(TEACHER_COUNT)]
    schedule = {"stages": [*stages, {"name": "labels", "rounds": [1]}], "valid_size": 0, "pool_size": 0}
    times = []

    def record_time(event: Event) -> None:
        if isinstance(event, api.Progress) and event.detail.startswith("teacher"):
            times.append(time.perf_counter())

    with api.listening(record_time):
        api.train(directory, **settings, proxy="none", correction=False, batch_size=32, schedule=schedule)
    return TEACHER_COUNT * step_count / (times[-1] - times[0])


def _train_arms(settings: dict[str, Any], directory: Path, step_count: int) -> float:
    """Train SchNet by recipe paper, and return the steps per second of the whole ablation, workers' start included."""
    epoch_count = step_count / 3  # of 1.3 batches, and 2.7 in an episode
    overrides = {"label_fraction": 0.5, "first_epochs": epoch_count, "episodes": 1, "episode_epochs": epoch_count / 2}
    start_time = time.monotonic()
    ablation = ablate.run_ablation(
        settings | overrides, ["uniform"], 2, directory, resume=False, overwrite=False, start_time=start_time
    )
    assert ablation
    return 4 * ablation.result["arms"]["full"]["steps"] / (time.monotonic() - start_time)
