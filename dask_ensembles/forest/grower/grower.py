"""Depth-first growth of one forest tree from a sample in memory.

`samples` defines `packed_bins` and `records`, and `histogram` defines `totals`.
"""

from typing import Any

import numpy as np
from numba import uint64

from dask_ensembles.features.binned_rows import LAYOUT_MASK, LAYOUT_N_BINS, LAYOUT_SHIFT, LAYOUT_WORD
from dask_ensembles.forest.grower.histogram import HISTOGRAM_WEIGHT, ForestSplitConstraints, ForestWorkspace, add_totals
from dask_ensembles.forest.grower.samples import RECORD, TreeSample
from dask_ensembles.forest.grower.splitting import find_best_split
from dask_ensembles.model.trees import (
    SPLIT_FEATURE,
    SPLIT_LEFT,
    SPLIT_RIGHT,
    SPLIT_RULE,
    Trees,
    count_bitset_words,
    count_max_bitset_words,
    goes_left,
)
from dask_ensembles.numerics.buffers import allocate_pooled
from dask_ensembles.numerics.jit import compile_kernel, compile_subroutine, make_readonly
from dask_ensembles.numerics.keyed_random import draw_bits


@compile_subroutine
def can_split(n_rows: int, depth: int, constraints: ForestSplitConstraints) -> bool:
    """Return whether `constraints` allow splitting a node with `n_rows` rows at `depth`."""
    return depth < constraints.max_depth and n_rows >= max(
        constraints.min_samples_split, 2 * constraints.min_samples_leaf
    )


@compile_subroutine
def partition_records(
    packed_bins: np.ndarray,
    records: np.ndarray,
    feature_layout: np.ndarray,
    rule: int,
    category_bitsets: np.ndarray,
    temporary: np.ndarray,
) -> int:
    """Stably move the `records` that go left under `rule` to the front, and return their count.

    `feature_layout` is the split feature's row of the layout. `temporary` is a workspace as long as `records`.
    """
    word, shift, mask = (
        uint64(feature_layout[LAYOUT_WORD]),
        uint64(feature_layout[LAYOUT_SHIFT]),
        uint64(feature_layout[LAYOUT_MASK]),
    )
    n_left, n_right = uint64(0), uint64(0)
    for start in range(0, records.size, 64):
        # Collect the sides in a register first, so that no store address waits for a load. Shifting them in keeps
        # LLVM from using vector gathers, which are three times as slow.
        tile, sides = records[start : start + 64], uint64(0)
        for i in range(uint64(tile.size)):
            left = uint64(goes_left(packed_bins[tile[i].row, word] >> shift & mask, rule, category_bitsets))
            sides = sides >> uint64(1) | left << uint64(63)
        sides >>= uint64(64 - tile.size)
        for i in range(uint64(tile.size)):
            row, weight, target, left = tile[i].row, tile[i].weight, tile[i].target, sides >> i & uint64(1)
            for copy in (records[n_left], temporary[n_right]):  # by field: a record assignment is several times as slow
                copy.row, copy.weight, copy.target = row, weight, target
            n_left, n_right = n_left + left, n_right + uint64(1) - left
    for i in range(n_right):
        records[n_left + i] = temporary[i]
    return np.int64(n_left)  # type: ignore[return-value]


@compile_subroutine
def _push_node(stack: np.ndarray, index: int, node: tuple[int, ...]) -> None:
    for column in range(len(node)):
        stack[uint64(index), column] = node[column]


