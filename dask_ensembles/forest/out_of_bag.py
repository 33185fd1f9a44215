"""Predict each training row with the members that did not draw it. The bootstraps are recomputed from the seed.

Bootstraps draw in proportion to weight, so nearly every member draws a heavy row, such as one of a rare class under
`class_weight="balanced"`. Those rows are also predicted by auxiliary members, which withhold some of them.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from dask_ensembles.dataset.partitions import Partition
from dask_ensembles.errors import DataChangedError
from dask_ensembles.fit_context import FitContext
from dask_ensembles.forest.bootstrap import BlockSampler, BootstrapConfig
from dask_ensembles.metrics.evaluation import Evaluation
from dask_ensembles.metrics.summary import MetricSummary, summarize_predictions
from dask_ensembles.model.composite_input import build_block_job, iter_block_inputs
from dask_ensembles.model.encoding import EncodedRows
from dask_ensembles.model.ensemble import Aggregator, Chunk, Ensemble
from dask_ensembles.model.prediction.predictor import Predictor
from dask_ensembles.model.prediction.task_graph import concatenate_delayed_rows
from dask_ensembles.model.traversal import add_tree_predictions
from dask_ensembles.model.trees import Trees
from dask_ensembles.numerics.exact_sum import sum_exactly
from dask_ensembles.runtime.base import Job, TaskContext
from dask_ensembles.runtime.broadcast import GraphValue, build_delayed_task, delay_values
from dask_ensembles.runtime.spill import SpillAllocator
from dask_ensembles.training_data.blocks import Block, BlockShardMetadata
from dask_ensembles.training_data.training_set import TrainingSet
from dask_ensembles.type_aliases import Predictions

CURVE_POINTS = 32


class AuxiliaryMembers(NamedTuple):
    """As many members as the model has, fitted on `BootstrapConfig.withhold_heavy_rows`. The model excludes them."""

    sampling: BootstrapConfig
    chunks: Sequence[Chunk]


def score_out_of_bag(
    context: FitContext, ensemble: Ensemble, sampling: BootstrapConfig, auxiliary: AuxiliaryMembers | None
) -> dict[str, object]:
    """Return the fitted `oob_*` attributes. The predictions are a lazy Dask array unless the data is in memory."""
    runtime, data, aggregator = context.runtime, context.data, ensemble.aggregator
    samplings, chunks = [sampling], list(ensemble.chunks)
    if auxiliary is not None:
        samplings, chunks = [sampling, auxiliary.sampling], [*chunks, *auxiliary.chunks]
    predictors = [
        _OutOfBagPredictor(aggregator, samplings, partition, offsets)
        for partition, offsets in zip(data.datasets[0].partitions, sampling.get_partition_offsets(data), strict=True)
    ]
    sizes = sorted({round(size) for size in np.geomspace(1, ensemble.n_trees, CURVE_POINTS).tolist()})
    trees = Predictor.broadcast_ensemble(runtime, Ensemble(aggregator, chunks))
    task = partial(_score_partition, data.blocks.name, trees, sizes, data.in_memory)
    jobs = [
        build_block_job(data, i, aggregator, partial(task, i, predictor), trees.dependencies)
        for i, predictor in enumerate(predictors)
    ]
    summary, n_excluded, errors, arrays = None, 0, np.zeros((len(sizes), 2), object), {}
    with context.progress.track_phase("Scoring out of bag", data.n_rows, "rows") as phase:
        for index, score in runtime.run_jobs(jobs):
            summary = score.summary if summary is None else summary + score.summary
            n_excluded, errors, arrays[index] = n_excluded + score.n_excluded, errors + score.errors, score.predictions
            phase.advance_steps(jobs[index].size)
    trees.release_chunks(runtime)
    assert summary is not None
    if n_excluded:
        context.progress.emit_warning(
            f"{n_excluded:,} of {n_excluded + summary.row_count:,} rows were drawn by every tree and have no "
            "out-of-bag prediction; oob_score_ excludes them."
        )
    predictions: Predictions
    if data.in_memory:
        predictions = np.concatenate([array for index in sorted(arrays) for array in arrays[index]])
    else:
        predictions = _build_lazy_predictions(data, ensemble, chunks, predictors)
    evaluation, is_regression = _build_evaluation(summary, data), data.classes is None
    mean_errors = np.array([float(error / count) if count else math.nan for error, count in errors])
    return {
        "oob_score_": evaluation["r2" if is_regression else "accuracy"],
        "oob_evaluation_": evaluation,
        "oob_curve_": np.column_stack([sizes, np.sqrt(mean_errors) if is_regression else mean_errors]),
        "oob_prediction_" if is_regression else "oob_decision_function_": predictions,
    }


def _build_evaluation(summary: MetricSummary, data: TrainingSet) -> Evaluation:
    """Compute the metrics. Those that average over classes are NaN if some class has no out-of-bag row."""
    evaluation = summary.build_evaluation(data.classes)
    if data.classes is None or evaluation.confusion[data.class_weight_totals > 0].any(axis=1).all():
        return evaluation
    undefined = evaluation.keys() & {"balanced_accuracy", "roc_auc", "average_precision"}
    return dataclasses.replace(evaluation, metrics=evaluation.metrics | dict.fromkeys(undefined, math.nan))


@dataclass(frozen=True)
class _OutOfBagPredictor:
    """Computes the out-of-bag predictions of one partition."""

    aggregator: Aggregator
    samplings: Sequence[BootstrapConfig]  # of the model's members, then of any auxiliary members
    partition: Partition
    offsets: np.ndarray

    def predict_blocks(
        self,
        blocks: Sequence[Block],
        iter_chunks: Callable[[], Iterable[Chunk]],
        sizes: Sequence[int],
        context: TaskContext,
    ) -> Iterator[tuple[Block, int, np.ndarray]]:
        """Yield `(block, i, predictions)` of the first `sizes[i]` members, with NaN for a row that all of them drew.

        `iter_chunks` yields `sizes[-1]` members for each of `samplings` in order.
        """
        aggregator, n_members = self.aggregator, sizes[-1]
        bootstraps = [list(map(sampling.draw_bootstrap, range(n_members))) for sampling in self.samplings]
        for block, inputs in zip(blocks, iter_block_inputs(aggregator, self.partition, blocks, context), strict=True):
            samplers = [BlockSampler(block, self.offsets, sampling) for sampling in self.samplings]
            raw_predictions, counts = aggregator.make_baseline_predictions(block.n_rows), np.zeros(block.n_rows)
            members = [_iter_members(iter_chunks(), i * n_members) for i in range(len(samplers))]
            for member_index in range(n_members):
                for i, sampler in enumerate(samplers):
                    is_out = sampler.compute_multiplicities(bootstraps[i][member_index]) == 0
                    rows = sampler.heavy_rows[is_out[sampler.heavy_rows]] if i else np.flatnonzero(is_out)
                    self._add_member(next(members[i]), inputs, rows, raw_predictions)
                    counts[rows] += 1
                if (size := member_index + 1) in sizes:
                    divisors = np.where(counts > 0, counts, np.nan)
                    yield block, sizes.index(size), aggregator.transform_predictions(raw_predictions, divisors)

    def _add_member(self, member: Chunk, inputs: EncodedRows, rows: np.ndarray, raw_predictions: np.ndarray) -> None:
        """Add one member's predictions for the indices `rows` to `raw_predictions`."""
        aggregator = self.aggregator
        if isinstance(member, Trees):
            add_tree_predictions(member, aggregator.schema.layout, inputs.bins, raw_predictions, rows.astype(np.uint16))
        elif len(rows):  # an external member
            raw_predictions[:, rows] += aggregator.predict_raw([member], inputs.take_rows(rows))


