"""The accumulators of all metrics over some rows, and the `Evaluation` that follows from them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dask_ensembles.metrics.accumulators import ACCUMULATORS, PredictionBatch
from dask_ensembles.metrics.evaluation import Evaluation
from dask_ensembles.metrics.registry import METRICS, Score, build_confusion_matrix, list_metric_names
from dask_ensembles.metrics.sketch import MAX_KEYS
from dask_ensembles.runtime.reduction import KeyedSums

SINGLE_METRIC_KEYS = 2**11  # permutation importance holds hundreds of such summaries


@dataclass(frozen=True)
class MetricSummary:
    """The accumulators of some rows, by key of `ACCUMULATORS`. Summaries of disjoint rows add up exactly."""

    row_count: int
    terms: KeyedSums
    class_count: int = 0
    threshold: float | None = None

    def __add__(self, other: MetricSummary) -> MetricSummary:
        row_count = self.row_count + other.row_count
        return MetricSummary(row_count, self.terms + other.terms, self.class_count, self.threshold)

    def compute_scores(self) -> dict[str, Score]:
        """Compute every metric whose accumulators are present."""
        return {
            name: METRICS[name].compute_score(self.terms, self.class_count)
            for name in list_metric_names(self.class_count)
            if self.terms.keys() >= set(METRICS[name].accumulators)
        }

    def build_evaluation(
        self, classes: np.ndarray | None = None, extra_scores: Mapping[str, Score] | None = None
    ) -> Evaluation:
        """Return every metric and `extra_scores`. Without `classes`, the labels are the class indices."""
        scores = {**self.compute_scores(), **(extra_scores or {})}
        bounds = {name: score.bound for name, score in scores.items()}
        bounds |= {f"constant_{name}": score.baseline_bound for name, score in scores.items()}
        return Evaluation(
            self.row_count,
            {name: score.value for name, score in scores.items()},
            {name: score.baseline for name, score in scores.items()},
            {name: bound for name, bound in bounds.items() if bound > 0},
            list(range(self.class_count)) if classes is None else classes.tolist(),
            build_confusion_matrix(self.terms, self.class_count),
            self.threshold,
            {index: roc.compute_curves() for index, roc in self.terms.get("roc", {}).items() if roc.is_defined},
        )


def summarize_predictions(
    targets: np.ndarray,
    predictions: np.ndarray,
    weights: np.ndarray | None = None,
    *,
    threshold: float | None = None,
    only: str | None = None,
) -> MetricSummary:
    """Accumulate every metric, or just the value of the metric `only`. The shapes are those of `PredictionBatch`."""
    class_count = predictions.shape[1] if predictions.ndim == 2 else 0
    targets = np.asarray(targets, np.int64 if class_count else np.float64)
    max_keys = SINGLE_METRIC_KEYS if only else MAX_KEYS
    batch = PredictionBatch(targets, predictions, weights, class_count, threshold, max_keys)
    names = [name for name in list_metric_names(class_count) if only in (None, name)]
    keys = {key for name in names for key in METRICS[name].accumulators}
    if only is None and not class_count:
        keys.add("targets")  # for the baseline's MAE
    terms = KeyedSums((key, ACCUMULATORS[key](batch)) for key in keys)
    return MetricSummary(len(targets), terms, class_count, threshold)
