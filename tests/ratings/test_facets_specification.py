"""Reading and fitting Facets specification files."""

import re

import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastrater as fr

HEADER = """Title = Essays, 2nd try ; a comment
Facets = 3
Positive = 1
Noncenter = 1
Models = ?,?,?,R3
Labels =
1, Examinees
1-30
*
2, Judges
1 = Ann
2 = "Bo, Jr"
3 = Zoë
4 = Di
*
3, Criteria
1-4
*
Data =
"""
RATERS = ["Ann", "Bo, Jr", "Zoë", "Di"]


@pytest.fixture(scope="module")
def frame(simulate_ratings):
    return simulate_ratings(persons=30, seed=2)[0].with_columns(pl.exclude("score") + 1)


@pytest.fixture(scope="module")
def named_frame(frame):
    return frame.with_columns(pl.col("rater").replace_strict(dict(enumerate(RATERS, 1))))


def format_data_lines(frame, template="{person},{rater},1-4,{scores}"):
    cells = frame.group_by("person", "rater", maintain_order=True).agg(scores=pl.col("score").cast(str).str.join(","))
    return "".join(template.format(**cell) + "\n" for cell in cells.iter_rows(named=True))


@pytest.fixture
def write_specification(frame, tmp_path):
    def write(*changes, data=None, encoding="utf-8"):
        text = HEADER + (format_data_lines(frame) if data is None else data)
        for old, new in zip(changes[::2], changes[1::2], strict=True):
            assert old in text
            text = text.replace(old, new)
        (tmp_path / "spec.txt").write_bytes(text.encode(encoding))
        return tmp_path / "spec.txt"

    return write


def assert_same_measures(actual, expected, names=("person", "item", "rater", "thresholds")):
    for name in names:
        assert actual.table(name)["id"].equals(expected.table(name)["id"])
        assert_allclose(actual.table(name)["measure", "se"], expected.table(name)["measure", "se"], atol=1e-4)


def test_syntax_variants_give_identical_ratings(write_specification, frame, named_frame, tmp_path):
    (tmp_path / "data.txt").write_text(format_data_lines(frame))
    (tmp_path / "more.txt").write_text("3, Criteria\n1-4\n*\n")
    one_rating_per_line = "".join(f"{p} {r}  {i} {x}\n" for p, i, r, x in frame.iter_rows())
    variants = [
        lambda: write_specification(),
        lambda: write_specification("\n", "\r\n", encoding="cp1252"),
        lambda: write_specification(encoding="utf-16"),
        lambda: write_specification(
            "Facets = 3", "FAC\t3\nFaire Score=Zero", "Models = ?,?,?,R3", "model=\n?B, ?B, ?, R3\n*"
        ),
        lambda: write_specification(data=one_rating_per_line),
        lambda: write_specification(
            "Data =", "Dvalues = 3, 1-4\nData =", data=format_data_lines(frame, "{person},{rater},{scores}")
        ),
        lambda: write_specification(
            "Models", "Entered = 2,1,3\nModels", data=format_data_lines(frame, "{rater},{person},1-4,{scores}")
        ),
        lambda: write_specification(
            "Data =", "Data = data.txt\nUnexpected = 2", "3, Criteria\n1-4\n*", "%more.txt", data=""
        ),
        lambda: write_specification("R3", "Essay\nRating scale = Essay, R3, General\n0 = poor\n3 = good\n*"),
    ]
    expected = fr.read(named_frame)
    for write_variant in variants:
        ratings = fr.read(write_variant())
        assert ratings.store.compute_fingerprint() == expected.store.compute_fingerprint()
        assert ratings.facets["rater"].ids.equals(expected.facets["rater"].ids)


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ((), {}),
        (("?,?,?,R3", "?,#,?,R3"), {"thresholds": "rater"}),
        (("Noncenter = 1", "Noncenter = 2"), {"noncenter": "rater"}),
        (
            ("Judges", "Judges, A", "Ann", "Ann, 55", "Models", "Umean = 50, 10\nModels"),
            {"anchors": {"rater": {"Ann": 55}}, "umean": 50, "uscale": 10},
        ),
        (("Ann", "Ann, 5"), {}),  # without A it is only a starting value
        (
            ("R3", "S\nRating scale = S, R3\n0=,0,A\n1=,-1,A\n2=,0,A\n3=,1,A\n*"),
            {"anchors": {"thresholds": {1: -1, 2: 0, 3: 1}}},
        ),
    ],
)
def test_specification_matches_equivalent_keywords(write_specification, named_frame, changes, options):
    assert_same_measures(fr.fit(write_specification(*changes)), fr.fit(named_frame, method="jmle", **options))


def test_weights_of_models_elements_and_lines_multiply(write_specification, frame, named_frame):
    path = write_specification(
        "?,?,?,R3", "?,?,1,S,2\n?,?,?,S\n*\nRating scale=S,R3", "Di", "Di,,,0.5", "\n7,", "\nR3,7,"
    )
    factors = [(pl.col("item") == 1, 2), (pl.col("rater") == "Di", 0.5), (pl.col("person") == 7, 3)]
    item_weight, rater_weight, person_weight = (
        pl.when(condition).then(factor).otherwise(1.0) for condition, factor in factors
    )
    assert_same_measures(
        fr.fit(path),
        fr.fit(named_frame.with_columns(w=item_weight * rater_weight * person_weight), method="jmle", weight="w"),
    )


