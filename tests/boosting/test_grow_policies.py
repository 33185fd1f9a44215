"""Tests of grow policies, monotonic and interaction constraints, and row sampling."""

import itertools

import dask
import lightgbm
import numpy as np
import pandas as pd
import pytest

from dask_ensembles import GradientBoostingClassifier, GradientBoostingRegressor, InputError
from dask_ensembles.boosting.grower import grower
from dask_ensembles.boosting.grower.histogram import BuildHistogramsTask
from dask_ensembles.model.trees import SPLIT_FEATURE, SPLIT_LEFT, SPLIT_RIGHT, SPLIT_RULE
from dask_ensembles.runtime import spill
from tests.boosting.test_oracles import make_discrete_data
from tests.estimators.test_checkpoints import interrupt_fit
from tests.support import assert_same_model, fit_in_process, get_trees, make_mixed_table, split_frame, write_shards

POLICIES = ["depthwise", "leafwise", "symmetric"]


def list_paths(tree, node=0, prefix=()):
    """Return the (feature, rule) pairs on the path to each leaf."""
    if node < 0 or not len(tree.splits):
        return [prefix]
    extended = (*prefix, tuple(tree.splits[node, [SPLIT_FEATURE, SPLIT_RULE]]))
    return [path for side in (SPLIT_LEFT, SPLIT_RIGHT) for path in list_paths(tree, tree.splits[node, side], extended)]


@pytest.mark.parametrize(("n_leaves", "depth"), [(7, None), (40, None), (20, 5)])
def test_leafwise_trees_match_lightgbm(n_leaves, depth):
    X, y, _ = make_discrete_data(n_leaves, missing_fraction=0.1)
    reference = lightgbm.LGBMRegressor(
        n_estimators=5, num_leaves=n_leaves, max_depth=depth or -1, min_data_in_bin=1, reg_lambda=1, verbose=-1
    )
    model = GradientBoostingRegressor(5, grow_policy="leafwise", max_leaf_nodes=n_leaves, max_depth=depth)
    np.testing.assert_allclose(model.fit(X, y).predict(X), reference.fit(X, y).predict(X), atol=1e-6)


def test_leafwise_request_count_is_bounded_by_depth(monkeypatch):
    calls, build = [], BuildHistogramsTask.__call__
    monkeypatch.setattr(BuildHistogramsTask, "__call__", lambda *arguments: (calls.append(1), build(*arguments))[1])
    X, y, _ = make_discrete_data(0)
    [tree] = get_trees(fit_in_process(GradientBoostingRegressor(1, max_leaf_nodes=200, min_samples_leaf=2), X, y))
    assert len(tree.values) == 200
    assert len(calls) <= max(map(len, list_paths(tree))) + 3 < 30


def test_depthwise_tree_fills_top_levels_first():
    [tree] = get_trees(
        GradientBoostingRegressor(1, grow_policy="depthwise", max_leaf_nodes=11).fit(*make_discrete_data(0))
    )
    assert sorted(map(len, list_paths(tree))) == [3] * 5 + [4] * 6


def test_symmetric_tree_has_best_split_per_level():
    X, y, _ = make_discrete_data(3)
    model = GradientBoostingRegressor(
        1, grow_policy="symmetric", max_depth=3, learning_rate=1, l2_regularization=0, min_samples_leaf=1
    )
    leaves = np.zeros(len(y), int)
    for _ in range(3):
        candidates = [2 * leaves + (X[:, feature] > value) for feature in range(6) for value in range(39)]
        leaves = max(candidates, key=lambda ids: (np.bincount(ids, y) ** 2 / np.maximum(np.bincount(ids), 1)).sum())
    np.testing.assert_allclose(model.fit(X, y).predict(X), pd.Series(y).groupby(leaves).transform("mean"), atol=1e-6)
    for tree in get_trees(
        GradientBoostingClassifier(4, grow_policy="symmetric").fit(make_mixed_table(2000).dropna(), "count")
    ):
        for level in itertools.zip_longest(*list_paths(tree)):
            assert len({feature for feature, _ in filter(None, level)}) == 1


@pytest.mark.parametrize("loss", ["squared_error", "quantile", "poisson"])
@pytest.mark.parametrize("policy", POLICIES)
def test_monotone_constraints_hold_everywhere(policy, loss):
    rng = np.random.default_rng(POLICIES.index(policy))
    X = pd.DataFrame(rng.random((1500, 3)), columns=[*"abc"]).mask(rng.random((1500, 3)) < 0.05)
    y = np.exp((X.a + np.sin(9 * X.a) / 2 - X.b * X.c).fillna(0) + rng.normal(0, 0.3, len(X)))
    model = GradientBoostingRegressor(
        15, loss=loss, grow_policy=policy, learning_rate=0.5, monotonic_cst={"a": 1, "b": -1}
    )
    assert model.fit(X, y).score(X, y) > 0.3
    for column, sign in (("a", 1), ("b", -1)):
        predictions = [model.predict(X[:200].assign(**{column: value})) for value in np.linspace(-0.1, 1.1, 25)]
        assert (sign * np.diff(predictions, axis=0) >= -1e-12).all()


