"""Resources of the host machine: cores, memory, and compilation to its machine code."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_sharing_process_count = 1


def get_core_count() -> int:
    """Return this process's share of the cores in its affinity mask, which a job scheduler may restrict."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, core_count // _sharing_process_count)


@contextmanager
def share_cores(process_count: int) -> Iterator[None]:
    """Inside the block, this process is one of `process_count` that divide the cores."""
    global _sharing_process_count
    _sharing_process_count = process_count
    try:
        yield
    finally:
        _sharing_process_count = 1


def get_memory_bytes() -> int:
    """Return the size of the physical memory, or a container's lower limit; 0 if it is unknown."""
    byte_count = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 0
    with suppress(OSError, ValueError):  # the file is absent, or says "max"
        return min(byte_count, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return byte_count


def jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return `numba.njit(**options)` without the GIL, with a disk cache if numba has a writable directory for one."""
    import numba

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(cache=True, nogil=True, **options)(function)
        except RuntimeError:  # the installation and the home directory are both read-only
            return numba.njit(nogil=True, **options)(function)

    return decorate
