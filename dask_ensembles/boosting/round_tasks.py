"""The block tasks that run between trees: initialize row state, update scores, compute metrics and gradients."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dask_ensembles.boosting.grower.fixed_point import count_exponents
from dask_ensembles.boosting.grower.histogram import HistogramBuilder, HistogramRequest
from dask_ensembles.boosting.grower.row_partition import PendingSplits, add_leaf_values
from dask_ensembles.boosting.history import CannotValidateError
from dask_ensembles.boosting.row_sampling import N_MAGNITUDE_BINS, RowSamplingConfig
from dask_ensembles.boosting.row_state import RowState, RowStateConfig, get_row_state, load_offsets, prefetch_all
from dask_ensembles.dataset.groups import find_group_starts
from dask_ensembles.dataset.targets import GROUP, OFFSET
from dask_ensembles.errors import InputError
from dask_ensembles.losses.base import Loss
from dask_ensembles.losses.ranking import LambdaRank
from dask_ensembles.metrics.monitoring import MonitoredMetric
from dask_ensembles.metrics.ndcg import select_weighted_rows
from dask_ensembles.model.trees import Trees
from dask_ensembles.numerics.buffers import release_pooled_memory
from dask_ensembles.numerics.exact_sum import sum_exactly
from dask_ensembles.numerics.jit import make_readonly
from dask_ensembles.runtime.base import ReduceBlocks
from dask_ensembles.runtime.reduction import KeyedSums
from dask_ensembles.runtime.spill import SpillAllocator
from dask_ensembles.training_data.blocks import Block


def initialize_row_states(reduce_blocks: ReduceBlocks, config: RowStateConfig, loss: Loss) -> np.ndarray:
    """Create each block's `RowState`. Return the total training weight, followed by the baseline terms of `loss`."""
    totals = np.atleast_1d(reduce_blocks(_InitializeRowsTask(config, loss)))
    if not totals[0] and (fraction := config.weighting.validation_fraction):
        raise CannotValidateError(f"validation_fraction={fraction} holds out every row with non-zero weight")
    if not totals[0]:
        raise InputError("no training row has a non-zero weight")
    return totals


@dataclass(frozen=True)
class _InitializeRowsTask:
    config: RowStateConfig
    loss: Loss

    def prefetch_arrays(self, block: Block) -> None:
        prefetch_all(block.targets, block.weights)

    def __call__(self, blocks: Iterable[Block], allocator: SpillAllocator) -> np.ndarray | int:
        release_pooled_memory()  # left by reading the data
        totals: np.ndarray | int = 0
        for block in blocks:
            if (state := RowState.get_or_create(block, self.config, allocator)).is_training:
                rows, offsets = state.training_rows, load_offsets(block)
                targets, weights = block.targets.load_array()[rows], state.get_weights(rows)
                terms = self.loss.compute_baseline_terms(targets, weights, 0.0 if offsets is None else offsets[rows])
                totals = totals + np.array([sum_exactly(weights), *terms], object)
        return totals


@dataclass(frozen=True)
class ReplayTreesTask:
    """A task that adds to each block's scores the baseline and those trees of `chunks` that they lack."""

    baseline: np.ndarray
    chunks: Sequence[Trees]

    def prefetch_arrays(self, block: Block) -> None:
        if (state := get_row_state(block)).n_rounds is None:
            prefetch_all(state.packed_bins, state.scores)

    def __call__(self, blocks: Iterable[Block], allocator: SpillAllocator) -> int:
        n_trees = sum(chunk.n_trees for chunk in self.chunks)
        for block in blocks:
            state = get_row_state(block)
            scores = state.scores.load_array()
            if state.n_rounds is None:
                offsets = block.auxiliary_columns[OFFSET].load_array() if OFFSET in block.auxiliary_columns else 0
                scores[:], state.n_rounds = self.baseline[:, None] + offsets, 0
            n_to_skip = state.n_rounds * state.config.n_trees
            for chunk in self.chunks:
                if n_to_skip < chunk.n_trees:
                    state.add_trees(chunk.slice_trees(max(n_to_skip, 0), chunk.n_trees), scores)
                n_to_skip -= chunk.n_trees
            state.n_rounds = n_trees // state.config.n_trees
        return 0


