"""Train a forest as independent jobs, each of which gathers its trees' samples from all blocks and grows them."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from dask_ensembles.dataset.targets import count_outputs
from dask_ensembles.errors import InputError
from dask_ensembles.features.binned_rows import LAYOUT_N_BINS, LAYOUT_UNORDERED
from dask_ensembles.features.schema import Schema
from dask_ensembles.fit_context import (
    ClassWeight,
    FitContext,
    FitResult,
    resolve_class_weights,
    resolve_count,
    resolve_feature_count,
)
from dask_ensembles.forest.bootstrap import BootstrapConfig, build_empty_sample_error, profile_weights
from dask_ensembles.forest.grower.histogram import ForestSplitConstraints
from dask_ensembles.forest.grower.out_of_core import OutOfCoreGrower, SpillableSample, estimate_grower_row_bytes
from dask_ensembles.forest.grower.random_splits import MAX_ROWS_WITHOUT_HISTOGRAM
from dask_ensembles.forest.grower.samples import RECORD, gather_samples
from dask_ensembles.forest.out_of_bag import AuxiliaryMembers, score_out_of_bag
from dask_ensembles.forest.sizing import (
    ESTIMATE_MARGIN,
    check_forest_fits,
    compute_auto_draws,
    compute_min_class_draws,
    estimate_tree_bytes,
)
from dask_ensembles.io.fragments import split_range
from dask_ensembles.model.aggregators import MeanAggregator
from dask_ensembles.model.ensemble import MEAN, Aggregator, Ensemble
from dask_ensembles.model.trees import SPLIT_FEATURE, TreeChunkBuilder, Trees
from dask_ensembles.numerics.exact_sum import sum_exactly
from dask_ensembles.numerics.keyed_random import RandomStream, make_key
from dask_ensembles.runtime.base import Job, Runtime, ShardStore, TaskContext
from dask_ensembles.runtime.broadcast import replicate_shard
from dask_ensembles.training_data.blocks import CLASS_ROW_COUNT, Block
from dask_ensembles.training_data.folds import count_training_rows

# Fractions of a worker's budget. Blocks may use the first, gathered samples fill it up to the second, and the
# remainder is for the growers.
BLOCKS_MEMORY_FRACTION, SAMPLES_MEMORY_FRACTION = 0.3, 0.5
# Sorting more categories than this by target overfits, so they keep one fixed order, by value.
MAX_SORTED_CATEGORIES = 32
GATHER_MEMORY_FRACTION, MAX_GATHER_BYTES, BOOTSTRAP_BYTES = 0.25, 2**27, 2**15
MIN_UPDATES_PER_JOB = 500_000  # histogram updates that justify the overhead of a task
JOBS_PER_THREAD = 4


class ForestParameters(Protocol):
    """The estimator parameters that `ForestTrainer` reads."""

    n_estimators: int
    criterion: str
    max_features: float | str | None
    max_depth: int | None
    min_samples_split: float
    min_samples_leaf: float
    min_weight_fraction_leaf: float
    bootstrap: bool
    max_samples: float | str | None
    oob_score: bool


class ForestOptions(NamedTuple):
    """The ways in which extra trees and bagging differ from a random forest."""

    random_splits: bool = False
    features_per_tree: int | None = None
    hard_votes: bool = False


class ForestTrainer:
    """Trains an ensemble whose members are fitted independently on samples of all rows, and averaged."""

    chunk_builder_class: type[TreeChunkBuilder] = TreeChunkBuilder

    def __init__(self, context: FitContext, parameters: ForestParameters, options: ForestOptions) -> None:
        self.context, self.data, self.parameters, self.options = context, context.data, parameters, options
        self.n_rows, n_classes = count_training_rows(self.data), self.data.n_classes
        entropy = parameters.criterion in ("entropy", "log_loss")
        self.constraints = ForestSplitConstraints(
            max_features=resolve_feature_count(parameters.max_features, len(self.data.schema.features)),
            max_depth=int(parameters.max_depth or 2**31),
            min_samples_split=max(2, resolve_count(parameters.min_samples_split, self.n_rows, math.ceil)),
            min_samples_leaf=resolve_count(parameters.min_samples_leaf, self.n_rows, math.ceil),
            n_statistics=2 if n_classes is None or (n_classes == 2 and not entropy) else 1 + n_classes,
            entropy=entropy,
            min_leaf_weight=float(parameters.min_weight_fraction_leaf),
        )

    def fit_ensemble(self, class_weight: ClassWeight, previous_bootstraps_id: str | None) -> FitResult:
        """Fit the members that the checkpoint or warm-start model lacks, and score out of bag if requested.

        `previous_bootstraps_id` is the `bootstraps_id_` of the warm-start model.
        """
        context, n_estimators = self.context, self.parameters.n_estimators
        sampling, initial = self._build_sampling(class_weight), context.checkpoint.ensemble or context.warm_start_model
        identity = f"{self.data.compute_fingerprint()} {sampling.compute_identity()}"
        bootstraps_id = hashlib.sha256(identity.encode()).hexdigest()
        if context.warm_start_model is not None and bootstraps_id != previous_bootstraps_id:
            if self.parameters.oob_score:
                raise InputError("oob_score with warm_start needs the same rows, seed and sampling as the previous fit")
            bootstraps_id = "mixed"
        chunks: Sequence[Any] = initial.chunks if initial else []  # of the type that `fit_members` yields
        aggregator, builder = self.build_aggregator(), self.chunk_builder_class(chunks)
        if initial is not None and type(initial.aggregator) is not type(aggregator):
            raise InputError("warm_start cannot mix the built-in trees (estimator=None) with another estimator")

        def build_snapshot() -> FitResult | None:
            return (Ensemble(aggregator, builder.build_chunks()), {}) if builder.n_trees else None

        fitted: dict[str, object] = {"max_samples_": sampling.n_draws, "bootstraps_id_": bootstraps_id}
        with context.checkpoint.save_periodically(build_snapshot) as save_checkpoint:
            with context.progress.track_phase("Growing", n_estimators, "trees", builder.n_trees) as phase:
                for chunk in self.fit_members(sampling, range(builder.n_trees, n_estimators)):
                    builder.append(chunk)
                    check_forest_fits(builder.n_bytes / builder.n_trees * n_estimators)
                    phase.advance_steps(chunk.n_trees)
                    save_checkpoint()
            ensemble = Ensemble(aggregator, builder.build_chunks())
            if self.parameters.oob_score:
                fitted |= score_out_of_bag(context, ensemble, sampling, self._fit_auxiliary_members(sampling))
        return ensemble, fitted

    def _build_sampling(self, class_weight: ClassWeight) -> BootstrapConfig:
        """Resolve `bootstrap`, `max_samples` and `class_weight` against the data."""
        context, data, n_rows = self.context, self.data, self.n_rows
        replace, max_samples = bool(self.parameters.bootstrap), self.parameters.max_samples
        balance, weights, min_draws = replace and class_weight == "balanced_subsample", None, None
        if data.classes is not None and not balance:
            weights = resolve_class_weights(class_weight, data.classes, data.class_weight_totals)
        profile = profile_weights(context.runtime, data, weights) if data.weighted_row_count < data.n_rows else None
        n_draws = self.resolve_auto_draws() if max_samples == "auto" else resolve_count(max_samples, n_rows)
        if max_samples == "auto" and n_draws < n_rows:
            class_counts = profile.class_counts if profile else data.cumulative_class_totals[-1, :, CLASS_ROW_COUNT]
            min_draws = compute_min_class_draws(n_draws, class_counts)
            context.progress.record_message(
                f"Each tree draws {n_draws:,} of the {n_rows:,} rows. Set max_samples=1.0 to remove this cap."
            )
        if not replace and (n_draws > n_rows or (n_draws == n_rows and self.parameters.oob_score)):
            raise InputError(
                f"max_samples={max_samples} leaves none of the {n_rows:,} rows out; "
                f"{'more draws than rows' if n_draws > n_rows else 'out-of-bag scores'} need bootstrap=True"
            )
        return BootstrapConfig.build_from_training_set(
            data, context.checkpoint.seed, n_draws, replace, weights, min_draws, balance, profile
        )

    def _fit_auxiliary_members(self, sampling: BootstrapConfig) -> AuxiliaryMembers | None:
        """Fit the members that predict heavy rows out of bag, if there are such rows."""
        progress, n_estimators = self.context.progress, self.parameters.n_estimators
        if not sampling.replace or (self.data.datasets[0].weight is None and (sampling.class_weights == 1).all()):
            return None
        sampling, builder = sampling.withhold_heavy_rows(self.n_rows), self.chunk_builder_class()
        assert sampling.heavy_weights is not None
        if (profile_weights(self.context.runtime, self.data).class_max_weights <= sampling.heavy_weights).all():
            return None
        progress.record_message(
            "Some rows have so much weight that nearly every tree draws them. To score those out of bag, "
            f"{n_estimators:,} auxiliary trees are grown, which are not part of the model."
        )
        with progress.track_phase("Growing auxiliary trees", n_estimators, "trees") as phase:
            for chunk in self.fit_members(sampling, range(n_estimators)):
                builder.append(chunk)
                check_forest_fits(2 * builder.n_bytes / builder.n_trees * n_estimators)
                phase.advance_steps(chunk.n_trees)
        return AuxiliaryMembers(sampling, builder.build_chunks())

    def resolve_auto_draws(self) -> int:
        """Return the number of draws per member for `max_samples="auto"`."""
        replace, random_splits = self.parameters.bootstrap, self.options.random_splits
        return min(self.n_rows, compute_auto_draws(self.data.n_classes, self.constraints, replace, random_splits))

    def build_aggregator(self) -> Aggregator:
        """Return the aggregator that averages the members' predictions."""
        return MeanAggregator(self.data.schema, self.data.classes, MEAN, np.zeros(count_outputs(self.data.classes)))

    def fit_members(self, sampling: BootstrapConfig, indices: range) -> Iterator[Any]:
        """Yield the members with these `indices` in order, as chunks for `chunk_builder_class`."""
        runtime, data, constraints, options = self.context.runtime, self.data, self.constraints, self.options
        n_draws = min(sampling.n_draws or data.n_rows, 2 * data.n_rows)
        tree_bytes = estimate_tree_bytes(n_draws, data.n_classes, constraints, sampling.replace, options.random_splits)
        check_forest_fits(tree_bytes * self.parameters.n_estimators, ESTIMATE_MARGIN)

        layout, offsets = data.schema.layout.copy(), sampling.get_partition_offsets(data)
        layout[layout[:, LAYOUT_N_BINS] > MAX_SORTED_CATEGORIES + 1, LAYOUT_UNORDERED] = 0
        blocks_fit = data.blocks.expected_bytes <= runtime.get_budget_per_thread() * BLOCKS_MEMORY_FRACTION
        centers = _compute_bin_centers(data.schema) if options.random_splits else np.empty(0)
        task = TreeBuildTask(
            data.blocks.name, offsets, layout, data.schema.n_words, constraints, sampling, blocks_fit, options, centers
        )
        sample_rows = min(n_draws, data.n_rows)
        batch_size = self._choose_batch_size(len(indices), sample_rows, blocks_fit)
        jobs = [
            Job(partial(task, range(start, stop)), f"growing tree {start}", {data.blocks.name: range(len(offsets))})
            for start, stop in split_range(indices.start, indices.stop, batch_size)
        ]
        runtime.request_threads(len(jobs) if sample_rows * constraints.max_features > MIN_UPDATES_PER_JOB else 1)
        return run_jobs_in_order(runtime, jobs)

    def _choose_batch_size(self, n_trees: int, sample_rows: int, blocks_fit: bool) -> int:
        """Return the number of trees per job. `blocks_fit` is whether each worker can store all the blocks."""
        runtime, data, size = self.context.runtime, self.data, n_trees
        if blocks_fit:  # a job passes over all blocks once, which is cheap only if they are local
            size = max(MIN_UPDATES_PER_JOB // (sample_rows * self.constraints.max_features), data.n_rows // sample_rows)
        # A batch's rows from one partition are in memory, possibly as one message, before any can be spilled.
        largest_fraction = max(partition.n_rows for partition in data.datasets[0].partitions) / data.n_rows
        gathered_bytes = sample_rows * largest_fraction * (4 * data.schema.n_words + RECORD.itemsize) + BOOTSTRAP_BYTES
        max_bytes = min(runtime.get_budget_per_thread() * GATHER_MEMORY_FRACTION, MAX_GATHER_BYTES)
        balanced_size = n_trees // (JOBS_PER_THREAD * runtime.count_threads())
        return max(1, min(size, int(max_bytes / gathered_bytes), balanced_size))


@dataclass(frozen=True)
class TreeBuildTask:
    """Gathers the samples of a batch of trees from all partitions, and grows the trees."""

    blocks_name: str
    partition_offsets: np.ndarray  # (n_partitions, n_classes)
    layout: np.ndarray
    n_words: int
    constraints: ForestSplitConstraints
    sampling: BootstrapConfig
    replicates_blocks: bool  # whether each worker keeps a copy of every block
    options: ForestOptions
    bin_centers: np.ndarray

    def __call__(self, indices: range, context: TaskContext) -> Trees:
        store, bootstraps = context.store, list(map(self.sampling.draw_bootstrap, indices))
        allocator = store.create_allocator(SAMPLES_MEMORY_FRACTION)
        samples = [SpillableSample(allocator) for _ in indices]
        for partition, offsets in enumerate(self.partition_offsets):
            gather = partial(gather_samples, self.sampling, bootstraps, offsets)
            if self.replicates_blocks:
                gathered = gather(replicate_shard(context, self.blocks_name, partition, partial(_copy_blocks, store)))
            else:
                gathered = context.apply_to_shard(self.blocks_name, partition, gather)
            for sample, segments in zip(samples, gathered, strict=True):
                for segment in segments:
                    sample.append(segment)
        return Trees.concatenate_trees([self._grow_tree(store, *pair) for pair in zip(indices, samples, strict=True)])

    def _grow_tree(self, store: ShardStore, index: int, sample: SpillableSample) -> Trees:
        if not sample.n_rows:
            raise build_empty_sample_error()
        constraints, seed = self.constraints, self.sampling.seed
        capacity = store.memory_budget * (1 - SAMPLES_MEMORY_FRACTION) / store.n_threads
        max_rows_in_memory = max(int(capacity / estimate_grower_row_bytes(self.n_words, constraints)), 64)
        if self.options.random_splits:  # small nodes are summed without histograms, which needs their rows in memory
            max_rows_in_memory = max(max_rows_in_memory, MAX_ROWS_WITHOUT_HISTOGRAM)
        features = draw_feature_subspace(seed, index, len(self.layout), self.options.features_per_tree)
        if constraints.min_leaf_weight:  # a fraction of the sample's weight until here
            weight = sum(sum_exactly(segment.records["weight"]) for segment in sample)
            constraints = constraints._replace(min_leaf_weight=constraints.min_leaf_weight * float(weight))
        grower = OutOfCoreGrower(store, self.layout[features], constraints, max_rows_in_memory, self.bin_centers)
        tree = grower.grow_tree(sample, make_key(seed, RandomStream.TREE, index))
        if len(features) < len(self.layout):
            tree.splits[:, SPLIT_FEATURE] = features[tree.splits[:, SPLIT_FEATURE]]
        return tree._replace(values=_convert_leaves_to_votes(tree.values)) if self.options.hard_votes else tree


def _copy_blocks(store: ShardStore, blocks: Sequence[Block]) -> list[Block]:
    allocator = store.create_allocator(BLOCKS_MEMORY_FRACTION)
    return [block.copy_to_allocator(allocator) for block in blocks]


def _convert_leaves_to_votes(values: np.ndarray) -> np.ndarray:
    """One-hot encode the most probable class of each leaf. Binary leaves have one column."""
    votes = values > 0.5 if values.shape[1] == 1 else values.argmax(axis=1)[:, None] == np.arange(values.shape[1])
    return np.asarray(votes, values.dtype)


def _compute_bin_centers(schema: Schema) -> np.ndarray:
    """Return the concatenated, scaled bin centers of all features. Categories are evenly spaced.

    The outer bins are treated as being as wide as their neighbors.
    """
    all_centers = []
    for feature in schema.features:
        centers, edges = np.arange(float(feature.n_bins)), feature.edges / 16  # so that no sum overflows
        if len(edges) > 1:
            edges = np.concatenate([[2 * edges[0] - edges[1]], edges, [2 * edges[-1] - edges[-2]]])
            if (np.diff(midpoints := edges[:-1] + edges[1:]) > 0).all():
                centers[1:] = midpoints
        all_centers.append(centers)
    return np.concatenate(all_centers)


def draw_feature_subspace(seed: int, member_index: int, n_features: int, count: int | None) -> np.ndarray:
    """Return the sorted indices of the `count` features that one member may use. None means all."""
    if count is None or count >= n_features:
        return np.arange(n_features)
    rng = np.random.default_rng(int(make_key(seed, RandomStream.FEATURE_SUBSPACE, member_index)))
    return np.sort(rng.choice(n_features, count, replace=False))


def run_jobs_in_order[T](runtime: Runtime, jobs: Sequence[Job[T]]) -> Iterator[T]:
    """Run `jobs` concurrently, and yield each result as soon as all the preceding ones have been yielded."""
    pending, next_index = {}, 0
    for index, result in runtime.run_jobs(jobs):
        pending[index] = result
        while next_index in pending:
            yield pending.pop(next_index)
            next_index += 1
