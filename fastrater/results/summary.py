"""The summary of a fit, as rows of a title and a text, and its formatting as plain text and as HTML."""

from collections.abc import Callable, Mapping, Sequence
from html import escape

import numpy as np
import polars as pl

from fastrater.errors import format_option
from fastrater.inference.metadata import FitMetadata
from fastrater.inference.optimize import EXTREME_SCORE_ADJUSTMENT
from fastrater.inference.result import EstimationResult
from fastrater.ratings.store import WEIGHT_COLUMN
from fastrater.ratings.text import format_values, quote_value
from fastrater.results.tables import count_subsets, list_linking_ratings, list_table_names
from fastrater.results.text import escape_unprintable, format_id_list
from fastrater.statistics.analysis import ResidualAnalysis
from fastrater.statistics.averages import summarize_decisions
from fastrater.statistics.columns import ReportingUnits
from fastrater.statistics.separation import compute_term_separation

DISPLACED_TITLE = "Displaced"  # the report selects these rows for its anchor check

_TITLE_WIDTH = 16
_MAX_DISPLACEMENT_LOGITS = 0.5  # larger displacements are listed
_MAX_LISTED_ITEMS = 8  # per shorter scale
_ELEMENTS_PER_END = 3  # the highest and the lowest measures of a facet that are listed
_RANKING_TITLES = {"rater": ("Most severe", "Most lenient"), "item": ("Most difficult", "Easiest")}
_HTML_ROWS_PER_END = 10
_HTML_COLUMNS = ("id", "n", "measure", "se", "slope", "observed_average", "fair_average", "infit", "outfit")

type SummaryRow = tuple[str, str]  # a title, which is empty on a continuation row, and a text


def build_summary_rows(analysis: ResidualAnalysis, get_table: Callable[[str], pl.DataFrame]) -> list[SummaryRow]:
    """Return the summary: any linking warning, the input, the estimation, and the persons, raters and items."""
    metadata = analysis.metadata
    result = analysis.result
    rows = [
        *_summarize_linking(metadata, result),
        *_summarize_input(metadata),
        *_summarize_scale(metadata),
        *_summarize_estimation(metadata, result),
        *summarize_annotations(metadata, result),
        *_summarize_persons(analysis, get_table("person")),
    ]
    table_names = list_table_names(metadata)
    for facet in _RANKING_TITLES:
        if facet in table_names:
            rows += _summarize_ranking(facet, get_table(facet))
    return rows


def summarize_annotations(metadata: FitMetadata, result: EstimationResult) -> list[SummaryRow]:
    """Return the rows about units, weights, unused scores, extreme elements and anchors, where they apply."""
    rows = []
    settings = metadata.settings
    units = ReportingUnits.from_settings(settings)
    if units != ReportingUnits():
        rows.append(("Units", f"{units.mean:g} + {units.scale:g} x logits"))
    if WEIGHT_COLUMN in metadata.input_summary.columns:
        rows.append(("Weights", "a rating of weight 2 counts as two such ratings; `n` counts each once"))
    if collapsed_scores := ", ".join(metadata.input_summary.collapsed_scores):
        explanation = (
            f"removed from the scale, so their neighbours are adjacent. See {format_option('unused', 'keep')}."
        )
        rows.append(("Unused scores", f"{collapsed_scores}: {explanation}"))
    if extreme_counts := _format_annotation_counts(result, ".extreme"):
        explanation = f"excluded, then measured at {EXTREME_SCORE_ADJUSTMENT} score points from the extreme"
        rows.append(("Extreme", f"{extreme_counts}: {explanation}"))
    if anchored_counts := _format_annotation_counts(result, ".anchored"):
        rows.append(("Anchored", anchored_counts))
    if settings.reference_measures:
        rows.append(("Fair averages", f"are for the earlier fit's average {', '.join(settings.reference_measures)}"))

    for term, block in metadata.layout.block_by_term.items():
        displacement = result.element_annotations.get(f"{term.name}.displacement")
        if displacement is None:
            continue
        distances = np.nan_to_num(np.abs(displacement)).reshape(block.element_count, -1).max(axis=1)
        if displaced_count := np.count_nonzero(distances > _MAX_DISPLACEMENT_LOGITS):
            ids = metadata.build_element_labels(block).gather(np.argsort(-distances)[:displaced_count]).to_list()
            limit = f"{_MAX_DISPLACEMENT_LOGITS * units.scale:g} {units}"
            rows.append((DISPLACED_TITLE, f"by over {limit} from the anchor: {term.name} {format_values(ids)}"))
    return rows


