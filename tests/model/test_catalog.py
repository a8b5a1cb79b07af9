"""Named models match their published equations and conventions, and invalid models are rejected."""

from itertools import pairwise

import numpy as np
import pytest

import fastrater as fr
import reference
from fastrater.model.max_categories import infer_max_categories
from fastrater.model.prediction import StandardPredictiveDistribution
from fastrater.model.transforms import reconstruct_values
from random_models import build_random_model_data

SIMULATED_RATER_COUNT = 5  # the default of fr.simulate
NON_ADJACENT_LINKS = {
    "grm": "cumulative",
    "ueno2008": "cumulative",
    "uto2016": "cumulative",
    "steps-success": "success",
    "steps-failure": "failure",
}


def compute_linear_predictors(model, quantities, persons, items, raters):
    """Return z [rating, threshold] by the model's published equation, from the reported quantities."""

    def gather(name, elements):
        values = quantities[name][elements]
        return values.reshape(len(values), -1)

    location = gather("person", persons) - gather("item", items)
    if "rater" in quantities:
        location = location - gather("rater", raters)
    cells = items * SIMULATED_RATER_COUNT + raters
    match model:
        case "rasch":
            return location
        case "andrich" | "mfrm":
            return location - quantities["thresholds"]
        case "grouped":
            return location - gather("group_thresholds", items % 2)
        case "pcm" | "steps-success" | "steps-failure":
            return location - gather("item_thresholds", items)
        case "person-style":
            return location - gather("person_thresholds", persons)

    slope = gather("item_slope", items)
    match model:
        case "gpcm" | "grm":
            return slope * (location - gather("item_thresholds", items))
        case "patz1999":
            return slope * (location - gather("item_x_rater", cells) - gather("item_thresholds", items))
        case "ueno2008":
            return slope * (location - gather("rater_thresholds", raters))

    slope = slope * gather("rater_slope", raters)
    match model:
        case "uto2016":
            return slope * (location - gather("item_thresholds", items))
        case "gmfrm":
            return slope * (location - gather("rater_thresholds", raters))
        case "full":  # both sets of thresholds are reported with the shared ones included
            thresholds = (
                gather("item_thresholds", items) + gather("rater_thresholds", raters) - quantities["thresholds"]
            )
            return slope * (location - gather("item_x_rater", cells) - thresholds)
    raise ValueError(f"No equation is defined for the model {model!r}.")


@pytest.mark.parametrize("model", reference.MODELS)
def test_named_model_matches_published_equation(model):
    ratings = fr.simulate(model, persons=20)
    state = fr.fit(ratings, model, method="em")._state
    layout = state.metadata.layout
    quantities = {name: estimate[..., 0].astype(float) for name, estimate in state.result.estimates.items()}
    codes = {name: facet.codes.astype(np.int32) for name, facet in ratings.facets.items()}
    distribution = StandardPredictiveDistribution(layout, reconstruct_values(layout, quantities), {})
    ((_, probabilities),) = distribution.iterate_probabilities(codes)

    z = compute_linear_predictors(model, quantities, codes["person"], codes["item"], codes.get("rater", 0))
    expected = np.exp(reference.compute_log_probabilities(NON_ADJACENT_LINKS.get(model, "adjacent"), z))
    np.testing.assert_allclose(probabilities.T, expected, atol=2e-5)


def test_dichotomous_models_without_slopes_reduce_to_rasch():
    ratings = fr.simulate("rasch", persons=200, items=8)
    rasch_fit = fr.fit(ratings, "rasch", method="em")
    names = ["andrich", "pcm", "person-style", "steps-success", "steps-failure", "mfrm"]
    for model in [*names, fr.Model(link="cumulative")]:
        fit = fr.fit(ratings, model, method="em")
        assert fit.log_likelihood == pytest.approx(rasch_fit.log_likelihood, abs=0.02)
        np.testing.assert_allclose(fit.table("item")["measure"], rasch_fit.table("item")["measure"], atol=0.01)


def test_log_likelihood_is_nondecreasing_over_nested_models():
    ratings = fr.simulate("gmfrm", persons=300)
    log_likelihoods = [fr.fit(ratings, model, flat_priors=True).log_likelihood for model in ("andrich", "pcm", "gpcm")]
    assert all(nested <= general for nested, general in pairwise(log_likelihoods))
    common_slope_fit = fr.fit(ratings, fr.Model(slope="1"), flat_priors=True)
    assert common_slope_fit.log_likelihood == pytest.approx(log_likelihoods[0], abs=0.02)


def test_prior_sds_of_absent_effects_are_near_zero():
    population = fr.fit(fr.simulate("mfrm", persons=400, raters=8), "full", method="em").table("population")
    estimates = dict(population.select("id", "measure").iter_rows())
    assert all(estimates[f"{name}_sd"] < 0.12 for name in ("item_x_rater", "rater_slope", "rater_thresholds"))


