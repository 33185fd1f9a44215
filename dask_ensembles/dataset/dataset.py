"""Datasets: a user's input with its columns selected, its rows filtered and counted, and its partitions planned."""

import dataclasses
import os
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dask_ensembles.dataset.partitions import (
    LAZY_BYTES_PER_ELEMENT,
    LAZY_OUTPUT_BYTES,
    PARTITION_ELEMENTS,
    Partition,
    plan_partitions,
)
from dask_ensembles.dataset.targets import GROUP, OFFSETS, TIME_COLUMN, TargetReader, is_number
from dask_ensembles.errors import InputError, format_abridged, format_suggestion
from dask_ensembles.io.dask_collections import (
    InputCache,
    describe_dask_columns,
    is_column_of,
    is_dask_collection,
    wrap_if_in_memory,
)
from dask_ensembles.io.filters import RowFilter
from dask_ensembles.io.fragments import Fragment, count_variable_bytes
from dask_ensembles.io.location import Location, is_paths
from dask_ensembles.io.memory import MemoryFragment, has_default_labels, make_matrix_column_names
from dask_ensembles.io.parquet import ParquetFragment, open_parquet_fragments
from dask_ensembles.io.sparse import ASSUMED_ENTRIES_PER_ROW
from dask_ensembles.progress import Progress
from dask_ensembles.runtime.base import Job, Runtime, TaskContext
from dask_ensembles.type_aliases import Filters, PathLike, StorageOptions

_ROLE_LABELS = {"y": "target", "sample_weight": "weight"}
_SAMPLE_ROWS = 1024


@dataclass
class DataInput:
    """The data arguments of a call. `y` and `sample_weight` are column names or have one value per row.

    After construction, `table` is a `MemoryFragment`, one or more paths, or a Dask collection.
    """

    table: Any
    y: Any = None
    sample_weight: Any = None
    filters: Filters = None
    storage_options: StorageOptions = field(default=None, repr=False)
    additional_columns: Sequence[str] = ()  # read although they are not features, such as those in `keep`
    # By role, such as GROUP: a column name, one value per row or, for an offset, a number.
    auxiliary_columns: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if is_column_of(self.table, self.y):
            self.y = str(self.y.name)  # so that it is not a feature too
        provided = {role: value for role, value in self.auxiliary_columns.items() if value is not None}
        self.auxiliary_columns = {
            role: str(value.name) if is_column_of(self.table, value) else value for role, value in provided.items()
        }
        self.table = wrap_if_in_memory(self.table)

    def get_storage_options(self, url: PathLike) -> StorageOptions:
        """Return the storage options for a URL, and None for a local path."""
        return self.storage_options if "://" in os.fspath(url) else None

    def resolve_location(self, url: PathLike) -> Location:
        """Resolve a path or URL with this input's storage options."""
        return Location.build_from_url(url, self.get_storage_options(url))

    @property
    def in_memory_size(self) -> int | None:
        """The number of table elements, or None if any input is in files or is a Dask collection."""
        has_lazy_column = any(map(is_dask_collection, (self.y, self.sample_weight, *self.auxiliary_columns.values())))
        return self.table.n_elements if isinstance(self.table, MemoryFragment) and not has_lazy_column else None


@dataclass(frozen=True)
class ColumnMetadata:
    """The column names of an input, and how they are labeled."""

    names: list[str]  # the default features
    available_names: set[str]  # also those that are read only when requested by name
    has_column_names: bool
    source_name: str
    is_positional: bool = False  # see `Fragment.is_positional`

    def require_columns(self, names: Iterable[str], role: str) -> None:
        """Raise `InputError` if any of `names` is not a column. `role` starts the message, as in "the target"."""
        for name in names:
            if name not in self.available_names:
                raise InputError(
                    f"{role} {name!r} is not a column of {self.source_name}; {format_suggestion(name, self.names)}"
                )


