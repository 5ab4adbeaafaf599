"""Safe output: a file is never left half-written, and never replaces an input."""

import errno
import os
import secrets
import shutil
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import platformdirs

from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.events import MessageEvent, emit_event

OUT_OF_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # raised by writes, without a file name
MAX_TEMPORARY_STEM_LENGTH = 50  # keeps the temporary name within the file system's limit


def get_cache_directory(*, allow_read_only: bool = False) -> Path:
    """Return PSEUDOSIG_CACHE, else the user's cache directory, or a temporary one if that is read-only."""
    if configured := os.environ.get("PSEUDOSIG_CACHE"):
        return Path(configured)
    directory = platformdirs.user_cache_path("pseudosig")
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    return directory if allow_read_only or os.access(directory, os.W_OK) else Path(_create_temporary_cache().name)


@cache
def _create_temporary_cache() -> TemporaryDirectory[str]:
    """The directory is removed when the process exits."""
    emit_event(
        MessageEvent("The user cache directory is read-only. Set PSEUDOSIG_CACHE to reuse results between runs.")
    )
    return TemporaryDirectory(prefix="pseudosig-")


def check_path_available(path: Path) -> None:
    if path.exists():
        raise PseudosigError(f"{path} already exists. Choose another name, or pass --overwrite.")


def is_same_file(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and first.samefile(second)


def check_inputs_preserved(
    output: Path, inputs: Iterable[str | Path | None], *, unread_suffixes: Container[str] = ()
) -> None:
    """Raise if replacing `output`, a file or a directory, would destroy one of `inputs` or a file inside one.

    Files are compared by inode, so links and path spellings make no difference. Inputs that are None or do not
    exist are ignored, as are the files of an input directory whose suffix is in `unread_suffixes`.
    """
    output_inodes = {_get_inode(path) for path in _list_files(output)}
    if not output_inodes:
        return
    for input_path in (Path(path).expanduser() for path in inputs if path):
        for path in _list_files(input_path):
            if _get_inode(path) in output_inodes and (path == input_path or path.suffix.lower() not in unread_suffixes):
                raise PseudosigError(f"The output {output} would overwrite the input {path}. Choose another output.")


def _list_files(path: Path) -> Iterator[Path]:
    return filter(Path.is_file, path.rglob("*") if path.is_dir() else [path])


def _get_inode(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


@contextmanager
def write_atomically(path: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` only if the block succeeds. Write errors name `path`."""
    if not overwrite:
        check_path_available(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name[:MAX_TEMPORARY_STEM_LENGTH]}.{secrets.token_hex(4)}.part")
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        if not overwrite:
            check_path_available(path)  # another command may have finished first
        temporary_path.replace(path)
    except OSError as error:
        if error.errno and (error.errno in OUT_OF_SPACE_ERRNOS or temporary_path.name in str(error)):
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from error
        raise
    finally:
        with suppress(OSError):  # a failed removal must not hide the original error
            temporary_path.unlink()


def copy_file(source: Path, destination: Path) -> None:
    with write_atomically(destination) as temporary_path:
        shutil.copyfile(source, temporary_path)


def write_text(path: Path, text: str, *, overwrite: bool = True) -> None:
    with write_atomically(path, overwrite=overwrite) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
