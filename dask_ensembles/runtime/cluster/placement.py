"""Assigns shards to workers. `owners` maps a shard index to the address of the worker that has the shard."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

MAX_LOAD_RATIO = 0.95  # a move must leave its target below this fraction of the highest load


@dataclass(frozen=True)
class WorkerInfo:
    """A worker's resources, as the scheduler reports them."""

    n_threads: int
    memory_limit: int
    paused: bool = False


def plan_moves(
    sizes: Sequence[int],
    owners: Mapping[int, str],
    workers: Mapping[str, WorkerInfo],
    preferred_workers: Mapping[int, str],
) -> dict[int, str]:
    """Return the target worker of each shard that has no owner, or that should move to balance the rows per thread.

    A shard without an owner starts on its entry in `preferred_workers`, which has its dependencies.
    """
    candidates = [address for address, worker in workers.items() if not worker.paused] or list(workers)
    shards: dict[str, list[int]] = {address: [] for address in workers}
    row_counts = dict.fromkeys(workers, 0)

    def assign_shard(index: int, address: str) -> None:
        shards[address].append(index)
        row_counts[address] += sizes[index]

    def get_load(address: str, extra_rows: int = 0) -> float:
        return (row_counts[address] + extra_rows) / workers[address].n_threads

    initial = {index: address for index, address in preferred_workers.items() if address in candidates} | dict(owners)
    for index, address in initial.items():
        assign_shard(index, address)
    for index in sorted(set(range(len(sizes))) - set(initial), key=lambda i: (-sizes[i], i)):
        assign_shard(index, min(candidates, key=lambda address: get_load(address, sizes[index])))

    while True:
        source = max(shards, key=get_load)
        target = min(candidates, key=lambda address: get_load(address, 1))
        movable = [i for i in shards[source] if get_load(target, sizes[i]) < MAX_LOAD_RATIO * get_load(source)]
        if not movable:
            return {i: address for address, indices in shards.items() for i in indices if owners.get(i) != address}
        index = min(movable, key=lambda i: max(get_load(target, sizes[i]), get_load(source, -sizes[i])))
        shards[source].remove(index)
        row_counts[source] -= sizes[index]
        assign_shard(index, target)


def plan_colocation(
    n_shards: int, owners: Mapping[int, str], workers: Mapping[str, WorkerInfo], salt: str
) -> dict[int, str]:
    """Return the moves that put all shards on one worker. `salt` spreads different fits over equivalent workers."""
    shard_counts = Counter(owners.values())

    def get_priority(address: str) -> tuple[int, ...]:
        return shard_counts[address], not workers[address].paused, workers[address].n_threads, hash(salt + address)

    target = max(workers, key=get_priority)
    return {index: target for index in range(n_shards) if owners.get(index) != target}
