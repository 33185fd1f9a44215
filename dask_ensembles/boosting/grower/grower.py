"""The driver that grows one round's trees, level by level, under any grow policy.

For each level it requests histograms from the blocks, finds the nodes' best splits and creates their children. The
splits travel to the workers with the next request.
"""

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from dask.utils import format_bytes

from dask_ensembles.boosting.grower.class_splitting import find_class_splits
from dask_ensembles.boosting.grower.constraints import InteractionConstraints
from dask_ensembles.boosting.grower.fixed_point import MAX_PACKED_ROWS
from dask_ensembles.boosting.grower.gain_bounds import find_splits
from dask_ensembles.boosting.grower.histogram import BuildHistogramsTask, HistogramRequest, PartialHistograms
from dask_ensembles.boosting.grower.histogram_layout import HistogramLayout
from dask_ensembles.boosting.grower.nodes import (
    NO_INDEX,
    NODE_DTYPE,
    GrownTrees,
    SplitConstraints,
    expand_level,
    store_category_bitsets,
)
from dask_ensembles.boosting.grower.prefix_sums import HistogramBatch, store_histograms
from dask_ensembles.boosting.grower.row_partition import PendingSplits
from dask_ensembles.boosting.grower.splitting import SplitContext, SplitWorkspace, find_shared_splits
from dask_ensembles.dataset.groups import find_group_starts
from dask_ensembles.errors import InputError
from dask_ensembles.model.trees import count_max_bitset_words
from dask_ensembles.numerics.buffers import grow_buffer
from dask_ensembles.numerics.jit import make_readonly
from dask_ensembles.numerics.keyed_random import RandomStream, make_key
from dask_ensembles.runtime.base import ReduceBlocks
from dask_ensembles.runtime.reduction import ThreadPool
from dask_ensembles.settings import get_local_thread_count

DEPTHWISE, LEAFWISE, SYMMETRIC = "depthwise", "leafwise", "symmetric"
GINI = "gini"
BATCH_BYTES = 2**25  # limit on the histograms that one thread builds at once
MAX_CACHE_BYTES = 2**27  # limit on cached histograms; both children of an uncached parent are built from rows
MAX_LEVEL_BYTES = 2**31  # limit on a level with shared splits, whose histograms are all needed at once
MIN_BINS_PER_THREAD, MAX_THREADS = 40_000, 8
DEFER_GAIN_FRACTION = 0.85  # of the previous tree's minimum gain; splits below it are deferred
_ALL_ALLOWED = np.empty((0, 0), bool)


@dataclass(frozen=True)
class GrowerConfig:
    """The parameters of tree growth that are constant during a fit."""

    layout: np.ndarray
    seed: int
    n_rows: int
    n_roots: int
    max_depth: int
    constraints: SplitConstraints
    monotonic_signs: np.ndarray  # (n_features,) int64 monotonic constraints: 1 increasing, -1 decreasing, 0 none
    features_per_node: int
    policy: str = DEPTHWISE
    max_leaves: int | None = None
    interactions: InteractionConstraints | None = None
    class_criterion: str | None = None  # if set, the roots are the classes of a single tree

    @property
    def shares_splits(self) -> bool:
        """Whether a group of nodes gets one split: a level of a symmetric tree, or the classes of one node."""
        return self.policy == SYMMETRIC or self.class_criterion is not None


def select_best_first_splits(config: GrowerConfig, nodes: np.ndarray) -> np.ndarray:
    """Return the indices of the nodes that best-first growth splits within `max_leaves`, in order of splitting.

    Only the splits found so far are considered. A node that is left out now is never selected later.
    """
    assert config.max_leaves is not None
    selected, depths = list[int](), nodes["depth"] * (config.policy != LEAFWISE)
    priorities = list(
        zip(depths.tolist(), (-nodes["gain"]).tolist(), nodes["key"].tolist(), range(len(nodes)), strict=True)
    )
    has_split, left_children = (nodes["feature"] != NO_INDEX).tolist(), nodes["left"].tolist()
    for root in range(config.n_roots):
        heap, limit = [priorities[root]] * has_split[root], len(selected) + config.max_leaves - 1
        while heap and len(selected) < limit:
            selected.append(node := heapq.heappop(heap)[-1])
            for child in (left_children[node], left_children[node] + 1) if left_children[node] != NO_INDEX else ():
                if has_split[child]:
                    heapq.heappush(heap, priorities[child])
    return np.array(selected, np.int64)


