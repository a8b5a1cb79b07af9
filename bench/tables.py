"""Collect a job's measurements as Markdown tables, and write them into the docs between that job's markers."""

import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from importlib.metadata import version
from pathlib import Path

import psutil

from bench.adapters.protocol import CORE_COUNT
from bench.paths import ROOT, UnavailableError

BENCHMARKS_PAGE = ROOT / "docs" / "benchmarks.md"
DEFAULT_HEADERS = ("metric", "fastrater", "reference", "ratio", "target", "met")


class ResultTable:
    """One job's results: each value with its reference, their ratio and the target. Rows are printed when added."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.has_failures = False

    def add_value(
        self, label: str, value: float, unit: str = "", minimum: float | None = None, maximum: float | None = None
    ) -> None:
        """Add a value that has no reference. `minimum` and `maximum` are its target."""
        self.add_row(label, format_value(value, unit), "", "", *check_target(value, minimum, maximum, unit))

    def add_ratio(
        self,
        label: str,
        value: float,
        reference_name: str,
        reference_value: float,
        unit: str = "",
        minimum: float | None = None,
        maximum: float | None = None,
    ) -> None:
        """Add value / reference_value. `minimum` and `maximum` are the target for that ratio."""
        ratio = value / reference_value
        reference = f"{reference_name}: {format_value(reference_value, unit)}"
        target_cells = check_target(ratio, minimum, maximum, "x")
        self.add_row(label, format_value(value, unit), reference, format_value(ratio, "x"), *target_cells)

    def add_speedup(
        self, label: str, seconds: float, reference_name: str, reference_seconds: float, minimum: float | None = None
    ) -> None:
        """Add reference_seconds / seconds. `minimum` is the target for that speedup."""
        speedup = reference_seconds / seconds
        reference = f"{reference_name}: {format_value(reference_seconds, ' s')}"
        target_cells = check_target(speedup, minimum, None, "x")
        self.add_row(label, format_value(seconds, " s"), reference, format_value(speedup, "x as fast"), *target_cells)

    def add_rmse(
        self, label: str, rmse: float, reference_name: str, reference_rmse: float, tolerance: float = 0.0
    ) -> None:
        """Add rmse - reference_rmse. The target is at most `tolerance`, rounded to 4 decimals."""
        difference = rmse - reference_rmse
        reference = f"{reference_name}: {reference_rmse:.4f}"
        target_cells = check_target(difference, None, round(tolerance, 4), "")
        self.add_row(label, f"{rmse:.4f}", reference, f"{difference:+.4f}", *target_cells)

    @contextmanager
    def record_errors(self, label: str) -> Iterator[None]:
        """Turn an exception in the block into a "skipped" or "failed" row, so that the job continues."""
        try:
            yield
        except UnavailableError as error:
            self.add_row(label, f"skipped: {error}", "", "", "", "")
        except Exception as error:
            print(f"{type(error).__name__}: {error}", file=sys.stderr)
            self.has_failures = True
            self.add_row(label, "failed", "", "", "", "no")

    def start_table(self, *headers: str) -> None:
        """Start a new Markdown table with these column headers."""
        self.lines.append("")
        self.add_row(*headers)
        self.add_row(*["---"] * len(headers))

    def add_row(self, *cells: str) -> None:
        """Add a row of formatted cells, under DEFAULT_HEADERS if no table has been started."""
        if not self.lines:
            self.start_table(*DEFAULT_HEADERS)
        self.lines.append(f"| {' | '.join(cells)} |")
        print(self.lines[-1], flush=True)

    def to_markdown(self) -> str:
        """Return all tables, separated by blank lines."""
        return "\n".join(self.lines).strip()


def check_target(value: float, minimum: float | None, maximum: float | None, unit: str) -> tuple[str, str]:
    """Return the cells "target" and "met". The bounds are inclusive, and a NaN `value` meets no target."""
    if minimum is not None and maximum is not None:
        target = f"{minimum:g}{unit} to {maximum:g}{unit}"
    elif minimum is not None:
        target = f"at least {minimum:g}{unit}"
    elif maximum is not None:
        target = f"at most {maximum:g}{unit}"
    else:
        return "", ""
    is_met = (minimum is None or value >= minimum) and (maximum is None or value <= maximum)
    return target, "yes" if is_met else "no"


def format_value(value: float, unit: str) -> str:
    """Format `value` with three significant digits, or as an integer if its magnitude is at least 100."""
    return f"{value:,.0f}{unit}" if abs(value) >= 100 else f"{value:#.3g}{unit}"


def write_job_section(job_name: str, table: ResultTable, peer_versions: list[str], seconds: float) -> None:
    """Write `table` into BENCHMARKS_PAGE, with its command, date, duration, hardware and package versions."""
    package_versions = [f"{name} {version(name)}" for name in ("fastrater", "numba", "numpy")]
    versions = ", ".join([f"Python {platform.python_version()}", *package_versions, *peer_versions])
    caption = f"`python -m bench {job_name}`, {date.today()}, {seconds:.0f} s. {describe_hardware()}. {versions}."
    replace_section(BENCHMARKS_PAGE, job_name, f"{table.to_markdown()}\n\n{caption}")


def replace_section(page_path: Path, name: str, content: str) -> None:
    """Replace the text between `<!-- name -->` and `<!-- /name -->`. Append a section if the page lacks them."""
    start_marker = f"<!-- {name} -->"
    end_marker = f"<!-- /{name} -->"
    text = page_path.read_text() if page_path.exists() else ""
    if start_marker not in text:
        text += f"\n## {name}\n\n{start_marker}\n{end_marker}\n"
    prefix = text.split(start_marker)[0]
    suffix = text.split(end_marker)[1]
    page_path.write_text(f"{prefix}{start_marker}\n\n{content}\n{end_marker}{suffix}")


def describe_hardware() -> str:
    """Return the processor model, the core count and the memory size."""
    cpuinfo_path = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpuinfo_path.read_text()) if cpuinfo_path.exists() else None
    processor = match[1] if match else platform.machine()
    return f"{processor}, {CORE_COUNT} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB"
