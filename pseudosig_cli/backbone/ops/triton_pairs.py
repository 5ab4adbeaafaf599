"""Triton kernels for messages between pairs of atoms.

A program computes one feature block of one atom by iterating over its edges, so no atomic addition is needed.
Every edge has a reverse edge with the same filter, so the backward pass iterates over the same edges.
"""

import triton
import triton.language as tl

from pseudosig_cli.backbone.ops.triton_tiles import (
    get_feature_block,
    interpolate,
    interpolate3,
    load3,
    store3,
    sum_edges,
)


@triton.jit
def convolve(
    edge_offsets: tl.tensor, source: tl.tensor, first_knots: tl.tensor, knot_weights: tl.tensor, edge_count: tl.tensor,
    features: tl.tensor, table: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK_FEATURES: tl.constexpr,
    BLOCK_EDGES: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0).to(tl.int64)
    f, feature_mask = get_feature_block(WIDTH, BLOCK_FEATURES)
    end = tl.load(edge_offsets + i + 1)
    total = tl.zeros((BLOCK_EDGES, BLOCK_FEATURES), tl.float32)
    for start in range(tl.load(edge_offsets + i), end, BLOCK_EDGES):
        edge = start + tl.arange(0, BLOCK_EDGES)[:, None]
        edge_mask = edge < end
        j = tl.load(source + edge, edge_mask, 0)
        w = interpolate(table + f, WIDTH, first_knots, knot_weights, edge_count, edge, edge_mask, feature_mask)
        total += w * tl.load(features + j * WIDTH + f, edge_mask & feature_mask, 0.0)
    tl.store(out + i * WIDTH + f, sum_edges(total), feature_mask)


@triton.jit
def vector_convolve(
    edge_offsets: tl.tensor, source: tl.tensor, first_knots: tl.tensor, knot_weights: tl.tensor, edge_count: tl.tensor,
    directions: tl.tensor, gates: tl.tensor, vectors: tl.tensor, table: tl.tensor, out_scalars: tl.tensor,
    out_vectors: tl.tensor, WIDTH: tl.constexpr, BLOCK_FEATURES: tl.constexpr, BLOCK_EDGES: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0).to(tl.int64)
    f, feature_mask = get_feature_block(WIDTH, BLOCK_FEATURES)
    end = tl.load(edge_offsets + i + 1)
    zero = tl.zeros((BLOCK_EDGES, BLOCK_FEATURES), tl.float32)
    scalar = zero
    x = zero
    y = zero
    z = zero
    for start in range(tl.load(edge_offsets + i), end, BLOCK_EDGES):
        edge = start + tl.arange(0, BLOCK_EDGES)[:, None]
        edge_mask = edge < end
        j = tl.load(source + edge, edge_mask, 0)
        w_s, w_g, w_p = interpolate3(
            table + f, WIDTH, first_knots, knot_weights, edge_count, edge, edge_mask, feature_mask
        )
        ux, uy, uz = load3(directions + 3 * edge, 1, edge_mask)
        s_j, g_j, p_j = load3(gates + j * 3 * WIDTH + f, WIDTH, edge_mask & feature_mask)
        x_j, y_j, z_j = load3(vectors + j * 3 * WIDTH + f, WIDTH, edge_mask & feature_mask)
        g = w_g * g_j
        p = w_p * p_j
        scalar += w_s * s_j
        x += g * x_j + p * ux
        y += g * y_j + p * uy
        z += g * z_j + p * uz
    tl.store(out_scalars + i * WIDTH + f, sum_edges(scalar), feature_mask)
    store3(out_vectors + i * 3 * WIDTH + f, WIDTH, sum_edges(x), sum_edges(y), sum_edges(z), feature_mask)


@triton.jit
def vector_convolve_backward(
    edge_offsets: tl.tensor, source: tl.tensor, first_knots: tl.tensor, knot_weights: tl.tensor, edge_count: tl.tensor,
    directions: tl.tensor, gates: tl.tensor, vectors: tl.tensor, table: tl.tensor, grad_out_scalars: tl.tensor,
    grad_out_vectors: tl.tensor, grad_gates: tl.tensor, grad_vectors: tl.tensor, WIDTH: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr, BLOCK_EDGES: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0).to(tl.int64)
    f, feature_mask = get_feature_block(WIDTH, BLOCK_FEATURES)
    end = tl.load(edge_offsets + i + 1)
    zero = tl.zeros((BLOCK_EDGES, BLOCK_FEATURES), tl.float32)
    s = zero
    p = zero
    x = zero
    y = zero
    z = zero
    for start in range(tl.load(edge_offsets + i), end, BLOCK_EDGES):
        edge = start + tl.arange(0, BLOCK_EDGES)[:, None]
        edge_mask = edge < end
        j = tl.load(source + edge, edge_mask, 0)
        w_s, w_g, w_p = interpolate3(
            table + f, WIDTH, first_knots, knot_weights, edge_count, edge, edge_mask, feature_mask
        )
        ux, uy, uz = load3(directions + 3 * edge, 1, edge_mask)
        dx, dy, dz = load3(grad_out_vectors + j * 3 * WIDTH + f, WIDTH, edge_mask & feature_mask)
        s += w_s * tl.load(grad_out_scalars + j * WIDTH + f, edge_mask & feature_mask, 0.0)
        p -= w_p * (dx * ux + dy * uy + dz * uz)  # atom i's message used the reverse edge
        x += w_g * dx
        y += w_g * dy
        z += w_g * dz
    # (x, y, z) sum to the gradient of gate × vector. Apply the product rule.
    grad_x = sum_edges(x)
    grad_y = sum_edges(y)
    grad_z = sum_edges(z)
    offset = i * 3 * WIDTH + f
    g_i = tl.load(gates + offset + WIDTH, feature_mask, 0.0)
    x_i, y_i, z_i = load3(vectors + offset, WIDTH, feature_mask)
    store3(
        grad_gates + offset, WIDTH, sum_edges(s), grad_x * x_i + grad_y * y_i + grad_z * z_i, sum_edges(p), feature_mask
    )
    store3(grad_vectors + offset, WIDTH, g_i * grad_x, g_i * grad_y, g_i * grad_z, feature_mask)
