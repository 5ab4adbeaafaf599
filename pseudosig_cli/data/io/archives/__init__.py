"""Iteration over the files of a source. Archives are streamed: a member name never becomes a path on disk."""

import io
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from pseudosig_cli.data.io import limits
from pseudosig_cli.data.io.archives import tar
from pseudosig_cli.data.io.archives.compression import DECOMPRESSORS, build_corruption_error, open_decompressed
from pseudosig_cli.data.io.archives.entry import Entry
from pseudosig_cli.data.io.records import InvalidRecord
from pseudosig_cli.errors import PseudosigError

__all__ = ["Entry", "iter_entries", "translate_archive_errors"]

TAR_SUFFIX_COMPRESSIONS = {".tgz": ".gz", ".tbz2": ".bz2", ".txz": ".xz"}
CORRUPTION_ERRORS = (EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)
HIDDEN_NAME = re.compile(r"/(__MACOSX(/|$)|(?!\.(CHRG|UHF)$)\.+[^./])")  # .CHRG and .UHF declare charge and spin


def iter_entries(source: Path) -> Iterator[Entry]:
    """Yield the files of a directory or zip in name order, those of a tar in stored order, or the file itself."""
    stem, suffix, compression = _split_name(source.name)
    if source.is_dir():
        yield from _iter_directory(source)
    elif suffix == ".zip":
        yield from _iter_zip(source)
    elif suffix == ".tar":
        yield from _iter_tar(source, compression)
    else:
        with source.open("rb") as raw:
            yield _build_entry(str(source), stem, raw, source.stat().st_size, source, is_member=False)


@contextmanager
def translate_archive_errors(source: Path) -> Iterator[None]:
    """Raise corruption, and InvalidRecord outside any record, as a PseudosigError that names `source`."""
    try:
        yield
    except CORRUPTION_ERRORS as error:
        raise build_corruption_error(str(source), error) from error
    except InvalidRecord as error:
        raise PseudosigError(f"{source}: {error}.") from error


def _iter_directory(source: Path) -> Iterator[Entry]:
    members = []
    for parent, directory_names, file_names in os.walk(source, onerror=_raise_error):
        directory_names[:] = [name for name in directory_names if not name.startswith(".")]
        prefix = Path(parent).relative_to(source).as_posix()
        symlinks = [name for name in directory_names if Path(parent, name).is_symlink()]
        members += [f"{prefix}/{name}".removeprefix("./") for name in file_names + symlinks]
    members = sorted(member for member in members if not _is_hidden(member))
    for member, stem in zip(members, _get_unique_stems(members), strict=True):
        path = source / member
        if path.is_file():
            with path.open("rb") as raw:
                yield _build_entry(str(path), stem, raw, path.stat().st_size, path, is_member=True)
        else:  # a directory symlink, a broken symlink or a pipe: not opened, but reported as ignored
            yield Entry(str(path), stem, ".", io.BytesIO(), is_member=True)


def _raise_error(error: OSError) -> None:
    raise error


def _iter_zip(source: Path) -> Iterator[Entry]:
    with zipfile.ZipFile(source) as archive:
        members = [info for info in archive.infolist() if not info.is_dir() and not _is_hidden(info.filename)]
        members.sort(key=lambda info: info.filename)
        limits.check_unpacked_size(str(source), sum(info.file_size for info in members), source.stat().st_size)
        for info, stem in zip(members, _get_unique_stems([info.filename for info in members]), strict=True):
            try:
                raw = archive.open(info)
            except RuntimeError as error:  # encryption, or a compression method that zipfile lacks
                raise PseudosigError(f"{source}: {error}. Extract it and pass the directory.") from error
            with raw:
                yield _build_entry(f"{source}/{info.filename}", stem, raw, info.compress_size, None, is_member=True)


def _iter_tar(source: Path, compression: str) -> Iterator[Entry]:
    name, packed_size = str(source), source.stat().st_size
    stems: set[str] = set()  # later names are unknown, so only a repeated stem is qualified
    with (
        source.open("rb") as raw,
        open_decompressed(name, raw, packed_size, compression, prefetch=True) if compression else raw as stream,
    ):
        for member, content, size in tar.iter_members(name, stream, packed_size):
            if not _is_hidden(member):
                stem, suffix, member_compression = _split_name(member)
                stem = _get_qualified_stem(member) if stem in stems else stem
                stems.add(stem)
                path = f"{name}/{member}"
                content = open_decompressed(path, content, size, member_compression) if member_compression else content
                yield Entry(path, stem, suffix, content, is_member=True)


def _build_entry(name: str, stem: str, raw: IO[bytes], size: int, path: Path | None, is_member: bool) -> Entry:
    _, suffix, compression = _split_name(name)
    if compression:
        return Entry(name, stem, suffix, open_decompressed(name, raw, size, compression), is_member)
    return Entry(name, stem, suffix, raw, is_member, path)


def _split_name(name: str) -> tuple[str, str, str]:
    """Split 'a/b.xyz.gz' into the stem 'b', the suffix '.xyz' and the compression '.gz'."""
    stem, dot, suffix = name.rpartition("/")[2].rpartition(".")
    if not dot:
        return suffix, "", ""
    suffix = dot + suffix.lower()
    if suffix in TAR_SUFFIX_COMPRESSIONS:
        return stem, ".tar", TAR_SUFFIX_COMPRESSIONS[suffix]
    return (*_split_name(stem)[:2], suffix) if suffix in DECOMPRESSORS else (stem, suffix, "")


def _is_hidden(member: str) -> bool:
    return HIDDEN_NAME.search("/" + member) is not None


def _get_unique_stems(members: list[str]) -> list[str]:
    """Return the stem of each member, qualified by its directory if the bare stems are ambiguous."""
    stems = [_split_name(member)[0] for member in members]
    qualified_stems = [_get_qualified_stem(member) for member in members]
    pairs = {(stem, qualified) for stem, qualified in zip(stems, qualified_stems, strict=True) if stem}
    return stems if len(dict(pairs)) == len(pairs) else qualified_stems


def _get_qualified_stem(member: str) -> str:
    return "".join(member.removeprefix("./").rpartition("/")[:2]) + _split_name(member)[0]
