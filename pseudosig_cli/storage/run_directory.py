"""The files of a run, and the lock on them. This module imports nothing heavy, so that `info` is fast."""

import json
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from pseudosig_cli import filesystem
from pseudosig_cli.errors import PseudosigError

FORMAT_VERSION = 6

CONFIG_FILE = "config.json"
HISTORY_FILE = "history.jsonl"
MODEL_FILE = "model.safetensors"
INTERIM_MODEL_FILE = "interim.safetensors"  # the kernel model alone, until the run is finished
ENCODER_FILE = "initial-encoder.safetensors"  # likewise temporary
CHECKPOINT_FILE = "checkpoint.safetensors"
CHECKPOINT_UPDATE_FILE = "checkpoint-update.safetensors"  # until the run is finished
SPLIT_FILES = {"test": "test.h5", "validation": "valid.h5", "cross-validation": "cross-validation.h5"}
STRUCTURES_FILE = "structures.h5"  # training molecules, for --suggest
RUN_FILES = (
    *(MODEL_FILE, INTERIM_MODEL_FILE, ENCODER_FILE, CHECKPOINT_FILE, CHECKPOINT_UPDATE_FILE, HISTORY_FILE),
    *(*SPLIT_FILES.values(), STRUCTURES_FILE, CONFIG_FILE),
)
TARGETS_DIRECTORY = "targets"  # in a run with several targets; holds one run for each
LOCK_FILE = ".lock"
STAGING_DIRECTORY = ".replacement"


class StoredConfig(NamedTuple):
    format_version: int
    settings: dict[str, Any]
    metadata: dict[str, Any]  # units, counts, versions and fingerprints


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    @property
    def is_started(self) -> bool:
        return (self / CONFIG_FILE).exists()

    @property
    def is_finished(self) -> bool:
        """The model is written last."""
        runs = self.get_target_runs() if (self / TARGETS_DIRECTORY).is_dir() and self.is_started else [self]
        return all((run / MODEL_FILE).exists() for run in runs)

    def get_target_runs(self, names: Sequence[str] | None = None) -> list["RunDirectory"]:
        """Return the run of each of the target `names`, by default the stored ones. With one target, it is this run."""
        names = names or self.read_config().settings.get("target")
        if not isinstance(names, list):
            return [self]
        safe_names = (re.sub(r"\W", "_", name, flags=re.ASCII)[:40] for name in names)
        return [RunDirectory(self / TARGETS_DIRECTORY / f"{index}-{name}") for index, name in enumerate(safe_names, 1)]

    @property
    def staging(self) -> "RunDirectory":
        """Where --overwrite trains, so that this run stays intact until its replacement is finished."""
        return RunDirectory(self / STAGING_DIRECTORY)

    def read_config(self) -> StoredConfig:
        path = self / CONFIG_FILE
        if not self.is_started:
            raise PseudosigError(
                f"{self.path} is not a run: it has no {CONFIG_FILE}. Give a directory that `train` wrote."
            )
        try:
            settings = json.loads(path.read_text(encoding="utf-8-sig"))
            version = int(settings.pop("format_version"))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise PseudosigError(f"{path} is damaged ({error!r}). Restore it, or train again.") from None
        if version > FORMAT_VERSION:
            raise PseudosigError(
                f"{self.path} has run format {version}, and this pseudosig reads up to {FORMAT_VERSION}. "
                "Upgrade pseudosig."
            )
        if not isinstance(metadata := settings.pop("record", None), dict):
            raise PseudosigError(f"{path} is damaged (it has no record). Restore it, or train again.")
        return StoredConfig(version, settings, metadata)

    def write_config(self, settings: dict[str, Any], metadata: dict[str, Any]) -> None:
        content = {"format_version": FORMAT_VERSION, **settings, "record": metadata}
        filesystem.write_text(self / CONFIG_FILE, json.dumps(content, indent=2) + "\n")

    def read_history(self) -> list[dict[str, Any]]:
        path = self / HISTORY_FILE
        try:
            return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()] if path.exists() else []
        except ValueError as error:
            raise PseudosigError(f"{path} is damaged ({error}). Restore or delete it.") from None

    def write_history(self, history: list[dict[str, Any]]) -> None:
        filesystem.write_text(self / HISTORY_FILE, "".join(json.dumps(entry) + "\n" for entry in history))

    def remove_files(self) -> None:
        """Remove the run's own files, and nothing else in its directory."""
        self._remove_target_runs()
        for name in RUN_FILES:
            (self / name).unlink(missing_ok=True)
        shutil.rmtree(self.staging.path, ignore_errors=True)

    def _remove_target_runs(self) -> None:
        for path in self.path.glob(f"{TARGETS_DIRECTORY}/[1-9]*-*/"):
            RunDirectory(path).remove_files()
            with suppress(OSError):  # not empty
                path.rmdir()
                path.parent.rmdir()

    def commit_staging(self) -> None:
        """Replace this run by the finished one in `staging`. After a crash it can be repeated."""
        (self / MODEL_FILE).unlink(missing_ok=True)
        self._remove_target_runs()
        for source in dict.fromkeys([self.staging, *self.staging.get_target_runs()]):
            directory = self.path / source.path.relative_to(self.staging.path)
            for name in reversed(RUN_FILES):
                if (source / name).exists():
                    filesystem.copy_file(source / name, directory / name)
                else:
                    (directory / name).unlink(missing_ok=True)
        (self.staging / CONFIG_FILE).unlink()
        shutil.rmtree(self.staging.path)

    def describe(self) -> dict[str, Any]:
        """Return the fields of `pseudosig info RUN --json`."""
        version, settings, metadata = self.read_config()
        if isinstance(names := settings.get("target"), list):
            runs = zip(names, self.get_target_runs(), strict=True)
            targets = {name: run.describe() if run.is_started else {"finished": False} for name, run in runs}
            return {"format_version": version, "finished": self.is_finished, "targets": targets}
        last_entry = (self.read_history() or [{}])[-1]
        return {
            "format_version": version,
            "finished": self.is_finished,
            **{key: settings.get(key) for key in ("recipe", "backbone", "target", "proxy", "seed")},
            **{key: metadata.get(key) for key in ("unit", "labels", "pool", "valid_mae")},
            **({"source_unit": metadata["source_unit"]} if metadata.get("source_unit") else {}),
            "steps": last_entry.get("step", 0),
            "seconds": last_entry.get("seconds", 0),
        }


