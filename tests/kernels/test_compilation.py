"""Known failure modes of Numba's cache and threading layers, each in a separate process."""

import multiprocessing
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fastrater as fr
import fastrater_kernels
from calibration import MAX_Z_SCORE
from commands import run_python
from fastrater_kernels.cache import VerifiedCacheFile

pytestmark = pytest.mark.usefixtures("working_directory")

TESTS_DIRECTORY = Path(__file__).parents[1]
SETUP_CODE = "import fastrater as fr; ratings = fr.simulate(persons=1500)\n"
MEASURE_CODE = "fr.fit(ratings, method='em').table('rater')['measure'][0]"


@pytest.fixture
def kernels_copy(tmp_path, monkeypatch):
    """A copy of the kernels with an empty cache. A program run in the test's directory imports it."""
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    source = Path(fastrater_kernels.__file__).parent
    return shutil.copytree(source, tmp_path / source.name, ignore=shutil.ignore_patterns("__pycache__"))


def replace_in_file(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def compute_expected_measure():
    return pytest.approx(fr.fit(fr.simulate(persons=1500), method="em").table("rater")["measure"][0], abs=1e-3)


def test_calibration_detects_dropped_proposal_ratio(kernels_copy):
    replace_in_file(kernels_copy / "gibbs/elements.py", "log_ratio = gain + log_proposal_ratio", "log_ratio = gain")
    code = f"import sys; sys.path.append({str(TESTS_DIRECTORY)!r})\n"
    code += "from calibration import compute_max_calibration_z_score; print(compute_max_calibration_z_score('mfrm')[0])"
    assert float(run_python(code)) > MAX_Z_SCORE


def test_editing_callee_invalidates_cached_callers(kernels_copy):
    code = "import fastrater as fr; print(fr.simulate().categories.mean())"
    before = run_python(code)
    replace_in_file(
        kernels_copy / "tiles.py", 'location += value * block["sign"]', 'location += value * block["sign"] + 1'
    )
    assert float(run_python(code)) > float(before) + 1


def test_cached_kernels_serve_every_model_without_recompiling():
    """This includes the sampler, a cached serial caller of a parallel kernel."""
    for method in ("mcmc", "em"):
        fit = fr.fit(fr.simulate(persons=10), method=method, draws=8)
        fit.predict(fr.simulate(persons=10))
    code = """
import fastrater as fr
from fastrater.inference import sampling
from numba.core.event import install_recorder
sampling._MIN_RATINGS_FOR_PARALLEL_PASS = 1
with install_recorder("numba:compile") as compiled:
    for model in ("mfrm", "rasch", "uto2016", "full", "person-style", "steps-failure"):
        ratings = fr.simulate(model, persons=300)
        for method in ("mcmc", "em"):
            fr.fit(ratings, model, method=method, warmup=5, draws=8).predict(ratings)
print(len(compiled.buffer))
"""
    assert run_python(code) == "0"


def test_fit_runs_without_writable_cache_on_generic_processor(kernels_copy, tmp_path):
    """A file stands where the cache directory would go, which stops root too."""
    (tmp_path / "nowhere").touch()
    environment = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], tmp_path / "nowhere/cache")
    code = SETUP_CODE + f"import contextlib, sys\nwith contextlib.redirect_stderr(sys.stdout): print({MEASURE_CODE})"
    assert float(run_python(code, NUMBA_CPU_NAME="generic", **environment).split()[-1]) == compute_expected_measure()
    assert not list(tmp_path.rglob("*.nbi"))


def test_first_run_reports_progress_and_caches_outside_the_package(kernels_copy, tmp_path):
    code = "import contextlib, sys, fastrater as fr\nwith contextlib.redirect_stderr(sys.stdout): fr.simulate()"
    first_output = run_python(code)
    assert re.fullmatch(r"Compiling kernels .*(\n  \w+: [\d.]+ s)+", first_output)
    assert run_python(code) == ""
    assert list((tmp_path / "cache" / "fastrater").rglob("*.nbc"))
    assert not list(kernels_copy.rglob("*.nb?"))


def test_kernel_compiled_over_a_cached_callee_runs_in_a_later_process(kernels_copy):
    """The caller's cache entry must contain the callee, which a later process does not load."""
    (kernels_copy / "probe.py").write_text("""
from fastrater_kernels.jit import kernel
@kernel
def double(number):
    return 2 * number
@kernel
def quadruple(number):
    return double(double(number))
""")
    calls = ["double(3)", "quadruple(3)", "quadruple(3)"]
    assert [run_python(f"from fastrater_kernels.probe import *; print({call})") for call in calls] == ["6", "12", "12"]


