"""Mergeable sketches of numeric columns, and the bin edges computed from them."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numba import uint64

from dask_ensembles.io.arrow_types import convert_to_numbers
from dask_ensembles.io.sparse import SparseColumns
from dask_ensembles.numerics.jit import compile_kernel, make_readonly


@compile_kernel
def _collect_distinct(values: np.ndarray, table: np.ndarray, max_count: int) -> bool:
    """Insert the non-NaN `values` into `table`; return False once more than `max_count` are distinct.

    `values` is 1-D numeric. `table` is a float64 hash set of power-of-two size, with NaN in empty slots.
    """
    bits, last_slot, n_distinct = table.view(np.uint64), uint64(table.size - 1), 0
    for value in values:
        if value != value:
            continue
        word = np.float64(value + 0.0).view(np.uint64)
        slot = ((word ^ (word >> uint64(32))) * uint64(0x9E3779B97F4A7C15)) >> uint64(40) & last_slot
        while bits[slot] != word:
            if table[slot] != table[slot]:
                bits[slot] = word
                n_distinct += 1
                if n_distinct > max_count:
                    return False
            else:
                slot = (slot + uint64(1)) & last_slot
    return True


def find_distinct_values(values: np.ndarray, max_count: int) -> list[float] | None:
    """Return the distinct non-NaN values, or None if there are more than `max_count`."""
    table = np.full(8 << min(max_count, len(values)).bit_length(), np.nan)
    return table[table == table].tolist() if _collect_distinct(make_readonly(values), table, max_count) else None


def compute_midpoints(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Return finite float64 edges such that `lower <= edge < upper`."""
    lower, upper = lower.astype(np.float64), upper.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        middle = lower / 2 + upper / 2
        fallback = np.where(np.isneginf(lower), np.nextafter(upper, -np.inf), lower)
    edges = np.where(np.isfinite(middle) & (lower <= middle) & (middle < upper), middle, fallback)
    return np.maximum(edges, np.finfo(np.float64).min) + 0.0


def compute_exact_edges(columns: Collection[Collection[float]]) -> list[np.ndarray]:
    """Return, for each column's set of distinct values, the edges that give every value a separate bin."""
    values = np.fromiter(itertools.chain.from_iterable(map(sorted, columns)), np.float64)
    midpoints, offsets = compute_midpoints(values[:-1], values[1:]), itertools.accumulate(map(len, columns), initial=0)
    return [midpoints[start : max(start, stop - 1)] for start, stop in itertools.pairwise(offsets)]