def create_run_directory(prefix: str = "") -> Path:
    """Create a directory under runs/, named by `prefix` and the time."""
    name = prefix + time.strftime("%Y-%m-%d-%H%M%S")
    for attempt in count(1):
        with suppress(FileExistsError):
            directory = Path("runs") / (name if attempt == 1 else f"{name}-{attempt}")
            directory.mkdir(parents=True)
            return directory
    raise AssertionError


@contextmanager
def lock_directory(directory: Path, *, is_new: bool = False) -> Iterator[Path]:
    """Hold an exclusive lock on `directory`. If it was created for this command and stays empty, remove it."""
    import filelock

    if directory.is_file():
        raise PseudosigError(f"{directory} is a file, and the output is a directory. Choose another -o.")
    is_new = is_new or not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(directory / LOCK_FILE, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise PseudosigError(f"Another command is writing {directory}. Wait for it, or choose another -o.") from None
    try:
        patterns = [f"{prefix}.{name}.*.part" for prefix in ("", f"{TARGETS_DIRECTORY}/*/") for name in RUN_FILES]
        for temporary_path in [path for pattern in patterns for path in directory.glob(pattern)]:
            temporary_path.unlink()  # left by a command that was killed
        yield directory
    finally:
        if is_new and is_directory_empty(directory):
            shutil.rmtree(directory, ignore_errors=True)
            if directory.parent == Path("runs"):
                with suppress(OSError):
                    directory.parent.rmdir()
        lock.release()
        if not (directory / CONFIG_FILE).exists():
            (directory / LOCK_FILE).unlink(missing_ok=True)


def is_directory_empty(directory: Path) -> bool:
    return all(path.name == LOCK_FILE for path in directory.iterdir())
