"""Inference of the task, classification or regression, from the values of the target."""

from functools import partial

import numpy as np
import pyarrow as pa

from dask_ensembles.dataset.dataset import DataInput, open_dataset
from dask_ensembles.dataset.partitions import Partition
from dask_ensembles.dataset.targets import read_non_null_values, read_numbers
from dask_ensembles.io.arrow_types import NUMBER, get_logical_type
from dask_ensembles.progress import Progress
from dask_ensembles.runtime.base import TaskContext
from dask_ensembles.runtime.selection import open_runtime

CLASSIFICATION, REGRESSION = "classification", "regression"
MAX_INTEGER_CLASSES = 20  # a target with more distinct integers is a regression target


def infer_task(data_input: DataInput, progress: Progress) -> tuple[str, str]:
    """Return the task, and a description of the target values that determined it."""
    with open_runtime(progress, data_input.in_memory_size) as runtime:
        data = open_dataset(runtime, data_input, lambda metadata: [], progress)
        data.require_rows()
        assert data.target is not None
        jobs = [p.build_job(partial(_inspect_target, data.target, p), "reading the target of") for p in data.partitions]
        distinct: set[float] = set()
        for _, result in runtime.run_jobs(jobs):
            if isinstance(result, tuple):
                return result
            distinct |= result
            if len(distinct) > MAX_INTEGER_CLASSES:
                return REGRESSION, f"more than {MAX_INTEGER_CLASSES} distinct integers"
        return CLASSIFICATION, f"{len(distinct)} distinct value{'s' * (len(distinct) > 1)}"


def _inspect_target(target: str, partition: Partition, context: TaskContext) -> tuple[str, str] | set[float]:
    """Return the result of `infer_task` if this partition determines it, otherwise its distinct integers."""
    distinct: set[float] = set()
    for batch in partition.read_batches(context, [target]):
        array = read_non_null_values(batch, target, "target")
        if (logical_type := get_logical_type(array.type)) != NUMBER or pa.types.is_dictionary(array.type):
            return CLASSIFICATION, "categories" if logical_type == NUMBER else str(logical_type)
        numbers = read_numbers(batch, target, "target")
        if (numbers != np.floor(numbers)).any():
            return REGRESSION, "non-integer numbers"
        distinct.update(np.unique(numbers)[: MAX_INTEGER_CLASSES + 1].tolist())
        if len(distinct) > MAX_INTEGER_CLASSES:
            break
    return distinct
