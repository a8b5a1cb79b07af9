"""The exception for invalid input, and helpers that validate options and name them in messages."""

import re
import shlex
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from numbers import Integral

# Not a ContextVar, because the threads of a pool must see it too.
_command_line_style = False


class InputError(ValueError):
    """Raised for invalid data, options or files. The message names the cause and, where there is one, the fix."""


@contextmanager
def use_command_line_style(enabled: bool = True) -> Iterator[None]:
    """Make `format_option` write command line options instead of Python keywords, in every thread of the process."""
    global _command_line_style
    previous_style = _command_line_style
    _command_line_style = enabled
    try:
        yield
    finally:
        _command_line_style = previous_style


def is_command_line_style() -> bool:
    """Return whether `use_command_line_style` is in effect."""
    return _command_line_style


def format_option(name: str, value: str | float | bool | None = None) -> str:
    """Return an option as the user would type it, in Python or on the command line.

        arguments                Python                command line
        "item_top"               item_top              --item-top
        "method", "jmle"         method="jmle"         --method jmle
        "missing", "not rated"   missing="not rated"   --missing "not rated"
        "include_rated", True    include_rated=True    --include-rated

    Args:
        name: the Python keyword.
        value: the value to show, if any. True denotes a flag.
    """
    if not _command_line_style:
        if value is None:
            return name
        return f"{name}={_quote_python_string(value) if isinstance(value, str) else value}"
    option = f"--{name.replace('_', '-')}"
    if value is None or value is True:
        return option
    return f"{option} {_quote_shell_argument(str(value))}"


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise InputError unless `value` is one of `choices`. `name` is a Python keyword, or a phrase ("The table")."""
    if value not in choices:
        raise InputError(f"{_format_subject(name)} cannot be '{value}'. Choose from {', '.join(choices)}.")


def check_count(name: str, value: object, minimum: int, maximum: int) -> None:
    """Raise InputError unless `value` is an integer from `minimum` to `maximum`. `name` is as in `check_choice`."""
    if not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise InputError(
            f"{_format_subject(name)} must be a whole number from {minimum:,} to {maximum:,}, not {value}."
        )


def _format_subject(name: str) -> str:
    return format_option(name) if name.isidentifier() else name


def _quote_python_string(text: str) -> str:
    return f'"{text}"' if text.isprintable() and not re.search(r'["\\]', text) else repr(text)


def _quote_shell_argument(text: str) -> str:
    """Quote `text` if a shell needs that. Double quotes are preferred, since Windows shells accept them too."""
    if re.fullmatch(r"[\w.,:=+/-]+", text):
        return text
    if not text.isprintable():  # a message is one line, without control characters
        return repr(text)
    return shlex.quote(text) if re.search(r'["$`\\!]', text) else f'"{text}"'
