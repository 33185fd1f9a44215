"""The split search for one node of a forest tree.

`sums` (n_bins, n_statistics) float64 and `counts` (n_bins,) int64 are one feature's histogram. `bins` (n,) uint32
lists its non-empty bins in split order. A split sends the first `size` of them left, and `low` and `high` are the
inclusive bounds on `size`. The module `histogram` defines `totals` and the workspace.
"""

import math

import numpy as np
from numba import uint64

from dask_ensembles.features.binned_rows import LAYOUT_N_BINS, LAYOUT_UNORDERED, MISSING_BIN
from dask_ensembles.forest.grower.histogram import (
    FEATURES_PER_PASS,
    GROUP_OFFSET,
    HISTOGRAM_WEIGHT,
    ForestSplitConstraints,
    ForestWorkspace,
    add_feature_to_group,
    build_node_histograms,
)
from dask_ensembles.forest.grower.random_splits import (
    MAX_ROWS_WITHOUT_HISTOGRAM,
    NEEDS_HISTOGRAMS,
    draw_bin_threshold,
    draw_feature,
    find_random_split,
    restore_feature_order,
    shuffle_categories,
)
from dask_ensembles.model.trees import encode_threshold_rule, write_category_bitset
from dask_ensembles.numerics.intrinsics import count_trailing_zeros, extract_flag_mask
from dask_ensembles.numerics.jit import compile_subroutine
from dask_ensembles.numerics.sorting import sort_by_key


