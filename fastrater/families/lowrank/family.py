"""Rasch-SVD, Linacre's equation 12: the inner product of person and item factors is added to the location."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np
import polars as pl

from fastrater.errors import InputError, format_option
from fastrater.families.base import Family
from fastrater.families.lowrank.passes import ChunkedRatings, pad_rows
from fastrater.families.lowrank.solution import extract_solution, score_low_rank_persons
from fastrater.families.lowrank.variational import VariationalOptimizer, run_variational_inference
from fastrater.families.predictor import (
    PREDICTOR_CHAIN_COUNT,
    PREDICTOR_WARMUP_SWEEP_COUNT,
    get_non_person_facets,
    get_paired_facet,
    mask_unrated_codes,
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
from fastrater.model.shards import get_shards
from fastrater.model.specification import Model
from fastrater.parallel import use_single_threaded_blas, use_threads
from fastrater.ratings import Ratings
from fastrater.ratings.blocks import map_blocks
from fastrater.ratings.text import sanitize_name
from fastrater.results.prediction import build_standard_distribution
from fastrater.statistics.curves import Adjustment
from fastrater.storage.chains import PosteriorAxes
from fastrater_kernels.design import LOCATION
from fastrater_kernels.lowrank.prediction import compute_pair_products

_TERM_ARRAYS = ("person_factors", "item_factors", "person_offset", "item_offset")  # stored names of the low-rank term
_SIMULATED_SD = 1.0  # of the low-rank term, in logits


@dataclass(frozen=True)
class LowRankVariationalEstimator(Estimator):
    """The method "em" of the low-rank models: mean-field variational inference."""

    normal_link: bool  # normal errors on the scores, rather than the adjacent link

    def estimate(self, metadata: FitMetadata, model_data: ModelData, context: RunContext) -> EstimationResult:
        """Maximize the variational bound, and return the means and SDs of the approximation."""
        result = EstimationResult()
        with use_single_threaded_blas():
            optimizer = _run_variational_optimizer(metadata, model_data, self.normal_link, result)
            with result.time_stage("errors"):
                result.estimates, result.family_arrays = extract_solution(model_data.layout, optimizer)
        return result


@dataclass(frozen=True)
class LowRankChainEstimator(Estimator):
    """The method "mcmc" of the low-rank models: HMC, initialized at the variational solution."""

    normal_link: bool

    def estimate(self, metadata: FitMetadata, model_data: ModelData, context: RunContext) -> EstimationResult:
        """Sample the posterior. The result's family arrays are those of the variational solution."""
        from fastrater.families.lowrank.sampler import LowRankSampler

        with use_single_threaded_blas():
            optimizer = _run_variational_optimizer(metadata, model_data, self.normal_link, EstimationResult())
            sampler = LowRankSampler(model_data, metadata.settings, optimizer)
        result = run_monitored_chains(metadata, sampler, context, _build_factor_axes(metadata.model), _TERM_ARRAYS)
        with use_single_threaded_blas():
            _, result.family_arrays = extract_solution(model_data.layout, optimizer)
        return result


