"""Predict lazily for Dask collections and paths, in the order of the rows and with their index."""

import dataclasses
import math
import uuid
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
from dask.dataframe.dask_expr import new_collection
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import TaskRef
from dask.typing import Key

from dask_ensembles.dataset.dataset import Dataset, collect_column_metadata
from dask_ensembles.dataset.partitions import Partition, RowRange
from dask_ensembles.errors import InputError
from dask_ensembles.io.arrow_types import decode_array, get_logical_type
from dask_ensembles.io.dask_collections import describe_dask_columns, is_dask_frame
from dask_ensembles.io.fragments import split_range
from dask_ensembles.io.memory import wrap_table
from dask_ensembles.io.parquet import ParquetFragment
from dask_ensembles.model.encoding import Encoder, MemoryTable
from dask_ensembles.model.ensemble import Ensemble
from dask_ensembles.model.prediction.expressions import FilterBarrier, ModelExpression, PredictFiles, PredictFrame
from dask_ensembles.model.prediction.in_memory import build_input_encoder, find_column_labels
from dask_ensembles.model.prediction.output import LABELS_AND_PROBABILITIES, OutputFormatter, convert_to_pandas
from dask_ensembles.model.prediction.task_graph import FrameBuilder, GraphLiteral, ModelGraph, TaskFunction, TaskModel
from dask_ensembles.numerics.buffers import release_pooled_memory
from dask_ensembles.type_aliases import DaskCollection

PARTITION_OUTPUT_BYTES = 2**25  # of the predictions of one partition, unless the input fixes the partitioning


def predict_collection(
    ensemble: Ensemble,
    formatter: OutputFormatter,
    data: DaskCollection,
    keep: Sequence[str],
    offsets: Mapping[str, object],
    estimator_name: str,
) -> DaskCollection:
    """Return a Dask array for a Dask array, or a frame or Series that is co-aligned with a Dask frame."""
    metadata = collect_column_metadata([describe_dask_columns(data)])
    encoder, auxiliary = build_input_encoder(ensemble.aggregator, metadata, offsets, estimator_name)
    metadata.require_columns(map(str, keep), "the kept column")
    if isinstance(data, da.Array):
        if keep or formatter.output_type == LABELS_AND_PROBABILITIES:
            raise InputError("keep and predict_frame require X to be a frame or a path; got a Dask array")
        return _predict_array(ensemble, encoder, formatter, data, auxiliary)
    for name, offset in auxiliary.items():
        if not is_dask_frame(offset):
            raise InputError(
                f"if X is a Dask frame, {name} must be a column name, a Dask Series or a number; "
                f"got {type(offset).__name__}"
            )
    kept_labels, frame = find_column_labels(data, keep), data.assign(**auxiliary) if auxiliary else data
    required = {*encoder.columns, *map(str, kept_labels)}
    frame = frame[[label for label in frame.columns if str(label) in required]]
    model = ModelExpression(GraphLiteral(ModelGraph.build_from_ensemble(ensemble, encoder, formatter)))
    meta = formatter.format_frame(frame._meta[kept_labels], ensemble.aggregator.make_baseline_predictions(0))
    function = GraphLiteral(partial(_predict_frame_partition, kept_labels))
    result: DaskCollection = new_collection(
        PredictFrame(frame.expr, model, function, GraphLiteral(meta), FilterBarrier(model))
    )
    return result


def _predict_frame_partition(keep: list[Hashable], model: TaskModel, frame: pd.DataFrame) -> pd.DataFrame | pd.Series:
    release_pooled_memory()  # what Dask's Parquet reader left in Arrow's pool counts toward pausing the worker
    builder = FrameBuilder(model.formatter, len(frame))
    for _, raw_predictions in model.predict_partition(MemoryTable(wrap_table(frame), {}).slice_rows(0, len(frame))):
        builder.append_batch(raw_predictions)
    return builder.build_frame(frame[keep])


