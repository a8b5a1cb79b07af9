"""Code shared by the families that are built for prediction.

Each is Andrich's model plus a term for each pair of a person and an item. Without items, the raters are paired.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import closing

import numpy as np
import polars as pl

from fastrater.errors import InputError, format_option
from fastrater.families.lowrank.passes import ChunkedRatings
from fastrater.inference.metadata import FitMetadata
from fastrater.inference.protocols import RunContext
from fastrater.inference.result import EstimationResult, build_normal_estimate
from fastrater.inference.sampling import (
    MONITORED_ROW_COUNT,
    PREDICTION_VARIABLE,
    MonitoredSampler,
    sample_until_predictions_converge,
)
from fastrater.model.layout import Layout
from fastrater.model.specification import Model
from fastrater.parallel import use_single_threaded_blas, use_threads
from fastrater.ratings import Ratings
from fastrater.ratings.text import sanitize_name
from fastrater.results.scoring import build_scores_table, build_scoring_store
from fastrater.results.tables import build_estimate_columns
from fastrater.storage.chains import ChainFile, PosteriorAxes

PREDICTOR_CHAIN_COUNT = 2  # the defaults of these families
PREDICTOR_WARMUP_SWEEP_COUNT = 20

_MONITORED_AXIS = "monitored"

# Takes new ratings and each non-person facet's indices in the fit; returns the persons' measures and standard errors.
type PersonScorer = Callable[[ChunkedRatings, list[np.ndarray]], tuple[np.ndarray, np.ndarray]]


def validate_predictor(metadata: FitMetadata, family_axes: PosteriorAxes | None = None) -> None:
    """Raise InputError if a predictor cannot be fitted. `family_axes` names its additional posterior variables."""
    model = metadata.model
    validate_predictor_model(model)
    reserved_names = {PREDICTION_VARIABLE, _MONITORED_AXIS}
    if family_axes is not None:
        reserved_names |= {*family_axes.axis_names, *family_axes.labels}
    if conflicts := reserved_names & set(map(sanitize_name, model.facets)):
        raise InputError(f"The facet '{conflicts.pop()}' would share its name with another result. Rename the column.")
    if metadata.settings.flat_priors:
        raise InputError(f"{model.name} is a predictor, and does not support {format_option('flat_priors', True)}.")


def validate_predictor_model(model: Model) -> None:
    """Raise InputError unless `model` is Andrich's model with at least one facet besides the persons."""
    if len(model.facets) < 2:
        raise InputError(f"{model.name} needs an item or a rater column.")
    has_interactions = any(len(facets) > 1 for facets in model.location_signs)
    if model.slope or model.thresholds or model.link != "adjacent" or has_interactions:
        raise InputError(f"The family {model.family} takes only facets that are added or subtracted.")


def run_monitored_chains(
    metadata: FitMetadata,
    sampler: MonitoredSampler,
    context: RunContext,
    family_axes: PosteriorAxes,
    unidentified_variables: Collection[str] = (),
) -> EstimationResult:
    """Sample until the monitored predictions have converged.

    Args:
        family_axes: the posterior variables besides the declared terms and the monitored predictions.
        unidentified_variables: those that are stored but not summarized, since their means are meaningless.
    """
    with closing(_open_chain_file(metadata, sampler, context, family_axes)) as chain_file, use_single_threaded_blas():
        summarized_variables = [
            name for name in chain_file.posterior if name != PREDICTION_VARIABLE and name not in unidentified_variables
        ]
        return sample_until_predictions_converge(sampler, chain_file, context.thread_count, summarized_variables)


def _open_chain_file(
    metadata: FitMetadata, sampler: MonitoredSampler, context: RunContext, family_axes: PosteriorAxes
) -> ChainFile:
    term_axes = metadata.build_posterior_axes()
    axes = PosteriorAxes(
        {**term_axes.axis_names, **family_axes.axis_names, PREDICTION_VARIABLE: (_MONITORED_AXIS,)},
        {**term_axes.labels, **family_axes.labels, _MONITORED_AXIS: np.arange(MONITORED_ROW_COUNT)},
    )
    initial_states = sampler.build_initial_states()
    draw_count, thin = sampler.choose_initial_length(initial_states)
    return context.open_chain_file(axes, draw_count, initial_states, thin)


def score_new_persons(metadata: FitMetadata, ratings: Ratings, scorer: PersonScorer, normal_link: bool) -> pl.DataFrame:
    """Return the table of the measures that `scorer` estimates for the persons in `ratings`."""
    fit_indices, store, max_categories = build_scoring_store(metadata, ratings)
    chunked_ratings = ChunkedRatings(store, get_non_person_facets(metadata.model), max_categories, normal_link)
    with use_threads(), use_single_threaded_blas():
        measure, se = scorer(chunked_ratings, [fit_indices[facet] for facet in chunked_ratings.facets])
    return build_scores_table(ratings, store, fit_indices, build_estimate_columns(build_normal_estimate(measure, se)))


def get_non_person_facets(model: Model) -> list[str]:
    """Return the facets besides the persons, beginning with the paired facet."""
    return sorted(model.facets[1:], key=lambda facet: (facet != "item", facet != "rater"))


def get_paired_facet(model: Model) -> str:
    """Return the facet that interacts with the persons: the items, else the raters, else the first other facet."""
    return get_non_person_facets(model)[0]


def mask_unrated_codes(layout: Layout, codes: Mapping[str, np.ndarray], facet: str) -> np.ndarray:
    """Return `codes[facet]` with -1 for each id that was unseen or had no ratings in the fit."""
    is_rated = next(block.rated_mask for block in layout.blocks if block.facets == (facet,))
    return np.where(np.append(is_rated, False)[codes[facet]], codes[facet], -1).astype(np.int32)
