"""The runtime on a Dask cluster. The client tracks the owner of each shard, and recomputes the shards that are lost."""

import asyncio
import concurrent.futures
import contextlib
import time
import uuid
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import dask
from dask.utils import parse_timedelta
from distributed import Client, Future, KilledWorker

from dask_ensembles.errors import ClusterError, DataChangedError
from dask_ensembles.progress import Progress
from dask_ensembles.runtime.base import Job, Runtime, ShardJob, ShardLostError, ShardSet, TrainingLoop, wrap_shard_jobs
from dask_ensembles.runtime.cluster.placement import WorkerInfo, plan_colocation, plan_moves
from dask_ensembles.runtime.cluster.rpc import Assignment
from dask_ensembles.runtime.cluster.scheduler_connection import SchedulerConnection
from dask_ensembles.runtime.cluster.scheduler_plugin import (
    JOB_TASK_PREFIX,
    POLL_SECONDS,
    SHARD_TASK_PREFIX,
    LoopPausedError,
    LoopUpdate,
)
from dask_ensembles.runtime.cluster.worker_plugin import RemoteTask, TaskResult
from dask_ensembles.runtime.spill import compute_memory_budget
from dask_ensembles.settings import get_memory_limit, get_setting

MAX_CONSECUTIVE_LOSSES = 10  # of workers, during one job or one round
MAX_JOBS_PER_THREAD = 3  # submitted and not yet finished


@dataclass
class _ShardSetState[M]:
    """The client's record of a shard set: the jobs that create it, and each shard's owner and metadata."""

    jobs: list[Job[M]]
    is_small: bool
    owners: dict[int, str] = field(default_factory=dict)
    metadata: dict[int, M] = field(default_factory=dict)


