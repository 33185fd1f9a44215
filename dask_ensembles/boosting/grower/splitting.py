"""Exhaustive split search over histograms.

A group of nodes gets one split: a single node, or a level of a symmetric tree. `members` (n,) int64 has the group's
node indices. `histogram` (n_feature_bins, 3) int64 is one feature's. `bins` lists its candidate bins in split order,
and a split sends the first `size` of them left. The remaining bins (missing values and rare categories) go together
to either side. `nodes` and `histograms` are defined in the modules `nodes` and `prefix_sums`.
"""

from typing import NamedTuple

import numpy as np
from numba import uint64

from dask_ensembles.boosting.grower.histogram import COUNT, GRADIENT, HESSIAN
from dask_ensembles.boosting.grower.nodes import NO_INDEX, SplitConstraints, compute_newton_step, compute_node_score
from dask_ensembles.boosting.grower.prefix_sums import read_feature_bins
from dask_ensembles.features.binned_rows import LAYOUT_DEFAULT_BIN, LAYOUT_N_BINS, LAYOUT_UNORDERED
from dask_ensembles.model.trees import encode_threshold_rule, goes_left, write_category_bitset
from dask_ensembles.numerics.jit import compile_kernel, compile_subroutine
from dask_ensembles.numerics.keyed_random import draw_fraction
from dask_ensembles.numerics.sorting import sort_extremes

MIN_CATEGORY_ROWS = 10  # a category with fewer rows in a node goes with the missing values
CATEGORY_SMOOTHING = 10.0  # in rows; shrinks a rare category's sort key towards the node's mean
MAX_SPLIT_CATEGORIES = 32  # on a split's smaller side: the best subset of many categories is mostly noise
GAIN_TOLERANCE = 1e-12  # a gain below this fraction of the node's score is noise


class SplitContext(NamedTuple):
    """The features that the nodes of one level may split on."""

    features: np.ndarray  # see `HistogramLayout`
    offsets: np.ndarray
    layout: np.ndarray
    signs: np.ndarray  # (n_features,) int64 monotonic constraints
    max_features: int  # drawn at random from the allowed features
    first_node: int  # the arrays below have a row for this node and for each later one
    allowed: np.ndarray  # (n_nodes, len(features)) bool; empty if all features are allowed
    category_bitsets: np.ndarray  # (n_nodes, max_words) uint32, for rules of -1; filled for a group's first node only


class SplitInfo(NamedTuple):
    """A candidate split. `feature` is NO_INDEX if there is none."""

    gain: float
    feature: int
    rule: int


class SplitWorkspace(NamedTuple):
    """One thread's temporary arrays for the split search. The sizes below are minimums."""

    features: np.ndarray  # (n_features,) int64: the features drawn for a node
    bounds: np.ndarray  # (n_features,) float64: upper bounds on their gains
    bins: np.ndarray  # (n_bins,) int64
    keys: np.ndarray  # (n_bins,) float64: sort keys of the categories
    gains: np.ndarray  # (2, n_bins) float64, with the remaining bins on the right and on the left
    prefix_sums: np.ndarray  # (3, n_bins) int64, over `bins`
    merged: np.ndarray  # (n_bins, 3) int64: a group's histogram
    histogram: np.ndarray  # (n_bins, 3) int64: one node's histogram

    @classmethod
    def build_from_layout(cls, layout: np.ndarray) -> SplitWorkspace:
        """Allocate a workspace that fits every feature of `layout`."""
        n_features, n_bins = len(layout) + 1, int(layout[:, LAYOUT_N_BINS].max()) + 8
        features, bins, prefix_sums = (np.empty(shape, np.int64) for shape in (n_features, n_bins, (3, n_bins)))
        merged, histogram = np.empty((2, n_bins, 3), np.int64)
        return cls(
            features,
            np.empty(n_features),
            bins,
            np.empty(n_bins),
            np.empty((2, n_bins)),
            prefix_sums,
            merged,
            histogram,
        )