class LowRankPredictiveModel(StandardPredictiveModel):
    """The declared terms, plus the low-rank term in the location."""

    normal_link: ClassVar[bool] = False

    def build_distribution(self) -> PredictiveDistribution:
        """Return the standard distribution, with the low-rank term's mean and variance added to each location."""
        return replace(
            build_standard_distribution(self.metadata, self.result.estimates),
            location_offset=self.compute_low_rank_term,
        )

    def build_adjustment(self) -> Adjustment:
        """Return the adjustment that adds the low-rank term to the locations of the fitted ratings."""
        person_factors, item_factors, person_offset, item_offset = (
            self.result.family_arrays[name] for name in _TERM_ARRAYS
        )
        return _LowRankAdjustment(
            get_paired_facet(self.metadata.model),
            pad_rows(person_factors, copy=False),
            pad_rows(item_factors, copy=False),
            person_offset,
            item_offset,
        )

    def score_persons(self, ratings: Ratings) -> pl.DataFrame:
        """Return each person's measure, estimated jointly with their factors."""
        scorer = partial(score_low_rank_persons, _get_rank(self.metadata.model), self.result.family_arrays)
        return score_new_persons(self.metadata, ratings, scorer, self.normal_link)

    def compute_low_rank_term(self, codes: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return the term's posterior mean [row] and variance [row], over the draws if the fit has them.

        The mean is 0 for a row with an unseen person or item.
        """
        arrays = self.result.family_arrays
        layout = self.metadata.layout
        persons = mask_unrated_codes(layout, codes, "person")
        items = mask_unrated_codes(layout, codes, get_paired_facet(self.metadata.model))
        is_seen = (persons >= 0) & (items >= 0)
        person_variance = arrays["person_doubt"]  # the last entry is for unseen ids
        variance = np.where(is_seen, person_variance[persons] + arrays["item_doubt"][items], person_variance[-1])
        if self.draws is None:
            return _compute_centered_products([arrays[name] for name in _TERM_ARRAYS], persons, items), variance

        total = np.zeros(len(is_seen))
        sum_of_squares = np.zeros(len(is_seen))
        draw_count = 0
        for term_arrays in zip(*map(self.draws.iterate_draws, _TERM_ARRAYS), strict=True):
            products = _compute_centered_products(term_arrays, persons, items)
            total += products
            sum_of_squares += products**2
            draw_count += 1
        mean = total / draw_count
        return mean, np.where(is_seen, np.maximum(sum_of_squares / draw_count - mean**2, 0), variance)


@dataclass(frozen=True)
class _LowRankAdjustment(Adjustment):
    """The low-rank term of the fitted ratings. For a fit by MCMC, it is that of the variational solution."""

    paired_facet: str
    person_factors: np.ndarray  # [person, factor]
    item_factors: np.ndarray  # [item, factor]
    person_offset: np.ndarray  # [person]
    item_offset: np.ndarray  # [item]

    def apply(self, codes: Mapping[str, np.ndarray], rating_parameters: np.ndarray) -> None:
        """Add the centered term to each rating's location."""
        persons = codes["person"].astype(np.int32)
        items = codes[self.paired_facet].astype(np.int32)
        products = np.empty(len(persons), np.float32)
        compute_pair_products(self.person_factors, self.item_factors, persons, items, products)
        rating_parameters[LOCATION] += products - self.person_offset.take(persons) - self.item_offset.take(items)


def build_low_rank_family(predictive_model_class: type[LowRankPredictiveModel]) -> Family:
    """Return the low-rank family that has the link of `predictive_model_class`."""
    normal_link = predictive_model_class.normal_link
    return Family(
        estimators={"mcmc": LowRankChainEstimator(normal_link), "em": LowRankVariationalEstimator(normal_link)},
        build_predictive_model=predictive_model_class,
        sample_truth=_sample_low_rank_truth,
        validate=_validate_low_rank,
        default_method="em",
        default_chain_count=PREDICTOR_CHAIN_COUNT,
        default_warmup_sweep_count=PREDICTOR_WARMUP_SWEEP_COUNT,
        supports_sharding=True,
    )


def _run_variational_optimizer(
    metadata: FitMetadata, model_data: ModelData, normal_link: bool, result: EstimationResult
) -> VariationalOptimizer:
    """Return the converged optimizer, and record its convergence and timings in `result`."""
    settings = metadata.settings
    chunked_ratings = ChunkedRatings.from_model_data(model_data, get_non_person_facets(metadata.model), normal_link)
    shards = get_shards(model_data).map(ChunkedRatings.from_model_data, chunked_ratings.facets, normal_link)
    is_pooled = settings.convention != "paper"
    return run_variational_inference(
        chunked_ratings, shards, _get_rank(metadata.model), is_pooled, settings.seed, result
    )


def _build_factor_axes(model: Model) -> PosteriorAxes:
    item_axis = f"{sanitize_name(get_paired_facet(model))}_id"
    variable_axes: dict[str, tuple[str, ...]] = {
        "person_factors": ("person_id", "factor"),
        "item_factors": (item_axis, "factor"),
        "person_offset": ("person_id",),
        "item_offset": (item_axis,),
    }
    return PosteriorAxes(variable_axes, {"factor": np.arange(_get_rank(model))})


def _get_rank(model: Model) -> int:
    if model.rank is None:
        raise InputError(f"The family {model.family} needs a rank.")
    return model.rank


def _validate_low_rank(metadata: FitMetadata) -> None:
    validate_predictor_model(metadata.model)  # the axes need a paired facet
    validate_predictor(metadata, _build_factor_axes(metadata.model))
    if metadata.settings.convention == "paper" and metadata.settings.traits.has_draws:
        raise InputError(
            f"Linacre fitted {metadata.model.name} by point estimates, one factor at a time. "
            f"Use {format_option('method', 'em')}."
        )


def _compute_centered_products(term_arrays: Sequence[np.ndarray], persons: np.ndarray, items: np.ndarray) -> np.ndarray:
    person_factors, item_factors, person_offset, item_offset = term_arrays
    offsets = np.where(np.minimum(persons, items) >= 0, person_offset[persons] + item_offset[items], 0)
    return _compute_products(person_factors, item_factors, persons, items) - offsets


def _compute_products(
    person_factors: np.ndarray, item_factors: np.ndarray, persons: np.ndarray, items: np.ndarray
) -> np.ndarray:
    person_factors = pad_rows(person_factors, copy=False)
    item_factors = pad_rows(item_factors, copy=False)
    products = np.empty(len(persons), np.float32)

    def compute_block(rows: slice) -> None:
        compute_pair_products(person_factors, item_factors, persons[rows], items[rows], products[rows])

    with use_threads():
        map_blocks(compute_block, len(persons))
    return products


def _sample_low_rank_truth(
    model: Model, layout: Layout, values: np.ndarray, rng: np.random.Generator
) -> tuple[PredictiveDistribution, dict[str, np.ndarray]]:
    """Draw centered normal factors whose variances are proportional to 1, 1/2, 1/3, ..."""
    validate_predictor_model(model)
    paired_facet = get_paired_facet(model)
    rank = _get_rank(model)
    relative_variances = 1 / np.arange(1, rank + 1)
    person_factors = rng.standard_normal((layout.facet_sizes["person"], rank))
    item_factors = rng.standard_normal((layout.facet_sizes[paired_facet], rank))
    person_factors = person_factors - person_factors.mean(0)
    item_factors = item_factors - item_factors.mean(0)
    item_factors = item_factors * _SIMULATED_SD * np.sqrt(relative_variances / relative_variances.sum())

    def compute_term(codes: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        products = _compute_products(person_factors, item_factors, codes["person"], codes[paired_facet])
        return products, np.zeros_like(products)

    truth = {"person_factors": person_factors, "item_factors": item_factors}
    return StandardPredictiveDistribution(layout, values, {}, compute_term), truth


RASCH_SVD_FAMILY = build_low_rank_family(LowRankPredictiveModel)
