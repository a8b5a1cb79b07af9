"""The commands, from arguments to exit code and output files."""

import io
import os
import re
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import fastrater as fr
from commands import run_command, run_python, start_command
from fastrater.model.catalog import CATALOG
from fastrater.progress import show_progress

pytestmark = pytest.mark.usefixtures("working_directory")


def test_simulate_fit_predict_score(capsys):
    assert (
        run_command(
            capsys, "simulate", "--model", "mfrm", "--persons", 30, "--items", 3, "--raters", 4, "--out", "a.csv"
        )[0]
        == 0
    )
    code, stdout, _ = run_command(capsys, "fit", "a.csv")
    assert code == 0
    for phrase in ("360 ratings", "mfrm", "mcmc", "Converged", "Most severe", "Most lenient"):
        assert phrase in stdout
    fit = fr.load("a-fit/fit.h5")
    for name in ("person", "item", "rater"):
        saved_table = pl.read_csv(f"a-fit/{name}.csv", schema=fit.table(name).schema)
        assert saved_table.columns[:4] == ["id", "n", "measure", "se"]
        assert_frame_equal(saved_table, fit.table(name))

    Path("new.csv").write_text("note,Rater,item,person\nz,2,1,30\ny,9,3,1\nx,1,1,007\n")
    assert run_command(capsys, "predict", "a-fit/fit.h5", "new.csv", "--out", "p.csv")[0] == 0
    predicted = pl.read_csv("p.csv", schema_overrides={"person": pl.String})
    assert predicted.select("note", "person", "unseen").rows() == [
        ("z", "30", False),
        ("y", "1", True),
        ("x", "007", True),
    ]
    np.testing.assert_allclose(
        predicted.select(pl.col("^p_.*$")).to_numpy() @ np.arange(1, 6), predicted["expected"], atol=1e-5
    )
    np.testing.assert_allclose(fit.predict(fr.read("new.csv")), predicted["expected"], atol=1e-6)

    assert run_command(capsys, "score", "a-fit", "a.csv", "--out", "s.csv")[0] == 0
    np.testing.assert_allclose(pl.read_csv("s.csv")["measure"], fit.table("person")["measure"], atol=0.06)


@pytest.mark.parametrize("scores", [(0, 1, 2, 3, 4), (-2, -1, 0, 1, 2), (1, 1.5, 2, 2.5, 3), (10, 20, 30, 40, 50)])
def test_results_use_the_input_scale(ratings_path, scores):
    frame = pl.read_csv(ratings_path)
    rescaled = fr.read(frame.with_columns(score=np.array(scores)[frame["score"].to_numpy() - 1]))
    baseline = fr.fit(frame, method="em")
    fit = fr.fit(rescaled, method="em")
    np.testing.assert_array_equal(fit.table("rater")["measure"], baseline.table("rater")["measure"])
    np.testing.assert_allclose(
        fit.predict(rescaled), np.interp(baseline.predict(rescaled), range(1, 6), scores), atol=1e-4
    )
    assert fit.table("thresholds")["id"].cast(float).to_list() == list(scores[1:])


def test_column_options_and_missing_codes_apply_to_new_files(capsys, ratings_path):
    frame = pl.read_csv(ratings_path, infer_schema=False).rename(
        {"person": "student", "rater": "marker", "score": "mark"}
    )
    frame.with_columns(mark=pl.when(student="5").then(pl.lit("ABS")).otherwise("mark"), day=pl.col("item")).write_csv(
        ratings_path
    )
    options = ["--person", "student", "--rater", "marker", "--score", "mark", "--missing", "ABS", "--facet", "day"]
    code, stdout, _ = run_command(capsys, "fit", ratings_path, *options, "--method", "em")
    assert (code, "12 of 480 rows" in stdout) == (0, True)
    assert pl.read_csv("marks-fit/person.csv").filter(id=5)["n"].item() == 0
    assert len(pl.read_csv("marks-fit/day.csv")) == 3
    assert run_command(capsys, "predict", "marks-fit", ratings_path, "--out", "p.csv")[0] == 0
    assert pl.read_csv("p.csv", infer_schema=False).filter(unseen="true")["student"].to_list() == ["5"] * 12
    assert run_command(capsys, "score", "marks-fit", ratings_path, "--out", "s.csv")[0] == 0


