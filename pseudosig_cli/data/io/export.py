"""Writers of predictions and molecules for other programs. Each streams its chunks and writes atomically."""

import csv
import json
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TextIO

import numpy as np
from numpy.typing import NDArray

from pseudosig_cli import filesystem
from pseudosig_cli.data.chemistry import SYMBOLS
from pseudosig_cli.data.io.electronic_state import is_state_key
from pseudosig_cli.data.io.output_columns import (
    InputColumnNamer,
    escape_formula,
    format_columns,
    quote_key,
    quote_text,
    quote_unless_number,
)
from pseudosig_cli.data.io.records import UNIT_SUFFIX
from pseudosig_cli.data.molecules import Label, MoleculeSet
from pseudosig_cli.data.targets import TargetSpec
from pseudosig_cli.errors import PseudosigError

Columns = Mapping[str, NDArray]
Cells = Mapping[str, Sequence[str]]

# ASE requires the last two to be 3 × 3.
EXTXYZ_KEYS = {"properties", "lattice", "pbc", "embedded", "embedding_protocol", "stress", "virial"}
EXTXYZ_TYPES = {"f": "R", "b": "L", "i": "I", "u": "I"}  # by dtype kind; anything else is a string, S


@dataclass(frozen=True)
class OutputChunk:
    """Molecules and their output columns, which have the same titles in every chunk of a file.

    A target's values are the column with its name: in `columns` for scope "molecule", and in `atom_columns`
    for scope "atom". Other columns, such as `a_std`, go beside it. NaN is a missing value.
    A molecule with no atoms is an input row that failed.
    """

    molecules: MoleculeSet
    columns: Columns  # [molecules] each
    atom_columns: Columns = field(default_factory=dict)  # [atoms] each, in the order of `molecules.numbers`


Chunks = Iterable[OutputChunk]


def write_predictions(path: Path, chunks: Chunks, *, targets: Sequence[TargetSpec], overwrite: bool) -> int:
    """Write `chunks` in order, followed by the input's own columns, and return the number of molecules.

    With `atom_columns`, a CSV has one row per atom, on which the molecule's columns are repeated.
    """
    check_output(path, overwrite=overwrite)
    return WRITERS[path.suffix.lower()](path, chunks, targets, overwrite)


def check_output(path: Path, *, overwrite: bool) -> None:
    """Raise if `write_predictions` would reject `path`."""
    if path.suffix.lower() not in WRITERS:
        raise PseudosigError(f"{path}: cannot write this format. End the name in {', '.join(WRITERS)}.")
    if not overwrite:
        filesystem.check_path_available(path)


def write_xyz(path: Path, molecules: MoleculeSet, overwrite: bool) -> None:
    """Write xyz frames whose comment lines hold the id, charge and multiplicity, and no predictions."""
    with _open_text(path, overwrite) as file:
        file.writelines(_format_frames(molecules, {}, {}, ""))


