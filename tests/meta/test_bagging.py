"""Bagging, extra trees and out-of-bag curves."""

import re

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import sklearn.ensemble
from scipy.stats import kstest
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from dask_ensembles import (
    BaggingClassifier,
    BaggingRegressor,
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    InputError,
    RandomForestClassifier,
    RandomForestRegressor,
    load,
)
from dask_ensembles.forest import sizing
from dask_ensembles.forest.grower import out_of_core
from dask_ensembles.model.tree_structure import build_split_condition
from dask_ensembles.model.trees import SPLIT_FEATURE, SPLIT_RULE
from tests.forest.test_forest import ONE_TREE, count_draws, make_discrete_data
from tests.meta.members import RecordingRegressor, make_tree_pipeline
from tests.support import assert_same_model, get_trees, make_mixed_table, split_frame, write_shards

pytestmark = pytest.mark.filterwarnings("ignore:.*drawn by every")


def fit_identity_bagging(n_rows, *arguments, weights=None, **parameters):
    y = np.arange(float(n_rows))
    return BaggingRegressor(*arguments, random_state=0, **parameters).fit(y[:, None], y, weights)


def get_members(model):
    return [chunk.model for chunk in model.ensemble_.chunks]


def test_error_rates_match_the_reference(reference_split, fit_location):
    X, X_test, y, y_test = reference_split
    model = BaggingClassifier(n_estimators=200, random_state=0).fit(X, y)
    assert fit_location in model.notes_[0]
    assert 1 - model.score(X_test, y_test) == pytest.approx(0.158, abs=0.015)
    forest = RandomForestClassifier(200, oob_score=True, random_state=0).fit(X, y)
    assert 1 - forest.score(X_test, y_test) == pytest.approx(0.141, abs=0.015)
    assert forest.oob_curve_[-1].tolist() == pytest.approx([200, 0.133], abs=0.015)
    tree = RandomForestClassifier(**ONE_TREE, random_state=0).fit(X, y)
    assert 1 - tree.score(X_test, y_test) == pytest.approx(0.258, abs=0.02)


def test_accuracy_on_breast_cancer(fit_location):
    X, y = load_breast_cancer(return_X_y=True)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    for model, accuracy in (
        (RandomForestClassifier(**ONE_TREE, random_state=0), 0.93),
        (BaggingClassifier(n_estimators=100, random_state=0), 0.953),
        (RandomForestClassifier(random_state=0), 0.965),
    ):
        assert cross_val_score(model, X, y, cv=folds).mean() == pytest.approx(accuracy, abs=0.018)
    one_feature = {"n_estimators": 100, "max_features": 1, "oob_score": True, "random_state": 0}
    assert RandomForestClassifier(**one_feature).fit(X, y).oob_score_ == pytest.approx(0.963, abs=0.015)
    assert BaggingClassifier(**one_feature).fit(X, y).oob_score_ == pytest.approx(0.902, abs=0.02)


def test_an_external_member_gets_the_bootstrap_that_a_tree_would(fit_location):
    native, external = (
        fit_identity_bagging(3000, None, 8, max_bins=3000),
        fit_identity_bagging(3000, RecordingRegressor(), 8),
    )
    counts = np.array([np.bincount(member.y_.astype(int), member.weights_, 3000) for member in get_members(external)])
    np.testing.assert_array_equal(counts, count_draws(native, 3000))
    assert (counts > 0).mean() == pytest.approx(0.632, abs=0.007)


def test_a_member_that_takes_no_weights_gets_repeated_rows():
    model = fit_identity_bagging(500, KNeighborsRegressor(), 2)
    assert [member.n_samples_fit_ for member in get_members(model)] == [500, 500]
    with pytest.raises(InputError, match="takes no sample_weight"):
        fit_identity_bagging(500, KNeighborsRegressor(), bootstrap=False, weights=np.arange(500))


