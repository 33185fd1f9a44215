"""Regression losses that are minimized by Newton steps. `losses.base` defines the array shapes."""

import numpy as np

from dask_ensembles.dataset.partitions import Batch
from dask_ensembles.errors import InputError
from dask_ensembles.losses.base import BaselineTerms, Loss, compute_capped_exp, require_targets
from dask_ensembles.model.ensemble import EXP, SUM
from dask_ensembles.numerics.exact_sum import sum_exactly
from dask_ensembles.numerics.jit import compile_kernel, make_readonly

MIN_UNSCALED_HESSIAN = 0.05


class SquaredError(Loss):
    """The L2 loss. Its derivatives are those of half the squared error."""

    aggregation_type, metric = SUM, "rmse"

    def compute_baseline_terms(
        self, targets: np.ndarray, weights: np.ndarray, offsets: np.ndarray | float
    ) -> BaselineTerms:
        return [sum_exactly(weights), sum_exactly(weights * (targets - offsets))]

    def compute_baseline(self, totals: np.ndarray) -> np.ndarray:
        return np.array([float(totals[1] / totals[0])])

    def compute_gradients(
        self, scores: np.ndarray, targets: np.ndarray, out: np.ndarray, group_starts: np.ndarray | None = None
    ) -> None:
        _compute_squared_error_derivatives(scores[0], make_readonly(targets), out.reshape(-1))

    def compute_row_losses(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.asarray(np.square(scores[0] - targets))

    def finalize_mean(self, mean: float) -> float:
        return float(mean**0.5)


class TweedieLoss(Loss):
    """Half the Tweedie deviance, with a log link. `power` is 1 for Poisson and 2 for gamma."""

    aggregation_type, max_safe_step = EXP, 2.0

    def __init__(self, power: float, derivative_scale: float = 1.0) -> None:
        self.power, self.derivative_scale = power, derivative_scale
        self.metric = {1.0: "poisson", 2.0: "gamma"}.get(power, "tweedie") + "_deviance"

    def check_targets(self, batch: Batch, column: str, targets: np.ndarray) -> None:
        if self.power == 2:
            require_targets(targets > 0, "values above 0", batch, column, targets)
        else:
            require_targets(targets >= 0, "values of at least 0", batch, column, targets)

    def compute_baseline_terms(
        self, targets: np.ndarray, weights: np.ndarray, offsets: np.ndarray | float
    ) -> BaselineTerms:
        return [sum_exactly(weights * term) for term in (*self._compute_terms(offsets, targets), targets, targets**2)]

    def compute_baseline(self, totals: np.ndarray) -> np.ndarray:
        if not totals[1]:
            raise InputError(f"every target is 0, so {self.metric} has no minimum with a log link")
        return np.log([float(totals[1] / totals[0])])

    def adapt_to_totals(self, totals: np.ndarray) -> Loss:
        """Scale up the derivatives of small targets, whose hessians the regularization would dominate."""
        hessian = float(totals[3] / totals[2]) ** (2 - self.power)
        return TweedieLoss(self.power, 1 / hessian) if 0 < hessian < MIN_UNSCALED_HESSIAN else self

    def compute_gradients(
        self, scores: np.ndarray, targets: np.ndarray, out: np.ndarray, group_starts: np.ndarray | None = None
    ) -> None:
        expected, observed = (self.derivative_scale * term for term in self._compute_terms(scores[0], targets))
        out[0, :, 0], out[0, :, 1] = expected - observed, (2 - self.power) * expected + (self.power - 1) * observed

    def compute_row_losses(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        (expected, observed), power = self._compute_terms(scores[0], targets), self.power
        if power == 1:
            return np.asarray(targets * (np.log(np.where(targets > 0, targets, 1)) - scores[0] - 1) + expected)
        if power == 2:
            return np.asarray(scores[0] - np.log(targets) + observed - 1)
        constant = targets ** (2 - power) / ((1 - power) * (2 - power))
        return np.asarray(constant - observed / (1 - power) + expected / (2 - power))

    def finalize_mean(self, mean: float) -> float:
        return 2 * mean

    def _compute_terms(self, scores: np.ndarray | float, targets: np.ndarray) -> tuple[np.ndarray | float, np.ndarray]:
        """Return mu ** (2 - power) and y * mu ** (1 - power), whose difference is the gradient."""
        expected = 1.0 if self.power == 2 else compute_capped_exp((2 - self.power) * scores)
        return expected, targets if self.power == 1 else targets * compute_capped_exp((1 - self.power) * scores)


@compile_kernel
def _compute_squared_error_derivatives(scores: np.ndarray, targets: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` (2 * n_rows,) from `scores` (n_rows,)."""
    for i in range(scores.size):
        out[2 * i], out[2 * i + 1] = scores[i] - targets[i], 1
