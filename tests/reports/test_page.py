"""Test report.html, its figures and its workbook."""

import shutil
import subprocess
import sys
import zipfile

import numpy as np
import polars as pl
import pytest

import fastrater as fr
from fastrater.model.catalog import CATALOG
from statistics_reference import simulate_double_ratings

pytestmark = pytest.mark.filterwarnings("error")


def run_command(*arguments):
    return subprocess.run([sys.executable, "-m", "fastrater", *map(str, arguments)], capture_output=True, text=True)


def render_report(fit, directory):
    return fr.report(fit, directory / "report.html").read_text("utf-8")


def test_report_command_needs_only_fit_file(tmp_path):
    input_path = tmp_path / "ratings.csv"
    isolated_directory = tmp_path / "isolated"
    simulate_double_ratings(600, 12, seed=0).write_csv(input_path)
    fr.fit(input_path, draws=40, warmup=40, out=tmp_path / "fit")
    isolated_directory.mkdir()
    shutil.move(tmp_path / "fit" / "fit.h5", isolated_directory)
    input_path.unlink()

    process = run_command("report", isolated_directory / "fit.h5", "--cut", 3)
    page = (isolated_directory / "report.html").read_text("utf-8")
    assert process.returncode == 0
    assert "report.html" in process.stdout
    for phrase in ["did not converge", "Do not use these", "Who passes at 3?", "figure-convergence", "(seed 0)"]:
        assert phrase in page
    assert str(tmp_path) not in page

    process = run_command("report", isolated_directory, "--bias", "rater")
    assert process.returncode == 2
    assert process.stderr.count("\n") == 1
    assert "--bias" in process.stderr
    assert (isolated_directory / "report.html").read_text("utf-8") == page


@pytest.mark.parametrize("model", CATALOG)
def test_every_model_has_tables_and_report(model, tmp_path):
    frame = fr.simulate(persons=40, items=4, raters=3, categories=CATALOG[model].categories or 4).frame()
    additional_facets = ["group"] if model == "grouped" else []
    fit = fr.fit(frame.with_columns(group=pl.col("item") < "3"), model, method="em", facet=additional_facets)
    assert all(len(fit.table(name)) for name in fit.tables if name != "population")
    assert "figure-wright" in render_report(fit, tmp_path)
    assert 0.3 < fit.table("person")["infit"].mean() < 1.3
    assert np.corrcoef(fit.table("person").select("fair_average", "observed_average").to_numpy().T)[0, 1] > 0.9


@pytest.mark.parametrize(
    ("columns", "method"),
    [
        ({"person": [1, 2], "score": [0, 1]}, "em"),
        ({"person": [1, 1, 1, 1], "item": [1, 2, 3, 3], "rater": [1, 1, 1, 1], "score": [1, 2, 3, 1]}, "jmle"),
        ({"person": [1, 1, 2, 2, 3], "rater": [1, 2, 1, 2, 3], "score": [1, 2, 5, 1, None], "scale": "1-6"}, "em"),
        ({"person": np.arange(400) // 4, "item": np.arange(400) % 4, "score": np.arange(400) % 101}, "em"),
    ],
)
def test_report_has_no_nan_for_degenerate_designs(columns, method, tmp_path):
    page = render_report(fr.fit(fr.Ratings.from_arrays(**columns), method=method), tmp_path)
    assert ">nan<" not in page
    assert " nan " not in page
    assert "We analysed" in page


def test_unlinked_subsets_are_first_finding(tmp_path):
    first_subset = simulate_double_ratings(100, 4, seed=0)
    second_subset = first_subset.with_columns(pl.col("person") + 100, rater="b" + pl.col("rater"))
    page = render_report(fr.fit(pl.concat([first_subset, second_subset]), method="em"), tmp_path)
    assert page.index("Do not use these") < page.index("cannot be compared") < page.index("converged")


def test_report_of_100_000_persons_and_1_000_raters_is_under_5_mb(tmp_path):
    report_path = fr.report(fr.fit(simulate_double_ratings(100_000, 1000, seed=0), cut=3), tmp_path / "report.html")
    assert report_path.stat().st_size < 5e6
    flag_table = report_path.read_text("utf-8").partition('id="attention"')[2].partition("</table>")[0]
    for effect in ("harsh", "erratic", "central", "biased"):  # each of these raters is named after its effect
        reason_cell = flag_table.partition(f'<tr><td class="text">{effect}</td>')[2].partition("</td>")[0]
        assert effect in reason_cell


def test_figures_escape_ids_and_save_as_pdf(tmp_path):
    frame = simulate_double_ratings(50, 5, seed=0).with_columns(rater="$\\x{" + pl.col("rater") + "$ 評価者\x01")
    figures = fr.figures(fr.fit(frame, method="em"))
    expected_names = ["raters", "leaderboard", "wright", "categories", "expected", "intervals", "bias-rater-item"]
    assert list(figures) == expected_names
    assert "$\\\\x{" in figures["wright"]._repr_svg_()
    figures["intervals"].savefig(tmp_path / "intervals.pdf")
    assert (tmp_path / "intervals.pdf").read_bytes().startswith(b"%PDF")


def test_workbook_stores_ids_as_text(tmp_path):
    ids = ["004512", "=1+1", "{=1}", "1e3", "http://a.example"]
    frame = simulate_double_ratings(5, 3, seed=0, has_aberrant_raters=False)
    fit = fr.fit(frame.with_columns(person=pl.Series(ids).gather(frame["person"])), method="em")
    workbook_path = fr.report(fit, tmp_path / "report.html", workbook=True).with_suffix(".xlsx")
    persons = pl.read_excel(workbook_path, sheet_name="person")
    assert persons.select("id", "measure").equals(fit.table("person").select("id", "measure"))
    with zipfile.ZipFile(workbook_path) as archive:  # <f> is a formula
        assert not any(b"<f" in archive.read(name) for name in archive.namelist() if "worksheets/" in name)


def test_report_requires_html_path_and_defaults_to_output_directory(tmp_path):
    fit = fr.fit(simulate_double_ratings(20, 3, seed=0, has_aberrant_raters=False), method="em", out=tmp_path)
    with pytest.raises(fr.InputError, match=r"\.html"):
        fr.report(fit, tmp_path / "fit.h5")
    assert fr.report(fit) == tmp_path / "report.html"


@pytest.mark.parametrize("model", ["mfrm", "boltzmann"])
def test_trace_plot_shows_each_chain_of_minimum_ess_element(model):
    fit = fr.fit(fr.simulate(persons=60, items=12), model, method="mcmc", chains=2, warmup=10, draws=20)
    trace_panels = fr.figures(fit)["convergence"].axes[2:]
    assert trace_panels
    estimates = fit._state.result.estimates
    for axes in trace_panels:
        assert len(axes.lines) == 2
        name = axes.get_title().split()[0].rstrip(":")
        min_ess_index = np.nanargmin(estimates[name][..., -1])
        assert (axes.lines[0].get_ydata() == fit.draws(name).reshape(2, 20, -1)[0, :, min_ess_index]).all()
