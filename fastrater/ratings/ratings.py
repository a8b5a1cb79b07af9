"""Ratings in input order: the person, item, rater and score of each row."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from fastrater.errors import InputError
from fastrater.ratings.blocks import gather_values
from fastrater.ratings.encoding import EncodedColumn, Facet, factorize_column
from fastrater.ratings.formats.frames import as_column
from fastrater.ratings.input_summary import InputSummary
from fastrater.ratings.limits import check_facets, check_table_size
from fastrater.ratings.scale import DeclaredScale, Scale
from fastrater.ratings.scores import EncodedScores, LocationFormatter, Weights, read_scores
from fastrater.ratings.store import WEIGHT_COLUMN, Store, StoreMetadata, count_scored_rows
from fastrater.ratings.text import OneOrMany, to_string_list
from fastrater_kernels.store import MISSING

_CONSTANT_PREFIX_LENGTH = 1000  # rows that are compared before a whole column is scanned


class FitInput(Protocol):
    """The attributes of ratings that a fit reads, whether their rows are local (`Ratings`) or on a cluster."""

    @property
    def facets(self) -> Mapping[str, Facet]:
        """The ids of each facet."""

    @property
    def scale(self) -> Scale | None:
        """The rating scale, or None if there are no scores."""

    @property
    def account(self) -> InputSummary:
        """The counts of rows read, used and excluded."""

    @property
    def store(self) -> StoreMetadata:
        """The local or sharded store, built on first access."""

    @property
    def _fit_defaults(self) -> Mapping[str, Any]:
        """The keywords of `fit` that a specification file sets."""


@dataclass(frozen=True, eq=False, repr=False)
class Ratings:
    """A table of ratings with one entry per input row. Create it with `fastrater.read` or `Ratings.from_arrays`.

    `len(ratings)` is the number of rows, including those without a score.

    Attributes:
        facets: each facet's `ids` in natural order, and each row's index into them as `codes`. The keys are "person",
            then "item" and "rater" where present, then any further facets.
        categories: each row's category from 0, or 255 without a score. None if the input has no score column.
        scale: the rating scale; `scale.scores[k]` is the score of category k. None if there are no scores and no scale
            was declared.
        account: the numbers of rows read, used and excluded by reason, and the columns used and ignored.
        probe: the ratings that `read(probe=...)` held out, with their scores. Otherwise None.
    """

    facets: dict[str, Facet]
    categories: np.ndarray | None
    scale: Scale | None
    account: InputSummary
    _deferred_error: str | None = None  # why the scores cannot be fitted; raised on access to `store`
    probe: Ratings | None = None
    _weights: Weights | None = None
    _fit_defaults: dict[str, Any] = field(default_factory=dict)  # keywords of `fit` that a specification file sets

    @classmethod
    def from_arrays(
        cls,
        *,
        person: ArrayLike,
        item: ArrayLike | None = None,
        rater: ArrayLike | None = None,
        score: ArrayLike | None = None,
        weight: ArrayLike | None = None,
        scale: DeclaredScale | None = None,
        missing: OneOrMany = (),
        **further_facets: ArrayLike | None,
    ) -> Ratings:
        """Create ratings from one-dimensional NumPy arrays, lists or series of equal length.

        Args:
            person: each row's person id. Ids may be numbers or text.
            item: each row's item id, if there are items.
            rater: each row's rater id, if there are raters.
            score: each row's score, or None or NaN where it is missing. Ratings without scores can be predicted, but
                not fitted.
            weight: each row's weight. A rating of weight 2 counts as two ratings, and one of weight 0 is excluded.
            scale: the possible scores in ascending order, as for `fastrater.read`. By default they are inferred.
            missing: one or several scores that denote a missing rating, such as -9.
            **further_facets: each row's id in a further facet, which takes the keyword as its name.

        Raises:
            InputError: if the arrays are empty, differ in length, exceed a size limit or hold an invalid weight.
        """
        optional_arrays = {"item": item, "rater": rater, **further_facets, "score": score}
        arrays = {"person": person} | {name: values for name, values in optional_arrays.items() if values is not None}
        check_facets([name for name in arrays if name != "score"])
        if weight is not None:
            arrays[WEIGHT_COLUMN] = weight
        columns = {name: as_column(name, values) for name, values in arrays.items()}
        row_count = len(columns["person"])
        for name, column in columns.items():
            if len(column) != row_count:
                keyword = "weight" if name == WEIGHT_COLUMN else name
                raise InputError(
                    f"'{keyword}' has {len(column):,} entries and 'person' has {row_count:,}. They must match."
                )
        check_table_size(row_count, len(columns))
        summary = InputSummary("the arrays", row_count, 0, columns={name: name for name in columns})
        encoded_columns = {name: factorize_column(column) for name, column in columns.items()}
        return build_ratings(encoded_columns, summary, lambda row: f"at index {row}", scale, missing)

    def __len__(self) -> int:
        return len(self.facets["person"].codes)

    def __repr__(self) -> str:
        counts = ", ".join(f"{name}: {len(facet.ids):,}" for name, facet in self.facets.items())
        return f"Ratings({len(self):,} rows, {counts}, scale: {self.scale})"

    @cached_property
    def store(self) -> Store:
        """The scored ratings as the estimators read them: narrow integer columns, sorted by person.

        It is built on first access. That raises InputError if the ratings cannot be fitted, for example because they
        have no scores or use only one category.
        """
        if self._deferred_error:
            raise InputError(self._deferred_error)
        if self.categories is None or self.scale is None or not self.account.used:
            raise InputError(self.account.format_no_scores_error())
        store = self._build_store(self.categories, len(self.scale))
        categories = store.columns["category"]
        if _is_constant(categories):
            raise InputError(format_single_category_error(self.account.source, self.scale.labels[categories[0]]))
        self.account.copies = store.duplicate_count
        return store

    def subset(self, rows: np.ndarray) -> Self:
        """Return some of the rows, with all the ids and the same scale.

        Args:
            rows: a boolean mask with one entry per row, or an array of row indices.
        """
        facets = {name: Facet(facet.ids, facet.codes[rows]) for name, facet in self.facets.items()}
        categories = None if self.categories is None else self.categories[rows]
        weights = None if self._weights is None else Weights(self._weights.values, self._weights.codes[rows])
        return replace(self._replace_rows(facets, categories), _weights=weights)

    def with_categories(self, categories: ArrayLike, scale: Scale | None = None) -> Self:
        """Return the same rows with other scores.

        Args:
            categories: each row's category from 0, or 255 without a score.
            scale: the scale of those categories. By default, the current one.

        Raises:
            InputError: if there is no scale, or `categories` has the wrong length or a value outside the scale.
        """
        scale = scale or self.scale
        categories = np.asarray(categories)
        if scale is None or categories.shape != (len(self),):
            raise InputError(f"New categories need a scale, and an entry for each of the {len(self):,} rows.")
        if ((categories < 0) | ((categories >= len(scale)) & (categories != MISSING))).any():
            raise InputError(f"Categories on the scale {scale} run from 0 to {len(scale) - 1}.")
        return replace(self._replace_rows(self.facets, categories.astype(np.uint8)), scale=scale, _deferred_error=None)

    def frame(self) -> pl.DataFrame:
        """Return the ratings as a Polars frame, in input order.

        It has a column of text ids for each facet, then `score` and `weight` where present. Scores are integers, floats
        or words, as on the scale, and null where missing.
        """
        columns = {name: facet.ids.gather(facet.codes) for name, facet in self.facets.items()}
        if self.categories is not None and self.scale is not None:
            scores = pl.Series(self.scale.labels if self.scale.has_text_labels else self.scale.scores)
            if scores.dtype.is_float() and scores.equals(integer_scores := scores.cast(pl.Int64, strict=False)):
                scores = integer_scores
            columns["score"] = scores.extend_constant(None, MISSING + 1 - len(scores)).gather(self.categories)
        if self._weights is not None:
            columns["weight"] = pl.Series(self._weights.values).gather(self._weights.codes)
        return pl.DataFrame(columns)

    def _build_store(self, categories: np.ndarray, category_count: int) -> Store:
        """Build a store of these rows with `categories` [row] as their scores, without validation."""
        codes = {name: facet.codes for name, facet in self.facets.items()}
        sizes = {name: len(facet.ids) for name, facet in self.facets.items()}
        if self._weights is not None:  # sorted as narrow codes, and then replaced by their values
            codes[WEIGHT_COLUMN] = self._weights.codes
            sizes[WEIGHT_COLUMN] = len(self._weights.values)
        store = Store.build(codes | {"category": categories}, sizes | {"category": category_count})
        if self._weights is None:
            return store
        return store.with_columns(
            {WEIGHT_COLUMN: gather_values(self._weights.values.view(np.uint32), store.columns[WEIGHT_COLUMN])}
        )

    def _replace_rows(self, facets: dict[str, Facet], categories: np.ndarray | None) -> Self:
        """Return a copy with other rows, recounted, and without the probe."""
        row_count = len(facets["person"].codes)
        used_count = 0 if categories is None else count_scored_rows(categories)
        excluded_counts = {"no score": row_count - used_count} if used_count < row_count else {}
        summary = replace(
            self.account,
            read=row_count,
            used=used_count,
            left_out=excluded_counts,
            copies=None,
        )
        return replace(self, facets=facets, categories=categories, account=summary, probe=None)


def build_ratings(
    columns: Mapping[str, EncodedColumn],
    summary: InputSummary,
    format_location: LocationFormatter,
    scale: DeclaredScale | None,
    missing: OneOrMany,
) -> Ratings:
    """Parse encoded columns into ratings. Errors that matter only for fitting are deferred until `store` is accessed.

    Args:
        columns: one for each facet, and optionally "score" and WEIGHT_COLUMN.
        format_location: describes a row index for an error message.
    """
    if not summary.read:
        raise InputError(f"There are no rows of ratings in {summary.source}.")
    declared_scale = None if scale is None else Scale.parse(scale)
    scores = EncodedScores(None, None, {"no score": summary.read})
    if "score" in columns:
        scores = read_scores(columns["score"], declared_scale, to_string_list(missing), format_location)
    facets = {
        name: Facet.from_column(column) for name, column in columns.items() if name not in ("score", WEIGHT_COLUMN)
    }
    weights = None
    if WEIGHT_COLUMN in columns and scores.categories is not None:
        weights = Weights.from_column(columns[WEIGHT_COLUMN], scores.categories, format_location)
        scores = weights.exclude_zero_weights(scores)

    deferred_error = scores.deferred_error
    for name, facet in facets.items():
        if not deferred_error and (row := facet.find_first_blank_row(scores.categories)) is not None:
            deferred_error = format_blank_id_error(summary.columns[name], format_location(row))
    summary = replace(
        summary,
        used=summary.read - sum(scores.excluded_counts.values()),
        left_out=scores.excluded_counts,
    )
    return Ratings(facets, scores.categories, scores.scale or declared_scale, summary, deferred_error, _weights=weights)


def format_blank_id_error(header: str, location: str) -> str:
    """Return the message for a scored row that has no id in the column `header`."""
    return f"The column '{header}' is blank {location}. Fill in the id, or delete that row."


def format_single_category_error(source: str, score_label: str) -> str:
    """Return the message for ratings that all have the same score."""
    return f"Every score in {source} is {score_label}. A fit needs scores in at least two categories."


def _is_constant(values: np.ndarray) -> bool:
    return bool((values[:_CONSTANT_PREFIX_LENGTH] == values[0]).all() and values.min() == values.max())
