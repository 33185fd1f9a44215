"""Split search for classification trees, as AdaBoost uses them.

A tree node is a group with one row of the node table per class, whose gradient sum is the weight of that class.
`purity` (3,) float64 accumulates the classes of one child; the `PURITY_*` constants index it.
"""

import numpy as np

from dask_ensembles.boosting.grower.histogram import COUNT, GRADIENT, HESSIAN
from dask_ensembles.boosting.grower.nodes import NO_INDEX, SplitConstraints
from dask_ensembles.boosting.grower.splitting import (
    GAIN_TOLERANCE,
    SplitContext,
    SplitInfo,
    SplitWorkspace,
    compute_prefix_sums,
    draw_node_features,
    encode_split_rule,
    find_best_threshold,
    merge_histograms,
    order_bins,
    read_feature_histogram,
    record_split,
)
from dask_ensembles.features.binned_rows import LAYOUT_N_BINS, LAYOUT_UNORDERED
from dask_ensembles.numerics.jit import compile_kernel, compile_subroutine

PURITY_WEIGHT, PURITY_SCORE, PURITY_ROW_COUNT = range(3)


@compile_subroutine
def _add_class(purity: np.ndarray, weight: float, n_rows: int, gini: bool) -> None:
    """Add one class, with its total `weight` and `n_rows`, to `purity`."""
    purity[PURITY_WEIGHT] += weight
    purity[PURITY_SCORE] = purity[PURITY_SCORE] + weight * weight if gini else max(purity[PURITY_SCORE], weight)
    purity[PURITY_ROW_COUNT] += n_rows


@compile_subroutine
def _compute_purity(purity: np.ndarray, gini: bool) -> float:
    """Return the weight that a leaf classifies correctly: by its majority class, or for Gini by a random class."""
    score: float = purity[PURITY_SCORE]
    return score / purity[PURITY_WEIGHT] if gini and purity[PURITY_WEIGHT] > 0 else score


@compile_kernel
def find_class_splits(
    grouped: np.ndarray,
    starts: np.ndarray,
    histograms: np.ndarray,
    nodes: np.ndarray,
    context: SplitContext,
    constraints: SplitConstraints,
    workspace: SplitWorkspace,
    gini: bool,
) -> None:
    """Write the best split of each group into its `nodes`, by Gini impurity or else by misclassified weight.

    Group g has the node indices `grouped[starts[g] : starts[g + 1]]`; both arrays are int64.
    """
    parent, children = np.empty(3), np.empty((workspace.bins.size, 2, 2, 3))
    features, bins, gains, prefix_sums = workspace.features, workspace.bins, workspace.gains, workspace.prefix_sums
    for group in range(starts.size - 1):
        members = grouped[starts[group] : starts[group + 1]]
        majority = nodes[members[0]]
        parent[:] = 0
        for member in members:
            _add_class(parent, np.float64(nodes[member].sums[GRADIENT]), nodes[member].sums[COUNT], gini)
            majority = nodes[member] if nodes[member].sums[GRADIENT] > majority.sums[GRADIENT] else majority
        best_gain, best_feature, best_rule = parent[PURITY_WEIGHT] * GAIN_TOLERANCE, NO_INDEX, 0
        for feature in features[: draw_node_features(context, members[0], majority.key, features)]:
            merged = workspace.merged[: context.layout[feature, LAYOUT_N_BINS]]
            unordered = context.layout[feature, LAYOUT_UNORDERED] != 0
            merge_histograms(histograms, nodes, members, feature, context, workspace)
            read_feature_histogram(histograms, majority, feature, context, workspace.histogram)
            for i in range(len(merged)):  # order the categories by their fraction of the majority class
                merged[i, GRADIENT] = workspace.histogram[i, HESSIAN]
            n_bins = order_bins(merged, unordered, constraints, bins, workspace.keys)
            children[:n_bins] = 0
            for member in members:
                weight, n_rows = nodes[member].sums[GRADIENT], nodes[member].sums[COUNT]
                read_feature_histogram(histograms, nodes[member], feature, context, workspace.histogram)
                compute_prefix_sums(workspace.histogram, bins, n_bins, prefix_sums)
                for size in range(n_bins):
                    for side in range(2):
                        left_weight = prefix_sums[GRADIENT, size] + side * (weight - prefix_sums[GRADIENT, n_bins])
                        left_rows = prefix_sums[COUNT, size] + side * (n_rows - prefix_sums[COUNT, n_bins])
                        _add_class(children[size, side, 0], np.float64(left_weight), left_rows, gini)
                        _add_class(children[size, side, 1], np.float64(weight - left_weight), n_rows - left_rows, gini)
            for size in range(n_bins):
                for side in range(2):
                    left, right = children[size, side, 0], children[size, side, 1]
                    allowed = min(left[PURITY_ROW_COUNT], right[PURITY_ROW_COUNT]) >= constraints.min_samples_leaf
                    gains[side, size] = allowed * (
                        _compute_purity(left, gini) + _compute_purity(right, gini) - _compute_purity(parent, gini)
                    )
            best_gain, side, size = find_best_threshold(gains, unordered, 2, n_bins, best_gain)
            if size != NO_INDEX:
                category_bitset = context.category_bitsets[members[0] - context.first_node]
                best_feature = feature
                best_rule = encode_split_rule(merged, unordered, bins, n_bins, side, size, category_bitset)
        record_split(
            histograms,
            nodes,
            members,
            context,
            workspace,
            SplitInfo(best_gain, best_feature, best_rule),
            parent[PURITY_WEIGHT],
            -np.inf,
        )
