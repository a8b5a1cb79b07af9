"""The tables of a fit: one for each facet and interaction, the thresholds, the population, and the decisions.

An estimate is an array whose last axis has the entries of `ESTIMATE_COLUMNS`. An annotation is an array by element,
keyed "<term>.<column>", such as "rater.subset".
"""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from fastrater.inference.metadata import FitMetadata
from fastrater.inference.result import ESTIMATE_COLUMNS, EstimationResult, build_normal_estimate
from fastrater.model.terms import Term
from fastrater.ratings.text import sanitize_name
from fastrater.statistics.analysis import ResidualAnalysis
from fastrater.statistics.averages import build_average_columns, compute_pass_probabilities, select_changed_decisions
from fastrater.statistics.columns import DECIMAL_COUNT, ReportingUnits, round_columns
from fastrater.statistics.element_fit import compute_fit_statistics

MCMC_DIAGNOSTIC_COLUMNS = ("rhat", "ess")

type _Estimates = Mapping[str, np.ndarray]


def list_table_names(metadata: FitMetadata, family_tables: Sequence[str] = ()) -> list[str]:
    """Return the names of the standard tables, with `family_tables` after those of the facets and interactions."""
    terms = [term for term in metadata.layout.terms if term.facets and term.role != "thresholds"]
    used_facets = {facet for term in terms for facet in term.facets}
    facet_tables = [sanitize_name(facet) for facet in metadata.ids if facet in used_facets]
    element_tables = dict.fromkeys(facet_tables + [term.file_stem for term in terms])
    decision_tables = [] if metadata.settings.cut is None else ["decisions"]
    return [*element_tables, *family_tables, "thresholds", "population", *decision_tables]


def build_table(analysis: ResidualAnalysis, name: str) -> pl.DataFrame:
    """Return the standard table `name`, in the reporting units."""
    metadata = analysis.metadata
    result = analysis.result
    settings = metadata.settings
    if name == "decisions" and settings.cut is not None:
        return select_changed_decisions(build_table(analysis, "person"), settings.cut)
    if name == "thresholds":
        table = _build_threshold_table(metadata, result.estimates)
        table = _add_threshold_annotations(table, metadata, result)
    elif name == "population":
        table = _build_population_table(metadata, result.estimates)
    else:
        table = _build_element_table(metadata, result.estimates, name)
        table = _add_facet_statistics(table, analysis, name)
        table = _add_element_annotations(table, metadata, result, name)
    table = ReportingUnits.from_settings(settings).convert_table(name, table)
    return table if settings.traits.has_draws else table.drop(MCMC_DIAGNOSTIC_COLUMNS)


def build_estimate_columns(estimate: np.ndarray) -> dict[str, pl.Series]:
    """Return the columns of `estimate` [row, column], rounded, and with null for NaN."""
    return {name: _build_float_column(estimate[:, index]) for index, name in enumerate(ESTIMATE_COLUMNS)}


def drop_blank_ids(table: pl.DataFrame) -> pl.DataFrame:
    """Remove the rows of the blank id. It occurs only in rows without a score, such as an absent person's rater."""
    id_columns = [name for name in table.columns if name in ("id", "group") or name.endswith("_id")]
    return table.filter(pl.col(name).ne_missing("") for name in id_columns)


def count_subsets(metadata: FitMetadata, result: EstimationResult) -> dict[str, int]:
    """Return the number of subsets of each facet that has several. The result is empty for a linked design."""
    return {facet: int(subsets.max()) for facet, subsets in _get_subsets(result, list(metadata.ids)).items()}


def list_linking_ratings(metadata: FitMetadata, result: EstimationResult) -> list[dict[str, str]]:
    """Return new ratings that would link the subsets, each as a mapping from facet to id."""
    return [
        {facet: metadata.ids[facet][code] for facet, code in codes.items()} for codes in result.linking_ratings or ()
    ]


def _build_float_column(values: np.ndarray) -> pl.Series:
    return pl.Series(values, dtype=pl.Float64, nan_to_null=True).round(DECIMAL_COUNT)


