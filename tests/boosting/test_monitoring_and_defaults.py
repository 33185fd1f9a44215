import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from dask_ensembles import GradientBoostingClassifier, GradientBoostingRegressor, InputError, load
from dask_ensembles.boosting.auto_parameters import AutoParameterResolver, DataShape
from dask_ensembles.losses.classification import LogLoss
from tests.estimators.test_checkpoints import interrupt_fit
from tests.support import (
    assert_same_model,
    fit_in_process,
    get_public_data_path,
    get_trees,
    make_mixed_table,
    split_frame,
    write_shards,
)


def test_metrics_are_pooled_over_all_rows_of_each_set(table, client, tmp_path):
    test = make_mixed_table(900, seed=1).sort_values("y")
    path, names = (
        write_shards(tmp_path, *split_frame(test, 4)),
        ["roc_auc", "average_precision", "accuracy", "neg_log_loss"],
    )
    model = GradientBoostingClassifier(12, scoring=names, early_stopping=False).fit(
        table, "y", "count", eval_set=[table, path]
    )
    for curves, rows in zip(model.evals_result_.values(), (table, test), strict=True):
        labels, probabilities, weights = (
            rows.y == "yes",
            model.predict_proba(rows)[:, 1],
            {"sample_weight": rows["count"]},
        )
        expected = [
            metric(labels, probabilities, **weights)
            for metric in (metrics.roc_auc_score, metrics.average_precision_score, metrics.log_loss)
        ]
        expected[-1] *= -1
        expected.insert(2, metrics.accuracy_score(labels, probabilities > 0.5, **weights))
        np.testing.assert_allclose([curve[-1] for curve in curves.values()], expected, atol=3e-4)


def test_the_first_metric_decides_when_to_stop(table):
    model = GradientBoostingClassifier(200, learning_rate=0.5, scoring=["roc_auc", "loss"], n_iter_no_change=5).fit(
        table, "y"
    )
    assert model.n_estimators_ == np.argmax(model.evals_result_["held_out"]["roc_auc"]) + 1
    with pytest.raises(InputError, match="did you mean 'rmse'"):
        GradientBoostingRegressor(1, scoring="rsme", early_stopping=True).fit(table, "x")


def test_callback_receives_each_round_and_can_stop_the_fit(table, client, tmp_path):
    reports = []
    model = GradientBoostingClassifier(
        500, early_stopping=False, callback=lambda report: (reports.append(report), report.n_rounds == 4)[1]
    )
    model.fit(table, "y", eval_set=[table]).save(tmp_path / "m")
    assert [report.n_rounds for report in reports] == [1, 2, 3, 4]
    assert [report.metrics["validation_0"]["log_loss"] for report in reports] == load(tmp_path / "m").evals_result_[
        "validation_0"
    ]["log_loss"]
    assert_same_model(model, fit_in_process(GradientBoostingClassifier(4), table, "y"))


def test_small_data_trains_on_every_row_and_the_recorded_settings_repeat_the_fit(tmp_path):
    table = make_mixed_table(400)
    model = GradientBoostingRegressor(random_state=0, subsample=1.0).fit(table, "x")
    assert get_trees(model)[0].leaf_weights.sum() == pytest.approx(len(table))
    recorded = {
        name: value for name, value in model.settings_.items() if name in model.get_params() and value is not None
    }
    assert_same_model(model, GradientBoostingRegressor(random_state=0, **recorded).fit(table, "x"))
    for after in (3, model.n_estimators_ - 1):
        resumed = GradientBoostingRegressor(random_state=0, subsample=1.0, checkpoint=tmp_path / "c")
        interrupt_fit(resumed, table, "x", after_trees=after)
        assert_same_model(resumed.fit(table, "x"), model)


def test_a_very_large_fit_is_bounded():
    resolver = AutoParameterResolver({"scoring": "loss"}, DataShape(10**8, 1, False, False), LogLoss(2))
    settings = resolver.resolve_parameters([])
    assert not resolver.plan_trials()
    assert settings["n_estimators"] * settings["subsample"] <= 50
    assert settings["validation_fraction"] <= 0.01


@pytest.mark.parametrize("n_estimators", [pytest.param("auto", marks=pytest.mark.slow), 100])
def test_defaults_do_not_diverge_on_a_rare_class(n_estimators):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300_000, 5)).astype(np.float32)
    y = rng.random(len(X)) < 1 / (1 + np.exp(9.6 - 2 * X[:, 0]))
    assert y.mean() == pytest.approx(0.0005, rel=0.3)
    model = GradientBoostingClassifier(n_estimators, random_state=0).fit(X[:80_000], y[:80_000])
    result = model.evaluate(X[80_000:], y[80_000:])
    assert result["log_loss"] < (0.95 if n_estimators == "auto" else 1) * result.constant["log_loss"]


@pytest.mark.slow
@pytest.mark.parametrize("n_estimators", ["auto", 100])
def test_defaults_do_not_diverge_on_shuttle(n_estimators):
    frame = pd.read_parquet(get_public_data_path("real/shuttle.parquet"))
    test = np.random.default_rng(0).random(len(frame)) < 0.25
    model = GradientBoostingClassifier(n_estimators, random_state=0).fit(frame[~test], "Class")
    assert model.evaluate(frame[test])["log_loss"] < (0.0009 if n_estimators == "auto" else 0.002)


def test_warm_start_reuses_the_tuned_settings():
    table = make_mixed_table(150)
    first = dict((model := GradientBoostingRegressor(warm_start=True, random_state=0).fit(table, "x")).settings_)
    model.set_params(n_estimators=model.n_estimators_ + 2).fit(table, "x")
    assert model.settings_ == first | {"n_estimators": first["n_estimators"] + 2}


def test_trial_that_holds_out_every_weighted_row_is_skipped():
    X = np.arange(100.0)[:, None]
    for row in range(5):  # one of them is held out
        model = GradientBoostingRegressor(max_depth=1, random_state=0).fit(X, X[:, 0], X[:, 0] == row)
        assert model.predict([[50]]) == [row]


def test_scoring_without_validation_rows_raises(table):
    with pytest.raises(InputError, match="scoring needs validation rows"):
        GradientBoostingRegressor(5, scoring="mae").fit(table, "x")
