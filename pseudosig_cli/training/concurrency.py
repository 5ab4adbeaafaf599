"""Independent jobs side by side: on a share of a CPU's threads each, or on a CUDA stream each.

A small batch gains little from intra-op threads, and its kernels fill only a part of a GPU.
"""

from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from functools import cache

import numba
import torch
from torch import nn

from pseudosig_cli import runtime
from pseudosig_cli.backbone import Graph
from pseudosig_cli.backbone.ops import cpu
from pseudosig_cli.nn.model import PropertyModel
from pseudosig_cli.training.job import can_capture

GPU_MEMORY_FACTOR = 2  # a job's memory over the peak of one step: its graphs' pool, and its stream's for validation


def count_workers(job_count: int, model: PropertyModel, example: Graph) -> int:
    """Return how many of `job_count` jobs can train copies of `model` at once. On a GPU that is all or one."""
    device = example.positions.device
    if job_count <= 1 or runtime.get_world_size() > 1:
        return 1
    if device.type == "cuda":
        required_bytes = GPU_MEMORY_FACTOR * job_count * torch.cuda.max_memory_allocated(device)
        # Without graphs the host limits the rate, and streams gain nothing.
        is_supported = can_capture(model.encoder.backbone, device) and required_bytes < torch.cuda.mem_get_info()[0]
    else:
        thread_count = torch.get_num_threads()
        cpu.set_thread_count(thread_count)  # starts numba's threading layer
        job_count = min(job_count, thread_count)
        is_supported = job_count > 1 and numba.threading_layer() != "workqueue"
    return job_count if is_supported and not _draws_random_numbers(model, example) else 1


@torch.no_grad()
def _draws_random_numbers(model: nn.Module, example: Graph) -> bool:
    """Jobs share torch's generator, so with dropout their order would decide the result."""
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}  # batch norm would update its own
    get_state = torch.cuda.get_rng_state if example.positions.is_cuda else torch.get_rng_state
    state = get_state()
    torch.func.functional_call(model.train(), buffers, example)
    return not torch.equal(state, get_state())


def interleave_tasks(
    tasks: Sequence[Iterator[int]], worker_count: int, device: torch.device
) -> Generator[int, None, None]:
    """Advance `tasks` in turn until all are exhausted, and yield their items here."""
    if worker_count == 1:
        for task in tasks:
            yield from task
    elif device.type == "cuda":
        yield from _interleave_on_streams(tasks, device)
    else:
        yield from _interleave_on_threads(tasks, worker_count)


def _interleave_on_streams(tasks: Sequence[Iterator[int]], device: torch.device) -> Iterator[int]:
    """One host thread enqueues all work, so none overlaps a capture. A task that reads a result waits for its stream.

    A graph uses the cuBLAS workspace of the stream that it was captured for, so a job must keep its index in `tasks`.
    """
    pending = {task: _get_job_stream(device, index) for index, task in enumerate(tasks)}
    torch.cuda.synchronize(device)  # the tasks' inputs come from the default stream
    try:
        while pending:
            for task, stream in list(pending.items()):
                with torch.cuda.stream(stream):
                    item = next(task, None)
                if item is None:
                    del pending[task]
                else:
                    yield item
    finally:
        torch.cuda.synchronize(device)


@cache
def _get_job_stream(device: torch.device, index: int) -> torch.cuda.Stream:
    """Cached, since torch's 33rd new stream is its first again."""
    return torch.cuda.Stream(device)


def _interleave_on_threads(tasks: Sequence[Iterator[int]], worker_count: int) -> Iterator[int]:
    thread_count = torch.get_num_threads()
    executor = ThreadPoolExecutor(worker_count, initializer=_limit_threads, initargs=(thread_count // worker_count,))
    try:
        pending = {executor.submit(next, task, None): task for task in tasks}
        while pending:
            for future in wait(pending, return_when=FIRST_COMPLETED).done:
                task = pending.pop(future)
                if (item := future.result()) is not None:
                    pending[executor.submit(next, task, None)] = task
                    yield item
    finally:
        executor.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)  # the workers have changed the default of new threads


def _limit_threads(thread_count: int) -> None:
    torch.get_num_threads()  # a thread's first call applies the process-wide default, which would undo the limit
    cpu.set_thread_count(thread_count)
