"""Keys whose lexicographic order is the natural order of ids: r2 before r10."""

import numpy as np

from fastrater_kernels.jit import kernel

_ZERO, _NINE = b"09"
_MAX_DIGIT_COUNT = 20  # longer numbers are compared as text


@kernel
def fill_natural_keys(text: np.ndarray, keys: np.ndarray) -> int:
    """Copy `text` to `keys`, with each number prefixed by its length, and return the count of bytes written.

    A run of digits becomes "0", the byte "0" + digit count, and the digits without leading zeros.

    Args:
        text: [byte], in UTF-8.
        keys: [3 * byte], the output buffer.
    """
    read_index = 0
    write_index = 0
    while read_index < len(text):
        stop = read_index + 1
        if _ZERO <= text[read_index] <= _NINE:
            while stop < len(text) and _ZERO <= text[stop] <= _NINE:
                stop += 1
            while read_index < stop and text[read_index] == _ZERO:
                read_index += 1
            keys[write_index] = _ZERO
            keys[write_index + 1] = _ZERO + min(stop - read_index, _MAX_DIGIT_COUNT)
            write_index += 2
        for index in range(read_index, stop):
            keys[write_index] = text[index]
            write_index += 1
        read_index = stop
    return write_index
