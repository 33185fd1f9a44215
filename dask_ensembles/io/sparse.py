"""A sparse matrix encoded as one Arrow column, so that it is sliced, filtered and serialized like any other.

Each row of `SPARSE_COLUMN` is a list of (column: int32, value: float64) entries.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

if TYPE_CHECKING:
    from scipy.sparse import csr_array

SPARSE_COLUMN = "\0sparse"
ASSUMED_ENTRIES_PER_ROW = 32  # for planning partitions


def encode_sparse_rows(matrix: csr_array) -> pa.Array:
    """Encode a CSR matrix as `SPARSE_COLUMN`. Duplicate entries of `matrix` are summed in place."""
    matrix.sum_duplicates()
    fields = [matrix.indices.astype(np.int32), matrix.data.astype(np.float64)]
    entries = pa.StructArray.from_arrays(fields, ["column", "value"])
    return pa.LargeListArray.from_arrays(matrix.indptr.astype(np.int64), entries)


def parse_column_position(name: str) -> int:
    """Return the index in a matrix column's name, such as 3 for "x3"."""
    return int(name[1:])


def get_batch_columns(batch: pa.RecordBatch) -> Mapping[str, pa.Array]:
    """Return the columns of `batch` by name, including those encoded in `SPARSE_COLUMN`."""
    arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
    return SparseColumns(arrays) if SPARSE_COLUMN in arrays else arrays


class SparseColumns(Mapping[str, pa.Array]):
    """The columns of a sparse batch. A lookup densifies one matrix column; iteration covers only the other columns.

    `starts`, `positions` and `data` are the matrix's CSR arrays `indptr`, `indices` and `data`.
    """

    def __init__(self, arrays: Mapping[str, pa.Array]) -> None:
        self._dense_columns = {name: array for name, array in arrays.items() if name != SPARSE_COLUMN}
        offsets = arrays[SPARSE_COLUMN].offsets.to_numpy()
        self.starts = offsets - offsets[0]
        self.positions, self.data = (field.to_numpy() for field in arrays[SPARSE_COLUMN].flatten().flatten())

    @functools.cached_property
    def _csc_arrays(self) -> tuple[list[int], np.ndarray, np.ndarray]:
        from scipy.sparse import csr_array

        shape = len(self.starts) - 1, self.positions.max(initial=0) + 1
        matrix = csr_array((self.data, self.positions, self.starts), shape).tocsc()
        return matrix.indptr.tolist(), matrix.indices, matrix.data

    def __getitem__(self, name: str) -> pa.Array:
        if name in self._dense_columns:
            return self._dense_columns[name]
        indptr, rows, values = self._csc_arrays
        index, dense = parse_column_position(name), np.zeros(len(self.starts) - 1)
        entries = slice(*indptr[index : index + 2]) if index + 1 < len(indptr) else slice(0)
        dense[rows[entries]] = values[entries]
        return pa.array(dense)

    def __contains__(self, name: object) -> bool:
        return True  # names are checked against the matrix's shape before any rows are read

    def __iter__(self) -> Iterator[str]:
        return iter(self._dense_columns)

    def __len__(self) -> int:
        return len(self._dense_columns)
