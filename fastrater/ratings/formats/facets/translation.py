"""Translation of a Facets specification to ratings, and to the keywords of `fit` that reproduce its estimates."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from fastrater.errors import InputError, format_option
from fastrater.progress import log_message
from fastrater.ratings.encoding import factorize_column
from fastrater.ratings.formats.facets.observations import (
    NO_MODEL,
    NO_SCORE,
    Observations,
    ObservedElements,
    match_models,
    read_observations,
)
from fastrater.ratings.formats.facets.parser import ModelStatement, RatingScale, Specification, parse_specification
from fastrater.ratings.formats.files import InputFile
from fastrater.ratings.input_summary import InputSummary
from fastrater.ratings.ratings import Ratings, build_ratings
from fastrater.ratings.scale import DeclaredScale
from fastrater.ratings.store import WEIGHT_COLUMN
from fastrater.ratings.table import FACET_ROLES, ROLES
from fastrater.ratings.text import format_values, normalize_label, quote_value, sanitize_name

# The facet that is added to index the threshold sets, unless there is one set, or one per element of another facet.
_THRESHOLD_SET_FACET = "rating scale"

# In order of precedence: a facet that matches several patterns gets the first role.
_ROLE_NAME_PATTERNS = {
    "rater": "rater|judge|marker|examiner|reader|scorer|assessor|grader|reviewer|evaluator",
    "item": "item|criteri|trait|question|domain|dimension|rubric|aspect",
    "person": "person|examinee|student|candidate|speaker|writer|learner|child|pupil|taker|participant|ratee|patient",
}
_RESERVED_FACET_NAMES = (*ROLES, "category", "weight", "thresholds", "population", "scale", "slope")
_MAX_FACET_NAME_LENGTH = 40


def read_specification(
    file: InputFile, roles: Mapping[str, str | None], missing: list[str], scale: DeclaredScale | None
) -> Ratings:
    """Read a specification file as ratings whose `_fit_defaults` hold its model, anchors and units.

    Args:
        roles: for "person", "item" and "rater", the name or number of a facet, or None to infer it.
        missing: codes that mean "not rated", in addition to those of the specification.
        scale: overrides the range of the observed scores.
    """
    specification = parse_specification(file)
    scales = [specification.resolve_scale(model) for model in specification.models]
    observations = read_observations(specification, missing)
    model_indices = match_models(specification, observations)
    used_models = {
        index: (specification.models[index], model_scale)
        for index in np.unique(model_indices).tolist()
        if index != NO_MODEL and (model_scale := scales[index])
    }
    positions = _get_facet_positions(specification, [model for model, _ in used_models.values()])
    elements = {
        facet: ObservedElements.from_labels(specification.labels[facet], observations.element_numbers[position])
        for facet, position in positions.items()
    }

    is_listed = _find_listed_observations(observations, elements, positions)
    rows, excluded_counts = _select_observations(observations.scores, is_listed, model_indices, scales)
    scores = observations.scores[rows]
    if not (scores != NO_SCORE).any():
        reasons = "".join(f" {count:,} are {reason}." for reason, count in excluded_counts.items())
        raise InputError(f"No observation in {file.name} has a score, listed elements and a model.{reasons}")

    element_counts = {facet: int(observed.is_listed.sum()) for facet, observed in elements.items()}
    names = _assign_facet_names(specification, element_counts, roles)
    columns = {name: elements[facet].ids.gather(elements[facet].codes[rows]) for facet, name in names.items()}
    columns_by_position = {positions[facet]: (name, columns[name]) for facet, name in names.items()}
    threshold_sets = _build_threshold_sets(used_models, model_indices[rows], scores, columns_by_position)
    if threshold_sets.facet == _THRESHOLD_SET_FACET:
        columns[_THRESHOLD_SET_FACET] = threshold_sets.ids
    columns["score"] = pl.Series(scores).replace(NO_SCORE, None)

    model_weights = np.array([model.weight for model in specification.models])
    weights = observations.weights[rows] * model_weights[model_indices[rows]]
    weights *= np.prod([observed.weights[observed.codes[rows]] for observed in elements.values()], axis=0)
    if (weights != 1).any():
        columns[WEIGHT_COLUMN] = pl.Series(weights)

    ratings = build_ratings(
        {name: factorize_column(column) for name, column in columns.items()},
        InputSummary(file.name, len(rows), 0, columns={name: name for name in columns}),
        lambda row: observations.get_line(rows[row]).location,
        scale or threshold_sets.scale,
        (),
    )
    summary = replace(
        ratings.account,
        read=len(observations.scores),
        left_out=ratings.account.left_out | excluded_counts,
    )
    defaults = _build_fit_defaults(specification, names, elements, threshold_sets)
    assignments = [f"{quote_value(specification.labels[facet].name)} as {name}" for facet, name in names.items()]
    log_message(f"Facets: {', '.join(assignments)}.")
    return replace(ratings, account=summary, _fit_defaults=defaults)


def _get_facet_positions(specification: Specification, models: list[ModelStatement]) -> dict[int, int]:
    """Return the position in the data of each facet that `models` do not ignore, by facet number."""
    for model in models:
        if model.is_ignored != models[0].is_ignored:
            raise model.line.make_error("X is supported only where every model ignores the same facets.")
    return {
        facet: position
        for position, facet in enumerate(specification.facet_order)
        if not (models and models[0].is_ignored[position])
    }


def _find_listed_observations(
    observations: Observations, elements: Mapping[int, ObservedElements], positions: Mapping[int, int]
) -> np.ndarray:
    """Return the mask of the observations whose elements are all in `Labels`."""
    is_listed = np.ones(len(observations.scores), bool)
    for facet, observed in elements.items():
        is_element_listed = observed.is_listed[observed.codes]
        is_null_element = (observations.element_numbers[positions[facet]] == 0) & ~is_element_listed
        if is_null_element.any():
            line = observations.get_line(int(is_null_element.argmax()))
            raise line.make_error("element 0, for a facet that does not apply, is not supported.")
        is_listed &= is_element_listed
    return is_listed


def _select_observations(
    scores: np.ndarray, is_listed: np.ndarray, model_indices: np.ndarray, scales: list[RatingScale | None]
) -> tuple[np.ndarray, dict[str, int]]:
    """Return the indices of the observations to use, and the counts of the others by reason for exclusion."""
    scales = [*scales, None]  # the index NO_MODEL selects the last entry
    has_model = model_indices != NO_MODEL
    has_scale = np.array([scale is not None for scale in scales])[model_indices]
    is_above_scale = scores > np.array([scale.max_score if scale else 0 for scale in scales])[model_indices]
    exclusion_masks = {
        "with an unlisted element": ~is_listed,
        "with no model": is_listed & ~has_model,
        "made missing by M": is_listed & has_model & ~has_scale,
        "above the scale": is_listed & has_scale & is_above_scale,
    }
    excluded_counts = {reason: int(mask.sum()) for reason, mask in exclusion_masks.items() if mask.any()}
    return np.flatnonzero(is_listed & has_scale & ~is_above_scale), excluded_counts


def _assign_facet_names(
    specification: Specification, element_counts: Mapping[int, int], roles: Mapping[str, str | None]
) -> dict[int, str]:
    """Return the name of each facet in `element_counts`, by facet number: person, item and rater first.

    A facet without a role is named after its label.
    """
    names = _assign_roles(specification, element_counts, roles)
    names = dict(sorted(names.items(), key=lambda entry: FACET_ROLES.index(entry[1])))
    for facet in sorted(element_counts.keys() - names.keys()):
        words = re.sub(r"[^\w]|_x_", " ", specification.labels[facet].name).split()
        name = " ".join(words)[:_MAX_FACET_NAME_LENGTH].lower()
        is_available = name and name not in (*_RESERVED_FACET_NAMES, *names.values())
        names[facet] = name if is_available else f"{name or 'facet'} {facet}"
    return names


def _assign_roles(
    specification: Specification, element_counts: Mapping[int, int], roles: Mapping[str, str | None]
) -> dict[int, str]:
    """Return facet number -> role, as decided by `roles`, then by the facets' names, then by their element counts.

    Persons add to the location, and items and raters subtract from it, so a facet must have the sign of its role.
    """
    labels = specification.labels
    facets_by_size = sorted(element_counts, key=lambda facet: -element_counts[facet])
    measured_facets = [facet for facet in facets_by_size if not labels[facet].is_dummy]
    eligible_facets = {
        role: [facet for facet in measured_facets if (facet in specification.positive_facets) == (role == "person")]
        for role in FACET_ROLES
    }

    assigned_roles: dict[int, str] = {}
    for role, requested_name in roles.items():
        if requested_name is None:
            continue
        key = normalize_label(str(requested_name))
        matches = [facet for facet in eligible_facets[role] if key in (normalize_label(labels[facet].name), str(facet))]
        if not matches or matches[0] in assigned_roles:
            choices = [labels[facet].name for facet in eligible_facets[role] if facet not in assigned_roles]
            raise InputError(
                f"{format_option(role)} cannot be {quote_value(str(requested_name))}. "
                f"The facets with its sign are {format_values(choices) or 'none'}."
            )
        assigned_roles[matches[0]] = role

    for role, pattern in _ROLE_NAME_PATTERNS.items():
        if role in assigned_roles.values():
            continue
        candidates = [facet for facet in eligible_facets[role] if facet not in assigned_roles]
        matches = [facet for facet in candidates if re.search(pattern, labels[facet].name, re.IGNORECASE)]
        if matches:
            assigned_roles[matches[0]] = role
        elif candidates and role == "person":
            assigned_roles[candidates[0]] = role

    if "person" not in assigned_roles.values():
        line = specification.keyword_lines.get("positive", labels[1].line)
        raise line.make_error("the facet of those who are rated must be measured, and positive.")
    return assigned_roles


@dataclass(frozen=True)
class _ThresholdSets:
    """The partition of the observations into groups that share their thresholds."""

    facet: str  # the facet that indexes the sets, or "" for a single set
    ids: pl.Series  # [observation], the id of its set
    scale: str | None  # the `scale` keyword of `read`
    unused: str  # the `unused` keyword of `fit`
    anchors: dict[str, dict[str, dict[int, float]]]  # quantity -> set id -> category -> threshold


def _build_threshold_sets(
    models: Mapping[int, tuple[ModelStatement, RatingScale]],
    model_indices: np.ndarray,
    scores: np.ndarray,
    columns: Mapping[int, tuple[str, pl.Series]],
) -> _ThresholdSets:
    """Derive the threshold sets, their common score range and their anchors.

    Args:
        models: the models in use, with their scales, by model index.
        model_indices: [observation].
        scores: [observation], NO_SCORE where missing.
        columns: position -> the facet's name, and each observation's id.
    """
    facet, set_ids = _assign_threshold_sets(models, model_indices, columns)
    scales = [scale for _, scale in models.values()]
    anchored_categories = [category for scale in scales for category in scale.anchors]
    observed_scores = scores[scores != NO_SCORE]
    lowest = min([int(observed_scores.min()), *anchored_categories])
    highest = max([int(observed_scores.max()), *anchored_categories])

    score = pl.col("score")
    frame = pl.DataFrame({"set": set_ids, "model": model_indices, "score": scores}).filter(score != NO_SCORE)
    set_summaries = frame.group_by("set").agg(pl.col("model").min(), score.n_unique() <= score.max() - score.min())
    anchors = {}
    for set_id, model_index, has_unused_category in set_summaries.sort("set").iter_rows():
        _, scale = models[model_index]
        if scale.anchors:
            anchors[set_id] = {category: value for category, value in scale.anchors.items() if category > lowest}
            if len(anchors[set_id]) != highest - lowest:
                raise scale.line.make_error(f"anchor every category from {lowest + 1} to {highest}, or none.")
        elif has_unused_category and facet and not scale.keeps_unused_categories:
            raise scale.line.make_error(
                f"the scale of '{set_id}' has an unused category, which can be removed only from a scale that all "
                f"ratings share. Write R{scale.max_score}K to keep it."
            )

    keeps_unused_categories = facet or any(scale.keeps_unused_categories for scale in scales)
    quantity = f"{sanitize_name(facet)}_thresholds" if facet else "thresholds"
    return _ThresholdSets(
        facet,
        set_ids,
        scale=f"{lowest}-{highest}" if highest > lowest else None,
        unused="keep" if keeps_unused_categories else "close",
        anchors={quantity: anchors} if anchors else {},
    )


def _assign_threshold_sets(
    models: Mapping[int, tuple[ModelStatement, RatingScale]],
    model_indices: np.ndarray,
    columns: Mapping[int, tuple[str, pl.Series]],
) -> tuple[str, pl.Series]:
    """Return the facet that indexes the threshold sets, or "" for a single set, and each observation's set id.

    A set is identified by its General scale or else its model, and by its elements at the positions marked `#`.
    """
    base_ids = {}
    varying_positions = {}
    for index, (model, scale) in models.items():
        base_ids[index] = model.scale_name if scale.is_shared else f"model {index + 1}"
        varying_positions[index] = [position for position, varies in enumerate(model.varies_thresholds) if varies]
    all_varying_positions = sorted(set().union(*varying_positions.values()))

    structures = {(base_ids[index], *varying_positions[index]) for index in models}
    if len(structures) == 1 and not all_varying_positions:
        return "", pl.repeat("all", len(model_indices), eager=True)
    if len(structures) == 1 and len(all_varying_positions) == 1:
        return columns[all_varying_positions[0]]

    set_ids = pl.Series(model_indices).replace_strict(base_ids, return_dtype=pl.String)
    for position in all_varying_positions:
        facet_name, element_ids = columns[position]
        varying_models = [index for index in models if position in varying_positions[index]]
        is_varying = pl.Series(np.isin(model_indices, varying_models))
        set_ids = (set_ids + f", {facet_name} " + element_ids).zip_with(is_varying, set_ids)
    return _THRESHOLD_SET_FACET, set_ids


def _build_fit_defaults(
    specification: Specification,
    names: Mapping[int, str],
    elements: Mapping[int, ObservedElements],
    threshold_sets: _ThresholdSets,
) -> dict[str, Any]:
    """Return the keywords of `fit` that the specification implies."""
    labels = specification.labels
    measured_facets = [facet for facet in names if not labels[facet].is_dummy]
    location = "person"
    for facet in measured_facets[1:]:
        sign = "+" if facet in specification.positive_facets else "-"
        location += f" {sign} {names[facet]}"

    anchors = {}
    for facet in measured_facets:
        observed = elements[facet]
        is_anchored = ~np.isnan(observed.values) & observed.is_listed
        if labels[facet].code == "A" and is_anchored.any():
            anchored_values = observed.values[is_anchored].tolist()
            anchors[names[facet]] = dict(zip(observed.ids.filter(is_anchored), anchored_values, strict=True))

    unanchored_facets = [facet for facet in measured_facets if names[facet] not in anchors]
    noncentered_facets = [facet for facet in specification.noncentered_facets if facet in unanchored_facets]
    if unanchored_facets and len(set(noncentered_facets)) != 1:
        line = specification.keyword_lines.get("noncenter", labels[1].line)
        choices = ", ".join(map(str, sorted(unanchored_facets)))
        raise line.make_error(f"`Noncenter =` must name exactly one of the facets that have no anchors: {choices}.")

    defaults: dict[str, Any] = {
        "model": {"location": location, "thresholds": threshold_sets.facet},
        "method": "jmle",
        "noncenter": names[noncentered_facets[0]] if noncentered_facets else None,
        "anchors": anchors | threshold_sets.anchors,
        "unused": threshold_sets.unused,
    }
    if specification.units:
        defaults["units"] = specification.units
    return defaults
