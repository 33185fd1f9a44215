"""Cross-validation folds as row masks: a fold shares the full dataset's bins, and gives held-out rows zero weight.

A row's fold depends on the seed and on its index, its rank in its class, or its group; never on the partitioning.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dask_ensembles.dataset.partitions import Batch, Partition
from dask_ensembles.dataset.targets import GROUPS, read_groups
from dask_ensembles.errors import InputError
from dask_ensembles.numerics.keyed_random import RandomStream, draw_fractions, make_key
from dask_ensembles.runtime.base import Job, Runtime, ShardSet, TaskContext
from dask_ensembles.runtime.spill import SpillableArray, SpillAllocator
from dask_ensembles.training_data.blocks import (
    CLASS_ROW_COUNT,
    Block,
    BlockShardMetadata,
    TargetValidator,
    compute_class_totals,
)
from dask_ensembles.training_data.training_set import TrainingSet

MAX_FOLDS = 1_000
MAX_BALANCED_GROUPS = 4_096  # up to this many are divided evenly among folds; random assignment balances more
MEMORY_FRACTION = 0.4  # of a worker's memory budget


@dataclass(frozen=True)
class MaskedTrainingSet(TrainingSet):
    """A training set whose held-out rows have zero weight."""

    n_active_rows: int = 0  # the rows with non-zero weight, so not held out by this fold or an enclosing one
    depth: int = 0  # the number of nested folds


def count_training_rows(data: TrainingSet) -> int:
    """Return the number of rows that have non-zero weight and are not held out."""
    return data.n_active_rows if isinstance(data, MaskedTrainingSet) else data.weighted_row_count


def _get_fold_depth(data: TrainingSet) -> int:
    return data.depth if isinstance(data, MaskedTrainingSet) else 0


@dataclass(frozen=True)
class _FoldAssigner:
    """The job that computes the fold index of each row of a partition, and returns the row count of each fold."""

    key: np.uint64
    cv: int | float  # the number of folds, or the fraction of a single holdout
    preceding_class_counts: np.ndarray  # (n_partitions + 1, n_classes)
    stratified: bool
    group_column: str | None
    group_fractions: np.ndarray | None  # the sorted random fractions of all groups, unless there are too many

    def __call__(
        self, name: str, index: int, partition: Partition, context: TaskContext, allocator: SpillAllocator
    ) -> tuple[list[SpillableArray], tuple[int, ...]]:
        if self.group_column is not None:
            fractions = np.concatenate(list(_draw_by_group(self.key, self.group_column, partition, context)))
            if self.group_fractions is not None:
                fractions = (np.searchsorted(self.group_fractions, fractions) + 0.5) / len(self.group_fractions)
            folds = self._map_to_folds(fractions)
        elif isinstance(self.cv, float):
            folds = self._map_to_folds(draw_fractions(self.key, partition.first_row + np.arange(partition.n_rows)))
        else:
            folds = context.apply_to_shard(name, index, self._assign_blocks)
        counts = np.bincount(folds, minlength=self.cv if isinstance(self.cv, int) else 2)
        return [allocator.store_array(folds.astype(np.int16))], tuple(counts.tolist())

    def _map_to_folds(self, fractions: np.ndarray) -> np.ndarray:
        """Map uniform `fractions` in [0, 1) to fold indices."""
        return (fractions >= self.cv if isinstance(self.cv, float) else fractions * self.cv).astype(np.int16)

    def _assign_blocks(self, blocks: Sequence[Block]) -> np.ndarray:
        return np.concatenate([self._assign_block(block) for block in blocks])

    def _assign_block(self, block: Block) -> np.ndarray:
        """Assign each `cv` consecutive rows of a class to the folds in rotation, from a random offset.

        The remainders of all classes share one rotation, which keeps the fold sizes balanced.
        """
        totals = self.preceding_class_counts[-1]
        if self.stratified:
            codes, ranks = block.compute_class_ranks(self.preceding_class_counts)
        else:
            codes, ranks = np.zeros(block.n_rows, np.int16), block.first_row + np.arange(block.n_rows)
            totals = totals.sum(keepdims=True)
        cycles, (n_full_cycles, remainders) = ranks // self.cv, np.divmod(totals, self.cv)
        offsets = (draw_fractions(self.key, cycles * len(totals) + codes) * self.cv).astype(np.int64)
        offsets = np.where(cycles < n_full_cycles[codes], offsets, (np.cumsum(remainders) - remainders)[codes])
        return np.asarray((ranks + offsets) % self.cv)


def _draw_by_group(key: np.uint64, column: str, partition: Partition, context: TaskContext) -> Iterator[np.ndarray]:
    """Yield, for each batch, a uniform fraction per row that depends only on `key` and the row's group."""
    for batch in partition.read_batches(context, [column]):
        yield draw_fractions(key, read_groups(batch, column).view(np.int64))


