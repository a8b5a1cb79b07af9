"""Render the report as one self-contained HTML page, from the template page.html."""

import base64
from dataclasses import dataclass
from importlib.resources import files
from pathlib import PurePath
from typing import NamedTuple

import jinja2
import polars as pl

from fastrater.reports.findings import collect_findings, get_overall_conclusion, summarize_raters
from fastrater.reports.methods import format_methods_paragraph
from fastrater.reports.plots import draw_all_plots
from fastrater.reports.tables import ReportTables
from fastrater.reports.text import COLUMN_DESCRIPTIONS, format_facet_counts
from fastrater.results.summary import build_summary_rows
from fastrater.results.tables import drop_blank_ids
from fastrater.results.text import escape_unprintable
from fastrater.statistics.averages import summarize_decisions
from fastrater.statistics.rater_flags import interleave_flags, select_notable_biases

_MAX_FACET_TABLE_ROWS = 1000
_MAX_OTHER_TABLE_ROWS = 200
_MAX_CELL_LENGTH = 120  # characters per line


class _ColumnHeader(NamedTuple):
    name: str
    description: str
    is_numeric: bool


@dataclass(frozen=True)
class _HtmlTable:
    """A table whose cells are formatted as text, which the template escapes."""

    title: str
    truncation_note: str  # empty if every row is shown
    headers: list[_ColumnHeader]
    rows: list[list[str]]


def render_page(tables: ReportTables) -> str:
    """Return the text of report.html. It names the input file, but not its directory."""
    metadata = tables.metadata
    findings = collect_findings(tables)
    source_path = metadata.input_summary.source
    source_name = PurePath(source_path).name
    summary_rows = build_summary_rows(tables.residual_analysis, tables.fit.table)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    return template.render(
        title=f"Ratings report: {source_name}" if "source" in metadata.read_options else "Ratings report",
        facet_counts=format_facet_counts(metadata),
        rating_count=metadata.input_summary.used,
        scale=str(metadata.scale),
        model_name=metadata.model.name,
        method=metadata.settings.method,
        cut_score=tables.cut,
        findings=findings,
        conclusion=get_overall_conclusion(findings),
        rater_summary=summarize_raters(tables),
        decision_summary="" if tables.cut is None else summarize_decisions(tables.elements["person"], tables.cut),
        plots=_encode_plots(tables),
        tables=_build_html_tables(tables),
        summary_rows=[(title, text.replace(source_path, source_name)) for title, text in summary_rows],
        methods_paragraph=format_methods_paragraph(tables),
    )


def _encode_plots(tables: ReportTables) -> dict[str, list[dict[str, str]]]:
    """Return each plot's name, caption and base64-encoded SVG, by section of the page."""
    sections: dict[str, list[dict[str, str]]] = {}
    for plot in draw_all_plots(tables):
        image = base64.b64encode(plot.figure.render_svg().encode()).decode()
        sections.setdefault(plot.section, []).append({"name": plot.name, "caption": plot.caption, "image": image})
    return sections


def _build_html_tables(tables: ReportTables) -> dict[str, list[_HtmlTable]]:
    """Return the non-empty tables, by section of the page."""
    sections = {
        "attention": [_format_table("", _group_flags_by_rater(tables.rater_flags), "the first")],
        "decisions": [_format_table("Persons whose result changes", tables.decisions, "the most certain")],
        "scale": [_format_table("Categories", _drop_constant_columns(tables.categories, "by", "group"), "the first")],
        "bias": [_format_bias_table(*pair, table) for pair, table in tables.biases.items()],
        "tables": [
            _format_table("Facets", tables.facets, "the first"),
            *(_format_facet_table(facet, drop_blank_ids(table)) for facet, table in tables.elements.items()),
            _format_table(
                "Unexpected ratings, with z beyond 3", tables.unexpected, "the most unexpected", is_total_known=False
            ),
            _format_table("Components of the items' residuals", _sort_by_loading(tables.components), "the strongest"),
        ],
    }
    return {section: [table for table in html_tables if table.rows] for section, html_tables in sections.items()}


