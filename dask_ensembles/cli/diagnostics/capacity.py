"""The estimated size of a binned dataset, compared with the workers' memory and scratch space."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
from dask.utils import format_bytes
from distributed import Client

from dask_ensembles.cli.diagnostics.worker_info import (
    OK,
    PROBLEM,
    WARNING,
    CheckResult,
    WorkerResources,
    format_count,
    format_names,
    group_by_response,
    list_starting_workers,
    measure_resources,
    query_workers,
    report_failures,
)
from dask_ensembles.dataset.dataset import Dataset
from dask_ensembles.dataset.partitions import Partition
from dask_ensembles.dataset.targets import read_non_null_values
from dask_ensembles.errors import InputError
from dask_ensembles.io.arrow_types import TEXT, get_logical_type
from dask_ensembles.runtime.base import Runtime, TaskContext
from dask_ensembles.runtime.spill import INTERPRETER_BYTES
from dask_ensembles.training_data.training_set import DataRequirements

TARGET_AND_WEIGHT_BYTES = 16
_MAX_CLASS_COUNT = 2**15  # a class index is an int16
MIN_WORKER_BYTES = int(INTERPRETER_BYTES / 0.8)  # Dask pauses a worker at 80% of its limit
_MEMORY_FILESYSTEMS = {"tmpfs", "ramfs"}
_NETWORK_FILESYSTEMS = {"nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smbfs"}


@dataclass(frozen=True)
class MemoryEstimate:
    """The size of a dataset after binning, including the trainer's per-row state."""

    n_rows: int
    n_features: int
    n_bytes: int
    memory_fraction: float  # of a worker's memory budget that the blocks may use


def estimate_memory(runtime: Runtime, data: Dataset, requirements: DataRequirements) -> MemoryEstimate:
    """Estimate the size from the row count, the types in the first batch, and the number of classes."""
    first = data.partitions[0]
    [widths] = runtime.gather_results([first.build_job(partial(_estimate_widths, first, data.columns), "reading")])
    n_classes = _count_classes(runtime, data, data.target) if requirements.classify and data.target else 1
    row_bytes = -(-sum(widths) // 4) * 4 + TARGET_AND_WEIGHT_BYTES + requirements.state_bytes(n_classes)
    return MemoryEstimate(data.n_rows, len(widths), data.n_rows * row_bytes, requirements.memory_fraction)


def _estimate_widths(partition: Partition, columns: list[str], context: TaskContext) -> list[int]:
    """Return each feature's bytes per row: 2 if it may be categorical, as its cardinality needs a full scan."""
    batch = next(partition.read_batches(context, columns))
    types = [array.type for _, (_, _, array) in batch.flatten_columns(columns, {})]
    widths = [2 if pa.types.is_dictionary(dtype) or get_logical_type(dtype) == TEXT else 1 for dtype in types]
    return widths + [2 for name in columns if name not in batch.columns]


def _count_classes(runtime: Runtime, data: Dataset, target: str) -> int:
    jobs = [p.build_job(partial(_read_labels, p, target), "reading the target of") for p in data.partitions]
    return len(set().union(*runtime.gather_results(jobs)))


def _read_labels(partition: Partition, target: str, context: TaskContext) -> set[object]:
    labels: set[object] = set()
    for batch in partition.read_batches(context, [target]):
        labels.update(read_non_null_values(batch, target, "target").unique().to_pylist())
        if len(labels) > _MAX_CLASS_COUNT:
            raise InputError(
                f"the target {target!r} has more than {_MAX_CLASS_COUNT:,} distinct values, too many classes"
            )
    return labels


def check_workers(client: Client | None, estimate: MemoryEstimate) -> Iterator[CheckResult]:
    """Measure the workers' resources and compare them with `estimate`."""
    responses = query_workers(client, measure_resources)
    if starting := list_starting_workers(client):
        yield CheckResult(WARNING, f"skipped {format_names(starting)}, which has not finished starting; see its log")
    shape = f"{format_count(estimate.n_rows, 'row')} of {format_count(estimate.n_features, 'feature')}"
    yield CheckResult(OK, f"the data has {shape}, for which the workers keep about {format_bytes(estimate.n_bytes)}")
    yield from report_failures(responses, "cannot write scratch files")
    yield from check_capacity({name: r for name, r in responses.items() if isinstance(r, WorkerResources)}, estimate)


def check_capacity(workers: Mapping[str, WorkerResources], estimate: MemoryEstimate) -> list[CheckResult]:
    """Return the memory and scratch problems; without any, end with a summary of what is spilled."""
    threads = sum(worker.threads for worker in workers.values())
    # Rows are divided in proportion to threads, and each worker spills what exceeds its memory budget.
    spilled = {
        name: max(0, estimate.n_bytes * worker.threads // threads - int(worker.budget * estimate.memory_fraction))
        for name, worker in workers.items()
    }
    results = [*_check_memory(workers), *_check_scratch(workers, spilled)]
    if any(result.status == PROBLEM for result in results):
        return results
    on_disk, limits = sum(spilled.values()), format_bytes(sum(worker.memory_limit for worker in workers.values()))
    storage = f"{format_bytes(on_disk)} of it will be streamed from scratch" if on_disk else "all of it stays in memory"
    return [*results, CheckResult(OK, f"on {format_count(len(workers), 'worker')} with {limits} in all, {storage}")]


def _check_memory(workers: Mapping[str, WorkerResources]) -> Iterator[CheckResult]:
    for limit, names in group_by_response({name: worker.memory_limit for name, worker in workers.items()}).items():
        if limit < MIN_WORKER_BYTES:
            minimum = format_bytes(MIN_WORKER_BYTES)
            yield CheckResult(
                PROBLEM, f"the memory limit of {names} is {format_bytes(limit)}; a worker needs {minimum}"
            )
    limits_by_host: dict[tuple[str, int], int] = defaultdict(int)
    for worker in workers.values():
        limits_by_host[worker.host, worker.host_memory] += worker.memory_limit
    for (host, memory), limits in limits_by_host.items():
        if limits > memory:
            yield CheckResult(
                WARNING,
                f"the memory limits on {host} add up to {format_bytes(limits)}, but it has {format_bytes(memory)}",
            )


def _check_scratch(workers: Mapping[str, WorkerResources], spilled: Mapping[str, int]) -> Iterator[CheckResult]:
    workers_by_device = defaultdict(list)
    for name, worker in workers.items():
        if spilled[name]:
            workers_by_device[worker.host, worker.scratch_device].append(name)
    for names in workers_by_device.values():
        worker, needed = workers[names[0]], sum(spilled[name] for name in names)
        requirement = f"the fit needs {format_bytes(needed)} of scratch for {format_names(names)}, and {worker.scratch}"
        remedy = "Add workers or memory, or set ensembles.scratch-directory to a local disk with enough free space"
        if needed > worker.scratch_free:
            yield CheckResult(PROBLEM, f"{requirement} has {format_bytes(worker.scratch_free)} free. {remedy}")
        elif worker.scratch_filesystem in _MEMORY_FILESYSTEMS:
            yield CheckResult(PROBLEM, f"{requirement} is itself in memory ({worker.scratch_filesystem}). {remedy}")
        elif worker.scratch_filesystem in _NETWORK_FILESYSTEMS:
            yield CheckResult(
                WARNING, f"{requirement} is on the network ({worker.scratch_filesystem}), which is slow. {remedy}"
            )
