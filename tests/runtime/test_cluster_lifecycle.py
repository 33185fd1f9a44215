"""Clusters that scale, idle, are shared, and lose their client or scheduler."""

import asyncio
import os
import pkgutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import joblib
import numpy as np
import pytest
from distributed import Client
from sklearn.model_selection import GridSearchCV

from dask_ensembles import ClusterError, GradientBoostingClassifier, load
from dask_ensembles.runtime.cluster import scheduler_connection, worker_plugin
from tests.runtime.faults import (
    RESUME_FILE,
    FaultPlugin,
    FaultPoint,
    get_phase_functions,
    get_worker_resources,
    is_cluster_clean,
    open_dedicated_client,
    run_in_background,
)
from tests.support import assert_same_model, fit_in_process, split_frame, wait_until, write_shards


@pytest.fixture
def shards(table, tmp_path):
    return write_shards(tmp_path / "data", *split_frame(table, 8))


@pytest.mark.slow
def test_repeated_fits_leak_no_resources(make_classifier, shards, client):
    make_classifier().fit(shards, "y")
    ports = [worker["ports"] for worker in client.run(get_worker_resources).values()]
    for _ in range(20):
        make_classifier(n_estimators=2).fit(shards, "y")
    wait_until(lambda: is_cluster_clean(client) and not client.cluster.scheduler.tasks)
    assert [worker["ports"] for worker in client.run(get_worker_resources).values()] == ports
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("dask-ensembles")]


def test_concurrent_fits_from_threads_clients_and_tasks(make_classifier, table, shards, client):
    expected_models = [fit_in_process(make_classifier(random_state=seed), table, "y") for seed in range(4)]
    models = [make_classifier(random_state=seed) for seed in range(4)]

    def fit_with_new_client(model):
        with Client(client.scheduler.address, set_as_default=False) as new_client, new_client.as_current():
            return model.fit(shards, "y")

    with ThreadPoolExecutor(4) as pool:
        for fit_model in (lambda model: model.fit(shards, "y"), fit_with_new_client):
            list(map(assert_same_model, pool.map(fit_model, models), expected_models, strict=True))
    for data, location in ((shards, "on the cluster"), (table, "in this process")):
        fitted = client.gather([client.submit(model.fit, data, "y", pure=False) for model in models])
        list(map(assert_same_model, fitted, expected_models, strict=True))
        assert all(location in model.notes_[0] for model in fitted)


def test_grid_search_with_joblib_dask_backend(make_classifier, table, client):
    def run_search():
        return GridSearchCV(make_classifier(), {"max_depth": [1, 3]}, cv=2, n_jobs=4).fit(
            table.drop(columns="y"), table.y
        )

    with joblib.parallel_config("dask"):
        on_dask = run_search()
    with joblib.parallel_config("sequential"):
        np.testing.assert_array_equal(
            on_dask.cv_results_["mean_test_score"], run_search().cv_results_["mean_test_score"]
        )


def test_validation_metric_is_pooled_over_workers(table, shards, client, tmp_path):
    def make_model():
        return GradientBoostingClassifier(60, learning_rate=0.6, n_iter_no_change=3)

    noisy = table[:600].assign(x=table.x[600:1200].to_numpy()).sort_values("y")
    reference = fit_in_process(make_model(), table, "y", eval_set=noisy)
    assert reference.n_estimators_ < 30
    for name, frames in (("one", [noisy[:99]]), ("by label", [rows for _, rows in noisy.groupby("y")])):
        fitted = make_model().fit(shards, "y", eval_set=[write_shards(tmp_path / name, *frames)])
        expected = reference if len(frames) > 1 else fit_in_process(make_model(), table, "y", eval_set=frames[0])
        assert_same_model(fitted, expected)
        assert fitted.evals_result_ == expected.evals_result_


def test_client_connects_only_to_scheduler(make_classifier, table, shards, client, monkeypatch):
    """The client connects through a TCP proxy, and never connects to a worker."""
    port = client.cluster.scheduler.port

    async def proxy_connection(reader, writer):
        async def copy_stream(source, sink):
            while data := await source.read(2**16):
                sink.write(data)
            sink.close()

        upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(
            copy_stream(reader, upstream_writer), copy_stream(upstream_reader, writer), return_exceptions=True
        )

    server = client.sync(asyncio.start_server, proxy_connection, "127.0.0.1", 0)
    address = f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    with Client(address) as proxied_client:
        connect, connected_addresses = proxied_client.rpc.connect, set()
        monkeypatch.setattr(
            proxied_client.rpc,
            "connect",
            lambda peer, **kwargs: connected_addresses.add(peer) or connect(peer, **kwargs),
        )
        for data in (shards, table):
            assert_same_model(make_classifier().fit(data, "y"), fit_in_process(make_classifier(), table, "y"))
    client.loop.add_callback(server.close)
    assert connected_addresses == {address}


def test_version_mismatch_names_scheduler_or_worker(make_classifier, shards, client, monkeypatch):
    monkeypatch.setattr(scheduler_connection, "compute_source_digest", lambda: "other")
    with pytest.raises(ClusterError, match=r"scheduler at .* has another version"):
        make_classifier().fit(shards, "y")
    monkeypatch.undo()
    monkeypatch.setattr(worker_plugin, "compute_source_digest", lambda: "other")
    with pytest.raises(ClusterError, match=r"worker .* has another version"):
        make_classifier().fit(shards, "y")


def test_waiting_for_workers_times_out(make_classifier, shards):
    with (
        open_dedicated_client(0),
        dask.config.set({"ensembles.wait-for-workers": "0.3s"}),
        pytest.raises(ClusterError, match="no workers"),
    ):
        make_classifier().fit(shards, "y")


