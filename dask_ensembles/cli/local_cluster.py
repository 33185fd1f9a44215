"""The command line's cluster of worker processes on this machine."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager

from distributed import Client, LocalCluster, Worker, WorkerPlugin
from distributed.deploy.utils import nprocesses_nthreads

from dask_ensembles.runtime.cluster.tls import protect_tls_connections
from dask_ensembles.settings import get_cpu_count, get_memory_limit

HOST = "127.0.0.1"


class _StopHttpServerPlugin(WorkerPlugin):
    """Dask always starts an HTTP server, which serves logs and metrics without authentication."""

    def setup(self, worker: Worker) -> None:
        worker.http_server.stop()


@contextmanager
def start_local_cluster(worker_count: int | None, memory_limit: int | None) -> Iterator[Client]:
    """Yield a client of a new cluster. Each port is on loopback and requires a TLS key that is kept in memory.

    By default the workers divide this process's CPU and memory limits equally. `memory_limit` is per worker.
    """
    worker_count = worker_count or nprocesses_nthreads(get_cpu_count())[0]
    protect_tls_connections()
    with (
        LocalCluster(
            n_workers=worker_count,
            threads_per_worker=math.ceil(get_cpu_count() / worker_count),
            memory_limit=memory_limit or get_memory_limit() // worker_count,
            host=HOST,
            security=True,
            dashboard_address=f"{HOST}:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.ERROR,
        ) as cluster,
        Client(cluster) as client,
    ):
        client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.http_server.stop())
        client.register_plugin(_StopHttpServerPlugin())
        yield client
