"""Draw bootstraps from all rows, in such a way that each block computes its draws independently of the others.

With replacement, the rows of a class form consecutive intervals whose lengths are their fixed-point weights. Each
class's range is divided into strata of equal width. A multinomial distributes the draws over classes and strata, and
within a stratum the draws are keyed random points.

Without replacement, each class contributes its fraction of the rows: a prefix of a keyed permutation. The rows keep
their weights.

The kernels take these arrays of one block:

- `class_offsets`, int64 (n_classes,): the position of the block's first row in each class's range.
- `rows`, uint16 (n_rows,): row indices, sorted by class.
- `class_starts`, int64 (n_classes + 1,): the index in `rows` at which each class starts.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from numba import uint64

from dask_ensembles.errors import InputError
from dask_ensembles.numerics.jit import compile_kernel, compile_subroutine, make_readonly
from dask_ensembles.numerics.keyed_random import RandomStream, draw_below, draw_bits, draw_fractions, make_key
from dask_ensembles.runtime.base import Job, Runtime, TaskContext
from dask_ensembles.training_data.blocks import (
    CLASS_ROW_COUNT,
    CLASS_WEIGHT,
    Block,
    convert_to_fixed_point,
    get_class_codes,
)
from dask_ensembles.training_data.folds import count_training_rows
from dask_ensembles.training_data.training_set import TrainingSet

DRAWS_PER_STRATUM = 256
MAX_STRATA = 16_384
FEISTEL_ROUNDS, MIN_HALF_BITS = 4, 5
HEAVY_ROW_DRAWS = 2.0  # a row that expects more draws is out of bag for under 14% of the trees
WITHHELD_FRACTION = 0.25
RANGE_LENGTH = 0  # a column of `Bootstrap.class_ranges`

type _BlockProfile = tuple[int, np.ndarray, float, np.ndarray]  # first row, class counts, min weight, class max weights


class WeightProfile(NamedTuple):
    """Row counts and weight extremes of the rows whose sample weight and class weight are both non-zero."""

    class_counts: np.ndarray
    counts_before: dict[int, np.ndarray]  # by a block's first row, the class counts of all preceding blocks
    min_weight: float
    class_max_weights: np.ndarray


def profile_weights(runtime: Runtime, data: TrainingSet, class_weights: np.ndarray | None = None) -> WeightProfile:
    """Compute the `WeightProfile` of the training rows in one pass over the blocks."""
    name = data.blocks.name
    is_weighted = np.ones(data.n_classes or 1, bool) if class_weights is None else class_weights > 0
    jobs = [
        Job(partial(_profile_partition, name, index, is_weighted), "profiling the weights", {name: [index]})
        for index in range(len(data.datasets[0].partitions))
    ]
    profiles = [profile for partition in runtime.gather_results(jobs) for profile in partition]
    first_rows, counts, min_weights, max_weights = zip(*profiles, strict=True)
    counts_before = dict(zip(first_rows, np.cumsum(counts, axis=0) - counts, strict=True))
    return WeightProfile(np.sum(counts, axis=0), counts_before, min(min_weights), np.max(max_weights, axis=0))


def _profile_partition(name: str, index: int, is_weighted: np.ndarray, context: TaskContext) -> list[_BlockProfile]:
    return context.apply_to_shard(name, index, partial(_profile_blocks, is_weighted))


def _profile_blocks(is_weighted: np.ndarray, blocks: Sequence[Block]) -> list[_BlockProfile]:
    profiles = []
    for block in blocks:
        codes, max_weights = get_class_codes(block.targets.load_array()), np.zeros(len(is_weighted))
        weights = is_weighted[codes] * (1.0 if block.weights is None else block.weights.load_array())
        np.maximum.at(max_weights, codes, weights)
        counts = np.bincount(codes[weights > 0], minlength=len(is_weighted))
        profiles.append((block.first_row, counts, float(weights.min(where=weights > 0, initial=np.inf)), max_weights))
    return profiles


class Bootstrap(NamedTuple):
    """One member's sample, as draw counts per stratum. `BlockSampler` expands it to rows."""

    key: np.uint64
    class_ranges: np.ndarray  # int64 (n_classes, 3): length, stratum width, index of the first stratum
    stratum_draws: np.ndarray  # int64 (n_strata,); without replacement, each class is one stratum
    class_factors: np.ndarray  # float64 (n_classes,): the weight of one draw


