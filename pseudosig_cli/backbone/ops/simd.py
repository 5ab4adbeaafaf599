"""An explicit SIMD vector of float32 for numba kernels.

LLVM's auto-vectorizer keeps accumulators in memory and checks for aliasing around every short loop.
Explicit vectors stay in registers, and LLVM still selects the instructions for the host processor.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import models, overload, register_model

VECTOR_WIDTH = 32  # several registers, which amortizes the scalar work of a kernel with few live vectors
REGISTER_WIDTH = 16 if "+avx512f" in get_host_cpu_features() else 8  # numba's disk cache is keyed by the same features

intrinsic: Any = extending.intrinsic  # callers omit the first argument, which a type checker cannot infer


class _VectorType(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(name=f"SimdVector{width}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _VectorType) -> None:
        super().__init__(manager, numba_type, ir.VectorType(ir.FloatType(), numba_type.width))


def _get_vector_pointer(context: Any, builder: Any, signature: Any, args: Any, llvm_type: Any) -> Any:
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, args[0])
    pairs = zip(cgutils.unpack_tuple(builder, args[1]), index_type, strict=True)
    index = [context.cast(builder, value, value_type, types.intp) for value, value_type in pairs]
    return builder.bitcast(cgutils.get_item_pointer(context, builder, array_type, array, index), llvm_type.as_pointer())


def define_vector(width: int) -> tuple[Any, Any]:
    """Return the intrinsics `load` and `zero_vector` for vectors of `width` values."""
    vector_type = _VectorType(width)
    llvm_type = ir.VectorType(ir.FloatType(), width)

    @intrinsic
    def load(typing_context: Any, array: Any, index: Any) -> Any:
        """Load `width` values along the last axis of `array`, starting at the tuple `index`."""

        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.load(_get_vector_pointer(context, builder, signature, args, llvm_type), align=4)

        return vector_type(array, index), codegen

    @intrinsic
    def zero_vector(typing_context: Any) -> Any:
        return vector_type(), lambda *_: ir.Constant(llvm_type, None)

    return load, zero_vector


load, zero_vector = define_vector(VECTOR_WIDTH)


@intrinsic
def store(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _get_vector_pointer(context, builder, signature, args, args[2].type), align=4)

    return types.none(array, index, value), codegen


@intrinsic
def accumulate(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _get_vector_pointer(context, builder, signature, args, args[2].type)
        builder.store(builder.fadd(builder.load(pointer, align=4), args[2], flags=["contract"]), pointer, align=4)

    return types.none(array, index, value), codegen


@intrinsic
def sqrt(typing_context: Any, value: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function_type = ir.FunctionType(args[0].type, [args[0].type])
        function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.sqrt.v{value.width}f32")
        return builder.call(function, args)

    return value(value), codegen


def _broadcast(context: Any, builder: Any, value: Any, value_type: Any, width: int) -> Any:
    if isinstance(value_type, _VectorType):
        return value
    scalar = context.cast(builder, value, value_type, types.float32)
    undefined = ir.Constant(ir.VectorType(ir.FloatType(), width), ir.Undefined)
    first = builder.insert_element(undefined, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(ir.IntType(32), width), None))


def _register_operators(instruction: str, *operators: Callable[..., Any]) -> None:
    @intrinsic
    def apply_instruction(typing_context: Any, left: Any, right: Any) -> Any:
        vector_type = left if isinstance(left, _VectorType) else right

        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pairs = zip(args, signature.args, strict=True)
            operands = (_broadcast(context, builder, *pair, vector_type.width) for pair in pairs)
            return getattr(builder, instruction)(*operands, flags=["contract"])  # allows fused multiply-add

        return vector_type(left, right), codegen

    def select_implementation(left, right):  # type: ignore[no-untyped-def]  # numba rejects annotations
        has_vector = isinstance(left, _VectorType) or isinstance(right, _VectorType)
        return (lambda left, right: apply_instruction(left, right)) if has_vector else None

    for symbol in operators:
        overload(symbol)(select_implementation)


_register_operators("fadd", operator.add, operator.iadd)
_register_operators("fsub", operator.sub, operator.isub)
_register_operators("fmul", operator.mul)
_register_operators("fdiv", operator.truediv)
