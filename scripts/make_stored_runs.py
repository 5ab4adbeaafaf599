"""Write the small runs that the tests keep for the current run format. Run it once, when that format is new."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from pseudosig_cli import api
from pseudosig_cli.data import cache
from pseudosig_cli.data.io import sources
from pseudosig_cli.data.molecules import Label
from pseudosig_cli.storage.run_directory import CHECKPOINT_FILE, FORMAT_VERSION, LOCK_FILE, RunDirectory

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "tests/storage/stored" / f"format-{FORMAT_VERSION}"
COMMON_SETTINGS = {"labeled": "qm9-sample", "label_fraction": 0.01, "test": 0.002, "batch_size": 16, "first_epochs": 10}
COMMON_SETTINGS |= {"backbone_options": {"features": 8, "layers": 1}, "episodes": 2, "episode_epochs": 0.2}
AUTO_SETTINGS = COMMON_SETTINGS | {"recipe": "auto", "teachers": 2, "warm_epochs": 0.2}
# A kernel model takes 12 kB for each label. Without solvation, the tests share xTB results with older formats.
AUTO_SETTINGS |= {"label_fraction": 0.004, "solvation": False, "time_limit": "1h"}
PAPER_SETTINGS = COMMON_SETTINGS | {"recipe": "paper"}
# Muon needs matrices of at least 16 rows and columns, and a stage of 20 steps or more has several rounds.
MUON_SETTINGS = AUTO_SETTINGS | {"backbone": "schnet", "backbone_options": {"features": 16, "layers": 1}}
MUON_SETTINGS |= {"frozen_share": 0.75, "teachers": 0, "episodes": 0, "warm_epochs": 0.05, "first_epochs": 25}


def train_until_round(run: RunDirectory, stage: str, episode: int, settings: dict) -> None:
    """Interrupt training after the first round of `stage` in `episode`, so that optimizer state is stored."""

    def interrupt_training(_: object) -> None:
        if any((entry["stage"], entry["episode"]) == (stage, episode) for entry in run.read_history()):
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt), api.listening(interrupt_training):
        api.train(run.path, **settings)


def train_several_targets(directory: Path) -> None:
    """Store a molecule target and an atom target, with one condition of each kind. The atom labels are arbitrary."""
    molecules = sources.load_molecules("qm9-sample").take(np.arange(16))
    cells = {"solvent": ["water", "CCO"], "phase": ["a", "a", "b", "b"], "temperature (K)": ["280", "300", "330"]}
    columns = {title: np.resize(np.array(values, object), len(molecules)) for title, values in cells.items()}
    atom_label = Label(np.where(molecules.numbers == 6, np.sin(np.arange(len(molecules.numbers))), np.nan), "ppm")
    with TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "labeled.h5")
        cache.write(path, replace(molecules, columns=columns, atom_labels={"shift": atom_label}))
        settings = AUTO_SETTINGS | {
            "labeled": path,
            "label_fraction": None,
            "test": 0.2,
            "teachers": 0,
            "warm_epochs": 0,
        }
        api.train(directory, **settings, target=["homo", "shift"], condition=["solvent", "phase", "temperature"])
    api.pseudolabel(directory, directory / "targets/1-homo/test.h5", directory / "predicted.csv")
    for checkpoint_path in directory.glob(f"targets/*/{CHECKPOINT_FILE}"):
        checkpoint_path.unlink()


OUTPUT_DIRECTORY.mkdir(parents=True)
for settings in (PAPER_SETTINGS, AUTO_SETTINGS):
    directory = api.train(OUTPUT_DIRECTORY / settings["recipe"], **settings)
    api.pseudolabel(directory, directory / "test.h5", directory / "predicted.csv")
    (directory / CHECKPOINT_FILE).unlink()
train_until_round(RunDirectory(OUTPUT_DIRECTORY / "interrupted"), "episode", 2, PAPER_SETTINGS)
train_until_round(RunDirectory(OUTPUT_DIRECTORY / "interrupted-auto"), "labels", 0, MUON_SETTINGS)
train_several_targets(OUTPUT_DIRECTORY / "several-targets")
for lock_path in OUTPUT_DIRECTORY.glob(f"*/{LOCK_FILE}"):
    lock_path.unlink()
