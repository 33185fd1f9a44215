"""The grower's histogram cache, which stores prefix sums over all bins of a node.

`histograms` is (n_slots, n_statistics, n_bins + 1) int64, and `prefix_sums` is one slot of it. The sums may overflow,
but their differences are exact. The left child of a threshold is one such difference, so the search vectorizes.
`n_statistics` is 2 (packed) if the fit has at most MAX_PACKED_ROWS rows, else 3.
"""

from typing import NamedTuple

import numpy as np
from numba import uint64

from dask_ensembles.boosting.grower.fixed_point import COUNT_BITS, MAX_PACKED_ROWS
from dask_ensembles.boosting.grower.histogram import COUNT, GRADIENT, HESSIAN, PartialHistograms
from dask_ensembles.boosting.grower.nodes import NO_INDEX, SplitConstraints, compute_node_score
from dask_ensembles.features.binned_rows import DENSE
from dask_ensembles.numerics.intrinsics import view_array_at_address
from dask_ensembles.numerics.jit import compile_kernel, compile_subroutine

TILE_BINS = 256


class HistogramBatch(NamedTuple):
    """The workers' partial histograms of a batch of nodes, in a form that kernels accept."""

    jobs: np.ndarray  # (n_jobs, 2) int64: the node built, and the sibling to derive by subtraction or NO_INDEX
    partials: np.ndarray  # (n_partials, 2) int64: the address and size of each term of the sum
    n_statistics: int
    total_start: int  # see `HistogramLayout.total_range`
    total_stop: int

    @classmethod
    def build_from_partials(
        cls, jobs: np.ndarray, partials: PartialHistograms, total_range: tuple[int, int]
    ) -> HistogramBatch:
        """Refer to `partials` by address. The caller must keep them alive."""
        descriptors = np.array([(partial.ctypes.data, partial.size) for partial in partials], np.int64)
        return cls(jobs, descriptors, partials[0].shape[2], *total_range)


@compile_subroutine
def get_unpack_parameters(n_statistics: int) -> tuple[int, int]:
    """Return the shift that extracts the hessian from statistic 1, and the mask for the count in the last one."""
    return (COUNT_BITS, MAX_PACKED_ROWS) if n_statistics == 2 else (0, -1)


@compile_subroutine
def sum_bin_range(prefix_sums: np.ndarray, start: int, stop: int) -> tuple[int, int, int]:
    """Return the gradient, hessian and count summed over the bins `start:stop`."""
    (shift, mask), first, last = get_unpack_parameters(len(prefix_sums)), uint64(start), uint64(stop)
    g, h, c = prefix_sums[GRADIENT], prefix_sums[HESSIAN], prefix_sums[len(prefix_sums) - 1]
    return g[last] - g[first], (h[last] - h[first]) >> shift, (c[last] - c[first]) & mask


@compile_subroutine
def _scan_partials(batch: HistogramBatch, job: int, tile: np.ndarray, prefix_sums: np.ndarray) -> None:
    """Sum the partial histograms of `job` and write their `prefix_sums`. `tile` is (3 * TILE_BINS,) int64."""
    n_bins, n_statistics, last = prefix_sums.shape[1] - 1, batch.n_statistics, len(prefix_sums) - 1
    gradient = hessian = count = prefix_sums[GRADIENT, 0] = prefix_sums[HESSIAN, 0] = prefix_sums[last, 0] = 0
    for first in range(0, n_bins, TILE_BINS):
        size, start = min(TILE_BINS, n_bins - first), (job * n_bins + first) * n_statistics
        bins = view_array_at_address(batch.partials[0], np.int64)[start:]
        for part in range(1, len(batch.partials)):
            addend = view_array_at_address(batch.partials[part], np.int64)[start:]
            for i in range(uint64(size * n_statistics)):
                tile[i] = bins[i] + addend[i]
            bins = tile
        gradients = prefix_sums[GRADIENT, first + 1 :]
        hessians = prefix_sums[HESSIAN, first + 1 :]
        counts = prefix_sums[last, first + 1 :]
        for i in range(uint64(size if len(prefix_sums) == 2 else 0)):
            gradient, hessian = gradient + bins[uint64(2) * i], hessian + bins[uint64(2) * i + uint64(1)]
            gradients[i], hessians[i] = gradient, hessian
        shift, mask = get_unpack_parameters(n_statistics)
        for i in range(uint64(size if len(prefix_sums) == 3 else 0)):
            offset = uint64(n_statistics) * i
            gradient, hessian = gradient + bins[offset], hessian + (bins[offset + uint64(1)] >> shift)
            count += bins[offset + uint64(n_statistics - 1)] & mask
            gradients[i], hessians[i], counts[i] = gradient, hessian, count


@compile_subroutine
def store_histogram(
    batch: HistogramBatch,
    job: int,
    histograms: np.ndarray,
    nodes: np.ndarray,
    constraints: SplitConstraints,
    tile: np.ndarray,
) -> None:
    """Store the histogram of `job` in its node's slot, and subtract it from the parent's in the sibling's slot.

    For a root, also set the node's sums and leaf value.
    """
    node, sibling = nodes[batch.jobs[job, 0]], batch.jobs[job, 1]
    prefix_sums = histograms[node.slot]
    _scan_partials(batch, job, tile, prefix_sums)
    for statistic in range(len(prefix_sums) if sibling != NO_INDEX else 0):
        built, derived = prefix_sums[statistic], histograms[nodes[sibling].slot, statistic]
        for i in range(uint64(built.size)):
            derived[i] -= built[i]
    if node.parent == NO_INDEX:
        node.sums[GRADIENT], node.sums[HESSIAN], node.sums[COUNT] = sum_bin_range(
            prefix_sums, batch.total_start, batch.total_stop
        )
        node.step = compute_node_score(node, constraints)[0]


@compile_kernel
def store_histograms(
    batch: HistogramBatch,
    first: int,
    stop: int,
    histograms: np.ndarray,
    nodes: np.ndarray,
    constraints: SplitConstraints,
) -> None:
    """Store the histograms of `batch.jobs[first:stop]`."""
    tile = np.empty(3 * TILE_BINS, np.int64)
    for job in range(first, stop):
        store_histogram(batch, job, histograms, nodes, constraints, tile)


@compile_subroutine
def read_feature_bins(histograms: np.ndarray, node: np.record, start: int, default_bin: int, out: np.ndarray) -> None:
    """Write one feature's histogram, which begins at bin `start`, to `out` (n_feature_bins, 3) int64."""
    prefix_sums = histograms[node.slot]
    shift, mask = get_unpack_parameters(len(prefix_sums))
    g, h, c = (prefix_sums[GRADIENT, start:], prefix_sums[HESSIAN, start:], prefix_sums[-1, start:])
    for i in range(len(out)):
        out[i, GRADIENT], out[i, HESSIAN] = g[i + 1] - g[i], (h[i + 1] - h[i]) >> shift
        out[i, COUNT] = (c[i + 1] - c[i]) & mask
    if default_bin != DENSE:
        stored = sum_bin_range(prefix_sums, start, start + len(out))
        for statistic in range(3):
            out[default_bin, statistic] += node.sums[statistic] - stored[statistic]