def _predict_array(
    ensemble: Ensemble, encoder: Encoder, formatter: OutputFormatter, data: da.Array, auxiliary: Mapping[str, object]
) -> da.Array:
    meta = formatter.format_array(ensemble.aggregator.make_baseline_predictions(0))
    output_width = math.prod(meta.shape[1:])
    data = _rechunk_for_output(data, meta.itemsize * output_width)
    inputs = [data, *(_rechunk_like(data, *item) for item in auxiliary.items())]
    graph, name = ModelGraph.build_from_ensemble(ensemble, encoder, formatter), f"predictions-{uuid.uuid4().hex}"
    function: TaskFunction = GraphLiteral(partial(_predict_array_chunk, list(auxiliary)))
    layer = dict(graph.layer)
    for index in range(data.numblocks[0]):
        key: Key = (name, index, *(0,) * (meta.ndim - 1))
        chunks = (TaskRef((array.name, index, *(0,) * (array.ndim - 1))) for array in inputs)
        layer[key] = graph.build_task(key, function, *chunks, is_queued=output_width > data.shape[1])
    chunk_sizes = (data.chunks[0], *((size,) for size in meta.shape[1:]))
    return da.Array(HighLevelGraph.from_collections(name, layer, inputs), name, chunk_sizes, meta=meta)


