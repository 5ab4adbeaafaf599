"""Files that already hold flat arrays: npz with N, Z and R, and pseudosig's own caches."""

import zipfile
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from pseudosig_cli.data.io import limits
from pseudosig_cli.data.io.archives import Entry
from pseudosig_cli.data.io.records import Field, InvalidRecord, Record
from pseudosig_cli.data.molecules import Label, compute_offsets

ROWS_PER_READ = 4096
NPZ_REMEDY = "Store N (atoms per molecule), Z (atomic numbers) and R (positions in Å, one row per atom)"


def read_npz(entry: Entry) -> Iterator[Record]:
    arrays = _load_npz_arrays(entry)
    if not {"N", "Z", "R"} <= arrays.keys():
        raise InvalidRecord(f"it holds {', '.join(arrays) or 'nothing'}. {NPZ_REMEDY}")
    sizes, numbers, positions = (arrays.pop(key) for key in "NZR")
    if not (
        all(array.dtype.kind in "iuf" for array in (sizes, numbers, positions))
        and sizes.ndim == numbers.ndim == 1
        and all((array >= 0).all() and (array % 1 == 0).all() for array in (sizes, numbers))
        and positions.shape == (len(numbers), 3)
        and sizes.sum(dtype=np.float64) == len(numbers)
    ):
        raise InvalidRecord(f"its N, Z and R have inconsistent shapes or values. {NPZ_REMEDY}")
    columns = {
        key: (array.astype(str) if array.dtype.kind == "S" else array).ravel().tolist()
        for key, array in arrays.items()
        if array.shape in (sizes.shape, (len(sizes), 1)) and array.dtype.kind in "biufUS"
    }
    atom_columns = {
        key: array for key, array in arrays.items() if array.shape == numbers.shape and array.dtype.kind == "f"
    }
    offsets = compute_offsets(sizes.astype(np.int64))
    numbers = numbers.clip(max=255).astype(np.uint8)
    for index in range(len(sizes)):
        atoms = slice(offsets[index], offsets[index + 1])
        record = Record(numbers[atoms].tolist(), positions[atoms].ravel().tolist())
        record.parse_properties({key: column[index] for key, column in columns.items()})
        for key, array in atom_columns.items():
            record.add_atom_field(key, array[atoms].tolist())
        yield record


def _load_npz_arrays(entry: Entry) -> dict[str, NDArray]:
    with entry.as_file() as path:
        with zipfile.ZipFile(path) as archive:
            limits.check_zip_size(entry.name, archive, path.stat().st_size)
        try:
            with np.load(path, allow_pickle=False) as npz_file:
                return {key: np.asarray(npz_file[key]) for key in npz_file}
        except (ValueError, MemoryError) as error:
            raise InvalidRecord(f"it holds more than plain arrays ({error}). {NPZ_REMEDY}") from error


def _create_field(name: str, label: Label) -> Field:
    return Field(
        name, label.unit, label.level, is_cached=True, is_predicted=label.is_predicted, source_unit=label.source_unit
    )


def read_cache(entry: Entry) -> Iterator[Record]:
    from pseudosig_cli.data import cache

    with entry.as_file() as path:
        for chunk in cache.read_chunks(path, ROWS_PER_READ, include_predictions=True):
            fields = tuple(_create_field(name, label) for name, label in chunk.labels.items())
            fields += tuple(_create_field(*item)._replace(is_per_atom=True) for item in chunk.atom_labels.items())
            columns = [label.values.tolist() for label in chunk.labels.values()]
            notes = chunk.get_notes()
            protocols = chunk.get_embedding_protocols()
            for index in range(len(chunk)):
                atoms = chunk.get_atom_slice(index)
                record = Record(
                    chunk.numbers[atoms].tolist(),
                    chunk.positions[atoms].ravel().tolist(),
                    chunk.ids[index],
                    fields,
                    [column[index] for column in columns]
                    + [label.values[atoms] for label in chunk.atom_labels.values()],
                    embedded=bool(chunk.embedded[index]),
                    embedding_protocol=protocols[index],
                    has_all_hydrogens=True,
                    columns={title: cells[index] for title, cells in chunk.columns.items()},
                    note=notes[index],
                )
                record.declare_state("charge", chunk.charge[index], "the cache")
                record.declare_state("multiplicity", chunk.multiplicity[index], "the cache")
                yield record
