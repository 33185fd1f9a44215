"""Row filters in Dask's and pyarrow's notation: a list of `(column, operator, value)`, or a list of such lists.

A filter's value is converted to its column's type, so that pruning and row filtering make the same exact comparison.
"""

import datetime
import functools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from numbers import Integral, Number, Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dask_ensembles.errors import InputError, format_abridged
from dask_ensembles.io.arrow_types import TEXT, convert_to_temporal, decode_array, get_logical_type
from dask_ensembles.type_aliases import Filters

_COMPARISONS = {
    "==": "equal",
    "=": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}
_TYPE_ERRORS = (ValueError, TypeError, ArithmeticError, pa.ArrowNotImplementedError)
_OPERATORS = (*_COMPARISONS, "in", "not in", "is", "is not")
_NANOSECONDS_PER_UNIT = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_PYTHON_COMPARISONS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


def _is_ordered_text(dtype: pa.DataType) -> bool:
    return pa.types.is_dictionary(dtype) and dtype.ordered and get_logical_type(dtype) == TEXT


@dataclass(frozen=True)
class FilterCondition:
    """One `(column, operator, value)` condition. A missing value satisfies only `is None`."""

    column: str
    operator: str
    value: Any

    def check_operands(self) -> None:
        """Raise `InputError` if the operator is unknown or does not accept the value."""
        prefix = f"the filter on {self.column!r} has the operator {self.operator!r}"
        if self.operator not in _OPERATORS:
            raise InputError(f"{prefix}; use one of {format_abridged(_OPERATORS)}")
        if self.operator.startswith("is") != (self.value is None):
            raise InputError(f"{prefix} and the value {self.value!r}; use None with 'is' and 'is not', and only there")
        if self.operator.endswith("in") and (isinstance(self.value, str) or not isinstance(self.value, Collection)):
            raise InputError(f"{prefix}, which needs a list of values, not {self.value!r}")

    def compute_mask(self, array: pa.Array) -> np.ndarray:
        """Return a boolean mask of the values of `array` that satisfy the condition."""
        if self.operator[0] in "<>" and _is_ordered_text(array.type):
            categories = array.dictionary.to_pylist()
            if self.value not in categories:
                raise InputError(
                    f"the filter on {self.column!r}: {self.value!r} is not one of {format_abridged(categories)}"
                )
            return FilterCondition(self.column, self.operator, categories.index(self.value)).compute_mask(array.indices)
        array = decode_array(array)
        missing: np.ndarray = array.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
        if self.operator in ("is", "is not"):
            return missing if self.operator == "is" else ~missing
        if missing.all():
            return ~missing
        try:
            mask = self._compare_values(array)
        except _TYPE_ERRORS:
            column_type = get_logical_type(array.type) or array.type
            raise InputError(f"the filter on {self.column!r} compares {column_type} with {self.value!r}") from None
        return np.asarray(mask.fill_null(False).to_numpy(zero_copy_only=False) & ~missing)

    def build_expression(self, schema: pa.Schema) -> pc.Expression:
        """Return an equal or weaker condition, which Parquet statistics can evaluate for a row group."""
        if self.operator not in _COMPARISONS or self.column not in schema.names:
            return pc.scalar(True)
        dtype = schema.field(self.column).type
        if pa.types.is_dictionary(dtype) and not dtype.ordered:
            dtype = dtype.value_type
        is_text = dtype in (pa.string(), pa.large_string())
        is_temporal = pa.types.is_timestamp(dtype) or pa.types.is_date(dtype)
        if not (is_text or is_temporal or pa.types.is_signed_integer(dtype)):
            return pc.scalar(True)
        try:
            function, operand = _convert_comparison(_COMPARISONS[self.operator], self.value, dtype)
        except _TYPE_ERRORS:  # `compute_mask` reports it
            return pc.scalar(True)
        return getattr(pc, function)(pc.field(self.column), operand)

    def _compare_values(self, array: pa.Array) -> pa.Array:
        array = convert_to_temporal(array)
        if pa.types.is_float16(array.type):  # which Arrow cannot compare
            array, value_type = array.cast(pa.float32()), array.type
        elif pa.types.is_decimal(array.type):  # some functions do not support decimal32 and decimal64
            array = array.cast(value_type := pa.decimal256(76, array.type.scale))
        else:
            value_type = array.type
        if self.operator in _COMPARISONS:
            function, operand = _convert_comparison(_COMPARISONS[self.operator], self.value, value_type)
            return getattr(pc, function)(array, operand)
        is_member = pc.is_in(array, _convert_members(self.value, value_type))
        return is_member if self.operator == "in" else pc.invert(is_member)


