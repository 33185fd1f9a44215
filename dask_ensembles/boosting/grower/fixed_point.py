"""Fixed-point gradients and hessians, whose sums do not depend on order.

Each tree has two scales: powers of two, chosen so that its totals just fit in int64. They are computed from
`exponent_counts` (n_trees, 2, 256) int64, the number of gradients and hessians with each float32 exponent, which is
itself an order-independent sum.
"""

import math

import numpy as np
from numba import uint64

from dask_ensembles.errors import DivergenceError
from dask_ensembles.numerics.jit import compile_kernel

# A worker counts rows in the low bits of the hessian, so that one 128-bit add updates all three statistics.
COUNT_BITS = 20
MAX_PACKED_ROWS = 2**COUNT_BITS - 1
_UPPER_BOUNDS = 2.0 ** (np.arange(256) - 126)  # of the float32 values with each exponent field


@compile_kernel
def _count_tree_exponents(derivatives: np.ndarray, rows: np.ndarray, counts: np.ndarray) -> None:
    """Add the exponents of `rows` to `counts` (2, 256). `derivatives` (n_rows,) uint64 holds float32 pairs."""
    copies = np.zeros((4, 2, 256), np.uint32)  # four copies, so that equal exponents do not wait on one counter
    for j in range(uint64(rows.size)):
        bits = derivatives[rows[j]]
        copies[j & uint64(3), 0, bits >> uint64(23) & uint64(255)] += 1
        copies[j & uint64(3), 1, bits >> uint64(55) & uint64(255)] += 1
    for copy in range(4):
        for statistic in range(2):
            for exponent in range(256):
                counts[statistic, exponent] += copies[copy, statistic, exponent]


def count_exponents(derivatives: np.ndarray, rows: np.ndarray, counts: np.ndarray) -> None:
    """Add the exponents of `rows` of `derivatives` (n_trees, n_rows, 2) float32 to `counts` (n_trees, 2, 256)."""
    for tree in range(len(derivatives)):
        _count_tree_exponents(derivatives[tree].view(np.uint64)[:, 0], rows, counts[tree])


@compile_kernel
def _choose_exponents(counts: np.ndarray, exponents: np.ndarray) -> None:
    """Write the base-2 logarithm of each scale to `exponents` (n_trees, 2) int32, from `counts` (n_trees, 2, 256)."""
    for tree in range(len(counts)):
        for statistic in range(2):
            total, packed, capacity = 0.0, 0.0, MAX_PACKED_ROWS
            for field in range(255, -1, -1):
                count = counts[tree, statistic, field]
                total, packed = (
                    total + count * _UPPER_BOUNDS[field],
                    packed + min(count, capacity) * _UPPER_BOUNDS[field],
                )
                capacity -= min(count, capacity)
            exponent = math.frexp(max(total, statistic * packed * 2.0**COUNT_BITS) / 2.0**62)[1]
            # Even exponents only: a scale that rarely changes can be predicted from the previous tree's.
            exponents[tree, statistic] = -exponent - (exponent & 1)


def choose_scales(exponent_counts: np.ndarray) -> np.ndarray:
    """Return the gradient and hessian scale of each tree, as (n_trees, 2) float64."""
    if np.count_nonzero(exponent_counts[:, :, -1]):
        raise DivergenceError(
            "the gradients overflowed; lower the learning rate, or scale the target or the weights down"
        )
    _choose_exponents(exponent_counts, exponents := np.empty((len(exponent_counts), 2), np.int32))
    return np.ldexp(1.0, exponents)
