"""Reading and validation of the columns that are not features: target, weight, offsets, groups and time."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dask_ensembles.dataset.partitions import Batch
from dask_ensembles.errors import InputError, format_abridged
from dask_ensembles.io.arrow_types import (
    NUMBER,
    TEXT,
    TIMESTAMP,
    convert_labels_to_arrow,
    convert_to_numbers,
    convert_to_python,
    convert_to_temporal,
    decode_array,
    encode_categories,
    format_intervals,
    get_logical_type,
    get_value_type,
    is_pandas_extension,
    is_pandas_interval,
    widen_decimals,
)
from dask_ensembles.limits import MAX_CLASSES, MAX_MAGNITUDE

# The roles of auxiliary columns.
EXPOSURE, BASE_MARGIN, GROUP, TIME_COLUMN = "exposure", "base_margin", "group", "time_column"
OFFSETS = EXPOSURE, BASE_MARGIN
GROUPS = "groups"  # rows with equal values are held out together; unlike a ranker's GROUP, they need not be consecutive
OFFSET = "offset"  # log(exposure) + base_margin, which is added to the raw predictions
_MIN_EXPOSURE = 1e-300  # replaces 0, whose logarithm is infinite


def is_number(value: object) -> bool:
    """Return whether `value` is a real number and not a bool."""
    return isinstance(value, Real) and not isinstance(value, bool)


def read_non_null_values(batch: Batch, column: str, role: str) -> pa.Array:
    """Return a flat column, or raise if it is absent or has a null or NaN. `role` names it in errors."""
    if column not in batch.columns:
        raise InputError(f"the {role} {column!r} is absent from {batch.get_source_name()}")
    array = batch.columns[column]
    if pa.types.is_dictionary(array.type) and array.dictionary.null_count == 0 and array.null_count == 0:
        return array
    array = format_intervals(array) if is_pandas_interval(array.type) else decode_array(array)
    missing = array.is_null(nan_is_null=True)
    if missing.true_count:
        source_name = batch.get_source_name(pc.index(missing, True).as_py())
        raise InputError(
            f"the {role} {column!r} is null or NaN in {source_name}. To exclude such rows: "
            f"filters=[({column!r}, 'is not', None)], or --filter '{column} is not null'"
        )
    if get_logical_type(array.type) is None:
        raise InputError(
            f"the {role} {column!r} holds {array.type} in {batch.get_source_name()}, not one value for each row"
        )
    return array


def read_numbers(batch: Batch, column: str, role: str) -> np.ndarray:
    """Return a numeric column as float64, or raise if a value is missing or exceeds `MAX_MAGNITUDE`."""
    array = read_non_null_values(batch, column, role)
    if (logical_type := get_logical_type(array.type)) != NUMBER:
        raise InputError(f"the {role} {column!r} holds {logical_type} in {batch.get_source_name()}, not numbers")
    numbers = convert_to_numbers(array).astype(np.float64)
    if not (is_in_range := np.abs(numbers) <= MAX_MAGNITUDE).all():
        row = int(np.argmin(is_in_range))
        problem = "infinite" if np.isinf(numbers[row]) else f"{numbers[row]:g}, beyond the limit of {MAX_MAGNITUDE:g},"
        raise InputError(f"the {role} {column!r} is {problem} in {batch.get_source_name(row)}")
    return numbers


def read_weights(batch: Batch, column: str, role: str = "weight") -> np.ndarray:
    """Return a non-negative numeric column as float64."""
    weights = read_numbers(batch, column, role)
    if weights.min() < 0:
        source_name = batch.get_source_name(int(weights.argmin()))
        raise InputError(f"the {role} {column!r} is negative ({weights.min():g}) in {source_name}")
    return weights


def read_offsets(batch: Batch, auxiliary_columns: Mapping[str, str | float], n_outputs: int) -> np.ndarray | None:
    """Return log(exposure) + base_margin, of shape (n_outputs, n_rows), or None if there is neither."""
    if not auxiliary_columns.keys() & OFFSETS:
        return None
    exposure, margin = auxiliary_columns.get(EXPOSURE, 1.0), auxiliary_columns.get(BASE_MARGIN, 0.0)
    exposures = read_weights(batch, exposure, EXPOSURE) if isinstance(exposure, str) else exposure
    margins = _read_margins(batch, margin, n_outputs) if isinstance(margin, str) else margin
    if not (np.all(exposures >= 0) and np.isfinite(exposures + margins).all()):
        raise InputError(
            f"exposure must be finite and at least 0, and base_margin finite; got {exposure!r} and {margin!r}"
        )
    return np.zeros((n_outputs, batch.n_rows)) + np.log(np.maximum(exposures, _MIN_EXPOSURE)) + margins


def _read_margins(batch: Batch, column: str, n_outputs: int) -> np.ndarray:
    """Return a numeric, list or struct column as an array of shape (n_outputs, n_rows)."""
    arrays = {flat.name: flat.array for _, flat in batch.flatten_columns([column], {})}
    flat_batch = Batch(arrays or {column: pa.nulls(batch.n_rows)}, batch.n_rows, batch.first_row, batch.sources)
    margins = np.array([read_numbers(flat_batch, name, BASE_MARGIN) for name in flat_batch.columns])
    if len(margins) != n_outputs:
        raise InputError(f"base_margin has {len(margins)} value(s) per row, but the model has {n_outputs} output(s)")
    return margins


def read_groups(batch: Batch, column: str) -> np.ndarray:
    """Return a uint64 hash of each row's group id."""
    codes, categories = encode_categories(read_non_null_values(batch, column, GROUP))
    hashes: np.ndarray = pd.util.hash_array(categories.fill_null(b"").to_numpy(zero_copy_only=False), categorize=False)
    return hashes.take(codes)


