"""The Numba type of a SIMD vector, and the code generation helpers that its operations share."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

LANE_COUNT = 32
HALF_LANE_COUNT = LANE_COUNT // 2  # the float32 lanes of one AVX-512 register

# Annotations for kernel code. Vectors exist only in compiled code, so they have no Python class.
type FloatVector = Any  # 32 float32
type IntVector = Any  # 32 int32
type MaskVector = Any  # 32 booleans

I32 = ir.IntType(32)
LANE_INDICES = ir.VectorType(I32, LANE_COUNT)(list(range(LANE_COUNT)))


class VectorType(types.Type):
    """The Numba type of LANE_COUNT scalars of `element_type`."""

    def __init__(self, element_type: types.Type) -> None:
        self.element_type = element_type
        super().__init__(f"simd_vector({element_type})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    """The data model that represents a VectorType as an LLVM vector."""

    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        llvm_element_type = manager.lookup(vector_type.element_type).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(llvm_element_type, LANE_COUNT))


FLOAT_VECTOR_TYPE = VectorType(types.float32)
INT_VECTOR_TYPE = VectorType(types.int32)
MASK_VECTOR_TYPE = VectorType(types.boolean)


def broadcast_operand(
    context: Any, builder: ir.IRBuilder, operand: ir.Value, operand_type: types.Type, vector_type: VectorType
) -> ir.Value:
    """Return a vector operand unchanged, or a scalar operand cast and copied to every lane of `vector_type`."""
    if isinstance(operand_type, VectorType):
        return operand
    zeros = ir.Constant(context.get_value_type(vector_type), None)
    scalar = context.cast(builder, operand, operand_type, vector_type.element_type)
    first_lane = builder.insert_element(zeros, scalar, I32(0))
    return builder.shuffle_vector(first_lane, zeros, ir.Constant(ir.VectorType(I32, LANE_COUNT), None))


def get_common_vector_type(left: types.Type, right: types.Type) -> VectorType | None:
    """Return the vector type of two operands, or None if neither is a vector or their vector types differ."""
    vector_types = {operand_type for operand_type in (left, right) if isinstance(operand_type, VectorType)}
    return vector_types.pop() if len(vector_types) == 1 else None


def call_llvm_intrinsic(
    builder: ir.IRBuilder, name: str, return_type: ir.Type, *arguments: ir.Value, **call_options: Any
) -> ir.Value:
    """Declare the LLVM intrinsic `name` if necessary, and emit a call to it."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, arguments, **call_options)


def prevent_loop_unrolling(builder: ir.IRBuilder) -> None:
    """Emit a convergent no-op, which stops LLVM from unrolling the enclosing loop.

    Unrolling a loop over vectors gains no speed, and increases the compile time.
    """
    call_llvm_intrinsic(builder, "llvm.sideeffect", ir.VoidType(), attrs=("convergent",))


def make_shuffle_mask(lane_indices: Sequence[int]) -> ir.Constant:
    """Return the constant operand with which `shuffle_vector` selects `lane_indices`."""
    return ir.VectorType(I32, len(lane_indices))(list(lane_indices))


def split_into_halves(builder: ir.IRBuilder, vector: ir.Value) -> list[ir.Value]:
    """Return the low and the high HALF_LANE_COUNT lanes of `vector`."""
    masks = [make_shuffle_mask(range(start, start + HALF_LANE_COUNT)) for start in (0, HALF_LANE_COUNT)]
    return [builder.shuffle_vector(vector, vector, mask) for mask in masks]


def has_avx512(context: Any) -> bool:
    """Return whether the compilation target has the AVX-512 foundation instructions."""
    return "+avx512f" in context.codegen().magic_tuple()[2]
