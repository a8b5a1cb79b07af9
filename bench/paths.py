"""Directories of the benchmarks: the repository root, the work directory and the public data."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WORK_DIRECTORY = Path(os.environ.get("FASTRATER_BENCH_DIR", ROOT / "bench" / "work")).resolve()
# Public data, for the benchmarks and the tests. Several files are under the GPL, so the repository includes none.
DATA_DIRECTORY = Path(os.environ.get("FASTRATER_DATA") or ROOT.parent / "shared" / "data").expanduser().resolve()


class UnavailableError(Exception):
    """A required file or program is missing, so the job is skipped."""


def get_work_path(subdirectory: str, name: str) -> Path:
    """Return WORK_DIRECTORY / subdirectory / name, creating `subdirectory` if it does not exist."""
    directory = WORK_DIRECTORY / subdirectory
    directory.mkdir(parents=True, exist_ok=True)
    return directory / name


def find_public_file(name: str) -> Path:
    """Return the path of a public data file, whose `name` is relative to DATA_DIRECTORY. Raise if it is missing."""
    path = DATA_DIRECTORY / name
    if not path.is_file():
        raise UnavailableError(f"public data file {name} is missing: set FASTRATER_DATA (see docs/benchmarks.md)")
    return path
