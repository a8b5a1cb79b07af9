"""The method "em" on designs in which a prior SD, or the overall scale, is weakly determined."""

import numpy as np
import pytest

import fastrater as fr


def simulate_mfrm_ratings(rng, **codes_by_facet):
    """Return many-facet Rasch ratings, in which the abilities have SD 1 and every other facet has SD 0.5."""
    locations = sum(
        rng.normal(0, 1 if facet == "person" else 0.5, codes.max() + 1)[codes]
        for facet, codes in codes_by_facet.items()
    )
    logits = locations[:, None] * np.arange(5) - np.cumsum([0, -1.5, -0.5, 0.5, 1.5])
    return fr.Ratings.from_arrays(**codes_by_facet, score=np.argmax(logits + rng.gumbel(size=logits.shape), axis=1))


def get_prior_sd(fit, term_name):
    return fit._state.result.estimates[f"{term_name}_sd"][0, 0]


def test_prior_sds_are_recovered_with_persons_nested_in_raters():
    persons, items = np.indices((1_200, 12)).reshape(2, -1)
    prior_sds = []
    for seed in range(6):
        ratings = simulate_mfrm_ratings(np.random.default_rng(seed), person=persons, item=items, rater=persons // 2)
        fit = fr.fit(ratings, method="em")
        assert fit.converged
        prior_sds.append([get_prior_sd(fit, "person"), get_prior_sd(fit, "rater")])
    np.testing.assert_allclose(np.mean(prior_sds, axis=0), [1, 0.5], atol=0.06)


@pytest.mark.parametrize(
    ("model", "person_count", "item_count", "null_terms"),
    [
        ("uto2016", 2_000, 4_000, ["item_slope", "item_thresholds"]),
        ("gmfrm", 40, 100, ["item_slope", "rater_slope", "rater_thresholds"]),
        (fr.Model("person - item - rater - person:item"), 5_000, 4, ["person_x_item"]),
    ],
)
def test_prior_sds_of_null_terms_converge_to_near_zero(model, person_count, item_count, null_terms):
    rng = np.random.default_rng(0)
    rating_count = 40_000
    ratings = simulate_mfrm_ratings(
        rng,
        person=np.arange(rating_count) % person_count,
        item=rng.integers(item_count, size=rating_count),
        rater=rng.integers(20, size=rating_count),
    )
    fit = fr.fit(ratings, model, method="em")
    assert fit.converged
    assert fit.sweeps < 50
    for term_name in null_terms:
        assert get_prior_sd(fit, term_name) < 0.15
