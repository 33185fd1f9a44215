"""Fragments, the common interface of all inputs, and the row and byte limits of their record batches."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_ensembles.errors import InputError, format_abridged
from dask_ensembles.io.sparse import SPARSE_COLUMN
from dask_ensembles.runtime.base import TaskContext

BATCH_ELEMENTS = 2**23
MAX_BATCH_ROWS = 2**16
MAX_BATCH_BYTES = 2**24  # of variable-width values, such as text
UNNAMED_INDEX_PATTERN = re.compile(r"__null_dask_index__|__index_level_\d+__")  # as Dask and pandas store one
_MIN_SLICE_ROWS = 16


def compute_batch_rows(n_columns: int) -> int:
    """Return the maximum row count of a batch with `n_columns` columns."""
    return int(np.clip(BATCH_ELEMENTS // max(n_columns, 1), 64, MAX_BATCH_ROWS))


def split_range(start: int, stop: int, step: int) -> list[tuple[int, int]]:
    """Split `start` to `stop` into (start, stop) ranges of at most `step` elements."""
    return [(offset, min(offset + step, stop)) for offset in range(start, stop, step)]


def build_record_batch(columns: dict[str, pa.Array], n_rows: int) -> pa.RecordBatch:
    """Build a record batch that has `n_rows` rows even if `columns` is empty."""
    return pa.record_batch(columns) if columns else pa.record_batch({"": pa.nulls(n_rows)}).select([])


def check_unique_names(names: Sequence[str], source_name: str) -> None:
    """Raise `InputError` if a column name occurs more than once."""
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{source_name} has more than one column named {format_abridged(duplicates)}")


class Fragment(ABC):
    """A row range that can be read as Arrow batches: a file, a Dask partition or an in-memory table."""

    source_name: str  # for error messages
    names: Sequence[str]  # the columns that are features by default
    hidden_names: Sequence[str] = ()  # the columns that are read only when requested by name
    row_group_sizes: Sequence[int]  # the lengths of the row ranges that can be read independently
    shard_key: tuple[str, int] | None = None  # the name and index of the shard that stores the rows, if any
    has_column_names = True  # false for a matrix, and for a frame with integer labels
    is_positional = False  # true for a matrix, and for a frame whose columns are the default RangeIndex
    is_sparse = False  # if true, a batch may have SPARSE_COLUMN instead of the requested columns

    @property
    def n_rows(self) -> int:
        return sum(self.row_group_sizes)

    @abstractmethod
    def read_batches(
        self, context: TaskContext | None, columns: Sequence[str], start: int, stop: int
    ) -> Iterator[pa.RecordBatch]:
        """Yield rows `start` to `stop` of `columns`, omitting the columns that this fragment lacks."""


def get_index_columns(schema: pa.Schema) -> list[str]:
    """Return the names of the columns that store a pandas or Dask index."""
    stored_indexes = (schema.pandas_metadata or {}).get("index_columns", [])
    names = [name for name in stored_indexes if isinstance(name, str) and name in schema.names]
    return list(dict.fromkeys([*names, *filter(UNNAMED_INDEX_PATTERN.fullmatch, schema.names)]))


def count_decoded_bytes(array: pa.Array) -> int:
    """Return the size of `array`, or an upper bound on it once a dictionary is decoded."""
    if pa.types.is_dictionary(array.type):
        dictionary = array.dictionary
        if dictionary.type not in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
            return 8 * len(array)
        if len(dictionary) > len(array):
            return int(pc.sum(pc.binary_length(dictionary).take(array.indices)).as_py() or 0)
        return len(array) * int(pc.max(pc.binary_length(dictionary)).as_py() or 0)
    if pa.types.is_string_view(array.type) or pa.types.is_binary_view(array.type):
        # `nbytes` of a slice includes all shared buffers. The first int32 of each view is its length.
        views = pa.Array.from_buffers(pa.int32(), 4 * len(array), [None, array.buffers()[1]], offset=4 * array.offset)
        return int(views.to_numpy()[::4].sum())
    return int(array.nbytes)


def count_variable_bytes(batch: pa.RecordBatch) -> int:
    """Return the decoded size of the columns whose size the row count does not bound."""
    schema = batch.schema
    return sum(
        count_decoded_bytes(batch.column(index))
        for index, dtype in enumerate(schema.types)
        if not pa.types.is_primitive(dtype) and schema.field(index).name != SPARSE_COLUMN
    )


def split_by_bytes(batch: pa.RecordBatch) -> Iterator[tuple[pa.RecordBatch, int]]:
    """Yield slices of at most `MAX_BATCH_BYTES` or `_MIN_SLICE_ROWS` rows, each with its `count_variable_bytes`."""
    byte_count = count_variable_bytes(batch)
    if byte_count <= MAX_BATCH_BYTES or len(batch) <= _MIN_SLICE_ROWS:
        yield batch, byte_count
    else:
        yield from split_by_bytes(batch[: len(batch) // 2])
        yield from split_by_bytes(batch[len(batch) // 2 :])