def _group_flags_by_rater(rater_flags: pl.DataFrame) -> pl.DataFrame:
    """Return one row per flagged rater, in the order of `interleave_flags`."""
    if not len(rater_flags):
        return rater_flags
    return (
        interleave_flags(rater_flags)
        .group_by(rater="id", maintain_order=True)
        .agg(pl.col("reason").unique(maintain_order=True).str.join(", "), pl.col("evidence").str.join("\n"))
    )


def _sort_by_loading(components: pl.DataFrame) -> pl.DataFrame:
    return components.sort("component", -pl.col("loading").abs()) if len(components) else components


def _drop_constant_columns(table: pl.DataFrame, *column_names: str) -> pl.DataFrame:
    return table.drop(name for name in column_names if len(table) and table[name].n_unique() == 1)


def _format_facet_table(facet: str, table: pl.DataFrame) -> _HtmlTable:
    """Format a facet's elements in descending order of measure. A long table keeps only both ends."""
    rows = table.sort("measure", descending=True, nulls_last=True, maintain_order=True)
    if len(rows) > _MAX_FACET_TABLE_ROWS:
        if rows["measure"].count():
            rows = rows.drop_nulls("measure")
        rows_per_end = _MAX_FACET_TABLE_ROWS // 2
        rows = pl.concat([rows.head(rows_per_end), rows[rows_per_end:].tail(rows_per_end)])
    rows = rows.drop("point_measure_expected", "rhat", "ess", strict=False)
    if table["subset"].max() == 1:
        rows = rows.drop("subset")
    return _format_table(
        f"Measures: {facet}", rows, "the highest and lowest", max_rows=_MAX_FACET_TABLE_ROWS, total_rows=len(table)
    )


def _format_bias_table(facet: str, with_facet: str, table: pl.DataFrame) -> _HtmlTable:
    rows = select_notable_biases(table).drop("facet", "with_facet", "df")
    rows = rows.rename({"id": f"{facet}_id", "with_id": f"{with_facet}_id"})
    return _format_table(f"Large and significant biases of {facet} with {with_facet}", rows, "the largest")


def _format_table(
    title: str,
    table: pl.DataFrame,
    row_description: str,
    *,
    max_rows: int = _MAX_OTHER_TABLE_ROWS,
    total_rows: int | None = None,
    is_total_known: bool = True,
) -> _HtmlTable:
    """Format the first `max_rows` rows of `table`, without the columns that are entirely null.

    Args:
        row_description: describes the displayed rows in the truncation note, such as "the largest".
        total_rows: the row count before the caller truncated `table`. The default is `len(table)`.
        is_total_known: False if `table` was truncated from an unknown row count, so that the note gives no total.
    """
    if total_rows is None:
        total_rows = len(table)
    table = table.head(max_rows)
    table = table.select(column.name for column in table if column.null_count() < len(table))
    truncation_note = ""
    if total_rows > len(table):
        total_phrase = f" of {total_rows:,}" if is_total_known else ""
        truncation_note = f"These are {row_description} {len(table):,}{total_phrase}."
    headers = [
        _ColumnHeader(name.replace("_", " "), COLUMN_DESCRIPTIONS.get(name, ""), dtype.is_numeric())
        for name, dtype in table.schema.items()
    ]
    rows = [[_format_cell(name, value) for name, value in row.items()] for row in table.iter_rows(named=True)]
    return _HtmlTable(title, truncation_note, headers, rows)


def _format_cell(column_name: str, value: str | float | bool | None) -> str:
    if value is None or value is False:
        return ""
    if isinstance(value, str):
        lines = value.split("\n") if column_name == "evidence" else [value]
        return "\n".join(map(_truncate_line, lines))
    if not isinstance(value, float):
        return "yes" if value is True else f"{value:,}"
    if column_name in ("p", "q"):
        return "<0.001" if value < 0.001 else f"{value:.3f}"
    decimals = 1 if column_name in ("chi_square", "infit_z", "outfit_z") else 2
    if column_name in ("se", "rmse") and value < 0.05:
        decimals = 3
    return f"{value:z,.{decimals}f}"


def _truncate_line(line: str) -> str:
    return escape_unprintable(line[:_MAX_CELL_LENGTH]) + ("…" if len(line) > _MAX_CELL_LENGTH else "")
