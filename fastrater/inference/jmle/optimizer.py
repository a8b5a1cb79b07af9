"""Maximization of the joint likelihood by preconditioned L-BFGS, with the persons' measures profiled out."""

from collections import deque

import numpy as np

from fastrater.inference.jmle.measures import solve_score_equations
from fastrater.inference.marginal_map.curvature import InformationMatrix, LaplaceCovariance, count_dense_blocks
from fastrater.inference.marginal_map.likelihood import MarginalLikelihood
from fastrater.inference.optimize import Iterate, compute_lbfgs_direction, run_line_search
from fastrater.model.data import ModelData
from fastrater.model.identifiability import DesignNullSpace
from fastrater.model.likelihood import compute_element_sums

_STEP_TOLERANCE = 2e-5  # logits
_STALLED_STEP_TOLERANCE = 1e-3  # logits, for steps that have stopped shrinking
_MAX_STEP = 1.0  # logits
# A step that is this long, and increases the log-likelihood by this little, implies a standard error over 30 logits.
_MIN_DIVERGENT_STEP = 0.1
_MAX_DIVERGENT_INCREASE = 1e-5

_REFRESH_DISTANCE = 0.3  # the root mean square change that makes the Hessian stale, in multiples of the logit scale
_MAX_DISPERSION_RATIO = 3.0  # of the score variance to the binomial variance; short scales stay below it
_DAMPING_PER_RATING = 1e-5  # a precision, which suppresses steps along the likelihood's null space
# Convergence this slow indicates a long chain of weakly linked raters, which justifies a larger dense matrix.
_DENSE_HESSIAN_ITERATION = 60
_ENLARGED_DENSE_VALUE_COUNT = 5_000

_HISTORY_LENGTH = 20
_MAX_LINE_SEARCH_EVALUATIONS = 10
_ROUNDING_ERROR_PER_RATING = 1e-7  # of the log-likelihood


