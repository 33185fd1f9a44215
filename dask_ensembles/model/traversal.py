"""Tree traversal over binned rows, by one of two algorithms.

Vectorized traversal, for small trees, applies every split to every row of a tile. `labels` (n,) uint8 tracks each
row's node: a left child keeps its parent's label, and a right child takes the index of the split plus one.

Row-wise traversal partitions the rows at the top levels, then moves each row down its own path. `nodes` (n,) int32
holds each row's split index, or the complement of its leaf index. `steps` (flat uint32) holds copies of the splits
with the feature's offset in `packed_bins`, which saves a dependent load per row. In a bytewise tree, which has only
thresholds on one-byte features, the offset is in bytes and a step has no shift or mask.

`starts`, `splits`, `category_bitsets` and `values` are the arrays of `Trees`. `packed_bins` is (n_words, n_rows)
uint32, `feature_layout` is one row of `layout`, and `raw_predictions` is (n_outputs, n_rows) float64.
"""

from typing import NamedTuple

import numpy as np
from numba import int32, int64, uint8, uint32, uint64

from dask_ensembles.features.binned_rows import LAYOUT_MASK, LAYOUT_N_BINS, LAYOUT_SHIFT, LAYOUT_WORD, BinnedRows
from dask_ensembles.model.trees import (
    SPLIT_FEATURE,
    SPLIT_LEFT,
    SPLIT_RIGHT,
    SPLIT_RULE,
    START_BITSET,
    START_LEAF,
    START_SPLIT,
    Trees,
    goes_left,
    is_in_bin_range,
)
from dask_ensembles.numerics.jit import compile_kernel, compile_subroutine, make_readonly
from dask_ensembles.numerics.simd import partition_rows

VECTORIZED_TILE_ROWS = 2048
MAX_VECTORIZED_SPLITS = 255
# Measured costs per row, relative to a threshold on a one-byte feature.
SMALL_BITSET_COST, OTHER_RULE_COST, ROWWISE_STEP_COST, SPLIT_COST_IN_ROWS = 5, 35, 70, 500
ROWWISE_TILE_ROWS = 128
CHUNK_ROWS, MIN_PARTITION_ROWS = 2**12, 64  # a chunk's words stay in cache together with a large tree
STEPS_PER_ROW = 10
MAX_DENSIFIED_FEATURES = 256
_STEP_OFFSET, _STEP_SHIFT, _STEP_MASK, _BYTE_STEP_WIDTH, _FULL_STEP_WIDTH = SPLIT_FEATURE, 4, 5, 4, 6
ALL_ROWS = make_readonly(np.arange(2**16, dtype=np.uint16))


@compile_subroutine
def _is_small_bitset(rule: int, feature_layout: np.ndarray) -> bool:
    return rule < 0 and feature_layout[LAYOUT_N_BINS] <= 32


@compile_subroutine
def _is_byte_threshold(rule: int, feature_layout: np.ndarray) -> bool:
    return 0 <= rule < 512 and feature_layout[LAYOUT_MASK] == 255


@compile_kernel
def is_vectorized_faster(starts: np.ndarray, splits: np.ndarray, layout: np.ndarray, n_rows: int) -> bool:
    """Return whether vectorized traversal is possible, and estimated to be faster for `n_rows` rows."""
    vectorized_cost = rowwise_cost = 0.0
    for tree in range(len(starts) - 1):
        n_splits = starts[tree + 1, START_SPLIT] - starts[tree, START_SPLIT]
        if n_splits > MAX_VECTORIZED_SPLITS:
            return False
        rowwise_cost += ROWWISE_STEP_COST * np.log2(n_splits + 1)
    if SPLIT_COST_IN_ROWS * len(splits) > rowwise_cost * n_rows:
        return False
    for split in splits:
        rule, feature_layout = split[SPLIT_RULE], layout[split[SPLIT_FEATURE]]
        cost = (
            1
            if _is_byte_threshold(rule, feature_layout)
            else SMALL_BITSET_COST
            if _is_small_bitset(rule, feature_layout)
            else OTHER_RULE_COST
        )
        vectorized_cost += cost + SPLIT_COST_IN_ROWS / n_rows
    return vectorized_cost < rowwise_cost


