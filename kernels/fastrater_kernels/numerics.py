"""Elementary functions of SIMD vectors, and counter-based random numbers.

Numba has no vector `exp` or `log`, so they are implemented here, to float32 accuracy. Each random number is a pure
function of a key and a counter, so that results are independent of the thread count and of resuming.
"""

import math

import numpy as np

from fastrater_kernels.jit import inlined
from fastrater_kernels.simd import FloatVector, bitcast, convert_to_float, where

MANTISSA_BIT_COUNT = 23  # of a float32
_LN2_HIGH = 355 / 512  # has few significant bits, so that its integer multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDING_CONSTANT = 1.5 * 2**23  # adding it leaves the nearest integer in the low mantissa bits
_SQRT_HALF_BITS = 0x3F3504F3  # sqrt(1/2) as a float32
_MAX_EXP_ARGUMENT = 40.0  # keeps the product of two results of `exp` within the normal float32 range

_SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_SPLITMIX_FIRST_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
_SPLITMIX_SECOND_MULTIPLIER = np.uint64(0x94D049BB133111EB)


@inlined
def exp(x: FloatVector) -> FloatVector:
    """Return e^x, with `x` clipped to [-40, 40].

    The range reduction is x = n log(2) + r with integer n (Cody and Waite 1980). e^r is a Taylor polynomial of
    degree 6, and n is added to its exponent bits.
    """
    x = min(max(x, -_MAX_EXP_ARGUMENT), _MAX_EXP_ARGUMENT)
    shifted = x * (1 / math.log(2)) + _ROUNDING_CONSTANT
    exponent = shifted - _ROUNDING_CONSTANT
    r = x - exponent * _LN2_HIGH - exponent * _LN2_LOW
    r_squared = r * r  # Horner's rule in r^2 has a shorter dependency chain than in r
    series = 1 + r + r_squared * (1 / 2 + r * (1 / 6) + r_squared * (1 / 24 + r * (1 / 120) + r_squared * (1 / 720)))
    return bitcast(bitcast(series) + (bitcast(shifted) << MANTISSA_BIT_COUNT))


@inlined
def log(x: FloatVector) -> FloatVector:
    """Return the natural logarithm of a positive `x`.

    With x = m 2^n and m in [sqrt(1/2), sqrt(2)), log(m) = 2 artanh(s) for s = (m - 1) / (m + 1), by its Taylor series.
    """
    exponent = (bitcast(x) - _SQRT_HALF_BITS) >> MANTISSA_BIT_COUNT
    mantissa = bitcast(bitcast(x) - (exponent << MANTISSA_BIT_COUNT))
    s = (mantissa - 1) / (mantissa + 1)
    s_squared = s * s
    series = 2 + s_squared * (2 / 3 + s_squared * (2 / 5 + s_squared * (2 / 7 + s_squared * (2 / 9))))
    return s * series + convert_to_float(exponent) * math.log(2)


@inlined
def logistic(z: FloatVector) -> tuple[FloatVector, FloatVector, FloatVector]:
    """Return logistic(z), logistic(-z) and their denominator 1 + e^-|z|. Both are accurate in their tails."""
    tail_odds = exp(min(z, 0 - z))
    inverse = 1 / (1 + tail_odds)
    return where(z > 0, 1, tail_odds) * inverse, where(z > 0, tail_odds, 1) * inverse, 1 + tail_odds


@inlined
def derive_key(key: np.uint64, counter: int) -> np.uint64:
    """Return an independent key: output `counter` of SplitMix64 seeded with `key` (Steele, Lea and Flood 2014)."""
    bits = key + np.uint64(counter + 1) * _SPLITMIX_INCREMENT
    bits = (bits ^ (bits >> np.uint64(30))) * _SPLITMIX_FIRST_MULTIPLIER
    bits = (bits ^ (bits >> np.uint64(27))) * _SPLITMIX_SECOND_MULTIPLIER
    return bits ^ (bits >> np.uint64(31))


@inlined
def sample_uniform(key: np.uint64, counter: int) -> float:
    """Return a uniform variate in the open interval (0, 1)."""
    return (int(np.int64(derive_key(key, counter) >> np.uint64(12))) + 0.5) * 2.0**-52


@inlined
def sample_normal(key: np.uint64, counter: int) -> float:
    """Return a standard normal variate, by the polar method (Marsaglia and Bray 1964)."""
    while True:
        key = derive_key(key, counter)
        x = (float(np.int32(key >> np.uint64(32))) + 0.5) * 2.0**-31
        y = (float(np.int32(key & np.uint64(0xFFFFFFFF))) + 0.5) * 2.0**-31
        squared_radius = x * x + y * y
        if squared_radius < 1:
            return x * math.sqrt(-2 * math.log(squared_radius) / squared_radius)