def _collect_groups(key: np.uint64, column: str, partition: Partition, context: TaskContext) -> np.ndarray:
    """Return the partition's distinct group fractions, truncated once their count exceeds the limit."""
    distinct = np.empty(0)
    for fractions in _draw_by_group(key, column, partition, context):
        if len(distinct := np.union1d(distinct, fractions)) > MAX_BALANCED_GROUPS:
            break
    return distinct[: MAX_BALANCED_GROUPS + 1]


@dataclass(frozen=True)
class Folds:
    """A handle to the fold index of each training row, which is stored on the workers."""

    name: str  # of the ShardSet
    n_folds: int

    def get_held_out_masks(self, fold: int, blocks: Sequence[Block], context: TaskContext) -> list[np.ndarray]:
        """Return a mask of the rows in `fold` for each of one partition's `blocks`."""
        mask = context.apply_to_shard(self.name, blocks[0].partition, partial(_get_fold_mask, fold))
        return np.split(mask, np.cumsum([block.n_rows for block in blocks])[:-1])


def _get_fold_mask(fold: int, shard: list[SpillableArray]) -> np.ndarray:
    return np.asarray(shard[0].load_array() == fold)


@contextmanager
def assign_folds(runtime: Runtime, data: TrainingSet, cv: float, stratified: bool, seed: int) -> Iterator[Folds]:
    """Assign the training rows to `cv` folds, or to one holdout of the fraction `cv`. No group spans two folds."""
    key = make_key(seed, RandomStream.FOLDS, _get_fold_depth(data))  # nested folds must differ, even with the same seed
    training, name, group_fractions = data.datasets[0], data.blocks.name, None
    column = str(training.auxiliary_columns[GROUPS]) if GROUPS in training.auxiliary_columns else None
    if column is not None:
        jobs = [p.build_job(partial(_collect_groups, key, column, p), "reading") for p in training.partitions]
        groups = np.unique(np.concatenate(runtime.gather_results(jobs)))
        group_fractions = groups if len(groups) <= MAX_BALANCED_GROUPS else None
    class_counts = data.cumulative_class_totals[:, :, CLASS_ROW_COUNT]
    assigner = _FoldAssigner(key, float(cv) if cv < 1 else int(cv), class_counts, stratified, column, group_fractions)
    jobs = [
        partition.build_job(partial(assigner, name, i, partition), "assigning folds in", {name: [i]})
        for i, partition in enumerate(training.partitions)
    ]
    with runtime.persist_temporarily(ShardSet("folds", MEMORY_FRACTION), jobs) as (shards, counts):
        if not np.sum(counts, axis=0).all():
            size = f"n_samples={data.n_rows:,} rows" if group_fractions is None else f"{len(group_fractions):,} groups"
            raise InputError(f"cv={cv} leaves a fold empty, as there are only {size}")
        yield Folds(shards.name, 1 if cv < 1 else int(cv))


def _check_blocks(check: TargetValidator, column: str | None, blocks: Sequence[Block]) -> None:
    for block in blocks:
        check(Batch({}, block.n_rows, block.first_row, [(0, "the data")]), column, block.targets.load_array())


def _check_partition(
    check: TargetValidator, column: str | None, name: str, partition: int, context: TaskContext
) -> None:
    context.apply_to_shard(name, partition, partial(_check_blocks, check, column))


