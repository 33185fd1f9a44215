"""Selects the runtime of a fit: a Dask cluster or local threads."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING

import dask.config

from dask_ensembles.progress import Progress
from dask_ensembles.runtime.base import Runtime
from dask_ensembles.runtime.fork import install_fork_handler
from dask_ensembles.runtime.local import LocalRuntime
from dask_ensembles.runtime.spill import get_worker_memory_limit
from dask_ensembles.settings import get_available_memory, get_local_thread_count, get_memory_limit, get_setting

if TYPE_CHECKING:
    from distributed import Client, Worker

install_fork_handler()


@contextmanager
def open_runtime(progress: Progress, in_memory_size: int | None = None) -> Iterator[Runtime]:
    """Open a runtime on the current Dask client, else on the configured scheduler, else on local threads.

    `in_memory_size` is the element count of an input that is in this process's memory. Such an input is processed
    locally if it is small, or if the caller is a Dask task, because the cluster's other threads then have other tasks.
    """
    worker = _find_current_worker()
    is_local = in_memory_size is not None and (worker or in_memory_size < get_setting("small-input-cells"))
    with ExitStack() as stack:
        client = None if is_local else _find_client(worker, stack)
        runtime: Runtime
        if client is not None:
            from dask_ensembles.runtime.cluster.client import DaskRuntime

            runtime = DaskRuntime(client, progress)
        elif worker is not None:
            runtime = LocalRuntime(1, get_worker_memory_limit(worker))
        else:
            runtime = LocalRuntime(get_local_thread_count(), get_memory_limit() if is_local else get_available_memory())
        yield stack.enter_context(closing(runtime))


def _find_current_worker() -> Worker | None:
    """Return the worker that runs the calling task, if any. Never causes the first import of `distributed`."""
    if "distributed" not in sys.modules:
        return None
    from distributed import get_worker

    try:
        return get_worker()
    except ValueError:
        return None


def _find_client(worker: Worker | None, stack: ExitStack) -> Client | None:
    """Return the client to use, if any. A client that this function opens is closed with `stack`."""
    address = dask.config.get("scheduler-address", None)
    if "distributed" not in sys.modules and not address:
        return None
    from distributed import Client, worker_client

    client: Client | None
    if worker is not None:
        client = stack.enter_context(worker_client())  # secedes, so that the waiting task frees its thread
    else:
        try:
            client = Client.current()
        except ValueError:
            client = stack.enter_context(Client(address, set_as_default=False)) if address else None
    return client
