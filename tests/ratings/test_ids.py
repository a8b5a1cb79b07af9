"""Normalisation, order and encoding of ids."""

import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrater.ratings import Ratings, read, table


def build_person_facet(values):
    return Ratings.from_arrays(person=values).facets["person"]


def test_read_preserves_id_text(write_file):
    ids = ["007", "7", "NA", "1e3", "Zoë", "7.0"]
    assert read(write_file("\n".join(["person", *ids]))).frame()["person"].to_list() == ids


@pytest.mark.parametrize(
    "values",
    [
        *(np.array([10, -3, 7, 10], dtype) for dtype in ("i1", "i2", ">i4", "i8", "f2", "f4", "f8", "U2", "S2", "O")),
        [10, -3, "7", 10.0],
        ["10.0", "-3.0", "7.0", "10.0"],
        [" 10", "-3", "7 ", "10"],
        pd.Series([10, -3, 7, 10], dtype="Int64"),
        pd.Series([10, -3, 7, 10], dtype="category"),
        pd.Series(["10", "-3", "7", "10"]),
        pl.Series([10, -3, 7, 10], dtype=pl.Int128),
        pl.Series(["10", "-3", "7", "10"], dtype=pl.Categorical),
        pl.Series(["10", "-3", "7", "10"], dtype=pl.Enum(["7", "unused", "10", "-3"])),
    ],
)
def test_integer_ids_are_independent_of_dtype(values):
    facet = build_person_facet(values)
    assert facet.ids.to_list() == ["-3", "7", "10"]
    assert facet.codes.tolist() == [2, 0, 1, 2]
    assert facet.codes.dtype == np.uint8


def test_uint64_ids_keep_all_digits():
    values = np.array([2**64 - 1, 5, 2**64 - 2], np.uint64)
    expected = [str(value) for value in sorted(values)]
    assert build_person_facet(values).ids.to_list() == expected
    assert build_person_facet(values.astype(str)).ids.to_list() == expected


def test_ids_are_in_natural_order():
    expected = ["2", "007", "7", "10", "a", "r2", "r2b", "r10"]
    assert build_person_facet(expected[::-1]).ids.to_list() == expected


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.text("00019ab-é", max_size=6), min_size=1, max_size=30))
def test_arbitrary_ids_match_reference_natural_sort(values):
    def compute_sort_key(text):
        padded = re.sub("[0-9]+", lambda digits: digits[0].zfill(20), text)
        return (0, int(text), text) if re.fullmatch("-?[0-9]+", text) else (1, padded, text)

    facet = build_person_facet(values)
    assert facet.ids.to_list() == sorted(set(values), key=compute_sort_key)
    assert facet.ids.gather(facet.codes).to_list() == values


@pytest.mark.parametrize(
    ("values", "expected_ids"),
    [
        ([2**70, 1], ["1", str(2**70)]),
        ([3, None], ["3", ""]),
        ([True, 1], ["1", "True"]),
        (["a\0b", "a"], ["a", "a\0b"]),
    ],
)
def test_ids_from_lists_with_unusual_values(values, expected_ids):
    assert build_person_facet(values).ids.to_list() == expected_ids


def test_ids_are_normalized_to_nfc():
    assert build_person_facet(["Zo\u00eb", "Zoe\u0308"]).ids.to_list() == ["Zoë"]


def test_facet_finds_indices_in_reference_ids():
    assert build_person_facet([7, 8, 10]).find_indices_in(pl.Series(["007", "10", "7"])).tolist() == [2, -1, 1]
    reference_ids = pl.int_range(50, eager=True).cast(pl.String)
    assert build_person_facet([7, 70]).find_indices_in(reference_ids).tolist() == [7, -1]
    assert build_person_facet([70]).find_indices_in(reference_ids).tolist() == [-1]


@pytest.mark.parametrize("blank", [None, np.nan, " "])
def test_blank_id_with_score_raises_input_error(blank, get_read_error):
    frame = pd.DataFrame({"person": [1, 2, 3], "marker": [7, blank, 8], "score": [0, 1, 1]})
    assert "'marker' is blank at index 1" in get_read_error(frame, rater="marker")
    assert read(frame, rater="marker", scored=False).frame()["rater"].to_list() == ["7", "", "8"]


def test_blank_id_without_score_is_accepted(write_file):
    ratings = read(write_file("person,rater,score\na,x,0\nb,,ABS\nc,x,1\n"), missing="ABS")
    assert ratings.store.count_ratings("person").tolist() == [1, 0, 1]


def test_read_is_independent_of_batch_size(long_frame, monkeypatch):
    frame = long_frame.with_columns(pl.col("person").cast(pl.Int64), pl.col("score").shift())
    unbatched = read(frame)
    monkeypatch.setattr(table, "ROWS_PER_BATCH", 50)
    assert read(frame).frame().equals(unbatched.frame())
    assert read(frame).store.compute_fingerprint() == unbatched.store.compute_fingerprint()
