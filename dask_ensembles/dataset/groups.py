"""Query groups for ranking. The rows of a group are consecutive, and no partition or block may split them."""

import dataclasses
import itertools
import uuid
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from dask_ensembles.dataset.dataset import Dataset
from dask_ensembles.dataset.partitions import Batch, Partition
from dask_ensembles.dataset.targets import GROUP, read_groups
from dask_ensembles.errors import InputError
from dask_ensembles.limits import MAX_GROUP_ROWS
from dask_ensembles.runtime.base import Job, Runtime, ShardSet, TaskContext
from dask_ensembles.runtime.spill import SpillableArray, SpillAllocator

_GROUPS_PER_CHECK = 2**22  # bounds the memory of one job that searches for duplicates


class _GroupSummary(NamedTuple):
    """The groups of one partition, which are identified by their hashes."""

    first_group: int
    last_group: int
    first_group_size: int
    n_groups: int


def find_group_starts(groups: np.ndarray) -> np.ndarray:
    """Return the int64 offsets of the sequences of equal values in `groups`, of shape (n_groups + 1,)."""
    end = [len(groups)] if len(groups) else []
    return np.concatenate([[0], np.flatnonzero(groups[1:] != groups[:-1]) + 1, end]).astype(np.int64)


def check_group_sizes(starts: np.ndarray) -> None:
    """Raise `InputError` if the offsets `starts` describe a group of more than `MAX_GROUP_ROWS` rows."""
    if np.diff(starts).max(initial=0) > MAX_GROUP_ROWS:
        raise InputError(f"a group has more than {MAX_GROUP_ROWS:,} rows, which is the limit")


def align_partitions_to_groups(runtime: Runtime, dataset: Dataset) -> Dataset:
    """Move each partition's end to the end of its last group. Raise if the rows of a group are not consecutive."""
    if GROUP not in dataset.auxiliary_columns:
        return dataset
    column, partitions = str(dataset.auxiliary_columns[GROUP]), dataset.partitions
    shard_set = ShardSet(f"groups-{uuid.uuid4().hex}", 0.1)
    jobs = [p.build_job(partial(_summarize_groups, p, column), "reading the groups of") for p in partitions]
    summaries: list[_GroupSummary] = runtime.persist_shards(shard_set, jobs, lambda job: None)
    # For each partition, the number of leading rows that belong to the last group of the previous partition.
    leading_rows = [0] + [
        current.first_group_size if current.first_group == previous.last_group else 0
        for previous, current in itertools.pairwise(summaries)
    ]
    if (group := _find_split_group(runtime, shard_set.name, summaries, leading_rows)) is not None:
        jobs = [p.build_job(partial(_describe_occurrences, p, column, group), "reading") for p in partitions]
        *_, occurrence = itertools.chain.from_iterable(runtime.gather_results(jobs))
        raise InputError(f"the rows of a group must be consecutive, but {column} {occurrence}; sort the rows by it")
    return dataclasses.replace(dataset, partitions=list(_shift_boundaries(partitions, leading_rows)))


def _read_group_starts(
    partition: Partition, column: str, context: TaskContext
) -> Iterator[tuple[Batch, np.ndarray, np.ndarray]]:
    """Yield each batch, the rows in it at which a group starts, and the hashes of those groups."""
    previous = None
    for batch in partition.read_batches(context, [column]):
        groups = read_groups(batch, column)
        rows = find_group_starts(groups)[int(groups[0] == previous) : -1]
        previous = groups[-1]
        yield batch, rows, groups[rows]


def _summarize_groups(
    partition: Partition, column: str, context: TaskContext, allocator: SpillAllocator
) -> tuple[list[SpillableArray], _GroupSummary]:
    """Return a shard with the sorted hashes of all groups but the first, and the partition's summary."""
    chunks = [
        (batch.first_row + rows, groups) for batch, rows, groups in _read_group_starts(partition, column, context)
    ]
    starts, groups = map(np.concatenate, zip(*chunks, strict=True))
    check_group_sizes(starts := np.append(starts - partition.first_row, partition.n_rows))
    summary = _GroupSummary(int(groups[0]), int(groups[-1]), int(starts[1]), len(groups))
    return [allocator.store_array(np.sort(groups[1:]))], summary


def _find_split_group(
    runtime: Runtime, shard_set_name: str, summaries: Sequence[_GroupSummary], leading_rows: Sequence[int]
) -> int | None:
    """Return the hash of a group that starts more than once, if any. Each job searches one range of hashes."""
    first_groups = [summary.first_group for summary, n_rows in zip(summaries, leading_rows, strict=True) if not n_rows]
    search = partial(_find_duplicate_hash, shard_set_name, len(summaries), np.array(first_groups, np.uint64))
    n_jobs = -(-sum(summary.n_groups for summary in summaries) // _GROUPS_PER_CHECK)
    bounds = [(2**64 * i // n_jobs, 2**64 * (i + 1) // n_jobs - 1) for i in range(n_jobs)]
    jobs = [
        Job(partial(search, *pair), "checking the groups", {shard_set_name: range(len(summaries))}) for pair in bounds
    ]
    duplicates: list[list[int]] = runtime.gather_results(jobs)
    return next(itertools.chain.from_iterable(duplicates), None)


def _find_duplicate_hash(
    shard_set_name: str, n_shards: int, first_groups: np.ndarray, low: int, high: int, context: TaskContext
) -> list[int]:
    """Return at most one duplicate among `first_groups` and the shards' hashes from `low` to `high` inclusive."""
    hashes = [context.apply_to_shard(shard_set_name, i, partial(_select_hashes, low, high)) for i in range(n_shards)]
    groups = np.sort(np.concatenate([first_groups, *hashes]))
    return [int(group) for group in groups[1:][groups[1:] == groups[:-1]][:1]]


def _select_hashes(low: int, high: int, shard: list[SpillableArray]) -> np.ndarray:
    groups = shard[0].load_array()
    return groups[np.searchsorted(groups, np.uint64(low)) : np.searchsorted(groups, np.uint64(high), "right")].copy()


def _describe_occurrences(partition: Partition, column: str, group: int, context: TaskContext) -> list[str]:
    """Return the error text for the last start of `group` in each batch that has one."""
    return [
        f"{batch.columns[column][row].as_py()!r} reappears in {batch.get_source_name(row)}"
        for batch, rows, groups in _read_group_starts(partition, column, context)
        for row in rows[groups == group][-1:].tolist()
    ]


def _shift_boundaries(partitions: Sequence[Partition], leading_rows: Sequence[int]) -> Iterator[Partition]:
    """Yield the partitions after moving the first `leading_rows` rows of each to its predecessor."""
    for index, (partition, skipped) in enumerate(zip(partitions, leading_rows, strict=True)):
        if skipped == partition.n_rows:
            continue
        merged, n_rows = [partition], partition.n_rows - skipped
        for successor in range(index + 1, len(partitions)):
            merged += [partitions[successor]] if leading_rows[successor] else []
            n_rows += leading_rows[successor]
            if leading_rows[successor] < partitions[successor].n_rows:
                break
        row_ranges = [rows for source in merged for rows in source.row_ranges]
        auxiliary = {name: [rows for p in merged for rows in p.auxiliary[name]] for name in partition.auxiliary}
        yield Partition(row_ranges, partition.first_row + skipped, n_rows, auxiliary, partition.filters, skipped)
