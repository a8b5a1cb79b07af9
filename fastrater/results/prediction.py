"""Prediction from a fit: reading new rows, encoding their ids, expected scores, and recommended items."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import polars as pl

from fastrater.errors import InputError, check_count, format_option
from fastrater.inference.metadata import FitMetadata
from fastrater.model.prediction import UNSEEN, PredictiveDistribution, StandardPredictiveDistribution
from fastrater.model.transforms import reconstruct_values
from fastrater.progress import log_message
from fastrater.ratings import Facet, Ratings, Store, as_ratings, read
from fastrater.ratings.formats.facets import is_specification
from fastrater.ratings.reader import Source, open_source, open_table
from fastrater.ratings.table import ROLES, ColumnMapping
from fastrater.ratings.text import OneOrMany, normalize_label, to_string_list
from fastrater.statistics.columns import DECIMAL_COUNT

_PAIRS_PER_BATCH = 1 << 22  # of (person, item), when ranking items
_MAX_RECOMMENDED_ITEM_COUNT = 10**9

type _Codes = Mapping[str, np.ndarray]  # by facet, each row's index among the fit's ids, or UNSEEN


def read_new_ratings(
    metadata: FitMetadata, source: Ratings | Source, read_options: Mapping[str, Any], scored: bool
) -> Ratings:
    """Return `source` as ratings, read with the options that `open_with_fit_options` chooses."""
    if isinstance(source, Ratings):
        return as_ratings(source, read_options)
    opened_source, options = open_with_fit_options(metadata, source, read_options, scored)
    return read(opened_source, scored=scored, **options)


def open_with_fit_options(
    metadata: FitMetadata, source: Source, read_options: Mapping[str, Any], scored: bool
) -> tuple[Source, dict[str, Any]]:
    """Open `source` once, and return it with the keywords for `read`.

    The keywords default to the training data's headers, wide format and weight column, where `source` has them.

    Args:
        read_options: the user's keywords, which override those defaults.
        scored: whether scores are read. If so, the fit's scale and missing-value codes are defaults too.
    """
    training_options = metadata.read_options
    roles = [role for role in ROLES if scored or role != "score"]
    training_headers = {
        role: header
        for role, header in metadata.input_summary.columns.items()
        if role in roles and normalize_label(header) != role
    }
    additional_facets = [name for name in metadata.model.facets if name not in ROLES]
    options: dict[str, Any] = {"facet": additional_facets}
    if scored:
        options |= {"scale": metadata.scale, "missing": training_options.get("missing", ())}
    source = open_source(source)
    if is_specification(source):
        options |= {role: header for role, header in training_headers.items() if role != "score"}
        return source, {**options, **read_options}

    if scored and training_options.get("weight"):
        training_headers["weight"] = training_options["weight"]
    user_headers = {role: str(read_options[role]) for role in roles if role in read_options}
    table = open_table(source, ColumnMapping(training_headers | user_headers), read_options.get("sheet"))
    headers = {normalize_label(header) for header in table.headers}
    options |= {role: header for role, header in training_headers.items() if normalize_label(header) in headers}

    wide_facet = training_options.get("wide")
    if wide_facet and wide_facet not in headers and wide_facet not in read_options:
        non_score_headers = [*to_string_list(training_options.get("ignore"))]
        if not scored:
            non_score_headers += to_string_list(training_options.get("weight"))
        non_score_headers += [name for name in metadata.ids if name not in (*ROLES, *additional_facets)]
        options["wide"] = wide_facet
        options["ignore"] = [header for header in non_score_headers if normalize_label(header) in headers]
    return table, {**options, **read_options}


def find_fit_indices(metadata: FitMetadata, ratings: Ratings, facet: str) -> np.ndarray:
    """Return the index among the fit's ids, or UNSEEN, of each id of `facet` in `ratings`."""
    if facet not in ratings.facets:
        raise InputError(f"The fit has the facet '{facet}', but {ratings.account.source} has no column for it.")
    return ratings.facets[facet].find_indices_in(metadata.ids[facet]).astype(np.int32)


def encode_with_fit_ids(metadata: FitMetadata, ratings: Ratings) -> dict[str, np.ndarray]:
    """Return each row's index among the fit's ids, for each facet that the fit uses. Warn if most are UNSEEN."""
    facets = list(metadata.model.facets)
    if metadata.layout.item_max_categories is not None:
        facets.append("item")
    codes = {facet: find_fit_indices(metadata, ratings, facet)[ratings.facets[facet].codes] for facet in facets}
    for facet, facet_codes in codes.items():
        is_unseen = facet_codes == UNSEEN
        if 2 * np.count_nonzero(is_unseen) > len(facet_codes):
            new_facet = ratings.facets[facet]
            example_id = new_facet.ids[int(new_facet.codes[is_unseen.argmax()])]
            log_message(
                f"Most rows ({is_unseen.mean():.0%}) have a {facet} that the fit has not seen, such as '{example_id}'. "
                f"Check the spelling: an example of the fit's ids is '{metadata.ids[facet][0]}'."
            )
    return codes


def build_standard_distribution(
    metadata: FitMetadata, estimates: Mapping[str, np.ndarray]
) -> StandardPredictiveDistribution:
    """Return the predictive distribution at the posterior means, with independent normal location terms.

    An element's variance is its squared standard error. An unseen element has the variance of its population.
    """
    if np.isnan(estimates["person"][:, 0]).all():
        raise InputError("This fit failed and has no estimates, so it cannot predict or score.")
    layout = metadata.layout
    variances = {}  # by block, [element], followed by the variance of an unseen element
    for term in layout.terms:
        if term.role != "location" or not term.facets:
            continue
        estimate = estimates[term.name]
        if term.is_sd_estimated:
            population_sd = estimates[f"{term.name}_sd"][0, 0]
        else:
            population_sd = min(term.sd, estimate[:, 0].std() + 1)
        variances[layout.block_by_term[term]] = np.append(estimate[:, 1], population_sd).astype(np.float32) ** 2
    means = {name: estimate[..., 0] for name, estimate in estimates.items()}
    return StandardPredictiveDistribution(layout, reconstruct_values(layout, means), variances)


