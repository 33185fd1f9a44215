"""Grow one isolation tree on raw values.

`column` is float64 (n_rows,): a feature's values, or for a categorical feature its bins. `rows` is int64: the indices
of a node's rows.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import uint64

from dask_ensembles.features.binned_rows import LAYOUT_N_BINS, LAYOUT_UNORDERED
from dask_ensembles.model.trees import (
    SPLIT_FEATURE,
    SPLIT_LEFT,
    SPLIT_RIGHT,
    SPLIT_RULE,
    Trees,
    count_bitset_words,
    count_max_bitset_words,
    is_in_bitset,
    write_category_bitset,
)
from dask_ensembles.numerics.jit import compile_kernel, compile_subroutine, make_readonly
from dask_ensembles.numerics.keyed_random import draw_below, draw_bits, draw_fraction


class AllowedThresholds(NamedTuple):
    """The sorted thresholds of all features, concatenated. If `values` is empty, any threshold is allowed."""

    starts: np.ndarray  # int64 (n_features + 1,)
    values: np.ndarray  # float64


class UnbinnedTree(NamedTuple):
    """A tree whose numeric split rules give only the direction of missing values, and its raw thresholds."""

    tree: Trees
    thresholds: np.ndarray  # float64 (n_splits,)


def grow_isolation_tree(
    columns: np.ndarray, features: np.ndarray, layout: np.ndarray, allowed: AllowedThresholds, key: np.uint64
) -> UnbinnedTree:
    """Grow a tree on `columns`, float64 (n_features, n_rows), that splits only on `features`.

    A leaf's value is its path length divided by the average path length for `n_rows`.
    """
    n_rows = columns.shape[1]
    splits, thresholds, leaves = np.empty((n_rows, 4), np.int32), np.empty(n_rows), np.empty((n_rows, 2))
    bitsets = np.empty(n_rows * count_max_bitset_words(layout), np.uint32)
    columns, layout = make_readonly(columns), make_readonly(layout)
    allowed, max_depth = AllowedThresholds(*map(make_readonly, allowed)), math.ceil(math.log2(max(n_rows, 2)))
    n_splits, n_words = _grow_nodes(
        columns, features, layout, allowed, key, max_depth, splits, thresholds, bitsets, leaves
    )
    depths, sizes = leaves[: n_splits + 1].T
    path_lengths = depths + compute_average_path_length(sizes)
    values = path_lengths / compute_average_path_length(np.array(n_rows)) if n_rows > 1 else np.ones(1)
    tree = Trees.build_single_tree(splits[:n_splits], np.zeros(n_splits), bitsets[:n_words], values[:, None], sizes)
    return UnbinnedTree(tree, thresholds[:n_splits].copy())


def compute_average_path_length(n_rows: np.ndarray) -> np.ndarray:
    """Return the expected depth of a row in a fully grown tree on `n_rows` (Liu, Ting and Zhou, 2008)."""
    harmonic = np.log(np.maximum(n_rows - 1, 1)) + np.euler_gamma
    return np.asarray(np.where(n_rows > 2, 2 * harmonic - 2 * (n_rows - 1) / n_rows, n_rows - 1))


@compile_subroutine
def _draw_threshold(
    column: np.ndarray, rows: np.ndarray, key: int, allowed: np.ndarray, is_unrestricted: bool
) -> tuple[float, int]:
    """Return a uniform random threshold, rounded to the nearest of `allowed`, and 1 if missing values go right.

    A threshold of -inf separates the missing values from the others, and NaN means that no split exists.
    """
    low, high, any_missing = np.inf, -np.inf, False
    for row in rows:
        any_missing |= column[row] != column[row]
        low, high = column[row] if column[row] < low else low, column[row] if column[row] > high else high
    first, stop = np.searchsorted(allowed, low), np.searchsorted(allowed, high)
    if not low < high or not (is_unrestricted or first < stop):
        return (-np.inf if any_missing and low <= high else np.nan), 0
    threshold = low + draw_fraction(key, 0) * (high - low)
    if not is_unrestricted:
        above = min(max(np.searchsorted(allowed, threshold), first), stop - 1)
        below = max(above - 1, first)
        threshold = allowed[below] if threshold - allowed[below] < allowed[above] - threshold else allowed[above]
    return (threshold if threshold < high else low), draw_below(key, 1, 2)


@compile_subroutine
def _draw_category_split(column: np.ndarray, rows: np.ndarray, key: int, n_bins: int, bitset: np.ndarray) -> bool:
    """Assign the node's categories to random sides in `bitset` (uint32), and return whether a split exists.

    Categories that the node lacks are rare, so they go to the side with fewer rows.
    """
    first = other = np.int64(column[rows[0]])
    for row in rows:
        other = np.int64(column[row]) if column[row] != first else other
    if other == first:
        return False
    while draw_below(key, first, 2) == draw_below(key, other, 2):
        key = draw_bits(key, n_bins)
    n_ones = 0
    for row in rows:
        n_ones += draw_below(key, np.int64(column[row]), 2)
    write_category_bitset(bitset, n_bins, rows, 0, 0, True)
    for row in rows:
        category = np.int64(column[row])
        if draw_below(key, category, 2) == (2 * n_ones >= rows.size):
            bitset[category >> 5] |= 1 << (category & 31)
    return True


@compile_kernel
def _grow_nodes(
    columns: np.ndarray,
    features: np.ndarray,
    layout: np.ndarray,
    allowed: AllowedThresholds,
    root_key: int,
    max_depth: int,
    splits: np.ndarray,
    thresholds: np.ndarray,
    bitsets: np.ndarray,
    leaves: np.ndarray,
) -> tuple[int, int]:
    """Grow a tree depth-first, and return its number of splits and of bitset words. `features` is shuffled in place.

    The outputs are `splits`, int32 (n_rows, 4); `thresholds`, float64 (n_rows,); `bitsets`, uint32; and `leaves`,
    float64 (n_rows, 2), with each leaf's depth and row count.
    """
    order, n_splits, n_leaves, n_words = np.arange(columns.shape[1]), 0, 0, 0
    stack = [(0, order.size, 0, uint64(root_key), -1, 0)]
    while stack:
        start, stop, depth, key, parent, side = stack.pop()
        rows, feature, threshold, rule = order[start:stop], -1, np.nan, 0
        for attempt in range(features.size if depth < max_depth and rows.size > 1 else 0):
            swap = attempt + draw_below(key, 3 + attempt, features.size - attempt)
            features[attempt], features[swap] = features[swap], features[attempt]
            candidate = features[attempt]
            column, n_bins = columns[candidate], layout[candidate, LAYOUT_N_BINS]
            if not layout[candidate, LAYOUT_UNORDERED]:
                edges = allowed.values[allowed.starts[candidate] : allowed.starts[candidate + 1]]
                threshold, rule = _draw_threshold(column, rows, draw_bits(key, 2), edges, allowed.values.size == 0)
            elif _draw_category_split(column, rows, draw_bits(key, 2), n_bins, bitsets[n_words:]):
                threshold, rule, n_words = 0.0, ~n_words, n_words + count_bitset_words(n_bins)
            if threshold == threshold:
                feature = candidate
                break
        if parent >= 0:
            splits[parent, side] = ~n_leaves if feature < 0 else n_splits
        if feature < 0:
            leaves[n_leaves, 0], leaves[n_leaves, 1] = depth, rows.size
            n_leaves += 1
            continue
        splits[n_splits, SPLIT_FEATURE], splits[n_splits, SPLIT_RULE] = feature, rule
        thresholds[n_splits], n_left = threshold, 0
        for i in range(rows.size):
            value = columns[feature, rows[i]]
            if rule < 0:
                goes_left = is_in_bitset(np.int64(value), rule, bitsets)
            else:
                goes_left = value <= threshold if value == value else rule == 0
            if goes_left:
                rows[i], rows[n_left] = rows[n_left], rows[i]
                n_left += 1
        stack.append((start + n_left, stop, depth + 1, draw_bits(key, 1), n_splits, SPLIT_RIGHT))
        stack.append((start, start + n_left, depth + 1, draw_bits(key, 0), n_splits, SPLIT_LEFT))
        n_splits += 1
    return n_splits, n_words
