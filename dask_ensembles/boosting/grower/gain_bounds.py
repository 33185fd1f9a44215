"""Split search for independent nodes. A fast upper bound on each feature's gain skips the full search of most.

`prefix_sums` is one node's slot of `histograms`; the module of that name defines both.
"""

import numpy as np
from numba import uint64

from dask_ensembles.boosting.grower.histogram import COUNT, GRADIENT, HESSIAN
from dask_ensembles.boosting.grower.nodes import NO_INDEX, SplitConstraints, compute_node_score
from dask_ensembles.boosting.grower.prefix_sums import (
    TILE_BINS,
    HistogramBatch,
    get_unpack_parameters,
    store_histogram,
    sum_bin_range,
)
from dask_ensembles.boosting.grower.splitting import (
    GAIN_TOLERANCE,
    SplitContext,
    SplitInfo,
    SplitWorkspace,
    draw_node_features,
    evaluate_feature,
    record_split,
)
from dask_ensembles.features.binned_rows import DENSE, LAYOUT_DEFAULT_BIN, LAYOUT_UNORDERED
from dask_ensembles.numerics.jit import compile_kernel, compile_subroutine

BOUND_MARGIN = 1 + GAIN_TOLERANCE / 10  # the full search has different rounding errors


@compile_subroutine
def _compute_max_score(
    prefix_sums: np.ndarray,
    first: int,
    start: int,
    stop: int,
    extra: tuple[int, int, int],
    node: np.record,
    constraints: SplitConstraints,
) -> float:
    """Return the maximum score of the thresholds `start:stop`, ignoring L1 and the bounds on leaf values.

    The left child of a threshold has the bins from `first` up to it, plus the (gradient, hessian, count) in `extra`.
    """
    gradients = prefix_sums[GRADIENT, start:stop]
    hessians = prefix_sums[HESSIAN, start:]
    counts = prefix_sums[-1, start:]
    base = (prefix_sums[GRADIENT, first], prefix_sums[HESSIAN, first], prefix_sums[-1, first])
    shift, mask = get_unpack_parameters(len(prefix_sums))
    sum_gradient, sum_hessian, n_rows = node.sums[GRADIENT], node.sums[HESSIAN], node.sums[COUNT]
    hessian_unit, min_rows, min_weight = node.units[HESSIAN], constraints.min_samples_leaf, constraints.min_child_weight
    max_bits = np.int64(0)  # float bits, because an integer maximum vectorizes
    for i in range(uint64(gradients.size)):
        gradient = gradients[i] - base[GRADIENT] + extra[GRADIENT]
        hessian = ((hessians[i] - base[HESSIAN]) >> shift) + extra[HESSIAN]
        count = ((counts[i] - base[COUNT]) & mask) + extra[COUNT]
        left, right = np.float64(gradient), np.float64(sum_gradient - gradient)
        left_weight, right_weight = hessian * hessian_unit, (sum_hessian - hessian) * hessian_unit
        allowed = (count >= min_rows) & (count <= n_rows - min_rows)
        allowed &= (left_weight >= min_weight) & (right_weight >= min_weight)
        left_weight, right_weight = left_weight + constraints.l2, right_weight + constraints.l2
        score = (left * left * right_weight + right * right * left_weight) / (left_weight * right_weight)
        bits = np.float64(score).view(np.int64) if allowed else np.int64(0)
        max_bits = bits if bits > max_bits else max_bits
    max_score: float = np.int64(max_bits).view(np.float64) * node.units[GRADIENT] ** 2
    return max_score


@compile_subroutine
def _compute_score_bound(
    prefix_sums: np.ndarray, start: int, stop: int, default_bin: int, node: np.record, constraints: SplitConstraints
) -> float:
    """Return an upper bound on the children's total score, for the ordered feature whose bins are `start:stop`."""
    bound, stored = 0.0, sum_bin_range(prefix_sums, start, stop)
    default_sums = node.sums[GRADIENT] - stored[0], node.sums[HESSIAN] - stored[1], node.sums[COUNT] - stored[2]
    pivot = stop + 1 if default_bin == DENSE else start + default_bin + 1  # the default bin is left from here on
    for first in range(
        start, start + (2 if sum_bin_range(prefix_sums, start, start + 1)[COUNT] else 1)
    ):  # missing values
        for part in range(1 if default_bin == DENSE else 2):
            low, high, extra = (pivot, stop + 1, default_sums) if part else (start + 1, pivot, (0, 0, 0))
            bound = max(bound, _compute_max_score(prefix_sums, first, low, high, extra, node, constraints))
    return bound


@compile_subroutine
def _find_node_split(
    histograms: np.ndarray,
    nodes: np.ndarray,
    member: np.ndarray,
    context: SplitContext,
    constraints: SplitConstraints,
    workspace: SplitWorkspace,
) -> None:
    """Write the best split of the node with index `member[0]` into `nodes`. `member` is (1,) int64."""
    node, bounds = nodes[member[0]], workspace.bounds
    prefix_sums, parent_score = histograms[node.slot], compute_node_score(node, constraints)[1]
    features, n_kept, max_index = workspace.features, 0, 0
    for feature in features[: draw_node_features(context, member[0], node.key, features)]:
        start = context.offsets[feature]
        stop = context.offsets[feature + 1]
        default = context.layout[feature, LAYOUT_DEFAULT_BIN]
        if default != DENSE and sum_bin_range(prefix_sums, start, stop)[COUNT] < constraints.min_samples_leaf:
            continue
        features[n_kept], bounds[n_kept] = feature, np.inf
        if not context.layout[feature, LAYOUT_UNORDERED]:
            bounds[n_kept] = (
                _compute_score_bound(prefix_sums, start, stop, default, node, constraints) * BOUND_MARGIN - parent_score
            )
            max_index = n_kept if bounds[n_kept] > bounds[max_index] or bounds[max_index] == np.inf else max_index
        n_kept += 1
    best = SplitInfo(0.0, NO_INDEX, 0)
    for i in range(n_kept):
        index = (max_index + i) % n_kept  # start at the highest bound
        if bounds[index] >= max(best.gain, abs(parent_score) * GAIN_TOLERANCE) and bounds[index] > 0:
            best = evaluate_feature(histograms, nodes, member, features[index], context, constraints, workspace, best)
    record_split(histograms, nodes, member, context, workspace, best, 2.0, constraints.min_split_gain)


@compile_kernel
def find_splits(
    batch: HistogramBatch,
    first: int,
    stop: int,
    temporary_slot: int,
    histograms: np.ndarray,
    nodes: np.ndarray,
    context: SplitContext,
    constraints: SplitConstraints,
    workspace: SplitWorkspace,
) -> None:
    """Store the histograms of `batch.jobs[first:stop]`, and search their nodes while the histograms are in cache.

    A node without a slot uses `temporary_slot`.
    """
    tile = np.empty(3 * TILE_BINS, np.int64)
    for job in range(first, stop):
        node = nodes[batch.jobs[job, 0]]
        original_slot = node.slot
        node.slot = temporary_slot if original_slot == NO_INDEX else original_slot
        store_histogram(batch, job, histograms, nodes, constraints, tile)
        for side in range(2):
            member = batch.jobs[job, side : side + 1]
            if member[0] != NO_INDEX and nodes[member[0]].sums[COUNT] >= 2 * constraints.min_samples_leaf:
                _find_node_split(histograms, nodes, member, context, constraints, workspace)
        node.slot = original_slot
