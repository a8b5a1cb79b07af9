"""Files that the released commit wrote (format 1) give the same results with the current code.

The tests use only the documented public API and h5py, so they hold across any internal renaming. Each works on a
copy of its fixture. `write_fixtures.py` describes the fixtures, which are never regenerated.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import fastrater as fr
from golden import snapshots
from golden.snapshots import FIXTURE_DIRECTORY, list_posterior_variables, read_record

FIXTURE_NAMES = sorted(path.parent.name for path in FIXTURE_DIRECTORY.glob("*/fit.h5"))
STOPPED_NAMES = [name for name in FIXTURE_NAMES if name.startswith("stopped")]
FINISHED_NAMES = [name for name in FIXTURE_NAMES if name not in STOPPED_NAMES]
NAMES_WITH_RATINGS = [name for name in FINISHED_NAMES if not name.startswith("sharded")]
NAMES_WITH_DRAWS = [name for name in FINISHED_NAMES if "mcmc" in name]

METHODS = ("mcmc", "em", "jmle")
# These differ only in their declaration. Every other model in the catalogue is a family of its own.
COMMON_FORM_MODELS = {
    *("rasch", "andrich", "grouped", "pcm", "person-style", "steps-success", "steps-failure", "gpcm", "grm"),
    *("mfrm", "patz1999", "ueno2008", "uto2016", "gmfrm", "full", "custom", "specification"),
}

# Estimates are read from the file, and expected.json has 7 significant digits.
STORED_TOLERANCE = {"rtol": 2e-6, "atol": 1e-6}
ESTIMATE_COLUMNS = ("measure", "se", "lower", "upper", "rhat", "ess", "slope", "slope_se")
# float32 kernels round differently with another SIMD width, or without fused multiply-add.
COMPUTED_TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture
def expected(name, tmp_path, monkeypatch):
    """The released commit's outputs for fixture `name`. The working directory is a copy of that fixture."""
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY / name, tmp_path / name))
    return json.loads(Path("expected.json").read_text(encoding="utf-8"))


def assert_tables_close(actual_tables, expected_tables, stored_columns=()):
    """Compare serialized tables: float columns within a tolerance; names, order, dtypes and other values exactly."""
    assert list(actual_tables) == list(expected_tables)
    for table_name, expected_table in expected_tables.items():
        assert list(actual_tables[table_name]) == list(expected_table), table_name
        for column_name, expected_column in expected_table.items():
            actual_column = actual_tables[table_name][column_name]
            label = f"{table_name}.{column_name}"
            if not expected_column["dtype"].startswith("Float"):
                assert actual_column == expected_column, label
                continue
            actual_values = actual_column["values"]
            expected_values = expected_column["values"]
            assert actual_column["dtype"] == expected_column["dtype"], label
            assert [value is None for value in actual_values] == [value is None for value in expected_values], label
            tolerance = STORED_TOLERANCE if column_name in stored_columns else COMPUTED_TOLERANCE
            np.testing.assert_allclose(
                np.array(actual_values, float), np.array(expected_values, float), **tolerance, err_msg=label
            )


def assert_record_preserved(actual, original, path="record"):
    """Require every key of `original`, at any depth, with the same value. `actual` may have further keys."""
    if isinstance(original, dict):
        for key, value in original.items():
            assert key in actual, f"{path}.{key}"
            assert_record_preserved(actual[key], value, f"{path}.{key}")
    elif isinstance(original, list):
        assert len(actual) == len(original), path
        for index, value in enumerate(original):
            assert_record_preserved(actual[index], value, f"{path}[{index}]")
    else:
        assert actual == original, path


def read_datasets(path):
    """Return every dataset by its HDF5 path, with the committed one of the two checkpoint slots only."""
    with h5py.File(path, "r") as file:
        datasets = {f"{group}/{name}": dataset[:] for group in file for name, dataset in file[group].items()}
        if "checkpoint" in file:
            slot = datasets.pop("checkpoint/commits")[0] % 2
            states = [datasets.pop(f"checkpoint/states_{index}") for index in range(2)]
            datasets["checkpoint/states"] = states[slot]
            datasets["checkpoint/sweeps"] = datasets["checkpoint/sweeps"][slot]
            datasets["checkpoint/thin"] = file["checkpoint"].attrs["thin"]
    return datasets


def read_axis_names(path):
    """Return the dimension scales of each posterior variable, which ArviZ takes as its dimensions."""
    with h5py.File(path, "r") as file:
        return {
            name: [axis[0].name for axis in file["posterior"][name].dims] for name in list_posterior_variables(path)
        }


def get_family(model_name):
    return "mfrm" if model_name in COMMON_FORM_MODELS else model_name


def list_families_and_methods(fixture_names):
    records = [read_record(FIXTURE_DIRECTORY / name / "fit.h5") for name in fixture_names]
    return {(get_family(record["model"]["name"]), record["settings"]["method"]) for record in records}


@pytest.mark.parametrize("name", FINISHED_NAMES)
def test_tables_match_release(expected):
    fit = fr.load("fit.h5")
    assert_tables_close(snapshots.compute_tables(fit), expected["tables"], ESTIMATE_COLUMNS)
    assert snapshots.serialize_table(fit.bridges()) == expected["bridges"]
    for attribute, actual in snapshots.get_run_attributes(fit).items():
        assert (pytest.approx(actual, rel=1e-6) if isinstance(actual, float) else actual) == expected["run"][attribute]
    assert str(fit)


@pytest.mark.parametrize("name", FINISHED_NAMES)
def test_predict_score_and_top_match_release(name, expected):
    actual = snapshots.compute_predictions(fr.load("fit.h5"), "new.csv", has_ratings=name in NAMES_WITH_RATINGS)
    assert_tables_close(actual, expected["predictions"])
    assert set(actual["predictions"]["unseen"]["values"]) == {False, True}


