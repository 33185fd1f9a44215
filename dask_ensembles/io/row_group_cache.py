"""Random access to large Parquet row groups, which Arrow can only decode from the start.

Dask runs the partitions of a lazy result in any order. Each process therefore decodes such a row group once, into an
anonymous scratch file from which every partition reads its rows.
"""

import bisect
import itertools
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from dask_ensembles.io.ipc import deserialize_batch, serialize_table
from dask_ensembles.runtime.spill import describe_scratch_error, get_scratch_directory

IDLE_TIMEOUT_SECONDS = 30  # after which an unused cache releases its reader and its scratch file
MAX_CACHED_ROW_GROUPS = 4


type BatchSource = Callable[[], Iterator[pa.RecordBatch]]


class _RowGroupCache:
    """The batches of one row group, appended to a scratch file as they are first decoded."""

    def __init__(self, open_batches: BatchSource, directory: Path) -> None:
        self._open_batches = open_batches
        self._batches: Iterator[pa.RecordBatch] | None = None
        self._row_offsets, self._byte_offsets = [0], [0]
        self._lock = threading.Lock()
        directory.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def read_batch(self, row: int) -> pa.RecordBatch:
        """Return the rows from `row` to the end of the batch that contains it."""
        with self._lock:
            while self._row_offsets[-1] <= row:
                self._append_batch()
            index = bisect.bisect_right(self._row_offsets, row) - 1
            self._file.seek(self._byte_offsets[index])
            serialized = self._file.read(self._byte_offsets[index + 1] - self._byte_offsets[index])
        return deserialize_batch(serialized)[row - self._row_offsets[index] :]

    def _append_batch(self) -> None:
        # The reader is retained only on success, so a retry after an error opens a new one.
        batches = self._batches or itertools.islice(self._open_batches(), len(self._row_offsets) - 1, None)
        self._batches = None
        batch = next(batches)
        serialized = serialize_table(batch, "lz4")
        self._file.seek(self._byte_offsets[-1])
        self._byte_offsets.append(self._byte_offsets[-1] + self._file.write(serialized.data))
        self._row_offsets.append(self._row_offsets[-1] + len(batch))
        self._batches = batches


class _CacheRegistry:
    """The recently used caches. One that is evicted stays open until its last reader finishes."""

    def __init__(self) -> None:
        self.reset_state()

    def reset_state(self) -> None:
        """Discard all caches and the lock."""
        self._lock = threading.Lock()
        self._entries: dict[Hashable, tuple[_RowGroupCache, threading.Timer]] = {}

    def acquire_cache(self, key: Hashable, open_batches: BatchSource, directory: Path) -> _RowGroupCache:
        """Return the cache of `key`, creating it if necessary, and restart its idle timeout."""
        with self._lock:
            cache = self._pop_cache(key) or _RowGroupCache(open_batches, directory)
            timer = threading.Timer(IDLE_TIMEOUT_SECONDS, self._evict_cache, [key])
            timer.daemon = True
            self._entries[key] = cache, timer
            timer.start()
            for oldest in list(self._entries)[:-MAX_CACHED_ROW_GROUPS]:
                self._pop_cache(oldest)
            return cache

    def _evict_cache(self, key: Hashable) -> None:
        with self._lock:
            self._pop_cache(key)

    def _pop_cache(self, key: Hashable) -> _RowGroupCache | None:
        if key not in self._entries:
            return None
        cache, timer = self._entries.pop(key)
        timer.cancel()
        return cache


_registry = _CacheRegistry()
if hasattr(os, "register_at_fork"):  # a child would share the parent's file positions and locks
    os.register_at_fork(after_in_child=_registry.reset_state)


def read_cached_rows(key: Hashable, open_batches: BatchSource, start: int, stop: int) -> Iterator[pa.RecordBatch]:
    """Yield rows `start` to `stop` of the row group that `key` identifies and `open_batches` decodes."""
    directory = _get_scratch_directory()
    try:
        cache = _registry.acquire_cache(key, open_batches, directory)
        while start < stop:
            batch = cache.read_batch(start)[: stop - start]
            start += len(batch)
            yield batch
    except OSError as error:  # `open_batches` reports its own failures as InputError
        raise OSError(describe_scratch_error(directory, error)) from error


def _get_scratch_directory() -> Path:
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):  # not in a worker's task
            return get_scratch_directory(distributed.get_worker().local_directory)
    return get_scratch_directory()
