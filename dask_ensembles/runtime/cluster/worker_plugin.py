"""The worker's side of a fit: stores shards, runs jobs, and computes its part of each reduction.

Shards are not task results, because Dask would replicate those, and spill and transfer them whole on the event loop.
An *attempt* is one start of a training loop; a fit makes another after each worker loss or rebalance.
"""

import asyncio
import contextlib
import threading
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Any

from distributed import Worker, WorkerPlugin, get_worker
from distributed.comm import Comm
from distributed.core import Status, error_message
from tornado.ioloop import PeriodicCallback

from dask_ensembles.build import compute_source_digest
from dask_ensembles.errors import ClusterError
from dask_ensembles.numerics.buffers import release_pooled_memory
from dask_ensembles.runtime.base import (
    BlockTask,
    LazyPickle,
    ReduceBlocks,
    ShardLostError,
    ShardSet,
    ShardStore,
    TaskContext,
    TrainingLoop,
)
from dask_ensembles.runtime.cluster.channel import Channel, deserialize_message, serialize_message
from dask_ensembles.runtime.cluster.rpc import (
    Assignment,
    ReductionTree,
    WorkerRpcPool,
    build_response,
    register_handlers,
    unwrap_response,
)
from dask_ensembles.runtime.cluster.tls import protect_tls_connections
from dask_ensembles.runtime.reduction import BlockReducer, sum_terms
from dask_ensembles.runtime.spill import (
    MemoryTracker,
    compute_memory_budget,
    get_scratch_directory,
    get_worker_memory_limit,
)

PLUGIN_NAME = "dask-ensembles"
MAX_ENDED_FITS = 1000  # their ids are kept, so that a late task cannot recreate their state
PEER_CHECK_SECONDS = 0.5
LOOP_TIME_SLICE_SECONDS = 0.1


class _WorkerFitState:
    """The state of one fit on one worker."""

    def __init__(self, store: ShardStore) -> None:
        self.store = store
        self.attempt = 0
        self.loops: dict[int, Iterator[object]] = {}  # the latest attempt's, if it runs here and not on the scheduler
        self.reduction_lock = threading.Lock()  # an abandoned attempt's reduction may still be running
        self.connections: set[Channel | ReductionTree] = set()


