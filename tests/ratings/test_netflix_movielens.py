"""The Netflix Prize and MovieLens formats."""

import numpy as np
import pytest

from fastrater.errors import InputError
from fastrater.ratings import read, submission
from fastrater.ratings.formats import netflix

MOVIE_TEXTS = [
    "1:\n1488844,3,2005-09-06\n6,5,2005-05-13\n",
    "2:\n",
    "10:\r\n6,4,2005-10-19\r\n2649429,1,2004-05-03\r\n",
    "17770:\n1488844,2,2005-12-26",
]
EXPECTED_ROWS = [("1488844", "1", 3), ("6", "1", 5), ("6", "10", 4), ("2649429", "10", 1), ("1488844", "17770", 2)]


@pytest.mark.parametrize("chunk_size", [1, 30, netflix.BYTES_PER_CHUNK])
def test_netflix_layouts_give_same_ratings_at_any_chunk_size(write_file, tmp_path, monkeypatch, chunk_size):
    monkeypatch.setattr(netflix, "BYTES_PER_CHUNK", chunk_size)
    for number, text in enumerate(MOVIE_TEXTS):
        write_file(text, f"training_set/mv_{number:07}.txt")
    write_file("".join(MOVIE_TEXTS[:2]), "combined/combined_data_1.txt")
    write_file("".join(MOVIE_TEXTS[2:]), "combined/combined_data_2.txt")
    for source in tmp_path, tmp_path / "training_set", tmp_path / "combined", write_file("".join(MOVIE_TEXTS)):
        assert read(source).frame().rows() == EXPECTED_ROWS


def test_probe_pairs_are_held_out(write_file, get_read_error):
    training_path = write_file("".join(MOVIE_TEXTS))
    ratings = read(training_path, probe=write_file("10:\n6\n99\n1:\n1488844\n2649429\n", "probe.txt"))
    assert ratings.probe.frame().rows() == [EXPECTED_ROWS[0], EXPECTED_ROWS[2]]
    assert ratings.frame().drop_nulls().rows() == [EXPECTED_ROWS[1], *EXPECTED_ROWS[3:]]
    assert len(ratings.store) == 3
    assert ratings.account.left_out == {"in the probe set": 2}
    assert "No pair in" in get_read_error(training_path, probe=write_file("5:\n6\n", "probe.txt"))


def test_submission_has_layout_of_qualifying_file(write_file):
    path = write_file("10:\n6,2005-12-19\n5,2005-11-08\n1:\n6,2005-12-26\n", "qualifying.txt")
    assert read(path).frame().rows() == [("6", "10"), ("5", "10"), ("6", "1")]
    assert submission(path, np.array([3.25, 4, 1 / 3])) == "10:\n3.25\n4.0\n1:\n0.3333\n"
    with pytest.raises(InputError, match="3 pairs, and there are 2 predictions"):
        submission(path, np.ones(2))


def test_invalid_netflix_line_is_quoted_in_error(write_file, get_read_error):
    assert "'264', under movie 1" in get_read_error(write_file(MOVIE_TEXTS[0] + "264"))


@pytest.mark.parametrize(
    ("header", "separator"),
    [
        ("", "\t"),
        ("", "::"),
        ("userId,movieId,rating,timestamp\n", ","),
        ("user_id:token\titem_id:token\trating:float\ttimestamp:float\n", "\t"),
    ],
)
def test_movielens_formats_are_detected(write_file, header, separator):
    ratings = read(write_file(header + "196 242 3 881250949\n186 302 3.5 891717742\n".replace(" ", separator)))
    assert ratings.frame().rows() == [("196", "242", 3), ("186", "302", 3.5)]
    assert list(ratings.facets) == ["person", "item"]
    assert len(ratings.account.ignored) == 1
