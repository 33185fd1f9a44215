"""Logical types of Arrow columns, and conversion of any physical encoding to numbers or categories.

Also converts between Arrow and the Python objects that Arrow's built-in conversion rejects or truncates.
"""

import datetime
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.core.arrays.arrow.extension_types import ArrowIntervalType, ArrowPeriodType

from dask_ensembles.errors import InputError

_OBJECT_PATTERN = r"(?s)^(\d{4}-\d\d-\d\d( .*)?|(.* days?,? )?\d+:\d\d:\d\d.*|-?\d+\.\d+|\[.*\]|\{'.*\})$"
# The logical types. Model files store these strings.
NUMBER, TEXT, TIMESTAMP, DURATION, TIME_OF_DAY = "numbers", "text", "timestamps", "durations", "times of day"
_MICROSECONDS_PER_UNIT = {"s": 1e6, "ms": 1e3, "us": 1.0}
_TYPE_PREDICATES = {
    NUMBER: ("floating", "integer", "boolean", "decimal"),
    TEXT: ("string", "large_string", "string_view", "binary", "large_binary", "binary_view", "fixed_size_binary"),
    TIMESTAMP: ("timestamp", "date"),
    DURATION: ("duration", "interval"),
    TIME_OF_DAY: ("time",),
}
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_INTERVAL_FIELDS = np.dtype([("months", np.int32), ("days", np.int32), ("nanoseconds", np.int64)])
_DAYS_PER_MONTH = 30  # as SQL engines compare intervals
_logical_type_cache: dict[pa.DataType, str | None] = {}
_INTERVAL_MILLISECONDS = np.array([_DAYS_PER_MONTH * 86_400_000, 86_400_000, 1])  # per field of a Parquet INTERVAL


def resembles_converted_objects(vocabulary: pa.Array) -> bool:
    """Return whether every category is the `str` of a date, time, duration, decimal, list or dict."""
    return len(vocabulary) > 0 and not pc.match_substring_regex(vocabulary, _OBJECT_PATTERN).false_count


class FlatColumn(NamedTuple):
    """A column without nesting: a top-level column, a struct field, or one element of fixed-length lists."""

    name: str
    position: tuple[int, ...]  # the field or element index at each depth of nesting
    array: pa.Array


def is_period(dtype: pa.DataType) -> bool:
    """Return whether `dtype` stores pandas periods."""
    return isinstance(dtype, ArrowPeriodType)


def is_pandas_interval(dtype: pa.DataType) -> bool:
    """Return whether `dtype` stores pandas intervals."""
    return isinstance(dtype, ArrowIntervalType)


def is_pandas_extension(dtype: pa.DataType) -> bool:
    """Return whether `dtype` stores pandas periods or intervals."""
    return is_period(dtype) or is_pandas_interval(dtype)


def get_value_type(dtype: pa.DataType) -> pa.DataType:
    """Return the type of a dictionary's values, or else `dtype`."""
    return dtype.value_type if pa.types.is_dictionary(dtype) else dtype


def get_logical_type(dtype: pa.DataType) -> str | None:
    """Return NUMBER, TEXT, TIMESTAMP, DURATION or TIME_OF_DAY, or None for a nested or null type."""
    if isinstance(dtype, pa.BaseExtensionType):
        return TIMESTAMP if is_period(dtype) else get_logical_type(dtype.storage_type)
    if pa.types.is_dictionary(dtype):
        return get_logical_type(dtype.value_type)
    if dtype not in _logical_type_cache:
        matches = (
            logical_type
            for logical_type, predicates in _TYPE_PREDICATES.items()
            if any(getattr(pa.types, f"is_{name}")(dtype) for name in predicates)
        )
        _logical_type_cache[dtype] = next(matches, None)
    return _logical_type_cache[dtype]


def is_all_missing(array: pa.Array) -> bool:
    """Return whether every value is null or NaN. Writers give such a column an arbitrary type."""
    if pa.types.is_floating(array.type):
        return bool(np.isnan(convert_to_numbers(array[:1])).all() and np.isnan(convert_to_numbers(array)).all())
    return bool(array.null_count == len(array))