def _build_element_table(metadata: FitMetadata, estimates: _Estimates, name: str) -> pl.DataFrame:
    """Return the estimates of a facet or interaction: its location, and any logarithmic terms such as its slope."""
    layout = metadata.layout
    terms_by_role = {term.role: term for term in layout.terms if term.file_stem == name and term.role != "thresholds"}
    if not terms_by_role:
        return _build_cell_mean_table(metadata, estimates, name)
    block = layout.block_by_term[next(iter(terms_by_role.values()))]
    location = estimates[name] if name in estimates else np.full((block.element_count, len(ESTIMATE_COLUMNS)), np.nan)
    columns = {
        "id": metadata.build_element_labels(block),
        "n": pl.Series(block.elements.category_counts.sum(axis=1)),
        **build_estimate_columns(location),
    }
    for role, term in terms_by_role.items():
        if term.is_logarithmic:
            term_columns = build_estimate_columns(estimates[term.name])
            columns |= {role: term_columns["measure"], f"{role}_se": term_columns["se"]}
    if len(block.facets) > 1:
        columns |= {f"{facet}_id": ids for facet, ids in metadata.build_id_columns(block).items()}
    return pl.DataFrame(columns)


def _build_cell_mean_table(metadata: FitMetadata, estimates: _Estimates, name: str) -> pl.DataFrame:
    """Return the table of a facet that occurs only in an interaction. An element's measure is the mean of its cells.

    The mean of the cells' standard errors is reported, which is an upper bound on the standard error of their mean.
    """
    layout = metadata.layout
    term, facet = next((term, facet) for term in layout.terms for facet in term.facets if sanitize_name(facet) == name)
    block = layout.block_by_term[term]
    ids = metadata.ids[facet]
    element_by_cell = layout.compute_facet_codes(block)[facet]

    def sum_by_element(cell_values: np.ndarray) -> np.ndarray:
        return np.bincount(element_by_cell, cell_values, len(ids))

    cell_counts = np.maximum(np.bincount(element_by_cell, minlength=len(ids)), 1)
    measure = sum_by_element(estimates[term.name][:, 0]) / cell_counts
    se = sum_by_element(estimates[term.name][:, 1]) / cell_counts
    rating_counts = sum_by_element(block.elements.category_counts.sum(axis=1)).astype(np.int64)
    return pl.DataFrame({"id": ids, "n": rating_counts, **build_estimate_columns(build_normal_estimate(measure, se))})


def _add_facet_statistics(table: pl.DataFrame, analysis: ResidualAnalysis, name: str) -> pl.DataFrame:
    """Add the averages, fit statistics and pass probabilities, if `name` is the table of a single facet."""
    facet = next((facet for facet in analysis.metadata.ids if sanitize_name(facet) == name), None)
    if facet is None:
        return table
    average_columns = build_average_columns(analysis, facet)
    fit_columns = round_columns(**compute_fit_statistics(analysis.residual_sums[facet]))
    table = table.with_columns(**average_columns, **fit_columns)
    cut_score = analysis.metadata.settings.cut
    if facet == "person" and cut_score is not None:
        table = table.with_columns(compute_pass_probabilities(analysis, cut_score))
    return table


def _add_element_annotations(
    table: pl.DataFrame, metadata: FitMetadata, result: EstimationResult, name: str
) -> pl.DataFrame:
    """Add `subset`, and where they apply `subset_se`, `extreme`, `anchored` and `displacement`."""
    prefix = f"{name}."
    annotations = {
        key.removeprefix(prefix): values for key, values in result.element_annotations.items() if key.startswith(prefix)
    }
    subsets = (
        pl.Series(annotations.pop("subset")) if "subset" in annotations else _find_cell_subsets(metadata, result, name)
    )
    subset_column = pl.when(pl.col("n") > 0).then(subsets).cast(pl.Int64)
    return table.with_columns(subset=subset_column, **_build_annotation_columns(annotations))


def _build_annotation_columns(annotations: Mapping[str, np.ndarray]) -> dict[str, pl.Series]:
    return {
        name: _build_float_column(values) if values.dtype.kind == "f" else pl.Series(values)
        for name, values in sorted(annotations.items())
    }


def _get_subsets(result: EstimationResult, facets: Sequence[str]) -> dict[str, np.ndarray]:
    """Return each element's subset number, for those of `facets` that have several subsets."""
    subsets = {facet: result.element_annotations.get(f"{sanitize_name(facet)}.subset") for facet in facets}
    return {facet: numbers for facet, numbers in subsets.items() if numbers is not None}