@dataclass(frozen=True)
class MetricMonitor:
    """The metrics of one round, accumulated by (set index, metric index). Set 0 is a sample of the training rows."""

    metrics: Sequence[MonitoredMetric]
    n_validation_sets: int
    training_metric: MonitoredMetric | None

    def accumulate_block(self, block: Block, scores: np.ndarray, sums: KeyedSums) -> None:
        """Add the block's metric terms to `sums`."""
        state, groups = get_row_state(block), block.auxiliary_columns.get(GROUP)
        for set_index, rows, metrics in self._iter_sets(block, state):
            if len(targets := block.targets.load_array()[rows]):
                group_starts = None if groups is None else find_group_starts(groups.load_array()[rows])
                weights = None if state.weights is None else state.get_weights(rows)
                raw_predictions = scores[:, rows]
                for i, metric in enumerate(metrics):
                    terms = metric.accumulate_terms(raw_predictions, targets, weights, group_starts)
                    sums[set_index, i] = sums.get((set_index, i), KeyedSums()) + terms

    def _iter_sets(
        self, block: Block, state: RowState
    ) -> Iterator[tuple[int, np.ndarray | slice, Sequence[MonitoredMetric]]]:
        """Yield the index, rows and metrics of each set that has rows in `block`."""
        if not state.is_training:
            yield block.dataset, slice(None), self.metrics
        if state.held_out_rows is not None:
            yield self.n_validation_sets, state.held_out_rows.load_array(), self.metrics
        if state.is_training and self.training_metric is not None:
            rows, mask = state.config.weighting.select_monitored_rows(block), state.training_mask
            yield 0, rows if mask is None else rows[mask.load_array()[rows]], [self.training_metric]

    def compute_values(self, sums: KeyedSums) -> tuple[float | None, list[list[float]]]:
        """Return the training metric, and the validation metrics by set."""
        validation = [
            [metric.compute_value(sums[set_index, i]) for i, metric in enumerate(self.metrics)]
            for set_index in range(1, self.n_validation_sets + 1)
        ]
        return None if self.training_metric is None else self.training_metric.compute_value(sums[0, 0]), validation


class FinishedRound(NamedTuple):
    """The trees of the previous round, with the node index and value of each leaf."""

    round_index: int
    trees: Trees
    pending_splits: PendingSplits
    leaves: np.ndarray
    values: np.ndarray

    def add_to_scores(self, state: RowState, scores: np.ndarray) -> None:
        """Add the leaf values. If every row was sampled, the row partition replaces a tree traversal."""
        if state.n_sampled == state.n_rows and not state.sample_is_copied:
            order, ranges = state.order.load_array().reshape(-1), state.apply_splits(self.pending_splits)
            add_leaf_values(make_readonly(self.leaves), make_readonly(self.values), order, ranges, scores)
        else:
            state.add_trees(self.trees, scores)
        state.n_rounds = self.round_index + 1


class GradientRequest(NamedTuple):
    """The inputs for computing a round's derivatives and drawing its row sample."""

    loss: Loss
    sampling: RowSamplingConfig
    probabilities: np.ndarray  # by gradient magnitude bin
    key: np.uint64
    root_histograms: HistogramRequest | None  # speculative, at the previous round's scales


@dataclass(frozen=True)
class StartRoundTask:
    """A task that adds `finished` to the scores, accumulates metrics, and computes the next round's derivatives.

    Besides metric terms, the result has the derivatives' "magnitudes" and "exponents" counts, and root "histograms".
    """

    finished: FinishedRound | None
    monitor: MetricMonitor | None
    request: GradientRequest | None

    def prefetch_arrays(self, block: Block) -> None:
        state = get_row_state(block)
        prefetch_all(state.packed_bins, block.targets, state.scores, state.weights)
        if state.is_training:
            prefetch_all(state.derivatives, state.order)

    def __call__(self, blocks: Iterable[Block], allocator: SpillAllocator) -> KeyedSums:
        request, sums = self.request, KeyedSums(magnitudes=np.zeros(N_MAGNITUDE_BINS, np.int64))
        roots = request.root_histograms if request else None
        builder = HistogramBuilder(roots, allocator.buffers) if roots else None
        for block in blocks:
            state = get_row_state(block)
            scores = state.scores.load_array()
            # Loaded first, so that its scratch files are mapped only once.
            all_rows = state.load_all_rows() if request and state.is_training else None
            if self.finished:
                self.finished.add_to_scores(state, scores)
            if self.monitor:
                self.monitor.accumulate_block(block, scores, sums)
            if request and all_rows:
                _compute_derivatives(request.loss, state, scores, block.targets.load_array(), all_rows.derivatives)
                _, derivatives, order, _ = request.sampling.draw_sample(
                    state, request.probabilities, request.key, block.first_row, sums["magnitudes"]
                )
                if "exponents" not in sums:
                    sums["exponents"] = np.zeros((len(derivatives), 2, 256), np.int64)
                count_exponents(derivatives, order[0, : state.n_sampled], sums["exponents"])
                if builder and roots:
                    builder.add_block_group(state.get_block_group(), state.config.get_accumulation_plan(roots.key))
        return sums + KeyedSums(histograms=builder.collect_histograms()) if builder else sums


def _compute_derivatives(loss: Loss, state: RowState, scores: np.ndarray, targets: np.ndarray, out: np.ndarray) -> None:
    """Write the weighted gradients and hessians to `out`."""
    weights = None if state.weights is None else state.weights.load_array()
    if isinstance(loss, LambdaRank) and weights is not None and not weights.all():
        assert state.group_starts is not None
        rows, group_starts = select_weighted_rows(weights, state.group_starts)  # a zero-weight row must not form pairs
        derivatives = np.empty((1, len(rows), 2), np.float32)
        loss.compute_gradients(scores[:, rows], targets[rows], derivatives, group_starts)
        out[:, rows] = derivatives
    else:
        loss.compute_gradients(scores, targets, out, state.group_starts)
    if weights is not None:
        np.multiply(out, weights[:, None], out=out, casting="same_kind")