@compile_subroutine
def _split_by_threshold(column: np.ndarray, rule: int, label: int, right_label: int, labels: np.ndarray) -> None:
    """Give `right_label` to the rows with `label` whose bin in `column` (n,) uint8 goes right under `rule`."""
    low, span = uint8(rule & 1), uint8(min(rule >> 1, 255 - (rule & 1)))
    for i in range(uint64(labels.size)):
        labels[i] = right_label if (labels[i] == label) & (uint8(column[i] - low) > span) else labels[i]


@compile_subroutine
def _split_by_small_bitset(column: np.ndarray, bitset: int, label: int, right_label: int, labels: np.ndarray) -> None:
    """Give `right_label` to the rows with `label` whose bin in `column` (n,) uint8 is not in the 32-bit `bitset`."""
    for i in range(uint64(labels.size)):
        labels[i] = (
            right_label if (labels[i] == label) & (uint32(bitset >> uint32(column[i] & 31)) & 1 == 0) else labels[i]
        )


class _TraversalWorkspace(NamedTuple):
    """The temporary arrays of vectorized traversal."""

    columns: np.ndarray  # (n_slots, tile_rows) uint8: the features unpacked for this tile so far
    slots: np.ndarray  # (n_features, 2) int64: the start of the last tile that used the feature, and its slot
    split_labels: np.ndarray  # (256,) uint8: the label of the rows that reach each split
    leaf_values: np.ndarray  # (width, 256) float64: the leaf values for each final label


@compile_subroutine
def _traverse_tile(
    splits: np.ndarray,
    category_bitsets: np.ndarray,
    values: np.ndarray,
    layout: np.ndarray,
    packed_bins: np.ndarray,
    start: int,
    n_slots: int,
    workspace: _TraversalWorkspace,
    labels: np.ndarray,
) -> int:
    """Fill `labels` and `workspace.leaf_values` for one tree and the tile of rows from `start`.

    `n_slots` is the number of `workspace.columns` in use. Return its new value.
    """
    for i in range(uint64(labels.size)):
        labels[i] = 0
    for output in range(values.shape[1]):
        workspace.leaf_values[output, 0] = values[0, output]
    for node in range(len(splits)):
        feature = splits[node, SPLIT_FEATURE]
        rule = splits[node, SPLIT_RULE]
        label = workspace.split_labels[node]
        right_label = uint8(node + 1)
        feature_layout = layout[feature]
        source = packed_bins[feature_layout[LAYOUT_WORD], start:]
        shift = uint32(feature_layout[LAYOUT_SHIFT])
        mask = uint32(feature_layout[LAYOUT_MASK])
        is_new = workspace.slots[feature, 0] != start
        if is_new:
            workspace.slots[feature, 0], workspace.slots[feature, 1], n_slots = start, n_slots, n_slots + 1
        column = workspace.columns[workspace.slots[feature, 1]]
        for i in range(uint64(labels.size if is_new else 0)):
            column[i] = uint8(uint32(source[i]) >> (shift & uint32(31)))
        if _is_byte_threshold(rule, feature_layout):
            _split_by_threshold(column, rule, label, right_label, labels)
        elif _is_small_bitset(rule, feature_layout):
            _split_by_small_bitset(column, category_bitsets[~rule], label, right_label, labels)
        else:
            for i in range(uint64(labels.size)):
                goes_right = (labels[i] == label) & (not goes_left(source[i] >> shift & mask, rule, category_bitsets))
                labels[i] = right_label if goes_right else labels[i]
        for child, child_label in ((splits[node, SPLIT_LEFT], label), (splits[node, SPLIT_RIGHT], right_label)):
            if child >= 0:
                workspace.split_labels[child] = child_label
            for output in range(values.shape[1] if child < 0 else 0):
                workspace.leaf_values[output, child_label] = values[~child, output]
    return n_slots