def _iter_members(chunks: Iterable[Chunk], start: int) -> Iterator[Chunk]:
    """Yield the members from index `start` on, each as a separate chunk."""
    indices = ((chunk, index) for chunk in chunks for index in range(chunk.n_trees))
    return (chunk.slice_trees(index, index + 1) for chunk, index in itertools.islice(indices, start, None))


class _PartitionScore(NamedTuple):
    """The out-of-bag statistics of one partition's rows with non-zero sample weight."""

    summary: MetricSummary  # of the rows that some member left out
    n_excluded: int  # rows that every member drew
    errors: np.ndarray  # object (n_sizes, 2): the exact sum of 0-1 or squared errors, and the row count
    predictions: list[np.ndarray]  # by block, if requested


def _score_partition(
    blocks_name: str,
    trees: Predictor,
    sizes: list[int],
    keep_predictions: bool,
    index: int,
    predictor: _OutOfBagPredictor,
    context: TaskContext,
) -> _PartitionScore:
    """Score one partition for each number of members in `sizes`."""
    blocks: list[Block] = context.apply_to_shard(blocks_name, index, copy)
    summaries, predictions, n_excluded, errors = [], [], 0, np.zeros((len(sizes), 2), object)
    for block, i, predicted in predictor.predict_blocks(blocks, partial(trees.iter_chunks, context), sizes, context):
        is_weighted = np.ones(block.n_rows, bool) if block.weights is None else block.weights.load_array() > 0
        mask, targets = is_weighted & ~np.isnan(predicted.reshape(block.n_rows, -1)[:, 0]), block.targets.load_array()
        if predicted.ndim == 2:
            errors[i] += int(np.count_nonzero((predicted.argmax(axis=1) != targets) & mask)), int(mask.sum())
        else:
            errors[i] += sum_exactly(np.square(predicted - targets)[mask]), int(mask.sum())
        if i == len(sizes) - 1:
            summaries.append(summarize_predictions(targets[mask], predicted[mask]))
            n_excluded += int(is_weighted.sum() - mask.sum())
            if keep_predictions:
                predictions.append(predicted)
    return _PartitionScore(sum(summaries[1:], summaries[0]), n_excluded, errors, predictions)


