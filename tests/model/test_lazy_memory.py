"""Lazy outputs stay within a worker's memory, whatever the size of the model and the width of the output."""

import dataclasses
import pickle

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

from dask_ensembles import InputError, RandomForestClassifier, RandomForestRegressor
from dask_ensembles.dataset.dataset import DataInput
from dask_ensembles.inspection import context
from dask_ensembles.model.prediction import lazy, predictor
from dask_ensembles.model.trees import Trees
from dask_ensembles.progress import Progress
from tests.support import split_frame, write_shards


def make_frame(row_count):
    return pd.DataFrame(np.random.default_rng(0).normal(size=(row_count, 3)), columns=["a", "b", "y"])


@pytest.fixture
def classifier(monkeypatch):
    """A forest with 30 member probabilities per row, and limits of 90 rows per partition and 64 per batch."""
    monkeypatch.setattr(lazy, "PARTITION_OUTPUT_BYTES", 90 * 30 * 8)
    monkeypatch.setattr(predictor, "BATCH_PREDICTION_BYTES", 1)
    frame = make_frame(300)
    labels = np.array(["low", "middle", "high"])[np.digitize(frame.y, [-1, 1])]
    return RandomForestClassifier(10, random_state=0, verbose=False).fit(frame[["a", "b"]].to_numpy(), labels)


@pytest.mark.parametrize("filters", [None, [("x0", ">", -1)]])
def test_partitions_of_a_path_are_split_for_a_wide_output(classifier, filters, tmp_path):
    frame = make_frame(1_500)[["a", "b"]].set_axis(["x0", "x1"], axis=1)
    path = write_shards(tmp_path, *split_frame(frame, 11))
    expected = classifier.predict_members_proba(frame[frame.x0 > -1] if filters else frame, keep="x1")
    predictions = classifier.predict_members_proba(path, keep="x1", filters=filters)
    assert predictions.map_partitions(len).compute().max() == 90
    pd.testing.assert_frame_equal(predictions.compute(), expected.reset_index(drop=True))


def test_chunks_of_an_array_are_split_for_a_wide_output(classifier):
    X = make_frame(200)[["a", "b"]].to_numpy()
    predictions = classifier.predict_members_proba(da.from_array(X, ((200, 0), 1)))
    assert predictions.chunks == ((90, 90, 20, 0), (10,), (3,))
    np.testing.assert_array_equal(predictions.compute(), classifier.predict_members_proba(X))


def test_batches_of_a_frame_are_joined_in_order(classifier):
    frame = make_frame(300)[["a", "b"]].set_axis(["x0", "x1"], axis=1)
    predictions = classifier.predict_frame(dd.from_pandas(frame, npartitions=2), keep="x0")
    pd.testing.assert_frame_equal(predictions.compute(), classifier.predict_frame(frame, keep="x0"))


def test_the_graph_contains_the_model_once():
    frame = make_frame(3_000)
    model = RandomForestRegressor(10, random_state=0, verbose=False).fit(frame, "y")
    predictions = model.predict(dd.from_pandas(frame, npartitions=20)).optimize()
    task_sizes = [len(pickle.dumps(task)) for task in predictions.dask.values()]
    assert sum(task_sizes) < 3 * sum(chunk.n_bytes for chunk in model.ensemble_.chunks)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.filterwarnings("ignore:Sending large graph")
def test_large_models_and_wide_outputs_fit_small_workers(tmp_path):
    frame = make_frame(100_000)
    model = RandomForestRegressor(1, random_state=0, verbose=False).fit(frame, "y")
    expected, [chunk] = model.predict(frame[:2_000]), model.ensemble_.chunks
    copies = [Trees(*map(np.copy, chunk)) for _ in range(700_000_000 // chunk.n_bytes)]
    model.ensemble_ = dataclasses.replace(model.ensemble_, chunks=copies)
    wide_model = RandomForestRegressor(100, max_depth=2, random_state=0, verbose=False).fit(frame[:100], "y")
    small_path = write_shards(tmp_path / "small", *split_frame(frame[:2_000], 4))
    make_frame(1_200_000).to_parquet(large_path := tmp_path / "large.parquet", row_group_size=1_200_000)
    options = {"memory_limit": "1GB", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        np.testing.assert_allclose(client.compute(model.predict(small_path)).result(timeout=150), expected)
        assert (wide_model.predict_members(large_path).count().compute() == 1_200_000).all()
        with pytest.raises(InputError, match="repartition"):
            wide_model.predict_members(dd.read_parquet(large_path)).count().compute()
        repartitioned = dd.read_parquet(large_path).repartition(npartitions=5)
        assert (wide_model.predict_members(repartitioned).count().compute() == 1_200_000).all()


def test_a_sample_of_long_text_is_bounded_by_bytes(monkeypatch):
    monkeypatch.setattr(context, "MAX_SAMPLE_BYTES", 500_000)
    frame = make_frame(2_000).assign(text=[f"{i % 7:01000}" for i in range(2_000)])
    model = RandomForestRegressor(1, verbose=False).fit(frame, "y")
    with context.open_prediction_context(model.ensemble_, DataInput(frame), Progress(False)) as opened:
        assert 400_000 < context.take_sample(opened, ["a", "text"]).nbytes <= 500_000
        assert len(context.take_sample(opened, ["a"])) == 2_000
