"""The declaration of a family of models, and the interfaces that it refers to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import polars as pl

from fastrater.errors import InputError, format_option
from fastrater.inference.marginal_map.likelihood import MarginalLikelihood
from fastrater.inference.metadata import FitMetadata, TrainingData
from fastrater.inference.protocols import Estimator
from fastrater.inference.result import EstimationResult
from fastrater.inference.settings import DEFAULT_CHAIN_COUNT, DEFAULT_WARMUP_SWEEP_COUNT, MAX_RATINGS_FOR_DEFAULT_MCMC
from fastrater.model.data import ModelData
from fastrater.model.layout import Layout
from fastrater.model.likelihood import PointwiseLikelihood
from fastrater.model.prediction import PredictiveDistribution
from fastrater.model.specification import Model
from fastrater.ratings import Ratings
from fastrater.statistics.analysis import ResidualAnalysis
from fastrater.statistics.curves import Adjustment
from fastrater.storage.chains import DrawReader


class PredictiveModel(Protocol):
    """A model with its estimates: what predictions, scores, statistics and tables need from its family."""

    def build_distribution(self) -> PredictiveDistribution:
        """Return the posterior predictive distribution of a rating's category."""

    def build_adjustment(self) -> Adjustment:
        """Return what the residual statistics must apply in addition to the declared terms."""

    def score_persons(self, ratings: Ratings) -> pl.DataFrame:
        """Return the measures, in logits, of the persons in `ratings`, with all other parameters held fixed."""

    def build_table(self, analysis: ResidualAnalysis, name: str) -> pl.DataFrame:
        """Return the named table, with a row for every element."""


class TruthSampler(Protocol):
    """A function that draws, for simulation, the true values of a family's parameters beyond the declared terms."""

    def __call__(
        self, model: Model, layout: Layout, values: np.ndarray, rng: np.random.Generator
    ) -> tuple[PredictiveDistribution, dict[str, np.ndarray]]:
        """Return the distribution of the ratings and the drawn parameters, given the declared terms' `values`."""


@dataclass(frozen=True, kw_only=True)
class Family:
    """What a family of models supports, and the objects that implement it.

    Attributes:
        estimators: the supported methods, by name.
        unsupported_method_reasons: by method, the explanation to add to the error message.
        build_predictive_model: takes a fit's metadata, result, posterior draws and training data.
        sample_truth: draws the family's parameters for `simulate`.
        validate: raises InputError if the model cannot be fitted with these settings, before any file is written.
        additional_tables: the names of its tables besides the standard ones.
        default_method: None selects the method by the number of ratings.
        default_chain_count: the number of chains if the user passes none.
        default_warmup_sweep_count: the number of warm-up sweeps per chain if the user passes none.
        supports_anchors: whether it accepts anchors, and with them rating weights and reporting units.
        supports_sharding: whether its "em" estimator accepts ratings that are distributed over a cluster.
        build_pointwise_likelihood: builds each rating's log-likelihood at posterior draws [draw, value], for PSIS-LOO
            and WAIC. None if the draws do not determine it.
        build_marginal_likelihood: builds the likelihood with the abilities integrated out, for AIC, BIC and bridge
            sampling. None if `build_pointwise_likelihood` is None.
    """

    estimators: Mapping[str, Estimator]
    unsupported_method_reasons: Mapping[str, str] = field(default_factory=dict)
    build_predictive_model: Callable[
        [FitMetadata, EstimationResult, DrawReader | None, TrainingData | None], PredictiveModel
    ]
    sample_truth: TruthSampler
    validate: Callable[[FitMetadata], None] | None = None
    additional_tables: tuple[str, ...] = ()
    default_method: str | None = None
    default_chain_count: int = DEFAULT_CHAIN_COUNT
    default_warmup_sweep_count: int = DEFAULT_WARMUP_SWEEP_COUNT
    supports_anchors: bool = False
    supports_sharding: bool = False
    build_pointwise_likelihood: Callable[[ModelData, np.ndarray], PointwiseLikelihood] | None = None
    build_marginal_likelihood: Callable[[ModelData], MarginalLikelihood] | None = None

    def choose_method(self, requested_method: str | None, flat_priors: bool, rating_count: float) -> str:
        """Return the requested method, else the family's default, else "mcmc" for small data and "em" for large."""
        general_default = "em" if flat_priors or rating_count > MAX_RATINGS_FOR_DEFAULT_MCMC else "mcmc"
        return requested_method if requested_method is not None else self.default_method or general_default

    def get_estimator(self, model: Model, method: str) -> Estimator:
        """Return the estimator for `method`, or raise InputError if the family does not support it."""
        if method in self.estimators:
            return self.estimators[method]
        message = f"{model.name} cannot be fitted with {format_option('method', method)}"
        if method in self.unsupported_method_reasons:
            message += f", since {self.unsupported_method_reasons[method]}"
        alternatives = " or ".join(format_option("method", name) for name in self.estimators)
        raise InputError(f"{message}. Use {alternatives}.")
