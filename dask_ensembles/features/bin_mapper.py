"""Conversion of batches of values to bins.

`packed_bins`, `layout`, `starts` and `entries` are defined in `binned_rows`. `edges` are ascending float64;
with `edge_starts` (n_features + 1,), they are those of all features, concatenated.
"""

import functools
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
from numba import uint32, uint64

from dask_ensembles.dataset.partitions import Batch
from dask_ensembles.errors import InputError
from dask_ensembles.features.binned_rows import (
    LAYOUT_DEFAULT_BIN,
    LAYOUT_SHIFT,
    LAYOUT_WORD,
    MISSING_BIN,
    BinnedRows,
    count_words,
)
from dask_ensembles.features.categories import UnseenCategoryMonitor, find_category_indices
from dask_ensembles.features.schema import Feature, Schema
from dask_ensembles.features.target_encoding import append_target_encodings
from dask_ensembles.io.arrow_types import adapt_to_logical_type, convert_to_numbers, get_logical_type, is_all_missing
from dask_ensembles.io.fragments import compute_batch_rows
from dask_ensembles.io.sparse import SparseColumns, parse_column_position
from dask_ensembles.numerics.buffers import allocate_pooled_zeros
from dask_ensembles.numerics.jit import compile_kernel, compile_subroutine, make_readonly

GRID_INTERVALS_PER_EDGE = 16
TILE_ROWS = 512


@compile_subroutine
def _find_interval(value: float, low: float, scale: float, last_interval: float) -> int:
    """Return the index of the interval of a uniform grid that contains `value`, clipped to [0, last_interval]."""
    position = (value - low) * scale
    position = position if position > 0.0 else 0.0  # also maps NaN to 0
    return np.int32(position if position < last_interval else last_interval)  # type: ignore[return-value]


