"""Train AdaBoost models: SAMME for classification, and AdaBoost.R2 for regression."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from dask_ensembles.boosting.adaboost_tasks import (
    AdaBoostLoss,
    InitializeRootsTask,
    SumWeightsTask,
    UpdateWeightsTask,
    WeightedErrorTask,
)
from dask_ensembles.boosting.driver import (
    BoostingDriver,
    EvalsResult,
    build_row_weighting,
    can_pack_features,
    get_validation_set_names,
    restore_history,
)
from dask_ensembles.boosting.grower.fixed_point import choose_scales
from dask_ensembles.boosting.grower.grower import GrowerConfig, TreeGrower
from dask_ensembles.boosting.grower.histogram import GRADIENT, HESSIAN
from dask_ensembles.boosting.grower.histogram_layout import HistogramLayout
from dask_ensembles.boosting.grower.nodes import GrownTrees, SplitConstraints
from dask_ensembles.boosting.history import (
    EarlyStoppingConfig,
    EvaluationEvent,
    RoundEvent,
    TrainingEvent,
    TrainingHistory,
)
from dask_ensembles.boosting.round_tasks import MetricMonitor, initialize_row_states
from dask_ensembles.boosting.row_state import RowStateConfig
from dask_ensembles.errors import InputError
from dask_ensembles.fit_context import FitContext
from dask_ensembles.losses.regression import SquaredError
from dask_ensembles.metrics.monitoring import ACCURACY
from dask_ensembles.model.aggregators import MEDIAN, VOTES, WeightedMedianAggregator, WeightedVoteAggregator
from dask_ensembles.model.ensemble import Aggregator, Ensemble
from dask_ensembles.model.trees import Trees
from dask_ensembles.numerics.keyed_random import RandomStream, make_key
from dask_ensembles.runtime.base import ReduceBlocks
from dask_ensembles.training_data.training_set import TrainingSet

ROUND_ERROR, ROUND_WEIGHT, ROUND_MAX_ERROR = range(3)  # the columns of the round statistics
RANDOM_ERROR_TOLERANCE = 1e-6  # votes are float32, so reweighting leaves the last learner only this close to random
MIN_ERROR = 1e-300
ROUNDING_RATIO = 1e-6  # a maximum error below this fraction of the range of a learner's leaf values is rounding
RESAMPLING_ATTEMPTS = 20  # one bad sample does not show that no learner beats random guessing


@dataclass(frozen=True)
class AdaBoostConfig:
    """The parameters of an AdaBoost fit."""

    n_rounds: int
    learning_rate: float
    max_depth: int
    min_samples_leaf: int
    resample: bool
    loss: AdaBoostLoss
    criterion: str | None  # None for regression
    validation_fraction: float  # 0 if there is no internal split
    stopping: EarlyStoppingConfig | None


class AdaBoostResult(NamedTuple):
    """A fitted ensemble and its training curves."""

    ensemble: Ensemble
    round_statistics: np.ndarray  # (n_rounds, 3)
    evals_result: EvalsResult


def train_adaboost(
    context: FitContext,
    config: AdaBoostConfig,
    previous_statistics: Sequence[tuple[float, ...]],
    previous_layout: np.ndarray | None,
) -> AdaBoostResult:
    """Fit a model. A warm start passes the round statistics and the bin layout of the model that it continues."""
    data, layout, n_roots = context.data, context.data.schema.layout, context.data.n_classes or 1
    weighting = build_row_weighting(context, None, config.validation_fraction)
    set_names = get_validation_set_names(context, weighting)
    grower_config = GrowerConfig(
        layout=layout,
        seed=weighting.seed,
        n_rows=data.n_rows,
        n_roots=n_roots,
        max_depth=config.max_depth,
        constraints=SplitConstraints(min_samples_leaf=config.min_samples_leaf),
        monotonic_signs=np.zeros(len(layout), np.int64),
        features_per_node=len(layout),
        class_criterion=config.criterion,
    )
    row_config = RowStateConfig(weighting, layout, n_roots, 1, can_pack_features(context))
    has_new_bins = previous_layout is not None and not np.array_equal(previous_layout, layout)
    loop = _AdaBoostLoop(config, row_config, grower_config, len(set_names), has_new_bins)
    driver = BoostingDriver(
        context, "Boosting", loop, partial(_build_aggregator, data), config.n_rounds, [ACCURACY.name], set_names
    )
    history = restore_history(context, config.stopping)
    history.round_statistics = history.round_statistics or list(previous_statistics)
    ensemble = driver.run_rounds(history)
    if ensemble.n_rounds < config.n_rounds:
        if history.should_stop or ensemble.n_rounds < history.n_rounds:
            reason = "no later round had a better validation accuracy"
        elif history.round_statistics[-1][ROUND_ERROR]:
            reason = "a learner was no better than random guessing"
        else:
            reason = "a learner had zero training error"
        context.progress.record_message(f"Kept {ensemble.n_rounds} rounds: {reason}.")
    statistics = np.array(history.round_statistics[: ensemble.n_rounds])
    return AdaBoostResult(ensemble, statistics, driver.get_evals_result(history))


def _build_aggregator(data: TrainingSet, history: TrainingHistory, n_rounds: int) -> Aggregator:
    if data.classes is not None:
        return WeightedVoteAggregator(data.schema, data.classes, VOTES, np.zeros(len(data.classes)))
    weights = np.array(history.round_statistics[:n_rounds])[:, ROUND_WEIGHT]
    return WeightedMedianAggregator(data.schema, None, MEDIAN, np.zeros(n_rounds), weights=weights)


@dataclass(frozen=True)
class _AdaBoostLoop:
    """The training loop. It accesses the data only through `reduce_blocks`, in process and on a scheduler."""

    config: AdaBoostConfig
    row_config: RowStateConfig
    grower_config: GrowerConfig
    n_validation_sets: int
    has_new_bins: bool  # whether a warm start extended the schema

    def __call__(self, history: TrainingHistory, reduce_blocks: ReduceBlocks) -> Iterator[TrainingEvent]:
        return history.record_new_events(self._generate_events(history, reduce_blocks))

    @property
    def _random_error(self) -> float:
        """The weighted error of random guessing, which a learner must beat."""
        return 1 - 1 / self.grower_config.n_roots if self.config.loss.is_classification else 0.5

    def _generate_events(self, history: TrainingHistory, reduce_blocks: ReduceBlocks) -> Iterator[TrainingEvent]:
        config, loss, grower_config = self.config, self.config.loss, self.grower_config
        total_weight, _, target_sum = initialize_row_states(reduce_blocks, self.row_config, SquaredError())
        target_mean, grower = float(target_sum / total_weight), TreeGrower(grower_config, reduce_blocks)
        layout = HistogramLayout.build_from_features(grower_config.layout, np.arange(len(grower_config.layout)))
        monitor = MetricMonitor([ACCURACY], self.n_validation_sets, None)
        first_unsent, learners = (
            0,
            [chunk.slice_trees(i, i + 1) for chunk in history.chunks for i in range(chunk.n_trees)],
        )
        while True:
            round_index, statistics = history.n_rounds, history.round_statistics[first_unsent:]
            updates = [(row[ROUND_WEIGHT], row[ROUND_MAX_ERROR]) for row in statistics]
            sums = reduce_blocks(UpdateWeightsTask(loss, first_unsent, learners, updates, monitor))
            yield EvaluationEvent(round_index, *monitor.compute_values(sums))
            if history.should_stop or round_index >= config.n_rounds:
                return
            if round_index > history.n_warm_start_rounds and not 0 < statistics[-1][ROUND_ERROR] < self._random_error:
                return
            max_log_weight, draws_per_weight = sums["max_log_weight"].value, None
            if config.resample:
                draws_per_weight = float(sums["n_rows"] / reduce_blocks(SumWeightsTask(loss, max_log_weight)))
            for attempt in range(RESAMPLING_ATTEMPTS if config.resample and loss.is_classification else 1):
                key = make_key(grower_config.seed, RandomStream.RESAMPLING, round_index, attempt)
                exponents = reduce_blocks(InitializeRootsTask(loss, max_log_weight, draws_per_weight, key, target_mean))
                scales = choose_scales(exponents).repeat(grower_config.n_roots, axis=0)
                learner = self._build_learner(grower.grow_trees(round_index, layout, scales), target_mean)
                error, max_error = self._evaluate_learner(learner, max_log_weight, reduce_blocks)
                if error < self._random_error - RANDOM_ERROR_TOLERANCE:
                    break
            else:
                if round_index:
                    return
                if loss.is_classification:
                    raise InputError(
                        f"the first learner is no better than random guessing with max_depth={config.max_depth}; "
                        "increase max_depth, or use other features"
                    )
            weight = self._compute_estimator_weight(error, history)
            if loss.is_classification:
                learner = learner._replace(values=learner.values * np.float32(weight))
            first_unsent, learners = round_index, [learner]
            yield RoundEvent(learner, (error, weight, max_error))

    def _build_learner(self, grown: GrownTrees, target_mean: float) -> Trees:
        """Return one tree, whose leaves hold the mean target or a one-hot vote for the class with most weight."""
        layout, n_classes = self.grower_config.layout, self.grower_config.n_roots
        if not self.config.loss.is_classification:
            values = target_mean + grown.leaf_values[:, None]
            return grown.build_trees(1, layout, values, grown.get_leaf_sums(HESSIAN))
        leaves_by_class = np.argsort(grown.nodes["tree"][grown.leaves], kind="stable").reshape(n_classes, -1)
        weights = grown.get_leaf_sums(GRADIENT)[leaves_by_class]
        votes, leaf_weights = np.zeros((len(grown.leaves), n_classes)), np.zeros(len(grown.leaves))
        votes[leaves_by_class[0], weights.argmax(axis=0)] = 1
        leaf_weights[leaves_by_class[0]] = weights.sum(axis=0) / (weights.sum() or 1)
        return grown.build_trees(1, layout, votes, leaf_weights)

    def _evaluate_learner(
        self, learner: Trees, max_log_weight: float, reduce_blocks: ReduceBlocks
    ) -> tuple[float, float]:
        """Return the learner's weighted mean loss, and the maximum error that normalizes it."""
        make_task, max_error = partial(WeightedErrorTask, self.config.loss, max_log_weight, learner), 1.0
        if not self.config.loss.is_classification:
            max_error = reduce_blocks(make_task(1.0))["max_error"].value
        sums = reduce_blocks(make_task(max_error))
        if not sums["max_error"].value or (self.has_new_bins and max_error < ROUNDING_RATIO * np.ptp(learner.values)):
            return 0.0, max_error
        return max(float(sums["loss"] / sums["weight"]), MIN_ERROR), max_error

    def _compute_estimator_weight(self, error: float, history: TrainingHistory) -> float:
        random_error = self._random_error
        if not 0 < error < random_error:  # the last learner; with zero error it must outvote all the others
            return 1 + sum(row[ROUND_WEIGHT] for row in history.round_statistics)
        return self.config.learning_rate * math.log((1 - error) / error * random_error / (1 - random_error))
