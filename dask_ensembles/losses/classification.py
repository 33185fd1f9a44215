"""Classification losses. `losses.base` defines the array shapes."""

import numpy as np
from numba import float32, int32

from dask_ensembles.losses.base import BaselineTerms, Loss, compute_capped_exp
from dask_ensembles.metrics.monitoring import compute_log_losses
from dask_ensembles.model.ensemble import LOG_ODDS
from dask_ensembles.numerics.buffers import allocate_pooled
from dask_ensembles.numerics.exact_sum import sum_exactly
from dask_ensembles.numerics.jit import compile_kernel, compile_subroutine, make_readonly

MIN_CLASS_FRACTION = 1e-15  # keeps the baseline finite for a class with zero weight


class LogLoss(Loss):
    """Cross-entropy, with one output for two classes and one per class otherwise."""

    aggregation_type, metric = LOG_ODDS, "log_loss"

    def __init__(self, n_classes: int) -> None:
        self.n_classes = n_classes

    def compute_baseline_terms(
        self, targets: np.ndarray, weights: np.ndarray, offsets: np.ndarray | float
    ) -> BaselineTerms:
        counts: list[int] = np.bincount(targets, minlength=self.n_classes).tolist()
        if (weights == 1).all():
            return counts
        return [sum_exactly(weights[targets == code]) if count else 0 for code, count in enumerate(counts)]

    def compute_baseline(self, totals: np.ndarray) -> np.ndarray:
        logs = np.log(np.maximum((totals / totals.sum()).astype(np.float64), MIN_CLASS_FRACTION))
        return np.asarray(logs[1:] - logs[0] if self.n_classes == 2 else logs)

    def compute_gradients(
        self, scores: np.ndarray, targets: np.ndarray, out: np.ndarray, group_starts: np.ndarray | None = None
    ) -> None:
        if self.n_classes == 2:
            _compute_logistic_derivatives(scores[0], make_readonly(targets), out.reshape(-1))
        else:
            workspace = allocate_pooled(scores.shape, np.float32)
            _compute_softmax_derivatives(scores, make_readonly(targets), workspace, out.reshape(len(scores), -1))

    def compute_row_losses(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return compute_log_losses(scores, targets)


class ExponentialLoss(LogLoss):
    """AdaBoost's loss, for two classes. Scores are log odds, which are twice AdaBoost's margins."""

    metric = "exponential_loss"

    def compute_gradients(
        self, scores: np.ndarray, targets: np.ndarray, out: np.ndarray, group_starts: np.ndarray | None = None
    ) -> None:
        losses = self.compute_row_losses(scores, targets)
        out[0, :, 0], out[0, :, 1] = (0.5 - targets) * losses, losses / 4

    def compute_row_losses(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return compute_capped_exp((0.5 - targets) * scores[0])


@compile_subroutine
def _compute_negative_exp(x: float) -> np.float32:
    """Return exp(-x) for x >= 0 in float32. Unlike libm's it vectorizes, with the same bits as its scalar form."""
    t = float32(min(x, 80.0)) * float32(-1.4426950408889634)
    exponent = np.floor(t + float32(0.5))
    r = (t - exponent) * float32(0.6931471805599453)
    series: float = float32(1 / 720)
    for coefficient in (float32(1 / 120), float32(1 / 24), float32(1 / 6), float32(0.5), float32(1), float32(1)):
        series = series * r + coefficient
    return series * np.int32((int32(exponent) + 127) << 23).view(np.float32)


@compile_kernel
def _compute_logistic_derivatives(scores: np.ndarray, targets: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` (2 * n_rows,) from `scores` (n_rows,)."""
    for i in range(scores.size):
        odds = _compute_negative_exp(abs(scores[i]))
        p_max = float32(1) / (float32(1) + odds)
        p_min = odds * p_max  # 1 - p_max would round to zero
        error = p_min if (scores[i] > 0) == (targets[i] > 0) else p_max
        out[2 * i], out[2 * i + 1] = -error if targets[i] else error, p_max * p_min


@compile_kernel
def _compute_softmax_derivatives(scores: np.ndarray, targets: np.ndarray, exps: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` (n_classes, 2 * n_rows). `exps` is a float32 workspace with the shape of `scores`."""
    n_classes, n_rows = scores.shape
    max_scores, exp_sums = scores[0].copy(), np.zeros(n_rows)
    for k in range(1, n_classes):
        for i in range(n_rows):
            max_scores[i] = max(max_scores[i], scores[k, i])
    for k in range(n_classes):
        for i in range(n_rows):
            exps[k, i] = _compute_negative_exp(max_scores[i] - scores[k, i])
            exp_sums[i] += exps[k, i]
    damping = n_classes / (n_classes - 1)  # the scores have n_classes - 1 degrees of freedom
    for k in range(n_classes):
        for i in range(n_rows):
            p = exps[k, i] / exp_sums[i]
            out[k, 2 * i], out[k, 2 * i + 1] = p - (targets[i] == k), max(damping * p * (1 - p), 1e-35)