def validate_block_targets(runtime: Runtime, data: TrainingSet, check: TargetValidator) -> None:
    """Run `check` on the stored targets, for a loss other than the one that they were validated for."""
    task, name = partial(_check_partition, check, data.datasets[0].target, data.blocks.name), data.blocks.name
    runtime.gather_results([Job(partial(task, i), "checking the targets", {name: [i]}) for i in range(len(data.jobs))])


def _localize_blocks(name: str, partition: int, context: TaskContext, allocator: SpillAllocator) -> list[Block]:
    """Return a partition's blocks without trainer state. Blocks from another worker are copied into `allocator`."""
    blocks = context.apply_to_shard(name, partition, _strip_state)
    if context.has_shard(name, partition):
        return blocks
    blocks = [block.copy_to_allocator(allocator) for block in blocks]
    for block in blocks:
        block.auxiliary_columns = {k: allocator.store_array(v.load_array()) for k, v in block.auxiliary_columns.items()}
    return blocks


def _strip_state(blocks: Sequence[Block]) -> list[Block]:
    return [replace(block, state=None) for block in blocks]


def _copy_partition(
    name: str, partition: int, context: TaskContext, allocator: SpillAllocator
) -> tuple[list[Block], None]:
    return _localize_blocks(name, partition, context, allocator), None


def _mask_partition(
    name: str,
    partition: int,
    folds: Folds,
    fold: int,
    fixed_point_scale: float,
    context: TaskContext,
    allocator: SpillAllocator,
) -> tuple[list[Block], tuple[BlockShardMetadata, int]]:
    """Return a partition's blocks with zero weight in `fold`, their metadata, and the count of weighted rows."""
    blocks = _localize_blocks(name, partition, context, allocator)
    totals, n_active_rows = 0 * blocks[0].preceding_class_totals, 0
    for block, held_out in zip(blocks, folds.get_held_out_masks(fold, blocks, context), strict=True):
        weights = np.where(held_out, 0.0, 1.0 if block.weights is None else block.weights.load_array())
        block.weights, block.preceding_class_totals = allocator.store_array(weights), totals
        totals = totals + compute_class_totals(block.targets.load_array(), weights, len(totals), fixed_point_scale)
        n_active_rows += int(np.count_nonzero(weights))
    return blocks, (BlockShardMetadata(0, tuple(map(tuple, totals.tolist()))), n_active_rows)


@contextmanager
def copy_blocks(runtime: Runtime, data: TrainingSet, memory_fraction: float) -> Iterator[TrainingSet]:
    """Yield `data` with shallow copies of its blocks, in which one trainer can keep its state."""
    name, shards = data.blocks.name, replace(data.blocks, memory_fraction=memory_fraction)
    jobs = [Job(partial(_copy_partition, name, i), job.label, {name: [i]}, job.size) for i, job in enumerate(data.jobs)]
    with runtime.persist_temporarily(shards, jobs) as (blocks, _):
        yield replace(data, blocks=blocks)


@contextmanager
def exclude_fold(runtime: Runtime, data: TrainingSet, folds: Folds, fold: int) -> Iterator[MaskedTrainingSet]:
    """Yield `data` with zero weight for the rows in `fold`."""
    name, scale = data.blocks.name, data.fixed_point_scale
    jobs = [
        Job(partial(_mask_partition, name, i, folds, fold, scale), job.label, {name: [i], folds.name: [i]}, job.size)
        for i, job in enumerate(data.jobs)
    ]
    with runtime.persist_temporarily(replace(data.blocks, memory_fraction=MEMORY_FRACTION), jobs) as (blocks, results):
        if not (n_active_rows := sum(count for _, count in results)):
            raise InputError(f"every row with non-zero weight is in fold {fold}, which leaves none to train on")
        metadata = [
            BlockShardMetadata((original.checksum + fold + 1) % 2**64, masked.class_totals)
            for original, (masked, _) in zip(data.shard_metadata, results, strict=True)
        ]
        result = replace(MaskedTrainingSet(**vars(data)), n_active_rows=n_active_rows, depth=_get_fold_depth(data) + 1)
        yield replace(result, blocks=blocks, shard_metadata=metadata)
