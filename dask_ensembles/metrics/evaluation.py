"""The result of evaluating a model."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd

from dask_ensembles.display import TabularResult, convert_to_json
from dask_ensembles.errors import format_suggestion
from dask_ensembles.metrics.registry import convert_value, get_base_metric
from dask_ensembles.model.serialization.public_names import set_public_module

_ACRONYMS = {"roc", "auc", "rmse", "mae", "mape", "r2", "ndcg"}


def format_metric_name(metric: str) -> str:
    """Return the display name of a metric, such as "ROC AUC" for "roc_auc"."""
    return " ".join(word.upper() if word.partition("@")[0] in _ACRONYMS else word for word in metric.split("_"))


@set_public_module
@dataclass(frozen=True, repr=False, eq=False)
class Evaluation(TabularResult, Mapping[str, float]):
    """A mapping from metric name to value, which prints as tables. A metric that the rows do not define is NaN.

    It also accepts aliases and scikit-learn's scorer names, such as "auc" and "neg_mean_squared_error".

    Attributes
    ----------
    n_rows : int
        The number of rows that were evaluated.
    metrics : dict
        The model's value of each metric.
    constant : dict
        The baseline's value of each metric: that of the best constant prediction, of a boosted model before its first
        tree for its own loss, or of a random order for NDCG.
    bounds : dict
        The maximum error of each value that is not exact. A baseline's key is `constant_<metric>`.
    labels : list
        The class labels; empty for a regressor or a ranker.
    confusion : ndarray of shape (n_classes, n_classes)
        The total weight by true and predicted class.
    threshold : float or None
        The probability from which the second of two classes was predicted, if one was passed.
    curves : dict
        The ROC and calibration curves, by index in `labels`.
    """

    n_rows: int
    metrics: dict[str, float]
    constant: dict[str, float]
    bounds: dict[str, float] = field(default_factory=dict)
    labels: list[object] = field(default_factory=list)
    confusion: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    threshold: float | None = None
    curves: dict[int, dict[str, list[float]]] = field(default_factory=dict)

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        """Pickle by public class name and field order, which renaming does not change."""
        scores = self.n_rows, self.metrics, self.constant, self.bounds
        return type(self), (*scores, self.labels, self.confusion, self.threshold, self.curves)

    def __getitem__(self, name: str) -> float:
        if (base_metric := get_base_metric(name)) not in self.metrics:
            raise KeyError(f"there is no metric {name!r}; {format_suggestion(str(name), self.metrics)}")
        return convert_value(name, self.metrics[base_metric])

    def __iter__(self) -> Iterator[str]:
        return iter(self.metrics)

    def __len__(self) -> int:
        return len(self.metrics)

    @property
    def confusion_matrix(self) -> pd.DataFrame:
        """The total weight by true class (rows) and predicted class (columns)."""
        return pd.DataFrame(self.confusion, pd.Index(self.labels, name="true"), pd.Index(self.labels, name="predicted"))

    @property
    def per_class(self) -> pd.DataFrame:
        """Each class's `precision`, `recall`, `f1`, fraction of the weight (`share`) and baseline F1 (`constant_f1`).

        The baseline always predicts that class, so its precision is the class's fraction and its recall is 1.
        """
        correct, true, predicted = self.confusion.diagonal(), self.confusion.sum(axis=1), self.confusion.sum(axis=0)
        with np.errstate(invalid="ignore"):
            fraction = true / true.sum()
            scores = {
                "precision": correct / predicted,
                "recall": correct / true,
                "f1": 2 * correct / (true + predicted),
            }
        return pd.DataFrame(scores | {"share": fraction, "constant_f1": 2 * fraction / (1 + fraction)}, self.labels)

    def build_metrics_table(self) -> pd.DataFrame:
        """Return the model's and the baseline's value of each metric, and any error bounds, for display."""
        table = pd.DataFrame({"model": self.metrics, "baseline": self.constant}, list(self.metrics))
        if inexact := {name: f"{bound:.2g}" for name, bound in self.bounds.items() if name in self.metrics}:
            table["exact to"] = [inexact.get(name, "") for name in self.metrics]
        return table.rename(index=format_metric_name)

    def build_class_table(self) -> pd.DataFrame:
        """Return `per_class` with the column titles to display."""
        return self.per_class.rename(columns={"share": "fraction", "constant_f1": "baseline f1"})

    def build_tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables to display, by title."""
        title = f"{self.n_rows:,} rows" + ("" if self.threshold is None else f", at a threshold of {self.threshold:g}")
        tables = {title: self.build_metrics_table()}
        if self.labels:
            tables |= {"By class": self.build_class_table(), "Confusion matrix": self.confusion_matrix}
        return tables

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes and `per_class` as JSON-compatible values; NaN becomes None."""
        payload = {"rows": self.n_rows, "metrics": self.metrics, "constant": self.constant, "bounds": self.bounds}
        if self.labels:
            payload |= {"labels": self.labels, "threshold": self.threshold, "per_class": self.per_class.to_dict("list")}
            payload |= {"confusion": self.confusion, "curves": self.curves}
        return convert_to_json(payload)

    @classmethod
    def from_dict(cls, payload: Mapping[str, Any]) -> Evaluation:
        """Rebuild an evaluation from the result of `to_dict`."""
        metrics, baseline, bounds = (
            {name: math.nan if value is None else float(value) for name, value in payload[key].items()}
            for key in ("metrics", "constant", "bounds")
        )
        labels = list(payload.get("labels", []))
        confusion = np.array(payload.get("confusion", []), np.float64).reshape(len(labels), len(labels))
        curves = {int(index): dict(curve) for index, curve in payload.get("curves", {}).items()}
        return cls(int(payload["rows"]), metrics, baseline, bounds, labels, confusion, payload.get("threshold"), curves)
