"""The link constants, the layout of the link buffer, and the result type that all links share.

The link buffer is a float32 array [LINK_BUFFER_ROW_COUNT, step, lane] that holds the per-step inputs, outputs and
intermediate values of one tile.
"""

from typing import NamedTuple

from fastrater_kernels.simd import FloatVector

ADJACENT, CUMULATIVE, SUCCESS, FAILURE, LATENT_CATEGORY = range(5)

# Rows with an entry per step.
THRESHOLD = 0  # the input of every link
STEP_GRADIENT = 1  # d log-likelihood / d z_k
HESSIAN_OPERAND = 2  # the input of `multiply_hessian`
HESSIAN_PRODUCT = 3  # the output of `multiply_hessian`
SOFTPLUS_DERIVATIVE_COMPLEMENT = 4  # written by `order_thresholds`, for its derivatives
HESSIAN_FACTOR = 5  # written by `evaluate_link`: P(X > k) for the adjacent link, or else the diagonal part
HESSIAN_COUPLING = 6  # written by `evaluate_link`: the cumulative link's coupling of steps k - 1 and k
THRESHOLD_GAP = 7  # an input of the cumulative link: threshold_k - threshold_(k - 1), without cancellation error
STEP_LOG_LIKELIHOOD_RATIO = 8  # an input of the latent category link
CATEGORY_ODDS = 9  # the adjacent link's P(X = k + 1) / P(X = 0) at location 0
CACHED_THRESHOLD = 10  # the thresholds from which CATEGORY_ODDS was computed

# Rows with a single entry, written by `prepare_link`. The adjacent and the cumulative link use the same four rows.
CACHED_SLOPE, CACHED_MAX_CATEGORY, MAX_SAFE_LOGIT, OBSERVED_CATEGORY_ODDS = range(11, 15)
LOWER_THRESHOLD, UPPER_THRESHOLD, GAP_FACTOR, GAP_FACTOR_LOG_DERIVATIVE = range(11, 15)

# A second copy of the rows up to HESSIAN_FACTOR, for the posterior of a latent category.
POSTERIOR_ROW_OFFSET = 15
EXCEEDANCE_PROBABILITY = POSTERIOR_ROW_OFFSET + HESSIAN_FACTOR  # the posterior P(X > k)
LINK_BUFFER_ROW_COUNT = POSTERIOR_ROW_OFFSET + HESSIAN_COUPLING

LOG_ZERO = -1e4  # a finite substitute for log(0)


class LinkDerivatives(NamedTuple):
    """A tile's log-likelihoods, and their first and negated second derivatives with respect to a shift of all z_k."""

    log_likelihood: FloatVector
    score: FloatVector
    information: FloatVector
