"""The link parameters: the thresholds of the adjacent-category link, or the normal link's log residual variance."""

from typing import NamedTuple

import numpy as np

from fastrater_kernels.lowrank.variational import (
    FIRST_STEP_GRADIENT,
    LOCATION_SQUARE_SUM,
    LOCATION_SUM,
    SCALE_GRADIENT,
    SHIFT_GRADIENT,
)

_THRESHOLD_PRIOR_SD = 5.0  # keeps the thresholds of unused categories finite
_MIN_LOG_VARIANCE = np.log(1 / 12)  # the variance of rounding a score to an integer
_MAX_SCALE_STEP = 0.3
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(21)


class LocationDistribution(NamedTuple):
    """A normal approximation of all ratings' locations. It gives the link's Fisher information without a pass."""

    rating_count: int
    mean: float
    variance: float

    @classmethod
    def from_totals(cls, totals: np.ndarray, rating_count: int) -> LocationDistribution:
        """Match the moments in a variational pass's `totals`."""
        mean = totals[LOCATION_SUM] / rating_count
        return cls(rating_count, mean, max(totals[LOCATION_SQUARE_SUM] / rating_count - mean**2, 1e-6))


class InitialLink(NamedTuple):
    """The link parameters and the single location that reproduce the observed category proportions."""

    parameters: np.ndarray
    location: float
    rating_variance: float  # 1 / the Fisher information of one rating at that location


class LinkStep(NamedTuple):
    """New link parameters, and the map location * scale + shift that must be applied with them."""

    parameters: np.ndarray
    shift: float
    scale: float
    predicted_gain: float  # in log density


def initialize_link(category_counts: np.ndarray, normal_link: bool) -> InitialLink:
    """Fit the link to `category_counts` [category], with 0.5 added to each count."""
    smoothed_counts = category_counts + 0.5
    proportions = smoothed_counts / smoothed_counts.sum()
    categories = np.arange(len(proportions))
    mean = proportions @ categories
    variance = proportions @ (categories - mean) ** 2
    if normal_link:
        return InitialLink(np.maximum(np.log([variance]), _MIN_LOG_VARIANCE), mean, variance)
    thresholds = -np.diff(np.log(proportions))
    return InitialLink(thresholds - thresholds.mean(), -thresholds.mean(), 1 / variance)


def compute_link_density(
    parameters: np.ndarray, log_likelihood: float, step_gradient: np.ndarray, rating_count: int, normal_link: bool
) -> tuple[float, np.ndarray]:
    """Return the link parameters' log posterior and its gradient, from the sums of a pass.

    `step_gradient` is minus the log-likelihood's gradient. For the normal link, `log_likelihood` omits the normalizing
    constant, and the log variance has a flat prior above its lower bound.
    """
    if normal_link:
        is_in_support = parameters[0] >= np.float32(_MIN_LOG_VARIANCE)
        log_density = log_likelihood - rating_count * float(parameters[0]) / 2 if is_in_support else -np.inf
        return log_density, -step_gradient
    log_density = log_likelihood - float(parameters @ parameters) / (2 * _THRESHOLD_PRIOR_SD**2)
    return log_density, -step_gradient - parameters / _THRESHOLD_PRIOR_SD**2


def compute_link_basis(parameters: np.ndarray, locations: LocationDistribution, normal_link: bool) -> np.ndarray:
    """Return B [parameter, direction], where B @ B.T approximates the link's covariance given all other parameters.

    Each direction keeps the mean of the thresholds fixed.
    """
    if normal_link:
        return np.sqrt([[2 / locations.rating_count]])
    contrasts = np.linalg.svd(np.ones((1, len(parameters))))[2][1:].T
    threshold_information = _compute_link_information(parameters, locations)[2:, 2:]
    eigenvalues, eigenvectors = np.linalg.eigh(contrasts.T @ threshold_information @ contrasts)
    return contrasts @ eigenvectors / np.sqrt(eigenvalues)


def compute_link_step(
    parameters: np.ndarray, totals: np.ndarray, rating_count: int, normal_link: bool, allow_scaling: bool
) -> LinkStep:
    """Return one update of the link parameters, given a variational pass's `totals`.

    The log variance moves to its conditional maximum. Wider thresholds need wider locations, so thresholds take a
    Fisher scoring step jointly with a shift and a scaling of all locations. The step that the shift and the scaling
    would take alone is subtracted, because the persons' and items' updates already make it.
    """
    step_gradient = totals[FIRST_STEP_GRADIENT:]
    if normal_link:
        variance_ratio = np.maximum(1 - 2 * step_gradient / rating_count, 0.25)
        log_variance = np.maximum(parameters + np.log(variance_ratio), _MIN_LOG_VARIANCE)
        return LinkStep(log_variance, 0.0, 1.0, rating_count * (log_variance - parameters)[0] ** 2 / 4)

    # The coordinates are the shift, the scale minus 1, and the thresholds.
    information = _compute_link_information(parameters, LocationDistribution.from_totals(totals, rating_count))
    information[2:, 2:] += rating_count  # a penalty that holds the thresholds' mean at 0
    information[:2, :2] += np.diag([1, 1 if allow_scaling else 1e12 * rating_count])
    _, threshold_gradient = compute_link_density(parameters, 0, step_gradient, rating_count, normal_link)
    gradient = np.array([totals[SHIFT_GRADIENT], totals[SCALE_GRADIENT], *threshold_gradient])

    step = np.linalg.solve(information, gradient)
    step[:2] -= np.linalg.solve(information[:2, :2], gradient[:2])
    predicted_gain = step @ gradient / 2
    step /= max(1, abs(step[1]) / _MAX_SCALE_STEP, np.abs(step[2:]).max())
    thresholds = parameters + step[2:] - step[2:].mean()
    return LinkStep(thresholds, step[0], 1 + step[1] * allow_scaling, predicted_gain)


def _compute_link_information(thresholds: np.ndarray, locations: LocationDistribution) -> np.ndarray:
    """Return the information matrix for a shift of the locations, a scaling of them, and each threshold.

    It is the prior's precision plus the covariance of the sufficient statistics, integrated over `locations` by
    Gauss-Hermite quadrature.
    """
    nodes = locations.mean + np.sqrt(locations.variance) * _NODES
    categories = np.arange(len(thresholds) + 1)
    logits = np.outer(nodes, categories) - np.cumsum([0, *thresholds])
    node_probabilities = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    threshold_statistics = -1.0 * (categories[:, None] > categories[:-1])

    information = np.diag([0, 0, *[_THRESHOLD_PRIOR_SD**-2] * len(thresholds)])
    for node, probabilities, weight in zip(nodes, node_probabilities, _WEIGHTS / _WEIGHTS.sum(), strict=True):
        statistics = np.column_stack([categories, categories * node, threshold_statistics])
        statistics -= probabilities @ statistics
        information += locations.rating_count * weight * (statistics.T * probabilities) @ statistics
    return information
