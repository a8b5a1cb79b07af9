"""The `compile` command: fill the kernel cache ahead of time.

Numba compiles a kernel for the types of its arguments, so the reliable way to compile it is to call it. This module
runs each kind of work once, on small simulated ratings.
"""

import contextlib
import io
from typing import Any

import fastrater

_CHAIN_OPTIONS: dict[str, Any] = {"chains": 2, "warmup": 8, "draws": 8}
# One model per family. The standard family's kernels take the link and the terms as run-time values.
_METHODS_BY_MODEL = {
    "mfrm": ("mcmc", "em", "jmle"),
    "hrm": ("mcmc", "em"),
    "rasch-svd": ("mcmc", "em"),
    "svd": ("mcmc", "em"),
    "boltzmann": ("mcmc",),
    "knn": ("em",),
}
_ELEMENT_COUNTS = (20, 300, 70_000)  # need codes of 1, 2 and 4 bytes
_LARGE_ROW_COUNT = 300_000  # smaller inputs are encoded and sorted by NumPy, without kernels


def compile_kernels() -> None:
    """Compile every kernel now, so that no later run waits: for container images and cluster workers."""
    from fastrater_kernels.cache import get_cache_directory  # `--help` must not load Numba

    _run_models()
    _run_statistics()
    _build_stores()
    print(f"The kernels are compiled, and cached in {get_cache_directory()}")


def _run_models() -> None:
    """Fit, predict and score with each family and method."""
    for model, methods in _METHODS_BY_MODEL.items():
        ratings = fastrater.simulate("mfrm" if model in ("mfrm", "hrm") else "andrich", persons=60, items=8)
        for method in methods:
            fit = fastrater.fit(ratings, model, method=method, **(_CHAIN_OPTIONS if method == "mcmc" else {}))
            for name in fit.tables:
                fit.table(name)
            fit.predict(ratings)
            fit.score(ratings)


def _run_statistics() -> None:
    """Compute a report's statistics, and the criteria of a model comparison."""
    ratings = fastrater.simulate(persons=30)
    statistics = fastrater.fit(ratings, method="em", anchors={"item": {"1": 0.0}}).statistics
    statistics.agreement()
    statistics.categories()
    statistics.components()
    statistics.dependence()
    statistics.bias("rater", "item")
    with contextlib.redirect_stderr(io.StringIO()):  # suppresses the warnings that these short chains do not converge
        fastrater.compare(ratings, ["mfrm", "hrm"], chains=2, warmup=20, draws=100)


def _build_stores() -> None:
    """Encode, sort and count unsorted ratings with each width of person and item codes, and with text ids."""
    import numpy as np

    rng = np.random.default_rng(0)
    rows = np.arange(_LARGE_ROW_COUNT)
    for person_count in _ELEMENT_COUNTS:
        for item_count in _ELEMENT_COUNTS:
            ratings = fastrater.Ratings.from_arrays(
                person=rng.permutation(rows) % person_count,
                item=rng.permutation(rows) % item_count,
                score=rng.integers(3, size=len(rows)),
            )
            fastrater.describe(ratings)
    fastrater.Ratings.from_arrays(person=["a1", "b2"], item=["c3", "d4"], score=[0, 1])
