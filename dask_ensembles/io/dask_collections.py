"""Dask collections as input, and the loading of Dask and in-memory inputs into the Arrow cache."""

import sys
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd
import pyarrow as pa
from dask.tokenize import tokenize

from dask_ensembles.errors import InputError, format_abridged
from dask_ensembles.io.arrow_cache import (
    CACHE_MEMORY_FRACTION,
    CachedFragment,
    CachedShardMetadata,
    CachePartition,
    build_scatter_jobs,
)
from dask_ensembles.io.arrow_types import resembles_converted_objects
from dask_ensembles.io.fragments import Fragment
from dask_ensembles.io.location import is_paths
from dask_ensembles.io.memory import MemoryFragment, make_matrix_column_names, wrap_column, wrap_table
from dask_ensembles.progress import Progress
from dask_ensembles.runtime.base import Job, Runtime, ShardSet

type _FragmentGetter = Callable[[], Sequence[Fragment]]


def is_dask_frame(data: object) -> bool:
    """Return whether `data` is a Dask DataFrame or Series, without importing `dask.dataframe`."""
    module = sys.modules.get("dask.dataframe")
    return module is not None and isinstance(data, module.DataFrame | module.Series)


def is_dask_array(data: object) -> bool:
    """Return whether `data` is a Dask Array, without importing `dask.array`."""
    module = sys.modules.get("dask.array")
    return module is not None and isinstance(data, module.Array)


def is_dask_collection(data: object) -> bool:
    """Return whether `data` is a Dask DataFrame, Series or Array."""
    return is_dask_frame(data) or is_dask_array(data)


def is_column_of(table: Any, series: object) -> bool:
    """Return whether `series` has the name and the values of a column of the pandas or Dask frame `table`.

    The name is not sufficient: a target derived from a feature, such as a shifted price, keeps the feature's name.
    """
    if (name := getattr(series, "name", None)) is None:
        return False
    if isinstance(table, pd.DataFrame) and name in table.columns:
        return isinstance(series, pd.Series) and series.equals(table[name])
    return is_dask_frame(table) and name in getattr(table, "columns", ()) and tokenize(table[name]) == tokenize(series)


def warn_of_converted_objects(table: object, vocabularies: Mapping[str, pa.Array | None], progress: Progress) -> None:
    """Warn of the text features of a Dask frame whose `vocabularies` show that they were objects, such as dates."""
    if not is_dask_frame(table):
        return
    if names := [name for name, values in vocabularies.items() if values and resembles_converted_objects(values)]:
        progress.emit_warning(
            f"Dates, decimals or lists are stored as text in {format_abridged(names)}, and are fitted as categories. "
            "Dask converts object columns to text: cast them, or set "
            "dask.config.set({'dataframe.convert-string': False}) before creating the frame."
        )


def wrap_if_in_memory(data: object) -> Any:
    """Wrap an in-memory table as a `MemoryFragment`. Paths and Dask collections are returned unchanged."""
    return data if isinstance(data, MemoryFragment) or is_paths(data) or is_dask_collection(data) else wrap_table(data)


def describe_dask_columns(data: Any) -> MemoryFragment:
    """Return an empty fragment with the columns of a Dask DataFrame or 2D Dask Array."""
    if data.ndim != 2:
        raise InputError(f"Expected a 2D table or array, got {data.ndim}D instead")
    if is_dask_frame(data):
        return wrap_table(data._meta)
    if pd.isna(data.shape[1]):
        raise InputError("the array's number of columns is unknown; call compute_chunk_sizes() on it first")
    fragment = wrap_table(pd.DataFrame(columns=make_matrix_column_names(data.shape[1])))
    fragment.has_column_names, fragment.is_positional = False, True
    return fragment


class InputCache:
    """The loader that makes a dataset's table and separate columns readable on the runtime's workers.

    `add_table` and `add_column` return a function that gives the input's fragments after `persist_inputs`.
    """

    def __init__(self, runtime: Runtime, inputs: Sequence[object]) -> None:
        self._runtime = runtime
        # Dask's optimizer would give X and y separate, differently partitioned copies of a graph that they share.
        self._optimize_graph = sum(map(is_dask_collection, inputs)) == 1
        self._check_indexes = sum(map(is_dask_frame, inputs)) > 1
        self._computed, self._scattered = (
            ShardSet(f"rows-{uuid.uuid4().hex}", CACHE_MEMORY_FRACTION) for _ in range(2)
        )
        self.jobs: dict[ShardSet, list[Job]] = {self._computed: [], self._scattered: []}
        self._metadata: dict[ShardSet, list[CachedShardMetadata]] = {}

    def add_table(self, data: Any, columns: Sequence[str]) -> _FragmentGetter:
        """Register `columns` of a `MemoryFragment` or of a Dask collection."""
        if isinstance(data, MemoryFragment):
            return self._add_in_memory(data, columns)
        if is_dask_frame(data):
            data = data[[label for label in data.columns if str(label) in columns]]
        return self._add_collection(data, None)

    def add_column(self, data: object, name: str) -> _FragmentGetter:
        """Register a column that was passed separately from the table, such as `y`."""
        if is_dask_collection(data):
            return self._add_collection(data, name)
        return self._add_in_memory(wrap_column(data, name), [name])

    def persist_inputs(self, progress: Progress) -> None:
        """Compute or scatter every registered input."""
        for shard_set, jobs in self.jobs.items():
            if jobs:
                with progress.track_phase("Loading", len(jobs), "partitions") as phase:
                    metadata = self._runtime.persist_shards(shard_set, jobs, lambda job: phase.advance_steps())
                self._metadata[shard_set] = metadata

    def _add_in_memory(self, fragment: MemoryFragment, columns: Sequence[str]) -> _FragmentGetter:
        if self._runtime.in_process:
            return lambda: [fragment]
        return self._add_jobs(self._scattered, build_scatter_jobs(fragment, columns))

    def _add_collection(self, data: Any, column_name: str | None) -> _FragmentGetter:
        if is_frame := is_dask_frame(data):
            from dask_ensembles.io.dask_strings import restore_objects  # imports dask.dataframe

            data = restore_objects(data)
        elif data.ndim == 2 and data.numblocks[1] > 1:
            data = data.rechunk({1: -1})
        partitions, jobs = data.to_delayed(optimize_graph=self._optimize_graph), []
        for index, partition in enumerate(partitions if is_frame else partitions.ravel()):
            source_name = f"partition {index} of {column_name or 'the data'}"
            task = CachePartition(source_name, column_name, self._check_indexes and is_frame)
            jobs.append(Job(task, source_name, source=partition))
        return self._add_jobs(self._computed, jobs)

    def _add_jobs(self, shard_set: ShardSet, jobs: list[Job]) -> _FragmentGetter:
        first_index = len(self.jobs[shard_set])
        self.jobs[shard_set] += jobs
        return lambda: [
            CachedFragment(shard_set.name, index, job.label, self._metadata[shard_set][index])
            for index, job in enumerate(jobs, first_index)
        ]