class JmleOptimizer:
    """The state of the optimization of the profile likelihood, which `run_iteration` advances.

    Attributes:
        parameters: the unconstrained structural parameters.
        values: their constrained values, followed by the persons' maximum likelihood measures.
        has_diverged: whether the likelihood increases towards infinite measures (separation).
    """

    def __init__(self, model_data: ModelData, null_space: DesignNullSpace) -> None:
        layout = model_data.layout
        self.model_data = model_data
        self.parameterization = model_data.parameterization
        self.null_space = null_space
        self.iteration_count = 0
        self.has_diverged = False

        rating_counts = model_data.store.count_ratings("person")
        is_unanchored = layout.get_term_view(layout.ability_term, self.parameterization.free_mask)[:, 0]
        self._free_mask = self.parameterization.free_mask[layout.structural_slice]
        self._free_person_mask = (rating_counts > 0) & is_unanchored
        self._anchored_rating_proportion = rating_counts[~self._free_person_mask].sum() / rating_counts.sum()
        self._history: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=_HISTORY_LENGTH)
        self._previous_step_norm = np.inf
        self._dense_block_count = count_dense_blocks(model_data)
        self._hessian_parameters = np.full(layout.structural_value_count, np.inf)  # stale in the first iteration
        self._logit_scale = _compute_logit_scale(layout.latent_block.elements.category_counts.sum(axis=0) + 0.5)

        initial_parameters = self._compute_initial_parameters()
        self.values = self.parameterization.constrain(initial_parameters)
        self._evaluate_likelihood(initial_parameters[layout.structural_slice])

    def run_iteration(self) -> bool:
        """Take one L-BFGS step, and return whether the estimates have converged or diverged."""
        if not self._free_mask.any():
            return True
        self.iteration_count += 1
        should_enlarge = self.iteration_count == _DENSE_HESSIAN_ITERATION
        if should_enlarge:
            blocks = self.model_data.layout.structural_blocks
            self._dense_block_count = sum(block.stop <= _ENLARGED_DENSE_VALUE_COUNT for block in blocks)
        distance = np.sqrt(np.mean((self.parameters - self._hessian_parameters) ** 2))
        if should_enlarge or distance > _REFRESH_DISTANCE * self._logit_scale:
            self._update_hessian()

        step = compute_lbfgs_direction(self.gradient, self._history, self._covariance.multiply) * self._free_mask
        predicted_increase = self.gradient @ step
        step_norm = self._compute_step_norm(step)
        self.has_diverged = predicted_increase < _MAX_DIVERGENT_INCREASE and step_norm > _MIN_DIVERGENT_STEP
        self._take_step(step / max(np.abs(step).max() / _MAX_STEP, 1))

        # In a weakly linked design, float32 rounding keeps the steps above _STEP_TOLERANCE.
        has_stalled = self._previous_step_norm < step_norm < _STALLED_STEP_TOLERANCE
        self._previous_step_norm = step_norm
        is_increase_negligible = predicted_increase < 1e-7 + 1e-11 * len(self.model_data.store)
        return self.has_diverged or ((step_norm < _STEP_TOLERANCE or has_stalled) and is_increase_negligible)

    def _compute_initial_parameters(self) -> np.ndarray:
        """Return thresholds from the log ratios of adjacent counts, and measures from the log odds of mean scores."""
        layout = self.model_data.layout
        values = self.parameterization.constrain(self.parameterization.prior.mean).copy()
        categories = np.arange(layout.threshold_count + 1)
        for term, block in layout.block_by_term.items():
            counts = block.elements.category_counts + 0.5
            if term.role == "thresholds":
                layout.get_term_view(term, values)[:] = np.log(counts[:, :-1] / counts[:, 1:])
            elif not self.model_data.anchors:  # with anchors, the origin is not yet known
                log_odds = self._logit_scale * np.log((counts @ categories) / (counts @ categories[::-1]))
                measures = log_odds if term.is_ability else log_odds - log_odds.mean()
                layout.get_term_view(term, values)[:, 0] = term.sign * measures
        return self.parameterization.unconstrain(values)

    def _compute_step_norm(self, step: np.ndarray) -> float:
        """Return the maximum norm of the values' step, after removing the mean step of each of the design's groups."""
        layout = self.model_data.layout
        value_step = self.parameterization.constrain(step)
        for term in layout.terms:
            if term.role == "location" and not term.is_ability:
                facet_slice = self.null_space.facet_slices[term.facets[0]]
                group_indices = self.null_space.group_indices[facet_slice]
                rated_mask = self.null_space.rated_mask[facet_slice]
                term_step = layout.get_term_view(term, value_step)[:, 0]
                group_sizes = np.maximum(np.bincount(group_indices, rated_mask), 1)
                group_means = np.bincount(group_indices, term_step) / group_sizes
                term_step -= rated_mask * group_means[group_indices]
        return float(np.abs(value_step).max())

    def _evaluate_likelihood(self, parameters: np.ndarray) -> Iterate:
        """Set `parameters`, solve for the persons' measures, and return the profile log-likelihood and its gradient."""
        layout = self.model_data.layout
        self.parameters = parameters
        self.values[layout.structural_slice] = self.parameterization.constrain(parameters)
        information, log_likelihoods = solve_score_equations(
            self.model_data, self.values, layout.ability_term, self._free_person_mask
        )
        self.log_likelihood = log_likelihoods.sum()
        self._mean_person_information = information.mean()

        value_gradient = np.zeros(len(parameters))
        for block in layout.structural_blocks:
            if block.get_view(self._free_mask).any():
                sums = compute_element_sums(self.model_data, self.values, block, with_information=False)
                block.get_view(value_gradient)[:] = sums.gradient
        self.gradient = self.parameterization.unconstrain_gradient(value_gradient) * self._free_mask
        return Iterate(parameters, self.log_likelihood, self.gradient)

    def _update_hessian(self) -> None:
        """Recompute the preconditioner at the current values, and clear the L-BFGS history."""
        # The curvature pass treats every person as free, so a prior of similar strength approximates the anchors.
        proportion = self._anchored_rating_proportion
        ability_precision = self._mean_person_information * proportion / (1.001 - proportion)
        likelihood = MarginalLikelihood(self.model_data).set_values(self.values, ability_precision + 1e-9)
        blocks = self.model_data.layout.structural_blocks
        rating_counts = np.concatenate(
            [block.elements.category_counts.sum(axis=1).repeat(block.width) for block in blocks]
        )
        damping = np.where(self._free_mask, _DAMPING_PER_RATING * (rating_counts + 1), np.inf)
        self._covariance = LaplaceCovariance(InformationMatrix(likelihood, self._dense_block_count), damping)
        self._hessian_parameters = self.parameters
        self._history.clear()

    def _take_step(self, step: np.ndarray) -> None:
        """Move the parameters by a line search along `step`, and update the L-BFGS history."""
        rounding_error = _ROUNDING_ERROR_PER_RATING * len(self.model_data.store) + 1e-5
        start = Iterate(self.parameters, self.log_likelihood, self.gradient)
        end = run_line_search(
            self._evaluate_likelihood,
            start,
            step,
            min_increase=rounding_error,
            max_decrease=rounding_error,
            max_evaluation_count=_MAX_LINE_SEARCH_EVALUATIONS,
        )
        self._history.append((end.position - start.position, start.gradient - end.gradient))


def _compute_logit_scale(category_counts: np.ndarray) -> float:
    """Return the change in logits, at most 1, that is equivalent to 1 logit on a short scale.

    It is below 1 on a long scale whose scores are overdispersed relative to a binomial distribution.
    """
    categories = np.arange(len(category_counts))
    max_category = len(category_counts) - 1
    mean = np.average(categories, weights=category_counts)
    variance = np.average((categories - mean) ** 2, weights=category_counts)
    binomial_variance = mean * (max_category - mean) / max_category
    return min(_MAX_DISPERSION_RATIO * binomial_variance / variance, 1.0)
