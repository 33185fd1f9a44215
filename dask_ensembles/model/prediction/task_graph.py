"""Build the tasks of lazy predictions, so that each worker receives the model once and outputs stay bounded."""

import dataclasses
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, List, Task, TaskRef
from dask.typing import Key
from dask.utils import format_bytes

from dask_ensembles.dataset.partitions import Batch, Partition
from dask_ensembles.errors import DataChangedError, InputError
from dask_ensembles.model.encoding import Encoder
from dask_ensembles.model.ensemble import Ensemble
from dask_ensembles.model.prediction.output import OutputFormatter
from dask_ensembles.model.prediction.predictor import Predictor
from dask_ensembles.runtime.broadcast import build_value_layer, find_local_worker
from dask_ensembles.runtime.spill import get_worker_memory_limit

if TYPE_CHECKING:
    from dask.array import Array

MAX_MEMORY_FRACTION = 0.5  # of a worker's memory limit, for the predictions of one partition


class GraphLiteral[T]:
    """A wrapper that keeps Dask from traversing or hashing a value."""

    def __init__(self, value: T) -> None:
        self.value, self._token = value, uuid.uuid4().hex

    def __sizeof__(self) -> int:
        return getattr(self.value, "n_bytes", 0)

    def __dask_tokenize__(self) -> str:
        return self._token


type TaskFunction = GraphLiteral[Callable[..., object]]


class TaskModel(NamedTuple):
    """The model as a prediction task receives it."""

    predictor: Predictor
    formatter: OutputFormatter

    def predict_partition(
        self, partition: Partition, extra_columns: Collection[str] = ()
    ) -> Iterator[tuple[Batch, np.ndarray]]:
        """Yield each batch and its raw predictions, whose size is bounded however wide the output is."""
        return self.predictor.predict_partition(self.predictor.limit_batch_rows(partition), None, extra_columns)


@dataclass(frozen=True)
class ModelGraph:
    """A key for the model's metadata and one for each chunk of trees, so that each goes to a worker once."""

    layer: dict[Key, Task | DataNode]

    @classmethod
    def build_from_ensemble(cls, ensemble: Ensemble, encoder: Encoder, formatter: OutputFormatter) -> ModelGraph:
        """Return the graph of `ensemble`, under unique keys."""
        token, predictor = uuid.uuid4().hex, Predictor(ensemble.aggregator, ensemble.n_trees, encoder, chunks=())
        metadata = DataNode(f"schema-{token}", GraphLiteral(TaskModel(predictor, formatter)))
        return cls({metadata.key: metadata, **build_value_layer(ensemble.chunks, f"trees-{token}")})

    def build_task(self, key: Key, function: TaskFunction, *arguments: object, is_queued: bool) -> Task:
        """Return the task `function.value(model, *arguments)`, where `model` is a `TaskModel`.

        If `is_queued`, the scheduler ignores the inputs' locations and runs the task only once a worker has a free
        slot, so that results larger than their inputs do not accumulate before their consumers run.
        """
        model_values = List(*map(TaskRef, self.layer))
        return Task(key, _call_with_model, function, model_values, *arguments, _data_producer=is_queued)


def _call_with_model(function: TaskFunction, model_values: list[Any], *arguments: object) -> object:
    metadata, *chunks = model_values
    predictor, formatter = metadata.value
    return function.value(TaskModel(dataclasses.replace(predictor, chunks=chunks), formatter), *arguments)


def concatenate_delayed_rows(chunks: Sequence[Delayed], row_counts: Sequence[float], meta: np.ndarray) -> Array:
    """Concatenate delayed arrays along the rows. Unlike `dask.array.concatenate`, this keeps empty chunks."""
    from dask.array import Array

    name, trailing_index = f"predictions-{uuid.uuid4().hex}", (0,) * (meta.ndim - 1)
    layer: dict[Key, Key] = {(name, index, *trailing_index): chunk.key for index, chunk in enumerate(chunks)}
    graph = HighLevelGraph.from_collections(name, layer, dependencies=chunks)
    return Array(graph, name, (tuple(row_counts), *((size,) for size in meta.shape[1:])), meta=meta)


class FrameBuilder:
    """One partition's frame of predictions, built from batches without a second copy of a wide output.

    Float columns are written to one preallocated block. Label columns, which precede them, are concatenated.
    """

    def __init__(self, formatter: OutputFormatter, n_rows: int) -> None:
        columns = formatter.format_columns(formatter.aggregator.make_baseline_predictions(0))
        _check_output_size(n_rows, len(columns))
        self._formatter, self._n_filled = formatter, 0
        self._float_names = [name for name, column in columns.items() if column.dtype == np.float64]
        self._floats = np.empty((len(self._float_names), n_rows))
        self._label_names = [name for name, column in columns.items() if column.dtype != np.float64]
        self._labels = [pd.DataFrame({name: columns[name] for name in self._label_names})]

    def append_batch(self, raw_predictions: np.ndarray) -> None:
        """Format and store the output of the next rows."""
        columns, start = self._formatter.format_columns(raw_predictions), self._n_filled
        self._n_filled += raw_predictions.shape[1]
        for destination, name in zip(self._floats[:, start : self._n_filled], self._float_names, strict=True):
            destination[:] = columns[name]
        self._labels.append(pd.DataFrame({name: columns[name] for name in self._label_names}))

    def build_frame(self, kept: pd.DataFrame) -> pd.DataFrame | pd.Series:
        """Return what `OutputFormatter.format_frame` returns for all the appended rows."""
        if self._n_filled != len(kept):
            raise DataChangedError(f"expected {len(kept):,} rows in a partition, but read {self._n_filled:,}")
        labels = [pd.concat(self._labels).set_axis(kept.index)] if self._label_names else []
        floats = pd.DataFrame(self._floats.T, kept.index, self._float_names, copy=False)
        return self._formatter.join_frames(kept, *labels, floats)


def _check_output_size(n_rows: int, n_columns: int) -> None:
    """Raise instead of exhausting the worker. Splitting a Dask frame's partition would break its co-alignment."""
    worker, output_bytes = find_local_worker(), 8 * n_rows * n_columns
    memory_limit = worker and get_worker_memory_limit(worker)
    if memory_limit and output_bytes > MAX_MEMORY_FRACTION * memory_limit:
        raise InputError(
            f"the predictions for one partition ({n_rows:,} rows x {n_columns:,} columns) take "
            f"{format_bytes(output_bytes)}, but the worker's memory limit is {format_bytes(memory_limit)}. Call "
            "repartition(npartitions=...) on the frame before predicting, or pass the path of its Parquet files"
        )
