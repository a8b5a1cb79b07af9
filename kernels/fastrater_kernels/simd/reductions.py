"""Cross-lane operations: reductions and permutations."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fastrater_kernels.simd.vector import (
    FLOAT_VECTOR_TYPE,
    I32,
    INT_VECTOR_TYPE,
    LANE_COUNT,
    LANE_INDICES,
    MASK_VECTOR_TYPE,
    call_llvm_intrinsic,
    has_avx512,
    make_shuffle_mask,
    prevent_loop_unrolling,
    split_into_halves,
)


@intrinsic
def extract_lane(_typing_context: Any, vector: Any, lane: Any) -> Any:
    """Return the scalar `vector[lane]`."""

    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> ir.Value:
        return builder.extract_element(*arguments)

    return vector.element_type(vector, lane), emit


@intrinsic
def reduce_add(_typing_context: Any, vector: Any) -> Any:
    """Return the sum of the lanes, by pairwise summation."""

    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> ir.Value:
        prevent_loop_unrolling(builder)
        name = f"llvm.vector.reduce.fadd.v{LANE_COUNT}f32"
        identity = ir.FloatType()(-0.0)
        return call_llvm_intrinsic(builder, name, ir.FloatType(), identity, arguments[0], fastmath=("reassoc",))

    return types.float32(FLOAT_VECTOR_TYPE), emit


@intrinsic
def reduce_add_pair(_typing_context: Any, first: Any, second: Any) -> Any:
    """Return the sum of the lanes of `first` and that of `second`, at the cost of one reduction."""
    pair_type = types.UniTuple(types.float32, 2)

    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> ir.Value:
        prevent_loop_unrolling(builder)
        operands = [builder.fadd(*split_into_halves(builder, vector)) for vector in arguments]
        # Each iteration leaves `count` partial sums of `first`, followed by `count` of `second`, in one vector.
        for count in (8, 4, 2, 1):
            masks = [
                make_shuffle_mask([*range(start, start + count), *range(start + 2 * count, start + 3 * count)])
                for start in (0, count)
            ]
            partial_sums = builder.fadd(*(builder.shuffle_vector(*operands, mask) for mask in masks))
            operands = [partial_sums, partial_sums]
        sums = [builder.extract_element(partial_sums, I32(lane)) for lane in (0, 1)]
        return context.make_tuple(builder, pair_type, sums)

    return pair_type(FLOAT_VECTOR_TYPE, FLOAT_VECTOR_TYPE), emit


@intrinsic
def add_adjacent_lanes(_typing_context: Any, first: Any, second: Any) -> Any:
    """Return the horizontal sums of lanes 2i and 2i + 1: 16 from `first`, followed by 16 from `second`."""

    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> ir.Value:
        masks = [make_shuffle_mask(range(parity, 2 * LANE_COUNT, 2)) for parity in (0, 1)]
        return builder.fadd(*(builder.shuffle_vector(*arguments, mask) for mask in masks))

    return FLOAT_VECTOR_TYPE(FLOAT_VECTOR_TYPE, FLOAT_VECTOR_TYPE), emit


@intrinsic
def reduce_all(_typing_context: Any, mask: Any) -> Any:
    """Return whether `mask` is set in every lane."""

    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> ir.Value:
        return call_llvm_intrinsic(builder, f"llvm.vector.reduce.and.v{LANE_COUNT}i1", ir.IntType(1), arguments[0])

    return types.boolean(MASK_VECTOR_TYPE), emit


@intrinsic
def reduce_min_max(_typing_context: Any, integers: Any) -> Any:
    """Return the minimum and the maximum of an int32 vector, as int64."""
    pair_type = types.UniTuple(types.int64, 2)

    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> ir.Value:
        extrema = [
            call_llvm_intrinsic(builder, f"llvm.vector.reduce.{operation}.v{LANE_COUNT}i32", I32, arguments[0])
            for operation in ("smin", "smax")
        ]
        return context.make_tuple(builder, pair_type, [builder.sext(value, ir.IntType(64)) for value in extrema])

    return pair_type(INT_VECTOR_TYPE), emit


@intrinsic
def can_permute(_typing_context: Any) -> Any:
    """Return whether the target processor supports `permute`, as a compile-time constant."""
    return types.boolean(), lambda context, *_: ir.IntType(1)(has_avx512(context))


@intrinsic
def permute(_typing_context: Any, vector: Any, indices: Any) -> Any:
    """Return `vector[indices[lane] % 32]` in each lane. The result is undefined unless `can_permute()`."""

    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> ir.Value:
        if not has_avx512(context):
            return arguments[0].type(ir.Undefined)
        low, high = split_into_halves(builder, arguments[0])
        permuted_halves = [
            call_llvm_intrinsic(builder, "llvm.x86.avx512.vpermi2var.ps.512", low.type, low, half_indices, high)
            for half_indices in split_into_halves(builder, arguments[1])
        ]
        return builder.shuffle_vector(*permuted_halves, LANE_INDICES)

    return FLOAT_VECTOR_TYPE(FLOAT_VECTOR_TYPE, INT_VECTOR_TYPE), emit