@compile_kernel
def traverse_vectorized(
    starts: np.ndarray,
    splits: np.ndarray,
    category_bitsets: np.ndarray,
    values: np.ndarray,
    layout: np.ndarray,
    packed_bins: np.ndarray,
    raw_predictions: np.ndarray,
) -> None:
    """Add each tree's leaf values to `raw_predictions` for all rows. No tree may have over 255 splits."""
    n_rows, width, label_buffer = packed_bins.shape[1], values.shape[1], np.empty(VECTORIZED_TILE_ROWS, np.uint8)
    columns = np.empty((min(len(layout), len(splits)), min(VECTORIZED_TILE_ROWS, n_rows)), np.uint8)
    workspace = _TraversalWorkspace(
        columns, np.full((len(layout), 2), -1), np.zeros(256, np.uint8), np.zeros((width, 256))
    )
    for start in range(0, n_rows, VECTORIZED_TILE_ROWS):
        labels, n_slots = label_buffer[: n_rows - start], 0
        for tree in range(len(starts) - 1):
            tree_splits = splits[starts[tree, START_SPLIT] : starts[tree + 1, START_SPLIT]]
            tree_bitsets, tree_values = (
                category_bitsets[starts[tree, START_BITSET] :],
                values[starts[tree, START_LEAF] :],
            )
            n_slots = _traverse_tile(
                tree_splits, tree_bitsets, tree_values, layout, packed_bins, start, n_slots, workspace, labels
            )
            for output in range(width):
                out = raw_predictions[tree * width % len(raw_predictions) + output, start:]
                table = workspace.leaf_values[output]
                for i in range(uint64(labels.size)):
                    out[i] += table[labels[i]]


@compile_subroutine
def _make_step(
    split: np.ndarray, layout: np.ndarray, n_rows: int, is_bytewise: bool, steps: np.ndarray, slot: int
) -> None:
    """Write the step for `split` (4,) int32 to index `slot` of `steps`."""
    feature_layout = layout[uint64(split[SPLIT_FEATURE])]
    step = uint64(slot * (_BYTE_STEP_WIDTH if is_bytewise else _FULL_STEP_WIDTH))
    for column in (SPLIT_RULE, SPLIT_LEFT, SPLIT_RIGHT):
        steps[step + uint64(column)] = split[column]
    if is_bytewise:
        steps[step + uint64(_STEP_OFFSET)] = 4 * feature_layout[LAYOUT_WORD] * n_rows + (
            feature_layout[LAYOUT_SHIFT] >> 3
        )
    else:
        steps[step + uint64(_STEP_OFFSET)] = feature_layout[LAYOUT_WORD] * n_rows
        steps[step + uint64(_STEP_SHIFT)] = feature_layout[LAYOUT_SHIFT]
        steps[step + uint64(_STEP_MASK)] = feature_layout[LAYOUT_MASK]


@compile_subroutine
def _descend_one_level(
    steps: np.ndarray,
    is_bytewise: bool,
    category_bitsets: np.ndarray,
    packed_bins: np.ndarray,
    all_bytes: np.ndarray,
    rows: np.ndarray,
    nodes: np.ndarray,
) -> bool:
    """Move all `rows` down one level, so that their loads overlap. Return whether any has reached a leaf.

    `packed_bins` is flat here, and `all_bytes` is its uint8 view.
    """
    sign_bits, width = 0, uint64(_BYTE_STEP_WIDTH if is_bytewise else _FULL_STEP_WIDTH)
    for j in range(uint64(rows.size)):
        step = uint64(uint32(nodes[j])) * width
        offset, rule = uint64(steps[step + uint64(_STEP_OFFSET)]), int32(steps[step + uint64(SPLIT_RULE)])
        if is_bytewise:
            left = is_in_bin_range(all_bytes[offset + uint64(4) * rows[j]], rule)
        else:
            value = (
                packed_bins[offset + rows[j]] >> steps[step + uint64(_STEP_SHIFT)] & steps[step + uint64(_STEP_MASK)]
            )
            left = goes_left(value, rule, category_bitsets) if category_bitsets.size else is_in_bin_range(value, rule)
        nodes[j] = child = int32(steps[step + uint64(SPLIT_RIGHT) - uint64(left)])
        sign_bits |= child
    return sign_bits < 0


