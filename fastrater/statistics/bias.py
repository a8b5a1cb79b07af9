"""Bias analysis (Facets' tables 13 and 14): whether a cell's ratings differ from what the measures predict.

A cell is the set of ratings that two elements share. Its bias is the maximum likelihood estimate of an offset to
those ratings' locations, with all other parameters fixed. Cells are defined by facets, or by grouping columns that
were not in the model, such as a speaker's language.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from fastrater.errors import InputError, format_option
from fastrater.inference.metadata import FitMetadata
from fastrater.inference.optimize import EXTREME_SCORE_ADJUSTMENT, solve_bracketed_newton
from fastrater.model.data import factorize_cells
from fastrater.model.design import allocate_tile_workspace
from fastrater.model.layout import compute_cell_keys
from fastrater.model.specification import LINKS
from fastrater.ratings import MISSING, Facet, Ratings, Store, read
from fastrater.ratings.reader import Source
from fastrater.statistics.columns import round_columns, round_p_values
from fastrater.statistics.curves import allocate_tile_buffer
from fastrater.statistics.residuals import ResidualBatch, Residuals
from fastrater_kernels.statistics import accumulate_by_group, fill_location_derivatives

_MAX_CONTRAST_COUNT = 5_000_000
_MIN_INFORMATION = 1e-12

type GroupEncoder = Callable[[ResidualBatch], np.ndarray]  # returns each rating's group index, as uint32


@dataclass(frozen=True)
class Grouping:
    """A facet or a grouping column."""

    name: str
    ids: pl.Series  # [group]
    codes: np.ndarray  # [rating], in the store's order: indices into `ids`


@dataclass(frozen=True)
class GroupShifts:
    """The location shifts of groups of ratings, as arrays [group]. An empty group has count 0 and NaN estimates."""

    rating_count: np.ndarray  # the sum of the weights
    observed_mean_category: np.ndarray
    expected_mean_category: np.ndarray  # without the shift
    shift: np.ndarray  # in logits
    standard_error: np.ndarray


def estimate_group_shifts(residuals: Residuals, encode_groups: GroupEncoder, group_count: int) -> GroupShifts:
    """Return the maximum likelihood shift of each group's locations, by safeguarded Newton iteration.

    A group with only maximum or only minimum scores has no finite estimate, so its total score is first moved inward
    by EXTREME_SCORE_ADJUSTMENT. The standard error is information^(-1/2) at the estimate.
    """

    def accumulate_totals(batch: ResidualBatch, sums: np.ndarray) -> None:
        summands = [np.ones(len(batch)), batch.category, batch.expected, batch.max_category, batch.slope]
        accumulate_by_group(encode_groups(batch), batch.weight, np.stack(summands, dtype=np.float32), sums)

    (totals,) = residuals.accumulate_sums(accumulate_totals, [(group_count, 5)])
    weight_sum, observed_total, expected_total, max_total, slope_sum = totals.T
    weight_sum = np.where(weight_sum > 0, weight_sum, np.nan)
    extreme_sign = 1.0 * (observed_total >= max_total) - (observed_total <= 0)
    gradient_adjustment = np.nan_to_num(EXTREME_SCORE_ADJUSTMENT * slope_sum / weight_sum * extreme_sign)
    shift = np.zeros(group_count)  # the solver updates it in place

    def compute_adjusted_derivatives() -> tuple[np.ndarray, np.ndarray]:
        gradient, information = _compute_shift_derivatives(residuals, encode_groups, shift.astype(np.float32))
        return gradient - gradient_adjustment, information

    _, information = solve_bracketed_newton(shift, compute_adjusted_derivatives)
    is_empty = np.isnan(weight_sum)
    return GroupShifts(
        rating_count=np.nan_to_num(weight_sum),
        observed_mean_category=observed_total / weight_sum,
        expected_mean_category=expected_total / weight_sum,
        shift=np.where(is_empty, np.nan, shift),
        standard_error=np.where(is_empty, np.nan, np.maximum(information, _MIN_INFORMATION) ** -0.5),
    )


def build_bias_table(residuals: Residuals, first: Grouping, second: Grouping, scores: Sequence[float]) -> pl.DataFrame:
    """Return the bias and its t test for each pair of groups with ratings in common, sorted by `first`."""
    cell_keys, cell_indices = factorize_cells([first.codes, second.codes], [len(first.ids), len(second.ids)])
    shifts = estimate_group_shifts(residuals, lambda batch: cell_indices[batch.rows].astype(np.uint32), len(cell_keys))
    first_codes, second_codes = np.divmod(cell_keys, len(second.ids))
    categories = np.arange(len(scores))
    columns = {
        "facet": first.name,
        "id": first.ids.gather(first_codes),
        "with_facet": second.name,
        "with_id": second.ids.gather(second_codes),
        "n": pl.Series(np.rint(shifts.rating_count).astype(np.int64)),
        **round_columns(
            observed_average=np.interp(shifts.observed_mean_category, categories, scores),
            expected_average=np.interp(shifts.expected_mean_category, categories, scores),
            bias=shifts.shift,
            se=shifts.standard_error,
        ),
        **_build_t_test_columns(shifts.shift / shifts.standard_error, shifts.rating_count - 1),
    }
    return pl.DataFrame(columns).drop_nulls("bias")


def build_pairwise_bias_table(bias_table: pl.DataFrame) -> pl.DataFrame:
    """Return the contrast between each pair of cells of each element of the first facet, with Welch's t test.

    SE^2 = SE_1^2 + SE_2^2, and the Welch-Satterthwaite degrees of freedom are SE^4 / sum(SE_i^4 / (n_i - 1)).
    """
    cell_counts = bias_table["id"].rle().struct.field("len").to_numpy().astype(np.int64)
    contrast_count = int(cell_counts @ (cell_counts - 1)) // 2
    if contrast_count > _MAX_CONTRAST_COUNT:
        raise InputError(
            f"The pairwise bias table would have {contrast_count:,} pairs, and the limit is {_MAX_CONTRAST_COUNT:,}. "
            "Put the larger facet first."
        )

    cells = bias_table.select("facet", "id", "with_facet", "with_id", "n", "bias", "se").with_row_index()
    pairs = cells.join(cells, on="id", suffix="_2").filter(pl.col("index") < pl.col("index_2")).sort("index", "index_2")
    variances = pairs.select("se", "se_2").to_numpy() ** 2
    rating_counts = pairs.select("n", "n_2").to_numpy()
    contrast = (pairs["bias"] - pairs["bias_2"]).to_numpy()
    standard_error = np.sqrt(variances.sum(axis=1))
    with np.errstate(divide="ignore"):
        degrees_of_freedom = standard_error**4 / (variances**2 / (rating_counts - 1)).sum(axis=1)
    return pairs.select("facet", "id", "with_facet", "with_id", against_id="with_id_2").with_columns(
        **round_columns(contrast=contrast, se=standard_error),
        **_build_t_test_columns(contrast / standard_error, degrees_of_freedom),
    )


def compute_q_values(p_values: np.ndarray) -> np.ndarray:
    """Return each test's q-value (Benjamini and Hochberg 1995). A NaN p-value does not count as a test.

    This equals `scipy.stats.false_discovery_control`, whose import would add a quarter to a small report's time.
    """
    test_count = np.count_nonzero(~np.isnan(p_values))
    descending_order = np.argsort(p_values)[:test_count][::-1]
    ranks = np.arange(test_count, 0, -1)
    q_values = np.full(len(p_values), np.nan)
    q_values[descending_order] = np.minimum.accumulate(p_values[descending_order] * test_count / ranks)
    return q_values


def resolve_grouping(metadata: FitMetadata, store: Store, name: str, data: Source | None = None) -> Grouping:
    """Return the facet whose name or header is `name`, or else that column of `data`, matched to the ratings.

    `data` defaults to the fit's input file.
    """
    headers = metadata.input_summary.columns
    for facet, ids in metadata.ids.items():
        if name.casefold() in (facet.casefold(), headers.get(facet, facet).casefold()):
            return Grouping(facet, ids, store.columns[facet])
    return _read_grouping(metadata, store, name, data)


def _compute_shift_derivatives(residuals: Residuals, encode_groups: GroupEncoder, shift: np.ndarray) -> np.ndarray:
    """Return the log-likelihood's gradient and information with respect to each group's shift, as [2, group]."""
    threshold_count = residuals.model_data.layout.threshold_count

    def accumulate_derivatives(batch: ResidualBatch, sums: np.ndarray) -> None:
        groups = encode_groups(batch)
        batch.location[:] += shift.take(groups)
        padded_category = np.zeros(batch.rating_parameters.shape[1], np.float32)
        padded_category[: len(batch)] = batch.category
        link_buffer = allocate_tile_workspace(threshold_count, 1).link_buffer[0]
        derivatives = allocate_tile_buffer(2, len(batch))
        link = LINKS.index(batch.link)
        fill_location_derivatives(link, batch.rating_parameters, padded_category, link_buffer, derivatives)
        accumulate_by_group(groups, batch.weight, derivatives, sums)

    return residuals.accumulate_sums(accumulate_derivatives, [(len(shift), 2)])[0].T


def _build_t_test_columns(t_values: np.ndarray, degrees_of_freedom: np.ndarray) -> dict[str, pl.Series]:
    """Return the columns `t`, `df`, `p` and `q` of two-sided t tests."""
    from scipy.special import stdtr

    degrees_of_freedom = np.where(degrees_of_freedom > 0, degrees_of_freedom, np.nan)
    p_values = 2 * stdtr(degrees_of_freedom, -np.abs(t_values))
    return round_columns(t=t_values, df=degrees_of_freedom) | round_p_values(p=p_values, q=compute_q_values(p_values))


def _read_grouping(metadata: FitMetadata, store: Store, name: str, data: Source | None) -> Grouping:
    """Read the grouping column `name`, and match it to the ratings on the fewest columns that determine it."""

    def select_read_options(*keys: str) -> dict[str, Any]:
        return {key: value for key, value in metadata.read_options.items() if key in keys}

    file_options = {}
    if data is None:
        data = metadata.read_options.get("source")
        file_options = select_read_options("wide", "sheet")
    if data is None:
        raise InputError(
            f"'{name}' is not one of the facets ({', '.join(metadata.ids)}). "
            f"If it is a grouping column, pass the table that contains it as {format_option('data')}."
        )

    roles: list[str] = [role for role in ("person", "item", "rater") if role in metadata.ids]
    headers = metadata.input_summary.columns
    custom_headers = {role: headers[role] for role in roles if headers[role].casefold() != role}
    additional_facets = [facet for facet in metadata.ids if facet not in roles]
    # Most groupings are attributes of the person, and then the table needs no other column: try that first.
    column_mappings: list[dict[str, Any]] = [
        {"facet": [name], "person": custom_headers.get("person")},
        {"facet": [name], **custom_headers},
        {"facet": [name, *additional_facets], **custom_headers},
    ]
    for column_mapping in column_mappings:
        table = read(data, scored=False, **file_options, **column_mapping)
        if (grouping := _match_by_facets(metadata, store, table.facets)) is not None:
            return grouping

    table = read(data, **file_options, **column_mappings[-1], **select_read_options("score", "missing", "scale"))
    if (grouping := _match_by_ratings(metadata, store, table)) is not None:
        return grouping
    raise InputError(
        f"Rows with the same {', '.join(metadata.ids)} differ in '{name}', so it cannot group the ratings."
    )


def _get_grouping_column(metadata: FitMetadata, table_facets: Mapping[str, Facet]) -> tuple[str, Facet]:
    """Return the name and values of the table's one facet that the fit lacks."""
    return next((name, column) for name, column in table_facets.items() if name not in metadata.ids)


