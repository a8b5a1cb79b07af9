"""Loads, stores, gathers and scatters between vectors and arrays. None checks bounds.

An `index` is an integer or a tuple. It may omit trailing axes, whose indices are then 0.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastrater_kernels.simd.vector import (
    FLOAT_VECTOR_TYPE,
    HALF_LANE_COUNT,
    I32,
    INT_VECTOR_TYPE,
    LANE_COUNT,
    LANE_INDICES,
    VectorType,
    call_llvm_intrinsic,
    has_avx512,
    make_shuffle_mask,
    prevent_loop_unrolling,
    split_into_halves,
)


@intrinsic
def load(_typing_context: Any, array: Any, index: Any) -> Any:
    """Return the 32 consecutive entries of a float32 or int32 `array` that start at `index`."""
    vector_type = VectorType(array.dtype)

    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> ir.Value:
        pointer = _get_item_pointer(context, builder, array, arguments[0], index, arguments[1])
        prevent_loop_unrolling(builder)
        return builder.load(builder.bitcast(pointer, context.get_value_type(vector_type).as_pointer()), align=4)

    return vector_type(array, index), emit


@intrinsic
def store(_typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write `vector` to the 32 consecutive entries of `array` that start at `index`. The dtypes must match."""

    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> None:
        pointer = _get_item_pointer(context, builder, array, arguments[0], index, arguments[1])
        prevent_loop_unrolling(builder)
        builder.store(arguments[2], builder.bitcast(pointer, arguments[2].type.as_pointer()), align=4)

    return (types.none(array, index, vector), emit) if vector == VectorType(array.dtype) else None


@intrinsic
def prefetch(_typing_context: Any, array: Any, index: Any) -> Any:
    """Prefetch the two cache lines that hold the 32 entries of `array` that start at `index`."""

    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> None:
        pointer = _get_item_pointer(context, builder, array, arguments[0], index, arguments[1])
        for offset in (0, HALF_LANE_COUNT):
            cache_line = builder.bitcast(builder.gep(pointer, [I32(offset)]), cgutils.voidptr_t)
            # The constants select a read, the highest locality and the data cache.
            call_llvm_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), cache_line, I32(0), I32(3), I32(1))

    return types.none(array, index), emit


@intrinsic(prefer_literal=True)
def load_unsigned(_typing_context: Any, data: Any, byte_offset: Any, bit_width: Any) -> Any:
    """Return 32 unsigned integers from the byte buffer `data`, as int32. `bit_width` is a literal 8, 16 or 32."""

    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> ir.Value:
        stored_type = ir.VectorType(ir.IntType(bit_width.literal_value), LANE_COUNT)
        pointer = _get_item_pointer(context, builder, data, arguments[0], byte_offset, arguments[1])
        integers = builder.load(builder.bitcast(pointer, stored_type.as_pointer()), align=1)
        if bit_width.literal_value == 32:
            return integers
        return builder.zext(integers, context.get_value_type(INT_VECTOR_TYPE))

    return INT_VECTOR_TYPE(data, byte_offset, bit_width), emit


@intrinsic
def gather(_typing_context: Any, table: Any, start: Any, offsets: Any) -> Any:
    """Return `table[start + offsets[lane]]` in each lane, from a flat float32 `table`."""

    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> ir.Value:
        base_pointer = _get_item_pointer(context, builder, table, arguments[0], start, arguments[1])
        half_type = ir.VectorType(ir.FloatType(), HALF_LANE_COUNT)
        zeros = half_type(None)
        full_mask = ir.VectorType(ir.IntType(1), HALF_LANE_COUNT)([1] * HALF_LANE_COUNT)

        def gather_half(half_offsets: ir.Value) -> ir.Value:
            if has_avx512(context):  # the portable intrinsic would widen the offsets to 64 bits
                name = "llvm.x86.avx512.mask.gather.dps.512"
                return call_llvm_intrinsic(
                    builder, name, half_type, zeros, base_pointer, half_offsets, full_mask, I32(4)
                )
            # llvmlite does not infer that a vector of indices gives a vector of pointers, so patch the instruction.
            pointers = builder.gep(base_pointer, [I32(0)])
            pointers.indices = [half_offsets]
            pointers.type = ir.VectorType(base_pointer.type, HALF_LANE_COUNT)
            name = f"llvm.masked.gather.v{HALF_LANE_COUNT}f32"
            return call_llvm_intrinsic(builder, name, half_type, pointers, I32(4), full_mask, zeros)

        return builder.shuffle_vector(*map(gather_half, split_into_halves(builder, arguments[2])), LANE_INDICES)

    return FLOAT_VECTOR_TYPE(table, start, INT_VECTOR_TYPE), emit


@intrinsic
def scatter_add(_typing_context: Any, sums: Any, start: Any, offsets: Any, addends: Any, active_lane_count: Any) -> Any:
    """Add `addends[lane]` to `sums[start + offsets[lane]]` for the first `active_lane_count` lanes.

    `sums` is a contiguous float64 array, and `offsets` count entries in row-major order. `addends` may be a pair of
    vectors, which are added to adjacent entries at the cost of one.
    """

    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> None:
        base_pointer = _get_item_pointer(context, builder, sums, arguments[0], start, arguments[1])
        vectors = [arguments[3]] if addends == FLOAT_VECTOR_TYPE else cgutils.unpack_tuple(builder, arguments[3])
        lane_order = [lane + index * LANE_COUNT for lane in range(LANE_COUNT) for index in range(len(vectors))]
        interleaved = builder.shuffle_vector(vectors[0], vectors[-1], make_shuffle_mask(lane_order))
        widened = builder.fpext(interleaved, ir.VectorType(ir.DoubleType(), len(lane_order)))

        entry_pointer_type = ir.VectorType(ir.DoubleType(), len(vectors)).as_pointer()
        addend_pointer = builder.bitcast(_spill_to_stack(builder, widened), entry_pointer_type)
        offset_pointer = _spill_to_stack(builder, arguments[2])
        with cgutils.for_range(builder, arguments[4]) as loop:
            offset = builder.load(builder.gep(offset_pointer, [loop.index]))
            sum_pointer = builder.bitcast(builder.gep(base_pointer, [offset]), entry_pointer_type)
            addend = builder.load(builder.gep(addend_pointer, [loop.index]))
            builder.store(builder.fadd(builder.load(sum_pointer, align=8), addend), sum_pointer, align=8)

    return types.none(sums, start, INT_VECTOR_TYPE, addends, types.int64), emit


def _get_item_pointer(
    context: Any, builder: ir.IRBuilder, array_type: Any, array: ir.Value, index_type: Any, index: ir.Value
) -> ir.Value:
    """Return a pointer to the first entry of `array[index]`."""
    typed_indices = (
        zip(cgutils.unpack_tuple(builder, index), index_type, strict=True)
        if isinstance(index_type, types.BaseTuple)
        else [(index, index_type)]
    )
    indices = [context.cast(builder, value, value_type, types.intp) for value, value_type in typed_indices]
    indices += [context.get_constant(types.intp, 0)] * (array_type.ndim - len(indices))
    array_struct = context.make_array(array_type)(context, builder, array)
    return cgutils.get_item_pointer(context, builder, array_type, array_struct, indices)


def _spill_to_stack(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """Store `vector` on the stack, and return a pointer to its first lane."""
    return builder.bitcast(cgutils.alloca_once_value(builder, vector), vector.type.element.as_pointer())
