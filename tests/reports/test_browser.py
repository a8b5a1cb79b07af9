"""Test the page in headless Chromium. An injected script sorts and filters a table, and outputs the page's state."""

import html
import json
import os
import re
import shutil
import subprocess

import polars as pl
import pytest

import fastrater as fr
from statistics_reference import simulate_double_ratings

SPECIAL_IDS = ['<img src=x onerror="window.injected=1">', "</script><script>window.injected=1</script>", "007", "a  b"]

ERROR_LISTENER_SCRIPT = """<script>
const errors = [];
addEventListener("error", event => errors.push(event.message || event.target.outerHTML), true);
addEventListener("securitypolicyviolation", event => errors.push(event.blockedURI));
</script>"""

INTERACTION_SCRIPT = """<script>
addEventListener("load", () => {
  const tables = [...document.querySelectorAll(".table")];
  const container = tables.find(node => node.textContent.includes("Measures: person"));
  container.open = true;
  const headers = [...container.querySelectorAll("th")];
  const sortIndex = headers.findIndex(header => header.textContent === "infit z");
  const readVisibleRows = rows =>
    [...rows].filter(row => row.offsetHeight).map(row => [...row.cells].map(cell => cell.innerText));
  const readColumn = index => readVisibleRows(container.querySelector("tbody").rows).map(cells => cells[index]);
  const sortAndReadColumn = () => {
    headers[sortIndex].querySelector("button").click();
    return readColumn(sortIndex);
  };
  const state = { ids: readColumn(0), ascending: sortAndReadColumn(), descending: sortAndReadColumn() };
  const searchInput = container.querySelector("input");
  searchInput.value = "007";
  searchInput.dispatchEvent(new Event("input"));
  Object.assign(state, {
    filteredIds: readColumn(0),
    errors,
    isInjected: "injected" in window,
    requests: performance.getEntriesByType("resource").map(entry => entry.name),
    imageWidths: [...document.images].map(image => image.naturalWidth),
    horizontalOverflow: document.documentElement.scrollWidth - innerWidth,
    headings: [...document.querySelectorAll("h2")].map(heading => heading.innerText),
    brokenLinkCount: [...document.links].filter(link => !document.querySelector(link.hash)).length,
    flaggedRaters: readVisibleRows(document.querySelectorAll("#attention tbody tr")),
  });
  document.body.textContent = JSON.stringify(state);
});
</script>"""


def find_chromium():
    """Return Chromium's path. If it is missing, fail in CI and skip elsewhere."""
    for name in ("chromium", "chromium-browser", "google-chrome"):
        if path := shutil.which(name):
            return path
    if os.environ.get("CI") == "true":
        pytest.fail("Chromium is not on PATH, and CI=true requires it")
    pytest.skip("Chromium is not on PATH")


@pytest.fixture(scope="module")
def page_state(tmp_path_factory):
    """Return the state that INTERACTION_SCRIPT records, for a report with SPECIAL_IDS as person and item ids."""
    chromium_path = find_chromium()
    directory = tmp_path_factory.mktemp("browser")
    frame = simulate_double_ratings(600, 12, seed=0)
    frame = frame.with_columns(
        person=frame["person"].cast(str).replace(dict(zip("0123", SPECIAL_IDS, strict=True))),
        item=pl.Series(SPECIAL_IDS).gather(frame["item"]),
    )
    report_path = fr.report(fr.fit(frame, method="em", cut=3), directory / "report.html")
    page = report_path.read_text("utf-8").replace("<title>", ERROR_LISTENER_SCRIPT + "<title>", 1)
    report_path.write_text(page + INTERACTION_SCRIPT, "utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--window-size=600,900"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={directory / 'profile'}", "--dump-dom"]
    process = subprocess.run(
        [chromium_path, *flags, report_path.as_uri()], capture_output=True, encoding="utf-8", check=True, timeout=180
    )
    return json.loads(html.unescape(re.search("<body>(.*)</body>", process.stdout, re.DOTALL)[1]))


def test_page_loads_offline_with_every_figure_and_fits_narrow_window(page_state):
    assert page_state["errors"] == []
    assert page_state["requests"] == []
    assert page_state["brokenLinkCount"] == 0
    assert len(page_state["imageWidths"]) >= 6
    assert all(page_state["imageWidths"])
    assert page_state["horizontalOverflow"] <= 0


def test_page_starts_with_findings_and_flags_simulated_rater_effects(page_state):
    assert page_state["headings"][:2] == ["Can these measures be trusted?", "Which raters need attention?"]
    reasons = {rater_id: reason for rater_id, reason, _ in page_state["flaggedRaters"]}
    for effect in ("harsh", "erratic", "central", "biased"):  # each of these raters is named after its effect
        assert effect in reasons[effect]


def test_page_displays_ids_verbatim(page_state):
    assert set(SPECIAL_IDS) <= set(page_state["ids"])
    assert not page_state["isInjected"]


def test_tables_sort_numerically_and_filter_by_text(page_state):
    ascending = [float(cell) for cell in page_state["ascending"]]
    descending = [float(cell) for cell in page_state["descending"]]
    assert len(ascending) == 600
    assert ascending == sorted(ascending) == descending[::-1]
    assert page_state["filteredIds"] == ["007"]
