"""Queries of the processes in a cluster, and formatting of the results. Without one, this process is the worker."""

import asyncio
import os
import shutil
import socket
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from distributed import Client, Worker
from distributed.versions import get_versions

from dask_ensembles.build import compute_source_digest
from dask_ensembles.runtime.spill import (
    compute_memory_budget,
    describe_scratch_error,
    get_scratch_directory,
    get_worker_memory_limit,
)
from dask_ensembles.settings import get_local_thread_count, get_memory_limit

CLIENT, SCHEDULER, THIS_PROCESS = "the client", "the scheduler", "this process"
QUERY_TIMEOUT_SECONDS = 300
OK, WARNING, PROBLEM = "ok", "warning", "problem"
_MAX_LISTED_NAMES = 3


@dataclass(frozen=True)
class WorkerFailure:
    """The error that a query raised on a worker."""

    reason: str


@dataclass(frozen=True)
class WorkerResources:
    """A worker's threads, memory and scratch directory. Sizes are in bytes."""

    host: str
    host_memory: int
    threads: int
    memory_limit: int
    budget: int
    scratch: str
    scratch_device: int
    scratch_filesystem: str
    scratch_free: int


def get_package_versions(client: Client, packages: Sequence[str]) -> dict[str, dict[str, str | None]]:
    """Return the versions by process and package. Sends no code, which another Python version could not run."""
    scheduler, query = client.scheduler, {"op": "versions", "packages": packages}
    assert scheduler is not None
    processes = {
        CLIENT: get_versions(packages),
        SCHEDULER: client.sync(scheduler.versions, packages=packages),
        **client.sync(scheduler.broadcast, msg=query, workers=list_workers(client), on_error="ignore"),
    }
    return {name: response["packages"] for name, response in processes.items()}


def get_source_digests(client: Client) -> dict[str, str | None]:
    """Return the digest of this package's source by process, or None where it cannot be imported."""

    def compute_digest() -> str | None:  # local, so it is pickled by value
        try:
            from dask_ensembles.build import compute_source_digest
        except ImportError:
            return None
        return compute_source_digest()

    workers: Any = client.run(compute_digest, workers=list_workers(client), on_error="ignore")
    return {CLIENT: compute_source_digest(), SCHEDULER: client.run_on_scheduler(compute_digest), **workers}


def list_workers(client: Client | None) -> list[str]:
    """Return the workers that a fit would use. One that failed to start stays listed for minutes, unresponsive."""
    return [THIS_PROCESS] if client is None else _list_by_status(client, "running", "paused")


def list_starting_workers(client: Client | None) -> list[str]:
    """Return the workers that have registered but not finished starting."""
    return [] if client is None else _list_by_status(client, "init")


def _list_by_status(client: Client, *statuses: str) -> list[str]:
    workers = client.scheduler_info(n_workers=-1)["workers"]
    return sorted(address for address, worker in workers.items() if worker["status"] in statuses)


def query_workers[T](
    client: Client | None, query: Callable[[Worker | None], T], names: list[str] | None = None
) -> dict[str, T | WorkerFailure]:
    """Run `query` on the workers `names` (by default all). One that disconnects is omitted, as a fit survives that."""
    if client is None:
        return {THIS_PROCESS: _run_query(query, None)}
    responses: Any = client.run(_run_query_in_thread, query, workers=names or list_workers(client), on_error="return")
    return {
        name: WorkerFailure(repr(response)) if isinstance(response, Exception) else response
        for name, response in sorted(responses.items())
        if not isinstance(response, OSError)
    }


async def _run_query_in_thread[T](query: Callable[[Worker | None], T], dask_worker: Worker) -> T | WorkerFailure:
    try:
        return await asyncio.wait_for(asyncio.to_thread(_run_query, query, dask_worker), QUERY_TIMEOUT_SECONDS)
    except TimeoutError:
        return WorkerFailure(f"no response in {QUERY_TIMEOUT_SECONDS} seconds")


def _run_query[T](query: Callable[[Worker | None], T], worker: Worker | None) -> T | WorkerFailure:
    try:
        return query(worker)
    except Exception as error:  # each storage library has its own exception types
        return WorkerFailure(" ".join(str(error).split()) or type(error).__name__)


def measure_resources(worker: Worker | None) -> WorkerResources:
    """Measure `worker`, or this process if it is None. Raise `OSError` if the scratch directory is not writable."""
    if worker is None:
        threads, limit = get_local_thread_count(), min(get_memory_limit(), psutil.virtual_memory().available)
    else:
        threads, limit = worker.state.nthreads, get_worker_memory_limit(worker)
    directory = get_scratch_directory(None if worker is None else worker.local_directory).resolve()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise OSError(describe_scratch_error(directory, error)) from error
    filesystems = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    filesystem = next((filesystems[path] for path in (directory, *directory.parents) if path in filesystems), "")
    return WorkerResources(
        host=socket.gethostname(),
        host_memory=psutil.virtual_memory().total,
        threads=threads,
        memory_limit=limit,
        budget=compute_memory_budget(limit),
        scratch=str(directory),
        scratch_device=os.stat(directory).st_dev,
        scratch_filesystem=filesystem,
        scratch_free=shutil.disk_usage(directory).free,
    )


class CheckResult(NamedTuple):
    """One line of the output of `check`. `status` is `OK`, `WARNING` or `PROBLEM`."""

    status: str
    text: str


def format_names(names: Sequence[str]) -> str:
    """Join the first few `names`, followed by the count of the rest."""
    n_omitted = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (f" and {n_omitted:,} more" if n_omitted > 0 else "")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def group_by_response[T](responses: Mapping[str, T]) -> dict[T, str]:
    """Map each distinct response to the formatted names of the processes that returned it."""
    names = defaultdict(list)
    for name, response in responses.items():
        names[response].append(name)
    return {response: format_names(group) for response, group in names.items()}


def report_failures(responses: Mapping[str, object], description: str) -> Iterator[CheckResult]:
    """Yield a problem for each distinct failure in `responses`, naming the workers that had it."""
    reasons = {name: response.reason for name, response in responses.items() if isinstance(response, WorkerFailure)}
    for reason, group in group_by_response(reasons).items():
        yield CheckResult(PROBLEM, f"{group} {description}: {reason}")
