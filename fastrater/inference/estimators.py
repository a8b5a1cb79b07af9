"""The estimators of the standard family. Each imports its algorithm on first use, so a fit loads only its kernels."""

from contextlib import closing
from typing import TYPE_CHECKING

from fastrater.errors import check_choice
from fastrater.inference.jmle.extremes import collapse_unused_categories
from fastrater.inference.metadata import FitMetadata
from fastrater.inference.protocols import Estimator, RunContext
from fastrater.inference.result import EstimationResult
from fastrater.inference.settings import Settings
from fastrater.model.data import ModelData
from fastrater.model.specification import Model
from fastrater.model.terms import Term, build_jmle_terms
from fastrater.ratings import Ratings
from fastrater.storage.chains import ChainFile

if TYPE_CHECKING:
    from fastrater.inference.sampling import ChainSampler


class GibbsEstimator(Estimator):
    """The method "mcmc": Metropolis-within-Gibbs chains that run until every parameter has converged."""

    def estimate(self, metadata: FitMetadata, model_data: ModelData, context: RunContext) -> EstimationResult:
        """Sample the posterior, and summarize the draws."""
        from fastrater.inference.gibbs import GibbsSampler
        from fastrater.inference.sampling import sample_until_parameters_converge

        sampler = GibbsSampler(model_data, metadata.settings)
        with closing(open_gibbs_chain_file(metadata, sampler, context)) as chain_file:
            return sample_until_parameters_converge(sampler, chain_file, context.thread_count)


def open_gibbs_chain_file(metadata: FitMetadata, sampler: ChainSampler, context: RunContext) -> ChainFile:
    """Open a chain file with one variable for each term and for each estimated prior SD."""
    from fastrater.inference.sampling import INITIAL_DRAW_COUNT

    draw_count = metadata.settings.draw_count or INITIAL_DRAW_COUNT
    return context.open_chain_file(metadata.build_posterior_axes(), draw_count, sampler.build_initial_states(), thin=1)


class MarginalMapEstimator(Estimator):
    """The method "em": the mode of the posterior with the abilities integrated out."""

    def estimate(self, metadata: FitMetadata, model_data: ModelData, context: RunContext) -> EstimationResult:
        """Maximize the marginal posterior, and compute standard errors at its mode."""
        from fastrater.inference.marginal_map.estimation import estimate_marginal_map

        likelihood = context.build_marginal_likelihood(model_data)
        return estimate_marginal_map(model_data, metadata.settings.flat_priors, likelihood)


class JmleEstimator(Estimator):
    """The method "jmle": joint maximum likelihood, as in Facets and Winsteps."""

    def prepare_ratings(self, ratings: Ratings, settings: Settings, anchored_scores: set[str]) -> Ratings:
        """Remove the unused interior scores from the scale, unless they are anchored or `unused` is "keep"."""
        return ratings if settings.unused == "keep" else collapse_unused_categories(ratings, anchored_scores)

    def build_terms(self, model: Model, settings: Settings, threshold_count: int) -> tuple[Term, ...]:
        """Return one term for each facet and one for the thresholds, all with flat priors."""
        terms = build_jmle_terms(model, threshold_count)
        check_choice("noncenter", settings.noncenter or "person", [facets[0] for facets in model.location_signs])
        return terms

    def estimate(self, metadata: FitMetadata, model_data: ModelData, context: RunContext) -> EstimationResult:
        """Maximize the joint likelihood, and assign adjusted measures to the extreme elements."""
        from fastrater.inference.jmle.estimation import estimate_jmle

        return estimate_jmle(model_data, metadata.settings.noncenter)
