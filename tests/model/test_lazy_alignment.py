"""A lazy prediction is a blockwise expression of its input, so Dask pairs the two by position."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from dask_ensembles import (
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    InputError,
    IsolationForest,
    RandomForestClassifier,
)

FEATURES = ["a", "b"]
PARAMETERS = {"n_estimators": 3, "random_state": 0, "verbose": False}


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(900, 8)), columns=list("abcdefgh"))
    return frame.assign(id=np.arange(900), key=rng.integers(20, size=900), y=frame.a + frame.b)


@pytest.fixture(scope="module")
def partitions(frame):
    """Nine partitions with the same index."""
    return [frame[start : start + 100].reset_index(drop=True) for start in range(0, 900, 100)]


@pytest.fixture(scope="module")
def directory(partitions, tmp_path_factory):
    directory = tmp_path_factory.mktemp("parquet")
    for index, partition in enumerate(partitions):
        partition.to_parquet(directory / f"{index}.parquet", index=False)
    return directory


@pytest.fixture(scope="module")
def regressor(frame):
    return GradientBoostingRegressor(**PARAMETERS).fit(frame[FEATURES], frame.y)


SLOW_SOURCES = ["arrow", "projection", "merge", "duplicates", "set_index"]


@pytest.fixture(
    params=["parquet", "filter", "delayed", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_SOURCES)]
)
def lazy_frame(request, frame, partitions, directory):
    source = dd.read_parquet(directory)
    match request.param:
        case "arrow":
            return dd.read_parquet(directory, filesystem="arrow")
        case "filter":
            return source[source.c > -0.5]
        case "projection":
            return source[["id", "b", "a", "c"]]
        case "merge":
            lookup = dd.from_pandas(pd.DataFrame({"key": range(20), "value": range(20)}), npartitions=3)
            return source.merge(lookup, on="key", broadcast=False)
        case "delayed":
            return dd.from_delayed([dask.delayed(partition) for partition in partitions], meta=partitions[0][:0])
        case "duplicates":
            return dd.from_pandas(frame.set_axis(np.arange(900) // 50), npartitions=4)
        case "set_index":
            return source.set_index("key")
    return source


OPERATIONS = {
    "assign": lambda source, predictions: source.assign(p=predictions),
    "project": lambda source, predictions: source.assign(p=predictions)[["id", "p"]],
    "narrow": lambda source, predictions: source[["id"]].assign(p=predictions),
    "concat": lambda source, predictions: dd.concat([source[["id"]], predictions.rename("p")], axis=1),
    "arithmetic": lambda source, predictions: source.assign(p=(predictions - source.c) + source.c)[["id", "p"]],
    "filter": lambda source, predictions: (result := source.assign(p=predictions))[result.c > 0][["id", "p"]],
    "partitions": lambda source, predictions: source.assign(p=predictions).partitions[1:3],
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_predictions_are_paired_with_their_rows(regressor, frame, lazy_frame, operation):
    result = OPERATIONS[operation](lazy_frame, regressor.predict(lazy_frame)).compute()
    assert len(result)
    assert result.id.is_unique
    np.testing.assert_allclose(result.p, regressor.predict(frame)[result.id], atol=1e-12)


def test_predictions_mask_their_frame(regressor, frame, lazy_frame):
    ids = lazy_frame.id.compute().to_numpy()
    expected = ids[regressor.predict(frame)[ids] > 0]
    assert sorted(lazy_frame[regressor.predict(lazy_frame) > 0].id.compute()) == sorted(expected)


@pytest.mark.parametrize(
    ("estimator", "method"),
    [
        (GradientBoostingClassifier, "predict"),
        (GradientBoostingClassifier, "predict_proba"),
        (GradientBoostingClassifier, "predict_frame"),
        (GradientBoostingClassifier, "decision_function"),
        (GradientBoostingClassifier, "shap_values"),
        (RandomForestClassifier, "predict_members"),
        (RandomForestClassifier, "predict_members_proba"),
        (IsolationForest, "score_samples"),
    ],
)
def test_every_output_is_paired_with_its_rows(estimator, method, frame, directory, client):
    labels = np.array(["low", "middle", "high"])[np.digitize(frame.y, [-1, 1])]
    with dask.config.set({"ensembles.small-input-cells": 10**6}):
        predict = getattr(estimator(**PARAMETERS).fit(frame[FEATURES], labels), method)
    source = dd.read_parquet(directory)
    result = dd.concat([source[["id"]], predict(source)], axis=1).compute()
    pd.testing.assert_frame_equal(result.reset_index(drop=True), predict(frame, keep="id"))


def test_predictions_for_a_path_are_not_paired_by_a_restarting_index(regressor, directory):
    source, predictions = dd.read_parquet(directory), regressor.predict(directory)
    for result in (source.assign(p=predictions), source.y - predictions * 2):
        with pytest.raises(InputError, match="restarts in each partition"):
            result.compute()


def test_predictions_for_a_path_require_a_unique_stored_index_to_be_paired(regressor, frame, directory, tmp_path):
    dd.from_pandas(frame, npartitions=3).to_parquet(unique := tmp_path / "unique")
    result = dd.read_parquet(unique).assign(p=regressor.predict(unique)).compute()
    np.testing.assert_array_equal(result.p, regressor.predict(result))
    dd.read_parquet(directory).to_parquet(duplicates := tmp_path / "duplicates")
    with pytest.raises(InputError, match="duplicate values"):
        dd.read_parquet(duplicates).assign(p=regressor.predict(duplicates)).compute()


def test_a_mask_of_predictions_is_not_evaluated_on_dropped_rows(frame):
    frame = frame.assign(exposure=np.where(frame.key < 10, 1.0, -1.0), y=frame.y.abs())
    valid = frame[frame.exposure > 0]
    model = GradientBoostingRegressor(loss="poisson", **PARAMETERS)
    model.fit(valid[[*FEATURES, "exposure"]], valid.y, exposure="exposure")
    threshold, source = model.predict(valid).mean(), dd.from_pandas(frame, npartitions=3)
    for subset in (source[source.exposure > 0], source.merge(pd.DataFrame({"key": range(10)}), on="key")):
        result = subset[model.predict(subset) > threshold].compute()
        assert sorted(result.id) == valid.id[model.predict(valid) > threshold].tolist()
