"""The `ablate` command (Table 5): the method against variants without one part, at equal steps and seeds."""

import json
import math
import shutil
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pseudosig_cli import filesystem, runtime
from pseudosig_cli.config.choices import ABLATION_VARIANTS
from pseudosig_cli.config.resolution import get_absolute_paths, get_safeguard_settings, resolve_config
from pseudosig_cli.config.schedule import Schedule, StageKind
from pseudosig_cli.config.schema import RunConfig, Settings, Tag
from pseudosig_cli.data.io.sources import reuse_parsed_files
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.events import MessageEvent, emit_event, suppress_messages
from pseudosig_cli.storage.model_file import load_config, load_model
from pseudosig_cli.storage.run_directory import RunDirectory, create_run_directory, is_directory_empty, lock_directory
from pseudosig_cli.training.timing import Timer
from pseudosig_cli.workflows.ablation_request import REQUEST_FILE, AblationRequest
from pseudosig_cli.workflows.configure import resolve_run
from pseudosig_cli.workflows.evaluate import evaluate_model
from pseudosig_cli.workflows.job_runner import count_concurrent_runs, run_jobs
from pseudosig_cli.workflows.train import train_run
from pseudosig_cli.workflows.train_messages import report_interruption

Scores = dict[str, Any]  # of one run

RESULT_FILE = "ablation.json"
FIRST_RUN_TIME_FRACTION = 0.8  # of an equal share: variants differ in cost, and each is evaluated afterwards

# Quoted from Table 5: SchNet on full QM9 with PC9 as the pool, in eV.
PAPER_MAE = {
    "homo": {"full": 0.0329, "pseudo-label": 0.0389, "uncertainty": 0.0477, "student": 0.0414, "uniform": 0.0372},
    "lumo": {"full": 0.0247, "pseudo-label": 0.0272, "uncertainty": 0.0321, "student": 0.0314, "uniform": 0.0288},
}


@dataclass(frozen=True)
class Ablation:
    result: dict[str, Any]  # the fields of `ablate --json`
    runs: dict[str, list[RunDirectory]]  # by variant, one for each seed


@reuse_parsed_files()
def run_ablation(
    settings: Settings, drop: Sequence[str], seed_count: int | None, output_directory: Path | None,
    *, resume: bool, overwrite: bool, start_time: float,
) -> Ablation | None:  # fmt: skip
    """Under torchrun, all ranks but the first return None."""
    if resume and not output_directory:
        raise PseudosigError("--resume needs the ablation's directory, as -o.")
    with runtime.init_process_group(), ExitStack() as stack:
        plan = {}
        if runtime.is_rank_zero():
            with runtime.detach_rank():
                plan = stack.enter_context(
                    _open_ablation(settings, drop, seed_count, output_directory, resume, overwrite)
                )
        plan = runtime.broadcast_json(plan)
        directory = Path(plan["directory"])
        request = AblationRequest(**plan["request"])
        runs = {
            name: [RunDirectory(directory / f"{name}-seed{seed}") for seed in request.seeds]
            for name in request.variants
        }
        scores = _train_variants(request, runs, RunConfig.model_validate(plan["config"]), plan["sizes"], start_time)
        if not runtime.is_rank_zero():
            return None
        result = _summarize_variants(runs, scores) | {"folder": str(directory)}
        filesystem.write_text(directory / RESULT_FILE, json.dumps(result, indent=2) + "\n")
    return Ablation(result, runs)


@contextmanager
def _open_ablation(
    settings: Settings, drop: Sequence[str], seed_count: int | None, output_directory: Path | None,
    resume: bool, overwrite: bool,
) -> Iterator[dict[str, Any]]:  # fmt: skip
    """Lock the directory and store the request. Yield both as JSON, with the full method's config and data sizes."""
    is_started = bool(output_directory and (output_directory / REQUEST_FILE).exists())
    if output_directory and is_started and resume:
        request = AblationRequest.load(output_directory, settings, drop, seed_count)
    else:
        request = AblationRequest.create(settings, drop, seed_count)
    with lock_directory(
        output_directory or create_run_directory("ablation-"), is_new=not output_directory
    ) as directory:
        if not (is_directory_empty(directory) or (is_started and (resume or overwrite))):
            remedy = ", or pass --resume or --overwrite" if is_started else ""
            raise PseudosigError(f"{directory} already exists. Choose another -o{remedy}.")
        config, sizes = _resolve_full_config(request, directory, resume)
        request = request.remove_duplicates(config, drop)
        request = replace(request, settings=get_safeguard_settings(config) | request.settings)
        if is_started and not resume:  # only now is the input known to be valid
            _remove_runs(directory, request.settings)
        request.save(directory)
        try:
            yield {
                "directory": str(directory),
                "request": asdict(request),
                "config": config.to_settings(),
                "sizes": sizes,
            }
        except (KeyboardInterrupt, SystemExit):  # Ctrl-C, SIGTERM
            if _find_started_runs(directory):
                report_interruption("ablate", directory)
            raise
        finally:
            if not _find_started_runs(directory):
                for path in directory.glob("*-seed*/"):  # a killed worker leaves its empty directory
                    if is_directory_empty(path):
                        shutil.rmtree(path)
                (directory / REQUEST_FILE).unlink()


def _resolve_full_config(request: AblationRequest, directory: Path, resume: bool) -> tuple[RunConfig, tuple[int, int]]:
    """Return the config, and the sizes of the training set and the pool."""
    first_run = RunDirectory(directory / f"full-seed{request.seeds[0]}")
    if resume and first_run.is_started:
        config, metadata = load_config(first_run)
        return config, (metadata["labels"]["train"], metadata["pool"])
    with suppress_messages():  # the first run repeats them
        resolved = resolve_run(request.settings, directory, Timer(time.monotonic()))
    return resolved.config, (len(resolved.split.train), len(resolved.split.pool))


