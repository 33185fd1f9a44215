"""Allocation and reuse of temporary arrays."""

import math
import threading
import weakref

import numpy as np
import numpy.typing as npt
import pyarrow as pa

CACHE_LINE_BYTES, MAX_UNPOOLED_BYTES = 64, 2**16


def allocate_pooled(shape: tuple[int, ...], dtype: npt.DTypeLike) -> np.ndarray:
    """Allocate an uninitialized array, from Arrow's memory pool if it is large.

    Dask's nanny makes malloc return large arrays to the system, so that each new one would page-fault.
    """
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    return (
        np.ndarray(shape, dtype, pa.allocate_buffer(n_bytes))
        if n_bytes > MAX_UNPOOLED_BYTES
        else np.empty(shape, dtype)
    )


def allocate_pooled_zeros(shape: tuple[int, ...], dtype: npt.DTypeLike) -> np.ndarray:
    """Allocate a zero-filled array, from Arrow's memory pool if it is large."""
    array = allocate_pooled(shape, dtype)
    array.fill(0)
    return array


def allocate_aligned(size: int, dtype: npt.DTypeLike) -> np.ndarray:
    """Allocate an uninitialized 1-D array that starts on a cache line."""
    padded = np.empty(size + CACHE_LINE_BYTES, dtype)
    return padded[-padded.ctypes.data % CACHE_LINE_BYTES // padded.itemsize :][:size]


def grow_buffer(buffer: np.ndarray, min_length: int, growth_factor: float = 2.0) -> np.ndarray:
    """Return `buffer` if it has `min_length` rows, else a zero-padded copy with `growth_factor` times that many."""
    if len(buffer) >= min_length:
        return buffer
    grown = np.zeros((int(growth_factor * min_length), *buffer.shape[1:]), buffer.dtype)
    grown[: len(buffer)] = buffer
    return grown


class ThreadLocalBuffers(threading.local):
    """Named, reusable arrays of each thread.

    Even a pool returns large arrays to the system, and a page fault costs more than filling the page.
    """

    def get_array(self, name: str, size: int, dtype: npt.DTypeLike) -> np.ndarray:
        """Return an uninitialized 1-D array, which is valid until the calling thread requests `name` again."""
        if (array := vars(self).get(name)) is None or array.size < size:
            array = vars(self)[name] = allocate_aligned(size, dtype)
        return array[:size]


class BufferPool:
    """Byte buffers for one thread. A buffer is reused once no view of it is alive."""

    def __init__(self) -> None:
        self._buffers: list[tuple[np.ndarray, weakref.ref[np.ndarray]]] = []

    def acquire_buffer(self, n_bytes: int) -> memoryview:
        """Return an uninitialized, writable buffer of `n_bytes` bytes."""
        if n_bytes <= MAX_UNPOOLED_BYTES:
            return np.empty(n_bytes, np.uint8).data
        index = next((i for i, (_, view_ref) in enumerate(self._buffers) if view_ref() is None), None)
        if index is None or len(buffer := self._buffers.pop(index)[0]) < n_bytes:
            buffer = allocate_aligned(n_bytes, np.uint8)
        self._buffers.append((buffer, weakref.ref(view := buffer[:n_bytes])))
        return view.data


def release_pooled_memory() -> None:
    """Return the unused memory of Arrow's pool to the operating system."""
    pa.default_memory_pool().release_unused()
