"""Boosting against closed-form values, scikit-learn, XGBoost and LightGBM."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
import sklearn.ensemble
import xgboost
from sklearn.datasets import load_breast_cancer, make_friedman1
from sklearn.metrics import mean_squared_error
from sklearn.model_selection import StratifiedKFold, cross_val_score

from dask_ensembles import GradientBoostingClassifier, GradientBoostingRegressor
from tests.support import get_trees

X6, Y6 = np.arange(1.0, 7)[:, None], np.array([5.0, 3, 2, 4, 7, 9])
STUMPS = {"max_depth": 1, "min_samples_leaf": 1, "l2_regularization": 0, "learning_rate": 0.5}


def test_two_stumps_match_a_manual_calculation():
    model = GradientBoostingRegressor(2, **STUMPS).fit(X6, Y6)
    assert model.ensemble_.aggregator.baseline == [5]
    np.testing.assert_allclose(list(model.staged_predict(X6)), [[4.25] * 4 + [6.5] * 2, [4] * 4 + [6.25, 7.75]])
    np.testing.assert_allclose(model.predict([[4.5], [4.51], [5.5], [5.51]]), [4, 6.25, 6.25, 7.75])
    assert get_trees(model)[0].gains == [13.5]


@pytest.mark.parametrize(
    ("parameters", "right_leaf"),
    [
        ({}, 3),
        ({"l2_regularization": 1}, 2),
        ({"l1_regularization": 1}, 2.5),
        ({"max_delta_step": 2}, 2),
        ({"min_split_gain": 13.5}, 3),
        ({"min_split_gain": 13.51}, 0),
        ({"min_samples_leaf": 3}, 5 / 3),
        ({"min_child_weight": 2.5}, 5 / 3),
    ],
)
def test_first_right_leaf_matches_a_manual_calculation(parameters, right_leaf):
    model = GradientBoostingRegressor(1, **STUMPS | parameters).fit(X6, Y6)
    assert model.predict([[6]]) == pytest.approx(5 + 0.5 * right_leaf)


def make_discrete_data(seed, missing_fraction=0.0):
    """Return X, y and weights. Each feature has 40 values, so that binning is exact in every library."""
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 40, (3000, 6)).astype(float)
    y = np.sin(X[:, 0] / 6) * X[:, 1] / 20 + X[:, 2] / 30 + rng.normal(0, 0.3, len(X))
    X[rng.random(X.shape) < missing_fraction] = np.nan
    return X, y, rng.uniform(0.5, 2, len(X))


@pytest.mark.parametrize("seed", range(3))
def test_regression_equals_scikit_learn(seed):
    X, y, weights = make_discrete_data(seed)
    parameters = {"n_estimators": 15, "max_depth": 3, "min_samples_leaf": 10}
    reference = sklearn.ensemble.GradientBoostingRegressor(**parameters).fit(X, y, weights)
    model = GradientBoostingRegressor(l2_regularization=0, **parameters).fit(X, y, weights)
    np.testing.assert_allclose(model.predict(X), reference.predict(X), atol=1e-6)
    np.testing.assert_allclose(model.feature_importances_, reference.feature_importances_, atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_classification_with_nulls_and_penalties_equals_xgboost(seed):
    X, y, weights = make_discrete_data(seed, missing_fraction=0.1)
    y, parameters = y > 0.6, {"n_estimators": 12, "max_depth": 4, "learning_rate": 0.3, "min_child_weight": 5}
    penalties = {"reg_lambda": 2, "reg_alpha": 0.5, "gamma": 2 * 0.4}  # XGBoost's gain is twice ours
    reference = xgboost.XGBClassifier(base_score=np.average(y, weights=weights), **penalties, **parameters).fit(
        X, y, sample_weight=weights
    )
    model = GradientBoostingClassifier(
        l2_regularization=2, l1_regularization=0.5, min_split_gain=0.4, min_samples_leaf=1, **parameters
    ).fit(X, y, weights)
    np.testing.assert_allclose(model.predict_proba(X), reference.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_classification_equals_lightgbm(n_classes):
    X, y, weights = make_discrete_data(5, missing_fraction=0.1)
    y, parameters = pd.qcut(y, n_classes, labels=False), {"n_estimators": 8, "max_depth": 3, "min_child_weight": 8}
    reference = lightgbm.LGBMClassifier(min_child_samples=0, min_data_in_bin=1, reg_lambda=1, verbose=-1, **parameters)
    model = GradientBoostingClassifier(min_samples_leaf=1, **parameters).fit(X, y, weights)
    np.testing.assert_allclose(model.predict_proba(X), reference.fit(X, y, weights).predict_proba(X), atol=1e-5)


def test_breast_cancer_accuracy():
    model, folds = GradientBoostingClassifier(100, max_depth=3), StratifiedKFold(5, shuffle=True, random_state=0)
    assert cross_val_score(model, *load_breast_cancer(return_X_y=True), cv=folds).mean() == pytest.approx(
        0.967, abs=0.012
    )


@pytest.mark.parametrize(("learning_rate", "best_error"), [(1.0, 5.3), (0.1, 2.4)])
def test_shrinkage_on_friedman(learning_rate, best_error):
    errors, (X_test, y_test) = [], make_friedman1(3000, noise=1, random_state=99)
    for seed in range(3):
        model = GradientBoostingRegressor(400, **STUMPS | {"max_depth": 3, "learning_rate": learning_rate})
        model.fit(*make_friedman1(500, noise=1, random_state=seed))
        errors.append(min(mean_squared_error(y_test, stage) for stage in model.staged_predict(X_test)))
    assert np.mean(errors) == pytest.approx(best_error, rel=0.25)


def test_squared_error_overfits_outliers_like_scikit_learn():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, (400, 1))
    clean = x[:, 0] * np.sin(x[:, 0]) / 3
    y = clean + rng.normal(0, 0.3, 400) + (rng.random(400) < 0.05) * rng.choice([-1, 1], 400) * rng.uniform(10, 30, 400)
    model = GradientBoostingRegressor(300, max_bins=400, **STUMPS | {"max_depth": 2, "learning_rate": 0.1}).fit(x, y)
    reference = sklearn.ensemble.GradientBoostingRegressor(n_estimators=300, max_depth=2).fit(x, y)
    errors = [mean_squared_error(clean, fitted.predict(x)) for fitted in (model, reference)]
    assert errors[0] == pytest.approx(errors[1], rel=0.01)
    assert errors[0] > 1
