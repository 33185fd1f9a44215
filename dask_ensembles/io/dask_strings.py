"""Reversal of Dask's `dataframe.convert-string`, which casts every object column to text: dates and lists too.

The cast is a step of a frame's expression, so the objects are still available unless the frame was persisted.
"""

from collections.abc import Collection, Hashable

import pandas as pd
from dask._expr import Expr
from dask.dataframe import DataFrame, Series
from dask.dataframe.dask_expr import new_collection
from dask.dataframe.dask_expr._expr import ArrowStringConversion
from dask.dataframe.dask_expr.io import FromPandas

# The expressions that move columns without reading their values, except the columns that the listed operands name.
_KEY_OPERANDS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Projection", "Filter", "Assign", "Drop", "DropnaFrame", "Concat", "ToFrame", "_DeepCopy"), ()),
    **dict.fromkeys(("RenameFrame", "RenameSeries", "ColumnsSetter", "ResetIndex", "ClearDivisions"), ()),
    **dict.fromkeys(("Repartition", "Partitions", "Head", "Tail", "Sample", "Split", "SplitTake", "LocSlice"), ()),
    "AsType": ("dtypes",),
    "Merge": ("left_on", "right_on"),
    "SetIndex": ("_other",),
    "SortValues": ("by",),
    "RearrangeByColumn": ("partitioning_index",),
    "Fillna": ("value",),
    "DropDuplicates": ("subset",),
    "Categorize": ("categories",),
}


def restore_objects[T: (DataFrame, Series)](data: T) -> T:
    """Return `data` with the original objects in each column whose text no step of its expression depends on."""
    expressions = list(data.expr.walk())
    # An optimized expression refers to its inputs by name, so they cannot be replaced.
    if not any(map(_converts_objects, expressions)) or any("Fused" in type(node).__name__ for node in expressions):
        return data
    restored: T = new_collection(_rewrite_expression(data.expr, {}))
    return restored


def _converts_objects(expression: Expr) -> bool:
    """Return whether `expression` is the step that casts an object column to text."""
    if isinstance(expression, ArrowStringConversion):
        return any(map(pd.api.types.is_object_dtype, _get_dtypes(expression.frame).values()))
    if not isinstance(expression, FromPandas) or not expression.pyarrow_strings_enabled:
        return False
    columns = pd.DataFrame(expression.operand("frame")._data).items()
    return any(
        column.dtype == object and not any(isinstance(value, str) for value in column.to_numpy()) and column.count()
        for _, column in columns
    )


def _get_dtypes(expression: Expr) -> dict[Hashable, object]:
    meta = expression._meta
    if isinstance(meta, pd.DataFrame):
        return dict(meta.dtypes.items())
    return {meta.name: meta.dtype} if isinstance(meta, pd.Series) else {}


def _rewrite_expression(expression: Expr, cache: dict[str, Expr]) -> Expr:
    """Remove each conversion, and insert it again directly before the steps that read the converted values."""
    if expression._name in cache:
        return cache[expression._name]
    if _converts_objects(expression):
        if isinstance(expression, FromPandas):
            rewritten = expression.substitute_parameters({"pyarrow_strings_enabled": False})
        else:
            rewritten = _rewrite_expression(expression.frame, cache)
    else:
        operands, is_changed = list(expression.operands), False
        for index, operand in enumerate(operands):
            if isinstance(operand, Expr) and (restored := _rewrite_expression(operand, cache))._name != operand._name:
                operands[index] = cast_to_text(restored, operand, _get_read_columns(expression, operand)).expr
                is_changed = True
        rewritten = type(expression)(*operands) if is_changed else expression
    cache[expression._name] = rewritten
    return rewritten


def _get_read_columns(expression: Expr, operand: Expr) -> list[Hashable]:
    """Return the labels of the columns of `operand` whose values `expression` may read."""
    labels, names = list(_get_dtypes(operand)), _KEY_OPERANDS.get(type(expression).__name__)
    if names is None or (names and operand.ndim < 2):
        return labels
    keys = [expression.operand(name) for name in names]
    if not all(isinstance(key, str | list | dict) for key in keys):
        return labels
    return [label for label in labels if any(label == key if isinstance(key, str) else label in key for key in keys)]


def cast_to_text(restored: Expr, original: Expr, labels: Collection[Hashable]) -> DataFrame:
    """Cast the columns `labels` of `restored` to the dtypes that they have in `original`. Also for a series."""
    restored_dtypes, original_dtypes = _get_dtypes(restored), _get_dtypes(original)
    dtypes = {label: original_dtypes[label] for label in labels if restored_dtypes[label] != original_dtypes[label]}
    collection: DataFrame = new_collection(restored)
    if dtypes:
        collection = collection.astype(dtypes if restored.ndim == 2 else next(iter(dtypes.values())))
    return collection
