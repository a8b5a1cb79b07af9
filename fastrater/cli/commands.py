"""The commands. Each function's name is its command's name, and its docstring is the command's help text.

Modules that import numerical libraries are imported inside the functions, so that --help starts quickly.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import fastrater
from fastrater.cli.options import (
    COLUMN_OPTIONS,
    CONVENTION_OPTION,
    CUSTOM_MODEL_OPTIONS,
    ESTIMATION_OPTIONS,
    ITEM_TOP_OPTION,
    METHOD_SPECIFIC_OPTIONS,
    MODEL_LIST_OPTION,
    MODEL_OPTION,
    PARALLEL_OPTIONS,
    READ_OPTIONS,
    SCALING_OPTIONS,
    SCORE_OPTIONS,
    SEED_OPTION,
    CutOption,
    DataArgument,
    FitArgument,
    OutputFileOption,
    TableFileOption,
    ThreadsOption,
    add_options,
    get_default_output_directory,
    make_option,
)
from fastrater.cli.output import check_output_path, exit_unless_converged, print_and_save_table, save_table
from fastrater.model.catalog import CATALOG

if TYPE_CHECKING:
    import polars as pl

# The limits of each facet's table in the output of `describe`.
_MAX_PRINTED_ROWS = 60
_MAX_PRINTED_COLUMNS = 24

NewDataArgument = Annotated[str, Argument(help="A file with the fit's columns, or - for standard input.")]

_CRITERION_OPTION = {
    "criterion": make_option(str, "loo, waic or held-out. By default loo up to 50,000 ratings, then held-out.")
}
_EVALUATION_OPTIONS = {
    "models": make_option(str, "Model names, separated by commas. By default rasch-svd.", "--models", "--model"),
    "share": make_option(float, "The proportion of ratings to hold out at random. By default 0.1."),
    "folds": make_option(int, "Cross-validate with this number of folds."),
    "test": make_option(Path, "Fit all of DATA, and predict the ratings of this file."),
}
_DESIGN_OPTIONS = {
    "model": make_option(str, "The generating model. See `fastrater models`. By default mfrm."),
    "persons": make_option(int, "The number of persons. By default 100."),
    "items": make_option(int, "The number of items. By default 5."),
    "raters": make_option(int, "The number of raters. By default 5 if the model has raters. 0 omits the column."),
    "categories": make_option(int, "The number of score categories. By default 5, or 2 for rasch."),
    "design": make_option(str, "complete (the default), judge-pair, person-pair, rotating or linked."),
    "panel": make_option(int, "Raters per performance, if the design is not complete. By default 2, or 1 if linked."),
    "items_each": make_option(int, "The number of randomly chosen items per person. By default every item."),
    "bias": make_option(str, "Contaminate the ratings by one of Uto and Ueno's rules, A to F."),
    "person_sd": make_option(float, "The SD of the abilities, in logits. By default 1."),
    "rank": make_option(int, "The number of latent factors of a low-rank model."),
}
_REPLICATION_OPTIONS = {
    "replications": make_option(int, "The number of replications. By default 30."),
    "method": make_option(str, "em (the default) or mcmc."),
    **CONVENTION_OPTION,
    **SEED_OPTION,
    **PARALLEL_OPTIONS,
}


@add_options(
    MODEL_OPTION,
    ESTIMATION_OPTIONS,
    PARALLEL_OPTIONS,
    READ_OPTIONS,
    CUSTOM_MODEL_OPTIONS,
    SCALING_OPTIONS,
    METHOD_SPECIFIC_OPTIONS,
    cut=CutOption,
)
def fit(
    data: DataArgument,
    out: Annotated[Path | None, Option(help="The output directory. By default, DATA's name with -fit.")] = None,
    **options: Any,
) -> None:
    """Fit a model, and write fit.h5 and a table for each facet."""
    _print_fit_and_check_convergence(
        fastrater.fit(data, out=out or get_default_output_directory(data, "fit"), **options)
    )


@add_options(
    PARALLEL_OPTIONS,
    data=make_option(str, "The new path of the ratings, if they have moved."),
    draws=make_option(int, "Extend the run to this many draws per chain."),
)
def resume(path: FitArgument, **options: Any) -> None:
    """Continue an interrupted run, or extend a finished one."""
    _print_fit_and_check_convergence(fastrater.resume(path, **options))


def models() -> None:
    """List the models that --model accepts."""
    for model in CATALOG.values():
        print(f"{model.name:<15}{model.purpose}\n{'':<17}{model}")


def report(
    path: FitArgument,
    out: Annotated[Path | None, Option(help="The output file. By default report.html in FIT's directory.")] = None,
    bias: Annotated[
        list[str] | None, Option(help="Two facets, or a facet and a column, such as rater:language. May be repeated.")
    ] = None,
    data: Annotated[str | None, Option(help="A table with that column. By default, the fit's input file.")] = None,
    cut: CutOption = None,
    workbook: Annotated[bool, Option("--workbook", help="Also write the full tables to an Excel file.")] = False,
    threads: ThreadsOption = None,
) -> None:
    """Write report.html: findings in non-technical language, plots, tables and a methods paragraph."""
    report_path = fastrater.report(path, out, bias=bias or (), data=data, cut=cut, workbook=workbook, threads=threads)
    print(f"Wrote {report_path}" + (f" and {report_path.with_suffix('.xlsx')}." if workbook else "."))


@add_options(COLUMN_OPTIONS)
def predict(
    path: FitArgument,
    new: NewDataArgument,
    out: OutputFileOption,
    submission: Annotated[
        bool, Option("--submission", help="Write a Netflix Prize submission. NEW is qualifying.txt.")
    ] = False,
    threads: ThreadsOption = None,
    **read_options: Any,
) -> None:
    """Add the expected score and each score's probability to the rows of NEW."""
    from fastrater.cli.prediction_output import append_predictions, write_submission
    from fastrater.parallel import use_threads

    result = fastrater.load(path)
    check_output_path(out, path, new)
    with use_threads(threads):
        if submission:
            print(f"Wrote {write_submission(result, new, out):,} predictions to {out}.")
            return
        rows = append_predictions(result, new, read_options)
    save_table(rows, out)
    print(f"Wrote {len(rows):,} predictions to {out}; {rows['unseen'].sum():,} rows have an unseen id.")


