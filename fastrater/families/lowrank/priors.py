"""Normal priors whose mean is a ridge regression on features, and their empirical Bayes estimation.

Each element has a row of values: one measure, or its factors. For each column,

    value ~ N(whitened features @ slopes, variance),    slope ~ N(0, singular value * slope_variance)

A prior is estimated from sums over the rows alone, so the rows may be sharded.
"""

from typing import NamedTuple

import numpy as np

from fastrater.families.lowrank.features import RegressionFeatures, Whitening
from fastrater.families.lowrank.newton import AdaptiveDiagonalNewton
from fastrater.families.lowrank.passes import allocate_float32, multiply_rows

_MAX_VARIANCE_RATIO = 2.0  # between consecutive estimates of a variance
_INITIAL_EXPLAINED_PROPORTION = 0.1  # of the prior variance, by the feature with the largest singular value
_SLOPE_DAMPING = 0.1  # added to the data weights in the curvature of the slopes' step
_SLOPE_TRUST_RADIUS = 0.5  # in prior SDs of the values
_VARIANCE_PRIOR_DEGREES_OF_FREEDOM = 4


class PriorStatistics(NamedTuple):
    """Sums over the sampled rows from which a prior is updated. A deviation is a posterior minus a prior mean."""

    feature_products: np.ndarray  # [slope, column]: of whitened feature * deviation
    slope_information: np.ndarray  # [slope, column]: of whitened feature^2 * data weight
    effective_parameter_count: np.ndarray  # [column]: of the data weights
    sum_of_squares: np.ndarray  # [column]: of the deviations


