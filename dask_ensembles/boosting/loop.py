"""The gradient boosting loop. It accesses the data only through `reduce_blocks`, in process and on a scheduler."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dask_ensembles.boosting.grower.constraints import enforce_monotonicity
from dask_ensembles.boosting.grower.fixed_point import choose_scales
from dask_ensembles.boosting.grower.grower import GrowerConfig, TreeGrower, compute_nodes_per_batch
from dask_ensembles.boosting.grower.histogram import COUNT, HESSIAN, HistogramRequest
from dask_ensembles.boosting.grower.histogram_layout import HistogramLayout
from dask_ensembles.boosting.grower.nodes import GrownTrees
from dask_ensembles.boosting.history import EvaluationEvent, RoundEvent, StartEvent, TrainingEvent, TrainingHistory
from dask_ensembles.boosting.leaf_refit import (
    APPROXIMATE_DIGIT_BITS,
    EXACT_DIGIT_BITS,
    LeafResiduals,
    PinballLoss,
    RootResiduals,
)
from dask_ensembles.boosting.round_tasks import (
    FinishedRound,
    GradientRequest,
    MetricMonitor,
    ReplayTreesTask,
    StartRoundTask,
    initialize_row_states,
)
from dask_ensembles.boosting.row_sampling import RowSamplingConfig
from dask_ensembles.boosting.row_state import RowStateConfig
from dask_ensembles.losses.base import Loss
from dask_ensembles.metrics.monitoring import MonitoredMetric, resolve_scoring
from dask_ensembles.model.ensemble import LOG_ODDS
from dask_ensembles.numerics.keyed_random import RandomStream, draw_fractions, make_key
from dask_ensembles.runtime.base import ReduceBlocks

TRAINING_LOSS_INTERVAL = 10  # in rounds
MAX_EXACT_REFIT_ROWS = 10_000


@dataclass(frozen=True)
class BoostingConfig:
    """The parameters of one run of the loop, with every default resolved."""

    loss: Loss
    has_intercept: bool
    row_config: RowStateConfig
    grower_config: GrowerConfig
    n_rounds: int
    learning_rate: float
    sampling: RowSamplingConfig
    features: np.ndarray  # the indices of those that trees may split on
    features_per_tree: int
    metrics: Sequence[MonitoredMetric]
    n_validation_sets: int


def run_boosting_loop(
    config: BoostingConfig, history: TrainingHistory, reduce_blocks: ReduceBlocks
) -> Iterator[TrainingEvent]:
    """Yield the events that follow `history`, which is updated in place."""
    return history.record_new_events(_generate_events(config, history, reduce_blocks))


def _generate_events(
    config: BoostingConfig, history: TrainingHistory, reduce_blocks: ReduceBlocks
) -> Iterator[TrainingEvent]:
    total_weight, *baseline_totals = initialize_row_states(reduce_blocks, config.row_config, config.loss)
    if history.start is None:
        yield _fit_baseline(config, float(total_weight), np.array(baseline_totals), reduce_blocks)
    assert history.start is not None and history.baseline is not None
    reduce_blocks(ReplayTreesTask(history.baseline, history.chunks))

    loss, sampling, grower = history.start.loss, config.sampling, TreeGrower(config.grower_config, reduce_blocks)
    n_outputs, n_rows = config.grower_config.n_roots, config.grower_config.n_rows
    full_layout = HistogramLayout.build_from_features(config.row_config.layout, config.features)
    metrics = [metric.replace_loss(loss) for metric in config.metrics]
    training_metric = resolve_scoring("loss", loss, max(n_outputs, 2) if loss.aggregation_type == LOG_ODDS else 0)
    finished, probabilities = None, sampling.compute_probabilities(None)
    scales: np.ndarray | None = None
    while True:
        round_index = history.n_rounds
        is_last = round_index >= config.n_rounds
        layout = _sample_features(config, round_index) or full_layout
        roots = np.arange(min(n_outputs, compute_nodes_per_batch(layout, n_rows)))
        # The previous round's probabilities and scales rarely change, so one task speculatively builds the roots too.
        request = GradientRequest(
            loss.prepare_round(round_index) if isinstance(loss, PinballLoss) else loss,
            sampling,
            probabilities,
            make_key(config.grower_config.seed, RandomStream.ROW_SAMPLING, round_index),
            None if scales is None else HistogramRequest(layout.key, roots, scales, n_rows),
        )
        reports_loss = is_last or round_index % TRAINING_LOSS_INTERVAL == 0
        monitor = MetricMonitor(metrics, config.n_validation_sets, training_metric if reports_loss else None)
        sums = reduce_blocks(StartRoundTask(finished, monitor, None if is_last else request))
        yield EvaluationEvent(round_index, *monitor.compute_values(sums))
        if history.should_stop or is_last:
            return
        if sampling.is_gradient_based:
            probabilities = sampling.compute_probabilities(sums["magnitudes"])
            if not np.array_equal(probabilities, request.probabilities):
                sums = reduce_blocks(StartRoundTask(None, None, request._replace(probabilities=probabilities)))
        previous_scales, scales = scales, choose_scales(sums["exponents"])
        has_roots = previous_scales is not None and np.array_equal(previous_scales[roots], scales[roots])
        grown = grower.grow_trees(round_index, layout, scales, sums["histograms"] if has_roots else None)
        pending_splits = grower.take_pending_splits()
        if isinstance(loss, PinballLoss):
            residuals = LeafResiduals(float(scales[0, HESSIAN]), grown.leaves, pending_splits)
            values = config.learning_rate * _refit_leaves(config.grower_config, loss, grown, residuals, reduce_blocks)
            pending_splits = residuals.drop_pending_splits().pending_splits
        else:
            values = config.learning_rate * grown.leaf_values
        trees = grown.build_trees(n_outputs, config.row_config.layout, values[:, None], grown.get_leaf_sums(HESSIAN))
        finished = FinishedRound(round_index, trees, pending_splits, grown.leaves, values)
        yield RoundEvent(trees)


def _fit_baseline(
    config: BoostingConfig, total_weight: float, totals: np.ndarray, reduce_blocks: ReduceBlocks
) -> StartEvent:
    loss = config.loss
    if isinstance(loss, PinballLoss):
        baseline, loss = loss.fit_baseline(reduce_blocks, RootResiduals(2.0 ** (61 - np.frexp(total_weight)[1])))
    else:
        baseline, loss = loss.compute_baseline(totals), loss.adapt_to_totals(totals)
    return StartEvent(np.zeros(config.grower_config.n_roots) + baseline * config.has_intercept, loss)


def _sample_features(config: BoostingConfig, round_index: int) -> HistogramLayout | None:
    """Return the histogram layout of the features drawn for this round, or None if it uses all of them."""
    if config.features_per_tree == len(config.features):
        return None
    key = make_key(config.grower_config.seed, RandomStream.TREE_FEATURES, round_index)
    drawn = np.argsort(draw_fractions(key, config.features))[: config.features_per_tree]
    return HistogramLayout.build_from_features(config.row_config.layout, config.features[np.sort(drawn)])


def _refit_leaves(
    config: GrowerConfig, loss: PinballLoss, grown: GrownTrees, residuals: LeafResiduals, reduce_blocks: ReduceBlocks
) -> np.ndarray:
    """Return the leaf values that minimize `loss` within the constraints, before the learning rate."""
    counts = grown.nodes["sums"][grown.leaves, COUNT]
    digit_bits = EXACT_DIGIT_BITS if counts.sum() <= MAX_EXACT_REFIT_ROWS else APPROXIMATE_DIGIT_BITS
    values = loss.refit_leaves(reduce_blocks, residuals, digit_bits)
    values = values.clip(-config.constraints.max_delta_step, config.constraints.max_delta_step)
    values[(counts < config.constraints.min_samples_leaf) & (len(values) > 1)] = 0
    return enforce_monotonicity(grown, values, config.monotonic_signs) if config.monotonic_signs.any() else values