@pytest.mark.slow
def test_fit_over_tls(make_classifier, table, shards):
    with open_dedicated_client(security=True) as client:
        assert client.scheduler.address.startswith("tls://")
        assert_same_model(make_classifier().fit(shards, "y"), fit_in_process(make_classifier(), table, "y"))


def count_shards_per_worker(client):
    def count_local_shards(dask_worker):
        plugin = dask_worker.plugins.get("dask-ensembles")
        return sum(len(fit.store.shards) for fit in plugin.fits.values()) if plugin else 0

    return sorted(client.run(count_local_shards, on_error="ignore").values())


@pytest.mark.slow
def test_adaptive_cluster_scales_up_from_zero_and_back_down(table, shards, tmp_path):
    def make_model():
        return GradientBoostingClassifier(300, max_depth=2, subsample=0.5, random_state=0)

    with open_dedicated_client(0) as client:
        client.register_plugin(FaultPlugin("building histograms", tmp_path, "delay"))
        client.cluster.adapt(minimum=0, maximum=4, interval="200ms")
        with run_in_background(make_model().fit, shards, "y") as future:
            wait_until(lambda: count_shards_per_worker(client) == [2, 2, 2, 2], 120)
            client.cluster.adapt(minimum=0, maximum=1, interval="200ms")
            wait_until(lambda: count_shards_per_worker(client) == [8], 120)
            (tmp_path / RESUME_FILE).touch()
            fitted = future.result(200)
        wait_until(lambda: not client.cluster.scheduler.workers)
    assert "Waiting: the cluster has no workers." in fitted.notes_
    assert_same_model(fitted, fit_in_process(make_model(), table, "y"))


@pytest.mark.slow
def test_running_fit_resets_idle_timeout(shards, tmp_path):
    with open_dedicated_client() as client:
        fault_point, scheduler = FaultPoint(client, tmp_path, "building histograms"), client.cluster.scheduler
        with run_in_background(GradientBoostingClassifier(3).fit, shards, "y") as future:
            fault_point.wait_for_worker()
            scheduler.idle_timeout = 1
            time.sleep(4)
            assert scheduler.status.name == "running"
            scheduler.idle_timeout = None
            fault_point.resume_workers()
            assert future.result(60).n_estimators_ == 3


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["boosting", "forest"])
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda value: value.name)
def test_terminated_client_frees_cluster_and_resumes_from_checkpoint(
    signal_number, model_type, table, shards, client, tmp_path
):
    n_trees = 600 if model_type == "boosting" else 15_000
    command = [
        sys.executable,
        "-m",
        "dask_ensembles",
        "train",
        shards,
        "--target",
        "y",
        "--model",
        model_type,
        "--quiet",
    ]
    command += ["--set", f"n_estimators={n_trees}", "--set", "max_depth=2", "--checkpoint", tmp_path / "c"]
    command += ["--out", tmp_path / "m", "--scheduler", client.scheduler.address]
    with subprocess.Popen(command, env=os.environ | {"DASK_ENSEMBLES__CHECKPOINT_INTERVAL": "0.1s"}) as process:
        wait_until((tmp_path / "c").exists, 120)
        process.send_signal(signal_number)
        assert process.wait(10) != 0
    wait_until(lambda: is_cluster_clean(client), 10)
    subprocess.run(command, check=True)
    resumed = load(tmp_path / "m")
    assert any(note.startswith("Resuming") for note in resumed.notes_)
    assert_same_model(
        resumed, fit_in_process(type(resumed)(n_trees, max_depth=2, random_state=resumed.seed_), table, "y")
    )
    assert not (tmp_path / "c").exists()


@pytest.mark.slow
def test_scheduler_loss_raises_promptly(make_classifier, shards, tmp_path):
    file, dask_command = tmp_path / "scheduler.json", [sys.executable, "-m", "dask"]
    options = ["--host", "127.0.0.1", "--scheduler-file", file, "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    scheduler = subprocess.Popen([*dask_command, "scheduler", "--port", "0", *options])
    worker = subprocess.Popen([*dask_command, "worker", "--no-nanny", "--nthreads", "1", *options])
    try:
        with Client(scheduler_file=str(file)) as client:
            client.wait_for_workers(1)
            fault_point = FaultPoint(
                client,
                tmp_path,
                "growing a forest" if hasattr(make_classifier(), "bootstrap") else "building histograms",
            )
            with run_in_background(make_classifier().fit, shards, "y") as future:
                fault_point.wait_for_worker()
                scheduler.kill()
                with pytest.raises(ClusterError, match="lost the connection to the scheduler"):
                    future.result(10)
    finally:
        for process in (scheduler, worker):
            process.kill()
            process.wait()


@pytest.mark.slow
@pytest.mark.parametrize("pauses", [False, True])
def test_busy_or_paused_worker_does_not_block_fit(make_classifier, table, shards, pauses):
    def pause_worker(dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = 1e-9

    with open_dedicated_client() as client:
        blocked = min(client.nthreads())
        other_work = client.submit(time.sleep, 100, workers=[blocked])
        with run_in_background(make_classifier().fit, shards, "y") as future:
            if pauses:
                wait_until(lambda: len(client.cluster.scheduler.workers[blocked].processing) > 1)
                client.run(pause_worker, workers=[blocked])
            assert_same_model(future.result(60), fit_in_process(make_classifier(), table, "y"))
        assert not other_work.done()
        os.kill(client.run(os.getpid)[blocked], signal.SIGKILL)


def test_every_fault_phase_can_be_patched():
    """The tests that inject faults are slow, so the default suite checks that their targets still exist."""
    for function in get_phase_functions().values():
        assert pkgutil.resolve_name(f"{function.__module__}:{function.__qualname__}") is function
