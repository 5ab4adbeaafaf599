"""A linear layer that uses oneDNN for matrix products on a CPU.

torch dispatches float32 products to MKL, which does not use AVX-512 on AMD processors.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from pseudosig_cli.backbone.ops import torch_compat

AUTOCAST_MIN_ROWS = 256
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
ONEDNN_MIN_ROWS = 256 if HAS_AVX512 else 1024  # below this, oneDNN's call overhead exceeds its gain
ONEDNN_WEIGHT_GRADIENT_MIN_ROWS = 1024 if HAS_AVX512 else math.inf  # with AVX2, MKL's is up to twice as fast


class Linear(nn.Linear):
    """`torch.nn.Linear`, with the same parameters and results."""

    def forward(self, input: Tensor) -> Tensor:
        return apply_linear(input, self.weight, self.bias)


def apply_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `torch.nn.functional.linear`."""
    row_count = input.numel() // weight.shape[1]
    if torch.is_autocast_enabled(input.device.type):
        # Small inputs are tables: cheap, and shared by all edges, so their rounding errors are systematic.
        is_large = row_count >= AUTOCAST_MIN_ROWS
        with torch.autocast(input.device.type, enabled=is_large, cache_enabled=False):
            return nn.functional.linear(input if is_large else input.to(weight.dtype), weight, bias)
    if (
        torch_compat.HAS_ONEDNN_LINEAR
        and row_count >= ONEDNN_MIN_ROWS
        and input.is_cpu
        and input.dtype == torch.float32
    ):
        return _OneDNNLinear.apply(input.contiguous(), weight, bias)
    return nn.functional.linear(input, weight, bias)


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input, weight)
        return torch_compat.apply_onednn_linear(input, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor, Tensor | None]:
        input, weight = ctx.saved_tensors
        needs_grad_input, _, needs_grad_bias = ctx.needs_input_grad
        grad_output = grad_output.contiguous()
        grad_input = torch_compat.apply_onednn_linear(grad_output, weight.T) if needs_grad_input else None
        grad_output = grad_output.flatten(0, -2)
        input = input.flatten(0, -2)
        if len(input) < ONEDNN_WEIGHT_GRADIENT_MIN_ROWS:
            return grad_input, grad_output.T @ input, grad_output.sum(0) if needs_grad_bias else None
        # oneDNN computes the weight gradient as that of a 1 × 1 convolution over images of height 1.
        # With one thread, torch dispatches to oneDNN only for 16 or more images.
        images = (
            rows.unflatten(0, (math.gcd(len(rows), 16), 1, -1)).permute(0, 3, 1, 2) for rows in (grad_output, input)
        )
        _, grad_weight, grad_bias = torch.ops.aten.convolution_backward(
            *images, weight[:, :, None, None], [len(weight)], [1, 1], [0, 0], [1, 1], False, [0, 0], 1,
            [False, True, needs_grad_bias],
        )  # fmt: skip
        return grad_input, grad_weight.view_as(weight), grad_bias if needs_grad_bias else None
