"""The command line. Each command reads its options, calls the public Python API and prints the result."""

import atexit
import gc
import io
import sys
from typing import Annotated

import typer

import fastrater
from fastrater.cli import commands, compilation
from fastrater.errors import InputError, use_command_line_style

app = typer.Typer(
    help="Fair measures from ratings: item response models with rater parameters.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    commands.fit,
    commands.resume,
    commands.report,
    commands.predict,
    commands.score,
    commands.top,
    commands.evaluate,
    commands.compare,
    commands.describe,
    commands.simulate,
    commands.recover,
    commands.judge_pairs,
    commands.models,
):
    app.command(short_help=command.__doc__)(command)  # the default short help is truncated
app.command("compile", short_help=compilation.compile_kernels.__doc__)(compilation.compile_kernels)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"fastrater {fastrater.__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command in `sys.argv`. Exit with status 2 on invalid input or insufficient memory."""
    # Imports create many long-lived objects. Scanning them for cycles would take a third of a small run.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # an id that the terminal cannot encode must not stop the run
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with use_command_line_style():
            app()
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except MemoryError as error:
        print(f"Error: there is not enough memory for this run. {error}", file=sys.stderr)
        sys.exit(2)
