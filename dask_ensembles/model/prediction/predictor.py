"""The steps that every prediction shares: encode a batch, add up the chunks of trees, and transform the sums.

Raw predictions are float64 sums of leaf values before the link function, of shape (n_outputs, n_rows).
"""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from dask_ensembles.dataset.dataset import DataInput, Dataset, open_dataset
from dask_ensembles.dataset.partitions import PARTITION_ELEMENTS, Batch, Partition
from dask_ensembles.dataset.targets import OFFSETS
from dask_ensembles.io.dask_collections import is_dask_frame
from dask_ensembles.model.encoding import EncodedRows, Encoder, resolve_offsets
from dask_ensembles.model.ensemble import Aggregator, Chunk, Ensemble
from dask_ensembles.progress import Progress
from dask_ensembles.runtime.base import Runtime, TaskContext
from dask_ensembles.runtime.broadcast import Broadcast, GraphValue

TREES_MEMORY_FRACTION = 0.5  # of a worker's budget, for its copy of the trees
BATCH_PREDICTION_BYTES = 2**23  # of raw predictions; transforming them takes several temporary copies


@dataclass(frozen=True)
class Predictor:
    """A fitted model whose chunks are in memory, in a Dask graph, or broadcast to the workers of a runtime.

    Chunks are loaded and added one at a time, so a model may exceed a worker's memory. Broadcast chunks require the
    `context` of a job that lists `dependencies`.
    """

    aggregator: Aggregator
    n_trees: int
    encoder: Encoder
    chunks: Sequence[Chunk | GraphValue[Chunk]] | Broadcast[Chunk]

    @classmethod
    def build_from_ensemble(cls, ensemble: Ensemble, encoder: Encoder | None = None) -> Self:
        """Return a predictor of in-memory chunks. The default `encoder` reads the columns by their training names."""
        aggregator = ensemble.aggregator
        encoder = encoder or aggregator.build_encoder(aggregator.schema.columns, {})
        return cls(aggregator, ensemble.n_trees, encoder, ensemble.chunks)

    @classmethod
    def broadcast_ensemble(cls, runtime: Runtime, ensemble: Ensemble, encoder: Encoder | None = None) -> Self:
        """Return a predictor for the jobs of `runtime`. Each worker receives the chunks once."""
        chunks = Broadcast.scatter_values(runtime, ensemble.chunks, "trees", TREES_MEMORY_FRACTION)
        return dataclasses.replace(cls.build_from_ensemble(ensemble, encoder), chunks=chunks)

    @property
    def dependencies(self) -> dict[str, Sequence[int]]:
        """The shards that a job must depend on to use this predictor."""
        return self.chunks.dependencies if isinstance(self.chunks, Broadcast) else {}

    def release_chunks(self, runtime: Runtime) -> None:
        """Free the workers' copies of broadcast chunks."""
        if isinstance(self.chunks, Broadcast):
            runtime.release_shards(self.chunks.shard_set)

    def iter_chunks(self, context: TaskContext | None = None) -> Iterable[Chunk]:
        """Load the chunks one at a time, in order."""
        if isinstance(self.chunks, Broadcast):
            assert context is not None
            return self.chunks.load_values(context)
        return (chunk.load_value() if isinstance(chunk, GraphValue) else chunk for chunk in self.chunks)

    def predict_rows(self, rows: EncodedRows, context: TaskContext | None = None) -> np.ndarray:
        """Return the raw predictions of rows that are already encoded."""
        return self.aggregator.predict_raw(self.iter_chunks(context), rows)

    def predict_batch(self, batch: Batch, context: TaskContext | None = None) -> np.ndarray:
        """Encode `batch` and return its raw predictions."""
        return self.predict_rows(self.encoder(batch), context)

    def predict_partition(
        self, partition: Partition, context: TaskContext | None = None, extra_columns: Collection[str] = ()
    ) -> Iterator[tuple[Batch, np.ndarray]]:
        """Yield each batch, which also has `extra_columns`, and its raw predictions. Then warn of unseen categories."""
        if partition.n_rows:
            for batch in self.encoder.read_monitored_batches(partition, context, extra_columns):
                yield batch, self.predict_batch(batch, context)

    def transform_predictions(self, raw_predictions: np.ndarray) -> np.ndarray:
        """Return probabilities of shape (n_rows, n_classes), or values of shape (n_rows,)."""
        return self.aggregator.transform_predictions(raw_predictions, self.n_trees)

    def limit_batch_rows(self, partition: Partition) -> Partition:
        """Return `partition` with batches whose raw predictions take about `BATCH_PREDICTION_BYTES` at most."""
        row_bytes = self.aggregator.make_baseline_predictions(1).nbytes
        return dataclasses.replace(partition, max_batch_rows=max(BATCH_PREDICTION_BYTES // row_bytes, 64))


def open_prediction_dataset(
    aggregator: Aggregator,
    runtime: Runtime,
    data: DataInput,
    progress: Progress,
    partition_elements: int = PARTITION_ELEMENTS,
) -> Dataset:
    """Open `data` for a fitted model, with the model's columns and the offsets that it was fitted with."""
    others = {role: column for role, column in data.auxiliary_columns.items() if role not in OFFSETS}
    offset_names = {name for name in aggregator.offsets.values() if name}
    offsets = resolve_offsets(aggregator.offsets, data.auxiliary_columns, offset_names)
    data = dataclasses.replace(data, auxiliary_columns=others | offsets)
    if is_dask_frame(data.table) and data.table.ndim == 2:
        from dask_ensembles.model.prediction.object_columns import restore_for_evaluation  # imports dask.dataframe

        has_text_labels = aggregator.classes is not None and isinstance(aggregator.classes[0], str)
        text_target = data.y if has_text_labels and isinstance(data.y, str) else None
        data.table = restore_for_evaluation(data.table, aggregator.schema, text_target)
    dataset = open_dataset(runtime, data, aggregator.schema.match_columns, progress, partition_elements)
    dataset.read_keys_as_text(aggregator.schema.text_columns, aggregator.classes)
    dataset.warn_missing_columns(progress)
    return dataset
