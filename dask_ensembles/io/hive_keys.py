"""The values of `key=value` directories, parsed as their stored type or else as an inferred one."""

import datetime
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_NUMBER_PATTERN = re.compile(
    r"0\d|-?(0|[1-9]\d{0,18})(\.\d+([eE][-+]?\d+)?|e[-+]\d+)?|-?inf(inity)?|nan", re.IGNORECASE
)
_INFERRED_TYPES = (
    pa.int64(),
    pa.float64(),
    pa.date32(),
    *(pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")),
    pa.bool_(),
)
_PANDAS_TYPES = {"unicode": pa.string(), "bytes": pa.binary(), "date": pa.date32(), "time": pa.time64("us")}
_UNKNOWN_CATEGORIES = pa.dictionary(pa.int32(), pa.null())  # pandas metadata omits the type of the categories


class HiveKey(NamedTuple):
    """One file's value of a key, as arrays of length 1."""

    default: pa.Array
    text: pa.Array  # for a model that was fitted on text
    inferred: pa.Array  # for a model that was fitted on any other type


def parse_key_texts(directories: Sequence[str]) -> dict[str, str | None]:
    """Return the URL-decoded value of each `key=value` name in `directories`, or None for a null."""
    pairs = (map(unquote, directory.split("=", 1)) for directory in directories if "=" in directory[1:])
    return {key: None if value == _HIVE_NULL else value for key, value in pairs}


def get_pandas_types(schema: pa.Schema, keys: Collection[str]) -> dict[str, pa.DataType]:
    """Return the types of `keys` in the pandas metadata, which also describes the columns moved into the path."""
    types = {}
    for column in (schema.pandas_metadata or {}).get("columns", []) if keys else ():
        if (key := column.get("field_name")) in keys:
            with suppress(ValueError, KeyError):  # a type with no Arrow equivalent is inferred
                types[key] = _convert_pandas_type(column["pandas_type"], column["numpy_type"], column["metadata"] or {})
    return types


def _convert_pandas_type(pandas_type: str, numpy_type: str, metadata: Mapping[str, str | int]) -> pa.DataType:
    if pandas_type == "categorical":
        return _UNKNOWN_CATEGORIES
    if pandas_type == "decimal":
        return pa.decimal128(38, metadata["scale"])
    if numpy_type.startswith(("str", "large_string")):
        return pa.string()
    if match := re.match(r"(datetime64|timestamp|timedelta64|duration)\[(\w+)", numpy_type):
        is_timestamp = match[1] in ("datetime64", "timestamp")
        return pa.timestamp(match[2], metadata.get("timezone")) if is_timestamp else pa.duration(match[2])
    return _PANDAS_TYPES.get(pandas_type) or pa.type_for_alias(pandas_type)


def parse_key_values(texts: Sequence[str | None], stored_types: Collection[pa.DataType]) -> list[HiveKey]:
    """Parse one key of all files together, so that they agree on its type."""
    text = pa.array(texts, pa.string())
    # Older DuckDB releases write a null as NULL, so that text is a null in a key of any other type.
    nullable_text = (
        text if None in texts else pa.array([None if value == "NULL" else value for value in texts], pa.string())
    )
    inferred = _infer_key_type(nullable_text)
    if pa.types.is_string(inferred.type):
        inferred = text
    default = text if inferred.null_count == len(text) > text.null_count else inferred
    for dtype in sorted(stored_types, key=str):
        value_type = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
        if value_type in (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary()):
            default = text
            break
        if dtype == _UNKNOWN_CATEGORIES:
            # No writer pads a number with zeros, so such categories were text.
            if pa.types.is_integer(inferred.type) and not inferred.cast(pa.string()).equals(text):
                default = text
            continue
        with suppress(ValueError, pa.ArrowNotImplementedError):  # the metadata can predate a cast
            default = _parse_as_type(nullable_text, value_type)
    if not pa.types.is_string(default.type):
        inferred = default
    return [HiveKey(*(array.take([index]) for array in (default, text, inferred))) for index in range(len(texts))]


def _parse_as_type(text: pa.Array, dtype: pa.DataType) -> pa.Array:
    if pa.types.is_time(dtype):
        return pa.array([value and datetime.time.fromisoformat(value) for value in text.to_pylist()], dtype)
    if pa.types.is_duration(dtype):  # Arrow writes a count of the unit, and Dask writes "1 days 00:00:00"
        durations = [
            pd.Timedelta(int(value), dtype.unit) if value and value.lstrip("-").isdigit() else pd.Timedelta(value)
            for value in text.to_pylist()
        ]
        return pa.array(durations, dtype, from_pandas=True)
    return text.cast(dtype)


def _infer_key_type(array: pa.Array) -> pa.Array:
    """Cast text to the first type that parses it. Codes such as 00501, and lossy numbers, stay text."""
    for dtype in _INFERRED_TYPES:
        try:
            typed = array.cast(dtype)
        except pa.ArrowInvalid:
            continue
        if pa.types.is_temporal(dtype) or pa.types.is_boolean(dtype):
            return typed
        is_canonical = all(map(_NUMBER_PATTERN.fullmatch, array.unique().drop_null().to_pylist()))
        return typed if is_canonical and len(typed.unique()) == len(array.unique()) else array
    return array