@add_options(COLUMN_OPTIONS | SCORE_OPTIONS)
def score(
    path: FitArgument, new: NewDataArgument, out: OutputFileOption, threads: ThreadsOption = None, **read_options: Any
) -> None:
    """Measure the persons of NEW, with all other parameters fixed."""
    from fastrater.parallel import use_threads

    result = fastrater.load(path)
    check_output_path(out, path, new)
    with use_threads(threads):
        persons = result.score(new, **read_options)
    save_table(persons, out)
    print(f"Wrote {len(persons):,} measures to {out}; {persons['unseen'].sum():,} depend on an unseen id.")


def top(
    path: FitArgument,
    person: Annotated[list[str], Option(help="A person's id. May be repeated.")],
    n: Annotated[int, Option(help="The number of items per person.")] = 10,
    include_rated: Annotated[bool, Option("--include-rated", help="Also rank the items already rated.")] = False,
    out: TableFileOption = None,
    threads: ThreadsOption = None,
) -> None:
    """List the items that a person is expected to rate highest."""
    from fastrater.parallel import use_threads

    check_output_path(out, path)
    with use_threads(threads):
        print_and_save_table(fastrater.load(path).top(person, n, include_rated=include_rated), out)


@add_options(
    MODEL_LIST_OPTION,
    _CRITERION_OPTION,
    ESTIMATION_OPTIONS,
    PARALLEL_OPTIONS,
    READ_OPTIONS,
    method=make_option(str, "mcmc for loo and waic. For held-out, the default is em."),
)
def compare(
    data: DataArgument,
    out: Annotated[
        Path | None, Option(help="The directory for comparison.csv. By default, DATA's name with -comparison.")
    ] = None,
    **options: Any,
) -> None:
    """Fit the models that suit the data, rank them, and interpret the ranking."""
    out = out or get_default_output_directory(data, "comparison")
    comparison = fastrater.compare(data, out=out, **options)
    print(f"{comparison}\n\nWritten to {out / 'comparison.csv'}.")
    exit_unless_converged(comparison.converged)


