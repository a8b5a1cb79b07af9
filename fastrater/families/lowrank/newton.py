"""Diagonal Newton steps with an adaptive step length for each row."""

import numpy as np

_TRUST_RADIUS = 1.5  # the largest change of a location in one step, in standard errors of one rating
_MIN_STEP_LENGTH = 0.02


class AdaptiveDiagonalNewton:
    """A maximizer of many rows at once, by a diagonal approximation of each row's Hessian.

    That approximation overshoots when coordinates are correlated, as when an item's raters have similar factors.
    The next gradient measures the overshoot at no extra cost: if the directional derivative along the last step is
    now r times what it was, the row's step length is divided by 1 - r / 2, a damped secant correction.

    Attributes:
        last_step: [row, coordinate]. A caller that changes the basis of the coordinates must transform it too.
    """

    def __init__(self, row_count: int, width: int, max_step_length: float = 1.5) -> None:
        self.last_step = np.zeros((row_count, width), np.float32)
        self._max_step_length = max_step_length
        self._step_length = np.ones(row_count, np.float32)
        self._directional_derivative = np.ones(row_count, np.float32)

    @property
    def predicted_gain(self) -> float:
        """The increase in log density that a quadratic model predicts for the last step, summed over rows."""
        return float(self._directional_derivative.sum(dtype=np.float64)) / 2

    def compute_step(
        self, gradient: np.ndarray, inverse_hessian: np.ndarray, norm_weights: np.ndarray, trust_radius: float
    ) -> np.ndarray:
        """Adapt the step lengths to `gradient`, and return the next step [row, coordinate].

        Args:
            gradient: [row, coordinate].
            inverse_hessian: [row, coordinate], the reciprocal of the negated Hessian's diagonal.
            norm_weights: [coordinate], the mean squared change of a location per unit step.
            trust_radius: the limit on each row's sqrt(step^2 @ norm_weights).
        """
        derivative_ratio = np.einsum("nk,nk->n", gradient, self.last_step) / self._directional_derivative
        step_length = self._step_length / (1 - np.clip(derivative_ratio, -3, 0.5) / 2)
        self._step_length = np.clip(step_length, _MIN_STEP_LENGTH, self._max_step_length)

        self.last_step = (gradient * inverse_hessian).astype(np.float32, copy=False)
        step_norm = np.sqrt(self.last_step**2 @ norm_weights + 1e-20)
        self.last_step *= np.minimum(self._step_length, trust_radius / step_norm)[:, None]
        self._directional_derivative = np.einsum("nk,nk->n", gradient, self.last_step) + 1e-12
        return self.last_step


def compute_trust_radius(rating_variance: float) -> float:
    """Return the trust radius in location units, given 1 / the Fisher information of one rating."""
    return _TRUST_RADIUS * np.sqrt(rating_variance)