class RowPosteriors:
    """The independent normal posteriors of some elements' values.

    Attributes:
        mean, variance, prior_mean: [element, column].
    """

    def __init__(self, features: RegressionFeatures, width: int) -> None:
        self.features = features
        self.mean = allocate_float32(len(features.raw), width)
        self.variance = allocate_float32(len(features.raw), width)
        self.prior_mean = allocate_float32(len(features.raw), width)

    def compute_prior_statistics(self, prior_variance: np.ndarray) -> PriorStatistics:
        """Return the sums over the sample that `RegressionPrior.update` needs."""
        features = self.features
        data_weights = self._compute_data_weights(prior_variance)
        deviations = features.take_sample(self.mean) - features.take_sample(self.prior_mean)
        return PriorStatistics(
            feature_products=features.whitened.T @ deviations,
            slope_information=features.whitened_squares.T @ data_weights,
            effective_parameter_count=np.einsum("nk->k", data_weights),
            sum_of_squares=np.einsum("nk,nk->k", deviations, deviations),
        )

    def compute_directional_curvature(self, direction: np.ndarray, prior_variance: np.ndarray) -> np.ndarray:
        """Return the sample's damped curvature [column] along a `direction` [slope, column] of the slopes."""
        mean_change = self.features.whitened @ direction
        weights = self._compute_data_weights(prior_variance) + _SLOPE_DAMPING
        return np.einsum("nk,nk->k", mean_change * mean_change, weights)

    def sum_second_moments(self, rating_counts: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the sum of E[outer(row, row)] over the sampled elements' ratings, and the number of those ratings."""
        counts = self.features.take_sample(rating_counts)
        weights = counts.astype(np.float32)
        weighted_means = self.features.take_sample(self.mean)
        weighted_means *= np.sqrt(weights)[:, None]
        variance_sums = weights @ self.features.take_sample(self.variance)
        moments = weighted_means.T @ weighted_means + np.diag(variance_sums)
        return moments.astype(np.float64), float(counts.sum())

    def update_prior_mean(self, coefficients: np.ndarray, indices: np.ndarray | None = None) -> None:
        """Set prior_mean = raw features @ coefficients, for all elements or those at `indices`."""
        multiply_rows(self.features.raw, coefficients, self.prior_mean, indices)

    def rescale(self, scale: float) -> None:
        """Multiply the values by `scale`."""
        self.mean *= np.float32(scale)
        self.variance *= np.float32(scale**2)

    def _compute_data_weights(self, prior_variance: np.ndarray) -> np.ndarray:
        """Return 1 - posterior variance / prior variance [sampled element, column]."""
        weights = self.features.take_sample(self.variance)
        weights *= -1 / prior_variance
        weights += 1
        return np.maximum(weights, 1e-4, out=weights)


class RegressionPrior:
    """The estimated hyperparameters of one prior.

    Args:
        variance: [column], the initial prior variance of the values.
        initial_mean: if not None, the intercept starts at this value and is almost unpenalized.

    Attributes:
        slopes: [slope, column], of the whitened features. Slope 0 is the intercept.
        variance, slope_variance: [column].
    """

    def __init__(self, whitening: Whitening, variance: np.ndarray, initial_mean: float | None = None) -> None:
        self.whitening = whitening
        self.variance = variance.astype(np.float32)
        self.slopes = np.zeros((whitening.matrix.shape[1], len(variance)), np.float32)
        self.slope_variance = self.variance * np.float32(whitening.sample_size * _INITIAL_EXPLAINED_PROPORTION)
        self._has_free_mean = initial_mean is not None
        self._newton = AdaptiveDiagonalNewton(1, self.slopes.size, max_step_length=1)
        self.shift_mean(initial_mean or 0.0)

    @property
    def penalty(self) -> np.ndarray:
        """The ridge penalty [slope, column]: the values' prior variance divided by the slope's."""
        penalty = self.variance / (self.whitening.singular_values * self.slope_variance)
        if self._has_free_mean:
            penalty[0] = self.variance / (100 * self.whitening.sample_size)
        return penalty

    @property
    def coefficients(self) -> np.ndarray:
        """The regression coefficients [raw feature, column]."""
        return self.whitening.matrix @ self.slopes

    def compute_direction(self, statistics: PriorStatistics) -> np.ndarray:
        """Return the slopes' diagonal Newton direction [slope, column], with the values integrated out."""
        penalty = self.penalty
        gradient = statistics.feature_products - penalty * self.slopes
        return gradient / (statistics.slope_information + _SLOPE_DAMPING + penalty)

    def update(self, statistics: PriorStatistics, data_curvature: np.ndarray, min_variance: float | None) -> np.ndarray:
        """Update the slopes and the variances, and return the slopes' step [slope, column].

        Args:
            data_curvature: [column], the rows' curvature along `compute_direction(statistics)`.
            min_variance: the lower bound of `variance`. None holds `variance` fixed.
        """
        penalty = self.penalty
        gradient = statistics.feature_products - penalty * self.slopes
        direction = self.compute_direction(statistics)
        curvature = data_curvature + (penalty * direction**2).sum(axis=0)
        direction *= (gradient * direction).sum(axis=0) / (curvature + 1e-30)  # an exact line search in each column

        # Columns that the same ratings inform would each make the whole correction. The adaptive length detects that.
        inverse_hessian = np.divide(direction, gradient, out=np.zeros_like(direction), where=gradient != 0)
        norm_weights = np.tile(1 / (self.whitening.sample_size * self.variance.sum()), direction.size)
        step = self._newton.compute_step(
            (gradient / self.variance).reshape(1, -1),
            (inverse_hessian * self.variance).reshape(1, -1),
            norm_weights,
            _SLOPE_TRUST_RADIUS,
        ).reshape(direction.shape)
        self.slopes += step

        slope_data_weights = statistics.slope_information / (statistics.slope_information + penalty)
        self._update_variances(statistics, slope_data_weights, min_variance)
        return step

    def shift_mean(self, shift: float) -> None:
        """Add `shift` to every element's prior mean."""
        self.slopes[0] += shift / self.whitening.matrix[0, 0]

    def transform_columns(self, matrix: np.ndarray) -> None:
        """Change to the prior of row @ matrix, keeping only the diagonals of the covariances."""
        matrix = matrix.astype(np.float32)
        self.slopes = self.slopes @ matrix
        self.variance = self.variance @ matrix**2
        self.slope_variance = self.slope_variance @ matrix**2
        last_step = self._newton.last_step
        last_step[:] = (last_step.reshape(self.slopes.shape) @ matrix).ravel()

    def _update_variances(
        self, statistics: PriorStatistics, slope_data_weights: np.ndarray, min_variance: float | None
    ) -> None:
        """Set each variance to sum of squares / effective number of parameters (MacKay 1992).

        This fixed-point update approaches a variance of 0 much faster than EM's.
        """
        slope_squares = (self.slopes**2 / self.whitening.singular_values)[1:].sum(axis=0) / self.slope_variance
        slope_ratio = (slope_squares + 1e-9) / (slope_data_weights[1:].sum(axis=0) + 1e-9)
        slope_variance = self.slope_variance * _clip_variance_ratio(slope_ratio)
        if min_variance is not None:
            parameter_count = statistics.effective_parameter_count
            degrees_of_freedom = np.maximum(parameter_count - slope_data_weights.sum(axis=0), parameter_count / 4)
            ratio = (statistics.sum_of_squares / self.variance + 1) / (degrees_of_freedom + 1)
            self.variance = np.maximum(self.variance * _clip_variance_ratio(ratio), min_variance, dtype=np.float32)
        self.slope_variance = np.maximum(slope_variance, self.variance / 100)


class Population(NamedTuple):
    """A prior together with the posteriors of all its elements, in one process."""

    prior: RegressionPrior
    posterior: RowPosteriors

    @classmethod
    def from_features(cls, features: RegressionFeatures, prior_variance: np.ndarray) -> Population:
        """Return a population with zero means, and one column for each entry of `prior_variance`."""
        return cls(RegressionPrior(features.whitening, prior_variance), RowPosteriors(features, len(prior_variance)))

    def update_prior(self, min_variance: float | None) -> None:
        """Update the prior, and move each posterior mean by its prior mean's change times its shrinkage factor."""
        prior, posterior = self
        previous_variance = prior.variance
        statistics = posterior.compute_prior_statistics(previous_variance)
        curvature = posterior.compute_directional_curvature(prior.compute_direction(statistics), previous_variance)
        coefficient_step = prior.whitening.matrix @ prior.update(statistics, curvature, min_variance)
        shrinkage = np.minimum(posterior.variance / previous_variance, 1)
        posterior.mean += posterior.features.raw @ coefficient_step * shrinkage

    def transform_columns(self, matrix: np.ndarray) -> None:
        """Multiply each row by `matrix`, keeping only the diagonals of the covariances.

        The caller must then call `posterior.update_prior_mean`.
        """
        prior, posterior = self
        matrix = matrix.astype(np.float32)
        prior.transform_columns(matrix)
        multiply_rows(posterior.mean, matrix, posterior.mean)
        multiply_rows(posterior.variance, matrix**2, posterior.variance)

    def rescale(self, scale: float) -> None:
        """Multiply the values by `scale`, in the prior and the posteriors."""
        self.prior.transform_columns(scale * np.eye(len(self.prior.variance)))
        self.posterior.rescale(scale)

    def compute_prior_gradient(self) -> np.ndarray:
        """Return the log prior's gradient [element, column] at the posterior means."""
        return (self.posterior.prior_mean - self.posterior.mean) / self.prior.variance


def sample_prior_variance(
    sum_of_squares: np.ndarray, value_count: int, prior_scale: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw variances from their conjugate posteriors, given the sums of squares of `value_count` normal values.

    The prior is a scaled inverse chi-squared distribution, equivalent to a few values of variance `prior_scale`.
    """
    chi_squared = rng.chisquare(value_count + _VARIANCE_PRIOR_DEGREES_OF_FREEDOM, np.shape(sum_of_squares))
    return (sum_of_squares + _VARIANCE_PRIOR_DEGREES_OF_FREEDOM * prior_scale) / chi_squared


def compute_data_precision(posterior_variance: np.ndarray, prior_variance: np.ndarray | float) -> np.ndarray:
    """Return the likelihood's precision: the posterior's minus the prior's, and at least 0."""
    return np.maximum(1 / posterior_variance - 1 / prior_variance, 0)


def _clip_variance_ratio(ratio: np.ndarray) -> np.ndarray:
    return np.clip(ratio, 1 / _MAX_VARIANCE_RATIO, _MAX_VARIANCE_RATIO)
