"""The CPU kernel for the gradients of PaiNN's message. It follows the conventions of `cpu_pairs`.

It processes one molecule and one register of features at a time. Their operands are packed into `scratch`, and the
tables are [feature blocks, knots × 3 × W], so that both stay near the L1 cache and have constant strides.
"""

from typing import Any

import numpy as np
from numba import prange

from pseudosig_cli.array_types import IndexArray
from pseudosig_cli.backbone.ops.cpu_pairs import Float32Array, get_stencil, inline_function, parallel_kernel
from pseudosig_cli.backbone.ops.simd import REGISTER_WIDTH as W
from pseudosig_cli.backbone.ops.simd import accumulate, define_vector, store

load, zero_vector = define_vector(W)

# Offsets in an atom's row of `scratch`: the gates s and p, g × vector, the outputs' gradients, the inputs' gradients.
ROW_SIZE = 14 * W
S, P, X, Y, Z, OUT_S, OUT_X, OUT_Y, OUT_Z, GRAD_S, GRAD_P, GRAD_X, GRAD_Y, GRAD_Z = range(0, ROW_SIZE, W)


@inline_function
def _interpolate(table: Float32Array, stencil: Any, gate: int) -> Any:
    k, a, b, c, d = stencil
    start = (3 * k + gate) * W
    partial_sum = a * load(table, (start,)) + b * load(table, (start + 3 * W,))
    return partial_sum + c * load(table, (start + 6 * W,)) + d * load(table, (start + 9 * W,))


@inline_function
def _accumulate_table_gradient(grad_table: Float32Array, stencil: Any, gate: int, grad_filter: Any) -> None:
    k, a, b, c, d = stencil
    start = (3 * k + gate) * W
    accumulate(grad_table, (start,), a * grad_filter)
    accumulate(grad_table, (start + 3 * W,), b * grad_filter)
    accumulate(grad_table, (start + 6 * W,), c * grad_filter)
    accumulate(grad_table, (start + 9 * W,), d * grad_filter)


@inline_function
def _load3(rows: Float32Array, start: int) -> Any:
    return load(rows, (start,)), load(rows, (start + W,)), load(rows, (start + 2 * W,))


@parallel_kernel
def convolve_backward(
    partitions: IndexArray, edge_offsets: IndexArray, offsets: IndexArray, source: IndexArray, first_knots: IndexArray,
    knot_weights: Float32Array, directions: Float32Array, gates: Float32Array, vectors: Float32Array,
    tables: Float32Array, scratch: Float32Array, grad_out_scalars: Float32Array, grad_out_vectors: Float32Array,
    grad_gates: Float32Array, grad_vectors: Float32Array, grad_tables: Float32Array,
) -> None:  # fmt: skip
    for thread in prange(len(partitions) - 1):
        rows = scratch[thread]
        for molecule in range(partitions[thread], partitions[thread + 1]):
            first_atom = offsets[molecule]
            for f in range(0, gates.shape[2], W):
                table = tables[f // W]
                grad_table = grad_tables[thread, f // W]
                for i in range(first_atom, offsets[molecule + 1]):
                    row_i = (i - first_atom) * ROW_SIZE
                    store(rows, (row_i + S,), load(gates, (i, 0, f)))
                    store(rows, (row_i + P,), load(gates, (i, 2, f)))
                    store(rows, (row_i + OUT_S,), load(grad_out_scalars, (i, f)))
                    for axis in range(3):
                        store(rows, (row_i + X + axis * W,), load(gates, (i, 1, f)) * load(vectors, (i, axis, f)))
                        store(rows, (row_i + OUT_X + axis * W,), load(grad_out_vectors, (i, axis, f)))
                    s = zero_vector()
                    p = zero_vector()
                    x = zero_vector()
                    y = zero_vector()
                    z = zero_vector()
                    # An unsigned index needs no check for wraparound.
                    for edge in range(np.uint64(edge_offsets[i]), np.uint64(edge_offsets[i + 1])):
                        if source[edge] > i:
                            break
                        row_j = (source[edge] - first_atom) * ROW_SIZE
                        stencil = get_stencil(first_knots, knot_weights, edge)

                        w = _interpolate(table, stencil, 0)
                        ds_i = load(rows, (row_i + OUT_S,))
                        ds_j = load(rows, (row_j + OUT_S,))
                        s += w * ds_j
                        accumulate(rows, (row_j + GRAD_S,), w * ds_i)
                        grad_w = ds_i * load(rows, (row_j + S,)) + ds_j * load(rows, (row_i + S,))
                        _accumulate_table_gradient(grad_table, stencil, 0, grad_w)

                        w = _interpolate(table, stencil, 1)
                        ux = directions[edge, 0]
                        uy = directions[edge, 1]
                        uz = directions[edge, 2]
                        dx, dy, dz = _load3(rows, row_i + OUT_X)
                        gx, gy, gz = _load3(rows, row_j + X)
                        grad_w = dx * gx + dy * gy + dz * gz
                        projection_i = dx * ux + dy * uy + dz * uz
                        accumulate(rows, (row_j + GRAD_X,), w * dx)
                        accumulate(rows, (row_j + GRAD_Y,), w * dy)
                        accumulate(rows, (row_j + GRAD_Z,), w * dz)
                        dx, dy, dz = _load3(rows, row_j + OUT_X)
                        gx, gy, gz = _load3(rows, row_i + X)
                        grad_w = grad_w + dx * gx + dy * gy + dz * gz
                        projection_j = dx * ux + dy * uy + dz * uz
                        x += w * dx
                        y += w * dy
                        z += w * dz
                        _accumulate_table_gradient(grad_table, stencil, 1, grad_w)

                        w = _interpolate(table, stencil, 2)
                        p -= w * projection_j
                        accumulate(rows, (row_j + GRAD_P,), w * projection_i)
                        grad_w = projection_i * load(rows, (row_j + P,)) - projection_j * load(rows, (row_i + P,))
                        _accumulate_table_gradient(grad_table, stencil, 2, grad_w)
                    store(rows, (row_i + GRAD_S,), s)
                    store(rows, (row_i + GRAD_P,), p)
                    store(rows, (row_i + GRAD_X,), x)
                    store(rows, (row_i + GRAD_Y,), y)
                    store(rows, (row_i + GRAD_Z,), z)
                for i in range(first_atom, offsets[molecule + 1]):
                    row_i = (i - first_atom) * ROW_SIZE
                    grad_g = zero_vector()
                    for axis in range(3):  # the product rule for g × vector
                        grad_product = load(rows, (row_i + GRAD_X + axis * W,))
                        grad_g += grad_product * load(vectors, (i, axis, f))
                        store(grad_vectors, (i, axis, f), grad_product * load(gates, (i, 1, f)))
                    store(grad_gates, (i, 0, f), load(rows, (row_i + GRAD_S,)))
                    store(grad_gates, (i, 1, f), grad_g)
                    store(grad_gates, (i, 2, f), load(rows, (row_i + GRAD_P,)))