@dataclass(frozen=True)
class RowFilter:
    """A filter in disjunctive normal form: a row passes if it satisfies every condition of any alternative."""

    alternatives: tuple[tuple[FilterCondition, ...], ...]
    inverted: bool = False  # if true, the complement passes

    @classmethod
    def parse_filters(cls, filters: Filters) -> RowFilter | None:
        """Parse and validate the `filters` argument. Return None if it is None or empty."""
        if filters is None or (isinstance(filters, list | tuple) and not filters):
            return None
        try:
            if isinstance(filters[0], str):
                filters = [filters]
            nested = [filters] if isinstance(filters[0][0], str) else filters
            parsed = cls(tuple(tuple(FilterCondition(*condition) for condition in conditions) for conditions in nested))
        except TypeError, IndexError, KeyError:
            raise InputError(f"filters must be a list of (column, operator, value), not {filters!r}") from None
        for condition in sum(parsed.alternatives, ()):
            condition.check_operands()
        return parsed

    @property
    def columns(self) -> list[str]:
        """The column of each condition."""
        return [condition.column for conditions in self.alternatives for condition in conditions]

    def compute_mask(self, columns: Mapping[str, pa.Array], n_rows: int) -> np.ndarray:
        """Return a boolean mask of the rows that pass. A column that is absent from `columns` is null."""
        mask = self._combine_conditions(lambda term: term.compute_mask(columns.get(term.column, pa.nulls(n_rows))))
        return ~mask if self.inverted else mask

    def build_expression(self, schema: pa.Schema) -> pc.Expression:
        """Return an expression for pruning row groups, which every row that passes satisfies."""
        return self._combine_conditions(lambda term: term.build_expression(schema))

    def may_match(self, hive_keys: Mapping[str, pa.Array]) -> bool:
        """Return whether any row can pass in a file with the values `hive_keys`, which are arrays of length 1."""
        return self._combine_conditions(
            lambda term: term.column not in hive_keys or bool(term.compute_mask(hive_keys[term.column])[0])
        )

    def _combine_conditions[T](self, evaluate: Callable[[FilterCondition], T]) -> T:
        conjunctions = [functools.reduce(operator.and_, map(evaluate, terms)) for terms in self.alternatives]
        return functools.reduce(operator.or_, conjunctions)


def _convert_comparison(function: str, value: object, dtype: pa.DataType) -> tuple[str, pa.Scalar]:
    """Return an Arrow function and an operand of `dtype` that select the same rows as `function` and `value`."""
    if not _is_discrete(dtype):
        return function, _convert_members([value], dtype)[0]
    units, (minimum, maximum) = _count_units(value, dtype), _get_unit_range(dtype)
    if not minimum <= units <= maximum or (units % 1 and function in ("equal", "not_equal")):
        # Every value of the type gives the same result.
        function = "greater_equal" if _PYTHON_COMPARISONS[function](minimum, units) else "less"
        return function, _build_array([minimum], dtype)[0]
    bound = math.ceil(units) if function in ("less", "greater_equal") else math.floor(units)
    return function, _build_array([bound], dtype)[0]


def _convert_members(members: Iterable[object], dtype: pa.DataType) -> pa.Array:
    """Return those of `members` that a column of `dtype` can equal."""
    if _is_discrete(dtype):
        minimum, maximum = _get_unit_range(dtype)
        counts = [_count_units(member, dtype) for member in members]
        return _build_array([int(count) for count in counts if minimum <= count <= maximum and not count % 1], dtype)
    if pa.types.is_floating(dtype):  # rounded to the column's precision, as in NumPy
        with np.errstate(over="ignore"):
            numbers = np.array([float(_parse_number(member)) for member in members]).astype(f"f{dtype.byte_width}")
        zeros = -numbers[numbers == 0]  # `is_in` distinguishes 0.0 from -0.0
        return pa.array(np.concatenate([numbers, zeros]).astype(f"f{max(dtype.byte_width, 4)}"))
    array = pa.array(list(members))
    if pa.types.is_null(array.type):
        return array.cast(dtype)
    if get_logical_type(array.type) != get_logical_type(dtype):
        raise TypeError(f"{array.type} is not comparable with {dtype}")
    return decode_array(array)


