"""In-place sorting inside kernels. `items` (n,) is permuted together with its sort `keys` (n,)."""

import numpy as np
from numba import uint64

from dask_ensembles.numerics.jit import compile_subroutine


@compile_subroutine
def sort_by_key(items: np.ndarray, keys: np.ndarray, start: int, stop: int) -> None:
    """Sort the range `start:stop` by ascending key. This Shell sort, unlike numba's sort, allocates nothing."""
    gap = 1
    while gap < (stop - start) // 3:
        gap = 3 * gap + 1
    while gap:
        for i in range(start + gap, stop):
            item, key, j = items[i], keys[i], i
            while j - gap >= start and keys[j - gap] > key:
                items[j], keys[j] = items[j - gap], keys[j - gap]
                j -= gap
            items[j], keys[j] = item, key
        gap //= 3


@compile_subroutine
def sort_extremes(items: np.ndarray, keys: np.ndarray, size: int, count: int) -> None:
    """Partially sort the first `size` items: the `count` smallest and `count` largest keys reach their sorted index."""
    for sign, origin, length in ((1, 0, size), (-1, size - 1, size - count)):
        limit = np.inf
        for i in range(1, length):
            j = origin + sign * i
            key = keys[uint64(j)]
            if sign * key >= limit:
                continue
            item, last = items[j], origin + sign * min(i, count - 1)
            items[j], keys[j], j = items[last], keys[last], last
            while j != origin and sign * keys[uint64(j - sign)] > sign * key:
                items[uint64(j)], keys[uint64(j)] = items[uint64(j - sign)], keys[uint64(j - sign)]
                j -= sign
            items[j], keys[j] = item, key
            limit = sign * keys[last] if i >= count - 1 else limit