def test_default_convention_centers_raters():
    raters = fr.fit(fr.simulate("uto2016", persons=60), "uto2016", method="em").table("rater")
    assert raters["measure"].mean() == pytest.approx(0, abs=1e-5)
    assert raters["slope"].log().mean() == pytest.approx(0, abs=1e-5)


def test_paper_convention_fixes_first_rater():
    ratings = fr.simulate("uto2016", persons=60)
    raters = fr.fit(ratings, "uto2016", convention="paper", draws=50).table("rater")
    assert raters.select("measure", "slope").row(0) == (0, 1)
    fit = fr.fit(ratings, "ueno2008", convention="paper", draws=50)
    np.testing.assert_allclose(fit.draws("rater")[..., 0] + fit.draws("rater_thresholds")[..., 0, 0], -1, atol=0.03)


def test_paper_prior_of_ordered_thresholds_matches_equation_17():
    model_data = build_random_model_data("ueno2008", np.random.default_rng(0), 5, convention="paper")
    parameterization = model_data.parameterization
    prior = parameterization.prior
    rater_block = next(block for block in model_data.layout.blocks if block.facets == ("rater",))

    def compute_thresholds(parameters):
        """Return each rater's location plus threshold deviations, as [..., rater, threshold]."""
        values = rater_block.get_view(parameterization.constrain(parameters))
        return values[..., :1] + values[..., 1:]

    means = compute_thresholds(prior.mean)
    factors = compute_thresholds(np.diag(prior.expand_term_values(np.exp(prior.log_sd))))
    expected_mean = np.array([-1.5, -0.75, 0.75, 1.5])
    expected_covariance = 0.16 + 0.09 * np.eye(4)
    np.testing.assert_allclose(means[1], expected_mean)
    np.testing.assert_allclose(factors[:, 1].T @ factors[:, 1], expected_covariance)

    # The first rater's prior is conditional on a first threshold of -1, which is 0.5 above its mean.
    regression = expected_covariance[0] / 0.25
    conditional_covariance = expected_covariance - np.outer(regression, expected_covariance[0])
    np.testing.assert_allclose(means[0], expected_mean + regression * 0.5)
    np.testing.assert_allclose(factors[:, 0].T @ factors[:, 0], conditional_covariance, atol=1e-12)


def test_custom_model_recovers_simulated_interaction():
    frame = fr.simulate(persons=300, items=4).frame()
    days = np.random.default_rng(0).integers(1, 4, len(frame))
    is_biased = (frame["rater"] == "2").to_numpy() & (days == 3)
    frame = frame.with_columns(day=days, score=np.maximum(frame["score"].to_numpy() - is_biased, 1))
    fit = fr.fit(frame, facet="day", location="person - item - rater - rater:day", method="em")
    assert fit.table("day_x_rater").sort("measure")["id"][-1] == "3:2"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"location": "item - rater"}, "must add person"),
        ({"location": "person - item - item"}, "item twice"),
        ({"location": "person - item:rater - rater:item"}, "item:rater twice"),
        ({"location": "person - day"}, "'day'"),
        ({"location": "person - person:item:rater"}, "one rating"),
        ({"location": "person - item - item:rater", "flat_priors": True}, "Only pooling"),
        ({"location": "person", "slope": "person"}, "slope 'person' is not identified"),
        ({"link": "probit"}, "^link cannot be 'probit'.*adjacent, cumulative"),
        ({"model": "rasch"}, "needs 2 categories"),
        ({"model": "rasch", "method": "jmle"}, "needs 2 categories"),
        ({"item_top": "1"}, "^item_top takes ITEM=SCORE"),
    ],
)
def test_invalid_model_raises_input_error(options, message):
    with pytest.raises(fr.InputError, match=message):
        fr.fit(fr.simulate(persons=10), **options)


def test_infer_max_categories_distinguishes_shorter_scale_from_unused_score():
    full_scale = [20, 60, 90, 60, 20]
    difficult = [160, 70, 18, 2, 0]
    shorter_scale = [40, 90, 120, 0, 0]
    rarely_rated = [0, 1, 2, 0, 0]
    assert infer_max_categories(np.array([full_scale, full_scale, difficult, rarely_rated])) is None
    assert infer_max_categories(np.array([full_scale, full_scale, difficult, shorter_scale])).tolist() == [4, 4, 4, 2]


def test_infer_max_categories_tolerates_one_outlier_among_many_items():
    full_scale = [20, 60, 90, 60, 20]
    rarely_rated = [1, 0, 2, 1, 0]
    outlier = [2, 5, 15, 25, 0]
    assert infer_max_categories(np.array([full_scale] * 1000 + [rarely_rated] * 100 + [outlier])) is None
