"""Sends large read-only values to each worker once, and stores them within its memory budget.

`Broadcast` serves the jobs of a runtime. Lazy results outlive their runtime, so `GraphValue` and `build_delayed_task`
express values and shard jobs as ordinary Dask tasks.
"""

import pickle
import sys
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import cloudpickle
import dask
import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task
from dask.typing import Key

from dask_ensembles.runtime.base import Job, Runtime, ShardSet, ShardStore, TaskContext
from dask_ensembles.runtime.spill import (
    MemoryTracker,
    SpillableArray,
    SpillAllocator,
    compute_memory_budget,
    get_scratch_directory,
    get_worker_memory_limit,
)

if TYPE_CHECKING:
    from distributed import Worker


GRAPH_MEMORY_FRACTION = 0.25  # of a worker's budget, for all graphs together; the remainder is in scratch files
_graph_memory_tracker = MemoryTracker()


def _serialize_value(value: object) -> list[np.ndarray]:
    """Return the pickle stream followed by its out-of-band buffers, so that arrays are not copied."""
    buffers: list[pickle.PickleBuffer] = []
    stream = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    return [np.frombuffer(frame, np.uint8) for frame in (stream, *(buffer.raw() for buffer in buffers))]


def _deserialize_value(frames: Sequence[SpillableArray]) -> Any:
    # Kernels are compiled for aligned arrays, and a frame may be a slice of a network buffer.
    stream, *buffers = (np.require(frame.load_array(), requirements=["ALIGNED", "WRITEABLE"]) for frame in frames)
    return pickle.loads(stream.data, buffers=buffers)


def replicate_shard[T](context: TaskContext, name: str, index: int, copy_shard: Callable[[T], T]) -> T:
    """Return a shard. A remote one is fetched once per worker, and the result of `copy_shard` is cached."""
    if context.has_shard(name, index):
        shard: T = context.store.shards[name, index]
        return shard
    return context.store.get_or_create(
        (name, index), lambda: copy_shard(context.apply_to_shard(name, index, _return_value))
    )


@dataclass(frozen=True)
class Broadcast[T]:
    """Values for the jobs of a runtime. A job that loads them must include `dependencies` in its own."""

    shard_set: ShardSet
    n_shards: int
    local_values: Sequence[T] = ()  # an in-process runtime needs no copies

    @classmethod
    def scatter_values(cls, runtime: Runtime, values: Sequence[T], name: str, memory_fraction: float) -> Broadcast[T]:
        """Persist each value as one shard, within `memory_fraction` of each worker's budget."""
        shard_set = ShardSet(f"{name}-{uuid.uuid4().hex}", memory_fraction)
        if runtime.in_process:
            return cls(shard_set, 0, values)
        jobs = [Job(partial(_store_value, value), f"sending {name}") for value in values]
        runtime.persist_shards(shard_set, jobs)
        return cls(shard_set, len(values))

    @property
    def dependencies(self) -> dict[str, Sequence[int]]:
        return {self.shard_set.name: range(self.n_shards)} if self.n_shards else {}

    def load_values(self, context: TaskContext) -> Iterator[T]:
        """Yield the values one at a time, because a spilled value is mapped for as long as it is referenced."""

        def copy_frames(frames: list[SpillableArray]) -> list[SpillableArray]:
            return [context.store.get_allocator(self.shard_set).store_array(frame.load_array()) for frame in frames]

        yield from self.local_values
        for index in range(self.n_shards):
            context.store.raise_if_closed()
            yield _deserialize_value(replicate_shard(context, self.shard_set.name, index, copy_frames))


def _store_value(value: object, context: TaskContext, allocator: SpillAllocator) -> tuple[list[SpillableArray], None]:
    return [allocator.store_array(frame) for frame in _serialize_value(value)], None


class SizedValue(Protocol):
    """A value that reports its size in memory."""

    @property
    def n_bytes(self) -> int: ...


@dataclass(frozen=True, eq=False)
class GraphValue[T]:
    """A value in a task graph that moves to a scratch file when it is unpickled on a worker above its budget.

    Dask's spilling cannot bound it: a worker keeps each task's arguments, and loads all of a task's inputs at once.
    """

    key: tuple[str, int]
    n_bytes: int
    load_value: Callable[[], T]
    get_frames: Callable[[], list[np.ndarray]]

    def __sizeof__(self) -> int:
        return self.n_bytes  # also when spilled: Dask limits the size of a transfer by it

    def __dask_tokenize__(self) -> tuple[str, int]:
        return self.key

    def __reduce__(self) -> tuple[Callable[..., GraphValue[T]], tuple[object, ...]]:
        return _receive_value, (self.key, self.n_bytes, self.get_frames())


