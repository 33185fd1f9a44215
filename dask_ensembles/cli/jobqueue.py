"""A dask-jobqueue cluster whose scheduler is in this process and whose workers are batch jobs.

Rejected jobs are resubmitted, because dask-jobqueue only logs them and still counts them. Workers retire before the
walltime, so that the batch system does not kill them.
"""

import asyncio
import contextlib
import os
import re
import signal
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import dask.config
from distributed import SpecCluster
from distributed.core import Status

from dask_ensembles.errors import ClusterError, InputError
from dask_ensembles.runtime.cluster.tls import protect_tls_connections

_LOOPBACK = "127.0.0.1:0"  # for Dask's HTTP servers, which TLS does not cover
STARTUP_ATTEMPT_COUNT = 4  # for each of the first jobs; later jobs are resubmitted without limit
INITIAL_RETRY_SECONDS, MAX_RETRY_SECONDS = 1.0, 60.0
MAX_MARGIN_SECONDS = 300
_WALLTIME = re.compile(r"((?P<days>\d+)-)?(?P<clock>\d+(:\d+){0,2})")


@contextmanager
def start_batch_cluster(system: str, minimum: int, maximum: int, memory: int | None = None) -> Iterator[SpecCluster]:
    """Submit `minimum` jobs and scale up to `maximum`. On exit, cancel every job, running or queued."""
    cluster_class = getattr(import_jobqueue(), f"{system.upper()}Cluster")
    rejections: dict[str, Rejection] = {}
    reported_reasons: set[str] = set()

    def report_rejection(reason: str) -> None:
        if has_started and reason not in reported_reasons:
            reported_reasons.add(reason)
            warnings.warn(f"{system} refused a further worker's job: {reason}", stacklevel=1)

    async def submit_jobs() -> None:
        cluster.scale(minimum)
        await cluster

    options, has_started = build_cluster_options(system, memory), False
    job_class = build_retrying_job_class(cluster_class.job_cls, report_rejection, rejections)
    protect_tls_connections()
    with ExitStack() as stack:
        key_directory = stack.enter_context(_create_key_directory(system, options.pop("shared_temp_directory")))
        try:
            cluster = cluster_class(job_cls=job_class, shared_temp_directory=key_directory, **options)
        except (RuntimeError, ValueError) as error:
            raise ClusterError(f"the configuration under jobqueue.{system} does not work: {error}") from error
        stack.enter_context(cluster)
        cluster.sync(submit_jobs)
        _wait_for_acceptance(system, rejections)
        has_started = True
        cluster.adapt(minimum=minimum, maximum=maximum)  # even at a fixed size, as this replaces the jobs that end
        try:
            yield cluster
        except ClusterError as error:
            if unresolved := list(rejections.values()):
                raise ClusterError(f"{error}; {system} refused a worker's job: {unresolved[-1].reason}") from error
            raise


def _wait_for_acceptance(system: str, rejections: Mapping[str, Rejection]) -> None:
    """Block until `rejections`, which the cluster's event loop updates, is empty. Raise on a permanent rejection."""
    while unresolved := list(rejections.values()):
        for rejection in unresolved:
            if not rejection.is_retryable or rejection.attempt_count >= STARTUP_ATTEMPT_COUNT:
                raise ClusterError(f"{system} refused a worker's job: {rejection.reason}")
        time.sleep(0.1)


@contextmanager
def _create_key_directory(system: str, parent: str) -> Iterator[str]:
    """Yield a private temporary directory in `parent`. dask-jobqueue deletes its key files only when it is collected.

    `~` and variables stay unexpanded in the result, because each job expands them on its own node.
    """
    try:
        directory = tempfile.TemporaryDirectory(
            prefix=".dask-jobqueue.", dir=os.path.expanduser(os.path.expandvars(parent))
        )
    except OSError as error:
        raise InputError(
            f"cannot write the TLS key to {parent} ({error.strerror}); set jobqueue.{system}.shared-temp-directory "
            "to a writable directory that all nodes share"
        ) from error
    with directory as path:
        yield os.path.join(parent, os.path.basename(path))


def import_jobqueue() -> ModuleType:
    """Import dask-jobqueue without letting it replace the SIGINT handler."""
    sigint_handler = signal.getsignal(signal.SIGINT)
    try:
        import dask_jobqueue
    except ImportError:
        raise InputError("--cluster needs dask-jobqueue: install dask-ensembles with its extra 'hpc'") from None
    signal.signal(signal.SIGINT, sigint_handler)  # the import makes Ctrl-C exit with the status of a success
    return dask_jobqueue