FILE_VARIANTS = {
    "semicolons, decimal commas, BOM, CRLF": lambda text: (
        "\ufeff" + text.replace(",", ";").replace(".", ",").replace("\n", "\r\n")
    ),
    "a title and empty rows": lambda text: "Marks for June\n\n" + text.replace("\n", "\n\n", 7) + ",,,\n",
    "capitals and padding": lambda text: text.upper().replace(",", " , "),
    "tabs": lambda text: text.replace(",", "\t"),
}


@pytest.mark.parametrize("kind", FILE_VARIANTS)
def test_file_variant_gives_same_results_as_clean_file(capsys, ratings_path, kind):
    clean = pl.read_csv(ratings_path).with_columns(pl.col("score") / 2).write_csv()
    for name, text in {"clean": clean, "messy": FILE_VARIANTS[kind](clean)}.items():
        Path(f"{name}.csv").write_bytes(text.encode())
        assert run_command(capsys, "fit", f"{name}.csv", "--method", "em")[0] == 0
        assert run_command(capsys, "predict", "clean-fit", f"{name}.csv", "--out", f"{name}.parquet")[0] == 0
        assert run_command(capsys, "score", "clean-fit", f"{name}.csv", "--out", f"{name}.tsv")[0] == 0
    assert Path("messy-fit/rater.csv").read_text() == Path("clean-fit/rater.csv").read_text()
    assert pl.read_parquet("messy.parquet")["expected"].equals(pl.read_parquet("clean.parquet")["expected"])
    assert Path("messy.tsv").read_text() == Path("clean.tsv").read_text()


def test_fit_reads_wide_table_with_text_labels_from_stdin(capsys, ratings_path, monkeypatch):
    labels = ["bad", "poor", "fair", "good", "fine"]
    frame = pl.read_csv(ratings_path).with_columns(pl.col("score").replace_strict(range(1, 6), labels))
    wide = frame.pivot("item", index=["person", "rater"], values="score").write_csv()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(wide.encode())))
    assert (
        run_command(capsys, "fit", "-", "--wide", "item", "--scale", ",".join(labels), "--method", "em", "--out", "w")[
            0
        ]
        == 0
    )
    assert fr.load("w").table("rater")["measure"].equals(fr.fit(ratings_path, method="em").table("rater")["measure"])
    assert fr.load("w").table("thresholds")["id"].to_list() == labels[1:]


def test_ids_are_preserved_as_text(capsys):
    ids = ["007", "7", "NA", "1e3", "Zoë", "=1+1", "-5"]
    rows = [(id_, rater, (len(id_) + rater) % 3) for id_ in ids for rater in range(3)]
    pl.DataFrame(rows, ["person", "../rater/x", "score"], orient="row").write_csv("ids.csv")
    assert run_command(capsys, "fit", "ids.csv", "--facet", "../rater/x", "--draws", 20)[0] == 3
    assert sorted(fr.load("ids-fit").table("person")["id"]) == sorted(ids)
    saved_table = pl.read_csv("ids-fit/person.csv", infer_schema=False)["id"]
    assert sorted(saved_table) == sorted(id_.replace("=", "'=") for id_ in ids)
    assert sorted(path.name for path in Path().iterdir()) == ["ids-fit", "ids.csv"]
    assert run_command(capsys, "predict", "ids-fit", "ids.csv", "--out", "p.csv")[0] == 0
    assert not pl.read_csv("p.csv")["unseen"].any()


def test_non_ascii_ids_print_in_ascii_locale(ratings_path):
    pl.read_csv(ratings_path).with_columns(rater=pl.format("Zoë{}", "rater")).write_csv(ratings_path)
    stdout = run_python(
        "from fastrater.cli import main; main()", "fit", ratings_path, "--method", "em", PYTHONIOENCODING="ascii"
    )
    assert "Zo\\xeb" in stdout