def test_each_model_statement_has_separate_thresholds(write_specification, named_frame):
    grouped = fr.fit(
        named_frame.with_columns(group=pl.col("item") > 2),
        method="jmle",
        facet="group",
        model=fr.Model("person - item - rater", thresholds="group"),
    )
    assert_same_measures(fr.fit(write_specification("?,?,?,R3", "\n?,?,1-2,R3\n?,?,?,R3\n*")), grouped)


def test_positive_dummy_and_ignored_facets(write_specification, named_frame):
    baseline = fr.fit(named_frame, method="jmle")
    lenient = fr.fit(write_specification("Positive = 1", "Positive = 1,2"))
    assert_allclose(lenient.table("judges")["measure"], -baseline.table("rater")["measure"], atol=1e-4)
    fit_without_raters = fr.fit(named_frame.drop("rater"), method="jmle")
    for changes in (("Judges", "Judges, D"), ("?,?,?", "?,X,?")):
        assert_same_measures(
            fr.fit(write_specification(*changes)), fit_without_raters, ("person", "item", "thresholds")
        )


def test_excluded_ratings_are_counted_by_reason(write_specification, frame):
    changes = "4 = Di", ";4 = Di", "?,?,?,R3", "\n1,?,?,M\n?,?,1-3,R3\n*"
    summary = fr.read(write_specification(*changes, data=format_data_lines(frame) + "2,1,1-3,9,.,1\n")).account
    reasons = {"with an unlisted element": 120, "made missing by M": 12, "with no model": 87}
    assert summary.left_out == reasons | {"above the scale": 1, "no score": 1}
    assert summary.used == summary.read - 221 == 262


def test_keywords_override_specification(write_specification, named_frame):
    assert_same_measures(fr.fit(write_specification(), method="em"), fr.fit(named_frame, method="em"))
    assert list(fr.read(write_specification(), rater="criteria").facets) == ["person", "rater", "judges"]


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ("Noncenter = 1", "Noncenter = 0", 4),
        ("Noncenter = 1", "Negative = 2", 4),
        ("Noncenter = 1", "Xtreme = 0.5", 4),
        ("Noncenter = 1", "Wobble = 2", 4),
        ("?,?,?,R3", "?,-?,?,R3", 5),
        ("R3", "B100", 5),
        ("R3", "S\nRating scale = S, R3\n1=,-1,A\n*", 6),
        ("R3", "S\nRating scale = S, R3\n1=a,,,2+3\n*", 7),
        ("Judges", "Judges, G", 10),
        ("Ann", "Ann,,,,2", 11),
        ("Data =", "Data = gone.txt", 19),
        ("Data =", "%spec.txt", 19),
        ("Data =", "Data =\n1,0,1,2", 20),
        ("Data =", "Data =\n1,1,1-2,0,1,2", 20),
        ("Data =", "Data =\n1,Ann,1,2", 20),
        ("Data =", "Data =\n1,1,1,2.5", 20),
    ],
)
def test_unsupported_statement_raises_input_error_with_line_number(write_specification, old, new, line):
    with pytest.raises(fr.InputError, match=f"Line {line} of"):
        fr.read(write_specification(old, new))


def test_real_file_reports_two_invalid_lines_and_fits_once_corrected(require_public_file, tmp_path):
    path = require_public_file("facets/immer06.txt")
    with pytest.raises(fr.InputError, match=r"(?s)Line 11 .*Line 16 "):
        fr.read(path)
    (tmp_path / "mended.txt").write_text(path.read_text().replace("2,1,1 ;", "1,2,3 ;").replace("?$", "?"))
    fit = fr.fit(tmp_path / "mended.txt")
    assert fit.converged and fit._state.metadata.input_summary.used == 6_250
    assert [len(fit.table(name)) for name in ("person", "item", "rater")] == [250, 5, 5]


FRAGMENTS = [
    *'?#XBRDMAK*=,;%"-+.\t\n\r 0129',
    "\n*\n",
    "99999999999999",
    "1e999",
    "Umean=",
    "Dvalues=",
    "\nRating=S,R9\n",
    "\nModels=",
]


@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.tuples(
            st.integers(0, 260), st.integers(0, 6), st.sampled_from(FRAGMENTS).map(str.encode) | st.binary(max_size=4)
        ),
        max_size=4,
    )
)
def test_mutated_specification_fits_or_raises_input_error(tmp_path, edits):
    content = (HEADER + "1,1,1-4,0,1,2,3\n2,1,1-4,3,.,1,0\nR2,2,2,1,2\n1,2,1-2,1,0\n").encode()
    for offset, removed_count, inserted in edits:
        content = content[:offset] + inserted + content[offset + removed_count :]
    (tmp_path / "spec.txt").write_bytes(content)
    try:
        ratings = fr.read(tmp_path / "spec.txt")
    except fr.InputError as error:
        assert edits, "the unmodified specification must be read"
        assert "spec.txt" in str(error)
        return
    summary = ratings.account
    assert len(ratings.store) == summary.used == summary.read - sum(summary.left_out.values())
    try:
        fit = fr.fit(ratings, method="jmle")
    except fr.InputError as error:
        assert edits, "the unmodified specification must be fitted"
        assert re.search(r"only highest|extreme|two categories", str(error))
    else:
        assert "Method" in repr(fit)
