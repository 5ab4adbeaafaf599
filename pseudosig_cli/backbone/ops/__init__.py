"""Fused operations for backbones.

Each op is defined in `reference`, in eager torch. For float32 features, a kernel computes the same result without an
[edges, features] intermediate: with numba on a CPU if the width is a multiple of 32, and with Triton on a GPU.
Positions receive no gradient.

A *table* is a radial function sampled at `get_spline_knots(cutoff)` and interpolated for each edge. It is
differentiable, so a filter network runs on about 200 distances instead of tens of thousands.
"""

import os
import shutil
from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from pseudosig_cli.backbone.graph import Graph, get_spline_knots
from pseudosig_cli.backbone.ops import cpu, reference
from pseudosig_cli.backbone.ops.linear import Linear, apply_linear
from pseudosig_cli.backbone.ops.reference import lookup
from pseudosig_cli.backbone.ops.softplus import shifted_softplus

__all__ = [
    "Linear",
    "angular_convolve",
    "append_norms",
    "apply_gates",
    "apply_linear",
    "convolve",
    "gaussian_basis",
    "get_spline_knots",
    "knots",
    "lookup",
    "shifted_softplus",
    "vector_convolve",
]

knots = get_spline_knots  # documented alias


def gaussian_basis(cutoff: float, count: int) -> tuple[Tensor, Tensor]:
    """Return tables of evenly spaced Gaussians [knots, count], and of the cosine envelope [knots, 1]."""
    distances = get_spline_knots(cutoff)[:, None]
    basis = torch.exp(-0.5 * (distances / cutoff * (count - 1) - torch.arange(count)) ** 2)
    return basis.float(), (0.5 + 0.5 * torch.cos(distances / cutoff * torch.pi)).float()


def convolve(graph: Graph, features: Tensor, table: Tensor) -> Tensor:
    """SchNet's message, Σ_j features[j] · table(d_ij).

    features [atoms, F] and table [knots, F] give [atoms, F].
    """
    return _dispatch("convolve", graph, features, table)


def vector_convolve(graph: Graph, gates: Tensor, vectors: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """PaiNN's message. With (s, g, p) = gates[j] · table(d_ij): Σ_j s, and Σ_j g · vectors[j] + p · û_ij.

    gates [atoms, 3, F], vectors [atoms, 3, F] and table [knots, 3, F] give [atoms, F] and [atoms, 3, F].
    """
    return _dispatch("vector_convolve", graph, gates, vectors, table)


def append_norms(scalars: Tensor, projections: Tensor) -> Tensor:
    """The input of PaiNN's update network: `scalars`, then ‖v‖, where `projections` holds u, then v.

    scalars [atoms, F] and projections [atoms, 3, 2F] give [atoms, 2F].
    """
    return _dispatch("append_norms", None, scalars, projections)


def apply_gates(scalars: Tensor, vectors: Tensor, projections: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    """PaiNN's update. With (a, b, c) = gates: scalars + a + b · ⟨u, v⟩, and vectors + c · u.

    vectors and gates are [atoms, 3, F]. `scalars` and `projections` are those of `append_norms`.
    """
    return _dispatch("apply_gates", None, scalars, vectors, projections, gates)


def angular_convolve(graph: Graph, messages: Tensor, radial: Tensor, weight: Tensor) -> Tensor:
    """DimeNet++'s message to edge j → i, with no list of triplets.

    Σ_{k≠i} messages[kj] · Σ_l P_l(cos θ) Σ_n radial[kj, l, n] · weight[l, n], where θ is the angle between
    k → j and j → i, and P_l is a Legendre polynomial. `radial` receives no gradient.
    messages [edges, F], radial [edges, L, N] and weight [L, N, F] give [edges, F].
    """
    return _dispatch("angular_convolve", graph, messages, radial.detach(), weight)


def is_triton_enabled() -> bool:
    """Return whether CUDA tensors use the Triton kernels: if Triton is available, unless PSEUDOSIG_TRITON=0."""
    return os.environ.get("PSEUDOSIG_TRITON") != "0" and _is_triton_available()


@cache
def _is_triton_available() -> bool:
    """Triton builds its launcher at run time, with a C compiler that slim container images lack."""
    has_compiler = any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang"))
    return has_compiler and find_spec("triton") is not None


def is_cuda_graph_enabled() -> bool:
    """Return whether steps of `capturable` backbones are captured in CUDA graphs: unless PSEUDOSIG_CUDA_GRAPHS=0."""
    return os.environ.get("PSEUDOSIG_CUDA_GRAPHS") != "0"


def _dispatch(op: str, graph: Graph | None, *inputs: Tensor) -> Any:
    """Run `op` with a kernel if the device has one. `graph` is None for an op that reads no edges."""
    inputs = tuple(tensor.float() if tensor.dtype == torch.bfloat16 else tensor for tensor in inputs)
    constants = () if graph is None else (graph,)
    kernels = _select_kernels(inputs[0])
    if not hasattr(kernels, op):
        return getattr(reference, op)(*constants, *inputs)
    return _FusedOp.apply(kernels, op, constants, *(tensor.contiguous() for tensor in inputs))


def _select_kernels(features: Tensor) -> ModuleType | None:
    if features.dtype != torch.float32:
        return None
    if features.is_cuda and is_triton_enabled():
        from pseudosig_cli.backbone.ops import triton  # slow to import, and absent from CPU builds of torch

        return triton
    return cpu if features.is_cpu and features.shape[-1] % cpu.VECTOR_WIDTH == 0 else None


class _FusedOp(torch.autograd.Function):
    """Connects autograd to a kernel module's `OP(*constants, *inputs)` and `OP_backward(..., *gradients)`."""

    @staticmethod
    def forward(ctx: Any, kernels: ModuleType, op: str, constants: tuple[Graph, ...], *inputs: Tensor) -> Any:
        ctx.backward_kernel = getattr(kernels, f"{op}_backward")
        ctx.constants = constants
        ctx.save_for_backward(*inputs)
        return getattr(kernels, op)(*constants, *inputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradients = tuple(gradient.contiguous() for gradient in gradients)
        return None, None, None, *ctx.backward_kernel(*ctx.constants, *ctx.saved_tensors, *gradients)
