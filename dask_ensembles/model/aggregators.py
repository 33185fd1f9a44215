"""The aggregators of gradient boosting, forests, AdaBoost and isolation forests."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from dask_ensembles.model.encoding import EncodedRows
from dask_ensembles.model.ensemble import EXP, LOG_ODDS, MEAN, SUM, Aggregator, Chunk

VOTES, MEDIAN, ISOLATION = "weighted votes", "weighted median", "isolation"  # aggregation types, as stored in files
_MEDIAN_BATCH_ROWS = 4096


class SumAggregator(Aggregator):
    """Gradient boosting with the identity link. Each round has one tree per output."""

    is_additive = True
    link = "identity"

    @property
    def trees_per_round(self) -> int:
        return len(self.baseline)

    def is_consistent(self, n_trees: int) -> bool:
        return (self.classes is not None) == (self.link == "logit") and super().is_consistent(n_trees)

    def transform_predictions(self, raw_predictions: np.ndarray, n_trees: int | np.ndarray) -> np.ndarray:
        return np.array(raw_predictions[0])


class ExpAggregator(SumAggregator):
    """Gradient boosting with the log link."""

    link = "log"

    def transform_predictions(self, raw_predictions: np.ndarray, n_trees: int | np.ndarray) -> np.ndarray:
        return np.asarray(np.exp(raw_predictions[0]))


class LogOddsAggregator(SumAggregator):
    """Gradient boosting with the logit link for two classes, and the multinomial logit for more."""

    link = "logit"

    def transform_predictions(self, raw_predictions: np.ndarray, n_trees: int | np.ndarray) -> np.ndarray:
        is_binary = len(raw_predictions) == 1
        scores = np.vstack([np.zeros_like(raw_predictions), raw_predictions]) if is_binary else raw_predictions
        return normalize_probabilities(np.exp(scores - scores.max(axis=0)))


class MeanAggregator(Aggregator):
    """The mean of a forest's trees. For two classes, a leaf holds only the probability of the second."""

    is_additive = is_average = True
    link = "identity"

    def transform_predictions(self, raw_predictions: np.ndarray, n_trees: int | np.ndarray) -> np.ndarray:
        means = raw_predictions / n_trees
        if self.classes is None:
            return np.asarray(means[0])
        return normalize_probabilities(np.vstack([1 - means, means]).clip(0, 1) if len(means) == 1 else means)


ADDITIVE_AGGREGATORS: dict[str, type[Aggregator]] = {
    SUM: SumAggregator,
    EXP: ExpAggregator,
    LOG_ODDS: LogOddsAggregator,
    MEAN: MeanAggregator,
}


class WeightedVoteAggregator(Aggregator):
    """AdaBoost's SAMME vote. A leaf holds its tree's weight for the predicted class, and 0 for the others."""

    def is_consistent(self, n_trees: int) -> bool:
        return self.classes is not None and self.baseline.shape == self.classes.shape

    def compute_decision_scores(self, raw_predictions: np.ndarray, n_trees: int) -> np.ndarray:
        centered = _center_votes(raw_predictions)
        return centered[1] - centered[0] if len(centered) == 2 else centered.T.copy()

    def transform_predictions(self, raw_predictions: np.ndarray, n_trees: int | np.ndarray) -> np.ndarray:
        return normalize_probabilities(np.exp(_center_votes(raw_predictions) / (len(raw_predictions) - 1)))


@dataclass(frozen=True, eq=False)
class WeightedMedianAggregator(Aggregator):
    """The weighted median of AdaBoost.R2. Raw predictions have one output for each tree."""

    weights: np.ndarray = field(default_factory=lambda: np.empty(0))  # (n_trees,)

    @property
    def leaf_width(self) -> int:
        return 1

    def is_consistent(self, n_trees: int) -> bool:
        return self.classes is None and self.baseline.shape == self.weights.shape == (n_trees,)

    def add_chunk(self, chunk: Chunk, first_tree: int, rows: EncodedRows, raw_predictions: np.ndarray) -> None:
        super().add_chunk(chunk, first_tree, rows, raw_predictions[first_tree : first_tree + chunk.n_trees])

    def transform_predictions(self, raw_predictions: np.ndarray, n_trees: int | np.ndarray) -> np.ndarray:
        by_row, medians = raw_predictions[: int(n_trees)].T, np.empty(raw_predictions.shape[1])
        for start in range(0, len(medians), _MEDIAN_BATCH_ROWS):
            batch = np.ascontiguousarray(by_row[start : start + _MEDIAN_BATCH_ROWS])
            order, rows = np.argsort(batch, axis=1), np.arange(len(batch))
            cumulative_weights = np.cumsum(self.weights[order], axis=1)
            median_ranks = (cumulative_weights >= cumulative_weights[:, -1:] / 2).argmax(axis=1)
            medians[start : start + len(batch)] = batch[rows, order[rows, median_ranks]]
        return medians


@dataclass(frozen=True, eq=False)
class IsolationAggregator(Aggregator):
    """An isolation forest's negated anomaly score. A leaf holds its path length divided by the expected length."""

    threshold: float = -0.5  # scikit-learn's `offset_`

    def is_consistent(self, n_trees: int) -> bool:
        return self.classes is None and self.baseline.shape == (1,) and math.isfinite(self.threshold)

    def compute_importances(self, chunks: Sequence[Chunk]) -> np.ndarray:
        raise AttributeError("an isolation forest has no feature_importances_, as its splits are random")

    def transform_predictions(self, raw_predictions: np.ndarray, n_trees: int | np.ndarray) -> np.ndarray:
        return np.asarray(-np.exp2(-raw_predictions[0] / n_trees))

    def compute_decision_scores(self, raw_predictions: np.ndarray, n_trees: int) -> np.ndarray:
        return np.asarray(self.transform_predictions(raw_predictions, n_trees) - self.threshold)


def normalize_probabilities(weights: np.ndarray) -> np.ndarray:
    """Convert non-negative `weights` (n_classes, n_rows) to probabilities (n_rows, n_classes)."""
    # The built-in sum, because the rounding of NumPy's depends on the array's shape.
    return np.ascontiguousarray((weights / sum(weights)).T)


def _center_votes(votes: np.ndarray) -> np.ndarray:
    """Return the SAMME decision function, which sums to 0 over the classes, from `votes` (n_classes, n_rows)."""
    return np.asarray((len(votes) * votes / sum(votes) - 1) / (len(votes) - 1))


def compute_margins(probabilities: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return each row's AdaBoost margin: the vote fraction of its class `codes[row]` minus the largest other one."""
    logs, rows, n_classes = np.log(probabilities), np.arange(len(codes)), probabilities.shape[1]
    true_class_logs = logs[rows, codes]
    logs[rows, codes] = -np.inf
    return np.asarray((true_class_logs - logs.max(axis=1)) * (n_classes - 1) ** 2 / n_classes).clip(-1, 1)
