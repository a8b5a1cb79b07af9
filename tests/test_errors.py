"""Messages name options and keywords as the caller types them."""

import ast
import inspect
import shlex
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest

from fastrater.errors import InputError, check_choice, check_count, format_option, use_command_line_style
from fastrater.ratings import ReadOptions, check_read_keywords, read


@pytest.mark.parametrize(
    ("arguments", "python_text", "command_line_text"),
    [
        (("item_top",), "item_top", "--item-top"),
        (("method", "jmle"), 'method="jmle"', "--method jmle"),
        (("seed", 0), "seed=0", "--seed 0"),
        (("panel", 1), "panel=1", "--panel 1"),
        (("missing", "not rated"), 'missing="not rated"', '--missing "not rated"'),
        (("include_rated", True), "include_rated=True", "--include-rated"),
    ],
)
def test_format_option_follows_style(arguments, python_text, command_line_text):
    assert format_option(*arguments) == python_text
    with use_command_line_style():
        assert format_option(*arguments) == command_line_text


@pytest.mark.parametrize("value", ["", "-9", "it's", '5" disk', "$HOME", "a\\b", "Zoë", "a; b", "--out"])
def test_formatted_value_round_trips(value):
    assert ast.literal_eval(format_option("missing", value).removeprefix("missing=")) == value
    with use_command_line_style():
        assert shlex.split(format_option("missing", value)) == ["--missing", value]


@pytest.mark.parametrize("is_command_line", [False, True])
def test_formatted_value_is_one_line(is_command_line):
    with use_command_line_style(is_command_line):
        assert format_option("missing", "a\nb\u2028c").isprintable()


def test_command_line_style_applies_to_threads_and_is_restored():
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(format_option, "seed").result() == "seed"
        with pytest.raises(InputError, match=r"^--items-each must be"), use_command_line_style():
            executor.submit(check_count, "items_each", 0, 1, 5).result()
    assert format_option("seed") == "seed"


def test_check_choice_formats_keyword_but_not_phrase():
    with use_command_line_style():
        with pytest.raises(InputError, match=r"^--method cannot be 'x'"):
            check_choice("method", "x", ["em"])
        with pytest.raises(InputError, match=r"^The table cannot be 'x'"):
            check_choice("The table", "x", ["person"])


def test_read_error_names_command_line_option_and_preserves_user_text():
    frame = pl.DataFrame({"person": [1, 2], "score": ["1", "--scale"]})
    with pytest.raises(InputError, match=r"""'--scale' .* missing="--scale"\."""):
        read(frame)
    with pytest.raises(InputError, match=r"'--scale' .* --missing --scale\."), use_command_line_style():
        read(frame)


@pytest.mark.parametrize(
    ("keyword", "suggestion"), [("methd", ". Did you mean 'method'?"), ("ratr", ". Did you mean 'rater'?"), ("zzz", "")]
)
def test_misspelt_keyword_names_called_function(keyword, suggestion):
    def fit(data, *, method=None, **read_options):
        check_read_keywords(fit, read_options)

    fit(None, rater="marker")
    with pytest.raises(TypeError) as error:
        fit(None, **{keyword: 1})
    assert str(error.value).endswith(f"fit() got an unexpected keyword argument '{keyword}'{suggestion}")


def test_read_options_match_signature_of_read():
    assert ReadOptions.__optional_keys__ == inspect.signature(read).parameters.keys() - {"source", "scored"}