@add_options(_EVALUATION_OPTIONS, ESTIMATION_OPTIONS, PARALLEL_OPTIONS, READ_OPTIONS)
def evaluate(data: DataArgument, out: TableFileOption = None, **options: Any) -> None:
    """Report RMSE, MAE and log loss on held-out ratings, with the mean score and andrich as baselines."""
    check_output_path(out, data, options.get("test"), options.get("probe"))
    table = fastrater.evaluate(data, **options)
    print_and_save_table(table, out, decimals=4)
    exit_unless_converged(table["converged"].all())


@add_options(
    READ_OPTIONS, convention=make_option(str, "With paper, scores are numbered from 0."), threads=ThreadsOption
)
def describe(data: DataArgument, out: TableFileOption = None, **options: Any) -> None:
    """Report each rater's and item's average, item-rest correlation and score distribution, without a model."""
    check_output_path(out, data, options.get("probe"))
    table = fastrater.describe(data, **options)
    print("\n\n".join(map(_format_facet_description, table.partition_by("facet", maintain_order=True))))
    save_table(table, out)


@add_options(_DESIGN_OPTIONS, CONVENTION_OPTION, SEED_OPTION)
def simulate(out: OutputFileOption, **options: Any) -> None:
    """Write ratings simulated from a model."""
    ratings = fastrater.simulate(**options)
    save_table(ratings.to_integer_frame(), out)
    print(f"Wrote {len(ratings):,} ratings to {out}.")


@add_options(
    _DESIGN_OPTIONS,
    _REPLICATION_OPTIONS,
    fitted=make_option(str, "The model to fit, if it differs from the generating model."),
)
def recover(out: TableFileOption = None, **options: Any) -> None:
    """Simulate and fit a design repeatedly, and report bias, MAE, RMSE and coverage."""
    print_and_save_table(fastrater.recover(**options), out)


@add_options(
    MODEL_LIST_OPTION,
    {"panel": make_option(int, "The number of raters to keep per performance. By default 2.")},
    _REPLICATION_OPTIONS,
    ITEM_TOP_OPTION,
    READ_OPTIONS,
)
def judge_pairs(data: DataArgument, out: TableFileOption = None, **options: Any) -> None:
    """Report how much the persons' measures change when each performance keeps only two of its raters."""
    check_output_path(out, data, options.get("probe"))
    print_and_save_table(fastrater.judge_pairs(data, **options), out)


def _print_fit_and_check_convergence(result: fastrater.Fit) -> None:
    """Print the summary and the output files, and exit with a failure status if the fit did not converge."""
    from fastrater.fitting.interface import get_fit_state

    output_directory = get_fit_state(result).output_directory
    table_files = ", ".join(f"{name}.csv" for name in result.tables)
    print(result)
    print(f"{'Written':<17}{output_directory}: fit.h5, {table_files}")
    exit_unless_converged(result.converged)


def _format_facet_description(table: pl.DataFrame) -> str:
    """Format one facet's rows of `fastrater.describe` under a title, without other facets' columns."""
    from fastrater.results.text import format_table

    column_names = [name for name in table.columns[1:] if name == "item_rest" or table[name].null_count() < len(table)]
    printed_table = table.select(column_names[:_MAX_PRINTED_COLUMNS]).head(_MAX_PRINTED_ROWS)
    size = f"{len(table):,}"
    if printed_table.shape != (len(table), len(column_names)):
        size += f"; {printed_table.height} rows and {printed_table.width} columns are shown, and --out writes them all"
    rate_decimals = {name: 1 for name in column_names if name.startswith("rate_")}
    return f"{table['facet'][0]} ({size})\n{format_table(printed_table, 3, **rate_decimals)}"