@dataclass(frozen=True)
class Dataset:
    """An opened input, which workers read one partition at a time."""

    column_metadata: ColumnMetadata
    columns: list[str]  # the features
    target: str | None
    weight: str | None
    fragments: Sequence[Fragment]
    partitions: list[Partition]
    cache_jobs: dict[str, list[Job]]  # the jobs that fill the Arrow cache, by shard set name
    auxiliary_columns: dict[str, str | float]  # by role: a column name, or a constant
    filtered: bool = False

    @property
    def n_rows(self) -> int:
        return sum(partition.n_rows for partition in self.partitions)

    @property
    def required_columns(self) -> list[str]:
        """The features, followed by the target, weight and auxiliary columns."""
        return list(dict.fromkeys([*self.columns, *self.build_target_reader(None).columns]))

    def build_target_reader(self, classes: np.ndarray | None) -> TargetReader:
        """Return a reader of the non-feature columns. `classes` is None for a numeric target."""
        return TargetReader(self.target, self.weight, classes, self.auxiliary_columns)

    def filter_rows(self, runtime: Runtime, *filters: RowFilter) -> Dataset:
        """Return the dataset of the rows that pass all `filters`, renumbered from 0."""
        for row_filter in filters:
            self.column_metadata.require_columns(row_filter.columns, "the filter's column")
        candidates = [dataclasses.replace(p, filters=p.filters + filters) for p in self.partitions]
        counts = runtime.gather_results([p.build_job(partial(_count_rows, p), "filtering") for p in candidates])
        partitions, first_row = [], 0
        for partition, count in zip(candidates, counts, strict=True):
            if count:
                partitions.append(dataclasses.replace(partition, first_row=first_row, n_rows=count))
                first_row += count
        return dataclasses.replace(self, partitions=partitions, filtered=True)

    def read_keys_as_text(self, columns: Collection[str], classes: np.ndarray | None = None) -> None:
        """Read Hive keys as a model's types: as text for `columns`, and for a target with text `classes`."""
        text_names, non_text_names = set(columns), set(self.columns)
        if self.target and classes is not None:
            (text_names if isinstance(classes[0], str) else non_text_names).add(self.target)
        for fragment in self.fragments:
            if isinstance(fragment, ParquetFragment):
                fragment.read_keys_as_text(text_names, non_text_names)

    def require_rows(self) -> None:
        """Raise `InputError` if the dataset is empty."""
        if not self.n_rows:
            qualifier = " that pass the filters" if self.filtered else ""
            raise InputError(f"there are no rows in {self.column_metadata.source_name}{qualifier}")

    def warn_missing_columns(self, progress: Progress) -> None:
        """Warn of the features that some files lack."""
        absent: dict[str, list[str]] = {}
        for fragment in self.fragments:
            if fragment.n_rows and not fragment.is_sparse:
                for name in set(self.columns).difference(fragment.names, fragment.hidden_names):
                    absent.setdefault(name, []).append(fragment.source_name)
        if absent:
            name = min(absent)
            progress.emit_warning(
                f"Absent from some files, and read as missing values there: {format_abridged(sorted(absent))} "
                f"({name!r} from {len(absent[name])} of {len(self.fragments)}, such as {absent[name][0]})."
            )


def _count_rows(partition: Partition, context: TaskContext) -> int:
    return sum(batch.n_rows for batch in partition.read_batches(context, []))


