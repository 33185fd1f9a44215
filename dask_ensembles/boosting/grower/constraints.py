"""Monotonic and interaction constraints, resolved from input columns to features."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dask_ensembles.boosting.grower.histogram import HESSIAN
from dask_ensembles.boosting.grower.nodes import NO_INDEX, GrownTrees
from dask_ensembles.errors import InputError
from dask_ensembles.features.schema import Schema

PAIRWISE, NO_INTERACTIONS = "pairwise", "no_interactions"


def resolve_monotone_signs(requested: Mapping[str | int, int] | Sequence[int] | None, schema: Schema) -> np.ndarray:
    """Return the sign of each feature as int64. `requested` maps columns to signs, or lists every column's sign."""
    column_signs, signs = np.zeros(len(schema.columns), np.int64), np.zeros(len(schema.layout), np.int64)
    if isinstance(requested, Mapping):
        for column, sign in requested.items():
            column_signs[schema.get_column_indices([column], "monotonic_cst")] = sign
    elif requested is not None:
        if len(requested) != len(column_signs):
            raise InputError(f"monotonic_cst has {len(requested)} signs, but there are {len(column_signs)} features")
        column_signs[:] = requested
    for index, feature in enumerate(schema.features):
        signs[index] = column_signs[feature.column]
        if signs[index] and not feature.ordered:
            raise InputError(f"monotonic_cst names {feature.name!r}, whose categories have no order")
    return signs


def enforce_monotonicity(grown: GrownTrees, values: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """Clip the refitted leaf `values`, which the split search did not bound, to satisfy the monotonic `signs`."""
    nodes = grown.nodes
    weights, sums = nodes["sums"][:, HESSIAN] + 1.0, np.zeros(len(nodes))
    lower, upper = np.full(len(nodes), -np.inf), np.full(len(nodes), np.inf)
    sums[grown.leaves] = values * weights[grown.leaves]
    for node in grown.internal[::-1]:
        sums[node] = sums[nodes["left"][node] :][:2].sum()
    for node in grown.internal:
        children, sign = nodes["left"][node] + np.arange(2), signs[nodes["feature"][node]]
        lower[children], upper[children] = lower[node], upper[node]
        if sign:
            low, high = children[::sign]
            upper[low] = lower[high] = np.clip(np.mean(sums[children] / weights[children]), lower[node], upper[node])
    return values.clip(lower[grown.leaves], upper[grown.leaves])


@dataclass(frozen=True)
class InteractionConstraints:
    """The columns that one root-to-leaf path may combine: those of one set, or without sets any `max_columns`."""

    columns: np.ndarray  # (n_features,) int64: the input column of each feature
    sets: np.ndarray | None  # (n_sets, n_columns) bool
    max_columns: int = 0

    @classmethod
    def build_from_parameter(
        cls, requested: str | Iterable[Iterable[str | int]], schema: Schema
    ) -> InteractionConstraints:
        """Resolve `interaction_cst`: "pairwise", "no_interactions" or sets of column names and positions."""
        columns = np.array([sources[0] for sources in schema.sources])
        if isinstance(requested, str):
            return cls(columns, None, 2 if requested == PAIRWISE else 1)
        column_sets = list(requested)
        sets = np.zeros((len(column_sets), len(schema.columns)), bool)
        for i, column_set in enumerate(column_sets):
            for column in column_set:
                sets[i, schema.get_column_indices([column], "interaction_cst")] = True
        return cls(columns, np.vstack([sets, ~sets.any(axis=0)]))  # the unlisted columns form one more set

    def get_allowed_features(self, nodes: np.ndarray, node_indices: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Return a (len(node_indices), len(features)) bool mask of the features that each node may split on."""
        allowed, parents, split_features = [], nodes["parent"], nodes["feature"]
        for node in node_indices.tolist():
            used, ancestor = set[int](), parents[node]
            while ancestor != NO_INDEX:
                used, ancestor = used | {int(self.columns[split_features[ancestor]])}, parents[ancestor]
            if self.sets is None:
                allowed.append(np.isin(self.columns[features], list(used)) | (len(used) < self.max_columns))
            else:
                allowed.append(self.sets[self.sets[:, list(used)].all(axis=1)][:, self.columns[features]].any(axis=0))
        return np.array(allowed)
