"""The scheduler's side of a fit: runs its training loop on a thread, and keeps the cluster from scaling down."""

import asyncio
import contextlib
import itertools
import math
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from functools import partial

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin, stealing
from distributed.core import Status
from distributed.scheduler import WorkerState
from tornado.ioloop import PeriodicCallback

from dask_ensembles.errors import ClusterError
from dask_ensembles.runtime.base import BlockTask, ShardSet, TrainingLoop
from dask_ensembles.runtime.cluster.channel import serialize_message
from dask_ensembles.runtime.cluster.placement import WorkerInfo
from dask_ensembles.runtime.cluster.rpc import (
    Assignment,
    ReductionTree,
    WorkerRpcPool,
    build_response,
    register_handlers,
)
from dask_ensembles.runtime.cluster.tls import protect_tls_connections
from dask_ensembles.runtime.cluster.worker_plugin import PLUGIN_NAME
from dask_ensembles.runtime.reduction import sum_terms

JOB_TASK_PREFIX = "ensembles_job"
SHARD_TASK_PREFIX = "ensembles_shard"  # jobs that create a shard on a specific worker
POLL_SECONDS = 0.2
BLOCKED_SECONDS = 2.0  # a worker is blocked if unrelated tasks have occupied all its threads for this long
MAX_BUFFERED_ITEMS = 1000


@dataclass
class LoopUpdate[T]:
    """The items that a loop has yielded since the client's last poll, with the loop's status and the workers."""

    items: list[T]
    finished: bool
    error: Exception | None
    workers: dict[str, WorkerInfo]


class LoopPausedError(Exception):
    """The signal that a loop stopped between two items at the client's request."""


@dataclass
class _SchedulerFitState:
    client_id: str
    requested_threads: int = 1
    n_attempts: int = 0
    runner: _LoopRunner | None = None
    owners: set[str] = field(default_factory=set)  # addresses of the workers that have shards


