"""Targets in the benchmarks' result tables, and the markers through which jobs write them."""

import math

import pytest

from bench.jobs import JOBS
from bench.jobs.analysis import COVERAGE_TARGET_PERCENT
from bench.tables import BENCHMARKS_PAGE, check_target


@pytest.mark.parametrize(("covered_count", "expected"), [(33, "no"), (34, "yes"), (39, "yes"), (40, "no")])
def test_leaderboard_coverage_target_is_two_sided(covered_count, expected):
    assert check_target(100 * covered_count / 40, *COVERAGE_TARGET_PERCENT, "%") == ("85% to 97.5%", expected)


@pytest.mark.parametrize(
    ("value", "minimum", "maximum", "expected"),
    [
        (2, 2, None, ("at least 2x", "yes")),
        (3, None, 2, ("at most 2x", "no")),
        (math.nan, 2, None, ("at least 2x", "no")),
        (2, None, None, ("", "")),
    ],
)
def test_check_target_accepts_optional_bounds(value, minimum, maximum, expected):
    assert check_target(value, minimum, maximum, "x") == expected


def test_every_job_has_one_pair_of_markers():
    text = BENCHMARKS_PAGE.read_text(encoding="utf-8")
    for name in JOBS:
        assert text.count(f"<!-- {name} -->") == text.count(f"<!-- /{name} -->") == 1, name
