"""CPU kernels for messages between pairs of atoms.

Filters are symmetric, so each pair j < i is visited once, in iteration i, and updates both atoms.
Row i is stored in iteration i and only accumulated into afterwards, so outputs need no zero initialization.
`f` is a feature offset, and s, g and p are the three gates of `ops.vector_convolve`.
"""

from typing import Any

import numba
import numpy as np
from numba import prange
from numpy.typing import NDArray

from pseudosig_cli.array_types import IndexArray
from pseudosig_cli.backbone.ops.simd import VECTOR_WIDTH, accumulate, load, store, zero_vector
from pseudosig_cli.host import jit

Float32Array = NDArray[np.float32]

parallel_kernel = jit(parallel=True)
# `_nrt=False` disables reference counting, which would cost more than the arithmetic.
inline_function = numba.njit(forceinline=True, _nrt=False)  # type: ignore[call-overload]


@inline_function
def get_stencil(first_knots: IndexArray, knot_weights: Float32Array, edge: Any) -> Any:
    return first_knots[edge], knot_weights[0, edge], knot_weights[1, edge], knot_weights[2, edge], knot_weights[3, edge]


@inline_function
def _interpolate(table: Float32Array, stencil: Any, index: Any) -> Any:
    k, a, b, c, d = stencil
    partial_sum = a * load(table, (k, *index)) + b * load(table, (k + 1, *index))
    return partial_sum + c * load(table, (k + 2, *index)) + d * load(table, (k + 3, *index))


@inline_function
def _accumulate_table_gradient(
    grad_table: Float32Array, thread: int, stencil: Any, index: Any, grad_output: Any
) -> None:
    k, a, b, c, d = stencil
    accumulate(grad_table, (thread, k, *index), a * grad_output)
    accumulate(grad_table, (thread, k + 1, *index), b * grad_output)
    accumulate(grad_table, (thread, k + 2, *index), c * grad_output)
    accumulate(grad_table, (thread, k + 3, *index), d * grad_output)


@inline_function
def _load3(array: Float32Array, atom: int, f: int) -> Any:
    return load(array, (atom, 0, f)), load(array, (atom, 1, f)), load(array, (atom, 2, f))


@inline_function
def _store3(array: Float32Array, atom: int, f: int, x: Any, y: Any, z: Any) -> None:
    store(array, (atom, 0, f), x)
    store(array, (atom, 1, f), y)
    store(array, (atom, 2, f), z)


@inline_function
def _accumulate3(array: Float32Array, atom: int, f: int, x: Any, y: Any, z: Any) -> None:
    accumulate(array, (atom, 0, f), x)
    accumulate(array, (atom, 1, f), y)
    accumulate(array, (atom, 2, f), z)


@inline_function
def _get_lower_edges(edge_offsets: IndexArray, source: IndexArray, i: int) -> range:
    """Return the edges j → i with j < i."""
    end = edge_offsets[i]
    while end < edge_offsets[i + 1] and source[end] < i:
        end += 1
    return range(edge_offsets[i], end)


@parallel_kernel
def convolve(
    partitions: IndexArray, edge_offsets: IndexArray, source: IndexArray, first_knots: IndexArray,
    knot_weights: Float32Array, features: Float32Array, table: Float32Array, out: Float32Array,
) -> None:  # fmt: skip
    for thread in prange(len(partitions) - 1):
        for i in range(partitions[thread], partitions[thread + 1]):
            edges = _get_lower_edges(edge_offsets, source, i)
            for f in range(0, features.shape[1], VECTOR_WIDTH):
                x_i = load(features, (i, f))
                total = zero_vector()
                for edge in edges:
                    j = source[edge]
                    w = _interpolate(table, get_stencil(first_knots, knot_weights, edge), (f,))
                    total += w * load(features, (j, f))
                    accumulate(out, (j, f), w * x_i)
                store(out, (i, f), total)


@parallel_kernel
def convolve_backward(
    partitions: IndexArray, edge_offsets: IndexArray, source: IndexArray, first_knots: IndexArray,
    knot_weights: Float32Array, features: Float32Array, table: Float32Array, grad_output: Float32Array,
    grad_features: Float32Array, grad_table: Float32Array,
) -> None:  # fmt: skip
    for thread in prange(len(partitions) - 1):
        for i in range(partitions[thread], partitions[thread + 1]):
            edges = _get_lower_edges(edge_offsets, source, i)
            for f in range(0, features.shape[1], VECTOR_WIDTH):
                x_i = load(features, (i, f))
                g_i = load(grad_output, (i, f))
                total = zero_vector()
                for edge in edges:
                    j = source[edge]
                    stencil = get_stencil(first_knots, knot_weights, edge)
                    w = _interpolate(table, stencil, (f,))
                    g_j = load(grad_output, (j, f))
                    total += w * g_j
                    accumulate(grad_features, (j, f), w * g_i)
                    _accumulate_table_gradient(
                        grad_table, thread, stencil, (f,), g_i * load(features, (j, f)) + g_j * x_i
                    )
                store(grad_features, (i, f), total)


@parallel_kernel
def vector_convolve(
    partitions: IndexArray, edge_offsets: IndexArray, source: IndexArray, first_knots: IndexArray,
    knot_weights: Float32Array, directions: Float32Array, gates: Float32Array, vectors: Float32Array,
    table: Float32Array, out_scalars: Float32Array, out_vectors: Float32Array,
) -> None:  # fmt: skip
    for thread in prange(len(partitions) - 1):
        for i in range(partitions[thread], partitions[thread + 1]):
            edges = _get_lower_edges(edge_offsets, source, i)
            for f in range(0, gates.shape[2], VECTOR_WIDTH):
                s_i, g_i, p_i = _load3(gates, i, f)
                x_i, y_i, z_i = _load3(vectors, i, f)
                scalar = zero_vector()
                x = zero_vector()
                y = zero_vector()
                z = zero_vector()
                for edge in edges:
                    j = source[edge]
                    stencil = get_stencil(first_knots, knot_weights, edge)
                    ux = directions[edge, 0]
                    uy = directions[edge, 1]
                    uz = directions[edge, 2]
                    w_s = _interpolate(table, stencil, (0, f))
                    w_g = _interpolate(table, stencil, (1, f))
                    w_p = _interpolate(table, stencil, (2, f))
                    s_j, g_j, p_j = _load3(gates, j, f)
                    x_j, y_j, z_j = _load3(vectors, j, f)
                    scalar += w_s * s_j
                    g = w_g * g_j
                    p = w_p * p_j
                    x = x + g * x_j + p * ux
                    y = y + g * y_j + p * uy
                    z = z + g * z_j + p * uz
                    accumulate(out_scalars, (j, f), w_s * s_i)
                    g = w_g * g_i
                    p = w_p * p_i
                    _accumulate3(out_vectors, j, f, g * x_i - p * ux, g * y_i - p * uy, g * z_i - p * uz)
                store(out_scalars, (i, f), scalar)
                _store3(out_vectors, i, f, x, y, z)
