"""Prediction kernels of the low-rank models."""

import numpy as np

from fastrater_kernels.jit import kernel
from fastrater_kernels.links.adjacent import evaluate_adjacent
from fastrater_kernels.links.buffer import THRESHOLD
from fastrater_kernels.numerics import exp
from fastrater_kernels.simd import LANE_COUNT, load, reduce_add, splat, store, where

_NEWTON_ITERATION_COUNT = 10


@kernel
def compute_pair_products(
    person_factors: np.ndarray, item_factors: np.ndarray, persons: np.ndarray, items: np.ndarray, products: np.ndarray
) -> None:
    """Set products[n] = person_factors[persons[n]] @ item_factors[items[n]], or 0 if either code is negative."""
    for row in range(len(persons)):
        product = splat(0)
        if min(persons[row], items[row]) >= 0:
            for column in range(0, person_factors.shape[1], LANE_COUNT):
                product += load(person_factors, (persons[row], column)) * load(item_factors, (items[row], column))
        products[row] = reduce_add(product)


@kernel
def compute_discrete_normal_probabilities(
    means: np.ndarray,
    variances: np.ndarray,
    max_categories: np.ndarray,
    link_buffer: np.ndarray,
    probabilities: np.ndarray,
) -> None:
    """Fill `probabilities` [category, row] with discretised normal distributions on 0..max_category.

    P(k) is proportional to exp(-(k - center)^2 / (2 variance)): the adjacent-category link with slope 1 / variance and
    thresholds k + 1/2. Newton's method finds `center`, at which the expected category equals the row's mean.
    """
    for step in range(link_buffer.shape[1]):
        store(link_buffer, (THRESHOLD, step), splat(step + 0.5))
    for start in range(0, len(means), LANE_COUNT):
        mean = load(means, start)
        variance = load(variances, start)
        max_category = load(max_categories, start)
        center = mean
        slope = 1 / variance
        for _ in range(_NEWTON_ITERATION_COUNT):
            derivatives = evaluate_adjacent(center, slope, mean, max_category, link_buffer, False)
            newton_step = derivatives.score / (derivatives.information + 1e-6)
            center += variance * min(max(newton_step, -2), 2)
        for category in range(len(probabilities)):
            derivatives = evaluate_adjacent(center, slope, splat(category), max_category, link_buffer, False)
            probability = where(max_category >= category, exp(derivatives.log_likelihood), 0)
            store(probabilities, (category, start), probability)
