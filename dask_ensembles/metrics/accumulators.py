"""The statistics of a batch of predictions that metrics are computed from. All add up exactly, in any order."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from dask_ensembles.metrics.roc import RocAccumulator
from dask_ensembles.metrics.sketch import MAX_KEYS, WeightedSketch, encode_numbers
from dask_ensembles.numerics.exact_sum import sum_exactly
from dask_ensembles.numerics.jit import compile_kernel, make_readonly
from dask_ensembles.runtime.reduction import KeyedSums

MIN_PROBABILITY = float(np.finfo(np.float64).eps)  # scikit-learn's clipping
_SPLITTER = 2.0**27 + 1  # Veltkamp's constant, which splits a float64 into halves


@dataclass(frozen=True)
class WeightedMean:
    """An exact weighted sum and total weight."""

    total: Fraction | float  # NaN once a value was not finite
    weight: Fraction

    @classmethod
    def build_from_values(cls, values: np.ndarray, weights: np.ndarray | None) -> WeightedMean:
        """Accumulate `values` of shape (n_rows,). Without `weights`, each has weight 1."""
        terms, weight = (values, Fraction(len(values))) if weights is None else (values * weights, sum_exactly(weights))
        return cls(sum_exactly(terms) if np.isfinite(terms).all() else math.nan, weight)

    def __add__(self, other: WeightedMean) -> WeightedMean:
        return WeightedMean(self.total + other.total, self.weight + other.weight)

    @property
    def value(self) -> float:
        """The mean, or NaN if the total weight is zero."""
        return float(self.total / self.weight) if self.weight else math.nan


@dataclass(frozen=True)
class PredictionBatch:
    """Numeric targets with predictions (n_rows,), or class indices with probabilities (n_rows, n_classes)."""

    targets: np.ndarray
    predictions: np.ndarray
    weights: np.ndarray | None
    class_count: int
    threshold: float | None = None
    max_keys: int = MAX_KEYS

    def compute_mean(self, values: np.ndarray) -> WeightedMean:
        """Accumulate `values` with this batch's weights."""
        return WeightedMean.build_from_values(values, self.weights)

    def predict_classes(self) -> np.ndarray:
        """Return each row's predicted class index, applying `threshold` if there are two classes."""
        if self.class_count != 2:
            return self.predictions.argmax(axis=1)
        negative, positive = self.predictions.T
        return np.asarray(positive > negative if self.threshold is None else positive >= self.threshold)

    def compute_log_losses(self) -> np.ndarray:
        """Return each row's log loss."""
        probabilities = self.predictions.take(np.arange(0, self.predictions.size, self.class_count) + self.targets)
        return np.asarray(-np.log(probabilities.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)))

    def accumulate_roc(self) -> KeyedSums:
        """Return a `RocAccumulator` by class index; of two classes, only for the second."""
        build = RocAccumulator.build_from_probabilities
        return KeyedSums(
            (index, build(self.targets == index, self.predictions[:, index], self.weights, self.max_keys))
            for index in ([1] if self.class_count == 2 else range(self.class_count))
        )

    def accumulate_confusion(self) -> WeightedSketch:
        """Return the weights by the key `true_class * class_count + predicted_class`."""
        keys = self.targets.astype(np.int64) * self.class_count + self.predict_classes()
        return WeightedSketch.build_from_keys(keys, self.weights, self.class_count**2)

    def accumulate_moments(self) -> KeyedSums:
        """Return the weighted sums of the targets' powers 0, 1 and 2.

        Products keep their rounding errors, so that a mean far above the spread costs no precision.
        """
        targets, weights = self.targets, self.weights
        weighted = [targets] if weights is None else _multiply_exactly(weights, targets)
        squares = [*_multiply_exactly(weighted[0], targets), *(error * targets for error in weighted[1:])]
        weight = Fraction(len(targets)) if weights is None else sum_exactly(weights)
        return KeyedSums({0: weight, 1: sum(map(sum_exactly, weighted)), 2: sum(map(sum_exactly, squares))})


ACCUMULATORS: dict[str, Callable[[PredictionBatch], WeightedMean | WeightedSketch | KeyedSums]] = {
    "correct": lambda batch: batch.compute_mean(batch.predict_classes() == batch.targets),
    "confusion": lambda batch: batch.accumulate_confusion(),
    "log_loss": lambda batch: batch.compute_mean(batch.compute_log_losses()),
    "roc": lambda batch: batch.accumulate_roc(),
    "squared_error": lambda batch: batch.compute_mean(np.square(batch.predictions - batch.targets)),
    "absolute_error": lambda batch: batch.compute_mean(np.abs(batch.predictions - batch.targets)),
    "moments": lambda batch: batch.accumulate_moments(),
    "targets": lambda batch: WeightedSketch.build_from_keys(encode_numbers(batch.targets), batch.weights),
}


def _multiply_exactly(first: np.ndarray, second: np.ndarray) -> list[np.ndarray]:
    """Return the rounded products and their rounding errors."""
    product, error = np.empty((2, len(first)))
    _compute_two_product(make_readonly(np.asarray(first, np.float64)), make_readonly(second), product, error)
    return [product, error]


@compile_kernel
def _compute_two_product(first: np.ndarray, second: np.ndarray, product: np.ndarray, error: np.ndarray) -> None:
    """Fill `product` and `error` by Dekker's algorithm: 26-bit halves multiply exactly. All are float64 (n,)."""
    for i in range(first.size):
        a, b = first[i], second[i]
        a_high, b_high = a * _SPLITTER - (a * _SPLITTER - a), b * _SPLITTER - (b * _SPLITTER - b)
        a_low, b_low = a - a_high, b - b_high
        product[i] = a * b
        error[i] = a_high * b_high - a * b + a_high * b_low + a_low * b_high + a_low * b_low