@compile_kernel
def _bin_numbers(numbers: np.ndarray, edges: np.ndarray, shift: int, packed_bins: np.ndarray) -> None:
    """OR the bins of `numbers` (n_rows,), shifted left by `shift`, into `packed_bins` (n_rows,) uint32.

    A uniform grid over `edges` gives a lower bound of each bin. A branchless binary search, only as deep as the
    interval with the most edges requires, completes it.
    """
    n_intervals = max(1, min(GRID_INTERVALS_PER_EDGE * edges.size, numbers.size // 8))
    low = edges[0] if edges.size else 0.0
    scale = n_intervals / (edges[-1] - low) if edges.size > 1 else 0.0
    last_interval = n_intervals - 1.0
    edges_before = np.zeros(n_intervals + 1, np.uint32)
    for edge in edges:
        edges_before[_find_interval(edge, low, scale, last_interval) + 1] += 1
    first_step = 1
    for interval in range(n_intervals):
        while 2 * first_step <= edges_before[interval + 1]:
            first_step *= 2
        edges_before[interval + 1] += edges_before[interval]
    padded = np.empty(edges.size + 2 * first_step)
    for i in range(padded.size):
        padded[i] = edges[i] if i < edges.size else np.inf

    bins = np.empty(TILE_ROWS, np.uint32)
    for start in range(0, numbers.size, TILE_ROWS):
        tile, out = numbers[start : start + TILE_ROWS], packed_bins[start : start + TILE_ROWS]
        for i in range(tile.size):
            bins[i] = _find_interval(tile[i], low, scale, last_interval)
        step = uint64(first_step)
        for i in range(tile.size):
            lower = uint64(edges_before[bins[i]])
            bins[i] = lower + step * uint64(padded[lower + step - uint64(1)] < tile[i])
        while step > 1:
            step >>= uint64(1)
            for i in range(tile.size):
                bins[i] += step * uint64(padded[uint64(bins[i]) + step - uint64(1)] < tile[i])
        for i in range(tile.size):
            out[i] |= uint32(bins[i] + 1 if tile[i] == tile[i] else 0) << uint32(shift)


def bin_numbers(numbers: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the uint32 bins of `numbers`, in the same shape."""
    bins = np.zeros(numbers.shape, np.uint32)
    _bin_numbers(make_readonly(numbers.reshape(-1)), make_readonly(edges), 0, bins.reshape(-1))
    return bins


@compile_subroutine
def _find_bin(number: float, edges: np.ndarray) -> int:
    """Return the bin of `number` by binary search."""
    low, high = 0, edges.size
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if edges[middle] < number else (low, middle)
    return 1 + low if number == number else MISSING_BIN


@compile_kernel
def _bin_rows(
    matrix: np.ndarray, edge_starts: np.ndarray, edges: np.ndarray, layout: np.ndarray, packed_bins: np.ndarray
) -> None:
    """OR the bins of `matrix` (n_rows, n_features) float64 into `packed_bins`."""
    for feature in range(len(layout)):
        feature_edges = edges[edge_starts[feature] : edge_starts[feature + 1]]
        for row in range(len(matrix)):
            packed_bins[layout[feature, LAYOUT_WORD], row] |= (
                _find_bin(matrix[row, feature], feature_edges) << layout[feature, LAYOUT_SHIFT]
            )


def bin_small_matrix(schema: Schema, matrix: np.ndarray) -> BinnedRows:
    """Bin `matrix` (n_rows, n_features) in one kernel call. Requires `schema.is_dense_numeric`."""
    packed_bins = np.zeros((schema.n_words, len(matrix)), np.uint32)
    _bin_rows(np.array(matrix, np.float64, order="C"), *schema.all_edges, make_readonly(schema.layout), packed_bins)
    return BinnedRows(packed_bins)


@compile_kernel
def _bin_entries(
    starts: np.ndarray,
    positions: np.ndarray,
    numbers: np.ndarray,
    features: np.ndarray,
    edge_starts: np.ndarray,
    edges: np.ndarray,
    layout: np.ndarray,
    out_starts: np.ndarray,
    entries: np.ndarray,
) -> None:
    """Bin the CSR matrix (`starts`, `positions`, `numbers`) into `out_starts` and `entries`, omitting default bins.

    `features` has the sparse feature index of each matrix column, or -1; its last element covers all later columns.
    """
    n_entries = 0
    for row in range(starts.size - 1):
        for i in range(starts[row], starts[row + 1]):
            feature, number = features[min(positions[i], features.size - 1)], numbers[i]
            if feature < 0:
                continue
            bin_index = _find_bin(number, edges[edge_starts[feature] : edge_starts[feature + 1]])
            entries[n_entries] = feature << 8 | bin_index
            n_entries += bin_index != layout[feature, LAYOUT_DEFAULT_BIN]
        out_starts[row + 1] = n_entries


class BinMapper:
    """A converter from a batch to `BinnedRows`. `columns` are the data's names for `schema.columns`."""

    def __init__(self, schema: Schema, columns: Sequence[str]) -> None:
        self.schema, self.columns = schema, columns
        self.max_rows = compute_batch_rows(4 * schema.n_words)
        self.unseen_categories = UnseenCategoryMonitor()

    def __call__(self, batch: Batch) -> BinnedRows:
        schema, matrix = self.schema, batch.columns if isinstance(batch.columns, SparseColumns) else None
        # The sparse features of a sparse matrix are binned together; all others column by column.
        columnar = {i: feature for i, feature in enumerate(schema.features) if matrix is None or not feature.sparse}
        arrays = self._flatten_columns(batch, columnar.values())
        n_words = count_words(schema.layout[: len(schema.features)])
        packed_bins = allocate_pooled_zeros((n_words, batch.n_rows), np.uint32)
        sparse_rows, entries = [], []
        for i, feature in columnar.items():
            word, shift = (0, 0) if feature.sparse else schema.layout[i, : LAYOUT_SHIFT + 1].tolist()
            out = np.zeros(batch.n_rows, np.uint32) if feature.sparse else packed_bins[word]
            if feature.name in arrays:
                array = adapt_to_logical_type(arrays[feature.name], feature.logical_type)
                if _check_logical_type(feature, array, batch):
                    _bin_column(feature, array, shift, out, self.unseen_categories)
            if feature.sparse:
                sparse_rows.append(np.flatnonzero(out != schema.layout[i, LAYOUT_DEFAULT_BIN]).astype(np.uint16))
                entries.append(out[sparse_rows[-1]] | i << 8)
        packed_bins = append_target_encodings(packed_bins, schema.layout, schema.target_encodings)
        if matrix is not None and len(columnar) < len(schema.features):
            return BinnedRows(packed_bins, *self._bin_matrix(matrix))
        if not entries:
            return BinnedRows(packed_bins)
        rows = np.concatenate(sparse_rows)
        starts = np.cumsum(np.append(0, np.bincount(rows, minlength=batch.n_rows)), dtype=np.uint32)
        return BinnedRows(packed_bins, starts, np.concatenate(entries)[np.argsort(rows, kind="stable")])

    def _flatten_columns(self, batch: Batch, features: Collection[Feature]) -> dict[str, pa.Array]:
        """Return the flattened columns that `features` come from, by feature name."""
        indices = sorted({feature.column for feature in features if feature.logical_type})
        names = {self.schema.columns[i]: self.columns[i] for i in indices}
        renamed = {name: batch.columns[data_name] for name, data_name in names.items() if data_name in batch.columns}
        batch = Batch(renamed, batch.n_rows, batch.first_row, batch.sources)
        arrays = {flat.name: flat.array for _, flat in batch.flatten_columns(names, dict(self.schema.list_widths))}
        self._check_nesting(batch, set(arrays))
        return arrays

    def _bin_matrix(self, matrix: SparseColumns) -> tuple[np.ndarray, np.ndarray]:
        """Return `starts` and `entries` for the sparse features."""
        starts, entries = np.zeros(len(matrix.starts), np.uint32), np.empty(len(matrix.data), np.uint32)
        csr, schema = (matrix.starts, matrix.positions, matrix.data), self.schema
        inputs = *csr, self._feature_at_position, *schema.all_edges, schema.layout
        _bin_entries(*map(make_readonly, inputs), starts, entries)
        return starts, entries[: starts[-1]]

    @functools.cached_property
    def _feature_at_position(self) -> np.ndarray:
        """The `features` argument of `_bin_entries`."""
        features = enumerate(self.schema.features)
        indices = {parse_column_position(self.columns[f.column]): i for i, f in features if f.sparse}
        lookup = np.full(max(indices) + 2, -1)
        lookup[list(indices)] = list(indices.values())
        return lookup

    def _check_nesting(self, batch: Batch, flat_names: set[str]) -> None:
        """Raise if a column of `batch` has a different list or struct shape than in training."""
        features = self.schema.features
        known = {feature.name for feature in features}
        for new in flat_names - known:  # a struct may gain or lose fields, but both at once suggests a renamed field
            parent = new.rpartition(".")[0]
            if parent and (lost := [name for name in known - flat_names if name.rpartition(".")[0] == parent]):
                raise InputError(f"{batch.get_source_name()} has {new!r} but lacks the model's {min(lost)!r}")
        matched = {feature.column for feature in features if feature.name in flat_names or not feature.logical_type}
        for index in {feature.column for feature in features} - matched:
            array = batch.columns.get(name := self.schema.columns[index])
            if array is not None and not is_all_missing(array):
                raise InputError(f"column {name!r} holds {array.type} in {batch.get_source_name()}, unlike in training")


def _bin_column(
    feature: Feature, array: pa.Array, shift: int, packed_bins: np.ndarray, monitor: UnseenCategoryMonitor
) -> None:
    """OR the bins of `array`, shifted left by `shift`, into `packed_bins` (n_rows,) uint32."""
    if feature.categories is None:
        _bin_numbers(make_readonly(convert_to_numbers(array)), make_readonly(feature.edges), shift, packed_bins)
    elif len(feature.categories):
        bins = find_category_indices(array, feature.categories, feature.name)
        monitor.add_column(feature.name, array, bins)
        bins <<= shift
        packed_bins |= bins


def _check_logical_type(feature: Feature, array: pa.Array, batch: Batch) -> bool:
    """Return whether `array` has the feature's logical type. Raise if it has non-missing values of another."""
    if feature.logical_type is None:
        return False
    if (logical_type := get_logical_type(array.type)) == feature.logical_type:
        return True
    if is_all_missing(array):
        return False
    raise InputError(
        f"column {feature.name!r} holds {logical_type} in {batch.find_source_with_values(array)}, "
        f"but held {feature.logical_type} in training"
    )
