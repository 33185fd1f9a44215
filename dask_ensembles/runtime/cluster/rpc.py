"""RPC handlers, and calls to workers that fail as soon as the worker is known to have left.

A response is `{"result": value}` or `{"error": error_message}`.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

from distributed.comm import connect
from distributed.core import ConnectionPool, Server, clean_exception, error_message
from distributed.protocol import ToPickle

from dask_ensembles.runtime.base import ShardLostError
from dask_ensembles.runtime.cluster.channel import Channel, Frames, deserialize_message, unwrap_payload
from dask_ensembles.runtime.reduction import ThreadPool

type Assignment = Sequence[tuple[str, list[int]]]  # each worker's address and the indices of its shards

FAN_IN = 4
PARALLEL_READ_BYTES = 2**20  # larger responses are read by one thread per channel


def register_handlers(server: Server, **handlers: Callable[..., object]) -> None:
    """Add or replace handlers, including any that `server` has already called and therefore cached."""
    server.handlers.update(handlers)
    getattr(server, "_get_handler_cache", {}).clear()  # private, and absent before distributed 2027.1


async def build_response(handler: Callable[..., Awaitable[object]], arguments: object) -> dict[str, object]:
    """Call `handler` and wrap its result or error. Dask would log an escaped error, and might close the connection."""
    try:
        return {"result": ToPickle(await handler(**unwrap_payload(arguments)))}
    except Exception as error:
        return {"error": error_message(error)}


def unwrap_response(response: dict[str, Any]) -> Any:
    """Return the result in `response`, or raise its error."""
    if "error" not in response:
        return unwrap_payload(response["result"])
    _, error, traceback = clean_exception(**response["error"])
    assert error is not None
    raise error.with_traceback(traceback)


class WorkerRpcPool:
    """A connection pool whose calls and channels fail when their worker leaves the cluster.

    With Dask's pool, a call to a frozen worker never returns.
    """

    def __init__(self, connection_args: dict[str, object]) -> None:
        self._pool = ConnectionPool(connection_args=connection_args)
        self._calls: dict[str, set[asyncio.Task]] = defaultdict(set)
        self._channels: dict[str, WeakSet[Channel]] = defaultdict(WeakSet)
        self._removed_workers: set[str] = set()

    async def call_worker(self, address: str, handler_name: str, /, **arguments: object) -> Any:
        """Return the result of a worker's handler. Raise ShardLostError if the worker is unreachable or leaves."""

        async def send_request() -> Any:
            await self._pool
            return await getattr(self._pool(address), handler_name)(arguments=ToPickle(arguments))

        return unwrap_response(await self._run_tracked(address, send_request))

    async def open_channel(self, address: str, on_open: Callable[[Channel], None], **arguments: object) -> None:
        """Open a channel to a worker and pass it to `on_open`. A returned channel could leak on cancellation."""

        async def connect_channel() -> None:
            comm = await connect(address, **self._pool.connection_args)
            try:
                await comm.write({"op": "ensembles_open_channel", "arguments": ToPickle(arguments)})
                unwrap_response(await comm.read())
                on_open(channel := Channel.build_from_comm(comm))
            except BaseException:
                comm.abort()
                raise
            self._channels[address].add(channel)

        await self._run_tracked(address, connect_channel)

    async def _run_tracked[T](self, address: str, function: Callable[[], Coroutine[object, object, T]]) -> T:
        """Run `function` as a task that `mark_worker_left(address)` cancels."""
        if self.has_left(address):
            raise ShardLostError(address, "it left the cluster")
        call, calls = asyncio.create_task(function()), self._calls[address]
        calls.add(call)
        try:
            await asyncio.wait([call])
        finally:
            calls.discard(call)
            call.cancel()
        if call.cancelled():
            raise ShardLostError(address, "it left the cluster")
        with _translate_connection_errors(address):
            return call.result()

    def has_left(self, address: str) -> bool:
        return address in self._removed_workers

    def mark_worker_joined(self, address: str) -> None:
        """Allow calls to `address` again."""
        self._removed_workers.discard(address)

    def mark_worker_left(self, address: str) -> None:
        """Fail the pending and future calls to `address`, and close its connections."""
        self._removed_workers.add(address)
        for call in self._calls.pop(address, ()):
            call.cancel()
        for channel in self._channels.pop(address, ()):
            channel.close()
        self._pool.remove(address)

    async def close(self) -> None:
        await self._pool.close()


class ReductionTree:
    """One node's channels to at most `FAN_IN` child workers, each of which returns the sum over its subtree."""

    def __init__(self) -> None:
        self._channels: dict[str, Channel] = {}
        self._thread_pool = ThreadPool()
        self._closed, self._last_response_bytes = False, 0

    async def open_channels(self, rpc_pool: WorkerRpcPool, assignment: Assignment, **arguments: object) -> None:
        """Split `assignment` into subtrees and connect to the first worker of each. One failure cancels the rest."""
        tasks = []
        for i, (address, _) in enumerate(assignment[:FAN_IN]):
            on_open, subtree = partial(self._add_channel, address), assignment[i::FAN_IN]
            tasks.append(asyncio.create_task(rpc_pool.open_channel(address, on_open, assignment=subtree, **arguments)))
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def _add_channel(self, address: str, channel: Channel) -> None:
        self._channels[address] = channel
        if self._closed:
            channel.close()

    def send_request(self, request: Frames) -> None:
        """Send a serialized block task to every child."""
        for address, channel in self._channels.items():
            with _translate_connection_errors(address):
                channel.send_frames(request)

    def receive_responses(self) -> list[Any]:
        """Wait for the children's results and return them in any order."""
        unread = iter(list(self._channels.items()))
        responses: list[Frames] = []

        def read_channels() -> None:
            for address, channel in unread:
                with _translate_connection_errors(address):
                    responses.append(channel.receive_frames())

        n_threads = len(self._channels) if self._last_response_bytes > PARALLEL_READ_BYTES else 1
        self._thread_pool.run_in_parallel(read_channels, n_threads)
        self._last_response_bytes = sum(map(len, responses[0])) if responses else 0
        return [unwrap_response(deserialize_message(frames)) for frames in responses]

    def close(self) -> None:
        self._closed = True
        self._thread_pool = ThreadPool()  # releasing the old pool stops its threads
        for channel in self._channels.values():
            channel.close()


@contextmanager
def _translate_connection_errors(address: str) -> Iterator[None]:
    """Raise an OSError of the `with` block as the loss of the worker at `address`."""
    try:
        yield
    except OSError as error:
        raise ShardLostError(address, str(error)) from None
