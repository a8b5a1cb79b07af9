"""The Netflix Prize files: a line `MovieID:`, then one line per customer. Customers are persons, and movies items."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from fastrater.errors import InputError
from fastrater.parallel import map_threads
from fastrater.ratings.blocks import split_range
from fastrater.ratings.formats.files import InputFile
from fastrater.ratings.table import SourceTable
from fastrater.ratings.text import quote_value

BYTES_PER_CHUNK = 1 << 22  # small enough that the allocator reuses one chunk's memory for the next

_MAX_TASK_COUNT = 64
_SIGNATURE_BYTE_COUNT = 1 << 12
_SIGNATURE_PATTERN = re.compile(rb"[0-9]+:\r?\n(?:[0-9]+:\r?\n)*(?:[0-9]+(?P<score>,[0-9]+(?:,|\s|$))?)")
_TRAINING_FILE_GLOBS = ("mv_*.txt", "training_set/mv_*.txt", "combined_data_*.txt")


def is_netflix(file: InputFile) -> bool:
    """Return whether `file` starts with a movie's line and a customer's line."""
    return _match_signature(file) is not None


def find_training_files(directory: Path) -> list[InputFile]:
    """Return the training files in `directory`, sorted by name, or an empty list."""
    for pattern in _TRAINING_FILE_GLOBS:
        if paths := sorted(directory.glob(pattern)):
            return [InputFile(str(path), path) for path in paths]
    return []


def read_netflix(source_name: str, files: Sequence[InputFile]) -> SourceTable:
    """Parse `files` in parallel into the columns person, item and score. probe.txt and qualifying.txt have no score."""
    signature = _match_signature(files[0])
    has_scores = signature is None or signature["score"] is not None

    def parse_files(file_range: slice) -> pl.DataFrame:
        frames = [_parse_chunk(source_name, chunk, has_scores) for chunk in _read_chunks(files[file_range])]
        return pl.concat(frames, rechunk=False)

    file_ranges = split_range(len(files), len(files) // _MAX_TASK_COUNT + 1)
    frame = pl.concat(map_threads(parse_files, file_ranges), rechunk=False)
    return SourceTable.from_frame(source_name, frame.lazy(), "in rating {}", first_row_number=1)


def submission(qualifying: str | Path, predictions: np.ndarray) -> str:
    """Return the text of a Netflix Prize submission.

    Args:
        qualifying: the path of qualifying.txt, or of another file in its format.
        predictions: the expected score of each customer's line, in the file's order, as `Fit.predict` returns them.

    Returns:
        The file's text, with each customer's line replaced by its prediction, rounded to four decimals.

    Raises:
        InputError: if the file has another format, or the number of predictions differs from its number of pairs.
    """
    file = InputFile.from_path(qualifying)
    if not is_netflix(file):
        raise InputError(f"{file.name} is not in the format of the Netflix Prize's qualifying.txt.")
    with file.open() as stream:
        lines = pl.Series(stream.read().decode(errors="replace").split())
    customer_indices = (~lines.str.ends_with(":")).arg_true()
    if len(customer_indices) != len(predictions):
        raise InputError(
            f"{file.name} has {len(customer_indices):,} pairs, and there are {len(predictions):,} predictions."
        )
    prediction_texts = pl.Series(predictions).round(4).cast(pl.String)
    return "\n".join(lines.scatter(customer_indices, prediction_texts)) + "\n"


def _match_signature(file: InputFile) -> re.Match[bytes] | None:
    return _SIGNATURE_PATTERN.match(file.read_head(_SIGNATURE_BYTE_COUNT))


def _read_chunks(files: Sequence[InputFile]) -> Iterator[bytes]:
    """Yield the files' text in chunks that each start at a movie's line. Small files are joined, large ones split."""
    buffers: list[bytes] = []
    buffered_size = 0
    for file in files:
        with file.open() as stream:
            while text := stream.read(BYTES_PER_CHUNK) + stream.readline():
                buffered_size += len(text)
                if buffered_size >= BYTES_PER_CHUNK and (colon_index := text.rfind(b":")) >= 0:
                    last_movie_start = text.rfind(b"\n", 0, colon_index) + 1
                    yield b"".join([*buffers, memoryview(text)[:last_movie_start]])
                    text = text[last_movie_start:]
                    buffers = []
                    buffered_size = len(text)
                buffers.append(text)
        buffers.append(b"\n")
    yield b"".join(buffers)


def _parse_chunk(source_name: str, chunk: bytes, has_scores: bool) -> pl.DataFrame:
    """Parse the lines as CSV, and forward-fill each movie's id into the rows of its customers."""
    schema = dict.fromkeys(["id", "score", "date"], pl.String)
    lines = pl.scan_csv(
        chunk, has_header=False, schema=schema, quote_char=None, missing_columns="insert", raise_if_empty=False
    )
    id_text = pl.col("id")
    is_movie = id_text.str.ends_with(":")
    id_number = id_text.str.strip_suffix(":").cast(pl.UInt32, strict=False)
    columns = {"person": id_number, "item": pl.when(is_movie).then(id_number)}
    is_valid = id_number.is_not_null()
    if has_scores:
        columns["score"] = pl.col("score").cast(pl.UInt8, strict=False)
        is_valid &= is_movie | columns["score"].is_not_null()

    rows = lines.filter(id_text.is_not_null()).select(**columns, invalid=pl.when(~is_valid).then(id_text)).collect()
    is_customer = rows["item"].is_null()
    rows = rows.with_columns(pl.col("item").forward_fill())
    if rows["invalid"].count():
        row = rows.drop_nulls("invalid").row(0, named=True)
        raise InputError(
            f"The line that starts {quote_value(row['invalid'])}, under movie {row['item']} in {source_name}, "
            "is not in the Netflix Prize's format. The file is damaged or truncated."
        )
    return rows.drop("invalid").filter(is_customer)
