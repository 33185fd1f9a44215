"""Properties of all meta-estimators: reproducibility, serialization, fault tolerance and accuracy."""

import os
import signal
import sys

import dask
import numpy as np
import pandas as pd
import pytest
import sklearn.ensemble
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.neighbors import KNeighborsClassifier

import dask_ensembles
from dask_ensembles import (
    AdaBoostClassifier,
    BaggingClassifier,
    ExtraTreesClassifier,
    IsolationForest,
    ModelFileError,
    StackingClassifier,
    VotingClassifier,
    load,
)
from dask_ensembles.io.location import Location
from dask_ensembles.model.serialization import file_format
from tests.meta.members import ConstantClassifier, make_boosting, make_forest, make_tree_pipeline
from tests.runtime.faults import FaultPoint, is_cluster_clean, open_dedicated_client, run_in_background
from tests.support import fit_in_process, get_public_data_path, split_at_rows, wait_until, write_shards

MODELS = {
    "extra trees": ExtraTreesClassifier(6, max_samples=0.7),
    "bagging": BaggingClassifier(None, 6, max_features=0.7, voting="hard"),
    "external bagging": BaggingClassifier(make_tree_pipeline(), 3),
    "bagged boosting": BaggingClassifier(make_boosting(), 2),
    "isolation": IsolationForest(20, contamination=0.1),
    "voting": VotingClassifier(
        [make_boosting(), AdaBoostClassifier(3), make_tree_pipeline()], voting="soft", max_samples=900
    ),
    "stacking": StackingClassifier([make_boosting(), make_forest(), make_tree_pipeline()], cv=2),
    "nested": StackingClassifier([VotingClassifier([make_forest()])], make_boosting(), cv=0.3, passthrough=True),
}


def make_model(name):
    return clone(MODELS[name]).set_params(random_state=0, verbose=False)


def predict_scores(model, data):
    return np.asarray((model.predict_proba if is_classifier(model) else model.decision_function)(data))


@pytest.fixture
def shards(table, tmp_path):
    with dask.config.set({"ensembles.min-partition-rows": 500}):
        yield write_shards(tmp_path / "data", *split_at_rows(table, [0, 700, 701, 1500]))


@pytest.mark.parametrize("name", MODELS)
def test_cluster_fit_equals_in_process_fit(name, table, shards, client):
    expected, model = fit_in_process(make_model(name), table, "y"), make_model(name).fit(shards, "y")
    assert "on the cluster" in model.notes_[0]
    np.testing.assert_array_equal(predict_scores(model, table), predict_scores(expected, table))
    np.testing.assert_array_equal(predict_scores(model, shards), predict_scores(expected, table))
    if is_classifier(model):
        assert model.evaluate(shards)["log_loss"] == pytest.approx(log_loss(table.y, predict_scores(model, table)))
    wait_until(lambda: is_cluster_clean(client))


@pytest.mark.parametrize("name", MODELS)
def test_save_and_load_round_trip(name, table, tmp_path):
    with dask.config.set(
        {"ensembles.memory-budget": "3MB", "ensembles.threads": 2, "ensembles.min-partition-rows": 1000}
    ):
        model = make_model(name).fit(table, "y")
    model.save(tmp_path / "m")
    loaded = load(tmp_path / "m")
    np.testing.assert_array_equal(predict_scores(loaded, table), predict_scores(model, table))
    assert vars(loaded).keys() == vars(model).keys()
    np.testing.assert_array_equal(predict_scores(clone(loaded).fit(table, "y"), table), predict_scores(model, table))
    assert type(model).__name__ in repr(loaded.describe())
    assert loaded.predict(table[:0]).shape == (0,)


def test_a_stack_can_be_inspected(table):
    model = make_model("stacking").fit(table, "y")
    assert set(model.permutation_importance(table, n_repeats=1).importance.nsmallest(2).index) == {"count", "when"}
    assert np.ptp(model.partial_dependence(table[:100], "x", grid_resolution=3).iloc[:, -1]) > 0.3


def test_loading_builds_no_unknown_type_unless_it_is_trusted(tmp_path):
    X, y = np.arange(20.0)[:, None], np.arange(20) % 2
    BaggingClassifier(KNeighborsClassifier(), 1).fit(X, y).save(tmp_path / "m")
    assert load(tmp_path / "m").predict(X).shape == (20,)
    VotingClassifier([ConstantClassifier(0.9)], voting="soft").fit(X, y).save(tmp_path / "m")
    with pytest.raises(ModelFileError, match=r"trusted=\['tests.meta.members.ConstantClassifier'\]"):
        load(tmp_path / "m")
    assert load(tmp_path / "m", trusted=["tests.meta.members.ConstantClassifier"]).predict_proba(X)[0, 1] == 0.9


def test_only_external_members_need_skops(table, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "skops.io", None)
    StackingClassifier([make_forest()], cv=2, random_state=0).fit(table, "y").save(tmp_path / "m")
    assert load(tmp_path / "m").score(table, "y") > 0.9
    with pytest.raises(ImportError, match=r"pip install .dask-ensembles\[skops\]"):
        BaggingClassifier(make_tree_pipeline(), 1).fit(table, "y").save(tmp_path / "m")


