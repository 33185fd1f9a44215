"""Partial dependence: the mean prediction when some columns are set to the same value in every row."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dask_ensembles.dataset.partitions import Partition
from dask_ensembles.errors import InputError
from dask_ensembles.features.schema import Feature, Schema
from dask_ensembles.inspection.context import PredictionContext, take_sample
from dask_ensembles.inspection.substitution import ColumnSubstitution
from dask_ensembles.io.arrow_types import (
    TEXT,
    canonicalize_categories,
    convert_to_numbers,
    convert_to_temporal,
    decode_array,
    get_logical_type,
)
from dask_ensembles.io.fragments import MAX_BATCH_ROWS
from dask_ensembles.metrics.accumulators import WeightedMean
from dask_ensembles.model.prediction.output import convert_to_pandas
from dask_ensembles.runtime.base import TaskContext
from dask_ensembles.runtime.reduction import KeyedSums

GRID_QUANTILE_RANGE = 0.05, 0.95


def compute_partial_dependence(
    context: PredictionContext, columns: Sequence[int], resolution: int, custom_grids: Mapping[int, Sequence[object]]
) -> pd.DataFrame:
    """Return the mean prediction on the product of the grids of `columns`, which are indices in the schema."""
    schema, classes = context.ensemble.aggregator.schema, context.ensemble.aggregator.classes
    names = [context.dataset.columns[column] for column in columns]
    titles = [schema.columns[column] for column in columns]
    sample = take_sample(context, names) if len(custom_grids) < len(columns) else None
    grids = [
        _build_grid(sample[name].combine_chunks(), schema, column, resolution)
        if sample is not None and column not in custom_grids
        else _convert_custom_grid(title, custom_grids[column])
        for column, name, title in zip(columns, names, titles, strict=True)
    ]
    sizes = [len(grid) for grid in grids]
    if (n_points := math.prod(sizes)) > MAX_BATCH_ROWS:
        raise InputError(
            f"the grid has {n_points:,} points, but the limit is {MAX_BATCH_ROWS:,}; "
            "reduce columns, grid_resolution or custom_values"
        )
    indices = np.indices(sizes).reshape(len(grids), -1)
    points = pa.table([grid.take(rows) for grid, rows in zip(grids, indices, strict=True)], names)
    average_partition = partial(_average_partition, ColumnSubstitution.build_from_context(context), columns, points)
    means = context.sum_over_partitions(average_partition, "Varying columns")
    outputs = ["prediction"] if classes is None else [f"proba_{label}" for label in classes.tolist()]
    values = [[means[point, output].value for output in range(len(outputs))] for point in range(n_points)]
    return pd.DataFrame(values, convert_to_pandas(points.rename_columns(titles)).set_index(titles).index, outputs)


def is_flat_column(schema: Schema, column: int) -> bool:
    """Return whether the column has one value per row, unlike a list or a struct."""
    return all(feature.name == schema.columns[column] for feature in schema.features if feature.column == column)


def find_categorical_feature(schema: Schema, column: int) -> Feature | None:
    """Return the column's first categorical feature, if it has one."""
    categorical = (feature for feature in schema.features if feature.categories is not None)
    return next((feature for feature in categorical if feature.column == column), None)


def _convert_custom_grid(name: str, values: Sequence[object]) -> pa.Array:
    try:
        array = pa.array(values, from_pandas=True)
    except (pa.ArrowException, TypeError) as error:
        raise InputError(f"custom_values[{name!r}] must be a list of one type: {error}") from None
    if isinstance(values, str) or not len(array):
        raise InputError(f"custom_values[{name!r}] must be a list that is not empty; got {values!r}")
    return decode_array(array)


def _build_grid(values: pa.Array, schema: Schema, column: int, resolution: int) -> pa.Array:
    """Return up to `resolution` of a column's sampled `values`, followed by a missing value if it has any."""
    if not is_flat_column(schema, column):
        raise InputError(f"{schema.columns[column]!r} has several values per row; pass its grid in custom_values")
    present = values.filter(pc.invert(values.is_null(nan_is_null=True)))
    if not len(present):
        return values[:1]
    if (feature := find_categorical_feature(schema, column)) is not None or get_logical_type(values.type) == TEXT:
        counts = pc.value_counts(keys := convert_to_temporal(present))  # Arrow cannot hash periods
        most_frequent = np.argsort(-counts.field("counts").to_numpy(), kind="stable")[:resolution]
        grid = present.take(pc.index_in(counts.field("values").take(most_frequent), keys))
        if feature is not None and feature.ordered:
            grid = grid.take(pc.sort_indices(pc.index_in(canonicalize_categories(grid), feature.categories)))
    else:
        numbers = convert_to_numbers(present)
        distinct, rows = np.unique(numbers, return_index=True)
        if len(distinct) > resolution:
            quantiles = np.quantile(numbers, np.linspace(*GRID_QUANTILE_RANGE, resolution), method="inverted_cdf")
            if quantiles[0] == quantiles[-1]:  # nearly every row has one value
                quantiles = np.append(quantiles[0], distinct[np.linspace(0, len(rows) - 1, resolution - 1).astype(int)])
            rows = rows[np.unique(distinct.searchsorted(quantiles))]
        grid = present.take(rows)
    return pa.concat_arrays([grid, pa.nulls(int(len(present) < len(values)), grid.type)])


def _average_partition(
    substitution: ColumnSubstitution,
    columns: Sequence[int],
    points: pa.Table,
    partition: Partition,
    context: TaskContext,
) -> KeyedSums:
    """Return the `WeightedMean` of a partition's predictions by (grid point, output)."""
    means = KeyedSums()
    for prepared in substitution.iter_batches(partition, context, points):
        n_rows, (_, weights) = prepared.batch.n_rows, substitution.target_reader.read_targets(prepared.batch)
        for point in range(len(points)):
            raw_predictions = prepared.predict_substituted(columns, np.full(n_rows, point))
            predictions = substitution.predictor.transform_predictions(raw_predictions).reshape(n_rows, -1)
            for output, values in enumerate(predictions.T):
                mean = WeightedMean.build_from_values(values, weights)
                means[point, output] = means[point, output] + mean if (point, output) in means else mean
    return means
