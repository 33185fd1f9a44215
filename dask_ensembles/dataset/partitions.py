"""Partitions: consecutive row ranges, sized for the workers independently of the files, and read as batches."""

import bisect
import itertools
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dask_ensembles.errors import InputError
from dask_ensembles.io.arrow_cache import INDEX_HASH
from dask_ensembles.io.arrow_types import FlatColumn, decode_array, decode_column, flatten_column
from dask_ensembles.io.filters import RowFilter
from dask_ensembles.io.fragments import (
    MAX_BATCH_BYTES,
    Fragment,
    build_record_batch,
    compute_batch_rows,
    split_by_bytes,
    split_range,
)
from dask_ensembles.io.parquet import ParquetFragment
from dask_ensembles.io.sparse import SPARSE_COLUMN, get_batch_columns
from dask_ensembles.runtime.base import Job, TaskContext
from dask_ensembles.settings import get_setting

PARTITION_ROWS = 2**20
PARTITION_ELEMENTS = 2**25
LAZY_PARTITION_ELEMENTS = 2**22  # a fit streams through a partition, but a lazy prediction materializes several
LAZY_BYTES_PER_ELEMENT = 16  # converts a lazy partition's target in elements to its limit in bytes
LAZY_OUTPUT_BYTES = 32  # per row, for the raw and the transformed predictions
PARTITIONS_PER_THREAD = 4

type _SourcedBatch = tuple[pa.RecordBatch, str]  # with the name of its fragment


class RowRange(NamedTuple):
    """Rows `start` to `stop` of a fragment."""

    fragment: Fragment
    start: int
    stop: int


@dataclass
class Batch:
    """Consecutive rows of a dataset, as Arrow arrays by column name."""

    columns: Mapping[str, pa.Array]
    n_rows: int
    first_row: int  # in the dataset
    sources: list[tuple[int, str]]  # the first row in this batch and the name of each source fragment

    def get_source_name(self, row: int = 0) -> str:
        """Return the name of the file or Dask partition that contains `row` of this batch."""
        return self.sources[bisect.bisect_right(self.sources, row, key=lambda source: source[0]) - 1][1]

    def find_source_with_values(self, array: pa.Array) -> str:
        """Return the source name of the first non-null value of the column `array`."""
        return self.get_source_name(int(np.argmax(array.is_valid().to_numpy(zero_copy_only=False))))

    def flatten_columns(self, columns: Iterable[str], widths: dict[str, int]) -> Iterator[tuple[str, FlatColumn]]:
        """Yield (column name, flat column) for those of `columns` that exist. `widths` is as in `flatten_column`."""
        for column in columns:
            if column not in self.columns:
                continue
            try:
                flattened = list(flatten_column(column, self.columns[column], widths))
            except InputError as error:
                source_name = self.find_source_with_values(self.columns[column])
                raise build_column_error(column, source_name, str(error)) from None
            yield from ((column, flat_column) for flat_column in flattened)


def build_column_error(column: str, source_name: str, problem: str) -> InputError:
    """Return the error for a column that cannot be a feature. `problem` is the predicate of its sentence."""
    return InputError(f"column {column!r} of {source_name} {problem}. To exclude it: drop=[{column!r}], or --drop")