def format_summary(rows: Sequence[SummaryRow]) -> str:
    """Return the summary as plain text in two columns."""
    return "\n".join(f"{title:<{_TITLE_WIDTH}} {text}" for title, text in rows)


def format_summary_html(rows: Sequence[SummaryRow], tables: Mapping[str, pl.DataFrame]) -> str:
    """Return the summary as HTML for a notebook, followed by a collapsed excerpt of each of `tables`."""
    style = ' style="text-align:left"'
    summary = "".join(f"<tr><th{style}>{escape(title)}</th><td{style}>{escape(text)}</td></tr>" for title, text in rows)
    excerpts = "".join(_format_html_excerpt(name, table) for name, table in tables.items())
    return f"<div><table>{summary}</table>{excerpts}</div>"


def _summarize_linking(metadata: FitMetadata, result: EstimationResult) -> list[SummaryRow]:
    """Return the warning about disconnected subsets, or no rows for a linked design."""
    subset_counts = count_subsets(metadata, result)
    if not subset_counts:
        return []
    counts_text = ", ".join(f"{facet} has {count:,}" for facet, count in subset_counts.items())
    if metadata.settings.traits.has_priors:
        assumption = "The estimates assume that persons were assigned to subsets at random."
    else:
        assumption = "Each subset is centred separately, which assumes that its raters or items are average."
    subject = "These new ratings" if result.is_linking_complete else "New ratings like these"
    rows = [
        ("NOT LINKED", f"The ratings cannot compare measures in different subsets: {counts_text}. See `subset`."),
        ("", f"{assumption} Intervals include that uncertainty."),
        ("", f"{subject} would link them (several of each make the link more precise):"),
    ]
    for rating in list_linking_ratings(metadata, result):
        rows.append(("", "  " + ", ".join(f"{facet} {quote_value(id_)}" for facet, id_ in rating.items())))
    return rows


def _summarize_input(metadata: FitMetadata) -> list[SummaryRow]:
    """Return the rows about the ratings and ids that were read, and any that were excluded or are suspect."""
    summary = metadata.input_summary
    rows = [("Read", f"{summary.used:,} ratings from {summary.source}")]
    if summary.left_out:
        excluded_count = summary.read - summary.used
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in summary.left_out.items())
        rows.append(("Excluded", f"{excluded_count:,} of {summary.read:,} rows: {reasons}"))
    if summary.copies:
        rows.append(("Duplicates", f"{summary.copies:,} rows repeat another; all are kept"))
    rows.append(("Facets", ", ".join(f"{facet} {(ids != '').sum():,}" for facet, ids in metadata.ids.items())))

    for facet, ids in metadata.ids.items():
        groups = _group_similar_ids(ids)
        if groups.is_empty():
            continue
        examples = " and ".join(map(repr, groups[0][:2]))
        if len(groups) > 1:
            examples += f", and {len(groups) - 1:,} more"
        advice = "treated as distinct. If they are the same, spell them identically."
        rows.append(("Similar ids", f"{facet} {examples}: {advice}"))

    unused_facets = [facet for facet in metadata.ids if facet not in metadata.model.facets]
    if ignored_columns := [*summary.ignored, *unused_facets]:
        rows.append(("Ignored columns", ", ".join(map(escape_unprintable, ignored_columns))))
    is_unrated = ~metadata.layout.latent_block.rated_mask & (metadata.ids["person"] != "").to_numpy()
    if unrated_count := np.count_nonzero(is_unrated):
        rows.append(("Without ratings", f"{unrated_count:,} persons, who have n = 0 and the population's measure"))
    return rows


def _group_similar_ids(ids: pl.Series) -> pl.Series:
    """Return the lists of ids that differ only in letter case, Unicode normalisation (NFKC) or final full stops."""
    if not ids.str.contains("[^0-9]").any():
        return pl.Series([])
    keys = ids.str.normalize("NFKC") if ids.str.contains("[^ -~]").any() else ids
    keys = keys.str.to_lowercase().str.strip_chars_end(".")
    if keys.n_unique() == len(keys):
        return pl.Series([])
    duplicates = pl.DataFrame({"id": ids, "key": keys}).filter(keys.is_duplicated())
    return duplicates.group_by("key", maintain_order=True).agg("id")["id"]


def _summarize_scale(metadata: FitMetadata) -> list[SummaryRow]:
    """Return the rows about the scale, its unused scores, and the items with shorter scales."""
    layout = metadata.layout
    labels = metadata.scale.labels
    text = f"{metadata.scale}, {len(labels)} categories"
    category_counts = layout.latent_block.elements.category_counts.sum(axis=0)
    if unused_labels := [labels[category] for category in np.flatnonzero(category_counts == 0)]:
        text += f"; unused: {', '.join(unused_labels)}"
    rows = [("Scale", text)]

    max_categories = layout.item_max_categories
    if max_categories is not None:
        for max_category in np.unique(max_categories[max_categories < layout.threshold_count]):
            items = format_id_list(metadata.ids["item"].filter(max_categories == max_category), _MAX_LISTED_ITEMS)
            rows.append(("Shorter scale", f"up to {labels[max_category]}: {items}"))
    return rows


