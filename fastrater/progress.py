"""Messages, progress bars and the progress of compilation, on standard error."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from numba.core import event

_PROGRESS_DELAY_SECONDS = 0.5  # before a bar appears


def log_message(text: str) -> None:
    """Print `text` to standard error."""
    print(text, file=sys.stderr, flush=True)


@contextmanager
def show_progress(label: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Yield a function to call with the amount of `total` completed. A bar appears only for long work at a terminal."""
    start_time = time.monotonic()
    active_bars: list[Any] = []
    is_visible = sys.stderr.isatty() and threading.current_thread() is threading.main_thread()

    def report_progress(completed: float) -> None:
        if not active_bars and is_visible and time.monotonic() - start_time > _PROGRESS_DELAY_SECONDS:
            from rich.console import Console
            from rich.progress import Progress

            bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
            active_bars.append((bar, bar.add_task(label, total=total)))
            bar.start()
        for bar, task in active_bars:
            bar.update(task, completed=completed)

    try:
        yield report_progress
    finally:
        for bar, _ in active_bars:
            bar.stop()


class _CompilationReporter(event.Listener):
    """Reports kernel compilation: a live status line at a terminal, and otherwise one line per kernel.

    Numba sends a start and an end event for each function, nested by call depth, while it holds its compiler lock.
    """

    def __init__(self) -> None:
        self._depth = 0
        self._function_count = 0
        self._kernel_name = ""
        self._start_time = 0.0
        self._status: Any = None

    def on_start(self, compile_event: Any) -> None:
        """Announce the first compilation, and name the function that is being compiled."""
        function = compile_event.data["dispatcher"].py_func
        if not function.__module__.startswith("fastrater_kernels"):
            return
        if self._function_count == 0:
            log_message(
                "Compiling kernels for this processor. Each is compiled once, when it is first needed, and cached."
            )
        if self._depth == 0:
            self._start_kernel(function.__name__)
        self._depth += 1
        self._function_count += 1
        if self._status is not None:
            self._status.update(f"Compiling {self._kernel_name} (function {self._function_count})")

    def on_end(self, compile_event: Any) -> None:
        """Close the report when the outermost function, the kernel, ends."""
        if not compile_event.data["dispatcher"].py_func.__module__.startswith("fastrater_kernels"):
            return
        self._depth -= 1
        if self._depth > 0:
            return
        if self._status is None:
            log_message(f"  {self._kernel_name}: {time.monotonic() - self._start_time:.1f} s")
        else:
            self._status.stop()
            self._status = None

    def _start_kernel(self, name: str) -> None:
        self._kernel_name = name
        self._start_time = time.monotonic()
        if sys.stderr.isatty():
            from rich.console import Console

            self._status = Console(stderr=True).status(f"Compiling {name}")
            self._status.start()


event.register("numba:compile", _CompilationReporter())
