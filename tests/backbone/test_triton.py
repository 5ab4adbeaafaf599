"""The Triton kernels without a GPU: interpreted for their results, and compiled for an H100.

Triton selects the mode on import, so the interpreted tests run in a subprocess.
"""

import os
import subprocess
import sys

import pytest
import torch

from pseudosig_cli.backbone import ops
from pseudosig_cli.data.molecules import concatenate_molecules

from .test_neighbors import CASES, build_graph, build_isolated_atom, get_molecules_by_size
from .test_ops import OPS, assert_matches_reference, make_inputs

triton = pytest.importorskip("triton")
kernels = pytest.importorskip("pseudosig_cli.backbone.ops.triton")

IS_INTERPRETER_ENABLED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture(autouse=True)
def triton_on_cpu(monkeypatch):
    monkeypatch.setattr(ops, "_select_kernels", lambda features: kernels)


class TestInterpreted:
    __test__ = IS_INTERPRETER_ENABLED

    @pytest.mark.parametrize("op", OPS)
    def test_partial_feature_block(self, op):
        graph = build_graph(
            concatenate_molecules([build_isolated_atom(), get_molecules_by_size(9), build_isolated_atom()])
        )
        assert graph.edge_offsets[-1] < graph.edge_count
        assert_matches_reference(kernels, op, graph, 72)

    @pytest.mark.parametrize("op", OPS)
    def test_edge_count_above_tile_size(self, op):
        graph = build_graph(get_molecules_by_size(19 if op == "angular_convolve" else 11))
        tile = kernels.ANGULAR_TILE if op == "angular_convolve" else kernels.PAIR_TILE
        assert graph.edge_offsets.diff().max() > tile.edge_count
        assert_matches_reference(kernels, op, graph, 8, degrees=2, roots=1)

    @pytest.mark.parametrize("op", OPS)
    def test_graph_without_edges(self, op):
        assert_matches_reference(kernels, op, build_graph(CASES["only isolated atoms"]()), 8)


class TestCompiled:
    __test__ = not IS_INTERPRETER_ENABLED

    def test_interpreted_kernels_match_reference(self):
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
        process = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr

    @pytest.mark.parametrize(("op", "width"), list(zip(OPS, [128, 64, 64], strict=True)))
    def test_kernels_compile_for_h100(self, op, width, monkeypatch, tmp_path):
        binaries = []

        def compile_without_launch(kernel, *arguments, grid, warmup, num_warps, enable_fp_fusion, **constants):
            options = {"num_warps": num_warps, "enable_fp_fusion": enable_fp_fusion}
            binaries.append(compile_for_h100(kernel, arguments, constants, options).asm["cubin"])

        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(triton.JITFunction, "run", compile_without_launch)
        graph = build_graph(get_molecules_by_size(9))
        inputs = [tensor.detach() for tensor in make_inputs(op, graph, width)]
        outputs = getattr(kernels, op)(graph, *inputs)
        getattr(kernels, f"{op}_backward")(graph, *inputs, *(outputs if isinstance(outputs, tuple) else [outputs]))
        assert len(binaries) >= 2 and all(binary.startswith(b"\x7fELF") for binary in binaries)


def compile_for_h100(kernel, arguments, constants, options):
    """Compile as a launch does: pointers and edge counts are multiples of 16."""
    pointers = {torch.float32: "*fp32", torch.int64: "*i64"}
    types = [pointers[value.dtype] if torch.is_tensor(value) else "i32" for value in arguments]
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(arguments))}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32), options)