def _summarize_estimation(metadata: FitMetadata, result: EstimationResult) -> list[SummaryRow]:
    settings = metadata.settings
    if not settings.traits.has_priors:
        priors = "no priors"
    elif settings.flat_priors:
        priors = "flat priors"
    else:
        priors = f"{settings.convention} convention"
    return [
        ("Model", f"{metadata.model.name} ({metadata.model}), {priors}"),
        ("Method", f"{settings.method}, seed {settings.seed}" if settings.traits.has_draws else settings.method),
        ("Converged" if result.converged else "NOT CONVERGED", result.convergence_message),
    ]


def _format_annotation_counts(result: EstimationResult, suffix: str) -> str:
    """Return each term's nonzero count of true values in the annotation `suffix`, as in "person 3, rater 1"."""
    counts = {
        key.removesuffix(suffix): mask.sum()
        for key, mask in sorted(result.element_annotations.items())
        if key.endswith(suffix)
    }
    return ", ".join(f"{name} {count:,}" for name, count in counts.items() if count)


def _summarize_persons(analysis: ResidualAnalysis, table: pl.DataFrame) -> list[SummaryRow]:
    """Return the rows about the rated persons' measures, their reliability, and the decisions at any cut score."""
    settings = analysis.metadata.settings
    persons = table.filter(pl.col("n") > 0)
    measure = persons["measure"].to_numpy()
    median_se = np.median(persons["se"].to_numpy())
    units = ReportingUnits.from_settings(settings)
    moments = f"mean {measure.mean():.2f}, SD {measure.std():.2f} {units}"
    rows = [("Persons", f"{moments}, median standard error {median_se:.2f}")]
    reliability = compute_term_separation(analysis, analysis.measure_terms[0]).get("reliability", np.nan)
    if reliability >= 0:
        rows.append(("Reliability", f"{reliability:.2f}, of the persons' measures"))
    if settings.cut is not None:
        rows.append((f"Cut score {settings.cut:g}", summarize_decisions(persons, settings.cut)))
    return rows


def _summarize_ranking(facet: str, table: pl.DataFrame) -> list[SummaryRow]:
    """Return a row of the facet's highest measures and a row of its lowest, or no rows for a single element."""
    elements = table.filter(pl.col("n") > 0).drop_nulls("measure").sort("measure")
    listed_count = min(_ELEMENTS_PER_END, len(elements) // 2)
    if listed_count == 0:
        return []
    highest_title, lowest_title = _RANKING_TITLES[facet]
    return [
        (highest_title, _format_measures(facet, elements.reverse().head(listed_count))),
        (lowest_title, _format_measures(facet, elements.head(listed_count))),
    ]


def _format_measures(facet: str, elements: pl.DataFrame) -> str:
    entries = []
    for element_id, measure, se in elements.select("id", "measure", "se").iter_rows():
        se_decimals = 3 if se < 0.01 else 2
        entries.append(f"{facet} {escape_unprintable(element_id)} {measure:+.2f} (SE {se:.{se_decimals}f})")
    return ", ".join(entries)


def _format_html_excerpt(name: str, table: pl.DataFrame) -> str:
    """Return a <details> element with the table's highest and lowest measures."""
    table = table.select(column for column in _HTML_COLUMNS if column in table.columns)
    table = table.sort("measure", descending=True, nulls_last=True)
    if len(table) <= 2 * _HTML_ROWS_PER_END:
        body = _format_html_rows(table)
    else:
        body = _format_html_rows(table.head(_HTML_ROWS_PER_END))
        body += f'<tr><td colspan="{table.width}" style="text-align:center">…</td></tr>'
        body += _format_html_rows(table.tail(_HTML_ROWS_PER_END))
    header = "".join(f"<th>{column}</th>" for column in table.columns)
    title = f"<summary>{escape(name)}: {len(table):,}</summary>"
    return f"<details>{title}<table><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table></details>"


def _format_html_rows(table: pl.DataFrame) -> str:
    rows = ("".join(f"<td>{_format_html_value(value)}</td>" for value in row) for row in table.iter_rows())
    return "".join(f"<tr>{cells}</tr>" for cells in rows)


def _format_html_value(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.2f}" if isinstance(value, float) else escape(str(value))
