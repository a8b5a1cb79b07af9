"""The rater models in NumPyro, with optimised likelihoods, and with fastrater's priors and parameter names.

Arrays with one value per rating are [item, slot, person]. The "paper" convention is that of Uto and Ueno (2018).
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from numpyro import distributions as dist

from bench.adapters.nuts_layout import DenseRatings, build_contrast_matrix, build_threshold_covariance

INFINITE_THRESHOLD = 30.0  # a finite substitute for the outer bound of an end category


def declare_pooled_mfrm(ratings: DenseRatings) -> None:
    """Declare the default `mfrm`. The item and rater means are integrated out, so every direction is identified."""
    person_sd = jnp.exp(_sample_normal("log_person_sd"))
    item_sd = jnp.exp(_sample_normal("log_item_sd", mean=-0.5))
    rater_sd = jnp.exp(_sample_normal("log_rater_sd", mean=-0.5))
    origin_sd = jnp.sqrt(25 + item_sd**2 / ratings.item_count + rater_sd**2 / ratings.rater_count)
    origin = _sample_normal("origin", sd=origin_sd)
    person = _sample_normal("person", ratings.person_count, mean=origin, sd=person_sd)
    item = _sample_zero_sum("item_contrasts", ratings.item_count, sd=item_sd)
    rater = _sample_zero_sum("rater_contrasts", ratings.rater_count, sd=rater_sd)
    threshold_prior = dist.MultivariateNormal(0.0, build_threshold_covariance(ratings.threshold_count))
    thresholds = build_contrast_matrix(ratings.threshold_count) @ numpyro.sample("threshold_contrasts", threshold_prior)
    _add_adjacent_likelihood(ratings, person - rater[ratings.rater] - _broadcast_items(item), thresholds[None])
    _record_sites(
        item=item, rater=rater, thresholds=thresholds, person_sd=person_sd, item_sd=item_sd, rater_sd=rater_sd
    )


def declare_mfrm(ratings: DenseRatings) -> None:
    """Declare the many-facet Rasch model, with the first rater's severity fixed at 0."""
    person = _sample_normal("person", ratings.person_count)
    item = _sample_normal("item", ratings.item_count)
    rater = _prepend_zero(_sample_normal("other_raters", ratings.rater_count - 1))
    thresholds = _sample_zero_sum("threshold_contrasts", ratings.threshold_count)
    _add_adjacent_likelihood(ratings, person - rater[ratings.rater] - _broadcast_items(item), thresholds[None])
    _record_sites(rater=rater, thresholds=thresholds)


def declare_patz1999(ratings: DenseRatings) -> None:
    """Declare the generalised partial credit model with a severity for each item and rater."""
    person = _sample_normal("person", ratings.person_count)
    slope = _sample_item_slopes(ratings)
    # An item's difficulty is the mean of its standard normal step parameters.
    item = _sample_normal("item", ratings.item_count, sd=ratings.threshold_count**-0.5)
    thresholds = _sample_zero_sum("threshold_contrasts", ratings.item_count, ratings.threshold_count)
    severity = _prepend_zero(_sample_normal("other_raters", ratings.item_count, ratings.rater_count - 1))
    location = person - _broadcast_items(item) - severity[:, ratings.rater]
    _add_adjacent_likelihood(ratings, _broadcast_items(slope) * location, slope[:, None] * thresholds)
    _record_sites(item_x_rater=severity, item_thresholds=thresholds)


def declare_ueno2008(ratings: DenseRatings) -> None:
    """Declare the graded response model with thresholds per rater. The first rater's first threshold is -1."""
    person = _sample_normal("person", ratings.person_count)
    item = _sample_normal("item", ratings.item_count)
    slope = _sample_item_slopes(ratings)
    thresholds = _sample_ordered_thresholds(ratings.rater_count, ratings.threshold_count)
    rater = jnp.append(-1 - thresholds[0, 0], _sample_flat("other_raters", ratings.rater_count - 1))
    _add_threshold_prior(rater[:, None] + thresholds)
    bounds = _pad_thresholds(rater[:, None] + thresholds)
    lower = bounds[ratings.rater, ratings.score]
    upper = bounds[ratings.rater, ratings.score + 1]
    _add_cumulative_likelihood(ratings, _broadcast_items(slope), person - _broadcast_items(item), lower, upper)
    _record_sites(rater=rater, rater_thresholds=thresholds)


