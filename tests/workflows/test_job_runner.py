"""Runs in worker processes."""

import json
import os
from pathlib import Path

import psutil
import pytest

from pseudosig_cli import api, host, worker_pool
from pseudosig_cli.config.resolution import resolve_config
from pseudosig_cli.storage.run_directory import RunDirectory
from pseudosig_cli.workflows import job_runner, train_targets

from .test_train import read_model_bytes

JOB_MODULE = """
import os, time

def run_job(start_time, action, parent_id):
    if action == "die" and os.getpid() != parent_id:
        os._exit(1)
    if action == "fail":
        open("absent/file")
    time.sleep(600 * (action == "sleep"))
    return os.getpid()
"""


@pytest.fixture
def run_job(tmp_path, monkeypatch):
    (tmp_path / "example_job.py").write_text(JOB_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    worker_pool.close_idle_workers()
    return __import__("example_job").run_job


def test_job_of_a_dead_worker_runs_in_this_process(run_job):
    process_ids = job_runner.run_jobs(run_job, {name: (name, os.getpid()) for name in ("die", "return")}, 2)
    assert process_ids["die"] == os.getpid() != process_ids["return"]


def test_error_names_its_job_and_stops_the_others(run_job):
    children = psutil.Process().children()
    with pytest.raises(api.PseudosigError, match=r"^fail: .*absent/file"):
        job_runner.run_jobs(run_job, {name: (name, 0) for name in ("sleep", "fail")}, 2)
    assert psutil.Process().children() == children


@pytest.mark.parametrize(
    ("gigabytes", "label_count", "time_limit", "expected_count"),
    [(64, 500, None, 4), (4, 500, None, 2), (8, 12_000, None, 1), (64, 500, 10, 1), (0, 500, None, 1)],
)
def test_run_count_fits_threads_memory_and_time(
    gigabytes, label_count, time_limit, expected_count, set_thread_count, monkeypatch
):
    set_thread_count(4)
    monkeypatch.setattr(host, "get_memory_bytes", lambda: gigabytes * 1e9)
    config = resolve_config({"device": "cpu", "time_limit": time_limit})
    assert job_runner.count_concurrent_runs(6, config, label_count, 0) == expected_count


def test_interrupted_concurrent_ablation_resumes_and_equals_sequential_one(
    cli, make_settings, set_thread_count, monkeypatch
):
    def interrupt_training(event):
        events.append(event)
        if isinstance(event, api.Progress) and any(Path("concurrent").glob("*/history.jsonl")):
            raise KeyboardInterrupt

    events = []
    monkeypatch.setattr(host, "get_memory_bytes", lambda: 64e9)
    worker_pool.close_idle_workers()
    children = psutil.Process().children()
    set_thread_count(2)
    with pytest.raises(KeyboardInterrupt), api.listening(interrupt_training):
        api.ablate("concurrent", drop=["uniform"], seeds=1, **make_settings("paper"))
    assert psutil.Process().children() == children
    assert events[-1].text.endswith("pseudosig ablate -o concurrent --resume") and events[-2].total == 2
    resumed = cli("ablate", "-o", "concurrent", "--resume", "--json")
    assert "uniform-seed0: Run 2 of 2" in resumed.stderr

    set_thread_count(1)
    sequential = api.ablate("sequential", drop=["uniform"], seeds=1, **make_settings("paper"))
    assert json.loads(resumed.stdout)["arms"] == sequential["arms"]
    for name in ("full-seed0", "uniform-seed0"):
        assert read_model_bytes(f"concurrent/{name}") == read_model_bytes(f"sequential/{name}")


@pytest.mark.parametrize(("thread_count", "expected_seconds"), [(1, 1200), (2, 1800), (4, 3600)])
def test_targets_divide_the_time_limit_by_their_turns(
    thread_count, expected_seconds, make_settings, set_thread_count, tmp_path, monkeypatch
):
    set_thread_count(thread_count)
    monkeypatch.setattr(host, "get_memory_bytes", lambda: 64e9)
    monkeypatch.setattr(train_targets, "_train_job", lambda *_: None)
    worker_counts = []
    monkeypatch.setattr(train_targets, "run_jobs", lambda function, jobs, count: worker_counts.append(count))
    api.train(tmp_path, **make_settings("supervised", target=["homo", "lumo", "gap"], time_limit="1h"))
    assert RunDirectory(tmp_path).read_config().metadata["time_limits"] == pytest.approx(
        [expected_seconds] * 3, rel=0.1
    )
    assert worker_counts == [min(thread_count, 3)]
