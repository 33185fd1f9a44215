"""Sample the rows that grow a round's trees.

A row's probability is looked up by the magnitude bin of its gradients. The lookup table depends on the row count of
each bin, but is quantized coarsely, so that the previous round's table is nearly always valid for the current one.

In the kernels, `derivatives` is float32 (n_trees, n_rows, 2), `magnitudes` is each row's bin as uint16 (n_rows,),
`mask` is bool (at least n_rows,), and `rows` is the uint16 indices of the sampled rows.
"""

import bisect
from dataclasses import dataclass

import numpy as np
from numba import float32, uint32, uint64

from dask_ensembles.boosting.grower.row_partition import BlockSample
from dask_ensembles.boosting.row_state import RowState
from dask_ensembles.features.binned_rows import BinnedRows
from dask_ensembles.model.traversal import ALL_ROWS
from dask_ensembles.numerics.jit import compile_kernel, make_readonly
from dask_ensembles.numerics.keyed_random import draw_bits

UNIFORM, GOSS, GRADIENT_SAMPLING = "uniform", "goss", "gradient"
N_MAGNITUDE_BINS, MAGNITUDE_SHIFT = 2048, 20  # a bin is the exponent and first three mantissa bits of a float32
GOSS_TOP_FRACTION = 2 / 3  # of the sample
MIN_RELATIVE_PROBABILITY = 0.25  # times the mean; bounds the weight of a row whose gradient is nearly zero
MAX_COPIED_FRACTION = 0.5  # a sample up to this size is copied, so that growing a tree reads no other rows
_CENTER_BITS = np.arange(N_MAGNITUDE_BINS - 8, dtype=np.uint32) << MAGNITUDE_SHIFT | 1 << MAGNITUDE_SHIFT - 1
_BIN_CENTERS = _CENTER_BITS.view(np.float32).astype(np.float64)  # of the finite bins
_ALL_TRUE = make_readonly(np.ones(len(ALL_ROWS), bool))


@dataclass(frozen=True)
class RowSamplingConfig:
    """The `sampling` and `subsample` parameters."""

    method: str
    fraction: float

    @property
    def is_gradient_based(self) -> bool:
        return self.method != UNIFORM and self.fraction < 1

    def compute_probabilities(self, magnitude_counts: np.ndarray | None) -> np.ndarray:
        """Return the sampling probability of each magnitude bin, which is uniform if `magnitude_counts` is None."""
        probabilities = np.full(N_MAGNITUDE_BINS, self.fraction, np.float32)
        if magnitude_counts is None or not self.is_gradient_based:
            return probabilities
        counts, n_rows = magnitude_counts[: len(_BIN_CENTERS)], int(magnitude_counts.sum())
        if self.method == GOSS:
            at_or_above = np.append(np.cumsum(counts[::-1])[::-1], 0)
            top = int(np.argmax(at_or_above <= GOSS_TOP_FRACTION * self.fraction * n_rows))
            other_rate = (self.fraction * n_rows - at_or_above[top]) / (n_rows - at_or_above[top])
            probabilities[:top], probabilities[top:] = 2 ** (np.round(8 * np.log2(other_rate)) / 8), 1
            return probabilities

        def scale_to_bin(threshold: int) -> np.ndarray:
            """Return probabilities that are proportional to the magnitude, and reach 1 at bin `threshold`."""
            return np.asarray(
                np.clip(_BIN_CENTERS / _BIN_CENTERS[threshold], MIN_RELATIVE_PROBABILITY * self.fraction, 1)
            )

        threshold = bisect.bisect_left(
            range(len(counts) - 1), True, key=lambda i: (scale_to_bin(i) * counts).sum() <= self.fraction * n_rows
        )
        probabilities[: len(counts)] = scale_to_bin(threshold)
        return probabilities

    def draw_sample(
        self, state: RowState, probabilities: np.ndarray, key: np.uint64, first_row: int, magnitude_counts: np.ndarray
    ) -> BlockSample:
        """Sample a block's rows into the root nodes, reweight their derivatives, and add to `magnitude_counts`."""
        sample = state.load_all_rows()
        if state.training_mask is None and self.fraction == 1:
            sample.order[0], state.n_sampled = ALL_ROWS[: state.n_rows], state.n_rows
        else:
            mask = _ALL_TRUE if state.training_mask is None else make_readonly(state.training_mask.load_array())
            magnitudes, derivatives = np.zeros(state.n_rows, np.uint16), sample.derivatives
            if self.is_gradient_based:
                _bin_magnitudes(derivatives, mask, magnitudes, magnitude_counts)
            n_sampled = _select_rows(mask, magnitudes, make_readonly(probabilities), key, first_row, sample.order[0])
            state.n_sampled, rows = int(n_sampled), sample.order[0, :n_sampled]
            if self.fraction <= MAX_COPIED_FRACTION:
                sample = _copy_sample(state, sample.bins, rows)
            if self.is_gradient_based or self.fraction <= MAX_COPIED_FRACTION:
                factors = 1 / probabilities if self.is_gradient_based else np.ones_like(probabilities)
                _scale_derivatives(derivatives, rows, magnitudes, factors, sample.derivatives, sample.order[0])
        (n_trees, stride), ranges = sample.order.shape, state.ranges.load_array()
        if n_trees > 1:
            sample.order[1:] = sample.order[0]
        for tree in range(n_trees):
            ranges[tree] = tree * stride, tree * stride + state.n_sampled
        return sample


