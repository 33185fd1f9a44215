"""The second pass over the data, which converts partitions to blocks of binned rows that stay on the workers.

`class_totals` arrays are int64 of shape (n_classes, 2): each class's row count and fixed-point weight. Integer weights
make the sums independent of their order.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numba import uint64

from dask_ensembles.dataset.groups import check_group_sizes, find_group_starts
from dask_ensembles.dataset.partitions import Batch, Partition
from dask_ensembles.dataset.targets import GROUP, TargetReader
from dask_ensembles.errors import DataChangedError
from dask_ensembles.features.bin_mapper import BinMapper
from dask_ensembles.features.binned_rows import BinnedRows
from dask_ensembles.numerics.jit import compile_kernel, make_readonly
from dask_ensembles.numerics.keyed_random import draw_bits
from dask_ensembles.runtime.base import TaskContext
from dask_ensembles.runtime.spill import SpillableArray, SpillAllocator

MAX_BLOCK_ROWS = 2**16  # a row's index in its block is a uint16
MAX_BLOCK_BYTES = 2**25
CLASS_ROW_COUNT, CLASS_WEIGHT = range(2)  # the columns of `class_totals`
# Takes a batch, the target's column name and the targets. Raises if they are invalid for the loss.
type TargetValidator = Callable[[Batch, Any, np.ndarray], None]


@dataclass
class Block:
    """Consecutive binned rows of one partition, with their targets and weights."""

    dataset: int  # 0 for the training data, 1 and above for validation sets
    partition: int
    first_row: int
    n_rows: int
    preceding_class_totals: np.ndarray  # of the partition's earlier blocks
    packed_bins: SpillableArray  # (n_words, n_rows) uint32
    targets: SpillableArray  # (n_rows,) int16 class indices, or float64
    weights: SpillableArray | None
    auxiliary_columns: dict[str, SpillableArray]  # see `TargetReader.read_auxiliary_columns`
    sparse: tuple[SpillableArray, ...]  # `starts` and `entries` of BinnedRows, if any feature is sparse
    state: Any = None  # the trainer's per-row state

    def load_bins(self) -> BinnedRows:
        """Return the bins, reading them from disk if they were spilled."""
        return BinnedRows(self.packed_bins.load_array(), *(array.load_array() for array in self.sparse))

    def compute_class_ranks(self, preceding_class_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's class index, and the number of earlier rows of that class in the dataset.

        `preceding_class_counts` (n_partitions + 1, n_classes) counts the rows before each partition.
        """
        codes, ranks = get_class_codes(self.targets.load_array()), np.empty(self.n_rows, np.int64)
        counts = np.bincount(codes)
        ranks[np.argsort(codes, kind="stable")] = np.arange(self.n_rows) - np.repeat(np.cumsum(counts) - counts, counts)
        offsets = preceding_class_counts[self.partition] + self.preceding_class_totals[:, CLASS_ROW_COUNT]
        return codes, ranks + offsets[codes]

    def copy_to_allocator(self, allocator: SpillAllocator) -> Block:
        """Return a block whose dense bins, targets and weights are copies in `allocator`. The rest is shared."""

        def copy_array(array: SpillableArray) -> SpillableArray:
            return allocator.store_array(array.load_array().copy())

        packed_bins, targets = copy_array(self.packed_bins), copy_array(self.targets)
        weights = None if self.weights is None else copy_array(self.weights)
        return dataclasses.replace(self, packed_bins=packed_bins, targets=targets, weights=weights)


@dataclass(frozen=True)
class BlockShardMetadata:
    """The summary of one partition's blocks that is returned to the client."""

    checksum: int  # its sum over partitions, modulo 2**64, is independent of the partitioning
    class_totals: tuple[tuple[int, ...], ...]


def convert_to_fixed_point(weights: np.ndarray, fixed_point_scale: float) -> np.ndarray:
    """Scale `weights` to int64, rounding up so that no positive weight becomes zero."""
    return np.asarray(np.ceil(weights * fixed_point_scale), np.int64)


def get_class_codes(targets: np.ndarray) -> np.ndarray:
    """Return each row's class index. Regression targets all have class 0."""
    return np.zeros(len(targets), np.int16) if targets.dtype.kind == "f" else targets


def compute_class_totals(
    targets: np.ndarray, weights: np.ndarray | None, n_classes: int, fixed_point_scale: float
) -> np.ndarray:
    """Return the `class_totals` of the rows. Without `weights`, each row has fixed-point weight 1."""
    codes, totals = get_class_codes(targets), np.zeros((n_classes, 2), np.int64)
    totals[:, CLASS_ROW_COUNT] = np.bincount(codes, minlength=n_classes)
    if weights is None:
        totals[:, CLASS_WEIGHT] = totals[:, CLASS_ROW_COUNT]
    else:
        np.add.at(totals[:, CLASS_WEIGHT], codes, convert_to_fixed_point(weights, fixed_point_scale))
    return totals


@compile_kernel
def _compute_checksum(first_row: int, bins: BinnedRows, columns: np.ndarray) -> int:
    """Return the sum of the rows' uint64 hashes of row index, `bins` and `columns` (n_columns, n_rows) uint64."""
    hashes = np.empty(columns.shape[1], np.uint64)
    for i in range(hashes.size):
        hashes[i] = first_row + i
    for k in range(len(columns)):
        for i in range(hashes.size):
            hashes[i] = draw_bits(hashes[i], k) + columns[k, i]
    for word in range(len(bins.packed_bins)):
        for i in range(hashes.size):
            hashes[i] = hashes[i] * uint64(0x9E3779B97F4A7C15) + bins.packed_bins[word, i]
    for i in range(bins.starts.size - 1):
        for j in range(bins.starts[i], bins.starts[i + 1]):
            hashes[i] += draw_bits(bins.entries[j], 0)
    checksum: int = uint64(0)
    for i in range(hashes.size):
        checksum += draw_bits(hashes[i], 0)
    return checksum


