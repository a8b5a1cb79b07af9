"""The log marginal likelihood, by bridge sampling (Meng and Wong 1996) with the abilities integrated by quadrature.

A sample consists of the free structural parameters and the estimated log SDs. The proposal approximates the posterior:
it is normal in the log SDs, and Laplace's approximation in the parameters given the log SDs. The first half of the
posterior draws fits the proposal, and the second half enters the estimate.
"""

import math
from collections.abc import Iterator

import numpy as np
from scipy.linalg import cholesky
from scipy.linalg.lapack import dpotrs, dtrtrs

from fastrater.inference.marginal_map.curvature import InformationMatrix
from fastrater.inference.marginal_map.likelihood import MarginalLikelihood

_MAX_DIMENSION = 1_000
_MAX_SAMPLE_COUNT = 250  # from the posterior, and again from the proposal
_PROPOSAL_INFLATION = 1.1  # the SD of the log SDs in the proposal, relative to the posterior
_MAX_ITERATION_COUNT = 100
_TOLERANCE = 1e-9
_MIN_LOG_LIKELIHOOD = -1e30  # replaces a value that is not finite


def supports_bridge_sampling(likelihood: MarginalLikelihood) -> bool:
    """Return whether the structural parameters number at most `_MAX_DIMENSION`, and none is nested in persons."""
    layout = likelihood.model_data.layout
    has_nested_block = any(block.is_nested_in_persons for block in layout.structural_blocks)
    return layout.structural_value_count <= _MAX_DIMENSION and not has_nested_block


def estimate_log_marginal_likelihood(
    likelihood: MarginalLikelihood, draws: np.ndarray, log_sd: np.ndarray, seed: int
) -> tuple[float, float]:
    """Return the log marginal likelihood and its Monte Carlo standard error.

    Args:
        draws: [draw, value], from the posterior.
        log_sd: [draw, term], each term's log prior SD at the same draws.
    """
    rng = np.random.default_rng(seed)
    posterior = _UnnormalizedPosterior(likelihood)
    parameters = posterior.recover_parameters(draws, log_sd, rng)
    estimated_log_sd = log_sd[:, posterior.is_sd_estimated]

    half_count = len(draws) // 2
    proposal = _Proposal(posterior, parameters[:half_count], estimated_log_sd[:half_count])
    indices = _select_spaced_indices(half_count, len(draws))
    posterior_log_ratios = proposal.compute_log_ratios(parameters[indices], estimated_log_sd[indices])
    proposal_log_ratios = proposal.sample_log_ratios(len(indices), rng)
    return _solve_bridge_equation(posterior_log_ratios, proposal_log_ratios)


def compute_harmonic_mean_estimate(log_likelihoods: np.ndarray) -> float:
    """Return -log(mean(1 / likelihood)) over the draws (Newton and Raftery 1994). It is unstable, and biased upward."""
    return float(math.log(len(log_likelihoods)) - np.logaddexp.reduce(-log_likelihoods))


