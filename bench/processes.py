"""Run an adapter or a fastrater command in a new process, and collect its measurements."""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from bench.adapters.protocol import AdapterResult
from bench.baseline import WORKING_TREE, SourceTree, active_comparison
from bench.environments import get_interpreter
from bench.paths import ROOT, get_work_path

type Command = list[str | Path]

FASTRATER_ADAPTERS = ("fastrater", "stages")
FASTRATER_COMMAND = (sys.executable, "-m", "fastrater")
_LOG_TAIL_LENGTH = 1500


def run_adapter(adapter: str, data_path: Path, **settings: Any) -> AdapterResult:
    """Run bench/adapters/<adapter>_adapter.py, and return its result with `process_seconds` and `peak_gigabytes`.

    Inside `compare_with_baseline`, fastrater's adapters also run at the baseline commit.

    Args:
        settings: the adapter's keyword arguments, which must be JSON-serialisable. `cold_cache=True` is not passed
            on: it starts the process with empty compilation caches.
    """
    if adapter not in FASTRATER_ADAPTERS:
        return run_adapter_in_tree(None, adapter, data_path, **settings)
    result = run_adapter_in_tree(WORKING_TREE, adapter, data_path, **settings)
    if comparison := active_comparison.get():
        label = ", ".join([data_path.stem, *(f"{name}={value}" for name, value in settings.items())])
        try:
            baseline_result = run_adapter_in_tree(comparison.tree, adapter, data_path, **settings)
        except RuntimeError as error:
            comparison.errors.append((label, error))
        else:
            comparison.record_timings(label, adapter, result, baseline_result)
    return result


def run_adapter_in_tree(
    tree: SourceTree | None, adapter: str, data_path: Path, cold_cache: bool = False, **settings: Any
) -> AdapterResult:
    """Run an adapter once, importing fastrater from `tree`, which is None for a peer."""
    with create_temporary_directory() as directory:
        output_path = Path(directory) / "result.npz"
        module = f"bench.adapters.{adapter}_adapter"
        command: Command = [get_interpreter(adapter), "-m", module, data_path, output_path, json.dumps(settings)]
        usage = _measure_process(command, tree, ROOT, Path(directory) if cold_cache else None)
        with np.load(output_path) as arrays:
            return usage | {name: arrays[name][()] for name in arrays}


def run_command(*arguments: str | Path, cold_cache: bool = False, output_path: Path | None = None) -> dict[str, float]:
    """Run `fastrater ARGUMENTS --out OUTPUT_PATH`, and return its `process_seconds` and `peak_gigabytes`.

    The output is discarded if `output_path` is None.
    """
    with create_temporary_directory() as directory:
        command = [*FASTRATER_COMMAND, *arguments, "--out", output_path or Path(directory) / "out"]
        return _measure_process(command, WORKING_TREE, ROOT, Path(directory) if cold_cache else None)


def time_command(tree: SourceTree, arguments: list[str], working_directory: Path, cache_directory: Path) -> float:
    """Return the seconds that `fastrater ARGUMENTS` takes in `tree`, with its kernel cache in `cache_directory`."""
    usage = _measure_process([*FASTRATER_COMMAND, *arguments], tree, working_directory, cache_directory)
    return usage["process_seconds"]


def create_temporary_directory() -> TemporaryDirectory[str]:
    """Create a temporary directory in the work directory, since the system's default may be a RAM disk."""
    return TemporaryDirectory(dir=get_work_path("temporary", ""))


def _measure_process(
    command: Command, tree: SourceTree | None, working_directory: Path, cache_directory: Path | None
) -> dict[str, float]:
    """Run `command` under bench/resource_usage.py. `cache_directory` replaces the default compilation caches."""
    environment = os.environ | (tree.build_environment() if tree else {})
    if cache_directory is not None:
        environment["NUMBA_CACHE_DIR"] = str(cache_directory / "numba")
        environment["PYTENSOR_FLAGS"] = f"base_compiledir={cache_directory}"
    with create_temporary_directory() as directory:
        usage_path = Path(directory) / "usage.json"
        log_path = Path(directory) / "log.txt"
        timed_command: Command = [sys.executable, "-P", ROOT / "bench" / "resource_usage.py", usage_path, *command]
        with log_path.open("w") as log:
            subprocess.run(timed_command, cwd=working_directory, env=environment, stdout=log, stderr=log, check=False)
        usage = json.loads(usage_path.read_text()) if usage_path.exists() else {}
        exit_code = usage.get("exit_code")
        if exit_code != 0:
            log_tail = log_path.read_text()[-_LOG_TAIL_LENGTH:]
            raise RuntimeError(f"{' '.join(map(str, command))} exited with code {exit_code}:\n{log_tail}")
    return usage
