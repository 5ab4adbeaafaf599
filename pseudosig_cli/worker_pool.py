"""Per-molecule calculations on every core, in worker processes that import only the function's module.

A worker is a plain subprocess that exchanges JSON lines with its parent over its standard streams. Unlike one of
`multiprocessing`, it never imports `__main__`, so a script needs no guard and torch is not loaded. It exits when its
input closes, so a killed parent leaves no orphan.
"""

import atexit
import base64
import json
import os
import pkgutil
import queue
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import IO, Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.events import Listener, MessageEvent, ProgressEvent, register_listener
from pseudosig_cli.host import get_core_count

T = TypeVar("T")
Arguments = tuple[Any, ...]

MAX_IN_PROCESS_SECONDS = 0.4  # a worker starts in about 0.2 s, so threads finish less work than this sooner
BATCH_SECONDS = 0.03  # of work for each message
IDLE_TIMEOUT = 60.0  # seconds for which a worker is kept for the next pool
THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


class WorkerPool:
    """A context manager. Leaving it cancels unfinished calls, and keeps idle workers for `IDLE_TIMEOUT`.

    Small inputs run in this process: in threads if `is_thread_safe`, and otherwise one call after another.
    """

    def __init__(self, is_thread_safe: bool = True) -> None:
        self._is_thread_safe = is_thread_safe
        self.worker_count = get_core_count()
        self._executor = ThreadPoolExecutor(self.worker_count)
        self._submitted_seconds = 0.0
        self._thread_limits = ExitStack()
        self._busy_workers: set[Worker] = set()
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        for worker in list(self._busy_workers):
            worker.process.kill()
        self._executor.shutdown(cancel_futures=True)
        self._thread_limits.close()
        _restart_idle_timer()

    def map(
        self, function: Callable[..., T], calls: Sequence[Arguments], seconds: Sequence[float]
    ) -> Iterator[T | None]:
        """Start `function(*arguments)` for each of `calls`, and return an iterator over the results, in order.

        A result is None if that call crashed its worker. `function` is a module-level function whose arguments and
        result are JSON values, bytes or arrays. `seconds` estimates each call's time. Until their sum over the pool's
        life exceeds MAX_IN_PROCESS_SECONDS, no process starts.
        """
        self._submitted_seconds += sum(seconds)
        run_batch = self._run_in_worker
        if calls and self._submitted_seconds <= MAX_IN_PROCESS_SECONDS:
            if not self._is_thread_safe:
                with threadpool_limits(1):
                    return iter([function(*arguments) for arguments in calls])
            run_batch = _run_in_thread
            self._thread_limits.enter_context(threadpool_limits(1, "blas"))
        batch_ids = np.cumsum(seconds) // min(BATCH_SECONDS, sum(seconds) / self.worker_count) if calls else []
        starts = np.flatnonzero(np.diff(batch_ids, prepend=-1)).tolist()
        batches = [calls[start:stop] for start, stop in zip(starts, [*starts[1:], None], strict=False)]
        futures = [self._executor.submit(run_batch, function, batch) for batch in batches]
        return (result for future in futures for result in future.result())

    def _run_in_worker(self, function: Callable[..., Any], batch: Sequence[Arguments]) -> list[Any]:
        if results := self._send_batch(function, batch):
            return results
        return [(self._send_batch(function, [arguments]) or [None])[0] for arguments in batch]

    def _send_batch(self, function: Callable[..., Any], batch: Sequence[Arguments]) -> list[Any] | None:
        """Return None if the worker died or the pool is closed."""
        if self._is_closed:
            return None
        worker = _acquire_worker()
        self._busy_workers.add(worker)
        reply = None if self._is_closed else worker.request(function, batch)
        self._busy_workers.remove(worker)
        if reply is None or self._is_closed:
            worker.close()
            return None
        _idle_workers.append(worker)
        return get_results(reply)


