"""Growth of a forest tree whose sample does not fit in memory.

The top nodes are split by streaming their rows from scratch files, until a node's rows fit. The sums are taken in the
same order as in memory, so the tree is identical. `samples` and `histogram` define the kernels' arrays.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass

import numpy as np

from dask_ensembles.features.binned_rows import LAYOUT_N_BINS
from dask_ensembles.forest.grower.grower import build_tree, can_split, grow_tree, partition_records
from dask_ensembles.forest.grower.histogram import (
    ForestSplitConstraints,
    ForestWorkspace,
    add_feature_to_group,
    add_totals,
    build_node_histograms,
)
from dask_ensembles.forest.grower.samples import RECORD, TreeSample
from dask_ensembles.forest.grower.splitting import find_best_split
from dask_ensembles.model.trees import SPLIT_LEFT, SPLIT_RIGHT, SPLIT_RULE, Trees, count_max_bitset_words
from dask_ensembles.numerics.jit import compile_kernel, make_readonly
from dask_ensembles.numerics.keyed_random import draw_bits
from dask_ensembles.runtime.base import ShardStore
from dask_ensembles.runtime.spill import SpillableArray, SpillAllocator

type _PendingNode = tuple[SpillableSample, np.uint64, int]  # a node's rows, random key and depth

CHUNK_ROWS = 2**16
_NO_SPLITS = np.empty((0, 4), np.int32), np.empty(0), np.empty(0, np.uint32)


def estimate_grower_row_bytes(n_words: int, constraints: ForestSplitConstraints) -> int:
    """Return the bytes per row of in-memory growth: the gathered chunks, their concatenation and the tree."""
    return 2 * (4 * n_words + RECORD.itemsize) + RECORD.itemsize + 24 + 4 * constraints.n_statistics


class SpillableSample:
    """A tree's sample as a sequence of chunks, each in memory or in a scratch file."""

    def __init__(self, allocator: SpillAllocator) -> None:
        self.n_rows = 0
        self._allocator = allocator
        self._chunks: list[tuple[int, SpillableArray, SpillableArray]] = []

    def append(self, chunk: TreeSample) -> None:
        """Store `chunk` after the existing rows."""
        if n_rows := len(chunk.records):
            self.n_rows += n_rows
            store_array = self._allocator.store_array
            self._chunks.append((n_rows, store_array(chunk.packed_bins), store_array(chunk.records)))

    def __iter__(self) -> Iterator[TreeSample]:
        return (TreeSample(packed_bins.load_array(), records.load_array()) for _, packed_bins, records in self._chunks)

    def drain_chunks(self, max_rows: int) -> Generator[TreeSample]:
        """Remove and yield all rows, concatenated into chunks of about `max_rows` rows."""
        self._chunks.reverse()
        while self._chunks:
            popped, n_rows = [], 0
            while self._chunks and n_rows < max_rows:
                popped.append(self._chunks.pop())
                n_rows += popped[-1][0]
            joined = TreeSample.allocate_rows(n_rows, popped[0][1].load_array().shape[1])
            while popped:
                length, packed_bins, records = popped.pop()
                n_rows -= length
                joined.packed_bins[n_rows : n_rows + length] = packed_bins.load_array()
                joined.records[n_rows : n_rows + length].view(np.uint64)[:] = records.load_array().view(np.uint64)
            joined.records["row"] = np.arange(len(joined.records), dtype=np.uint32)
            yield joined


@compile_kernel
def _accumulate_chunk(
    packed_bins: np.ndarray,
    records: np.ndarray,
    first_target: float,
    totals: np.ndarray,
    layout: np.ndarray,
    constraints: ForestSplitConstraints,
    workspace: ForestWorkspace,
) -> bool:
    """Add a chunk to `totals` and to every feature's histogram. Return whether any target is not `first_target`."""
    for feature in range(len(layout)):
        add_feature_to_group(workspace.group, 0, layout[feature], workspace.offsets[feature])
        build_node_histograms(packed_bins, records, 1, constraints, workspace)
    return add_totals(records, totals, first_target)


@compile_kernel
def _find_split_from_histograms(
    packed_bins: np.ndarray,
    empty_records: np.ndarray,
    n_rows: int,
    depth: int,
    totals: np.ndarray,
    key: int,
    layout: np.ndarray,
    constraints: ForestSplitConstraints,
    workspace: ForestWorkspace,
    category_bitset: np.ndarray,
) -> tuple[tuple[int, int, float], int, int]:
    """Return the best (feature, rule, gain) from the histograms in `workspace`, and the two children's keys."""
    split = -1, 0, 0.0
    if can_split(n_rows, depth, constraints):
        split = find_best_split(
            packed_bins, empty_records, n_rows, totals, key, layout, constraints, workspace, category_bitset
        )
    return split, draw_bits(key, 0), draw_bits(key, 1)


