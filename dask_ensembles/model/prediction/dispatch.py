"""Select the prediction path for an input: NumPy for data in memory, a lazy result for paths and Dask collections."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np
import pandas as pd

from dask_ensembles.dataset.dataset import DataInput, collect_column_metadata
from dask_ensembles.dataset.partitions import LAZY_PARTITION_ELEMENTS
from dask_ensembles.dataset.targets import BASE_MARGIN, EXPOSURE, is_number
from dask_ensembles.errors import InputError
from dask_ensembles.features.schema import normalize_column_names
from dask_ensembles.io.dask_collections import is_dask_collection, is_dask_frame, wrap_if_in_memory
from dask_ensembles.io.location import is_paths
from dask_ensembles.io.memory import MemoryFragment
from dask_ensembles.model.encoding import MemoryTable
from dask_ensembles.model.ensemble import Ensemble
from dask_ensembles.model.prediction.in_memory import (
    build_input_encoder,
    find_column_labels,
    iter_staged_predictions,
    predict_in_memory,
    predict_small_matrix,
    select_passthrough_columns,
)
from dask_ensembles.model.prediction.output import LABELS_AND_PROBABILITIES, OutputFormatter
from dask_ensembles.model.prediction.predictor import Predictor, open_prediction_dataset
from dask_ensembles.progress import Progress
from dask_ensembles.runtime.selection import open_runtime
from dask_ensembles.type_aliases import ColumnLike, Filters, Predictions, StorageOptions, TableLike

type PassthroughSelector = str | Sequence[str] | None
type OffsetLike = ColumnLike | float | None


class VerboseEstimator(Protocol):
    """The estimator that predicts. Errors cite its class name."""

    @property
    def verbose(self) -> bool | int | str: ...


def predict_table(
    estimator: VerboseEstimator,
    ensemble: Ensemble,
    formatter: OutputFormatter,
    X: TableLike,
    *,
    keep: PassthroughSelector = None,
    filters: Filters = None,
    storage_options: StorageOptions = None,
    exposure: OffsetLike = None,
    base_margin: OffsetLike = None,
) -> Predictions:
    """Predict for `X` in any supported form, and return the output that `formatter` selects."""
    is_frame_output = formatter.output_type == LABELS_AND_PROBABILITIES
    has_options = not (keep is filters is storage_options is exposure is base_margin is None)
    if not (is_frame_output or has_options) and (raw_predictions := predict_small_matrix(ensemble, X)) is not None:
        return formatter.format_array(raw_predictions)

    aggregator, name = ensemble.aggregator, type(estimator).__name__
    kept = normalize_column_names([] if keep is None else keep)
    offsets = {EXPOSURE: exposure, BASE_MARGIN: base_margin}
    if not aggregator.schema.has_column_names and (isinstance(X, pd.DataFrame) or is_dask_frame(X)):
        target = getattr(estimator, "target_name_", None)
        X = _drop_target(X, None if target in kept else target, len(aggregator.schema.positions))
    table = wrap_if_in_memory(X)
    if not is_paths(table) and (filters or storage_options):
        raise InputError("filters and storage_options require X to be a path; filter a frame before predicting")
    if isinstance(table, MemoryFragment):
        encoder, auxiliary = build_input_encoder(aggregator, collect_column_metadata([table]), offsets, name)
        predictor, rows = Predictor.build_from_ensemble(ensemble, encoder), MemoryTable(table, auxiliary)
        if not (kept or is_frame_output):
            return np.concatenate(predict_in_memory(predictor, rows, formatter.format_array))
        passthrough = select_passthrough_columns(X, table, kept)
        return formatter.format_frame(passthrough, np.hstack(predict_in_memory(predictor, rows, np.asarray)))

    # These import dask.dataframe, which a scoring service does not need.
    from dask_ensembles.model.prediction.lazy import predict_collection, predict_files
    from dask_ensembles.model.prediction.object_columns import restore_for_prediction

    if is_dask_frame(table) and table.ndim == 2:
        table = restore_for_prediction(table, aggregator.schema)
    if is_dask_collection(table):
        return predict_collection(ensemble, formatter, table, kept, offsets, name)
    for role, offset in offsets.items():
        if not (offset is None or isinstance(offset, str) or is_number(offset)):
            raise InputError(f"if X is a path, {role} must be a column name or a number; got {type(offset).__name__}")
    progress, data = Progress(estimator.verbose), DataInput(table, None, None, filters, storage_options, kept, offsets)
    with open_runtime(progress) as runtime:
        dataset = open_prediction_dataset(aggregator, runtime, data, progress, LAZY_PARTITION_ELEMENTS)
    if filters and not dataset.n_rows:
        progress.emit_warning("No row passes the filters.")
    return predict_files(ensemble, formatter, dataset, kept)


def _drop_target(frame: pd.DataFrame, target: str | None, n_model_columns: int) -> pd.DataFrame:
    """Drop `target` from a pandas or Dask frame that is matched by position, if it has more columns than the model."""
    if target is None or frame.ndim != 2 or len(frame.columns) <= n_model_columns:
        return frame
    return frame.drop(columns=find_column_labels(frame, [target]))


def predict_stages(
    estimator_name: str, ensemble: Ensemble, output_type: str, X: TableLike, offsets: Mapping[str, OffsetLike]
) -> Iterator[np.ndarray]:
    """Validate and encode `X` now, and return an iterator of the output after each round."""
    if not isinstance(table := wrap_if_in_memory(X), MemoryFragment):
        raise InputError("staged predictions require X in memory; for a curve on large data, fit with an eval_set")
    aggregator = ensemble.aggregator
    encoder, auxiliary = build_input_encoder(aggregator, collect_column_metadata([table]), offsets, estimator_name)
    stages = iter_staged_predictions(ensemble, MemoryTable(table, auxiliary).encode_rows(encoder))
    return (OutputFormatter(aggregator, n_trees, output_type).format_array(raw) for raw, n_trees in stages)