def test_kernel_compiled_over_a_cached_parallel_callee_starts_the_thread_pool(kernels_copy):
    (kernels_copy / "probe.py").write_text("""
from numba import prange
from fastrater_kernels.jit import kernel, parallel_kernel
@parallel_kernel
def fill(values):
    for index in prange(len(values)):
        values[index] = index
@kernel
def fill_by_call(values):
    fill(values)
""")
    code = "import numpy as np; from fastrater_kernels.probe import *; x = np.zeros(4); {}(x); print(x.sum())"
    assert [run_python(code.format(name)) for name in ("fill", "fill_by_call", "fill_by_call")] == ["6.0"] * 3


@pytest.mark.parametrize("file_name", ["kernel.nbi", "kernel.1.nbc"])
def test_truncated_cache_file_is_a_miss_and_is_replaced(tmp_path, file_name):
    cache_file = VerifiedCacheFile(str(tmp_path), "kernel", "stamp")
    cache_file.save("key", "code")
    (tmp_path / file_name).write_bytes(b"")
    assert cache_file.load("key") is None
    cache_file.save("key", "code")
    assert cache_file.load("key") == "code"


def test_cache_entry_saved_under_another_key_is_a_miss(tmp_path):
    """Two processes that save different signatures at once choose the same data file."""
    cache_file = VerifiedCacheFile(str(tmp_path), "kernel", "stamp")
    cache_file.save("uint8", "code for uint8")
    first_index = (tmp_path / "kernel.nbi").read_bytes()
    assert cache_file.load("uint8") == "code for uint8"
    cache_file.flush()
    cache_file.save("uint16", "code for uint16")
    (tmp_path / "kernel.nbi").write_bytes(first_index)
    assert cache_file.load("uint8") is None


def test_compile_command_compiles_every_kernel():
    code = """
import importlib, pkgutil
import fastrater_kernels
from fastrater.cli.compilation import compile_kernels
from fastrater_kernels.cache import KernelCache
compile_kernels()
kernels = {
    value
    for module in pkgutil.walk_packages(fastrater_kernels.__path__, "fastrater_kernels.")
    for value in vars(importlib.import_module(module.name)).values()
    if isinstance(getattr(value, "_cache", None), KernelCache)
}
print(len(kernels) > 40, [kernel.__name__ for kernel in kernels if not kernel.signatures])
"""
    assert run_python(code).splitlines()[-1] == "True []"


def test_numba_functions_of_the_user_compile_after_a_kernel(kernels_copy):
    """Numba's implementation of `min` is first compiled into a deferred library, and then linked by user code."""
    code = """
import fastrater as fr, numba
fr.simulate()
print(numba.njit(lambda a, b: min(a, b) + max(a, b), error_model="numpy", _nrt=False)(3, 4))
"""
    assert run_python(code) == "7"


def test_concurrent_fits_run_on_workqueue_threading_layer():
    code = (
        SETUP_CODE
        + f"""
from concurrent.futures import ThreadPoolExecutor
import numba
def run_fit(_):
    fr.fit(ratings, draws=8, warmup=4).predict(ratings)
    return {MEASURE_CODE}
print(*set(ThreadPoolExecutor(4).map(run_fit, range(8))), numba.threading_layer())
"""
    )
    measure, layer = run_python(code, NUMBA_THREADING_LAYER="workqueue").split()
    assert (float(measure), layer) == (compute_expected_measure(), "workqueue")


def test_concurrent_fits_give_identical_draws():
    ratings = fr.simulate(persons=20)
    with ThreadPoolExecutor(3) as pool:
        draws = list(pool.map(lambda _: fr.fit(ratings, draws=20).draws("person"), range(3)))
    np.testing.assert_array_equal(draws[0], draws[2])


@pytest.mark.parametrize("start_method", sorted({"spawn", "fork"} & set(multiprocessing.get_all_start_methods())))
def test_fit_runs_in_process_pool(start_method, tmp_path):
    """Forked before any fit. A fit comes back with its draws."""
    program = tmp_path / "pool.py"
    program.write_text(f"""
import multiprocessing
import fastrater as fr
def run_fit(seed):
    return fr.fit(fr.simulate(persons=20), draws=20, seed=seed)
if __name__ == "__main__":
    with multiprocessing.get_context("{start_method}").Pool(2) as pool:
        fits = pool.map(run_fit, [0, 1])
    print((fits[1].draws("rater") == run_fit(1).draws("rater")).all())
""")
    assert run_python(program) == "True"
