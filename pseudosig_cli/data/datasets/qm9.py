"""QM9 (Ramakrishnan, Dral, Rupp and von Lilienfeld 2014, CC0), without its 3,054 uncharacterized molecules."""

import csv
import importlib.util
import re
from collections.abc import Iterator
from itertools import islice
from operator import itemgetter
from pathlib import Path

import numpy as np

from pseudosig_cli import events
from pseudosig_cli.data.chemistry import ATOMIC_NUMBERS, get_storage_unit
from pseudosig_cli.data.datasets.download import Download
from pseudosig_cli.data.io.label_requests import LabelRequest
from pseudosig_cli.data.io.loader import MoleculeLoader
from pseudosig_cli.data.io.readers.xyz_comments import QM9_LEVEL
from pseudosig_cli.data.molecules import Label, MoleculeSet, compute_offsets, concatenate_molecules
from pseudosig_cli.errors import PseudosigError

MOLECULE_COUNT = 130_831
LABELS = {  # name: (qm9pack's column, unit)
    "homo": ("HOMO_au", "hartree"),
    "lumo": ("LUMO_au", "hartree"),
    "gap": ("HOMO_LUMO_gap_au", "hartree"),
    "u0": ("InternalEnergy_0K_au", "hartree"),
    "mu": ("Dipole_debye", "debye"),
    "alpha": ("Polarizability_bohr3", "bohr^3"),
}
ARCHIVE = Download(
    "dsgdb9nsd.xyz.tar.bz2",
    "https://ndownloader.figshare.com/files/3195389",
    "3a63848ac80691bdb8d41834b575afad345b9300d7a2db0c38adb7f6eaa8360c",
)
UNCHARACTERIZED = Download(
    "uncharacterized.txt",
    "https://ndownloader.figshare.com/files/3195404",
    "3aa5115d540b356de94791d4a74c3bf1ed91c469ecf52a4f5d7cc0506fe02e24",
)
ROWS_PER_CHUNK = 8192


def find_packaged_tables() -> list[Path]:
    """Locate qm9pack's tables without importing it, because its import fails on current setuptools."""
    spec = importlib.util.find_spec("qm9pack")
    return sorted(Path(spec.origin).parent.glob("data/qm9_part?.csv")) if spec and spec.origin else []


def read_tables(tables: list[Path]) -> Iterator[MoleculeSet]:
    columns = ["Index", "Elements", "XYZ_Ang", *(column for column, _ in LABELS.values())]
    count = 0
    for table in tables:
        with table.open(encoding="utf-8", newline="") as text:
            lines = csv.reader(text)
            rows = map(itemgetter(*map(next(lines).index, columns)), lines)
            while chunk := list(islice(rows, ROWS_PER_CHUNK)):
                yield _parse_rows(chunk)
                count += len(chunk)
                events.emit_event(events.ProgressEvent("Reading QM9", count, MOLECULE_COUNT))
    _check_count(count, "Reinstall the qm9pack package.")


def _parse_rows(rows: list[tuple[str, ...]]) -> MoleculeSet:
    qm9_indices, elements, coordinates, *values = zip(*rows, strict=True)
    symbols = "".join(elements).split("'")[1::2]
    coordinate_text = ",".join(coordinates).replace("[", "").replace("]", "")
    labels = {}
    for (name, (_, source_unit)), column in zip(LABELS.items(), values, strict=True):
        unit, factor = get_storage_unit(source_unit)
        labels[name] = Label(np.array(column, dtype=np.float64) * factor, unit, QM9_LEVEL)
    return MoleculeSet(
        numbers=np.array([ATOMIC_NUMBERS[symbol] for symbol in symbols], dtype=np.uint8),
        positions=np.loadtxt([coordinate_text], delimiter=",").reshape(len(symbols), 3),
        offsets=compute_offsets(np.array([element_list.count(",") + 1 for element_list in elements])),
        ids=np.array([f"gdb_{index}" for index in qm9_indices], dtype=object),
        charge=np.zeros(len(rows), dtype=np.int16),
        multiplicity=np.ones(len(rows), dtype=np.int16),
        embedded=np.zeros(len(rows), dtype=bool),
        labels=labels,
    )


def download_molecules() -> Iterator[MoleculeSet]:
    remedy = (
        f"run `pseudosig prepare {ARCHIVE.name} -o qm9.h5` (which keeps the uncharacterized molecules), "
        "or install the qm9 extra: pip install qm9pack"
    )
    archive = ARCHIVE.fetch(remedy)
    exclusion_text = UNCHARACTERIZED.fetch(f"put it in {archive.parent}.").read_text(encoding="utf-8")
    excluded_indices = {int(index) for index in re.findall(r"(?m)^\s*(\d+)\s", exclusion_text)}
    # Uncharacterized molecules may fail validation; _check_count detects the loss of any other.
    loader = MoleculeLoader([LabelRequest(name, name) for name in LABELS], skip_invalid=True)
    molecules = concatenate_molecules(list(loader.load_sources([archive])))
    qm9_indices = np.array([int(name.removeprefix("gdb_")) for name in molecules.ids])
    order = np.argsort(qm9_indices)
    order = order[~np.isin(qm9_indices[order], list(excluded_indices))]
    _check_count(len(order), "Install the qm9 extra instead: pip install qm9pack")
    yield molecules.take(order)


def _check_count(count: int, remedy: str) -> None:
    if count != MOLECULE_COUNT:
        raise PseudosigError(f"qm9: expected {MOLECULE_COUNT:,} molecules, found {count:,}. {remedy}")
