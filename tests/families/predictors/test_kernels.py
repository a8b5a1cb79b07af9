"""The predictors' kernels against NumPy reference implementations."""

import numpy as np
import pytest
from scipy.special import expit, logsumexp

import fastrater as fr
from fastrater.families.boltzmann.likelihood import GAIN_PRIOR_SD, BoltzmannLikelihood, compute_hidden_inputs
from fastrater.families.lowrank.passes import ChunkedRatings, allocate_float32, pad_rows
from fastrater.families.lowrank.persons import update_person_posteriors
from fastrater_kernels.boltzmann import DAMPINGS, LOG_LIKELIHOOD, SCORE, WEIGHT_SCORE
from fastrater_kernels.lowrank.hmc import LikelihoodSums, PersonHmcState, run_person_hmc_steps
from fastrater_kernels.lowrank.variational import FIRST_STEP_GRADIENT, ElementPosteriors, PersonPosteriors

THRESHOLDS = np.array([-1.0, -0.3, 0.2, 1.1])
CATEGORIES = np.arange(5)


def compute_log_probabilities(location):
    """Return the adjacent-category link's log probabilities [..., category]."""
    logits = location[..., None] * CATEGORIES - np.cumsum([0, *THRESHOLDS])
    return logits - logsumexp(logits, axis=-1, keepdims=True)


def compute_step_gradients(scores, probabilities):
    """Return [score > k] - P(category > k), as [..., step]."""
    return (scores[:, None] > CATEGORIES[:-1]) - (1 - probabilities.cumsum(axis=-1)[..., :-1])


def get_columns(store):
    return (store.columns[name].astype(int) for name in ("person", "item", "category"))


@pytest.mark.parametrize("width", [32, 64])
def test_variational_pass_matches_dense_newton_step(simulate_low_rank, width):
    person_count = 7
    ratings = ChunkedRatings(simulate_low_rank(person_count, 90, 40, skew=0.5)[0].store, ["item"])
    persons, items, scores = get_columns(ratings.store)
    rng = np.random.default_rng(0)
    abilities = rng.normal(0, 0.5, person_count)
    measures = rng.normal(0, 0.5, ratings.item_count)
    person_factors = rng.normal(0, 0.5, (person_count, width))
    item_factors = rng.normal(0, 0.2, (ratings.item_count, width))
    item_factor_variance = rng.uniform(0, 0.01, item_factors.shape)
    posteriors = PersonPosteriors(
        ability=abilities.astype(np.float32),
        ability_variance=allocate_float32(person_count),
        ability_prior_mean=allocate_float32(person_count),
        ability_precision=2.0,
        factors=pad_rows(person_factors),
        factor_variance=allocate_float32(person_count, width),
        factor_prior_mean=allocate_float32(person_count, width),
        factor_precision=np.ones(width, np.float32),
        free_mask=np.ones(width, np.float32),
        location_variance=np.full(person_count, 0.05, np.float32),
        use_variance=1.0,
    )
    elements = ElementPosteriors(
        measure=measures.astype(np.float32),
        location_variance=np.full(ratings.item_count, 0.04, np.float32),
        item_factors=pad_rows(item_factors),
        item_factor_variance=pad_rows(item_factor_variance),
    )

    sums = update_person_posteriors(
        ratings, posteriors, elements, THRESHOLDS, cg_iteration_count=60, trust_radius=100.0
    )

    locations = abilities[persons] + measures[items] + (person_factors[persons] * item_factors[items]).sum(axis=1)
    location_sd = np.sqrt(0.05 + 0.04)
    probabilities = np.exp(compute_log_probabilities(locations + np.array([[-location_sd], [location_sd]])))
    residuals = scores - (probabilities @ CATEGORIES).mean(axis=0)
    weights = (probabilities @ CATEGORIES**2 - (probabilities @ CATEGORIES) ** 2).mean(axis=0)
    expected_step_gradient = compute_step_gradients(scores, probabilities.mean(axis=0)).sum(axis=0)
    np.testing.assert_allclose(sums.totals[FIRST_STEP_GRADIENT:], expected_step_gradient, atol=1e-3)

    expected_item_gradient = np.zeros_like(item_factors)
    expected_element_sums = np.zeros((ratings.item_count, 2))
    for person in range(person_count):
        rows = persons == person
        rated_items = items[rows]
        design = np.column_stack([np.ones(rows.sum()), item_factors[rated_items]])
        initial_mean = np.append(abilities[person], person_factors[person])
        ridge = np.append(2, 1 + weights[rows] @ item_factor_variance[rated_items])
        hessian = design.T * weights[rows] @ design + np.diag(ridge)
        step = np.linalg.solve(hessian, design.T @ residuals[rows] - ridge * initial_mean)
        expected_mean = initial_mean + step
        actual_mean = np.append(posteriors.ability[person], posteriors.factors[person])
        np.testing.assert_allclose(actual_mean, expected_mean, atol=1e-3)
        np.testing.assert_allclose(posteriors.factor_variance[person], 1 / np.diag(hessian)[1:], rtol=1e-4)

        updated_residuals = residuals[rows] - weights[rows] * (design @ step)
        penalty = np.outer(weights[rows], posteriors.factor_variance[person]) * item_factors[rated_items]
        expected_item_gradient[rated_items] += np.outer(updated_residuals, expected_mean[1:]) - penalty
        expected_element_sums[rated_items] += np.column_stack([updated_residuals, weights[rows]])
    np.testing.assert_allclose(sums.item_gradient, expected_item_gradient, atol=5e-3)
    np.testing.assert_allclose(sums.elements, expected_element_sums, atol=5e-3)


