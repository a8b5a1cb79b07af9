"""Fixtures for the tests of reading."""

import numpy as np
import polars as pl
import pytest

from fastrater.errors import InputError
from fastrater.ratings import read


@pytest.fixture
def long_frame():
    """Return 240 ratings (40 persons x 2 items x 3 raters), with scores from 1 to 4 in steps of 0.5."""
    rng = np.random.default_rng(0)
    rows = [
        (f"{person:03}", item, f"r{rater}")
        for person in range(40)
        for item in ("form", "style")
        for rater in (1, 2, 10)
    ]
    frame = pl.DataFrame(rows, schema=["person", "item", "rater"], orient="row")
    return frame.with_columns(score=rng.integers(2, 9, len(frame)) / 2)


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes text or bytes to a temporary file, and returns its path."""

    def write_content(content, name="ratings.csv"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content


@pytest.fixture
def get_read_error():
    """Return a function that reads a source for fitting, and returns the one-line message of its InputError."""

    def get_message(source, **options):
        with pytest.raises(InputError) as error:
            _ = read(source, **options).store
        assert "\n" not in str(error.value)
        return str(error.value)

    return get_message
