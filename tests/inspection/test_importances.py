"""Permutation importance and partial dependence, against predictions for frames modified with pandas."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import inspection, metrics

from dask_ensembles import InputError
from dask_ensembles.inspection import context
from dask_ensembles.inspection.permutation_importance import draw_permutation
from tests.inspection.models import (
    FEATURES,
    build_estimator,
    get_fitted_model,
    make_non_additive,
    make_table,
    predict_response,
)
from tests.support import split_frame, write_shards


def compute_reference_importance(model, test, columns, loss, n_repeats):
    def compute_loss(order):
        return loss(predict_response(model, test.assign(**{name: test[name].array.take(order) for name in columns})))

    changes = [
        compute_loss(draw_permutation(len(test), 7, k)) - compute_loss(np.arange(len(test))) for k in range(n_repeats)
    ]
    return np.mean(changes), np.std(changes)


@pytest.mark.parametrize("convert_model", [lambda model: model, make_non_additive], ids=["bins", "values"])
@pytest.mark.parametrize(
    ("model_name", "scoring", "loss"),
    [
        ("boosting multiclass", None, metrics.log_loss),
        ("forest regression", None, metrics.root_mean_squared_error),
        ("forest binary", "roc_auc", lambda y, p, **weights: -metrics.roc_auc_score(y, p[:, 1], **weights)),
    ],
)
def test_permutation_importance_matches_shuffling_with_pandas(model_name, scoring, loss, convert_model):
    model, test = get_fitted_model(model_name), make_table(600, seed=1)
    column_sets = {"x": ["x"], "location": ["town", "shop"], "others": ["when", "grade", "gappy"], "flat": ["flat"]}
    table = convert_model(model).permutation_importance(
        test, None, "w", columns=column_sets, scoring=scoring, n_repeats=2, random_state=7
    )
    for name, columns in column_sets.items():
        expected = compute_reference_importance(
            model, test, columns, lambda p: loss(test[model.target_name_], p, sample_weight=test.w), 2
        )
        assert tuple(table.loc[name]) == pytest.approx(expected, abs=1e-12)
    assert table.importance.is_monotonic_decreasing and table.importance["flat"] == 0


def test_importances_of_sorted_files_with_a_small_sample_match_scikit_learn(monkeypatch, tmp_path):
    monkeypatch.setattr(context, "MAX_SAMPLE_ELEMENTS", 0)
    model, test = get_fitted_model("boosting regression"), make_table(4_000, seed=1).sort_values("x")
    actual = model.permutation_importance(write_shards(tmp_path, *split_frame(test, 8)), scoring="r2")
    expected = inspection.permutation_importance(model, test[FEATURES], test.regression, n_repeats=3, random_state=0)
    np.testing.assert_allclose(actual.importance[FEATURES], expected.importances_mean, rtol=0.1, atol=0.005)
    pd.testing.assert_frame_equal(actual, model.permutation_importance(test, scoring="r2"), check_exact=True)


def test_files_with_different_schemas_give_the_same_results_on_a_cluster(client, tmp_path):
    model, test = get_fitted_model("boosting binary"), make_table(900, seed=1)
    first, second, third = split_frame(test, 3)
    test.loc[third.index, "gappy"] = np.nan
    uneven = first.astype({"count": float, "town": "category"}), second, third.drop(columns="gappy")
    with pytest.warns(match="Absent from some files"):
        importances = model.permutation_importance(write_shards(tmp_path, *uneven), n_repeats=2)
        dependence = model.partial_dependence(tmp_path, "gappy", "w", grid_resolution=4)
    frame = dd.from_pandas(test, 2)
    pd.testing.assert_frame_equal(importances, model.permutation_importance(frame, n_repeats=2), check_exact=True)
    np.testing.assert_array_equal(dependence, model.partial_dependence(frame, "gappy", "w", grid_resolution=4))
    assert importances.index[0] == "x"


def test_sparse_matrices_and_arrays_agree():
    X = scipy.sparse.random_array((600, 30), density=0.05, rng=0).tocsr()
    y = 5 * X[:, [3]].toarray()[:, 0] + X[:, [20]].toarray()[:, 0]
    model = build_estimator("forest regression").fit(X, y)
    table = model.permutation_importance(X, y, n_repeats=2)
    assert list(table.index[:2]) == ["x3", "x20"]
    pd.testing.assert_frame_equal(table, make_non_additive(model).permutation_importance(X.toarray(), y, n_repeats=2))
    curve = model.partial_dependence(X, 3, grid_resolution=3)
    pd.testing.assert_frame_equal(curve, make_non_additive(model).partial_dependence(X, "x3", grid_resolution=3))
    assert curve.prediction.iloc[-1] > curve.prediction.iloc[0]
    np.testing.assert_allclose(model.shap_values(X).sum(axis=1), model.predict(X), atol=1e-12)


@pytest.mark.parametrize("convert_model", [lambda model: model, make_non_additive], ids=["bins", "values"])
@pytest.mark.parametrize("columns", [["gappy"], ["when"], ["shop"], ["grade", "count"]])
def test_partial_dependence_is_the_mean_prediction(columns, convert_model):
    model, test = get_fitted_model("boosting multiclass"), make_table(400, seed=1)
    table = convert_model(model).partial_dependence(test, columns, "w", grid_resolution=4)
    assert list(table) == ["proba_a", "proba_b", "proba_c"] and table.index.names == columns
    assert len(table) == {"gappy": 5, "when": 4, "shop": 5, "grade": 20}[columns[0]]
    for point, means in zip(table.index.to_frame().to_dict("records"), table.to_numpy(), strict=True):
        np.testing.assert_allclose(means, np.average(model.predict_proba(test.assign(**point)), 0, test.w))


def test_partial_dependence_matches_scikit_learn():
    model, X = get_fitted_model("forest regression"), make_table(400, seed=1)[FEATURES]
    expected = inspection.partial_dependence(
        model, X, ["x", "gappy"], custom_values={"x": [-1, 0.5], "gappy": [0, 1, 2]}
    )
    actual = model.partial_dependence(X, ["x", "gappy"], custom_values={"x": [-1, 0.5], "gappy": [0, 1, 2]})
    np.testing.assert_allclose(actual.prediction.unstack(), expected["average"][0])
    assert list(model.partial_dependence(X, "grade").index[:4]) == ["low", "fair", "good", "best"]


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("permutation_importance", {"columns": ["twon"]}, "did you mean 'town'"),
        ("permutation_importance", {"columns": []}, "no columns"),
        ("permutation_importance", {"scoring": "rmse"}, "not a metric of this model"),
        ("permutation_importance", {"threshold": 0.3}, "no effect on log_loss"),
        ("permutation_importance", {"n_repeats": 0}, "n_repeats must be"),
        ("partial_dependence", {"columns": ["x", "x"]}, "no duplicates"),
        ("partial_dependence", {"columns": "x", "custom_values": {"town": ["a"]}}, "not in columns="),
        ("partial_dependence", {"columns": "x", "custom_values": {"x": ["a"]}}, "holds text"),
        ("partial_dependence", {"columns": "x", "custom_values": {"x": []}}, "not empty"),
    ],
)
def test_invalid_arguments_raise(method, arguments, message):
    with pytest.raises(InputError, match=message):
        getattr(get_fitted_model("boosting binary"), method)(make_table(50), **arguments)


def test_model_without_splits_has_no_importance_or_dependence():
    X, y = np.zeros((50, 2)), np.arange(50.0)
    model = build_estimator("boosting regression").fit(X, y)
    assert not model.permutation_importance(X + y[:, None], y).to_numpy().any()
    np.testing.assert_allclose(model.partial_dependence(X + y[:, None], 0), 24.5)
