"""The interfaces between a fit and the algorithms that estimate it. `ChainSampler` is in `sampling`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fastrater.inference.marginal_map.likelihood import MarginalLikelihood
from fastrater.inference.metadata import FitMetadata
from fastrater.inference.result import EstimationResult
from fastrater.inference.settings import Settings
from fastrater.model.data import ModelData
from fastrater.model.specification import Model
from fastrater.model.terms import Term, build_model_terms
from fastrater.model.transforms import adapt_terms_to_anchors
from fastrater.ratings import Ratings
from fastrater.storage.chains import ChainFile, PosteriorAxes


class ChainFileOpener(Protocol):
    """A function that creates the chain file of a new run, or reopens that of a resumed run."""

    def __call__(self, axes: PosteriorAxes, draw_count: int, initial_states: np.ndarray, thin: int) -> ChainFile:
        """Return the open file, which the caller closes. A resumed run continues from the file's checkpoint.

        Args:
            axes: the posterior's variables and their axes.
            draw_count: the draws per chain to allocate.
            initial_states: [chain, state entry].
            thin: sweeps per stored draw.
        """


@dataclass(frozen=True)
class RunContext:
    """The resources that the caller provides to an estimator."""

    thread_count: int
    open_chain_file: ChainFileOpener
    # For the standard family. A cluster substitutes its sharded evaluator.
    build_marginal_likelihood: Callable[[ModelData], MarginalLikelihood] = MarginalLikelihood


class Estimator(Protocol):
    """One method of fitting one family of models. A fit calls the three functions in the order of their definition.

    An implementation that subclasses this protocol inherits the first two, which suit every method with priors.
    """

    def prepare_ratings(self, ratings: Ratings, settings: Settings, anchored_scores: set[str]) -> Ratings:
        """Return the ratings to fit. `anchored_scores` are the labels of the scores that have a threshold anchor."""
        return ratings

    def build_terms(self, model: Model, settings: Settings, threshold_count: int) -> tuple[Term, ...]:
        """Return the model's terms with their priors and constraints, or raise InputError if it cannot be fitted."""
        terms = build_model_terms(model, settings.convention, threshold_count, settings.flat_priors)
        return adapt_terms_to_anchors(terms, settings.anchors)

    def estimate(self, metadata: FitMetadata, model_data: ModelData, context: RunContext) -> EstimationResult:
        """Estimate the parameters."""
