"""Starting or resuming one experiment's run."""

from pathlib import Path

from benchmarks.tables.experiments import Experiment
from pseudosig_cli import api
from pseudosig_cli.config.schema import EPISODE_KEYS
from pseudosig_cli.storage.run_directory import RunDirectory
from pseudosig_cli.workflows.train_target import branch_run


def train_experiment(experiment: Experiment, runs_directory: Path, data_directory: Path, device: str) -> RunDirectory:
    run = RunDirectory(runs_directory / experiment.name)
    settings = experiment.build_settings(data_directory)
    if experiment.base and not run.is_started:
        base_run = train_experiment(experiment.base, runs_directory, data_directory, device)
        branch_run(base_run, run, {key: settings[key] for key in settings.keys() & {"schedule", *EPISODE_KEYS}})
    api.train(run.path, resume=True, **{"device": device} | ({} if run.is_started else settings))
    return run