class DaskRuntime(Runtime):
    """A runtime that runs jobs as Dask tasks, and training loops through the scheduler plugin."""

    in_process = False

    def __init__(self, client: Client, progress: Progress) -> None:
        self._connection, self._progress = SchedulerConnection(client), progress
        self._shard_sets: dict[str, _ShardSetState] = {}
        self._requested_threads = 1
        self._workers: dict[str, WorkerInfo] = self._connection.send_request("open_fit", client_id=client.id)
        self._last_refresh_time = time.monotonic()

    def describe_location(self) -> str:
        self._refresh_workers()
        counts = f"workers: {len(self._workers)}, threads: {self.count_threads()}"
        return f"on the cluster at {self._connection.address} ({counts})"

    def count_threads(self) -> int:
        return max(1, sum(worker.n_threads for worker in self._workers.values()))

    def get_budget_per_thread(self) -> int:
        self._refresh_workers()
        return min(
            compute_memory_budget(worker.memory_limit or get_memory_limit()) // worker.n_threads
            for worker in self._workers.values()
        )

    def request_threads(self, n_threads: int) -> None:
        self._requested_threads = n_threads

    def run_jobs[T](self, jobs: Sequence[Job[T]]) -> Iterator[tuple[int, T]]:
        for index, task_result in self._execute_jobs(dict(enumerate(jobs)), {}):
            yield index, task_result.result

    def persist_shards[M](
        self, shard_set: ShardSet, jobs: Sequence[ShardJob[M]], on_done: Callable[[Job], None] = lambda job: None
    ) -> list[M]:
        state = self._shard_sets[shard_set.name] = _ShardSetState(wrap_shard_jobs(shard_set, jobs), shard_set.is_small)
        self._refresh_workers()
        self._create_shards(shard_set.name, self._plan_placement(state), on_done)
        return [state.metadata[index] for index in range(len(jobs))]

    def run_loop[T](self, shard_set: ShardSet, create_loop: Callable[[], TrainingLoop[T]]) -> Iterator[T]:
        state, n_losses = self._shard_sets[shard_set.name], 0
        while True:
            self._refresh_workers()
            planned_workers = self._workers  # others may join while the shards are created
            self._create_shards(shard_set.name, self._plan_placement(state))
            if len(state.owners) < len(state.jobs):
                continue
            assignment = _group_by_worker(state.owners)
            self._connection.send_request("start_loop", loop=create_loop(), shard_set=shard_set, assignment=assignment)
            pause = False
            while True:
                update: LoopUpdate[T] = self._connection.send_request("poll_loop", pause=pause)
                if update.items:
                    n_losses = 0
                yield from update.items
                if update.finished:
                    break
                if update.workers != planned_workers:
                    planned_workers = update.workers
                    self._set_workers(update.workers)
                    pause = not update.workers or bool(self._plan_placement(state))
            if update.error is None:
                return
            if not isinstance(update.error, LoopPausedError):
                n_losses += 1
                self._handle_error(update.error, n_losses, "the same round")

    def release_shards(self, shard_set: ShardSet) -> None:
        if (state := self._shard_sets.pop(shard_set.name, None)) is not None:
            indices = list(range(len(state.jobs)))
            with contextlib.suppress(ClusterError):
                for address in self._workers:  # not only the owners: other workers may have replicas
                    self._connection.send_request("drop_shards", address=address, name=shard_set.name, indices=indices)

    def close(self) -> None:
        with contextlib.suppress(ClusterError):  # the scheduler ends the fits of a disconnected client
            self._connection.send_request("close_fit")

    def _refresh_workers(self) -> None:
        """Fetch the workers from the scheduler, waiting up to `ensembles.wait-for-workers` for an unpaused one."""
        timeout, is_reported = get_setting("wait-for-workers"), False
        deadline = time.monotonic() + parse_timedelta(timeout)
        while True:
            workers = self._connection.send_request(
                "update_fit", owners=self._get_owners(), requested_threads=self._requested_threads
            )
            self._set_workers(workers)
            if not all(worker.paused for worker in workers.values()):
                return
            problem = "every worker is paused for lack of memory" if workers else "the cluster has no workers"
            if time.monotonic() > deadline:
                raise ClusterError(f"{problem}, after waiting {timeout} (ensembles.wait-for-workers)")
            if not is_reported:
                self._progress.record_message(f"Waiting: {problem}.")
                is_reported = True
            self._progress.flush_messages()
            time.sleep(POLL_SECONDS)

    def _get_owners(self) -> set[str]:
        return {address for state in self._shard_sets.values() for address in state.owners.values()}

    def _set_workers(self, workers: dict[str, WorkerInfo]) -> None:
        """Record the current workers, and mark the shards of the others as lost."""
        self._workers, self._last_refresh_time = workers, time.monotonic()
        for address in self._get_owners() - set(workers):
            self._mark_shards_lost(address)

    def _mark_shards_lost(self, address: str) -> None:
        if address in self._get_owners():
            self._progress.record_message(f"Lost the worker {address}; its rows will be read again.")
        for state in self._shard_sets.values():
            state.owners = {index: owner for index, owner in state.owners.items() if owner != address}

    def _handle_error(self, error: Exception, n_losses: int, label: str) -> None:
        """Prepare a retry after a worker loss. Raise any other error, or if `label` has had too many losses."""
        if not isinstance(error, ShardLostError):
            raise error
        if n_losses >= MAX_CONSECUTIVE_LOSSES:
            raise ClusterError(
                f"{label} lost a worker {n_losses} times, last {error.address} ({error.cause}). Either it "
                "repeatedly crashed workers, most likely for lack of memory, or the workers cannot reach one another"
            )
        self._mark_shards_lost(error.address)
        self._last_refresh_time = 0.0

    def _plan_placement(self, state: _ShardSetState) -> dict[int, str]:
        """Return the target worker of each shard that must be created or moved."""
        if state.is_small:
            return plan_colocation(len(state.jobs), state.owners, self._workers, self._connection.fit_id)
        preferred = {i: address for i, job in enumerate(state.jobs) if (address := self._find_preferred_worker(job))}
        return plan_moves([job.size for job in state.jobs], state.owners, self._workers, preferred)

    def _find_preferred_worker(self, job: Job) -> str | None:
        """Return the owner of the job's first dependency, unless the job depends on that entire shard set."""
        for name, indices in job.dependencies.items():
            state = self._shard_sets[name]
            return state.owners.get(indices[0]) if len(indices) < len(state.jobs) else None
        return None

    def _create_shards(
        self, name: str, targets: Mapping[int, str], on_done: Callable[[Job], None] = lambda job: None
    ) -> None:
        """Run the job of each shard in `targets` on its target worker, and free the previous owner's copy."""
        state = self._shard_sets[name]
        # Round-robin order, so that all workers start at once.
        ranks = {index: rank for _, indices in _group_by_worker(targets) for rank, index in enumerate(indices)}
        jobs = {index: state.jobs[index] for index in sorted(targets, key=ranks.__getitem__)}
        for index, task_result in self._execute_jobs(jobs, targets):
            if state.metadata.setdefault(index, task_result.result) != task_result.result:
                raise DataChangedError(f"{jobs[index].label} had to be read again, and its rows have changed")
            previous_owner = state.owners.get(index)
            state.owners[index] = task_result.address
            if previous_owner not in (None, task_result.address):
                self._connection.send_request("drop_shards", address=previous_owner, name=name, indices=[index])
            on_done(jobs[index])

    def _restore_dependencies(self, jobs: Sequence[Job]) -> None:
        """Recompute the lost shards that `jobs` depend on."""
        keys = {(name, index) for job in jobs for name, indices in job.dependencies.items() for index in indices}
        while names := {name for name, index in keys if index not in self._shard_sets[name].owners}:
            self._refresh_workers()
            # Recompute all lost shards of the set together, because they may share an expensive graph.
            state = self._shard_sets[name := min(names)]
            targets = {i: address for i, address in self._plan_placement(state).items() if i not in state.owners}
            self._create_shards(name, targets)

    def _execute_jobs(self, jobs: Mapping[int, Job], targets: Mapping[int, str]) -> Iterator[tuple[int, TaskResult]]:
        """Yield each job's index and successful result, in completion order, retrying after worker losses."""
        pending, loss_counts = deque(jobs), Counter[int]()
        killed_jobs: set[int] = set()
        running: dict[concurrent.futures.Future[TaskResult], tuple[int, Future]] = {}
        try:
            while pending or running:
                if time.monotonic() - self._last_refresh_time > POLL_SECONDS:
                    self._refresh_workers()
                # A user's graph is submitted at once, so that the tasks that its partitions share run only once.
                has_sources = pending and jobs[pending[0]].source is not None
                capacity = len(pending) if has_sources else MAX_JOBS_PER_THREAD * self.count_threads() - len(running)
                indices = [pending.popleft() for _ in range(min(capacity, len(pending)))]
                batch = [jobs[index] for index in indices]
                self._restore_dependencies(batch)
                futures = self._submit_jobs(batch, [targets.get(index) for index in indices])
                for index, future in zip(indices, futures, strict=True):
                    running[self._connection.submit_coroutine(partial(_await_result, future))] = index, future
                for waiter in concurrent.futures.wait(running, POLL_SECONDS, concurrent.futures.FIRST_COMPLETED).done:
                    index, future = running.pop(waiter)
                    task_result = self._get_task_result(waiter, jobs[index].label, index in killed_jobs)
                    future.release()
                    if task_result is None:
                        killed_jobs.add(index)
                    elif task_result.error is None:
                        yield index, task_result
                        continue
                    else:
                        loss_counts[index] += 1
                        self._handle_error(task_result.error, loss_counts[index], jobs[index].label)
                    pending.appendleft(index)
        finally:
            for waiter, (_, future) in running.items():
                waiter.cancel()
                future.release()

    def _get_task_result(
        self, waiter: concurrent.futures.Future[TaskResult], label: str, was_killed: bool
    ) -> TaskResult | None:
        """Return a finished task's result, or None to request one retry after the job's first KilledWorker."""
        try:
            return waiter.result()
        except KilledWorker as error:
            if not was_killed:  # all of Dask's few retries may have coincided with unrelated worker deaths
                return None
            raise ClusterError(
                f"{label} repeatedly crashed workers (last {error.last_worker.address}), most likely for lack of "
                "memory; see the workers' logs"
            ) from None
        except concurrent.futures.CancelledError, OSError:
            self._refresh_workers()  # raises a more specific error if the scheduler was lost
            raise

    def _submit_jobs(self, jobs: Sequence[Job], targets: Sequence[str | None]) -> list[Future]:
        """Submit one Dask task per job. A target is only a preference, and is not applied to jobs with a source."""
        client, tasks = self._connection.client, [self._build_task(job) for job in jobs]
        futures: list[Future] = []
        if jobs and jobs[0].source is not None:
            calls = [
                dask.delayed(task, name=f"ensembles_read-{uuid.uuid4().hex}", pure=False)(job.source)
                for task, job in zip(tasks, jobs, strict=True)
            ]
            futures = client.compute(calls, optimize_graph=False)
        else:
            for task, job, target in zip(tasks, jobs, targets, strict=True):
                key = f"{SHARD_TASK_PREFIX if target else JOB_TASK_PREFIX}-{uuid.uuid4().hex}"
                worker = target or self._find_preferred_worker(job)
                futures.append(client.submit(task, key=key, workers=worker, allow_other_workers=worker is not None))
        return futures

    def _build_task(self, job: Job) -> RemoteTask:
        shard_locations = {
            name: {i: self._shard_sets[name].owners[i] for i in indices} for name, indices in job.dependencies.items()
        }
        return RemoteTask(self._connection.fit_id, job.function, shard_locations)


async def _await_result(future: Future) -> TaskResult:
    """Await `future`, shielded from cancellation.

    A client's concurrent gathers share one request; cancelling it would fail the others and all later ones.
    """
    task: asyncio.Future[TaskResult] = asyncio.ensure_future(future.result())
    task.add_done_callback(lambda done: done.cancelled() or done.exception())  # asyncio logs an unretrieved exception
    await asyncio.wait([task])  # unlike asyncio.shield, does not log an exception raised after cancellation
    return task.result()


def _group_by_worker(owners: Mapping[int, str]) -> Assignment:
    """Return each worker's address and shard indices, both sorted."""
    indices_by_worker = defaultdict(list)
    for index, address in sorted(owners.items()):
        indices_by_worker[address].append(index)
    return sorted(indices_by_worker.items())
