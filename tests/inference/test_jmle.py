"""Joint maximum likelihood, against an independent optimizer and the published results of Facets and Winsteps."""

from typing import NamedTuple

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import logsumexp

import fastrater as fr

FACET_SIGNS = {"person": 1, "item": -1, "rater": -1}
DIVERGENCE_PHRASE = "no finite maximum"


class ReferenceFit(NamedTuple):
    measures: dict[str, np.ndarray]  # by facet; not centred
    log_weights: np.ndarray  # [threshold set, category]; NaN where unused
    log_likelihood: float


def fit_reference(frame, threshold_facet=None, anchors=()):
    """Maximize the joint likelihood by SciPy's BFGS in float64, with each threshold set limited to its used categories.

    `anchors` are tuples (facet, element, measure).
    """
    facets = [facet for facet in FACET_SIGNS if facet in frame.columns]
    codes = {facet: np.unique(frame[facet], return_inverse=True)[1] for facet in facets}
    set_indices = codes[threshold_facet] if threshold_facet else np.zeros(len(frame), int)
    scores = frame["score"].to_numpy()
    categories = np.arange(scores.max() + 1)
    used_mask = np.zeros((set_indices.max() + 1, len(categories)), bool)
    used_mask[set_indices, scores] = True

    offsets = np.cumsum([0, *(codes[facet].max() + 1 for facet in facets)])
    initial_parameters = np.zeros(offsets[-1] + used_mask.size)
    free_mask = np.ones(len(initial_parameters), bool)
    for facet, element, measure in anchors:
        index = offsets[facets.index(facet)] + element
        initial_parameters[index] = measure
        free_mask[index] = False

    def split_parameters(parameters):
        *measures, log_weights = np.split(parameters, offsets[1:])
        return dict(zip(facets, measures, strict=True)), log_weights.reshape(used_mask.shape)

    def compute_loss_and_gradient(parameters):
        measures, log_weights = split_parameters(parameters)
        location = sum(FACET_SIGNS[facet] * measures[facet][codes[facet]] for facet in facets)
        logits = np.where(used_mask[set_indices], location[:, None] * categories + log_weights[set_indices], -np.inf)
        log_probabilities = logits - logsumexp(logits, axis=1, keepdims=True)
        residuals = (categories == scores[:, None]) - np.exp(log_probabilities)
        weight_gradient = np.zeros(used_mask.shape)
        np.add.at(weight_gradient, set_indices, residuals)
        measure_gradients = [FACET_SIGNS[facet] * np.bincount(codes[facet], residuals @ categories) for facet in facets]
        gradient = np.concatenate([*measure_gradients, weight_gradient.ravel()])
        return -log_probabilities[np.arange(len(frame)), scores].sum(), -gradient * free_mask

    optimum = minimize(compute_loss_and_gradient, initial_parameters, jac=True, method="BFGS", options={"gtol": 1e-7})
    measures, log_weights = split_parameters(optimum.x)
    # Move the log weights' linear trend into the measures, so that each set's thresholds sum to 0.
    end_categories = np.array([np.flatnonzero(row)[[0, -1]] for row in used_mask])
    trend = np.diff(np.take_along_axis(log_weights, end_categories, axis=1))[:, 0] / np.diff(end_categories)[:, 0]
    measures[threshold_facet or "item"] -= trend
    return ReferenceFit(measures, np.where(used_mask, log_weights - trend[:, None] * categories, np.nan), -optimum.fun)


def center_measures(measures):
    """Give each facet except the persons the mean 0, without changing any location."""
    means = {facet: values.mean() for facet, values in measures.items() if facet != "person"}
    centered = {facet: measures[facet] - mean for facet, mean in means.items()}
    return centered | {"person": measures["person"] - sum(means.values())}


def drop_extreme_persons(frame, fit):
    extreme_ids = fit.table("person").filter("extreme")["id"].cast(int).to_list()
    return frame.filter(~pl.col("person").is_in(extreme_ids))