class EnsembleWorkerPlugin(WorkerPlugin):
    """The owner of each fit's state on a worker, and of the RPC handlers that access it."""

    name = PLUGIN_NAME
    idempotent = True

    def setup(self, worker: Worker) -> None:
        self.worker, self.event_loop = worker, asyncio.get_running_loop()
        self.rpc_pool, self.memory_tracker = WorkerRpcPool(worker.connection_args), MemoryTracker()
        self.fits: dict[str, _WorkerFitState] = {}
        self._ended_fit_ids: OrderedDict[str, None] = OrderedDict()
        self._lock, self._closing = threading.Lock(), False
        # The worker's executor would queue calls behind tasks, which may be waiting for those calls.
        self._executor = ThreadPoolExecutor(worker.state.nthreads, "dask-ensembles-call")
        if worker.address.startswith("tls://"):
            protect_tls_connections()
        self._pause_monitor = PeriodicCallback(self._release_pool_if_paused, 500)
        self._pause_monitor.start()
        register_handlers(
            worker,
            ensembles_open_channel=self._open_channel,
            ensembles_advance_loop=lambda arguments: build_response(self._advance_loop, arguments),
            ensembles_apply_to_shard=lambda arguments: build_response(self._apply_to_shard, arguments),
            ensembles_handle_event=lambda arguments: build_response(self._handle_event, arguments),
        )

    async def teardown(self, worker: Worker) -> None:
        self._pause_monitor.stop()
        self._closing = True
        for fit_id in list(self.fits):
            self._end_fit(fit_id)
        self._executor.shutdown(wait=False)
        await self.rpc_pool.close()

    def get_store(self, fit_id: str) -> ShardStore:
        """Return the fit's store, creating it on first use. Raise CancelledError if the fit has ended."""
        with self._lock:
            if fit_id in self._ended_fit_ids:
                raise CancelledError("the fit has ended")
            if fit_id not in self.fits:
                budget = compute_memory_budget(get_worker_memory_limit(self.worker))
                directory = get_scratch_directory(self.worker.local_directory)
                store = ShardStore(self.memory_tracker, budget, directory, self.worker.state.nthreads)
                self.fits[fit_id] = _WorkerFitState(store)
            return self.fits[fit_id].store

    async def apply_on_peer[S, T](self, address: str, function: Callable[[S], T], **arguments: object) -> T:
        """Return `function(shard)`, computed by the worker at `address`."""
        call: asyncio.Future[T] = asyncio.ensure_future(
            self.rpc_pool.call_worker(address, "ensembles_apply_to_shard", function=function, **arguments)
        )
        try:
            # No event announces a peer that left before this worker joined, so poll the scheduler.
            while not (await asyncio.wait([call], timeout=PEER_CHECK_SECONDS))[0]:
                response = await self.worker.scheduler.ensembles(action="has_worker", arguments={"address": address})
                if not unwrap_response(response):
                    self.rpc_pool.mark_worker_left(address)
            return call.result()
        finally:
            call.cancel()

    async def _apply_to_shard[S, T](self, fit_id: str, name: str, index: int, function: Callable[[S], T]) -> T:
        shard = self._require_shards(fit_id, name, [index]).store.shards[name, index]
        return await self._run_in_executor(partial(function, shard))

    async def _handle_event(self, event: str, **details: object) -> None:
        """Apply a notification from the scheduler."""
        handlers: dict[str, Callable[..., None]] = {
            "worker_joined": self.rpc_pool.mark_worker_joined,
            "worker_left": self.rpc_pool.mark_worker_left,
            "fit_ended": self._end_fit,
            "shards_released": self._drop_shards,
        }
        handlers[event](**details)

    async def _advance_loop(
        self, loop: TrainingLoop[object] | None, fit_id: str, shard_set: ShardSet, indices: list[int], attempt: int
    ) -> list[object]:
        """Start `loop`, or continue the attempt if it is None; return one time slice's items, or [] at the end."""
        state = self._require_shards(fit_id, shard_set.name, indices)
        if loop is not None:
            state.loops = {attempt: loop(self._begin_attempt(fit_id, attempt, shard_set, indices))}
        if attempt not in state.loops:
            raise self._build_stale_attempt_error()
        return await self._run_in_executor(partial(_run_time_slice, state.loops[attempt]))

    async def _open_channel(self, comm: Comm, arguments: object) -> object:
        """Join an attempt's reduction tree, and serve the parent's block tasks on `comm` until it closes."""
        subtree = ReductionTree()
        state: _WorkerFitState
        reduce_blocks: ReduceBlocks

        async def join_tree(assignment: Assignment, fit_id: str, attempt: int, shard_set: ShardSet) -> None:
            nonlocal state, reduce_blocks
            (_, indices), *descendants = assignment
            reduce_blocks, state = self._begin_attempt(fit_id, attempt, shard_set, indices), self.fits[fit_id]
            await subtree.open_channels(self.rpc_pool, descendants, fit_id=fit_id, attempt=attempt, shard_set=shard_set)

        with contextlib.closing(subtree):
            if "error" in (response := await build_response(join_tree, arguments)):
                return response
            await comm.write(response)
            with contextlib.suppress(OSError), contextlib.closing(channel := Channel.build_from_comm(comm)):
                state.connections |= {channel, subtree}
                await _serve_channel(channel, subtree, reduce_blocks)
                state.connections -= {channel, subtree}
        return Status.dont_reply

    def _begin_attempt(self, fit_id: str, attempt: int, shard_set: ShardSet, indices: list[int]) -> ReduceBlocks:
        """Return a reducer over the local shards that raises ShardLostError once a later attempt begins."""
        state = self._require_shards(fit_id, shard_set.name, indices)
        if attempt < state.attempt:
            raise self._build_stale_attempt_error()
        state.loops.clear()
        state.attempt = attempt
        reducer = BlockReducer(state.store, shard_set, indices)

        def reduce_blocks[T](block_task: BlockTask[T]) -> T:
            with state.reduction_lock, contextlib.suppress(CancelledError):
                if attempt == state.attempt:
                    return reducer(block_task)
            raise self._build_stale_attempt_error()

        return reduce_blocks

    def _build_stale_attempt_error(self) -> ShardLostError:
        return ShardLostError(self.worker.address, "it has ended this attempt")

    def _require_shards(self, fit_id: str, name: str, indices: list[int]) -> _WorkerFitState:
        """Return the fit's state, or raise ShardLostError if any of the shards is not on this worker."""
        state = self.fits.get(fit_id)
        if state is None or any((name, index) not in state.store.shards for index in indices):
            raise ShardLostError(self.worker.address, "it no longer has its shards")
        return state

    def _run_in_executor[T](self, function: Callable[[], T]) -> Awaitable[T]:
        """Run `function` off the event loop, reporting a cancellation as the loss of this worker."""

        def call_function() -> T:
            try:
                return function()
            except CancelledError:
                raise ShardLostError(self.worker.address, "it is closing") from None

        if self._closing:
            raise ShardLostError(self.worker.address, "it is closing")
        return self.event_loop.run_in_executor(self._executor, call_function)

    def _drop_shards(self, fit_id: str, name: str, indices: list[int]) -> None:
        if fit_id in self.fits:
            self.fits[fit_id].store.drop_shards(name, indices)

    def _end_fit(self, fit_id: str) -> None:
        """Free the fit's shards and close its channels."""
        with self._lock:
            self._ended_fit_ids[fit_id] = None
            if len(self._ended_fit_ids) > MAX_ENDED_FITS:
                self._ended_fit_ids.popitem(last=False)
            if (state := self.fits.pop(fit_id, None)) is not None:
                state.store.close()
                state.loops.clear()  # an unfinished loop forms a reference cycle with the state
                for connection in state.connections:
                    connection.close()

    def _release_pool_if_paused(self) -> None:
        """Release Arrow's pool, which otherwise keeps freed memory until a next use that a paused worker never has."""
        if self.worker.status == Status.paused:
            release_pooled_memory()