@compile_subroutine
def draw_node_features(context: SplitContext, node: int, key: int, features: np.ndarray) -> int:
    """Write a random subset of the features allowed at `node` to `features` (int64), and return its size."""
    n_allowed = 0
    for i in range(context.features.size):
        features[n_allowed] = context.features[i]
        n_allowed += not context.allowed.size or context.allowed[node - context.first_node, i]
    if n_allowed <= context.max_features:
        return n_allowed
    n_drawn = 0
    for i in range(n_allowed):
        features[n_drawn] = features[i]
        n_drawn += draw_fraction(key, i + 2) * (n_allowed - i) < context.max_features - n_drawn
    return n_drawn


@compile_subroutine
def read_feature_histogram(
    histograms: np.ndarray, node: np.record, feature: int, context: SplitContext, histogram: np.ndarray
) -> None:
    """Write the histogram of `feature` at `node` to the first rows of `histogram`."""
    feature_layout = context.layout[feature]
    read_feature_bins(
        histograms,
        node,
        context.offsets[feature],
        feature_layout[LAYOUT_DEFAULT_BIN],
        histogram[: feature_layout[LAYOUT_N_BINS]],
    )


@compile_subroutine
def merge_histograms(
    histograms: np.ndarray,
    nodes: np.ndarray,
    members: np.ndarray,
    feature: int,
    context: SplitContext,
    workspace: SplitWorkspace,
) -> None:
    """Sum the histograms of `feature` over `members`, into `workspace.merged`."""
    for i in range(members.size):
        read_feature_histogram(
            histograms, nodes[members[i]], feature, context, workspace.histogram if i else workspace.merged
        )
        for bin_index in range(uint64(context.layout[feature, LAYOUT_N_BINS] if i else 0)):
            for statistic in range(3):
                workspace.merged[bin_index, statistic] += workspace.histogram[bin_index, statistic]


@compile_subroutine
def order_bins(
    histogram: np.ndarray, unordered: bool, constraints: SplitConstraints, bins: np.ndarray, keys: np.ndarray
) -> int:
    """Write the candidate bins to `bins` and return their count. Categories are sorted by smoothed gradient ratio."""
    min_rows = min(MIN_CATEGORY_ROWS, constraints.min_samples_leaf) if unordered else 1
    n_bins, gradient, hessian, count = uint64(0), histogram[0, GRADIENT], histogram[0, HESSIAN], histogram[0, COUNT]
    for bin_index in range(uint64(1), uint64(len(histogram))):
        gradient, hessian, n_rows = (
            gradient + histogram[bin_index, GRADIENT],
            hessian + histogram[bin_index, HESSIAN],
            histogram[bin_index, COUNT],
        )
        bins[n_bins], n_bins, count = bin_index, n_bins + uint64(n_rows >= min_rows), count + n_rows
    if unordered and n_bins:
        prior = CATEGORY_SMOOTHING / count
        for i in range(n_bins):
            category = histogram[uint64(bins[i])]
            keys[i] = (category[GRADIENT] + prior * gradient) / (category[HESSIAN] + prior * hessian)
        sort_extremes(bins, keys, np.int64(n_bins), MAX_SPLIT_CATEGORIES)
    return np.int64(n_bins)  # type: ignore[return-value]


@compile_subroutine
def compute_prefix_sums(histogram: np.ndarray, bins: np.ndarray, n_bins: int, prefix_sums: np.ndarray) -> None:
    """Set `prefix_sums[statistic, size]` to the sum over `bins[:size]`, for each size up to `n_bins`."""
    gradient = hessian = count = 0
    prefix_sums[GRADIENT, 0] = prefix_sums[HESSIAN, 0] = prefix_sums[COUNT, 0] = 0
    for size in range(uint64(n_bins)):
        bin_index, stop = uint64(bins[size]), size + uint64(1)
        gradient, hessian = gradient + histogram[bin_index, GRADIENT], hessian + histogram[bin_index, HESSIAN]
        count += histogram[bin_index, COUNT]
        prefix_sums[GRADIENT, stop], prefix_sums[HESSIAN, stop], prefix_sums[COUNT, stop] = gradient, hessian, count