@pytest.mark.parametrize("n_draws", [30, 700])
def test_without_replacement_every_row_has_the_same_probability(n_draws):
    counts = count_draws(
        fit_identity_bagging(1000, None, 200, bootstrap=False, max_samples=n_draws, max_bins=1000), 1000
    )
    assert counts.max() == 1
    assert (counts.sum(axis=1) == n_draws).all()
    fraction = n_draws / 1000
    assert counts.sum(axis=0).var() == pytest.approx(200 * fraction * (1 - fraction), rel=0.15)
    assert (counts[:, 1:] * counts[:, :-1]).mean() == pytest.approx(fraction**2, rel=0.15)


def test_without_replacement_rows_keep_their_weights():
    weights = np.arange(1, 401) / 7
    for member in get_members(
        fit_identity_bagging(400, RecordingRegressor(), 2, weights=weights, bootstrap=False, max_samples=0.5)
    ):
        np.testing.assert_array_equal(member.weights_, weights[member.y_.astype(int)])
    with pytest.raises(InputError, match="more draws than rows need bootstrap=True"):
        fit_identity_bagging(400, bootstrap=False, max_samples=401)


def test_an_external_member_gets_raw_values(tmp_path):
    table = make_mixed_table(300).assign(y=0.0)
    shards = write_shards(tmp_path, *split_frame(table, 3))
    [member] = get_members(BaggingRegressor(RecordingRegressor(), 1, bootstrap=False).fit(shards, "y"))
    expected = table.drop(columns="y").astype({"count": float, "when": "datetime64[us]"})
    pd.testing.assert_frame_equal(member.X_, expected)


def test_each_member_has_a_different_subspace():
    X, y = np.random.default_rng(0).normal(size=(300, 10)), np.arange(300.0)
    native, external = (
        BaggingRegressor(estimator, 20, max_features=3, random_state=0).fit(X, y)
        for estimator in (None, RecordingRegressor())
    )
    used = [np.unique(tree.splits[:, SPLIT_FEATURE]) for tree in get_trees(native)]
    assert len({tuple(features) for features in used}) > 15
    for features, member in zip(used, get_members(external), strict=True):
        np.testing.assert_array_equal(member.X_, X[member.y_.astype(int)][:, features])


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("member", [{"max_depth": 1}, {"estimator": DecisionTreeClassifier(max_depth=1)}])
def test_soft_and_hard_votes_follow_from_the_members(member, n_classes):
    X, y = load_iris(return_X_y=True)
    X, y = X[y >= 3 - n_classes], np.array([*"abc"])[y[y >= 3 - n_classes]]
    soft, hard = (BaggingClassifier(voting=voting, random_state=0, **member).fit(X, y) for voting in ("soft", "hard"))
    np.testing.assert_allclose(soft.predict_proba(X), soft.predict_members_proba(X).mean(axis=1), atol=1e-6)
    votes = (soft.predict_members(X)[:, :, None] == soft.classes_).mean(axis=1)
    np.testing.assert_allclose(hard.predict_proba(X), votes)
    assert not np.allclose(votes, soft.predict_proba(X), atol=1e-3)


def test_members_without_probabilities_vote_and_may_lack_a_class():
    X, y = load_iris(return_X_y=True)
    assert BaggingClassifier(RidgeClassifier(), random_state=0).fit(X, y).score(X, y) > 0.8
    model = BaggingClassifier(DecisionTreeClassifier(), 30, max_samples=4, random_state=0).fit(X, y)
    assert any(len(member.classes_) < 3 for member in get_members(model))
    assert model.score(X, y) > 0.9


def test_lazy_members_predictions(table, tmp_path):
    model = RandomForestClassifier(3, random_state=0).fit(table, "y")
    frame = model.predict_members_proba(write_shards(tmp_path, *split_frame(table, 2)), keep="count").compute()
    assert list(frame.columns[:3]) == ["count", "member_0_proba_no", "member_0_proba_yes"]
    np.testing.assert_array_equal(frame.iloc[:, 1:], model.predict_members_proba(table).reshape(len(table), -1))
    X = table[["x", "gappy"]].to_numpy()
    model.fit(X, table.y)
    np.testing.assert_array_equal(model.predict_members_proba(da.from_array(X, 700)), model.predict_members_proba(X))