@compile_subroutine
def _remove_finished_rows(rows: np.ndarray, nodes: np.ndarray, leaves: np.ndarray) -> int:
    """Record finished `rows` in `leaves` (n_rows,) uint32. Move the others to the front and return their count."""
    n_active = uint64(0)
    for j in range(uint64(rows.size)):
        row, node = rows[j], nodes[j]
        leaves[row], rows[n_active], nodes[n_active] = ~node, row, node
        n_active += uint64(node >= 0)
    count: int = int64(n_active)
    return count


@compile_subroutine
def _partition_top_levels(
    splits: np.ndarray,
    category_bitsets: np.ndarray,
    layout: np.ndarray,
    packed_bins: np.ndarray,
    rows: np.ndarray,
    nodes: np.ndarray,
    is_left: np.ndarray,
    temporary: np.ndarray,
    ends: np.ndarray,
) -> None:
    """Partition `rows` (n,) uint16 down to nodes of under MIN_PARTITION_ROWS rows, and fill `nodes`.

    Near the root, this is faster than moving each row. `is_left` uint8, `temporary` uint16 and `ends` int32 are
    workspaces of n elements.
    """
    start, nodes[0], ends[0] = 0, 0 if len(splits) else -1, rows.size
    while start < rows.size:
        node, node_rows = nodes[start], rows[start : ends[start]]
        if node < 0 or node_rows.size < MIN_PARTITION_ROWS:
            for j in range(uint64(start), uint64(start + node_rows.size)):
                nodes[j] = node
            start += node_rows.size
            continue
        feature_layout, rule = layout[splits[node, SPLIT_FEATURE]], splits[node, SPLIT_RULE]
        column = packed_bins[feature_layout[LAYOUT_WORD]]
        shift = uint32(feature_layout[LAYOUT_SHIFT])
        mask = uint32(feature_layout[LAYOUT_MASK])
        for j in range(uint64(node_rows.size)):
            is_left[j] = goes_left(column[node_rows[j]] >> shift & mask, rule, category_bitsets)
        middle = start + partition_rows(node_rows, is_left, temporary)
        if middle < ends[start]:
            nodes[middle], ends[middle] = splits[node, SPLIT_RIGHT], ends[start]
        if middle > start:
            nodes[start], ends[start] = splits[node, SPLIT_LEFT], middle