@compile_subroutine
def _grow_nodes(
    packed_bins: np.ndarray,
    records: np.ndarray,
    temporary: np.ndarray,
    root_key: int,
    root_depth: int,
    layout: np.ndarray,
    constraints: ForestSplitConstraints,
    workspace: ForestWorkspace,
    splits: np.ndarray,
    gains: np.ndarray,
    category_bitsets: np.ndarray,
    leaf_totals: np.ndarray,
    stack: np.ndarray,
) -> tuple[int, int]:
    """Grow the tree into the output arrays, and return the numbers of splits and of bitset words.

    The outputs are `splits` (max_leaves, 4) int32, `gains` (max_leaves,) float64, `category_bitsets` uint32 and
    `leaf_totals` (max_leaves, n_statistics) float64. `stack` (max_leaves + 1, 6) int64 holds the start, stop, depth,
    key, parent and side of each pending node.
    """
    n_splits = n_leaves = n_bitset_words = 0
    _push_node(stack, 0, (0, records.size, root_depth, np.int64(root_key), -1, 0))
    while n_leaves <= n_splits:  # the stack holds n_splits + 1 - n_leaves nodes
        node = stack[n_splits - n_leaves]
        start, stop, depth, key, parent, side = node[0], node[1], node[2], uint64(node[3]), node[4], node[5]
        node_records, totals = records[start:stop], leaf_totals[n_leaves]
        for statistic in range(totals.size):
            totals[statistic] = 0
        feature, rule, gain = -1, 0, 0.0
        if add_totals(node_records, totals, node_records[0].target) and can_split(
            node_records.size, depth, constraints
        ):
            feature, rule, gain = find_best_split(
                packed_bins,
                node_records,
                node_records.size,
                totals,
                key,
                layout,
                constraints,
                workspace,
                category_bitsets[n_bitset_words:],
            )
        if parent >= 0:
            splits[parent, side] = ~n_leaves if feature < 0 else n_splits
        if feature < 0:
            n_leaves += 1
            continue
        if rule < 0:
            rule, n_bitset_words = ~n_bitset_words, n_bitset_words + count_bitset_words(layout[feature, LAYOUT_N_BINS])
        splits[n_splits, SPLIT_FEATURE], splits[n_splits, SPLIT_RULE], gains[n_splits] = feature, rule, gain
        middle = start + partition_records(
            packed_bins, node_records, layout[feature], rule, category_bitsets, temporary
        )
        _push_node(
            stack, n_splits - n_leaves, (middle, stop, depth + 1, np.int64(draw_bits(key, 1)), n_splits, SPLIT_RIGHT)
        )
        _push_node(
            stack,
            n_splits - n_leaves + 1,
            (start, middle, depth + 1, np.int64(draw_bits(key, 0)), n_splits, SPLIT_LEFT),
        )
        n_splits += 1
    return n_splits, n_bitset_words


@compile_kernel
def _grow_nodes_kernel(arguments: tuple[Any, ...]) -> tuple[int, int]:
    """Call `_grow_nodes`. A kernel, unlike a subroutine, counts references to each slice, which slows small nodes."""
    return _grow_nodes(*arguments)


def grow_tree(
    sample: TreeSample,
    key: np.uint64,
    depth: int,
    layout: np.ndarray,
    constraints: ForestSplitConstraints,
    centers: np.ndarray,
) -> Trees:
    """Grow the subtree of a node at `depth` from `sample`, whose records are reordered in place.

    A node's `key` determines its features and its children's keys. For `centers`, see `RandomSplitWorkspace`.
    """
    max_leaves = min(
        max(len(sample.records) // constraints.min_samples_leaf, 1), 2 ** min(constraints.max_depth - depth, 40)
    )
    splits, gains = allocate_pooled((max_leaves, 4), np.int32), allocate_pooled((max_leaves,), np.float64)
    category_bitsets = np.empty(max_leaves * count_max_bitset_words(layout), np.uint32)
    totals = np.empty((max_leaves, constraints.n_statistics))
    temporary = allocate_pooled(sample.records.shape, RECORD)
    workspace = ForestWorkspace.build_from_layout(layout, constraints, centers)
    rows, stack = (
        (make_readonly(sample.packed_bins), sample.records, temporary),
        np.empty((max_leaves + 1, 6), np.int64),
    )
    outputs = splits, gains, category_bitsets, totals
    n_splits, n_bitset_words = _grow_nodes_kernel(
        (*rows, key, depth, make_readonly(layout), constraints, workspace, *outputs, stack)
    )
    return build_tree(splits[:n_splits], gains[:n_splits], category_bitsets[:n_bitset_words], totals[: n_splits + 1])


def build_tree(splits: np.ndarray, gains: np.ndarray, category_bitsets: np.ndarray, leaf_totals: np.ndarray) -> Trees:
    """Assemble one tree, with leaf values computed from `leaf_totals` (n_leaves, n_statistics) float64."""
    first_output = 2 if leaf_totals.shape[1] == 3 else 1  # of two classes, only the second is stored
    values = leaf_totals[:, first_output:] / leaf_totals[:, HISTOGRAM_WEIGHT, None]
    return Trees.build_single_tree(splits, gains, category_bitsets, values, leaf_totals[:, HISTOGRAM_WEIGHT])
