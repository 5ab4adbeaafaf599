import copy
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from pseudosig_cli import worker_pool
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.worker_pool import WorkerPool


def evaluate_expressions(expressions, seconds=1.0):
    with WorkerPool() as pool:
        return list(pool.map(eval, [(text, {}) for text in expressions], [seconds] * len(expressions)))


def test_results_keep_order_and_ignore_printing():
    assert evaluate_expressions([f"print({i}, flush=True) or {i}" for i in range(200)], 0.004) == list(range(200))
    assert evaluate_expressions([]) == []


def test_arrays_and_bytes_are_transferred_exactly():
    array = np.random.default_rng(0).normal(size=(3, 5)).T
    with WorkerPool() as pool:
        copied_array, copied_bytes = pool.map(copy.copy, [(array,), (b"\n\xff",)], [1, 1])
    np.testing.assert_array_equal(copied_array, array, strict=True)
    assert copied_bytes == b"\n\xff"


def test_only_large_inputs_use_processes():
    expression = "__import__('os').getpid()"
    assert evaluate_expressions([expression], 0.01) == [os.getpid()]
    assert evaluate_expressions([expression]) == evaluate_expressions([expression]) != [os.getpid()]


def test_crash_fails_only_its_call():
    expressions = [str(index) for index in range(100)]
    expressions[41] = "__import__('os')._exit(3)"
    assert evaluate_expressions(expressions, 0.005) == [*range(41), None, *range(42, 100)]


def test_exception_reaches_caller():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        evaluate_expressions(["1 / 0"])


def test_start_up_failure_is_reported(monkeypatch):
    worker_pool.close_idle_workers()
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(PseudosigError, match="at start-up"):
        evaluate_expressions(["1"])


def test_idle_workers_exit_after_timeout(monkeypatch):
    monkeypatch.setattr(worker_pool, "IDLE_TIMEOUT", 0)
    (process_id,) = evaluate_expressions(["__import__('os').getpid()"])
    worker_pool._idle_timer.join()
    assert not psutil.pid_exists(process_id)


UNGUARDED_SCRIPT = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it ignored
from pseudosig_cli.proxy import xtb_cache
from pseudosig_cli.worker_pool import WorkerPool
with WorkerPool() as pool:
    probe = "__import__('pseudosig_cli.proxy.xtb_cache') and 'torch' in __import__('sys').modules"
    print(*pool.map(eval, [(probe, {})], [1]), flush=True)
    list(pool.map(exec, [(f"open({sys.argv[1]!r}, 'w'); import time; time.sleep(600)", {})], [1]))
"""


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_workers_exit_with_unguarded_script(tmp_path, signal_number):
    (script := tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    marker = tmp_path / "started"
    with subprocess.Popen([sys.executable, script, marker], stdout=subprocess.PIPE, text=True) as parent:
        assert parent.stdout.readline() == "False\n"
        while not marker.exists() and parent.poll() is None:
            time.sleep(0.01)
        (worker,) = psutil.Process(parent.pid).children()
        parent.send_signal(signal_number)
        parent.wait(60)
    deadline = time.monotonic() + 60
    with pytest.raises(psutil.NoSuchProcess):
        while time.monotonic() < deadline:
            if worker.status() == psutil.STATUS_ZOMBIE:  # in a container, no init process may reap it
                raise psutil.NoSuchProcess(worker.pid)
            time.sleep(0.01)
