"""Row partitioning: each block's rows are kept sorted by node.

- `order` (n_trees, n_rows) uint16 has the sample's row indices for each tree of the round.
- `ranges` (n_nodes, 2) int32 has each node's start and stop in the flattened `order`.
- `table` (n_blocks, 7, 2) int64 lets one kernel call process several blocks. `table[block, GROUP_*]` holds an array's
  address and size, for `view_array_at_address`, except that GROUP_SHAPE holds (n_rows, n_trees).
- `feature_layout` is one row of a `FeaturePacking.layout`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import uint32, uint64

from dask_ensembles.boosting.grower.histogram_layout import LAYOUT_SPAN, LAYOUT_STRIDE
from dask_ensembles.features.binned_rows import (
    DENSE,
    LAYOUT_DEFAULT_BIN,
    LAYOUT_MASK,
    LAYOUT_N_BINS,
    LAYOUT_SHIFT,
    LAYOUT_WORD,
    BinnedRows,
)
from dask_ensembles.model.trees import goes_left, is_in_bin_range, is_in_bitset
from dask_ensembles.numerics.buffers import ThreadLocalBuffers
from dask_ensembles.numerics.intrinsics import find_sparse_bin, view_array_at_address
from dask_ensembles.numerics.jit import compile_kernel, compile_subroutine, make_readonly
from dask_ensembles.numerics.simd import partition_rows
from dask_ensembles.training_data.blocks import MAX_BLOCK_ROWS

(
    GROUP_PACKED_BINS,
    GROUP_SPARSE_STARTS,
    GROUP_SPARSE_ENTRIES,
    GROUP_GRADIENTS,
    GROUP_ROW_ORDER,
    GROUP_NODE_RANGES,
    GROUP_SHAPE,
) = range(7)
ROUTING_PARENT, ROUTING_FEATURE, ROUTING_RULE, ROUTING_LEFT_CHILD = range(4)


class BlockSample(NamedTuple):
    """The rows of one block from which a round's trees are grown."""

    bins: BinnedRows
    derivatives: np.ndarray  # (n_trees, n_rows, 2) float32 gradients and hessians
    order: np.ndarray
    rows: np.ndarray | slice  # the index in the block of each row of the sample


class BlockGroup(NamedTuple):
    """The samples of one or more blocks, as a table of array addresses."""

    table: np.ndarray
    n_rows: int
    arrays: Sequence[object]  # keeps alive the arrays whose addresses are in `table`

    @classmethod
    def build_from_sample(cls, sample: BlockSample, ranges: np.ndarray) -> BlockGroup:
        """Build the group of one block from its `sample` and node `ranges`."""
        arrays = *sample.bins, sample.derivatives.view(np.uint64), sample.order, ranges
        assert all(array.flags.c_contiguous for array in arrays)
        table = np.array([[*((array.ctypes.data, array.size) for array in arrays), sample.order.shape[::-1]]], np.int64)
        return cls(table, sample.bins.n_rows, arrays)

    @classmethod
    def concatenate_groups(cls, groups: Sequence[BlockGroup]) -> BlockGroup:
        """Join `groups` into one, without copying their samples."""
        if len(groups) == 1:
            return groups[0]
        return cls(np.concatenate([group.table for group in groups]), sum(group.n_rows for group in groups), groups)


class PendingSplits(NamedTuple):
    """Splits that the workers have not applied yet, parents before children."""

    splits: np.ndarray  # (n_splits, 4) int64, with the columns ROUTING_*
    category_bitsets: np.ndarray
    n_nodes: int

    def partition_rows(self, group: BlockGroup, layout: np.ndarray, buffers: ThreadLocalBuffers) -> None:
        """Apply the splits to the row order and node ranges of `group`. `layout` is a `FeaturePacking.layout`."""
        if len(self.splits):
            temporary = buffers.get_array("partition_temporary", MAX_BLOCK_ROWS, np.uint16)
            is_left = buffers.get_array("is_left", MAX_BLOCK_ROWS, np.uint8)
            _apply_splits(
                group.table,
                make_readonly(self.splits),
                make_readonly(self.category_bitsets),
                layout,
                temporary,
                is_left,
            )


@compile_subroutine
def _uses_lookup_table(feature_layout: np.ndarray, rule: int) -> bool:
    """Return whether to evaluate `rule` by a table: for a one-byte field that is categorical, shared or sparse."""
    return feature_layout[LAYOUT_SPAN] <= 256 and (
        rule < 0
        or feature_layout[LAYOUT_SPAN] > feature_layout[LAYOUT_N_BINS]
        or feature_layout[LAYOUT_DEFAULT_BIN] != DENSE
    )


