"""Compute a model's metrics: in one pass over data of any size, or with scikit-learn for `score` in memory."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import accuracy_score, r2_score

from dask_ensembles.dataset.groups import find_group_starts
from dask_ensembles.dataset.partitions import Batch, Partition, RowRange
from dask_ensembles.dataset.targets import (
    GROUP,
    TargetReader,
    find_class_indices,
    get_class_logical_type,
    is_number,
    read_groups,
    read_labels,
    read_numbers,
    read_weights,
)
from dask_ensembles.errors import InputError, format_suggestion
from dask_ensembles.inspection.context import PredictionContext
from dask_ensembles.io.arrow_types import get_logical_type
from dask_ensembles.io.memory import wrap_column
from dask_ensembles.losses.base import Loss
from dask_ensembles.losses.ranking import MAX_RELEVANCE
from dask_ensembles.meta.held_out import HeldOutRows
from dask_ensembles.metrics.accumulators import WeightedMean
from dask_ensembles.metrics.evaluation import Evaluation
from dask_ensembles.metrics.ndcg import accumulate_ndcg
from dask_ensembles.metrics.registry import NDCG_PATTERN, Score, get_base_metric, list_metric_names
from dask_ensembles.metrics.summary import MetricSummary, summarize_predictions
from dask_ensembles.model.encoding import EncodedRows
from dask_ensembles.model.ensemble import Aggregator
from dask_ensembles.model.prediction.predictor import Predictor
from dask_ensembles.runtime.base import TaskContext
from dask_ensembles.runtime.reduction import KeyedSums

NDCG_CUTOFFS = 1, 3, 5, 10


class TargetBatch(NamedTuple):
    """The ground truth of a batch. Each array has shape (n_rows,)."""

    targets: np.ndarray
    weights: np.ndarray | None
    groups: np.ndarray | None


@dataclass(frozen=True)
class Evaluator:
    """The metrics to compute for a model on a dataset: all that apply, or only `selected_metric`."""

    predictor: Predictor
    target_reader: TargetReader
    default_metric: str  # the closest to the training objective
    fitted_loss: Loss | None = None
    threshold: float | None = None
    selected_metric: str | None = None

    def __post_init__(self) -> None:
        if self.threshold is not None and self._n_classes != 2:
            raise InputError(f"threshold={self.threshold!r} requires a classifier of two classes")
        if self.threshold is not None and not (is_number(self.threshold) and 0 <= self.threshold <= 1):
            raise InputError(f"threshold must be a probability, from 0 to 1; got {self.threshold!r}")
        if self.is_grouped and self._n_classes > 2:
            raise InputError(f"NDCG by group needs one score per row, but the model has {self._n_classes} classes")
        if self._is_ranker and not self.is_grouped:
            raise InputError("a ranker is evaluated within groups; pass group= a column name or values")

    @property
    def is_grouped(self) -> bool:
        """Whether the dataset has query groups."""
        return GROUP in self.target_reader.auxiliary_columns

    @property
    def ndcg_cutoffs(self) -> tuple[int, ...]:
        """Each `k` for which NDCG is computed."""
        if self.selected_metric is None:
            return NDCG_CUTOFFS if self.is_grouped else ()
        return (int(match[1]),) if (match := NDCG_PATTERN.fullmatch(self.selected_metric)) else ()

    @property
    def _n_classes(self) -> int:
        return 0 if self.predictor.aggregator.classes is None else len(self.predictor.aggregator.classes)

    @property
    def _is_ranker(self) -> bool:
        return bool(NDCG_PATTERN.fullmatch(self.default_metric))

    @property
    def _is_hard_vote(self) -> bool:
        """Whether the predictions are vote fractions, for which the log loss is undefined."""
        return self.default_metric == "accuracy"

    def select_metric(self, scoring: str | None) -> Evaluator:
        """Return an evaluator of only the base metric of `scoring`. Raise if it does not apply."""
        name = str(scoring or (f"ndcg@{NDCG_CUTOFFS[-1]}" if self.is_grouped else self.default_metric))
        name = self.default_metric if name == "loss" else get_base_metric(name)
        available = dict.fromkeys(
            [self.default_metric, *([] if self._is_ranker else list_metric_names(self._n_classes))]
        )
        if name not in available and not (self.is_grouped and NDCG_PATTERN.fullmatch(name)):
            raise InputError(f"scoring={scoring!r} is not a metric of this model; {format_suggestion(name, available)}")
        if name == "log_loss" and self._is_hard_vote:
            raise InputError("scoring='log_loss' needs probabilities, but the model counts votes; use 'accuracy'")
        if self.threshold is not None and not name.endswith("accuracy"):
            raise InputError(
                f"threshold={self.threshold!r} has no effect on {name}; use scoring='accuracy' or 'balanced_accuracy'"
            )
        if self.is_grouped and not NDCG_PATTERN.fullmatch(name):
            raise InputError(f"group has no effect on {name}; use scoring='ndcg@k'")
        return dataclasses.replace(self, selected_metric=name)

    def read_targets(self, batch: Batch) -> TargetBatch:
        """Read and validate the targets, weights and groups of `batch`."""
        reader = self.target_reader
        targets, weights = reader.read_targets(batch)
        if self.fitted_loss and reader.target:
            self.fitted_loss.check_targets(batch, reader.target, targets)
        if not self.ndcg_cutoffs:
            return TargetBatch(targets, weights, None)
        if not 0 <= targets.min() <= targets.max() <= MAX_RELEVANCE:
            raise InputError(
                f"NDCG needs relevances from 0 to {MAX_RELEVANCE}, but {batch.get_source_name()} has y from "
                f"{targets.min():g} to {targets.max():g}"
            )
        return TargetBatch(targets, weights, read_groups(batch, str(reader.auxiliary_columns[GROUP])))

    def summarize_batch(
        self, truth: TargetBatch, rows: EncodedRows, raw_predictions: np.ndarray, predictions: np.ndarray
    ) -> MetricSummary:
        """Accumulate the metrics of one batch, except NDCG, whose groups may span batches."""
        if self._is_ranker:
            return MetricSummary(rows.n_rows, KeyedSums())
        name, loss, selected = self.default_metric, self.fitted_loss, self.selected_metric
        summary = summarize_predictions(
            truth.targets, predictions, truth.weights, threshold=self.threshold, only=selected
        )
        if loss and name not in list_metric_names(self._n_classes) and selected in (None, name):
            baseline = [] if selected else [self.predictor.aggregator.initialize_predictions(rows)]
            summary.terms["loss"] = _accumulate_loss(loss, [raw_predictions, *baseline], truth.targets, truth.weights)
        return summary

    def compute_extra_scores(self, summary: MetricSummary) -> dict[str, Score]:
        """Return the scores that the registry does not compute: NDCG, the fitted loss and an undefined log loss."""
        scores = {f"ndcg@{k}": Score(*(mean.value for mean in summary.terms[k].values())) for k in self.ndcg_cutoffs}
        if self._is_hard_vote:
            scores["log_loss"] = Score(math.nan)
        return scores | compute_loss_scores(self.fitted_loss, summary)

    def compute_value(self, summary: MetricSummary) -> float:
        """Return the value of `selected_metric`."""
        return (summary.compute_scores() | self.compute_extra_scores(summary))[str(self.selected_metric)].value


class MetricAccumulator:
    """The summary of one partition's batches, which arrive in order. A batch's last group may continue in the next."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._summary: MetricSummary | None = None
        self._ndcg = KeyedSums()  # by cutoff, the mean of the model and any baseline
        self._pending = [np.empty(0, np.uint64), *np.empty((3, 0))]  # groups, scores, targets and weights

    def add_batch(self, truth: TargetBatch, rows: EncodedRows, raw_predictions: np.ndarray) -> None:
        """Add the next batch of the partition."""
        predictions = self._evaluator.predictor.transform_predictions(raw_predictions)
        summary = self._evaluator.summarize_batch(truth, rows, raw_predictions, predictions)
        self._summary = summary if self._summary is None else self._summary + summary
        if truth.groups is not None:
            weights = np.ones(rows.n_rows) if truth.weights is None else truth.weights
            arrays = truth.groups, predictions.reshape(rows.n_rows, -1)[:, -1], truth.targets, weights
            self._pending = [np.concatenate(pair) for pair in zip(self._pending, arrays, strict=True)]
            self._flush_groups(find_group_starts(self._pending[0])[:-1])

    def build_summary(self) -> MetricSummary:
        """Return the summary of all batches, after the last has been added."""
        assert self._summary is not None
        if self._evaluator.ndcg_cutoffs:
            self._flush_groups(find_group_starts(self._pending[0]))
            self._summary.terms.update(self._ndcg)
        return self._summary

    def _flush_groups(self, starts: np.ndarray) -> None:
        """Accumulate the NDCG of the pending groups with offsets `starts`. The baseline ties all scores."""
        _, scores, targets, weights = (array[: starts[-1]] for array in self._pending)
        self._pending = [array[starts[-1] :].copy() for array in self._pending]
        rankings = [scores] if self._evaluator.selected_metric else [scores, np.zeros(len(scores))]
        self._ndcg += KeyedSums(
            (k, KeyedSums(enumerate(accumulate_ndcg(ranking, targets, weights, starts, k) for ranking in rankings)))
            for k in self._evaluator.ndcg_cutoffs
        )


