"""Devices, and distributed operations under torchrun. In a single process the latter do nothing."""

import ctypes
import json
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.events import register_listener

T = TypeVar("T")

M_TRIM_THRESHOLD = -1  # from glibc's malloc.h
M_MMAP_THRESHOLD = -3

_is_detached = False


def select_device(name: str) -> torch.device:
    """Resolve `name`. `auto` is this rank's GPU if there is one, and otherwise the CPU."""
    available = ["auto", "cpu", *(["cuda"] if torch.cuda.is_available() else [])]
    available += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in available:
        raise PseudosigError(f"Device {name!r} is not available here. Choose from {', '.join(available)}.")
    _disable_malloc_trimming()
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device(name if ":" in name else f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
    torch.cuda.set_device(device)
    return device


def synchronize_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _disable_malloc_trimming() -> None:
    """By default glibc returns every step's tensors to the kernel, which then has to zero the pages again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(M_TRIM_THRESHOLD, (1 << 31) - 1)


@contextmanager
def init_process_group() -> Iterator[None]:
    """Join torchrun's process group, if there is one. Only rank 0 reports events."""
    if not is_distributed_launch() or dist.is_initialized():
        yield
        return
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, timeout=timedelta(days=30))  # a rank may wait for a whole run of another
    try:
        with nullcontext() if is_rank_zero() else register_listener(None):
            yield
    finally:
        dist.destroy_process_group()


@contextmanager
def detach_rank() -> Iterator[None]:
    """Inside the block, this rank works as a single process does."""
    global _is_detached
    _is_detached = True
    try:
        yield
    finally:
        _is_detached = False


def is_distributed_launch() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() and not _is_detached else 1


def get_rank() -> int:
    return dist.get_rank() if get_world_size() > 1 else 0


def is_rank_zero() -> bool:
    return get_rank() == 0


def get_rank_slice() -> slice:
    return slice(get_rank(), None, get_world_size())


def all_reduce_sum(tensor: torch.Tensor) -> torch.Tensor:
    """Sum `tensor` over all ranks, in place."""
    if get_world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def broadcast_array(array: NDArray[Any], source_rank: int = 0) -> None:
    """Overwrite `array` with that of `source_rank`."""
    if get_world_size() > 1 and array.size:
        dist.broadcast(torch.from_numpy(array.reshape(-1).view(np.uint8)), source_rank)


def broadcast_json(value: T, source_rank: int = 0) -> T:
    """Return the `value` of `source_rank`, so that all ranks take the same branch where it depends on timing."""
    if get_world_size() == 1:
        return value
    payload = np.frombuffer(json.dumps(value).encode(), np.uint8).copy()
    length = np.array([len(payload)])
    broadcast_array(length, source_rank)
    payload = np.resize(payload, length[0])
    broadcast_array(payload, source_rank)
    return json.loads(payload.tobytes())
