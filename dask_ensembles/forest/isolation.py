"""Train an isolation forest.

The trees are grown on raw values, because quantile bins would hide how far out an outlier is. The model then gets new
bins, whose edges are the trees' thresholds. If a feature has more thresholds than `max_bins` allows, an evenly spaced
subset is kept, and the trees are grown again with each threshold rounded to the nearest one in the subset.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from dask_ensembles.dataset.partitions import Batch, Partition
from dask_ensembles.dataset.targets import TargetReader
from dask_ensembles.features.bin_mapper import BinMapper
from dask_ensembles.features.binned_rows import LAYOUT_MASK, LAYOUT_SHIFT, LAYOUT_WORD, MISSING_BIN
from dask_ensembles.features.raw_values import RawValueReader
from dask_ensembles.features.schema import Schema
from dask_ensembles.fit_context import FitContext, FitResult, resolve_count, resolve_feature_count
from dask_ensembles.forest.bootstrap import BootstrapConfig, profile_weights
from dask_ensembles.forest.isolation_tree import AllowedThresholds, UnbinnedTree, grow_isolation_tree
from dask_ensembles.forest.raw_samples import RawRowCache, cache_raw_rows, check_sample_fits, count_max_sample_rows
from dask_ensembles.forest.trainer import JOBS_PER_THREAD, draw_feature_subspace, run_jobs_in_order
from dask_ensembles.io.arrow_types import convert_to_numbers
from dask_ensembles.io.fragments import split_range
from dask_ensembles.model.aggregators import ISOLATION, IsolationAggregator
from dask_ensembles.model.ensemble import Ensemble
from dask_ensembles.model.prediction.predictor import Predictor
from dask_ensembles.model.trees import SPLIT_FEATURE, SPLIT_RULE, TreeChunkBuilder, Trees
from dask_ensembles.numerics.keyed_random import RandomStream, make_key
from dask_ensembles.runtime.base import Job, TaskContext
from dask_ensembles.training_data.blocks import convert_to_fixed_point

AUTO_DRAWS = 256
MIN_BINS = 255  # with fewer, the random thresholds would no longer reach a far outlier
MAX_FINITE_VALUE = 1e307  # replaces infinity, so that every range has a finite width
MIN_ROWS_PER_JOB = 10_000
SCORE_BINS = 2**20  # between -1 and 0


def fit_isolation_forest(
    context: FitContext,
    *,
    n_estimators: int,
    max_samples: float | str,
    contamination: float | str,
    max_features: float,
    bootstrap: bool,
    max_bins: int,
) -> FitResult:
    """Grow the trees and compute the outlier threshold. The parameters are those of `IsolationForest`."""
    runtime, data, n_features = context.runtime, context.data, len(context.data.schema.features)
    n_rows = data.weighted_row_count
    n_draws = min(resolve_count(AUTO_DRAWS if max_samples == "auto" else max_samples, n_rows), n_rows)
    check_sample_fits(runtime, n_draws, 8 * n_features, "each tree")
    profile = None if data.datasets[0].weight is None else profile_weights(runtime, data)
    replace = bootstrap or (profile is not None and profile.min_weight < float(profile.class_max_weights.max()))
    sampling = BootstrapConfig.build_from_training_set(data, context.checkpoint.seed, n_draws, replace, profile=profile)
    features_per_tree, max_bins = resolve_feature_count(max_features, n_features), max(int(max_bins), MIN_BINS)
    schema, chunks = _grow_binned_trees(context, sampling, n_estimators, features_per_tree, max_bins)
    aggregator = IsolationAggregator(schema, None, ISOLATION, np.zeros(1))
    if not isinstance(contamination, str):
        threshold = _compute_score_quantile(context, Ensemble(aggregator, chunks), contamination)
        aggregator = dataclasses.replace(aggregator, threshold=threshold)
    return Ensemble(aggregator, chunks), {"max_samples_": n_draws}


def _grow_binned_trees(
    context: FitContext, sampling: BootstrapConfig, n_trees: int, features_per_tree: int, max_bins: int
) -> tuple[Schema, list[Trees]]:
    """Return a schema whose bin edges are the trees' thresholds, and the trees in terms of its bins."""
    runtime, data, schema = context.runtime, context.data, context.data.schema
    columns, n_rows = data.datasets[0].columns, sampling.n_draws or data.weighted_row_count
    batch_size = max(MIN_ROWS_PER_JOB // n_rows, n_trees // (JOBS_PER_THREAD * runtime.count_threads()))
    batch_size = max(1, min(batch_size, count_max_sample_rows(runtime, 8 * len(schema.features)) // n_rows))
    read = partial(_read_numeric_values, RawValueReader(schema, columns), BinMapper(schema, columns))
    with cache_raw_rows(runtime, data, read, sampling, range(n_trees)) as cache:

        def grow_trees(edges: Sequence[np.ndarray]) -> list[UnbinnedTree]:
            allowed, trees = AllowedThresholds(np.cumsum([0, *map(len, edges)]), np.concatenate(edges)), []
            task = partial(_grow_tree_batch, cache, schema.layout, features_per_tree, allowed)
            jobs = [
                Job(partial(task, range(start, stop)), f"growing tree {start}", cache.dependencies)
                for start, stop in split_range(0, n_trees, batch_size)
            ]
            with context.progress.track_phase("Growing", n_trees, "trees") as phase:
                for batch in run_jobs_in_order(runtime, jobs):
                    trees += batch
                    phase.advance_steps(len(batch))
            return trees

        trees = grow_trees([np.empty(0)] * len(schema.features))
        edges = _collect_thresholds(schema, trees)
        numeric = [i for i, feature in enumerate(schema.features) if feature.categories is None]
        if over_limit := [i for i in numeric if len(edges[i]) >= max_bins]:
            for i in over_limit:
                edges[i] = edges[i][np.linspace(0, len(edges[i]) - 1, max_bins - 1).round().astype(int)]
            trees = grow_trees(edges)
    features = list(schema.features)
    for i in numeric:
        features[i] = dataclasses.replace(features[i], edges=edges[i])
    schema = dataclasses.replace(schema, features=features)
    return schema, TreeChunkBuilder(_convert_thresholds_to_bins(schema, *tree) for tree in trees).build_chunks()


def _read_numeric_values(reader: RawValueReader, bin_mapper: BinMapper, batch: Batch) -> pa.Table:
    """Return the finite raw values of numeric features, and the bins of categorical ones."""
    schema, table, columns = bin_mapper.schema, reader(batch), []
    has_categories = any(feature.categories is not None for feature in schema.features)
    packed_bins = bin_mapper(batch).packed_bins if has_categories else np.empty(0)
    for feature, layout, column in zip(schema.features, schema.layout.tolist(), table.columns, strict=True):
        if feature.categories is None:
            columns.append(convert_to_numbers(column.combine_chunks()).clip(-MAX_FINITE_VALUE, MAX_FINITE_VALUE))
        else:
            bins = packed_bins[layout[LAYOUT_WORD]] >> layout[LAYOUT_SHIFT] & layout[LAYOUT_MASK]
            columns.append(np.where((bins == MISSING_BIN) & feature.ordered, np.nan, bins))
    return pa.table(columns, table.column_names)


def _grow_tree_batch(
    cache: RawRowCache,
    layout: np.ndarray,
    features_per_tree: int,
    allowed: AllowedThresholds,
    indices: range,
    context: TaskContext,
) -> list[UnbinnedTree]:
    """Draw the samples of the trees with these `indices` from `cache`, and grow the trees."""
    seed, trees = cache.sampling.seed, []
    for index, sample in zip(indices, cache.draw_samples(indices, context), strict=True):
        columns = np.array([column.to_numpy() for column in sample.values.columns])
        columns = np.repeat(columns, sample.weights.astype(np.int64) if cache.sampling.replace else 1, axis=1)
        features = draw_feature_subspace(seed, index, len(columns), features_per_tree)
        trees.append(grow_isolation_tree(columns, features, layout, allowed, make_key(seed, RandomStream.TREE, index)))
    return trees


def _collect_thresholds(schema: Schema, trees: Sequence[UnbinnedTree]) -> list[np.ndarray]:
    """Return each numeric feature's distinct thresholds. For categories, return every boundary between two bins."""
    features = np.concatenate([tree.splits[:, SPLIT_FEATURE] for tree, _ in trees])
    order = np.argsort(features, kind="stable")
    thresholds = np.concatenate([tree.thresholds for tree in trees])[order]
    groups = np.split(thresholds, np.searchsorted(features[order], np.arange(1, len(schema.features))))
    return [
        np.unique(group[np.isfinite(group)]) if feature.categories is None else np.arange(1.5, len(feature.categories))
        for feature, group in zip(schema.features, groups, strict=True)
    ]


def _convert_thresholds_to_bins(schema: Schema, tree: Trees, thresholds: np.ndarray) -> Trees:
    """Return `tree` with the last bin that goes left encoded in each numeric split's rule."""
    splits = tree.splits.copy()
    for index in np.unique(splits[splits[:, SPLIT_RULE] >= 0, SPLIT_FEATURE]):
        mask, feature = (splits[:, SPLIT_FEATURE] == index) & np.isfinite(thresholds), schema.features[index]
        values = thresholds[mask]
        last_left = 1 + np.searchsorted(feature.edges, values) if feature.categories is None else values.astype(int)
        splits[mask, SPLIT_RULE] |= (last_left - splits[mask, SPLIT_RULE]) << 1
    return tree._replace(splits=splits)


def _compute_score_quantile(context: FitContext, ensemble: Ensemble, fraction: float) -> float:
    """Return the highest score bin edge that has at most `fraction` of the training weight below it."""
    runtime, dataset, scale = context.runtime, context.data.datasets[0], context.data.fixed_point_scale
    predictor = Predictor.broadcast_ensemble(runtime, ensemble)
    task = partial(_build_score_histogram, predictor, dataset.build_target_reader(None), scale)
    jobs = [p.build_job(partial(task, p), "scoring", predictor.dependencies) for p in dataset.partitions]
    histogram = np.zeros(SCORE_BINS + 1, np.int64)
    for bins, weights in runtime.run_with_progress(jobs, context.progress, "Finding the threshold"):
        histogram[bins] += weights
    return int(np.searchsorted(np.cumsum(histogram), round(fraction * histogram.sum()), "right")) / SCORE_BINS - 1


def _build_score_histogram(
    predictor: Predictor, targets: TargetReader, fixed_point_scale: float, partition: Partition, context: TaskContext
) -> tuple[np.ndarray, np.ndarray]:
    """Return the non-empty score bins of one partition, and their fixed-point weights."""
    histogram = np.zeros(SCORE_BINS + 1, np.int64)
    for batch, raw_predictions in predictor.predict_partition(partition, context, targets.columns):
        scores, weights = predictor.transform_predictions(raw_predictions), targets.read_targets(batch)[1]
        increments = 1 if weights is None else convert_to_fixed_point(weights, fixed_point_scale)
        np.add.at(histogram, np.floor(scores * SCORE_BINS).astype(np.int64) + SCORE_BINS, increments)
    bins = np.flatnonzero(histogram)
    return bins, histogram[bins]
