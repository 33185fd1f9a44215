"""TLS connections, RPC handlers, and errors that cross a connection."""

import asyncio
import contextlib
import mmap
import os
import signal
import socket
import ssl
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import dask
import psutil
import pytest
from distributed import Security

from dask_ensembles import GradientBoostingClassifier, RandomForestClassifier
from dask_ensembles.cli import local_cluster
from dask_ensembles.cli.cluster_setup import connect_to_cluster
from dask_ensembles.runtime.cluster.client import _await_result
from dask_ensembles.runtime.cluster.tls import protect_tls_connections
from tests.runtime.faults import FaultPoint, open_dedicated_client, run_in_background
from tests.support import assert_same_model, fit_in_process, split_frame, wait_until, write_shards


def create_tls_pair(security, stack):
    client_socket, server_socket = socket.socketpair()
    with ThreadPoolExecutor(1) as executor:
        server_context = security.get_listen_args("scheduler")["ssl_context"]
        server = executor.submit(server_context.wrap_socket, server_socket, server_side=True)
        client = security.get_connection_args("client")["ssl_context"].wrap_socket(client_socket)
        return stack.enter_context(client), stack.enter_context(server.result())


@pytest.mark.skipif(sys.platform != "linux", reason="requires an immediate EPIPE")
@pytest.mark.parametrize("operation", [lambda end: end.sendall(b"x"), lambda end: end.recv(1)], ids=["send", "recv"])
def test_failed_tls_connection_does_not_affect_another(operation):
    protect_tls_connections()
    security = Security.temporary()
    with ExitStack() as stack:
        (_, healthy), (peer, broken) = create_tls_pair(security, stack), create_tls_pair(security, stack)
        healthy.setblocking(False)
        peer.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(OSError):  # whether `recv` raises depends on the OpenSSL version
            operation(broken)
        with pytest.raises(ssl.SSLWantReadError):
            healthy.recv(1)


def list_listening_addresses():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    connections = [connection for process in processes for connection in process.net_connections()]
    return {connection.laddr for connection in connections if connection.status == "LISTEN"}


@pytest.mark.slow
def test_local_cluster_requires_tls_and_divides_limits(monkeypatch):
    monkeypatch.setattr(local_cluster, "get_cpu_count", lambda: 6)
    monkeypatch.setattr(local_cluster, "get_memory_limit", lambda: 2 * 10**9)
    existing_addresses = list_listening_addresses()
    with connect_to_cluster(workers=2) as connection:
        client = connection.client
        client.restart()
        workers = client.scheduler_info()["workers"]
        assert [(worker["nthreads"], worker["memory_limit"]) for worker in workers.values()] == [(3, 10**9)] * 2
        dask_addresses = {client.scheduler.address, *workers, *(worker["nanny"] for worker in workers.values())}
        assert {f"tls://{ip}:{port}" for ip, port in list_listening_addresses() - existing_addresses} == dask_addresses
        assert all(address.startswith("tls://127.0.0.1:") for address in dask_addresses)
        assert client.security.get_listen_args("scheduler")["ssl_context"].verify_mode == ssl.CERT_REQUIRED


@pytest.mark.slow
def test_fit_survives_killed_worker_on_tls_cluster(table, tmp_path):
    path, model = write_shards(tmp_path / "data", *split_frame(table, 4)), GradientBoostingClassifier(5, random_state=0)
    with open_dedicated_client(
        security=True, scheduler_kwargs={"preload": ["dask_ensembles.runtime.cluster.tls"]}
    ) as client:
        fault_point = FaultPoint(client, tmp_path, "building histograms", skipped_calls=2)
        with run_in_background(model.fit, path, "y") as future:
            os.kill(fault_point.wait_for_worker(), signal.SIGKILL)
            fault_point.resume_workers()
            future.result(200)
    assert_same_model(model, fit_in_process(GradientBoostingClassifier(5, random_state=0), table, "y"))


@pytest.mark.slow
def test_cluster_that_adapted_before_first_fit_scales_up_and_down(table, tmp_path):
    path, model = write_shards(tmp_path / "data", *split_frame(table, 2)), RandomForestClassifier(2, random_state=0)
    with open_dedicated_client(0) as client, dask.config.set({"ensembles.wait-for-workers": "60s"}):
        client.cluster.adapt(minimum=0, maximum=1, interval="100ms")
        assert client.sync(client.scheduler.adaptive_target) == 0  # the scheduler now caches its handler
        with run_in_background(model.fit, path, "y") as future:
            wait_until(lambda: client.cluster.scheduler.adaptive_target() > 0)  # as the HTTP API calls it
            future.result(200)
        wait_until(lambda: not client.cluster.scheduler.workers)
    assert_same_model(model, fit_in_process(RandomForestClassifier(2, random_state=0), table, "y"))


@pytest.mark.slow
def test_timeout_error_on_peer_reaches_the_caller(table, tmp_path):
    def fail_reads_for_peers():
        def map_file(*arguments, original=mmap.mmap, **options):
            if threading.current_thread().name.startswith("dask-ensembles-call"):
                raise TimeoutError("the disk timed out")
            return original(*arguments, **options)

        mmap.mmap = map_file

    path = write_shards(tmp_path / "data", *split_frame(table, 4))
    with dask.config.set({"ensembles.memory-budget": 1}), open_dedicated_client() as client:
        RandomForestClassifier(2).fit(path, "y")
        client.run(fail_reads_for_peers)
        with run_in_background(RandomForestClassifier(2).fit, path, "y") as future:
            assert repr(future.exception(60)) == "TimeoutError('the disk timed out')"


def test_error_after_cancellation_is_not_logged(caplog):
    async def raise_error():
        await asyncio.sleep(0.01)
        raise ValueError("the task was released")

    async def cancel_wait():
        task = asyncio.create_task(_await_result(SimpleNamespace(result=raise_error)))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.sleep(0.05)

    asyncio.run(cancel_wait())
    assert not [record for record in caplog.records if record.name == "asyncio" and record.levelname == "ERROR"]
