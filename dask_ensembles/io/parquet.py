"""Parquet files as fragments: footers, row group pruning, Hive keys, pandas metadata and batch reads."""

import itertools
import uuid
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dask_ensembles.errors import DataChangedError, InputError, format_abridged
from dask_ensembles.io.arrow_types import decode_intervals, decode_type, get_logical_type
from dask_ensembles.io.filters import RowFilter
from dask_ensembles.io.fragments import (
    MAX_BATCH_BYTES,
    Fragment,
    build_record_batch,
    check_unique_names,
    compute_batch_rows,
    get_index_columns,
    split_range,
)
from dask_ensembles.io.hive_keys import HiveKey, get_pandas_types, parse_key_values
from dask_ensembles.io.listing import DataFile, list_files
from dask_ensembles.io.location import Location, read_file_version
from dask_ensembles.io.row_group_cache import read_cached_rows
from dask_ensembles.progress import Progress
from dask_ensembles.runtime.base import Job, Runtime, TaskContext

_UNNAMED_INDEX = "__index_level_0__"
_DASK_INDEX = "__null_dask_index__"
_DICTIONARY_BYTES_PER_VALUE = 4  # a smaller text column is dictionary-encoded, and is fastest to read that way
_BUFFER_BYTES = 2**25  # over all the columns of a local file
_REMOTE_BUFFER_BYTES = 2**27  # a larger remote read is streamed, not prefetched
_MAX_VARIABLE_LENGTH_ROWS = 4096  # per batch: the footer gives neither decoded sizes nor where the long values are
# A row range is decoded from the start of its row group unless the group exceeds both of these.
_MAX_UNCACHED_BYTES, _MAX_UNCACHED_RANGES = 2**26, 4
_JULIAN_DAY_ZERO = -2_440_588 * 86_400 * 10**6
_UNSIGNED_ERROR = (2**32 * 86_400 * 10**6 + 2**64 // 1000) % 2**64


class ParquetFragment(Fragment):
    """The row groups of one Parquet file that remain after pruning by `row_filter`."""

    def __init__(self, file: DataFile, row_filter: RowFilter | None) -> None:
        self._file, self.source_name, self._token = file, str(file.location), uuid.uuid4().hex
        with _translate_errors(file.location):
            self._version = read_file_version(file.location)
        with self._open_reader() as (stream, reader):
            metadata, schema = reader.metadata, reader.schema_arrow
            check_unique_names(schema.names, self.source_name)
            self._footer_checksum = _checksum_footer(stream, metadata)
            # The row count of every row group in the file, including the pruned ones.
            self._stored_sizes = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
            groups = (
                range(len(self._stored_sizes)) if row_filter is None else _prune_row_groups(stream, row_filter, schema)
            )
        self._row_groups = [group for group in groups if self._stored_sizes[group]]
        self.row_group_sizes = [self._stored_sizes[group] for group in self._row_groups]
        self.key_texts = {key: text for key, text in file.key_texts.items() if key not in schema.names}
        self.stored_key_types = get_pandas_types(schema, self.key_texts)
        self.hive_keys: Mapping[str, HiveKey] = {}
        self._key_values: dict[str, pa.Array] = {}
        self.hidden_names = [*get_index_columns(schema), *(key for key in self.key_texts if key in file.outer_keys)]
        self.names = [name for name in [*schema.names, *self.key_texts] if name not in self.hidden_names]
        self.types = {field.name: decode_type(field.type) for field in schema}
        self._dictionary_columns = self._find_dictionary_columns(metadata, schema)
        self._variable_bytes = self._estimate_variable_bytes(metadata, schema)
        may_have_int96 = "timestamp[us]" in map(str, schema.types)
        columns = list(metadata.schema) if may_have_int96 or self._variable_bytes else []
        self._int96_columns = {column.path for column in columns if may_have_int96 and column.physical_type == "INT96"}
        self._interval_paths = {column.path for column in columns if column.converted_type == "INTERVAL"}
        for name in schema.names if self._interval_paths else ():
            self.types[name] = decode_intervals(pa.nulls(1, self.types[name]), name, self._interval_paths).type
        self._read_pandas_metadata(schema)

    def set_hive_keys(self, keys: Mapping[str, HiveKey], row_filter: RowFilter | None) -> None:
        """Set the parsed `key_texts`, and exclude all rows if they cannot pass `row_filter`."""
        self.hive_keys, self._key_values = keys, {name: key.default for name, key in keys.items()}
        self.types |= {name: value.type for name, value in self._key_values.items()}
        if row_filter is not None and not row_filter.may_match(self._key_values):
            self._row_groups, self.row_group_sizes = [], []

    def read_keys_as_text(self, text_names: Collection[str], non_text_names: Collection[str]) -> None:
        """Read the Hive keys in `text_names` as text, and those in `non_text_names` as their inferred type."""
        for name, key in self.hive_keys.items():
            if name in text_names or name in non_text_names:
                self._key_values[name] = key.text if name in text_names else key.inferred
                self.types[name] = self._key_values[name].type

    def estimate_row_bytes(self, columns: Collection[str]) -> int:
        """Return the mean size of the variable-length values of `columns` in a row of the widest row group."""
        return sum(size for name, size in self._variable_bytes.items() if name in columns)

    def _estimate_variable_bytes(self, metadata: pq.FileMetaData, schema: pa.Schema) -> dict[str, int]:
        """Return the stored bytes per row of each top-level column that is not of a primitive type."""
        sizes = {field.name: 0 for field in schema if not pa.types.is_primitive(field.type)}
        groups = [metadata.row_group(group) for group in self._row_groups] if sizes else []
        for index, column in enumerate(metadata.schema if groups else ()):
            prefixes = itertools.accumulate(column.path.split("."), "{}.{}".format)
            if (name := next((prefix for prefix in prefixes if prefix in sizes), None)) is not None:
                sizes[name] += max(group.column(index).total_uncompressed_size // group.num_rows for group in groups)
        return sizes

    def _find_dictionary_columns(self, metadata: pq.FileMetaData, schema: pa.Schema) -> list[str]:
        """Return the text columns that are dictionary-encoded in every selected row group."""
        text_names = {field.name for field in schema if field.type in (pa.string(), pa.large_string())}
        groups = [metadata.row_group(group) for group in self._row_groups] if text_names else []
        return [
            column.path
            for index, column in enumerate(metadata.schema if groups else ())
            if column.path in text_names and all(_is_dictionary_encoded(group.column(index)) for group in groups)
        ]

    def _read_pandas_metadata(self, schema: pa.Schema) -> None:
        """Record the categorical columns and the index that the pandas metadata describes."""
        pandas_metadata = schema.pandas_metadata or {}
        # Parquet restores only categories of text. Ordered numeric categories remain numbers.
        self._categorical_columns = {
            column.get("field_name")
            for column in pandas_metadata.get("columns", [])
            if column.get("pandas_type") == "categorical" and not (column.get("metadata") or {}).get("ordered")
        }
        labels = {column.get("field_name"): column.get("name") for column in pandas_metadata.get("columns", [])}
        index_names = [name for name in get_index_columns(schema) if name in pandas_metadata.get("index_columns", [])]
        self.index_labels = {name: None if name == _DASK_INDEX else labels.get(name) for name in index_names}
        self.has_custom_index = bool(self.index_labels)
        # pandas stores evenly spaced integers as a range, and leaves that stale in each file of a partitioned write.
        self._range_indexes: dict[str, range] = {}
        for index in pandas_metadata.get("index_columns", []):
            if not isinstance(index, dict):
                continue
            index_range = range(index["start"], index["stop"], index["step"])
            if len(index_range) == sum(self._stored_sizes):
                label = index.get("name")
                name = _UNNAMED_INDEX if label is None or str(label) in self.types else str(label)
                while name in self.types:
                    name += "_"
                self._range_indexes[name], self.index_labels[name], self.types[name] = index_range, label, pa.int64()
                self.hidden_names = [*self.hidden_names, name]
                self.has_custom_index = label is not None or index_range != range(len(index_range))

    @contextmanager
    def _open_reader(
        self, n_columns: int = 1, prefetch: bool = False, read_dictionary: Sequence[str] = ()
    ) -> Iterator[tuple[pa.NativeFile, pq.ParquetFile]]:
        """Open the file with buffers sized for reading `n_columns` columns."""
        location = self._file.location
        total_bytes, max_bytes = (_BUFFER_BYTES, 2**20) if location.is_local else (_REMOTE_BUFFER_BYTES, 2**23)
        with _translate_errors(location):
            try:
                with _open_stream(location) as stream:
                    reader = pq.ParquetFile(
                        stream,
                        coerce_int96_timestamp_unit="us",  # nanoseconds overflow outside the years 1677 to 2262
                        page_checksum_verification=True,
                        pre_buffer=prefetch,
                        buffer_size=0 if prefetch else int(np.clip(total_bytes // n_columns, 2**14, max_bytes)),
                        read_dictionary=read_dictionary,
                    )
                    yield stream, reader
            except pa.ArrowException, OSError, KeyError:
                self._check_version()  # a replacement during the read can look like corruption
                raise

    def _check_version(self) -> None:
        """Raise `DataChangedError` if the file changed after its footer was read."""
        with _translate_errors(self._file.location):
            if not self._version.matches(read_file_version(self._file.location)):
                raise DataChangedError(f"{self.source_name} changed while it was being read")

    def read_batches(
        self, context: TaskContext | None, columns: Sequence[str], start: int, stop: int
    ) -> Iterator[pa.RecordBatch]:
        stored = {*self.names, *self.hidden_names} - {*self._key_values, *self._range_indexes}
        names, offset = tuple(name for name in columns if name in stored), start
        # Only lazy results, which have no context, split a row group into more partitions than there are threads.
        for batch in self._read_rows(names, start, stop, may_cache=context is None):
            # The check after the last batch covers all of them; the first prevents parsing a replaced file.
            if offset == start or offset + len(batch) == stop:
                self._check_version()
            yield self._postprocess_batch(batch, columns, offset)
            offset += len(batch)

    def _read_rows(self, names: tuple[str, ...], start: int, stop: int, may_cache: bool) -> Iterator[pa.RecordBatch]:
        """Yield rows `start` to `stop` of the stored columns `names`, through the row group cache if that is faster."""
        ends = np.cumsum(self.row_group_sizes)
        first, last = np.searchsorted(ends, [start, stop - 1], side="right")
        row_count = self.row_group_sizes[first]
        offset = int(ends[first]) - row_count
        open_batches = partial(self._read_row_groups, self._row_groups[first : last + 1], names)
        is_large = row_count * (8 * len(names) + self.estimate_row_bytes(set(names))) > _MAX_UNCACHED_BYTES
        if may_cache and first == last and is_large and row_count > _MAX_UNCACHED_RANGES * (stop - start):
            yield from read_cached_rows((self._token, names, first), open_batches, start - offset, stop - offset)
            return
        for batch in open_batches():
            if offset + len(batch) > start:
                yield batch[max(start - offset, 0) : stop - offset]
            offset += len(batch)
            if offset >= stop:
                return

    def _read_row_groups(self, groups: Sequence[int], names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Decode the columns `names` of entire row groups."""
        row_count, row_bytes = (
            sum(self._stored_sizes[group] for group in groups),
            self.estimate_row_bytes(set(names)),
        )
        batch_rows = min(compute_batch_rows(len(names)), max(MAX_BATCH_BYTES // max(row_bytes, 1), 1))
        if (self._variable_bytes.keys() - self._dictionary_columns).intersection(names):
            batch_rows = min(batch_rows, _MAX_VARIABLE_LENGTH_ROWS)
        read_bytes = min(self._file.size, row_count * (8 * len(names) + row_bytes))
        prefetch = not self._file.location.is_local and read_bytes <= _REMOTE_BUFFER_BYTES
        with self._open_reader(max(len(names), 1), prefetch, self._dictionary_columns) as (stream, reader):
            if _checksum_footer(stream, reader.metadata) != self._footer_checksum:
                raise DataChangedError(f"{self.source_name} changed while it was being read")
            yield from reader.iter_batches(batch_rows, groups, names, use_threads=False)

    def _postprocess_batch(self, batch: pa.RecordBatch, columns: Sequence[str], start: int) -> pa.RecordBatch:
        """Add the requested Hive keys and range indexes, and restore the types that Arrow does not."""
        has_conversions = self._categorical_columns or self._int96_columns or self._interval_paths
        if not (self._key_values or has_conversions or self._range_indexes.keys() & set(columns)):
            return batch
        arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
        arrays |= {key: pa.repeat(self._key_values[key][0], len(batch)) for key in columns if key in self._key_values}
        for name in self._categorical_columns & arrays.keys():
            if get_logical_type(arrays[name].type) and not pa.types.is_dictionary(arrays[name].type):
                arrays[name] = arrays[name].dictionary_encode()
        arrays |= {name: _correct_int96_overflow(arrays[name]) for name in self._int96_columns & arrays.keys()}
        if self._interval_paths:
            arrays = {name: decode_intervals(array, name, self._interval_paths) for name, array in arrays.items()}
        for name in self._range_indexes.keys() & set(columns):
            rows = self._map_to_file_rows(np.arange(start, start + len(batch)))
            arrays[name] = pa.array(self._range_indexes[name].start + self._range_indexes[name].step * rows)
        return build_record_batch(arrays, len(batch))

    def _map_to_file_rows(self, rows: np.ndarray) -> np.ndarray:
        """Convert row indices of this fragment to row indices of the unpruned file."""
        ends = np.cumsum(self.row_group_sizes)
        pruned_rows = np.cumsum(self._stored_sizes)[self._row_groups] - ends
        return np.asarray(rows + pruned_rows[np.searchsorted(ends, rows, side="right")])


def _open_stream(location: Location) -> pa.NativeFile:
    if location.is_local:
        return pa.OSFile(location.path)
    location.clear_listing_cache()  # a cached size would misplace the footer
    # Arrow buffers each column, so fsspec's read-ahead would only fetch bytes that are then discarded.
    return pa.PythonFile(location.filesystem.open(location.path, "rb", cache_type="none"), "r")


@contextmanager
def _translate_errors(location: Location) -> Iterator[None]:
    """Convert Arrow and I/O errors to an `InputError` that names the file."""
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, MemoryError):
            raise
        raise InputError(_describe_failure(location, error)) from None


def _checksum_footer(stream: pa.NativeFile, metadata: pq.FileMetaData) -> int:
    """Identify the contents where the file system reports no version, or each node has its own copy."""
    return zlib.crc32(stream.read_at(metadata.serialized_size, stream.size() - 8 - metadata.serialized_size))


def _prune_row_groups(stream: pa.NativeFile, row_filter: RowFilter, schema: pa.Schema) -> list[int]:
    """Return the indices of the row groups whose statistics do not exclude a match."""
    import pyarrow.dataset as ds

    fragment = ds.ParquetFileFormat(coerce_int96_timestamp_unit="us").make_fragment(stream)
    return [group.id for group in fragment.subset(row_filter.build_expression(schema)).row_groups]


def _is_dictionary_encoded(chunk: pq.ColumnChunkMetaData) -> bool:
    is_small = chunk.total_uncompressed_size < _DICTIONARY_BYTES_PER_VALUE * chunk.num_values + 2**12
    return bool(is_small) and not any("DELTA" in encoding for encoding in chunk.encodings)


def _correct_int96_overflow(array: pa.Array) -> pa.Array:
    """Correct extreme Spark timestamps, whose negative day and time of day Arrow reads as unsigned."""
    ticks = array.view(pa.int64())
    return pc.if_else(pc.less(ticks, _JULIAN_DAY_ZERO), pc.subtract(ticks, _UNSIGNED_ERROR), ticks).view(array.type)


def _describe_failure(location: Location, error: Exception) -> str:
    if location.path.lower().removesuffix(".gz").endswith((".csv", ".tsv", ".txt")):
        separator = ", sep='\\t'" if ".tsv" in location.path.lower() else ""
        return (
            f"{location} is not Parquet. Convert it first: import dask.dataframe as dd; "
            f"dd.read_csv({str(location)!r}{separator}, assume_missing=True).to_parquet('converted')"
        )
    cause = " ".join(str(error).replace(location.path, "the file").split())
    return f"{location} cannot be read as Parquet: {cause}"


def _read_footers(
    files: Sequence[DataFile], row_filter: RowFilter | None, context: TaskContext
) -> list[ParquetFragment]:
    return [ParquetFragment(file, row_filter) for file in files]


def open_parquet_fragments(
    runtime: Runtime, roots: Sequence[Location], row_filter: RowFilter | None, progress: Progress
) -> list[ParquetFragment]:
    """Return one fragment per file in `roots`. Workers list and open the files, as the client may have no access."""
    [(files, common_types)] = runtime.gather_results([Job(partial(_discover_files, roots), "listing the files")])
    if empty_files := [str(file.location) for file in files if not file.size]:
        progress.emit_warning(f"Skipped empty files (0 bytes): {format_abridged(empty_files, 3)}.")
    files = [file for file in files if file.size]
    if not files:
        raise InputError(f"there are no rows in {format_abridged(map(str, roots), 3)}")
    file_ranges = split_range(0, len(files), max(8, len(files) // (4 * runtime.count_threads())))
    jobs = [
        Job(partial(_read_footers, files[start:stop], row_filter), "reading footers") for start, stop in file_ranges
    ]
    fragments = list(itertools.chain.from_iterable(runtime.gather_results(jobs)))
    _assign_hive_keys(fragments, common_types, row_filter)
    return fragments


def _assign_hive_keys(
    fragments: Sequence[ParquetFragment], common_types: Mapping[str, set[pa.DataType]], row_filter: RowFilter | None
) -> None:
    """Parse each Hive key over all files, and give each fragment its values."""
    parsed = {}
    for name in {name for fragment in fragments for name in fragment.key_texts}:
        texts = list(dict.fromkeys(fragment.key_texts[name] for fragment in fragments if name in fragment.key_texts))
        pandas_types = {fragment.stored_key_types[name] for fragment in fragments if name in fragment.stored_key_types}
        parsed[name] = dict(zip(texts, parse_key_values(texts, common_types.get(name, pandas_types)), strict=True))
    for fragment in fragments:
        fragment.set_hive_keys({name: parsed[name][text] for name, text in fragment.key_texts.items()}, row_filter)


def _discover_files(
    roots: Sequence[Location], context: TaskContext
) -> tuple[list[DataFile], dict[str, set[pa.DataType]]]:
    files = list_files(roots)
    return files, _read_common_key_types(files)


def _read_common_key_types(files: Sequence[DataFile]) -> dict[str, set[pa.DataType]]:
    """Return the types of the Hive keys in the `_common_metadata` file of each dataset's root directory."""
    keys_by_location = defaultdict[Location, set[str]](set)
    for file in files:
        segments = file.location.path.split("/")[:-1]
        while segments and "=" not in segments[-1]:
            segments.pop()
        while segments and "=" in segments[-1]:
            segments.pop()
        if segments:
            location = Location(file.location.filesystem, "/".join([*segments, "_common_metadata"]))
            keys_by_location[location].update(file.key_texts)
    types = defaultdict[str, set[pa.DataType]](set)
    for location, keys in keys_by_location.items():
        if location.filesystem.isfile(location.path) and location.filesystem.size(location.path):
            with _translate_errors(location), _open_stream(location) as stream:
                schema = pq.read_schema(stream)
            for key in keys.intersection(schema.names):
                types[key].add(schema.field(key).type)
    return dict(types)
