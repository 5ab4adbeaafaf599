import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn

from pseudosig_cli import api
from pseudosig_cli.backbone.batches import MoleculeStore
from pseudosig_cli.data import cache
from pseudosig_cli.storage.run_directory import RunDirectory
from pseudosig_cli.training import concurrency, trainer


def test_tasks_run_on_workers_with_a_share_of_the_threads(set_thread_count):
    set_thread_count(2)
    observed = set()

    def count_up(stop):
        for item in range(stop):
            observed.add((threading.current_thread() is threading.main_thread(), torch.get_num_threads()))
            yield item

    tasks = [count_up(1), count_up(3), count_up(2)]
    assert sorted(concurrency.interleave_tasks(tasks, 2, torch.device("cpu"))) == [0, 0, 0, 1, 1, 2]
    assert observed == {(False, 1)} and torch.get_num_threads() == 2


def test_tasks_take_turns_on_their_own_streams_between_two_synchronizations(monkeypatch):
    log = []
    current_streams = ["default"]

    @contextmanager
    def use_stream(stream):
        current_streams.append(stream)
        yield
        current_streams.pop()

    def enqueue_work(name, slice_count):
        for _ in range(slice_count):
            log.append(f"{name} on {current_streams[-1]}")
            yield 1

    monkeypatch.setattr(concurrency, "_get_job_stream", lambda device, index: index)
    monkeypatch.setattr(torch.cuda, "stream", use_stream)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: log.append("synchronize"))
    for _ in concurrency.interleave_tasks(
        [enqueue_work("a", 2), iter(()), enqueue_work("c", 1)], 3, torch.device("cuda")
    ):
        assert current_streams == ["default"]
    assert log == ["synchronize", "a on 0", "c on 2", "a on 0", "synchronize"]


@pytest.mark.parametrize(("dropout", "expected_count"), [(0.0, 2), (0.5, 1)])
def test_model_that_draws_random_numbers_runs_alone(dropout, expected_count, sample, set_thread_count):
    class Model(nn.Module):
        def forward(self, graph):
            return nn.functional.dropout(graph.positions, dropout, self.training)

    set_thread_count(2)
    store = MoleculeStore(cache.read(sample.other), 5.0, torch.device("cpu"))
    example = next(store.iterate_batches(np.arange(1), 1)).graph
    assert concurrency.count_workers(5, Model(), example) == expected_count


def test_concurrent_teachers_equal_sequential_ones(make_settings, set_thread_count, tmp_path, monkeypatch):
    settings = make_settings("auto", unlabeled=None, proxy="none", correction=False, teachers=3, first_epochs=6)
    worker_counts = []

    def record_worker_count(tasks, worker_count, device):
        worker_counts.append(worker_count)
        return concurrency.interleave_tasks(tasks, worker_count, device)

    monkeypatch.setattr(trainer, "interleave_tasks", record_worker_count)
    losses = []
    for thread_count in (1, 2):
        set_thread_count(thread_count)
        history = RunDirectory(api.train(tmp_path / str(thread_count), **settings)).read_history()
        losses.append(sorted((entry["loss"], entry["valid_mae"]) for entry in history if entry["stage"] == "teacher"))
    assert losses[0] == losses[1] and len(losses[0]) == 9 and max(worker_counts) == 2
