"""The on-disk cache of compiled kernels, in the user's cache directory.

Nothing is written beside the source: files left in `site-packages` would outlive an uninstall and shadow a later
editable install.
"""

import contextlib
import functools
import hashlib
import pickle
import re
from pathlib import Path
from typing import Any

import numba
import platformdirs
from numba.core.caching import CompileResultCacheImpl, FunctionCache, IndexDataCacheFile, UserProvidedCacheLocator
from numba.core.runtime import rtsys

_PACKAGE_DIRECTORY = Path(__file__).parent
_TRUNCATION_ERRORS = (EOFError, pickle.UnpicklingError)  # such a file is a cache miss, and is overwritten
_IMPORT_PATTERN = re.compile(r"^from fastrater_kernels\.([\w.]+) import", re.MULTILINE)


def get_cache_directory() -> Path:
    """Return `fastrater` inside NUMBA_CACHE_DIR if that is set, and else inside the user's cache directory."""
    return Path(numba.config.CACHE_DIR or platformdirs.user_cache_dir()) / "fastrater"


@functools.cache
def compute_source_hash(path: Path) -> str:
    """Return a hash of the kernel module at `path` and of every kernel module that it imports, recursively."""
    source = path.read_text(encoding="utf-8")
    parts = [source]
    for module_name in _IMPORT_PATTERN.findall(source):
        stem = _PACKAGE_DIRECTORY / module_name.replace(".", "/")
        parts.append(compute_source_hash(stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")))
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:10]


class _CacheLocator(UserProvidedCacheLocator):
    """Independent of the installation path, so that environments with the same source share compiled kernels."""

    def get_cache_path(self) -> str:
        return str(get_cache_directory() / f"numba-{numba.__version__}")

    @classmethod
    def from_function(cls, function: Any, source_path: str) -> _CacheLocator:
        return cls(function, source_path)


class _CacheImplementation(CompileResultCacheImpl):
    _locator_classes = (_CacheLocator,)


class VerifiedCacheFile(IndexDataCacheFile):
    """Stores each key with its data. Two processes that save at once can leave the index naming the wrong file."""

    def save(self, key: Any, data: Any) -> None:
        super().save(key, (key, data))

    def load(self, key: Any) -> Any:
        try:
            stored_key, data = super().load(key) or (None, None)
        except _TRUNCATION_ERRORS:
            return None
        return data if stored_key == key else None

    def _load_index(self) -> dict[Any, str]:
        try:
            return super()._load_index()
        except _TRUNCATION_ERRORS:
            return {}


class KernelCache(FunctionCache):
    """Numba's function cache. If the directory cannot be read or written, each process compiles for itself."""

    _impl_class = _CacheImplementation

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        source_stamp = self._impl.locator.get_source_stamp()
        self._cache_file = VerifiedCacheFile(self.cache_path, self._impl.filename_base, source_stamp)

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Load a compiled kernel, or return None. Unlike the base class, skip initialising the compiler (0.3 s)."""
        rtsys.initialize(context)
        try:
            result = self._load_overload(signature, context)
        except OSError:
            return None
        if result is not None:  # Numba omits this, and a caller compiled later would not start the thread pool
            result.library._reload_init.update(result.reload_init)
        return result

    def save_overload(self, signature: Any, result: Any) -> None:
        """Store a compiled kernel if the cache directory is writable."""
        with contextlib.suppress(OSError):
            self._save_overload(signature, result)