def declare_uto2016(ratings: DenseRatings) -> None:
    """Declare the graded response model with thresholds per item, and a severity and a slope per rater."""
    person = _sample_normal("person", ratings.person_count)
    item = _sample_flat("item", ratings.item_count)
    item_slope = _sample_item_slopes(ratings)
    thresholds = _sample_ordered_thresholds(ratings.item_count, ratings.threshold_count)
    rater = _prepend_zero(_sample_normal("other_raters", ratings.rater_count - 1))
    rater_slope = jnp.exp(_prepend_zero(_sample_normal("log_rater_slope", ratings.rater_count - 1, sd=0.5)))
    _add_threshold_prior(item[:, None] + thresholds)
    bounds = _pad_thresholds(item[:, None] + thresholds)
    item_index = _broadcast_items(np.arange(ratings.item_count))
    lower = bounds[item_index, ratings.score]
    upper = bounds[item_index, ratings.score + 1]
    slope = _broadcast_items(item_slope) * rater_slope[ratings.rater]
    _add_cumulative_likelihood(ratings, slope, person - rater[ratings.rater], lower, upper)
    _record_sites(rater=rater, rater_slope=rater_slope, item_thresholds=thresholds)


def declare_hrm(ratings: DenseRatings) -> None:
    """Declare the hierarchical rater model. The ideal category is discrete, so for NUTS it is marginalised out."""
    person = _sample_normal("person", ratings.person_count)
    item = _sample_normal("item", ratings.item_count)
    thresholds = _sample_zero_sum("threshold_contrasts", ratings.item_count, ratings.threshold_count)
    rater = _sample_normal("rater", ratings.rater_count)
    rater_sd = jnp.exp(_sample_normal("log_rater_sd", ratings.rater_count, sd=0.5))

    category = np.arange(ratings.threshold_count + 1)
    deviation = category - (category[:, None, None] - rater[:, None])  # [ideal category, rater, observed category]
    rater_probabilities = jax.nn.softmax(-0.5 * (deviation / rater_sd[:, None]) ** 2)
    rating_likelihoods = jnp.where(ratings.is_rated, rater_probabilities[:, ratings.rater, ratings.score], 1.0)
    ideal_likelihoods = rating_likelihoods.prod(axis=2)  # [ideal category, item, person]

    odds = jnp.exp(person - item[:, None])
    coefficients = jnp.exp(-_compute_prefix_sums(thresholds)).T[:, :, None]
    likelihood = _evaluate_polynomial(coefficients * ideal_likelihoods, odds) / _evaluate_polynomial(coefficients, odds)
    numpyro.factor("ratings", jnp.log(likelihood).sum())
    _record_sites(rater_spread=rater_sd, item_thresholds=thresholds)


MODELS = {  # by convention and name
    "default": {"mfrm": declare_pooled_mfrm},
    "paper": {
        "mfrm": declare_mfrm,
        "patz1999": declare_patz1999,
        "ueno2008": declare_ueno2008,
        "uto2016": declare_uto2016,
        "hrm": declare_hrm,
    },
}


# Likelihoods


def _add_adjacent_likelihood(ratings: DenseRatings, location: Array, thresholds: Array) -> None:
    """Add the adjacent-category log-likelihood, with one exponential and one logarithm per rating.

    P(k) is proportional to exp(k * location - sum(thresholds[:k])), so the normaliser is a polynomial in
    exp(location). `thresholds` is [item, threshold], or [1, threshold] if all items share them.
    """
    threshold_sums = _compute_prefix_sums(thresholds)
    category_masks = (ratings.is_rated & (ratings.score == category) for category in range(ratings.threshold_count + 1))
    category_counts = np.stack([mask.sum(axis=(1, 2)) for mask in category_masks], axis=1)  # [item, category]
    normalizer = _evaluate_polynomial(jnp.exp(-threshold_sums).T[:, :, None, None], jnp.exp(location))
    threshold_term = -(category_counts * threshold_sums).sum()
    _add_log_likelihood(ratings, ratings.score * location - jnp.log(normalizer), threshold_term)