def _build_lazy_predictions(
    data: TrainingSet, ensemble: Ensemble, chunks: Sequence[Chunk], predictors: Sequence[_OutOfBagPredictor]
) -> Predictions:
    """Return a Dask array that reads and bins the rows again, because the blocks are released when the fit ends."""
    dataset, delayed_chunks, arrays = data.datasets[0], delay_values(chunks, "trees"), []
    for predictor, job, metadata in zip(predictors, data.jobs, data.shard_metadata, strict=True):
        task = partial(_rebin_and_predict, predictor, job, metadata, ensemble.n_trees)
        lazy_job = dataclasses.replace(job, function=task, source=delayed_chunks)
        arrays.append(build_delayed_task(lazy_job, dataset.cache_jobs))
    meta = ensemble.aggregator.transform_predictions(ensemble.aggregator.make_baseline_predictions(0), 1)
    return concatenate_delayed_rows(arrays, [partition.n_rows for partition in dataset.partitions], meta)


def _rebin_and_predict(
    predictor: _OutOfBagPredictor,
    binning_job: Job,
    expected_metadata: BlockShardMetadata,
    n_trees: int,
    context: TaskContext,
    allocator: SpillAllocator,
    chunks: Sequence[GraphValue[Chunk]],
) -> np.ndarray:
    """Bin one partition again, verify that it is unchanged, and return its out-of-bag predictions."""
    blocks, metadata = binning_job.function(context, allocator)
    if metadata != expected_metadata:
        raise DataChangedError(f"{binning_job.label} no longer returns the rows that the forest was fitted on")
    results = predictor.predict_blocks(blocks, lambda: (chunk.load_value() for chunk in chunks), [n_trees], context)
    return np.concatenate([predictions for _, _, predictions in results])
