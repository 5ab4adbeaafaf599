import numpy as np
import pytest
import torch

from pseudosig_cli.backbone import ops

from ..backbone.test_neighbors import CASES, build_graph, load_qm9_sample
from ..backbone.test_ops import OPS, assert_matches_reference


@pytest.fixture
def kernels(fast):
    from pseudosig_cli.backbone.ops import triton

    return triton


@pytest.mark.parametrize("case", CASES)
def test_gpu_edges_match_cpu_edges(cuda, case):
    on_gpu = build_graph(CASES[case](), cuda)
    on_cpu = build_graph(CASES[case]())
    for name in ("edge_index", "edge_offsets", "reverse"):
        assert torch.equal(getattr(on_gpu, name).cpu(), getattr(on_cpu, name)), name


def test_triton_flag_disables_kernels(cuda):
    assert ops._select_kernels(torch.zeros(4, 64, device=cuda)) is None


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("op", OPS)
def test_kernels_match_reference(cuda, kernels, op, case):
    assert_matches_reference(kernels, op, build_graph(CASES[case](), cuda), 64)


@pytest.mark.parametrize("width", [24, 128])
@pytest.mark.parametrize("op", OPS)
def test_kernels_match_reference_on_full_batch(cuda, kernels, op, width):
    assert_matches_reference(kernels, op, build_graph(load_qm9_sample().take(np.arange(128)), cuda), width)
