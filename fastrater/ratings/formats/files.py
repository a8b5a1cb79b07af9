"""Repeatable access to the bytes of a file, a pipe or standard input, with gzip decompression."""

import gzip
import io
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from fastrater.errors import InputError
from fastrater.ratings.table import translate_read_errors

_GZIP_SIGNATURE = b"\x1f\x8b"


@dataclass(frozen=True)
class InputFile:
    """An input that can be read repeatedly. A regular file stays on disk; a pipe or a gzip file is held in memory."""

    name: str  # as messages show it
    content: Path | bytes

    @classmethod
    def from_path(cls, path: str | Path) -> InputFile:
        """Open `path`, or standard input for "-". Raise InputError if it is unreadable or empty."""
        is_standard_input = str(path) == "-"
        name = "standard input" if is_standard_input else str(path)
        with translate_read_errors(name, EOFError, zlib.error):
            if is_standard_input:
                file = cls(name, sys.stdin.buffer.read())
            else:
                path = Path(path).expanduser().absolute()
                file = cls(name, path if path.is_file() else path.read_bytes())
            if file.read_head(len(_GZIP_SIGNATURE)) == _GZIP_SIGNATURE:
                with file.open() as stream:
                    file = cls(name, gzip.decompress(stream.read()))
            if not file.read_head(1):
                raise InputError(f"There are no rows in {name}: it is empty.")
        return file

    def open(self) -> BinaryIO:
        """Return a new binary stream at the start of the content."""
        return io.BytesIO(self.content) if isinstance(self.content, bytes) else self.content.open("rb")

    def read_head(self, byte_count: int) -> bytes:
        """Return up to `byte_count` bytes from the start."""
        with self.open() as stream:
            return stream.read(byte_count)

    def read_tail(self, byte_count: int) -> bytes:
        """Return up to `byte_count` bytes from the end."""
        with self.open() as stream:
            size = stream.seek(0, io.SEEK_END)
            stream.seek(max(size - byte_count, 0))
            return stream.read()