def evaluate_model(context: PredictionContext, evaluator: Evaluator) -> Evaluation:
    """Compute every metric in one pass over the dataset of `context`."""
    summary = context.sum_over_partitions(partial(_summarize_partition, evaluator), "Evaluating")
    return summary.build_evaluation(context.ensemble.aggregator.classes, evaluator.compute_extra_scores(summary))


def _summarize_partition(evaluator: Evaluator, partition: Partition, context: TaskContext) -> MetricSummary:
    predictor, accumulator = evaluator.predictor, MetricAccumulator(evaluator)
    for batch in predictor.encoder.read_monitored_batches(partition, context, evaluator.target_reader.columns):
        truth, rows = evaluator.read_targets(batch), predictor.encoder(batch)
        accumulator.add_batch(truth, rows, predictor.predict_rows(rows, context))
    return accumulator.build_summary()


def summarize_held_out(aggregator: Aggregator, n_trees: int, loss: Loss | None, held_out: HeldOutRows) -> MetricSummary:
    """Accumulate every metric, and `loss` if the registry lacks it, for one block's rows in a validation fold."""
    _, rows, raw_predictions, targets, weights = held_out
    summary = summarize_predictions(targets, aggregator.transform_predictions(raw_predictions, n_trees), weights)
    if loss and loss.metric not in list_metric_names(0 if aggregator.classes is None else len(aggregator.classes)):
        baseline = aggregator.initialize_predictions(rows)
        summary.terms["loss"] = _accumulate_loss(loss, [raw_predictions, baseline], targets, weights)
    return summary