def _read_times(batch: Batch, column: str) -> np.ndarray:
    array = read_non_null_values(batch, column, TIME_COLUMN)
    if get_logical_type(array.type) == TEXT:
        raise InputError(f"the time_column {column!r} holds text in {batch.get_source_name()}, not times or numbers")
    return convert_to_numbers(array).astype(np.float64)


def count_outputs(classes: np.ndarray | None) -> int:
    """Return the number of raw predictions per row: 1 for regression and for two classes, else one per class."""
    return 1 if classes is None or len(classes) == 2 else len(classes)


def read_labels(batch: Batch, column: str) -> tuple[np.ndarray, pa.Array]:
    """Return each row's index into the distinct class labels of the batch, and those labels."""
    array, original = read_non_null_values(batch, column, "target"), batch.columns[column]
    if is_pandas_extension(original.type):
        codes, labels = original.to_pandas().factorize()
        return codes, pa.array(labels.array)
    if pa.types.is_floating(array.type) or pa.types.is_decimal(array.type):
        is_float = pa.types.is_floating(array.type)
        numbers = read_numbers(batch, column, "target") if is_float else convert_to_numbers(array)
        if (is_fractional := numbers != np.floor(numbers)).any():
            row = int(is_fractional.argmax())
            raise InputError(
                f"Unknown label type: the target {column!r} is continuous ({numbers[row]:g} in "
                f"{batch.get_source_name(row)}), but a classifier needs classes. Use a regressor"
            )
    if pa.types.is_dictionary(array.type):
        encoded = pc.dictionary_encode(array.indices)
        labels = _normalize_labels(array.dictionary).take(encoded.dictionary)
    else:
        encoded = pc.dictionary_encode(_normalize_labels(array))
        labels = encoded.dictionary
    is_uuid = get_value_type(original.type) == pa.uuid()
    return encoded.indices.to_numpy(), labels.cast(pa.uuid()) if is_uuid else labels


def _normalize_labels(array: pa.Array) -> pa.Array:
    """Cast the types that Arrow, pandas or Python cannot hash."""
    array = widen_decimals(decode_array(array))
    if pa.types.is_float16(array.type):
        return array.cast(pa.float64())
    return convert_to_temporal(array) if pa.types.is_interval(array.type) else array


def find_class_indices(classes: np.ndarray, labels: pa.Array) -> np.ndarray:
    """Return the index in `classes` of each of `labels` as int16, or -1 for an unknown label."""
    class_indices = {label: index for index, label in enumerate(classes.tolist())}
    indices = np.array([class_indices.get(_decode_label(label), -1) for label in convert_to_python(labels)], np.int16)
    if indices.min() < 0 and get_logical_type(labels.type) == TIMESTAMP == get_class_logical_type(classes):
        # In Python, a date never equals a datetime, nor a naive datetime an aware one.
        times, class_times = (convert_to_numbers(array) for array in (labels, convert_labels_to_arrow(classes)))
        matches = pc.index_in(times, pa.array(class_times)).fill_null(-1).to_numpy()
        indices = np.where(indices < 0, matches, indices).astype(np.int16)
    return indices


def get_class_logical_type(classes: np.ndarray) -> str | None:
    """Return the logical type of the class labels."""
    return TEXT if isinstance(classes[0], str) else get_logical_type(convert_labels_to_arrow(classes).type)


