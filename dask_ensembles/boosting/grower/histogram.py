"""The block task that builds the histograms of one tree level.

A histogram holds the gradient sum, hessian sum and row count of each bin of each feature. Those of a request are
(n_nodes, n_bins, 3) int64. If no node has over MAX_PACKED_ROWS rows they are packed, (n_nodes, n_bins, 2), with the
count in the low bits of the hessian.
"""

import math
from typing import NamedTuple, cast

import numpy as np

from dask_ensembles.boosting.grower.accumulation import accumulate_histograms
from dask_ensembles.boosting.grower.fixed_point import COUNT_BITS, MAX_PACKED_ROWS
from dask_ensembles.boosting.grower.histogram_layout import AccumulationPlan
from dask_ensembles.boosting.grower.row_partition import BlockGroup, PendingSplits
from dask_ensembles.numerics.buffers import ThreadLocalBuffers, allocate_pooled, allocate_pooled_zeros
from dask_ensembles.numerics.jit import compile_kernel, make_readonly
from dask_ensembles.runtime.base import BlockQueue
from dask_ensembles.runtime.spill import SpillAllocator
from dask_ensembles.training_data.blocks import MAX_BLOCK_ROWS, Block

GRADIENT, HESSIAN, COUNT = range(3)
GATHERED_ROWS = 2**15  # their gradient pairs stay in the L2 cache during the passes over all words
GROUP_ROWS_PER_NODE, MAX_GROUP_ROWS = 4096, 2**19  # a block group should be as large as the histograms it fills


class PartialHistograms(tuple[np.ndarray, ...]):
    """The terms of a histogram sum. They are added up by their consumer, or earlier if they are pickled."""

    def __add__(self, other: tuple[object, ...]) -> PartialHistograms:
        return PartialHistograms((*self, *cast("PartialHistograms", other)))

    def __reduce__(self) -> tuple[type[PartialHistograms], tuple[tuple[np.ndarray, ...]]]:
        if len(self) < 2:
            return PartialHistograms, (tuple(self),)
        total = np.add(self[0], self[1], out=allocate_pooled(self[0].shape, np.int64))
        for part in self[2:]:
            total += part
        return PartialHistograms, ((total,),)


class HistogramRequest(NamedTuple):
    """The nodes whose histograms to build, with the layout and scales to use."""

    key: bytes  # `HistogramLayout.key`
    nodes: np.ndarray  # (n_nodes,) int64 node indices
    scales: np.ndarray  # (n_trees, 2) float64 fixed-point scales
    max_rows: int  # row count of the largest node, over all blocks


@compile_kernel
def _add_unpacked(packed: np.ndarray, sums: np.ndarray) -> None:
    """Add the `packed` (n, 2) int64 bins to the unpacked `sums` (n, 3) int64."""
    for i in range(len(packed)):
        sums[i, GRADIENT] += packed[i, 0]
        sums[i, HESSIAN] += packed[i, 1] >> COUNT_BITS
        sums[i, COUNT] += packed[i, 1] & MAX_PACKED_ROWS


class HistogramBuilder:
    """One thread's accumulator for a request. Its result is valid until that thread starts another builder."""

    def __init__(self, request: HistogramRequest, buffers: ThreadLocalBuffers) -> None:
        self._request, self._buffers, self._needs_clear, self._packed_rows = request, buffers, True, 0
        self._packed: np.ndarray | None = None
        self._sums: np.ndarray | None = None

    def add_block_group(self, group: BlockGroup, plan: AccumulationPlan) -> None:
        """Add the rows of `group` that belong to the requested nodes."""
        _, nodes, scales, max_rows = self._request
        if self._packed is None:
            shape = len(nodes), plan.n_bins
            self._packed = self._buffers.get_array("packed", 2 * math.prod(shape), np.int64).reshape(*shape, 2)
            self._sums = allocate_pooled_zeros((*shape, 3), np.int64) if max_rows > MAX_PACKED_ROWS else None
        elif self._packed_rows + group.n_rows > MAX_PACKED_ROWS:
            self.collect_histograms()
        n_pairs = GATHERED_ROWS if len(nodes) == 1 else max(GATHERED_ROWS, group.n_rows // 2)
        pairs = self._buffers.get_array("pairs", 2 * n_pairs, np.int64).reshape(-1, 2)
        arguments = make_readonly(nodes), make_readonly(scales), *plan[2:], pairs, self._packed, self._needs_clear
        self._packed_rows += accumulate_histograms(group.table, *arguments)
        self._needs_clear = False

    def collect_histograms(self) -> PartialHistograms:
        """Return the histograms so far. Unpack them if the request's nodes are too large for packed counts."""
        if self._packed is None or self._sums is None:
            return PartialHistograms(() if self._packed is None else (self._packed,))
        _add_unpacked(self._packed.reshape(-1, 2), self._sums.reshape(-1, 3))
        self._needs_clear, self._packed_rows = True, 0
        return PartialHistograms((self._sums,))


class BuildHistogramsTask(NamedTuple):
    """The block task that applies the pending splits to the rows, then builds the requested histograms."""

    pending_splits: PendingSplits
    request: HistogramRequest

    def prefetch_arrays(self, block: Block) -> None:
        block.state.prefetch_sample()

    def __call__(self, blocks: BlockQueue[Block], allocator: SpillAllocator) -> PartialHistograms:
        builder = HistogramBuilder(self.request, allocator.buffers)
        group_rows = min(max(GROUP_ROWS_PER_NODE * len(self.request.nodes), MAX_BLOCK_ROWS), MAX_GROUP_ROWS)
        for group_blocks in blocks.iter_groups(group_rows):
            if states := [block.state for block in group_blocks if block.state.is_training]:
                n_nodes, config = self.pending_splits.n_nodes, states[0].config
                group = BlockGroup.concatenate_groups([state.get_block_group(n_nodes) for state in states])
                self.pending_splits.partition_rows(group, config.packing.layout, allocator.buffers)
                builder.add_block_group(group, config.get_accumulation_plan(self.request.key))
        return builder.collect_histograms()
