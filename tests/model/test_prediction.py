"""Prediction and evaluation for each form of input."""

import subprocess
import sys

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn import metrics

from dask_ensembles import GradientBoostingClassifier, GradientBoostingRegressor, InputError, RandomForestClassifier
from dask_ensembles.model import trees
from tests.support import split_frame, write_shards


@pytest.fixture
def model(make_classifier, table):
    return make_classifier().fit(table, "y")


def test_columns_are_matched_by_name(model, table):
    expected = model.predict_proba(table)
    np.testing.assert_array_equal(model.predict_proba(table[table.columns[::-1]].assign(extra="x")), expected)
    with pytest.raises(InputError, match=r"lacks the model's column 'town'.*did you mean 'Town'"):
        model.predict(table.rename(columns={"town": "Town"}))
    with pytest.raises(InputError, match="'count' holds text in the data, but held numbers in training"):
        model.predict(table.astype({"count": str}))
    assert model.predict_proba(table[:0]).shape == (0, 2)


def test_a_dask_frame_gives_a_lazy_frame_with_its_index(model, table, client):
    table = table.set_axis(pd.Index(np.arange(len(table)) * 3, name="row")).assign(id=np.arange(len(table)) + 2**60)
    lazy = dd.from_pandas(table, npartitions=5)
    labels, frame = model.predict(lazy), model.predict_proba(lazy, keep=["id"])
    assert labels.divisions == lazy.divisions
    pd.testing.assert_series_equal(
        labels.compute(), pd.Series(model.predict(table), table.index, "string", "prediction")
    )
    assert list(frame.columns) == ["id", "proba_no", "proba_yes"]
    pd.testing.assert_frame_equal(frame.compute(), model.predict_proba(table, keep="id"))
    assert len(model.predict(lazy[lazy.x > 99]).compute()) == 0


def test_a_dask_array_gives_an_array_with_its_row_chunks(make_classifier):
    X = np.random.default_rng(0).normal(size=(500, 4))
    model, lazy = make_classifier().fit(X, X[:, 0] > 0), da.from_array(X, ((100, 0, 400), 3))
    assert model.predict_proba(lazy).chunks == ((100, 0, 400), (2,))
    np.testing.assert_array_equal(model.predict_proba(lazy).compute(), model.predict_proba(X))
    np.testing.assert_array_equal(model.predict(lazy[lazy[:, 1] > 0]).compute(), model.predict(X[X[:, 1] > 0]))


def test_a_path_gives_rows_in_order_with_kept_columns(model, table, client, tmp_path):
    table["id"] = pd.array([None, *range(2**60, 2**60 + len(table) - 1)], "Int64")
    path = write_shards(tmp_path, *split_frame(table, 11))
    pd.testing.assert_frame_equal(
        model.predict_frame(path, keep=["id"]).compute(), model.predict_frame(table, keep=["id"])
    )
    filtered = model.predict_proba(path, filters=[("x", ">", 1)]).compute()
    np.testing.assert_array_equal(filtered, model.predict_proba(table[table.x > 1]))
    with pytest.raises(InputError, match="did you mean 'id'"):
        model.predict(path, keep=["ID"])
    assert model.predict(pa.table(table), keep="id").id.equals(table.id)


@pytest.mark.parametrize("index", [pd.Index([f"r{i}" for i in range(2000)], name="key"), pd.RangeIndex(10, 4010, 2)])
def test_a_stored_index_is_kept(model, table, index, tmp_path):
    for i, shard in enumerate(split_frame(table.set_axis(index), 3)):
        shard.to_parquet(tmp_path / f"{i}.parquet")
    assert model.predict(tmp_path).compute().index.tolist() == index.tolist()


def test_a_model_in_many_chunks_predicts_the_same(make_classifier, model, table, client, monkeypatch):
    monkeypatch.setattr(trees, "CHUNK_BYTES", 1)
    chunked = make_classifier().fit(table, "y")
    assert len(chunked.ensemble_.chunks) > 2
    np.testing.assert_array_equal(chunked.predict_proba(dd.from_pandas(table, 3)).compute(), model.predict_proba(table))
    assert chunked.evaluate(table)["log_loss"] == model.evaluate(table)["log_loss"]


def test_out_of_bag_predictions_are_lazy_for_lazy_input(table, client, tmp_path):
    def fit_forest(data):
        return RandomForestClassifier(30, oob_score=True, random_state=0).fit(data, "y")

    reference = fit_forest(table)
    for data in (write_shards(tmp_path, *split_frame(table, 3)), dd.from_pandas(table, npartitions=4)):
        model = fit_forest(data)
        assert model.oob_score_ == reference.oob_score_
        np.testing.assert_array_equal(model.oob_decision_function_.compute(), reference.oob_decision_function_)