def flatten_column(
    name: str, array: pa.Array, widths: dict[str, int], position: tuple[int, ...] = ()
) -> Iterator[FlatColumn]:
    """Yield the flat columns of `array`. `widths` maps list columns to their lengths, and gains any new ones."""
    dtype = array.type
    if isinstance(dtype, pa.BaseExtensionType) and not is_period(dtype):
        yield from flatten_column(name, _unwrap_extension(array), widths, position)
    elif pa.types.is_run_end_encoded(dtype):
        yield from flatten_column(name, pc.run_end_decode(array), widths, position)
    elif get_logical_type(dtype) or pa.types.is_null(dtype):
        yield FlatColumn(name, position, array)
    elif pa.types.is_struct(dtype):
        for index, (field, child) in enumerate(zip(dtype, array.flatten(), strict=True)):
            yield from flatten_column(f"{name}.{field.name}", child, widths, (*position, index))
    elif isinstance(dtype, _LIST_TYPES) and get_logical_type(dtype.value_type) == NUMBER:
        yield from _flatten_lists(name, array, widths, position)
    elif array.null_count < len(array):
        raise InputError(f"has type {dtype}, which cannot be a feature")


def _flatten_lists(
    name: str, array: pa.Array, widths: dict[str, int], position: tuple[int, ...]
) -> Iterator[FlatColumn]:
    """Yield one float64 column per list element. A null list is NaN in all of them."""
    lengths = set(pc.unique(pc.list_value_length(array)).drop_null().to_pylist())
    if not lengths:
        return
    lengths.add(widths.setdefault(name, min(lengths)))
    if len(lengths) > 1:
        raise InputError(describe_ragged_lists(min(lengths), max(lengths)))
    is_valid = array.is_valid().to_numpy(zero_copy_only=False)
    elements = np.full((widths[name], len(array)), np.nan)
    elements[:, is_valid] = convert_to_numbers(array.flatten()).reshape(is_valid.sum(), widths[name]).T
    for index, values in enumerate(elements):
        yield FlatColumn(f"{name}[{index}]", (*position, index), pa.array(values))


def describe_ragged_lists(min_length: int, max_length: int) -> str:
    """Return the error text for a list column whose lengths differ."""
    return f"holds lists of different lengths ({min_length} and {max_length}), but features need equal lengths"


def _unwrap_extension(array: pa.ExtensionArray) -> pa.Array:
    return array.storage.cast(pa.bool_()) if isinstance(array.type, pa.Bool8Type) else array.storage


def decode_array(array: pa.Array) -> pa.Array:
    """Remove dictionary, view and extension encodings. Pandas periods and intervals keep their types."""
    if isinstance(array.type, pa.BaseExtensionType):
        return array if is_pandas_extension(array.type) else decode_array(_unwrap_extension(array))
    if pa.types.is_dictionary(array.type):
        return decode_array(array.dictionary).take(array.indices)
    if pa.types.is_string_view(array.type):
        return array.cast(pa.large_string())
    return array.cast(pa.large_binary()) if pa.types.is_binary_view(array.type) else array


def decode_type(dtype: pa.DataType) -> pa.DataType:
    """Return the type of the values of a `dtype` column after decoding."""
    if isinstance(value_type := get_value_type(dtype), pa.UuidType):
        return value_type  # its storage type would convert an id in `keep` to bytes
    is_encoded = get_logical_type(dtype) and not pa.types.is_primitive(dtype)
    return decode_array(pa.nulls(0, dtype)).type if is_encoded else dtype


def decode_column(array: pa.Array) -> pa.Array:
    """Return `decode_array(array)`, except that UUIDs keep their type, for values that are returned to the user."""
    decoded = decode_array(array)
    return decoded.cast(pa.uuid()) if get_value_type(array.type) == pa.uuid() else decoded


def normalize_encoding(array: pa.Array) -> pa.Array:
    """Decode the in-memory encodings that Arrow's kernels do not support, or whose slices hold the entire column."""
    dtype = array.type
    if pa.types.is_run_end_encoded(dtype):
        return normalize_encoding(pc.run_end_decode(array))
    if pa.types.is_dictionary(dtype) and is_pandas_interval(dtype.value_type):  # as a pandas categorical is read
        return pa.DictionaryArray.from_arrays(array.indices, format_intervals(array.dictionary), ordered=dtype.ordered)
    if pa.types.is_dictionary(dtype) and isinstance(dtype.value_type, pa.BaseExtensionType):  # unreadable from IPC
        return array.dictionary_decode()
    return decode_array(array) if is_view(dtype) else array