@pytest.mark.parametrize("name", NAMES_WITH_RATINGS)
def test_statistics_match_release(expected):
    actual = snapshots.compute_statistics(fr.load("fit.h5"), read_record("fit.h5")["facets"])
    assert_tables_close(actual, expected["statistics"])


@pytest.mark.parametrize("name", NAMES_WITH_DRAWS)
def test_draws_match_release(expected):
    assert "person" in expected["draws"]
    assert snapshots.compute_draw_digests(fr.load("fit.h5"), expected["draws"]) == expected["draws"]


@pytest.mark.parametrize("name", NAMES_WITH_RATINGS)
@pytest.mark.usefixtures("expected")
def test_report_needs_only_fit_file():
    for path in Path().glob("ratings.*"):
        path.unlink()
    page = fr.report("fit.h5", "report.html").read_text(encoding="utf-8")
    assert "<table" in page
    assert re.search("<svg|<img", page)


@pytest.mark.parametrize("name", FINISHED_NAMES)
@pytest.mark.usefixtures("expected")
def test_save_preserves_record_and_arrays():
    fr.load("fit.h5").save("saved.h5")
    assert_record_preserved(read_record("saved.h5"), read_record("fit.h5"))
    saved_datasets = read_datasets("saved.h5")
    for path, original in read_datasets("fit.h5").items():
        np.testing.assert_array_equal(saved_datasets[path], original, err_msg=path, strict=True)
    assert read_axis_names("saved.h5") == read_axis_names("fit.h5")
    with h5py.File("saved.h5", "r") as file:
        assert file.attrs["fastrater_format"] == 1
    assert fr.load("saved.h5").tables == fr.load("fit.h5").tables


@pytest.mark.parametrize("name", STOPPED_NAMES)
def test_resume_finishes_and_keeps_stored_draws(expected):
    """Rounding differences grow along a chain, so the estimates are compared within Monte Carlo error."""
    with pytest.raises(fr.InputError, match="resume"):
        fr.load("fit.h5")
    stopped_record = read_record("fit.h5")
    stopped_datasets = read_datasets("fit.h5")
    stored_draw_count = expected["stored_draw_count"]

    fr.resume("fit.h5")

    fit = fr.load("fit.h5")
    assert fit.sweeps == expected["run"]["sweeps"]
    assert_record_preserved(read_record("fit.h5"), stopped_record)
    for variable, digest in expected["draws"].items():
        draws = fit.draws(variable)
        assert list(draws.shape) == digest["shape"], variable
        stored_draws = stopped_datasets[f"posterior/{variable}"][:, :stored_draw_count]
        np.testing.assert_array_equal(draws[:, :stored_draw_count], stored_draws, err_msg=variable)
    assert {name: fit.table(name).columns for name in fit.tables} == {
        name: list(table) for name, table in expected["tables"].items()
    }
    for facet in stopped_record["facets"]:
        expected_table = expected["tables"][facet]
        difference = fit.table(facet)["measure"].to_numpy() - expected_table["measure"]["values"]
        assert np.linalg.norm(difference) <= np.linalg.norm(expected_table["se"]["values"]), facet


@pytest.mark.parametrize("name", [name for name in STOPPED_NAMES if not name.endswith("in-warmup")])
def test_first_resumed_draw_matches_release(expected):
    """A misread checkpoint changes the first new draw. So does a deliberate change of the sampler's moves."""
    first_draw = fr.resume("fit.h5").draws("person")[:, expected["stored_draw_count"]]
    np.testing.assert_allclose(first_draw, expected["next_person_draw"], rtol=0, atol=0.01)


def test_every_family_and_method_has_fixture():
    """A pair of family and method has a finished fixture, or else `fit` rejects it."""
    listing = subprocess.run([sys.executable, "-m", "fastrater", "models"], capture_output=True, text=True, check=True)
    families = {get_family(name) for name in re.findall(r"^\S+", listing.stdout, re.MULTILINE)}
    covered = list_families_and_methods(FINISHED_NAMES)
    assert families == {family for family, _ in covered}
    ratings = fr.read(FIXTURE_DIRECTORY / "hrm-em" / "ratings.csv")
    for family, method in {(family, method) for family in families for method in METHODS} - covered:
        with pytest.raises(fr.InputError, match=f"{method}|--method"):
            fr.fit(ratings, family, method=method)


def test_every_sampler_has_stopped_fixture():
    samplers = {pair for pair in list_families_and_methods(FINISHED_NAMES) if pair[1] == "mcmc"}
    assert list_families_and_methods(STOPPED_NAMES) == samplers


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_record_has_no_absolute_path_or_address(name):
    record = json.dumps(read_record(FIXTURE_DIRECTORY / name / "fit.h5"))
    assert not re.search(r"/\w+/|://|\d+\.\d+\.\d+\.\d+", record)


def test_prerelease_file_loads_with_same_predictions(tmp_path):
    """The file predates the release. The expected predictions are those of the commit that wrote it."""
    fit = fr.load(shutil.copy(FIXTURE_DIRECTORY / "prerelease.h5", tmp_path))
    assert fit.table("rater")["id"].to_list() == ["1", "2", "3"]
    np.testing.assert_allclose(fit.draws("rater").mean(axis=(0, 1)), fit.table("rater")["measure"], atol=1e-5)
    assert all(len(fit.table(name)) for name in fit.tables)
    new_ratings = fr.Ratings.from_arrays(person=[1, 2, 99], item=[1, 2, 1], rater=[1, 3, 2])
    np.testing.assert_allclose(fit.predict(new_ratings), [2.36881, 2.29953, 2.38403], atol=1e-4)