def test_classification_metrics_match_scikit_learn(model, table, client, tmp_path):
    w, p = table.x.abs(), model.predict_proba(table)
    result = model.evaluate(write_shards(tmp_path, *split_frame(table.assign(w=w), 3)), sample_weight="w")
    assert result["accuracy"] == pytest.approx(metrics.accuracy_score(table.y, model.predict(table), sample_weight=w))
    assert result["log_loss"] == pytest.approx(metrics.log_loss(table.y, p, sample_weight=w))
    assert result["roc_auc"] == pytest.approx(metrics.roc_auc_score(table.y, p[:, 1], sample_weight=w), abs=1e-4)
    prior = np.full(len(table), np.average(table.y == "yes", weights=w))
    assert result.constant["log_loss"] == pytest.approx(metrics.log_loss(table.y, prior, sample_weight=w))
    assert "ROC AUC" in str(result)
    assert model.evaluate(table[table.y == "no"]).to_dict()["metrics"]["roc_auc"] is None


def test_regression_metrics_match_scikit_learn(table):
    y, w = table.x.to_numpy() + 1e9, table["count"].to_numpy()
    model = GradientBoostingRegressor(9).fit(table, y)
    result, predicted = model.evaluate(dd.from_pandas(table, 3), y, w), model.predict(table)
    oracles = {"rmse": metrics.root_mean_squared_error, "mae": metrics.mean_absolute_error, "r2": metrics.r2_score}
    assert dict(result) == pytest.approx(
        {name: oracle(y, predicted, sample_weight=w) for name, oracle in oracles.items()}
    )


def test_scores_are_the_log_odds(table):
    model = GradientBoostingClassifier(4).fit(table, "y")
    np.testing.assert_allclose(1 / (1 + np.exp(-model.decision_function(table))), model.predict_proba(table)[:, 1])
    np.testing.assert_array_equal(list(model.staged_decision_function(table))[-1], model.decision_function(table))


def test_in_memory_prediction_imports_neither_distributed_nor_the_report(table, tmp_path):
    GradientBoostingClassifier(2).fit(table, "y").save(tmp_path / "m")
    table.to_parquet(tmp_path / "t")
    program = (
        "import sys, pandas, dask_ensembles as d; d.load('m').predict(pandas.read_parquet('t')); print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, capture_output=True, text=True)
    assert "distributed" not in loaded.stdout.split()
    assert not {"matplotlib", "dask_ensembles.inspection.report.page"} & set(loaded.stdout.split())  # optional


def test_a_stored_range_index_can_be_kept_as_a_column(model, table, tmp_path):
    table[:3].set_axis(pd.RangeIndex(5, 8, name="id")).to_parquet(tmp_path / "a")
    table[:3].set_axis(pd.Index([20, 31, 90], name="id")).to_parquet(tmp_path / "b")
    predicted = model.predict(tmp_path, keep="id").compute()
    assert predicted.index.tolist() == predicted["id"].tolist() == [5, 6, 7, 20, 31, 90]


def test_the_stale_range_of_a_partitioned_write_is_not_used(model, table, tmp_path):
    table.set_axis(pd.RangeIndex(1000, 3000)).to_parquet(tmp_path, partition_cols=["y"])
    assert model.predict(tmp_path).compute().index.tolist() == list(range(2000))


def test_kept_columns_keep_their_labels():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 3)))
    model = GradientBoostingRegressor(1).fit(frame, frame[0])
    assert (
        list(model.predict(frame, keep=[2]))
        == list(model.predict(dd.from_pandas(frame, 2), keep=[2]).compute())
        == [2, "prediction"]
    )


def test_a_renamed_field_is_an_error():
    model = GradientBoostingRegressor(1).fit(pa.table({"s": [{"a": 1, "b": 2}] * 2}), [1, 2])
    with pytest.raises(InputError, match=r"has 's.B' but lacks the model's 's.b'"):
        model.predict(pa.table({"s": [{"a": 1, "B": 2}]}))


def test_small_matrix_fast_path_matches_the_general_path(make_classifier):
    rng = np.random.default_rng(0)
    X = np.where(rng.random((1000, 5)) < 0.1, np.nan, rng.normal(size=(1000, 5)))
    model = make_classifier(max_bins=400).fit(X, X[:, 0] > X[:, 1])
    X[:6, 0] = [-np.inf, np.inf, *model.ensemble_.aggregator.schema.features[0].edges[200:204]]
    for rows in (X, X.astype(np.float32)):
        np.testing.assert_array_equal(model.predict_proba(rows[:90:2]), model.predict_proba(rows)[:90:2])