def test_person_hmc_matches_grid_posterior():
    """Sample many copies of one person, with step sizes large enough that rejections affect the result."""
    person_count = 20_000
    scores = np.array([4, 3, 4, 0])
    item_factors = np.array([[1.0], [0.5], [0.8], [-0.7]])
    store = fr.Ratings.from_arrays(
        person=np.arange(person_count).repeat(4),
        item=np.tile(range(4), person_count),
        score=np.tile(scores, person_count),
        scale="0-4",
    ).store
    ratings = ChunkedRatings(store, ["item"])
    state = PersonHmcState(
        ability=allocate_float32(person_count),
        ability_prior_mean=allocate_float32(person_count),
        ability_precision=1.0,
        factors=allocate_float32(person_count, 32),
        factor_prior_mean=allocate_float32(person_count, 32),
        factor_precision=np.ones(32, np.float32),
        free_mask=(np.arange(32) == 0).astype(np.float32),
        information=np.ones(person_count, np.float32),
        item_mean_squares=np.ones(32, np.float32),
        step_size=allocate_float32(person_count),
        acceptance_probability=allocate_float32(person_count),
    )
    acceptance_rates = []
    for key in np.arange(1, 31, dtype=np.uint64) * np.uint64(2**50 + 12345):

        def process_chunk(persons, buffer, key=key):
            sums = LikelihoodSums(np.zeros((4, 2)), allocate_float32(4, 32), np.zeros(4), allocate_float32(4, 32))
            run_person_hmc_steps(
                ratings.arrays, persons, state, allocate_float32(4), pad_rows(item_factors), key, 3, buffer, sums
            )
            return sums

        state.step_size[:] = np.random.default_rng(key).uniform(0.3, 1.1)
        sums = LikelihoodSums(*ratings.run_pass(process_chunk, width=32, link_parameters=THRESHOLDS))
        acceptance_rates.append(state.acceptance_probability.mean())

        log_probabilities = compute_log_probabilities(state.ability[:, None] + state.factors[:, :1] * item_factors.T)
        log_likelihoods = log_probabilities[:, range(4), scores]
        residuals = scores - np.exp(log_probabilities) @ CATEGORIES
        expected_element_sums = np.column_stack([log_likelihoods.sum(axis=0), residuals.sum(axis=0)])
        expected_step_gradient = compute_step_gradients(scores, np.exp(log_probabilities)).sum(axis=(0, 1))
        np.testing.assert_allclose(sums.elements, expected_element_sums, atol=0.05)
        np.testing.assert_allclose(sums.item_gradient, residuals.T @ state.factors, rtol=1e-4, atol=0.05)
        np.testing.assert_allclose(sums.step_gradient, expected_step_gradient, atol=0.05)
    assert min(acceptance_rates) < 0.9

    ability_grid, factor_grid = np.mgrid[-5:5:201j, -5:5:201j]
    log_likelihood = sum(
        compute_log_probabilities(ability_grid + factor_grid * item_factor)[..., score]
        for item_factor, score in zip(item_factors[:, 0], scores, strict=True)
    )
    density = np.exp(log_likelihood - (ability_grid**2 + factor_grid**2) / 2)
    for grid, draws in [(ability_grid, state.ability), (factor_grid, state.factors[:, 0])]:
        expected_mean = np.average(grid, weights=density)
        expected_sd = np.sqrt(np.average((grid - expected_mean) ** 2, weights=density))
        assert abs(draws.mean() - expected_mean) < 4 * expected_sd / person_count**0.5
        assert abs(draws.std() - expected_sd) < 4 * expected_sd / (2 * person_count) ** 0.5