def is_view(dtype: pa.DataType) -> bool:
    """Return whether `dtype` is a string view or a binary view."""
    return bool(pa.types.is_string_view(dtype) or pa.types.is_binary_view(dtype))


def format_intervals(array: pa.ExtensionArray) -> pa.Array:
    """Return pandas intervals as text, such as `(0, 1]`."""
    codes, intervals = array.to_pandas().factorize()
    return pa.array(map(str, intervals), pa.large_string()).take(pa.array(codes, mask=codes < 0))


def convert_to_temporal(array: pa.Array) -> pa.Array:
    """Convert periods to their start times and calendar intervals to durations. Other types are unchanged."""
    if is_period(array.type):
        ticks, dtype = array.to_pandas().array.asfreq("us", "start").asi8, pa.timestamp("us")
    elif pa.types.is_interval(array.type):
        fields = np.frombuffer(array.buffers()[1] or b"", _INTERVAL_FIELDS, array.offset + len(array))[array.offset :]
        days = fields["months"].astype(np.int64) * _DAYS_PER_MONTH + fields["days"]
        ticks, dtype = days * 86_400_000_000 + fields["nanoseconds"] // 1000, pa.duration("us")
    else:
        return array
    return pa.array(ticks, mask=array.is_null().to_numpy(zero_copy_only=False)).view(dtype)


def adapt_to_logical_type(array: pa.Array, logical_type: str | None) -> pa.Array:
    """Return periods as their ordinals if `logical_type` is NUMBER, as in the models of version 0.1.0."""
    return decode_array(array).storage if logical_type == NUMBER and is_period(get_value_type(array.type)) else array


def convert_to_numbers(array: pa.Array) -> np.ndarray:
    """Convert to float64, or keep float32. Nulls become NaN, and times become microseconds (UTC for timestamps)."""
    if array.type not in (pa.float32(), pa.float64()):
        array = convert_to_temporal(decode_array(array))
        if pa.types.is_decimal(array.type):
            array = array.cast(pa.string())  # Arrow's direct cast is not correctly rounded
        elif pa.types.is_temporal(array.type):
            return _convert_to_microseconds(array)
        array = array.cast(pa.float64(), safe=False)
    return np.asarray(array.to_numpy(zero_copy_only=False))


def _convert_to_microseconds(array: pa.Array) -> np.ndarray:
    dtype = array.type
    ticks = array.view(pa.int32() if dtype.bit_width == 32 else pa.int64())
    counts = (ticks.fill_null(0) if ticks.null_count else ticks).to_numpy()
    if pa.types.is_date(dtype):
        microseconds = counts * (86_400e6 if pa.types.is_date32(dtype) else 1e3)
    elif dtype.unit == "ns":  # in two steps, so that an integer number of microseconds stays exact
        quotients = counts // 1000
        microseconds = quotients + (counts - quotients * 1000) / 1000
    else:
        microseconds = counts * _MICROSECONDS_PER_UNIT[dtype.unit]
    if ticks.null_count:
        microseconds[ticks.is_null().to_numpy(zero_copy_only=False)] = np.nan
    return np.asarray(microseconds)


