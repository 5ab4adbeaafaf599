"""CPU kernels for the elementwise work of PaiNN's update. `projections` is [atoms, 3, 2 × F]: u, then v."""

from numba import prange

from pseudosig_cli.backbone.ops.cpu_pairs import Float32Array, parallel_kernel
from pseudosig_cli.backbone.ops.reference import NORM_EPSILON
from pseudosig_cli.backbone.ops.simd import VECTOR_WIDTH, load, sqrt, store, zero_vector


@parallel_kernel
def append_norms(scalars: Float32Array, projections: Float32Array, out: Float32Array) -> None:
    width = scalars.shape[1]
    for i in prange(len(scalars)):
        for f in range(0, width, VECTOR_WIDTH):
            squares = zero_vector()
            for axis in range(3):
                v = load(projections, (i, axis, width + f))
                squares += v * v
            store(out, (i, f), load(scalars, (i, f)))
            store(out, (i, width + f), sqrt(squares + NORM_EPSILON))


@parallel_kernel
def append_norms_backward(projections: Float32Array, grad_output: Float32Array, grad_projections: Float32Array) -> None:
    width = projections.shape[2] // 2
    for i in prange(len(projections)):
        for f in range(0, width, VECTOR_WIDTH):
            squares = zero_vector()
            for axis in range(3):
                v = load(projections, (i, axis, width + f))
                squares += v * v
            factor = load(grad_output, (i, width + f)) / sqrt(squares + NORM_EPSILON)
            for axis in range(3):
                store(grad_projections, (i, axis, f), zero_vector())
                store(grad_projections, (i, axis, width + f), factor * load(projections, (i, axis, width + f)))


@parallel_kernel
def apply_gates(
    scalars: Float32Array, vectors: Float32Array, projections: Float32Array, gates: Float32Array,
    out_scalars: Float32Array, out_vectors: Float32Array,
) -> None:  # fmt: skip
    width = scalars.shape[1]
    for i in prange(len(scalars)):
        for f in range(0, width, VECTOR_WIDTH):
            product = zero_vector()
            for axis in range(3):
                u = load(projections, (i, axis, f))
                product += u * load(projections, (i, axis, width + f))
                store(out_vectors, (i, axis, f), load(vectors, (i, axis, f)) + load(gates, (i, 2, f)) * u)
            store(
                out_scalars, (i, f), load(scalars, (i, f)) + load(gates, (i, 0, f)) + load(gates, (i, 1, f)) * product
            )


@parallel_kernel
def apply_gates_backward(
    projections: Float32Array, gates: Float32Array, grad_scalars: Float32Array, grad_vectors: Float32Array,
    grad_projections: Float32Array, grad_gates: Float32Array,
) -> None:  # fmt: skip
    width = gates.shape[2]
    for i in prange(len(gates)):
        for f in range(0, width, VECTOR_WIDTH):
            grad_scalar = load(grad_scalars, (i, f))
            grad_product = grad_scalar * load(gates, (i, 1, f))
            product = zero_vector()
            grad_gate = zero_vector()
            for axis in range(3):
                u = load(projections, (i, axis, f))
                v = load(projections, (i, axis, width + f))
                grad_vector = load(grad_vectors, (i, axis, f))
                product += u * v
                grad_gate += u * grad_vector
                store(grad_projections, (i, axis, f), grad_product * v + grad_vector * load(gates, (i, 2, f)))
                store(grad_projections, (i, axis, width + f), grad_product * u)
            store(grad_gates, (i, 0, f), grad_scalar)
            store(grad_gates, (i, 1, f), grad_scalar * product)
            store(grad_gates, (i, 2, f), grad_gate)