def _add_cumulative_likelihood(
    ratings: DenseRatings, slope: Array, location: Array, lower: Array, upper: Array
) -> None:
    """Add the cumulative-logit log-likelihood, from only the two thresholds around each rating.

    P = sigmoid(slope * (location - lower)) - sigmoid(slope * (location - upper)), rearranged to avoid cancellation.
    """
    odds_below = jnp.exp(slope * (lower - location))
    odds_above = jnp.exp(slope * (location - upper))
    _add_log_likelihood(ratings, jnp.log((1 - odds_below * odds_above) / ((1 + odds_below) * (1 + odds_above))))


def _add_log_likelihood(ratings: DenseRatings, rating_terms: Array, aggregate_term: Array | float = 0.0) -> None:
    """Add `aggregate_term` and the sum of `rating_terms`, without the padding, to the log density."""
    if not ratings.is_rated.all():
        rating_terms = rating_terms * ratings.is_rated
    numpyro.factor("ratings", rating_terms.sum() + aggregate_term)


def _evaluate_polynomial(coefficients: Array, x: Array) -> Array:
    """Return sum_k coefficients[k] * x^k by Horner's rule."""
    value = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        value = value * x + coefficient
    return value


# Priors


def _sample_normal(name: str, *shape: int, mean: Array | float = 0.0, sd: Array | float = 1.0) -> Array:
    return numpyro.sample(name, dist.Normal(mean, sd).expand(shape).to_event())


def _sample_flat(name: str, *shape: int) -> Array:
    return numpyro.sample(name, dist.ImproperUniform(dist.constraints.real, (), shape))


def _sample_zero_sum(name: str, *shape: int, sd: Array | float = 1.0) -> Array:
    """Return normals minus their mean along the last axis."""
    return _sample_normal(name, *shape[:-1], shape[-1] - 1, sd=sd) @ build_contrast_matrix(shape[-1]).T


def _sample_item_slopes(ratings: DenseRatings) -> Array:
    log_slope = _sample_normal("log_item_slope", ratings.item_count, mean=0.1, sd=0.4)
    return numpyro.deterministic("item_slope", jnp.exp(log_slope))


def _sample_ordered_thresholds(set_count: int, threshold_count: int) -> Array:
    """Return ascending, zero-sum thresholds [set, threshold] under a flat prior."""
    log_gaps = _sample_flat("log_gaps", set_count, threshold_count - 1)
    numpyro.factor("jacobian", log_gaps.sum())
    thresholds = _compute_prefix_sums(jnp.exp(log_gaps))
    return thresholds - thresholds.mean(axis=1, keepdims=True)


def _add_threshold_prior(thresholds: Array) -> None:
    """Add the multivariate normal prior of Uto and Ueno's equation 17 on ordered `thresholds` [set, threshold]."""
    threshold_count = thresholds.shape[1]
    mean = np.interp(np.linspace(0, 3, threshold_count), range(4), [-1.5, -0.75, 0.75, 1.5])
    covariance = 0.16 + 0.09 * np.eye(threshold_count)
    numpyro.factor("prior", dist.MultivariateNormal(mean, covariance).log_prob(thresholds).sum())


# Array utilities


def _pad_thresholds(thresholds: Array) -> Array:
    """Return [set, threshold + 2], with the outer bounds of the end categories."""
    return jnp.pad(thresholds, ((0, 0), (1, 1)), constant_values=((0, 0), (-INFINITE_THRESHOLD, INFINITE_THRESHOLD)))


def _broadcast_items(values: Array | np.ndarray) -> Array:
    return values[:, None, None]


def _prepend_zero(values: Array) -> Array:
    return jnp.concatenate([jnp.zeros((*values.shape[:-1], 1)), values], axis=-1)


def _compute_prefix_sums(values: Array) -> Array:
    """Return the cumulative sums along the last axis, starting with the empty sum."""
    return _prepend_zero(jnp.cumsum(values, axis=-1))


def _record_sites(**values: Array) -> None:
    """Include derived parameters in the posterior draws."""
    for name, value in values.items():
        numpyro.deterministic(name, value)