def encode_categories(array: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Return each row's int32 code and the canonical categories. Missing values have the code of a null category."""
    if not pa.types.is_dictionary(array.type):
        array = widen_decimals(decode_array(array))
        array = pc.dictionary_encode(array if _is_hashable(array.type) else pa.array(convert_to_numbers(array)))
    indices, dictionary = array.indices.cast(pa.int32()), array.dictionary
    if len(dictionary) > len(array):  # a slice of a larger column: keep the cost proportional to the slice
        used = pc.dictionary_encode(indices)
        indices, dictionary = used.indices, decode_array(dictionary).take(used.dictionary)
    categories = canonicalize_categories(dictionary)
    if indices.null_count:
        indices = indices.fill_null(len(categories))
        categories = pa.concat_arrays([categories, pa.nulls(1, categories.type)])
    return indices.to_numpy(), categories


def _is_hashable(dtype: pa.DataType) -> bool:
    return get_logical_type(dtype) == TEXT or pa.types.is_integer(dtype) or pa.types.is_decimal(dtype)


def widen_decimals(array: pa.Array) -> pa.Array:
    """Cast decimal32 and decimal64, which Arrow cannot hash, to decimal128."""
    dtype = array.type
    is_narrow = pa.types.is_decimal(dtype) and dtype.bit_width < 128
    return array.cast(pa.decimal128(dtype.precision, dtype.scale)) if is_narrow else array


def canonicalize_categories(values: pa.Array) -> pa.Array:
    """Convert `values` to canonical byte strings, so that the integer 7 and the float 7.0 are the same category."""
    values = decode_array(values)
    if get_logical_type(values.type) == TEXT:
        return values.cast(pa.large_binary())
    if not pa.types.is_integer(values.type):
        numbers = convert_to_numbers(values).astype(np.float64)
        is_integer = (numbers == np.floor(numbers)) & (np.abs(numbers) < 2.0**63)
        integers = pa.array(np.where(is_integer, numbers, 0).astype(np.int64)).cast(pa.large_string())
        texts = pc.if_else(is_integer, integers, pa.array(numbers, from_pandas=True).cast(pa.large_string()))
        if pa.types.is_decimal(values.type) and (is_large := np.abs(numbers) >= 2.0**53).any():  # ids stay distinct
            exact_texts = [str(round(value)) for value in values.filter(is_large).to_pylist()]
            texts = pc.replace_with_mask(texts, pa.array(is_large), pa.array(exact_texts, texts.type))
        values = texts
    return values.cast(pa.large_string()).cast(pa.large_binary())


def convert_to_arrow(objects: np.ndarray) -> pa.Array:
    """Convert a 1D array of dtype object. None, NaN and NaT become null."""
    match pd.api.types.infer_dtype(objects):
        case "period" | "interval":
            return pa.array(pd.array(objects))
        case "date" if any(isinstance(value, datetime.datetime) for value in objects[pd.notna(objects)]):
            return pa.array(pd.to_datetime(objects, utc=True))  # date32 would drop the time of day
        case "integer" if objects[pd.notna(objects)].max() >= 2**63:
            return pa.array(objects, pa.uint64(), from_pandas=True)
    return pa.array(objects, from_pandas=True)


def convert_to_python(array: pa.Array) -> list[object]:
    """Return `array.to_pylist()`, with pandas periods and intervals in index of their storage values."""
    return list(array.to_pandas().tolist() if is_pandas_extension(array.type) else array.to_pylist())


def convert_labels_to_arrow(labels: np.ndarray) -> pa.Array:
    """Convert class labels, keeping the nanoseconds of pandas timestamps and timedeltas."""
    if labels.dtype != object:
        return pa.array(labels)
    has_nanoseconds = any(getattr(label, "nanosecond", 0) or getattr(label, "nanoseconds", 0) for label in labels)
    return pa.array(pd.Series(labels.tolist())) if has_nanoseconds else convert_to_arrow(labels)


def decode_intervals(array: pa.Array, path: str, interval_paths: Collection[str]) -> pa.Array:
    """Convert Parquet INTERVAL values, which Arrow reads as 12 opaque bytes, to durations.

    `array` is the column at `path`. It is converted, or its struct fields are, where listed in `interval_paths`.
    """
    if pa.types.is_struct(array.type):
        names = [field.name for field in array.type]
        children = [
            decode_intervals(child, f"{path}.{name}", interval_paths)
            for name, child in zip(names, array.flatten(), strict=True)
        ]
        return pa.StructArray.from_arrays(children, names, mask=array.is_null())
    if path not in interval_paths:
        return array
    counts = np.frombuffer(array.buffers()[1], "<u4", 3 * len(array), 12 * array.offset).reshape(-1, 3)
    return pa.array(
        counts @ _INTERVAL_MILLISECONDS, pa.duration("ms"), mask=array.is_null().to_numpy(zero_copy_only=False)
    )