@dataclass(frozen=True)
class Partition:
    """The rows that one job reads. `first_row`, `n_rows` and `skipped` count only rows that pass `filters`."""

    row_ranges: Sequence[RowRange]
    first_row: int
    n_rows: int
    auxiliary: Mapping[str, Sequence[RowRange]] = field(default_factory=dict)  # the same rows of separate columns
    filters: tuple[RowFilter, ...] = ()
    skipped: int | None = None  # if set, the partition is the `n_rows` rows after this many rows of `row_ranges`
    max_batch_rows: int = sys.maxsize  # for consumers whose output has many values per row

    def build_job(
        self,
        function: Callable[..., object],
        action: str,
        additional_dependencies: Mapping[str, Sequence[int]] | None = None,
    ) -> Job:
        """Return a job that calls `function` and depends on the cached shards of this partition."""
        dependencies = defaultdict(list)
        for rows in itertools.chain(self.row_ranges, *self.auxiliary.values()):
            if key := rows.fragment.shard_key:
                dependencies[key[0]].append(key[1])
        label = f"{action} {self.row_ranges[0].fragment.source_name}"
        return Job(function, label, {**dependencies, **(additional_dependencies or {})}, self.n_rows)

    def read_batches(self, context: TaskContext | None, columns: Sequence[str], max_rows: int = 0) -> Iterator[Batch]:
        """Yield `columns` in batches. Small fragments are concatenated, to amortize the cost per batch.

        A sparse batch is small enough to densify, unless `max_rows` sets its row limit.
        """
        if self.skipped is not None and not self.filters:  # so that the skipped rows are not read
            start, stop = self.skipped, self.skipped + self.n_rows
            auxiliary = {name: _slice_row_ranges(ranges, start, stop) for name, ranges in self.auxiliary.items()}
            row_ranges = _slice_row_ranges(self.row_ranges, start, stop)
            exact = replace(self, row_ranges=row_ranges, auxiliary=auxiliary, skipped=None)
            yield from exact.read_batches(context, columns, max_rows)
            return
        first_row, dense_rows = self.first_row, min(compute_batch_rows(len(columns)), self.max_batch_rows)
        batches = self._trim_batches(self._read_filtered_batches(context, columns), max_rows or dense_rows)
        for group in _group_batches(batches, dense_rows):
            if context is not None:
                context.store.raise_if_closed()
            combined = group[0][0] if len(group) == 1 else pa.concat_batches([batch for batch, _ in group])
            starts = itertools.accumulate((len(batch) for batch, _ in group), initial=0)
            sources = [(start, source_name) for start, (_, source_name) in zip(starts, group, strict=False)]
            yield Batch(get_batch_columns(combined), len(combined), first_row, sources)
            first_row += len(combined)

    def _trim_batches(self, batches: Iterator[_SourcedBatch], max_sparse_rows: int) -> Iterator[_SourcedBatch]:
        """Drop the rows outside this partition, and split the batches that exceed a row limit."""
        start, stop = (0, sys.maxsize) if self.skipped is None else (self.skipped, self.skipped + self.n_rows)
        for batch, source_name in batches:
            max_rows = max_sparse_rows if SPARSE_COLUMN in batch.schema.names else max(len(batch), 1)
            step = min(max_rows, self.max_batch_rows)
            for first, last in split_range(max(start, 0), min(stop, len(batch)), step):
                yield batch if last - first == len(batch) else batch[first:last], source_name
            start, stop = start - len(batch), stop - len(batch)
            if stop <= 0:
                return

    def _read_filtered_batches(self, context: TaskContext | None, columns: Sequence[str]) -> Iterator[_SourcedBatch]:
        """Yield the rows of `row_ranges` that pass the filters, with the separate columns appended."""
        filter_columns = [column for row_filter in self.filters for column in row_filter.columns]
        requested = list(dict.fromkeys([*columns, *filter_columns, INDEX_HASH]))
        auxiliary = {
            name: _read_column(context, name, ranges) for name, ranges in self.auxiliary.items() if name in requested
        }
        offset = 0
        for fragment, start, stop in self.row_ranges:
            for stored in fragment.read_batches(context, requested, start, stop):
                batch = stored
                for name, table in auxiliary.items():
                    batch = _append_aligned_column(batch, name, table.slice(offset, len(batch)), fragment.source_name)
                offset += len(batch)
                if self.filters:
                    for chunk, _ in split_by_bytes(batch):
                        yield self._filter_batch(chunk, fragment), fragment.source_name
                else:
                    yield batch, fragment.source_name

    def _filter_batch(self, batch: pa.RecordBatch, fragment: Fragment) -> pa.RecordBatch:
        arrays, columns = dict(zip(batch.schema.names, batch.columns, strict=True)), get_batch_columns(batch)
        if isinstance(fragment, ParquetFragment):  # a model can retype a Hive key after the rows were counted
            keys = {
                name: pa.repeat(key.default[0], len(batch))
                for name, key in fragment.hive_keys.items()
                if name in arrays
            }
            columns = {**columns, **keys}
        try:
            mask = np.logical_and.reduce([row_filter.compute_mask(columns, len(batch)) for row_filter in self.filters])
        except InputError as error:
            raise InputError(f"{error} in {fragment.source_name}") from None
        arrays = {name: decode_array(array) if "view" in str(array.type) else array for name, array in arrays.items()}
        return build_record_batch({name: array.filter(mask) for name, array in arrays.items()}, int(mask.sum()))


def _slice_row_ranges(row_ranges: Sequence[RowRange], start: int, stop: int) -> list[RowRange]:
    """Return rows `start` to `stop` of the concatenation of `row_ranges`."""
    offsets = itertools.accumulate((rows.stop - rows.start for rows in row_ranges), initial=0)
    sliced = [
        RowRange(fragment, max(first, first + start - offset), min(last, first + stop - offset))
        for (fragment, first, last), offset in zip(row_ranges, offsets, strict=False)
    ]
    return [rows for rows in sliced if rows.start < rows.stop]


def _read_column(context: TaskContext | None, name: str, row_ranges: Sequence[RowRange]) -> pa.Table:
    """Read the separate column `name`, and its index hash if any, promoting its chunks to one type."""
    tables = [
        pa.Table.from_batches([batch.set_column(0, name, decode_column(batch.column(0)))])
        for fragment, start, stop in row_ranges
        for batch in fragment.read_batches(context, [name, INDEX_HASH], start, stop)
    ]
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException:
        types = sorted({str(table.schema.types[0]) for table in tables})
        raise InputError(
            f"{name} mixes the types {' and '.join(types)}, near {row_ranges[0].fragment.source_name}"
        ) from None


