"""Predict for tables in memory, on this process's threads."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_ensembles.dataset.dataset import ColumnMetadata, collect_column_metadata
from dask_ensembles.dataset.targets import is_number
from dask_ensembles.features.bin_mapper import bin_small_matrix
from dask_ensembles.io.fragments import MAX_BATCH_ROWS, split_range
from dask_ensembles.io.memory import MemoryFragment
from dask_ensembles.model.encoding import EncodedRows, Encoder, MemoryTable, make_auxiliary_name, resolve_offsets
from dask_ensembles.model.ensemble import Aggregator, Ensemble
from dask_ensembles.model.prediction.output import convert_to_pandas
from dask_ensembles.model.prediction.predictor import Predictor
from dask_ensembles.settings import get_local_thread_count

MIN_TRAVERSALS_PER_THREAD = 200_000  # rows times trees
MAX_SMALL_MATRIX_ROWS = 256


def predict_small_matrix(ensemble: Ensemble, X: object) -> np.ndarray | None:
    """Return the raw predictions of a few rows of a float matrix, or None if `X` or the model needs the general path.

    For so few rows, building Arrow columns would take nearly all of the time.
    """
    if type(X) is not np.ndarray or X.ndim != 2 or X.dtype.kind != "f" or not 0 < len(X) <= MAX_SMALL_MATRIX_ROWS:
        return None
    aggregator, schema = ensemble.aggregator, ensemble.aggregator.schema
    if not aggregator.is_additive or aggregator.offsets or not schema.is_dense_numeric:
        return None
    if X.shape[1] != len(schema.columns):
        return None
    return aggregator.predict_raw(ensemble.chunks, EncodedRows(bin_small_matrix(schema, X)))


def build_input_encoder(
    aggregator: Aggregator, metadata: ColumnMetadata, offsets: Mapping[str, object], estimator_name: str
) -> tuple[Encoder, dict[str, object]]:
    """Return the encoder of a table, and the offsets passed as arrays, by the column names that the encoder reads."""
    resolved = resolve_offsets(aggregator.offsets, offsets, metadata.available_names)
    offset_names = [offset for offset in resolved.values() if isinstance(offset, str)]
    metadata.require_columns(offset_names, "the column")
    arrays: dict[str, object] = {}
    auxiliary_columns: dict[str, str | float] = {}
    for role, offset in resolved.items():
        if isinstance(offset, str) or is_number(offset):
            auxiliary_columns[role] = cast(str | float, offset)
        else:
            auxiliary_columns[role] = name = make_auxiliary_name(role)
            arrays[name] = offset
    features = dataclasses.replace(metadata, names=[name for name in metadata.names if name not in offset_names])
    columns = aggregator.schema.match_columns(features, estimator_name)
    return aggregator.build_encoder(columns, auxiliary_columns), arrays


def predict_in_memory(
    predictor: Predictor, table: MemoryTable, transform: Callable[[np.ndarray], np.ndarray]
) -> list[np.ndarray]:
    """Return `transform` of each batch's raw predictions, in order. Those of all rows could far exceed the output."""

    def predict_range(bounds: tuple[int, int]) -> list[np.ndarray]:
        batches = predictor.encoder.read_batches(table.slice_rows(*bounds))
        return [transform(predictor.predict_batch(batch)) for batch in batches]

    n_rows = table.fragment.n_rows
    n_threads = int(np.clip(n_rows * predictor.n_trees // MIN_TRAVERSALS_PER_THREAD, 1, get_local_thread_count()))
    if not n_rows:
        results = [transform(predictor.aggregator.make_baseline_predictions(0))]
    elif n_threads == 1:
        results = predict_range((0, n_rows))
    else:
        row_ranges = split_range(0, n_rows, min(MAX_BATCH_ROWS, -(-n_rows // n_threads)))
        with ThreadPoolExecutor(n_threads) as pool:
            results = [array for arrays in pool.map(predict_range, row_ranges) for array in arrays]
    predictor.encoder.bin_mapper.unseen_categories.emit_warning()
    return results


def iter_staged_predictions(ensemble: Ensemble, batches: Sequence[EncodedRows]) -> Iterator[tuple[np.ndarray, int]]:
    """Yield the raw predictions of all `batches` after each round, and the number of trees added so far."""
    aggregator, n_trees = ensemble.aggregator, 0
    raw_by_batch = [aggregator.initialize_predictions(rows) for rows in batches]
    for trees in ensemble.iter_rounds():
        for rows, raw_predictions in zip(batches, raw_by_batch, strict=True):
            aggregator.add_chunk(trees, n_trees, rows, raw_predictions)
        n_trees += trees.n_trees
        yield np.hstack([aggregator.make_baseline_predictions(0), *raw_by_batch]), n_trees


def find_column_labels(frame: pd.DataFrame, names: Sequence[str]) -> list[Hashable]:
    """Return the column labels, which need not be strings, of a pandas or Dask frame that `names` refer to."""
    return [label for name in names for label in frame.columns if str(label) == name]


def select_passthrough_columns(X: object, fragment: MemoryFragment, keep: Sequence[str]) -> pd.DataFrame:
    """Return the columns `keep` of `X`, which `fragment` wraps, as a pandas frame."""
    collect_column_metadata([fragment]).require_columns(keep, "the kept column")
    if isinstance(X, pd.DataFrame):
        return X[find_column_labels(X, keep)]
    batches = MemoryTable(fragment, {}).slice_rows(0, fragment.n_rows).read_batches(None, keep) if keep else ()
    if tables := [pa.table({name: batch.columns[name] for name in keep}) for batch in batches]:
        return convert_to_pandas(pa.concat_tables(tables))
    return pd.DataFrame(index=range(fragment.n_rows), columns=keep)
