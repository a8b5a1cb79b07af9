"""`Statistics`, the public interface to a fit's residual statistics."""

from functools import cached_property

import numpy as np
import polars as pl

from fastrater.errors import InputError, check_choice, check_count
from fastrater.ratings.reader import Source
from fastrater.statistics.analysis import ResidualAnalysis
from fastrater.statistics.bias import build_bias_table, build_pairwise_bias_table, resolve_grouping
from fastrater.statistics.categories import build_categories_table
from fastrater.statistics.dimensionality import (
    build_components_table,
    compute_cell_residuals,
    estimate_local_dependence,
)
from fastrater.statistics.residuals import build_unexpected_table
from fastrater.statistics.separation import build_agreement_table, build_facets_table

_MAX_UNEXPECTED_ROW_COUNT = 10**9
_MAX_COMPONENT_COUNT = 50


class Statistics:
    """The residual statistics of a fit, available as `Fit.statistics`.

    Each method computes its table on demand, at the point estimates, and returns a Polars data frame in which an
    undefined value is null. docs/statistics.md gives the formulas. Infit, outfit and fair averages are in `Fit.table`.

    The methods need the training data, so they raise InputError for a sharded fit, which does not store it.
    """

    def __init__(self, analysis: ResidualAnalysis) -> None:
        """Wrap a fit's residual analysis. Use `Fit.statistics` instead of calling this."""
        self._analysis = analysis

    def facets(self) -> pl.DataFrame:
        """Return each facet's separation, reliability and test of equal measures (Facets' table 7).

        Returns:
            One row per facet with measures. The columns are `facet` and its number of elements `n`; `mean`, `sd`,
            `rmse` and `true_sd` in the reporting units; `separation`, `strata` and `reliability`; `chi_square`, `df`
            and `p`; and, for the raters, `pairs`, `agreement` and `expected_agreement`.
        """
        return build_facets_table(self._analysis)

    def agreement(self) -> pl.DataFrame:
        """Return each rater's observed and expected proportion of exact agreement with the other raters.

        Returns:
            One row per rater, with `id`, `pairs`, `agreement` and `expected_agreement`. A pair is two ratings by
            different raters that match on every other facet.

        Raises:
            InputError: if the ratings have no rater column.
        """
        return build_agreement_table(self._analysis)

    def categories(self) -> pl.DataFrame:
        """Return each category's frequency, fit and thresholds (Facets' table 8). Locations are in logits.

        Returns:
            One row per `score` of each set of thresholds, which `by` and `group` identify. The other columns are `n`
            and `share`; `average_measure`, `expected_measure` and `outfit`; the thresholds `andrich`, `thurstone` and
            `half_point`; and `modal_from` and `modal_to`, between which the score is the most probable.
        """
        return build_categories_table(self._analysis)

    def unexpected(self, least: float = 3.0, most: int = 1000) -> pl.DataFrame:
        """Return the ratings with the largest absolute standardised residuals, largest first (Facets' table 4).

        Args:
            least: the minimum absolute standardised residual.
            most: the maximum number of rows.

        Returns:
            One row per rating, with `<facet>_id` for each facet, `score`, `expected`, `residual` and `z`.

        Raises:
            InputError: if `most` is not a positive integer.
        """
        check_count("most", most, 1, _MAX_UNEXPECTED_ROW_COUNT)
        analysis = self._analysis
        return build_unexpected_table(analysis.metadata, analysis.residuals, min_abs_z=least, max_row_count=most)

    def bias(self, facet: str, with_facet: str, data: Source | None = None) -> pl.DataFrame:
        """Return the bias of each pair of elements with ratings in common, and its t test (Facets' table 13).

        A bias is an offset to those ratings' locations, in logits. Positive means higher scores than expected.

        Args:
            facet: a facet, such as "rater", or a grouping column of `data`.
            with_facet: a different facet or grouping column.
            data: a path or data frame with the grouping columns and the person column. If a grouping varies within a
                person, it also needs the other facets, and if within a cell, the scores. By default, the input file.

        Returns:
            One row per pair, with `facet`, `id`, `with_facet`, `with_id`, `n`, `observed_average`, `expected_average`,
            `bias`, `se`, `t`, `df`, `p`, and the Benjamini-Hochberg adjusted p-value `q`.

        Raises:
            InputError: if both names refer to the same column, or a grouping cannot be matched to every rating.
        """
        analysis = self._analysis
        first = resolve_grouping(analysis.metadata, analysis.store, facet, data)
        second = resolve_grouping(analysis.metadata, analysis.store, with_facet, data)
        if first.name == second.name:
            raise InputError(f"Bias is between two different facets or columns, and both are '{first.name}'.")
        return build_bias_table(analysis.residuals, first, second, analysis.metadata.scale.scores)

    def pairwise_bias(self, facet: str, with_facet: str, data: Source | None = None) -> pl.DataFrame:
        """Return the contrast between each pair of biases of each element of `facet` (Facets' table 14).

        Args:
            facet: a facet, such as "rater", or a grouping column of `data`.
            with_facet: the facet or grouping column whose elements are contrasted.
            data: the table with the grouping columns, as for `bias`.

        Returns:
            One row per contrast, with `facet`, `id`, `with_facet`, `with_id` and `against_id`; `contrast`, which is
            the bias with `with_id` minus that with `against_id`; and `se`, `t`, `df`, `p` and `q` of Welch's t test.

        Raises:
            InputError: as for `bias`, or if there would be more than 5,000,000 rows.
        """
        return build_pairwise_bias_table(self.bias(facet, with_facet, data))

    def components(self, facet: str = "item", count: int = 3) -> pl.DataFrame:
        """Return the loadings of a facet's elements on the principal components of the standardised residuals.

        Args:
            facet: any facet except "person".
            count: the number of components, from 1 to 50. It is capped at the number of elements minus 1.

        Returns:
            One row per component and element, with `component`, `id`, `loading`, `eigenvalue`, and `by_chance`, the
            first eigenvalue of residuals with random signs. An `eigenvalue` well above it suggests another dimension.

        Raises:
            InputError: if `facet` or `count` is invalid.
        """
        check_choice("The facet", facet, self._analysis.non_person_facets)
        check_count("count", count, 1, _MAX_COMPONENT_COUNT)
        return build_components_table(self._cells[facet], self._analysis.metadata.ids[facet], count)

    def dependence(self) -> pl.DataFrame:
        """Return a test of local dependence among a person's ratings with the same element, for each facet.

        Returns:
            One row per `facet` for which the test is possible. `shared_sd` is the SD of the effect that those ratings
            share, `design_effect` is the factor by which it inflates the error variance of a typical person's
            measure, and `p` is the p-value for no effect.
        """
        estimates = {facet: estimate_local_dependence(cells) for facet, cells in self._cells.items()}
        rows = [(facet, *estimate) for facet, estimate in estimates.items() if estimate is not None]
        schema = {"facet": pl.String, "shared_sd": pl.Float64, "design_effect": pl.Float64, "p": pl.Float64}
        return pl.DataFrame(rows, schema, orient="row")

    @cached_property
    def _cells(self) -> dict[str, np.ndarray]:
        return compute_cell_residuals(self._analysis.residuals, self._analysis.non_person_facets)
