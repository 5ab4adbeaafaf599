"""Independent runs side by side: in worker processes on a CPU, or on the ranks of torchrun."""

import os
import pkgutil
import queue
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from typing import Any, TypeVar

import torch

from pseudosig_cli import host, runtime
from pseudosig_cli.config.schedule import MAX_KERNEL_SIZE
from pseudosig_cli.config.schema import RunConfig
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.events import Event, MessageEvent, ProgressEvent, emit_event, redirect_messages
from pseudosig_cli.worker_pool import Arguments, Worker, get_function_name, get_results

T = TypeVar("T")

MIN_TIME_LIMIT = 30.0  # seconds; a worker takes about five to import torch and load the kernels
MAX_MEMORY_FRACTION = 0.75
# Upper estimates of a run's memory. SchNet took 1.1 GB with 230,000 molecules, and a small one 2.4 GB with 10⁶.
BYTES_PER_RUN = 1.2e9
BYTES_PER_MOLECULE = 2000
BYTES_PER_KERNEL_ENTRY = 24  # three float64 matrices


def count_concurrent_runs(run_count: int, config: RunConfig, label_count: int, pool_size: int) -> int:
    """Return how many of `run_count` runs like `config` can train at once, if its time limit is that of them all."""
    if runtime.get_world_size() > 1:
        return min(run_count, runtime.get_world_size())
    # Processes on one GPU would only take turns.
    if runtime.select_device(config.device).type != "cpu" or (config.time_limit or MIN_TIME_LIMIT) < MIN_TIME_LIMIT:
        return 1
    kernel_size = MAX_KERNEL_SIZE if config.scope == "atom" else min(label_count, MAX_KERNEL_SIZE)
    run_bytes = BYTES_PER_RUN + BYTES_PER_MOLECULE * (label_count + pool_size)
    run_bytes += BYTES_PER_KERNEL_ENTRY * kernel_size**2 * config.has_kernel_model
    affordable_count = int(MAX_MEMORY_FRACTION * host.get_memory_bytes() / run_bytes)
    return max(1, min(run_count, torch.get_num_threads(), affordable_count))


def run_jobs(function: Callable[..., T], jobs: Mapping[str, Arguments], worker_count: int) -> dict[str, T]:
    """Return `function(start_time, *arguments)` for each of `jobs`, by name. The first error stops them all.

    `function` is a module-level function of JSON values, and must resume what an earlier call left unfinished.
    `start_time`, on the monotonic clock, precedes the start of the job's worker, if that is new. Each worker gets
    1 / `worker_count` of the threads, also if there are fewer jobs. Under torchrun, every rank must call this.
    """
    if runtime.get_world_size() > 1:
        results = _run_on_ranks(function, jobs)
    else:
        results = _run_in_workers(function, jobs, worker_count) if worker_count > 1 and jobs else {}
    return {name: results[name] if name in results else function(time.monotonic(), *jobs[name]) for name in jobs}


def _run_on_ranks(function: Callable[..., T], jobs: Mapping[str, Arguments]) -> dict[str, T]:
    """Only rank 0 reports events, so the other ranks' messages follow when all jobs are finished."""
    names = list(jobs)[runtime.get_rank_slice()]
    texts: list[str] = []
    recorder = nullcontext() if runtime.is_rank_zero() else redirect_messages(lambda event: texts.append(event.text))
    process_count = min(len(jobs), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    with runtime.detach_rank(), host.share_cores(process_count), recorder:
        local_results = {name: function(time.monotonic(), *jobs[name]) for name in names}
    results: dict[str, T] = {}
    for rank in range(runtime.get_world_size()):
        results |= runtime.broadcast_json(local_results, rank)
        for text in runtime.broadcast_json(texts, rank):
            emit_event(MessageEvent(text))
    return results


def _run_in_workers(function: Callable[..., T], jobs: Mapping[str, Arguments], worker_count: int) -> dict[str, T]:
    """The result lacks the jobs of a worker that died, as when the kernel ran out of memory."""
    process_count = min(worker_count, len(jobs))
    idle_workers: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    inbox: queue.SimpleQueue[tuple[str, Event | Future[Any]]] = queue.SimpleQueue()

    def request_job(name: str) -> Any:
        worker = idle_workers.get()
        try:
            call = get_function_name(function), process_count, time.monotonic(), *jobs[name]
            return worker.request(_call_in_worker, [call], lambda event: inbox.put((name, event)))
        finally:
            idle_workers.put(worker)

    def submit_job(name: str) -> None:
        executor.submit(request_job, name).add_done_callback(lambda future: inbox.put((name, future)))

    with ExitStack() as stack:  # unwinds by killing the workers, which a run survives, then joining the threads
        worker_closers = stack.enter_context(ExitStack())
        executor = stack.enter_context(ThreadPoolExecutor(process_count))
        for _ in range(process_count):
            worker = Worker(max(1, torch.get_num_threads() // worker_count))
            worker_closers.callback(worker.close)
            stack.callback(worker.process.kill)
            idle_workers.put(worker)
        for name in jobs:
            submit_job(name)
        return _collect_results(inbox, len(jobs))


def _collect_results(inbox: queue.SimpleQueue[tuple[str, Event | Future[Any]]], job_count: int) -> dict[str, Any]:
    """Emit the jobs' messages under their names, and their progress as one task."""
    results = {}
    fractions: dict[str, float] = {}
    ended_count = 0
    while ended_count < job_count:
        name, item = inbox.get()
        if isinstance(item, MessageEvent):
            emit_event(MessageEvent(f"{name}: {item.text}"))
        elif isinstance(item, ProgressEvent):
            if item.task == "training" and item.total:
                fractions[name] = item.done / item.total
            emit_event(
                ProgressEvent("training", sum(fractions.values()), job_count, f"{name}: {item.detail or item.task}")
            )
        else:
            ended_count += 1
            fractions[name] = 1
            if (reply := item.result()) is None:
                emit_event(MessageEvent(f"{name}: its worker process died, so it continues after the other runs."))
            else:
                (results[name],) = get_results(reply, f"{name}: ")
    return results


def _call_in_worker(function_name: str, process_count: int, *arguments: Any) -> Any:
    try:
        with host.share_cores(process_count):
            return pkgutil.resolve_name(function_name)(*arguments)
    except OSError as error:  # such as a full disk, which is reported without a traceback
        raise PseudosigError(str(error)) from error