class Worker:
    def __init__(self, thread_count: int = 1) -> None:
        variables = dict.fromkeys(THREAD_COUNT_VARIABLES, str(thread_count))
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | variables | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # only the parent receives Ctrl-C
        )

    def request(
        self, function: Callable[..., Any], batch: Sequence[Arguments], listener: Listener = lambda _: None
    ) -> Any:
        """Return the reply, or None if the process has died. `listener` receives the events that `function` emits."""
        assert self.process.stdin and self.process.stdout
        try:
            _write_message([get_function_name(function), batch], self.process.stdin)
            while "event" in (reply := _read_message(self.process.stdout)):
                listener((MessageEvent if "text" in reply["event"] else ProgressEvent)(**reply["event"]))
        except (OSError, json.JSONDecodeError):
            return None
        return reply

    def close(self) -> None:
        with suppress(OSError), self.process:  # closes the pipes and waits
            self.process.kill()


def get_function_name(function: Callable[..., Any]) -> str:
    """The inverse of `pkgutil.resolve_name`."""
    return f"{function.__module__}:{function.__qualname__}"


def get_results(reply: dict[str, Any], error_prefix: str = "") -> list[Any]:
    """Return the results in a worker's `reply`, or raise its error."""
    if "error" in reply:
        raise (PseudosigError if reply["is_user_error"] else RuntimeError)(error_prefix + reply["error"])
    return list(reply["results"])


_idle_workers: list[Worker] = []
_idle_timer = threading.Timer(0, int)


def _acquire_worker() -> Worker:
    with suppress(IndexError):
        while (worker := _idle_workers.pop()).process.poll() is not None:
            worker.close()
        return worker
    worker = Worker()
    if worker.request(int, []) is None:
        worker.close()
        raise PseudosigError(
            f"The worker process `{sys.executable} -m {__name__}` exited with status {worker.process.returncode} "
            "at start-up. Check free memory, and run that command to see its error."
        )
    return worker


@atexit.register
def close_idle_workers() -> None:
    with suppress(IndexError):
        while True:
            _idle_workers.pop().close()


def _restart_idle_timer() -> None:
    global _idle_timer
    _idle_timer.cancel()
    if _idle_workers:
        _idle_timer = threading.Timer(IDLE_TIMEOUT, close_idle_workers)
        _idle_timer.daemon = True
        _idle_timer.start()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_workers.clear)  # two parents cannot share a pipe


_thread_state = threading.local()


def _run_in_thread(function: Callable[..., Any], batch: Sequence[Arguments]) -> list[Any]:
    if not hasattr(_thread_state, "limits"):
        _thread_state.limits = threadpool_limits(1, "openmp")  # OpenMP's limit is per thread
    return [function(*arguments) for arguments in batch]


def _write_message(message: object, stream: IO[bytes]) -> None:
    stream.write(json.dumps(message, default=_encode_buffer).encode() + b"\n")
    stream.flush()


def _read_message(stream: IO[bytes]) -> Any:
    return json.loads(stream.readline(), object_hook=_decode_buffer)


def _encode_buffer(value: bytes | NDArray[Any] | np.generic) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return {"buffer": value.tobytes(), "dtype": value.dtype.str, "shape": value.shape}
    return {"base64": base64.b64encode(value).decode()}


def _decode_buffer(fields: dict[str, Any]) -> Any:
    if fields.keys() == {"buffer", "dtype", "shape"}:
        return np.frombuffer(fields["buffer"], fields["dtype"]).reshape(fields["shape"]).copy()
    return base64.b64decode(fields["base64"]) if "base64" in fields else fields


def _serve_requests() -> None:
    def read_requests() -> None:
        try:
            while True:
                requests.put(_read_message(sys.stdin.buffer))
        finally:
            os._exit(0)  # also in the middle of a calculation

    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not reach the pipe
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=read_requests, daemon=True).start()
    while True:
        function_name, batch = requests.get()
        try:
            function = pkgutil.resolve_name(function_name)
            with register_listener(lambda event: _write_message({"event": vars(event)}, replies)):
                _write_message({"results": [function(*arguments) for arguments in batch]}, replies)
        except Exception as error:
            is_user_error = isinstance(error, PseudosigError)
            text = str(error) if is_user_error else traceback.format_exc()
            _write_message({"error": text, "is_user_error": is_user_error}, replies)


if __name__ == "__main__":
    _serve_requests()
