"""The node table of one round's trees: creating children, assigning histogram slots and exporting `Trees`.

`nodes` (n_nodes,) has NODE_DTYPE. The roots come first, and a right child directly follows its left sibling.
`signs` (n_features,) int64 holds the monotonic constraints.
"""

from typing import NamedTuple

import numpy as np

from dask_ensembles.boosting.grower.histogram import COUNT, GRADIENT, HESSIAN
from dask_ensembles.boosting.grower.row_partition import (
    ROUTING_FEATURE,
    ROUTING_LEFT_CHILD,
    ROUTING_PARENT,
    ROUTING_RULE,
)
from dask_ensembles.features.binned_rows import LAYOUT_N_BINS
from dask_ensembles.model.trees import (
    SPLIT_FEATURE,
    SPLIT_LEFT,
    SPLIT_RIGHT,
    SPLIT_RULE,
    START_BITSET,
    START_LEAF,
    START_SPLIT,
    Trees,
    count_bitset_words,
)
from dask_ensembles.numerics.jit import compile_kernel, compile_subroutine, make_readonly
from dask_ensembles.numerics.keyed_random import draw_bits

NO_INDEX = -1
NODE_DTYPE = np.dtype(
    [
        ("tree", np.int64),
        ("parent", np.int64),
        ("depth", np.int64),
        ("key", np.uint64),  # random key; depends only on the path from the root
        ("sums", np.int64, 3),  # fixed-point gradient, fixed-point hessian, row count
        ("units", np.float64, 2),  # reciprocals of the gradient and hessian scales
        ("lower", np.float64),  # bounds on `step`
        ("upper", np.float64),
        ("step", np.float64),  # leaf value, before the learning rate
        ("slot", np.int64),  # index in the histogram cache, or NO_INDEX
        ("feature", np.int64),  # of the best split, or NO_INDEX
        ("rule", np.int64),
        ("gain", np.float64),
        ("left_sums", np.int64, 3),
        ("left", np.int64),  # index of the left child, or NO_INDEX until the node is split
    ]
)


class SplitConstraints(NamedTuple):
    """The regularization and the minimum sizes that apply to every split."""

    l1: float = 0.0
    l2: float = 0.0
    max_delta_step: float = np.inf
    min_split_gain: float = 0.0
    min_child_weight: float = 0.0
    min_samples_leaf: int = 1


@compile_subroutine
def compute_newton_step(
    gradient: float, hessian: float, lower: float, upper: float, constraints: SplitConstraints
) -> tuple[float, float]:
    """Return the optimal leaf value in [`lower`, `upper`] and its score, which is twice the loss reduction.

    Conditional expressions replace min and max, which would not vectorize.
    """
    curvature = hessian + constraints.l2
    shrunk = (
        gradient - constraints.l1
        if gradient > constraints.l1
        else gradient + constraints.l1
        if gradient < -constraints.l1
        else 0.0
    )
    step = -shrunk / curvature if curvature > 0 else 0.0
    step = step if step < upper else upper
    step = step if step > lower else lower
    return step, -step * (2 * gradient + curvature * step) - 2 * constraints.l1 * abs(step)


@compile_subroutine
def compute_node_score(node: np.record, constraints: SplitConstraints) -> tuple[float, float]:
    """Return the optimal leaf value of `node` and its score."""
    gradient, hessian = node.sums[GRADIENT] * node.units[GRADIENT], node.sums[HESSIAN] * node.units[HESSIAN]
    return compute_newton_step(gradient, hessian, node.lower, node.upper, constraints)