@pytest.mark.parametrize("estimator", [None, DecisionTreeRegressor()])
def test_the_out_of_bag_curve_equals_a_brute_force_count(estimator):
    y, parameters = np.arange(300.0), {"bootstrap": False, "max_samples": 0.6, "oob_score": True}
    model = fit_identity_bagging(300, estimator, 12, **parameters, **({} if estimator else {"max_bins": 300}))
    left_out = count_draws(fit_identity_bagging(300, None, 12, max_bins=300, **parameters), 300).T == 0
    predictions = model.predict_members(y[:, None])
    assert model.oob_curve_[:, 0].tolist() == list(range(1, 13))
    for size, error in enumerate(model.oob_curve_[:, 1], 1):
        has_prediction = left_out[:, :size].any(axis=1)
        means = (predictions * left_out)[has_prediction, :size].sum(axis=1) / left_out[has_prediction, :size].sum(
            axis=1
        )
        assert error == pytest.approx(root_mean_squared_error(y[has_prediction], means))


def test_the_out_of_bag_evaluation_is_saved(table, tmp_path):
    model = RandomForestClassifier(40, oob_score=True, random_state=0).fit(table, "y")
    assert model.oob_evaluation_["log_loss"] == pytest.approx(log_loss(table.y, model.oob_decision_function_))
    assert model.oob_curve_[-1, 1] == pytest.approx(1 - model.oob_score_)
    model.save(tmp_path / "m")
    assert load(tmp_path / "m").oob_evaluation_.to_dict() == model.oob_evaluation_.to_dict()
    np.testing.assert_array_equal(load(tmp_path / "m").oob_curve_, model.oob_curve_)


def test_lazy_out_of_bag_predictions_of_external_members(table, tmp_path):
    lazy, eager = (
        BaggingClassifier(make_tree_pipeline(), 3, oob_score=True, random_state=0).fit(data, "y").oob_decision_function_
        for data in (write_shards(tmp_path, *split_frame(table, 2)), table)
    )
    np.testing.assert_array_equal(lazy.compute(), eager)


def test_oversized_sample_error_suggests_a_max_samples_that_fits():
    with dask.config.set({"ensembles.memory-budget": "200kB"}):
        with pytest.raises(InputError, match=r"max_samples=\d+ would fit") as error:
            fit_identity_bagging(5000, RecordingRegressor(), 2)
        max_rows = int(re.search(r"max_samples=(\d+)", str(error.value))[1])
        assert (
            get_members(fit_identity_bagging(5000, RecordingRegressor(), 2, max_samples=max_rows))[0].weights_.sum()
            == max_rows
        )


def test_external_members_continue_from_a_warm_start(table):
    model = BaggingClassifier(make_tree_pipeline(), 2, warm_start=True, random_state=0).fit(table, "y")
    expected = BaggingClassifier(make_tree_pipeline(), 3, random_state=0).fit(table, "y")
    np.testing.assert_array_equal(
        model.set_params(n_estimators=3).fit(table, "y").predict_proba(table), expected.predict_proba(table)
    )


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"estimator": LogisticRegression()}, "(?s)LogisticRegression failed: .*as in 'gappy'.*Pipeline"),
        ({"estimator": LogisticRegression(), "max_depth": 3}, "max_depth=3 applies only to the built-in trees"),
        ({"estimator": RecordingRegressor()}, "must be a classifier"),
        ({"estimator": "forrest"}, "did you mean 'forest'"),
    ],
)
def test_invalid_parameters_raise_descriptive_errors(parameters, message, table):
    with pytest.raises(InputError, match=message):
        BaggingClassifier(**parameters).fit(table, "y")


def test_min_weight_fraction_leaf_matches_scikit_learn():
    X, y, weights = make_discrete_data(1)
    native = RandomForestRegressor(**ONE_TREE, min_weight_fraction_leaf=0.03).fit(X, y, weights)
    np.testing.assert_allclose(
        native.predict(X), DecisionTreeRegressor(min_weight_fraction_leaf=0.03).fit(X, y, weights).predict(X)
    )