def _find_started_runs(directory: Path) -> list[RunDirectory]:
    return [run for run in map(RunDirectory, directory.glob("*-seed*")) if run.is_started]


def _remove_runs(directory: Path, settings: Settings) -> None:
    runs = _find_started_runs(directory)
    for run in runs:
        filesystem.check_inputs_preserved(run.path, get_absolute_paths(settings).values())
    for run in runs:
        run.remove_files()


def _train_variants(
    request: AblationRequest, runs: dict[str, list[RunDirectory]], full_config: RunConfig, sizes: tuple[int, int],
    start_time: float,
) -> dict[str, Scores]:  # fmt: skip
    """Return the scores of each run, by the name of its directory."""
    config = resolve_config(request.settings)
    # Different seeds come first, so that the other variants find their warm starts in the cache.
    cases = [(name, seed, run) for name in runs for seed, run in zip(request.seeds, runs[name], strict=True)]
    label_count, pool_size = sizes
    plans_equal_steps = config.recipe == "paper" and not (
        config.time_limit or config.schedule or config.has_pretraining
    )
    first_count = int(not (plans_equal_steps and pool_size))  # of runs that the others wait for, to repeat their steps
    limits = full_config.model_copy(update={"device": config.device, "time_limit": config.time_limit})
    worker_count = count_concurrent_runs(len(cases) - first_count, limits, label_count, pool_size)

    def train_cases(indices: range, count: int, get_settings: Callable[[str], Settings]) -> dict[str, Scores]:
        jobs = {}
        for index in indices:
            name, seed, run = cases[index]
            title = f"Run {index + 1} of {len(cases)}, all as long: arm {name}, seed {seed}"
            jobs[run.path.name] = {**get_settings(name), "seed": seed}, str(run.path), title
        return run_jobs(_train_job, jobs, count)

    def get_own_settings(name: str) -> dict[str, Any]:
        return {**request.settings, **ABLATION_VARIANTS[name].overrides}

    if not first_count:
        return train_cases(range(len(cases)), worker_count, get_own_settings)
    first_settings = get_own_settings("full")
    if config.time_limit:  # the first run must be as fast as the others, so it gets the threads of one worker
        remaining_seconds = config.time_limit - (time.monotonic() - start_time)
        share = remaining_seconds / (1 + math.ceil((len(cases) - 1) / worker_count))
        first_settings["time_limit"] = max(1.0, FIRST_RUN_TIME_FRACTION * share)
    scores = train_cases(range(1), worker_count if config.time_limit else 1, lambda _: first_settings)
    first_config, metadata = load_config(runs["full"][0])
    schedule = _get_shared_schedule(first_config, metadata["pool"])

    def get_shared_settings(name: str) -> Settings:
        """The first run fixed the steps, and the settings that depend on the time limit."""
        stages = schedule.drop_stages(*ABLATION_VARIANTS[name].dropped_stages).model_dump(mode="json")
        overrides = {"time_limit": None, "schedule": stages}
        return first_config.to_settings(Tag.TIME_DEPENDENT) | get_own_settings(name) | overrides

    return scores | train_cases(range(1, len(cases)), worker_count, get_shared_settings)


def _train_job(start_time: float, settings: Settings, path: str, title: str) -> Scores:
    """Start or resume the run at `path`, and score it."""
    emit_event(MessageEvent(title))
    run = RunDirectory(Path(path))
    device = resolve_config(settings).device
    settings = {"device": device} if run.is_started else settings
    train_run(settings, run.path, resume=True, overwrite=False, start_time=start_time, suggests_resume=False)
    model = load_model(run, runtime.select_device(device))
    assert model.config.schedule
    student = evaluate_model(model, run, None, network_only=True).scores
    default = evaluate_model(model, run, None, network_only=False).scores if model.get_stack() else student
    return {"mae": default["mae"], "network_only_mae": student["mae"], "steps": model.config.schedule.step_count}


def _get_shared_schedule(first_config: RunConfig, pool_size: int) -> Schedule:
    schedule = first_config.schedule
    if not (schedule and schedule.get_stage_indices(StageKind.EPISODE)):
        remedy = "Allow more time, or ask for fewer seeds or arms" if pool_size else "Its pool is empty"
        raise PseudosigError(f"The first run reached no episode, so the arms would not differ. {remedy}.")
    return schedule


def _summarize_variants(runs: dict[str, list[RunDirectory]], scores: dict[str, Scores]) -> dict[str, Any]:
    config, metadata = load_config(runs["full"][0])
    quoted = PAPER_MAE.get(str(config.target), {}) if metadata["unit"] == "eV" else {}
    summaries = {
        name: _summarize_seeds([scores[run.path.name] for run in seed_runs]) | {"paper_mae": quoted.get(name)}
        for name, seed_runs in runs.items()
    }
    return {"target": config.target, "unit": metadata["unit"], "arms": summaries}


def _summarize_seeds(scores: list[Scores]) -> dict[str, Any]:
    maes = [score["mae"] for score in scores]
    return {
        "mae": statistics.fmean(maes),
        "mae_std": statistics.stdev(maes) if len(maes) > 1 else None,
        "seeds": len(scores),
        "steps": min(score["steps"] for score in scores),  # lower than the others' only if a run diverged
        "maes": maes,
        "network_only_mae": statistics.fmean(score["network_only_mae"] for score in scores),
    }
