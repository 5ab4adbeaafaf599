"""Triton kernels for the gradient of a table.

Tens of thousands of edges add to about a hundred rows, and atomic additions to one address are serialized.
Edges are therefore sorted by knot: a tile spans one or two knots, and is reduced before the atomic addition.
"""

from typing import Any

import triton
import triton.language as tl

from pseudosig_cli.backbone.ops.triton_tiles import get_feature_block, load3, sum_edges


@triton.jit
def _load_sorted_edges(
    order: tl.tensor, valid_edge_count: tl.tensor, edge_count: tl.tensor, BLOCK_EDGES: tl.constexpr
) -> Any:
    """Return this program's edges, and a mask that excludes padding and out-of-range edges."""
    sorted_index = tl.program_id(0) * BLOCK_EDGES + tl.arange(0, BLOCK_EDGES)[:, None]
    edge = tl.load(order + sorted_index, sorted_index < edge_count, edge_count)
    return edge, edge < tl.load(valid_edge_count)


@triton.jit
def _accumulate_table_gradient(
    grad_output: tl.tensor, columns: tl.tensor, STRIDE: tl.constexpr, first_knots: tl.tensor, knot_weights: tl.tensor,
    edge_count: tl.tensor, edge: tl.tensor, edge_mask: tl.tensor, feature_mask: tl.tensor,
) -> None:  # fmt: skip
    """The transpose of `interpolate`: add each edge's `grad_output` to its four knots."""
    knots = tl.load(first_knots + edge, edge_mask, -1)
    max_knot = tl.max(knots)
    for row in range(tl.min(tl.where(edge_mask, knots, max_knot + 1)), max_knot + 1):
        for knot in tl.static_range(4):
            weight = tl.load(knot_weights + knot * edge_count + edge, knots == row, 0.0)
            tl.atomic_add(columns + (row + knot) * STRIDE, sum_edges(weight * grad_output), feature_mask, sem="relaxed")


@triton.jit
def convolve(
    order: tl.tensor, valid_edge_count: tl.tensor, edge_index: tl.tensor, first_knots: tl.tensor,
    knot_weights: tl.tensor, edge_count: tl.tensor, features: tl.tensor, grad_output: tl.tensor, grad_table: tl.tensor,
    WIDTH: tl.constexpr, BLOCK_FEATURES: tl.constexpr, BLOCK_EDGES: tl.constexpr,
) -> None:  # fmt: skip
    f, feature_mask = get_feature_block(WIDTH, BLOCK_FEATURES)
    edge, edge_mask = _load_sorted_edges(order, valid_edge_count, edge_count, BLOCK_EDGES)
    j = tl.load(edge_index + edge, edge_mask, 0)
    i = tl.load(edge_index + edge_count + edge, edge_mask, 0)
    mask = edge_mask & feature_mask
    grad_filter = tl.load(grad_output + i * WIDTH + f, mask, 0.0) * tl.load(features + j * WIDTH + f, mask, 0.0)
    _accumulate_table_gradient(
        grad_filter, grad_table + f, WIDTH, first_knots, knot_weights, edge_count, edge, edge_mask, feature_mask
    )


@triton.jit
def vector_convolve(
    order: tl.tensor, valid_edge_count: tl.tensor, edge_index: tl.tensor, first_knots: tl.tensor,
    knot_weights: tl.tensor, edge_count: tl.tensor, directions: tl.tensor, gates: tl.tensor, vectors: tl.tensor,
    grad_out_scalars: tl.tensor, grad_out_vectors: tl.tensor, grad_table: tl.tensor, WIDTH: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr, BLOCK_EDGES: tl.constexpr,
) -> None:  # fmt: skip
    f, feature_mask = get_feature_block(WIDTH, BLOCK_FEATURES)
    edge, edge_mask = _load_sorted_edges(order, valid_edge_count, edge_count, BLOCK_EDGES)
    j = tl.load(edge_index + edge, edge_mask, 0)
    i = tl.load(edge_index + edge_count + edge, edge_mask, 0)
    mask = edge_mask & feature_mask
    ux, uy, uz = load3(directions + 3 * edge, 1, edge_mask)
    s, g, p = load3(gates + j * 3 * WIDTH + f, WIDTH, mask)
    x, y, z = load3(vectors + j * 3 * WIDTH + f, WIDTH, mask)
    dx, dy, dz = load3(grad_out_vectors + i * 3 * WIDTH + f, WIDTH, mask)
    grad_s = s * tl.load(grad_out_scalars + i * WIDTH + f, mask, 0.0)
    grad_g = g * (dx * x + dy * y + dz * z)
    grad_p = p * (dx * ux + dy * uy + dz * uz)
    _accumulate_table_gradient(
        grad_s, grad_table + f, 3 * WIDTH, first_knots, knot_weights, edge_count, edge, edge_mask, feature_mask
    )
    _accumulate_table_gradient(
        grad_g, grad_table + WIDTH + f, 3 * WIDTH, first_knots, knot_weights, edge_count, edge, edge_mask, feature_mask
    )
    _accumulate_table_gradient(
        grad_p,
        grad_table + 2 * WIDTH + f,
        3 * WIDTH,
        first_knots,
        knot_weights,
        edge_count,
        edge,
        edge_mask,
        feature_mask,
    )
