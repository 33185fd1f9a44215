"""`evaluate` and its accumulators, against scikit-learn's metrics."""

import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from dask_ensembles import InputError
from dask_ensembles.metrics.evaluation import Evaluation
from dask_ensembles.metrics.summary import summarize_predictions
from dask_ensembles.runtime.reduction import sum_terms
from tests.inspection.models import MODEL_NAMES, build_estimator, get_fitted_model, make_table, predict_response
from tests.support import split_frame, write_shards


def compute_classification_metrics(y, p, w, labels, predicted):
    is_class = np.asarray(y)[:, None] == labels
    scored = [1] if len(labels) == 2 else range(len(labels))
    areas = {"roc_auc": metrics.roc_auc_score, "average_precision": metrics.average_precision_score}
    return {
        "accuracy": metrics.accuracy_score(y, predicted, sample_weight=w),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, predicted, sample_weight=w),
        "log_loss": metrics.log_loss(y, p, sample_weight=w),
    } | {
        name: np.mean([area(is_class[:, k], p[:, k], sample_weight=w) for k in scored]) for name, area in areas.items()
    }


def compute_regression_metrics(y, p, w):
    oracles = {"rmse": metrics.root_mean_squared_error, "mae": metrics.mean_absolute_error, "r2": metrics.r2_score}
    return {name: oracle(y, p, sample_weight=w) for name, oracle in oracles.items()}


@pytest.mark.parametrize("weight", [None, "w"])
@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_every_metric_matches_scikit_learn(model_name, weight):
    model, test = get_fitted_model(model_name), make_table(seed=1)
    y, p, w = test[model.target_name_], predict_response(model, test), test.w if weight else np.ones(len(test))
    result = model.evaluate(test, sample_weight=weight)
    assert not result.bounds
    if model_name.endswith("regression"):
        median = np.quantile(y, 0.5, weights=w, method="inverted_cdf")
        baseline = compute_regression_metrics(y, np.full(len(y), np.average(y, weights=w)), w)
        assert dict(result) == pytest.approx(compute_regression_metrics(y, p, w), rel=1e-12)
        assert result.constant == pytest.approx(baseline | {"mae": np.average(abs(y - median), weights=w)})
        return
    labels, predicted = model.classes_, model.predict(test)
    prior = np.tile([np.average(y == label, weights=w) for label in labels], (len(y), 1))
    assert dict(result) == pytest.approx(compute_classification_metrics(y, p, w, labels, predicted), rel=1e-12)
    assert result.constant == pytest.approx(
        compute_classification_metrics(y, prior, w, labels, labels[prior.argmax(axis=1)])
    )
    np.testing.assert_allclose(result.confusion_matrix, metrics.confusion_matrix(y, predicted, sample_weight=w))
    by_class = metrics.precision_recall_fscore_support(y, predicted, average=None, sample_weight=w)[:3]
    np.testing.assert_allclose(result.per_class[["precision", "recall", "f1"]].T, by_class)
    always_first = metrics.f1_score(y == labels[0], np.ones(len(y), bool), sample_weight=w)
    assert result.per_class.constant_f1[labels[0]] == pytest.approx(always_first)


def test_threshold_changes_the_predicted_classes():
    model, test = get_fitted_model("boosting binary"), make_table(seed=1)
    threshold = np.sort(p := model.predict_proba(test)[:, 1])[300]
    result = model.evaluate(test, threshold=threshold)
    np.testing.assert_array_equal(result.confusion, metrics.confusion_matrix(test.binary == "yes", p >= threshold))
    assert result["accuracy"] != model.evaluate(test)["accuracy"]
    with pytest.raises(InputError, match="from 0 to 1"):
        model.evaluate(test, threshold=30)
    with pytest.raises(InputError, match="two classes"):
        get_fitted_model("forest multiclass").evaluate(test, threshold=0.3)


@pytest.mark.parametrize(("spread", "offset"), [(2, 0), (1e-7, 0.3), (1, -7), (15, 0)])
def test_areas_of_many_rows_are_within_their_stated_bounds(spread, offset):
    rng = np.random.default_rng(0)
    signal, w = rng.normal(size=120_000), 10 ** rng.uniform(-6, 1, 120_000)
    y, p = rng.logistic(size=len(w)) < 2 * signal + offset, 1 / (1 + np.exp(-(spread * signal + offset)))
    p = np.column_stack([1 - p, p])
    result = summarize_predictions(y, p, w).build_evaluation()
    for name, oracle in (("roc_auc", metrics.roc_auc_score), ("average_precision", metrics.average_precision_score)):
        assert abs(result[name] - oracle(y, p[:, 1], sample_weight=w)) <= result.bounds[name] < 0.005
    batches = np.array_split(rng.permutation(len(y)), 7)
    assert (
        sum_terms(summarize_predictions(y[batch], p[batch], w[batch]) for batch in batches).build_evaluation().to_dict()
        == result.to_dict()
    )