def _run_time_slice[T](loop: Iterator[T]) -> list[T]:
    """Return the items that `loop` yields until `LOOP_TIME_SLICE_SECONDS` have elapsed."""
    items, deadline = [], time.monotonic() + LOOP_TIME_SLICE_SECONDS
    for item in loop:
        items.append(item)
        if time.monotonic() > deadline:
            break
    return items


async def _serve_channel(channel: Channel, subtree: ReductionTree, reduce_blocks: ReduceBlocks) -> None:
    """Serve block tasks on a new thread until the channel closes or a task fails."""
    finished: Future[None] = Future()
    finished.set_running_or_notify_cancel()

    def serve_requests() -> None:
        try:
            with contextlib.suppress(OSError):  # the loop has ended or was cancelled
                while _serve_request(channel, subtree, reduce_blocks):
                    pass
        finally:
            finished.set_result(None)

    threading.Thread(target=serve_requests, name="dask-ensembles-channel", daemon=True).start()
    await asyncio.wrap_future(finished)


def _serve_request(channel: Channel, subtree: ReductionTree, reduce_blocks: ReduceBlocks) -> bool:
    """Respond to one block task with its sum over this worker and its subtree; return whether it succeeded."""
    request = channel.receive_frames()
    try:
        subtree.send_request(request)
        result = sum_terms([reduce_blocks(deserialize_message(request)), *subtree.receive_responses()])
        response = serialize_message({"result": result})
    except Exception as error:
        unwrapped = {name: getattr(value, "data", value) for name, value in error_message(error).items()}
        channel.send_frames(serialize_message({"error": unwrapped}))
        return False
    channel.send_frames(response)
    return True


@dataclass(frozen=True)
class TaskResult:
    """A job's result or error. Errors are returned because shard loss is routine, and Dask logs a failed task."""

    address: str  # of the worker that ran the job
    result: Any = None
    error: Exception | None = None


class RemoteTask:
    """A job as a Dask task. `shard_locations` has the owner of each dependency, by shard set name and index."""

    def __init__(
        self, fit_id: str, function: Callable[..., object], shard_locations: dict[str, dict[int, str]]
    ) -> None:
        self.fit_id, self.shard_locations = fit_id, shard_locations
        self._function, self._source_digest = LazyPickle(function), compute_source_digest()

    def __call__(self, *source: object) -> TaskResult:
        worker = get_worker()
        try:
            if self._source_digest != compute_source_digest():
                raise ClusterError(f"the worker {worker.address} has another version of dask-ensembles than the client")
            function = self._function.load_object()
            return TaskResult(worker.address, function(_WorkerTaskContext(worker, self), *source))
        except CancelledError:
            return TaskResult(worker.address, error=ShardLostError(worker.address, "it is closing"))
        except (ShardLostError, ClusterError, ValueError, OSError) as error:
            return TaskResult(worker.address, error=error.with_traceback(None))


class _WorkerTaskContext(TaskContext):
    """A task context that also reaches the shards of other workers."""

    def __init__(self, worker: Worker, task: RemoteTask) -> None:
        plugin = worker.plugins[PLUGIN_NAME]
        assert isinstance(plugin, EnsembleWorkerPlugin)
        super().__init__(plugin.get_store(task.fit_id))
        self._plugin, self._task = plugin, task

    def apply_to_shard[S, T](self, name: str, index: int, function: Callable[[S], T]) -> T:
        if self.has_shard(name, index):
            return super().apply_to_shard(name, index, function)
        address = self._task.shard_locations[name][index]
        call = self._plugin.apply_on_peer(address, function, fit_id=self._task.fit_id, name=name, index=index)
        future = asyncio.run_coroutine_threadsafe(call, self._plugin.event_loop)
        try:
            self.store.raise_if_closed()
            # `future.result(timeout=1)` could not distinguish its TimeoutError from one raised on the peer.
            while not future.done():
                wait([future], timeout=1)
                self.store.raise_if_closed()
            return future.result()
        finally:
            future.cancel()
