"""Worker processes are killed, frozen and retired while they are blocked in a specified phase."""

import contextlib
import os
import signal

import dask
import dask.dataframe as dd
import numpy as np
import pytest

from dask_ensembles import ClusterError, DataWarning, GradientBoostingClassifier, InputError, RandomForestClassifier
from tests.runtime.faults import FaultPlugin, FaultPoint, is_cluster_clean, open_dedicated_client, run_in_background
from tests.support import assert_same_model, fit_in_process, split_frame, wait_until, write_shards

pytestmark = pytest.mark.slow


def make_booster():
    return GradientBoostingClassifier(8, max_depth=3, subsample=0.7, early_stopping=True, random_state=0)


def make_forest():
    return RandomForestClassifier(30, oob_score=True, random_state=0)


@pytest.fixture
def shards(table, tmp_path):
    return write_shards(tmp_path / "data", *split_frame(table, 6))


@pytest.mark.parametrize(
    ("make_model", "input_format", "phase", "skipped_calls", "fault"),
    [
        (make_booster, "dask", "loading", 1, "kill"),
        (make_booster, "pandas", "profiling", 0, "kill all"),
        (make_booster, "path", "binning", 1, "kill"),
        (make_booster, "dask", "building histograms", 5, "kill"),
        (make_booster, "pandas", "building histograms", 5, "kill all"),
        (make_booster, "path", "building histograms", 5, "retire"),
        (make_booster, "path", "building histograms", 5, "freeze"),
        (make_booster, "path", "starting a round", 8, "kill"),  # after the last tree
        (make_forest, "dask", "growing a forest", 0, "kill"),
        (make_forest, "path", "growing a forest", 4, "kill all"),
        (make_forest, "pandas", "growing a forest", 0, "retire"),
        (make_forest, "path", "growing a forest", 0, "freeze"),
        (make_forest, "path", "out of bag", 0, "kill"),
    ],
)
def test_worker_loss_preserves_model(make_model, input_format, phase, skipped_calls, fault, table, shards, tmp_path):
    data = {"path": shards, "dask": dd.from_pandas(table, npartitions=6), "pandas": table}[input_format]
    settings = {"distributed.scheduler.worker-ttl": "6s"}
    with dask.config.set(settings if fault == "freeze" else {}), open_dedicated_client() as client:
        fault_point = FaultPoint(client, tmp_path, phase, skipped_calls)
        with run_in_background(make_model().fit, data, "y") as future:
            pid = fault_point.wait_for_worker()
            if fault == "retire":
                client.retire_workers([fault_point.addresses_by_pid[pid]], close_workers=True)
            else:
                for target_pid in fault_point.addresses_by_pid if fault == "kill all" else [pid]:
                    os.kill(target_pid, signal.SIGSTOP if fault == "freeze" else signal.SIGKILL)
            fault_point.resume_workers()
            try:
                fitted = future.result(120)
            finally:
                if fault == "freeze":
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
    expected = fit_in_process(make_model(), table, "y")
    assert_same_model(fitted, expected)
    assert getattr(fitted, "oob_score_", 0) == getattr(expected, "oob_score_", 0)


@pytest.mark.parametrize("method", ["evaluate", "predict_proba"])
def test_worker_loss_preserves_predictions(method, table, shards, tmp_path):
    model = make_booster().fit(table, "y")

    def run_method():
        return model.evaluate(shards)["log_loss"] if method == "evaluate" else model.predict_proba(shards).compute()

    expected = run_method()
    with open_dedicated_client() as client:
        fault_point = FaultPoint(client, tmp_path, "predicting", 1)
        with run_in_background(run_method) as future:
            os.kill(fault_point.wait_for_worker(), signal.SIGKILL)
            fault_point.resume_workers()
            np.testing.assert_array_equal(future.result(120), expected)


@pytest.mark.parametrize("phase", ["binning", "building histograms"])
def test_repeated_worker_deaths_raise(phase, table, tmp_path):
    with open_dedicated_client(1) as client, dask.config.set({"ensembles.min-partition-rows": 10**6}):
        client.register_plugin(FaultPlugin(phase, tmp_path, "kill"))
        with pytest.raises(ClusterError, match="repeatedly crashed workers"):
            make_booster().fit(table, "y")
        client.wait_for_workers(1)
        wait_until(lambda: is_cluster_clean(client))


def test_changed_data_restarts_fit(table, tmp_path):
    def read_shard(shard):
        return shard.assign(x=shard.x + (tmp_path / "changed").exists())

    with open_dedicated_client() as client:
        fault_point = FaultPoint(client, tmp_path, "building histograms", 3)
        lazy = dd.from_map(read_shard, split_frame(table, 4), meta=table[:0])
        with (
            pytest.warns(DataWarning, match="Restarting the fit"),
            run_in_background(make_booster().fit, lazy, "y") as future,
        ):
            pid = fault_point.wait_for_worker()
            (tmp_path / "changed").touch()
            os.kill(pid, signal.SIGKILL)
            fault_point.resume_workers()
            assert_same_model(future.result(120), fit_in_process(make_booster(), table.assign(x=table.x + 1), "y"))


def test_nondeterministic_data_raises(table, tmp_path):
    lazy = dd.from_map(lambda shard: shard.sample(frac=1), split_frame(table, 2), meta=table[:0])
    with open_dedicated_client(1) as client:
        client.register_plugin(FaultPlugin("building histograms", tmp_path, "kill"))
        with (
            pytest.warns(DataWarning, match="Restarting the fit"),
            pytest.raises(InputError, match="its rows have changed"),
        ):
            make_booster().fit(lazy, "y")


def test_loss_of_only_shard_owner_preserves_model(table, tmp_path):
    def make_model():
        return GradientBoostingClassifier(400, max_depth=3, random_state=0)

    with open_dedicated_client() as client, dask.config.set({"ensembles.min-partition-rows": 10**6}):
        fault_point = FaultPoint(client, tmp_path, "starting a round", 300)
        with run_in_background(make_model().fit, write_shards(tmp_path / "data", table), "y") as future:
            os.kill(fault_point.wait_for_worker(), signal.SIGKILL)
            fault_point.resume_workers()
            fitted = future.result(120)
        wait_until(lambda: is_cluster_clean(client))
    assert_same_model(fitted, fit_in_process(make_model(), table, "y"))
