"""Losses whose gradients select the splits, and whose leaf values are then refitted to quantiles of the residuals.

Weighted quantiles are found by radix selection on the float32 residuals, from counts that sum over blocks: each block
task counts the next digit of the residuals that share the digits found so far.

Predictions approach a tied target without crossing it, so the signs of the errors stop changing and cannot separate
converged rows from distant ones. For tied targets, splits therefore follow a gradient that is linear near zero error.
Its width varies by round, since any fixed width has stationary points that are not optima of the loss.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numba import uint32, uint64

from dask_ensembles.boosting.grower.row_partition import PendingSplits
from dask_ensembles.boosting.row_state import get_row_state, load_offsets, prefetch_all
from dask_ensembles.losses.base import Loss
from dask_ensembles.model.ensemble import SUM
from dask_ensembles.numerics.jit import compile_kernel, make_readonly
from dask_ensembles.runtime.base import ReduceBlocks
from dask_ensembles.runtime.spill import SpillAllocator
from dask_ensembles.training_data.blocks import Block

EXACT_DIGIT_BITS, APPROXIMATE_DIGIT_BITS = (9, 8, 8, 7), (9, 8)  # the approximation is within 0.2%
TIE_HASH_BITS = 16
SPREAD_QUANTILE = 0.9  # of the initial absolute residuals; also the default huber_delta
MIN_TIED_FRACTION = 0.05
SMOOTHING_WIDTHS = 1.0, 2.0**-2, 2.0**-4, 2.0**-7  # relative to the spread of the targets, for successive rounds
BASELINE_PRECISION = 2.0**-44  # relative; a smaller distance from the baseline is rounding error


@dataclass(frozen=True)
class PinballLoss(Loss):
    """The loss that `quantile` minimizes, and the base class of the losses with refitted leaves."""

    quantile: float = 0.5
    spread: float = 0.0  # of the targets if they are tied, else 0
    smoothing_width: float = 0.0

    aggregation_type, metric = SUM, "pinball_loss"

    def fit_baseline(self, reduce_blocks: ReduceBlocks, root: RootResiduals) -> tuple[np.ndarray, Self]:
        """Return the baseline, and this loss with its data-dependent parameters resolved."""
        [estimate] = _find_quantiles(reduce_blocks, root, self.quantile)  # float32: too coarse for a large mean
        baseline = estimate + _find_quantiles(reduce_blocks, replace(root, center=estimate), self.quantile)
        root = replace(root, center=baseline[0])
        is_tied = _estimate_tied_fraction(reduce_blocks, root) >= MIN_TIED_FRACTION
        return baseline, replace(self, spread=_compute_spread(reduce_blocks, root) if is_tied else 0.0)

    def prepare_round(self, round_index: int) -> Self:
        """Return this loss with the smoothing width of the round."""
        return replace(self, smoothing_width=self.spread * SMOOTHING_WIDTHS[round_index % len(SMOOTHING_WIDTHS)])

    def refit_leaves(
        self, reduce_blocks: ReduceBlocks, leaves: LeafResiduals, digit_bits: tuple[int, ...]
    ) -> np.ndarray:
        """Return the value that minimizes the loss in each leaf."""
        return _find_quantiles(reduce_blocks, leaves, self.quantile, digit_bits)

    def compute_gradients(
        self, scores: np.ndarray, targets: np.ndarray, out: np.ndarray, group_starts: np.ndarray | None = None
    ) -> None:
        errors = scores[0] - targets
        out[0, :, 0], out[0, :, 1] = self._compute_slopes(errors), 1
        if self.smoothing_width:
            out[0, :, 0] *= self._compute_damping(np.abs(errors))

    def compute_row_losses(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        errors = scores[0] - targets
        return np.asarray(errors * self._compute_slopes(errors))

    def _compute_slopes(self, errors: np.ndarray) -> np.ndarray:
        """Return the unsmoothed gradients."""
        return np.asarray((np.sign(errors) + 1) / 2 - self.quantile)

    def _compute_damping(self, distances: np.ndarray) -> np.ndarray:
        """Return the factors that make the gradient linear within `smoothing_width` of zero error."""
        return np.asarray(np.minimum(distances / self.smoothing_width, 1))


@dataclass(frozen=True)
class AbsoluteError(PinballLoss):
    """The L1 loss: twice the pinball loss of the median."""

    metric = "mae"

    def _compute_slopes(self, errors: np.ndarray) -> np.ndarray:
        return np.sign(errors)


@dataclass(frozen=True)
class HuberLoss(PinballLoss):
    """The loss that is quadratic within `delta` of zero error, and linear beyond."""

    delta: float = 0.0  # 0 until it is estimated from the data

    metric = "huber_loss"

    def fit_baseline(self, reduce_blocks: ReduceBlocks, root: RootResiduals) -> tuple[np.ndarray, Self]:
        [median], loss = super().fit_baseline(reduce_blocks, root)
        root = replace(root, center=median)
        delta = self.delta or loss.spread or _compute_spread(reduce_blocks, root) or 1.0
        return median + _compute_clipped_means(reduce_blocks, root, np.zeros(1), delta), replace(loss, delta=delta)

    def refit_leaves(
        self, reduce_blocks: ReduceBlocks, leaves: LeafResiduals, digit_bits: tuple[int, ...]
    ) -> np.ndarray:
        medians = super().refit_leaves(reduce_blocks, leaves, digit_bits)
        return _compute_clipped_means(reduce_blocks, leaves.drop_pending_splits(), medians, self.delta)

    def compute_row_losses(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        clipped = self._compute_slopes(errors := scores[0] - targets)
        return np.asarray(clipped * (errors - clipped / 2))

    def _compute_slopes(self, errors: np.ndarray) -> np.ndarray:
        return errors.clip(-self.delta, self.delta)

    def _compute_damping(self, distances: np.ndarray) -> np.ndarray:
        return super()._compute_damping(np.maximum(distances, self.delta))  # already linear within delta


class Residuals(NamedTuple):
    """The residuals of one block. A leaf's row indices are `order[ranges[leaf, 0] : ranges[leaf, 1]]`."""

    values: np.ndarray  # float32 (n_rows,)
    weights: np.ndarray  # float32 (n_rows,)
    order: np.ndarray  # uint16
    ranges: np.ndarray  # int32 (n_leaves, 2)


