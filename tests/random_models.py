"""Small random ratings and parameter values for the tests of fastrater.model."""

import numpy as np

import fastrater as fr
from fastrater.fitting.options import choose_model
from fastrater.model.data import ModelData
from fastrater.model.terms import build_model_terms

_RATING_COUNT = 75
_ITEM_COUNT = 3
_RATER_COUNT = 8


def build_random_model_data(model, rng, category_count=4, max_categories=None, person_count=9, convention="default"):
    """Bind `model` to uniformly random ratings, so that persons' rating counts vary and tiles have inactive lanes."""
    items = np.arange(_RATING_COUNT) % _ITEM_COUNT
    max_scores = np.full(_ITEM_COUNT, category_count - 1) if max_categories is None else np.array(max_categories)
    scores = rng.integers(max_scores[items] + 1)
    scores[:2] = 0, 1
    persons = np.r_[np.arange(person_count), rng.integers(person_count, size=_RATING_COUNT - person_count)]
    raters = rng.integers(_RATER_COUNT, size=_RATING_COUNT)
    ratings = fr.Ratings.from_arrays(
        person=persons, item=items, rater=raters, score=scores, scale=f"0-{category_count - 1}"
    )
    model = choose_model(model, ratings)
    terms = build_model_terms(model, convention, category_count - 1)
    item_max_categories = None if max_categories is None else np.array(max_categories, np.uint8)
    return ModelData.build(model.link, terms, ratings.store, item_max_categories)


def sample_values(model_data, rng, sd=0.4):
    """Draw constrained values around the prior mean, as float64 that float32 represents exactly."""
    parameterization = model_data.parameterization
    mean = parameterization.prior.mean
    parameters = mean + sd * parameterization.free_mask * rng.standard_normal(len(mean))
    return parameterization.constrain(parameters).astype(np.float32).astype(np.float64)


def build_full_model(link):
    """Return a model with every kind of term."""
    return fr.Model("person - item + rater - item:rater", "item * rater", "item + rater", link)