def _copy_sample(state: RowState, bins: BinnedRows, rows: np.ndarray) -> BlockSample:
    """Copy the bins of `rows` to the state's sample buffers. The derivatives are left uninitialized."""
    sample = state.allocate_sample(len(rows), bins, int(np.diff(bins.starts)[rows].sum()) if bins.has_sparse else 0)
    _gather_packed_bins(make_readonly(bins.packed_bins), rows, sample.bins.packed_bins)
    if bins.has_sparse:
        _gather_sparse_rows(BinnedRows(*map(make_readonly, bins)), rows, sample.bins.starts, sample.bins.entries)
    assert isinstance(sample.rows, np.ndarray)
    sample.order[0], sample.rows[:] = ALL_ROWS[: len(rows)], rows
    return sample


@compile_kernel
def _bin_magnitudes(derivatives: np.ndarray, mask: np.ndarray, magnitudes: np.ndarray, counts: np.ndarray) -> None:
    """Fill `magnitudes` from the gradients' L1 norms, and count the rows in `mask` in int64 `counts`, by bin."""
    norms, partial_counts = np.zeros(magnitudes.size, np.float32), np.zeros((2, N_MAGNITUDE_BINS), np.uint32)
    for output in range(len(derivatives)):
        pairs = derivatives[output].reshape(-1)
        for row in range(magnitudes.size):
            norms[row] += abs(pairs[2 * row])
    bits = norms.view(np.uint32)
    for row in range(magnitudes.size):
        magnitudes[row] = bits[row] >> uint32(MAGNITUDE_SHIFT) & uint32(N_MAGNITUDE_BINS - 1)
    for row in range(uint64(magnitudes.size)):
        partial_counts[row & uint64(1), magnitudes[row]] += mask[row]
    for i in range(N_MAGNITUDE_BINS):
        counts[i] += partial_counts[0, i] + partial_counts[1, i]


@compile_kernel
def _select_rows(
    mask: np.ndarray, magnitudes: np.ndarray, probabilities: np.ndarray, key: int, first_row: int, order: np.ndarray
) -> int:
    """Write the sampled row indices to the start of uint16 `order` (n_rows,), and return their count."""
    fractions = np.empty(order.size, np.float32)
    n_sampled: int = uint64(0)
    for row in range(order.size):
        fractions[row] = float32(np.int32(draw_bits(key, first_row + row) >> uint64(40))) * float32(2.0**-24)
    for row in range(uint64(order.size)):
        order[n_sampled] = row
        n_sampled += uint64(mask[row] & (fractions[row] < probabilities[magnitudes[row]]))
    return n_sampled


@compile_kernel
def _scale_derivatives(
    derivatives: np.ndarray,
    rows: np.ndarray,
    magnitudes: np.ndarray,
    factors: np.ndarray,
    out: np.ndarray,
    out_rows: np.ndarray,
) -> None:
    """Set `out[:, out_rows]` to `derivatives[:, rows]` times the float32 factor of each row's magnitude bin."""
    for tree in range(len(derivatives)):
        for j in range(uint64(rows.size)):
            row, out_row = rows[j], out_rows[j]
            factor = factors[magnitudes[row]]
            out[tree, out_row, 0] = derivatives[tree, row, 0] * factor
            out[tree, out_row, 1] = derivatives[tree, row, 1] * factor


@compile_kernel
def _gather_packed_bins(packed_bins: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """Set uint32 `out` (n_words, len(rows)) to `packed_bins[:, rows]`."""
    for word in range(len(packed_bins)):
        source, destination = packed_bins[word], out[word]
        for j in range(uint64(rows.size)):
            destination[j] = source[rows[j]]


@compile_kernel
def _gather_sparse_rows(bins: BinnedRows, rows: np.ndarray, starts: np.ndarray, entries: np.ndarray) -> None:
    """Copy the sparse entries of `rows` to the uint32 CSR arrays `starts` (len(rows) + 1,) and `entries`."""
    starts[0] = n_copied = 0
    for j in range(rows.size):
        for i in range(bins.starts[rows[j]], bins.starts[rows[j] + 1]):
            entries[n_copied] = bins.entries[i]
            n_copied += 1
        starts[j + 1] = n_copied
