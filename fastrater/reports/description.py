"""Descriptive statistics of raw ratings, as in tables 6 and 7 of Uto and Ueno (2018), for any design."""

from itertools import pairwise
from typing import Unpack

import numpy as np
import polars as pl

from fastrater.errors import check_choice
from fastrater.model.data import factorize_cells
from fastrater.model.terms import CONVENTIONS
from fastrater.parallel import use_threads
from fastrater.progress import log_message
from fastrater.ratings import Ratings, ReadOptions, Store, as_ratings, check_read_keywords
from fastrater.ratings.reader import Source
from fastrater.results.tables import drop_blank_ids
from fastrater.statistics.columns import DECIMAL_COUNT

_MAX_ITEM_COLUMNS = 100
_MIN_CORRELATION_PAIRS = 3
_ROWS_PER_CHUNK = 1 << 20


def describe(
    ratings: Ratings | Source,
    *,
    convention: str = "default",
    threads: int | None = None,
    **read_options: Unpack[ReadOptions],
) -> pl.DataFrame:
    """Return descriptive statistics for each rater, item and element of an additional facet, without fitting a model.

    Args:
        ratings: `Ratings`, or a file or data frame that `read` accepts.
        convention: "default" uses the scores as they are. "paper" numbers the categories from 0.
        threads: the number of threads. The default is one per available core.
        **read_options: the keywords of `read`, such as `rater` and `scale`.

    Returns:
        A table with the columns `facet`, `id`, `n` (the number of ratings), `average`, `item_rest` (the item-rest
        correlation), and a percentage `rate_<score>` for each score. With at most 100 items, raters also have a
        `mean_<item>` for each item. Weights are ignored.
    """
    check_read_keywords(describe, read_options)
    check_choice("convention", convention, CONVENTIONS)
    with use_threads(threads):
        ratings = as_ratings(ratings, read_options)
        assert ratings.scale is not None
        scores = np.arange(len(ratings.scale), dtype=float) if convention == "paper" else np.array(ratings.scale.scores)
        if ratings.store.is_weighted:
            log_message("These statistics count each rating once, regardless of its weight.")
        facets = sorted(ratings.facets.keys() - {"person"}, key=lambda name: (name != "rater", name != "item", name))
        tables = [_describe_facet(ratings, facet, scores) for facet in facets or ["person"]]
    return pl.concat(tables, how="diagonal").with_columns(pl.selectors.float().fill_nan(None).round(DECIMAL_COUNT))


def _describe_facet(ratings: Ratings, facet: str, scores: np.ndarray) -> pl.DataFrame:
    """Return the rows of `describe` for one facet. `scores` [category] is the value of each category."""
    assert ratings.scale is not None
    store = ratings.store
    category_counts = store.count_by_category(facet)  # [element, category]
    rating_counts = category_counts.sum(axis=1)
    denominators = np.where(rating_counts > 0, rating_counts, np.nan)
    columns = {
        "average": category_counts @ scores / denominators,
        "item_rest": _compute_item_rest_correlations(store, facet),
    }
    for label, counts in zip(ratings.scale.labels, category_counts.T, strict=True):
        columns[f"rate_{label}"] = 100 * counts / denominators
    if facet == "rater" and "item" in ratings.facets:
        columns |= _compute_rater_means_by_item(store, ratings.facets["item"].ids, scores)
    table = pl.DataFrame({"id": ratings.facets[facet].ids, "n": rating_counts, **columns})
    return drop_blank_ids(table).select(pl.lit(facet).alias("facet"), pl.all())


def _compute_item_rest_correlations(store: Store, facet: str) -> np.ndarray:
    """Return [element]: the Pearson correlation of its ratings with the other elements' mean rating in the same group.

    A group is a (person, item) pair for raters, and a (person, rater) pair for items. If most ratings are in groups
    with only one element, and for other facets, a group is a person. An undefined correlation is NaN.
    """
    grouping_facet = {"rater": "item", "item": "rater"}.get(facet)
    moments = _sum_item_rest_moments(store, facet, grouping_facet) if grouping_facet in store.columns else None
    if moments is None or 2 * moments[0].sum() < len(store):
        moments = _sum_item_rest_moments(store, facet, None)
    pair_count, sum_x, sum_y, sum_xx, sum_yy, sum_xy = moments
    # The variances and the covariance are all multiplied by pair_count^2.
    variances = np.array([pair_count * sum_xx - sum_x * sum_x, pair_count * sum_yy - sum_y * sum_y])
    covariance = pair_count * sum_xy - sum_x * sum_y
    is_defined = (pair_count >= _MIN_CORRELATION_PAIRS) & (variances > 1e-9 * pair_count**2).all(axis=0)
    return np.clip(covariance / np.sqrt(np.where(is_defined, variances.prod(axis=0), np.nan)), -1, 1)


def _sum_item_rest_moments(store: Store, facet: str, grouping_facet: str | None) -> np.ndarray:
    """Return [6, element]: the sums of 1, x, y, x^2, y^2 and xy over each element's ratings.

    x is a rating's category, and y the mean category of the other elements' ratings in its group: the same person, and
    the same element of `grouping_facet`, if any. Ratings without a y are omitted.
    """
    element_count = store.sizes[facet]
    moments = np.zeros((6, element_count))
    # Chunks end at person boundaries, so that no group is split.
    chunk_starts = store.offsets[np.searchsorted(store.offsets, range(0, len(store), _ROWS_PER_CHUNK))]
    for start, stop in pairwise(np.unique([*chunk_starts, len(store)])):
        rows = slice(start, stop)
        categories = store.columns["category"][rows].astype(float)
        elements = store.columns[facet][rows].astype(np.int64)
        groups = store.columns["person"][rows].astype(np.int64)
        groups -= groups[0]
        if grouping_facet:
            sizes = [int(groups[-1]) + 1, store.sizes[grouping_facet]]
            _, groups = factorize_cells([groups, store.columns[grouping_facet][rows]], sizes)
        _, cells = factorize_cells([groups, elements], [int(groups.max()) + 1, element_count])
        rest_counts = np.bincount(groups)[groups] - np.bincount(cells)[cells]
        rest_sums = np.bincount(groups, categories)[groups] - np.bincount(cells, categories)[cells]

        has_rest = rest_counts > 0
        x = categories[has_rest]
        y = rest_sums[has_rest] / rest_counts[has_rest]
        elements = elements[has_rest]
        moments += [np.bincount(elements, weights, element_count) for weights in (None, x, y, x * x, y * y, x * y)]
    return moments


def _compute_rater_means_by_item(store: Store, item_ids: pl.Series, scores: np.ndarray) -> dict[str, np.ndarray]:
    """Return a column `mean_<item>` [rater] for each item, with NaN where the rater did not rate the item."""
    if len(item_ids) > _MAX_ITEM_COLUMNS:
        log_message(f"With over {_MAX_ITEM_COLUMNS} items, the raters' means by item are omitted.")
        return {}
    shape = (len(item_ids), store.sizes["rater"])
    cell_count = shape[0] * shape[1]
    cells = np.ravel_multi_index((store.columns["item"], store.columns["rater"]), shape)
    rating_counts = np.bincount(cells, minlength=cell_count)
    score_sums = np.bincount(cells, scores[store.columns["category"]], cell_count)
    means = (score_sums / np.where(rating_counts > 0, rating_counts, np.nan)).reshape(shape)
    return {f"mean_{item_id}": item_means for item_id, item_means in zip(item_ids, means, strict=True) if item_id}
