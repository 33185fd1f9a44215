"""LambdaMART: pairwise gradients weighted by the change in NDCG."""

from dataclasses import dataclass

import numpy as np

from dask_ensembles.dataset.partitions import Batch
from dask_ensembles.losses.base import Loss, require_targets
from dask_ensembles.metrics.ndcg import DISCOUNTS, compute_ideal_dcg, sort_descending
from dask_ensembles.model.ensemble import SUM
from dask_ensembles.numerics.jit import compile_kernel, make_readonly

MAX_RELEVANCE = 60


@dataclass(frozen=True)
class LambdaRank(Loss):
    """The ranker's objective. It has gradients but no row losses."""

    truncation_level: int  # a pair counts if either row is among this many at the top

    aggregation_type, metric = SUM, "ndcg@10"

    def check_targets(self, batch: Batch, column: str, targets: np.ndarray) -> None:
        is_valid = (targets >= 0) & (targets <= MAX_RELEVANCE)
        require_targets(is_valid, f"a relevance from 0 to {MAX_RELEVANCE}", batch, column, targets)

    def compute_gradients(
        self, scores: np.ndarray, targets: np.ndarray, out: np.ndarray, group_starts: np.ndarray | None = None
    ) -> None:
        assert group_starts is not None
        gains, starts = np.exp2(targets) - 1, make_readonly(group_starts)
        _compute_lambdas(make_readonly(scores[0]), gains, starts, self.truncation_level, DISCOUNTS, out[0])


@compile_kernel
def _compute_lambdas(
    scores: np.ndarray, gains: np.ndarray, starts: np.ndarray, k: int, discounts: np.ndarray, out: np.ndarray
) -> None:
    """Fill float32 `out` (n_rows, 2) from float64 `scores` and `gains` (n_rows,), and `starts` (n_groups + 1,)."""
    order, keys, sums = np.empty(discounts.size, np.int64), np.empty(discounts.size), np.empty((discounts.size, 2))
    for group in range(starts.size - 1):
        start, group_gains = starts[group], gains[starts[group] : starts[group + 1]]
        n_rows = group_gains.size
        ideal_dcg, lambda_sum = compute_ideal_dcg(group_gains, k, discounts, order, keys), 0.0
        sort_descending(scores[start : starts[group + 1]], order, keys)
        sums[:n_rows] = 0
        for upper in range(min(k, n_rows)):
            for lower in range(upper + 1, n_rows):
                gain_gap, score_gap = group_gains[order[upper]] - group_gains[order[lower]], keys[lower] - keys[upper]
                if gain_gap == 0:
                    continue
                delta_ndcg = abs(gain_gap) * (discounts[upper] - discounts[lower]) / ideal_dcg
                if keys[0] != keys[n_rows - 1]:  # favor nearly tied pairs, which a small step can reorder
                    delta_ndcg /= 0.01 + score_gap
                sign = 1.0 if gain_gap > 0 else -1.0
                p_misordered = 1 / (1 + np.exp(sign * score_gap))
                sums[upper, 0] -= sign * delta_ndcg * p_misordered
                sums[lower, 0] += sign * delta_ndcg * p_misordered
                sums[upper, 1] += delta_ndcg * p_misordered * (1 - p_misordered)
                sums[lower, 1] += delta_ndcg * p_misordered * (1 - p_misordered)
                lambda_sum += 2 * delta_ndcg * p_misordered
        scale = np.log2(1 + lambda_sum) / lambda_sum if lambda_sum > 0 else 1.0  # so that large groups do not dominate
        for rank in range(n_rows):
            out[start + order[rank], 0], out[start + order[rank], 1] = sums[rank, 0] * scale, sums[rank, 1] * scale
