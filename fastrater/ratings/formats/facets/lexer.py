"""The lines of a Facets specification: decoded, without comments, with included files expanded, split into fields."""

import codecs
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fastrater.errors import InputError
from fastrater.ratings.formats.files import InputFile
from fastrater.ratings.table import translate_read_errors
from fastrater.ratings.text import quote_value

INTEGER_PATTERN = r"[0-9]{1,15}"

_SIGNATURE_PATTERN = re.compile(
    r"^[ \t]*(fac[a-z -]{0,30}[=,\t][ \t]*[0-9]{1,2}[ \t]*(;|$)|(models?|labels)[ \t]*=)", re.IGNORECASE | re.MULTILINE
)
_SIGNATURE_BYTE_COUNT = 1 << 16
_MAX_INCLUDE_COUNT = 1_000

# Between quotation marks, separators are replaced by private-use characters until the line has been split.
_SEPARATORS = "=,\t;"
_PLACEHOLDERS = "\ue000\ue001\ue002\ue003"
_ESCAPE_TABLE = str.maketrans(_SEPARATORS, _PLACEHOLDERS)
_UNESCAPE_TABLE = str.maketrans(_PLACEHOLDERS, _SEPARATORS)


class Line(NamedTuple):
    """A non-empty line without its comment, and its location."""

    text: str
    number: int  # from 1
    file: InputFile

    @property
    def location(self) -> str:
        """The line's location, as a phrase for a message."""
        return f"on line {self.number} of {self.file.name}"

    def split_fields(self) -> list[str]:
        """Split the text at `=`, `,` and tabs, except between quotation marks."""
        fields = (field.strip() for part in re.split("[=,]", self.text) for field in part.strip().split("\t"))
        return [field.translate(_UNESCAPE_TABLE) for field in fields]

    def parse_float(self, field: str, default: float = math.nan, minimum: float = -math.inf) -> float:
        """Parse one of this line's fields as a finite number of at least `minimum`. An empty field gives `default`."""
        if not field:
            return default
        try:
            value = float(field)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and value >= minimum):
            bound = "" if minimum < 0 else f", at least {minimum:g}"
            raise self.make_error(f"{quote_value(field)} must be a number{bound}.")
        return value

    def make_error(self, message: str) -> InputError:
        """Return an error that quotes this line before `message`."""
        return InputError(f"Line {self.number} of {self.file.name}, {quote_value(self.text)}: {message}")

    def open_relative_file(self, name: str) -> InputFile:
        """Open the file `name`, relative to the directory of this line's file."""
        directory = self.file.content.parent if isinstance(self.file.content, Path) else Path()
        path = directory / name.replace("\\", "/")
        try:
            exists = path.is_file()
        except OSError:
            exists = False
        if not exists:
            raise self.make_error(f"there is no file {quote_value(str(path))}.")
        return InputFile.from_path(path)


def is_specification(source: object) -> bool:
    """Return whether `source` is a file with a `Facets`, `Models` or `Labels` statement near its start.

    A table is not mistaken for one, because it has no `=` in its first column.
    """
    if not isinstance(source, InputFile):
        return False
    head = re.sub("\r\n?", "\n", _decode_text(source.read_head(_SIGNATURE_BYTE_COUNT)))
    return "=" in head and _SIGNATURE_PATTERN.search(head) is not None and "\0" not in head[:100]


def read_lines(file: InputFile) -> Iterator[Line]:
    """Yield the lines of `file`, with each `%name` line replaced by the lines of the file that it names."""
    include_stack = [(file, _read_unexpanded_lines(file))]
    include_count = 0
    while include_stack:
        _, lines = include_stack[-1]
        line = next(lines, None)
        if line is None:
            include_stack.pop()
        elif not line.text.startswith("%"):
            yield line
        else:
            include_count += 1
            if include_count > _MAX_INCLUDE_COUNT:
                raise line.make_error(f"over {_MAX_INCLUDE_COUNT:,} files are included.")
            included_file = line.open_relative_file(line.text[1:].strip())
            if any(included_file == open_file for open_file, _ in include_stack):
                raise line.make_error("a file cannot include itself.")
            include_stack.append((included_file, _read_unexpanded_lines(included_file)))


def parse_range(text: str) -> range | None:
    """Parse numbers written as `23` or `23-36`. Return None for other text, and for a descending range."""
    match = re.fullmatch(rf"({INTEGER_PATTERN})(?: ?- ?({INTEGER_PATTERN}))?", text)
    if match is None:
        return None
    return range(int(match[1]), int(match[2] or match[1]) + 1) or None


def _read_unexpanded_lines(file: InputFile) -> Iterator[Line]:
    with translate_read_errors(file.name), file.open() as stream:
        content = _decode_text(stream.read())
    content = content.replace("\N{NO-BREAK SPACE}", " ").replace("\x1a", "")  # \x1a is DOS's end-of-file marker
    content = content.replace("\r\n", "\n").replace("\r", "\n")
    for line_number, text in enumerate(content.split("\n"), 1):
        if '"' in text:
            parts = text.split('"')
            quoted_parts = slice(1, len(parts) - 1, 2)
            parts[quoted_parts] = [part.translate(_ESCAPE_TABLE) for part in parts[quoted_parts]]
            text = "".join(parts)
        if text := text.partition(";")[0].strip():
            yield Line(text, line_number, file)


def _decode_text(content: bytes) -> str:
    """Decode UTF-16 or UTF-8, or else Windows-1252, which older files use because Facets runs on Windows."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", "replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.removeprefix(codecs.BOM_UTF8).decode("cp1252", "replace")
