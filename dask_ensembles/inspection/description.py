"""Describe a fitted model without data: its columns, settings, trees, learning curves and timings."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dask_ensembles.display import TabularResult, convert_to_json, format_value
from dask_ensembles.features.schema import Feature, Schema
from dask_ensembles.metrics.evaluation import Evaluation, format_metric_name
from dask_ensembles.model.ensemble import Ensemble
from dask_ensembles.model.tree_structure import compute_tree_depth, iter_trees
from dask_ensembles.model.trees import Trees
from dask_ensembles.progress import PHASE_TITLES

MAX_CURVE_ROWS = 11


@dataclass(frozen=True, repr=False, eq=False)
class Description(TabularResult):
    """The result of `describe()`, which prints as tables.

    Attributes
    ----------
    estimator : str
        The estimator's class name.
    target : str or None
        The name of the target column.
    labels : list or None
        The class labels of a classifier.
    columns : pandas.DataFrame
        How each column was read, and its fraction of the gain.
    settings : dict
        The parameters, with the values that the fit resolved for "auto" and for the seed.
    n_members : int
        The number of trees or other members.
    trees : pandas.DataFrame
        The `leaves` and `depth` of each tree.
    curves : dict of pandas.DataFrame
        By metric, the learning curves, with a column for each dataset.
    out_of_bag : Evaluation or None
        The out-of-bag metrics of a fit with `oob_score=True`.
    timings : dict
        The seconds spent in each phase of the fit.
    notes : list of str
        The fit's messages.
    """

    estimator: str
    target: str | None
    labels: list[object] | None
    columns: pd.DataFrame
    settings: dict[str, object]
    n_members: int
    trees: pd.DataFrame
    curves: dict[str, pd.DataFrame]
    out_of_bag: Evaluation | None
    timings: dict[str, float]
    notes: list[str]

    @property
    def headline(self) -> str:
        """A one-line summary of the model."""
        members = "trees" if len(self.trees) == self.n_members else "members"
        target = "" if self.target is None else f" for {self.target!r}"
        classes = "" if self.labels is None else f", {len(self.labels):,} classes"
        return f"{self.estimator}{target}: {self.n_members:,} {members}, {len(self.columns):,} columns{classes}"

    def build_tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables to display, by title."""
        columns = self.columns
        tables = {
            self.headline: pd.DataFrame(index=self.notes),
            "Columns": columns.sort_values("gain", ascending=False, kind="stable") if "gain" in columns else columns,
            "Settings": pd.DataFrame(
                {"value": {name: _format_setting(value) for name, value in self.settings.items()}}
            ),
        }
        if len(self.trees):
            tables["Trees"] = self.trees.agg(["min", "mean", "max"]).T
        for metric, curve in self.curves.items():
            rows = np.unique(np.linspace(0, len(curve) - 1, MAX_CURVE_ROWS).round().astype(int))
            tables[f"Curve of {format_metric_name(metric)}"] = curve.iloc[rows]
        if self.out_of_bag is not None:
            tables["Out of bag"] = self.out_of_bag.build_metrics_table()
        if self.timings:
            tables["Time"] = pd.DataFrame({"seconds": self.timings}).round(3).rename(index=PHASE_TITLES)
        return tables

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as JSON-compatible values; NaN becomes None."""
        payload = {
            "estimator": self.estimator,
            "target": self.target,
            "labels": self.labels,
            "columns": self.columns.to_dict("index"),
            "settings": self.settings,
            "n_members": self.n_members,
            "trees": self.trees.to_dict("list"),
            "curves": {metric: curve.reset_index().to_dict("list") for metric, curve in self.curves.items()},
            "out_of_bag": None if self.out_of_bag is None else self.out_of_bag.to_dict(),
            "timings": self.timings,
            "notes": self.notes,
        }
        return convert_to_json(payload)


def _format_setting(value: object) -> str:
    text = format_value(value) if isinstance(value, float) else " ".join(str(value).split())
    return text if len(text) <= 60 else f"{text[:57]}..."


def compute_tree_sizes(ensemble: Ensemble) -> pd.DataFrame:
    """Return the leaf count and depth of each tree. External members are skipped."""
    trees = iter_trees(*(chunk for chunk in ensemble.chunks if isinstance(chunk, Trees)))
    return pd.DataFrame([(len(tree.values), compute_tree_depth(tree)) for tree in trees], columns=["leaves", "depth"])


def describe_columns(schema: Schema, gains: np.ndarray | None) -> pd.DataFrame:
    """Return how each column is encoded, and its entry of `gains` if the model has them."""
    features_by_column: list[list[Feature]] = [[] for _ in schema.columns]
    for feature in schema.features:
        features_by_column[feature.column].append(feature)
    target_encoded = {column for sources in schema.sources[len(schema.features) :] for column in sources}
    encodings = [
        _describe_encoding(name, features) + (", with target statistics" if column in target_encoded else "")
        for column, (name, features) in enumerate(zip(schema.columns, features_by_column, strict=True))
    ]
    table = pd.DataFrame({"read as": encodings}, schema.columns)
    return table if gains is None else table.assign(gain=gains)


def _describe_encoding(column_name: str, features: list[Feature]) -> str:
    types = " and ".join(dict.fromkeys(feature.logical_type for feature in features if feature.logical_type))
    if not types:
        return "no values"
    if features[0].name != column_name:
        return f"{len(features):,} features of {types}"
    feature, count = features[0], features[0].n_bins - 1
    if feature.categories is None:
        return f"{types}, {count:,} {'bin' if count == 1 else 'bins'}{', sparse' if feature.sparse else ''}"
    return f"{types}, {count:,} {'ordered ' if feature.ordered else ''}{'category' if count == 1 else 'categories'}"
