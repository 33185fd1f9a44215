"""AdaBoost's block tasks.

Row weights are stored as logarithms in `RowState.scores`, and used relative to their maximum, so that they stay finite
over any number of rounds. For classification the scores are votes, and a log weight is minus the true class's votes.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from dask_ensembles.boosting.grower.fixed_point import count_exponents
from dask_ensembles.boosting.round_tasks import MetricMonitor
from dask_ensembles.boosting.row_state import get_row_state, prefetch_all
from dask_ensembles.model.trees import Trees
from dask_ensembles.numerics.exact_sum import sum_exactly
from dask_ensembles.numerics.jit import compile_kernel
from dask_ensembles.numerics.keyed_random import draw_fraction
from dask_ensembles.runtime.reduction import KeyedSums
from dask_ensembles.runtime.spill import SpillAllocator
from dask_ensembles.training_data.blocks import Block, get_class_codes

LINEAR, SQUARE, EXPONENTIAL = "linear", "square", "exponential"


@dataclass(frozen=True)
class MaxAccumulator:
    """A value whose `+` takes the maximum."""

    value: float

    def __add__(self, other: MaxAccumulator) -> MaxAccumulator:
        return MaxAccumulator(max(self.value, other.value))


@dataclass(frozen=True)
class AdaBoostLoss:
    """The per-row errors, losses and weights of SAMME or AdaBoost.R2."""

    name: str | None  # the regressor's `loss`; None for classification

    @property
    def is_classification(self) -> bool:
        return self.name is None

    def compute_errors(self, learner: Trees, block: Block) -> np.ndarray:
        """Return each row's absolute error or, for classification, 1 if it is misclassified and 0 otherwise."""
        if self.is_classification:
            learner = learner._replace(values=learner.values.argmax(axis=1)[:, None].astype(np.float64))
        get_row_state(block).add_trees(learner, predictions := np.zeros((1, block.n_rows)))
        errors: np.ndarray = predictions[0] - block.targets.load_array()
        return (errors != 0).astype(np.float64) if self.is_classification else np.abs(errors)

    def compute_losses(self, errors: np.ndarray, max_error: float) -> np.ndarray:
        """Map `errors` to losses in [0, 1]."""
        ratios = np.minimum(errors / (max_error or 1), 1)
        return np.asarray(
            ratios**2 if self.name == SQUARE else -np.expm1(-ratios) if self.name == EXPONENTIAL else ratios
        )

    def compute_log_weights(self, block: Block) -> np.ndarray:
        """Return each row's log weight, which is -inf for rows that do not train."""
        state = get_row_state(block)
        scores, targets = state.scores.load_array(), block.targets
        logs = -scores[targets.load_array(), np.arange(block.n_rows)] if self.is_classification else scores[0].copy()
        if state.weights is not None:
            logs += np.log(np.maximum(state.weights.load_array(), np.finfo(np.float64).tiny))
        return logs if state.training_mask is None else np.where(state.training_mask.load_array(), logs, -np.inf)


@dataclass(frozen=True)
class _AdaBoostTask:
    loss: AdaBoostLoss

    def prefetch_arrays(self, block: Block) -> None:
        state = get_row_state(block)
        prefetch_all(block.targets, state.scores, state.weights)


@dataclass(frozen=True)
class UpdateWeightsTask(_AdaBoostTask):
    """A task that applies the learners that a block lacks. It returns metric terms, "max_log_weight" and "n_rows"."""

    first_round: int  # of `learners`
    learners: Sequence[Trees]
    round_statistics: Sequence[tuple[float, float]]  # each learner's weight and maximum error
    monitor: MetricMonitor

    def __call__(self, blocks: Iterable[Block], allocator: SpillAllocator) -> KeyedSums:
        sums, loss = KeyedSums(max_log_weight=MaxAccumulator(-np.inf)), self.loss
        for block in blocks:
            state = get_row_state(block)
            scores, start = state.scores.load_array(), (state.n_rounds or 0) - self.first_round
            for learner, (weight, max_error) in zip(self.learners[start:], self.round_statistics[start:], strict=True):
                if loss.is_classification:
                    state.add_trees(learner, scores)
                else:
                    scores -= weight * (1 - loss.compute_losses(loss.compute_errors(learner, block), max_error))
            state.n_rounds = self.first_round + len(self.learners)
            self.monitor.accumulate_block(block, scores, sums)
            if state.is_training:
                logs = loss.compute_log_weights(block)
                sums += KeyedSums(max_log_weight=MaxAccumulator(float(logs.max())), n_rows=int(np.isfinite(logs).sum()))
        return sums


