"""The histograms of one node of a forest tree.

A histogram is (n_bins, n_statistics) float64: the weight, then the weighted target or the weight of each class. The
Gini impurity of two classes is a variance, so they also have two statistics, with the second class as the target.
`totals` (n_statistics,) float64 has the same statistics for the node. Sums are always taken in row order.

`group` (FEATURES_PER_PASS, 5) uint32 describes the features of one pass over the rows: word, shift and mask, as in the
layout, then the start and end of the feature's histogram. `samples` defines `packed_bins` and `records`.
"""

from typing import NamedTuple

import numpy as np
from numba import uint64

from dask_ensembles.features.binned_rows import LAYOUT_MASK, LAYOUT_N_BINS, LAYOUT_SHIFT, LAYOUT_WORD
from dask_ensembles.forest.grower.random_splits import RandomSplitWorkspace
from dask_ensembles.numerics.intrinsics import add_to_pair, prefetch_address
from dask_ensembles.numerics.jit import compile_subroutine

HISTOGRAM_WEIGHT = 0
GROUP_OFFSET, GROUP_END = 3, 4  # the last columns of `group`
TILE_ROWS = 256
FEATURES_PER_PASS = 6  # their histograms fit in the L1 cache together


class ForestSplitConstraints(NamedTuple):
    """The split criterion and the stopping conditions of a forest tree."""

    max_features: int
    max_depth: int
    min_samples_split: int
    min_samples_leaf: int
    n_statistics: int
    entropy: bool
    min_leaf_weight: float = 0.0  # a fraction of the total weight until the sample is drawn, then absolute