def predict_expected_scores(metadata: FitMetadata, distribution: PredictiveDistribution, codes: _Codes) -> np.ndarray:
    """Return each row's expected score."""
    expected_scores = np.empty(len(codes["person"]))
    for rows, probabilities in distribution.iterate_probabilities(codes):
        expected_scores[rows] = _compute_expected_scores(metadata, probabilities)
    return expected_scores


def build_prediction_table(metadata: FitMetadata, distribution: PredictiveDistribution, codes: _Codes) -> pl.DataFrame:
    """Return the table of `Fit.predictions`."""
    probabilities = np.empty((len(metadata.scale), len(codes["person"])), np.float32)
    for rows, batch_probabilities in distribution.iterate_probabilities(codes):
        probabilities[:, rows] = batch_probabilities
    return pl.DataFrame(
        {
            "expected": _compute_expected_scores(metadata, probabilities),
            **{f"p_{label}": column for label, column in zip(metadata.scale.labels, probabilities, strict=True)},
            "unseen": _find_unseen_rows(metadata, codes),
        }
    )


def recommend_items(
    metadata: FitMetadata,
    distribution: PredictiveDistribution,
    excluded_ratings: Store | None,
    persons: OneOrMany,
    item_count: int,
) -> pl.DataFrame:
    """Return the table of `Fit.top`: each person's `item_count` items with the highest expected scores.

    A person's items in `excluded_ratings` are skipped. The elements of all other facets are treated as unseen.
    """
    check_count("n", item_count, 1, _MAX_RECOMMENDED_ITEM_COUNT)
    ranked_facet = next((name for name in ("item", "rater") if name in metadata.model.facets), None)
    if ranked_facet is None:
        raise InputError("This fit has neither items nor raters to rank.")
    person_ids = pl.Series("id", list(dict.fromkeys(to_string_list(persons))), pl.String)
    if person_ids.is_empty():
        raise InputError(f"The {format_option('person')} option needs at least one id.")

    person_indices = Facet(person_ids, np.zeros(0)).find_indices_in(metadata.ids["person"])
    candidate_count = len(metadata.ids[ranked_facet])
    batch_size = _PAIRS_PER_BATCH // candidate_count + 1
    rankings: list[tuple[np.ndarray, np.ndarray]] = []
    for start in range(0, len(person_ids), batch_size):
        batch = person_indices[start : start + batch_size].astype(np.int32)
        codes = {name: np.full(len(batch) * candidate_count, UNSEEN, np.int32) for name in metadata.ids}
        codes["person"] = batch.repeat(candidate_count)
        codes[ranked_facet] = np.tile(np.arange(candidate_count, dtype=np.int32), len(batch))
        batch_scores = predict_expected_scores(metadata, distribution, codes).reshape(-1, candidate_count)
        rankings += _select_top_items(batch_scores, batch, excluded_ratings, ranked_facet, item_count)

    lengths = [len(items) for items, _ in rankings]
    person_by_row = np.arange(len(person_ids)).repeat(lengths)
    items, expected_scores = map(np.concatenate, zip(*rankings, strict=True))
    is_person_rated = np.append(metadata.layout.latent_block.rated_mask, False)[person_indices]  # UNSEEN is -1
    return pl.DataFrame(
        {
            "person": person_ids.gather(person_by_row),
            "rank": np.concatenate([np.arange(1, length + 1) for length in lengths]),
            ranked_facet: metadata.ids[ranked_facet].gather(items),
            "expected": expected_scores.round(DECIMAL_COUNT),
            "unseen": ~is_person_rated[person_by_row],
        }
    )


def _compute_expected_scores(metadata: FitMetadata, probabilities: np.ndarray) -> np.ndarray:
    """Return sum_k score_k p_k for `probabilities` [category, row], clipped so that rounding stays within the scale."""
    scores = np.array(metadata.scale.scores)
    return np.clip(np.einsum("k,kn->n", scores, probabilities), scores[0], scores[-1])


def _find_unseen_rows(metadata: FitMetadata, codes: _Codes) -> np.ndarray:
    """Return the mask of the rows with an id that has no rating in the training data."""
    is_unseen = np.zeros(len(codes["person"]), bool)
    rated_masks = {block.facets: block.rated_mask for block in metadata.layout.blocks}
    for facet, facet_codes in codes.items():
        if (facet,) in rated_masks:
            is_unseen |= ~np.append(rated_masks[facet,], False)[facet_codes]
        else:
            is_unseen |= facet_codes == UNSEEN
    return is_unseen


def _select_top_items(
    expected_scores: np.ndarray, persons: np.ndarray, excluded_ratings: Store | None, facet: str, item_count: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each person's top items and their scores, with ties in item order.

    `expected_scores` is [person, item], and is modified in place.
    """
    for person, scores in zip(persons, expected_scores, strict=True):
        if excluded_ratings is not None and person != UNSEEN:
            start, stop = excluded_ratings.offsets[person : person + 2]
            scores[excluded_ratings.columns[facet][start:stop]] = -np.inf
        cutoff_index = max(len(scores) - item_count, 0)
        min_score = np.partition(scores, cutoff_index)[cutoff_index]
        candidates = np.flatnonzero((scores >= min_score) & np.isfinite(scores))
        items = candidates[np.argsort(-scores[candidates], kind="stable")[:item_count]]
        yield items, scores[items]