@dataclass(frozen=True)
class BootstrapConfig:
    """The sampling scheme from which every member's `Bootstrap` is derived."""

    seed: int
    n_draws: int | None  # None takes every row once, with its weight
    class_totals: np.ndarray  # fixed-point weights; row counts without replacement
    class_weights: np.ndarray
    min_class_draws: np.ndarray  # a class that expects fewer draws gets this many, with a lower weight per draw
    fixed_point_scale: float
    weight_scale: float
    balance_per_bootstrap: bool
    replace: bool = True
    counts_before: dict[int, np.ndarray] | None = None  # of a WeightProfile, if zero-weight rows are never drawn
    heavy_weights: np.ndarray | None = None  # by class, the sample weight above which a row may be withheld

    @classmethod
    def build_from_training_set(
        cls,
        data: TrainingSet,
        seed: int,
        n_draws: int | None,
        replace: bool,
        class_weights: np.ndarray | None = None,
        min_class_draws: np.ndarray | None = None,
        balance_per_bootstrap: bool = False,
        profile: WeightProfile | None = None,
    ) -> Self:
        """Build the scheme for `n_draws` rows of `data`. With a `profile`, zero-weight rows are never drawn."""
        totals, counts_before = data.cumulative_class_totals[-1, :, CLASS_WEIGHT if replace else CLASS_ROW_COUNT], None
        if not replace and n_draws is not None:
            if profile is not None:
                totals, counts_before = profile.class_counts, profile.counts_before
            else:  # zero-weight rows, such as those that a fold holds out, are drawn too
                n_draws = n_draws * data.n_rows // count_training_rows(data)
            n_draws = n_draws if n_draws < totals.sum() else None
        weights = np.ones(len(totals)) if class_weights is None else class_weights
        min_draws = np.zeros_like(totals) if min_class_draws is None else min_class_draws
        scales = data.fixed_point_scale, data.weight_scale
        return cls(seed, n_draws, totals, weights, min_draws, *scales, balance_per_bootstrap, replace, counts_before)

    def withhold_heavy_rows(self, row_count: int) -> Self:
        """Return an independent scheme that leaves each row out of some bootstraps, however large its weight.

        The expected draws of every row are unchanged. `row_count` is the number of rows with non-zero weight.
        """
        assert self.n_draws is not None
        totals = self.class_totals / self.fixed_point_scale
        fractions = totals * self.class_weights / (totals @ self.class_weights)
        max_fraction = HEAVY_ROW_DRAWS / min(row_count, self.n_draws)
        limits = np.divide(max_fraction * totals, fractions, out=np.full(len(totals), np.inf), where=fractions > 0)
        return dataclasses.replace(self, seed=int(make_key(self.seed, "auxiliary members")), heavy_weights=limits)

    @property
    def totals_column(self) -> int:
        """The column of the blocks' class totals in which ranges are measured."""
        return CLASS_WEIGHT if self.replace else CLASS_ROW_COUNT

    def get_partition_offsets(self, data: TrainingSet) -> np.ndarray:
        """Return the position of each partition in each class's range, of shape (n_partitions, n_classes)."""
        return data.cumulative_class_totals[:-1, :, self.totals_column]

    def compute_identity(self) -> str:
        """Return a string that is equal for schemes that draw the same bootstraps."""
        values = self.seed, self.n_draws, self.class_totals, self.class_weights, self.min_class_draws
        options = self.fixed_point_scale, self.weight_scale, self.balance_per_bootstrap, self.replace
        return repr([np.asarray(value).tolist() for value in (*values, *options)])  # hashed into files: keep this order

    def draw_bootstrap(self, member_index: int) -> Bootstrap:
        """Distribute one member's draws over the classes and strata."""
        key = make_key(self.seed, RandomStream.BOOTSTRAP, member_index)
        ranges = np.zeros((len(self.class_totals), 3), np.int64)
        if self.n_draws is None:
            return Bootstrap(key, ranges, np.empty(0, np.int64), self.class_weights)
        rng = np.random.default_rng(int(key))
        if not self.replace:
            ends = np.cumsum(np.append(0, self.class_totals)) / self.class_totals.sum() * self.n_draws
            is_raised = (expected := np.diff(ends)) < self.min_class_draws
            draws = np.where(is_raised, self.min_class_draws, np.diff((ends + rng.random()).astype(np.int64)))
            ranges[:, RANGE_LENGTH] = self.class_totals
            factors = self.class_weights * np.where(is_raised, expected / np.maximum(draws, 1), 1.0)
            return Bootstrap(key, ranges, np.minimum(draws, self.class_totals), factors)
        weighted_totals = self.class_totals * self.class_weights
        expected = self.n_draws * weighted_totals / weighted_totals.sum()
        is_raised = (expected > 0) & (expected < self.min_class_draws)
        draws = np.where(is_raised, self.min_class_draws, rng.multinomial(self.n_draws, expected / self.n_draws))
        factors = np.where(is_raised, expected / np.maximum(draws, 1), 1.0)
        if self.balance_per_bootstrap:
            factors = draws.sum() / (np.count_nonzero(draws) * np.maximum(draws, 1))
        stratum_draws, n_strata = [np.empty(0, np.int64)], 0
        for class_range, length, count in zip(ranges, self.class_totals.tolist(), draws.tolist(), strict=True):
            if length and count:
                width = -(-length // min(-(-count // DRAWS_PER_STRATUM), MAX_STRATA))
                class_range[:] = length, width, n_strata
                widths = np.diff(np.arange(0, length, width), append=length)
                stratum_draws.append(rng.multinomial(count, widths / length))
                n_strata += len(widths)
        return Bootstrap(key, ranges, np.concatenate(stratum_draws), factors)


class BlockSampler:
    """Computes the weight of each row of one block in any bootstrap of `sampling`.

    `partition_offsets` is the row of `sampling.get_partition_offsets` for the block's partition.
    """

    def __init__(self, block: Block, partition_offsets: np.ndarray, sampling: BootstrapConfig) -> None:
        self._sampling, self._first_row = sampling, block.first_row
        self._weights = block.weights.load_array() if block.weights else None
        self.codes = codes = get_class_codes(block.targets.load_array())
        self.heavy_rows, weights = np.empty(0, np.int64), 1 if self._weights is None else self._weights
        if sampling.heavy_weights is not None:
            self.heavy_rows = np.flatnonzero(weights > sampling.heavy_weights[codes])
        if sampling.n_draws is None:
            return
        class_offsets = partition_offsets + block.preceding_class_totals[:, sampling.totals_column]
        if sampling.counts_before is not None:  # zero-weight rows sort after the last class
            codes = np.where(sampling.class_weights[codes] * weights > 0, codes, np.int16(len(class_offsets)))
            class_offsets = sampling.counts_before[block.first_row].copy()
        class_starts = np.append(0, np.cumsum(np.bincount(codes, minlength=len(class_offsets))))
        rows, self._row_starts = np.empty(block.n_rows, np.uint16), np.empty(0, np.int64)
        _sort_by_class(make_readonly(codes), class_starts, rows)
        if self._weights is not None and sampling.replace:
            lengths = convert_to_fixed_point(self._weights[rows], sampling.fixed_point_scale)
            self._row_starts = np.append(0, np.cumsum(lengths))
        self._class_index = class_offsets, class_starts, rows

    def compute_multiplicities(self, bootstrap: Bootstrap) -> np.ndarray:
        """Return each row's float32 draw count, or weight without replacement, before `bootstrap.class_factors`."""
        sampling, bootstrap = self._sampling, Bootstrap(bootstrap.key, *map(make_readonly, bootstrap[1:]))
        if sampling.n_draws is not None and sampling.replace:
            counts = np.zeros(len(self.codes), np.int64)
            _count_draws(bootstrap, *self._class_index, self._row_starts, counts)
            if len(self.heavy_rows):
                self._withhold_rows(bootstrap, counts)
            return counts.astype(np.float32)
        mask = np.full(len(self.codes), sampling.n_draws is None)
        if sampling.n_draws is not None:
            _mark_drawn_rows(bootstrap, *self._class_index, mask)
        return (mask if self._weights is None else mask * self._weights * sampling.weight_scale).astype(np.float32)

    def _withhold_rows(self, bootstrap: Bootstrap, counts: np.ndarray) -> None:
        """Zero the counts of a random fraction of the heavy rows, and scale up the rest with random rounding."""
        fractions = draw_fractions(make_key(int(bootstrap.key), "withheld rows"), self._first_row + self.heavy_rows)
        scaled = (counts[self.heavy_rows] + fractions - WITHHELD_FRACTION) / (1 - WITHHELD_FRACTION)
        counts[self.heavy_rows] = np.where(fractions < WITHHELD_FRACTION, 0, scaled)

    def compute_weights(self, bootstrap: Bootstrap) -> np.ndarray:
        """Return each row's float64 weight: on the scale of `sample_weight`, or in draws with replacement."""
        weights = self.compute_multiplicities(bootstrap).astype(np.float64)
        if self._weights is not None and not self._sampling.replace:
            weights = self._weights * (weights > 0)
        weights *= bootstrap.class_factors[self.codes]
        return weights


def build_empty_sample_error() -> InputError:
    """Return the error for a sample that consists of zero-weight rows."""
    return InputError("a sample contains no row with non-zero weight; raise max_samples")


@compile_kernel
def _sort_by_class(codes: np.ndarray, class_starts: np.ndarray, rows: np.ndarray) -> None:
    """Fill `rows` by a counting sort of the class `codes` (n_rows,)."""
    cursors = class_starts.copy()
    for row in range(codes.size):
        code = uint64(codes[row])
        rows[uint64(cursors[code])] = row
        cursors[code] += 1


@compile_kernel
def _count_draws(
    bootstrap: Bootstrap,
    class_offsets: np.ndarray,
    class_starts: np.ndarray,
    rows: np.ndarray,
    row_starts: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Add each row's draws with replacement to `counts`, int64 (n_rows,).

    `row_starts`, int64 (n_rows + 1,), has the cumulative fixed-point weights of `rows`, or is empty if all are 1.
    """
    for code in range(class_offsets.size):
        length, width, first_stratum = bootstrap.class_ranges[code]
        first, stop = class_starts[code], class_starts[code + 1]
        origin, end = (row_starts[first], row_starts[stop]) if row_starts.size else (first, stop)
        if length == 0 or origin == end:
            continue
        for stratum in range(class_offsets[code] // width, (class_offsets[code] + end - origin - 1) // width + 1):
            key, stratum_width = draw_bits(bootstrap.key, first_stratum + stratum), min(width, length - stratum * width)
            stratum_start = stratum * width - class_offsets[code] + origin
            for draw in range(bootstrap.stratum_draws[first_stratum + stratum]):
                index = point = stratum_start + draw_below(key, draw, stratum_width)
                if not origin <= point < end:
                    continue
                if row_starts.size:  # branchless binary search
                    index, span = first, stop - first
                    while span > 1:
                        index += span // 2 * (row_starts[uint64(index + span // 2)] <= point)
                        span -= span // 2
                counts[rows[uint64(index)]] += 1


@compile_subroutine
def _permute_index(key: int, index: int, length: int, half_bits: int, inverse: bool) -> int:
    """Map `index` by a keyed permutation of `range(length)`: a Feistel network with cycle walking."""
    mask = (1 << half_bits) - 1
    while True:
        left, right = index >> half_bits, index & mask
        for step in range(FEISTEL_ROUNDS):
            round_index = FEISTEL_ROUNDS - 1 - step if inverse else step
            left, right = right, left ^ draw_below(key, right * FEISTEL_ROUNDS + round_index, mask + 1)
        index = right << half_bits | left
        if index < length:
            return index


@compile_kernel
def _mark_drawn_rows(
    bootstrap: Bootstrap, class_offsets: np.ndarray, class_starts: np.ndarray, rows: np.ndarray, mask: np.ndarray
) -> None:
    """Set `mask`, bool (n_rows,), for the rows that are drawn without replacement."""
    for code in range(class_offsets.size):
        key, count = draw_bits(bootstrap.key, code), bootstrap.stratum_draws[code]
        length, half_bits = bootstrap.class_ranges[code, RANGE_LENGTH], MIN_HALF_BITS
        class_rows = rows[class_starts[code] : class_starts[code + 1]]
        while 1 << 2 * half_bits < length:
            half_bits += 1
        if count < class_rows.size:  # both loops mark the same rows; run the shorter one
            for draw in range(count):
                i = _permute_index(key, draw, length, half_bits, False) - class_offsets[code]
                if 0 <= i < class_rows.size:
                    mask[class_rows[i]] = True
        else:
            for i in range(class_rows.size):
                mask[class_rows[i]] = _permute_index(key, class_offsets[code] + i, length, half_bits, True) < count