@dataclass(frozen=True)
class RootResiduals:
    """The residuals of all training rows from `center`, as one leaf."""

    scale: float  # converts weights to fixed point
    center: float = 0.0
    absolute: bool = False
    n_leaves = 1

    def read_block(self, block: Block) -> Residuals:
        state, offsets = get_row_state(block), load_offsets(block)
        values = (block.targets.load_array() - (0 if offsets is None else offsets) - self.center).astype(np.float32)
        order = np.arange(block.n_rows, dtype=np.uint16)[state.training_rows]
        weights, ranges = state.get_weights(slice(None)).astype(np.float32), np.array([[0, len(order)]], np.int32)
        return Residuals(np.abs(values) if self.absolute else values, weights, order, ranges)

    def drop_pending_splits(self) -> Self:
        return self


@dataclass(frozen=True)
class LeafResiduals:
    """The residuals in the leaves of the tree that was just grown."""

    scale: float  # converts weights to fixed point
    leaves: np.ndarray
    pending_splits: PendingSplits

    @property
    def n_leaves(self) -> int:
        return len(self.leaves)

    def read_block(self, block: Block) -> Residuals:
        """Apply the pending splits and return the sample's residuals. For these losses, a hessian is a row weight."""
        state = get_row_state(block)
        _, derivatives, order, rows = state.load_sample()
        values = (block.targets.load_array()[rows] - state.scores.load_array()[0, rows]).astype(np.float32)
        return Residuals(values, derivatives[0, :, 1], order[0], state.apply_splits(self.pending_splits)[self.leaves])

    def drop_pending_splits(self) -> Self:
        """Return the source for later tasks, which find the rows already partitioned."""
        return replace(self, pending_splits=self.pending_splits._replace(splits=self.pending_splits.splits[:0]))


type ResidualSource = RootResiduals | LeafResiduals


def _find_quantiles(
    reduce_blocks: ReduceBlocks, source: ResidualSource, quantile: float, digit_bits: tuple[int, ...] = EXACT_DIGIT_BITS
) -> np.ndarray:
    """Return each leaf's weighted `quantile` of the residuals (inverted CDF), or 0 for an empty leaf."""
    prefixes, shift, leaves = np.zeros(source.n_leaves, np.int64), 32, np.arange(source.n_leaves)
    ranks = None
    for n_bits in digit_bits:
        shift -= n_bits
        counts = reduce_blocks(_CountDigitsTask(source, prefixes, n_bits, shift))
        source, cumulative = source.drop_pending_splits(), np.cumsum(counts, axis=1)
        if ranks is None:
            weights = cumulative[:, -1]
            ranks = np.ceil(quantile * weights).astype(np.int64).clip(1, weights)
        digits = (cumulative < ranks[:, None]).sum(axis=1)
        prefixes, ranks = prefixes << n_bits | digits, ranks - (cumulative - counts)[leaves, digits]
    sort_keys = (prefixes << shift | (1 << shift) >> 1).astype(np.uint32)
    values = np.where(sort_keys >> 31, sort_keys ^ np.uint32(2**31), ~sort_keys).view(np.float32)
    return np.where(weights > 0, values, 0).astype(np.float64)


