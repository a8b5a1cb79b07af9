"""Anchors: parameter values that are held fixed, to put a fit on an existing scale.

`collect_anchors` reads them from a specification file, earlier fits, mappings and tables, and converts them to logits.
`add_anchors_to_settings` matches them to the model's elements, and `build_anchor_values` converts them to arrays.
A quantity is a term's name, such as "rater", "item_slope" or "item_thresholds".
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from fastrater.errors import InputError, format_option
from fastrater.fitting.interface import Fit, get_fit_state, load
from fastrater.fitting.state import FitState
from fastrater.inference.metadata import FitMetadata
from fastrater.inference.settings import Anchors, Settings
from fastrater.model.terms import Term
from fastrater.model.transforms import compute_anchor_values
from fastrater.progress import log_message
from fastrater.ratings.reader import Source, open_table
from fastrater.ratings.scale import format_number, parse_number
from fastrater.ratings.table import ColumnMapping, find_column
from fastrater.ratings.text import format_values, normalize_label, normalize_text, quote_value, sanitize_name
from fastrater.statistics.columns import ReportingUnits

_MAX_ANCHOR_LOGITS = 50
_HDF5_SIGNATURE = b"\x89HDF"
_SHARED_SET_ID = "all"  # the id of the set of thresholds that all ratings share
_CASE_INSENSITIVE_NAMES = ("person", "item", "rater", "thresholds")
_HEADERS_BY_COLUMN = {  # of an anchor table, in order of preference
    "facet": ("facet",),
    "id": ("id", "element"),
    "measure": ("measure", "value", "anchor"),
    **{name: (name,) for name in ("slope", "by", "group", "n", "se")},
}

# By quantity and id, and for a set of thresholds by upper score. Ids and scores are converted with `str`.
type AnchorMapping = Mapping[str, Mapping[Any, float | Mapping[Any, float]]]
type AnchorSource = Fit | AnchorMapping | Source
type AnchorOption = AnchorSource | list[AnchorSource] | tuple[AnchorSource, ...] | None


@dataclass
class AnchorSet:
    """Anchors that have been read, but not yet matched to a model.

    Attributes:
        units: the units of the values passed to `add_anchor`.
        values: logits, by quantity and id. A set of thresholds maps each threshold's upper score to its value.
        optional_quantities: those from an earlier fit or a specification file, which the model need not have.
        reference_measures: an earlier fit's mean measure of each facet, for fair averages.
    """

    units: ReportingUnits
    values: Anchors = field(default_factory=dict)
    optional_quantities: set[str] = field(default_factory=set)
    reference_measures: dict[str, float] = field(default_factory=dict)

    def get_anchored_scores(self) -> set[str]:
        """Return the upper score of every anchored threshold."""
        return {
            score
            for quantity, threshold_sets in self.values.items()
            if quantity.endswith("thresholds")
            for threshold_set in threshold_sets.values()
            for score in threshold_set
        }

    def add_anchor(
        self, quantity: str, element_id: str, value: float, location: str, upper_score: str | None = None
    ) -> None:
        """Validate one anchor and store it in logits.

        Args:
            value: in `units`, except that a slope has no units.
            location: a phrase for error messages, such as "on line 3 of anchors.csv".
            upper_score: for a threshold, the score above it.
        """
        is_slope = quantity.endswith("slope")
        logits = value if is_slope else self.units.to_logits(quantity, value)
        if not abs(logits) <= _MAX_ANCHOR_LOGITS or (is_slope and value <= 0):
            raise InputError(
                f"The anchor {value:g} {location} is out of range. Slopes must be positive, and measures must be "
                f"within {_MAX_ANCHOR_LOGITS} logits of 0. If the anchors are in other units, set "
                f"{format_option('umean')} and {format_option('uscale')}."
            )
        anchors = self.values.setdefault(quantity, {})
        key = element_id
        if upper_score is not None:
            anchors = anchors.setdefault(element_id, {})
            key = _normalize_score(upper_score)
        if anchors.setdefault(key, logits) != logits:
            raise InputError(
                f"The {quantity} {quote_value(key)} is anchored twice, the second time {location}. Remove one anchor."
            )

    def select_facets(self, names: Sequence[str]) -> None:
        """Keep only the anchors of `names`, each of which is a facet or "thresholds"."""
        if not self.values:
            raise InputError(f"The {format_option('anchor_on')} option needs the {format_option('anchors')} option.")
        for name in names:
            if not any(_is_selected_by(quantity, name) for quantity in self.values):
                raise InputError(
                    f"{format_option('anchor_on', name)} matches no anchor. "
                    f"The anchors are for {format_values(list(self.values))}."
                )
        self.values = {
            quantity: anchors
            for quantity, anchors in self.values.items()
            if any(_is_selected_by(quantity, name) for name in names)
        }


def collect_anchors(
    anchors: AnchorOption,
    anchor_on: Sequence[str],
    umean: float | None,
    uscale: float | None,
    specification_defaults: Mapping[str, Any],
) -> AnchorSet:
    """Read the anchors of a specification file and of every source in `anchors`. The options are those of `fit`.

    `umean` and `uscale` default to the specification file's units, or else to those of the first earlier fit.
    """
    if anchors is None:
        anchors = []
    sources = anchors if isinstance(anchors, list | tuple) else [anchors]
    sources = [_load_if_fit(source) for source in sources]

    anchor_set = AnchorSet(ReportingUnits(*specification_defaults.get("units", ())))
    _add_mapping_anchors(anchor_set, specification_defaults.get("anchors", {}))
    anchor_set.optional_quantities = set(anchor_set.values)

    default_units = anchor_set.units
    fits = [source for source in sources if isinstance(source, Fit)]
    if fits and "units" not in specification_defaults:
        default_units = ReportingUnits.from_settings(get_fit_state(fits[0]).metadata.settings)
    anchor_set.units = ReportingUnits(
        float(default_units.mean if umean is None else umean), float(default_units.scale if uscale is None else uscale)
    )

    for source in sources:
        if isinstance(source, Fit):
            _add_fit_anchors(anchor_set, get_fit_state(source), include_persons="person" in anchor_on)
        elif isinstance(source, Mapping):
            _add_mapping_anchors(anchor_set, source)
        else:
            _add_table_anchors(anchor_set, source)
    if sources and not anchor_set.values:
        raise InputError(f"The {format_option('anchors')} option has no anchor: no row has both an id and a measure.")
    if anchor_on:
        anchor_set.select_facets(anchor_on)
    return anchor_set


def add_anchors_to_settings(anchor_set: AnchorSet, metadata: FitMetadata) -> Settings:
    """Return `metadata.settings` with the anchors of the elements that have ratings.

    A quantity that matches no term or no element raises InputError, unless it is optional.
    """
    terms = {term.name: term for term in metadata.layout.terms if term.name != "person_mean"}
    matched_anchors: Anchors = {}
    for quantity, anchors in anchor_set.values.items():
        is_required = quantity not in anchor_set.optional_quantities
        if quantity not in terms:
            if is_required:
                raise InputError(
                    f"There are anchors for {quote_value(quantity)}, but the model has {format_values(list(terms))}."
                )
            if quantity not in ("slope", "thresholds"):
                log_message(f"The anchors for {quantity} are not used, since this model has no such term.")
            continue

        block = metadata.layout.block_by_term[terms[quantity]]
        rated_ids = set(metadata.build_element_labels(block).filter(block.rated_mask))
        rated_anchors = {element_id: value for element_id, value in anchors.items() if element_id in rated_ids}
        if rated_anchors:
            matched_anchors[quantity] = rated_anchors
        if unrated_ids := [element_id for element_id in anchors if element_id not in rated_ids]:
            message = (
                f"{len(unrated_ids):,} of {len(anchors):,} anchors for {quantity} have no ratings: "
                f"{format_values(unrated_ids[:3])}."
            )
            if is_required and not rated_anchors:
                raise InputError(f"{message} An example of the ids in the data is {quote_value(min(rated_ids))}.")
            log_message(message)

    if not matched_anchors:
        raise InputError("None of the anchors matches an element or a threshold of these ratings.")
    if "person" in matched_anchors and not metadata.settings.traits.can_anchor_persons:
        raise InputError(
            f"Only {format_option('method', 'jmle')} can anchor persons: "
            "the other methods treat them as a random sample."
        )
    reference_measures = {
        facet: measure for facet, measure in anchor_set.reference_measures.items() if facet in matched_anchors
    }
    return replace(metadata.settings, anchors=matched_anchors, reference_measures=reference_measures)


def build_anchor_values(metadata: FitMetadata) -> dict[Term, np.ndarray]:
    """Return the anchors of `metadata.settings` in the form of `ModelData.anchors`."""
    layout = metadata.layout
    values_by_term = {}  # [element, slot], NaN where there is no anchor
    for term, block in layout.block_by_term.items():
        if not (anchors := metadata.settings.anchors.get(term.name)):
            continue
        is_thresholds = term.role == "thresholds"
        values = np.full((block.element_count, layout.threshold_count if is_thresholds else 1), np.nan)
        element_ids = metadata.build_element_labels(block)
        for row, element_id, max_category in zip(
            values, element_ids, layout.compute_max_categories(block), strict=True
        ):
            if element_id not in anchors:
                continue
            if is_thresholds:
                upper_scores = metadata.scale.labels[1 : max_category + 1]
                row[:max_category] = _list_thresholds(layout.link, element_id, anchors[element_id], upper_scores)
            else:
                row[0] = anchors[element_id]
        values_by_term[term] = values
    return compute_anchor_values(layout, values_by_term)


def _is_selected_by(quantity: str, name: str) -> bool:
    """Return whether `anchor_on=name` selects `quantity`. Any name selects the common slope."""
    if quantity.endswith("thresholds"):
        return name == "thresholds"
    return quantity in (sanitize_name(name), f"{sanitize_name(name)}_slope", "slope")


def _normalize_score(score: str) -> str:
    number = parse_number(score)
    return score if number is None else format_number(number)


def _load_if_fit(source: AnchorSource) -> AnchorSource:
    """Load `source` if it is the path of an HDF5 file or of a directory. Return any other source unchanged."""
    if not isinstance(source, str | PathLike):
        return source
    path = Path(source)
    if path.is_file():
        with path.open("rb") as file:
            is_fit = file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE
    else:
        is_fit = path.is_dir()
    return load(path) if is_fit else source


def _add_fit_anchors(anchor_set: AnchorSet, state: FitState, include_persons: bool) -> None:
    """Add a fit's estimates, except for elements that already have an anchor.

    Extreme elements, and sets of thresholds with an unused category, are skipped: they have no finite estimate.
    """
    metadata = state.metadata
    result = state.result
    defects = []
    if not result.converged:
        defects.append("did not converge")
    if result.linking_ratings:
        defects.append("was not linked")
    if defects:
        log_message(f"The earlier fit {' and '.join(defects)}. Its measures are nevertheless treated as exact.")

    for term, block in metadata.layout.block_by_term.items():
        if term.role == "location" and not term.facets:
            continue
        if block.is_nested_in_persons and not (include_persons and term.is_ability):
            continue
        estimate = result.estimates[term.name]
        measure = estimate[..., 0].reshape(block.element_count, -1)  # [element, slot]
        se = estimate[..., 1].reshape(block.element_count, -1)
        is_usable = block.rated_mask & (np.isnan(se) == np.isnan(measure)).all(axis=1)
        is_usable &= ~result.element_annotations.get(f"{term.name}.extreme", np.False_)

        if term.role == "location" and len(term.facets) == 1 and not term.is_ability:
            reference_measure = metadata.settings.reference_measures.get(term.name, float(measure[is_usable].mean()))
            anchor_set.reference_measures.setdefault(term.name, reference_measure)
        if term.name not in anchor_set.values:
            anchor_set.optional_quantities.add(term.name)
        element_ids = metadata.build_element_labels(block).filter(is_usable)
        for element_id, values in zip(element_ids, measure[is_usable].tolist(), strict=True):
            anchor = values[0]
            if term.role == "thresholds":
                thresholds = zip(metadata.scale.labels[1:], values, strict=False)
                anchor = {score: value for score, value in thresholds if not math.isnan(value)}
            anchor_set.values.setdefault(term.name, {}).setdefault(element_id, anchor)


def _add_mapping_anchors(anchor_set: AnchorSet, mapping: Mapping[str, Any]) -> None:
    """Add an `AnchorMapping`, whose structure is validated here. "thresholds" may map scores directly to values."""
    location = "in the mapping"
    for name, anchors in mapping.items():
        try:
            for key, value in anchors.items():
                if name == "thresholds" and not isinstance(value, Mapping):
                    anchor_set.add_anchor(name, _SHARED_SET_ID, float(value), location, str(key))
                elif name.endswith("thresholds"):
                    for score, threshold in value.items():
                        anchor_set.add_anchor(sanitize_name(name), str(key), float(threshold), location, str(score))
                else:
                    anchor_set.add_anchor(sanitize_name(name), str(key), float(value), location)
        except InputError:
            raise
        except AttributeError, TypeError, ValueError:
            raise InputError(f"The anchors for {name} must map ids to numbers, as in {{'grammar': 0.4}}.") from None


def _add_table_anchors(anchor_set: AnchorSet, source: Source) -> None:
    """Add a table with the columns facet, id and measure, or a fit's CSV file, whose name gives the facet."""
    default_facet = sanitize_name(Path(source).name.split(".")[0]) if isinstance(source, str | PathLike) else ""
    for row, location in _read_anchor_rows(source, needs_facet_column=not default_facet):
        if row.get("n") == "0":
            continue
        raw_facet = row.get("facet", default_facet)
        facet = normalize_label(raw_facet)
        if facet not in _CASE_INSENSITIVE_NAMES:
            facet = sanitize_name(raw_facet)
        for column in ("measure", "slope"):
            if not (text := row.get(column)):
                continue
            if parse_number(text) is None:
                raise InputError(f"The anchor {quote_value(text)} {location} is not a number.")
            value = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
            if facet == "thresholds":
                quantity = _parse_threshold_quantity(row.get("by", ""))
                anchor_set.add_anchor(quantity, row.get("group") or _SHARED_SET_ID, value, location, row["id"])
            else:
                anchor_set.add_anchor(facet if column == "measure" else f"{facet}_slope", row["id"], value, location)


