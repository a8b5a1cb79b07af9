"""SIMD vectors of 32 lanes with overloaded operators, so that a scalar-looking formula evaluates 32 ratings at once.

LLVM splits each vector into registers of the target processor's width. This is the only package that emits LLVM IR.
"""

from fastrater_kernels.simd.arithmetic import bitcast, convert_to_float, get_lane_indices, splat, sqrt, where
from fastrater_kernels.simd.memory import gather, load, load_unsigned, prefetch, scatter_add, store
from fastrater_kernels.simd.reductions import (
    add_adjacent_lanes,
    can_permute,
    extract_lane,
    permute,
    reduce_add,
    reduce_add_pair,
    reduce_all,
    reduce_min_max,
)
from fastrater_kernels.simd.vector import LANE_COUNT, FloatVector, IntVector, MaskVector
