"""Restore the object columns that Dask converted to strings, to the logical types of a fitted schema."""

import datetime
from collections.abc import Callable
from decimal import Decimal

import pandas as pd
from dask.dataframe import DataFrame
from dask.dataframe.dask_expr._expr import are_co_aligned

from dask_ensembles.errors import InputError
from dask_ensembles.features.schema import Schema
from dask_ensembles.io.arrow_types import DURATION, NUMBER, TIME_OF_DAY, TIMESTAMP
from dask_ensembles.io.dask_strings import cast_to_text, restore_objects

# By logical type, the inverse of `str`.
_PARSERS: dict[str | None, Callable[[str], object]] = {
    NUMBER: lambda text: Decimal({"True": "1", "False": "0"}.get(text, text)),
    TIMESTAMP: datetime.datetime.fromisoformat,
    DURATION: pd.Timedelta,
    TIME_OF_DAY: datetime.time.fromisoformat,
}
# Two evaluations of these may order the rows of a partition differently.
_SHUFFLES = {"Merge", "SetIndex", "SortValues", "RearrangeByColumn", "DropDuplicates"}


def restore_for_evaluation(frame: DataFrame, schema: Schema, text_target: str | None) -> DataFrame:
    """Restore objects, except in the columns that a model has as text: `schema`'s, and `text_target`."""
    text_columns = {*schema.text_columns, text_target}
    labels = [label for label in frame.columns if str(label) in text_columns]
    return _parse_columns(cast_to_text(restore_objects(frame).expr, frame.expr, labels), schema)


def restore_for_prediction(frame: DataFrame, schema: Schema) -> DataFrame:
    """Restore the objects in the columns that `schema` does not have as text. The result aligns with `frame`."""
    names = set(schema.columns) - schema.text_columns
    if not any(str(label) in names and isinstance(dtype, pd.StringDtype) for label, dtype in frame.dtypes.items()):
        return frame
    labels = [label for label in frame.columns if str(label) not in names]
    restored = cast_to_text(restore_objects(frame).expr, frame.expr, labels)
    has_shuffle = any(type(expression).__name__ in _SHUFFLES for expression in frame.expr.walk())
    is_aligned = (frame.known_divisions and not has_shuffle) or are_co_aligned(frame.expr, restored.expr)
    return _parse_columns(restored if is_aligned else frame, schema)


def _parse_columns(frame: DataFrame, schema: Schema) -> DataFrame:
    """Parse the columns that are still text although their features are not, as those of a persisted frame are."""
    dtypes = frame.dtypes.to_dict()
    columns = {
        feature.name: frame[feature.name].map_partitions(
            _parse_texts, feature.logical_type, meta=(feature.name, object)
        )
        for feature in schema.features
        if feature.logical_type in _PARSERS and isinstance(dtypes.get(feature.name), pd.StringDtype)
    }
    return frame.assign(**columns) if columns else frame


def _parse_texts(texts: pd.Series, logical_type: str) -> pd.Series:
    try:
        return texts.astype(object).map({text: _PARSERS[logical_type](text) for text in texts.dropna().unique()})
    except ValueError, ArithmeticError:
        raise InputError(
            f"column {texts.name!r} holds text in the data, but held {logical_type} in training, and cannot be parsed"
        ) from None