@pytest.mark.parametrize("corruption", ["count", "schema", "order"])
def test_inconsistent_members_are_rejected_on_load(corruption, table, tmp_path):
    StackingClassifier([make_forest()], cv=2).fit(table, "y").save(location := tmp_path / "m")
    document = file_format.read_payload(Location.build_from_url(location))
    member = document["ensemble"]["head"]["members"][0]
    if corruption == "count":
        member[2] += 1
    elif corruption == "schema":
        member[1]["schema"]["features"] *= 9
    else:
        document["ensemble"]["trees"].reverse()
    file_format.write_payload(Location.build_from_url(location), document)
    with pytest.raises(ModelFileError, match="not a valid model"):
        load(location)


@pytest.mark.parametrize(
    "model",
    [make_boosting(), make_forest(), AdaBoostClassifier(9), *map(make_model, ["bagging", "stacking"])],
    ids=type,
)
def test_inside_calibrated_classifier_cv(model, table):
    X, y = table.drop(columns="y"), table.y
    # scikit-learn fits its sigmoid to the logit of predict_proba, which is infinite for a unanimous hard vote.
    method = "isotonic" if getattr(model, "voting", None) == "hard" else "sigmoid"
    calibrated = CalibratedClassifierCV(clone(model).set_params(random_state=0), method=method, cv=2)
    calibrated.fit(X[:1000], y[:1000])
    probabilities = calibrated.predict_proba(X[1000:])
    assert log_loss(y[1000:], probabilities) < 0.55
    assert probabilities[:, 1].mean() == pytest.approx((y[1000:] == "yes").mean(), abs=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["growing a forest", "predicting"])
def test_a_lost_worker_does_not_change_the_model(phase, table, shards, tmp_path):
    with open_dedicated_client() as client:
        fault_point = FaultPoint(client, tmp_path, phase)
        with run_in_background(make_model("stacking").fit, shards, "y") as fit:
            os.kill(fault_point.wait_for_worker(), signal.SIGKILL)
            fault_point.resume_workers()
            model = fit.result(120)
        wait_until(lambda: is_cluster_clean(client))
    assert any("Lost the worker" in note for note in model.notes_)
    np.testing.assert_array_equal(
        predict_scores(model, table), predict_scores(fit_in_process(make_model("stacking"), table, "y"), table)
    )


def make_library_model(library, model_type, task, seed):
    model_class, trees = getattr(library, model_type + task), {"n_estimators": 10, "random_state": seed}
    if model_type in ("Bagging", "ExtraTrees"):
        return model_class(**trees)
    members = [
        (name, getattr(library, name + task)(**trees, min_samples_leaf=5)) for name in ("RandomForest", "ExtraTrees")
    ]
    options = {"cv": 2} if model_type == "Stacking" else {"voting": "soft"} if task == "Classifier" else {}
    return model_class(members, **options, **({"random_state": seed} if library is dask_ensembles else {}))


def load_real_data(name, n_rows=8000):
    frame = pd.read_parquet(get_public_data_path(f"real/{name}.parquet"))
    return pd.get_dummies(frame.sample(min(n_rows, len(frame)), random_state=0), drop_first=True).astype(float)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["Bagging", "ExtraTrees", "Voting", "Stacking"])
@pytest.mark.parametrize(
    ("name", "target"), [("bank_marketing", "y"), ("california_housing", "median_house_value"), ("bike_sharing", "cnt")]
)
def test_as_accurate_as_scikit_learn_on_real_data(model_type, name, target):
    X = load_real_data(name)
    y = X.pop(target if target in X else X.columns[X.columns.str.startswith(f"{target}_")][0])
    task = "Classifier" if y.nunique() == 2 else "Regressor"

    def compute_score(library, seed):
        model = make_library_model(library, model_type, task, seed).fit(X[:2500], y[:2500])
        return (
            roc_auc_score(y[2500:], model.predict_proba(X[2500:])[:, 1])
            if task == "Classifier"
            else model.score(X[2500:], y[2500:])
        )

    actual, reference = (
        np.array([compute_score(library, seed) for seed in range(4)]) for library in (dask_ensembles, sklearn.ensemble)
    )
    noise = np.sqrt(actual.var(ddof=1) + reference.var(ddof=1))  # of the difference between two fits
    assert actual.mean() > reference.mean() - 2 * noise


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shuttle", "california_housing", "diamonds"])
def test_isolation_scores_are_scikit_learns_on_real_data(name):
    X = (
        pd.read_parquet(get_public_data_path(f"real/{name}.parquet"))
        .select_dtypes("number")
        .sample(5000, random_state=0)
    )
    actual = IsolationForest(300, random_state=0).fit(X).score_samples(X)
    first, second = (
        sklearn.ensemble.IsolationForest(n_estimators=300, random_state=seed).fit(X).score_samples(X) for seed in (0, 1)
    )
    assert np.abs(actual - first).mean() < 2 * np.abs(second - first).mean()