def _append_aligned_column(batch: pa.RecordBatch, name: str, rows: pa.Table, source_name: str) -> pa.RecordBatch:
    """Append the column `name` of `rows` to `batch`. Raise if both have a Dask index and these differ."""
    both_indexed = INDEX_HASH in rows.column_names and INDEX_HASH in batch.schema.names
    if both_indexed and not rows[INDEX_HASH].combine_chunks().equals(batch[INDEX_HASH]):
        raise InputError(
            f"the index of {name} differs from that of {source_name}, so their rows cannot be paired. Put them in one "
            "frame, and pass the column's name"
        )
    return batch.append_column(name, rows[name].combine_chunks())


def _group_batches(batches: Iterator[_SourcedBatch], max_rows: int) -> Iterator[list[_SourcedBatch]]:
    """Yield lists of consecutive batches that can be concatenated within `max_rows` and `MAX_BATCH_BYTES`."""
    group: list[_SourcedBatch] = []
    n_rows = n_bytes = 0
    for unsplit, source_name in batches:
        for batch, batch_bytes in split_by_bytes(unsplit):
            is_full = n_rows + len(batch) > max_rows or n_bytes + batch_bytes > MAX_BATCH_BYTES
            if group and (is_full or not _can_concatenate(group[0][0], batch)):
                yield group
                group, n_rows, n_bytes = [], 0, 0
            group.append((batch, source_name))
            n_rows, n_bytes = n_rows + len(batch), n_bytes + batch_bytes
            if n_rows + len(batch) > max_rows:
                yield group
                group, n_rows, n_bytes = [], 0, 0
    if group:
        yield group


def _can_concatenate(first: pa.RecordBatch, second: pa.RecordBatch) -> bool:
    if not first.schema.equals(second.schema):
        return False
    # Concatenation would invent an order between two ordered dictionaries, and could overflow narrow codes.
    return all(
        first.column(index).dictionary.equals(second.column(index).dictionary)
        for index, dtype in enumerate(first.schema.types)
        if pa.types.is_dictionary(dtype) and (dtype.ordered or dtype.index_type.bit_width < 32)
    )


def plan_partitions(
    fragments: Sequence[Fragment],
    auxiliary: Mapping[str, Sequence[Fragment]],
    requested_rows: int,
    n_threads: int,
    max_rows: int = sys.maxsize,
) -> list[Partition]:
    """Divide `fragments` and the separate columns `auxiliary` into partitions of up to about `requested_rows` rows.

    Boundaries are at the ends of row groups. A row group is split only if it exceeds `max_rows` or a thread would idle.
    """
    group_sizes = [n_rows for fragment in fragments for n_rows in fragment.row_group_sizes]
    total_rows, min_rows = sum(group_sizes), get_setting("min-partition-rows")
    rows_per_thread = max(min_rows, math.ceil(total_rows / n_threads))
    balanced_rows = max(min_rows, total_rows // max(8, PARTITIONS_PER_THREAD * n_threads))
    target_rows = min(balanced_rows, requested_rows, PARTITION_ROWS)
    bounds, offset = [0], 0
    for n_rows in group_sizes:
        n_splits = max(math.ceil(n_rows / (1.2 * rows_per_thread)), math.ceil(n_rows / max_rows))
        for start, stop in split_range(offset, offset + n_rows, math.ceil(n_rows / n_splits)):
            if stop - bounds[-1] > max_rows:
                bounds.append(start)
            if stop - bounds[-1] >= target_rows or stop == total_rows:
                bounds.append(stop)
        offset += n_rows
    ranges = list(itertools.pairwise(bounds))
    table_ranges = _map_to_fragments(fragments, ranges)
    column_ranges = {name: _map_to_fragments(column, ranges) for name, column in auxiliary.items()}
    return [
        Partition(table_ranges[i], start, stop - start, {name: column_ranges[name][i] for name in auxiliary})
        for i, (start, stop) in enumerate(ranges)
    ]


def _map_to_fragments(fragments: Sequence[Fragment], ranges: Sequence[tuple[int, int]]) -> list[list[RowRange]]:
    """Convert each (start, stop) range of the concatenated `fragments` to row ranges of single fragments."""
    fragments = [fragment for fragment in fragments if fragment.n_rows]
    starts = list(itertools.accumulate((fragment.n_rows for fragment in fragments), initial=0))
    return [
        [
            RowRange(fragments[i], max(start, starts[i]) - starts[i], min(stop, starts[i + 1]) - starts[i])
            for i in range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop))
        ]
        for start, stop in ranges
    ]
