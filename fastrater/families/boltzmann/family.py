"""The Boltzmann-Rasch machine, Linacre's equations 16 to 21: a hidden unit selects one of two Andrich models."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from fastrater.families.base import Family
from fastrater.families.boltzmann.sampler import BoltzmannInitialization, BoltzmannSampler
from fastrater.families.boltzmann.scoring import freeze_model, score_boltzmann_persons
from fastrater.families.lowrank.passes import ChunkedRatings
from fastrater.families.predictor import (
    PREDICTOR_CHAIN_COUNT,
    PREDICTOR_WARMUP_SWEEP_COUNT,
    get_non_person_facets,
    get_paired_facet,
    run_monitored_chains,
    score_new_persons,
    validate_predictor,
    validate_predictor_model,
)
from fastrater.families.standard import StandardPredictiveModel
from fastrater.inference.metadata import FitMetadata
from fastrater.inference.protocols import Estimator, RunContext
from fastrater.inference.result import EstimationResult
from fastrater.model.data import ModelData
from fastrater.model.layout import Layout
from fastrater.model.prediction import PredictiveDistribution, StandardPredictiveDistribution
from fastrater.model.specification import Model
from fastrater.parallel import use_single_threaded_blas
from fastrater.ratings import Ratings
from fastrater.ratings.text import sanitize_name
from fastrater.results.prediction import build_standard_distribution
from fastrater.statistics.analysis import ResidualAnalysis
from fastrater.statistics.columns import DECIMAL_COUNT
from fastrater.storage.chains import PosteriorAxes
from fastrater_kernels.boltzmann import GAIN_COUNT

# The stored names of the machine's parameters. A "drive" is a contribution to the hidden unit's logit.
_PARAMETER_NAMES = ("person_weight", "item_weight", "person_drive", "item_drive", "gains")
_SIMULATED_SDS = (1.0, 1.0, 1.5, 1.5, 0.0)  # in the same order


@dataclass(frozen=True, eq=False)
class BoltzmannDistribution:
    """A mixture of two Andrich models, at the locations -h and +h relative to `base_distribution`.

    With w the sum of the person's and the item's weights, 2 h = sqrt(E[w^2]). The mixing probability is chosen so that
    the mean offset remains (P(hidden unit is on) - 1/2) E[w].
    """

    base_distribution: StandardPredictiveDistribution
    paired_facet: str
    parameters: Mapping[str, np.ndarray]  # _PARAMETER_NAMES, "person_weight_variance" and "item_weight_variance"

    def iterate_probabilities(self, codes: Mapping[str, np.ndarray]) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield each block of rows with its probabilities [category, row]."""
        weight = self._sum_person_and_item("weight", codes)
        half_distance = np.sqrt(weight**2 + self._sum_person_and_item("weight_variance", codes) + 1e-12) / 2
        hidden_logit = self.parameters["gains"][0] + self._sum_person_and_item("drive", codes)
        on_probability = (0.5 + np.tanh(hidden_logit / 2) * weight / (4 * half_distance)).astype(np.float32)

        off_blocks = self._iterate_component(codes, -half_distance)
        on_blocks = self._iterate_component(codes, half_distance)
        for (rows, off_component), (_, on_component) in zip(off_blocks, on_blocks, strict=True):
            yield rows, off_component + on_probability[rows] * (on_component - off_component)

    def _iterate_component(
        self, codes: Mapping[str, np.ndarray], offset: np.ndarray
    ) -> Iterator[tuple[slice, np.ndarray]]:
        component = replace(self.base_distribution, location_offset=lambda _: (offset, np.zeros_like(offset)))
        return component.iterate_probabilities(codes)

    def _sum_person_and_item(self, name: str, codes: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return each row's person value plus its item value. An unseen id (-1) gets the mean of its facet."""
        person_values = self.parameters[f"person_{name}"]
        item_values = self.parameters[f"item_{name}"]
        return (
            np.append(person_values, person_values.mean())[codes["person"]]
            + np.append(item_values, item_values.mean())[codes[self.paired_facet]]
        )


class BoltzmannEstimator(Estimator):
    """Both methods of the machine. It has no useful posterior mode, so "em" also samples, and discards the draws."""

    def estimate(self, metadata: FitMetadata, model_data: ModelData, context: RunContext) -> EstimationResult:
        """Sample until the monitored predictions have converged."""
        settings = metadata.settings
        is_pooled = settings.convention != "paper"
        with use_single_threaded_blas():
            chunked_ratings = ChunkedRatings.from_model_data(
                model_data, get_non_person_facets(metadata.model), normal_link=False
            )
            initialization = BoltzmannInitialization(chunked_ratings, is_pooled, np.random.default_rng(settings.seed))
            sampler = BoltzmannSampler(model_data, settings, initialization)
        result = run_monitored_chains(metadata, sampler, context, _build_machine_axes(metadata.model))
        result.family_arrays = freeze_model(
            sampler.layout, sampler.ratings, result.estimates, sampler.initialization.rating_variance
        )
        if not settings.traits.has_draws:
            result.convergence_message = (
                f"{metadata.model.name} has no useful posterior mode, so MCMC was used: {result.convergence_message}"
            )
        return result


class BoltzmannPredictiveModel(StandardPredictiveModel):
    """A mixture of two Andrich models, whose locations differ by the person's and the item's weights."""

    def build_distribution(self) -> PredictiveDistribution:
        """Return the mixture at the posterior means, with the weights' posterior variances."""
        estimates = self.result.estimates
        parameters = {name: estimates[name][:, 0] for name in _PARAMETER_NAMES}
        for name in ("person_weight", "item_weight"):
            parameters[f"{name}_variance"] = estimates[name][:, 1] ** 2
        base_distribution = build_standard_distribution(self.metadata, estimates)
        return BoltzmannDistribution(base_distribution, get_paired_facet(self.metadata.model), parameters)

    def score_persons(self, ratings: Ratings) -> pl.DataFrame:
        """Return each person's measure, with the machine's other parameters held fixed."""
        return score_new_persons(
            self.metadata, ratings, partial(score_boltzmann_persons, self.result.family_arrays), normal_link=False
        )

    def build_table(self, analysis: ResidualAnalysis, name: str) -> pl.DataFrame:
        """Return the standard table, with a `weight` column for the persons and for the paired facet."""
        table = super().build_table(analysis, name)
        weight_names = {"person": "person_weight", sanitize_name(get_paired_facet(self.metadata.model)): "item_weight"}
        if name not in weight_names:
            return table
        weights = self.result.estimates[weight_names[name]][:, 0]
        return table.with_columns(weight=pl.Series(weights).cast(float).round(DECIMAL_COUNT))


def _build_machine_axes(model: Model) -> PosteriorAxes:
    axis_by_prefix = {"person": "person_id", "item": f"{sanitize_name(get_paired_facet(model))}_id", "gains": "gain"}
    axis_names = {name: (axis_by_prefix[name.split("_")[0]],) for name in _PARAMETER_NAMES}
    return PosteriorAxes(axis_names, {"gain": np.arange(GAIN_COUNT)})


def _validate_boltzmann(metadata: FitMetadata) -> None:
    validate_predictor_model(metadata.model)  # the axes need a paired facet
    validate_predictor(metadata, _build_machine_axes(metadata.model))


def _sample_boltzmann_truth(
    model: Model, layout: Layout, values: np.ndarray, rng: np.random.Generator
) -> tuple[PredictiveDistribution, dict[str, np.ndarray]]:
    """Draw the weights and the hidden units' logits.

    In the model those logits depend on the other ratings, which do not exist yet, so here they are drawn directly.
    """
    validate_predictor_model(model)
    paired_facet = get_paired_facet(model)
    sizes = [*[layout.facet_sizes["person"], layout.facet_sizes[paired_facet]] * 2, 1]
    truth = {
        name: rng.normal(0, sd, size) for name, sd, size in zip(_PARAMETER_NAMES, _SIMULATED_SDS, sizes, strict=True)
    }
    zero_variances = {f"{name}_variance": np.zeros_like(truth[name]) for name in ("person_weight", "item_weight")}
    base_distribution = StandardPredictiveDistribution(layout, values, {})
    return BoltzmannDistribution(base_distribution, paired_facet, truth | zero_variances), truth


BOLTZMANN_FAMILY = Family(
    estimators={"mcmc": BoltzmannEstimator(), "em": BoltzmannEstimator()},
    build_predictive_model=BoltzmannPredictiveModel,
    sample_truth=_sample_boltzmann_truth,
    validate=_validate_boltzmann,
    default_method="mcmc",
    default_chain_count=PREDICTOR_CHAIN_COUNT,
    default_warmup_sweep_count=PREDICTOR_WARMUP_SWEEP_COUNT,
)
