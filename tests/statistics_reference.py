"""NumPy reference implementations of the residuals, from a fit's tables, and simulated ratings with aberrant raters."""

import numpy as np
import polars as pl
from scipy.special import expit, softmax

_ABERRANT_RATER_IDS = ["harsh", "erratic", "central", "biased"]  # each is also the reason that should flag the rater


def compute_probabilities(link, logits):
    """Return the probabilities [rating, category] for logits [rating, step] = slope * (location - threshold)."""
    zeros = np.zeros((len(logits), 1))
    if link == "adjacent":
        return softmax(np.hstack([zeros, logits.cumsum(axis=1)]), axis=1)
    if link == "failure":
        return compute_probabilities("success", -logits[:, ::-1])[:, ::-1]
    exceedance = expit(logits) if link == "cumulative" else expit(logits).cumprod(axis=1)
    return -np.diff(np.hstack([zeros + 1, exceedance, zeros]), axis=1)


def compute_rating_moments(fit, ratings, location_offset=0.0):
    """Return the ratings of a rating scale model's fit, with their locations, probabilities and category moments."""
    frame = ratings.frame()
    location = location_offset + sum(
        (1 if facet == "person" else -1) * _gather_measures(fit, frame, facet) for facet in ratings.facets
    )
    thresholds = fit.table("thresholds")["measure"].to_numpy()
    probabilities = compute_probabilities(fit.model.link, location[:, None] - thresholds)
    categories = np.arange(probabilities.shape[1])
    expected = probabilities @ categories
    deviations = categories - expected[:, None]
    return frame.with_columns(
        category=ratings.categories.astype(float),
        location=location,
        expected=expected,
        residual=ratings.categories - expected,
        variance=(probabilities * deviations**2).sum(axis=1),
        fourth_moment=(probabilities * deviations**4).sum(axis=1),
        probabilities=pl.Series(probabilities),
    )


def simulate_double_ratings(person_count, rater_count, seed, has_aberrant_raters=True):
    """Simulate scores from 1 to 5 on four items, by two raters per person.

    If `planted`, the first four raters are aberrant as their ids say. The others' ids are "r0", "r1" and so on.
    """
    rng = np.random.default_rng(seed)
    first_rater = rng.integers(rater_count, size=person_count)
    second_rater = (first_rater + rng.integers(1, rater_count, size=person_count)) % rater_count
    person, item, rater_slot = np.indices((person_count, 4, 2)).reshape(3, -1)
    rater = np.stack([first_rater, second_rater], axis=1)[person, rater_slot]
    is_severe, is_erratic, is_central, is_biased = ((rater == code) & has_aberrant_raters for code in range(4))

    severity = rng.normal(0, 0.4, rater_count)
    ability = rng.normal(0, 1.2, person_count)
    difficulty = np.linspace(-0.5, 0.5, 4)
    location = ability[person] - difficulty[item] - severity[rater] * (rater > 3)
    location -= 2.0 * is_severe + 1.6 * (is_biased & (item == 2))
    thresholds = np.where(is_central[:, None], [-4.5, -2.2, 2.2, 4.5], [-2, -0.7, 0.7, 2])
    probabilities = compute_probabilities("adjacent", location[:, None] - thresholds)
    category = (probabilities.cumsum(axis=1) < rng.random((len(person), 1))).sum(axis=1).clip(0, 4)
    is_random = is_erratic & (rng.random(len(person)) < 0.5)
    category = np.where(is_random, rng.integers(5, size=len(person)), category)

    rater_ids = np.array(
        (_ABERRANT_RATER_IDS if has_aberrant_raters else []) + [f"r{index}" for index in range(rater_count)]
    )
    return pl.DataFrame({"person": person, "item": item, "rater": rater_ids[rater], "score": category + 1})


def _gather_measures(fit, frame, facet):
    table = fit.table(facet)
    return frame[facet].replace_strict(table["id"], table["measure"]).to_numpy()
