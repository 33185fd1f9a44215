"""Predict the rows that a fold holds out, from the blocks that the workers already store."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from dask_ensembles.dataset.partitions import Partition
from dask_ensembles.errors import InputError
from dask_ensembles.fit_context import FitContext
from dask_ensembles.forest.bootstrap import BlockSampler, BootstrapConfig
from dask_ensembles.meta.voting import NativeEstimator, fit_native_member
from dask_ensembles.metrics.summary import MetricSummary
from dask_ensembles.model.composite_input import (
    adapt_composite_input,
    build_block_job,
    iter_block_inputs,
)
from dask_ensembles.model.encoding import EncodedRows
from dask_ensembles.model.ensemble import Ensemble
from dask_ensembles.model.prediction.predictor import Predictor
from dask_ensembles.runtime.base import TaskContext
from dask_ensembles.training_data.blocks import Block
from dask_ensembles.training_data.folds import Folds, exclude_fold


class HeldOutRows(NamedTuple):
    """The held-out rows of one block, with their raw predictions."""

    row_indices: np.ndarray  # in the whole training set
    inputs: EncodedRows
    raw_predictions: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


def evaluate_fold[E: NativeEstimator](
    context: FitContext,
    folds: Folds,
    fold: int,
    estimator: E,
    build_summarizer: Callable[[E], Callable[[HeldOutRows], MetricSummary]],
) -> tuple[E, MetricSummary]:
    """Fit a clone of `estimator` without `fold`, and return it with the metric summary of the rows in `fold`."""
    seed = context.checkpoint.seed
    with exclude_fold(context.runtime, context.data, folds, fold) as training_data:
        model = fit_native_member(context._replace(data=training_data), estimator, seed)
    all_rows = BootstrapConfig.build_from_training_set(context.data, seed, None, replace=False)
    summaries = predict_held_out(context, folds, fold, model.ensemble_, all_rows, build_summarizer(model))
    if (first_summary := next(summaries, None)) is None:
        raise InputError(f"fold {fold} contains no row with non-zero weight")
    return model, sum(summaries, first_summary)


def predict_held_out[T](
    context: FitContext,
    folds: Folds,
    fold: int,
    ensemble: Ensemble,
    sampling: BootstrapConfig,
    postprocess: Callable[[HeldOutRows], T],
) -> Iterator[T]:
    """Yield, in any order, `postprocess` of each block's rows that are both in `fold` and in sample 0 of `sampling`."""
    runtime, data, aggregator = context.runtime, context.data, ensemble.aggregator
    predictor, offsets = Predictor.broadcast_ensemble(runtime, ensemble), sampling.get_partition_offsets(data)
    task = _HeldOutPredictionTask(predictor, data.blocks.name, folds, fold, sampling, postprocess)
    jobs = [
        build_block_job(
            data, i, aggregator, partial(task, i, partition, offsets[i]), {folds.name: [i], **predictor.dependencies}
        )
        for i, partition in enumerate(data.datasets[0].partitions)
    ]
    try:
        for _, results in runtime.run_jobs(jobs):
            yield from results
    finally:
        predictor.release_chunks(runtime)


@dataclass(frozen=True)
class _HeldOutPredictionTask[T]:
    """Predicts the held-out rows of one partition, and returns one postprocessed result per non-empty block."""

    predictor: Predictor
    blocks_name: str
    folds: Folds
    fold: int
    sampling: BootstrapConfig
    postprocess: Callable[[HeldOutRows], T]

    def __call__(self, index: int, partition: Partition, offsets: np.ndarray, context: TaskContext) -> list[T]:
        aggregator, results = self.predictor.aggregator, []
        blocks: list[Block] = context.apply_to_shard(self.blocks_name, index, copy)
        masks, bootstrap = self.folds.get_held_out_masks(self.fold, blocks, context), self.sampling.draw_bootstrap(0)
        block_inputs = iter_block_inputs(aggregator, partition, blocks, context)
        for block, mask, all_inputs in zip(blocks, masks, block_inputs, strict=True):
            weights = BlockSampler(block, offsets, self.sampling).compute_weights(bootstrap)
            if len(rows := np.flatnonzero(mask & (weights > 0))):
                inputs, targets = all_inputs.take_rows(rows), block.targets.load_array()[rows]
                raw = self.predictor.predict_rows(adapt_composite_input(aggregator, inputs), context)
                held_out = HeldOutRows(block.first_row + rows, inputs, raw, targets, weights[rows])
                results.append(self.postprocess(held_out))
        return results
