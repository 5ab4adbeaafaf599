"""Child processes: single commands, with their time and memory, and workers that persist between samples."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from pseudosig_cli.config.schema import Settings

# A child's peak memory starts at its parent's, so a minimal process launches the command.
LAUNCHER = """
import os, sys, time
start_time = time.perf_counter()
child = os.posix_spawn(sys.executable, [sys.executable, *sys.argv[1:]], os.environ)
_, status, usage = os.wait4(child, 0)
print(time.perf_counter() - start_time, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(os.waitstatus_to_exitcode(status))
"""
TUNING_VARIABLES = ("MALLOC_", "PSEUDOSIG_TRITON", "PSEUDOSIG_CUDA_GRAPHS")


@dataclass(frozen=True)
class ResourceUsage:
    seconds: float
    megabytes: float  # peak resident memory, in 10⁶ bytes


def build_environment(overrides: Mapping[str, str]) -> dict[str, str]:
    """Return `overrides` over this process's environment, without inherited `TUNING_VARIABLES`."""
    return {name: value for name, value in os.environ.items() if not name.startswith(TUNING_VARIABLES)} | {**overrides}


def run_python(*arguments: object, environment: Mapping[str, str] = {}) -> ResourceUsage:
    argv = list(map(str, arguments))
    command = [sys.executable, "-S", "-c", LAUNCHER, *argv]
    process = subprocess.run(command, env=build_environment(environment), capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"python {' '.join(argv)} exited with code {process.returncode}:\n{process.stderr}")
    seconds, peak_bytes = map(float, process.stdout.splitlines()[-1].split())
    return ResourceUsage(seconds, peak_bytes / 1e6)


def run_pseudosig(*arguments: object, environment: Mapping[str, str] = {}) -> ResourceUsage:
    return run_python("-m", "pseudosig_cli", *arguments, environment=environment)


def run_train(run: Path, settings: Settings, environment: Mapping[str, str] = {}) -> ResourceUsage:
    config = run.with_suffix(".json")
    config.write_text(json.dumps(settings, default=str))
    return run_pseudosig("train", "--config", config, "-o", run, "--overwrite", environment=environment)


class Worker(ProcessPoolExecutor):
    def __init__(self, environment: Mapping[str, str]) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))
        with patch.dict(os.environ, build_environment(environment), clear=True):  # the first job starts the process
            self.pid = self.call(os.getpid)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.submit(function, *arguments).result()

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)
        self.shutdown()