class _BinnedBatch(NamedTuple):
    bins: BinnedRows
    columns: dict[str, np.ndarray]  # the targets, and any weights and auxiliary columns; the last axis is the row

    @classmethod
    def concatenate_rows(cls, batches: Sequence[_BinnedBatch]) -> _BinnedBatch:
        columns = {name: np.concatenate([b.columns[name] for b in batches], axis=-1) for name in batches[0].columns}
        return cls(BinnedRows.concatenate_rows([batch.bins for batch in batches]), columns)

    def slice_rows(self, start: int, stop: int) -> _BinnedBatch:
        columns = {name: array[..., start:stop] for name, array in self.columns.items()}
        return _BinnedBatch(self.bins.slice_rows(start, stop), columns)


@dataclass(frozen=True)
class BinPartitionTask:
    """The job that bins one partition into blocks."""

    partition: Partition
    dataset: int
    index: int
    bin_mapper: BinMapper
    target_reader: TargetReader
    block_rows: int
    fixed_point_scale: float
    check_targets: TargetValidator | None

    def __call__(self, context: TaskContext, allocator: SpillAllocator) -> tuple[list[Block], BlockShardMetadata]:
        n_classes = 1 if self.target_reader.classes is None else len(self.target_reader.classes)
        blocks, checksum, totals = [], 0, np.zeros((n_classes, 2), np.int64)
        first_row = self.partition.first_row
        for bins, columns in self._read_blocks(context):
            bits = [(a if a.itemsize == 8 else a.astype(np.int64)).view(np.uint64) for a in columns.values()]
            checksum += _compute_checksum(first_row, BinnedRows(*map(make_readonly, bins)), np.vstack(bits))
            packed_bins = allocator.store_array(make_readonly(bins.packed_bins))
            sparse = tuple(map(allocator.store_array, bins[1:])) if bins.has_sparse else ()
            stored = {name: allocator.store_array(array) for name, array in columns.items()}
            arrays = packed_bins, stored.pop("targets"), stored.pop("weights", None), stored, sparse
            blocks.append(Block(self.dataset, self.index, first_row, bins.n_rows, totals.copy(), *arrays))
            weights = columns.get("weights") if self.dataset == 0 else None
            totals += compute_class_totals(columns["targets"], weights, n_classes, self.fixed_point_scale)
            first_row += bins.n_rows
        return blocks, BlockShardMetadata(checksum % 2**64, tuple(map(tuple, totals.tolist())))

    def _read_blocks(self, context: TaskContext) -> Iterator[_BinnedBatch]:
        """Yield the binned rows in blocks of about equal size that end on group boundaries."""
        n_remaining, pending = self.partition.n_rows, list[_BinnedBatch]()
        n_blocks = -(-n_remaining // self.block_rows)
        block_rows, reader = -(-n_remaining // n_blocks), self.target_reader
        names = [*self.bin_mapper.columns, *reader.columns]
        for batch in self.partition.read_batches(context, names, self.bin_mapper.max_rows):
            targets, weights = reader.read_targets(batch)
            reader.check_exposures(batch, targets)
            if self.check_targets is not None:
                self.check_targets(batch, reader.target, targets)
            columns = {"targets": targets} if weights is None else {"targets": targets, "weights": weights}
            pending.append(_BinnedBatch(self.bin_mapper(batch), columns | reader.read_auxiliary_columns(batch)))
            while n_rows := _find_block_end(pending, block_rows, n_remaining):
                head, tail = list[_BinnedBatch](), list[_BinnedBatch]()
                for binned in pending:
                    split = min(n_rows - sum(b.bins.n_rows for b in head), binned.bins.n_rows)
                    head += [binned.slice_rows(0, split)] if split else []
                    tail += [binned.slice_rows(split, binned.bins.n_rows)] if split < binned.bins.n_rows else []
                yield _BinnedBatch.concatenate_rows(head)
                pending, n_remaining = tail, n_remaining - n_rows
        if n_remaining or pending:
            raise _build_changed_error(self.partition)


def _find_block_end(pending: Sequence[_BinnedBatch], block_rows: int, n_remaining: int) -> int:
    """Return the row count of the next block, or 0 if more rows must be read first."""
    n_pending, n_rows = sum(batch.bins.n_rows for batch in pending), min(block_rows, n_remaining)
    if n_pending < n_rows or not pending:
        return 0
    if GROUP not in pending[0].columns:
        return n_rows
    check_group_sizes(starts := find_group_starts(np.concatenate([batch.columns[GROUP] for batch in pending])))
    ends = starts[1 : None if n_pending == n_remaining else -1]
    return int(ends[max(int(np.searchsorted(ends, n_rows, "right")) - 1, 0)]) if len(ends) else 0


def read_raw_blocks(
    read: Callable[[Batch], pa.Table],
    columns: Sequence[str],
    partition: Partition,
    blocks: Sequence[Block],
    context: TaskContext,
) -> Iterator[pa.Table]:
    """Read the partition again through `read`, and yield one table for the rows of each of `blocks`."""
    tables, pending = map(read, partition.read_batches(context, columns)), list[pa.Table]()
    for block in blocks:
        while sum(map(len, pending)) < block.n_rows:
            if (table := next(tables, None)) is None:
                raise _build_changed_error(partition)
            pending.append(table)
        joined = pa.concat_tables(pending)
        yield joined[: block.n_rows]
        pending = [joined[block.n_rows :]]


def _build_changed_error(partition: Partition) -> DataChangedError:
    return DataChangedError(f"{partition.row_ranges[0].fragment.source_name} changed while it was being read")