def compute_nodes_per_batch(bin_layout: HistogramLayout, max_rows: int) -> int:
    """Return how many nodes' histograms fit in BATCH_BYTES, if the largest node has `max_rows` rows."""
    return max(1, BATCH_BYTES // (bin_layout.n_bins * (16 if max_rows <= MAX_PACKED_ROWS else 40)))


class TreeGrower:
    """The grower of one fit, which reuses its node table and histogram cache from round to round."""

    _pending: np.ndarray

    def __init__(self, config: GrowerConfig, reduce_blocks: ReduceBlocks) -> None:
        self._config, self._reduce_blocks, self._thread_pool = config, reduce_blocks, ThreadPool()
        self._layout, self._signs = make_readonly(config.layout), make_readonly(config.monotonic_signs)
        self._n_threads = min(get_local_thread_count(), MAX_THREADS)
        self._n_statistics = 2 + (config.n_rows > MAX_PACKED_ROWS)
        self._nodes, self._cache_buffer = np.zeros(2 * config.n_roots, NODE_DTYPE), np.empty(0, np.int64)
        self._bitsets, self._defer_gain = np.empty(0, np.uint32), 0.0
        self._workspaces = [SplitWorkspace.build_from_layout(config.layout) for _ in range(self._n_threads)]
        self._max_bitset_words = count_max_bitset_words(config.layout)
        roots = self._roots = np.zeros(config.n_roots, NODE_DTYPE)
        roots["tree"] = np.arange(config.n_roots)
        roots["parent"] = roots["feature"] = roots["left"] = NO_INDEX
        roots["lower"], roots["upper"] = -config.constraints.max_delta_step, config.constraints.max_delta_step
        self._root_jobs = np.column_stack([roots["tree"], roots["left"]])

    def grow_trees(
        self,
        round_index: int,
        bin_layout: HistogramLayout,
        scales: np.ndarray,
        root_histograms: PartialHistograms | None = None,
    ) -> GrownTrees:
        """Grow one tree per root from the blocks' current gradients, with the fixed-point `scales` (n_roots, 2).

        `root_histograms` are those of the first batch of roots, if the caller has already built them.
        """
        config = self._config
        self._start_round(round_index, bin_layout, scales)
        self._find_level_splits(0, self._root_jobs, config.n_rows, root_histograms)
        first = 0
        while len(parents := np.arange(first, self._n_nodes) if config.max_leaves is None else self._select_parents()):
            first = self._n_nodes
            jobs, max_rows = self._split_nodes(parents)
            if len(jobs):
                self._find_level_splits(first, jobs, max_rows)
            elif config.max_leaves is None:
                break
        nodes = self._nodes[: self._n_nodes].view(np.int64).copy().view(NODE_DTYPE)  # records copy slowly, by field
        if config.max_leaves is None:
            is_leaf = nodes["left"] == NO_INDEX
            return GrownTrees(nodes, (~is_leaf).nonzero()[0], is_leaf.nonzero()[0], self._copy_bitsets())
        internal, is_internal = select_best_first_splits(config, nodes), np.zeros(len(nodes), bool)
        is_full = len(internal) == config.n_roots * (config.max_leaves - 1)
        self._defer_gain = (
            DEFER_GAIN_FRACTION * nodes["gain"][internal].min() if is_full and config.policy == LEAFWISE else 0.0
        )
        is_internal[internal] = True
        reached = np.append(self._roots["tree"], nodes["left"][internal, None] + [0, 1])
        return GrownTrees(nodes, internal, reached[~is_internal[reached]], self._copy_bitsets())

    def take_pending_splits(self) -> PendingSplits:
        """Return the splits that have not been sent to the workers, and mark them as sent."""
        splits, self._pending = self._pending, self._pending[:0]
        return PendingSplits(make_readonly(splits), make_readonly(self._copy_bitsets()), self._n_nodes)

    def _copy_bitsets(self) -> np.ndarray:
        return self._bitsets[: self._n_bitset_words].copy()

    def _start_round(self, round_index: int, bin_layout: HistogramLayout, scales: np.ndarray) -> None:
        """Reset the node table to the roots of round `round_index`."""
        config, roots = self._config, self._roots
        self._bin_layout, self._scales = bin_layout, make_readonly(scales)
        self._n_nodes, self._n_bitset_words, self._pending = config.n_roots, 0, np.empty((0, 4), np.int64)
        self._max_slots = (
            2**62 if config.shares_splits else MAX_CACHE_BYTES // (8 * self._n_statistics * bin_layout.n_bins)
        )
        trees = [0] * config.n_roots if config.class_criterion else range(config.n_roots)
        roots["key"] = [make_key(config.seed, RandomStream.NODE_FEATURES, round_index, tree) for tree in trees]
        roots["units"] = 1 / scales
        roots["slot"] = [tree if tree < self._max_slots else NO_INDEX for tree in range(len(roots))]
        self._nodes[: config.n_roots] = roots
        self._reserve_slots(min(config.n_roots, self._max_slots))

    def _select_parents(self) -> np.ndarray:
        """Return the nodes to split next. Deferring those with a gain below `_defer_gain` does not change the tree."""
        nodes = self._nodes[: self._n_nodes]
        selected = select_best_first_splits(self._config, nodes)
        selected = selected.compress(nodes["left"][selected] == NO_INDEX)
        is_likely = nodes["gain"][selected] >= self._defer_gain
        if not is_likely.any():
            self._defer_gain = 0.0
            return selected
        nodes["slot"][selected[~is_likely]] = NO_INDEX
        return selected.compress(is_likely)

    def _split_nodes(self, parents: np.ndarray) -> tuple[np.ndarray, int]:
        """Split `parents`. Return the next level's histogram jobs and the row count of its largest node."""
        config, first = self._config, self._n_nodes
        self._nodes = grow_buffer(self._nodes, first + 2 * len(parents))
        splits, jobs = np.empty((len(parents), 4), np.int64), np.empty((2 * len(parents), 2), np.int64)
        min_split_rows = 0 if config.class_criterion else 2 * config.constraints.min_samples_leaf
        sizes = first, config.max_depth, min_split_rows, self._max_slots, config.shares_splits
        n_splits, n_jobs, n_slots, max_rows = expand_level(
            self._nodes, parents, self._signs, config.constraints, *sizes, splits, jobs
        )
        self._n_nodes += 2 * n_splits
        self._pending = np.concatenate([self._pending, splits[:n_splits]]) if len(self._pending) else splits[:n_splits]
        self._reserve_slots(n_slots)
        return jobs[:n_jobs], max_rows

    def _reserve_slots(self, n_slots: int) -> None:
        """Size the histogram cache for `n_slots` nodes, followed by one temporary slot per thread."""
        node_words, self._first_temporary_slot = self._n_statistics * (self._bin_layout.n_bins + 1), n_slots
        if self._config.shares_splits and 8 * node_words * n_slots > MAX_LEVEL_BYTES:
            raise InputError(
                f"one level of these trees needs {format_bytes(8 * node_words * n_slots)} of histograms; the limit is "
                f"{format_bytes(MAX_LEVEL_BYTES)}. Lower max_depth or max_bins"
            )
        n_words = (n_slots + self._n_threads) * node_words
        self._cache_buffer = grow_buffer(self._cache_buffer, n_words, growth_factor=1)
        self._histograms = self._cache_buffer[:n_words].reshape(-1, self._n_statistics, self._bin_layout.n_bins + 1)

    def _find_level_splits(
        self, first_node: int, jobs: np.ndarray, max_rows: int, prebuilt: PartialHistograms | None = None
    ) -> None:
        """Build the histograms of `jobs` in batches, and find the best splits of the nodes from `first_node` on."""
        config, bin_layout, nodes, histograms = self._config, self._bin_layout, self._nodes, self._histograms
        context, batch_size = self._build_split_context(first_node), compute_nodes_per_batch(bin_layout, max_rows)

        def process_jobs(
            batch_jobs: np.ndarray, partials: PartialHistograms, start: int, stop: int, thread: int
        ) -> None:
            batch = HistogramBatch.build_from_partials(batch_jobs, partials, bin_layout.total_range)
            if config.shares_splits:
                store_histograms(batch, start, stop, histograms, nodes, config.constraints)
            else:
                slot, workspace = self._first_temporary_slot + thread, self._workspaces[thread]
                find_splits(batch, start, stop, slot, histograms, nodes, context, config.constraints, workspace)

        for start in range(0, len(jobs), batch_size):
            batch_jobs = jobs[start : start + batch_size]
            request = HistogramRequest(bin_layout.key, make_readonly(batch_jobs[:, 0]), self._scales, max_rows)
            partials = prebuilt or self._reduce_blocks(BuildHistogramsTask(self.take_pending_splits(), request))
            self._run_in_threads(partial(process_jobs, batch_jobs, partials), len(batch_jobs))
            prebuilt = None
            del partials  # frees them before the next batch is built
        if config.shares_splits:
            self._find_group_splits(np.sort(jobs[jobs != NO_INDEX]), context)
        if self._max_bitset_words:
            self._bitsets = grow_buffer(self._bitsets, self._n_bitset_words + context.category_bitsets.size)
            bitset_arrays = context.category_bitsets, self._layout, self._bitsets
            self._n_bitset_words = store_category_bitsets(nodes, first_node, *bitset_arrays, self._n_bitset_words)

    def _build_split_context(self, first_node: int) -> SplitContext:
        """Return the split context of the nodes from `first_node` on."""
        config, bin_layout, allowed = self._config, self._bin_layout, _ALL_ALLOWED
        if config.interactions is not None:
            allowed = config.interactions.get_allowed_features(
                self._nodes, np.arange(first_node, self._n_nodes), bin_layout.features
            )
        category_bitsets = np.empty((self._n_nodes - first_node, self._max_bitset_words), np.uint32)
        features = bin_layout.features, bin_layout.offsets, self._layout, self._signs
        return SplitContext(*features, config.features_per_node, first_node, allowed, category_bitsets)

    def _find_group_splits(self, level: np.ndarray, context: SplitContext) -> None:
        """Find one split for each group among the node indices `level`."""
        config = self._config
        groups = self._nodes["key" if config.class_criterion else "tree"][level]
        order = np.argsort(groups, kind="stable")
        members, starts = level[order], find_group_starts(groups[order])

        def search_group_range(first: int, stop: int, thread: int) -> None:
            arguments = members, starts[first : stop + 1], self._histograms, self._nodes, context, config.constraints
            if config.class_criterion is None:
                find_shared_splits(*arguments, self._workspaces[thread])
            else:
                find_class_splits(*arguments, self._workspaces[thread], config.class_criterion == GINI)

        self._run_in_threads(search_group_range, len(starts) - 1)
        first_members = members[starts[:-1]].repeat(np.diff(starts))
        bitsets = context.category_bitsets
        bitsets[members - context.first_node] = bitsets[first_members - context.first_node]

    def _run_in_threads(self, process_range: Callable[[int, int, int], None], count: int) -> None:
        """Call `process_range(start, stop, thread)` on chunks of `range(count)`, in parallel if the work is large."""
        useful_threads = min(count, count * self._bin_layout.n_bins // MIN_BINS_PER_THREAD)
        if (n_threads := min(self._n_threads, useful_threads)) < 2:
            return process_range(0, count, 0)
        n_chunks = n_threads * min(max(useful_threads // (8 * n_threads), 1), 4)
        chunks, threads = iter(range(n_chunks)), itertools.count()

        def claim_chunks() -> None:
            thread = next(threads)
            for chunk in chunks:
                process_range(chunk * count // n_chunks, (chunk + 1) * count // n_chunks, thread)

        self._thread_pool.run_in_parallel(claim_chunks, n_threads)