class ForestWorkspace(NamedTuple):
    """The temporary arrays of a split search. Histograms start at multiples of 64, and are zero between uses."""

    offsets: np.ndarray  # (n_features,) int64 histogram starts if all are built at once, else empty
    group: np.ndarray
    sums: np.ndarray  # (n_bins, n_statistics) float64 histograms
    counts: np.ndarray  # (n_bins,) int64 row counts, filled only if min_samples_leaf > 1
    touched: np.ndarray  # (n_bins,) uint8 flags of the non-empty bins
    bins: np.ndarray  # (max_bins + 1,) uint32 non-empty bins of one feature; the last element takes surplus writes
    keys: np.ndarray  # (max_bins,) float64 sort keys of the categories
    left: np.ndarray  # (n_statistics,) float64 totals of the left child
    features: np.ndarray  # (n_features,) int64 permutation; the drawn features come first
    swaps: np.ndarray  # (n_features,) int64 swap indices that undo the permutation
    random_splits: RandomSplitWorkspace

    @classmethod
    def build_from_layout(
        cls, layout: np.ndarray, constraints: ForestSplitConstraints, centers: np.ndarray, all_features: bool = False
    ) -> ForestWorkspace:
        """Allocate histograms for one pass, or for every feature of `layout` if `all_features`."""
        sizes, features = -(-layout[:, LAYOUT_N_BINS] // 64) * 64, np.arange(len(layout))
        offsets, max_bins = np.cumsum(sizes) - sizes if all_features else sizes[:0], int(sizes.max())
        n_bins = int(sizes.sum() if all_features else np.sort(sizes)[-FEATURES_PER_PASS:].sum())
        histogram = np.zeros((n_bins, constraints.n_statistics)), np.zeros(n_bins, np.int64), np.zeros(n_bins, np.uint8)
        temporaries = np.empty(max_bins + 1, np.uint32), np.empty(max_bins), np.empty(constraints.n_statistics)
        group = np.zeros((FEATURES_PER_PASS, 5), np.uint32)
        return cls(
            offsets,
            group,
            *histogram,
            *temporaries,
            features,
            features.copy(),
            RandomSplitWorkspace.build_from_layout(layout, centers),
        )


@compile_subroutine
def add_totals(records: np.ndarray, totals: np.ndarray, first_target: float) -> bool:
    """Add `records` to `totals`, and return whether any target differs from `first_target`."""
    weight, weighted_target, is_impure = totals[HISTOGRAM_WEIGHT], totals[1], False
    for record in records:
        weight += record.weight
        is_impure |= record.target != first_target
        if totals.size == 2:
            weighted_target += record.weight * record.target
        else:
            totals[uint64(np.int64(record.target) + 1)] += record.weight
    totals[HISTOGRAM_WEIGHT] = weight
    if totals.size == 2:
        totals[1] = weighted_target
    return is_impure


@compile_subroutine
def add_feature_to_group(group: np.ndarray, member: int, feature_layout: np.ndarray, offset: int) -> None:
    """Describe a feature in `group[member]`, with its histogram starting at bin `offset`."""
    group[member, LAYOUT_WORD] = feature_layout[LAYOUT_WORD]
    group[member, LAYOUT_SHIFT] = feature_layout[LAYOUT_SHIFT]
    group[member, LAYOUT_MASK] = feature_layout[LAYOUT_MASK]
    group[member, GROUP_OFFSET], group[member, GROUP_END] = offset, offset + feature_layout[LAYOUT_N_BINS]


@compile_subroutine
def _get_bin(packed_bins: np.ndarray, row: int, group: np.ndarray, k: int) -> int:
    """Return the histogram index of `row` for feature `k` of `group`."""
    index: int = uint64(
        group[k, GROUP_OFFSET]
        + (packed_bins[row, group[k, LAYOUT_WORD]] >> group[k, LAYOUT_SHIFT] & group[k, LAYOUT_MASK])
    )
    return index


@compile_subroutine
def _get_group_bins(packed_bins: np.ndarray, row: int, group: np.ndarray) -> tuple[int, ...]:
    """Return all six histogram indices of `row` before any store: a load may wait for earlier store addresses."""
    first = (
        _get_bin(packed_bins, row, group, 0),
        _get_bin(packed_bins, row, group, 1),
        _get_bin(packed_bins, row, group, 2),
    )
    return (
        *first,
        _get_bin(packed_bins, row, group, 3),
        _get_bin(packed_bins, row, group, 4),
        _get_bin(packed_bins, row, group, 5),
    )


@compile_subroutine
def _load_four_words(packed_bins: np.ndarray, records: np.ndarray, i: int, word: int) -> tuple[int, ...]:
    """Return column `word` of `packed_bins` for `records[i : i + 4]`."""
    first = packed_bins[records[i].row, word], packed_bins[records[i + uint64(1)].row, word]
    return (*first, packed_bins[records[i + uint64(2)].row, word], packed_bins[records[i + uint64(3)].row, word])


@compile_subroutine
def _accumulate_large_node(
    packed_bins: np.ndarray, records: np.ndarray, n_members: int, workspace: ForestWorkspace
) -> None:
    """Add a multiple of eight `records` to histograms of two statistics, then flag the bins of positive weight."""
    group, sums = workspace.group, workspace.sums
    for start in range(0, records.size, TILE_ROWS):
        stop = min(start + TILE_ROWS, records.size)
        for k in range(n_members):
            word = uint64(group[k, LAYOUT_WORD])
            shift = group[k, LAYOUT_SHIFT]
            mask = group[k, LAYOUT_MASK]
            offset = group[k, GROUP_OFFSET]
            for octet in range(uint64(start // 8), uint64(stop // 8)):
                i = octet * uint64(8)
                for j in range(8 if k == n_members - 1 else 0):  # prefetch the next tile's scattered rows
                    row = records[min(i + uint64(TILE_ROWS + j), uint64(records.size - 1))].row
                    prefetch_address(
                        np.int64(packed_bins.ctypes.data) + row * packed_bins.strides[0] + packed_bins.strides[0] // 2
                    )
                words = _load_four_words(packed_bins, records, i, word) + _load_four_words(
                    packed_bins, records, i + uint64(4), word
                )
                for j in range(8):
                    record = records[i + uint64(j)]
                    weight = np.float64(record.weight)
                    add_to_pair(sums, uint64(offset + (words[j] >> shift & mask)), weight, weight * record.target)
    for k in range(n_members):
        for bin_index in range(uint64(group[k, GROUP_OFFSET]), uint64(group[k, GROUP_END])):
            workspace.touched[bin_index] = sums[bin_index, HISTOGRAM_WEIGHT] > 0


@compile_subroutine
def build_node_histograms(
    packed_bins: np.ndarray,
    records: np.ndarray,
    n_members: int,
    constraints: ForestSplitConstraints,
    workspace: ForestWorkspace,
) -> None:
    """Add `records` to the histograms of the first `n_members` features of `workspace.group`, in one pass."""
    group, sums, counts, touched = workspace.group, workspace.sums, workspace.counts, workspace.touched
    if constraints.n_statistics == 2:
        n_done = (
            records.size // 8 * 8
            if records.size * n_members > group[n_members - 1, GROUP_END] - group[0, GROUP_OFFSET]
            else 0
        )
        if n_done:
            _accumulate_large_node(packed_bins, records[:n_done], n_members, workspace)
        for i in range(uint64(n_done), uint64(records.size)):
            bins, weight = _get_group_bins(packed_bins, records[i].row, group), np.float64(records[i].weight)
            weighted_target = weight * records[i].target
            for k in range(FEATURES_PER_PASS):
                if k < n_members:
                    add_to_pair(sums, bins[k], weight, weighted_target)
                    touched[bins[k]] = 1
    else:
        for i in range(uint64(records.size)):
            bins, weight = _get_group_bins(packed_bins, records[i].row, group), np.float64(records[i].weight)
            statistic = uint64(np.int64(records[i].target) + 1)
            for k in range(FEATURES_PER_PASS):
                if k < n_members:
                    sums[bins[k], HISTOGRAM_WEIGHT] += weight
                    sums[bins[k], statistic] += weight
                    touched[bins[k]] = 1
    if constraints.min_samples_leaf > 1:
        for record in records:
            bins = _get_group_bins(packed_bins, record.row, group)
            for k in range(FEATURES_PER_PASS):
                if k < n_members:
                    counts[bins[k]] += 1
