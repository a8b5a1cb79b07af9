"""The decorators that compile kernels, and every compile option."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba

from fastrater_kernels.cache import KernelCache, compute_source_hash
from fastrater_kernels.compiler import InlinedDispatcher, KernelCompiler

# Without reference counting (`_nrt`) nothing can allocate, but threads share arrays without contention.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
_HELPER_OPTIONS = _OPTIONS | {"no_cpython_wrapper": True}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a serial entry point that Python calls, cached on disk. It writes into the caller's arrays."""
    return _compile_cached(function, _OPTIONS)


def parallel_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a cached entry point with one `prange` loop over serial helpers."""
    return _compile_cached(function, _OPTIONS | {"parallel": True})


def helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only other compiled code calls."""
    return _compile(function, _HELPER_OPTIONS)


def parallel_helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a helper with one `prange` loop."""
    return _compile(function, _HELPER_OPTIONS | {"parallel": True})


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a helper for inner loops, which LLVM inlines into each caller."""
    options = _HELPER_OPTIONS | {"nopython": True, "forceinline": True}
    return cast(Function, InlinedDispatcher(function, targetoptions=options, pipeline_class=KernelCompiler))


def reduction_helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a helper whose sums may be reassociated, so that they vectorise."""
    return _compile(function, _HELPER_OPTIONS | {"fastmath": {"reassoc", "contract"}})


def _compile[Function: Callable[..., Any]](function: Function, options: dict[str, Any]) -> Function:
    return cast(Function, numba.njit(function, pipeline_class=KernelCompiler, **options))


def _compile_cached[Function: Callable[..., Any]](function: Function, options: dict[str, Any]) -> Function:
    # Numba detects edits only to a kernel's defining file, so the cache key includes the hash of its imports.
    function.__qualname__ += "_" + compute_source_hash(Path(function.__code__.co_filename))
    dispatcher: Any = _compile(function, options)
    dispatcher._cache = KernelCache(function)
    return cast(Function, dispatcher)
