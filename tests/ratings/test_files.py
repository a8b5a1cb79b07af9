"""File formats, data frames, the selection of columns, and errors for invalid input."""

import codecs
import gzip
import io
import sys

import pandas as pd
import polars as pl
import pytest
import xlsxwriter

from fastrater.errors import InputError
from fastrater.ratings import read, read_table

PUBLIC_RATING_FILES = [
    *(f"classic/{name}.csv" for name in ("guilford", "knox_cube", "liking_for_science", "lsat6", "mirt_science")),
    *(f"raters/{name}.csv" for name in ("immer01a", "immer09_reviews", "immer11_mammograms", "insteval")),
    *(f"raters/{name}.csv" for name in ("ptam3", "sirt_ratings1", "sirt_ratings3", "tam_cqc04")),
]

CSV_VARIANTS = {
    "plain": lambda text: text,
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "byte-order mark": lambda text: codecs.BOM_UTF8 + text.encode(),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "CR doubled by Python on Windows": lambda text: text.replace("\n", "\r\r\n"),
    "no last line end": lambda text: text.rstrip(),
    "title": lambda text: 'Marks, by "rater"; 2024,,\n\nRater:,all\n' + text,
    "separator hint": lambda text: "sep=;\n" + text.replace(",", ";"),
    "empty rows": lambda text: "\n" + text.replace("\n001", "\n\n,,,\n  \n001") + ",,,\n\n",
    "capitals": lambda text: text.replace("person,item", "PERSON,Item"),
    "padding": lambda text: text.replace(",", " , "),
    "quotes after spaces": lambda text: "".join(f'"{line}"\n'.replace(",", '", "') for line in text.splitlines()),
    "empty last column": lambda text: text.replace("\n", ",\n"),
    "separator after rows only": lambda text: text.replace("\n", ",\n").replace(",\n", "\n", 1),
    "notes with line breaks": lambda text: text.replace("\n", ',"a\nb, ""c"""\n'),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_give_same_ratings(long_frame, write_file, variant):
    path = write_file(CSV_VARIANTS[variant](long_frame.write_csv()), "ratings [1].csv")
    assert read(path).frame().equals(long_frame)
    assert read(read_table(path)).frame().equals(long_frame)


@pytest.mark.parametrize("method_name", ["write_csv", "write_parquet", "write_excel"])
def test_format_is_detected_from_content(long_frame, tmp_path, monkeypatch, method_name):
    getattr(long_frame, method_name)(tmp_path / "ratings.dat")
    assert read(tmp_path / "ratings.dat").frame().equals(long_frame)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO((tmp_path / "ratings.dat").read_bytes())))
    assert read("-").frame().equals(long_frame)


@pytest.mark.parametrize("modify_part", [lambda part: part.cast({"score": pl.Float32}), lambda part: part.drop("item")])
def test_parquet_parts_with_different_schemas_raise_input_error(long_frame, tmp_path, modify_part):
    long_frame[:100].write_parquet(tmp_path / "part-0.parquet")
    modify_part(long_frame[100:]).write_parquet(tmp_path / "part-1.parquet")
    with pytest.raises(InputError, match="its parts differ in their columns"):
        read(tmp_path)


def test_directory_of_parquet_parts_is_one_table(long_frame, tmp_path):
    long_frame[:100].write_parquet(tmp_path / "part-0.parquet")
    long_frame[100:].write_parquet(tmp_path / "part-1.parquet")
    assert read(tmp_path).frame().equals(long_frame)


def test_pandas_and_polars_frames_give_same_ratings(long_frame):
    frame = pd.DataFrame(long_frame.to_dict(as_series=False)).assign(
        tags=[["a"]] * len(long_frame), day=pd.Timestamp(0)
    )
    nested = long_frame.with_columns(tags=pl.lit(["a"]))
    for source in frame, frame.set_index(["person", "item"]), nested, nested.lazy():
        assert read(source).frame().equals(long_frame)
        assert read_table(source)["tags"][0] == "['a']"


def test_columns_are_selected_by_header_and_summarized(long_frame):
    frame = long_frame.rename({"person": "Student", "rater": "marker"}).with_columns(Day=1, note=pl.lit("x"))
    ratings = read(frame, person="student", rater="marker", facet="day")
    assert list(ratings.facets) == ["person", "item", "rater", "day"]
    expected_columns = {"person": "Student", "item": "item", "rater": "marker", "day": "Day", "score": "score"}
    assert ratings.account.columns == expected_columns
    assert ratings.account.ignored == ["note"]


def test_explicit_role_overrides_default_role_of_column(long_frame):
    assert list(read(long_frame.drop("item"), item="rater").facets) == ["person", "item"]