class LabelSet:
    """The distinct labels of a classification target, accumulated in any order."""

    def __init__(self, column: str) -> None:
        self.column = column
        self._labels: set[Any] = set()
        self._source_names: dict[pa.DataType, str] = {}

    def add_batch(self, batch: Batch) -> None:
        """Add the labels of `batch`."""
        _, labels = read_labels(batch, self.column)
        self._add_labels(set(convert_to_python(labels[: MAX_CLASSES + 1])), {labels.type: batch.get_source_name()})

    def merge(self, other: LabelSet) -> None:
        """Add the labels of `other`."""
        self._add_labels(other._labels, other._source_names)

    def _add_labels(self, labels: set[object], source_names: dict[pa.DataType, str]) -> None:
        self._labels |= labels
        self._source_names = source_names | self._source_names
        logical_types = {get_logical_type(dtype): source_name for dtype, source_name in self._source_names.items()}
        if len(logical_types) > 1:
            conflict = " but ".join(f"{name} in {source_name}" for name, source_name in logical_types.items())
            raise InputError(f"the target {self.column!r} holds {conflict}")
        if len(self._labels) > MAX_CLASSES:
            raise InputError(
                f"the target {self.column!r} has more than {MAX_CLASSES:,} classes, which is the limit. If it is "
                "continuous, use a regressor"
            )

    def get_classes(self) -> np.ndarray:
        """Return the sorted labels, with a dtype that represents the labels of every file."""
        dtypes = list(self._source_names)
        if all(pa.types.is_integer(t) or pa.types.is_floating(t) or pa.types.is_boolean(t) for t in dtypes):
            labels, dtype = sorted(self._labels), np.result_type(*(t.to_pandas_dtype() for t in dtypes))
            if dtype.kind == "f" and any(float(label) != label for label in labels):
                dtype = np.dtype(np.int64 if labels[0] < 0 else np.uint64)  # float64 would merge large ids
            return np.array(labels, dtype)
        decoded: set[Any] = set(map(_decode_label, self._labels))
        return np.array(sorted(decoded), object)


def _decode_label(label: object) -> object:
    """Decode a bytes label, because some writers store text as binary."""
    return label.decode(errors="surrogateescape") if isinstance(label, bytes) else label


@dataclass(frozen=True)
class TargetReader:
    """A reader of the target, weight and auxiliary columns of batches. `classes` is None for a numeric target."""

    target: str | None  # if None, every target is 0
    weight: str | None
    classes: np.ndarray | None
    auxiliary_columns: Mapping[str, str | float] = field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        """The names of the columns that this reader needs."""
        return [name for name in (self.target, self.weight, *self.auxiliary_columns.values()) if isinstance(name, str)]

    def check_exposures(self, batch: Batch, targets: np.ndarray) -> None:
        """Raise `InputError` if a row has a positive target and zero exposure."""
        if (exposure := self.auxiliary_columns.get(EXPOSURE)) is None:
            return
        exposures = read_weights(batch, exposure, EXPOSURE) if isinstance(exposure, str) else exposure
        if (is_invalid := (targets > 0) & (exposures == 0)).any():
            source_name = batch.get_source_name(int(is_invalid.argmax()))
            raise InputError(
                f"the target {self.target!r} is above 0 where the exposure is 0, which implies an infinite rate, in "
                f"{source_name}. To exclude such rows: filters=[({exposure!r}, '>', 0)]"
            )

    def read_auxiliary_columns(self, batch: Batch) -> dict[str, np.ndarray]:
        """Return the arrays for OFFSET, GROUP, GROUPS and TIME_COLUMN where present, with rows on the last axis."""
        offsets = read_offsets(batch, self.auxiliary_columns, count_outputs(self.classes))
        readers = {GROUP: read_groups, GROUPS: read_groups, TIME_COLUMN: _read_times}
        columns = self.auxiliary_columns
        values = {role: read(batch, str(columns[role])) for role, read in readers.items() if role in columns}
        return values if offsets is None else values | {OFFSET: offsets}

    def read_targets(self, batch: Batch) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the targets, as float64 or as int16 class indices, and the weights or None."""
        weights = None if self.weight is None else read_weights(batch, self.weight)
        if self.target is None:
            return np.zeros(batch.n_rows), weights
        if self.classes is None:
            return read_numbers(batch, self.target, "target"), weights
        codes, labels = read_labels(batch, self.target)
        class_indices = find_class_indices(self.classes, labels)
        if class_indices.min() < 0:
            label = convert_to_python(labels)[class_indices.argmin()]
            source_name = batch.get_source_name(int(class_indices[codes].argmin()))
            raise InputError(
                f"the target {self.target!r} has the label {label!r} in {source_name}, which is not one of the "
                f"model's classes: {format_abridged(self.classes.tolist())}"
            )
        return class_indices.take(codes), weights