def _rechunk_for_output(data: da.Array, output_row_bytes: int) -> da.Array:
    """Return chunks that span all columns. Split those whose predictions are large, and much larger than the chunk."""
    if not np.isnan(data.shape[0]) and output_row_bytes > 2 * data.shape[1] * data.itemsize:
        max_rows = max(PARTITION_OUTPUT_BYTES // output_row_bytes, 1)
        row_counts = tuple(
            stop - start for count in data.chunks[0] for start, stop in split_range(0, count, max_rows) or [(0, 0)]
        )
        data = data.rechunk({0: row_counts})
    return data.rechunk({1: -1}) if data.numblocks[1] > 1 else data


def _rechunk_like(data: da.Array, name: str, values: object) -> da.Array:
    """Return the auxiliary column `values` with the row chunks of `data`."""
    column: da.Array = da.asarray(values)
    if column.shape[0] != data.shape[0] and not (np.isnan(data.shape[0]) and column.numblocks[0] == data.numblocks[0]):
        raise InputError(f"the data has {data.shape[0]} rows, but {name} has {column.shape[0]}")
    column = column if np.isnan(data.shape[0]) else column.rechunk({0: data.chunks[0]})
    return column.rechunk({1: -1}) if column.ndim == 2 and column.numblocks[1] > 1 else column


def _predict_array_chunk(
    auxiliary_names: Sequence[str], model: TaskModel, chunk: np.ndarray, *auxiliary: np.ndarray
) -> np.ndarray:
    table = MemoryTable(wrap_table(chunk), dict(zip(auxiliary_names, auxiliary, strict=True)))
    meta = model.formatter.format_array(model.predictor.aggregator.make_baseline_predictions(0))
    predictions = np.empty((table.fragment.n_rows, *meta.shape[1:]), meta.dtype)
    for batch, raw_predictions in model.predict_partition(table.slice_rows(0, len(predictions))):
        predictions[batch.first_row : batch.first_row + batch.n_rows] = model.formatter.format_array(raw_predictions)
    return predictions


def predict_files(
    ensemble: Ensemble, formatter: OutputFormatter, dataset: Dataset, keep: Sequence[str]
) -> DaskCollection:
    """Return a Dask frame or Series for Parquet files, indexed by their stored index or else by row number."""
    fragments = [fragment for fragment in dataset.fragments if isinstance(fragment, ParquetFragment)]
    passthrough = _PassthroughColumns.build_from_fragments(
        [file for file in fragments if file.n_rows] or fragments, keep
    )
    empty = ensemble.aggregator.make_baseline_predictions(0)
    meta = formatter.format_frame(passthrough.build_frame([], 0, 0), empty)
    result: DaskCollection
    if not dataset.partitions:
        result = dd.from_pandas(meta, npartitions=1)
        return result
    max_rows = max(PARTITION_OUTPUT_BYTES // (8 * len(formatter.format_columns(empty))), 1)
    partitions = [split for partition in dataset.partitions for split in _split_partition(partition, max_rows)]
    divisions = None if passthrough.index else (*(partition.first_row for partition in partitions), dataset.n_rows - 1)
    encoder = ensemble.aggregator.build_encoder(dataset.columns, dataset.auxiliary_columns)
    model = ModelExpression(GraphLiteral(ModelGraph.build_from_ensemble(ensemble, encoder, formatter)))
    function = GraphLiteral(partial(_predict_file_partition, passthrough))
    result = new_collection(PredictFiles(GraphLiteral(partitions), model, function, GraphLiteral(meta), divisions))
    return result


@dataclass(frozen=True)
class _PassthroughColumns:
    """The columns that are copied from the files to the output: `keep`, and any index that pandas stored."""

    schema: pa.Schema
    keep: Sequence[str]
    index: Mapping[str, Hashable]  # by column name, the name of its index level

    @classmethod
    def build_from_fragments(cls, files: Sequence[ParquetFragment], keep: Sequence[str]) -> _PassthroughColumns:
        """Unify the columns' types across `files`. The stored index is used only if all files have the same levels."""
        has_same_index = all(file.index_labels == files[0].index_labels for file in files)
        index = files[0].index_labels if has_same_index and any(file.has_custom_index for file in files) else {}
        names = dict.fromkeys([*keep, *index])
        schemas = {tuple((name, file.types[name]) for name in names if name in file.types) for file in files}
        try:
            unified = pa.unify_schemas([pa.schema(fields) for fields in schemas], promote_options="permissive")
        except pa.ArrowException as error:
            raise InputError(f"the files disagree on the type of a kept column or of the index: {error}") from None
        types = dict(zip(unified.names, unified.types, strict=True))
        return cls(pa.schema([(name, types[name]) for name in names]), keep, index)

    def build_frame(self, tables: Sequence[pa.Table], first_row: int, n_rows: int) -> pd.DataFrame:
        """Return the kept columns of one partition's `tables`, with the output's index."""
        table = pa.concat_tables([self.schema.empty_table(), *tables])
        frame = pd.DataFrame(index=pd.RangeIndex(n_rows)).join(convert_to_pandas(table.select(self.keep)))
        if not self.index:
            return frame.set_axis(pd.RangeIndex(first_row, first_row + n_rows))
        index = table.select(list(self.index)).to_pandas().set_index(list(self.index)).index
        return frame.set_axis(index.set_names(list(self.index.values())))


def _split_partition(partition: Partition, max_rows: int) -> Iterator[Partition]:
    if partition.n_rows <= max_rows:
        yield partition
        return
    for start, stop in split_range(0, partition.n_rows, max_rows):
        split = dataclasses.replace(partition, first_row=partition.first_row + start, n_rows=stop - start)
        if partition.filters:  # the positions of the filtered rows in the files are unknown
            yield dataclasses.replace(split, skipped=start)
        else:
            yield dataclasses.replace(split, row_ranges=list(_slice_row_ranges(partition.row_ranges, start, stop)))


def _slice_row_ranges(row_ranges: Sequence[RowRange], start: int, stop: int) -> Iterator[RowRange]:
    """Yield the rows from `start` to `stop` of the concatenation of `row_ranges`."""
    offset = 0
    for fragment, range_start, range_stop in row_ranges:
        first, last = max(start - offset, 0), min(stop - offset, range_stop - range_start)
        if first < last:
            yield RowRange(fragment, range_start + first, range_start + last)
        offset += range_stop - range_start


def _predict_file_partition(
    passthrough: _PassthroughColumns, model: TaskModel, partition: Partition
) -> pd.DataFrame | pd.Series:
    builder, tables, schema = FrameBuilder(model.formatter, partition.n_rows), [], passthrough.schema
    for batch, raw_predictions in model.predict_partition(partition, schema.names):
        builder.append_batch(raw_predictions)
        arrays = [batch.columns.get(name, pa.nulls(batch.n_rows)) for name in schema.names]
        decoded = [decode_array(array) if get_logical_type(array.type) else array for array in arrays]
        tables.append(pa.table(decoded, schema.names).cast(schema))
    return builder.build_frame(passthrough.build_frame(tables, partition.first_row, partition.n_rows))
