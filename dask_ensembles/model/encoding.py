"""Encode batches of raw values as model input: bins and offsets."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dask_ensembles.dataset.partitions import Batch, Partition, RowRange
from dask_ensembles.dataset.targets import EXPOSURE, OFFSETS, read_offsets
from dask_ensembles.errors import InputError
from dask_ensembles.features.bin_mapper import BinMapper
from dask_ensembles.features.binned_rows import BinnedRows
from dask_ensembles.io.memory import MemoryFragment, wrap_column
from dask_ensembles.runtime.base import TaskContext

# scikit-learn's configuration is thread-local, so the caller's must accompany any task that calls a member.
type SklearnConfig = Mapping[str, bool | int | str]


class EncodedRows(NamedTuple):
    """A batch of rows as a model's input."""

    bins: BinnedRows  # for a composite model: dense, and without the members' target encodings
    offsets: np.ndarray | None = None  # (n_outputs, n_rows)
    values: pa.Table | None = None  # the raw values, if an external member needs them
    sklearn_config: SklearnConfig | None = None  # None keeps the current thread's

    @property
    def n_rows(self) -> int:
        return self.bins.n_rows

    @property
    def n_bytes(self) -> int:
        return sum(array.nbytes for array in self.bins) + (0 if self.values is None else int(self.values.nbytes))

    def take_rows(self, rows: np.ndarray) -> EncodedRows:
        """Return the rows at the indices `rows`. The bins must be dense."""
        return EncodedRows(
            BinnedRows(self.bins.packed_bins.take(rows, axis=1)),
            None if self.offsets is None else self.offsets[:, rows],
            None if self.values is None else self.values.take(rows),
            self.sklearn_config,
        )


@dataclass(frozen=True)
class Encoder:
    """A callable that converts a `Batch` to `EncodedRows`."""

    bin_mapper: BinMapper
    auxiliary_columns: Mapping[str, str | float]  # by role: a column name, or one value for all rows
    n_outputs: int

    @property
    def columns(self) -> list[str]:
        """The columns that a batch must have."""
        return [*self.bin_mapper.columns, *(name for name in self.auxiliary_columns.values() if isinstance(name, str))]

    def __call__(self, batch: Batch) -> EncodedRows:
        return EncodedRows(self.bin_mapper(batch), read_offsets(batch, self.auxiliary_columns, self.n_outputs))

    def read_monitored_batches(
        self, partition: Partition, context: TaskContext | None = None, extra_columns: Collection[str] = ()
    ) -> Iterator[Batch]:
        """Yield from `read_batches`, then warn of columns in which the caller encoded only unseen categories."""
        yield from self.read_batches(partition, context, extra_columns)
        self.bin_mapper.unseen_categories.emit_warning()

    def read_batches(
        self, partition: Partition, context: TaskContext | None = None, extra_columns: Collection[str] = ()
    ) -> Iterator[Batch]:
        """Read the encoder's columns and `extra_columns`."""
        return partition.read_batches(
            context, list(dict.fromkeys([*self.columns, *extra_columns])), self.bin_mapper.max_rows
        )


def resolve_offsets[T](
    required: Mapping[str, str | None], provided: Mapping[str, T], available_columns: Collection[str]
) -> dict[str, T | str]:
    """Return the source of each `required` offset: the `provided` value, or else the column used during the fit."""
    sources: dict[str, T | str] = {}
    for role in OFFSETS:
        if (value := provided.get(role)) is not None:
            if role not in required:
                raise InputError(f"the model was fitted without {role}, so it does not accept {role}=")
            sources[role] = value
        elif (column := required.get(role)) is not None and column in available_columns:
            sources[role] = column
        elif role in required:
            detail = "" if column is None else f", and the data has no column {column!r}"
            example = "; exposure=1.0 gives rates" if role == EXPOSURE else ""
            raise InputError(f"the model was fitted with {role}{detail}. Pass {role}= a column or values{example}")
    return sources


def make_auxiliary_name(role: str) -> str:
    """Return the column name for values of `role` that are passed separately from the table."""
    return f"{role} (passed separately)"


class MemoryTable:
    """An in-memory table, with any auxiliary columns that were passed separately."""

    def __init__(self, fragment: MemoryFragment, auxiliary: Mapping[str, object]) -> None:
        self.fragment = fragment
        self._auxiliary = {name: wrap_column(values, name) for name, values in auxiliary.items()}
        for name, column in self._auxiliary.items():
            if column.n_rows != fragment.n_rows:
                raise InputError(f"the data has {fragment.n_rows:,} rows, but {name} has {column.n_rows:,}")

    def slice_rows(self, start: int, stop: int) -> Partition:
        """Return rows `start` to `stop` as a partition."""
        auxiliary = {name: [RowRange(column, start, stop)] for name, column in self._auxiliary.items()}
        return Partition([RowRange(self.fragment, start, stop)], start, stop - start, auxiliary)

    def encode_rows(self, encoder: Encoder) -> list[EncodedRows]:
        """Encode all rows, in batches."""
        n_rows = self.fragment.n_rows
        return list(map(encoder, encoder.read_monitored_batches(self.slice_rows(0, n_rows)))) if n_rows else []