def _match_by_facets(metadata: FitMetadata, store: Store, table_facets: Mapping[str, Facet]) -> Grouping | None:
    """Join the table to the ratings on their common facets. Return None if those do not determine the group."""
    name, column = _get_grouping_column(metadata, table_facets)
    key_facets = [facet for facet in metadata.ids if facet in table_facets]
    sizes = [len(metadata.ids[facet]) for facet in key_facets]
    codes = np.stack(
        [table_facets[facet].find_indices_in(metadata.ids[facet])[table_facets[facet].codes] for facet in key_facets]
    )
    is_in_fit = (codes >= 0).all(axis=0)
    row_keys = compute_cell_keys(list(codes[:, is_in_fit]), sizes)
    unique_keys, first_rows, row_key_indices = np.unique(row_keys, return_index=True, return_inverse=True)
    row_groups = column.codes[is_in_fit]
    key_groups = row_groups[first_rows]
    if (key_groups[row_key_indices] != row_groups).any():
        return None

    rating_keys = compute_cell_keys([store.columns[facet] for facet in key_facets], sizes)
    rating_key_indices = np.searchsorted(unique_keys, rating_keys)
    is_unmatched = np.append(unique_keys, -1)[rating_key_indices] != rating_keys
    if is_unmatched.any():
        person = metadata.ids["person"][int(store.columns["person"][is_unmatched.argmax()])]
        raise InputError(
            f"{is_unmatched.sum():,} ratings have no row with a '{name}', such as one of the person '{person}'."
        )
    return Grouping(name, column.ids, key_groups[rating_key_indices])


def _match_by_ratings(metadata: FitMetadata, store: Store, table: Ratings) -> Grouping | None:
    """Match row by row after sorting the table like the store. Return None unless it holds exactly the fitted ratings.

    This is the only possible match if repeated ratings with the same elements belong to different groups.
    """
    if table.categories is None or table.scale is None or not metadata.ids.keys() <= table.facets.keys():
        return None
    name, column = _get_grouping_column(metadata, table.facets)
    labels = metadata.scale.labels
    fit_categories = np.array([labels.index(label) if label in labels else -1 for label in table.scale.labels])
    scored_rows = np.flatnonzero(table.categories != MISSING)
    sort_columns = {
        facet: table.facets[facet].find_indices_in(ids)[table.facets[facet].codes[scored_rows]]
        for facet, ids in metadata.ids.items()
    }
    sort_columns["category"] = fit_categories[table.categories[scored_rows]]
    order = np.lexsort(list(sort_columns.values())[::-1])
    if not all(np.array_equal(codes[order], store.columns[key]) for key, codes in sort_columns.items()):
        return None
    return Grouping(name, column.ids, column.codes[scored_rows[order]])
