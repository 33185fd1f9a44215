"""The runtime that uses the threads of the calling process."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from queue import SimpleQueue

import dask

from dask_ensembles.runtime.base import (
    Job,
    Runtime,
    ShardJob,
    ShardSet,
    ShardStore,
    TaskContext,
    TrainingLoop,
    wrap_shard_jobs,
)
from dask_ensembles.runtime.reduction import BlockReducer
from dask_ensembles.runtime.spill import MemoryTracker, compute_memory_budget, get_scratch_directory

_memory_tracker = MemoryTracker()  # shared by all in-process fits
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_memory_tracker.reset_lock)


class LocalRuntime(Runtime):
    """A runtime with `n_threads` threads, whose memory budget is derived from `memory_limit` bytes."""

    in_process = True

    def __init__(self, n_threads: int, memory_limit: int) -> None:
        self._store = ShardStore(
            _memory_tracker, compute_memory_budget(memory_limit), get_scratch_directory(), n_threads
        )
        self._context, self._n_threads = TaskContext(self._store), n_threads
        self._create_executors()

    def _create_executors(self) -> None:
        self._pid = os.getpid()
        self._job_executor = ThreadPoolExecutor(self._n_threads, "dask-ensembles")
        self._graph_executor = ThreadPoolExecutor(1, "dask-ensembles-graph")

    def describe_location(self) -> str:
        return f"in this process, on {self._n_threads} thread{'s' if self._n_threads > 1 else ''}"

    def count_threads(self) -> int:
        return self._n_threads

    def get_budget_per_thread(self) -> int:
        return self._store.memory_budget // self._n_threads

    def run_jobs[T](self, jobs: Sequence[Job[T]]) -> Iterator[tuple[int, T]]:
        if self._pid != os.getpid():  # a forked child inherits the executors without their threads
            self._create_executors()
        if any(job.source is not None for job in jobs):
            yield from self._run_as_graph(jobs)
        elif len(jobs) == 1:
            yield 0, jobs[0].function(self._context)
        else:
            yield from self._run_on_executor(jobs)

    def _run_as_graph[T](self, jobs: Sequence[Job[T]]) -> Iterator[tuple[int, T]]:
        """Run the jobs as one Dask graph, because their sources may share tasks."""
        results: SimpleQueue[tuple[int, T] | None] = SimpleQueue()

        def run_job(index: int, source_value: object) -> None:
            results.put((index, jobs[index].function(self._context, source_value)))

        tasks = [dask.delayed(partial(run_job, i), pure=False)(job.source) for i, job in enumerate(jobs)]
        # Dask's scheduler runs on another thread, so that this one can report progress.
        future = self._graph_executor.submit(
            dask.compute, *tasks, scheduler="threads", pool=self._job_executor, optimize_graph=False
        )
        future.add_done_callback(lambda _: results.put(None))
        yield from iter(results.get, None)
        future.result()

    def _run_on_executor[T](self, jobs: Sequence[Job[T]]) -> Iterator[tuple[int, T]]:
        """Run the jobs with at most two in flight per thread, which bounds the unconsumed results."""
        pending = enumerate(jobs)
        running: dict[Future[T], int] = {}
        while True:
            for index, job in itertools.islice(pending, 2 * self._n_threads - len(running)):
                running[self._job_executor.submit(job.function, self._context)] = index
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield running.pop(future), future.result()

    def persist_shards[M](
        self, shard_set: ShardSet, jobs: Sequence[ShardJob[M]], on_done: Callable[[Job], None] = lambda job: None
    ) -> list[M]:
        metadata = {}
        for index, result in self.run_jobs(wrap_shard_jobs(shard_set, jobs)):
            metadata[index] = result
            on_done(jobs[index])
        return [metadata[index] for index in range(len(jobs))]

    def run_loop[T](self, shard_set: ShardSet, create_loop: Callable[[], TrainingLoop[T]]) -> Iterator[T]:
        return create_loop()(BlockReducer(self._store, shard_set, self._list_indices(shard_set)))

    def release_shards(self, shard_set: ShardSet) -> None:
        self._store.drop_shards(shard_set.name, self._list_indices(shard_set))

    def _list_indices(self, shard_set: ShardSet) -> list[int]:
        return sorted(index for name, index in list(self._store.shards) if name == shard_set.name)

    def close(self) -> None:
        self._store.close()
        self._job_executor.shutdown(cancel_futures=True)
        self._graph_executor.shutdown()
        self._store.close()  # a job that was still running may have stored a value since
