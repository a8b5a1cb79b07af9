"""The hierarchical rater model: each performance has an ideal category, which its raters observe with error."""

from contextlib import closing

import numpy as np
import polars as pl

from fastrater.families.base import Family
from fastrater.families.hrm.ideal import build_ideal_arrays, build_ideal_table, compute_mean_exceedance
from fastrater.families.hrm.marginal import HrmMarginalLikelihood
from fastrater.families.hrm.performances import find_scale_lengths, get_rater_block
from fastrater.families.hrm.prediction import HrmPointwiseLikelihood, HrmPredictiveDistribution, sample_ideal_categories
from fastrater.families.standard import StandardPredictiveModel
from fastrater.inference.estimators import open_gibbs_chain_file
from fastrater.inference.metadata import FitMetadata
from fastrater.inference.protocols import Estimator, RunContext
from fastrater.inference.result import EstimationResult, build_normal_estimate
from fastrater.model.data import ModelData
from fastrater.model.layout import Layout
from fastrater.model.prediction import PredictiveDistribution
from fastrater.model.specification import Model
from fastrater.ratings import Ratings
from fastrater.ratings.limits import check_memory
from fastrater.results.prediction import build_standard_distribution
from fastrater.results.scoring import score_persons
from fastrater.statistics.analysis import ResidualAnalysis
from fastrater.statistics.curves import Adjustment, DistributionAdjustment

_BYTES_PER_CELL = 64  # of a rater's tables, indexed by [ideal category, observed category]


class HrmGibbsEstimator(Estimator):
    """The method "mcmc" of the hierarchical rater model."""

    def estimate(self, metadata: FitMetadata, model_data: ModelData, context: RunContext) -> EstimationResult:
        """Sample the posterior, and average the probabilities of the ideal categories over the draws."""
        from fastrater.families.hrm.sampler import HrmSampler
        from fastrater.inference.sampling import sample_until_parameters_converge

        sampler = HrmSampler(model_data, metadata.settings)
        with closing(open_gibbs_chain_file(metadata, sampler, context)) as chain_file:
            result = sample_until_parameters_converge(sampler, chain_file, context.thread_count)
            with result.time_stage("ideal ratings"):
                exceedance_probabilities = compute_mean_exceedance(sampler.performances, chain_file.posterior)
                result.family_arrays = build_ideal_arrays(sampler.performances, exceedance_probabilities)
        return result


class HrmMarginalMapEstimator(Estimator):
    """The method "em" of the hierarchical rater model."""

    def estimate(self, metadata: FitMetadata, model_data: ModelData, context: RunContext) -> EstimationResult:
        """Maximize the posterior with the abilities and the ideal categories integrated out."""
        from fastrater.inference.marginal_map.estimation import estimate_marginal_map

        likelihood = HrmMarginalLikelihood(model_data, marginalize_person_sd=True)
        result = estimate_marginal_map(likelihood.model_data, metadata.settings.flat_priors, likelihood)
        if likelihood.person_log_sd_se:
            person_sd = result.estimates["person_sd"][:, 0]
            result.estimates["person_sd"] = build_normal_estimate(
                person_sd, np.full(1, likelihood.person_log_sd_se), logarithmic=True
            )
        result.family_arrays = build_ideal_arrays(
            likelihood.rater_stage.performances, likelihood.rater_stage.exceedance_probabilities
        )
        return result


class HrmPredictiveModel(StandardPredictiveModel):
    """The partial credit model of the ideal categories, followed by the raters' signal detection model."""

    def build_distribution(self) -> PredictiveDistribution:
        """Return the distribution of a rater's score, given the posterior of the performance's ideal category."""
        estimates = self.result.estimates
        family_arrays = self.result.family_arrays
        bias_term = get_rater_block(self.metadata.layout).terms[0]
        rater_bias = estimates[bias_term.name]
        population_sd = estimates[f"{bias_term.name}_sd"][0, 0] if bias_term.is_sd_estimated else rater_bias[:, 0].std()
        bias_variance = np.append(rater_bias[:, 1], population_sd) ** 2  # the last entry is for an unseen rater
        ideal_distribution = build_standard_distribution(self.metadata, estimates)
        return HrmPredictiveDistribution(
            ideal_distribution, family_arrays["keys"], family_arrays["ideal"], bias_variance
        )

    def build_adjustment(self) -> Adjustment:
        """Return the adjustment that replaces each rating's probabilities by the predictive distribution's."""
        return DistributionAdjustment(self.build_distribution())

    def score_persons(self, ratings: Ratings) -> pl.DataFrame:
        """Return each person's measure, with their ideal categories summed out."""
        return score_persons(self.metadata, self.result.estimates, ratings, HrmMarginalLikelihood)

    def build_table(self, analysis: ResidualAnalysis, name: str) -> pl.DataFrame:
        """Return the table "ideal", or a standard table."""
        if name == "ideal":
            return build_ideal_table(self.metadata, self.result.family_arrays)
        return super().build_table(analysis, name)


def _validate_memory(metadata: FitMetadata) -> None:
    """Raise InputError if the raters' tables [ideal category, observed category] would not fit in memory."""
    layout = metadata.layout
    rater_count = get_rater_block(layout).element_count
    category_count = layout.threshold_count + 1
    cell_count = rater_count * len(find_scale_lengths(layout)) * category_count**2
    copy_count = metadata.settings.chain_count if metadata.settings.traits.has_draws else 1
    subject = f"In {metadata.model.name}, {rater_count:,} raters with {category_count} categories"
    check_memory(_BYTES_PER_CELL * cell_count * copy_count, subject, "mfrm or fewer categories")


def _sample_hrm_truth(
    model: Model, layout: Layout, values: np.ndarray, rng: np.random.Generator
) -> tuple[PredictiveDistribution, dict[str, np.ndarray]]:
    """Draw each performance's ideal category."""
    distribution, ideal_categories = sample_ideal_categories(layout, values, rng)
    return distribution, {"ideal": ideal_categories}


HRM_FAMILY = Family(
    estimators={"mcmc": HrmGibbsEstimator(), "em": HrmMarginalMapEstimator()},
    unsupported_method_reasons={"jmle": "its ideal categories must be summed out"},
    build_predictive_model=HrmPredictiveModel,
    sample_truth=_sample_hrm_truth,
    validate=_validate_memory,
    additional_tables=("ideal",),
    build_pointwise_likelihood=HrmPointwiseLikelihood,
    build_marginal_likelihood=HrmMarginalLikelihood,
)
