"""The options that commands share. Each is passed to the Python keyword of the same name, which holds its default."""

import functools
import inspect
import re
from collections import ChainMap
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

type _Command = Callable[..., None]

DataArgument = Annotated[
    str, Argument(help="A CSV, Excel or Parquet file with one rating per row, or - for standard input.")
]
FitArgument = Annotated[Path, Argument(metavar="FIT", help="A fit.h5, or its directory.")]
OutputFileOption = Annotated[Path, Option(help="The file to write: CSV, or TSV, Parquet or Excel by its extension.")]
TableFileOption = Annotated[Path | None, Option(help="Also write the table to this CSV, Parquet or Excel file.")]
ThreadsOption = Annotated[int | None, Option(help="The number of threads. By default, one per core.")]
CutOption = Annotated[
    str | None, Option(metavar="SCORE", help="The average score that passes, for pass or fail decisions.")
]

# Only an alphabetic extension and .gz match, so that exam.2025.csv and exam.2026.csv get different directories.
_EXTENSION_PATTERN = r"(?i)(?<=.)(\.[a-z]+)?(\.gz)?$"
_UNSET_VALUES: tuple[object, ...] = (None, "", [], ())  # a script may pass --item "$ITEM" with an empty variable


def get_default_output_directory(data_path: str, suffix: str) -> Path:
    """Return the data file's name, without its extension and with `suffix`: exam-fit for exam.csv and "fit"."""
    name = "ratings" if data_path == "-" else Path(data_path).absolute().name
    return Path(f"{re.sub(_EXTENSION_PATTERN, '', name)}-{suffix}")


def make_option(value_type: type, help_text: str, *flags: str, **option_settings: Any) -> Any:
    """Return the annotation of an optional Typer option. `flags` replace the flag derived from the parameter's name."""
    return Annotated[value_type | None, Option(*flags, help=help_text, **option_settings)]


def _make_repeatable_option(help_text: str) -> Any:
    return make_option(list[str], f"{help_text} May be repeated.")


COLUMN_OPTIONS = {
    "person": make_option(str, "The column of who or what is rated."),
    "item": make_option(str, "The column of the task or criterion."),
    "rater": make_option(str, "The column of raters."),
    "wide": make_option(str, "item or rater, for a table with one column per item or per rater."),
    "ignore": _make_repeatable_option("A column of a wide table that holds no scores."),
    "sheet": make_option(str, "A workbook's sheet, by name or number."),
}
SCORE_OPTIONS = {
    "score": make_option(str, "The column of scores."),
    "weight": make_option(str, "The column of weights: 2 counts a rating twice."),
    "missing": _make_repeatable_option("A score that means not rated."),
}
READ_OPTIONS = {
    **COLUMN_OPTIONS,
    **SCORE_OPTIONS,
    "facet": _make_repeatable_option("The column of an additional facet."),
    "scale": make_option(str, "Such as 1-5, 0-9:0.5, -2..2 or poor,fair,good. By default it is inferred."),
    "probe": make_option(str, "A file of person-item pairs to exclude."),
}
MODEL_OPTION = {"model": make_option(str, "See `fastrater models`. By default mfrm with raters, else andrich.")}
MODEL_LIST_OPTION = {"models": make_option(str, "Names separated by commas. By default, those that suit the data.")}
CUSTOM_MODEL_OPTIONS = {
    "location": make_option(str, "A custom model, such as 'person - item - rater - item:rater'."),
    "slope": make_option(str, "Its slopes, such as 'item * rater'."),
    "thresholds": make_option(str, "The facets that its thresholds vary by, such as 'item + rater'."),
    "link": make_option(str, "Its link: adjacent, cumulative, success or failure."),
}
ITEM_TOP_OPTION = {
    "item_top": _make_repeatable_option(
        "ITEM=SCORE for an item with a shorter scale, or none. By default these are inferred."
    )
}
CONVENTION_OPTION = {
    "convention": make_option(str, "default, or paper for the priors and constraints of the model's source.")
}
SEED_OPTION = {"seed": make_option(int, "The random seed. The same seed gives the same results. By default 0.")}
ESTIMATION_OPTIONS = {
    "method": make_option(str, "mcmc, em or jmle. By default mcmc up to 200,000 ratings, and em for predictors."),
    "rank": make_option(int, "The maximum number of factors of a low-rank model. By default 32."),
    **ITEM_TOP_OPTION,
    **CONVENTION_OPTION,
    **SEED_OPTION,
    "chains": make_option(int, "The number of mcmc chains. By default 4; 2 for predictors."),
    "warmup": make_option(int, "Sweeps per chain before the first draw. Usually 200."),
    "draws": make_option(int, "Draws per chain. By default, as many as convergence requires."),
}
PARALLEL_OPTIONS = {
    "threads": ThreadsOption,
    "scheduler": make_option(str, "Run on the workers of this Dask scheduler.", metavar="ADDRESS"),
}
SCALING_OPTIONS = {
    "anchors": _make_repeatable_option("Values to fix: an earlier fit.h5, or a table of facet, id and measure."),
    "anchor_on": _make_repeatable_option("Use only the anchors of this facet, or of thresholds."),
    "umean": make_option(float, "Report measures as umean + uscale x logits. By default 0."),
    "uscale": make_option(float, "Units per logit. By default 1."),
}
METHOD_SPECIFIC_OPTIONS = {
    "flat_priors": make_option(bool, "Marginal maximum likelihood without priors, by em.", "--flat-priors"),
    "noncenter": make_option(str, "The facet that jmle leaves uncentred. By default person."),
    "unused": make_option(str, "close or keep: whether jmle removes an unused score from the scale. By default close."),
}


def add_options(*option_groups: dict[str, Any], **extra_options: Any) -> Callable[[_Command], _Command]:
    """Return a decorator that adds options to a command. The command receives those that are set as `**keywords`.

    Args:
        option_groups: each maps keywords to annotations. A later group overrides an earlier one.
        extra_options: annotations that override all groups.
    """
    options = dict(ChainMap(extra_options, *reversed(option_groups)))

    def decorate_command(command: _Command) -> _Command:
        @functools.wraps(command)
        def run_command(**arguments: Any) -> None:
            unset_names = {name for name, value in arguments.items() if name in options and value in _UNSET_VALUES}
            command(**{name: value for name, value in arguments.items() if name not in unset_names})

        parameters = [
            parameter
            for parameter in inspect.signature(command).parameters.values()
            if parameter.kind != inspect.Parameter.VAR_KEYWORD
        ]
        parameters += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for name, annotation in options.items()
        ]
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run_command

    return decorate_command
