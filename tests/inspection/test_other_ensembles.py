"""Inspection of composite models and other forests, and of nested and temporal columns."""

import datetime
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import dask_ensembles as de
from dask_ensembles.estimators.inspection_mixin import get_exportable_parameters
from dask_ensembles.inspection.permutation_importance import draw_permutation
from tests.inspection.models import FEATURES, build_estimator, make_table
from tests.inspection.test_description import extract_figures
from tests.model.test_export import parametrize_formats, predict_with_export


def make_members():
    return [("forest", build_estimator("forest binary")), ("linear", LogisticRegression())]


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: de.VotingClassifier(make_members(), voting="soft"),
        lambda: de.StackingClassifier(make_members(), cv=2),
        lambda: de.BaggingClassifier(LogisticRegression(), n_estimators=3),
    ],
    ids=["voting", "stacking", "bagging"],
)
def test_external_members_are_explained_by_their_predictions(make_model):
    model, test = make_model().set_params(verbose=False, random_state=0), make_table(300, seed=1)
    model.fit(make_table(500), "binary", features=["x", "count"])
    unpermuted = metrics.log_loss(test.binary, model.predict_proba(test))
    permuted = metrics.log_loss(
        test.binary, model.predict_proba(test.assign(x=test.x.to_numpy()[draw_permutation(300, 0, 0)]))
    )
    assert model.evaluate(test)["log_loss"] == pytest.approx(unpermuted)
    assert model.permutation_importance(test, n_repeats=1).importance["x"] == pytest.approx(permuted - unpermuted)
    dependence = model.partial_dependence(test, "count", custom_values={"count": [7]})
    np.testing.assert_allclose(dependence.iloc[0], model.predict_proba(test.assign(count=7)).mean(axis=0))
    assert json.loads(json.dumps(model.describe().to_dict()))["estimator"] == type(model).__name__
    with pytest.raises(de.InputError, match="needs a sum or mean of trees"):
        model.shap_values(test)
    with pytest.raises(de.InputError, match=f"cannot express {type(model).__name__}"):
        get_exportable_parameters(model, "onnx")


@parametrize_formats
@pytest.mark.parametrize("model_type", [de.ExtraTreesRegressor, de.BaggingRegressor])
def test_extra_and_bagged_trees_export_and_have_additive_shap_values(model_type, format, tmp_path):
    model, test = model_type(n_estimators=3, random_state=0, verbose=False), make_table(seed=1)
    assert get_exportable_parameters(model, format) == {}
    model.fit(make_table(500), "regression", features=FEATURES)
    np.testing.assert_allclose(predict_with_export(model, format, test, tmp_path), model.predict(test), atol=1e-12)
    np.testing.assert_allclose(model.shap_values(test[:50]).sum(axis=1), model.predict(test[:50]), atol=1e-12)


def test_an_isolation_forest_has_no_metrics():
    model, test = (
        de.IsolationForest(5, random_state=0, verbose=False).fit(make_table(), features=["x", "count"]),
        make_table(200),
    )
    dependence = model.partial_dependence(test, "x", custom_values={"x": [3.0]})
    assert dependence.prediction.item() == pytest.approx(model.score_samples(test.assign(x=3.0)).mean())
    assert list(model.describe().columns) == ["read as"]
    with pytest.raises(de.InputError, match="has no target"):
        model.permutation_importance(test, "regression")


def test_a_saved_forest_is_reported_out_of_bag(tmp_path):
    model = build_estimator("forest multiclass", n_estimators=30, oob_score=True).fit(
        make_table(400), "multiclass", features=["x"]
    )
    model.save(tmp_path / "model")
    loaded = de.load(tmp_path / "model")
    assert repr(loaded.describe().out_of_bag) == repr(model.oob_evaluation_) and "Out of bag" in repr(loaded.describe())
    np.testing.assert_array_equal(loaded.describe().curves["error_rate"]["out of bag"], model.oob_curve_[:, 1])
    loaded.report(tmp_path / "report.html")
    figures = extract_figures((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert "out of bag" in figures["Learning curve"] and "ROC curve" in figures


def test_inspection_of_nested_and_temporal_columns_with_many_classes(tmp_path):
    rng = np.random.default_rng(0)
    x, days = rng.normal(size=(400, 2)), rng.integers(0, 90, 400)
    table = pa.table(
        {
            "vector": x.tolist(),
            "flag": pa.array(x[:, 0] > 0, mask=days < 9),
            "day": [datetime.date(2020, 1, 1) + datetime.timedelta(int(day)) for day in days],
            "zoned": pd.to_datetime(days, unit="D", utc=True).tz_convert("Asia/Tokyo"),
            "wait": pd.to_timedelta(days, "h"),
            "empty": pa.nulls(400),
            "y": days % 40,
        }
    )
    model = build_estimator("forest multiclass", n_estimators=2).fit(table, "y")
    model.report(tmp_path / "report.html", table)
    captions = set(extract_figures((tmp_path / "report.html").read_text(encoding="utf-8")))
    assert {f"Partial dependence on {name}" for name in ("flag", "day", "zoned", "wait", "empty")} < captions
    assert list(model.evaluate(table)) == ["accuracy", "balanced_accuracy", "log_loss"]
    assert model.describe().columns["read as"]["vector"] == "2 features of numbers"
    assert model.shap_values(table).shape == (400, 7, 40)
    dependence = model.partial_dependence(table, "vector", custom_values={"vector": [[1.0, 2.0]]})
    expected = model.predict_proba(table.set_column(0, "vector", [[[1.0, 2.0]] * 400])).mean(axis=0)
    np.testing.assert_allclose(dependence.iloc[0], expected)
    with pytest.raises(de.InputError, match="several values per row"):
        model.partial_dependence(table, "vector")