@pytest.mark.parametrize("mean", [0, 1e9])
def test_regression_metrics_do_not_depend_on_batching(mean):
    rng = np.random.default_rng(0)
    y, w = mean + rng.standard_t(3, 60_000), rng.random(60_000)
    p = y + rng.normal(size=len(y))
    result = summarize_predictions(y, p, w).build_evaluation()
    assert dict(result) == pytest.approx(compute_regression_metrics(y, p, w), rel=1e-9)
    best = np.average(abs(y - np.quantile(y, 0.5, weights=w, method="inverted_cdf")), weights=w)
    assert abs(result.constant["mae"] - best) <= result.bounds["constant_mae"] < 0.002
    batches = [np.arange(0), *np.array_split(rng.permutation(len(y)), 5)]
    assert (
        sum_terms(summarize_predictions(y[batch], p[batch], w[batch]) for batch in batches).build_evaluation().to_dict()
        == result.to_dict()
    )


def test_curves_match_scikit_learn():
    rng = np.random.default_rng(0)
    y = rng.random(30_000) < (p := rng.random(30_000))
    curves = summarize_predictions(y, np.column_stack([1 - p, p])).build_evaluation().curves[1]
    false, true, _ = metrics.roc_curve(y, p, drop_intermediate=False)
    distances = np.add(curves["false_positive_rate"], curves["true_positive_rate"])
    np.testing.assert_allclose(curves["true_positive_rate"], np.interp(distances, false + true, true), atol=1e-9)
    np.testing.assert_allclose(curves["predicted"], curves["observed"], atol=0.04)


def test_undefined_metrics_are_nan():
    test = make_table(seed=1)
    assert np.isnan(get_fitted_model("boosting binary").evaluate(test[test.binary == "no"])["average_precision"])
    assert np.isnan(
        get_fitted_model("forest regression").evaluate(test.assign(regression=0.1), sample_weight="w")["r2"]
    )
    for model_name in ("forest regression", "forest multiclass"):
        result = get_fitted_model(model_name).evaluate(test.assign(w=0), sample_weight="w")
        assert set(result.to_dict()["metrics"].values()) == {None}
        assert "1,500 rows" in repr(result)


@pytest.mark.parametrize("model_name", ["boosting multiclass", "forest regression"])
def test_a_cluster_gives_the_same_metrics(model_name, client, tmp_path):
    model, test = get_fitted_model(model_name), make_table(seed=1)
    from_files = model.evaluate(write_shards(tmp_path, *split_frame(test, 5)), sample_weight="w").to_dict()
    assert model.evaluate(dd.from_pandas(test, 2), sample_weight="w").to_dict() == from_files
    summary = summarize_predictions(
        test.regression.to_numpy() if "regression" in model_name else np.searchsorted(model.classes_, test.multiclass),
        predict_response(model, test),
        test.w.to_numpy(),
    )
    assert summary.build_evaluation(getattr(model, "classes_", None)).to_dict() == from_files


def test_evaluation_prints_escaped_and_round_trips_through_json():
    frame = make_table(300).assign(y=lambda table: table.binary.map({"yes": "<script>", "no": "\x1b[31m"}))
    result = build_estimator("forest binary").fit(frame, "y", features=["x"]).evaluate(frame, threshold=0.4)
    assert {"baseline", "fraction"} < set(repr(result).split()) and not {"constant", "share"} & set(
        repr(result).split()
    )
    assert "balanced accuracy" in repr(result) and "\x1b" not in repr(result)
    assert "&lt;script&gt;" in result._repr_html_() and "<script>" not in result._repr_html_()
    restored = Evaluation.from_dict(json.loads(json.dumps(result.to_dict(), allow_nan=False)))
    assert restored.to_dict() == result.to_dict() and repr(restored) == repr(result)
    pd.testing.assert_frame_equal(restored.per_class, result.per_class)
