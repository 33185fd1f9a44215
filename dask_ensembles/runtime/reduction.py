"""Sums a block task over the blocks of one process, on all of its threads."""

import contextlib
import functools
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from queue import SimpleQueue
from typing import Any

from dask_ensembles.runtime.base import BlockTask, ShardSet, ShardStore

PREFETCH_DISTANCE = 4  # in blocks


def sum_terms[T](terms: Iterable[T]) -> T:
    """Add one or more terms with `+`. Unlike `sum`, this needs no zero element."""
    return functools.reduce(operator.add, terms)


class KeyedSums(dict[Any, Any]):
    """A dictionary of accumulators that supports `+`, key by key. A missing key has the value 0."""

    def __missing__(self, key: object) -> int:
        return 0

    def __add__(self, other: KeyedSums) -> KeyedSums:
        return KeyedSums(self | other | {key: self[key] + other[key] for key in self.keys() & other.keys()})


class BlockReducer:
    """The `ReduceBlocks` function for the local shards of `shard_set` with the specified `indices`."""

    def __init__(self, store: ShardStore, shard_set: ShardSet, indices: Sequence[int]) -> None:
        self._blocks = [block for index in indices for block in store.shards[shard_set.name, index]]
        self._store, self._allocator, self._thread_pool = store, store.get_allocator(shard_set), ThreadPool()
        self._n_threads = min(store.n_threads, len(self._blocks))
        self._max_block_rows = max((block.n_rows for block in self._blocks), default=1)

    def __call__[T](self, block_task: BlockTask[T]) -> T:
        prefetch = block_task.prefetch_arrays if self._allocator.has_spilled else None
        queue = _SharedBlockQueue(self._blocks, self._max_block_rows, self._n_threads, self._store, prefetch)
        return sum_terms(self._thread_pool.run_in_parallel(lambda: block_task(queue, self._allocator), self._n_threads))


class _SharedBlockQueue[B]:
    """A `BlockQueue` whose threads claim groups from one iterator. `prefetch` is None if no array is spilled."""

    def __init__(
        self,
        blocks: list[B],
        max_block_rows: int,
        n_threads: int,
        store: ShardStore,
        prefetch: Callable[[B], None] | None,
    ) -> None:
        self._blocks, self._max_block_rows, self._n_threads = blocks, max_block_rows, n_threads
        self._store, self._prefetch = store, prefetch
        self._unclaimed_groups = iter(range(len(blocks)))

    def __iter__(self) -> Iterator[B]:
        return (block for [block] in self.iter_groups(1))

    def iter_groups(self, max_rows: int) -> Iterator[list[B]]:
        n_blocks, n_threads = len(self._blocks), self._n_threads
        max_group_size = 1 if self._prefetch else max(1, max_rows // self._max_block_rows)
        # A multiple of n_threads balances the load.
        n_groups = min(n_blocks, -(-n_blocks // (max_group_size * n_threads)) * n_threads)
        for group in self._unclaimed_groups:
            if group >= n_groups:
                return
            self._store.raise_if_closed()
            if self._prefetch:
                self._prefetch(self._blocks[(group + PREFETCH_DISTANCE) % n_blocks])
            yield self._blocks[group * n_blocks // n_groups : (group + 1) * n_blocks // n_groups]


class ThreadPool:
    """A fork-join pool without futures, whose overhead can exceed the time of one tree level.

    Its threads start on first use, and exit when the pool is garbage collected.
    """

    def __init__(self) -> None:
        self._requests: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._n_started = 0

    def run_in_parallel[T](self, function: Callable[[], T], n_threads: int) -> list[T]:
        """Call `function` on up to `n_threads` threads, this one included, and return the results.

        `function` must claim its work from shared state: a thread that wakes after this thread's call returns skips it.
        """
        if n_threads < 2:
            return [function()]
        while self._n_started < n_threads - 1:
            name = "dask-ensembles-pool"
            threading.Thread(target=_serve_requests, args=[self._requests], name=name, daemon=True).start()
            weakref.finalize(self, self._requests.put, None)
            self._n_started += 1
        n_pending = n_threads - 1
        permits = [None] * n_pending  # `pop` is atomic, so this is a non-blocking semaphore
        completed: SimpleQueue[T | _Failure] = SimpleQueue()
        for _ in range(n_pending):
            self._requests.put(functools.partial(_call_if_permitted, function, permits, completed))
        try:
            results = [function()]
        finally:
            with contextlib.suppress(IndexError):  # revoke the unclaimed permits
                while n_pending:
                    permits.pop()
                    n_pending -= 1
            outcomes = [completed.get() for _ in range(n_pending)]
        while outcomes:
            if isinstance(outcome := outcomes.pop(), _Failure):
                raise outcome.pop()  # an exception left in a variable would form a reference cycle with this frame
            results.append(outcome)
        return results


class _Failure(list[BaseException]):
    """A one-element container for the exception that a pool thread raised."""


def _serve_requests(requests: SimpleQueue[Callable[[], None] | None]) -> None:
    while request := requests.get():
        request()
        del request  # an idle thread must not keep the function's data alive


def _call_if_permitted[T](function: Callable[[], T], permits: list[None], completed: SimpleQueue[T | _Failure]) -> None:
    try:
        permits.pop()
    except IndexError:
        return
    try:
        completed.put(function())
    except BaseException as error:
        completed.put(_Failure([error]))
