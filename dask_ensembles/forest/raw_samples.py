"""Draw samples of raw (unbinned) values. The data is read again, and workers cache the rows that any sample needs."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from dask.utils import format_bytes

from dask_ensembles.dataset.partitions import Batch, Partition
from dask_ensembles.errors import InputError
from dask_ensembles.forest.bootstrap import BlockSampler, Bootstrap, BootstrapConfig, build_empty_sample_error
from dask_ensembles.io.ipc import deserialize_table, serialize_table
from dask_ensembles.runtime.base import Runtime, ShardSet, TaskContext
from dask_ensembles.runtime.spill import SpillableArray, SpillAllocator
from dask_ensembles.training_data.blocks import Block, read_raw_blocks
from dask_ensembles.training_data.training_set import TrainingSet

CACHE_MEMORY_FRACTION = 0.4  # of a worker's budget; the remainder is for the samples in use
SAMPLE_COPIES = 3  # the gathered table, the estimator's input, and the estimator's internal copy
ROW_OVERHEAD_BYTES = 24  # index, target and weight

type _CacheShard = list[tuple[SpillableArray, SpillableArray]]  # per block: cached row indices, and their IPC stream


class RawSample(NamedTuple):
    """The raw feature values, targets and weights of a sample's distinct rows."""

    values: pa.Table
    targets: np.ndarray
    weights: np.ndarray


def concatenate_samples(samples: Sequence[RawSample]) -> RawSample:
    """Concatenate the rows of `samples`. Raise InputError if there are none."""
    if not any(len(sample.targets) for sample in samples):
        raise build_empty_sample_error()
    tables, targets, weights = zip(*samples, strict=True)
    return RawSample(pa.concat_tables(tables), np.concatenate(targets), np.concatenate(weights))


def count_max_sample_rows(runtime: Runtime, row_bytes: int) -> int:
    """Return the number of rows of `row_bytes` that fit in the memory budget of one task."""
    capacity = runtime.get_budget_per_thread() * (1 - CACHE_MEMORY_FRACTION)
    return max(int(capacity / (SAMPLE_COPIES * (row_bytes + ROW_OVERHEAD_BYTES))), 1)


def check_sample_fits(runtime: Runtime, n_rows: int, row_bytes: int, consumer_name: str) -> None:
    """Raise InputError, with a `max_samples` that fits, if `n_rows` exceed the memory budget of one task."""
    if n_rows > (max_rows := count_max_sample_rows(runtime, row_bytes)):
        size = format_bytes(SAMPLE_COPIES * n_rows * (row_bytes + ROW_OVERHEAD_BYTES))
        unit = 10 ** max(len(str(max_rows)) - 2, 0)  # keeps two significant digits
        raise InputError(
            f"{consumer_name} needs its {n_rows:,} rows in one task's memory, about {size}, which exceeds the memory "
            f"budget of a worker thread. max_samples={max_rows // unit * unit} would fit"
        )


@dataclass(frozen=True)
class RawRowCache:
    """A handle to the cached raw rows, which have one shard per partition."""

    name: str
    blocks_name: str
    sampling: BootstrapConfig
    partition_offsets: np.ndarray

    @property
    def dependencies(self) -> dict[str, Sequence[int]]:
        """The shards that a job needs in order to call `draw_samples`."""
        return dict.fromkeys((self.name, self.blocks_name), range(len(self.partition_offsets)))

    def draw_samples(self, indices: Sequence[int], context: TaskContext) -> Iterator[RawSample]:
        """Yield the samples of the members with these `indices`, each with its rows in data order."""
        bootstraps, samples = list(map(self.sampling.draw_bootstrap, indices)), [list[RawSample]() for _ in indices]
        for partition, offsets in enumerate(self.partition_offsets):
            select = partial(_select_rows, self.sampling, bootstraps, offsets)
            selections = context.apply_to_shard(self.blocks_name, partition, select)
            requested = [[rows for rows, _, _ in selection] for selection in selections]
            block_tables = context.apply_to_shard(self.name, partition, partial(_take_cached_rows, requested))
            for tables, selection in zip(block_tables, selections, strict=True):
                for segments, table, (_, targets, weights) in zip(samples, tables, selection, strict=True):
                    segments.append(RawSample(table, targets, weights))
        while samples:
            context.store.raise_if_closed()
            yield concatenate_samples(samples.pop(0))


