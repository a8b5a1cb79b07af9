"""Any input gives either ratings with consistent row counts, or a one-line InputError."""

import gzip
import io

import numpy as np
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fastrater.errors import InputError
from fastrater.ratings import Ratings, Scale, read, read_table

DETERMINISTIC_SETTINGS = settings(
    max_examples=100, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)

FRAME = pl.DataFrame({"person": [1, 2, 3], "item": ["a", "b", "a"], "score": [1.0, 2.0, 1.5]})
TOKENS = [*',,,;\t\n\n\n\r" :.-012', "person", "score", "item", "NA", "é", "\0", "1e99", "::"]
CSV_LIKE_TEXT = st.lists(st.sampled_from(TOKENS), max_size=40).map("".join)


def write_to_bytes(write_frame):
    stream = io.BytesIO()
    write_frame(stream)
    return stream.getvalue()


VALID_FILES = {
    "csv": write_to_bytes(FRAME.write_csv),
    "gzip": gzip.compress(write_to_bytes(FRAME.write_csv), mtime=0),
    "parquet": write_to_bytes(FRAME.write_parquet),
    "excel": write_to_bytes(FRAME.write_excel),
    "netflix": b"1:\n5,3,2005-09-06\n6,4,2005-09-06\n2:\n5,1,2005-09-06\n",
    "movielens": b"1::2::3::881250949\n2::2::4::881250949\n",
}


def assert_reads_or_raises_input_error(path, **options):
    try:
        ratings = read(path, **options)
        assert len(read_table(path, **options)) == len(ratings) == ratings.account.read
        assert len(ratings.store) + sum(ratings.account.left_out.values()) == len(ratings)
    except InputError as error:
        assert len(str(error).splitlines()) == 1


@DETERMINISTIC_SETTINGS
@given(content=st.binary(max_size=200) | CSV_LIKE_TEXT)
def test_read_handles_arbitrary_bytes(write_file, content):
    assert_reads_or_raises_input_error(write_file(content))


@DETERMINISTIC_SETTINGS
@given(header=st.sampled_from(["person,score\n", "person;a;b\r\n", "1:\n2"]), rows=CSV_LIKE_TEXT, is_wide=st.booleans())
def test_read_handles_arbitrary_rows_after_valid_header(write_file, header, rows, is_wide):
    assert_reads_or_raises_input_error(write_file(header + rows), wide="item" if is_wide else None)


@pytest.mark.parametrize("file_format", VALID_FILES)
@DETERMINISTIC_SETTINGS
@given(
    relative_offset=st.floats(0, 1),
    deleted_count=st.sampled_from([0, 1, 4, 10**6]),
    inserted_bytes=st.binary(max_size=4),
)
def test_read_handles_corrupted_file(write_file, file_format, relative_offset, deleted_count, inserted_bytes):
    content = VALID_FILES[file_format]
    offset = int(relative_offset * len(content))
    corrupted_content = content[:offset] + inserted_bytes + content[offset + deleted_count :]
    assert_reads_or_raises_input_error(write_file(corrupted_content))


@DETERMINISTIC_SETTINGS
@given(st.lists(st.integers(-9, 12) | st.floats() | st.none(), min_size=1, max_size=50))
def test_arbitrary_scores_round_trip_or_raise_input_error(scores):
    try:
        ratings = Ratings.from_arrays(person=range(len(scores)), score=scores)
    except InputError as error:
        assert "score" in str(error)
        return
    actual = [row.get("score") for row in ratings.frame().to_dicts()]
    np.testing.assert_allclose(np.array(actual, float), np.array(scores, float), rtol=1e-9, atol=1e-4)


@DETERMINISTIC_SETTINGS
@given(st.text("0123456789-.:,/ ab", max_size=12))
def test_arbitrary_scale_is_evenly_spaced_or_raises_input_error(declaration):
    try:
        scale = Scale.parse(declaration)
    except InputError as error:
        assert "scale" in str(error)
        return
    step = scale.scores[1] - scale.scores[0]
    assert step > 0
    assert scale.scores == pytest.approx([scale.scores[0] + category * step for category in range(len(scale))])
