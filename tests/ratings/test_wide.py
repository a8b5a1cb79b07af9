"""Wide tables, which have one column per item or per rater."""

import polars as pl
import pytest

from fastrater.ratings import read, read_table


@pytest.mark.parametrize("facet", ["item", "rater"])
def test_wide_table_matches_long_table(long_frame, write_file, facet):
    path = write_file(long_frame.pivot(facet, values="score").write_csv())
    assert read(path, wide=facet).frame().sort(pl.all()).equals(long_frame.sort(pl.all()))


def test_wide_cells_are_row_major_and_blanks_are_counted():
    frame = pl.DataFrame({"person": [1, 2], "q2": [0.0, None], "name": ["A", "B"], "q1": [1, 0]})
    ratings = read(frame, wide="item", ignore="name")
    assert ratings.frame().rows() == [("1", "q2", 0), ("1", "q1", 1), ("2", "q2", None), ("2", "q1", 0)]
    assert ratings.account.left_out == {"no score": 1}
    assert ratings.account.ignored == ["name"]
    assert read_table(frame, wide="item", ignore="name").equals(ratings.frame().cast(pl.String))


def test_invalid_cell_error_names_line_and_column(write_file, get_read_error):
    message = get_read_error(write_file("person,q1,q2\n1,0,1\n2,1,x\n"), wide="item")
    assert "'x' on line 3" in message
    assert "column 'q2'" in message


def test_total_column_raises_input_error(get_read_error):
    items = {f"q{item}": [int(person > item) for person in range(7)] for item in range(6)}
    frame = pl.DataFrame({"person": range(7), **items, "total": range(7)})
    assert 'ignore="total"' in get_read_error(frame, wide="item")
    assert len(read(frame, wide="item", ignore="total").store) == 42
    assert len(read(frame, wide="item", scale="0-6").store) == 49


def test_wrong_wide_option_raises_input_error(long_frame, get_read_error):
    assert 'wide="item" or wide="rater"' in get_read_error(long_frame.pivot("item", values="score"))
    assert 'Omit wide="item"' in get_read_error(long_frame, wide="item")
    assert "takes item or rater" in get_read_error(long_frame, wide="person")