def drop_extreme_ratings(frame, threshold_facet):
    """Repeatedly drop the ratings of extreme elements and of threshold sets with one used category."""
    score = pl.col("score")
    threshold_set = threshold_facet or pl.lit(0)
    previous_count = None
    while len(frame) != previous_count:
        previous_count = len(frame)
        frame = frame.with_columns(
            is_min=score == score.min().over(threshold_set), is_max=score == score.max().over(threshold_set)
        ).filter(~(pl.col("is_min") & pl.col("is_max")))
        is_extreme = [pl.col(end).all().over(facet) for facet in FACET_SIGNS for end in ("is_min", "is_max")]
        frame = frame.filter(~pl.any_horizontal(is_extreme))
    return frame


def assert_measures_match(fit, expected_measures):
    assert fit.converged
    for facet, expected in expected_measures.items():
        assert_allclose(fit.table(facet).filter(~pl.col("extreme"))["measure"], expected, atol=1e-4, err_msg=facet)


@pytest.mark.parametrize("threshold_facet", [None, "item", "rater"])
def test_jmle_matches_reference_optimizer(simulate_ratings, threshold_facet):
    frame = simulate_ratings()[0].sample(fraction=0.8, seed=0)
    fit = fr.fit(frame, method="jmle", thresholds=threshold_facet)
    expected = fit_reference(drop_extreme_persons(frame, fit), threshold_facet)
    assert_measures_match(fit, center_measures(expected.measures))
    assert_allclose(fit.table("thresholds")["measure"], -np.diff(expected.log_weights).ravel(), atol=1e-4)
    assert fit.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-3)


def test_threshold_set_excludes_its_unused_categories(simulate_ratings):
    score = pl.col("score")
    restricted_score = (
        pl.when(rater=0)
        .then(score.clip(1))
        .when(rater=1)
        .then(score.clip(0, 2))
        .when(rater=2)
        .then(score.replace(1, 2))
        .otherwise(score)
    )
    frame = simulate_ratings(seed=3)[0].with_columns(score=restricted_score)
    fit = fr.fit(frame, method="jmle", thresholds="rater")
    expected = fit_reference(drop_extreme_persons(frame, fit), "rater")
    assert_measures_match(fit, center_measures(expected.measures))
    assert_allclose(fit.table("thresholds")["measure"], -np.diff(expected.log_weights).ravel(), atol=1e-4)
    predictions = fit.predictions(fr.read(frame)).with_columns(frame["rater"])
    for rater, unused_column in enumerate(["p_0", "p_3", "p_1"]):
        assert predictions.filter(rater=rater)[unused_column].max() < 1e-8
    assert_allclose(fit.score(fr.read(frame))["measure"], fit.table("person")["measure"], atol=1e-4)


def test_unused_score_is_collapsed_as_in_facets_or_retained_as_in_winsteps(simulate_ratings, tmp_path):
    consecutive_frame, _ = simulate_ratings(persons=30, seed=2)
    gapped_frame = consecutive_frame.with_columns(pl.col("score").replace({2: 3, 3: 4}))
    collapsed_fit = fr.fit(gapped_frame, method="jmle", out=tmp_path)
    retained_fit = fr.fit(gapped_frame, method="jmle", unused="keep")
    assert_measures_match(collapsed_fit, center_measures(fit_reference(consecutive_frame).measures))
    assert_measures_match(retained_fit, center_measures(fit_reference(gapped_frame).measures))
    assert fr.load(tmp_path).table("thresholds")["id"].to_list() == ["1", "3", "4"]
    assert "2: removed from the scale" in repr(collapsed_fit)
    assert retained_fit.table("thresholds")["measure"].is_null().to_list() == [False, True, True, False]


