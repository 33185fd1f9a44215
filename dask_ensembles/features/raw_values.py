"""Unbinned feature values for external estimators, in types that are independent of the input's storage types."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dask_ensembles.dataset.partitions import Batch
from dask_ensembles.features.schema import Feature, Schema
from dask_ensembles.io.arrow_types import (
    DURATION,
    TEXT,
    TIME_OF_DAY,
    TIMESTAMP,
    adapt_to_logical_type,
    convert_to_numbers,
    decode_array,
    get_logical_type,
)

TEXT_BYTES = 64  # estimated size of one text value as a Python object
_TIME_TYPES = {TIMESTAMP: pa.timestamp("us"), DURATION: pa.duration("us"), TIME_OF_DAY: pa.duration("us")}


def estimate_raw_row_bytes(schema: Schema) -> int:
    """Estimate the memory of one row of raw values."""
    return sum(TEXT_BYTES if feature.logical_type == TEXT else 8 for feature in schema.features)


@dataclass(frozen=True)
class RawValueReader:
    """A converter from a batch to a table with one column per feature. `columns` match `schema.columns`."""

    schema: Schema
    columns: Sequence[str]

    def __call__(self, batch: Batch) -> pa.Table:
        names = zip(self.schema.columns, self.columns, strict=True)
        renamed = {name: batch.columns[data_name] for name, data_name in names if data_name in batch.columns}
        batch = Batch(renamed, batch.n_rows, batch.first_row, batch.sources)
        arrays = {flat.name: flat.array for _, flat in batch.flatten_columns(renamed, dict(self.schema.list_widths))}
        nulls = pa.nulls(batch.n_rows)
        return pa.table({f.name: _normalize_values(f, arrays.get(f.name, nulls)) for f in self.schema.features})


def _normalize_values(feature: Feature, array: pa.Array) -> pa.Array:
    """Convert `array` to large_string, float64, or a timestamp or duration in microseconds."""
    array = adapt_to_logical_type(array, feature.logical_type)
    if feature.logical_type is None or get_logical_type(array.type) != feature.logical_type:
        array = pa.nulls(len(array))  # binning has rejected a different type unless every value is missing
    if feature.logical_type == TEXT:
        return _decode_text(decode_array(array))
    numbers = np.asarray(convert_to_numbers(array), np.float64)
    if feature.logical_type in _TIME_TYPES:
        return pa.array(numbers, from_pandas=True).cast(pa.int64(), safe=False).cast(_TIME_TYPES[feature.logical_type])
    return pa.array(numbers)


def _decode_text(array: pa.Array) -> pa.Array:
    """Convert to large_string, escaping invalid UTF-8 in binary values such as UUIDs."""
    if array.type in (pa.string(), pa.large_string(), pa.null()):
        return array.cast(pa.large_string())
    encoded = array.dictionary_encode()
    texts = [raw.decode(errors="backslashreplace") for raw in encoded.dictionary.to_pylist()]
    return pa.array(texts, pa.large_string()).take(encoded.indices)