@compile_subroutine
def make_children(
    nodes: np.ndarray, parent_index: int, first: int, signs: np.ndarray, constraints: SplitConstraints
) -> None:
    """Initialize `nodes[first]` and `nodes[first + 1]` as the children of `nodes[parent_index]`."""
    parent, left, right = nodes[parent_index], nodes[first], nodes[first + 1]
    parent.left = first
    for side in range(2):
        child = nodes[first + side]
        child.tree, child.parent, child.depth = parent.tree, parent_index, parent.depth + 1
        child.key, child.lower, child.upper = draw_bits(parent.key, side), parent.lower, parent.upper
        child.slot = child.feature = child.left = NO_INDEX
        child.units[GRADIENT], child.units[HESSIAN] = parent.units[GRADIENT], parent.units[HESSIAN]
        for statistic in range(3):
            child.sums[statistic] = (
                parent.sums[statistic] - parent.left_sums[statistic] if side else parent.left_sums[statistic]
            )
        # Only a symmetric tree can have a child below these minimums.
        is_underweight = child.sums[HESSIAN] * child.units[HESSIAN] < constraints.min_child_weight
        is_too_small = is_underweight or child.sums[COUNT] < constraints.min_samples_leaf
        child.step = parent.step if is_too_small else compute_node_score(child, constraints)[0]
    if signs[parent.feature]:
        low, high = (left, right) if signs[parent.feature] > 0 else (right, left)
        low.upper = high.lower = (left.step + right.step) / 2
        low.step, high.step = min(low.step, low.upper), max(high.step, high.lower)


@compile_kernel
def store_category_bitsets(
    nodes: np.ndarray,
    first: int,
    node_bitsets: np.ndarray,
    layout: np.ndarray,
    category_bitsets: np.ndarray,
    n_words: int,
) -> int:
    """Append the bitsets of categorical splits to `category_bitsets[:n_words]`, and return its new length.

    `node_bitsets` (n, max_words) uint32 has a row for each node from `first`. The rules are updated to the new offsets.
    """
    for i in range(len(node_bitsets)):
        node = nodes[first + i]
        if node.feature != NO_INDEX and node.rule < 0:
            node.rule = ~n_words
            for word in range(count_bitset_words(layout[node.feature, LAYOUT_N_BINS])):
                category_bitsets[n_words] = node_bitsets[i, word]
                n_words += 1
    return n_words


@compile_kernel
def _write_trees(
    nodes: np.ndarray,
    internal: np.ndarray,
    leaves: np.ndarray,
    category_bitsets: np.ndarray,
    layout: np.ndarray,
    starts: np.ndarray,
    splits: np.ndarray,
    gains: np.ndarray,
    out_bitsets: np.ndarray,
) -> None:
    """Fill the `Trees` arrays `starts`, `splits`, `gains` and `out_bitsets` from the node table.

    `internal` and `leaves` are int64 node indices, sorted by tree.
    """
    references, n_splits, n_leaves, n_words = np.empty(len(nodes), np.int64), 0, 0, 0
    for tree in range(len(starts) - 1):
        while n_leaves < leaves.size and nodes[leaves[n_leaves]].tree == tree:
            references[leaves[n_leaves]] = ~(n_leaves - starts[tree, START_LEAF])
            n_leaves += 1
        while n_splits < internal.size and nodes[internal[n_splits]].tree == tree:
            references[internal[n_splits]] = n_splits - starts[tree, START_SPLIT]
            n_splits += 1
        for row in range(starts[tree, START_SPLIT], n_splits):
            node = nodes[internal[row]]
            splits[row, SPLIT_LEFT], splits[row, SPLIT_RIGHT] = references[node.left], references[node.left + 1]
            splits[row, SPLIT_FEATURE], gains[row] = node.feature, node.gain
            splits[row, SPLIT_RULE] = node.rule if node.rule >= 0 else ~(n_words - starts[tree, START_BITSET])
            for word in range(count_bitset_words(layout[node.feature, LAYOUT_N_BINS]) if node.rule < 0 else 0):
                out_bitsets[n_words] = category_bitsets[~node.rule + word]
                n_words += 1
        starts[tree + 1, START_SPLIT] = n_splits
        starts[tree + 1, START_LEAF] = n_leaves
        starts[tree + 1, START_BITSET] = n_words


