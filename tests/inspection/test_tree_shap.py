"""SHAP values, against the shap library and the definition of Shapley values."""

import itertools
import json
import math

import dask.array as da
import dask.dataframe as dd
import lightgbm
import numpy as np
import pandas as pd
import pytest

from dask_ensembles import InputError
from dask_ensembles.model.ensemble import Ensemble
from tests.inspection.models import (
    FEATURES,
    MODEL_NAMES,
    build_estimator,
    convert_to_matrix,
    get_fitted_model,
    make_non_additive,
    make_table,
    predict_response,
)
from tests.support import get_trees, split_frame, write_shards


def predict_raw(model, X):
    scores = model.decision_function(X) if hasattr(model, "decision_function") else predict_response(model, X)
    return scores[:, 1] if scores.shape[1:] == (2,) else scores


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_values_sum_to_raw_predictions_and_match_the_shap_library(model_name, tmp_path):
    import shap

    model, test = get_fitted_model(model_name), make_table(300, seed=1)
    actual = model.shap_values(test)
    np.testing.assert_allclose(
        actual.sum(axis=1), predict_raw(model, test), atol=1e-7 if model_name == "forest multiclass" else 1e-12
    )
    model.export(tmp_path / "model", "lightgbm")
    matrix = convert_to_matrix(test, json.loads((tmp_path / "model.schema.json").read_text()))
    explained = shap.TreeExplainer(lightgbm.Booster(model_file=tmp_path / "model"))(matrix)
    np.testing.assert_allclose(actual[:, :-1], explained.values, atol=1e-6)
    np.testing.assert_allclose(actual[:, -1], explained.base_values, atol=1e-6)


def compute_reference_shap(tree, bins):
    def compute_expectation(known, node=0):
        """Return the expected leaf value below `node` if the features `known` are fixed, and the node's weight."""
        if node < 0:
            return tree.values[~node, 0], float(tree.leaf_weights[~node])
        feature, rule, *children = tree.splits[node]
        (left, left_weight), (right, right_weight) = (compute_expectation(known, child) for child in children)
        fraction = left_weight / total if (total := left_weight + right_weight) else 0.5
        fraction = float(bins[feature] <= (rule >> 1) + (rule & 1)) if feature in known else fraction
        return fraction * left + (1 - fraction) * right, total

    n = len(bins)
    subsets = [set(subset) for size in range(n) for subset in itertools.combinations(range(n), size)]
    return [
        sum(
            (compute_expectation(s | {i})[0] - compute_expectation(s)[0]) / n / math.comb(n - 1, len(s))
            for s in subsets
            if i not in s
        )
        for i in range(n)
    ] + [compute_expectation(set())[0]]


def test_deep_tree_with_zero_weight_leaves_matches_the_definition():
    X = np.random.default_rng(0).integers(0, 6, (200, 5))
    model = build_estimator("forest regression", n_estimators=1, min_samples_leaf=1).fit(X, np.sin(X).prod(axis=1))
    [tree] = get_trees(model)
    tree = tree._replace(leaf_weights=tree.leaf_weights * (np.arange(len(tree.values)) % 5 > 2))
    model.ensemble_ = Ensemble(model.ensemble_.aggregator, [tree])
    np.testing.assert_allclose(
        model.shap_values(X[:4]), [compute_reference_shap(tree, row + 1) for row in X[:4]], atol=1e-12
    )


def test_single_leaf_tree_has_only_a_base_value():
    model = build_estimator("boosting regression").fit(np.zeros((50, 2)), np.arange(50.0))
    np.testing.assert_allclose(model.shap_values(np.ones((1, 2))), [[0, 0, 24.5]])


@pytest.mark.parametrize("model_name", ["boosting binary", "forest multiclass"])
def test_lazy_values_on_a_cluster_are_the_same(model_name, client, tmp_path):
    model, test = get_fitted_model(model_name), make_table(500, seed=1)
    expected = model.shap_values(test).reshape(len(test), -1)
    lazy = model.shap_values(write_shards(tmp_path, *split_frame(test, 3)), keep="w")
    assert isinstance(lazy, dd.DataFrame) and lazy.npartitions > 1
    suffixes = [""] if "binary" in model_name else ["_a", "_b", "_c"]
    assert list(lazy) == [
        "w",
        *(name + suffix for name in [*(f"shap_{x}" for x in FEATURES), "base_value"] for suffix in suffixes),
    ]
    np.testing.assert_array_equal(lazy.compute().drop(columns="w"), expected)
    pd.testing.assert_frame_equal(model.shap_values(dd.from_pandas(test, 2), keep="w").compute(), lazy.compute())


def test_a_dask_array_keeps_its_chunks():
    X = np.random.default_rng(0).normal(size=(300, 2))
    model = build_estimator("boosting multiclass").fit(X, np.digitize(X[:, 0], [-1, 1]))
    lazy = model.shap_values(da.from_array(X, chunks=(200, 1)))
    assert lazy.chunks == ((200, 100), (3,), (3,))
    np.testing.assert_array_equal(lazy.compute(), model.shap_values(X))


def test_non_additive_models_are_rejected():
    with pytest.raises(InputError, match="shap_values needs a sum or mean of trees"):
        make_non_additive(get_fitted_model("forest binary")).shap_values(make_table(5))
