"""The standard family: every model that a `Model` declaration describes completely."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from fastrater.families.base import Family, PredictiveModel
from fastrater.inference.estimators import GibbsEstimator, JmleEstimator, MarginalMapEstimator
from fastrater.inference.marginal_map.likelihood import MarginalLikelihood
from fastrater.inference.metadata import FitMetadata, TrainingData
from fastrater.inference.result import EstimationResult
from fastrater.model.layout import Layout
from fastrater.model.likelihood import PointwiseLikelihood
from fastrater.model.prediction import PredictiveDistribution, StandardPredictiveDistribution
from fastrater.model.specification import Model
from fastrater.ratings import Ratings
from fastrater.results.prediction import build_standard_distribution
from fastrater.results.scoring import exclude_extreme_ratings, score_persons
from fastrater.results.tables import build_table
from fastrater.statistics.analysis import ResidualAnalysis
from fastrater.statistics.curves import Adjustment
from fastrater.storage.chains import DrawReader


@dataclass(frozen=True, eq=False)
class StandardPredictiveModel(PredictiveModel):
    """The predictive model of the declared terms. Other families subclass it, and add their parameters' effects."""

    metadata: FitMetadata
    result: EstimationResult
    draws: DrawReader | None
    training_data: TrainingData | None

    def build_distribution(self) -> PredictiveDistribution:
        """Return the category probabilities at the posterior means, averaged over each location's uncertainty."""
        return build_standard_distribution(self.metadata, self.result.estimates)

    def build_adjustment(self) -> Adjustment:
        """Return the identity adjustment."""
        return Adjustment()

    def score_persons(self, ratings: Ratings) -> pl.DataFrame:
        """Return each person's measure, excluding the ratings of extreme raters and items as the fit did."""
        included_ratings = exclude_extreme_ratings(self.metadata, self.result.element_annotations, ratings)
        return score_persons(self.metadata, self.result.estimates, included_ratings)

    def build_table(self, analysis: ResidualAnalysis, name: str) -> pl.DataFrame:
        """Return the table of a facet, an interaction, the thresholds, the population or the decisions."""
        return build_table(analysis, name)


def sample_standard_truth(
    model: Model, layout: Layout, values: np.ndarray, rng: np.random.Generator
) -> tuple[PredictiveDistribution, dict[str, np.ndarray]]:
    """Return the distribution of the ratings at `values`. There are no other parameters to draw."""
    return StandardPredictiveDistribution(layout, values, {}), {}


STANDARD_FAMILY = Family(
    estimators={"mcmc": GibbsEstimator(), "em": MarginalMapEstimator(), "jmle": JmleEstimator()},
    build_predictive_model=StandardPredictiveModel,
    sample_truth=sample_standard_truth,
    supports_anchors=True,
    supports_sharding=True,
    build_pointwise_likelihood=PointwiseLikelihood,
    build_marginal_likelihood=MarginalLikelihood,
)
