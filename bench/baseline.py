"""Run fastrater at a baseline commit, and pair its timings with those of the working tree.

A `SourceTree` selects the copy of fastrater that a subprocess imports: the working tree, or an exported commit.
"""

import io
import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bench.adapters.protocol import AdapterResult
from bench.paths import ROOT, UnavailableError, get_work_path
from bench.tables import ResultTable

RELEASED_COMMIT = "7c32b38"
PACKAGE_DIRECTORIES = {"fastrater": "fastrater", "fastrater_kernels": "kernels/fastrater_kernels"}
_PRINT_ORIGINS = """
import importlib.util, sys
for name in sys.argv[1:]:
    print(getattr(importlib.util.find_spec(name), "origin", "nowhere"))
"""
# process_seconds is excluded because it includes compilation when a tree's kernel cache is empty.
_EXCLUDED_KEYS = {"exit_code", "converged", "peak_gigabytes", "process_seconds"}


@dataclass(frozen=True)
class SourceTree:
    """A directory that holds fastrater's packages, and its label in the result tables."""

    label: str
    root: Path

    def build_environment(self) -> dict[str, str]:
        """Return the variables that make Python import this tree's packages, and `bench` from the working tree.

        PYTHONPATH precedes any installed copy. PYTHONSAFEPATH keeps the current directory from preceding PYTHONPATH.
        """
        import_paths = [(self.root / directory).parent for directory in PACKAGE_DIRECTORIES.values()]
        return {"PYTHONPATH": os.pathsep.join(map(str, [*import_paths, ROOT])), "PYTHONSAFEPATH": "1"}

    def verify_imports(self) -> None:
        """Raise RuntimeError unless a subprocess imports both packages from this tree."""
        command = [sys.executable, "-c", _PRINT_ORIGINS, *PACKAGE_DIRECTORIES]
        environment = os.environ | self.build_environment()
        output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
        for (package, directory), origin in zip(PACKAGE_DIRECTORIES.items(), output.splitlines(), strict=True):
            expected = self.root / directory / "__init__.py"
            if Path(origin).resolve() != expected.resolve():
                raise RuntimeError(f"{self.label}: {package} was imported from {origin}, expected {expected}")

    def compile_bytecode(self) -> None:
        """Write the .pyc files, as `pip install` does, so that no timed run includes that work."""
        directories = [self.root / directory for directory in PACKAGE_DIRECTORIES.values()]
        subprocess.run([sys.executable, "-m", "compileall", "-q", *directories], check=True)


WORKING_TREE = SourceTree("working tree", ROOT)


def export_commit(revision: str) -> SourceTree:
    """Export the packages at a git revision into the work directory, once per commit, and verify their imports."""
    if shutil.which("git") is None:
        raise UnavailableError("git is not on PATH")
    git = ["git", "-C", str(ROOT)]
    command = [*git, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}"]
    commit = subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    if not commit:
        raise UnavailableError(f"revision {revision} is not in this clone's history")

    tree = SourceTree(commit[:7], get_work_path("baselines", commit))
    if not tree.root.exists():
        archive = subprocess.check_output([*git, "archive", commit, *PACKAGE_DIRECTORIES.values()])
        with TemporaryDirectory(dir=tree.root.parent) as temporary_directory:
            # Renamed when complete, so that a partial export is never reused.
            staging_directory = Path(temporary_directory) / "export"
            with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
                tar.extractall(staging_directory, filter="data")
            staging_directory.replace(tree.root)
    tree.verify_imports()
    return tree


@dataclass
class BaselineComparison:
    """The paired timings of one job, and the adapter calls that failed at the baseline."""

    tree: SourceTree
    timings: list[tuple[str, float, float]] = field(default_factory=list)  # label, working tree, baseline
    errors: list[tuple[str, RuntimeError]] = field(default_factory=list)

    def record_timings(
        self, label: str, adapter: str, current_result: AdapterResult, baseline_result: AdapterResult
    ) -> None:
        """Store the timings: the keys that end in `seconds`, or each stage of the `stages` adapter."""
        for key, current_seconds in current_result.items():
            if key in _EXCLUDED_KEYS or not (adapter == "stages" or key.endswith("seconds")):
                continue
            pairs = zip(np.atleast_1d(current_seconds), np.atleast_1d(baseline_result[key]), strict=True)
            for index, pair in enumerate(pairs):
                suffix = f"[{index}]" if np.ndim(current_seconds) else ""
                self.timings.append((f"{label}: {key}{suffix}", *pair))

    def write_rows(self, table: ResultTable) -> None:
        """Append a table with one row per timing and per failed call."""
        if self.timings or self.errors:
            table.start_table("adapter call", WORKING_TREE.label, "baseline", "ratio", "target", "met")
        for label, current_seconds, baseline_seconds in self.timings:
            table.add_speedup(label, current_seconds, self.tree.label, baseline_seconds)
        for label, error in self.errors:
            with table.record_errors(f"{label} at {self.tree.label}"):
                raise error


active_comparison: ContextVar[BaselineComparison | None] = ContextVar("active_comparison", default=None)


@contextmanager
def compare_with_baseline(tree: SourceTree | None, table: ResultTable) -> Iterator[None]:
    """Repeat each fastrater adapter call in `tree`, unless it is None, and append the timings to `table`."""
    comparison = None if tree is None else BaselineComparison(tree)
    token = active_comparison.set(comparison)
    try:
        yield
    finally:
        active_comparison.reset(token)
        if comparison is not None:
            comparison.write_rows(table)
