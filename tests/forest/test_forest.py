"""Random forests: trees, bootstraps, class weights and out-of-bag scores."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_classification
from sklearn.metrics import balanced_accuracy_score, r2_score
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from dask_ensembles import DataWarning, InputError, RandomForestClassifier, RandomForestRegressor
from dask_ensembles.forest import sizing
from dask_ensembles.model.ensemble import Ensemble
from tests.support import get_trees, split_frame, write_shards

ONE_TREE = {"n_estimators": 1, "bootstrap": False, "max_features": None}


def make_discrete_data(seed):
    """Return X, y and weights. Each feature value has its own bin, and an odd `seed` adds missing values."""
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 60, (2000, 5)).astype(float)
    y = np.sin(X[:, 0] / 9) * X[:, 1] / 30 + X[:, 2] / 40 + rng.normal(0, 0.3, len(X))
    X[rng.random(X.shape) < 0.05 * (seed % 2)] = np.nan
    return X, y, rng.integers(32, 128, len(X)) / 64


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("constraints", [{"max_depth": 5}, {"min_samples_leaf": 30}, {"min_samples_split": 0.05}])
def test_a_regression_tree_equals_scikit_learns(seed, constraints):
    X, y, weights = make_discrete_data(seed)
    model, reference = (
        RandomForestRegressor(**ONE_TREE, **constraints).fit(X, y, weights),
        DecisionTreeRegressor(**constraints).fit(X, y, weights),
    )
    np.testing.assert_allclose(model.predict(X), reference.predict(X), atol=1e-9)
    np.testing.assert_allclose(model.feature_importances_, reference.feature_importances_, atol=2e-3)


@pytest.mark.parametrize("criterion", ["gini", "entropy"])
@pytest.mark.parametrize("n_classes", [2, 4])
def test_a_classification_tree_equals_scikit_learns(criterion, n_classes):
    X, y, weights = make_discrete_data(1)
    y, parameters = pd.qcut(y, n_classes, labels=False), {"criterion": criterion, "min_samples_leaf": 40}
    model, reference = RandomForestClassifier(**ONE_TREE, **parameters), DecisionTreeClassifier(**parameters)
    np.testing.assert_allclose(
        model.fit(X, y, weights).predict_proba(X), reference.fit(X, y, weights).predict_proba(X), atol=1e-6
    )


def count_draws(model, n_rows):
    """Return the (n_trees, n_rows) draw counts of a forest fitted on `y = x = 0, 1, ...`, which has a leaf per row."""
    return np.array([np.bincount(t.values[:, 0].astype(int), t.leaf_weights, n_rows) for t in get_trees(model)])


def fit_identity_forest(n_rows, n_trees, weights=None, **parameters):
    y = np.arange(float(n_rows))
    return RandomForestRegressor(n_trees, max_bins=n_rows, random_state=0, **parameters).fit(y[:, None], y, weights)


def test_a_bootstrap_is_n_draws_from_all_rows():
    counts = count_draws(fit_identity_forest(5000, 30), 5000)
    assert (counts.sum(axis=1) == 5000).all()
    assert (counts > 0).mean() == pytest.approx(0.632, abs=0.004)
    np.testing.assert_allclose(counts.reshape(30, 10, -1).mean(axis=(0, 2)), 1, atol=0.03)
    assert len({row.tobytes() for row in counts}) == 30


def test_rows_are_drawn_in_proportion_to_their_weights():
    counts = count_draws(fit_identity_forest(3000, 30, np.tile([0, 1e-3, 3e-3], 1000), max_samples=0.5), 3000)
    assert (counts.sum(axis=1) == 1000).all()  # max_samples is a fraction of the rows with non-zero weight
    np.testing.assert_allclose(counts.reshape(-1, 3).mean(axis=0), [0, 0.25, 0.75], rtol=0.03)


@pytest.mark.parametrize("n_trees", [100, 2])
@pytest.mark.filterwarnings("ignore::dask_ensembles.DataWarning")
def test_out_of_bag_equals_a_brute_force_count(n_trees):
    model, y = fit_identity_forest(400, n_trees, oob_score=True), np.arange(400.0)
    left_out, ensemble = count_draws(model, 400) == 0, model.ensemble_
    predictions = []
    for tree in get_trees(model):
        model.ensemble_ = Ensemble(ensemble.aggregator, [tree])
        predictions.append(model.predict(y[:, None]))
    has_prediction = left_out.any(axis=0)
    expected = (np.array(predictions) * left_out).sum(axis=0)[has_prediction] / left_out.sum(axis=0)[has_prediction]
    np.testing.assert_allclose(model.oob_prediction_[has_prediction], expected)
    assert np.isnan(model.oob_prediction_[~has_prediction]).all()
    assert model.oob_score_ == pytest.approx(r2_score(y[has_prediction], expected), abs=1e-12)
    assert any(f"{(~has_prediction).sum()} of 400 rows were drawn by every tree" in note for note in model.notes_) == (
        n_trees == 2
    )


def test_sorting_rows_by_label_does_not_reduce_accuracy(tmp_path, client):
    X, y = make_classification(4000, 8, n_informative=5, random_state=0)
    frame = pd.DataFrame(X).add_prefix("f").assign(y=y)
    scores = [
        RandomForestClassifier(40, random_state=0)
        .fit(write_shards(tmp_path / name, *split_frame(rows, 4)), "y")
        .score(frame[3000:], "y")
        for name, rows in (("shuffled", frame[:3000]), ("sorted", frame[:3000].sort_values("y")))
    ]
    assert scores[1] == pytest.approx(scores[0], abs=0.015)


def test_one_split_separates_any_set_of_categories():
    X = pd.DataFrame({"category": np.tile([*"abcdefgh"], 20)})
    y = X.category.isin([*"adfg"])
    np.testing.assert_array_equal(RandomForestClassifier(5, max_depth=1).fit(X, y).predict(X), y)


@pytest.mark.parametrize("class_weight", ["balanced", "balanced_subsample", {True: 9}])
def test_class_weights_shift_the_probabilities(class_weight):
    X, y = np.zeros((2000, 1)), np.arange(2000) < 200
    model = RandomForestClassifier(30, class_weight=class_weight, random_state=0).fit(X, y)
    np.testing.assert_allclose(model.predict_proba(X[:1]), 0.5, atol=0.01)


def test_the_default_cap_keeps_rare_classes_and_unbiased_probabilities(monkeypatch):
    monkeypatch.setattr(sizing, "MAX_AUTO_DRAWS", 500)
    y = np.repeat([0, 1, 2], [39_980, 10, 10])
    X = y[:, None] + np.random.default_rng(0).uniform(0, 0.5, (len(y), 1))
    model = RandomForestClassifier(30, random_state=0, max_bins=40_000).fit(X, y)
    assert model.max_samples_ == 500
    assert "Each tree draws 500 of the 40,000 rows" in " ".join(model.notes_)
    assert balanced_accuracy_score(y, model.predict(X)) > 0.99
    uniform = RandomForestClassifier(30, max_samples=500, random_state=0, max_bins=40_000).fit(X, y)
    assert balanced_accuracy_score(y, uniform.predict(X)) < 0.6
    uninformed = RandomForestClassifier(30, random_state=0).fit(0 * X, y)
    np.testing.assert_allclose(uninformed.predict_proba([[0]])[0], [0.9995, 0.00025, 0.00025], rtol=0.02)


def test_a_forest_larger_than_memory_is_rejected_before_growing(table):
    with pytest.raises(InputError, match="Lower max_samples, max_depth or n_estimators"):
        RandomForestClassifier(2_000_000_000).fit(table, "y")


def test_out_of_bag_needs_a_bootstrap(table):
    with pytest.raises(InputError, match="need bootstrap=True"):
        RandomForestClassifier(bootstrap=False, oob_score=True).fit(table, "y")
    with pytest.warns(DataWarning, match="drawn by every tree"):
        RandomForestClassifier(2, oob_score=True).fit(table, "y")


def test_draw_counts_may_exceed_float32_precision():
    model = RandomForestClassifier(1, max_samples=30_000_000).fit(np.zeros((2, 1)), [0, 1], [9, 1])
    np.testing.assert_allclose(model.predict_proba([[0]]), [[0.9, 0.1]], atol=1e-3)
