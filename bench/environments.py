"""Install each peer once, in a separate virtual environment."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from bench.paths import UnavailableError, get_work_path

# Peers use the interpreter that runs the benchmarks, so each Python version has separate environments.
ENVIRONMENTS_DIRECTORY = f"envs-{sys.implementation.cache_tag}"
PIP_ARGUMENTS = {
    "numpyro": ["numpyro", "scipy"],  # SciPy is an undeclared dependency of NumPyro
    "nutpie": ["nutpie", "pymc", "numba>=0.63"],  # without a lower bound, resolvers select an old beta of Numba
    "mirt": ["mirt"],
    "libmf": ["--no-cache-dir", "libmf"],  # a cached wheel may have been built with other compiler flags
    "smurff": ["--only-binary=smurff", "smurff"],
    "myfm": ["myfm"],
}
# LIBMF is built from source for the host processor, and with OpenMP as in its authors' build.
LIBMF_COMPILER_FLAGS = "-O3 -march=native -fopenmp -DUSEAVX -DUSEOMP"
BUILD_VARIABLES = {"libmf": {"CFLAGS": LIBMF_COMPILER_FLAGS, "CXXFLAGS": LIBMF_COMPILER_FLAGS, "LDFLAGS": "-fopenmp"}}


def get_executable(peer: str, name: str) -> Path:
    """Return the path of the executable `name` in a peer's environment."""
    return get_work_path(ENVIRONMENTS_DIRECTORY, peer) / "bin" / name


def get_interpreter(adapter: str) -> Path:
    """Return the Python that runs an adapter: that of its environment for a PyPI peer, and otherwise this one."""
    return get_executable(adapter, "python") if adapter in PIP_ARGUMENTS else Path(sys.executable)


def install_peer(peer: str) -> str:
    """Install `peer` unless it is already installed, and return its name and version."""
    directory = get_work_path(ENVIRONMENTS_DIRECTORY, peer)
    version_path = directory / "version.txt"  # written last, so that an incomplete installation is retried
    if not version_path.exists():
        print(f"Installing {peer} in {directory}", file=sys.stderr)
        shutil.rmtree(directory, ignore_errors=True)
        version = _install_tam(directory) if peer == "tam" else _install_from_pypi(peer, directory)
        version_path.write_text(f"{peer} {version}")
    return version_path.read_text()


def _install_from_pypi(peer: str, directory: Path) -> str:
    _capture_stdout(sys.executable, "-m", "venv", directory)
    python = get_interpreter(peer)
    _capture_stdout(python, "-m", "pip", "install", "numpy", *PIP_ARGUMENTS[peer], **BUILD_VARIABLES.get(peer, {}))
    return _capture_stdout(python, "-c", f"from importlib.metadata import version; print(version({peer!r}))")


def _install_tam(directory: Path) -> str:
    micromamba = shutil.which("micromamba")
    if micromamba is None:
        raise UnavailableError("micromamba is not on PATH")
    _capture_stdout(micromamba, "create", "-y", "-p", directory, "--override-channels", "-c", "conda-forge", "r-tam")
    return _capture_stdout(get_executable("tam", "Rscript"), "-e", 'cat(format(packageVersion("TAM")))')


def _capture_stdout(*command: str | Path, **environment_variables: str) -> str:
    environment = os.environ | environment_variables
    return subprocess.check_output(command, env=environment, text=True).strip()
