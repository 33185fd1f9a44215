"""Reductions over the threads of a process and over the workers of a cluster."""

import contextlib
import gc
import threading
import weakref
from functools import partial

import dask
import numpy as np
import pandas as pd
import pytest
from distributed import Client

from dask_ensembles import (
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    InputError,
    VotingRegressor,
    cross_validate,
)
from dask_ensembles.runtime.reduction import ThreadPool
from tests.runtime.faults import is_cluster_clean
from tests.support import assert_same_model, fit_in_process, split_frame, start_local_cluster, wait_until, write_shards


def list_runtime_threads():
    return [
        thread.name for thread in threading.enumerate() if thread.name.endswith(("ensembles-channel", "ensembles-pool"))
    ]


def test_thread_error_creates_no_reference_cycle():
    pool, barrier, caller = ThreadPool(), threading.Barrier(2), threading.current_thread()

    def fail_on_pool_thread():
        barrier.wait(10)
        return 1 / (threading.current_thread() is caller)

    gc.disable()
    try:
        with contextlib.suppress(ZeroDivisionError):
            pool.run_in_parallel(fail_on_pool_thread, 2)
        pool_ref = weakref.ref(pool)
        del pool
        assert pool_ref() is None
    finally:
        gc.enable()


def test_thread_error_propagates_and_pool_stays_usable():
    pool, barrier, caller = ThreadPool(), threading.Barrier(3), threading.current_thread()

    def fail_on_pool_thread():
        barrier.wait(10)
        return 1 / (threading.current_thread() is caller)

    with pytest.raises(ZeroDivisionError):
        pool.run_in_parallel(fail_on_pool_thread, 3)
    assert sorted(pool.run_in_parallel(lambda: barrier.wait(10), 3)) == [0, 1, 2]


def test_large_responses_preserve_model(client):
    X = np.random.default_rng(0).normal(size=(2_000, 150))
    fitted = GradientBoostingRegressor(3, min_samples_leaf=2).fit(X, X[:, 0] * X[:, 1])
    assert_same_model(fitted, fit_in_process(GradientBoostingRegressor(3, min_samples_leaf=2), X, X[:, 0] * X[:, 1]))


@pytest.mark.parametrize("small_input_cells", [0, 10**6])
def test_stopped_fit_ends_its_threads_without_garbage_collection(small_input_cells, tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(2_000, 150))).rename(columns=str)
    path, initial_count = write_shards(tmp_path, *split_frame(frame, 4)), len(list_runtime_threads())
    gc.disable()
    try:
        with (
            start_local_cluster(2, 2, processes=False, protocol="tcp://", host="127.0.0.1") as cluster,
            Client(cluster),
        ):
            with dask.config.set({"ensembles.small-input-cells": small_input_cells, "ensembles.threads": 2}):
                GradientBoostingRegressor(5_000, callback=lambda report: True).fit(path, "0")
            wait_until(lambda: len(list_runtime_threads()) <= initial_count)
    finally:
        gc.enable()


def test_worker_error_propagates_through_channel(client, table):
    with pytest.raises(InputError, match="non-finite gradient"):
        GradientBoostingRegressor(2, loss=lambda y, scores: (y * np.nan, y * 0 + 1)).fit(table, "x")
    wait_until(lambda: is_cluster_clean(client))


@pytest.mark.parametrize(("small_input_cells", "expected_worker_count"), [(0, 2), (10**6, 1)])
@pytest.mark.parametrize(
    "fit_model",
    [
        pytest.param(lambda model, *data: model.fit(*data), id="alone"),
        pytest.param(partial(cross_validate, cv=2), id="in folds"),
        pytest.param(lambda model, *data: VotingRegressor([("only", model)]).fit(*data), id="as a member"),
    ],
)
def test_small_data_stays_on_one_worker(fit_model, small_input_cells, expected_worker_count, client, table, tmp_path):
    def record_pid(y, scores):
        import os

        (tmp_path / f"pid-{os.getpid()}").touch()
        return scores - y, np.ones_like(y)

    path = write_shards(tmp_path / "data", *split_frame(table, 6))
    with dask.config.set({"ensembles.small-input-cells": small_input_cells}):
        fit_model(GradientBoostingRegressor(2, loss=record_pid), path, "x")
    assert len(list(tmp_path.glob("pid-*"))) == expected_worker_count


@pytest.mark.slow
@pytest.mark.parametrize(("protocol", "options"), [("ws://", {}), ("tls://", {"security": True}), ("tcp://", {})])
def test_reduction_tree_over_each_protocol(protocol, options, table):
    with (
        start_local_cluster(6, processes=False, protocol=protocol, host="127.0.0.1", **options) as cluster,
        Client(cluster),
    ):
        fitted = GradientBoostingClassifier(4, max_bins=2000).fit(table, "y")
    assert_same_model(fitted, fit_in_process(GradientBoostingClassifier(4, max_bins=2000), table, "y"))