def _read_anchor_rows(source: Source, needs_facet_column: bool) -> Iterator[tuple[dict[str, str], str]]:
    """Return each row's text, keyed as in `_HEADERS_BY_COLUMN`, with the row's location for error messages."""
    known_headers = {header: header for headers in _HEADERS_BY_COLUMN.values() for header in headers}
    table = open_table(source, ColumnMapping(known_headers), None)
    column_indices: dict[str, int] = {}
    for column, headers in _HEADERS_BY_COLUMN.items():
        for header in headers:
            if (index := find_column(header, table.headers, table.name)) is not None:
                column_indices.setdefault(column, index)
    if not {"id", "measure"} <= column_indices.keys() or (needs_facet_column and "facet" not in column_indices):
        raise InputError(
            f"Anchors need the columns facet, id and measure, but {table.name} has {format_values(table.headers)}."
        )
    text = table.to_text_frame()
    frame = pl.DataFrame({column: normalize_text(text.to_series(index)) for column, index in column_indices.items()})
    return zip(frame.iter_rows(named=True), table.format_row_locations(), strict=True)


def _parse_threshold_quantity(by_cell: str) -> str:
    """Return the quantity for a value of the `by` column: "item:rater" gives "item_x_rater_thresholds"."""
    facets = [sanitize_name(part) for part in by_cell.split(":") if part not in ("", "all", "scale length")]
    return "_x_".join(facets) + "_thresholds" if facets else "thresholds"


def _list_thresholds(link: str, set_id: str, anchors: Mapping[str, float], upper_scores: Sequence[str]) -> list[float]:
    """Return one set's anchors in the order of `upper_scores`, or raise InputError if the set is invalid."""
    if anchors.keys() != set(upper_scores):
        raise InputError(
            f"Thresholds must be anchored as complete sets. The set {quote_value(set_id)} has thresholds for the "
            f"scores {format_values(upper_scores)}, but its anchors are for {format_values(list(anchors))}. "
            f"If some scores do not occur in these ratings, declare them with the {format_option('scale')} option."
        )
    thresholds = [anchors[score] for score in upper_scores]
    if link == "cumulative" and thresholds != sorted(thresholds):
        raise InputError(
            f"The cumulative link needs ascending thresholds, but the anchors of {quote_value(set_id)} do not ascend."
        )
    return thresholds
