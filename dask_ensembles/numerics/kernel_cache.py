"""The on-disk cache of compiled kernels.

numba's own cache misses a change to a callee in another file and is not safe for concurrent writers. This one has a
directory for each version of a module and its imports, and an atomically written entry for each signature.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Self

import numba
import platformdirs
from numba.core import caching

from dask_ensembles.build import compute_module_digest


def get_cache_directory() -> Path:
    """Return the root of the cache. Kernels with bounds checks are stored apart from those without."""
    root = Path(os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir("dask-ensembles"))
    return root / ("checked" if os.environ.get("NUMBA_BOUNDSCHECK") else "unchecked")


class _DigestLocator(caching._CacheLocator):
    """Locate a kernel by the digest of its source, so that the installation path does not matter."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._digest = compute_module_digest(Path(function.__code__.co_filename))
        self._line_number = function.__code__.co_firstlineno

    @classmethod
    def from_function(cls, py_func: Callable[..., object], py_file: str) -> Self:
        return cls(py_func)

    def get_cache_path(self) -> str:
        return str(get_cache_directory() / self._digest)

    def get_source_stamp(self) -> str:
        return self._digest

    def get_disambiguator(self) -> str:
        return str(self._line_number)


class _DigestCacheImpl(caching.CompileResultCacheImpl):
    _locator_classes = (_DigestLocator,)


class _SignatureFiles(caching.IndexDataCacheFile):
    """Keep one index file per signature: writers that share an index can pair a signature with another's code."""

    def _open_entry(self, key: object) -> caching.IndexDataCacheFile:
        suffix = hashlib.sha256(repr((key, numba.__version__)).encode()).hexdigest()[:16]
        return caching.IndexDataCacheFile(
            self._cache_path, f"{Path(self._index_name).stem}-{suffix}", self._source_stamp
        )

    def load(self, key: object) -> object:
        return self._open_entry(key).load(key)

    def save(self, key: object, data: object) -> None:
        self._open_entry(key).save(key, data)


class KernelCache(caching.FunctionCache):
    """The cache of one kernel. A directory that cannot be read or written only costs a compilation."""

    _impl_class = _DigestCacheImpl

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _SignatureFiles(self.cache_path, self._impl.filename_base, stamp)

    def _guard_against_spurious_io_errors(self) -> contextlib.suppress:
        return contextlib.suppress(OSError)
