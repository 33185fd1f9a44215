"""Open a dataset for a fitted model, to sum results over its partitions and to sample its rows."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from operator import itemgetter

import numpy as np
import pyarrow as pa

from dask_ensembles.dataset.dataset import DataInput, Dataset, open_dataset
from dask_ensembles.dataset.groups import align_partitions_to_groups
from dask_ensembles.dataset.partitions import Partition
from dask_ensembles.dataset.targets import TargetReader
from dask_ensembles.errors import InputError
from dask_ensembles.io.arrow_types import (
    NUMBER,
    TIMESTAMP,
    convert_to_numbers,
    decode_array,
    get_logical_type,
    is_all_missing,
)
from dask_ensembles.io.fragments import MAX_BATCH_ROWS
from dask_ensembles.model.ensemble import Ensemble
from dask_ensembles.model.prediction.predictor import Predictor, open_prediction_dataset
from dask_ensembles.numerics.keyed_random import RandomStream, draw_fractions, make_key
from dask_ensembles.progress import Progress
from dask_ensembles.runtime.base import Job, Runtime, TaskContext
from dask_ensembles.runtime.reduction import sum_terms
from dask_ensembles.runtime.selection import open_runtime

MAX_SAMPLE_ELEMENTS, MIN_SAMPLE_ROWS = 2**20, 1_000
MAX_SAMPLE_BYTES = 2**25
PILOT_SAMPLE_ROWS = 256  # of a first sample that measures the size of text and list values


@dataclass(frozen=True)
class PredictionContext:
    """A model and a dataset on an open runtime. Jobs capture `predictor`, which does not contain the trees."""

    ensemble: Ensemble
    runtime: Runtime
    dataset: Dataset
    predictor: Predictor
    target_reader: TargetReader
    progress: Progress

    def sum_over_partitions[T](
        self,
        function: Callable[[Partition, TaskContext], T],
        phase_name: str,
        dependencies: Mapping[str, Sequence[int]] | None = None,
    ) -> T:
        """Run `function` on each partition, and add the results in the order in which they finish."""
        dependencies = {**self.predictor.dependencies, **(dependencies or {})}
        partitions = map(self.predictor.limit_batch_rows, self.dataset.partitions)
        jobs: list[Job[T]] = [
            partition.build_job(partial(function, partition), phase_name.lower(), dependencies)
            for partition in partitions
        ]
        return sum_terms(self.runtime.run_with_progress(jobs, self.progress, phase_name))

    def open_sample(self, sample: pa.Table) -> PredictionContext:
        """Return this context with `sample`, which has the dataset's required columns, as its dataset."""
        dataset = self.dataset
        data = DataInput(sample, dataset.target, dataset.weight, auxiliary_columns=dataset.auxiliary_columns)
        sampled = open_dataset(self.runtime, data, lambda metadata: dataset.columns, self.progress)
        return dataclasses.replace(self, dataset=sampled)


@contextmanager
def open_prediction_context(
    ensemble: Ensemble, data: DataInput, progress: Progress, single_pass: bool = False
) -> Iterator[PredictionContext]:
    """Open a runtime and `data`. For a `single_pass`, data in memory stays local: sending it would cost more."""
    aggregator, n_elements = ensemble.aggregator, data.in_memory_size
    with open_runtime(progress, 0 if single_pass and n_elements else n_elements) as runtime:
        dataset = open_prediction_dataset(aggregator, runtime, data, progress)
        dataset.require_rows()
        runtime.request_threads(len(dataset.partitions))
        dataset = align_partitions_to_groups(runtime, dataset)
        encoder = aggregator.build_encoder(dataset.columns, dataset.auxiliary_columns)
        predictor = Predictor.broadcast_ensemble(runtime, ensemble, encoder)
        target_reader = dataset.build_target_reader(aggregator.classes)
        yield PredictionContext(ensemble, runtime, dataset, predictor, target_reader, progress)


def take_sample(
    context: PredictionContext, columns: Sequence[str], max_rows: int = MAX_BATCH_ROWS, seed: int = 0
) -> pa.Table:
    """Return `columns` of all rows if they are few, else of one random row from each of equal row ranges.

    The sample depends on the row indices and `seed`, not on the partitioning.
    """
    dataset, schema = context.dataset, context.ensemble.aggregator.schema
    size = min(dataset.n_rows, max_rows, max(MAX_SAMPLE_ELEMENTS // len(dataset.columns), MIN_SAMPLE_ROWS))
    has_wide_values = schema.text_columns or len(schema.features) > len(schema.columns)
    if has_wide_values and size > PILOT_SAMPLE_ROWS:
        pilot_bytes = _read_sample(context, columns, PILOT_SAMPLE_ROWS, seed).nbytes
        size = min(size, max(MAX_SAMPLE_BYTES * PILOT_SAMPLE_ROWS // max(pilot_bytes, 1), PILOT_SAMPLE_ROWS))
    return _read_sample(context, columns, size, seed)


def _read_sample(context: PredictionContext, columns: Sequence[str], size: int, seed: int) -> pa.Table:
    key = make_key(seed, RandomStream.INSPECTION_SAMPLE)
    sample_partition = partial(_sample_partition, list(columns), context.dataset.n_rows, size, key)
    batches = [
        batch for _, batch in sorted(context.sum_over_partitions(sample_partition, "Sampling"), key=itemgetter(0))
    ]
    return pa.table({name: _concatenate_arrays(name, [batch[name] for batch in batches]) for name in columns})


def _sample_partition(
    columns: list[str], n_rows: int, size: int, key: np.uint64, partition: Partition, context: TaskContext
) -> list[tuple[int, dict[str, pa.Array]]]:
    """Return the first row index and the sampled columns of each batch, for a sample of `size` of all `n_rows`."""
    starts = np.arange(size + 1) * n_rows // size
    sampled = starts[:-1] + (draw_fractions(key, np.arange(size)) * np.diff(starts)).astype(np.int64)
    results = []
    for batch in partition.read_batches(context, columns):
        start, stop = sampled.searchsorted([batch.first_row, batch.first_row + batch.n_rows])
        if len(rows := sampled[start:stop] - batch.first_row):
            present = {name: _take_rows(batch.columns[name], rows) for name in columns if name in batch.columns}
            results.append((batch.first_row, dict.fromkeys(columns, pa.nulls(len(rows))) | present))
    return results


def _take_rows(array: pa.Array, rows: np.ndarray) -> pa.Array:
    return decode_array(array.take(rows)) if pa.types.is_dictionary(array.type) else decode_array(array).take(rows)


def _concatenate_arrays(name: str, arrays: list[pa.Array]) -> pa.Array:
    """Concatenate arrays of the column `name`, whose type may differ between files."""
    if len({array.type for array in arrays}) > 1:
        arrays = [pa.nulls(len(array)) if is_all_missing(array) else _promote_type(array) for array in arrays]
    try:
        table = pa.concat_tables([pa.table({name: array}) for array in arrays], promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(f"the files disagree on the type of {name!r}: {error}") from None
    return table[name].combine_chunks()


def _promote_type(array: pa.Array) -> pa.Array:
    """Cast timestamps to microseconds, and numbers other than integers to float64."""
    logical_type = get_logical_type(array.type)
    if logical_type == TIMESTAMP:
        return pa.array(convert_to_numbers(array), from_pandas=True).cast(pa.int64(), safe=False).cast("timestamp[us]")
    if logical_type == NUMBER and not pa.types.is_integer(array.type):
        return pa.array(convert_to_numbers(array).astype(np.float64))
    return array
