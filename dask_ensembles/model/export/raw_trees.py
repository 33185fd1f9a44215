"""An ensemble in the form that other libraries use: a sum of trees with splits on raw values and scalar leaves."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dask_ensembles.errors import InputError
from dask_ensembles.features.schema import Feature
from dask_ensembles.io.arrow_types import TEXT
from dask_ensembles.model.ensemble import Ensemble
from dask_ensembles.model.tree_structure import SplitCondition, build_split_condition, iter_trees
from dask_ensembles.model.trees import SPLIT_FEATURE, SPLIT_LEFT, SPLIT_RIGHT, SPLIT_RULE, Trees


class RawTree(NamedTuple):
    """One output of one tree, with a condition on raw values for each split."""

    tree: Trees
    conditions: list[SplitCondition]
    true_children: np.ndarray  # (n_splits,), the index of a later split, or ~leaf
    false_children: np.ndarray
    output: int
    values: np.ndarray  # (n_leaves,) float64


def iter_raw_trees(ensemble: Ensemble) -> Iterator[RawTree]:
    """Yield trees that cycle through the outputs and sum to the prediction before the inverse link.

    The first tree of each output includes its baseline, and the leaves of an average are divided by the tree count.
    """
    aggregator, features = ensemble.aggregator, ensemble.aggregator.schema.features
    divisor, index = ensemble.n_trees if aggregator.is_average else 1, 0
    for tree in iter_trees(*ensemble.tree_chunks):
        conditions = []
        for feature, rule in tree.splits[:, [SPLIT_FEATURE, SPLIT_RULE]].tolist():
            if rule < 0 and features[feature].categories is None:
                raise InputError(f"an export cannot express a split of {features[feature].name!r} into sets of ranges")
            conditions.append(build_split_condition(features[feature], rule, tree.category_bitsets))
        left, right = tree.splits[:, SPLIT_LEFT], tree.splits[:, SPLIT_RIGHT]
        true_goes_left = np.array([condition.true_goes_left for condition in conditions], bool)
        children = np.where(true_goes_left, left, right), np.where(true_goes_left, right, left)
        for values in tree.values.T.astype(np.float64):
            output = index % len(aggregator.baseline)
            baseline = aggregator.baseline[output] if index == output else 0.0
            yield RawTree(tree, conditions, *children, output, (baseline + values) / divisor)
            index += 1


def decode_categories(feature: Feature) -> list[str | float]:
    """Return the feature's categories as strings or numbers, in the order of their codes."""
    categories = [] if feature.categories is None else feature.categories.to_pylist()
    if feature.logical_type == TEXT:
        return [category.decode(errors="surrogateescape") for category in categories]
    return [int(category) if category.lstrip(b"-").isdigit() else float(category) for category in categories]