@compile_subroutine
def _add_gains(
    prefix_sums: np.ndarray,
    n_bins: int,
    rest_left: int,
    node: np.record,
    sign: float,
    constraints: SplitConstraints,
    gains: np.ndarray,
) -> None:
    """Add to `gains[size]` twice the gain of sending `size` bins of `node` left, where the constraints allow it.

    `rest_left` is 1 if the remaining bins go left, else 0. `sign` is the feature's monotonic constraint.
    """
    gradients, hessians, counts = prefix_sums[GRADIENT], prefix_sums[HESSIAN], prefix_sums[COUNT]
    gradient_unit, hessian_unit, lower, upper = node.units[GRADIENT], node.units[HESSIAN], node.lower, node.upper
    sum_gradient, sum_hessian, n_rows = node.sums[GRADIENT], node.sums[HESSIAN], node.sums[COUNT]
    base_gradient = rest_left * (sum_gradient - gradients[n_bins])
    base_hessian = rest_left * (sum_hessian - hessians[n_bins])
    base_count, parent_score = rest_left * (n_rows - counts[n_bins]), compute_node_score(node, constraints)[1]
    tolerance = abs(parent_score) * GAIN_TOLERANCE
    for size in range(uint64(n_bins)):
        gradient = base_gradient + gradients[size]
        hessian = base_hessian + hessians[size]
        count = base_count + counts[size]
        left_hessian, right_hessian = hessian * hessian_unit, (sum_hessian - hessian) * hessian_unit
        left_step, left_score = compute_newton_step(gradient * gradient_unit, left_hessian, lower, upper, constraints)
        right_step, right_score = compute_newton_step(
            (sum_gradient - gradient) * gradient_unit, right_hessian, lower, upper, constraints
        )
        gain = left_score + right_score - parent_score
        allowed = (count >= constraints.min_samples_leaf) & (n_rows - count >= constraints.min_samples_leaf)
        allowed &= (left_hessian >= constraints.min_child_weight) & (right_hessian >= constraints.min_child_weight)
        allowed &= (gain > tolerance) & (sign * (right_step - left_step) >= 0)
        gains[size] += gain if allowed else 0.0


@compile_subroutine
def find_best_threshold(
    gains: np.ndarray, unordered: bool, n_sides: int, n_bins: int, best_gain: float
) -> tuple[float, int, int]:
    """Return the maximum of `gains` above `best_gain`, with its side and size. The size is NO_INDEX if none is."""
    best_side, best_size = 0, NO_INDEX
    low = min(MAX_SPLIT_CATEGORIES + 1, n_bins) if unordered else n_bins
    for side in range(n_sides):
        for start, stop in ((0, low), (max(low, n_bins - MAX_SPLIT_CATEGORIES), n_bins)):
            for size in range(start, stop):
                if gains[side, uint64(size)] > best_gain:
                    best_gain, best_side, best_size = gains[side, uint64(size)], side, size
    return best_gain, best_side, best_size


@compile_subroutine
def encode_split_rule(
    histogram: np.ndarray,
    unordered: bool,
    bins: np.ndarray,
    n_bins: int,
    side: int,
    size: int,
    category_bitset: np.ndarray,
) -> int:
    """Return the rule that sends `bins[:size]` left: a threshold, or -1 after filling `category_bitset`.

    The remaining bins go left if `side` is 1. If they have no rows, they follow the larger child.
    """
    n_rows = n_listed = n_left = 0
    for bin_index in range(len(histogram)):
        n_rows += histogram[bin_index, COUNT]
    for i in range(n_bins):
        n_listed += histogram[bins[i], COUNT]
        n_left += histogram[bins[i], COUNT] * (i < size)
    rest_goes_left = side == 1 if n_rows > n_listed else 2 * n_left >= n_rows
    if not unordered:
        return encode_threshold_rule(np.int64(bins[size - 1]) if size else 0, np.int64(bins[size]), rest_goes_left)
    first, stop = (size, n_bins) if rest_goes_left else (0, size)
    write_category_bitset(category_bitset, len(histogram), bins, first, stop, not rest_goes_left)
    return -1