def build_cluster_options(system: str, memory: int | None) -> dict[str, Any]:
    """Return the cluster's keyword arguments that extend or override the user's `jobqueue.yaml`."""
    get_option = partial(dask.config.get, config=dask.config.get(f"jobqueue.{system}"))
    if not get_option("cores") or not (memory or get_option("memory")):
        raise InputError(
            f"set jobqueue.{system}.cores and jobqueue.{system}.memory, the size of a worker's job, "
            "in ~/.config/dask/jobqueue.yaml"
        )
    if get_option("processes") not in (None, 1):
        warnings.warn(
            f"Each job runs one process, on all its cores, despite jobqueue.{system}.processes.", stacklevel=1
        )
    arguments = [str(argument) for argument in get_option("worker-extra-args")]
    if "--lifetime" not in " ".join(arguments) and not dask.config.get("distributed.worker.lifetime.duration"):
        arguments += build_lifetime_arguments(parse_walltime(system, get_option("walltime")))
    return {
        "memory": memory,
        "processes": 1,  # Dask does not replace a lost multi-process job, and threads share one copy of the rows
        "security": True,
        "shared_temp_directory": get_option("shared-temp-directory") or "~",
        "worker_extra_args": ["--no-dashboard", "--dashboard-address", _LOOPBACK, *arguments],
        "scheduler_options": {"dashboard_address": _LOOPBACK, **get_option("scheduler-options")},
    }


class Rejection(NamedTuple):
    """The latest failed submission of a job."""

    reason: str
    is_retryable: bool
    attempt_count: int


def build_retrying_job_class(base: type, on_rejection: Callable[[str], None], rejections: dict[str, Rejection]) -> type:
    """Subclass the dask-jobqueue job class `base` so that it resubmits with exponential backoff until it is closed.

    `rejections` holds the last rejection of each job that has been neither accepted nor closed, by job name.
    """

    class RetryingJob(base):
        _retry_task: asyncio.Task[None] | None = None

        async def start(self) -> None:
            self._closing = asyncio.Event()
            if await self._attempt_submission(1):
                # In the background, because the cluster holds its lock until `start` returns.
                self._retry_task = asyncio.create_task(self._retry_submission())
            self.status = Status.running

        async def close(self) -> None:
            if self._retry_task is not None:
                self._closing.set()
                await self._retry_task  # cancelling it could lose the id of a job that is being accepted
            rejections.pop(self.name, None)
            await super().close()
            self.status = Status.closed  # the cluster asserts this as it closes

        async def _attempt_submission(self, attempt_count: int) -> bool:
            """Submit the job once, and return whether to retry."""
            try:
                await super().start()
            except (OSError, RuntimeError, ValueError) as error:
                reason = " ".join(str(error).rpartition("stderr:")[2].split()) or " ".join(str(error).split())
                # After ValueError the job may be queued: the command succeeded, but its output has no job id.
                is_retryable = not isinstance(error, FileNotFoundError | PermissionError | ValueError)
                rejections[self.name] = Rejection(reason, is_retryable, attempt_count)
                on_rejection(reason)
                return is_retryable
            rejections.pop(self.name, None)
            return False

        async def _retry_submission(self) -> None:
            delay, attempt_count = INITIAL_RETRY_SECONDS, 2
            while True:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._closing.wait(), delay)
                if self._closing.is_set() or not await self._attempt_submission(attempt_count):
                    return
                delay, attempt_count = min(2 * delay, MAX_RETRY_SECONDS), attempt_count + 1

    return RetryingJob


def parse_walltime(system: str, walltime: object) -> int:
    """Return `walltime` in seconds, or 0 if unlimited. The units of fewer than three fields depend on `system`."""
    if str(walltime).lower() in ("none", "unlimited", "infinite"):
        return 0
    if not (match := _WALLTIME.fullmatch(str(walltime))):
        raise InputError(f"jobqueue.{system}.walltime is {walltime!r}; write it as in '04:00:00'")
    fields = [int(field) for field in match["clock"].split(":")]
    if match["days"] or len(fields) == 3:
        units = [3600, 60, 1]
    elif system == "lsf":
        units = [3600, 60][-len(fields) :]
    elif system == "slurm":
        units = [60, 1]
    else:
        units = [60, 1][-len(fields) :]
    return int(match["days"] or 0) * 86_400 + sum(unit * field for unit, field in zip(units, fields, strict=False))


def build_lifetime_arguments(seconds: int) -> list[str]:
    """Return `dask worker` arguments that retire it within `seconds`, staggered so that workers leave separately."""
    margin = min(seconds // 10, MAX_MARGIN_SECONDS)
    return ["--lifetime", f"{seconds - 2 * margin}s", "--lifetime-stagger", f"{margin}s"] if seconds else []