@pytest.mark.parametrize(
    "anchors",
    [
        [("rater", 0, 1.0), ("rater", 2, -0.5)],
        [("person", 0, 2.0), ("person", 5, 0.0), ("person", 7, -1.0)],
        [("person", 1, 1.0), ("person", 2, 0.0), ("rater", 1, 0.7)],
    ],
)
def test_anchored_jmle_matches_reference_optimizer(simulate_ratings, anchors):
    frame, _ = simulate_ratings(persons=30, seed=2)
    anchors_by_facet = {}
    for facet, element, measure in anchors:
        anchors_by_facet.setdefault(facet, {})[element] = measure
    expected = fit_reference(frame, anchors=anchors).measures
    noncentered_facet = next(facet for facet in ("person", "rater", "item") if facet not in anchors_by_facet)
    for facet in FACET_SIGNS.keys() - {*anchors_by_facet, noncentered_facet}:
        mean = expected[facet].mean()
        expected[noncentered_facet] += FACET_SIGNS[noncentered_facet] * FACET_SIGNS[facet] * mean
        expected[facet] -= mean
    assert_measures_match(fr.fit(frame, method="jmle", anchors=anchors_by_facet), expected)


@pytest.mark.parametrize("rater_count", [600, 2_100])  # below and above the limit of the dense matrix
def test_jmle_solves_score_equations_for_ring_of_weakly_linked_raters(rater_count):
    persons = np.arange(3 * rater_count).repeat(10)
    rater_offsets = np.tile(np.arange(2).repeat(5), 3 * rater_count)
    raters = (persons // 3 + rater_offsets) % rater_count
    scores = np.random.default_rng(0).binomial(4, 0.5, len(persons))
    fit = fr.fit(fr.Ratings.from_arrays(person=persons, rater=raters, score=scores), method="jmle")
    assert fit.converged

    measures = {name: fit.table(name)["measure"].to_numpy() for name in ("person", "rater", "thresholds")}
    locations = measures["person"][persons] - measures["rater"][raters]
    weights = np.exp(np.outer(locations, np.arange(5)) - np.cumsum([0, *measures["thresholds"]]))
    expected_scores = weights @ np.arange(5) / weights.sum(axis=1)
    assert np.abs(np.bincount(raters, scores - expected_scores)).max() < 1e-3


def test_liking_for_science_matches_winsteps(require_public_file):
    frame = pl.read_csv(require_public_file("classic/liking_for_science.csv"))
    fit = fr.fit(frame, method="jmle")
    assert_measures_match(fit, center_measures(fit_reference(frame.filter(pl.col("person") != 2)).measures))
    # Winsteps stops before the optimum, which mostly affects the persons far from the mean.
    tolerances = {"item": [0.012, 0.005, 0.012, 0.024], "person": [0.018, 0.005, 0.014, 0.045]}
    for facet, measure_column in (("item", "Difficulty"), ("person", "Theta")):
        winsteps_table = pl.read_csv(require_public_file(f"classic/liking_for_science.winsteps_rsm_{facet}s.csv"))
        table = fit.table(facet)
        actual = table["measure", "se", "infit", "outfit"].to_numpy()
        expected = winsteps_table[measure_column, "SE", "Infit", "Outfit"].to_numpy()
        assert (np.nanmax(np.abs(actual - expected), axis=0).round(3) <= tolerances[facet]).all()
        assert table["extreme"].equals(winsteps_table["Status"] == 0)
    assert_allclose(fit.table("thresholds")["measure"], [-0.86, 0.86], atol=0.01)


def test_lsat_matches_winsteps(require_public_file):
    fit = fr.fit(require_public_file("classic/lsat6.csv"), "rasch", method="jmle")
    assert_allclose(fit.table("item")["measure"], [-1.55, 0.56, 1.63, 0.16, -0.81], atol=0.012)


def test_guilford_matches_facets(require_public_file):
    fit = fr.fit(require_public_file("classic/guilford.csv"), method="jmle", noncenter="rater")
    bias = fit.statistics.bias("rater", "person").filter(pl.col("with_id").is_in(["4", "5"]), id="2").sort("with_id")
    actual = [fit.table("rater")["measure"][1], *fit.table("person")["measure"][3:5], *bias["bias"]]
    assert_allclose(actual, [0.24, -0.46, 0.42, 0.71, -1.27], atol=0.06)
    assert_allclose(actual, [0.245, -0.482, 0.441, 0.743, -1.302], atol=1e-3)
    assert_allclose(bias["se"], [0.29, 0.36], atol=0.01)
    assert -2 * fit.log_likelihood == pytest.approx(331.370, abs=1e-3)


def test_knox_cube_extremes_are_found_iteratively_and_adjusted(require_public_file):
    frame = pl.read_csv(require_public_file("classic/knox_cube.csv"))
    fit = fr.fit(frame, method="jmle")
    items = fit.table("item")
    persons = fit.table("person")
    assert items.filter("extreme")["id"].to_list() == ["1", "2", "3", "18"]
    assert persons.filter("extreme")["id"].to_list() == ["35"]
    nonextreme_frame = frame.filter(pl.col("item").is_between(4, 17), pl.col("person") != 35)
    assert_measures_match(fit, center_measures(fit_reference(nonextreme_frame).measures))

    probabilities = 1 / (1 + np.exp(items["measure"].to_numpy() - persons["measure"].to_numpy()[:, None]))
    totals = [probabilities[34, 3:17].sum(), probabilities[:34, 17].sum(), probabilities[:34, 0].sum()]
    assert_allclose(totals, [0.3, 0.3, 33.7], atol=1e-4)
    assert_allclose(fit.score(fr.read(frame))["measure"], persons["measure"], atol=1e-4)


def test_separated_groups_are_reported_as_divergent():
    rows = [[1, 0, 0, 0], [0, 1, 0, 0], [1, 1, 1, 0], [1, 1, 0, 1]] * 3
    fit = fr.fit(pl.DataFrame(rows, list("abcd"), orient="row").with_row_index("person"), method="jmle", wide="item")
    assert not fit.converged
    assert DIVERGENCE_PHRASE in " ".join(repr(fit).split())


@pytest.mark.parametrize("options", [{"model": "gpcm"}, {"model": "person-style"}, {"noncenter": "day"}])
def test_unsupported_jmle_option_raises_input_error(simulate_ratings, options):
    frame, _ = simulate_ratings()
    with pytest.raises(fr.InputError, match=r"jmle|noncenter"):
        fr.fit(frame, method="jmle", **options)


def test_jmle_is_independent_of_thread_count(simulate_ratings):
    frame, _ = simulate_ratings(persons=5_000)
    assert fr.fit(frame, method="jmle", threads=1).table("person").equals(fr.fit(frame, method="jmle").table("person"))


@settings(max_examples=150)
@given(
    st.lists(st.tuples(*(st.integers(0, maximum) for maximum in (5, 2, 2, 3))), min_size=4, max_size=60),
    st.sampled_from([None, "item", "rater"]),
)
def test_small_design_has_finite_measures_unless_all_ratings_are_extreme(rows, threshold_facet):
    frame = pl.DataFrame(rows, ["person", "item", "rater", "score"], orient="row")
    options = {"method": "jmle", "thresholds": threshold_facet, "scale": "0-3"}
    if drop_extreme_ratings(frame, threshold_facet).is_empty():
        message = "at least two categories" if frame["score"].n_unique() == 1 else "No rating remains"
        with pytest.raises(fr.InputError, match=message):
            fr.fit(frame, **options)
        return

    fit = fr.fit(frame, **options)
    assert fit.converged or DIVERGENCE_PHRASE in " ".join(repr(fit).split())
    for facet in FACET_SIGNS:
        assert np.isfinite(fit.table(facet)["measure", "se", "subset"].to_numpy()).all()


def test_jmle_converges_in_few_iterations_on_long_scale():
    ratings = fr.simulate(persons=1000, items=4, raters=80, design="judge-pair", categories=101, person_sd=0.2)
    fit = fr.fit(ratings, method="jmle")
    assert fit.converged
    assert fit.sweeps < 40
