"""A seeded model is independent of the workers, the partitioning and the input format."""

import contextlib

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
from distributed import Client

from dask_ensembles import (
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from tests.support import (
    assert_same_model,
    fit_in_process,
    make_mixed_table,
    split_at_rows,
    split_frame,
    start_local_cluster,
    write_shards,
)

SAMPLING_PARAMETERS = {"subsample": 0.6, "colsample_bytree": 0.8, "max_features": 0.7, "random_state": 1}
CASES = {
    "boosting classifier": (
        lambda: GradientBoostingClassifier(5, early_stopping=True, **SAMPLING_PARAMETERS),
        "label",
        "w",
    ),
    "boosting regressor": (lambda: GradientBoostingRegressor(5, **SAMPLING_PARAMETERS), "x", None),
    "forest classifier": (lambda: RandomForestClassifier(12, class_weight="balanced", random_state=1), "y", None),
    "forest regressor": (lambda: RandomForestRegressor(12, max_features=2, max_samples=0.8, random_state=1), "x", "w"),
}


def spy_on_kernels():
    """Record this worker's calls to the training kernels."""
    from dask_ensembles.boosting.grower import histogram
    from dask_ensembles.forest.grower import grower

    def patch_kernel(module, kernel):
        setattr(module, kernel.__name__, lambda *args: grower.calls.append(kernel.__name__) or kernel(*args))

    grower.calls = []
    patch_kernel(grower, grower._grow_nodes_kernel)
    patch_kernel(histogram, histogram.accumulate_histograms)


def pop_kernel_call_count():
    from dask_ensembles.forest.grower import grower

    return len([grower.calls.pop() for _ in range(len(grower.calls))])


@pytest.fixture(scope="module")
def weighted_table():
    frame = make_mixed_table(3_000)
    return frame.assign(w=np.random.default_rng(0).exponential(size=3_000), label=frame["count"] % 3)


@pytest.fixture(scope="module", params=[(0, 0), (1, 2), (2, 1), (3, 1)], ids="{0[0]} workers".format)
def spied_cluster(request):
    if not request.param[0]:
        yield None
        return
    with start_local_cluster(*request.param) as cluster:
        with Client(cluster) as client:
            client.run(spy_on_kernels)
        yield cluster


@pytest.fixture
def optional_client(spied_cluster):
    with Client(spied_cluster) if spied_cluster else contextlib.nullcontext() as client:
        yield client


@pytest.mark.parametrize("case", CASES)
def test_model_is_independent_of_workers_partitions_and_input_format(optional_client, case, weighted_table, tmp_path):
    make_model, target, weight = CASES[case]
    expected = fit_in_process(make_model(), weighted_table, target, weight)
    inputs = [weighted_table]
    for n in (1, 7):
        inputs += [
            write_shards(tmp_path / str(n), *split_frame(weighted_table, n)),
            dd.from_pandas(weighted_table, npartitions=n),
        ]
    for data in inputs:
        model = make_model().fit(data, target, weight)
        assert_same_model(model, expected)
        np.testing.assert_array_equal(model.predict(weighted_table), expected.predict(weighted_table))
        assert ("on the cluster" in model.notes_[0]) == bool(optional_client)
        if optional_client:
            calls = list(optional_client.run(pop_kernel_call_count).values())
            assert sum(calls) == 12 if "forest" in case else min(calls) > 0


@pytest.mark.parametrize("seed", range(8))
def test_model_is_independent_of_file_and_row_group_boundaries(make_classifier, seed, tmp_path):
    rng, frame = np.random.default_rng(seed), make_mixed_table(1_200, seed)
    shards = split_at_rows(frame, np.sort(rng.integers(0, len(frame), rng.integers(1, 14))))
    path = write_shards(tmp_path, *shards, row_group_size=int(rng.integers(5, 400)))
    expected = fit_in_process(make_classifier(max_bins=40), frame, "y")
    with dask.config.set(
        {"ensembles.min-partition-rows": int(rng.integers(1, 500)), "ensembles.threads": seed % 4 + 1}
    ):
        assert_same_model(make_classifier(max_bins=40).fit(path, "y"), expected)
        assert_same_model(
            make_classifier(max_bins=40).fit(dd.from_map(lambda shard: shard, shards, meta=frame[:0]), "y"), expected
        )


def test_row_count_above_bin_sample_size_and_block_size(make_classifier, tmp_path):
    frame = make_mixed_table(260_000)
    model = make_classifier(n_estimators=2, max_depth=4).fit(
        write_shards(tmp_path, *split_at_rows(frame, [7, 70_001, 200_000])), "y"
    )
    assert_same_model(model, fit_in_process(make_classifier(n_estimators=2, max_depth=4), frame, "y"))


def test_model_is_independent_of_array_chunks(make_classifier, client):
    X = np.random.default_rng(0).normal(size=(900, 6))
    y, expected = X[:, 0] > X[:, 1], fit_in_process(make_classifier(), X, X[:, 0] > X[:, 1])
    lazy = da.from_array(X, (250, 4))
    assert_same_model(make_classifier().fit(lazy, da.from_array(y, 400)), expected)
    assert_same_model(make_classifier().fit(lazy, y), expected)
    mask = lazy[:, 0] < 99  # makes the chunks' sizes unknown
    assert_same_model(make_classifier().fit(lazy[mask], da.from_array(y, 250)[mask]), expected)


def test_in_process_workers_give_same_model(make_classifier, table):
    with start_local_cluster(6, processes=False) as cluster, Client(cluster):  # enough for a fan-in tree
        assert_same_model(make_classifier().fit(table, "y"), fit_in_process(make_classifier(), table, "y"))


def test_small_in_memory_input_is_fitted_locally(make_classifier, table, client):
    with dask.config.set({"ensembles.small-input-cells": 10**6}):
        assert "in this process" in make_classifier().fit(table, "y").notes_[0]


def test_configured_scheduler_address_is_used(make_classifier, table, _shared_cluster):
    with dask.config.set({"scheduler-address": _shared_cluster.scheduler_address}):
        assert _shared_cluster.scheduler_address in make_classifier().fit(table, "y").notes_[0]
