"""Opening untrusted HDF5 files, and appending to datasets."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import h5py
import numpy as np
from numpy.typing import NDArray

from pseudosig_cli.errors import PseudosigError

# Any other filter would make HDF5 load a plug-in library.
BUILT_IN_FILTERS = {h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32}
MAX_DEFLATE_RATIO = 1100  # DEFLATE expands at most 1,032 times
MAX_CHUNK_ROWS = 8192
METADATA_BYTES = 2**20  # upper bound for the indices and the partial chunk of one append


@contextmanager
def open_self_contained(path: Path) -> Iterator[h5py.File]:
    """Open a file that has no external references. Read errors inside the block are reported as corruption."""
    try:
        with h5py.File(path, "r", locking=False) as file:
            _check_self_contained(file, path)
            yield file
    except (FileNotFoundError, PermissionError):
        raise
    except (OSError, KeyError, ValueError, TypeError, IndexError, AttributeError, RuntimeError) as error:
        raise PseudosigError(
            f"{path} is corrupt or is not a pseudosig cache ({error}). Recreate it with `pseudosig prepare`."
        ) from error


def _check_self_contained(file: h5py.File, path: Path) -> None:
    names: list[bytes] = []
    file.id.links.visit(names.append)
    for name in names:
        if file.id.links.get_info(name).type != h5py.h5l.TYPE_HARD:
            cause = "is a link"
        elif not isinstance(item := file[name], h5py.Dataset):
            continue
        elif item.is_virtual or item.external:
            cause = "stores its data in another file"
        elif not _get_filter_ids(item) <= BUILT_IN_FILTERS:
            cause = "needs an HDF5 plug-in"
        elif item.nbytes > MAX_DEFLATE_RATIO * path.stat().st_size:
            cause = "declares more data than the file can hold"
        else:
            continue
        raise PseudosigError(
            f"{path}: '{name.decode()}' {cause}, and a cache must be self-contained. "
            "Recreate it with `pseudosig prepare`."
        )


def _get_filter_ids(dataset: h5py.Dataset) -> set[int]:
    creation_properties = dataset.id.get_create_plist()
    return {creation_properties.get_filter(index)[0] for index in range(creation_properties.get_nfilters())}


class AppendableHDF5File:
    """A new HDF5 file with resizable datasets. Numeric datasets have a checksum.

    HDF5 crashes the process after a failed write, so disk space is preallocated through `raw`, where a
    full disk raises OSError.
    """

    def __init__(self, file: h5py.File, raw: BinaryIO, compress: bool) -> None:
        self.file = file
        self._raw = raw
        self._compress = compress
        self._preallocate(0)

    def extend(self, name: str, values: NDArray) -> None:
        is_text = values.dtype.kind in "OUT"
        text = "".join(values.tolist()) if is_text else ""
        if is_text:
            values = np.array([*map(remove_nul, values)] if "\0" in text else values, dtype=object)
        self._preallocate(values.nbytes + 64 * len(values) * is_text + 8 * len(text))
        if name not in self.file:
            self.file.create_dataset(
                name,
                shape=(0, *values.shape[1:]),
                maxshape=(None, *values.shape[1:]),
                chunks=(min(max(len(values), 64), MAX_CHUNK_ROWS), *values.shape[1:]),
                dtype=h5py.string_dtype() if is_text else values.dtype,
                fletcher32=not is_text,
                shuffle=self._compress,
                compression="gzip" if self._compress else None,
            )
        dataset = self.file[name]
        start = len(dataset)
        dataset.resize(start + len(values), axis=0)
        dataset[start:] = values

    def _preallocate(self, size: int) -> None:
        required_size = self.file.id.get_filesize() + size + size // 4 + METADATA_BYTES
        while (missing_size := required_size - self._raw.seek(0, os.SEEK_END)) > 0:
            self._raw.write(bytes(min(missing_size, METADATA_BYTES)))


def remove_nul(text: str) -> str:
    """HDF5 strings cannot contain NUL characters."""
    return text.replace("\0", "")


@contextmanager
def create_appendable(path: Path, *, compress: bool) -> Iterator[AppendableHDF5File]:
    with path.open("w+b", buffering=0) as raw:
        with h5py.File(path, "w", libver=("v110", "v110"), locking=False) as file:
            yield AppendableHDF5File(file, raw, compress)
            file.flush()
            used_size = file.id.get_filesize()
        raw.truncate(used_size)
