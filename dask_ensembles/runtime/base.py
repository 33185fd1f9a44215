"""The interface between a fit and the threads or the cluster that run it.

A *job* is an independent task. A *shard* is a job's output, persisted on the worker that ran the job; if it is lost,
the job runs again. A *shard set* is a named list of shards. A *training loop* repeatedly sums a *block task* over a
shard set whose shards are lists of row blocks. The runtime reads no attribute of a block except `n_rows`.
"""

import pickle
import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, cast

import cloudpickle

from dask_ensembles.errors import ClusterError
from dask_ensembles.numerics.buffers import release_pooled_memory
from dask_ensembles.progress import Progress
from dask_ensembles.runtime.spill import MemoryTracker, SpillAllocator


@dataclass(frozen=True)
class Job[T]:
    """A task that runs as `function(context)`, or as `function(context, value)` if it has a `source`."""

    function: Callable[..., T]
    label: str  # for error messages
    dependencies: dict[str, Sequence[int]] = field(default_factory=dict)  # shard indices, by shard set name
    size: int = 1  # relative cost, usually the row count, for load balancing and progress
    source: object = None  # a Delayed that computes `value`


# Its function takes a SpillAllocator after the context, and returns the shard and small metadata for the client.
type ShardJob[M] = Job[tuple[object, M]]


@dataclass(frozen=True)
class ShardSet:
    """The name and the storage policy of a list of shards."""

    name: str
    memory_fraction: float = 1.0  # of a worker's memory budget; the excess is spilled
    expected_bytes: int = 0  # over all workers
    is_small: bool = False  # one worker holds all the shards and runs the loop, because round trips would dominate


class BlockQueue[B](Protocol):
    """The blocks of one process. Each goes to exactly one thread; all threads must iterate in the same way."""

    def __iter__(self) -> Iterator[B]: ...

    def iter_groups(self, max_rows: int, /) -> Iterator[list[B]]:
        """Yield groups of blocks with up to about `max_rows` rows, or single blocks if any are spilled."""


class BlockTask[T](Protocol):
    """A function over blocks whose results can be summed with `+`, in any order and grouping."""

    def __call__(self, blocks: BlockQueue, allocator: SpillAllocator, /) -> T: ...

    def prefetch_arrays(self, block: Any, /) -> None:
        """Start reading the spilled arrays of `block` that the task will load."""


class ReduceBlocks(Protocol):
    """A function that runs a block task on all blocks of a shard set and returns the sum of its results."""

    def __call__[T](self, block_task: BlockTask[T], /) -> T: ...


type TrainingLoop[T] = Callable[[ReduceBlocks], Iterator[T]]


class ShardLostError(Exception):
    """A recoverable failure: the worker at `address` is unreachable or no longer has its shards."""

    def __init__(self, address: str, cause: str) -> None:
        super().__init__(address, cause)
        self.address, self.cause = address, cause


class Runtime(ABC):
    """The executor of one fit, on local threads or on a Dask cluster."""

    in_process: bool

    @abstractmethod
    def describe_location(self) -> str:
        """Return a phrase for the log that says where the fit runs."""

    @abstractmethod
    def count_threads(self) -> int:
        """Return the thread count over all workers."""

    @abstractmethod
    def get_budget_per_thread(self) -> int:
        """Return the minimum, over all workers, of the memory budget per thread, in bytes."""

    @abstractmethod
    def run_jobs[T](self, jobs: Sequence[Job[T]]) -> Iterator[tuple[int, T]]:
        """Yield each job's index and result, in completion order."""

    @abstractmethod
    def persist_shards[M](
        self, shard_set: ShardSet, jobs: Sequence[ShardJob[M]], on_done: Callable[[Job], None] = lambda job: None
    ) -> list[M]:
        """Create one shard per job and return their metadata. A recomputed shard must return equal metadata."""

    @abstractmethod
    def run_loop[T](self, shard_set: ShardSet, create_loop: Callable[[], TrainingLoop[T]]) -> Iterator[T]:
        """Run a training loop over `shard_set` and yield its items.

        `create_loop` is called again after a worker loss or a rebalance, and must resume after the last yielded item.
        """

    @abstractmethod
    def release_shards(self, shard_set: ShardSet) -> None:
        """Free the shards of `shard_set`. No later job may depend on them."""

    @abstractmethod
    def close(self) -> None:
        """Cancel the fit's work and free all of its shards."""

    def request_threads(self, n_threads: int) -> None:  # noqa: B027
        """Tell an adaptive cluster that the fit could use `n_threads` threads."""

    @contextmanager
    def persist_temporarily[M](
        self, template: ShardSet, jobs: Sequence[ShardJob[M]]
    ) -> Iterator[tuple[ShardSet, list[M]]]:
        """Persist shards for a `with` block; yield a uniquely named copy of `template` and the shards' metadata."""
        shard_set = replace(template, name=f"{template.name}-{uuid.uuid4().hex}")
        try:
            yield shard_set, self.persist_shards(shard_set, jobs)
        finally:
            self.release_shards(shard_set)

    def run_with_progress[T](self, jobs: Sequence[Job[T]], progress: Progress, phase_name: str) -> Iterator[T]:
        """Yield the jobs' results in completion order, reporting each job's `size` as processed rows."""
        with progress.track_phase(phase_name, sum(job.size for job in jobs), "rows") as phase:
            for index, result in self.run_jobs(jobs):
                yield result
                phase.advance_steps(jobs[index].size)

    def gather_results[T](self, jobs: Sequence[Job[T]]) -> list[T]:
        """Run the jobs and return their results in job order."""
        results = dict(self.run_jobs(jobs))
        return [results[index] for index in range(len(jobs))]


