"""Recovery of simulated parameters, and the coverage of their 95% intervals."""

import numpy as np
import pytest

import fastrater as fr
import reference


def compute_coverage_mask(fit, truth, quantity):
    """Return whether the interval of each of the quantity's values contains the true value, as a flat array."""
    estimate = fit._state.result.estimates[quantity]
    lower = estimate[..., 2]
    upper = estimate[..., 3]
    return ((lower <= truth[quantity]) & (truth[quantity] <= upper)).ravel()


@pytest.mark.parametrize("method", ["em", "mcmc"])
@pytest.mark.parametrize(("design", "person_count"), [("complete", 40), ("judge-pair", 100)])
def test_person_and_rater_intervals_have_nominal_coverage(design, person_count, method):
    coverage_by_facet = {"person": [], "rater": []}
    for seed, person_sd in enumerate(np.linspace(0.5, 3, 60)):
        ratings = fr.simulate(persons=person_count, items=3, raters=12, design=design, person_sd=person_sd, seed=seed)
        fit = fr.fit(ratings, method=method, chains=2, draws=400)
        for facet, coverage in coverage_by_facet.items():
            coverage.extend(compute_coverage_mask(fit, ratings.truth, facet))
    assert 0.92 <= np.mean(coverage_by_facet["person"]) <= 0.98
    assert 0.92 <= np.mean(coverage_by_facet["rater"]) <= 0.98


@pytest.mark.parametrize("method", ["em", "mcmc"])
@pytest.mark.parametrize("model", reference.MODELS)
def test_model_recovers_parameters_with_nominal_coverage(model, method):
    person_coverage = []
    structural_coverage = []
    correlations = []
    sizes = {"items": 4, "raters": 4} if model in reference.RATER_MODELS else {"items": 16}
    for seed in range(12):
        ratings = fr.simulate(model, persons=80, person_sd=1.5, seed=seed, **sizes)
        fit = fr.fit(ratings, model, method=method, chains=1, draws=400)
        person_coverage.extend(compute_coverage_mask(fit, ratings.truth, "person"))
        for term in fit._state.metadata.layout.terms:
            if term.facets and not term.is_ability:
                structural_coverage.extend(compute_coverage_mask(fit, ratings.truth, term.name))
        correlations.append(np.corrcoef(fit.table("person")["measure"], ratings.truth["person"])[0, 1])
    assert 0.92 <= np.mean(person_coverage) <= 0.98
    assert 0.90 <= np.mean(structural_coverage) <= 0.99  # these are fewer than the persons, and correlated
    assert np.mean(correlations) > 0.88


def test_em_has_nominal_coverage_with_block_diagonal_information():
    ratings = fr.simulate(persons=12_000, items=2, raters=2_500, design="person-pair", person_sd=1.5)
    fit = fr.fit(ratings, method="em")
    assert 0.93 <= compute_coverage_mask(fit, ratings.truth, "person").mean() <= 0.97
    assert 0.92 <= compute_coverage_mask(fit, ratings.truth, "rater").mean() <= 0.98


def test_em_has_nominal_coverage_with_subsampled_information():
    coverage = []
    for seed in range(10):
        ratings = fr.simulate("pcm", persons=15_000, items=8, seed=seed)
        fit = fr.fit(ratings, "pcm", method="em")
        for quantity in ("item", "item_thresholds"):
            coverage.extend(compute_coverage_mask(fit, ratings.truth, quantity))
    assert 0.92 <= np.mean(coverage) <= 0.98
