"""The `train` command: the life cycle of a run directory, with resuming and overwriting."""

import shutil
from contextlib import ExitStack
from pathlib import Path

import torch

from pseudosig_cli import filesystem, runtime
from pseudosig_cli.config.resolution import check_resume_settings, get_absolute_paths, has_several_targets
from pseudosig_cli.config.schema import Settings
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.events import MessageEvent, emit_event
from pseudosig_cli.formatting import format_duration
from pseudosig_cli.storage.run_directory import (
    RUN_FILES,
    TARGETS_DIRECTORY,
    RunDirectory,
    create_run_directory,
    is_directory_empty,
    lock_directory,
)
from pseudosig_cli.workflows.train_messages import report_interruption
from pseudosig_cli.workflows.train_target import train_target
from pseudosig_cli.workflows.train_targets import train_targets


def train_run(
    settings: Settings, output_directory: Path | None,
    *, resume: bool, overwrite: bool, start_time: float, suggests_resume: bool = True,
) -> RunDirectory:  # fmt: skip
    """`start_time` is when the command began, on the monotonic clock: the time limit counts from there."""
    if resume and not output_directory:
        raise PseudosigError("--resume needs the run's directory: pseudosig train -o RUN --resume.")
    with runtime.init_process_group(), torch.random.fork_rng(devices=[]), ExitStack() as stack:
        path = output_directory or runtime.broadcast_json(str(create_run_directory()) if runtime.is_rank_zero() else "")
        run = RunDirectory(Path(path))
        if runtime.is_rank_zero():
            stack.enter_context(lock_directory(run.path, is_new=not output_directory))
            _check_destination(run, settings, resume or overwrite)
            if run.staging.is_started and run.staging.is_finished:
                run.commit_staging()
        is_replacement = runtime.broadcast_json(run.staging.is_started if resume else run.is_started)
        destination = run.staging if is_replacement else run
        if is_resumed := runtime.broadcast_json(resume and destination.is_started):
            stored = destination.read_config().settings
            check_resume_settings(stored, settings, run.path)
            settings = stored | {key: settings[key] for key in settings.keys() & {"device"}}
        elif resume and not settings:
            raise PseudosigError(f"{run.path} holds no run to resume. Repeat the command that was to start it.")
        if is_resumed and destination.is_finished:
            emit_event(MessageEvent(f"{run.path} has already finished."))
            return run
        try:
            train = train_targets if has_several_targets(settings) else train_target
            seconds = train(settings, destination, run.path, is_resumed, start_time)
        except PseudosigError:
            if is_replacement and not destination.is_started:
                shutil.rmtree(destination.path, ignore_errors=True)
            raise
        except (KeyboardInterrupt, SystemExit):  # Ctrl-C, SIGTERM
            if suggests_resume and destination.is_started and not destination.is_finished:
                report_interruption("train", run.path)
            raise
        if is_replacement and runtime.is_rank_zero():
            run.commit_staging()
        emit_event(MessageEvent(f"Wrote {run.path} in {format_duration(seconds)}."))
    return run


def _check_destination(run: RunDirectory, settings: Settings, may_reuse: bool) -> None:
    if is_directory_empty(run.path):
        return
    if not run.is_started:
        raise PseudosigError(f"{run.path} holds other files. Choose a new or empty directory as -o.")
    run.read_config()  # refuses another program's config.json
    if not may_reuse:
        raise PseudosigError(f"{run.path} already exists. Choose another -o, or pass --resume or --overwrite.")
    inputs = get_absolute_paths(settings).values()
    for name in (*RUN_FILES, TARGETS_DIRECTORY):
        filesystem.check_inputs_preserved(run / name, inputs)