def _find_cell_subsets(metadata: FitMetadata, result: EstimationResult, name: str) -> pl.Series | int:
    """Return each cell's subset in the interaction's facet with the most subsets, or 1 if no facet has several."""
    block = next((block for term, block in metadata.layout.block_by_term.items() if term.file_stem == name), None)
    if block is None or not (subsets := _get_subsets(result, block.facets)):
        return 1
    facet = max(subsets, key=lambda facet: subsets[facet].max())
    return pl.Series(subsets[facet][metadata.layout.compute_facet_codes(block)[facet]])


def _list_reported_threshold_terms(metadata: FitMetadata) -> list[Term]:
    """Return the threshold terms that vary by a facet, or else the shared set, which is otherwise their prior mean."""
    terms = [term for term in metadata.layout.terms if term.role == "thresholds"]
    return [term for term in terms if term.facets] or terms


def _build_threshold_table(metadata: FitMetadata, estimates: _Estimates) -> pl.DataFrame:
    """Return a row for each threshold of each set. Its id is the score above it."""
    layout = metadata.layout
    terms = _list_reported_threshold_terms(metadata)
    if not terms:  # a single threshold, which is 0 by definition
        estimate = build_normal_estimate(np.zeros((1, 1)), np.zeros((1, 1)))
        category_counts = layout.latent_block.elements.category_counts.sum(axis=0, keepdims=True)
        return _build_threshold_rows(metadata, estimate, category_counts, "all", pl.Series(["all"]))
    tables = []
    for term in terms:
        block = layout.block_by_term[term]
        category_counts = block.elements.category_counts
        set_ids = metadata.build_element_labels(block)
        grouping = block.column_name or "all"
        tables.append(_build_threshold_rows(metadata, estimates[term.name], category_counts, grouping, set_ids))
    return pl.concat(tables)


def _build_threshold_rows(
    metadata: FitMetadata, estimate: np.ndarray, category_counts: np.ndarray, grouping: str, set_ids: pl.Series
) -> pl.DataFrame:
    """Return the rows of one term's thresholds.

    Args:
        estimate: [set, threshold, column], NaN beyond the end of a shorter scale.
        category_counts: [set, category].
        grouping: the value of the `by` column.
        set_ids: [set], the values of the `group` column.
    """
    sets, thresholds = np.nonzero(~np.isnan(estimate[..., 0]))
    score_labels = pl.Series(metadata.scale.labels)
    columns = {
        "id": score_labels.gather(thresholds + 1),
        "n": category_counts[sets, thresholds + 1],
        **build_estimate_columns(estimate[sets, thresholds]),
    }
    return pl.DataFrame(columns).with_columns(
        below=score_labels.gather(thresholds), by=pl.lit(grouping), group=set_ids.gather(sets)
    )


def _add_threshold_annotations(table: pl.DataFrame, metadata: FitMetadata, result: EstimationResult) -> pl.DataFrame:
    """Add `anchored` and `displacement` if any threshold is anchored.

    A threshold next to an unused category has no finite estimate and no standard error, so its measure is set to null.
    """
    terms = _list_reported_threshold_terms(metadata)
    if any(f"{term.name}.anchored" in result.element_annotations for term in terms):
        row_masks = {term.name: ~np.isnan(result.estimates[term.name][..., 0]) for term in terms}
        annotations = {}
        for column, default in (("anchored", False), ("displacement", np.nan)):
            term_values = [
                result.element_annotations.get(f"{name}.{column}", np.full(mask.shape, default))[mask]
                for name, mask in row_masks.items()
            ]
            annotations[column] = np.concatenate(term_values)
        table = table.with_columns(**_build_annotation_columns(annotations))
    return table.with_columns(pl.when(pl.col("se").is_not_null()).then("measure"))


def _build_population_table(metadata: FitMetadata, estimates: _Estimates) -> pl.DataFrame:
    """Return a row for each intercept, such as the persons' mean or the common slope, and each estimated prior SD."""
    terms = metadata.layout.terms
    names = [term.name for term in terms if not term.facets and term.role != "thresholds"]
    names += [f"{term.name}_sd" for term in terms if term.is_sd_estimated]
    estimate = np.concatenate([np.zeros((0, len(ESTIMATE_COLUMNS))), *(estimates[name] for name in names)])
    return pl.DataFrame({"id": pl.Series(names, dtype=pl.String), **build_estimate_columns(estimate)})