class EnsembleSchedulerPlugin(SchedulerPlugin):
    """The owner of each fit's state on the scheduler. A request for an `action` calls `handle_<action>`."""

    name = PLUGIN_NAME
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self.scheduler, self.rpc_pool = scheduler, WorkerRpcPool(scheduler.connection_args)
        self.fits: dict[str, _SchedulerFitState] = {}
        self._next_steal_time = 0.0
        self._notifications: set[asyncio.Future] = set()  # asyncio keeps only weak references to tasks
        if scheduler.address.startswith("tls://"):
            protect_tls_connections()
        register_handlers(
            scheduler, ensembles=lambda action, arguments: build_response(getattr(self, f"handle_{action}"), arguments)
        )
        stealing.fast_tasks.add(SHARD_TASK_PREFIX)  # a stolen task would put its shard on the wrong worker

        # A loop runs no tasks, so the cluster looks idle. Dask has no hook for the adaptive target or the idle timeout.
        register_handlers(scheduler, adaptive_target=self._compute_adaptive_target)
        scheduler.adaptive_target = self._compute_adaptive_target  # type: ignore[method-assign]  # for the HTTP API
        scheduler.periodic_callbacks[PLUGIN_NAME] = PeriodicCallback(self._monitor_fits, 100)
        scheduler.periodic_callbacks[PLUGIN_NAME].start()

    async def handle_open_fit(self, fit_id: str, client_id: str) -> dict[str, WorkerInfo]:
        """Register a fit, which ends if its client disconnects, and return the workers."""
        self.fits[fit_id] = _SchedulerFitState(client_id)
        return self._get_workers()

    async def handle_update_fit(self, fit_id: str, owners: set[str], requested_threads: int) -> dict[str, WorkerInfo]:
        """Record the fit's requirements for adaptive scaling, and return the workers."""
        state = self._get_fit_state(fit_id)
        state.owners, state.requested_threads = owners, requested_threads
        return self._get_workers()

    async def handle_has_worker(self, address: str) -> bool:
        return address in self.scheduler.workers

    async def handle_drop_shards(self, fit_id: str, address: str, name: str, indices: list[int]) -> None:
        """Tell a worker to free shards, without waiting for it."""
        self._notify_workers([address], "shards_released", fit_id=fit_id, name=name, indices=indices)

    async def handle_start_loop(
        self, fit_id: str, loop: TrainingLoop[object], shard_set: ShardSet, assignment: Assignment
    ) -> None:
        """Start a new attempt of the fit's training loop."""
        state = self._get_fit_state(fit_id)
        if state.runner:  # the client may have stopped polling before the previous loop ended
            state.runner.cancel()
        state.n_attempts += 1
        state.owners |= {address for address, _ in assignment}
        state.runner = _LoopRunner(self.rpc_pool, loop, assignment, fit_id, state.n_attempts, shard_set)

    async def handle_poll_loop(self, fit_id: str, pause: bool) -> LoopUpdate[object]:
        """Wait up to `POLL_SECONDS` for the loop to finish, and return its new items. `pause` asks it to stop."""
        runner = self._get_fit_state(fit_id).runner
        assert runner is not None
        runner.pause_requested = pause
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(runner.finished.wait(), POLL_SECONDS)
        self._get_fit_state(fit_id)  # raises if the fit ended during the wait
        finished = runner.finished.is_set()
        return LoopUpdate(runner.pop_items(), finished, runner.error if finished else None, self._get_workers())

    async def handle_close_fit(self, fit_id: str) -> None:
        await asyncio.wait([self._end_fit(fit_id)], timeout=1)  # a frozen worker must not block the client

    def valid_workers_downscaling(self, scheduler: Scheduler, workers: list[WorkerState]) -> list[WorkerState]:
        # Retire workers without shards first. If there are none, the cluster's maximum was lowered: retire an owner.
        idle = [worker for worker in workers if not any(worker.address in fit.owners for fit in self.fits.values())]
        return idle or workers

    def transition(self, key: Key, start: str, finish: str, *args: object, **kwargs: object) -> None:
        # A task in "no-worker" waits for its preferred worker, even if that has left and others are allowed.
        if finish == "no-worker" and _is_ensemble_task(key):
            self.scheduler.tasks[key].worker_restrictions = None

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        if self.rpc_pool.has_left(worker):  # a worker with a fixed port has restarted
            self.rpc_pool.mark_worker_joined(worker)
            peers = [address for address in scheduler.workers if address != worker]
            self._notify_workers(peers, "worker_joined", address=worker)

    def remove_worker(self, scheduler: Scheduler, worker: str, *, stimulus_id: str, **kwargs: object) -> None:
        self.rpc_pool.mark_worker_left(worker)
        if self.fits:
            self._notify_workers(list(scheduler.workers), "worker_left", address=worker)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        for fit_id, state in list(self.fits.items()):
            if state.client_id == client:
                self._end_fit(fit_id)

    def restart(self, scheduler: Scheduler) -> None:
        for fit_id in list(self.fits):
            self._end_fit(fit_id)

    async def close(self) -> None:
        for state in self.fits.values():
            if state.runner:
                state.runner.cancel()
        await self.rpc_pool.close()

    def _get_fit_state(self, fit_id: str) -> _SchedulerFitState:
        if fit_id not in self.fits:
            raise ClusterError("the scheduler dropped the fit: the cluster was restarted, or the client disconnected")
        return self.fits[fit_id]

    def _get_workers(self) -> dict[str, WorkerInfo]:
        return {
            address: WorkerInfo(worker.nthreads, worker.memory_limit, worker.status == Status.paused)
            for address, worker in self.scheduler.workers.items()
            if worker.status in (Status.running, Status.paused)
        }

    def _end_fit(self, fit_id: str) -> asyncio.Future:
        """Cancel the fit's loop, and return a future that completes when the workers have freed its shards."""
        state = self.fits.pop(fit_id, None)
        if state and state.runner:
            state.runner.cancel()
        return self._notify_workers(list(self.scheduler.workers), "fit_ended", fit_id=fit_id)

    def _notify_workers(self, addresses: list[str], event: str, **details: object) -> asyncio.Future:
        """Send an event in the background. Errors are ignored: an unreachable worker's state is lost anyway."""
        calls = [
            self.rpc_pool.call_worker(address, "ensembles_handle_event", event=event, **details)
            for address in addresses
        ]
        notification = asyncio.gather(*calls, return_exceptions=True)
        self._notifications.add(notification)
        notification.add_done_callback(self._notifications.discard)
        return notification

    def _monitor_fits(self) -> None:
        """While any fit is open, reset the idle timeout and periodically move blocked tasks."""
        if self.fits:
            self.scheduler.idle_since = None
            if time.monotonic() > self._next_steal_time and "stealing" in self.scheduler.extensions:
                self._next_steal_time = time.monotonic() + BLOCKED_SECONDS / 2
                self._move_blocked_tasks(self.scheduler.extensions["stealing"])

    def _move_blocked_tasks(self, work_stealing: stealing.WorkStealing) -> None:
        """Move this package's queued tasks from blocked workers to the others."""
        blocked = [worker for worker in self.scheduler.workers.values() if _is_blocked(worker)]
        targets = itertools.cycle(self.scheduler.running.difference(blocked))
        for worker in blocked:
            queued = [
                task for task in worker.processing if _is_ensemble_task(task.key) and task not in worker.executing
            ]
            for task, target in zip(queued, targets, strict=False):
                work_stealing.move_task_request(task, worker, target)

    def _compute_adaptive_target(self, target_duration: float | None = None) -> int:
        """Return Dask's adaptive worker count, raised to cover the threads that the fits have requested."""
        threads_per_worker = max((worker.nthreads for worker in self.scheduler.workers.values()), default=math.inf)
        requested = sum(max(1, math.ceil(fit.requested_threads / threads_per_worker)) for fit in self.fits.values())
        default: int = type(self.scheduler).adaptive_target(self.scheduler, target_duration)
        return max(requested, default)


