"""SchNet's activation. torch's softplus takes as long on a CPU as the matrix product before it."""

import math
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pseudosig_cli.backbone.ops.cpu import set_thread_count
from pseudosig_cli.host import jit

f32 = np.float32


def shifted_softplus(x: Tensor) -> Tensor:
    """log(1 + exp x) − log 2."""
    if _has_kernel(x):
        return _ShiftedSoftplus.apply(x.contiguous())
    return torch.nn.functional.softplus(x) - math.log(2)


def _has_kernel(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32


class _ShiftedSoftplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        set_thread_count(torch.get_num_threads())
        out = torch.empty_like(x)
        _compute_shifted_softplus(x.detach().numpy().ravel(), out.numpy().ravel())
        return out

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        return torch.ops.aten.softplus_backward(grad_output, *ctx.saved_tensors, 1, 20)


@jit(parallel=True, fastmath={"contract"}, error_model="numpy")
def _compute_shifted_softplus(x: NDArray[np.float32], out: NDArray[np.float32]) -> None:
    """max(x, 0) + log(1 + e) with e = exp(−|x|), by polynomials, since libm calls do not vectorize."""
    for i in numba.prange(len(x)):
        exponent = -min(abs(x[i]), f32(30))
        shift = np.int32(f32(0.5) - exponent * f32(1 / math.log(2)))
        r = exponent + f32(shift) * f32(math.log(2))  # within ±0.35
        e = f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720))
        e = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * e)))
        # Multiply by 2 ** −shift, built from its IEEE 754 bits.
        e *= np.int32((np.int32(127) - shift) << np.int32(23)).view(np.float32)
        s = e / (f32(2) + e)  # log(1 + e) = 2 atanh s, and s ≤ 1/3
        q = s * s
        series = f32(1) + q * (f32(1 / 3) + q * (f32(1 / 5) + q * (f32(1 / 7) + q * (f32(1 / 9) + q * f32(1 / 11)))))
        out[i] = f32(0.5) * (x[i] + abs(x[i])) + (f32(2) * s * series - f32(math.log(2)))  # propagates NaN
