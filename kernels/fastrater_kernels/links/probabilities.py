"""The probabilities of all categories for a tile of ratings, in O(categories) time."""

import numpy as np

from fastrater_kernels.jit import helper, inlined
from fastrater_kernels.links.buffer import ADJACENT, CUMULATIVE, FAILURE
from fastrater_kernels.numerics import exp, logistic
from fastrater_kernels.simd import FloatVector, load, splat, store, where


@helper
def fill_category_probabilities(
    link: int,
    location: FloatVector,
    slope: FloatVector,
    max_category: FloatVector,
    thresholds: np.ndarray,
    probabilities: np.ndarray,
    row: int,
) -> None:
    """Fill `probabilities` [category, row] from `thresholds` [step, row], for the tile that starts at `row`.

    Categories above `max_category` have probability 0.
    """
    if link == ADJACENT:
        _fill_adjacent_probabilities(location, slope, max_category, thresholds, probabilities, row)
    else:
        _fill_logistic_probabilities(link, location, slope, max_category, thresholds, probabilities, row)


@inlined
def _fill_adjacent_probabilities(
    location: FloatVector,
    slope: FloatVector,
    max_category: FloatVector,
    thresholds: np.ndarray,
    probabilities: np.ndarray,
    row: int,
) -> None:
    """Compute the softmax of the cumulative sums of the step logits."""
    logit = splat(0)
    max_logit = splat(0)
    normalizer = splat(0)
    store(probabilities, (0, row), logit)
    for step in range(len(probabilities) - 1):
        logit += slope * (location - load(thresholds, (step, row)))
        store(probabilities, (step + 1, row), logit)
        max_logit = where(max_category > step, max(max_logit, logit), max_logit)
    for category in range(len(probabilities)):
        mass = where(max_category >= category, exp(load(probabilities, (category, row)) - max_logit), 0)
        store(probabilities, (category, row), mass)
        normalizer += mass
    for category in range(len(probabilities)):
        store(probabilities, (category, row), load(probabilities, (category, row)) / normalizer)


@inlined
def _fill_logistic_probabilities(
    link: int,
    location: FloatVector,
    slope: FloatVector,
    max_category: FloatVector,
    thresholds: np.ndarray,
    probabilities: np.ndarray,
    row: int,
) -> None:
    """Assign part of the remaining mass to one category per step: ascending, or descending for the failure link."""
    step_count = len(probabilities) - 1
    remaining_mass = splat(1)
    assigned_mass = splat(0)  # 1 - remaining_mass, for the cumulative link
    for iteration in range(step_count):
        step = step_count - 1 - iteration if link == FAILURE else iteration
        pass_probability, fail_probability, _ = logistic(slope * (location - load(thresholds, (step, row))))
        pass_probability = where(max_category > step, pass_probability, 0)
        fail_probability = where(max_category > step, fail_probability, 1)
        if link == CUMULATIVE:  # subtract the smaller tail probabilities, to avoid cancellation in float32
            probability = max(
                where(pass_probability > 0.5, fail_probability - assigned_mass, remaining_mass - pass_probability), 0
            )
            remaining_mass = pass_probability
            assigned_mass = fail_probability
        elif link == FAILURE:
            probability = remaining_mass * pass_probability
            remaining_mass = remaining_mass * fail_probability
        else:
            probability = remaining_mass * fail_probability
            remaining_mass = remaining_mass * pass_probability
        store(probabilities, (step + 1 if link == FAILURE else step, row), probability)
    store(probabilities, (0 if link == FAILURE else step_count, row), remaining_mass)
