"""Every call to a private torch API, each with an availability check and a public fallback."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Without MKL, torch's own matrix product is no slower than oneDNN's.
HAS_ONEDNN_LINEAR = (
    torch.backends.mkldnn.is_available()
    and torch.backends.mkl.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)


def apply_onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `torch.nn.functional.linear` with oneDNN, for float32 CPU tensors. Not differentiable."""
    if HAS_ONEDNN_LINEAR:
        return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
    return torch.nn.functional.linear(input, weight, bias)


def multiply_in_place(tensors: list[Tensor], factor: Tensor) -> None:
    """Multiply every tensor by the scalar `factor`."""
    if hasattr(torch, "_foreach_mul_"):
        torch._foreach_mul_(tensors, factor)
    else:
        for tensor in tensors:
            tensor.mul_(factor)


def subtract_in_place(tensors: list[Tensor], updates: Sequence[Tensor]) -> None:
    """Subtract `updates[i]` from `tensors[i]`."""
    if hasattr(torch, "_foreach_sub_"):
        torch._foreach_sub_(tensors, tuple(updates))
    else:
        for tensor, update in zip(tensors, updates, strict=True):
            tensor.sub_(update)


def has_native_bfloat16(device: torch.device) -> bool:
    """Return whether `device` multiplies bfloat16 matrices in hardware. False for a CPU that torch cannot query."""
    if device.type == "cuda":
        return True
    return hasattr(torch.cpu, "_is_avx512_bf16_supported") and torch.cpu._is_avx512_bf16_supported()
