"""Structural properties of trees: depths, node totals, and split conditions on raw values."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dask_ensembles.errors import InputError
from dask_ensembles.features.schema import Feature
from dask_ensembles.model.ensemble import Ensemble
from dask_ensembles.model.trees import SPLIT_LEFT, SPLIT_RIGHT, Trees
from dask_ensembles.numerics.jit import compile_kernel, make_readonly


def require_additive_trees(ensemble: Ensemble, purpose: str) -> None:
    """Raise InputError, naming `purpose`, unless the model is a sum or mean of trees."""
    if not ensemble.aggregator.is_additive:
        raise InputError(
            f"{purpose} needs a sum or mean of trees, as in gradient boosting and forests, but this model's members "
            f"are combined by {ensemble.aggregator.aggregation_type!r}"
        )


def iter_trees(*chunks: Trees) -> Iterator[Trees]:
    """Yield a view of each tree in `chunks`."""
    return (chunk.slice_trees(i, i + 1) for chunk in chunks for i in range(chunk.n_trees))


@compile_kernel
def _accumulate_totals(splits: np.ndarray, totals: np.ndarray) -> None:
    """Set each split's entry in `totals`, (n_nodes,) float64, to the sum of its children's."""
    for node in range(len(splits) - 1, -1, -1):
        totals[node] = totals[splits[node, SPLIT_LEFT]] + totals[splits[node, SPLIT_RIGHT]]


def compute_node_totals(tree: Trees, leaf_values: np.ndarray) -> np.ndarray:
    """Return the sum of `leaf_values` below each node, indexed like children: by split, or by `~leaf`."""
    totals = np.concatenate([np.zeros(len(tree.splits)), leaf_values[::-1]], dtype=np.float64)
    _accumulate_totals(make_readonly(tree.splits), totals)
    return totals


@compile_kernel
def _assign_depths(splits: np.ndarray, depths: np.ndarray) -> None:
    """Set each child's entry in `depths`, (n_nodes,) int64, to its parent's plus 1."""
    for node in range(len(splits)):
        depths[splits[node, SPLIT_LEFT]] = depths[splits[node, SPLIT_RIGHT]] = depths[node] + 1


def compute_tree_depth(tree: Trees) -> int:
    """Return the number of splits on the longest path of a single tree."""
    depths = np.zeros(2 * len(tree.splits) + 1, np.int64)
    _assign_depths(make_readonly(tree.splits), depths)
    return int(depths.max())


class SplitCondition(NamedTuple):
    """The condition `value in category_codes`, or `value <= threshold` if those are None.

    The value of a categorical feature is the category's index.
    """

    threshold: float
    category_codes: np.ndarray | None
    missing_is_true: bool
    true_goes_left: bool


def build_split_condition(feature: Feature, rule: int, category_bitsets: np.ndarray) -> SplitCondition:
    """Convert a rule on bins to a condition on raw values. As in other libraries, no set contains the missing value."""
    if rule < 0:
        bins = np.arange(feature.n_bins)
        left = (category_bitsets[~rule + (bins >> 5)] >> (bins & 31) & 1).astype(bool)
        return SplitCondition(np.nan, np.flatnonzero(left[1:] != left[0]), False, not left[0])
    last_left = (rule & 1) + (rule >> 1)
    if last_left == 0:
        return SplitCondition(np.inf, None, False, False)
    if last_left >= feature.n_bins - 1:
        threshold = np.inf
    else:
        threshold = float(feature.edges[last_left - 1]) if feature.categories is None else last_left - 0.5
    return SplitCondition(threshold, None, not rule & 1, True)
