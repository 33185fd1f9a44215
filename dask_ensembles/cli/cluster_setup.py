"""Selection and start-up of the cluster that a command runs on."""

import atexit
import gc
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, NamedTuple, TypedDict

import click
import dask.config

from dask_ensembles.errors import InputError

if TYPE_CHECKING:
    from distributed import Client

    from dask_ensembles.io.location import Location


SMALL_FILES_BYTES = 2**27  # threads process less than this in about the start-up time of a local cluster


class ClusterOptions(TypedDict):
    """The values of `options.cluster_options`, except --quiet."""

    scheduler: str | None
    scheduler_file: str | None
    batch_system: str | None
    workers: int | tuple[int, int] | None
    memory_limit: int | None


class ClusterConnection(NamedTuple):
    """The client of a command, and how its cluster was obtained."""

    client: Client | None  # None if there is no cluster
    is_remote: bool = False  # whether the workers may have other software and files than this process
    workers_submitted: int = 0


@contextmanager
def connect_to_cluster(
    data: Sequence[Location] = (),
    scheduler: str | None = None,
    scheduler_file: str | None = None,
    batch_system: str | None = None,
    workers: int | tuple[int, int] | None = None,
    memory_limit: int | None = None,
) -> Iterator[ClusterConnection]:
    """Connect to or start the cluster that the options select. By default, small local `data` uses none."""
    if sum(map(bool, (scheduler, scheduler_file, batch_system))) > 1:
        raise click.UsageError("pass only one of --scheduler, --scheduler-file and --cluster")
    has_size = workers is not None or memory_limit is not None
    if (has_size and (scheduler or scheduler_file)) or (workers == 0 and memory_limit):
        raise click.UsageError(
            "--workers and --memory-limit configure a new cluster, but this command would start none"
        )
    if batch_system and not workers:
        raise click.UsageError("--cluster needs --workers: the number of jobs, or MIN:MAX")
    if isinstance(workers, tuple) and not batch_system:
        raise click.UsageError("--workers MIN:MAX needs --cluster; a local cluster has a fixed size")
    cluster = scheduler or (None if has_size or scheduler_file else dask.config.get("scheduler-address", None))
    is_remote, n_submitted = bool(cluster or scheduler_file or batch_system), 0
    if workers == 0 or (not has_size and not is_remote and _is_small(data)):
        # Skipping the garbage collection at exit saves most of a second.
        atexit.register(gc.freeze)
        with dask.config.set({"scheduler-address": None}):
            yield ClusterConnection(None)
        return
    if not is_remote:
        from dask_ensembles.cli.local_cluster import start_local_cluster

        assert not isinstance(workers, tuple)
        with start_local_cluster(workers, memory_limit) as client:
            yield ClusterConnection(client)
        return
    from distributed import Client

    with ExitStack() as stack:
        if batch_system and workers:
            from dask_ensembles.cli.jobqueue import start_batch_cluster

            minimum, maximum = workers if isinstance(workers, tuple) else (workers, workers)
            n_submitted = max(minimum, 1)  # the cluster exists only while the command has work
            cluster = stack.enter_context(start_batch_cluster(batch_system, n_submitted, maximum, memory_limit))
        client = stack.enter_context(Client(cluster, scheduler_file=scheduler_file))
        yield ClusterConnection(client, is_remote, n_submitted)


def _is_small(data: Sequence[Location]) -> bool:
    """Return whether all of `data` is local and smaller than `SMALL_FILES_BYTES` in total."""
    from dask_ensembles.io.listing import list_files

    if not data or not all(root.is_local for root in data):
        return False
    try:
        return sum(file.size for root in data for file in list_files([root])) < SMALL_FILES_BYTES
    except OSError, InputError:
        return True  # the command reports the error, which needs no cluster
