"""A reference implementation of the models in NumPy, from the papers' equations. It shares no code with the kernels."""

import numpy as np
from scipy.special import log_expit, logsumexp

RATER_MODELS = ["mfrm", "patz1999", "ueno2008", "uto2016", "gmfrm", "full"]
ITEM_MODELS = ["rasch", "andrich", "grouped", "pcm", "person-style", "steps-success", "steps-failure", "gpcm", "grm"]
MODELS = RATER_MODELS + ITEM_MODELS


def compute_log_probabilities(link, z):
    """Return the log probabilities [..., category] for the linear predictors z [..., threshold]."""
    zeros = np.zeros((*z.shape[:-1], 1))
    log_success = log_expit(z)
    log_failure = log_expit(-z)
    if link == "adjacent":  # Uto and Ueno, equation 4
        logits = np.concatenate([zeros, np.cumsum(z, axis=-1)], axis=-1)
        return logits - logsumexp(logits, axis=-1, keepdims=True)
    if link == "success":  # Linacre, equation 9: success at every lower step, then one failure
        return np.concatenate([zeros, np.cumsum(log_success, -1)], -1) + np.concatenate([log_failure, zeros], -1)
    if link == "failure":  # Linacre, equation 10: the same with the categories reversed
        return compute_log_probabilities("success", -z[..., ::-1])[..., ::-1]

    # Uto and Ueno, equation 2: a difference of cumulative probabilities, in the tail that avoids cancellation.
    log_upper = np.concatenate([zeros, log_success, zeros - np.inf], -1)  # log P(X >= k)
    log_lower = np.concatenate([zeros - np.inf, log_failure, zeros], -1)  # log P(X < k)
    with np.errstate(divide="ignore"):
        from_upper_tail = log_upper[..., :-1] + np.log(-np.expm1(log_upper[..., 1:] - log_upper[..., :-1]))
        from_lower_tail = log_lower[..., 1:] + np.log(-np.expm1(log_lower[..., :-1] - log_lower[..., 1:]))
    return np.where(log_upper[..., :-1] < np.log(0.5), from_upper_tail, from_lower_tail)


def order_thresholds(thresholds):
    """Return ascending thresholds with the same mean, by applying a softplus to each gap."""
    gaps = np.logaddexp(0, 8 * np.diff(thresholds)) / 8 + 1e-4
    cumulative_gaps = np.concatenate([np.zeros((*gaps.shape[:-1], 1)), np.cumsum(gaps, -1)], -1)
    return cumulative_gaps - cumulative_gaps.mean(-1, keepdims=True) + thresholds.mean(-1, keepdims=True)


def compute_rating_log_likelihoods(model_data, values, ability=None):
    """Return each rating's log-likelihood at `values`, in store order. `ability`, if passed, replaces all abilities."""
    layout = model_data.layout
    store = model_data.store
    rating_count = len(store)
    sums = {"location": 0.0, "slope": 0.0, "thresholds": np.zeros((rating_count, layout.threshold_count))}
    for term, block in layout.block_by_term.items():
        elements = store.columns[block.column_name] if block.facets else np.zeros(rating_count, int)
        is_replaced = term.is_ability and ability is not None
        term_values = ability if is_replaced else layout.get_term_view(term, values)[elements]
        sums[term.role] = sums[term.role] + term.sign * term_values
    location = np.broadcast_to(sums["location"], (rating_count, 1))
    log_slope = np.broadcast_to(sums["slope"], (rating_count, 1))

    if layout.item_max_categories is None:
        max_categories = np.full(rating_count, layout.threshold_count)
    else:
        max_categories = layout.item_max_categories[store.columns["item"]]
    log_likelihoods = np.empty(rating_count)
    for max_category in np.unique(max_categories):
        rows = max_categories == max_category
        thresholds = sums["thresholds"][rows, :max_category]
        if layout.link == "cumulative":
            thresholds = order_thresholds(thresholds)
        z = np.exp(log_slope[rows]) * (location[rows] - thresholds)
        categories = store.columns["category"][rows]
        log_likelihoods[rows] = compute_log_probabilities(layout.link, z)[np.arange(len(categories)), categories]
    return log_likelihoods


def compute_marginal_log_likelihood(model_data, values, person_sd, node_count=141):
    """Return the log-likelihood with the abilities integrated out on a uniform grid of +-7 SDs."""
    nodes = np.linspace(-7, 7, node_count)
    persons = model_data.store.columns["person"]
    log_likelihoods = np.column_stack(  # [person, node]
        [np.bincount(persons, compute_rating_log_likelihoods(model_data, values, node * person_sd)) for node in nodes]
    )
    log_weights = -(nodes**2) / 2 - logsumexp(-(nodes**2) / 2)
    return logsumexp(log_likelihoods + log_weights, axis=1).sum()


def compute_numerical_gradient(function, point, step=1e-5):
    """Return the central finite differences of `function` at `point`, as [coordinate, ...]."""
    offsets = step * np.eye(len(point))
    return np.array([(function(point + offset) - function(point - offset)) / (2 * step) for offset in offsets])
