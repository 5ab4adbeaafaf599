"""The benchmarks give the peers equivalent work, and measure the intended quantity."""

import numpy as np
import pytest
import torch
from torch_geometric.nn.models import dimenet

from benchmarks import commands, workloads
from benchmarks.measurement import Measurement, format_cells
from benchmarks.peers import pyg
from benchmarks.peers.batches import build_batches
from benchmarks.roofline import count_training_flops
from benchmarks.session import Session
from pseudosig_cli.backbone import registry
from pseudosig_cli.backbone.batches import MoleculeStore


def test_measurement_bound_applies_to_peer_ratio():
    measurement = Measurement("SchNet", [900, 1234, 5000], "mol/s", "PyG", [617], lower_bound=3)
    assert format_cells(measurement) == ("SchNet", "1,230 mol/s", "617 (PyG)", "2.00", ">= 3, MISSED")
    assert Measurement("info", [0.4], "s", upper_bound=0.5).is_within_bounds


def test_peer_batches_match_neighbor_search():
    molecules = workloads.load_sample(16)
    expected = MoleculeStore(molecules, workloads.CUTOFF, torch.device("cpu")).edge_counts
    assert [len(batch["distances"]) for batch in build_batches(molecules, 1, False, "cpu")] == expected.tolist()


def test_dimenet_peer_matches_pyg_forward_and_parameter_count(monkeypatch):
    molecules = workloads.load_sample(2)
    (batch,) = build_batches(molecules, 2, True, "cpu")
    options = workloads.BACKBONE_OPTIONS["dimenetpp"] | {
        "spherical": 2,
        "radial": 2,
        "cutoff": workloads.CUTOFF,
    }  # limits sympy time
    peer = pyg.build_network("dimenetpp", options)
    _, spec = registry.find_backbone("dimenetpp")
    for block in peer.model.output_blocks:
        torch.nn.init.normal_(block.lin.weight)  # it starts at zero

    j, i = batch["edge_index"]
    edges = list(enumerate(zip(j.tolist(), i.tolist(), strict=True)))
    kj, ji = torch.tensor([(a, b) for a, (k, end) in edges for b, (start, to) in edges if end == start and k != to]).T
    monkeypatch.setattr(dimenet, "radius_graph", lambda *_, **__: batch["edge_index"])
    monkeypatch.setattr(dimenet, "triplets", lambda *_, **__: (i, j, i[ji], j[ji], j[kj], kj, ji))
    expected = peer.model(batch["numbers"], torch.tensor(molecules.positions).float(), batch["molecule"])
    torch.testing.assert_close(peer(batch), expected[:, 0], rtol=1e-3, atol=1e-3)

    backbone = spec.build(spec.config(**options))
    peer_count, parameter_count = (sum(map(torch.numel, model.parameters())) for model in (peer, backbone))
    assert parameter_count == pytest.approx(peer_count, rel=0.01)


def test_flop_count_includes_weights_that_painn_reads_directly():
    workload = workloads.Workload("painn", 64, 64, 1, 1, ())
    matrix_count = 4 + 3 * 2 + 5  # of features × features in a layer: the message, u and v on three axes, the update
    expected = 3 * 2 * workloads.load_sample(64).sizes.mean() * 4 * matrix_count * 64**2
    assert expected < count_training_flops(workload, torch.device("cpu")) < 1.25 * expected


def test_peak_memory_excludes_parent_process():
    allocation = np.ones(300_000_000, np.uint8)
    assert 5 < commands.run_pseudosig("--help").megabytes < allocation.nbytes / 2e6


def test_time_training_skips_warmup_round(tmp_path):
    session = Session("cpu", True, tmp_path, ["schnet"])
    session.time_training(session.workloads["schnet"], "default", round_count=2)
    rates = session.training_rates["schnet", "default"]
    assert len(rates) == 2 and min(rates) > 0
