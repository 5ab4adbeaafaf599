"""Training several targets: one run for each, which share the time limit, xTB, features and the warm start."""

import math
import time
from pathlib import Path
from typing import Any

from pseudosig_cli import runtime
from pseudosig_cli.config.resolution import get_absolute_paths, get_safeguard_settings, resolve_config
from pseudosig_cli.config.schema import RunConfig, Settings
from pseudosig_cli.data.io.sources import reuse_parsed_files
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.events import MessageEvent, emit_event, suppress_messages
from pseudosig_cli.formatting import format_duration
from pseudosig_cli.inference.trained_model import OUTPUT_COLUMNS
from pseudosig_cli.storage.model_file import load_config
from pseudosig_cli.storage.run_directory import RunDirectory
from pseudosig_cli.training.proxy_data import compute_proxy_data
from pseudosig_cli.training.splitting import load_split
from pseudosig_cli.training.timing import Timer
from pseudosig_cli.workflows.configure import resolve_run
from pseudosig_cli.workflows.job_runner import count_concurrent_runs, run_jobs
from pseudosig_cli.workflows.train_target import train_target

XTB_SETTINGS = ("proxy", "full_correction", "solvation")


@reuse_parsed_files()
def train_targets(
    settings: Settings, destination: RunDirectory, shown_path: Path, is_resumed: bool, start_time: float
) -> float:
    """Train into `destination`, which messages call `shown_path`, and return the seconds that the run took."""
    settings = {**settings, **get_absolute_paths(settings)}
    if is_resumed:
        metadata = destination.read_config().metadata
    else:
        metadata = runtime.broadcast_json(_run_shared_work(settings, shown_path, Timer(start_time)))
        if runtime.is_rank_zero():
            destination.remove_files()
            destination.write_config(settings, metadata)
    runs = destination.get_target_runs(settings["target"])
    is_finished = runtime.broadcast_json([run.is_finished for run in runs])
    earlier_seconds = metadata["shared_seconds"] * is_resumed
    trains_first_alone = metadata.get("trains_first_alone", True)
    if "trains_first_alone" not in metadata and runs[0].is_started:  # started before version 0.6.0
        settings |= get_safeguard_settings(load_config(runs[0])[0])
    jobs = {}
    for index, (name, run) in enumerate(zip(settings["target"], runs, strict=True)):
        if is_finished[index]:
            earlier_seconds += run.describe()["seconds"]
            continue
        overrides = {"target": name, "time_limit": metadata["time_limits"][index], **metadata["shared_settings"]}
        path = shown_path / run.path.relative_to(destination.path)
        warm_start_path = str(runs[0].path) if index and trains_first_alone else None
        jobs[name] = settings | overrides, str(run.path), str(path), warm_start_path
    if trains_first_alone and not is_finished[0]:
        _train_job(time.monotonic(), *jobs.pop(settings["target"][0]))
        runtime.broadcast_json(None)  # the other ranks wait until rank 0 has written the model
    # The time limits assume the stored count, which this machine or device may not allow.
    request = resolve_config(settings | {"target": None})
    run_jobs(_train_job, jobs, count_concurrent_runs(metadata.get("worker_count", 1), request, 0, 0))
    return float(earlier_seconds + time.monotonic() - start_time)


def _train_job(start_time: float, settings: Settings, path: str, shown_path: str, warm_start_path: str | None) -> None:
    if warm_start_path and _has_reusable_warm_start(load_config(RunDirectory(Path(warm_start_path)))[0]):
        settings = {**settings, "init": warm_start_path, "warm_epochs": 0}
    run = RunDirectory(Path(path))
    if not runtime.broadcast_json(run.is_finished):
        train_target(settings, run, Path(shown_path), runtime.broadcast_json(run.is_started), start_time)


def _run_shared_work(settings: Settings, path: Path, timer: Timer) -> dict[str, Any]:
    """Check every target's labels, fill the xTB cache, and return the run's record, with each target's time limit."""
    names = settings["target"]
    _check_names(names)
    # The shared work gets the time of a run with one target, and the whole run at most twice that.
    time_factor = 2 - 1 / len(names)
    requests = [resolve_config({**settings, "target": name}) for name in names]
    total_seconds = requests[0].time_limit
    with suppress_messages():  # each target's run repeats them
        splits = (load_split(request)[0] for request in requests)
        # A molecule target needs more xTB calculations than an atom target.
        demands = [(split.target.scope == "molecule", len(split.graph_hashes)) for split in splits]
        overrides = {"target": names[demands.index(max(demands))]}
        overrides |= {"time_limit": total_seconds / time_factor} if total_seconds else {}
        resolved = resolve_run({**settings, **overrides}, path, timer)
    config = resolved.config
    shares_warm_start = _has_reusable_warm_start(config)
    if not shares_warm_start:
        compute_proxy_data(config, resolved.split, None)
    concurrent_count = len(names) - shares_warm_start  # the others need the first target's warm start
    request = config.model_copy(update={"time_limit": total_seconds})
    pool_size = len(resolved.split.pool)
    worker_count = count_concurrent_runs(concurrent_count, request, max(count for _, count in demands), pool_size)
    time_limits: list[float | None] = [None] * len(names)
    if config.time_limit:
        total_seconds = time_factor * config.time_limit
        order = f"{worker_count} at a time" if worker_count > 1 else "in turn"
        emit_event(MessageEvent(f"Learning {len(names)} targets {order}, in up to {format_duration(total_seconds)}."))
        remaining_seconds = total_seconds - timer.elapsed
        first_seconds = remaining_seconds / time_factor * shares_warm_start
        other_seconds = (remaining_seconds - first_seconds) / math.ceil(concurrent_count / worker_count)
        shares = [first_seconds] * shares_warm_start + [other_seconds] * concurrent_count
        time_limits = [max(seconds, 1.0) for seconds in shares]
    return {
        "time_limits": time_limits,
        "worker_count": worker_count,
        "trains_first_alone": shares_warm_start or worker_count == 1,
        "shared_seconds": timer.elapsed,
        "shared_settings": {key: config.to_settings()[key] for key in XTB_SETTINGS},
    }


def _has_reusable_warm_start(config: RunConfig) -> bool:
    """Whether the run stores an encoder that has learned no label, which `--init RUN` then takes."""
    return config.has_pretraining and config.has_kernel_model and config.recipe == "auto"


def _check_names(names: list[str]) -> None:
    """Every output column needs a unique name."""
    columns = [f"{name}{suffix}".casefold() for name in names for suffix in ("", *map("_{}".format, OUTPUT_COLUMNS))]
    for name in names:
        if columns.count(name.casefold()) > 1:
            raise PseudosigError(
                f"--target {name} repeats a target, or the name of another target's column. Give each target once, "
                "or rename the label with `pseudosig prepare --label NEW=OLD`."
            )