@dataclass(frozen=True)
class _WeightedTask(_AdaBoostTask):
    max_log_weight: float

    def iter_weights(self, blocks: Iterable[Block]) -> Iterator[tuple[Block, np.ndarray]]:
        """Yield each training block with its row weights, scaled so that the maximum over all blocks is 1."""
        for block in blocks:
            if block.dataset == 0:
                yield block, np.exp(self.loss.compute_log_weights(block) - self.max_log_weight)


class SumWeightsTask(_WeightedTask):
    """A task that sums the row weights exactly."""

    def __call__(self, blocks: Iterable[Block], allocator: SpillAllocator) -> Fraction | int:
        return sum(sum_exactly(weights) for _, weights in self.iter_weights(blocks))


@dataclass(frozen=True)
class InitializeRootsTask(_WeightedTask):
    """A task that sets the derivatives and counts their exponents. It makes a root per class, or one for regression."""

    draws_per_weight: float | None  # None unless the rows are resampled
    key: np.uint64
    target_mean: float

    def __call__(self, blocks: Iterable[Block], allocator: SpillAllocator) -> np.ndarray:
        exponent_counts = np.zeros((1, 2, 256), np.int64)
        for block, weights in self.iter_weights(blocks):
            state, targets = get_row_state(block), block.targets.load_array()
            if self.draws_per_weight is not None:
                _draw_poisson(np.multiply(weights, self.draws_per_weight, out=weights), self.key, block.first_row)
            derivatives, order, n_roots = (
                state.derivatives.load_array(),
                state.order.load_array(),
                state.config.n_scores,
            )
            derivatives[0, :, 0] = weights if self.loss.is_classification else weights * (self.target_mean - targets)
            derivatives[0, :, 1] = weights
            roots = np.where(weights > 0, get_class_codes(targets), np.int16(n_roots))
            order[0] = np.argsort(roots, kind="stable")
            sizes = np.bincount(roots, minlength=n_roots)[:n_roots]
            state.ranges.load_array()[:n_roots] = np.column_stack([np.cumsum(sizes) - sizes, np.cumsum(sizes)])
            count_exponents(derivatives, order[0, : sizes.sum()], exponent_counts)
        return exponent_counts


@dataclass(frozen=True)
class WeightedErrorTask(_WeightedTask):
    """A task that returns a learner's "max_error", "loss" and "weight" over all training rows, sampled or not."""

    learner: Trees
    max_error: float

    def __call__(self, blocks: Iterable[Block], allocator: SpillAllocator) -> KeyedSums:
        sums = KeyedSums(max_error=MaxAccumulator(0.0))
        for block, weights in self.iter_weights(blocks):
            errors = self.loss.compute_errors(self.learner, block)
            max_error = MaxAccumulator(float(errors[get_row_state(block).training_rows].max(initial=0)))
            loss = sum_exactly(weights * self.loss.compute_losses(errors, self.max_error))
            sums += KeyedSums(max_error=max_error, loss=loss, weight=sum_exactly(weights))
        return sums


@compile_kernel
def _draw_poisson(means: np.ndarray, key: int, first_row: int) -> None:
    """Replace float64 `means` (n_rows,) with Poisson draws. Large means are split, so that exp does not underflow."""
    for row in range(means.size):
        n_parts, count = int(means[row] / 256) + 1, 0
        mean = means[row] / n_parts
        for part in range(n_parts):
            probability, draw = np.exp(-mean), 0
            remainder = draw_fraction(key + np.uint64(part), first_row + row) - probability
            while remainder > 0 and probability > 0:
                draw += 1
                probability *= mean / draw
                remainder -= probability
            count += draw if probability > 0 else int(mean)
        means[row] = count