def test_read_table_preserves_cell_text(write_file):
    table = read_table(write_file("Title\nperson,note,note,score\n007, a,b,2.50\n\n8,,,\n"))
    assert table.columns == ["person", "note", "note (3)", "score"]
    assert table.rows() == [("007", " a", "b", "2.50"), ("8", None, None, None)]


def test_line_numbers_include_blank_and_multiline_rows(write_file, get_read_error):
    assert "on line 7 of" in get_read_error(write_file('Title\n\nperson,note,score\n1,"a\nb",1\n\n2,,x\n'))


VALID_CSV = "person,item,score\n" + "a,b,1\na,c,2\n" * 100


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("", "no rows"),
        ("\n \n", "no rows"),
        ("person,score\n", "no rows"),
        ("student,score\n1,2\n", "no column 'person'"),
        ("person,mark\n1,2\n", "no 'score' column"),
        ("person,score,score\n1,2,3\n", "2 columns called 'score'"),
        (VALID_CSV.encode("utf-16"), "not UTF-8"),
        (VALID_CSV.encode("utf-16-le"), "not UTF-8"),
        ((VALID_CSV + "Zoë,b,1\n").encode("cp1252"), "Line 202 of ratings.csv is not UTF-8"),
        (VALID_CSV + "a,b", "truncated"),
        (VALID_CSV + 'a,b,"1', "Line 202 of ratings.csv has a quotation mark"),
        (VALID_CSV + 'a,5" disk,1\na,b,1\n', "Line 202 of ratings.csv has a quotation mark"),
        (VALID_CSV + "Exported on Monday\n", "ends in a note"),
        (VALID_CSV + "a,b,1,5\n", "Line 202 of ratings.csv has 4 cells"),
        ("person,score\n1,1,5\n2,2,5\n", "Line 2 of ratings.csv has 3 cells"),
        (gzip.compress(VALID_CSV.encode())[:-9], "truncated"),
        (b"PAR1 and no more", "truncated"),
        (b"PK\x03\x04 and no more", "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_invalid_file_raises_input_error(write_file, get_read_error, monkeypatch, content, expected_message):
    monkeypatch.chdir(write_file(content).parent)
    assert expected_message in get_read_error("ratings.csv")


def test_invalid_source_or_option_raises_input_error(long_frame, tmp_path, get_read_error):
    assert "No such file" in get_read_error(tmp_path / "absent.csv")
    assert "is a directory" in get_read_error(tmp_path)
    assert "not from a list" in get_read_error([1, 2])
    assert "no column 'marker'" in get_read_error(long_frame, rater="marker")
    assert "named twice" in get_read_error(long_frame, item="rater", rater="rater")
    assert "text or numbers" in get_read_error(long_frame.with_columns(person=pl.lit([1])))


@pytest.fixture
def write_workbook(long_frame, tmp_path):
    """Return a function that writes two sheets without ratings, then one sheet per (name, last row) pair."""

    def write_sheets(*sheets):
        with xlsxwriter.Workbook(tmp_path / "ratings.xlsx") as workbook:
            workbook.add_worksheet("Empty")
            workbook.add_worksheet("Notes").write_row(0, 0, ["Score", "out of 4"])
            for name, last_row in sheets:
                sheet = workbook.add_worksheet(name)
                sheet.write(1, 1, "Summer scores")
                for row_index, row in enumerate([long_frame.columns, *long_frame.rows(), (), last_row], 3):
                    sheet.write_row(row_index, 1, row)
        return tmp_path / "ratings.xlsx"

    return write_sheets


def test_sheet_with_ratings_is_detected(long_frame, write_workbook):
    ratings = read(write_workbook(("June", (7, "form", "r1", "2,5"))))
    assert ratings.frame().rows() == [*long_frame.rows(), ("7", "form", "r1", 2.5)]
    assert ratings.account.ignored == []


def test_several_matching_sheets_require_sheet_option(long_frame, write_workbook, get_read_error):
    path = write_workbook(("June", ()), ("July", (7, "form", "r1", 44)))
    assert """'June', 'July'. Choose one, as in sheet="June".""" in get_read_error(path)
    assert read(path, sheet="june").frame().equals(long_frame)
    assert "44 in row 246 of the sheet 'July'" in get_read_error(path, sheet=4)
    assert "no sheet 'May'" in get_read_error(path, sheet="May")


def test_error_location_includes_sheet_name_with_braces(write_workbook, get_read_error):
    assert "in row 246 of the sheet '{June}'" in get_read_error(write_workbook(("{June}", (7, "form", "r1", 44))))


@pytest.mark.parametrize("name", PUBLIC_RATING_FILES)
def test_public_data_sets_read_with_defaults(require_public_file, name):
    path = require_public_file(name)
    ratings = read(path)
    expected = pl.read_csv(path, infer_schema=False)
    assert ratings.frame().cast(pl.String).equals(expected.select(*ratings.facets, "score"))
    assert len(ratings.store) == len(expected)
