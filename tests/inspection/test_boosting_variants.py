"""Evaluation, explanation and export with other losses, offsets, ranking, target statistics and AdaBoost."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from dask_ensembles import InputError
from dask_ensembles.dataset import partitions
from dask_ensembles.estimators.adaboost import AdaBoostClassifier, AdaBoostRegressor
from dask_ensembles.estimators.gradient_boosting import GradientBoostingRanker
from dask_ensembles.estimators.inspection_mixin import get_exportable_parameters
from dask_ensembles.inspection.permutation_importance import draw_permutation
from tests.inspection.models import (
    FEATURES,
    build_estimator,
    get_fitted_model,
    make_non_additive,
    make_table,
    predict_response,
)
from tests.model.test_export import parametrize_formats, predict_with_export
from tests.support import split_at_rows, write_shards


def make_claims(seed):
    frame, rng = make_table(800, seed), np.random.default_rng(seed)
    years = rng.uniform(0.1, 2, len(frame))
    return frame.assign(years=years, margin=rng.normal(0, 0.1, len(frame)), n=rng.poisson(years * np.exp(frame.x / 2)))


def test_inspection_uses_the_fitted_loss_and_exposure(tmp_path):
    train, test = make_claims(0), make_claims(1)
    model = build_estimator("boosting regression", loss="poisson").fit(train, "n", features=FEATURES, exposure="years")
    result, baseline = model.evaluate(test, sample_weight="w"), test.years * train.n.sum() / train.years.sum()
    for scores, predicted in ((result, model.predict(test)), (result.constant, baseline)):
        assert scores["poisson_deviance"] == pytest.approx(
            metrics.mean_poisson_deviance(test.n, predicted, sample_weight=test.w)
        )
    assert model.permutation_importance(test, n_repeats=1).attrs["metric"] == "poisson_deviance"
    np.testing.assert_allclose(np.exp(model.shap_values(test).sum(axis=1)), model.predict(test))
    rates = model.partial_dependence(test, "x", custom_values={"x": [1.0]}, exposure=1.0)
    assert rates.prediction.item() == pytest.approx(model.predict(test.assign(x=1.0), exposure=1.0).mean())
    with pytest.raises(InputError, match="no input for exposure"):
        model.export(tmp_path / "model", "lightgbm")


def test_onnx_export_accepts_offsets(tmp_path):
    model, test = build_estimator("boosting regression", loss="poisson"), make_claims(1)
    model.fit(make_claims(0), "n", features=FEATURES, exposure="years", base_margin="margin")
    offsets = {"exposure": test[["years"]].to_numpy(), "base_margin": test[["margin"]].to_numpy()}
    np.testing.assert_allclose(predict_with_export(model, "onnx", test, tmp_path, **offsets), model.predict(test))


@parametrize_formats
@pytest.mark.parametrize(
    ("model_name", "target", "parameters"),
    [
        ("boosting regression", "n", {"loss": "poisson"}),
        ("boosting binary", "binary", {"loss": "exponential"}),
        ("boosting multiclass", "multiclass", {"grow_policy": "symmetric"}),
    ],
)
def test_other_losses_and_grow_policies_export_and_have_additive_shap_values(
    model_name, target, parameters, format, tmp_path
):
    model, test = (
        build_estimator(model_name, **parameters).fit(make_claims(0), target, "w", features=FEATURES),
        make_claims(1),
    )
    np.testing.assert_allclose(predict_with_export(model, format, test, tmp_path), predict_response(model, test))
    raw = np.log(model.predict(test)) if target == "n" else model.decision_function(test)
    np.testing.assert_allclose(model.shap_values(test).sum(axis=1), raw, atol=1e-12)


def test_pinball_loss_matches_scikit_learn():
    model, test = get_fitted_model("boosting regression", loss="quantile", quantile=0.8), make_table(seed=1)
    expected = metrics.mean_pinball_loss(test.regression, model.predict(test), alpha=0.8)
    assert model.evaluate(test)["pinball_loss"] == pytest.approx(expected)


def make_queries(seed):
    frame = make_table(600, seed)
    return frame.assign(query=np.arange(600) // 20, relevance=frame.regression.clip(0, 3).astype(int))


def compute_mean_ndcg(frame, scores, k):
    groups = frame.assign(score=scores).query("w > 0").groupby("query")
    values = [metrics.ndcg_score([2.0**group.relevance - 1], [group.score], k=k) for _, group in groups]
    return np.average(values, weights=groups.w.mean())


def test_ndcg_of_groups_that_span_files_and_batches(monkeypatch, tmp_path):
    model, test = GradientBoostingRanker(5, learning_rate=0.3, random_state=0, verbose=False), make_queries(1)
    scores = model.fit(make_queries(0), "relevance", group="query", features=FEATURES).predict(test)
    monkeypatch.setattr(partitions, "compute_batch_rows", lambda n_columns: 1)  # so that no batches are joined
    data = write_shards(tmp_path / "data", *split_at_rows(test, [7, 13, 50, 110, 333]))
    result = model.evaluate(data, sample_weight="w")
    assert dict(result) == pytest.approx({f"ndcg@{k}": compute_mean_ndcg(test, scores, k) for k in (1, 3, 5, 10)})
    assert result.constant["ndcg@3"] == pytest.approx(compute_mean_ndcg(test, 0 * scores, 3))
    table = model.permutation_importance(data, None, "w", columns="x", scoring="ndcg@7", n_repeats=1)
    permuted = model.predict(test.assign(x=test.x.to_numpy()[draw_permutation(600, 0, 0)]))
    assert table.importance["x"] == pytest.approx(
        compute_mean_ndcg(test, scores, 7) - compute_mean_ndcg(test, permuted, 7)
    )
    model.report(tmp_path / "report.html", test)
    assert "NDCG@10" in (tmp_path / "report.html").read_text(encoding="utf-8")
    model.group_name_ = None
    with pytest.raises(InputError, match="pass group="):
        model.evaluate(test)


def test_group_adds_ndcg_to_regression_metrics(client):
    model, test = get_fitted_model("boosting regression"), make_queries(1)
    result = model.evaluate(test, "relevance", "w", group=test["query"].to_numpy())
    assert result["ndcg@5"] == pytest.approx(compute_mean_ndcg(test, model.predict(test), 5)) and "rmse" in result


def test_target_statistics_are_explained_but_not_exported(tmp_path):
    model, test = (
        build_estimator("boosting regression", categorical_encoding="auto", n_estimators=12),
        make_table(400, seed=1),
    )
    model.fit(make_table(), "regression", features=FEATURES)
    n_features = len(model.ensemble_.aggregator.schema.features)
    assert (model.ensemble_.chunks[0].splits[:, 0] >= n_features).any()
    for method, arguments in (
        ("permutation_importance", {"n_repeats": 1}),
        ("partial_dependence", {"columns": "shop"}),
    ):
        by_bins, by_values = (
            getattr(variant, method)(test, **arguments) for variant in (model, make_non_additive(model))
        )
        pd.testing.assert_frame_equal(by_bins, by_values, check_exact=True)
    np.testing.assert_allclose(model.shap_values(test).sum(axis=1), model.predict(test), atol=1e-12)
    assert model.describe().columns["read as"]["shop"].endswith("with target statistics")
    with pytest.raises(InputError, match=r"target statistics of .*'shop'.*categorical_encoding=\"native\""):
        model.export(tmp_path / "model", "onnx")
    model.set_params(**get_exportable_parameters(model, "onnx")).fit(make_table(), "regression", features=FEATURES)
    np.testing.assert_allclose(predict_with_export(model, "onnx", test, tmp_path), model.predict(test))


def test_describe_has_learning_curves_and_resolved_settings():
    model = build_estimator("boosting binary", learning_rate="auto", early_stopping=False)
    model.fit(make_table(), "binary", features=FEATURES, eval_set=[make_table(seed=1)])
    description = model.describe()
    [(name, recorded)] = model.evals_result_.items()
    assert description.curves["log_loss"][name].dropna().tolist() == recorded["log_loss"]
    assert description.curves["log_loss"][name][5] == pytest.approx(model.evaluate(make_table(seed=1))["log_loss"])
    assert description.curves["log_loss"]["training sample"].dropna().is_monotonic_decreasing
    assert description.settings["learning_rate"] == model.settings_["learning_rate"]
    assert "Curve of log loss" in repr(description)


@pytest.mark.parametrize(
    ("model_type", "target"), [(AdaBoostClassifier, "multiclass"), (AdaBoostRegressor, "regression")]
)
def test_adaboost_is_inspected_but_not_exported(model_type, target, tmp_path):
    model, test = (
        model_type(4, random_state=0, verbose=False).fit(make_table(), target, features=FEATURES),
        make_table(300, seed=1),
    )
    dependence = model.partial_dependence(test, "x", custom_values={"x": [2.0]})
    np.testing.assert_allclose(dependence.iloc[0], predict_response(model, test.assign(x=2.0)).mean(axis=0))
    assert model.permutation_importance(test, n_repeats=1).importance["flat"] == 0
    assert len(model.describe().trees) == 4
    for call in (lambda: model.export(tmp_path / "model", "onnx"), lambda: model.shap_values(test)):
        with pytest.raises(InputError, match=f"combined by '{model.ensemble_.aggregator.aggregation_type}'"):
            call()
    with pytest.raises(InputError, match=f"cannot express {model_type.__name__}"):
        get_exportable_parameters(model, "lightgbm")
