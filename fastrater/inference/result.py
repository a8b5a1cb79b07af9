"""The result that every estimator returns."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

ESTIMATE_COLUMNS = ("measure", "se", "lower", "upper", "rhat", "ess")  # the last axis of an estimate, as in the kernels
Z_95 = 1.959964  # the 97.5% quantile of the standard normal distribution
ITERATION_LIMIT_MESSAGE = "The iteration limit was reached before the estimates converged."

_MAX_LOG_HALF_WIDTH = 50  # prevents overflow in float32


@dataclass
class EstimationResult:
    """The estimates of one fit, with their convergence diagnostics.

    Attributes:
        estimates: by quantity, an array [..., column] with ESTIMATE_COLUMNS.
        convergence_message: the diagnostics, as sentences for the user.
        sweep_count: the sweeps of all chains, including warm-up; or an optimizer's iterations.
        log_likelihood: marginal for the method "em", and joint for "jmle".
        timings: seconds, by stage.
        family_arrays: what a family needs for prediction besides the estimates.
        element_annotations: arrays [element, ...], under keys such as "rater.subset".
        linking_ratings: new ratings that would connect subsets, each as a code by facet. None until computed.
        linking_ratings_suffice: whether those would connect all subsets.
    """

    estimates: dict[str, np.ndarray] = field(default_factory=dict)
    converged: bool = False
    convergence_message: str = ""
    sweep_count: int = 0
    log_likelihood: float | None = None
    timings: dict[str, float] = field(default_factory=dict)
    family_arrays: dict[str, np.ndarray] = field(default_factory=dict)
    element_annotations: dict[str, np.ndarray] = field(default_factory=dict)
    linking_ratings: list[dict[str, int]] | None = None
    is_linking_complete: bool = True

    @contextmanager
    def time_stage(self, stage: str) -> Iterator[None]:
        """Add the wall time of the `with` block to `timings[stage]`."""
        start_time = time.perf_counter()
        yield
        self.timings[stage] = self.timings.get(stage, 0.0) + time.perf_counter() - start_time


def build_normal_estimate(measure: np.ndarray, standard_error: np.ndarray, logarithmic: bool = False) -> np.ndarray:
    """Return an estimate [..., column] with a 95% normal interval, and NaN for R-hat and ESS.

    With `logarithmic`, `standard_error` is that of log(`measure`), and the interval is symmetric on the log scale.
    """
    half_width = Z_95 * standard_error
    missing = np.full_like(measure, np.nan)
    if logarithmic:
        factor = np.exp(np.minimum(half_width, _MAX_LOG_HALF_WIDTH))
        columns = [measure, measure * standard_error, measure / factor, measure * factor]
    else:
        columns = [measure, standard_error, measure - half_width, measure + half_width]
    return np.stack([*columns, missing, missing], axis=-1, dtype=np.float32)
