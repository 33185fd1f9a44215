"""Row-wise traversal of large trees, compared with a naive reference."""

import numpy as np
import pytest

from dask_ensembles.features.binned_rows import DENSE, LAYOUT_SHIFT, LAYOUT_WORD, BinnedRows, build_layout, count_words
from dask_ensembles.model.traversal import CHUNK_ROWS, add_tree_predictions
from dask_ensembles.model.trees import Trees


def make_random_tree(rng, n_bins, categorical_fraction, n_splits=400):
    splits, category_bitsets = np.zeros((n_splits, 4), np.int64), []
    unfilled = [(0, 2), (0, 3)]
    for node in range(n_splits):
        feature = splits[node, 0] = rng.integers(len(n_bins))
        if rng.random() < categorical_fraction:
            splits[node, 1] = ~len(category_bitsets)
            category_bitsets += rng.integers(2**32, size=-(-n_bins[feature] // 32)).tolist()
        else:
            splits[node, 1] = rng.integers(2 * n_bins[feature])
        if node:
            splits[unfilled.pop(rng.integers(len(unfilled)))] = node
            unfilled += [(node, 2), (node, 3)]
    for leaf, child in enumerate(unfilled):
        splits[child] = ~leaf
    values = rng.normal(size=(n_splits + 1, 1))
    return Trees.build_single_tree(splits, np.ones(n_splits), np.array(category_bitsets), values, np.ones(n_splits + 1))


def traverse_naively(tree, rows):
    splits, category_bitsets = tree.splits.tolist(), tree.category_bitsets.tolist()
    for row in rows.tolist():
        node = 0
        while node >= 0:
            feature, rule, left, right = splits[node]
            span, low = divmod(rule, 2)
            value = row[feature]
            goes_left = (
                low <= value <= low + span if rule >= 0 else category_bitsets[~rule + value // 32] >> value % 32 & 1
            )
            node = left if goes_left else right
        yield tree.values[~node, 0]


@pytest.mark.parametrize("n_rows", [3, 2 * CHUNK_ROWS + 77])
@pytest.mark.parametrize("n_bins", [[256, 3, 40, 256, 200, 17], [256, 3, 700, 40, 5000, 300]], ids=["bytes", "wide"])
def test_traversal_matches_naive_reference(n_bins, n_rows):
    rng, n_bins = np.random.default_rng(0), np.array(n_bins)
    layout, rows = build_layout(n_bins, 0 * n_bins, np.full_like(n_bins, DENSE)), rng.integers(n_bins, size=(n_rows, 6))
    packed_bins = np.zeros((count_words(layout), n_rows), np.uint32)
    for feature_layout, column in zip(layout, rows.T, strict=True):
        packed_bins[feature_layout[LAYOUT_WORD]] |= (column << feature_layout[LAYOUT_SHIFT]).astype(np.uint32)
    trees, raw_predictions = (
        [make_random_tree(rng, n_bins, fraction) for fraction in (0, 0.3, 0)],
        np.zeros((1, n_rows)),
    )
    add_tree_predictions(Trees.concatenate_trees(trees), layout, BinnedRows(packed_bins), raw_predictions)
    np.testing.assert_array_equal(raw_predictions[0], sum(np.array([*traverse_naively(tree, rows)]) for tree in trees))