def _compute_clipped_means(
    reduce_blocks: ReduceBlocks, source: ResidualSource, centers: np.ndarray, delta: float
) -> np.ndarray:
    """Return each leaf's mean residual, after clipping to within `delta` of the leaf's entry in `centers`."""
    deviations, weights = reduce_blocks(_SumClippedTask(source, centers, delta)).T
    return np.asarray(centers + delta * deviations / np.maximum(weights, 1))


def _compute_spread(reduce_blocks: ReduceBlocks, root: RootResiduals) -> float:
    """Return a high quantile of the distances from `root.center`, or 0 if all targets are equal."""
    for quantile in (SPREAD_QUANTILE, 1):  # most targets may be equal
        [distance] = _find_quantiles(reduce_blocks, replace(root, absolute=True), quantile)
        if distance > BASELINE_PRECISION * abs(root.center):
            return float(distance)
    return 0.0


def _estimate_tied_fraction(reduce_blocks: ReduceBlocks, root: RootResiduals) -> float:
    """Return the fraction of rows in hash buckets that are fuller than collisions of distinct residuals explain."""
    counts = reduce_blocks(_CountHashesTask(root))
    return float(counts[counts > 4 + 3 * counts.mean()].sum() / counts.sum())


@dataclass(frozen=True)
class _ResidualTask:
    source: ResidualSource

    def prefetch_arrays(self, block: Block) -> None:
        prefetch_all(block.targets, get_row_state(block).scores)

    def iter_residuals(self, blocks: Iterable[Block]) -> Iterator[Residuals]:
        return (Residuals(*map(make_readonly, self.source.read_block(block))) for block in blocks if block.dataset == 0)


@dataclass(frozen=True)
class _CountDigitsTask(_ResidualTask):
    prefixes: np.ndarray
    n_bits: int
    shift: int

    def __call__(self, blocks: Iterable[Block], allocator: SpillAllocator) -> np.ndarray:
        counts = np.zeros((len(self.prefixes), 2**self.n_bits), np.int64)
        for residuals in self.iter_residuals(blocks):
            _count_digits(residuals, self.source.scale, make_readonly(self.prefixes), self.shift, counts)
        return counts


@dataclass(frozen=True)
class _SumClippedTask(_ResidualTask):
    centers: np.ndarray
    delta: float

    def __call__(self, blocks: Iterable[Block], allocator: SpillAllocator) -> np.ndarray:
        sums = np.zeros((len(self.centers), 2), np.int64)
        for residuals in self.iter_residuals(blocks):
            _sum_clipped(residuals, self.source.scale, make_readonly(self.centers), self.delta, sums)
        return sums


class _CountHashesTask(_ResidualTask):
    def __call__(self, blocks: Iterable[Block], allocator: SpillAllocator) -> np.ndarray:
        counts = np.zeros(2**TIE_HASH_BITS, np.int64)
        for residuals in self.iter_residuals(blocks):
            hashes = residuals.values[residuals.order].view(np.uint32) * np.uint32(0x9E3779B1)
            counts += np.bincount(hashes >> 32 - TIE_HASH_BITS, minlength=len(counts))
        return counts


@compile_kernel
def _count_digits(residuals: Residuals, scale: float, prefixes: np.ndarray, shift: int, counts: np.ndarray) -> None:
    """Add fixed-point weights to int64 `counts` (n_leaves, n_digits), by the digit after int64 `prefixes[leaf]`."""
    bits, n_digits = residuals.values.view(np.uint32), uint64(counts.shape[1])
    for leaf in range(len(counts)):
        leaf_counts, first = counts[leaf], uint64(prefixes[leaf]) * n_digits
        for row in residuals.order[residuals.ranges[leaf, 0] : residuals.ranges[leaf, 1]]:
            sort_key = uint32(bits[row] ^ (uint32(-np.int32(bits[row] >> 31)) | uint32(2**31)))
            digit = (uint64(sort_key) >> uint64(shift)) - first
            if digit < n_digits:
                leaf_counts[digit] += max(np.int64(residuals.weights[row] * scale), 1)


@compile_kernel
def _sum_clipped(residuals: Residuals, scale: float, centers: np.ndarray, delta: float, sums: np.ndarray) -> None:
    """Add to int64 `sums` (n_leaves, 2) the weighted clipped deviations, in units of `delta`, and the weights."""
    for leaf in range(len(sums)):
        deviation_sum = weight_sum = 0
        for row in residuals.order[residuals.ranges[leaf, 0] : residuals.ranges[leaf, 1]]:
            weight = residuals.weights[row] * scale
            deviation_sum += int(weight * min(max((residuals.values[row] - centers[leaf]) / delta, -1.0), 1.0))
            weight_sum += max(int(weight), 1)
        sums[leaf, 0] += deviation_sum
        sums[leaf, 1] += weight_sum
