"""Type aliases of the public interface. They are evaluated lazily, so naming them imports no library."""

import os
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import dask.array as da
    import dask.dataframe as dd
    import numpy as np
    import numpy.typing as npt
    import pandas as pd
    from scipy.sparse import sparray, spmatrix


class ArrowStream(Protocol):
    """A table or column that exports Arrow data, such as one of pyarrow, Polars or DuckDB."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


type PathLike = str | os.PathLike[str]
type DaskCollection = dd.DataFrame | dd.Series | da.Array
type MemoryTableLike = pd.DataFrame | ArrowStream | npt.ArrayLike | sparray | spmatrix | Mapping[Hashable, object]
type TableLike = PathLike | Sequence[PathLike] | DaskCollection | MemoryTableLike
type ColumnLike = str | pd.Series | DaskCollection | ArrowStream | npt.ArrayLike  # a column name, or one value per row
type ColumnSelector = str | int | Sequence[str | int]  # column names or positions
type Predictions = np.ndarray | pd.DataFrame | pd.Series | DaskCollection
type Filters = Sequence[Any] | None  # in pyarrow's notation; the values have any type
type StorageOptions = dict[str, Any] | None  # passed to fsspec
type Seed = int | np.random.RandomState | np.random.Generator | None
