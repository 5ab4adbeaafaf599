"""CPU kernels for messages between the edges incident to an atom."""

from typing import Any

import numpy as np
from numba import prange

from pseudosig_cli.array_types import IndexArray
from pseudosig_cli.backbone.ops.cpu_pairs import Float32Array, inline_function, parallel_kernel
from pseudosig_cli.backbone.ops.simd import VECTOR_WIDTH, accumulate, load, store, zero_vector
from pseudosig_cli.host import jit


@jit(fastmath=True)
def _fill_legendre(directions: Float32Array, start: int, count: int, out: Float32Array) -> None:
    """out[l, a * count + b] = P_l(cosine of the angle between edges a and b of one atom), or 0 where a = b."""
    for a in range(count):
        x = directions[start + a, 0]
        y = directions[start + a, 1]
        z = directions[start + a, 2]
        for b in range(count):
            other = start + b
            cosine = -(x * directions[other, 0] + y * directions[other, 1] + z * directions[other, 2])
            out[0, a * count + b] = a != b
            out[1, a * count + b] = cosine * (a != b)
    cosines = out[1]
    for degree in range(2, len(out)):
        current_factor = np.float32((2 * degree - 1) / degree)
        previous_factor = np.float32((degree - 1) / degree)
        row = out[degree]
        current = out[degree - 1]
        previous = out[degree - 2]
        for pair in range(count * count):
            row[pair] = current_factor * cosines[pair] * current[pair] - previous_factor * previous[pair]


@inline_function
def _compute_filter(radial: Float32Array, weight: Float32Array, edge: int, degree: int, f: int) -> Any:
    total = zero_vector()
    for n in range(radial.shape[2]):
        total += radial[edge, degree, n] * load(weight, (degree, n, f))
    return total


@inline_function
def _contract_legendre(legendre: Float32Array, degree: int, a: int, count: int, rows: Float32Array, layer: int) -> Any:
    """Σ_b legendre[degree, a, b] · rows[layer, b], with two accumulators for instruction-level parallelism."""
    even = zero_vector()
    odd = zero_vector()
    for b in range(0, count - 1, 2):
        even += legendre[degree, a * count + b] * load(rows, (layer, b, 0))
        odd += legendre[degree, a * count + b + 1] * load(rows, (layer, b + 1, 0))
    if count % 2:
        even += legendre[degree, a * count + count - 1] * load(rows, (layer, count - 1, 0))
    return even + odd


@parallel_kernel
def convolve(
    partitions: IndexArray, edge_offsets: IndexArray, reverse: IndexArray, directions: Float32Array,
    messages: Float32Array, radial: Float32Array, weight: Float32Array, out: Float32Array,
) -> None:  # fmt: skip
    degree_count = radial.shape[1]
    max_edge_count = max(np.diff(edge_offsets))
    for thread in prange(len(partitions) - 1):
        legendre = np.empty((max(degree_count, 2), max_edge_count * max_edge_count), np.float32)
        expanded = np.empty((degree_count, max_edge_count, VECTOR_WIDTH), np.float32)
        for center in range(partitions[thread], partitions[thread + 1]):
            start = edge_offsets[center]
            count = edge_offsets[center + 1] - edge_offsets[center]
            _fill_legendre(directions, start, count, legendre)
            for f in range(0, messages.shape[1], VECTOR_WIDTH):
                for k in range(count):
                    message = load(messages, (start + k, f))
                    for degree in range(degree_count):
                        store(expanded, (degree, k, 0), message * _compute_filter(radial, weight, start + k, degree, f))
                for i in range(count):
                    total = zero_vector()
                    for degree in range(degree_count):
                        total += _contract_legendre(legendre, degree, i, count, expanded, degree)
                    store(out, (reverse[start + i], f), total)


@parallel_kernel
def convolve_backward(
    partitions: IndexArray, edge_offsets: IndexArray, reverse: IndexArray, directions: Float32Array,
    messages: Float32Array, radial: Float32Array, weight: Float32Array, grad_output: Float32Array,
    grad_messages: Float32Array, grad_weight: Float32Array,
) -> None:  # fmt: skip
    degree_count = radial.shape[1]
    max_edge_count = max(np.diff(edge_offsets))
    for thread in prange(len(partitions) - 1):
        legendre = np.empty((max(degree_count, 2), max_edge_count * max_edge_count), np.float32)
        grad_outgoing = np.empty((1, max_edge_count, VECTOR_WIDTH), np.float32)
        for center in range(partitions[thread], partitions[thread + 1]):
            start = edge_offsets[center]
            count = edge_offsets[center + 1] - edge_offsets[center]
            _fill_legendre(directions, start, count, legendre)
            for f in range(0, messages.shape[1], VECTOR_WIDTH):
                for i in range(count):
                    store(grad_outgoing, (0, i, 0), load(grad_output, (reverse[start + i], f)))
                for k in range(count):
                    message = load(messages, (start + k, f))
                    total = zero_vector()
                    for degree in range(degree_count):
                        grad_expanded = _contract_legendre(legendre, degree, k, count, grad_outgoing, 0)
                        total += grad_expanded * _compute_filter(radial, weight, start + k, degree, f)
                        grad_filter = grad_expanded * message
                        for n in range(radial.shape[2]):
                            accumulate(grad_weight, (thread, degree, n, f), radial[start + k, degree, n] * grad_filter)
                    store(grad_messages, (start + k, f), total)
