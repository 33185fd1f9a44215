"""The client's connection to the scheduler plugin."""

import asyncio
import concurrent.futures
import contextlib
import time
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

from distributed import Client, Scheduler
from distributed.protocol import ToPickle

from dask_ensembles.build import compute_source_digest
from dask_ensembles.errors import ClusterError
from dask_ensembles.runtime.cluster.rpc import unwrap_response
from dask_ensembles.runtime.cluster.scheduler_plugin import POLL_SECONDS, EnsembleSchedulerPlugin
from dask_ensembles.runtime.cluster.tls import protect_tls_connections
from dask_ensembles.runtime.cluster.worker_plugin import PLUGIN_NAME, EnsembleWorkerPlugin

REQUEST_TIMEOUT_SECONDS = 300


class SchedulerConnection:
    """One fit's blocking requests to the scheduler. Each raises ClusterError, never hangs, if the scheduler is lost."""

    def __init__(self, client: Client) -> None:
        if client.asynchronous:
            raise ClusterError("a fit blocks, so it cannot run on the event loop of a Client with asynchronous=True")
        self.client, self.fit_id = client, uuid.uuid4().hex
        self._check_connected()
        self.address = client.scheduler.address
        if self.address.startswith("tls://"):
            protect_tls_connections()
        self._install_plugins()

    def send_request(self, action: str, **arguments: object) -> Any:
        """Return the result of `EnsembleSchedulerPlugin.handle_<action>` for this fit."""
        payload = ToPickle({"fit_id": self.fit_id, **arguments})
        response = self._run_coroutine(lambda: self.client.scheduler.ensembles(action=action, arguments=payload))
        return unwrap_response(response)

    def submit_coroutine[T](self, function: Callable[[], Awaitable[T]]) -> concurrent.futures.Future[T]:
        """Call and await `function` on the client's event loop, without blocking."""

        async def call_function() -> T:
            return await function()

        self._check_connected()
        event_loop = self.client.loop.asyncio_loop  # type: ignore[union-attr]
        return asyncio.run_coroutine_threadsafe(call_function(), event_loop)

    def _install_plugins(self) -> None:
        """Check that the scheduler has the client's version of the package, and register the plugins if absent."""

        # A local function is pickled by value, so it also runs on a scheduler without the package.
        def inspect_scheduler(dask_scheduler: Scheduler, name: str) -> tuple[str | None, bool]:
            try:
                from dask_ensembles.build import compute_source_digest
            except ImportError:
                return None, False
            return compute_source_digest(), name in dask_scheduler.plugins

        digest, has_plugin = self._run_coroutine(
            lambda: self.client.run_on_scheduler(inspect_scheduler, name=PLUGIN_NAME)
        )
        if digest != compute_source_digest():
            problem = "does not have dask-ensembles" if digest is None else "has another version of dask-ensembles"
            raise ClusterError(
                f"the scheduler at {self.address} {problem}; install the client's version on it and on the workers"
            )
        if not has_plugin:
            self._run_coroutine(self._register_plugins)

    async def _register_plugins(self) -> None:
        with contextlib.suppress(OSError):  # a worker died meanwhile; the scheduler sends the plugin to new workers
            await self.client.register_plugin(EnsembleWorkerPlugin())
        await self.client.register_plugin(EnsembleSchedulerPlugin())

    def _run_coroutine[T](self, function: Callable[[], Awaitable[T]]) -> T:
        """Run `function` on the client's event loop and wait for its result, checking the connection meanwhile."""
        future, deadline = self.submit_coroutine(function), time.monotonic() + REQUEST_TIMEOUT_SECONDS
        try:
            while not concurrent.futures.wait([future], POLL_SECONDS).done:
                self._check_connected()
                if time.monotonic() > deadline:
                    raise ClusterError(
                        f"the scheduler at {self.address} did not respond within {REQUEST_TIMEOUT_SECONDS} seconds"
                    )
            return future.result()
        except (OSError, concurrent.futures.CancelledError) as error:
            raise ClusterError(f"lost the connection to the scheduler at {self.address}") from error
        except RuntimeError:
            self._check_connected()
            raise
        finally:
            future.cancel()

    def _check_connected(self) -> None:
        if self.client.status != "running":
            raise ClusterError(f"lost the connection to the scheduler (the Dask client is {self.client.status})")