def test_an_extra_trees_threshold_is_uniform_in_value_not_in_rank():
    x = np.linspace(0, 1, 1000) ** 3
    model = ExtraTreesRegressor(200, max_depth=1, random_state=0).fit(x[:, None], x)
    [feature] = model.ensemble_.aggregator.schema.features
    thresholds = [
        build_split_condition(feature, tree.splits[0, SPLIT_RULE], tree.category_bitsets).threshold
        for tree in get_trees(model)
    ]
    assert kstest(thresholds, "uniform").pvalue > 0.01


@pytest.mark.parametrize("n_features", [3, 70])
def test_thresholds_are_the_same_with_and_without_histograms(n_features):
    X = np.random.default_rng(0).lognormal(size=(1000, n_features))
    X[::50, 0] = np.nan
    y = (X[:, 1:] * 64).round().sum(axis=1)  # integers, whose sums do not depend on the order
    parameters = {"max_depth": 6, "max_features": 2, "min_samples_split": 20, "random_state": 0}
    assert_same_model(
        *(ExtraTreesRegressor(5, min_weight_fraction_leaf=fraction, **parameters).fit(X, y) for fraction in (0, 1e-9))
    )


def test_extra_trees_fit_their_rows_and_respect_min_samples_leaf(table):
    assert ExtraTreesClassifier(1, random_state=0).fit(table, "y").score(table, "y") == 1
    only_missing = pd.DataFrame({"x": np.where(table.y == "yes", np.nan, 1)})
    assert ExtraTreesClassifier(1, random_state=0).fit(only_missing, table.y).score(only_missing, table.y) == 1
    model = ExtraTreesClassifier(5, min_samples_leaf=9, random_state=0).fit(table, "y")
    assert min(tree.leaf_weights.min() for tree in get_trees(model)) == 9


def test_extra_trees_are_as_accurate_as_scikit_learns(reference_split):
    X, X_test, y, y_test = reference_split
    native, reference = (
        log_loss(y_test, model_class(100, random_state=0).fit(X, y).predict_proba(X_test))
        for model_class in (ExtraTreesClassifier, sklearn.ensemble.ExtraTreesClassifier)
    )
    assert native == pytest.approx(reference, abs=0.012)


@pytest.mark.parametrize(
    ("model", "n_rows"),
    [
        (ExtraTreesRegressor(2, max_depth=6), 100_000),
        (BaggingRegressor(None, 2, max_features=3, min_weight_fraction_leaf=0.01), 10_000),
    ],
)
@pytest.mark.slow
def test_out_of_core_tree_equals_in_memory_tree(model, n_rows, monkeypatch):
    table, streamed, split_node = make_mixed_table(n_rows), [], out_of_core.OutOfCoreGrower._split_node
    X, weights = table.drop(columns="x"), np.arange(n_rows) / 7
    expected = sklearn.clone(model.set_params(random_state=0)).fit(X, table.x, weights)
    monkeypatch.setattr(
        out_of_core.OutOfCoreGrower, "_split_node", lambda *args: streamed.append(1) or split_node(*args)
    )
    with dask.config.set({"ensembles.memory-budget": "300kB"}):
        assert_same_model(model.fit(X, table.x, weights), expected)
    assert streamed


def test_the_cap_of_extra_trees_keeps_rare_classes_and_unbiased_probabilities(monkeypatch):
    monkeypatch.setattr(sizing, "MAX_AUTO_DRAWS", 500)
    y = np.repeat([0, 1, 2], [19_980, 10, 10])
    model = ExtraTreesClassifier(10, random_state=0).fit(y[:, None], y)
    assert model.max_samples_ == 500
    np.testing.assert_array_equal(model.predict([[0], [1], [2]]), [0, 1, 2])
    np.testing.assert_allclose(model.fit(0 * y[:, None], y).predict_proba([[0]])[0], [0.999, 0.0005, 0.0005], rtol=0.01)