def open_dataset(
    runtime: Runtime,
    data: DataInput,
    select_features: Callable[[ColumnMetadata], list[str]],
    progress: Progress,
    partition_elements: int = PARTITION_ELEMENTS,
) -> Dataset:
    """Validate the column names of `data`, then cache it if necessary, plan its partitions and apply its filters.

    A `partition_elements` below the default is for lazy results, which materialize entire partitions. It is then a
    limit, for which row groups are split.
    """
    table, row_filter = data.table, RowFilter.parse_filters(data.filters)
    roles = {"y": data.y, "sample_weight": data.sample_weight, **data.auxiliary_columns}
    constants = {role: float(roles.pop(role)) for role in list(roles) if role in OFFSETS and is_number(roles[role])}
    separate = {role: value for role, value in roles.items() if value is not None and not isinstance(value, str)}
    # Separate columns are paired by position in the unfiltered files, so no row group can be skipped.
    sources, metadata = _open_table(runtime, data, None if separate else row_filter, progress)

    names = {role: value for role, value in roles.items() if isinstance(value, str)}
    for role, name in names.items():
        metadata.require_columns([name], f"the {_ROLE_LABELS.get(role, role)}")
    extra_columns = [*(row_filter.columns if row_filter else []), *data.additional_columns]
    metadata.require_columns(extra_columns, "the filter's column" if row_filter else "the column")
    for role in separate:
        names[role] = role
        while names[role] in metadata.available_names:
            names[role] += "_"
    reserved = {name: _ROLE_LABELS.get(role, role) for role, name in names.items() if role != TIME_COLUMN}
    metadata = dataclasses.replace(metadata, names=[name for name in metadata.names if name not in reserved])
    columns = select_features(metadata)
    if conflicts := [name for name in reserved if name in columns]:
        raise InputError(f"{conflicts[0]!r} is the {reserved[conflicts[0]]}, so it cannot also be a feature")

    cache = InputCache(runtime, [table, *separate.values()])
    requested = list(dict.fromkeys([*columns, *names.values(), *extra_columns]))
    get_fragments = (lambda: sources) if is_paths(table) else cache.add_table(table, requested)
    column_getters = {names[role]: cache.add_column(value, names[role]) for role, value in separate.items()}
    cache.persist_inputs(progress)
    fragments, auxiliary = get_fragments(), {name: getter() for name, getter in column_getters.items()}
    _check_lengths(fragments, auxiliary)

    width = ASSUMED_ENTRIES_PER_ROW if any(fragment.is_sparse for fragment in fragments) else max(len(requested), 1)
    max_rows = sys.maxsize
    if partition_elements < PARTITION_ELEMENTS:
        row_bytes = width + LAZY_OUTPUT_BYTES + _estimate_kept_bytes(runtime, fragments, data.additional_columns)
        max_rows = max(LAZY_BYTES_PER_ELEMENT * partition_elements // row_bytes, 1)
    partitions = plan_partitions(fragments, auxiliary, partition_elements // width, runtime.count_threads(), max_rows)
    cache_jobs = {shard_set.name: jobs for shard_set, jobs in cache.jobs.items()}
    target, weight = names.pop("y", None), names.pop("sample_weight", None)
    dataset = Dataset(metadata, columns, target, weight, fragments, partitions, cache_jobs, {**names, **constants})
    return dataset.filter_rows(runtime, row_filter) if row_filter else dataset


def _open_table(
    runtime: Runtime, data: DataInput, row_filter: RowFilter | None, progress: Progress
) -> tuple[Sequence[Fragment], ColumnMetadata]:
    """Return the fragments and columns of `data.table` without reading rows. A Dask table has one empty fragment."""
    table = data.table
    if not is_paths(table):
        fragment = table if isinstance(table, MemoryFragment) else describe_dask_columns(table)
        return [fragment], collect_column_metadata([fragment])
    roots = [data.resolve_location(path) for path in ([table] if isinstance(table, str | os.PathLike) else table)]
    files = open_parquet_fragments(runtime, roots, row_filter, progress)
    return files, collect_column_metadata(files, str(roots[0]) if len(roots) == 1 else "the files")


def _estimate_kept_bytes(runtime: Runtime, fragments: Sequence[Fragment], columns: Sequence[str]) -> int:
    """Return the decoded bytes per row of `columns` and the stored index, which a lazy result copies from files."""
    files = [fragment for fragment in fragments if isinstance(fragment, ParquetFragment) and fragment.n_rows]
    if not files or not (names := list(dict.fromkeys([*columns, *files[0].index_labels]))):
        return 0
    # The footers understate dictionary-encoded values, so a sample is decoded too.
    [sampled_bytes] = runtime.gather_results(
        [Job(partial(_sample_row_bytes, files[0], names), f"reading {files[0].source_name}")]
    )
    return 8 * len(names) + max(sampled_bytes, *(fragment.estimate_row_bytes(names) for fragment in files))


def _sample_row_bytes(fragment: ParquetFragment, columns: Sequence[str], context: TaskContext) -> int:
    if all(pa.types.is_primitive(fragment.types[name]) for name in columns if name in fragment.types):
        return 0
    row_count = min(fragment.row_group_sizes[0], _SAMPLE_ROWS)
    return sum(map(count_variable_bytes, fragment.read_batches(context, columns, 0, row_count))) // row_count


def collect_column_metadata(fragments: Sequence[Fragment], source_name: str = "the data") -> ColumnMetadata:
    """Return the union of the columns of `fragments`, in order of first occurrence."""
    first, non_empty = fragments[0], [fragment for fragment in fragments if fragment.n_rows] or fragments
    hidden = {name for fragment in fragments for name in fragment.hidden_names}
    names = list(dict.fromkeys(name for fragment in non_empty for name in fragment.names if name not in hidden))
    return ColumnMetadata(names, {*names, *hidden}, first.has_column_names, source_name, first.is_positional)


def _check_lengths(fragments: Sequence[Fragment], auxiliary: dict[str, Sequence[Fragment]]) -> None:
    """Raise `InputError` unless each separate column has as many rows as the table."""
    n_rows = sum(fragment.n_rows for fragment in fragments)
    for name, column in auxiliary.items():
        if (length := sum(fragment.n_rows for fragment in column)) != n_rows:
            hint = ". Pass one group id per row, not the group sizes" if name == GROUP else ""
            raise InputError(
                f"inconsistent numbers of samples: the data has {n_rows:,} rows, but {name} has {length:,}{hint}"
            )


def requires_matching_labels(is_named: bool, training_labels: Sequence[str], metadata: ColumnMetadata) -> bool:
    """Return whether `metadata` must have each of the model's column labels.

    Otherwise columns are matched by position. `is_named` is whether the training data had column names. The labels of
    a matrix are `x0`, `x1` and so on, and those of a frame with integer labels are these integers as text.
    """
    if is_named:
        return metadata.has_column_names or not (metadata.is_positional or has_default_labels(metadata.names))
    if list(training_labels) == make_matrix_column_names(len(training_labels)):
        return False
    if has_default_labels(training_labels):
        return not metadata.is_positional and not (
            metadata.has_column_names and metadata.available_names.isdisjoint(training_labels)
        )
    # A RangeIndex frame with extra columns has the labels of the frame that the training columns were selected from.
    return not metadata.is_positional or (len(metadata.names) > len(training_labels) and metadata.names[0].isdigit())