@contextmanager
def _open_text(path: Path, overwrite: bool) -> Iterator[TextIO]:
    with (
        filesystem.write_atomically(path, overwrite=overwrite) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        yield file


def _write_csv(path: Path, chunks: Chunks, targets: Sequence[TargetSpec], overwrite: bool) -> int:
    namer = InputColumnNamer([target.name for target in targets])
    titles: dict[str, None] = {}
    molecule_count = 0
    # A later chunk can add input columns, so the rows are spooled until the header is complete.
    with _open_text(path, overwrite) as file, tempfile.TemporaryFile("w+", dir=path.parent) as spool:
        for chunk in chunks:
            cells = _build_csv_cells(chunk, namer)
            titles |= dict.fromkeys(cells)
            print(json.dumps(cells), file=spool)
            molecule_count += len(chunk.molecules)
        writer = csv.writer(file)
        writer.writerow(map(escape_formula, titles))
        spool.seek(0)
        for cells in map(json.loads, spool):
            writer.writerows(zip(*(cells.get(title, [""] * len(cells["id"])) for title in titles), strict=True))
    return molecule_count


def _build_csv_cells(chunk: OutputChunk, namer: InputColumnNamer) -> Cells:
    molecules = chunk.molecules
    atom_columns = dict(chunk.atom_columns)
    if atom_columns:
        atom_indices = np.arange(len(molecules.numbers)) - molecules.offsets[molecules.molecule_indices]
        atom_columns = {"atom_index": atom_indices, "element": np.array(SYMBOLS)[molecules.numbers], **atom_columns}
    namer.reserve_titles([*atom_columns, *chunk.columns])
    cells = format_columns({"id": molecules.ids, **chunk.columns, **namer.rename_columns(molecules)}, escape_formula)
    if not atom_columns:
        return cells
    row_counts = np.maximum(molecules.sizes, 1)
    failed_offsets = molecules.offsets[:-1][molecules.sizes == 0]

    def expand_atom_columns(columns: Columns) -> dict[str, list[str]]:
        return {
            title: np.insert(np.array(column, dtype=object), failed_offsets, "").tolist()
            for title, column in format_columns(columns, escape_formula).items()
        }

    cells = {title: np.repeat(np.array(column, dtype=object), row_counts).tolist() for title, column in cells.items()}
    input_atom_columns = {
        namer.get_title(name) + f" ({label.unit})" * bool(label.unit): label.values
        for name, label in molecules.atom_labels.items()
    }
    return {"id": cells["id"]} | expand_atom_columns(atom_columns) | cells | expand_atom_columns(input_atom_columns)


def _write_extxyz(path: Path, chunks: Chunks, targets: Sequence[TargetSpec], overwrite: bool) -> int:
    names = [target.name for target in targets]
    namer = InputColumnNamer(names, lambda key: key.lower() in EXTXYZ_KEYS or is_state_key(key))
    frame_count = 0
    with _open_text(path, overwrite) as file:
        for chunk in chunks:
            molecules = chunk.molecules
            namer.reserve_titles([*chunk.atom_columns, *chunk.columns])
            cells = format_columns(chunk.columns, quote_text)
            cells |= format_columns(namer.rename_columns(molecules), quote_unless_number)
            atom_columns = dict(chunk.atom_columns)
            units = {target.name: target.unit for target in targets}
            for name, label in molecules.atom_labels.items():
                atom_columns[namer.get_title(name)] = label.values
                units[namer.get_title(name)] = label.unit
            layout = {name + UNIT_SUFFIX: unit for name, unit in units.items() if unit}
            layout["Properties"] = "species:S:1:pos:R:3" + "".join(
                f":{name}:{EXTXYZ_TYPES.get(values.dtype.kind, 'S')}:1" for name, values in atom_columns.items()
            )
            suffix = "".join(f" {quote_key(key)}={quote_text(value)}" for key, value in layout.items())
            atom_cells = format_columns(atom_columns, lambda text: re.sub(r"\s", "_", text))
            file.writelines(_format_frames(molecules, cells, atom_cells, f'{suffix} pbc="F F F"'))
            frame_count += len(molecules)
    return frame_count


def _write_cache(path: Path, chunks: Chunks, targets: Sequence[TargetSpec], overwrite: bool) -> int:
    from pseudosig_cli.data import cache

    units = {target.name: target.unit for target in targets}
    namer = InputColumnNamer(units)

    def extract_labels(columns: Columns) -> dict[str, Label]:
        return {
            name: Label(np.asarray(columns[name], dtype=np.float64), unit, is_predicted=True)
            for name, unit in units.items()
            if name in columns
        }

    with cache.open_writer(path, overwrite=overwrite) as writer:
        for chunk in chunks:
            datasets = {
                f"{group}/{name}": np.asarray(values)
                for group, columns in {"columns": chunk.columns, "atom_columns": chunk.atom_columns}.items()
                for name, values in columns.items()
                if name not in units
            }
            atom_labels = {namer.get_title(name): label for name, label in chunk.molecules.atom_labels.items()}
            atom_labels = extract_labels(chunk.atom_columns) | atom_labels
            writer.append(
                replace(chunk.molecules, labels=extract_labels(chunk.columns), atom_labels=atom_labels), datasets
            )
    return writer.molecule_count


WRITERS = {".csv": _write_csv, ".extxyz": _write_extxyz, ".h5": _write_cache}


def _format_frames(molecules: MoleculeSet, cells: Cells, atom_cells: Cells, comment_suffix: str) -> Iterator[str]:
    identity_columns = {"id": molecules.ids, "charge": molecules.charge, "multiplicity": molecules.multiplicity}
    cells = {
        quote_key(key): column for key, column in {**format_columns(identity_columns, quote_text), **cells}.items()
    }
    atom_lines = [
        f"{SYMBOLS[number]:2} {x:15.8f} {y:15.8f} {z:15.8f}"
        for number, (x, y, z) in zip(molecules.numbers.tolist(), molecules.positions.tolist(), strict=True)
    ]
    for column in atom_cells.values():
        atom_lines = [f"{line} {cell or 'nan'}" for line, cell in zip(atom_lines, column, strict=True)]
    protocols = molecules.get_embedding_protocols()
    for index, (start, stop) in enumerate(zip(molecules.offsets[:-1], molecules.offsets[1:], strict=True)):
        pairs = " ".join(f"{key}={column[index]}" for key, column in cells.items() if column[index])
        embedded_pair = f" embedded=True embedding_protocol={quote_text(protocols[index])}" if protocols[index] else ""
        yield "\n".join([str(stop - start), pairs + embedded_pair + comment_suffix, *atom_lines[start:stop], ""])
