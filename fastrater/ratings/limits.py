"""Limits on input size and memory, which are checked before the memory is allocated."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from fastrater.errors import InputError

MAX_FACETS = 16
MAX_ROWS = 2_000_000_000
_BYTES_PER_CELL = 5  # one code in input order and one in the store, each of one to four bytes
_MAX_UNCHECKED_BYTES = 1 << 28
_RESERVED_NAMES = ("score", "category")


def check_facets(names: Sequence[str]) -> None:
    """Raise InputError for too many facets, or for a name that is reserved or repeated, ignoring case."""
    if len(names) > MAX_FACETS:
        raise InputError(f"There are {len(names)} facets, and the limit is {MAX_FACETS}.")
    normalized_names = [name.casefold() for name in names]
    for name in names:
        if name.casefold() in _RESERVED_NAMES or normalized_names.count(name.casefold()) > 1:
            raise InputError(f"A further facet cannot be called '{name}', since that name is taken. Rename the column.")


def check_table_size(row_count: int, column_count: int) -> None:
    """Raise InputError if a table exceeds the row limit or the free memory."""
    if row_count > MAX_ROWS:
        raise InputError(f"There are {row_count:,} rows, and the limit is {MAX_ROWS:,}.")
    check_memory(row_count * column_count * _BYTES_PER_CELL, f"{row_count:,} rows", "a part of the data")


def check_memory(required_bytes: int, subject: str, alternative: str) -> None:
    """Raise InputError if `required_bytes` exceeds the free memory.

    Args:
        subject: a plural noun phrase for what needs the memory.
        alternative: what the message advises using instead.
    """
    if required_bytes > _MAX_UNCHECKED_BYTES and required_bytes > (free_bytes := get_free_memory()):
        raise InputError(
            f"{subject} need about {required_bytes / 1e9:.1f} GB of memory, and {free_bytes / 1e9:.1f} GB is free. "
            f"Use {alternative}, or a machine with more memory."
        )


def get_free_memory() -> int:
    """Return the bytes that this process can still allocate, given the machine, `ulimit -v` and a cgroup's limit."""
    import psutil  # lazily, since small inputs do not need it

    process = psutil.Process()
    free_bytes = [psutil.virtual_memory().available]
    if hasattr(psutil, "RLIMIT_AS") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        free_bytes.append(limit - process.memory_info().vms)
    with contextlib.suppress(OSError, ValueError):  # no cgroup, or one without a limit
        free_bytes.append(int(Path("/sys/fs/cgroup/memory.max").read_text()) - process.memory_info().rss)
    return max(min(free_bytes), 0)