def _is_discrete(dtype: pa.DataType) -> bool:
    """Return whether condition value of `dtype` is an integer count of a unit."""
    return get_logical_type(dtype) not in (None, TEXT) and not pa.types.is_floating(dtype)


def _get_unit_range(dtype: pa.DataType) -> tuple[int, int]:
    if pa.types.is_decimal(dtype):
        return 1 - 10**dtype.precision, 10**dtype.precision - 1
    if pa.types.is_unsigned_integer(dtype) or pa.types.is_boolean(dtype):
        return 0, 2**dtype.bit_width - 1
    return -(2 ** (dtype.bit_width - 1)), 2 ** (dtype.bit_width - 1) - 1


def _build_array(counts: list[int], dtype: pa.DataType) -> pa.Array:
    if pa.types.is_decimal(dtype):
        return pa.array([Decimal(f"{count}e{-dtype.scale}") for count in counts], dtype)
    if pa.types.is_temporal(dtype):
        return pa.array(counts, f"int{dtype.bit_width}").view(dtype)
    return pa.array(map(bool, counts) if pa.types.is_boolean(dtype) else counts, dtype)


def _count_units(value: object, dtype: pa.DataType) -> Fraction | float:
    """Return `value` as an exact multiple of the unit of `dtype`, or as a float if it is infinite or NaN."""
    if pa.types.is_temporal(dtype):
        if pa.types.is_date(dtype):
            unit = 86_400 * 10**9 if pa.types.is_date32(dtype) else 10**6
        else:
            unit = _NANOSECONDS_PER_UNIT[dtype.unit]
        return Fraction(_count_nanoseconds(value, dtype), unit)
    if pa.types.is_boolean(dtype) and isinstance(value, str):
        value = pa.scalar(value).cast(dtype).as_py()
    if pa.types.is_decimal(dtype) and isinstance(value, float | np.floating):
        value = str(value)  # 0.1 means the decimal 0.1, not its binary approximation
    number = _parse_number(value)
    if not number.is_finite():
        return float(number)
    return Fraction(number) * Fraction(10) ** getattr(dtype, "scale", 0)


def _parse_number(value: object) -> Decimal:
    """Convert `value` to an exact decimal. Text is accepted because command-line values are text."""
    if isinstance(value, pa.Scalar):
        value = value.as_py()
    if isinstance(value, str | Decimal):
        return Decimal(value)
    if isinstance(value, Integral | np.bool_) and not isinstance(value, np.timedelta64):
        return Decimal(int(value))
    if isinstance(value, Real) and not isinstance(value, np.timedelta64):
        return Decimal(float(value))
    raise TypeError(f"{value!r} is not a number")


def _count_nanoseconds(value: object, dtype: pa.DataType) -> int:
    if isinstance(value, pa.Scalar):
        value = value.as_py()
    if isinstance(value, Number) and not isinstance(value, np.timedelta64):
        raise TypeError(f"{value!r} has no time unit")
    if pa.types.is_duration(dtype):
        parsed = pd.Timedelta(value)
    elif pa.types.is_time(dtype):
        timestamp = pd.Timestamp(value.isoformat() if isinstance(value, datetime.time) else value)
        parsed = timestamp - timestamp.normalize()
    else:
        parsed = value.start_time if isinstance(value, pd.Period) else pd.Timestamp(value)
        if parsed.tzinfo is None:
            parsed = parsed.tz_localize(getattr(dtype, "tz", None))
    if parsed is pd.NaT:
        raise ValueError(f"{value!r} is a missing value")
    return int(parsed.asm8.view(np.int64)) * _NANOSECONDS_PER_UNIT[parsed.unit]