@compile_subroutine
def _list_nonempty_bins(touched: np.ndarray, n_bins: int, bins: np.ndarray) -> int:
    """Write the indices of the set uint8 flags `touched` to `bins`, clear the flags, and return their count.

    A small node has few non-empty bins, and the rest of its search visits only those.
    """
    count = uint64(0)
    for group in range(uint64((n_bins + 63) // 64)):
        bits = extract_flag_mask(touched, group)
        while True:
            for _ in range(4):  # surplus writes cost less than a mispredicted loop exit
                bins[count] = group * uint64(64) + count_trailing_zeros(bits)
                count, bits = count + uint64(bits != 0), bits & (bits - uint64(1))
            if not bits:
                break
    return np.int64(count)  # type: ignore[return-value]


@compile_subroutine
def _limit_sizes_by_count(
    counts: np.ndarray, bins: np.ndarray, n_candidates: int, n_rows: int, min_rows: int
) -> tuple[int, int]:
    """Return the range of sizes that leave at least `min_rows` rows on each side."""
    if min_rows == 1:
        return 1, n_candidates
    low, high, left_rows = n_candidates + 1, 0, 0
    for size in range(1, n_candidates + 1):
        left_rows += counts[bins[size - 1]]
        if min(left_rows, n_rows - left_rows) >= min_rows:
            low, high = min(low, size), size
    return low, high


@compile_subroutine
def _limit_sizes_by_weight(
    sums: np.ndarray, bins: np.ndarray, low: int, high: int, weight: float, min_weight: float
) -> tuple[int, int]:
    """Narrow the range of sizes to those that leave at least `min_weight` on each side."""
    left_weight = 0.0
    for size in range(1, high + 1):
        left_weight += sums[bins[size - 1], HISTOGRAM_WEIGHT]
        if weight - left_weight < min_weight:
            return low, size - 1
        if left_weight < min_weight:
            low = max(low, size + 1)
    return low, high


@compile_subroutine
def _scan_variance(
    sums: np.ndarray, bins: np.ndarray, low: int, high: int, totals: np.ndarray, best_gain: float
) -> tuple[float, int]:
    """Return the largest decrease in weighted variance above `best_gain` and its size, which is 0 if there is none."""
    weight, mean = totals[HISTOGRAM_WEIGHT], totals[1] / totals[HISTOGRAM_WEIGHT]
    left_weight = left_sum = 0.0
    best_gain, best_size = best_gain / weight, 0
    for size in range(1, high + 1):
        bin_index = bins[uint64(size - 1)]
        left_weight, left_sum = left_weight + sums[bin_index, HISTOGRAM_WEIGHT], left_sum + sums[bin_index, 1]
        deviation, weight_product = left_sum - left_weight * mean, left_weight * (weight - left_weight)
        gain = (
            deviation * deviation / (weight_product if (weight_product > 0) & (size >= low) else np.nan)
        )  # NaN is never the best
        best_size = size if gain > best_gain else best_size
        best_gain = gain if gain > best_gain else best_gain
    return best_gain * weight, best_size


@compile_subroutine
def _compute_xlogx(x: float) -> float:
    return x * math.log(x) if x > 0 else 0.0


@compile_subroutine
def _scan_classes(
    sums: np.ndarray,
    bins: np.ndarray,
    low: int,
    high: int,
    totals: np.ndarray,
    best_gain: float,
    entropy: bool,
    left: np.ndarray,
) -> tuple[float, int]:
    """Return the largest decrease in Gini impurity or entropy above `best_gain` and its size, or size 0.

    `left` (n_statistics,) float64 is a workspace.
    """
    weight, best_size, parent_entropy = totals[HISTOGRAM_WEIGHT], 0, 0.0
    for statistic in range(totals.size):
        left[statistic] = 0
        if entropy:
            parent_entropy += _compute_xlogx(totals[statistic]) * (-1 if statistic else 1)
    for size in range(1, high + 1):
        bin_index = bins[size - 1]
        left[HISTOGRAM_WEIGHT] += sums[bin_index, HISTOGRAM_WEIGHT]
        left_fraction, right_weight, gain = left[HISTOGRAM_WEIGHT] / weight, weight - left[HISTOGRAM_WEIGHT], 0.0
        for statistic in range(1, totals.size):
            left[statistic] += sums[bin_index, statistic]
            if entropy:
                gain += _compute_xlogx(left[statistic]) + _compute_xlogx(totals[statistic] - left[statistic])
            else:
                gain += (left[statistic] - left_fraction * totals[statistic]) ** 2
        if entropy:
            gain = max(
                gain + parent_entropy - _compute_xlogx(left[HISTOGRAM_WEIGHT]) - _compute_xlogx(right_weight), 0.0
            )
        else:
            gain /= left_fraction * right_weight
        if gain > best_gain and right_weight > 0 and size >= low:
            best_gain, best_size = gain, size
    return best_gain, best_size


@compile_subroutine
def _sort_categories(sums: np.ndarray, bins: np.ndarray, totals: np.ndarray, keys: np.ndarray) -> None:
    """Sort `bins` by mean target, or by their fraction of the node's majority class."""
    majority = 1
    for statistic in range(2, totals.size):
        majority = statistic if totals[statistic] > totals[majority] else majority
    for i in range(bins.size):
        keys[i] = sums[bins[i], majority] / sums[bins[i], HISTOGRAM_WEIGHT]
    sort_by_key(bins, keys, 0, bins.size)


@compile_subroutine
def _encode_rule(
    sums: np.ndarray,
    bins: np.ndarray,
    size: int,
    weight: float,
    feature_layout: np.ndarray,
    missing_right: bool,
    category_bitset: np.ndarray,
) -> int:
    """Return the rule that sends `bins[:size]` left: a threshold, or -1 after filling `category_bitset`.

    Categories and missing values that the node has not seen follow the heavier child.
    """
    left_weight = 0.0
    for i in range(size):
        left_weight += sums[bins[i], HISTOGRAM_WEIGHT]
    unseen_left = 2 * left_weight >= weight
    if feature_layout[LAYOUT_UNORDERED]:
        first, stop = (size, bins.size) if unseen_left else (0, size)
        write_category_bitset(category_bitset, feature_layout[LAYOUT_N_BINS], bins, first, stop, not unseen_left)
        return -1
    missing_left = bins[0] == MISSING_BIN or (unseen_left and not missing_right)
    return encode_threshold_rule(np.int64(bins[size - 1]), np.int64(bins[size]), missing_left)


@compile_subroutine
def find_best_split(
    packed_bins: np.ndarray,
    records: np.ndarray,
    n_rows: int,
    totals: np.ndarray,
    key: int,
    layout: np.ndarray,
    constraints: ForestSplitConstraints,
    workspace: ForestWorkspace,
    category_bitset: np.ndarray,
) -> tuple[int, int, float]:
    """Return the feature (-1 if there is none), rule and gain of the node's best split.

    If `records` is empty, `workspace` must already hold the histograms of all features.
    """
    best_feature, best_rule, best_gain = -1, 0, -1.0
    features, n_drawn, n_tried, member, any_varies = workspace.features, 0, 0, 0, False
    # Any split of two rows is perfect. Otherwise constant features count, but the search continues until one varies.
    max_features = 1 if n_rows == 2 else constraints.max_features
    is_random = workspace.random_splits.centers.size > 0
    is_unconstrained = constraints.min_samples_leaf == 1 and constraints.min_leaf_weight == 0
    if (
        is_random
        and is_unconstrained
        and constraints.n_statistics == 2
        and 0 < records.size <= MAX_ROWS_WITHOUT_HISTOGRAM
    ):
        split = find_random_split(
            packed_bins, records, totals, key, layout, max_features, features, workspace.swaps, workspace.random_splits
        )
        if split[0] != NEEDS_HISTOGRAMS:
            return split
    while n_tried < features.size and not (any_varies and n_tried >= max_features):
        if n_tried == n_drawn:
            n_members, offset = min(max(max_features - n_drawn, 1), FEATURES_PER_PASS), 0
            for member in range(n_members):
                add_feature_to_group(
                    workspace.group, member, layout[draw_feature(key, n_drawn, features, workspace.swaps)], offset
                )
                n_drawn, offset = n_drawn + 1, offset + (layout[features[n_drawn], LAYOUT_N_BINS] + 63) // 64 * 64
            build_node_histograms(packed_bins, records, n_members, constraints, workspace)
            member = 0
        feature = features[n_tried]
        feature_layout = layout[feature]
        offset = workspace.offsets[feature] if workspace.offsets.size else int(workspace.group[member, GROUP_OFFSET])
        n_tried, member = n_tried + 1, member + 1
        sums, counts = workspace.sums[offset:], workspace.counts[offset:]
        nonempty = workspace.bins[
            : _list_nonempty_bins(workspace.touched[offset:], feature_layout[LAYOUT_N_BINS], workspace.bins)
        ]
        threshold, n_left = MISSING_BIN, 0
        if is_random and feature_layout[LAYOUT_UNORDERED]:
            n_left = shuffle_categories(nonempty, key, feature, workspace.keys)
        elif is_random:
            threshold, n_left = draw_bin_threshold(nonempty, key, feature, workspace.random_splits)
        elif feature_layout[LAYOUT_UNORDERED]:
            _sort_categories(sums, nonempty, totals, workspace.keys)
        any_varies |= nonempty.size > 1
        for missing_right in range(2 if nonempty[0] == MISSING_BIN and not feature_layout[LAYOUT_UNORDERED] else 1):
            bins = nonempty[missing_right:]
            low, high = _limit_sizes_by_count(counts, bins, bins.size - 1, n_rows, constraints.min_samples_leaf)
            if constraints.min_leaf_weight > 0:
                low, high = _limit_sizes_by_weight(
                    sums, bins, low, high, totals[HISTOGRAM_WEIGHT], constraints.min_leaf_weight
                )
            if is_random:
                low, high = max(low, n_left - missing_right), min(high, n_left - missing_right)
            if constraints.n_statistics == 2:
                gain, size = _scan_variance(sums, bins, low, high, totals, best_gain)
            else:
                gain, size = _scan_classes(
                    sums, bins, low, high, totals, best_gain, constraints.entropy, workspace.left
                )
            if size:
                best_feature, best_gain = feature, gain
                best_rule = _encode_rule(
                    sums, bins, size, totals[HISTOGRAM_WEIGHT], feature_layout, missing_right == 1, category_bitset
                )
                if threshold != MISSING_BIN:  # keep a random threshold as drawn, not midway between non-empty bins
                    best_rule = encode_threshold_rule(threshold, threshold + 1, best_rule & 1 == 0)
        for bin_index in nonempty:
            sums[bin_index, HISTOGRAM_WEIGHT] = sums[bin_index, 1] = counts[bin_index] = 0
        if constraints.n_statistics > 2:
            for bin_index in nonempty:
                for statistic in range(2, constraints.n_statistics):
                    sums[bin_index, statistic] = 0
    restore_feature_order(n_tried, features, workspace.swaps)
    return best_feature, best_rule, best_gain
