"""Describe the top levels of a model's first tree as text."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from dask_ensembles.display import escape_unprintable
from dask_ensembles.errors import format_abridged
from dask_ensembles.features.schema import Feature, Schema
from dask_ensembles.io.arrow_types import DURATION, TIME_OF_DAY, TIMESTAMP
from dask_ensembles.model.ensemble import Ensemble
from dask_ensembles.model.export.raw_trees import decode_categories
from dask_ensembles.model.tree_structure import build_split_condition, compute_node_totals, iter_trees
from dask_ensembles.model.trees import Trees

MAX_DEPTH, MAX_CATEGORIES = 3, 4


class TreePreviewNode(NamedTuple):
    """A node as the report displays it."""

    condition: str  # empty at a leaf
    weight_fraction: float  # of the training weight
    value: str
    children: list[TreePreviewNode]  # where the condition is true, and where it is false


def build_tree_preview(ensemble: Ensemble) -> TreePreviewNode | None:
    """Return the root of the first tree, with up to `MAX_DEPTH` levels, or None if the model is not additive."""
    aggregator = ensemble.aggregator
    if not aggregator.is_additive:
        return None
    tree = next(iter_trees(*ensemble.tree_chunks))
    weights, leaf_values = compute_node_totals(tree, tree.leaf_weights), tree.values.T.astype(np.float64)
    value_sums = np.array([compute_node_totals(tree, tree.leaf_weights * values) for values in leaf_values])

    def build_node(node: int, depth: int) -> TreePreviewNode:
        fraction = weights[node] / (weights[0] or 1)
        means = tree.values[~node] if node < 0 else value_sums[:, node] / (weights[node] or np.nan)
        value = f"{means.max():.4g}"
        if len(means) > 1 and aggregator.classes is not None:
            value = f"{escape_unprintable(aggregator.classes[means.argmax()])}: {value}"
        if node < 0 or not len(tree.splits):
            return TreePreviewNode("", fraction, value, [])
        condition, children = _describe_split(aggregator.schema, tree, node)
        child_nodes = [build_node(child, depth + 1) for child in children if depth < MAX_DEPTH]
        return TreePreviewNode(condition, fraction, value, child_nodes)

    return build_node(0, 1)


def _describe_split(schema: Schema, tree: Trees, node: int) -> tuple[str, list[int]]:
    """Return the split condition of `node` as text, and its children with the one that satisfies it first."""
    index, rule, *children = tree.splits[node].tolist()
    if index >= len(schema.features):
        return f"low target statistic of {' and '.join(schema.columns[i] for i in schema.sources[index])}", children
    feature = schema.features[index]
    condition = build_split_condition(feature, rule, tree.category_bitsets)
    if condition.category_codes is not None:
        categories = decode_categories(feature)
        text = f"in {format_abridged([categories[code] for code in condition.category_codes], MAX_CATEGORIES)}"
    elif condition.threshold == np.inf:
        text = "is present"
    else:
        text = f"≤ {_format_threshold(feature, condition.threshold)}"
    text = f"{feature.name} {text}{' or missing' if condition.missing_is_true else ''}"
    return text, children if condition.true_goes_left else children[::-1]


def _format_threshold(feature: Feature, threshold: float) -> str:
    if feature.categories is not None:
        return repr(decode_categories(feature)[int(threshold)])
    if feature.logical_type == TIMESTAMP:
        return str(np.datetime64(int(threshold // 1e6), "s"))
    if feature.logical_type in (DURATION, TIME_OF_DAY):
        return str(pd.Timedelta(int(threshold), "us"))
    return f"{threshold:.8g}"
