"""Ordered target means: each row is assigned an ordering bucket, and its mean covers only the earlier buckets.

`terms` is int64 (n_rows, n_statistics), and `totals` is its sum by key and bucket, int64 (n_keys, N_ORDERING_BUCKETS,
n_statistics). The statistics are the row count, the fixed-point weight, and one or more weighted targets.
"""

from dataclasses import dataclass

import numpy as np

from dask_ensembles.dataset.targets import GROUPS, TIME_COLUMN
from dask_ensembles.numerics.jit import compile_kernel, make_readonly
from dask_ensembles.numerics.keyed_random import draw_fractions
from dask_ensembles.training_data.blocks import Block

N_ORDERING_BUCKETS = 32
TOTAL_ROW_COUNT, TOTAL_WEIGHT, TOTAL_FIRST_TARGET = range(3)
PRIOR_WEIGHT = 1.0  # relative to the mean row weight
MAX_RELATIVE_WEIGHT = 2.0**10  # likewise
FIXED_POINT_SCALE = 2.0**16  # the mean weight in fixed point, and so the resolution of a target over its range


@dataclass(frozen=True)
class OrderingBuckets:
    """The assignment of rows to ordering buckets: random, or by time if there are `time_edges`."""

    key: np.uint64
    time_edges: np.ndarray | None
    by_group: bool = False  # one draw per GROUPS value, so that a row's encoding excludes its entire group

    def assign_rows(self, counters: np.ndarray, times: np.ndarray | None) -> np.ndarray:
        """Return uint8 buckets. `counters` are the global row indices, or the group hashes if `by_group`."""
        fractions = draw_fractions(self.key, counters)
        if self.time_edges is None or times is None:
            return np.asarray(fractions * N_ORDERING_BUCKETS, np.uint8)
        width = N_ORDERING_BUCKETS // (len(self.time_edges) + 1)  # with few distinct times, each spans several buckets
        return np.asarray(np.searchsorted(self.time_edges, times) * width + (fractions * width).astype(int), np.uint8)

    def assign_block(self, block: Block) -> np.ndarray:
        """Return the uint8 bucket of each row of `block`."""
        times = block.auxiliary_columns[TIME_COLUMN].load_array() if TIME_COLUMN in block.auxiliary_columns else None
        if self.by_group:
            return self.assign_rows(block.auxiliary_columns[GROUPS].load_array().astype(np.int64), times)
        return self.assign_rows(block.first_row + np.arange(block.n_rows), times)


@dataclass(frozen=True)
class TargetTerms:
    """The conversion of targets and weights to fixed-point `terms`."""

    classes: np.ndarray | None  # the classes whose frequencies are encoded; None for regression
    low: float  # regression targets are clipped to [low, high]
    high: float
    mean_weight: float
    is_rate: bool  # whether offsets are log exposures

    def compute_terms(self, targets: np.ndarray, weights: np.ndarray, offsets: np.ndarray | None) -> np.ndarray:
        """Return the `terms` of these rows, with the targets scaled to [0, 1]."""
        if self.classes is None:
            targets, weights = remove_offsets(targets, weights, offsets, self.is_rate)
            scaled = (targets.clip(self.low, self.high)[:, None] - self.low) / ((self.high - self.low) or 1)
        else:
            scaled = targets[:, None] == self.classes
        fixed_point = np.minimum(weights / self.mean_weight, MAX_RELATIVE_WEIGHT)[:, None] * FIXED_POINT_SCALE
        return np.hstack([weights[:, None] > 0, np.ceil(fixed_point), np.ceil(fixed_point * scaled)]).astype(np.int64)


def remove_offsets(
    targets: np.ndarray, weights: np.ndarray, offsets: np.ndarray | None, is_rate: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return targets and weights net of `offsets`: rates weighted by exposure if `is_rate`, else residuals."""
    if offsets is None:
        return targets, weights
    if not is_rate:
        return targets - offsets, weights
    exposures = np.exp(offsets.clip(-200, 200))
    return targets / exposures, weights * exposures


def add_to_totals(key_indices: np.ndarray, buckets: np.ndarray, terms: np.ndarray, totals: np.ndarray) -> None:
    """Add each row of `terms` to `totals[key_indices[row], buckets[row]]`."""
    _add_terms(make_readonly(key_indices), make_readonly(buckets), make_readonly(terms), totals)


def compute_prefix_means(totals: np.ndarray, priors: np.ndarray) -> np.ndarray:
    """Return float32 (n_targets, n_keys, N_ORDERING_BUCKETS + 1): the means before each bucket, then over all."""
    means = np.empty((len(priors), len(totals), N_ORDERING_BUCKETS + 1), np.float32)
    _fill_prefix_means(make_readonly(totals), make_readonly(priors), means)
    return means


@compile_kernel
def _add_terms(key_indices: np.ndarray, buckets: np.ndarray, terms: np.ndarray, totals: np.ndarray) -> None:
    for row in range(key_indices.size):
        for i in range(terms.shape[1]):
            totals[key_indices[row], buckets[row], i] += terms[row, i]


@compile_kernel
def _fill_prefix_means(totals: np.ndarray, priors: np.ndarray, means: np.ndarray) -> None:
    for i in range(priors.size):
        for key in range(len(totals)):
            weight, target_sum = PRIOR_WEIGHT * FIXED_POINT_SCALE, PRIOR_WEIGHT * FIXED_POINT_SCALE * priors[i]
            for bucket in range(N_ORDERING_BUCKETS):
                means[i, key, bucket] = target_sum / weight
                weight += totals[key, bucket, TOTAL_WEIGHT]
                target_sum += totals[key, bucket, TOTAL_FIRST_TARGET + i]
            means[i, key, N_ORDERING_BUCKETS] = target_sum / weight
