"""Random feature draws, and the splits of extra trees: thresholds uniform between a node's minimum and maximum.

`samples` defines `packed_bins` and `records`. `ForestWorkspace` describes `features`, `swaps`, `bins` and `keys`.
"""

from typing import NamedTuple

import numpy as np
from numba import uint64

from dask_ensembles.features.binned_rows import (
    LAYOUT_MASK,
    LAYOUT_N_BINS,
    LAYOUT_SHIFT,
    LAYOUT_UNORDERED,
    LAYOUT_WORD,
    MISSING_BIN,
    count_words,
)
from dask_ensembles.model.trees import encode_threshold_rule
from dask_ensembles.numerics.jit import compile_subroutine, make_readonly
from dask_ensembles.numerics.keyed_random import draw_below, draw_bits, draw_fraction
from dask_ensembles.numerics.simd import VECTOR_BYTES, compute_byte_ranges, sum_left_of_thresholds
from dask_ensembles.numerics.sorting import sort_by_key

MAX_ROWS_WITHOUT_HISTOGRAM = 2**16
FIRST_THRESHOLD_COUNTER = 2**32  # lower counters draw a node's child keys and features
NEEDS_HISTOGRAMS = -2  # returned in place of a feature index


class RandomSplitWorkspace(NamedTuple):
    """The bin centers and temporary arrays for drawing random thresholds."""

    centers: np.ndarray  # float64, ascending over each feature's bins; empty to search for the best thresholds
    center_offsets: np.ndarray  # (n_features,) int64: each feature's first index in `centers`
    # One element for each byte of a row: three uint8 arrays, then two of float64.
    min_bins: np.ndarray
    max_bins: np.ndarray
    thresholds: np.ndarray
    left_weights: np.ndarray
    left_sums: np.ndarray

    @classmethod
    def build_from_layout(cls, layout: np.ndarray, centers: np.ndarray) -> RandomSplitWorkspace:
        """Allocate a workspace for the rows of `layout`, padded to whole vectors."""
        size = -(-4 * count_words(layout) // VECTOR_BYTES) * VECTOR_BYTES
        offsets = np.cumsum(layout[:, LAYOUT_N_BINS]) - layout[:, LAYOUT_N_BINS]
        return cls(make_readonly(centers), offsets, *np.zeros((3, size), np.uint8), *np.zeros((2, size)))


@compile_subroutine
def draw_feature(key: int, n_drawn: int, features: np.ndarray, swaps: np.ndarray) -> int:
    """Swap a random undrawn feature into `features[n_drawn]` and return it: one Fisher-Yates step."""
    swap = swaps[n_drawn] = n_drawn + draw_below(key, n_drawn + 2, features.size - n_drawn)
    features[n_drawn], features[swap] = features[swap], features[n_drawn]
    feature: int = features[n_drawn]
    return feature


@compile_subroutine
def restore_feature_order(n_drawn: int, features: np.ndarray, swaps: np.ndarray) -> None:
    """Undo the first `n_drawn` swaps, so that a node's features depend only on its key."""
    for i in range(n_drawn - 1, -1, -1):
        features[i], features[swaps[i]] = features[swaps[i]], features[i]


@compile_subroutine
def _draw_threshold(low: int, high: int, n_bits: int, key: int, feature: int, workspace: RandomSplitWorkspace) -> int:
    """Return the last bin that goes left, in [`low`, `high`), for a value drawn uniformly between their centers."""
    centers, first, last = workspace.centers, workspace.center_offsets[uint64(feature)], max(high - 1, low)
    minimum = centers[uint64(first + low)]
    fraction = draw_fraction(draw_bits(key, FIRST_THRESHOLD_COUNTER + feature), 0)
    point = minimum + fraction * (centers[uint64(first + high)] - minimum)
    # The binary search is branchless, so that those of several features overlap. LLVM would turn any comparison into
    # a branch, so the sign bit is extracted with a shift that it cannot know: `center_offsets[0]` is always 0.
    sign_shift = uint64(63 + workspace.center_offsets[0])
    for bit in range(n_bits - 1, -1, -1):
        probe = min(low + (1 << bit), last)
        is_beyond = np.float64(point - centers[uint64(first + probe)]).view(np.uint64) >> sign_shift
        low = probe - (probe - low) * np.int64(is_beyond)  # type: ignore[assignment]
    return low


@compile_subroutine
def draw_bin_threshold(bins: np.ndarray, key: int, feature: int, workspace: RandomSplitWorkspace) -> tuple[int, int]:
    """Return a random threshold for the ascending non-empty `bins`, and how many of them go left.

    A feature with a single value can only be split from its missing values.
    """
    n_left = 1 if bins[0] == MISSING_BIN else 0
    if bins.size - n_left < 2:
        return MISSING_BIN, 1
    threshold = _draw_threshold(np.int64(bins[n_left]), np.int64(bins[bins.size - 1]), 16, key, feature, workspace)
    while bins[n_left] <= threshold:
        n_left += 1
    return threshold, n_left


@compile_subroutine
def shuffle_categories(bins: np.ndarray, key: int, feature: int, keys: np.ndarray) -> int:
    """Shuffle the non-empty `bins` in place, and return how many of them go left."""
    key = draw_bits(key, FIRST_THRESHOLD_COUNTER + feature)
    for i in range(bins.size):
        keys[i] = draw_fraction(key, bins[i] + 1)
    sort_by_key(bins, keys, 0, bins.size)
    return 1 + draw_below(key, 0, max(bins.size - 1, 1))


@compile_subroutine
def _get_byte_index(feature: int, layout: np.ndarray) -> int:
    """Return the index of the byte of a row in which `feature` starts."""
    byte: int = uint64(4 * layout[uint64(feature), LAYOUT_WORD] + (layout[uint64(feature), LAYOUT_SHIFT] >> 3))
    return byte


@compile_subroutine
def find_random_split(
    packed_bins: np.ndarray,
    records: np.ndarray,
    totals: np.ndarray,
    key: int,
    layout: np.ndarray,
    max_features: int,
    features: np.ndarray,
    swaps: np.ndarray,
    workspace: RandomSplitWorkspace,
) -> tuple[int, int, float]:
    """Return the best (feature, rule, gain) among random thresholds, without histograms, for two statistics.

    The feature is NEEDS_HISTOGRAMS unless each drawn feature is ordered, one byte wide and not missing in this node.
    """
    min_bins, max_bins, thresholds = workspace.min_bins, workspace.max_bins, workspace.thresholds
    for start in range(0, min_bins.size, VECTOR_BYTES):
        compute_byte_ranges(start, packed_bins, records, min_bins, max_bins)
    n_drawn, any_varies = 0, False
    while n_drawn < features.size and not (any_varies and n_drawn >= max_features):
        feature = draw_feature(key, n_drawn, features, swaps)
        byte, n_drawn = _get_byte_index(feature, layout), n_drawn + 1
        if layout[feature, LAYOUT_UNORDERED] or layout[feature, LAYOUT_MASK] != 255 or min_bins[byte] == MISSING_BIN:
            restore_feature_order(n_drawn, features, swaps)
            return NEEDS_HISTOGRAMS, 0, 0.0
        any_varies |= min_bins[byte] < max_bins[byte]
        thresholds[byte] = _draw_threshold(
            np.int64(min_bins[byte]), np.int64(max_bins[byte]), 8, key, feature, workspace
        )
    for start in range(0, min_bins.size, VECTOR_BYTES):
        sum_left_of_thresholds(start, packed_bins, records, thresholds, workspace.left_weights, workspace.left_sums)
    weight, mean, best_feature, best_gain = totals[0], totals[1] / totals[0], -1, -1.0
    for feature in features[:n_drawn]:
        byte = _get_byte_index(feature, layout)
        left_weight = workspace.left_weights[byte]
        deviation, weight_product = workspace.left_sums[byte] - left_weight * mean, left_weight * (weight - left_weight)
        gain = (
            deviation * deviation / weight_product
            if (weight_product > 0) & (min_bins[byte] < max_bins[byte])
            else -np.inf
        )
        best_feature, best_gain = feature if gain > best_gain else best_feature, gain if gain > best_gain else best_gain
    restore_feature_order(n_drawn, features, swaps)
    byte = _get_byte_index(max(best_feature, 0), layout)
    threshold, missing_left = np.int64(thresholds[byte]), 2 * workspace.left_weights[byte] >= weight
    return best_feature, encode_threshold_rule(threshold, threshold + 1, missing_left), best_gain * weight