@compile_kernel
def _partition_chunk(
    packed_bins: np.ndarray, records: np.ndarray, feature_layout: np.ndarray, rule: int, category_bitset: np.ndarray
) -> int:
    """Move the `records` that go left under `rule` to the front, and return their count."""
    return partition_records(packed_bins, records, feature_layout, rule, category_bitset, np.empty_like(records))


@dataclass(frozen=True)
class OutOfCoreGrower:
    """A tree grower that streams each node with over `max_rows_in_memory` rows."""

    store: ShardStore
    layout: np.ndarray
    constraints: ForestSplitConstraints
    max_rows_in_memory: int
    centers: np.ndarray  # see `RandomSplitWorkspace`

    def grow_tree(self, sample: SpillableSample, key: np.uint64) -> Trees:
        """Grow one tree from `sample`, which is consumed. `key` is the root's random key."""
        # An explicit stack, as a tree can be very deep. It holds nodes to grow, and splits that await their subtrees.
        stack: list[_PendingNode | Trees] = [(sample, key, 0)]
        subtrees: list[Trees] = []
        while stack:
            self.store.raise_if_closed()
            if isinstance(item := stack.pop(), Trees):
                subtrees[-2:] = [_join_subtrees(item, *subtrees[-2:])]
                continue
            sample, key, depth = item
            if sample.n_rows <= self.max_rows_in_memory:
                chunks = sample.drain_chunks(sample.n_rows)
                subtrees.append(grow_tree(next(chunks), key, depth, self.layout, self.constraints, self.centers))
                chunks.close()  # frees the rows before the next node is loaded
                continue
            node, children = self._split_node(sample, key, depth)
            if children:
                stack += [node, *reversed(children)]
            else:
                subtrees.append(node)
        return subtrees[0]

    def _split_node(self, sample: SpillableSample, key: np.uint64, depth: int) -> tuple[Trees, list[_PendingNode]]:
        """Stream one node. Return its split and its two children, or a leaf and no children."""
        layout, constraints, first = make_readonly(self.layout), self.constraints, next(iter(sample))
        workspace = ForestWorkspace.build_from_layout(layout, constraints, self.centers, all_features=True)
        totals = np.zeros(constraints.n_statistics)
        is_impure = False
        for chunk in sample:
            self.store.raise_if_closed()
            arrays = make_readonly(chunk.packed_bins), make_readonly(chunk.records)
            is_impure |= _accumulate_chunk(*arrays, first.records["target"][0], totals, layout, constraints, workspace)
        category_bitset = np.empty(count_max_bitset_words(layout), np.uint32)
        arrays = make_readonly(first.packed_bins), np.empty(0, RECORD)
        (feature, rule, gain), *keys = _find_split_from_histograms(
            *arrays, sample.n_rows, depth, totals, key, layout, constraints, workspace, category_bitset
        )
        if feature < 0 or not is_impure:
            return build_tree(*_NO_SPLITS, totals[None]), []
        child_samples = [SpillableSample(self.store.create_allocator(0)) for _ in keys]
        for packed_bins, records in sample.drain_chunks(CHUNK_ROWS):
            n_left = _partition_chunk(make_readonly(packed_bins), records, layout[feature], rule, category_bitset)
            for child, child_records in zip(child_samples, np.split(records, [n_left]), strict=True):
                child_bins = packed_bins[child_records["row"]]
                child_records["row"] = np.arange(len(child_records))
                child.append(TreeSample(child_bins, child_records))
        n_bitset_words = -(-layout[feature, LAYOUT_N_BINS] // 32) if rule < 0 else 0
        node = build_tree(
            np.array([[feature, rule, 0, 0]]), np.array([gain]), category_bitset[:n_bitset_words], totals[None][:0]
        )
        return node, [
            (child, np.uint64(child_key), depth + 1) for child, child_key in zip(child_samples, keys, strict=True)
        ]


def _join_subtrees(root: Trees, left: Trees, right: Trees) -> Trees:
    """Return the tree that has the single split `root` above the subtrees `left` and `right`."""
    joined = Trees.concatenate_trees([root, left, right])
    for side, (first, first_leaf, first_word), (stop, _, _) in zip(
        (SPLIT_LEFT, SPLIT_RIGHT), joined.starts[1:], joined.starts[2:], strict=False
    ):
        splits = joined.splits[first:stop]
        splits[:, SPLIT_LEFT:] += np.where(splits[:, SPLIT_LEFT:] < 0, -first_leaf, first).astype(np.int32)
        splits[splits[:, SPLIT_RULE] < 0, SPLIT_RULE] -= first_word
        joined.splits[0, side] = first if len(splits) else ~first_leaf
    return joined._replace(starts=joined.starts[[0, -1]])
