"""DimeNet's radial bases."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def compute_envelope(x: Tensor) -> Tensor:
    """Return 1 / x times a polynomial cutoff that is smooth at x = 1."""
    p = 6
    polynomial = -(p + 1) * (p + 2) / 2 + x * (p * (p + 2) - x * (p * (p + 1) / 2))
    return (1 / x + x ** (p - 1) * polynomial) * (x < 1)


def compute_bessel_table(x: Tensor, degree_count: int, root_count: int) -> Tensor:
    """Return the normalized j_l(z_ln · x), times the constant Y_l0 / P_l: [len(x), degree_count, root_count]."""
    from scipy.special import spherical_jn

    degree = np.arange(degree_count)[:, None]
    zeros = _find_bessel_zeros(degree_count, root_count)
    norm = math.sqrt(2) / np.abs(spherical_jn(degree + 1, zeros)) * np.sqrt((2 * degree + 1) / (4 * math.pi))
    signs = np.sign(x.numpy())[:, None, None] ** degree  # the first knot is negative
    return torch.from_numpy(norm * signs * spherical_jn(degree, x.abs().numpy()[:, None, None] * zeros)).float()


def _find_bessel_zeros(degree_count: int, root_count: int) -> NDArray[np.float64]:
    """Bisect between the zeros of j_(l-1), which interlace those of j_l."""
    from scipy.special import spherical_jn

    zeros = [np.arange(1, root_count + degree_count) * math.pi]
    for degree in range(1, degree_count):
        low = zeros[-1][:-1]
        high = zeros[-1][1:]
        sign = np.sign(spherical_jn(degree, low))
        for _ in range(40):
            middle = (low + high) / 2
            is_below_root = np.sign(spherical_jn(degree, middle)) == sign
            low = np.where(is_below_root, middle, low)
            high = np.where(is_below_root, high, middle)
        zeros.append(low)
    return np.stack([row[:root_count] for row in zeros])
