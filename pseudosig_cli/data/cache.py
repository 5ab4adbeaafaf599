"""The HDF5 cache: a MoleculeSet on disk. docs/reference.md describes the layout."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from pseudosig_cli import filesystem
from pseudosig_cli.data import hdf5
from pseudosig_cli.data.chemistry import MAX_ATOMIC_NUMBER, SYMBOLS, format_formula
from pseudosig_cli.data.molecules import Label, MoleculeSet, TextArray, create_empty_texts
from pseudosig_cli.errors import PseudosigError

FORMAT = "pseudosig-cache"
FORMAT_VERSION = 2
PREVIEW_COUNT = 3  # molecules that `describe` shows


@dataclass(frozen=True)
class StoredLabel:
    unit: str
    level: str
    count: int  # molecules or atoms that have a value
    mean: float
    source_unit: str = ""


class _LabelWriter:
    """Appends to one group of labels, and keeps their statistics. A label that a chunk lacks is NaN there."""

    def __init__(self, appendable_file: hdf5.AppendableHDF5File, group_name: str) -> None:
        self._group = appendable_file.file.create_group(group_name, track_order=True)
        self._extend = appendable_file.extend
        self._row_count = 0
        self.statistics: dict[str, StoredLabel] = {}

    def append(self, labels: Mapping[str, Label], row_count: int) -> None:
        for name in self.statistics.keys() - labels.keys():
            self._extend(f"{self._group.name}/{name}", np.full(row_count, np.nan))
        for name, label in labels.items():
            padding = np.full(0 if name in self.statistics else self._row_count, np.nan)
            self._extend(f"{self._group.name}/{name}", np.concatenate([padding, label.values]))
            if label.is_predicted:
                self._group[name].attrs["predicted"] = True
            stored = self.statistics.get(name, StoredLabel(label.unit, "", 0, np.nan, label.source_unit))
            count = stored.count + int(np.count_nonzero(~np.isnan(label.values)))
            total = np.nansum(label.values) + (stored.count and stored.count * stored.mean)
            mean = float(total / count) if count else np.nan
            self.statistics[name] = replace(stored, level=label.level or stored.level, count=count, mean=mean)
        self._row_count += row_count

    def finish(self) -> None:
        for name, label in self.statistics.items():
            self._group[name].attrs.update(vars(label))


class CacheWriter:
    """Appends molecules to an open cache. A label or column that a chunk lacks is missing there."""

    def __init__(self, appendable_file: hdf5.AppendableHDF5File) -> None:
        self._file = appendable_file.file
        self._extend = appendable_file.extend
        self._element_mask = np.zeros(MAX_ATOMIC_NUMBER + 1, dtype=bool)
        # Datasets are numbered, because a title can contain any character.
        self._column_paths: dict[str, str] = {}
        self.labels = _LabelWriter(appendable_file, "labels")
        self.atom_labels = _LabelWriter(appendable_file, "atom_labels")
        self.molecule_count = 0
        self.atom_count = 0

    def append(self, chunk: MoleculeSet, extra_datasets: Mapping[str, NDArray] | None = None) -> None:
        """`extra_datasets` are stored under their HDF5 paths, and are not read back."""
        arrays: dict[str, NDArray] = {
            "numbers": chunk.numbers.astype(np.uint8, copy=False),
            "positions": chunk.positions.astype(np.float64, copy=False),
            "offsets": self.atom_count + chunk.offsets[int("offsets" in self._file) :],
            "ids": chunk.ids,
            "charge": chunk.charge.astype(np.int16, copy=False),
            "multiplicity": chunk.multiplicity.astype(np.int16, copy=False),
            "embedded": chunk.embedded,
            **(extra_datasets or {}),
        }
        for name, values in arrays.items():
            self._extend(name, values)
        self.labels.append(chunk.labels, len(chunk))
        self.atom_labels.append(chunk.atom_labels, len(chunk.numbers))
        for title in chunk.columns:
            self._column_paths.setdefault(title, f"input_columns/{len(self._column_paths)}")
        for title, path in self._column_paths.items():
            self._append_texts(path, chunk.columns.get(title, create_empty_texts(len(chunk))))
        if chunk.notes is not None or "notes" in self._file:
            self._append_texts("notes", chunk.get_notes())
        if chunk.embedded.any() or "embedding_protocols" in self._file:
            self._append_texts("embedding_protocols", chunk.get_embedding_protocols())
        self._element_mask[chunk.numbers] = True
        self.molecule_count += len(chunk)
        self.atom_count += len(chunk.numbers)

    def _append_texts(self, path: str, texts: TextArray) -> None:
        padding = create_empty_texts(0 if path in self._file else self.molecule_count)
        self._extend(path, np.concatenate([padding, texts]))

    def finish(self) -> None:
        """Store the totals that let `describe` answer without reading the arrays."""
        if not self.molecule_count:
            raise PseudosigError("There are no molecules to write. Check that the input holds some.")
        self.labels.finish()
        self.atom_labels.finish()
        for title, path in self._column_paths.items():
            self._file[path].attrs["title"] = hdf5.remove_nul(title)
        elements = np.flatnonzero(self._element_mask).astype(np.uint8)
        self._file.attrs.update(format=FORMAT, format_version=FORMAT_VERSION, elements=elements)


@contextmanager
def open_writer(path: Path, *, overwrite: bool = True, compress: bool = False) -> Iterator[CacheWriter]:
    """Yield a writer whose file appears at `path` only if the block succeeds."""
    with (
        filesystem.write_atomically(path, overwrite=overwrite) as temporary_path,
        hdf5.create_appendable(temporary_path, compress=compress) as file,
    ):
        writer = CacheWriter(file)
        yield writer
        writer.finish()


def write(path: Path, molecules: MoleculeSet | Iterable[MoleculeSet], *, compress: bool = False) -> int:
    """Store a set, or its chunks, and return the number of molecules."""
    with open_writer(path, compress=compress) as writer:
        for chunk in [molecules] if isinstance(molecules, MoleculeSet) else molecules:
            writer.append(chunk)
    return writer.molecule_count


def read(path: Path) -> MoleculeSet:
    """Read all molecules, without predicted labels."""
    with _open_cache(path) as file:
        return _drop_predictions(_read_molecules(file, 0, len(file["ids"])).drop_empty())


def read_chunks(path: Path, size: int, *, include_predictions: bool = False) -> Iterator[MoleculeSet]:
    with _open_cache(path) as file:
        for start in range(0, len(file["ids"]), size):
            chunk = _read_molecules(file, start, start + size).drop_empty()
            if len(chunk):
                yield chunk if include_predictions else _drop_predictions(chunk)


def describe(path: Path) -> dict[str, Any]:
    """Return the fields of `pseudosig info CACHE --json`."""
    with _open_cache(path) as file:
        head = _read_molecules(file, 0, PREVIEW_COUNT)
        return {
            "format_version": int(file.attrs["format_version"]),
            "molecules": len(file["ids"]),
            "atoms": len(file["numbers"]),
            "elements": [SYMBOLS[number] for number in file.attrs["elements"]],
            **{f"{key}_counts": _count_values(file[key][:]) for key in ("charge", "multiplicity")},
            "labels": {name: _describe_label(dataset) for name, dataset in file["labels"].items()},
            "atom_labels": {name: _describe_label(dataset) for name, dataset in file.get("atom_labels", {}).items()},
            "columns": list(head.columns),
            "head": [
                {
                    "id": head.ids[row],
                    "formula": format_formula(head.numbers[head.get_atom_slice(row)]),
                    "atoms": int(head.sizes[row]),
                    "labels": {name: _to_json_number(label.values[row]) for name, label in head.labels.items()},
                }
                for row in range(len(head))
            ],
        }


def _describe_label(dataset: h5py.Dataset) -> dict[str, Any]:
    label = _read_label(dataset, slice(0))
    return {
        "unit": label.unit,
        "count": int(dataset.attrs["count"]),
        "mean": _to_json_number(dataset.attrs["mean"]),
        **({"predicted": True} if label.is_predicted else {}),
        **({"source_unit": label.source_unit} if label.source_unit else {}),
    }


def _count_values(values: NDArray[np.integer]) -> dict[str, int]:
    return {str(value): int(count) for value, count in zip(*np.unique(values, return_counts=True), strict=True)}


def _drop_predictions(molecules: MoleculeSet) -> MoleculeSet:
    labels = {**molecules.labels, **molecules.atom_labels}
    return molecules.select_labels(*(name for name, label in labels.items() if not label.is_predicted))


def _to_json_number(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None


@contextmanager
def _open_cache(path: Path) -> Iterator[h5py.File]:
    with hdf5.open_self_contained(Path(path)) as file:
        version = int(file.attrs.get("format_version", 0))
        if version > FORMAT_VERSION:
            raise PseudosigError(
                f"{path} has cache format {version}, and this pseudosig reads up to {FORMAT_VERSION}. "
                "Upgrade pseudosig, or prepare the cache again with this version."
            )
        if file.attrs.get("format") != FORMAT:
            raise PseudosigError(
                f"{path} is an HDF5 file but not a pseudosig cache. "
                "Export its molecules as extxyz or npz and give that to `pseudosig prepare`."
            )
        count = len(file["ids"])
        atom_count = int(file["offsets"][-1])
        molecule_datasets = [file["charge"], file["multiplicity"], file["embedded"], *file["labels"].values()]
        molecule_datasets += [*file.get("input_columns", {}).values(), file.get("notes", file["ids"])]
        molecule_datasets += [file.get("embedding_protocols", file["ids"])]
        if not (
            count
            and file["offsets"].shape == (count + 1,)
            and file["offsets"][0] == 0
            and file["numbers"].shape == (atom_count,)
            and file["positions"].shape == (atom_count, 3)
            and all(dataset.shape == (count,) for dataset in molecule_datasets)
            and all(dataset.shape == (atom_count,) for dataset in file.get("atom_labels", {}).values())
        ):
            raise ValueError("its arrays disagree in length")
        yield file


def _read_molecules(file: h5py.File, start: int, stop: int) -> MoleculeSet:
    offsets = np.asarray(file["offsets"][start : stop + 1], dtype=np.int64)
    min_size = 0 if "notes" in file else 1  # in the output of `pseudolabel`, a row that failed has a note and no atoms
    if offsets[0] < 0 or offsets[-1] > len(file["numbers"]) or (np.diff(offsets) < min_size).any():
        raise ValueError("its offsets are out of order")
    atoms = slice(offsets[0], offsets[-1])
    molecule_slice = slice(start, stop)
    numbers = file["numbers"][atoms]
    positions = np.asarray(file["positions"][atoms], dtype=np.float64)
    if numbers.min(initial=1) < 1 or numbers.max(initial=1) > MAX_ATOMIC_NUMBER or not np.isfinite(positions).all():
        raise ValueError("it holds an unknown element or a non-finite coordinate")
    columns = [file[f"input_columns/{index}"] for index in range(len(file.get("input_columns", ())))]
    return MoleculeSet(
        np.asarray(numbers, dtype=np.uint8),
        positions,
        offsets - offsets[0],
        file["ids"].asstr()[molecule_slice],
        np.asarray(file["charge"][molecule_slice], dtype=np.int16),
        np.asarray(file["multiplicity"][molecule_slice], dtype=np.int16),
        np.asarray(file["embedded"][molecule_slice], dtype=bool),
        {name: _read_label(dataset, molecule_slice) for name, dataset in file["labels"].items()},
        {name: _read_label(dataset, atoms) for name, dataset in file.get("atom_labels", {}).items()},
        {str(dataset.attrs["title"]): dataset.asstr()[molecule_slice] for dataset in columns},
        file["notes"].asstr()[molecule_slice] if "notes" in file else None,
        file["embedding_protocols"].asstr()[molecule_slice] if "embedding_protocols" in file else None,
    )


def _read_label(dataset: h5py.Dataset, rows: slice) -> Label:
    # Up to version 0.3.0, only the group "columns" identified predictions.
    is_legacy_output = "columns" in dataset.file and dataset.file.attrs["format_version"] == 1
    return Label(
        np.asarray(dataset[rows], dtype=np.float64),
        str(dataset.attrs["unit"]),
        str(dataset.attrs["level"]),
        is_predicted=bool(dataset.attrs.get("predicted", is_legacy_output)),
        source_unit=str(dataset.attrs.get("source_unit", "")),
    )
