"""The Arrow cache: Dask partitions and in-memory tables, converted once and stored on the workers.

A user's graph can be expensive or nondeterministic, so every pass of a fit reads this copy. A shard of the cache is a
list of serialized record batches.
"""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_ensembles.io.fragments import Fragment, split_range
from dask_ensembles.io.ipc import deserialize_batch, serialize_table
from dask_ensembles.io.memory import MemoryFragment, wrap_column, wrap_table
from dask_ensembles.io.sparse import SPARSE_COLUMN
from dask_ensembles.numerics.buffers import release_pooled_memory
from dask_ensembles.runtime.base import Job, TaskContext
from dask_ensembles.runtime.spill import SpillableArray, SpillAllocator

INDEX_HASH = "\0index"  # the column that verifies that a Dask frame and a Dask series are aligned
CACHE_MEMORY_FRACTION = 0.1
_SCATTER_BYTES = 4_000_000  # per job

type _ShardWithMetadata = tuple[list[SpillableArray], CachedShardMetadata]


@dataclass(frozen=True)
class CachedShardMetadata:
    """A summary of a shard, which must compare equal when a lost shard is recomputed."""

    batch_sizes: tuple[int, ...]
    checksum: int
    names: Sequence[str] = field(compare=False)


class CachedFragment(Fragment):
    """The rows of one shard of the cache."""

    def __init__(self, shard_set_name: str, index: int, source_name: str, metadata: CachedShardMetadata) -> None:
        self.shard_key: tuple[str, int] = (shard_set_name, index)
        self.source_name, self.names, self.row_group_sizes = source_name, metadata.names, metadata.batch_sizes
        self.is_sparse = SPARSE_COLUMN in self.names

    def read_batches(
        self, context: TaskContext | None, columns: Sequence[str], start: int, stop: int
    ) -> Iterator[pa.RecordBatch]:
        assert context is not None
        offset = 0
        for index, n_rows in enumerate(self.row_group_sizes):
            if offset < stop and start < offset + n_rows:
                batch = deserialize_batch(context.apply_to_shard(*self.shard_key, partial(_load_batch, index)))
                stored_names = set(batch.schema.names)
                batch = batch.select([name for name in (*columns, SPARSE_COLUMN) if name in stored_names])
                yield batch[max(start - offset, 0) : stop - offset]
            offset += n_rows


def _load_batch(index: int, shard: list[SpillableArray]) -> np.ndarray:
    return shard[index].load_array()


@dataclass(frozen=True)
class CachePartition:
    """A task that caches one computed Dask partition: a table, or the single column `column_name`."""

    source_name: str
    column_name: str | None
    with_index: bool  # whether to append INDEX_HASH

    def __call__(self, context: TaskContext, allocator: SpillAllocator, partition: pd.DataFrame) -> _ShardWithMetadata:
        release_pooled_memory()  # Dask counts what its Parquet reader left in Arrow's pool, and would pause the worker
        if self.column_name is None:
            fragment = wrap_table(partition, self.source_name)
        else:
            fragment = wrap_column(partition, self.column_name, self.source_name)
        batches = fragment.read_batches(context, [*fragment.names, *fragment.hidden_names], 0, fragment.n_rows)
        return _store_batches(_append_index_hash(batches, partition.index) if self.with_index else batches, allocator)


def _append_index_hash(batches: Iterable[pa.RecordBatch], index: pd.Index) -> Iterator[pa.RecordBatch]:
    offset = 0
    for batch in batches:
        hashes = pd.util.hash_pandas_object(index[offset : offset + len(batch)])
        yield batch.append_column(INDEX_HASH, pa.array(hashes.to_numpy()))
        offset += len(batch)


def build_scatter_jobs(fragment: MemoryFragment, columns: Sequence[str]) -> list[Job]:
    """Return the jobs that scatter `columns` of a table in the client's memory to the workers."""
    sample = next(fragment.read_batches(None, columns, 0, min(fragment.n_rows, 1000)), None)
    if sample is None:
        return []
    step = max(1, min(_SCATTER_BYTES * len(sample) // max(sample.nbytes, 1), max(fragment.n_rows // 8, 4096)))
    return [
        Job(_ScatterRows(fragment, columns, start, stop), fragment.source_name, size=stop - start)
        for start, stop in split_range(0, fragment.n_rows, step)
    ]


class _ScatterRows:
    """A task that caches a row range of the client's table. It serializes the rows each time that it is pickled."""

    def __init__(self, fragment: MemoryFragment, columns: Sequence[str], start: int, stop: int) -> None:
        self._read_batches = partial(fragment.read_batches, None, columns, start, stop)

    def __call__(self, context: TaskContext, allocator: SpillAllocator) -> _ShardWithMetadata:
        return _store_batches(self._read_batches(), allocator)

    def __reduce__(self) -> tuple[object, ...]:
        return partial, (_store_serialized_batches, [serialize_table(batch) for batch in self._read_batches()])


def _store_serialized_batches(
    serialized: list[np.ndarray], context: TaskContext, allocator: SpillAllocator
) -> _ShardWithMetadata:
    return _store_batches(map(deserialize_batch, serialized), allocator)


def _store_batches(batches: Iterable[pa.RecordBatch], allocator: SpillAllocator) -> _ShardWithMetadata:
    shard, batch_sizes, checksum, names = [], [], 0, []
    for batch in batches:
        serialized, names = serialize_table(batch), batch.schema.names
        checksum = zlib.crc32(serialized.data, checksum)
        shard.append(allocator.store_array(serialized))
        batch_sizes.append(len(batch))
    return shard, CachedShardMetadata(tuple(batch_sizes), checksum, names)
