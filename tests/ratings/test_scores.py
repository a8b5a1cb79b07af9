"""Parsing of scores, scale inference and detection of outliers."""

import re

import numpy as np
import polars as pl
import pytest

from fastrater.errors import InputError
from fastrater.ratings import MISSING, Ratings, Scale, read


@pytest.fixture
def write_scores(write_file):
    """Return a function that writes each rare score once, from line 2, and then each common score 40 times."""

    def write_csv(common_scores, *rare_scores):
        scores = [*rare_scores, *list(common_scores) * 40]
        return write_file("person;score\n" + "".join(f"{person};{score}\n" for person, score in enumerate(scores)))

    return write_csv


@pytest.mark.parametrize(
    ("common_scores", "rare_scores", "scale"),
    [
        ([1, 2, 3, 4, 5], [], "1-5"),
        ([-2, -1, 0, 1, 2], [], "-2..2"),
        ([-2, 0, 2], [], "-2..2:2"),
        ([0, 25, 50, 100], [], "0-100:25"),
        (["1", "1,5", "2.0", "2", "2.5e0"], [], "1-2.5:0.5"),
        ([0.1, 0.2, 0.1 + 0.2], [], "0.1-0.3:0.1"),
        ([1, 2, 4], [], "1-4"),
        ([1, 2, 4, 5], [], "1-5"),
        ([0, 2], [1], "0-2"),
        ([0, 1, 2], [3], "0-3"),
        ([1, 2, 3, 4, 5], [7], "1-7"),
        ([1, 2, 3], [1.5, 2.5], "1-3:0.5"),
        (range(255), [], "0-254"),
        (["TRUE", "false"], [], "0-1"),
    ],
)
def test_scale_is_inferred(write_scores, common_scores, rare_scores, scale):
    ratings = read(write_scores(common_scores, *rare_scores))
    assert ratings.scale == Scale.parse(scale)
    assert str(ratings.scale) == scale
    assert len(ratings.store) == len(ratings)


@pytest.mark.parametrize(
    ("common_scores", "outlier"),
    [
        (range(4), -9),
        (range(101), -9),
        (range(1, 6), 44),
        (range(1, 6), 9),
        (range(1, 6), 999),
        (range(2), 9),
        (range(4), -1),
        (range(4), 2.5),
        (np.arange(0, 9.5, 0.5), 8.65),
    ],
)
def test_outlier_error_names_line_and_options(write_scores, get_read_error, common_scores, outlier):
    path = write_scores(common_scores, common_scores[0], outlier)
    message = get_read_error(path)
    assert f"score {outlier} on line 3 of" in message
    assert f'missing="{outlier}"' in message
    assert re.search('scale="|No scale of', message)
    assert read(path, missing=outlier).account.left_out == {f"missing code {outlier}": 1}


def test_frequent_distant_score_is_outlier(write_scores, get_read_error):
    assert "score 9 on line 5" in get_read_error(write_scores([0, 1, 2, 9]))


def test_declared_scale_keeps_outlier_and_unused_categories(write_scores, get_read_error):
    ratings = read(write_scores([0, 1], -1), scale="-1..3")
    assert ratings.store.count_ratings("category").tolist() == [1, 40, 40, 0, 0]
    assert "'-1' on line 2" in get_read_error(write_scores([0, 1], -1), scale="0-3")


def test_blanks_and_missing_codes_are_excluded_and_counted(write_scores):
    ratings = read(write_scores([1, 2], "", "NA", ".", "n/a", "ABS", "abs", "-9.0"), missing=["ABS", "-9"])
    assert ratings.account.left_out == {"no score": 4, "missing code ABS": 2, "missing code -9": 1}
    assert (ratings.account.read, ratings.account.used, len(ratings.store)) == (87, 80, 80)


def test_masked_scores_are_missing():
    score = np.ma.array([1, 7, 2], mask=[False, True, False])
    assert Ratings.from_arrays(person=[1, 2, 3], score=score).categories.tolist() == [0, MISSING, 1]


def test_text_labels_require_declared_scale(write_scores, get_read_error):
    path = write_scores(["good", "Poor", "fair"])
    assert 'scale="poor,fair,good"' in get_read_error(path)
    ratings = read(path, scale="poor, fair, good")
    assert ratings.categories[:3].tolist() == [2, 0, 1]
    assert ratings.scale == Scale((1, 2, 3), ("poor", "fair", "good"))


def test_text_among_numbers_raises_input_error(write_scores, get_read_error):
    assert "'ABS' on line 2" in get_read_error(write_scores([1, 2], "ABS"))


@pytest.mark.parametrize("row_count", [256, 900, 5_000])
def test_too_many_categories_raises_input_error(get_read_error, row_count):
    frame = pl.DataFrame({"person": range(row_count), "score": np.random.default_rng(0).random(row_count)})
    assert "up to 255 categories" in get_read_error(frame)


@pytest.mark.parametrize(
    "declaration", ["5-1", "1-5:0", "1-5:3", "1-5:1/0", "good", "a,A", "1,2,4", "3,2,1", "0-255", 5]
)
def test_malformed_scale_raises_input_error(declaration):
    with pytest.raises(InputError, match="scale"):
        Scale.parse(declaration)


@pytest.mark.parametrize("declaration", ["0..2", "0 to 2", "0-2:1", "0,1,2", [0, 1, 2], range(3), np.arange(3.0)])
def test_equivalent_scale_declarations_are_equal(declaration):
    assert Scale.parse(declaration) == Scale((0, 1, 2), ("0", "1", "2"))


@pytest.mark.parametrize(
    ("scores", "expected_message"),
    [([3], "Every score"), ([3, None, 3], "Every score"), ([None, None], "no scores"), ([1, 2, 9], "score 9")],
)
def test_fitting_errors_are_deferred_until_store_is_built(get_read_error, scores, expected_message):
    frame = pl.DataFrame({"person": range(len(scores)), "score": scores})
    assert len(read(frame)) == len(scores)
    assert expected_message in get_read_error(frame)


def test_scored_false_ignores_scores(write_scores):
    ratings = read(write_scores([1, 2], "anything"), scored=False)
    assert (len(ratings), ratings.categories, ratings.scale) == (81, None, None)