@compile_subroutine
def _fill_lookup_table(feature_layout: np.ndarray, rule: int, category_bitsets: np.ndarray, lookup: np.ndarray) -> None:
    """Write to `lookup` (256,) uint8 whether each value of the feature's field goes left."""
    value = 0
    while value < feature_layout[LAYOUT_SPAN]:
        for bin_index in range(feature_layout[LAYOUT_N_BINS]):
            left = goes_left(bin_index, rule, category_bitsets)
            for _ in range(feature_layout[LAYOUT_STRIDE]):
                lookup[value] = left
                value += 1


@compile_subroutine
def _flag_left_rows(
    block: np.ndarray,
    rows: np.ndarray,
    feature: int,
    feature_layout: np.ndarray,
    rule: int,
    category_bitsets: np.ndarray,
    lookup: np.ndarray,
    is_left: np.ndarray,
) -> None:
    """Write to `is_left` (n,) uint8 whether each of `rows` (n,) uint16 goes left under `rule`."""
    if feature_layout[LAYOUT_DEFAULT_BIN] != DENSE:
        starts = view_array_at_address(block[GROUP_SPARSE_STARTS], np.uint32)
        entries = view_array_at_address(block[GROUP_SPARSE_ENTRIES], np.uint32)
        default = feature_layout[LAYOUT_DEFAULT_BIN]
        for j in range(uint64(rows.size)):
            is_left[j] = lookup[
                find_sparse_bin(entries, starts[rows[j]], starts[rows[j] + uint64(1)], feature, default)
            ]
        return
    packed_bins = view_array_at_address(block[GROUP_PACKED_BINS], np.uint32)[
        feature_layout[LAYOUT_WORD] * block[GROUP_SHAPE, 0] :
    ]
    shift, mask = uint32(feature_layout[LAYOUT_SHIFT]), uint32(feature_layout[LAYOUT_MASK])
    if _uses_lookup_table(feature_layout, rule):
        for j in range(uint64(rows.size)):
            is_left[j] = lookup[packed_bins[rows[j]] >> shift & uint32(255)]
    elif rule < 0:
        for j in range(uint64(rows.size)):
            is_left[j] = is_in_bitset(packed_bins[rows[j]] >> shift & mask, rule, category_bitsets)
    else:
        for j in range(uint64(rows.size)):
            is_left[j] = is_in_bin_range(packed_bins[rows[j]] >> shift & mask, rule)


@compile_kernel
def _apply_splits(
    table: np.ndarray,
    splits: np.ndarray,
    category_bitsets: np.ndarray,
    layout: np.ndarray,
    temporary: np.ndarray,
    is_left: np.ndarray,
) -> None:
    """Partition each parent's rows between its children. It is stable, so rows are always read in ascending order.

    `temporary` uint16 and `is_left` uint8 are workspaces of MAX_BLOCK_ROWS elements.
    """
    lookup = np.empty((len(splits), 256), np.uint8)
    for s in range(len(splits)):
        if _uses_lookup_table(layout[splits[s, ROUTING_FEATURE]], splits[s, ROUTING_RULE]):
            _fill_lookup_table(layout[splits[s, ROUTING_FEATURE]], splits[s, ROUTING_RULE], category_bitsets, lookup[s])
    for block in table:
        order = view_array_at_address(block[GROUP_ROW_ORDER], np.uint16)
        ranges = view_array_at_address(block[GROUP_NODE_RANGES], np.int32)
        for s in range(len(splits)):
            node = 2 * splits[s, ROUTING_PARENT]
            left = 2 * splits[s, ROUTING_LEFT_CHILD]
            feature = splits[s, ROUTING_FEATURE]
            rows = order[ranges[node] : ranges[node + 1]]
            _flag_left_rows(
                block, rows, feature, layout[feature], splits[s, ROUTING_RULE], category_bitsets, lookup[s], is_left
            )
            n_left = partition_rows(rows, is_left, temporary)
            ranges[left], ranges[left + 3] = ranges[node], ranges[node + 1]
            ranges[left + 1] = ranges[left + 2] = ranges[node] + n_left


@compile_kernel
def add_leaf_values(
    leaves: np.ndarray, values: np.ndarray, order: np.ndarray, ranges: np.ndarray, scores: np.ndarray
) -> None:
    """Add `values[i]` to `scores` (n_trees, n_rows) float64 at the rows of node `leaves[i]`. `order` is flat."""
    for i in range(leaves.size):
        start, stop, value = ranges[leaves[i], 0], ranges[leaves[i], 1], values[i]
        if start < stop:
            tree_scores, rows = scores[start // scores.shape[1]], order[start:stop]
            for j in range(uint64(rows.size)):
                tree_scores[rows[j]] += value
