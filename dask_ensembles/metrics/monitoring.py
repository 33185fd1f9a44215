"""The registry's metrics on raw predictions, cheap enough to compute after every boosting round."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import softmax

from dask_ensembles.errors import InputError, format_suggestion
from dask_ensembles.metrics.accumulators import ACCUMULATORS, PredictionBatch, WeightedMean
from dask_ensembles.metrics.ndcg import accumulate_ndcg
from dask_ensembles.metrics.registry import (
    METRICS,
    NDCG_PATTERN,
    get_base_metric,
    is_higher_better,
    list_metric_names,
    resolve_alias,
)
from dask_ensembles.metrics.roc import RocAccumulator
from dask_ensembles.metrics.sketch import WeightedSketch
from dask_ensembles.model.ensemble import EXP
from dask_ensembles.runtime.reduction import KeyedSums

AUC_BINS, MAX_LOG_ODDS = 2**16, 20.0  # rows whose log odds share a bin count as tied
FIXED_POINT_MEAN_WEIGHT, MAX_FIXED_POINT_WEIGHT = 2**20, 2**36


class TrainingLoss(Protocol):
    """The part of a loss that monitoring uses. The losses import this package, so it cannot import them."""

    aggregation_type: str
    metric: str

    def compute_row_losses(self, raw_predictions: np.ndarray, targets: np.ndarray, /) -> np.ndarray: ...

    def finalize_mean(self, mean: float) -> float: ...


def compute_log_losses(raw_predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return each row's log loss from `raw_predictions` of shape (n_outputs, n_rows). Two classes have one output."""
    if len(raw_predictions) == 1:
        margins = np.where(targets, -raw_predictions[0], raw_predictions[0])
        return np.asarray(np.maximum(margins, 0) + np.log1p(np.exp(-np.abs(margins))))
    shifted = raw_predictions - raw_predictions.max(axis=0)
    return np.asarray(np.log(sum(np.exp(shifted))) - shifted[targets, np.arange(len(targets))])


@dataclass(frozen=True)
class _RawClassBatch(PredictionBatch):
    """A batch of a classifier's raw predictions, of shape (n_outputs, n_rows)."""

    def predict_classes(self) -> np.ndarray:
        return self.predictions[0] > 0 if len(self.predictions) == 1 else self.predictions.argmax(axis=0)

    def compute_log_losses(self) -> np.ndarray:
        return compute_log_losses(self.predictions, self.targets)

    def accumulate_roc(self) -> KeyedSums:
        probabilities = softmax(self.predictions, axis=0).T
        return PredictionBatch(self.targets, probabilities, self.weights, self.class_count).accumulate_roc()


@dataclass(frozen=True)
class MonitoredMetric:
    """A metric that training computes after each round.

    Values are those of `base_metric`, as checkpoints store them; `convert_value` turns them into those of `name`.
    """

    name: str
    class_count: int
    loss: TrainingLoss | None = None
    mean_weight: float = 1.0

    @property
    def base_metric(self) -> str:
        """The metric that `name` is computed from."""
        return get_base_metric(self.name)

    @property
    def higher_is_better(self) -> bool:
        """Whether larger values of `base_metric` are better."""
        return is_higher_better(self.base_metric)

    def replace_loss(self, loss: TrainingLoss) -> MonitoredMetric:
        """Return this metric with `loss` as the training loss."""
        return dataclasses.replace(self, loss=loss)

    def accumulate_terms(
        self, raw_predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray | None, starts: np.ndarray | None
    ) -> KeyedSums:
        """Accumulate `raw_predictions` of shape (n_outputs, n_rows). `starts` are a ranker's group offsets."""
        if match := NDCG_PATTERN.fullmatch(self.base_metric):
            assert starts is not None
            return KeyedSums(ndcg=accumulate_ndcg(raw_predictions[0], targets, weights, starts, int(match[1])))
        if self.base_metric not in METRICS:
            assert self.loss is not None
            losses = self.loss.compute_row_losses(raw_predictions, targets)
            return KeyedSums(loss=WeightedMean.build_from_values(losses, weights))
        keys = METRICS[self.base_metric].accumulators
        if "roc" in keys and self.class_count == 2:
            return KeyedSums(histogram=self._build_histogram(raw_predictions[0], targets, weights))
        if self.class_count:
            batch: PredictionBatch = _RawClassBatch(targets, raw_predictions, weights, self.class_count)
        else:
            has_log_link = self.loss is not None and self.loss.aggregation_type == EXP
            predictions = np.exp(raw_predictions[0]) if has_log_link else raw_predictions[0]
            batch = PredictionBatch(targets, predictions, weights, 0)
        return KeyedSums((key, ACCUMULATORS[key](batch)) for key in keys)

    def _build_histogram(self, log_odds: np.ndarray, targets: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        """Return the fixed-point weight by class and bin, flattened."""
        bins = ((log_odds + MAX_LOG_ODDS) * (AUC_BINS / 2 / MAX_LOG_ODDS)).clip(0, AUC_BINS - 1).astype(np.int64)
        if weights is not None:
            scale = FIXED_POINT_MEAN_WEIGHT / self.mean_weight
            weights = np.minimum(np.ceil(weights * scale), MAX_FIXED_POINT_WEIGHT)
        return np.bincount(bins + AUC_BINS * targets.astype(np.int64), weights, 2 * AUC_BINS).astype(np.int64)

    def compute_value(self, terms: KeyedSums) -> float:
        """Return the value of the summed `terms`, or NaN if the rows do not define it."""
        if not terms:
            return math.nan
        if "ndcg" in terms:
            return float(terms["ndcg"].value)
        if "loss" in terms and self.loss is not None:
            return self.loss.finalize_mean(terms["loss"].value)
        if "histogram" in terms:
            terms = KeyedSums(roc={1: RocAccumulator(*map(_convert_to_sketch, terms["histogram"].reshape(2, -1)))})
        return METRICS[self.base_metric].compute_score(terms, self.class_count).value


def _convert_to_sketch(histogram: np.ndarray) -> WeightedSketch:
    bins = np.flatnonzero(histogram)
    return WeightedSketch(len(bins), 0, 0, bins, {0: histogram[bins]})  # max_keys=0: the keys are sorted and unique


ACCURACY = MonitoredMetric("accuracy", class_count=2)  # valid for any class count


def resolve_scoring(name: str, loss: TrainingLoss, class_count: int, mean_weight: float = 1.0) -> MonitoredMetric:
    """Return the metric that `scoring=name` selects. `class_count` is 0 for a regressor or a ranker."""
    metric = MonitoredMetric(loss.metric if name == "loss" else resolve_alias(name), class_count, loss, mean_weight)
    is_ranker = NDCG_PATTERN.fullmatch(loss.metric)
    available = dict.fromkeys([loss.metric, *([] if is_ranker else list_metric_names(class_count))])
    if metric.base_metric not in available and not (is_ranker and NDCG_PATTERN.fullmatch(metric.name)):
        raise InputError(f"scoring={name!r} is not a metric for this model; {format_suggestion(name, available)}")
    return metric
