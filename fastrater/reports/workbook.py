"""Write the report's tables to an Excel workbook."""

from pathlib import Path

from fastrater.reports.tables import ReportTables
from fastrater.results.tables import drop_blank_ids
from fastrater.storage.workbooks import write_sheets


def write_workbook(tables: ReportTables, path: Path) -> None:
    """Write one sheet per table to `path`, without the page's row limits."""
    sheets = [
        ("attention", tables.rater_flags),
        *((facet, drop_blank_ids(table)) for facet, table in tables.elements.items()),
        ("thresholds", tables.fit.table("thresholds")),
        ("decisions", tables.decisions),
        ("facets", tables.facets),
        ("categories", tables.categories),
        ("unexpected", tables.unexpected),
        ("components", tables.components),
        *((f"bias {facet} {with_facet}", table) for (facet, with_facet), table in tables.biases.items()),
    ]
    write_sheets(sheets, path)