def _select_rows(
    sampling: BootstrapConfig, bootstraps: Sequence[Bootstrap], offsets: np.ndarray, blocks: Sequence[Block]
) -> list[list[tuple[np.ndarray, np.ndarray, np.ndarray]]]:
    """Return the indices, targets and weights of the drawn rows, by block and bootstrap."""
    selections = []
    for block in blocks:
        sampler, targets, selection = BlockSampler(block, offsets, sampling), block.targets.load_array(), []
        for weights in map(sampler.compute_weights, bootstraps):
            rows = np.flatnonzero(weights)
            selection.append((rows.astype(np.uint16), targets[rows], weights[rows]))
        selections.append(selection)
    return selections


def _take_cached_rows(requested: Sequence[Sequence[np.ndarray]], shard: _CacheShard) -> list[list[pa.Table]]:
    """Return the raw values of the `requested` row indices, by block and bootstrap."""
    tables = []
    for (indices, stream), block_requests in zip(shard, requested, strict=True):
        table, cached_rows = deserialize_table(stream.load_array()), indices.load_array()
        tables.append([table.take(np.searchsorted(cached_rows, rows)) for rows in block_requests])
    return tables


@contextmanager
def cache_raw_rows(
    runtime: Runtime, data: TrainingSet, read: Callable[[Batch], pa.Table], sampling: BootstrapConfig, indices: range
) -> Iterator[RawRowCache]:
    """Cache, for the `with` block, the values that `read` returns for the samples of the members with `indices`."""
    dataset, name, offsets = data.datasets[0], data.blocks.name, sampling.get_partition_offsets(data)
    task = _CacheRowsTask(read, dataset.columns, name, sampling, indices)
    jobs = [
        partition.build_job(partial(task, i, partition, offsets[i]), "sampling", {name: [i]})
        for i, partition in enumerate(dataset.partitions)
    ]
    with runtime.persist_temporarily(ShardSet("raw-rows", CACHE_MEMORY_FRACTION), jobs) as (shards, _):
        yield RawRowCache(shards.name, name, sampling, offsets)


@dataclass(frozen=True)
class _CacheRowsTask:
    """Reads one partition, and returns its cache shard and a checksum of it."""

    read: Callable[[Batch], pa.Table]
    columns: Sequence[str]
    blocks_name: str
    sampling: BootstrapConfig
    member_indices: range

    def __call__(
        self, index: int, partition: Partition, offsets: np.ndarray, context: TaskContext, allocator: SpillAllocator
    ) -> tuple[_CacheShard, int]:
        blocks: list[Block] = context.apply_to_shard(self.blocks_name, index, copy)
        bootstraps, shard, checksum = list(map(self.sampling.draw_bootstrap, self.member_indices)), [], 0
        tables = read_raw_blocks(self.read, self.columns, partition, blocks, context)
        for block, table in zip(blocks, tables, strict=True):
            sampler, is_drawn = BlockSampler(block, offsets, self.sampling), np.zeros(block.n_rows, bool)
            for bootstrap in bootstraps:
                is_drawn |= sampler.compute_multiplicities(bootstrap) > 0
            rows = np.flatnonzero(is_drawn).astype(np.uint16)
            stream = serialize_table(table.take(rows))
            shard.append((allocator.store_array(rows), allocator.store_array(stream)))
            checksum = zlib.crc32(stream.data, checksum)
        return shard, checksum