class ShardStore:
    """The shards, allocators and cached values of one fit on one worker."""

    def __init__(
        self, memory_tracker: MemoryTracker, memory_budget: int, scratch_directory: Path, n_threads: int
    ) -> None:
        self.memory_budget, self.n_threads, self.closed = memory_budget, n_threads, False
        self.shards: dict[tuple[str, int], Any] = {}  # by shard set name and index
        self._memory_tracker, self._scratch_directory = memory_tracker, scratch_directory
        self._allocators: dict[str, SpillAllocator] = {}
        self._cache: dict[Hashable, object] = {}
        self._cache_lock = threading.Lock()

    def create_allocator(self, memory_fraction: float, expected_bytes: int = 0) -> SpillAllocator:
        """Return an allocator that spills once the worker's resident bytes reach `memory_fraction` of the budget."""
        limit = self.memory_budget * memory_fraction
        return SpillAllocator(self._memory_tracker, limit, self._scratch_directory, expected_bytes)

    def get_allocator(self, shard_set: ShardSet) -> SpillAllocator:
        """Return the allocator that all the local shards of `shard_set` use."""
        allocator = self.create_allocator(shard_set.memory_fraction, shard_set.expected_bytes)
        return self._allocators.setdefault(shard_set.name, allocator)

    def get_or_create[T](self, key: Hashable, create_value: Callable[[], T]) -> T:
        """Return the value cached under `key` for all the fit's jobs on this worker, creating it on first use."""
        with self._cache_lock:
            if (value := self._cache.get(key)) is None:
                value = self._cache[key] = create_value()
            return cast(T, value)

    def drop_shards(self, name: str, indices: Iterable[int]) -> None:
        """Free shards, and any replicas that `get_or_create` cached under the same `(name, index)` keys."""
        for index in indices:
            self.shards.pop((name, index), None)
            self._cache.pop((name, index), None)
        if all(other_name != name for other_name, _ in list(self.shards)):
            self._allocators.pop(name, None)  # which deletes its scratch file

    def raise_if_closed(self) -> None:
        """Raise CancelledError if the fit has ended. Long jobs poll this, so that cancellation frees their threads."""
        if self.closed:
            raise CancelledError("the fit has ended")

    def close(self) -> None:
        self.closed = True
        for mapping in (self.shards, self._allocators, self._cache):
            mapping.clear()
        release_pooled_memory()


class TaskContext:
    """A running job's access to the local store and to the shards that it depends on."""

    def __init__(self, store: ShardStore) -> None:
        self.store = store

    def has_shard(self, name: str, index: int) -> bool:
        """Return whether the shard is on this worker."""
        return (name, index) in self.store.shards

    def apply_to_shard[S, T](self, name: str, index: int, function: Callable[[S], T]) -> T:
        """Return `function(shard)`, computed on the worker that owns the shard."""
        self.store.raise_if_closed()
        return function(self.store.shards[name, index])


def wrap_shard_jobs[M](shard_set: ShardSet, jobs: Sequence[ShardJob[M]]) -> list[Job[M]]:
    """Return jobs that store their shard on the worker and return only its metadata."""
    return [
        Job(_CreateShard(job.function, shard_set, index), job.label, job.dependencies, job.size, job.source)
        for index, job in enumerate(jobs)
    ]


@dataclass(frozen=True)
class _CreateShard[M]:
    function: Callable[..., tuple[object, M]]
    shard_set: ShardSet
    index: int

    def __call__(self, context: TaskContext, *source: object) -> M:
        shard, metadata = self.function(context, context.store.get_allocator(self.shard_set), *source)
        context.store.raise_if_closed()
        context.store.shards[self.shard_set.name, self.index] = shard
        return metadata


class LazyPickle[T]:
    """A wrapper that defers unpickling, so that a missing module fails the task.

    Dask unpickles a task on arrival, and shuts down the worker if that fails.
    """

    def __init__(self, value: T | None, pickled: bytes | None = None) -> None:
        self._value, self._pickled = value, pickled

    def __reduce__(self) -> tuple[type, tuple[None, bytes]]:
        return LazyPickle, (None, self._pickled or cloudpickle.dumps(self._value))

    def load_object(self) -> T:
        """Return the wrapped value, unpickling it on the first call."""
        if self._value is None and self._pickled is not None:
            try:
                self._value = pickle.loads(self._pickled)
            except (ImportError, AttributeError) as error:
                raise ClusterError(
                    f"cannot unpickle the task on a worker ({error}). "
                    "Install the module there, or send it with client.upload_file"
                ) from None
        return cast(T, self._value)
