"""The definition of every metric, and the names that `scoring` and `evaluate` accept."""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from dask_ensembles.metrics.roc import RocAccumulator
from dask_ensembles.runtime.reduction import KeyedSums

MAX_ROC_CLASSES = 32
NDCG_PATTERN = re.compile(r"ndcg@([1-9]\d{0,5})")
_MOMENT_ROUNDING = 2.0**-100  # relative to the second moment, a smaller variance is rounding error


class Score(NamedTuple):
    """A metric's value for the model and for the baseline, each with a bound on its error."""

    value: float
    baseline: float = math.nan
    bound: float = 0.0
    baseline_bound: float = 0.0


class Metric(NamedTuple):
    """The definition of a metric."""

    compute_score: Callable[[KeyedSums, int], Score]  # from the accumulators and the class count
    accumulators: tuple[str, ...]  # the keys of ACCUMULATORS that the value requires
    higher_is_better: bool


def build_confusion_matrix(terms: KeyedSums, class_count: int) -> np.ndarray:
    """Return the total weight by true and predicted class; zeros if `terms` has no confusion accumulator."""
    matrix = np.zeros((class_count, class_count))
    if sketch := terms.get("confusion"):
        matrix.flat[sketch.keys] = sketch.weights
    return matrix


def _compute_class_fractions(terms: KeyedSums, class_count: int) -> np.ndarray:
    """Return the weight fraction of each class that is present, or one NaN if there is none."""
    totals = build_confusion_matrix(terms, class_count).sum(axis=1) if "confusion" in terms else np.zeros(1)
    return totals[totals > 0] / totals.sum() if totals.any() else np.array([math.nan])


def _score_accuracy(terms: KeyedSums, class_count: int) -> Score:
    return Score(terms["correct"].value, float(_compute_class_fractions(terms, class_count).max()))


def _score_balanced_accuracy(terms: KeyedSums, class_count: int) -> Score:
    matrix = build_confusion_matrix(terms, class_count)
    totals = matrix.sum(axis=1)
    recalls = matrix.diagonal()[totals > 0] / totals[totals > 0]
    return Score(float(recalls.mean()), 1 / len(recalls)) if len(recalls) else Score(math.nan)


def _score_log_loss(terms: KeyedSums, class_count: int) -> Score:
    fractions = _compute_class_fractions(terms, class_count)
    return Score(terms["log_loss"].value, abs(math.fsum(fractions * np.log(fractions))))


def _score_area(
    compute_area: Callable[[RocAccumulator], tuple[float, ...]], terms: KeyedSums, class_count: int
) -> Score:
    """Return the unweighted mean of `compute_area` over the classes for which it is defined."""
    areas = [compute_area(roc) for roc in terms["roc"].values() if roc.is_defined]
    return Score(*np.mean(areas, axis=0).tolist()) if areas else Score(math.nan)


def _compute_variance(terms: KeyedSums) -> float:
    """Return the targets' weighted variance, or NaN if it was not accumulated or they have no weight."""
    if not (moments := terms.get("moments")) or not (weight := moments[0]):
        return math.nan
    variance = float(moments[2] / weight - (moments[1] / weight) ** 2)
    return variance if variance > _MOMENT_ROUNDING * moments[2] / weight else 0.0


def _score_rmse(terms: KeyedSums, class_count: int) -> Score:
    return Score(terms["squared_error"].value ** 0.5, _compute_variance(terms) ** 0.5)


def _score_mae(terms: KeyedSums, class_count: int) -> Score:
    baseline, bound = terms["targets"].compute_median_deviation() if "targets" in terms else (math.nan, 0.0)
    return Score(terms["absolute_error"].value, baseline, baseline_bound=bound)


def _score_r2(terms: KeyedSums, class_count: int) -> Score:
    variance = _compute_variance(terms)
    return Score(1 - terms["squared_error"].value / variance if variance else math.nan, 0.0)


_CLASSIFICATION = {
    "accuracy": Metric(_score_accuracy, ("correct",), True),
    "balanced_accuracy": Metric(_score_balanced_accuracy, ("confusion",), True),
    "log_loss": Metric(_score_log_loss, ("log_loss",), False),
}
_AREAS = {
    "roc_auc": Metric(partial(_score_area, RocAccumulator.compute_roc_auc), ("roc",), True),
    "average_precision": Metric(partial(_score_area, RocAccumulator.compute_average_precision), ("roc",), True),
}
_REGRESSION = {
    "rmse": Metric(_score_rmse, ("squared_error",), False),
    "mae": Metric(_score_mae, ("absolute_error",), False),
    "r2": Metric(_score_r2, ("squared_error", "moments"), True),
}
METRICS = _CLASSIFICATION | _AREAS | _REGRESSION
_ALIASES = {"auc": "roc_auc", "ndcg": "ndcg@10"}
# scikit-learn's scorers, each the negated power of a metric.
_NEGATED = {
    "neg_log_loss": ("log_loss", 1),
    "neg_root_mean_squared_error": ("rmse", 1),
    "neg_mean_squared_error": ("rmse", 2),
    "neg_mean_absolute_error": ("mae", 1),
}


def list_metric_names(class_count: int) -> list[str]:
    """List the metrics of a classifier, or of a regressor if `class_count` is 0."""
    if not class_count:
        return list(_REGRESSION)
    return [*_CLASSIFICATION, *(_AREAS if class_count <= MAX_ROC_CLASSES else ())]


def resolve_alias(name: str) -> str:
    """Return the canonical name for an alias such as "auc", and any other name unchanged."""
    return _ALIASES.get(name, name)


def get_base_metric(name: str) -> str:
    """Return the name of the metric that `name` is computed from, such as "rmse" for "neg_mean_squared_error"."""
    return _NEGATED[name][0] if name in _NEGATED else resolve_alias(name)


def convert_value(name: str, base_value: float) -> float:
    """Convert a value of `get_base_metric(name)` to a value of `name`."""
    return -(base_value ** _NEGATED[name][1]) if name in _NEGATED else base_value


def is_higher_better(name: str) -> bool:
    """Return whether larger values of `name` are better. An unregistered name is a training loss."""
    name = resolve_alias(name)
    return METRICS[name].higher_is_better if name in METRICS else name in _NEGATED or bool(NDCG_PATTERN.fullmatch(name))
