"""Lane-wise operators and functions. Importing this module registers the operators with Numba."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, type_callable

from fastrater_kernels.simd.vector import (
    FLOAT_VECTOR_TYPE,
    INT_VECTOR_TYPE,
    LANE_COUNT,
    LANE_INDICES,
    MASK_VECTOR_TYPE,
    VectorType,
    broadcast_operand,
    call_llvm_intrinsic,
    get_common_vector_type,
)

# Emits a binary operation from (builder, is_float, left, right).
type _Emitter = Callable[[ir.IRBuilder, bool, ir.Value, ir.Value], ir.Value]


@intrinsic
def splat(_typing_context: Any, scalar: Any) -> Any:
    """Return a float32 vector with `scalar` in every lane."""

    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> ir.Value:
        return broadcast_operand(context, builder, arguments[0], scalar, FLOAT_VECTOR_TYPE)

    return FLOAT_VECTOR_TYPE(scalar), emit


@intrinsic
def get_lane_indices(_typing_context: Any) -> Any:
    """Return the int32 vector 0, 1, ..., 31."""
    return INT_VECTOR_TYPE(), lambda *_: LANE_INDICES


@intrinsic
def where(_typing_context: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Select `if_true` in the lanes where `mask` is set, and `if_false` in the others. Either may be a scalar."""
    vector_type = get_common_vector_type(if_true, if_false) or FLOAT_VECTOR_TYPE

    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> ir.Value:
        return builder.select(
            arguments[0],
            broadcast_operand(context, builder, arguments[1], if_true, vector_type),
            broadcast_operand(context, builder, arguments[2], if_false, vector_type),
        )

    return vector_type(mask, if_true, if_false), emit


@intrinsic
def convert_to_float(_typing_context: Any, integers: Any) -> Any:
    """Convert an int32 vector to float32 by value."""

    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> ir.Value:
        return builder.sitofp(arguments[0], context.get_value_type(FLOAT_VECTOR_TYPE))

    return FLOAT_VECTOR_TYPE(INT_VECTOR_TYPE), emit


@intrinsic
def bitcast(_typing_context: Any, vector: Any) -> Any:
    """Reinterpret the bits of a float32 vector as int32, or those of an int32 vector as float32."""
    result_type = INT_VECTOR_TYPE if vector == FLOAT_VECTOR_TYPE else FLOAT_VECTOR_TYPE

    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> ir.Value:
        return builder.bitcast(arguments[0], context.get_value_type(result_type))

    return result_type(vector), emit


@intrinsic
def sqrt(_typing_context: Any, vector: Any) -> Any:
    """Return the square root of each lane."""

    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> ir.Value:
        return call_llvm_intrinsic(builder, f"llvm.sqrt.v{LANE_COUNT}f32", arguments[0].type, *arguments)

    return FLOAT_VECTOR_TYPE(FLOAT_VECTOR_TYPE), emit


def _register_operators() -> None:
    """Register the arithmetic, bitwise and comparison operators, and the builtins `min` and `max`."""
    for name, instruction in [("add", "add"), ("sub", "sub"), ("mul", "mul"), ("truediv", "div")]:
        _register_binary_operator(getattr(operator, name), _make_arithmetic_emitter(instruction))
        _register_binary_operator(getattr(operator, "i" + name), _make_arithmetic_emitter(instruction))
    for name, instruction in [("and_", "and_"), ("or_", "or_"), ("lshift", "shl"), ("rshift", "ashr")]:
        _register_binary_operator(getattr(operator, name), _make_arithmetic_emitter(instruction))
    for name, predicate in [("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">="), ("eq", "==")]:
        _register_binary_operator(getattr(operator, name), _make_comparison_emitter(predicate), MASK_VECTOR_TYPE)
    _register_binary_operator(max, _make_selection_emitter(">"))
    _register_binary_operator(min, _make_selection_emitter("<"))


def _register_binary_operator(
    function: Callable[..., Any], emit: _Emitter, result_type: VectorType | None = None
) -> None:
    """Overload `function` for two vectors, or a vector and a scalar. `result_type` defaults to the vector's type."""

    def infer_result_type(left: types.Type, right: types.Type) -> VectorType | None:
        vector_type = get_common_vector_type(left, right)
        return vector_type and (result_type or vector_type)

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        vector_type = get_common_vector_type(*signature.args)
        assert vector_type is not None
        left, right = (
            broadcast_operand(context, builder, operand, operand_type, vector_type)
            for operand, operand_type in zip(arguments, signature.args, strict=True)
        )
        return emit(builder, vector_type == FLOAT_VECTOR_TYPE, left, right)

    type_callable(function)(lambda _typing_context: infer_result_type)
    for operand_types in [(VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)]:
        lower_builtin(function, *operand_types)(lower)


def _make_arithmetic_emitter(instruction: str) -> _Emitter:
    """Return an emitter of `instruction`, which contracts a * b + c and a * b - c into a fused multiply-add.

    If LLVM chose the contractions, two inlined copies of one helper could round differently. A product is detected
    only if it is a direct operand, or a variable that is assigned once and used within one basic block. If both
    operands are products, the right one is fused.
    """

    def emit(builder: ir.IRBuilder, is_float: bool, left: ir.Value, right: ir.Value) -> ir.Value:
        products = [operand for operand in (right, left) if getattr(operand, "opname", "") == "fmul"]
        if not products or instruction not in ("add", "sub"):
            return getattr(builder, "f" + instruction if is_float else instruction)(left, right)

        is_right_fused = products[0] is right
        multiplicand, multiplier = products[0].operands
        addend = left if is_right_fused else right
        if instruction == "sub" and is_right_fused:
            multiplicand = builder.fneg(multiplicand)
        elif instruction == "sub":
            addend = builder.fneg(addend)
        name = f"llvm.fmuladd.v{LANE_COUNT}f32"
        return call_llvm_intrinsic(builder, name, left.type, multiplicand, multiplier, addend)

    return emit


def _make_comparison_emitter(predicate: str) -> _Emitter:
    """Return an emitter of the mask `left <predicate> right`, which is false for NaN."""

    def emit(builder: ir.IRBuilder, is_float: bool, left: ir.Value, right: ir.Value) -> ir.Value:
        compare = builder.fcmp_ordered if is_float else builder.icmp_signed
        return compare(predicate, left, right)

    return emit


def _make_selection_emitter(predicate: str) -> _Emitter:
    """Return an emitter of `left if left <predicate> right else right`."""
    emit_comparison = _make_comparison_emitter(predicate)

    def emit(builder: ir.IRBuilder, is_float: bool, left: ir.Value, right: ir.Value) -> ir.Value:
        return builder.select(emit_comparison(builder, is_float, left, right), left, right)

    return emit


_register_operators()
