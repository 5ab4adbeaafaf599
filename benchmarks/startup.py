"""The duration of short commands, from launch to exit, with the kernels already cached."""

import ase.io

from benchmarks import workloads
from benchmarks.commands import run_pseudosig, run_train
from benchmarks.measurement import Measurement, Results
from benchmarks.session import Session

MAX_INFO_SECONDS = 0.5
MAX_PREDICTION_SECONDS = 3
REPEAT_COUNT = 3
AUTO_LABEL_COUNT = 40
AUTO_SETTINGS = {"recipe": "auto", "first_epochs": 1, "warm_epochs": 1, "time_limit": "3m"}  # ends after a few steps


def measure_startup(session: Session) -> Results:
    repeat_count = 1 if session.is_quick else REPEAT_COUNT
    runs = {"paper": session.get_trained_run(session.workloads["schnet"]), "auto": session.directory / "auto"}
    labeled = session.get_labeled_cache(AUTO_LABEL_COUNT)
    commands = {"--help": ["--help"], "info CACHE": ["info", session.get_labeled_cache(4000)]}
    for name, arguments in (commands | {"info RUN": ["info", runs["paper"]]}).items():
        seconds = [run_pseudosig(*arguments).seconds for _ in range(repeat_count)]
        yield Measurement(name, seconds, "s", upper_bound=MAX_INFO_SECONDS)

    # An empty cache and a new molecule for each sample, so that recipe auto runs xTB.
    environment = {"PSEUDOSIG_CACHE": str(session.directory / "cache")}
    run_train(runs["auto"], AUTO_SETTINGS | {"device": session.device, "labeled": labeled}, environment)
    molecules = workloads.load_sample(AUTO_LABEL_COUNT + repeat_count)
    paths = [session.directory / f"molecule-{index}.xyz" for index in range(repeat_count)]
    for index, path in enumerate(paths, start=AUTO_LABEL_COUNT):
        atoms = molecules.get_atom_slice(index)
        ase.io.write(path, ase.Atoms(molecules.numbers[atoms], molecules.positions[atoms]), format="xyz")
    options = "-o", session.directory / "one.csv", "--overwrite", "--device", session.device
    for recipe, run in runs.items():
        seconds = [run_pseudosig("pseudolabel", run, path, *options, environment=environment).seconds for path in paths]
        name = f"pseudolabel, one molecule, recipe {recipe}"
        yield Measurement(name, seconds, "s", upper_bound=MAX_PREDICTION_SECONDS)
