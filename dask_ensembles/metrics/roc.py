"""ROC, average precision and calibration of one class against the rest."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dask_ensembles.metrics.sketch import WeightedSketch, decode_probabilities, encode_probabilities

ROC_POINTS, CALIBRATION_POINTS = 100, 15


@dataclass(frozen=True)
class RocAccumulator:
    """The weights of the negative and of the positive rows, by predicted probability.

    Rows with the same key count as tied, so each area is returned with a bound on the resulting error.
    """

    negatives: WeightedSketch
    positives: WeightedSketch

    @classmethod
    def build_from_probabilities(
        cls, is_positive: np.ndarray, probabilities: np.ndarray, weights: np.ndarray | None, max_keys: int
    ) -> RocAccumulator:
        """Accumulate rows whose arrays have shape (n_rows,), in at most `max_keys` bins per class."""
        keys = encode_probabilities(probabilities)
        negatives, positives = (
            WeightedSketch.build_from_keys(keys.take(rows), None if weights is None else weights.take(rows), max_keys)
            for rows in (np.flatnonzero(~is_positive), np.flatnonzero(is_positive))
        )
        return cls(negatives, positives)

    def __add__(self, other: RocAccumulator) -> RocAccumulator:
        return RocAccumulator(self.negatives + other.negatives, self.positives + other.positives)

    @property
    def _shift(self) -> int:
        return max(self.negatives.shift, self.positives.shift)

    @cached_property
    def _steps(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The probabilities in descending order, and the negative and positive weight at each."""
        sketches, shift = (self.negatives, self.positives), self._shift
        keys = np.concatenate([sketch.keys >> (shift - sketch.shift) for sketch in sketches])
        order = np.argsort(keys, kind="stable")
        is_new, indices = np.append(True, keys[order[1:]] != keys[order[:-1]])[: len(keys)], np.empty_like(order)
        keys, indices[order] = keys[order[is_new]], np.cumsum(is_new) - 1
        negative, positive = (
            np.bincount(sketch_indices, sketch.weights, len(keys))
            for sketch_indices, sketch in zip(np.split(indices, [len(self.negatives.keys)]), sketches, strict=True)
        )
        filled = np.flatnonzero(negative + positive)[::-1]
        return decode_probabilities((keys[filled] << shift) + (1 << shift) // 2), negative[filled], positive[filled]

    @property
    def is_defined(self) -> bool:
        """Whether both negative and positive rows have weight."""
        return bool(self.negatives.weights.any() and self.positives.weights.any())

    def compute_roc_auc(self) -> tuple[float, float, float]:
        """Return the area, the baseline's area, and the error bound."""
        negative, positive = (weights / weights.sum() for weights in self._steps[1:])
        tied = float((negative * positive).sum()) / 2
        return min(float((negative * np.cumsum(positive)).sum()) - tied, 1.0), 0.5, tied if self._shift else 0.0

    def compute_average_precision(self) -> tuple[float, float, float]:
        """Return the average precision, the baseline's, and the error bound.

        The thresholds are the positives' keys, which are often few enough to be exact.
        """
        shift, is_filled = self._shift, self.positives.weights > 0
        keys = self.positives.keys[is_filled][::-1] >> (shift - self.positives.shift)
        positive = self.positives.weights[is_filled][::-1]
        true, above = np.cumsum(positive), np.append(np.cumsum(self.negatives.weights[::-1])[::-1], 0)
        negative_keys = self.negatives.keys >> (shift - self.negatives.shift)
        max_false, min_false = (above[negative_keys.searchsorted(keys, side)] for side in ("left", "right"))
        value, best = (float((positive * true / (true + false)).sum() / true[-1]) for false in (max_false, min_false))
        worst = value
        if self.positives.shift:  # the positives of one key may have distinct probabilities
            before = np.where(max_false > 0, np.append(0, true[:-1]) + max_false, 1)
            worst = float(1 - (max_false * np.log1p(positive / before)).sum() / true[-1])
        return value, float(true[-1] / (true[-1] + above[0])), max(best - value, value - worst) if shift else 0.0

    def compute_curves(self) -> dict[str, list[float]]:
        """Return the points of the ROC curve and of the calibration curve, whose bins have equal weight."""
        probability, negative, positive = self._steps
        false, true = (np.append(0, np.cumsum(weights)) / weights.sum() for weights in (negative, positive))
        points = np.unique(np.searchsorted(false + true, np.linspace(0, false[-1] + true[-1], ROC_POINTS)))
        weight = negative + positive
        bins = ((np.cumsum(weight) - weight / 2) / weight.sum() * CALIBRATION_POINTS).astype(np.int64)
        total, predicted, observed = (np.bincount(bins, terms) for terms in (weight, weight * probability, positive))
        filled = np.flatnonzero(total)[::-1]
        return {
            "false_positive_rate": false[points].tolist(),
            "true_positive_rate": true[points].tolist(),
            "predicted": (predicted[filled] / total[filled]).tolist(),
            "observed": (observed[filled] / total[filled]).tolist(),
        }