class GrownTrees(NamedTuple):
    """The node table of one round, with the nodes that the final trees keep."""

    nodes: np.ndarray
    internal: np.ndarray  # int64 indices of the nodes whose splits are kept, parents first
    leaves: np.ndarray  # int64 node indices
    category_bitsets: np.ndarray  # uint32 words; a negative rule is the complement of an offset here

    @property
    def leaf_values(self) -> np.ndarray:
        """The value of each of `leaves`, before the learning rate."""
        return self.nodes["step"].take(self.leaves)

    def build_trees(self, n_trees: int, layout: np.ndarray, values: np.ndarray, weights: np.ndarray) -> Trees:
        """Export the first `n_trees` trees. `values` and `weights` have a row for each of `leaves`."""
        nodes, internal, leaves, category_bitsets = self
        internal = internal[nodes["tree"][internal].argsort(kind="stable")]
        leaf_order = nodes["tree"][leaves].argsort(kind="stable")
        starts, bitsets = np.zeros((n_trees + 1, 3), np.int64), np.empty(len(category_bitsets), np.uint32)
        splits, gains = np.empty((len(internal), 4), np.int32), np.empty(len(internal))
        _write_trees(
            nodes, internal, leaves[leaf_order], category_bitsets, make_readonly(layout), starts, splits, gains, bitsets
        )
        n_splits, n_leaves, n_words = starts[-1].tolist()
        kept = leaf_order[:n_leaves]
        return Trees.build_from_arrays(
            starts, splits[:n_splits], gains[:n_splits], bitsets[:n_words], values[kept], weights[kept]
        )

    def get_leaf_sums(self, statistic: int) -> np.ndarray:
        """Return each leaf's sum of `statistic`, GRADIENT or HESSIAN, as float64."""
        return np.take(self.nodes["sums"][:, statistic] * self.nodes["units"][:, statistic], self.leaves)


@compile_kernel
def expand_level(
    nodes: np.ndarray,
    parents: np.ndarray,
    signs: np.ndarray,
    constraints: SplitConstraints,
    first: int,
    max_depth: int,
    min_split_rows: int,
    max_slots: int,
    cache_all: bool,
    splits: np.ndarray,
    jobs: np.ndarray,
) -> tuple[int, int, int, int]:
    """Create children, at indices from `first`, for the `parents` that have a split, and assign histogram slots.

    Fill `splits` (n_parents, 4) as in `PendingSplits` and `jobs` (2 * n_parents, 2) as in `HistogramBatch`: if the
    parent's histogram is cached, only the smaller child's is built, and the larger child's follows by subtraction.
    Return the numbers of splits, jobs and slots, and the row count of the largest node to build.
    """
    n_splits = n_jobs = n_slots = 0
    for parent_index in parents:
        parent = nodes[parent_index]
        if parent.feature == NO_INDEX:
            continue
        left = first + 2 * n_splits
        make_children(nodes, parent_index, left, signs, constraints)
        splits[n_splits, ROUTING_PARENT], splits[n_splits, ROUTING_LEFT_CHILD] = parent_index, left
        splits[n_splits, ROUTING_FEATURE], splits[n_splits, ROUTING_RULE] = parent.feature, parent.rule
        n_splits += 1
        smaller, larger = (
            (left + 1, left) if nodes[left + 1].sums[COUNT] < nodes[left].sums[COUNT] else (left, left + 1)
        )
        if parent.depth + 1 < max_depth and nodes[larger].sums[COUNT] >= min_split_rows:
            nodes[larger].slot, n_slots = parent.slot, max(n_slots, parent.slot + 1)
            jobs[n_jobs, 0], jobs[n_jobs, 1] = smaller, NO_INDEX if parent.slot == NO_INDEX else larger
            jobs[n_jobs + 1, 0], jobs[n_jobs + 1, 1] = larger, NO_INDEX
            n_jobs += 2 if parent.slot == NO_INDEX else 1
    is_occupied, free_slot, max_rows = np.empty(n_slots + n_jobs + 1, np.uint8), 0, 0
    for slot in range(is_occupied.size):
        is_occupied[slot] = False
    for job in range(n_jobs):
        if jobs[job, 1] != NO_INDEX:
            is_occupied[nodes[jobs[job, 1]].slot] = True
    for job in range(n_jobs):
        node = nodes[jobs[job, 0]]
        max_rows = max(max_rows, node.sums[COUNT])
        while is_occupied[free_slot]:
            free_slot += 1
        if cache_all or (free_slot < max_slots and node.depth + 1 < max_depth and node.sums[COUNT] > min_split_rows):
            node.slot, is_occupied[free_slot], n_slots = free_slot, True, max(n_slots, free_slot + 1)
    return n_splits, n_jobs, n_slots, max_rows
