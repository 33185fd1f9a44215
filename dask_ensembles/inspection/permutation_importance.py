"""Permutation importance. Values come from a sample of all rows, so it does not matter how the files are sorted."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Integral

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_ensembles.dataset.partitions import Partition
from dask_ensembles.errors import InputError
from dask_ensembles.features.schema import Schema
from dask_ensembles.inspection.context import PredictionContext, take_sample
from dask_ensembles.inspection.evaluation import Evaluator, MetricAccumulator
from dask_ensembles.inspection.substitution import ColumnSubstitution
from dask_ensembles.metrics.registry import convert_value, is_higher_better, resolve_alias
from dask_ensembles.numerics.keyed_random import RandomStream, draw_fractions, make_key
from dask_ensembles.runtime.base import TaskContext
from dask_ensembles.runtime.broadcast import Broadcast
from dask_ensembles.runtime.reduction import KeyedSums
from dask_ensembles.type_aliases import ColumnSelector

SAMPLE_MEMORY_FRACTION = 0.1  # of a worker's budget, for its copy of the replacement rows

type ColumnSets = str | int | Sequence[ColumnSelector] | Mapping[str, ColumnSelector]


def resolve_column_sets(columns: ColumnSets | None, schema: Schema) -> dict[str, list[int]]:
    """Return the schema indices of each set of columns that is permuted together, by the set's name."""
    if columns is None:
        return {name: [index] for index, name in enumerate(schema.columns)}
    if isinstance(columns, Mapping):
        column_sets = {str(name): schema.get_column_indices(selector, "columns") for name, selector in columns.items()}
    else:
        selectors = [columns] if isinstance(columns, str | int | Integral) else columns
        index_lists = [schema.get_column_indices(selector, "columns") for selector in selectors]
        column_sets = {", ".join(schema.columns[index] for index in indices): indices for indices in index_lists}
    if not column_sets:
        raise InputError(f"there are no columns to permute in columns={columns!r}")
    return column_sets


def compute_permutation_importance(
    context: PredictionContext,
    evaluator: Evaluator,
    column_sets: Mapping[str, Sequence[int]],
    scoring: str | None,
    n_repeats: int,
    seed: int,
) -> pd.DataFrame:
    """Return the mean and standard deviation of the worsening of `scoring` for each set, in descending order."""
    evaluator, substitution = evaluator.select_metric(scoring), ColumnSubstitution.build_from_context(context)
    metric = resolve_alias(
        str(evaluator.selected_metric if scoring == "loss" else scoring or evaluator.selected_metric)
    )
    used_columns = substitution.used_columns
    used_sets = {name: indices for name, indices in column_sets.items() if not used_columns.isdisjoint(indices)}
    columns = sorted({index for indices in used_sets.values() for index in indices}) or [0]
    replacements = take_sample(context, [context.dataset.columns[index] for index in columns], seed=seed)
    sample = Broadcast.scatter_values(context.runtime, [replacements], "sample", SAMPLE_MEMORY_FRACTION)
    permute_partition = partial(_permute_partition, evaluator, substitution, sample, used_sets, n_repeats, seed)
    summaries = context.sum_over_partitions(permute_partition, "Permuting", sample.dependencies)
    scores = {key: convert_value(metric, evaluator.compute_value(summary)) for key, summary in summaries.items()}

    unpermuted = scores[None]
    permuted = np.array([[scores.get((name, i), unpermuted) for i in range(n_repeats)] for name in column_sets])
    worsening = unpermuted - permuted if is_higher_better(metric) else permuted - unpermuted
    table = pd.DataFrame({"importance": worsening.mean(axis=1), "std": worsening.std(axis=1)}, list(column_sets))
    table = table.sort_values("importance", ascending=False, kind="stable").rename_axis(columns=metric)
    table.attrs = {"metric": metric, "unpermuted": unpermuted}
    return table


def draw_permutation(n_rows: int, seed: int, repeat: int) -> np.ndarray:
    """Return the permutation of `range(n_rows)` for one repeat."""
    key = make_key(seed, RandomStream.PERMUTATION, repeat)
    return np.argsort(draw_fractions(key, np.arange(n_rows)), kind="stable")


def _permute_partition(
    evaluator: Evaluator,
    substitution: ColumnSubstitution,
    sample: Broadcast[pa.Table],
    column_sets: Mapping[str, Sequence[int]],
    n_repeats: int,
    seed: int,
    partition: Partition,
    context: TaskContext,
) -> KeyedSums:
    """Return a partition's `MetricSummary` by (set name, repeat), and that of the unpermuted rows by None."""
    [replacements] = sample.load_values(context)
    permutations = context.store.get_or_create(
        (sample.shard_set.name, "permutations"),
        lambda: [draw_permutation(len(replacements), seed, repeat) for repeat in range(n_repeats)],
    )
    accumulators: dict[tuple[str, int] | None, MetricAccumulator] = defaultdict(partial(MetricAccumulator, evaluator))
    for prepared in substitution.iter_batches(partition, context, replacements):
        batch, rows = prepared.batch, prepared.rows
        truth = evaluator.read_targets(batch)
        accumulators[None].add_batch(truth, rows, prepared.raw_predictions)
        positions = (batch.first_row + np.arange(batch.n_rows)) % len(replacements)
        for repeat, permutation in enumerate(permutations):
            indices = permutation.take(positions)
            for name, columns in column_sets.items():
                accumulators[name, repeat].add_batch(truth, rows, prepared.predict_substituted(columns, indices))
    return KeyedSums({key: accumulator.build_summary() for key, accumulator in accumulators.items()})
