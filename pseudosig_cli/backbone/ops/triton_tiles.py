"""Helpers of the Triton kernels, which process tiles of edges [BLOCK_EDGES, 1] by features [1, BLOCK_FEATURES]."""

from typing import Any

import triton
import triton.language as tl


@triton.jit
def get_feature_block(WIDTH: tl.constexpr, BLOCK_FEATURES: tl.constexpr) -> Any:
    """Return this program's feature indices, and their bounds mask."""
    f = tl.program_id(1) * BLOCK_FEATURES + tl.arange(0, BLOCK_FEATURES)[None, :]
    return f, f < WIDTH


@triton.jit
def sum_edges(tile: tl.tensor) -> Any:
    return tl.sum(tile, 0)[None, :]


@triton.jit
def load3(pointer: tl.tensor, STRIDE: tl.constexpr, mask: tl.tensor) -> Any:
    x = tl.load(pointer, mask, 0.0)
    y = tl.load(pointer + STRIDE, mask, 0.0)
    return x, y, tl.load(pointer + 2 * STRIDE, mask, 0.0)


@triton.jit
def store3(pointer: tl.tensor, STRIDE: tl.constexpr, x: tl.tensor, y: tl.tensor, z: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointer, x, mask)
    tl.store(pointer + STRIDE, y, mask)
    tl.store(pointer + 2 * STRIDE, z, mask)


@triton.jit
def interpolate(
    columns: tl.tensor, STRIDE: tl.constexpr, first_knots: tl.tensor, knot_weights: tl.tensor, edge_count: tl.tensor,
    edge: tl.tensor, edge_mask: tl.tensor, feature_mask: tl.tensor,
) -> Any:  # fmt: skip
    """Interpolate the table columns at the pointers `columns` at each edge's distance. Zero for masked edges."""
    row = columns + tl.load(first_knots + edge, edge_mask, 0) * STRIDE
    mask = edge_mask & feature_mask
    value = tl.load(knot_weights + edge, edge_mask, 0.0) * tl.load(row, mask, 0.0)
    for knot in tl.static_range(1, 4):
        value += tl.load(knot_weights + knot * edge_count + edge, edge_mask, 0.0) * tl.load(
            row + knot * STRIDE, mask, 0.0
        )
    return value


@triton.jit
def interpolate3(
    columns: tl.tensor, WIDTH: tl.constexpr, first_knots: tl.tensor, knot_weights: tl.tensor, edge_count: tl.tensor,
    edge: tl.tensor, edge_mask: tl.tensor, feature_mask: tl.tensor,
) -> Any:  # fmt: skip
    """`interpolate` for a table [knots, 3, WIDTH]."""
    s = interpolate(columns, 3 * WIDTH, first_knots, knot_weights, edge_count, edge, edge_mask, feature_mask)
    g = interpolate(columns + WIDTH, 3 * WIDTH, first_knots, knot_weights, edge_count, edge, edge_mask, feature_mask)
    p = interpolate(
        columns + 2 * WIDTH, 3 * WIDTH, first_knots, knot_weights, edge_count, edge, edge_mask, feature_mask
    )
    return s, g, p
