"""Zero weights, weight scaling, and out-of-bag metrics under weights."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression

import dask_ensembles as de
from tests.support import assert_same_model, split_frame, write_shards

MODELS = [
    de.GradientBoostingRegressor(10),
    de.GradientBoostingRegressor(10, loss="huber"),
    de.GradientBoostingRegressor(10, loss="quantile", quantile=0.8),
    de.GradientBoostingClassifier(10, class_weight="balanced"),
    de.AdaBoostClassifier(5),
    de.AdaBoostRegressor(5, resample=False),
    de.RandomForestClassifier(30, min_samples_leaf=0.05, oob_score=True),
    de.RandomForestRegressor(5, bootstrap=False, max_samples=0.1),
    de.ExtraTreesClassifier(30, max_samples=0.5, oob_score=True),
    de.ExtraTreesRegressor(5, min_samples_split=0.1),
    de.IsolationForest(10, contamination=0.1),
    de.IsolationForest(10, max_samples=0.5, contamination=0.1),
]


def make_padded_dataset():
    """Return rows of which about 3% have weight 1; the others have weight 0 and another distribution."""
    rng = np.random.default_rng(0)
    is_weighted = rng.random(6000) < 0.03
    X = rng.integers(0, 20, (6000, 2)) + 50.0 * ~is_weighted[:, None]
    return X, np.where(is_weighted, X.sum(axis=1) // 14, rng.integers(0, 3, 6000)), is_weighted


def predict_scores(model, X):
    return next(
        getattr(model, name) for name in ("decision_function", "predict_proba", "predict") if hasattr(model, name)
    )(X)


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_zero_weight_rows_equal_dropped_rows(model):
    X, y, is_weighted = make_padded_dataset()
    model = clone(model).set_params(random_state=0)
    padded, dropped = (
        clone(model).fit(X, y, is_weighted * 1.0),
        model.fit(X[is_weighted], y[is_weighted], np.ones(is_weighted.sum())),
    )
    np.testing.assert_allclose(predict_scores(padded, X), predict_scores(dropped, X), atol=1e-6)
    for name in ("oob_score_", "oob_curve_", "max_samples_"):
        np.testing.assert_equal(getattr(padded, name, None), getattr(dropped, name, None))


@pytest.mark.parametrize("weight", [1e-9, 1.0, 7.0])
def test_equal_weights_do_not_change_an_isolation_forest(weight):
    X, model = np.random.default_rng(0).normal(size=(500, 2)), de.IsolationForest(5, random_state=0)
    assert_same_model(clone(model).fit(X, sample_weight=np.full(500, weight)), model.fit(X))


def test_zero_weight_rows_form_no_ranking_pairs():
    X, y, is_weighted = make_padded_dataset()
    groups, model = np.arange(len(y)) // 300, de.GradientBoostingRanker(5, min_samples_leaf=5, random_state=0)
    padded = clone(model).fit(X, y, is_weighted * 1.0, group=groups)
    dropped = model.fit(X[is_weighted], y[is_weighted], group=groups[is_weighted])
    np.testing.assert_allclose(padded.predict(X), dropped.predict(X), atol=1e-6)
    np.testing.assert_allclose(padded.training_loss_, dropped.training_loss_)


def make_imbalanced_frame(row_count, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, 2)), columns=["a", "b"])
    return frame.assign(y=frame.a + rng.normal(0, 0.5, row_count) > 2)


def test_small_class_weights_are_rescaled_like_sample_weights():
    frame, model = make_imbalanced_frame(500, 0), de.GradientBoostingClassifier(5, random_state=0)
    by_row = clone(model).fit(frame, "y", np.where(frame.y, 2.0**-20, 2.0**-22))
    assert_same_model(model.set_params(class_weight={True: 2.0**-20, False: 2.0**-22}).fit(frame, "y"), by_row)


@pytest.mark.parametrize(
    ("model", "minority_weight"),
    [
        (de.RandomForestClassifier(40, class_weight="balanced"), None),
        (de.ExtraTreesClassifier(40, bootstrap=True, min_samples_leaf=10), 30),
        pytest.param(de.BaggingClassifier(LogisticRegression(), 40), 30, marks=pytest.mark.slow),
    ],
    ids=repr,
)
def test_out_of_bag_metrics_cover_heavy_rows(model, minority_weight):
    train, test = make_imbalanced_frame(4000, 0), make_imbalanced_frame(20_000, 1)
    weights = minority_weight and np.where(train.y, minority_weight, 1)
    model = clone(model).set_params(random_state=0)
    scored = clone(model).set_params(oob_score=True).fit(train, "y", weights)
    np.testing.assert_array_equal(scored.predict_proba(train), model.fit(train, "y", weights).predict_proba(train))
    assert scored.oob_evaluation_.n_rows == len(train)
    expected = model.evaluate(test)
    for name in ("accuracy", "balanced_accuracy", "roc_auc"):
        assert scored.oob_evaluation_[name] == pytest.approx(expected[name], abs=0.05)


@pytest.mark.parametrize("options", [{"class_weight": "balanced"}, {"bootstrap": False, "max_samples": 0.5}])
def test_weighted_out_of_bag_predictions_do_not_depend_on_partitions(options, client, tmp_path):
    frame = make_imbalanced_frame(900, 0).assign(w=np.arange(900) % 3)
    model = de.RandomForestClassifier(40, oob_score=True, random_state=0, **options)
    from_files = clone(model).fit(write_shards(tmp_path, *split_frame(frame, 3)), "y", "w")
    model.fit(frame, "y", "w")
    np.testing.assert_array_equal(from_files.oob_decision_function_.compute(), model.oob_decision_function_)
    assert from_files.oob_score_ == model.oob_score_


def test_class_averages_are_nan_if_a_class_is_never_out_of_bag():
    X, y = np.arange(40.0)[:, None], np.r_[np.zeros(20), np.ones(19), 2]
    with pytest.warns(de.DataWarning, match="drawn by every tree"):
        models = [de.RandomForestClassifier(1, oob_score=True, random_state=seed).fit(X, y) for seed in range(6)]
    is_missing = [np.isnan(model.oob_decision_function_[-1, 0]) for model in models]
    assert any(is_missing)
    assert [np.isnan(model.oob_evaluation_["balanced_accuracy"]) for model in models] == is_missing
