"""The loss interface, and the wrapper of a user's loss function.

`scores` are raw predictions, float64 (n_outputs, n_rows). `targets` is (n_rows,): float64 values or int16 class
indices. Derivatives are float32 (n_outputs, n_rows, 2), the gradient and the hessian; kernels flatten the last axes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar

import numpy as np

from dask_ensembles.dataset.partitions import Batch
from dask_ensembles.errors import InputError
from dask_ensembles.runtime.base import LazyPickle

MAX_EXPONENT = 80.0  # so that a derivative fits in float32

type BaselineTerms = Sequence[Fraction | int]


class Loss:
    """The base class of the gradient boosting losses."""

    aggregation_type: str
    metric: str  # the name of `finalize_mean`'s result
    max_safe_step: ClassVar[float | None] = None  # the default max_delta_step, if larger Newton steps can diverge

    def check_targets(self, batch: Batch, column: str, targets: np.ndarray) -> None:
        """Raise InputError if a target is outside the domain of the loss."""

    def compute_baseline_terms(
        self, targets: np.ndarray, weights: np.ndarray, offsets: np.ndarray | float
    ) -> BaselineTerms:
        """Return exact sums over one block, whose totals over all blocks determine the baseline."""
        return []

    def compute_baseline(self, totals: np.ndarray) -> np.ndarray:
        """Return the constant score that minimizes the loss, from the totals of `compute_baseline_terms`."""
        return np.zeros(1)

    def adapt_to_totals(self, totals: np.ndarray) -> Loss:
        """Return this loss with any parameters that depend on the totals of `compute_baseline_terms`."""
        return self

    def compute_gradients(
        self, scores: np.ndarray, targets: np.ndarray, out: np.ndarray, group_starts: np.ndarray | None = None
    ) -> None:
        """Write the unweighted derivatives to `out`. `group_starts` has the row offsets of a ranker's groups."""
        raise NotImplementedError

    def compute_row_losses(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the unweighted loss of each row."""
        raise NotImplementedError

    def finalize_mean(self, mean: float) -> float:
        """Convert the weighted mean of the row losses to the value of `metric`."""
        return mean


@dataclass(frozen=True)
class CustomLoss(Loss):
    """A user's function of targets and scores. Its baseline is 0, and its metric is that of the default loss."""

    function: LazyPickle
    aggregation_type: str
    metric: str

    def compute_gradients(
        self, scores: np.ndarray, targets: np.ndarray, out: np.ndarray, group_starts: np.ndarray | None = None
    ) -> None:
        function, scores = self.function.load_object(), scores[0].copy() if len(scores) == 1 else scores.T.copy()
        try:
            gradients, hessians = function(targets.astype(np.result_type(targets, np.int64)), scores)
            if np.shape(gradients) != scores.shape:
                raise ValueError(f"the gradients have shape {np.shape(gradients)}; expected {scores.shape}")
            out[:, :, 0], out[:, :, 1] = np.transpose(gradients), np.transpose(hessians)
        except Exception as error:
            raise InputError(
                f"loss(y, scores) must return gradients and hessians: {type(error).__name__}: {error}"
            ) from error
        if not np.isfinite(out).all() or (out[:, :, 1] < 0).any():
            raise InputError("loss(y, scores) returned a non-finite gradient or hessian, or a negative hessian")


def require_targets(is_valid: np.ndarray, requirement: str, batch: Batch, column: str, targets: np.ndarray) -> None:
    """Raise InputError that names the first target for which `is_valid` is false."""
    if not is_valid.all():
        row = int(is_valid.argmin())
        source = batch.get_source_name(row)
        raise InputError(f"the target {column!r} is {targets[row]:g} in {source}, but this loss needs {requirement}")


def compute_capped_exp(exponents: np.ndarray | float) -> np.ndarray:
    """Return exp(min(exponents, MAX_EXPONENT))."""
    return np.exp(np.minimum(exponents, MAX_EXPONENT))