def _is_ensemble_task(key: Key) -> bool:
    return str(key).startswith((SHARD_TASK_PREFIX, JOB_TASK_PREFIX))


def _is_blocked(worker: WorkerState) -> bool:
    """Return whether the worker is paused, or all its threads run slow tasks that are not this package's."""
    durations = [
        seconds
        for task, seconds in worker.executing.items()
        if not _is_ensemble_task(task.key) and task not in worker.long_running
    ]
    return worker.status == Status.paused or sum(seconds > BLOCKED_SECONDS for seconds in durations) >= worker.nthreads


class _LoopRunner:
    """One attempt of a training loop, on a dedicated thread. Its items are buffered until the client polls."""

    def __init__(
        self,
        rpc_pool: WorkerRpcPool,
        loop: TrainingLoop[object],
        assignment: Assignment,
        fit_id: str,
        attempt: int,
        shard_set: ShardSet,
    ) -> None:
        self.error: Exception | None = None
        self.finished = asyncio.Event()
        self.pause_requested = False
        self._rpc_pool, self._assignment = rpc_pool, assignment
        self._arguments = {"fit_id": fit_id, "attempt": attempt, "shard_set": shard_set}
        self._runs_on_worker = len(assignment) == 1 and shard_set.is_small
        self._event_loop = asyncio.get_running_loop()
        self._items: list[object] = []
        self._capacity = threading.Semaphore(MAX_BUFFERED_ITEMS)
        self._cancelled = False
        self._tree = ReductionTree()
        self._current_call: asyncio.Task | None = None
        threading.Thread(target=self._run_loop, args=[loop], name="dask-ensembles-loop", daemon=True).start()

    def pop_items(self) -> list[object]:
        """Remove and return the buffered items."""
        items = [self._items.pop(0) for _ in range(len(self._items))]
        self._capacity.release(len(items) or 1)
        return items

    def cancel(self) -> None:
        """Unblock the loop's thread and make its next call to a worker fail."""
        self._cancelled = True
        self._capacity.release(MAX_BUFFERED_ITEMS)
        self._tree.close()
        if self._current_call is not None:
            self._current_call.cancel()

    def _run_loop(self, loop: TrainingLoop[object]) -> None:
        try:
            for batch in self._iter_batches(loop):
                for item in batch:
                    self._items.append(item)
                    self._capacity.acquire()
                if self.pause_requested:
                    raise LoopPausedError
        except Exception as error:
            self.error = error
            traceback.clear_frames(error.__traceback__)  # frees the loop's histograms without a garbage collection
        except asyncio.CancelledError:
            self.error = ClusterError("the scheduler cancelled the fit")
        with contextlib.suppress(RuntimeError):  # the scheduler has closed
            self._event_loop.call_soon_threadsafe(self._tree.close)
            self._event_loop.call_soon_threadsafe(self.finished.set)

    def _iter_batches(self, loop: TrainingLoop[object]) -> Iterator[list[object]]:
        """Yield the loop's items in batches, between which it may be paused."""
        if not self._runs_on_worker:
            self._run_coroutine(partial(self._tree.open_channels, self._rpc_pool, self._assignment, **self._arguments))
            yield from ([item] for item in loop(self._reduce_blocks))
            return
        [(address, indices)] = self._assignment
        advance_loop = partial(
            self._rpc_pool.call_worker, address, "ensembles_advance_loop", indices=indices, **self._arguments
        )
        batch = self._run_coroutine(partial(advance_loop, loop=loop))
        while batch:
            yield batch
            batch = self._run_coroutine(partial(advance_loop, loop=None))

    def _reduce_blocks[T](self, block_task: BlockTask[T]) -> T:
        self._tree.send_request(serialize_message(block_task))
        terms: list[T] = self._tree.receive_responses()
        return sum_terms(terms)

    def _run_coroutine[T](self, function: Callable[[], Awaitable[T]]) -> T:
        """Run `function` on the event loop and wait for its result; `cancel` interrupts it."""

        async def call_function() -> T:
            if self._cancelled:
                raise CancelledError
            self._current_call = asyncio.current_task()
            return await function()

        return asyncio.run_coroutine_threadsafe(call_function(), self._event_loop).result()
