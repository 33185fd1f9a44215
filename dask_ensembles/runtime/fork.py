"""Resets the Dask state that a forked child inherits.

`fork` copies only the calling thread, so a call to an inherited thread pool or Client never returns. Dask has neither
a fork handler nor a public way to reset them. Without a Client, a fit runs on the child's threads.
"""

import contextvars
import os
import sys
import threading
from concurrent.futures import Executor, ThreadPoolExecutor

import dask.config
import dask.threaded


def install_fork_handler() -> None:
    """Reset Dask's state in each future child, and also now, because this process may itself have been forked."""
    _discard_inherited_executors()
    _close_inherited_clients()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_reset_after_fork)


def _reset_after_fork() -> None:
    dask.threaded.pools_lock = threading.Lock()
    _discard_inherited_executors()
    _close_inherited_clients()
    if worker_module := sys.modules.get("distributed.worker"):  # the child of a task is not a task
        vars(worker_module)["_worker_cvar"] = contextvars.ContextVar("worker")


def _has_dead_threads(executor: Executor | None) -> bool:
    return isinstance(executor, ThreadPoolExecutor) and not all(thread.is_alive() for thread in list(executor._threads))


def _discard_inherited_executors() -> None:
    """Replace or remove Dask's global executors whose threads did not survive a fork."""
    if _has_dead_threads(dask.threaded.default_pool):
        dask.threaded.default_pool = None
    for thread, executors in list(dask.threaded.pools.items()):
        if any(map(_has_dead_threads, list(executors.values()))):
            dask.threaded.pools.pop(thread, None)
    utils_module = sys.modules.get("distributed.utils")
    if _has_dead_threads(getattr(utils_module, "_offload_executor", None)):
        vars(utils_module)["_offload_executor"] = ThreadPoolExecutor(1, "Dask-Offload")


def _close_inherited_clients() -> None:
    """Mark the parent's clients as closed without any I/O, because the parent still uses their sockets."""
    client_module = sys.modules.get("distributed.client")
    if client_module is None or not hasattr(client_module, "Client"):  # another thread may still be importing it
        return
    for client in list(client_module.Client._instances):
        if client.status == "running" and client.loop.asyncio_loop._thread_id not in {None, *sys._current_frames()}:
            client.status = "closed"
            if client_module._current_client.get() is client:
                client_module._current_client.set(None)
            if dask.config.get("scheduler", None) in (client, "dask.distributed", "distributed"):
                dask.config.set(scheduler=None)
