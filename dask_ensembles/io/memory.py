"""In-memory tables, matrices and columns as fragments, converted to Arrow one batch at a time."""

import sys
import warnings
from abc import abstractmethod
from collections.abc import Buffer, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.extensions import ExtensionArray

from dask_ensembles.errors import InputError, MixedTypesError
from dask_ensembles.io.arrow_types import convert_to_arrow, is_view, normalize_encoding
from dask_ensembles.io.fragments import (
    MAX_BATCH_BYTES,
    UNNAMED_INDEX_PATTERN,
    Fragment,
    build_record_batch,
    check_unique_names,
    compute_batch_rows,
    get_index_columns,
    split_range,
)
from dask_ensembles.io.sparse import SPARSE_COLUMN, encode_sparse_rows
from dask_ensembles.io.table_formats import DELTA_HINT
from dask_ensembles.limits import MAX_FEATURES
from dask_ensembles.runtime.base import TaskContext

_SIZE_SAMPLE_ROWS = 64


class MemoryFragment(Fragment):
    """A table in this process's memory. `n_elements` counts its stored values."""

    def __init__(self, source_name: str, names: Sequence[str], n_rows: int, n_elements: int | None = None) -> None:
        check_unique_names(names, source_name)
        self.source_name, self.names = source_name, names
        self.n_elements = n_rows * len(names) if n_elements is None else n_elements
        self._all_names = names  # including those that a subclass moves to `hidden_names`
        self._column_indices = {name: index for index, name in enumerate(names)}
        step = min(compute_batch_rows(self.n_elements // max(n_rows, 1)), max(n_rows // 64, 16))
        self.row_group_sizes = [stop - start for start, stop in split_range(0, n_rows, step)]

    def read_batches(
        self, context: TaskContext | None, columns: Sequence[str], start: int, stop: int
    ) -> Iterator[pa.RecordBatch]:
        names = [name for name in columns if name in self._column_indices]
        indices = [self._column_indices[name] for name in names]
        for first, last in self._split_rows(indices, start, stop, compute_batch_rows(len(names))):
            arrays = self._read_columns(indices, first, last)
            yield build_record_batch(dict(zip(names, arrays, strict=True)), last - first)

    def _split_rows(self, indices: list[int], start: int, stop: int, max_rows: int) -> Iterator[tuple[int, int]]:
        """Yield ranges of at most `max_rows` rows and about `MAX_BATCH_BYTES` of variable-width values."""
        for first, last in split_range(start, stop, max_rows):
            if last - first > 1 and self._estimate_bytes(indices, first, last) > MAX_BATCH_BYTES:
                yield from self._split_rows(indices, first, last, (last - first + 1) // 2)
            else:
                yield first, last

    @abstractmethod
    def _estimate_bytes(self, indices: list[int], start: int, stop: int) -> int:
        """Return the size of the variable-width values in rows `start` to `stop` of the columns at `indices`."""

    @abstractmethod
    def _read_columns(self, indices: list[int], start: int, stop: int) -> list[pa.Array]:
        """Return rows `start` to `stop` of the columns at `indices`."""

    def _convert_column(self, index: int, values: np.ndarray | ExtensionArray) -> pa.Array:
        """Convert a slice of the column at `index` to Arrow, or raise an error that names the column."""
        column = f"column {self._all_names[index]!r} of {self.source_name}"
        if isinstance(values, np.ndarray) and values.dtype.kind == "c":
            raise InputError(f"Complex data not supported: {column}")
        if isinstance(values, np.ndarray) and not values.dtype.isnative:
            values = values.astype(values.dtype.newbyteorder("="))
        if isinstance(values, pd.arrays.SparseArray):
            values = values.to_dense()
        if isinstance(values, pd.Categorical) and isinstance(values.categories, pd.IntervalIndex | pd.PeriodIndex):
            values = values.rename_categories(str)
        dtype_kind = values.dtype.kind if isinstance(values, np.ndarray) else None
        if dtype_kind == "f" and values.dtype.itemsize > 8:
            values = values.astype(np.float64)
        if dtype_kind in ("M", "m") and np.datetime_data(values.dtype)[0] in "YMWDhm" and values.dtype != "M8[D]":
            values = values.astype(f"{dtype_kind}8[s]")  # Arrow lacks these units
        try:
            is_object = dtype_kind == "O" and not np.ma.isMaskedArray(values)
            array = convert_to_arrow(values) if is_object else pa.array(values, from_pandas=dtype_kind != "f")
        except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
            types = sorted({type(value).__name__ for value in values[~pd.isna(values)]})
            raise MixedTypesError(
                f"{column} holds {' and '.join(types)}; each column of the argument must be all strings, or all "
                f"numbers or the like ({error}). Convert it, for example with astype(str)"
            ) from None
        array = _combine_chunks(array) if isinstance(array, pa.ChunkedArray) else array
        return array if dtype_kind else normalize_encoding(array)


def _combine_chunks(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _estimate_column_bytes(column: pa.ChunkedArray | np.ndarray | ExtensionArray, start: int, stop: int) -> int:
    """Return the size of rows `start` to `stop` as Arrow, or 0 if `compute_batch_rows` already bounds it."""
    if isinstance(column, pd.arrays.ArrowExtensionArray):
        column = column.__arrow_array__()
    if isinstance(column, pa.ChunkedArray):
        if pa.types.is_primitive(column.type) or pa.types.is_dictionary(column.type):
            return 0
        # A slice of a view array reports the buffers of the whole column.
        return int(column.nbytes * (stop - start) // len(column) if is_view(column.type) else column[start:stop].nbytes)
    if column.dtype.kind not in "OSUT" or isinstance(column, pd.Categorical):
        return 0
    sample = column[start : stop : -(-(stop - start) // _SIZE_SAMPLE_ROWS)]
    return sum(map(sys.getsizeof, sample)) * (stop - start) // len(sample)


class _ArrowFragment(MemoryFragment):
    """An Arrow table."""

    def __init__(self, source_name: str, table: pa.Table) -> None:
        super().__init__(source_name, table.column_names, len(table))
        self._columns = table.columns
        self.hidden_names = get_index_columns(table.schema)
        self.names = [name for name in self.names if name not in self.hidden_names]

    def _read_columns(self, indices: list[int], start: int, stop: int) -> list[pa.Array]:
        return [normalize_encoding(_combine_chunks(self._columns[index][start:stop])) for index in indices]

    def _estimate_bytes(self, indices: list[int], start: int, stop: int) -> int:
        return sum(_estimate_column_bytes(self._columns[index], start, stop) for index in indices)


class _FrameFragment(MemoryFragment):
    """A pandas DataFrame."""

    def __init__(self, source_name: str, frame: pd.DataFrame) -> None:
        super().__init__(source_name, [str(name) for name in frame.columns], len(frame))
        self.has_column_names = not all(isinstance(name, int | np.integer) for name in frame.columns)
        self.is_positional = isinstance(frame.columns, pd.RangeIndex) and has_default_labels(self.names)
        self.hidden_names = list(filter(UNNAMED_INDEX_PATTERN.fullmatch, self.names))
        self.names = [name for name in self.names if name not in self.hidden_names]
        self._columns = [
            column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array for _, column in frame.items()
        ]

    def _read_columns(self, indices: list[int], start: int, stop: int) -> list[pa.Array]:
        return [self._convert_column(index, self._columns[index][start:stop]) for index in indices]

    def _estimate_bytes(self, indices: list[int], start: int, stop: int) -> int:
        return sum(_estimate_column_bytes(self._columns[index], start, stop) for index in indices)


class _MatrixFragment(MemoryFragment):
    """A 2D array, whose columns are named `x0`, `x1` and so on."""

    has_column_names = False
    is_positional = True

    def __init__(self, source_name: str, matrix: Any) -> None:
        super().__init__(source_name, make_matrix_column_names(matrix.shape[1]), matrix.shape[0], matrix.size)
        self._matrix = matrix

    def _read_columns(self, indices: list[int], start: int, stop: int) -> list[pa.Array]:
        rows = self._matrix[start:stop]
        if type(rows) is np.ndarray and not rows.flags.f_contiguous:
            rows = _copy_to_column_major(rows)
        return [self._convert_column(index, rows[:, index]) for index in indices]

    def _estimate_bytes(self, indices: list[int], start: int, stop: int) -> int:
        if self._matrix.dtype.kind not in "OSUT":
            return 0
        return sum(_estimate_column_bytes(self._matrix[:, index], start, stop) for index in indices)


class _SparseFragment(_MatrixFragment):
    """A CSR matrix. It is densified only if few columns are requested."""

    is_sparse = True
    _MAX_DENSIFIED_COLUMNS = 8

    def read_batches(
        self, context: TaskContext | None, columns: Sequence[str], start: int, stop: int
    ) -> Iterator[pa.RecordBatch]:
        if (
            sum(name in self._column_indices for name in columns) <= self._MAX_DENSIFIED_COLUMNS
            or self._matrix.dtype.kind == "c"
        ):
            yield from super().read_batches(context, columns, start, stop)
            return
        for first, last in split_range(start, stop, compute_batch_rows(self.n_elements // max(self.n_rows, 1))):
            yield pa.record_batch({SPARSE_COLUMN: encode_sparse_rows(self._matrix[first:last].copy())})

    def _read_columns(self, indices: list[int], start: int, stop: int) -> list[pa.Array]:
        rows = self._matrix[start:stop][:, indices].toarray(order="F")
        return [self._convert_column(index, column) for index, column in zip(indices, rows.T, strict=True)]


def _copy_to_column_major(rows: np.ndarray) -> np.ndarray:
    """Copy a matrix to Fortran order in cache-sized tiles, which is several times as fast as NumPy's copy."""
    columns = np.empty(rows.shape, rows.dtype, order="F")
    for start, stop in split_range(0, len(rows), 256):
        columns[start:stop] = rows[start:stop]
    return columns


def make_matrix_column_names(n_columns: int) -> list[str]:
    """Return the names `x0`, `x1` and so on, or raise if `n_columns` exceeds the feature limit."""
    if n_columns > MAX_FEATURES:
        raise InputError(f"the data has {n_columns:,} columns; the limit is {MAX_FEATURES:,}")
    return [f"x{index}" for index in range(n_columns)]


def has_default_labels(names: Sequence[str]) -> bool:
    """Return whether `names` are the labels 0 to n - 1, which pandas assigns to unlabeled columns."""
    return all(name == str(index) for index, name in enumerate(names))


def _is_sparse(data: object) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(data)


def _get_type_name(data: object) -> str:
    return f"{type(data).__module__.partition('.')[0]}.{type(data).__qualname__}".removeprefix("builtins.")


def _build_frame(columns: Mapping[Hashable, object], source_name: str) -> pd.DataFrame:
    """Build a frame from a mapping of labels to columns. Rows are paired by position, not by index."""
    arrays = {}
    for label, column in columns.items():
        if isinstance(column, pa.Array | pa.ChunkedArray):
            arrays[label] = pd.arrays.ArrowExtensionArray(column)
        else:
            arrays[label] = column.array if isinstance(column, pd.Series) else column
    try:
        return pd.DataFrame(arrays, copy=False)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{source_name} is a {_get_type_name(columns)}, whose values must be 1D columns of equal length ({error})"
        ) from None


def _convert_to_ndarray(data: object, name: str) -> np.ndarray:
    """Convert an array-like, keeping the types of a list that mixes numbers and text."""
    is_array_like = (
        isinstance(data, Sequence | Buffer)
        or hasattr(type(data), "__array__")
        or hasattr(type(data), "__array_interface__")
    )
    if not is_array_like or isinstance(data, str):
        type_name = _get_type_name(data)
        hint = DELTA_HINT if type_name == "deltalake.DeltaTable" else "Convert it first, for example to Arrow"
        raise InputError(
            f"{name} has the unsupported type {type_name}. Expected an array, a pandas, Polars, Arrow or Dask object, "
            f"or for a table the path of Parquet files. {hint}"
        )
    array = np.asarray(data)
    numbers_may_be_text = array.dtype.kind in "US" and isinstance(data, list | tuple)
    return np.array(data, dtype=object) if numbers_may_be_text else array


def wrap_table(data: Any, source_name: str = "the data") -> MemoryFragment:
    """Wrap an in-memory frame, Arrow table, mapping of columns, or dense or sparse matrix as a fragment."""
    if isinstance(data, pd.DataFrame):
        return _FrameFragment(source_name, data)
    if isinstance(data, Mapping) and not _is_sparse(data):
        return _FrameFragment(source_name, _build_frame(data, source_name))
    if hasattr(type(data), "collect_schema") and hasattr(data, "collect"):  # a lazy Polars frame
        data = data.collect()
    is_arrow_table = hasattr(type(data), "__arrow_c_stream__") and hasattr(data, "columns")
    if is_arrow_table or isinstance(data, pa.RecordBatchReader):
        try:
            return _ArrowFragment(source_name, pa.table(data))
        except pa.ArrowException as error:
            raise InputError(
                f"{source_name} has a column of a type that Arrow lacks, such as Int128; cast it ({error})"
            ) from None
    if not _is_sparse(data) and not np.ma.isMaskedArray(data):
        data = _convert_to_ndarray(data, source_name)
    if data.dtype.names:
        return _FrameFragment(source_name, pd.DataFrame(data))
    if data.ndim != 2:
        raise InputError(
            f"Expected a 2D table or array, got {data.ndim}D instead. Reshape your data: array.reshape(-1, 1) if it "
            "has a single feature, or array.reshape(1, -1) if it is a single row"
        )
    return _SparseFragment(source_name, data.tocsr()) if _is_sparse(data) else _MatrixFragment(source_name, data)


def wrap_column(data: Any, name: str, source_name: str = "the data") -> MemoryFragment:
    """Wrap one value per row, such as the target, as a fragment with the single column `name`."""
    if isinstance(data, pa.Array | pa.ChunkedArray):
        return _ArrowFragment(source_name, pa.table({name: data}))
    if _is_sparse(data):
        raise InputError(f"{name} is a sparse matrix; pass one value for each row")
    if not isinstance(data, pd.Series | pd.DataFrame | ExtensionArray) and not np.ma.isMaskedArray(data):
        data = _convert_to_ndarray(data, name)
    if data.ndim == 2 and data.shape[1] == 1:
        from sklearn.exceptions import DataConversionWarning

        message = "A column-vector y was passed when a 1d array was expected; it is read as one."
        warnings.warn(message, DataConversionWarning, stacklevel=2)
        data = data.iloc[:, 0] if isinstance(data, pd.DataFrame) else data[:, 0]
    if data.ndim == 2 and name.startswith("base_margin"):  # one margin per class
        flat = pa.array(np.asarray(data, np.float64).reshape(-1))
        return _ArrowFragment(source_name, pa.table({name: pa.FixedSizeListArray.from_arrays(flat, data.shape[1])}))
    if data.ndim != 1:
        raise InputError(f"{name} should be a 1d array with one value for each row, but has shape {data.shape}")
    return _FrameFragment(source_name, pd.DataFrame({name: data}, copy=False))
