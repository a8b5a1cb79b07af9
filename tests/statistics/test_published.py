"""Statistics compared with published Winsteps and Facets output. Tolerances allow for their early stopping."""

import polars as pl
import pytest
from numpy.testing import assert_allclose

import fastrater as fr


@pytest.mark.parametrize(
    ("facet", "infit_tolerance", "outfit_tolerance"), [("item", 0.012, 0.024), ("person", 0.014, 0.045)]
)
def test_liking_for_science_fit_statistics_match_winsteps(
    require_public_file, facet, infit_tolerance, outfit_tolerance
):
    """The tolerances are the differences between Winsteps' values and a fit converged by SciPy's BFGS."""
    table = fr.fit(require_public_file("classic/liking_for_science.csv"), method="jmle").table(facet)
    winsteps_table = pl.read_csv(require_public_file(f"classic/liking_for_science.winsteps_rsm_{facet}s.csv"))
    assert table.filter("extreme")["infit"].count() == 0

    actual = table.filter(~table["extreme"])
    expected = winsteps_table.filter(~table["extreme"])
    assert round((actual["infit"] - expected["Infit"]).abs().max(), 3) <= infit_tolerance
    assert round((actual["outfit"] - expected["Outfit"]).abs().max(), 3) <= outfit_tolerance
    assert_allclose(actual["infit_z"], expected["Infit_Z"], atol=0.05)
    # Item 12 has the same outfit in both, but the manual's formula gives z = -0.95 where Winsteps prints -1.03.
    mismatch_count = ((actual["outfit_z"] - expected["Outfit_Z"]).abs() > 0.05).sum()
    assert mismatch_count == (1 if facet == "item" else 0)
    if facet == "person":  # Winsteps' item correlations include the extreme person
        assert_allclose(actual["point_measure"].fill_null(0), expected["PointMeasureCorr"], atol=0.006)
        assert_allclose(actual["point_measure_expected"], expected["PointMeasureExpected"], atol=0.006)


def test_guilford_bias_matches_facets(require_public_file):
    fit = fr.fit(require_public_file("classic/guilford.csv"), method="jmle", noncenter="rater")
    cells = fit.statistics.bias("rater", "person").filter(pl.col("with_id").is_in(["4", "5"]), id="2")
    assert_allclose(cells["bias"], [0.71, -1.27], atol=0.06)
    assert_allclose(cells["bias"], [0.743, -1.302], atol=0.001)  # the values at convergence
    assert cells["se"].to_list() == pytest.approx([0.29, 0.36], abs=0.01)