def _accumulate_loss(
    loss: Loss, raw_arrays: Sequence[np.ndarray], targets: np.ndarray, weights: np.ndarray | None
) -> KeyedSums:
    """Return the mean loss of each array of raw predictions, by position: the model's, then any baseline's."""
    losses = (loss.compute_row_losses(raw_predictions, targets) for raw_predictions in raw_arrays)
    return KeyedSums(enumerate(WeightedMean.build_from_values(values, weights) for values in losses))


def compute_loss_scores(loss: Loss | None, summary: MetricSummary) -> dict[str, Score]:
    """Return the score of `loss` by its metric name, or nothing if `summary` did not accumulate it."""
    if loss is None or "loss" not in summary.terms:
        return {}
    return {loss.metric: Score(*(float(loss.finalize_mean(mean.value)) for mean in summary.terms["loss"].values()))}


def compute_accuracy(classes: np.ndarray, y: object, predictions: np.ndarray, sample_weight: object) -> float:
    """Return the accuracy of in-memory predictions, with `y` and `sample_weight` read as `fit` reads them.

    A label that is not in `classes` counts as a wrong prediction, as a fold of a cross-validation requires.
    """

    def read_class_indices(batch: Batch, name: str) -> np.ndarray:
        codes, labels = read_labels(batch, name)
        if (label_type := get_logical_type(labels.type)) != (class_type := get_class_logical_type(classes)):
            raise InputError(
                f"y holds {label_type or labels.type}, but the model's classes are {class_type or 'intervals'}"
            )
        return find_class_indices(classes, labels).take(codes)

    predicted_indices = pd.Index(classes, classes.dtype).get_indexer(pd.Index(predictions, predictions.dtype))
    true_indices = _read_column(y, "y", read_class_indices)
    return float(accuracy_score(true_indices, predicted_indices, sample_weight=_read_sample_weight(sample_weight)))


def compute_r2(y: object, predictions: np.ndarray, sample_weight: object) -> float:
    """Return the R² of in-memory predictions, with `y` and `sample_weight` read as `fit` reads them."""
    targets = _read_column(y, "y", lambda batch, name: read_numbers(batch, name, "target"))
    return float(r2_score(targets, predictions, sample_weight=_read_sample_weight(sample_weight)))


def _read_sample_weight(sample_weight: object) -> np.ndarray | None:
    return None if sample_weight is None else _read_column(sample_weight, "sample_weight", read_weights)


def _read_column(column: object, name: str, read_batch: Callable[[Batch, str], np.ndarray]) -> np.ndarray:
    fragment = wrap_column(column, name)
    if not fragment.n_rows:
        raise InputError(f"{name} has no rows")
    batches = Partition([RowRange(fragment, 0, fragment.n_rows)], 0, fragment.n_rows).read_batches(None, [name])
    return np.concatenate([read_batch(batch, name) for batch in batches])
