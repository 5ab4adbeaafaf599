"""Triton kernels for messages between the edges incident to an atom.

A program computes one feature block of one center atom. For each Legendre degree, it multiplies a tile of angular
terms by a tile of messages. The products use float32, since TF32 has a relative error of 1e-3.
"""

from typing import Any

import triton
import triton.language as tl

from pseudosig_cli.backbone.ops.triton_tiles import get_feature_block, load3


@triton.jit
def _compute_cosines(directions: tl.tensor, rows: tl.tensor, columns: tl.tensor, end: tl.tensor) -> Any:
    """Return the cosines between edges `rows` [n, 1] and `columns` [1, n], and P_0: 1 for two distinct edges."""
    x, y, z = load3(directions + 3 * rows, 1, rows < end)
    u, v, w = load3(directions + 3 * columns, 1, columns < end)
    return -(x * u + y * v + z * w), ((rows != columns) & (rows < end) & (columns < end)).to(tl.float32)


@triton.jit
def _advance_legendre(cosines: tl.tensor, legendre: tl.tensor, previous: tl.tensor, degree: tl.tensor) -> Any:
    """Return P_(degree + 1) and P_degree, from P_degree and P_(degree - 1)."""
    previous_factor = degree / (degree + 1.0)
    return (1.0 + previous_factor) * cosines * legendre - previous_factor * previous, legendre


@triton.jit
def _compute_filter(
    radial: tl.tensor, weight: tl.tensor, edge_mask: tl.tensor, feature_mask: tl.tensor, WIDTH: tl.constexpr,
    ROOTS: tl.constexpr,
) -> Any:  # fmt: skip
    """Σ_n radial[n] · weight[n], for pointers to the first root of one degree."""
    total = tl.load(radial, edge_mask, 0.0) * tl.load(weight, feature_mask, 0.0)
    for n in tl.static_range(1, ROOTS):
        total += tl.load(radial + n, edge_mask, 0.0) * tl.load(weight + n * WIDTH, feature_mask, 0.0)
    return total


@triton.jit
def convolve(
    edge_offsets: tl.tensor, reverse: tl.tensor, directions: tl.tensor, messages: tl.tensor, radial: tl.tensor,
    weight: tl.tensor, out: tl.tensor, DEGREES: tl.constexpr, ROOTS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr, BLOCK_EDGES: tl.constexpr,
) -> None:  # fmt: skip
    f, feature_mask = get_feature_block(WIDTH, BLOCK_FEATURES)
    start = tl.load(edge_offsets + tl.program_id(0))
    end = tl.load(edge_offsets + tl.program_id(0) + 1)
    slots = tl.arange(0, BLOCK_EDGES)
    for i_start in range(start, end, BLOCK_EDGES):
        i = i_start + slots[:, None]
        total = tl.zeros((BLOCK_EDGES, BLOCK_FEATURES), tl.float32)
        for k_start in range(start, end, BLOCK_EDGES):
            k = k_start + slots[:, None]
            message = tl.load(messages + k * WIDTH + f, (k < end) & feature_mask, 0.0)
            cosines, legendre = _compute_cosines(directions, i, k_start + slots[None, :], end)
            previous = tl.zeros((BLOCK_EDGES, BLOCK_EDGES), tl.float32)
            for degree in range(DEGREES):
                basis = radial + (k * DEGREES + degree) * ROOTS
                offset = degree * ROOTS * WIDTH + f
                expanded = message * _compute_filter(basis, weight + offset, k < end, feature_mask, WIDTH, ROOTS)
                total = tl.dot(legendre, expanded, total, input_precision="ieee")
                legendre, previous = _advance_legendre(cosines, legendre, previous, degree)
        tl.store(out + tl.load(reverse + i, i < end, 0) * WIDTH + f, total, (i < end) & feature_mask)


@triton.jit
def convolve_backward(
    edge_offsets: tl.tensor, reverse: tl.tensor, directions: tl.tensor, messages: tl.tensor, radial: tl.tensor,
    weight: tl.tensor, grad_output: tl.tensor, grad_messages: tl.tensor, grad_weight_copies: tl.tensor,
    COPIES: tl.constexpr, DEGREES: tl.constexpr, ROOTS: tl.constexpr, PADDED_ROOTS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr, BLOCK_EDGES: tl.constexpr,
) -> None:  # fmt: skip
    """`grad_weight_copies` holds COPIES partial sums, which reduces contention between atomic additions."""
    f, feature_mask = get_feature_block(WIDTH, BLOCK_FEATURES)
    start = tl.load(edge_offsets + tl.program_id(0))
    end = tl.load(edge_offsets + tl.program_id(0) + 1)
    slots = tl.arange(0, BLOCK_EDGES)
    n = tl.arange(0, PADDED_ROOTS)[:, None]
    grad_weight = grad_weight_copies + tl.program_id(0) % COPIES * DEGREES * ROOTS * WIDTH
    for k_start in range(start, end, BLOCK_EDGES):
        k = k_start + slots[:, None]
        k_columns = k_start + slots[None, :]
        message = tl.load(messages + k * WIDTH + f, (k < end) & feature_mask, 0.0)
        total = tl.zeros((BLOCK_EDGES, BLOCK_FEATURES), tl.float32)
        for i_start in range(start, end, BLOCK_EDGES):
            i = i_start + slots[:, None]
            grad_outgoing = tl.load(
                grad_output + tl.load(reverse + i, i < end, 0) * WIDTH + f, (i < end) & feature_mask, 0.0
            )
            cosines, legendre = _compute_cosines(directions, k, i_start + slots[None, :], end)
            previous = tl.zeros((BLOCK_EDGES, BLOCK_EDGES), tl.float32)
            for degree in range(DEGREES):
                basis = radial + (k * DEGREES + degree) * ROOTS
                offset = degree * ROOTS * WIDTH + f
                grad_expanded = tl.dot(legendre, grad_outgoing, input_precision="ieee")
                total += grad_expanded * _compute_filter(basis, weight + offset, k < end, feature_mask, WIDTH, ROOTS)
                roots = tl.load(
                    radial + (k_columns * DEGREES + degree) * ROOTS + n, (k_columns < end) & (n < ROOTS), 0.0
                )
                partial_sum = tl.dot(roots, grad_expanded * message, input_precision="ieee")
                tl.atomic_add(grad_weight + offset + n * WIDTH, partial_sum, (n < ROOTS) & feature_mask, sem="relaxed")
                legendre, previous = _advance_legendre(cosines, legendre, previous, degree)
        tl.store(grad_messages + k * WIDTH + f, total, (k < end) & feature_mask)
