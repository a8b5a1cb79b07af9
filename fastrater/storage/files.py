"""Atomic file replacement, so that a failed write leaves the previous file intact."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastrater.errors import InputError

_TEMPORARY_FILE_GLOB = "." + "[0-9a-f]" * 32 + ".tmp"


@contextmanager
def write_atomically(path: Path, required_bytes: int = 0) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` on success and deleted on failure.

    Raise InputError if the disk has fewer than `required_bytes` free, or in place of any OSError.
    """
    temporary_path = path.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        free_bytes = shutil.disk_usage(path.parent).free
        if required_bytes > free_bytes:
            raise InputError(
                f"{path} needs {required_bytes / 1e6:,.0f} MB, but its disk has {free_bytes / 1e6:,.0f} MB free."
            )
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {os.strerror(error.errno) if error.errno else error}.") from error
    finally:
        if os.path.lexists(temporary_path):
            temporary_path.unlink()


def remove_temporary_files(directory: Path) -> None:
    """Delete the files that `write_atomically` left in `directory` when its process was killed."""
    for path in directory.glob(_TEMPORARY_FILE_GLOB):
        path.unlink()
