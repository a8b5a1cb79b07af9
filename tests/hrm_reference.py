"""A NumPy reference for the hierarchical rater model: equations 12 and 13 of Uto and Ueno (2018).

`parameters` maps the names that fit.h5 uses to arrays, and `columns` maps facets and "category" to codes [rating].
"""

import numpy as np
from scipy.special import softmax


def compute_ideal_probabilities(parameters, ability, item):
    """Return P(ideal) as [row, ideal]. The thresholds that a shorter scale lacks are NaN."""
    step_log_odds = (ability - parameters["item"][item])[:, None] - parameters["item_thresholds"][item]
    logits = np.pad(np.cumsum(step_log_odds, axis=1), [(0, 0), (1, 0)])
    return softmax(np.nan_to_num(logits.astype(float), nan=-np.inf), axis=1)


def compute_rating_probabilities(parameters, item, rater):
    """Return P(observed | ideal) as [row, ideal, observed]."""
    is_on_scale = np.pad(~np.isnan(parameters["item_thresholds"][item]), [(0, 0), (1, 0)], constant_values=True)
    category = np.arange(is_on_scale.shape[1])
    bias = parameters["rater"][rater, None, None].astype(float)
    sd = parameters["rater_spread"][rater, None, None].astype(float)
    logits = -((category - (category[:, None] - bias)) ** 2) / (2 * sd**2)
    return softmax(np.where(is_on_scale[:, None], logits, -np.inf), axis=2)


def find_performances(columns):
    """Return each performance's person and item, and each rating's performance."""
    (person, item), performance = np.unique([columns["person"], columns["item"]], axis=1, return_inverse=True)
    return person, item, performance.ravel()


def compute_joint_probabilities(parameters, columns, ability):
    """Return P(ideal, the performance's ratings) as [performance, ideal], and P(rating | ideal) as [rating, ideal]."""
    person, item, performance = find_performances(columns)
    tables = compute_rating_probabilities(parameters, columns["item"], columns["rater"])
    rating_likelihoods = tables[np.arange(len(tables)), :, columns["category"]]
    joint = compute_ideal_probabilities(parameters, ability[person], item)
    np.multiply.at(joint, performance, rating_likelihoods)
    return joint, rating_likelihoods


def compute_person_log_likelihoods(parameters, columns, ability):
    """Return the log-likelihood of each person's ratings given `ability` [person], with the ideal summed out."""
    person, _, _ = find_performances(columns)
    joint, _ = compute_joint_probabilities(parameters, columns, ability)
    return np.bincount(person, np.log(joint.sum(axis=1)), len(ability))


def sample_ratings(parameters, columns, rng):
    """Sample an ideal category for each performance, and return a sampled category for each rating."""

    def sample_categories(probabilities):
        return (np.cumsum(probabilities, axis=1) < rng.random((len(probabilities), 1))).sum(axis=1)

    person, item, performance = find_performances(columns)
    ideal = sample_categories(compute_ideal_probabilities(parameters, parameters["person"][person], item))[performance]
    tables = compute_rating_probabilities(parameters, columns["item"], columns["rater"])
    return sample_categories(tables[np.arange(len(ideal)), ideal])
