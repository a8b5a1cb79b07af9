"""Simulated ratings and cached fits for the predictors' tests."""

from typing import NamedTuple

import numpy as np
import pytest

import fastrater as fr


class MovieData(NamedTuple):
    training: fr.Ratings
    held_out: fr.Ratings
    true_means: np.ndarray  # [held-out rating]: the true expected category


def _simulate_low_rank(
    person_count, item_count, ratings_per_person, category_count=5, rank=3, low_rank_sd=1.0, skew=0.0, seed=0
):
    """Return ratings simulated from Rasch-SVD with NumPy alone, and each rating's true expected category.

    The number of ratings of the n-th person or item is proportional to n ** -skew.
    """
    rng = np.random.default_rng(seed)
    item_weights = 1 / np.arange(1, item_count + 1) ** skew
    person_weights = 1 / np.arange(1, person_count + 1) ** skew
    counts = np.clip(np.round(ratings_per_person * person_weights / person_weights.mean()), 1, item_count).astype(int)
    item_probabilities = item_weights / item_weights.sum()
    person = np.arange(person_count).repeat(counts)
    item = np.concatenate([rng.choice(item_count, count, replace=False, p=item_probabilities) for count in counts])

    person_factors = rng.standard_normal((person_count, rank))
    item_factors = rng.standard_normal((item_count, rank)) * low_rank_sd / rank**0.5
    location = rng.normal(0, 0.7, person_count)[person] - rng.normal(0, 0.5, item_count)[item]
    location += (person_factors[person] * item_factors[item]).sum(axis=1)

    categories = np.arange(category_count)
    thresholds = 0.8 * (categories[1:] - category_count / 2)
    probabilities = np.exp(np.outer(location, categories) - np.cumsum([0, *thresholds]))
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    score = (probabilities.cumsum(axis=1)[:, :-1] < rng.random((len(probabilities), 1))).sum(axis=1)
    ratings = fr.Ratings.from_arrays(person=person, item=item, score=score, scale=f"0-{category_count - 1}")
    return ratings, probabilities @ categories


@pytest.fixture(scope="session")
def simulate_low_rank():
    return _simulate_low_rank


@pytest.fixture(scope="session")
def movie_data():
    ratings, true_means = _simulate_low_rank(300, 80, 40)
    is_held_out = np.random.default_rng(1).random(len(ratings)) < 0.15
    return MovieData(ratings.subset(~is_held_out), ratings.subset(is_held_out), true_means[is_held_out])


@pytest.fixture(scope="session")
def get_fit(movie_data):
    """Return a function from a model's name and a method to its cached fit of the training data."""
    fits = {}

    def get_cached_fit(model, method="em"):
        if (model, method) not in fits:
            options = {"draws": 40} if method == "mcmc" else {}
            fits[model, method] = fr.fit(movie_data.training, model, method=method, **options)
        return fits[model, method]

    return get_cached_fit
