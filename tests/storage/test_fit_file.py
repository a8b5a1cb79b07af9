"""fit.h5, and its output directory."""

import pickle
import shutil
from collections import namedtuple
from pathlib import Path

import h5py
import numpy as np
import pytest
from polars.testing import assert_frame_equal

import fastrater as fr
from commands import run_command
from fastrater.fitting.output import lock_output_directory

pytestmark = pytest.mark.usefixtures("working_directory")


def read_directory_contents(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


@pytest.mark.parametrize(("model", "method"), [("mfrm", "mcmc"), ("full", "mcmc"), ("uto2016", "em"), ("rasch", "em")])
def test_saved_and_pickled_fits_round_trip(model, method):
    ratings = fr.simulate(model, persons=30)
    fit = fr.fit(ratings, model, method=method, draws=20)
    fit.save("a.h5")
    fr.load("a.h5").save("a.h5")
    for restored in (fr.load("a.h5"), pickle.loads(pickle.dumps(fit))):
        assert str(restored) == str(fit)
        for name in fit.tables:
            assert_frame_equal(restored.table(name), fit.table(name))
        np.testing.assert_array_equal(restored.predict(ratings), fit.predict(ratings))
        if method == "mcmc":
            np.testing.assert_array_equal(restored.draws("rater"), fit.draws("rater"))


def test_arviz_summary_matches_tables(ratings_path):
    import arviz

    fit = fr.fit(ratings_path, "uto2016", out="out")
    summary = arviz.summary(arviz.from_netcdf("out/fit.h5"), var_names=["rater", "item_thresholds"], round_to="none")
    raters = summary.loc[[f"rater[{id_}]" for id_ in fit.table("rater")["id"]]]
    for arviz_column, column in {"mean": "measure", "sd": "se", "ess_bulk": "ess", "r_hat": "rhat"}.items():
        np.testing.assert_allclose(raters[arviz_column], fit.table("rater")[column], rtol=1e-4, atol=1e-5)
    assert "item_thresholds[3, 5]" in summary.index


def test_failed_run_preserves_earlier_result(capsys, ratings_path, monkeypatch):
    assert run_command(capsys, "fit", ratings_path, "--out", "out")[0] == 0
    before = read_directory_contents("out")
    assert run_command(capsys, "fit", ratings_path, "--out", "out", "--model", "rasch")[0] == 2
    assert run_command(capsys, "fit", ratings_path, "--out", "out", "--draws", 10)[0] == 3
    assert not fr.load("out/unconverged").converged

    with lock_output_directory(Path("out")):
        code, _, stderr = run_command(capsys, "fit", ratings_path, "--out", "out")
    assert (code, "Another run" in stderr) == (2, True)

    with monkeypatch.context() as patched:
        patched.setattr(shutil, "disk_usage", lambda _: namedtuple("usage", "free")(1000))
        code, _, stderr = run_command(capsys, "fit", ratings_path, "--out", "out")
    assert (code, "MB free" in stderr) == (2, True)

    def raise_disk_full(*_):
        raise OSError(28, "")

    monkeypatch.setattr("fastrater.fitting.output.write_csv", raise_disk_full)
    code, _, stderr = run_command(capsys, "fit", ratings_path, "--out", "out", "--method", "em")
    assert (code, "No space left" in stderr) == (2, True)
    assert read_directory_contents("out") == before


def test_new_result_replaces_only_earlier_result_files(ratings_path):
    fr.fit(ratings_path, "full", method="em", out="out")
    Path("out/notes.csv").write_text("user content")
    fit = fr.fit(ratings_path, "andrich", out="out")
    assert set(read_directory_contents("out")) - {".lock"} == {
        "fit.h5",
        "notes.csv",
        *(f"{name}.csv" for name in fit.tables),
    }
    Path("out/rater.csv").write_text("user content")
    with pytest.raises(fr.InputError, match="would be lost"):
        fr.fit(ratings_path, out="out")
    assert Path("out/rater.csv").read_text() == "user content"


def test_outputs_never_overwrite_inputs(capsys, ratings_path):
    fr.fit(ratings_path, method="em", out="out")
    before = ratings_path.read_bytes(), read_directory_contents("out")
    for target in (ratings_path, "out/fit.h5"):
        assert run_command(capsys, "predict", "out", ratings_path, "--out", target)[0] == 2
    assert run_command(capsys, "fit", ratings_path, "--out", ratings_path)[0] == 2
    assert (ratings_path.read_bytes(), read_directory_contents("out")) == before


def test_corrupt_or_newer_file_raises_input_error(ratings_path):
    fr.fit(ratings_path, draws=10).save("good.h5")
    valid_content = Path("good.h5").read_bytes()
    for content in (b"", b"person,score\n", valid_content[: len(valid_content) // 2]):
        Path("bad.h5").write_bytes(content)
        with pytest.raises(fr.InputError, match="damaged"):
            fr.load("bad.h5")
    for name in ("arrays/estimate_rater", "arrays/ids_0"):
        Path("bad.h5").write_bytes(valid_content)
        with h5py.File("bad.h5", "r+") as file:
            file[name][2] += 1
        with pytest.raises(fr.InputError, match="damaged"):
            fr.load("bad.h5")
    with h5py.File("good.h5", "r+") as file:
        file.attrs["fastrater_format"] = 2
    with pytest.raises(fr.InputError, match="Upgrade"):
        fr.load("good.h5")


def test_draws_of_replaced_file_raise_input_error(ratings_path):
    first = fr.fit(ratings_path, out="out")
    fr.fit(ratings_path, out="out", seed=1)
    with pytest.raises(fr.InputError, match="replaced"):
        first.draws("rater")