@dataclass
class _ReceivedFrames:
    """The frames of one layer in this process. They last as long as any of its values, so each is written once."""

    allocator: SpillAllocator | None
    frames: dict[int, list[SpillableArray]] = field(default_factory=dict)

    def store_frames(self, index: int, frames: list[np.ndarray]) -> None:
        if index not in self.frames:
            # The copy releases the message, which may contain other values.
            self.frames[index] = [
                self.allocator.store_array(frame.copy()) if self.allocator else SpillableArray(frame)
                for frame in frames
            ]

    def get_frames(self, index: int) -> list[np.ndarray]:
        return [frame.load_array() for frame in self.frames[index]]

    def load_value(self, index: int) -> Any:
        return _deserialize_value(self.frames[index])


_received_layers: weakref.WeakValueDictionary[str, _ReceivedFrames] = weakref.WeakValueDictionary()


def _receive_value[T](key: tuple[str, int], n_bytes: int, frames: list[np.ndarray]) -> GraphValue[T]:
    """Unpickle a `GraphValue`, storing its frames within the local worker's budget."""
    name, index = key
    received = _received_layers.setdefault(name, _ReceivedFrames(_create_worker_allocator()))
    received.store_frames(index, frames)
    return GraphValue(key, n_bytes, partial(received.load_value, index), partial(received.get_frames, index))


def find_local_worker() -> Worker | None:
    """Return a running worker of this process. Unlike `get_worker`, this also works outside of tasks."""
    if (module := sys.modules.get("distributed.worker")) is None:
        return None
    return next((worker for worker in module.Worker._instances if worker.status in module.WORKER_ANY_RUNNING), None)


def _create_worker_allocator() -> SpillAllocator | None:
    if (worker := find_local_worker()) is None:
        return None
    budget = compute_memory_budget(get_worker_memory_limit(worker))
    directory = get_scratch_directory(worker.local_directory)
    return SpillAllocator(_graph_memory_tracker, budget * GRAPH_MEMORY_FRACTION, directory)


def _return_value[T](value: T) -> T:
    return value


def build_value_layer(values: Sequence[SizedValue], name: str) -> dict[Key, Task]:
    """Return a task `(name, index)` for each value, whose result is a `GraphValue`. `name` must be unique."""
    layer: dict[Key, Task] = {}
    for index, value in enumerate(values):
        key = name, index
        wrapped = GraphValue(key, value.n_bytes, partial(_return_value, value), partial(_serialize_value, value))
        # The scheduler queues data producers, so that no message to a worker contains all the values.
        layer[key] = Task(key, _return_value, wrapped, _data_producer=True)
    return layer


def delay_values(values: Sequence[SizedValue], prefix: str) -> list[Delayed]:
    """Return a Delayed `GraphValue` for each value."""
    name = f"{prefix}-{uuid.uuid4().hex}"
    graph = HighLevelGraph({name: build_value_layer(values, name)}, {name: set()})
    return [Delayed((name, index), graph, layer=name) for index in range(len(values))]


def build_delayed_task(job: Job, jobs_by_shard_set: Mapping[str, Sequence[Job]]) -> Delayed:
    """Return a Delayed `(shard, metadata)` of a shard job. Its dependencies are built from `jobs_by_shard_set`."""
    shard_keys = [(name, index) for name, indices in job.dependencies.items() for index in indices]
    inputs = [build_delayed_task(jobs_by_shard_set[name][index], jobs_by_shard_set) for name, index in shard_keys]
    create_task: Callable[..., Delayed] = dask.delayed(
        partial(_run_shard_job, job.function, shard_keys), name="ensembles-shard", pure=False
    )
    return create_task(*inputs, *([] if job.source is None else [job.source]))


def _run_shard_job[T](function: Callable[..., T], shard_keys: Sequence[tuple[str, int]], *inputs: Any) -> T:
    """Run a job on a temporary store. `inputs` has a `(shard, metadata)` for each key, then the source's value."""
    store = ShardStore(MemoryTracker(), sys.maxsize, Path(), 1)
    store.shards.update({key: shard for key, (shard, _) in zip(shard_keys, inputs, strict=False)})
    return function(TaskContext(store), store.create_allocator(1), *inputs[len(shard_keys) :])