def compute_quantile_edges(sample: np.ndarray, max_bins: int) -> np.ndarray:
    """Return the edges of equal-frequency bins. A value frequent enough to fill a bin gets a separate one."""
    values = np.sort(sample)
    values = values[: np.searchsorted(values, values.dtype.type(np.nan))]
    ends = np.flatnonzero(values[:-1] != values[1:])  # the last index of each distinct value except the maximum
    if len(ends) >= max_bins:
        counts = np.concatenate([ends, [len(values) - 1]]) - np.concatenate([[-1], ends])
        frequent = np.flatnonzero(counts * max_bins >= len(values))
        frequent = frequent[np.argsort(-counts[frequent], kind="stable")[: (max_bins - 1) // 3]].tolist()
        forced_edges = list({*frequent, *(index - 1 for index in frequent)})
        counts[frequent] = 0
        cumulative, n_bins, is_edge = counts.cumsum(), max_bins - len(forced_edges), np.zeros(len(ends), bool)
        is_edge.put(forced_edges, True, mode="clip")
        is_edge.put(cumulative.searchsorted(np.arange(1, n_bins) * (cumulative[-1] / n_bins)), True, mode="clip")
        ends = ends[is_edge]
    return compute_midpoints(values[ends], values[ends + 1])


@dataclass
class NumericSketch:
    """A sample of one numeric column, and its distinct values, because a sample would miss rare ones."""

    max_bins: int
    distinct: frozenset[float] | None  # None if there are more than max_bins, or if every row is sampled
    samples: list[np.ndarray] = field(default_factory=list)  # without zeros and NaN
    n_zeros: int = 0
    density: float = 1.0  # the non-zero fraction of the sample; set when the profile is finalized

    def add_batch(self, array: pa.Array, sampled_rows: np.ndarray) -> None:
        """Add a batch of the column. `sampled_rows` are the indices of its rows that are in the sample."""
        sample = (numbers := convert_to_numbers(array)).take(sampled_rows)
        self.samples.append(sample[np.abs(sample) > 0])
        self.n_zeros += int(np.count_nonzero(sample == 0))
        if self.distinct is not None:
            self._merge_distinct(find_distinct_values(numbers, self.max_bins))

    def merge_sketch(self, other: NumericSketch) -> None:
        self.samples += other.samples
        self.n_zeros += other.n_zeros
        self._merge_distinct(other.distinct)

    def compact_buffers(self) -> None:
        self.samples = [np.concatenate(self.samples)]

    def _merge_distinct(self, distinct: Iterable[float] | None) -> None:
        merged = None if distinct is None or self.distinct is None else self.distinct.union(distinct)
        self.distinct = merged if merged is not None and len(merged) <= self.max_bins else None

    @property
    def n_non_zero(self) -> int:
        return sum(map(len, self.samples))

    def compute_quantile_edges(self) -> np.ndarray:
        """Return the edges of equal-frequency bins, giving zeros at most half of the sample."""
        zeros = np.zeros(min(self.n_zeros, self.n_non_zero + 1), np.float32)
        return compute_quantile_edges(np.concatenate([*self.samples, zeros]), self.max_bins)


class SparseNumericSketch:
    """The sketches of many columns of a sparse matrix, updated together in tables of (position, value)."""

    def __init__(self, positions: Sequence[int], max_bins: int, track_distinct: bool) -> None:
        self._positions, self._max_bins, self._n_rows = positions, max_bins, 0
        self._is_selected = np.zeros(max(positions, default=0) + 2, bool)  # the last is for all larger positions
        self._is_selected[positions] = True
        self._is_exact = self._is_selected & track_distinct  # until a column has more than max_bins distinct values
        self._n_entries = np.zeros(len(self._is_selected), np.int64)
        self._samples: list[pa.Table] = []
        self._distinct = _build_entry_table(np.empty(0, np.int32), np.empty(0))

    def add_batch(self, matrix: SparseColumns, sampled_rows: np.ndarray, row_mask: np.ndarray | None) -> None:
        """Add the rows of `matrix` that `row_mask` selects. `sampled_rows` are indices among those rows."""
        positions, numbers = np.minimum(matrix.positions, len(self._is_selected) - 1), matrix.data
        row_lengths = np.diff(matrix.starts)
        if row_mask is not None:
            entry_mask = row_mask.repeat(row_lengths)
            positions, numbers, row_lengths = positions[entry_mask], numbers[entry_mask], row_lengths[row_mask]
        is_sampled = np.zeros(len(row_lengths), bool)
        is_sampled[sampled_rows] = True
        mask = is_sampled.repeat(row_lengths) & self._is_selected[positions] & (numbers != 0)
        self._samples.append(_build_entry_table(positions[mask], numbers[mask]))
        self._n_rows += len(is_sampled)
        self._n_entries += np.bincount(positions, minlength=len(self._is_selected))
        mask = self._is_exact[positions] & ~np.isnan(numbers)
        self._merge_distinct(_build_entry_table(positions[mask], numbers[mask] + 0.0))

    def merge_sketch(self, other: SparseNumericSketch) -> None:
        self._samples += other._samples
        self._n_rows += other._n_rows
        self._n_entries += other._n_entries
        self._is_exact &= other._is_exact
        self._merge_distinct(other._distinct)

    def _merge_distinct(self, entries: pa.Table) -> None:
        entries = pa.concat_tables([self._distinct, entries])
        distinct = entries.group_by(["position", "value"], use_threads=False).aggregate([])
        positions = distinct["position"].to_numpy()
        self._is_exact &= np.bincount(positions, minlength=len(self._is_exact)) <= self._max_bins
        self._distinct = distinct.filter(self._is_exact[positions])

    def split_by_column(self, n_sampled: int) -> Iterator[NumericSketch]:
        """Yield the sketch of each position. `n_sampled` is the number of rows in the sample."""
        samples, distinct = self._group_values(pa.concat_tables(self._samples)), self._group_values(self._distinct)
        has_zero, is_exact = (self._n_entries < self._n_rows).tolist(), self._is_exact.tolist()
        for position in self._positions:
            sample, values = samples[position], frozenset(distinct[position].tolist() + [0.0] * has_zero[position])
            exact = values if is_exact[position] and len(values) <= self._max_bins else None
            yield NumericSketch(self._max_bins, exact, [sample[~np.isnan(sample)]], n_sampled - len(sample))

    def _group_values(self, entries: pa.Table) -> list[np.ndarray]:
        positions = entries["position"].to_numpy()
        numbers = entries["value"].to_numpy()[np.argsort(positions)]
        ends = np.cumsum(np.bincount(positions, minlength=len(self._is_selected))).tolist()
        return [numbers[start:stop] for start, stop in itertools.pairwise([0, *ends])]


def _build_entry_table(positions: np.ndarray, numbers: np.ndarray) -> pa.Table:
    return pa.table({"position": positions, "value": numbers})