@pytest.mark.parametrize("policy", POLICIES)
def test_interaction_constraints_hold_on_every_path(policy):
    X, y, _ = make_discrete_data(0)

    def get_path_features(interaction_cst):
        model = GradientBoostingRegressor(25, grow_policy=policy, learning_rate=0.5, interaction_cst=interaction_cst)
        trees = get_trees(model.fit(pd.DataFrame(X, columns=[*"abcdef"]), y))
        return {frozenset(feature for feature, _ in path) for tree in trees for path in list_paths(tree)}

    feature_sets = get_path_features([["a", "b"], {"b", 2}])
    assert all(any(features <= allowed for allowed in ({0, 1}, {1, 2}, {3, 4, 5})) for features in feature_sets)
    assert {0, 1} in feature_sets
    assert [max(map(len, get_path_features(mode))) for mode in ("no_interactions", "pairwise")] == [1, 2]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"monotonic_cst": {"gapy": 1}}, "did you mean 'gappy'"),
        ({"monotonic_cst": {"town": 1}}, "have no order"),
        ({"monotonic_cst": [1, 0]}, "has 2 signs"),
        ({"interaction_cst": [["x", "nothing"]]}, "not a feature"),
        ({"grow_policy": "symmetric", "max_leaf_nodes": 8}, "set by max_depth"),
        ({"grow_policy": "symmetric", "max_depth": None}, "at most 16"),
    ],
)
def test_invalid_parameters_raise(table, parameters, message):
    with pytest.raises(InputError, match=message):
        GradientBoostingClassifier(1, **parameters).fit(table, "y")


@pytest.mark.parametrize("sampling", ["uniform", "goss", "gradient"])
def test_row_sample_has_expected_size_and_is_unbiased(sampling, monkeypatch):
    table, counts, grow = make_mixed_table(20_000), [], grower.TreeGrower.grow_trees
    full = GradientBoostingClassifier(20, max_depth=3).fit(table, "y")

    def record_root_rows(*arguments):
        counts.append((grown := grow(*arguments)).nodes["sums"][0, 2])
        return grown

    monkeypatch.setattr(grower.TreeGrower, "grow_trees", record_root_rows)
    model = GradientBoostingClassifier(20, max_depth=3, sampling=sampling, subsample=0.2, random_state=0).fit(
        table, "y"
    )
    np.testing.assert_allclose(counts, 4000, rtol=0.15)
    sampled_weight, full_weight = (
        np.mean([tree.leaf_weights.sum() for tree in get_trees(fitted)]) for fitted in (model, full)
    )
    assert sampled_weight == pytest.approx(full_weight * (0.2 if sampling == "uniform" else 1), rel=0.03)
    assert model.evaluate(table)["log_loss"] == pytest.approx(full.evaluate(table)["log_loss"], rel=0.02)


def test_sampled_round_loads_only_sampled_rows(monkeypatch):
    loaded, level_bytes, load_array, build = [], [], spill._SpilledArray.load_array, BuildHistogramsTask.__call__

    def record_loaded_bytes(*arguments):
        loaded.clear()
        histograms = build(*arguments)
        level_bytes.append(sum(array.nbytes for array in loaded))
        return histograms

    def measure_level_bytes(**parameters):
        level_bytes.clear()
        with dask.config.set({"ensembles.memory-budget": 0}):
            fit_in_process(GradientBoostingRegressor(3, random_state=0, **parameters), *make_discrete_data(0))
        return np.mean(level_bytes)

    monkeypatch.setattr(
        spill._SpilledArray, "load_array", lambda array: (loaded.append(load_array(array)), loaded[-1])[1]
    )
    monkeypatch.setattr(BuildHistogramsTask, "__call__", record_loaded_bytes)
    assert 0 < measure_level_bytes(sampling="gradient", subsample=0.1) < 0.2 * measure_level_bytes()


@pytest.mark.parametrize(
    "parameters",
    [
        {"max_leaf_nodes": 12, "sampling": "gradient", "subsample": 0.3},
        {"grow_policy": "symmetric", "sampling": "goss", "subsample": 0.7, "max_features": 0.5, "max_depth": 3},
    ],
)
def test_resumed_cluster_fit_matches_local_fit(parameters, table, client, tmp_path):
    def make_model(**options):
        return GradientBoostingClassifier(8, random_state=0, **parameters, **options)

    interrupt_fit(make_model(checkpoint=tmp_path / "c"), table.dropna(), "town")
    resumed = make_model(checkpoint=tmp_path / "c").fit(
        write_shards(tmp_path / "d", *split_frame(table.dropna(), 5)), "town"
    )
    assert_same_model(resumed, fit_in_process(make_model(), table.dropna(), "town"))