ROWS = "".join(f"p{row // 3},r{row % 3},{1 + row % 5}\n" for row in range(90))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("person,rater,mark\n" + ROWS, [], "'score' column"),
        ("who,rater,score\n" + ROWS, [], "person"),
        ("person,rater,score\n", [], "no rows"),
        ("person,rater,score\n" + ROWS + "p1,r1,44\n", [], "line 92"),
        ("person,rater,score\n" + ROWS + "p1,r1,-9\n", [], "--missing"),
        ("person,rater,score\n" + ROWS + "p1,r1,-1\n", [], "--missing"),
        ("person,rater,score\n" + ROWS + "p1,r1,2.65\n", [], "2.65"),
        ("person,rater,score\na,b,good\nc,d,poor\n", [], "--scale"),
        ("person,rater,score\na,b,3\nc,d,3\n", [], "two categories"),
        (("person,rater,score\n" + ROWS + "Zoë,r1,1\n").encode("latin-1"), [], "UTF-8"),
        ("person,rater,score\n" + ROWS, ["--model", "mfrn"], "Choose from"),
        ("person,rater,score\n" + ROWS, ["--method", "vb"], "Choose from"),
        ("person,rater,score\n" + ROWS, ["--draws", "0"], "--draws"),
        ("person,rater,score\n" + ROWS, ["--threads", "0"], "--threads"),
        ("person,rater,score\n" + ROWS, ["--seed", "-1"], "--seed"),
        ("person,thresholds,score\n" + ROWS, ["--facet", "thresholds"], "Rename"),
        ("person,population,score\n" + ROWS, ["--facet", "population"], "Rename"),
    ],
)
def test_invalid_input_prints_one_message_and_writes_nothing(capsys, content, options, message):
    Path("bad.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    code, stdout, stderr = run_command(capsys, "fit", "bad.csv", *options)
    assert (code, stdout, stderr.count("\n")) == (2, "", 1)
    assert message in stderr
    assert os.listdir() == ["bad.csv"]  # noqa: PTH208


def test_models_command_lists_the_catalog(capsys):
    stdout = run_command(capsys, "models")[1]
    assert all(name in stdout for name in CATALOG)


def test_progress_bar_shows_only_at_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr("fastrater.progress._PROGRESS_DELAY_SECONDS", 0)
    for terminal in (False, True):
        monkeypatch.setattr(sys.stderr, "isatty", lambda terminal=terminal: terminal)
        with show_progress("Sampling", 2) as advance:
            advance(1)
        assert ("Sampling" in capsys.readouterr().err) == terminal


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is set with Linux's RLIMIT_AS")
@pytest.mark.parametrize("method", ["em", "mcmc"])
def test_fit_exceeding_memory_limit_raises_input_error(method):
    rows = np.arange(60_000)
    pl.DataFrame({"person": rows // 2, "item": rows % 2, "score": rows % 101}).write_csv("wide.csv")
    set_memory_limit = (
        "import psutil; p = psutil.Process(); p.rlimit(psutil.RLIMIT_AS, [p.memory_info().vms + 2**32] * 2)"
    )
    process = start_command("fit", "wide.csv", "--model", "person-style", "--method", method, setup=set_memory_limit)
    stderr = process.communicate()[1]
    assert process.returncode == 2
    assert re.search(r"parameters need about [\d.]+ GB of memory, and [\d.]+ GB is free", stderr)


def test_help_loads_no_heavy_library():
    code = "import sys, fastrater.cli; print(sorted({'numba', 'numpy', 'polars', 'h5py'} & set(sys.modules)))"
    assert run_python(code) == "[]"


def test_public_names_are_never_shadowed_by_modules():
    """They load lazily, so a module with a function's name would replace it once imported."""
    code = "import importlib, pkgutil, fastrater as fr\n"
    code += "for module in pkgutil.walk_packages(fr.__path__, 'fastrater.'):\n"
    code += "    module.name.endswith('__main__') or importlib.import_module(module.name)\n"
    assert run_python(code + "print([name for name in fr.__all__ if not callable(getattr(fr, name))])") == "[]"


def test_submission_is_available_without_importing_its_module():
    assert run_python("import fastrater; print(fastrater.ratings.submission.__name__)") == "submission"


def test_empty_option_equals_omitted_option(capsys, ratings_path):
    baseline = run_command(capsys, "describe", ratings_path)[:2]
    assert baseline[0] == 0
    assert run_command(capsys, "describe", ratings_path, "--item", "", "--weight", "")[:2] == baseline
