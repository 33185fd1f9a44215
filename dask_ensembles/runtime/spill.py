"""Arrays that stay in memory up to a budget and are spilled to a scratch file beyond it.

A resident array is never evicted: a fit scans its data cyclically, so LRU eviction would always evict the array that
is needed next.
"""

import errno
import mmap
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import dask.config
import numpy as np
from dask.utils import format_bytes, parse_bytes

from dask_ensembles.numerics.buffers import ThreadLocalBuffers
from dask_ensembles.settings import get_memory_limit, get_setting

if TYPE_CHECKING:
    from distributed import Worker

INTERPRETER_BYTES = 400_000_000  # imports, compiled kernels and a file reader's buffers


class _MmapOptions(TypedDict, total=False):
    flags: int


_MMAP_OPTIONS: _MmapOptions = {"flags": mmap.MAP_SHARED | mmap.MAP_POPULATE} if hasattr(mmap, "MAP_POPULATE") else {}


def get_worker_memory_limit(worker: Worker) -> int:
    """Return the worker's `memory_limit`, capped by the limits of nested cgroups, which Dask does not read."""
    process_limit = get_memory_limit()
    return min(worker.memory_manager.memory_limit or process_limit, process_limit)


def compute_memory_budget(memory_limit: int) -> int:
    """Return the bytes that all fits together may keep resident in a process with `memory_limit` bytes."""
    if (configured_budget := get_setting("memory-budget")) is not None:
        return parse_bytes(configured_budget)
    usable_bytes = int(memory_limit * get_setting("memory-fraction"))
    return max(usable_bytes - INTERPRETER_BYTES, usable_bytes // 10)


def get_scratch_directory(worker_directory: str | None = None) -> Path:
    """Return the first that is set of `ensembles.scratch-directory`, `worker_directory` and the temporary directory."""
    directory = get_setting("scratch-directory") or worker_directory or dask.config.get("temporary-directory", None)
    return Path(os.path.expanduser(str(directory or tempfile.gettempdir())))


def describe_scratch_error(directory: Path, error: OSError) -> str:
    """Return the error message for a scratch directory that cannot be written."""
    return (
        f"the scratch directory {directory} is not usable ({error.strerror or error}); set ensembles.scratch-directory "
        "in Dask's configuration to a writable directory on a local disk"
    )


class ScratchFullError(OSError):
    """A lack of disk space or quota in the scratch directory."""


class MemoryTracker:
    """A thread-safe count of the resident bytes of all fits on one worker."""

    def __init__(self) -> None:
        self.used_bytes = 0
        self.reset_lock()

    def reset_lock(self) -> None:
        """Replace the lock, which another thread may have held during a fork."""
        self._lock = threading.RLock()  # reentrant: a finalizer may call release_bytes while it is held

    def try_reserve(self, n_bytes: int, limit: float) -> bool:
        """Add `n_bytes` unless the count would exceed `limit`, and return whether they were added."""
        with self._lock:
            if is_within_limit := self.used_bytes + n_bytes <= limit:
                self.used_bytes += n_bytes
            return is_within_limit

    def release_bytes(self, n_bytes: int) -> None:
        with self._lock:
            self.used_bytes -= n_bytes


class SpillAllocator:
    """Storage for arrays with a common lifetime: in memory up to `limit` tracked bytes, then in one scratch file.

    `expected_bytes`, the arrays' size over all workers, is used only in error messages.
    """

    def __init__(self, memory_tracker: MemoryTracker, limit: float, directory: Path, expected_bytes: int = 0) -> None:
        self.buffers = ThreadLocalBuffers()
        self._memory_tracker, self._limit, self._directory = memory_tracker, limit, directory
        self._expected_bytes, self._spilled_bytes = expected_bytes, 0
        self._file: _ScratchFile | None = None

    @property
    def has_spilled(self) -> bool:
        return self._file is not None

    def store_array(self, array: np.ndarray) -> SpillableArray:
        """Return a handle to `array`, which is spilled if it does not fit within the limit."""
        if array.nbytes == 0 or self._memory_tracker.try_reserve(array.nbytes, self._limit):
            resident = SpillableArray(array)
            weakref.finalize(resident, self._memory_tracker.release_bytes, array.nbytes)
            return resident
        self._spilled_bytes += array.nbytes
        try:
            # A forked child that appended to an inherited file would overwrite its parent's arrays.
            if self._file is None or self._file.pid != os.getpid():
                self._file = _ScratchFile(self._directory)
            return _SpilledArray(self._file, array)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise OSError(describe_scratch_error(self._directory, error)) from error
            raise ScratchFullError(self._describe_full_disk()) from None

    def _describe_full_disk(self) -> str:
        required = f"more than {format_bytes(self._spilled_bytes)} there"
        if self._expected_bytes:
            required += f", and up to {format_bytes(self._expected_bytes)} over all workers"
        existing_directory = next(path for path in (self._directory, *self._directory.parents) if path.exists())
        free_bytes = shutil.disk_usage(existing_directory).free
        return (
            f"the scratch directory {self._directory} is full ({format_bytes(free_bytes)} free); this fit needs "
            f"{required}. Free some space, add workers, or set ensembles.scratch-directory in Dask's configuration"
        )


class SpillableArray:
    """A handle to an array. This base class keeps it in memory, and any handle unpickles as this class."""

    def __init__(self, array: np.ndarray) -> None:
        self._array, self.size = array, array.size

    def load_array(self) -> np.ndarray:
        """Return the array without copying it; writes to it persist."""
        return self._array

    def prefetch_arrays(self) -> None:
        """Start reading the array into the page cache, if it is spilled."""

    def __reduce__(self) -> tuple[type, tuple[np.ndarray]]:
        return SpillableArray, (np.asarray(self.load_array()),)


class _SpilledArray(SpillableArray):
    """An array in a scratch file, mapped only while referenced: Dask's nanny counts mapped pages as worker memory."""

    def __init__(self, file: _ScratchFile, array: np.ndarray) -> None:
        self._file, self._offset = file, file.append_array(array)
        self._shape, self._dtype, self._n_bytes, self.size = array.shape, array.dtype, array.nbytes, array.size
        self._mapping_ref: Callable[[], mmap.mmap | None] = lambda: None

    def load_array(self) -> np.ndarray:
        if (mapping := self._mapping_ref()) is None:
            mapping = mmap.mmap(self._file.descriptor, self._n_bytes, offset=self._offset, **_MMAP_OPTIONS)
            self._mapping_ref = weakref.ref(mapping)
        return np.frombuffer(mapping, self._dtype).reshape(self._shape)

    def prefetch_arrays(self) -> None:
        if hasattr(mmap, "MADV_WILLNEED"):
            with mmap.mmap(self._file.descriptor, self._n_bytes, offset=self._offset) as mapping:
                mapping.madvise(mmap.MADV_WILLNEED)


class _ScratchFile:
    """An unlinked, append-only file, so that its space is freed with its last array or when the process dies."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=directory, prefix="dask-ensembles-", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.descriptor, self.pid = self._file.fileno(), os.getpid()
        self._end_offset, self._lock = 0, threading.Lock()

    def append_array(self, array: np.ndarray) -> int:
        """Write `array` and return its offset, which is aligned for `mmap`."""
        unwritten = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        with self._lock:
            offset = self._end_offset
            self._end_offset += array.nbytes + -array.nbytes % mmap.ALLOCATIONGRANULARITY
            self._file.seek(offset)
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        return offset
