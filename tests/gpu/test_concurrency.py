"""Teachers on their own CUDA streams."""

import numpy as np
import pytest
import torch

from pseudosig_cli import api
from pseudosig_cli.backbone.batches import MoleculeStore
from pseudosig_cli.config.resolution import resolve_config
from pseudosig_cli.nn.model import build_model
from pseudosig_cli.storage.run_directory import RunDirectory
from pseudosig_cli.training import concurrency, cuda_graphs, trainer

from ..training.test_cuda_graphs import BACKBONE_OPTIONS, CUTOFF, load_qm9_sample


@pytest.mark.parametrize("backbone", BACKBONE_OPTIONS)
def test_concurrent_teachers_match_sequential_ones(cuda, fast, backbone, make_settings, tmp_path, monkeypatch):
    # Muon's bfloat16, or a high rate, would amplify the rounding of atomic sums.
    settings = make_settings("auto", unlabeled=None, proxy="none", correction=False, teachers=3, first_epochs=10)
    settings |= {"backbone": backbone, "backbone_options": BACKBONE_OPTIONS[backbone], "device": cuda}
    settings |= {"optimizer": "adam", "learning_rate": 1e-4}
    captures = set()

    def record_capture(function, device, pool_owner, capture=cuda_graphs.run_and_capture):
        graph = capture(function, device, pool_owner)
        stream = torch.cuda.current_stream(device)
        if stream != torch.cuda.default_stream(device):
            captures.add((stream.cuda_stream, cuda_graphs._get_capture_stream(stream).cuda_stream, graph.pool()))
        return graph

    def train_teachers(name):
        history = RunDirectory(api.train(tmp_path / name, **settings)).read_history()
        return np.array([(entry["loss"], entry["valid_mae"]) for entry in history if entry["stage"] == "teacher"])

    monkeypatch.setattr(cuda_graphs, "run_and_capture", record_capture)
    by_round = train_teachers("concurrent").reshape(-1, 3, 2)
    streams, capture_streams, pools = map(set, zip(*captures, strict=True))
    assert len(captures) == len(pools) == 3 and len(streams | capture_streams) == 6

    monkeypatch.setattr(trainer, "count_workers", lambda *_: 1)
    by_teacher = train_teachers("sequential").reshape(3, -1, 2)
    np.testing.assert_allclose(by_round.swapaxes(0, 1), by_teacher, rtol=5e-3)


@pytest.mark.parametrize("unmet_condition", [None, "graphs", "dropout", "memory"])
def test_jobs_are_concurrent_only_if_all_conditions_hold(cuda, fast, unmet_condition, monkeypatch):
    model = build_model(resolve_config({"recipe": "paper"}), 0).to(cuda)
    store = MoleculeStore(load_qm9_sample().take(np.arange(1)), CUTOFF, torch.device(cuda))
    example = next(store.iterate_batches(np.arange(1), 1)).graph
    model.encoder.backbone.capturable = unmet_condition != "graphs"
    if unmet_condition == "dropout":
        model.encoder.backbone.register_forward_hook(lambda _, __, output: torch.nn.functional.dropout(output))
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 1e15 if unmet_condition == "memory" else 1)
    assert concurrency.count_workers(3, model, example) == (1 if unmet_condition else 3)