def test_boltzmann_likelihood_and_gradients_match_leave_one_out_reference(simulate_low_rank):
    ratings = ChunkedRatings(simulate_low_rank(9, 50, 35)[0].store, ["item"])
    persons, items, scores = get_columns(ratings.store)
    rng = np.random.default_rng(0)
    tables = [rng.normal(0, 0.6, (9, 2)), rng.normal(0, 0.6, (ratings.item_count, 2))]
    gains = rng.normal(0, 3, 5)
    residuals = scores - np.exp(compute_log_probabilities(tables[0][persons, 0] + tables[1][items, 0])) @ CATEGORIES
    features = [np.ones(len(scores))]
    for codes, weights in [(persons, tables[1][items, 1]), (items, tables[0][persons, 1])]:
        other_ratings_mask = (codes[:, None] == codes) & ~np.eye(len(codes), dtype=bool)
        weighted_sums = other_ratings_mask @ (weights * residuals)
        features += [weighted_sums / (other_ratings_mask.sum(axis=1) + damping) for damping in DAMPINGS]

    def compute_log_likelihood(person_table, item_table, gains):
        location, weight = (person_table[persons] + item_table[items]).T
        on_probability = expit(gains @ features)
        off_likelihood, on_likelihood = (
            np.exp(compute_log_probabilities(location + sign * weight / 2))[range(len(scores)), scores]
            for sign in (-1, 1)
        )
        return np.log((1 - on_probability) * off_likelihood + on_probability * on_likelihood).sum()

    inputs = compute_hidden_inputs(ratings, tables, THRESHOLDS)
    likelihood = BoltzmannLikelihood(ratings, tables, inputs, gains, THRESHOLDS)
    actual_log_likelihood = likelihood.compute_element_sums(0)[:, LOG_LIKELIHOOD].sum()
    assert actual_log_likelihood == pytest.approx(compute_log_likelihood(*tables, gains), abs=1e-2)

    parameters = [*tables, gains]
    gradients = [likelihood.compute_element_sums(facet)[:, [SCORE, WEIGHT_SCORE]] for facet in (0, 1)]
    gradients.append(likelihood.compute_gain_density().gradient + gains / GAIN_PRIOR_SD**2)
    for index, gradient in enumerate(gradients):
        direction = rng.standard_normal(gradient.shape)
        lower, upper = (
            compute_log_likelihood(*parameters[:index], parameters[index] + step * direction, *parameters[index + 1 :])
            for step in (-1e-5, 1e-5)
        )
        assert (gradient * direction).sum() == pytest.approx((upper - lower) / 2e-5, abs=1e-2)


@pytest.mark.parametrize("model", ["knn", "knn-person"])
def test_neighbor_term_matches_dense_similarity_matrix(movie_data, get_fit, model):
    training, held_out, _ = movie_data
    fit = get_fit(model)
    residuals, rated_mask = np.zeros((2, 300, 80))
    cells = training.facets["person"].codes, training.facets["item"].codes
    residuals[cells] = training.categories - get_fit("andrich").predict(training)
    rated_mask[cells] = 1
    codes = {name: facet.codes[:200].astype(np.int32) for name, facet in held_out.facets.items()}
    rows = codes["person"]
    columns = codes["item"]
    if model == "knn-person":
        residuals = residuals.T
        rated_mask = rated_mask.T
        rows, columns = columns, rows

    similarity_matrix = np.maximum(residuals.T @ residuals / (rated_mask.T @ rated_mask + 100), 0)
    similarities = similarity_matrix[columns] * rated_mask[rows]
    similarities *= similarities >= np.sort(similarities, axis=1)[:, [-40]]
    gain, damping = fit._state.result.family_arrays["neighbours"]
    expected = gain * (similarities * residuals[rows]).sum(axis=1) / (similarities.sum(axis=1) + damping)
    assert expected.std() > 0.2
    np.testing.assert_allclose(fit._state.distribution.location_offset(codes)[0], expected, atol=1e-4)
