"""Each statistic compared with a direct implementation of its formula."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, stats

import fastrater as fr
from fastrater.model.specification import LINKS
from fastrater.statistics.bias import compute_q_values
from fastrater.statistics.categories import compute_category_thresholds
from fastrater.statistics.curves import CategoryCurves
from fastrater.statistics.dimensionality import compute_cell_residuals
from fastrater.statistics.element_fit import standardize_mean_square
from statistics_reference import compute_probabilities, compute_rating_moments

SCORES = np.arange(1, 6)
STANDARDIZED_RESIDUAL = pl.col("residual") / pl.col("variance").sqrt()


@pytest.fixture(scope="module")
def ratings():
    return fr.simulate(persons=80, items=4, raters=4, seed=1)


@pytest.fixture(scope="module", params=LINKS)
def fit(request, ratings):
    return fr.fit(ratings, method="em", link=request.param)


def compute_adjacent_thresholds(andrich_thresholds):
    curves = CategoryCurves("adjacent", np.zeros(1), np.ones(1), np.array([andrich_thresholds]))
    return compute_category_thresholds(curves, np.arange(len(andrich_thresholds) + 1))


@given(
    link=st.sampled_from(LINKS),
    location=st.floats(-30, 30),
    slope=st.floats(0.1, 4),
    thresholds=st.lists(st.floats(-5, 5, width=32), min_size=1, max_size=100),
    padding_count=st.integers(0, 2),
)
def test_category_probabilities_match_reference(link, location, slope, thresholds, padding_count):
    thresholds = np.sort(thresholds) if link == "cumulative" else np.array(thresholds)
    padded_thresholds = np.append(thresholds, [np.nan] * padding_count)[None]
    actual = CategoryCurves(link, np.array([location]), np.array([slope]), padded_thresholds).compute_probabilities()
    expected = compute_probabilities(link, slope * (location - thresholds[None]))[0]
    assert_allclose(actual[:, 0], np.append(expected, [0] * padding_count), atol=3e-4 if link == "adjacent" else 1e-5)


@pytest.mark.parametrize("facet", ["person", "item", "rater"])
def test_element_fit_statistics_match_reference(fit, ratings, facet):
    variance = pl.col("variance")
    fourth_moment = pl.col("fourth_moment")
    centered_location = pl.col("location") - pl.col("location").mean()
    centered_expected = pl.col("expected") - pl.col("expected").mean()
    expected_sum_of_squares = (centered_expected**2).sum() + variance.sum()
    expected = (
        compute_rating_moments(fit, ratings)
        .group_by(id=facet)
        .agg(
            observed_average=pl.col("score").mean(),
            infit=(pl.col("residual") ** 2).sum() / variance.sum(),
            outfit=(STANDARDIZED_RESIDUAL**2).mean(),
            point_measure=pl.corr("category", "location").fill_nan(None),
            point_measure_expected=(centered_location * centered_expected).sum()
            / ((centered_location**2).sum() * expected_sum_of_squares).sqrt(),
            infit_sd=((fourth_moment - variance**2).sum() / variance.sum() ** 2).clip(0, 2).sqrt(),
            outfit_sd=((fourth_moment / variance**2).sum() / pl.len() ** 2 - 1 / pl.len()).clip(0, 2).sqrt(),
        )
    )
    for name in ("infit", "outfit"):
        sd = pl.col(f"{name}_sd")
        expected = expected.with_columns(((pl.col(name).cbrt() - 1) * 3 / sd + sd / 3).alias(f"{name}_z")).drop(sd)
    actual = fit.table(facet).sort("id").select(expected.columns[1:])
    assert_allclose(actual, expected.sort("id").drop("id"), atol=2e-4)


def test_standardized_mean_square_matches_manual_example():
    assert standardize_mean_square(np.array(0.975), np.array(0.1)) == pytest.approx(0.03, abs=0.005)


def test_fair_averages_and_severity_points_match_reference(fit):
    thresholds = fit.table("thresholds")["measure"].to_numpy()

    def compute_expected_scores(locations):
        return compute_probabilities(fit.model.link, locations.to_numpy()[:, None] - thresholds) @ SCORES

    persons = fit.table("person")
    for measure_column, fair_column in [("measure", "fair_average"), ("lower", "fair_lower"), ("upper", "fair_upper")]:
        assert_allclose(persons[fair_column], compute_expected_scores(persons[measure_column]), atol=1e-4)

    raters = fit.table("rater")
    mean_ability = persons["measure"].mean()
    assert_allclose(raters["fair_average"], compute_expected_scores(mean_ability - raters["measure"]), atol=1e-4)
    overall_fair_average = compute_expected_scores(pl.Series([mean_ability]))
    assert_allclose(raters["severity_points"], overall_fair_average - raters["fair_average"].to_numpy(), atol=1e-4)


def test_fair_average_uses_rater_slopes_and_thresholds(ratings):
    fit = fr.fit(ratings, "gmfrm", method="em")
    raters = fit.table("rater")
    thresholds = fit.table("thresholds")["measure"].to_numpy().reshape(4, 4)
    slope = raters["slope"].to_numpy() * stats.gmean(fit.table("item")["slope"])
    location = fit.table("person")["measure"].mean() - raters["measure"].to_numpy()
    expected = compute_probabilities("adjacent", slope[:, None] * (location[:, None] - thresholds)) @ SCORES
    assert_allclose(raters["fair_average"], expected, atol=1e-4)


def test_bias_maximizes_cell_likelihood(fit, ratings):
    def compute_loss(location_offset, is_in_cell):
        probabilities = compute_rating_moments(fit, ratings, location_offset)["probabilities"].to_numpy()
        return -np.log(probabilities[is_in_cell, ratings.categories[is_in_cell]]).sum()

    bias_table = fit.statistics.bias("rater", "item")
    frame = ratings.frame()
    assert len(bias_table) == 16
    for cell in bias_table[::5].iter_rows(named=True):
        is_in_cell = ((frame["rater"] == cell["id"]) & (frame["item"] == cell["with_id"])).to_numpy()
        bias = optimize.minimize_scalar(compute_loss, (-1, 1), args=(is_in_cell,)).x
        losses = [compute_loss(bias + step, is_in_cell) for step in (-0.01, 0, 0.01)]
        standard_error = (np.diff(losses, 2).item() / 0.01**2) ** -0.5
        assert (cell["bias"], cell["se"]) == pytest.approx((bias, standard_error), abs=3e-4)
        assert cell["p"] == pytest.approx(2 * stats.t.sf(abs(bias / standard_error), is_in_cell.sum() - 1), abs=2e-3)


def test_bias_of_extreme_cell_uses_adjusted_total(ratings):
    is_in_cell = (ratings.facets["rater"].codes == 0) & (ratings.facets["person"].codes == 0)
    ratings = ratings.with_categories(np.where(is_in_cell, 4, ratings.categories))
    fit = fr.fit(ratings, method="em")
    bias = fit.statistics.bias("rater", "person")["bias"][0]
    expected_total = compute_rating_moments(fit, ratings, bias).filter(is_in_cell)["expected"].sum()
    assert expected_total == pytest.approx(4 * is_in_cell.sum() - 0.3, abs=1e-3)


def test_pairwise_bias_matches_welch_test(fit):
    cells = fit.statistics.bias("rater", "item").head(2).iter_rows(named=True)
    first_sample, second_sample = ((cell["bias"], cell["se"] * cell["n"] ** 0.5, cell["n"]) for cell in cells)
    expected = stats.ttest_ind_from_stats(*first_sample, *second_sample, equal_var=False)
    contrasts = fit.statistics.pairwise_bias("rater", "item")
    assert len(contrasts) == 4 * 6
    assert (contrasts["t"][0], contrasts["p"][0]) == pytest.approx(tuple(expected), abs=1e-3)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=30))
def test_q_values_match_benjamini_hochberg_and_ignore_nan(p_values):
    expected = stats.false_discovery_control(p_values)
    assert_allclose(compute_q_values(np.array([*p_values, np.nan])), [*expected, np.nan], atol=1e-12)


def test_agreement_matches_self_join_with_additional_facet_and_repeated_ratings():
    rng = np.random.default_rng(0)
    facet_sizes = {"person": 20, "item": 2, "rater": 4, "task": 3}
    columns = {facet: rng.integers(size, size=900) for facet, size in facet_sizes.items()}
    ratings = fr.Ratings.from_arrays(**columns, score=rng.integers(3, size=900))
    fit = fr.fit(ratings, method="em")

    moments = compute_rating_moments(fit, ratings)
    pairs = moments.join(moments, ["person", "item", "task"]).filter(pl.col("rater") != pl.col("rater_right"))
    pairs = pairs.with_columns(
        agreement=pl.col("category") == pl.col("category_right"),
        expected_agreement=(pairs["probabilities"].to_numpy() * pairs["probabilities_right"].to_numpy()).sum(axis=1),
    )
    proportions = pl.col("agreement", "expected_agreement").mean()
    expected_by_rater = pairs.group_by("rater").agg(pl.len(), proportions).sort("rater").drop("rater")
    assert_allclose(fit.statistics.agreement().drop("id"), expected_by_rater, atol=1e-5)
    overall = fit.statistics.facets().filter(facet="rater").select("pairs", "agreement", "expected_agreement")
    assert_allclose(overall, pairs.select(pl.len() / 2, proportions), atol=1e-5)


def test_category_statistics_match_reference(fit, ratings):
    moments = compute_rating_moments(fit, ratings)
    location = moments["location"].to_numpy()
    table = fit.statistics.categories()
    assert table["n"].to_list() == np.bincount(ratings.categories).tolist()
    for category, row in enumerate(table.iter_rows(named=True)):
        is_observed = ratings.categories == category
        probability = moments["probabilities"].to_numpy()[:, category]
        squared_z = ((category - moments["expected"]) ** 2 / moments["variance"]).to_numpy()
        assert row["average_measure"] == pytest.approx(location[is_observed].mean(), abs=1e-4)
        assert row["expected_measure"] == pytest.approx(np.average(location, weights=probability), abs=1e-4)
        assert row["outfit"] == pytest.approx(squared_z[is_observed].sum() / (probability @ squared_z), abs=1e-4)


def test_category_thresholds_match_published_values_and_closed_forms():
    thresholds = compute_adjacent_thresholds([-0.85, 0.85])
    for column, expected in [("andrich", 0.85), ("thurstone", 1.0), ("half_point", 1.18), ("modal_from", 0.85)]:
        assert_allclose(thresholds[column], [np.nan, -expected, expected], atol=0.006)
    thurstone = thresholds["thurstone"][1]
    half_point = thresholds["half_point"][1]
    assert thurstone - np.log(1 - np.exp(2 * thurstone)) == pytest.approx(-0.85, abs=1e-5)
    assert half_point - np.log(1 - 3 * np.exp(2 * half_point)) == pytest.approx(-0.85, abs=1e-5)


def test_category_between_disordered_thresholds_is_never_modal():
    thresholds = compute_adjacent_thresholds([-2, 1.5, 0.5])
    assert_allclose(thresholds["modal_from"], [np.nan, -2, np.nan, 1], atol=1e-5)
    assert_allclose(thresholds["modal_to"], [-2, 1, np.nan, np.nan], atol=1e-5)


def test_unexpected_returns_largest_standardized_residuals(fit, ratings):
    moments = compute_rating_moments(fit, ratings).with_columns(z=STANDARDIZED_RESIDUAL)
    expected = moments.filter(pl.col("z").abs() >= 2).sort(pl.col("z").abs(), descending=True)
    actual = fit.statistics.unexpected(least=2)
    assert len(actual) == len(expected) > 7
    assert actual.row(0)[:3] == expected.row(0)[:3]
    assert_allclose(fit.statistics.unexpected(2, most=7)["z"], expected["z"][:7], atol=1e-4)


@pytest.mark.parametrize("item_count", [6, 230], ids=["dense", "lanczos"])
def test_components_of_complete_data_match_correlation_matrix(item_count):
    ratings = fr.simulate("andrich", persons=100, items=item_count)
    fit = fr.fit(ratings, method="em")
    z = compute_rating_moments(fit, ratings).select(STANDARDIZED_RESIDUAL).to_numpy().reshape(100, item_count)
    eigenvalues, eigenvectors = np.linalg.eigh(np.corrcoef(z.T))
    first_component = fit.statistics.components().filter(component=1)
    assert first_component["eigenvalue"][0] == pytest.approx(eigenvalues[-1], rel=1e-4)
    assert_allclose(first_component["loading"].abs(), np.abs(eigenvectors[:, -1]) * eigenvalues[-1] ** 0.5, atol=2e-3)


def test_cell_residuals_are_sums_by_person_and_element(fit, ratings):
    moments = compute_rating_moments(fit, ratings)
    expected = moments.group_by("person", "rater", maintain_order=True).agg(pl.sum("residual", "variance"))
    cells = compute_cell_residuals(fit._state.residual_analysis.residuals, ["rater"])["rater"]
    assert_allclose(cells["residual"], expected["residual"], atol=1e-4)
    assert_allclose(cells["variance"], expected["variance"], atol=1e-4)


def test_jmle_separation_and_chi_square_match_reference(ratings):
    fit = fr.fit(ratings, method="jmle")
    for row in fit.statistics.facets().iter_rows(named=True):
        elements = fit.table(row["facet"]).filter(~pl.col("extreme"))
        measure, standard_error = elements.select("measure", "se").to_numpy().T
        separation = np.sqrt(measure.var() / np.mean(standard_error**2) - 1)
        precision = standard_error**-2
        expected = {
            "separation": separation,
            "strata": (4 * separation + 1) / 3,
            "reliability": separation**2 / (1 + separation**2),
            "chi_square": precision @ measure**2 - (precision @ measure) ** 2 / precision.sum(),
            "df": len(measure) - 1,
        }
        assert {column: row[column] for column in expected} == pytest.approx(expected, rel=1e-4)


def test_pass_probabilities_and_changed_decisions_match_reference(ratings):
    single_rater_rows = ratings.frame().filter(pl.col("person").cast(int) % 4 == pl.col("rater").cast(int) % 4)
    fit = fr.fit(pl.concat([single_rater_rows, ratings.frame().head(160)]), method="em", cut=3.1)
    thresholds = fit.table("thresholds")["measure"].to_numpy()

    def compute_distance_from_cut(location):
        return compute_probabilities("adjacent", location - thresholds[None])[0] @ SCORES - 3.1

    cut_location = optimize.brentq(compute_distance_from_cut, -9, 9)
    persons = fit.table("person")
    assert_allclose(persons["p_above_cut"], stats.norm.sf(cut_location, persons["measure"], persons["se"]), atol=1e-4)
    changed = persons.filter((pl.col("measure") > cut_location) != (pl.col("observed_average") >= 3.1))
    assert set(fit.table("decisions")["id"]) == set(changed["id"]) != set()
    assert fit.decisions("3.1").equals(fit.table("decisions"))