@compile_subroutine
def record_split(
    histograms: np.ndarray,
    nodes: np.ndarray,
    members: np.ndarray,
    context: SplitContext,
    workspace: SplitWorkspace,
    best: SplitInfo,
    gain_scale: float,
    min_gain: float,
) -> None:
    """Write `best` and the left sums into each member, if it is a split and `gain / gain_scale` reaches `min_gain`."""
    if best.feature == NO_INDEX or best.gain / gain_scale < min_gain:
        return
    category_bitset = context.category_bitsets[members[0] - context.first_node]
    for member in members:
        node, gradient, hessian, count = nodes[member], 0, 0, 0
        node.feature, node.rule, node.gain = best.feature, best.rule, best.gain / gain_scale / members.size
        read_feature_histogram(histograms, node, best.feature, context, workspace.histogram)
        for bin_index in range(context.layout[best.feature, LAYOUT_N_BINS]):
            if goes_left(bin_index, best.rule, category_bitset):
                gradient, hessian = (
                    gradient + workspace.histogram[bin_index, GRADIENT],
                    hessian + workspace.histogram[bin_index, HESSIAN],
                )
                count += workspace.histogram[bin_index, COUNT]
        node.left_sums[GRADIENT], node.left_sums[HESSIAN], node.left_sums[COUNT] = gradient, hessian, count


@compile_subroutine
def evaluate_feature(
    histograms: np.ndarray,
    nodes: np.ndarray,
    members: np.ndarray,
    feature: int,
    context: SplitContext,
    constraints: SplitConstraints,
    workspace: SplitWorkspace,
    best: SplitInfo,
) -> SplitInfo:
    """Return the better of `best` and the best split on `feature`. Gains are doubled; the lower feature wins a tie."""
    merge_histograms(histograms, nodes, members, feature, context, workspace)
    histogram = workspace.merged[: context.layout[feature, LAYOUT_N_BINS]]
    unordered = context.layout[feature, LAYOUT_UNORDERED] != 0
    n_bins = order_bins(histogram, unordered, constraints, workspace.bins, workspace.keys)
    n_sides = 1 if members.size == 1 else 2
    for size in range(uint64(n_bins)):
        workspace.gains[0, size] = workspace.gains[1, size] = 0
    for member in members:
        node, sign = nodes[member], np.float64(context.signs[feature])
        if members.size > 1:
            read_feature_histogram(histograms, node, feature, context, workspace.histogram)
        compute_prefix_sums(
            workspace.histogram if members.size > 1 else histogram, workspace.bins, n_bins, workspace.prefix_sums
        )
        n_sides = 2 if workspace.prefix_sums[COUNT, n_bins] < node.sums[COUNT] else n_sides
        for side in range(n_sides):
            _add_gains(workspace.prefix_sums, n_bins, side, node, sign, constraints, workspace.gains[side])
    gain, side, size = find_best_threshold(workspace.gains, unordered, n_sides, n_bins, 0.0)
    if size == NO_INDEX or gain < best.gain or (gain == best.gain and feature > best.feature):
        return best
    category_bitset = context.category_bitsets[members[0] - context.first_node]
    return SplitInfo(
        gain, feature, encode_split_rule(histogram, unordered, workspace.bins, n_bins, side, size, category_bitset)
    )


@compile_kernel
def find_shared_splits(
    members: np.ndarray,
    starts: np.ndarray,
    histograms: np.ndarray,
    nodes: np.ndarray,
    context: SplitContext,
    constraints: SplitConstraints,
    workspace: SplitWorkspace,
) -> None:
    """Write one best split into all nodes of each group. Group g is `members[starts[g] : starts[g + 1]]`."""
    for group in range(starts.size - 1):
        group_nodes, best = members[starts[group] : starts[group + 1]], SplitInfo(0.0, NO_INDEX, 0)
        for feature in workspace.features[
            : draw_node_features(context, group_nodes[0], nodes[group_nodes[0]].key, workspace.features)
        ]:
            best = evaluate_feature(histograms, nodes, group_nodes, feature, context, constraints, workspace, best)
        record_split(histograms, nodes, group_nodes, context, workspace, best, 2.0, constraints.min_split_gain)
