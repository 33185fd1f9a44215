"""NDCG. A row's gain is 2 ** relevance - 1, and the discount at a zero-based rank is 1 / log2(rank + 2).

`starts`, int64 (n_groups + 1,), are the row offsets of the groups. Scores, gains and discounts are float64 vectors.
`ranked` (int64) and `keys` (float64) are workspaces with an entry for each row of a group.
"""

import numpy as np

from dask_ensembles.limits import MAX_GROUP_ROWS
from dask_ensembles.metrics.accumulators import WeightedMean
from dask_ensembles.numerics.jit import compile_kernel, compile_subroutine, make_readonly
from dask_ensembles.numerics.sorting import sort_by_key

DISCOUNTS = make_readonly(1 / np.log2(np.arange(MAX_GROUP_ROWS) + 2))


@compile_subroutine
def sort_descending(values: np.ndarray, ranked: np.ndarray, keys: np.ndarray) -> None:
    """Write the indices of `values` in descending order to `ranked`, and the negated sorted values to `keys`."""
    for row in range(values.size):
        ranked[row], keys[row] = row, -values[row]
    sort_by_key(ranked, keys, 0, values.size)


@compile_subroutine
def compute_ideal_dcg(gains: np.ndarray, k: int, discounts: np.ndarray, ranked: np.ndarray, keys: np.ndarray) -> float:
    """Return the DCG at `k` of one group in the best order."""
    sort_descending(gains, ranked, keys)
    total = 0.0
    for rank in range(min(k, gains.size)):
        total += gains[ranked[rank]] * discounts[rank]
    return total


@compile_kernel
def _fill_ndcg(
    scores: np.ndarray, gains: np.ndarray, starts: np.ndarray, k: int, discounts: np.ndarray, out: np.ndarray
) -> None:
    """Write each group's NDCG at `k` to `out`, float64 (n_groups,)."""
    ranked, keys = np.empty(discounts.size, np.int64), np.empty(discounts.size)
    for group in range(out.size):
        group_gains = gains[starts[group] : starts[group + 1]]
        ideal, dcg, rank = compute_ideal_dcg(group_gains, k, discounts, ranked, keys), 0.0, 0
        sort_descending(scores[starts[group] : starts[group + 1]], ranked, keys)
        while rank < min(k, group_gains.size):
            first, gain, discount = rank, 0.0, 0.0
            while rank < group_gains.size and (rank == first or keys[rank] == keys[first]):
                gain += group_gains[ranked[rank]]
                discount += discounts[rank] * (rank < k)
                rank += 1
            dcg += gain / (rank - first) * discount
        out[group] = dcg / ideal if ideal > 0 else 1.0


def compute_ndcg(scores: np.ndarray, targets: np.ndarray, starts: np.ndarray, k: int) -> np.ndarray:
    """Return each group's NDCG at `k`. Ties average their gains, and a group with no relevant row scores 1."""
    out = np.empty(max(len(starts) - 1, 0))
    _fill_ndcg(make_readonly(scores), np.exp2(targets) - 1, make_readonly(starts), k, DISCOUNTS, out)
    return out


def select_weighted_rows(weights: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the rows with non-zero weight, and the group offsets among those rows."""
    rows = np.flatnonzero(weights)
    return rows, np.unique(np.searchsorted(rows, starts))


def accumulate_ndcg(
    scores: np.ndarray, targets: np.ndarray, weights: np.ndarray | None, starts: np.ndarray, k: int
) -> WeightedMean:
    """Return the mean NDCG at `k`. Rows of zero weight are dropped, and a group has its other rows' mean weight."""
    if weights is not None:
        rows, starts = select_weighted_rows(weights, starts)
        scores, targets = scores[rows], targets[rows]
        weights = np.add.reduceat(weights[rows], starts[:-1]) / np.diff(starts)
    return WeightedMean.build_from_values(compute_ndcg(scores, targets, starts, k), weights)
