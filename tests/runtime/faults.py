"""Fault injection: blocks, delays or kills a worker in a specified phase of a fit."""

import itertools
import os
import pkgutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import dask
import psutil
from distributed import Client, WorkerPlugin

from tests.support import start_local_cluster, wait_until

RESUME_FILE = "resume"


def get_phase_functions():
    """Return a function that a worker calls in each phase."""
    from dask_ensembles.boosting.grower.histogram import BuildHistogramsTask
    from dask_ensembles.boosting.round_tasks import StartRoundTask
    from dask_ensembles.features.bin_mapper import BinMapper
    from dask_ensembles.features.profiling import DatasetProfile
    from dask_ensembles.forest.grower.out_of_core import OutOfCoreGrower
    from dask_ensembles.forest.out_of_bag import _OutOfBagPredictor
    from dask_ensembles.io.arrow_cache import _store_batches
    from dask_ensembles.model.ensemble import Aggregator

    return {
        "loading": _store_batches,
        "profiling": DatasetProfile.add_batch,
        "binning": BinMapper.__call__,
        "building histograms": BuildHistogramsTask.__call__,
        "starting a round": StartRoundTask.__call__,
        "growing a forest": OutOfCoreGrower.grow_tree,
        "out of bag": _OutOfBagPredictor.predict_blocks,
        "predicting": Aggregator.predict_raw,
    }


def inject_fault(phase, directory, skipped_calls=0, action="block"):
    """Patch the function of `phase` in this process, until `RESUME_FILE` exists in `directory`.

    Each call after the first `skipped_calls` creates a file in `directory`, named by the process id, and then performs
    `action`: "block", "delay" or "kill".
    """
    function, call_indices = get_phase_functions()[phase], itertools.count()
    resume_path = Path(directory, RESUME_FILE)

    def call_with_fault(*args, **kwargs):
        if next(call_indices) >= skipped_calls and not resume_path.exists():
            Path(directory, str(os.getpid())).touch()
            if action == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.2 if action == "delay" else 0)
            while action == "block" and not resume_path.exists():
                time.sleep(0.01)
        return function(*args, **kwargs)

    class_name, _, name = function.__qualname__.rpartition(".")
    setattr(pkgutil.resolve_name(f"{function.__module__}:{class_name}"), name, call_with_fault)


class FaultPlugin(WorkerPlugin):
    """A plugin that injects a fault on all workers, including those that start later."""

    def __init__(self, phase, directory, action):
        self.phase, self.directory, self.action = phase, directory, action

    def setup(self, worker):
        inject_fault(self.phase, self.directory, action=self.action)


class FaultPoint:
    """A point in `phase` at which the current workers block."""

    def __init__(self, client, directory, phase, skipped_calls=0):
        self.addresses_by_pid = {pid: address for address, pid in client.run(os.getpid).items()}
        self.directory = directory / "fault"
        self.directory.mkdir()
        client.run(inject_fault, phase, self.directory, skipped_calls)

    def wait_for_worker(self):
        """Wait until a worker is blocked, and return its process id."""
        wait_until(lambda: any(self.directory.iterdir()), 90)
        return int(next(self.directory.iterdir()).name)

    def resume_workers(self):
        (self.directory / RESUME_FILE).touch()


@contextmanager
def open_dedicated_client(n_workers=2, **options):
    """Yield a client of a new cluster, which the test may damage."""
    # LocalCluster would otherwise kill a frozen worker, which would hide a hang, or one that restarts often.
    long_timeout = dask.config.set({"distributed.deploy.lost-worker-timeout": "10 minutes"})
    with long_timeout, start_local_cluster(n_workers, **options) as cluster, Client(cluster) as client:
        yield client


@contextmanager
def run_in_background(function, *args, **kwargs):
    """Yield the future of a call on another thread, which is not joined on exit."""
    executor = ThreadPoolExecutor(1)
    try:
        yield executor.submit(function, *args, **kwargs)
    finally:
        executor.shutdown(wait=False)


def get_worker_resources(dask_worker):
    """Return a worker's fit count, resident bytes, open scratch files and listening ports."""
    plugin, process = dask_worker.plugins["dask-ensembles"], psutil.Process()
    directory = dask.config.get("ensembles.scratch-directory") or dask_worker.local_directory
    open_paths = [os.path.realpath(descriptor) for descriptor in Path("/proc/self/fd").glob("*")]
    scratch_files = [path for path in open_paths if path.startswith(directory) and path.endswith("(deleted)")]
    ports = sorted(connection.laddr.port for connection in process.net_connections() if connection.status == "LISTEN")
    return {"fits": len(plugin.fits), "bytes": plugin.memory_tracker.used_bytes, "files": scratch_files, "ports": ports}


def is_cluster_clean(client):
    """Return whether the scheduler and all workers have freed the state of every fit."""
    is_idle = not client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.plugins["dask-ensembles"].fits)
    workers = client.run(get_worker_resources).values()
    return is_idle and not any(worker["fits"] or worker["bytes"] or worker["files"] for worker in workers)
