"""End-to-end analyses: the statistics and the report, a leaderboard, and every stage and command."""

import re
from pathlib import Path

import numpy as np
import polars as pl

from bench import datasets
from bench.processes import Command, create_temporary_directory, run_adapter, run_command
from bench.simulation import DATA_SHAPES
from bench.tables import ResultTable, format_value

STAGES = ("CSV", "Parquet", "pandas", "tables", "save, load", "predict", "score", "describe", "statistics", "report")
OUTPUT_EFFECT_OPTIONS = ("--location", "person - item - rater - criterion - person:item", "--thresholds", "rater")
# The target is 34 to 39 of the 40 intervals. If they are calibrated and independent, the count is Binomial(40, 0.95):
# below 34 with probability 0.003, and 40 with probability 0.13. Only the upper bound can reject overly wide intervals.
COVERAGE_TARGET_PERCENT = (85, 97.5)
INFLATION_PATTERN = re.compile(r"about ([\d.]+) times as wide")  # the report's warning about dependent ratings


def measure_report(table: ResultTable, quick: bool) -> None:
    """Time the statistics against their `em` fit, and the report on 1M ratings against the report on 2,500."""
    result = run_adapter("fastrater", datasets.prepare_simulated("L", quick), task="statistics")
    fit_seconds = result["seconds"]
    table.add_ratio("L: tables with fit statistics", result["table_seconds"], "fit", fit_seconds, " s", maximum=1)
    table.add_ratio("L: all statistics", result["statistics_seconds"], "fit", fit_seconds, " s", maximum=1)

    seconds = {}
    with create_temporary_directory() as directory:
        report_path = Path(directory) / "report.html"
        for size in ("S", "L"):
            parquet_path = datasets.convert_to_parquet(datasets.prepare_simulated(size, quick))
            fit_directory = Path(directory) / size
            run_command("fit", parquet_path, "--method", "em", output_path=fit_directory)
            seconds[size] = _time_best_of_two(["report", fit_directory], report_path)
        table.add_ratio("`fastrater report` on L", seconds["L"], "on S", seconds["S"], " s", maximum=3)
        table.add_value("report size for L", report_path.stat().st_size / 1e6, " MB", maximum=5)


def measure_leaderboard(table: ResultTable, quick: bool) -> None:
    """Rank systems by model judges' ratings, without and with the effect that all ratings of one output share."""
    data_path = datasets.prepare_leaderboard(quick)
    with np.load(data_path) as arrays:
        true_ability = arrays["true_person"]
    fit_arguments = ("fit", datasets.convert_to_parquet(data_path), "--facet", "criterion", "--method", "em")
    for name, model_options, coverage_target in (
        ("default `mfrm`", (), (None, None)),
        ("with output effects", OUTPUT_EFFECT_OPTIONS, COVERAGE_TARGET_PERCENT),
    ):
        with create_temporary_directory() as directory:
            fit_directory = Path(directory)
            report_path = fit_directory / "report.html"
            fit_usage = run_command(*fit_arguments, *model_options, output_path=fit_directory)
            report_usage = run_command("report", fit_directory, output_path=report_path)
            lower, upper = pl.read_csv(fit_directory / "person.csv").select("lower", "upper").to_numpy().T
            inflation_match = INFLATION_PATTERN.search(report_path.read_text(encoding="utf-8"))

        peak_gigabytes = max(fit_usage["peak_gigabytes"], report_usage["peak_gigabytes"])
        covered_count = np.count_nonzero((lower < true_ability) & (true_ability < upper))
        coverage_percent = 100 * covered_count / len(true_ability)
        inflation_factor = float(inflation_match[1]) if inflation_match else 1
        table.add_value(f"{name}: fit", fit_usage["process_seconds"], " s")
        table.add_value(f"{name}: report", report_usage["process_seconds"], " s")
        table.add_value(f"{name}: peak memory", peak_gigabytes, " GB")
        table.add_value(f"{name}: coverage of 95% intervals", coverage_percent, "%", *coverage_target)
        table.add_value(f"{name}: interval inflation factor in the report", inflation_factor, "x")


def measure_product(table: ResultTable, quick: bool) -> None:
    """Time each stage of an analysis relative to its fit, on each data shape, and each command as a whole process."""
    rating_count = 20_000 if quick else 1_000_000
    cases = [(shape_name, shape_name, rating_count) for shape_name in DATA_SHAPES]
    cases.append(("standard, 10 times the size", "standard", 10 * rating_count))
    table.start_table("shape", "fit", *STAGES, "peak memory")
    for label, shape_name, case_rating_count in cases:
        with table.record_errors(label):
            data_path = datasets.prepare_shape(shape_name, case_rating_count)
            result = run_adapter("stages", data_path, read_options=DATA_SHAPES[shape_name].read_options)
            fit_cell = format_value(result["fit"], " s") + ("" if result["converged"] else ", not converged")
            relative_times = [f"{result[stage] / result['fit']:.2f}" for stage in STAGES]
            table.add_row(label, fit_cell, *relative_times, f"{result['peak_gigabytes']:.1f} GB")

    small_rating_count = rating_count // 100
    small_seconds = _time_commands(datasets.prepare_shape("standard", small_rating_count))
    large_seconds = _time_commands(datasets.prepare_shape("standard", rating_count))
    table.start_table("command", f"{small_rating_count:,} ratings", f"{rating_count:,} ratings")
    for name, seconds in small_seconds.items():
        table.add_row(f"`{name}`", format_value(seconds, " s"), format_value(large_seconds[name], " s"))


def _time_commands(data_path: Path) -> dict[str, float]:
    """Return the seconds of each subcommand on `data_path`, and of `--help`."""
    with create_temporary_directory() as directory:
        fit_directory = Path(directory) / "fit"
        table_path = Path(directory) / "table.csv"
        commands: list[tuple[Command, Path | None]] = [
            (["fit", data_path, "--method", "em"], fit_directory),
            (["report", fit_directory], Path(directory) / "report.html"),
            (["predict", fit_directory, data_path], table_path),
            (["score", fit_directory, data_path], table_path),
            (["top", fit_directory, "--person", "0"], table_path),
            (["describe", data_path], table_path),
            (["evaluate", data_path, "--models", "mfrm", "--method", "em"], table_path),
            (["compare", data_path, "--models", "mfrm,andrich", "--criterion", "held-out"], None),
        ]
        seconds = {str(arguments[0]): _time_best_of_two(arguments, output_path) for arguments, output_path in commands}
    return seconds | {"--help": run_command("fit", "--help")["process_seconds"]}


def _time_best_of_two(arguments: Command, output_path: Path | None) -> float:
    return min(run_command(*arguments, output_path=output_path)["process_seconds"] for _ in range(2))