class _UnnormalizedPosterior:
    """Likelihood times prior, for `parameters` [sample, free parameter] and `estimated_log_sd` [sample, estimated SD].

    The structural values are `parameters @ basis + fixed_values`.
    """

    def __init__(self, likelihood: MarginalLikelihood) -> None:
        parameterization = likelihood.model_data.parameterization
        self.likelihood = likelihood
        self.layout = likelihood.model_data.layout
        self.prior = parameterization.prior
        self.is_sd_estimated = [term.is_sd_estimated for term in self.layout.terms]
        self.ability_term_index = self.layout.terms.index(self.layout.ability_term)

        free_mask = parameterization.free_mask[self.layout.structural_slice]
        structural_mean = self.prior.mean[self.layout.structural_slice]
        self.free_indices = np.flatnonzero(free_mask)
        self.prior_mean = structural_mean[free_mask]
        self.basis = parameterization.constrain(np.eye(len(free_mask)))[free_mask]
        self.fixed_values = parameterization.constrain(np.where(free_mask, 0, structural_mean))

    def recover_parameters(self, draws: np.ndarray, log_sd: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the free parameters of stored draws [draw, value], given their `log_sd` [draw, term].

        Stored draws are centered. The likelihood is invariant to the subtracted means, so these are redrawn from their
        conditional prior.
        """
        layout = self.layout
        parameters = (draws[:, layout.structural_slice] - self.fixed_values) @ np.linalg.pinv(self.basis)
        centered_terms = [
            (term, intercept_term)
            for term in layout.terms
            if term.is_centered and (intercept_term := layout.get_intercept_term(term.role))
        ]
        directions = np.zeros((len(centered_terms), layout.structural_value_count))
        for direction, (term, intercept_term) in zip(directions, centered_terms, strict=True):
            layout.get_term_view(term, direction)[:] = 1
            layout.get_term_view(intercept_term, direction)[:] = -term.sign
        directions = directions[:, self.free_indices]

        precision = self.prior.compute_precision(log_sd, self.free_indices).diagonal
        shift_precision = (directions * precision[:, None]) @ directions.T
        noise = rng.standard_normal(parameters.shape)
        perturbed_gradient = precision * (self.prior_mean - parameters) + np.sqrt(precision) * noise
        shifts = np.linalg.solve(shift_precision, (perturbed_gradient @ directions.T)[..., None])[..., 0]
        return parameters + shifts @ directions

    def compute_log_density(self, parameters: np.ndarray, estimated_log_sd: np.ndarray) -> np.ndarray:
        """Return log(likelihood * prior) [sample], without the powers of 2 pi. A log SD's prior has an SD of 1."""
        log_sd = self._expand_log_sd(estimated_log_sd)
        log_prior = self.prior.compute_log_density(parameters, log_sd, self.free_indices)
        log_prior += _compute_normal_log_density(estimated_log_sd - self.prior.log_sd[self.is_sd_estimated], np.ones(1))
        return self.compute_log_likelihood(parameters, estimated_log_sd) + log_prior

    def compute_log_likelihood(self, parameters: np.ndarray, estimated_log_sd: np.ndarray) -> np.ndarray:
        """Return the log-likelihood [sample], with the abilities integrated out."""
        person_sds = np.exp(self._expand_log_sd(estimated_log_sd)[:, self.ability_term_index]).tolist()
        samples = zip(parameters @ self.basis + self.fixed_values, person_sds, strict=True)
        log_likelihoods = np.array(
            [self.likelihood.evaluate_likelihood(values, sd, select_rules=True)[0] for values, sd in samples]
        )
        return np.where(np.isfinite(log_likelihoods), log_likelihoods, _MIN_LOG_LIKELIHOOD)

    def compute_information(self, parameters: np.ndarray, estimated_log_sd: np.ndarray) -> np.ndarray:
        """Return the likelihood's information matrix at a single sample, with negative eigenvalues set to 0."""
        self.compute_log_likelihood(parameters[None], estimated_log_sd[None])  # sets the point of evaluation
        self.likelihood.enable_hessian_correction()
        information = InformationMatrix(self.likelihood, len(self.layout.structural_blocks)).dense
        eigenvalues, eigenvectors = np.linalg.eigh(information[np.ix_(self.free_indices, self.free_indices)])
        return (eigenvectors * np.maximum(eigenvalues, 0)) @ eigenvectors.T

    def compute_prior_precision(self, estimated_log_sd: np.ndarray) -> np.ndarray:
        """Return the diagonal [..., free parameter] of the prior's precision."""
        return self.prior.compute_precision(self._expand_log_sd(estimated_log_sd), self.free_indices).diagonal

    def _expand_log_sd(self, estimated_log_sd: np.ndarray) -> np.ndarray:
        """Return [..., term], with the declared value for each SD that is not estimated."""
        log_sd = np.tile(self.prior.log_sd, (*estimated_log_sd.shape[:-1], 1))
        log_sd[..., self.is_sd_estimated] = estimated_log_sd
        return log_sd


class _Proposal:
    """An approximation of the posterior, fitted to its draws.

    Given the log SDs, the parameters are normal with precision H + P and mean (H + P)^-1 (b + P m) plus a linear
    correction. H is the likelihood's information and b its linear coefficient; P and m are the prior's precision and
    mean.
    """

    def __init__(self, posterior: _UnnormalizedPosterior, parameters: np.ndarray, estimated_log_sd: np.ndarray) -> None:
        self.posterior = posterior
        self.mean_log_sd = estimated_log_sd.mean(axis=0)
        deviations = estimated_log_sd - self.mean_log_sd
        self.log_sd_cholesky = _PROPOSAL_INFLATION * np.linalg.cholesky(deviations.T @ deviations / len(deviations))

        mean_parameters = parameters.mean(axis=0)
        self.information = posterior.compute_information(mean_parameters, self.mean_log_sd)
        prior_precision = posterior.compute_prior_precision(self.mean_log_sd)
        likelihood_gradient = prior_precision * (mean_parameters - posterior.prior_mean)  # as at a mode
        self.linear_coefficient = self.information @ mean_parameters + likelihood_gradient

        # The correction is a regression on the abilities' log SD, with which the thresholds, for example, correlate.
        self.correction_slopes = np.zeros((len(self.mean_log_sd), len(mean_parameters)))
        self.correction_intercept = np.zeros(len(mean_parameters))
        if len(self.mean_log_sd):
            indices = _select_spaced_indices(0, len(deviations))
            conditional_means = [mean for mean, _ in self._iterate_conditionals(estimated_log_sd[indices])]
            residuals = parameters[indices] - conditional_means
            self.correction_intercept = residuals.mean(axis=0)
            if posterior.is_sd_estimated[posterior.ability_term_index]:
                sd_index = sum(posterior.is_sd_estimated[: posterior.ability_term_index])
                regressor = deviations[indices, sd_index]
                self.correction_slopes[sd_index] = regressor @ residuals / (regressor @ regressor)

    def compute_log_ratios(self, parameters: np.ndarray, estimated_log_sd: np.ndarray) -> np.ndarray:
        """Return log(likelihood * prior / proposal) at each sample."""
        conditionals = self._iterate_conditionals(estimated_log_sd)
        conditional_log_densities = [
            _compute_normal_log_density(factor @ (sample - mean), factor.diagonal())
            for sample, (mean, factor) in zip(parameters, conditionals, strict=True)
        ]
        return self._combine_log_densities(parameters, estimated_log_sd, np.array(conditional_log_densities))

    def sample_log_ratios(self, sample_count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw samples from the proposal, and return log(likelihood * prior / proposal) at each."""
        sd_count, parameter_count = self.correction_slopes.shape
        noise = rng.standard_normal((sample_count, sd_count + parameter_count))
        log_sd_noise, parameters = np.split(noise, [sd_count], axis=1)
        estimated_log_sd = self.mean_log_sd + log_sd_noise @ self.log_sd_cholesky.T

        conditional_log_densities = []
        for sample, (mean, factor) in zip(parameters, self._iterate_conditionals(estimated_log_sd), strict=True):
            conditional_log_densities.append(_compute_normal_log_density(sample, factor.diagonal()))
            sample[:] = mean + dtrtrs(factor, sample)[0]  # transforms the standard normal noise in place
        return self._combine_log_densities(parameters, estimated_log_sd, np.array(conditional_log_densities))

    def _combine_log_densities(
        self, parameters: np.ndarray, estimated_log_sd: np.ndarray, conditional_log_densities: np.ndarray
    ) -> np.ndarray:
        """Return the log ratios, given the proposal's log density of the parameters conditional on the log SDs."""
        whitened_log_sd = np.linalg.solve(self.log_sd_cholesky, (estimated_log_sd - self.mean_log_sd).T).T
        log_sd_log_densities = _compute_normal_log_density(whitened_log_sd, 1 / self.log_sd_cholesky.diagonal())
        log_proposal = conditional_log_densities + log_sd_log_densities
        return self.posterior.compute_log_density(parameters, estimated_log_sd) - log_proposal

    def _iterate_conditionals(self, estimated_log_sd: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the parameters' mean, and the upper Cholesky factor of their precision, for each row of log SDs."""
        corrections = self.correction_intercept + (estimated_log_sd - self.mean_log_sd) @ self.correction_slopes
        prior_precisions = self.posterior.compute_prior_precision(estimated_log_sd)
        for precision, correction in zip(prior_precisions, corrections, strict=True):
            factor = cholesky(self.information + np.diag(precision), check_finite=False)
            mean = dpotrs(factor, self.linear_coefficient + precision * self.posterior.prior_mean)[0]
            yield mean + correction, factor


def _select_spaced_indices(start: int, stop: int) -> np.ndarray:
    """Return at most `_MAX_SAMPLE_COUNT` evenly spaced indices from `range(start, stop)`."""
    return np.unique(np.linspace(start, stop - 1, _MAX_SAMPLE_COUNT).astype(int))


def _compute_normal_log_density(whitened: np.ndarray, inverse_sd: np.ndarray) -> np.ndarray:
    """Return the log density summed over the last axis, without the powers of 2 pi, which cancel in the ratios."""
    return np.log(inverse_sd).sum(axis=-1) - (whitened**2).sum(axis=-1) / 2


def _solve_bridge_equation(posterior_log_ratios: np.ndarray, proposal_log_ratios: np.ndarray) -> tuple[float, float]:
    """Return log Z by the optimal bridge's fixed-point iteration, and its standard error (Fruhwirth-Schnatter 2004).

    With r = likelihood * prior / proposal and equally many samples of each kind, Z solves
    sum_proposal r / (r + Z) = sum_posterior Z / (r + Z). The error treats the thinned posterior draws as independent.
    """
    estimate = float(np.median(posterior_log_ratios))
    for _ in range(_MAX_ITERATION_COUNT):
        posterior_log_terms = -np.logaddexp(0, posterior_log_ratios - estimate)
        proposal_log_terms = -np.logaddexp(0, estimate - proposal_log_ratios)
        step = float(np.logaddexp.reduce(proposal_log_terms) - np.logaddexp.reduce(posterior_log_terms))
        estimate += step
        if abs(step) < _TOLERANCE:
            break
    terms = np.exp([posterior_log_terms - posterior_log_terms.max(), proposal_log_terms - proposal_log_terms.max()])
    relative_variances = terms.var(axis=1) / terms.mean(axis=1) ** 2
    return estimate, math.sqrt(relative_variances.sum() / len(posterior_log_ratios))
