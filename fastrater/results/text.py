"""Plain-text formatting of tables and ids."""

import polars as pl


def format_table(table: pl.DataFrame, decimals: int = 3, **decimals_by_column: int) -> str:
    """Return a table as text, with strings aligned left, numbers aligned right, and "-" for null."""
    columns = []
    for column in table.iter_columns():
        format_spec = f",.{decimals_by_column.get(column.name, decimals)}f" if column.dtype.is_float() else ""
        values = ["-" if value is None else format(value, format_spec) for value in column]
        cells = [escape_unprintable(cell) for cell in (column.name, *values)]
        width = max(map(len, cells))
        align = str.rjust if column.dtype.is_numeric() else str.ljust
        columns.append([align(cell, width) for cell in cells])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def escape_unprintable(text: str) -> str:
    """Return `text`, or its `repr` if it has an unprintable character."""
    return text if text.isprintable() else repr(text)


def format_id_list(ids: pl.Series, max_count: int) -> str:
    """Return the first `max_count` ids, followed by the number of any others."""
    text = ", ".join(map(escape_unprintable, ids[:max_count]))
    return f"{text} and {len(ids) - max_count:,} more" if len(ids) > max_count else text