@compile_kernel
def _traverse_rowwise(
    starts: np.ndarray,
    splits: np.ndarray,
    category_bitsets: np.ndarray,
    values: np.ndarray,
    layout: np.ndarray,
    packed_bins: np.ndarray,
    rows: np.ndarray,
    raw_predictions: np.ndarray,
) -> None:
    """Add each tree's leaf values to `raw_predictions` for `rows` (n,) uint16."""
    n_rows, width, flat_words = packed_bins.shape[1], values.shape[1], packed_bins.reshape(-1)
    size, leaves = min(rows.size, CHUNK_ROWS), np.empty(n_rows, np.uint32)
    nodes, ends, is_left = np.empty(size, np.int32), np.empty(size, np.int32), np.empty(size, np.uint8)
    order, temporary = np.empty(size, np.uint16), np.empty(size, np.uint16)
    max_steps = min(len(splits), STEPS_PER_ROW * rows.size)
    steps = np.empty(max(max_steps, ROWWISE_TILE_ROWS) * _FULL_STEP_WIDTH, np.uint32)
    all_bytes = flat_words.view(np.uint8)
    has_only_bytes = all_bytes.size <= 2**32
    for feature_layout in layout:
        has_only_bytes &= feature_layout[LAYOUT_MASK] <= 255
    for tree in range(len(starts) - 1):
        tree_splits = splits[starts[tree, START_SPLIT] : starts[tree + 1, START_SPLIT]]
        tree_bitsets = category_bitsets[starts[tree, START_BITSET] : starts[tree + 1, START_BITSET]]
        tree_values = values[starts[tree, START_LEAF] :]
        has_all_steps = len(tree_splits) <= max_steps  # a few rows visit little of a large tree: build steps on demand
        is_bytewise = has_only_bytes and not tree_bitsets.size
        for node in range(len(tree_splits) if has_all_steps else 0):
            _make_step(tree_splits[node], layout, n_rows, is_bytewise, steps, node)
        for first in range(0, rows.size, CHUNK_ROWS):
            chunk = rows[first : first + CHUNK_ROWS]
            for j in range(uint64(chunk.size)):
                order[j] = chunk[j]
            _partition_top_levels(
                tree_splits, tree_bitsets, layout, packed_bins, order[: chunk.size], nodes, is_left, temporary, ends
            )
            for start in range(0, chunk.size, ROWWISE_TILE_ROWS):
                active, tile_nodes = order[start : min(start + ROWWISE_TILE_ROWS, chunk.size)], nodes[start:]
                n_active = _remove_finished_rows(active, tile_nodes, leaves)
                while n_active:
                    for j in range(0 if has_all_steps else n_active):
                        _make_step(tree_splits[tile_nodes[j]], layout, n_rows, is_bytewise, steps, j)
                        tile_nodes[j] = j
                    if _descend_one_level(
                        steps, is_bytewise, tree_bitsets, flat_words, all_bytes, active[:n_active], tile_nodes
                    ):
                        n_active = _remove_finished_rows(active[:n_active], tile_nodes, leaves)
            for output in range(width):
                out = raw_predictions[tree * width % len(raw_predictions) + output]
                for row in chunk:
                    out[row] += tree_values[leaves[row], output]


def add_tree_predictions(
    trees: Trees, layout: np.ndarray, bins: BinnedRows, raw_predictions: np.ndarray, rows: np.ndarray | None = None
) -> None:
    """Add each tree's leaf values to `raw_predictions` (n_outputs, n_rows), for the uint16 `rows` or for all rows.

    Trees with fewer than n_outputs values per leaf cycle through the outputs.
    """
    batch_size = trees.n_trees
    if bins.has_sparse:  # a few trees at a time, to limit the number of densified features
        trees_per_round = max(len(raw_predictions) // trees.values.shape[1], 1)
        batch_size = trees_per_round * max(
            1, MAX_DENSIFIED_FEATURES * trees.n_trees // (trees_per_round * len(trees.splits) + 1)
        )
    for first in range(0, trees.n_trees, max(batch_size, 1)):
        batch = (
            trees if batch_size >= trees.n_trees else trees.slice_trees(first, min(first + batch_size, trees.n_trees))
        )
        packed_bins, dense_layout = bins.densify_features(layout, batch.splits[:, SPLIT_FEATURE])
        arrays = [make_readonly(array) for array in (batch.starts, batch.splits, batch.category_bitsets, batch.values)]
        if rows is None and is_vectorized_faster(arrays[0], arrays[1], dense_layout, bins.n_rows):
            traverse_vectorized(*arrays, dense_layout, packed_bins, raw_predictions)
        else:
            _traverse_rowwise(
                *arrays,
                dense_layout,
                packed_bins,
                make_readonly(ALL_ROWS[: bins.n_rows] if rows is None else rows),
                raw_predictions,
            )
