"""The client side of gradient boosting and AdaBoost: set up a loop, then handle its progress and checkpoints."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from dask_ensembles.boosting.auto_parameters import TrialResult
from dask_ensembles.boosting.history import (
    EarlyStoppingConfig,
    EvaluationEvent,
    RoundEvent,
    TrainingEvent,
    TrainingHistory,
)
from dask_ensembles.boosting.row_state import RowWeighting
from dask_ensembles.boosting.validation_groups import select_validation_groups
from dask_ensembles.fit_context import ClassWeight, FitContext, resolve_class_weights
from dask_ensembles.metrics.registry import convert_value
from dask_ensembles.model.ensemble import Aggregator, Ensemble
from dask_ensembles.model.trees import TreeChunkBuilder, take_first_trees
from dask_ensembles.runtime.base import BlockTask, ReduceBlocks
from dask_ensembles.training_data.blocks import CLASS_ROW_COUNT
from dask_ensembles.training_data.training_set import SMALL_MEAN_WEIGHT

MIN_PACKED_ROWS = 50_000  # with fewer rows, unpacking joint histograms costs more than packing saves

type EvalsResult = dict[str, dict[str, list[float]]]  # by validation set, metric and round


class RoundReport(NamedTuple):
    """The argument of a boosting estimator's `callback`.

    Attributes
    ----------
    n_rounds : int
        The number of rounds in the model so far.
    metrics : dict of str to dict of str to float
        The current values, by validation set name and metric name.
    """

    n_rounds: int
    metrics: dict[str, dict[str, float]]


@dataclass(frozen=True)
class BoostingDriver:
    """One run of a boosting loop, which executes on the runtime and sends its events to the client."""

    context: FitContext
    phase_name: str
    loop: Callable[[TrainingHistory, ReduceBlocks], Iterator[TrainingEvent]]
    build_aggregator: Callable[[TrainingHistory, int], Aggregator]  # for the first n rounds of a history
    n_rounds: int
    metric_names: Sequence[str]
    set_names: Sequence[str]  # of the validation sets
    training_metric: str = ""

    def run_rounds(
        self,
        history: TrainingHistory,
        callback: Callable[[RoundReport], object] | None = None,
        trials: Sequence[TrialResult] | None = None,
    ) -> Ensemble:
        """Extend `history` until the loop ends, and return the best ensemble. Checkpoints also store `trials`."""

        def take_snapshot() -> tuple[Ensemble, dict[str, object]] | None:
            state: dict[str, object] = {
                "facts": history.round_statistics,
                "validation": history.validation,
                "training": history.training,
            }
            if trials is not None:
                state["trials"] = list(trials)
            return (self._build_ensemble(history, history.n_rounds), state) if history.n_rounds else None

        context, n_initial_rounds = self.context, history.n_rounds
        with (
            context.checkpoint.save_periodically(take_snapshot) as save_if_due,
            context.progress.track_phase(self.phase_name, self.n_rounds, "trees", n_initial_rounds) as phase,
        ):
            for event in context.runtime.run_loop(context.data.blocks, lambda: partial(self.loop, history.copy())):
                history.record_event(event)
                if isinstance(event, RoundEvent):
                    phase.advance_steps()
                    save_if_due()
                elif isinstance(event, EvaluationEvent):
                    phase.advance_steps(0, self._format_metric(event))
                    if callback and event.n_rounds > n_initial_rounds and callback(self._build_report(event)):
                        context.progress.record_message(f"The callback stopped the fit after {event.n_rounds} rounds.")
                        break
        return self._build_ensemble(history, history.best_round)

    def get_evals_result(self, history: TrainingHistory) -> EvalsResult:
        """Return each metric of each validation set after each round."""
        return {
            set_name: {
                metric: [convert_value(metric, values[i][j]) for values in history.validation[1:]]
                for j, metric in enumerate(self.metric_names)
            }
            for i, set_name in enumerate(self.set_names)
        }

    def _build_ensemble(self, history: TrainingHistory, n_rounds: int) -> Ensemble:
        aggregator = self.build_aggregator(history, n_rounds)
        chunks = take_first_trees(history.chunks, n_rounds * aggregator.trees_per_round)
        return Ensemble(aggregator, TreeChunkBuilder(chunks).build_chunks())

    def _build_report(self, event: EvaluationEvent) -> RoundReport:
        metrics = {
            set_name: {name: convert_value(name, value) for name, value in zip(self.metric_names, values, strict=True)}
            for set_name, values in zip(self.set_names, event.validation, strict=True)
        }
        return RoundReport(event.n_rounds, metrics)

    def _format_metric(self, event: EvaluationEvent) -> str:
        if event.validation:
            name = self.metric_names[0]
            return f"validation {name} {convert_value(name, event.validation[-1][0]):.5g}"
        return "" if event.training is None else f"training {self.training_metric} {event.training:.5g}"


def build_row_weighting(
    context: FitContext, class_weight: ClassWeight, validation_fraction: float, draw: int = 0
) -> RowWeighting:
    """Resolve `class_weight` and the internal validation split. Each `draw` holds out different rows."""
    data, class_weights = context.data, None
    if class_weight and data.classes is not None:
        class_weights = resolve_class_weights(class_weight, data.classes, data.class_weight_totals)
        mean_weight = class_weights @ data.class_weight_totals * data.weight_scale / data.weighted_row_count
        if max(class_weights.max(), mean_weight) < SMALL_MEAN_WEIGHT:  # rescaled like small sample weights
            class_weights = np.ldexp(class_weights, -math.frexp(mean_weight)[1])
    seed, class_counts = context.checkpoint.seed, data.cumulative_class_totals[:, :, CLASS_ROW_COUNT]
    weighting = RowWeighting(seed, class_weights, data.weight_scale, validation_fraction, class_counts, draw)
    return select_validation_groups(partial(reduce_blocks_once, context), data, weighting)


def get_validation_set_names(context: FitContext, weighting: RowWeighting) -> list[str]:
    """Return the keys of `evals_result_`: the user's validation sets, then any internal split."""
    names = [f"validation_{i}" for i in range(len(context.data.datasets) - 1)]
    return [*names, "held_out"] if weighting.validation_fraction else names


def can_pack_features(context: FitContext) -> bool:
    """Return whether to pack features. Packing changes no tree, but needs memory for a second copy of the bins."""
    data, runtime = context.data, context.runtime
    return (
        data.n_rows >= MIN_PACKED_ROWS
        and 2 * data.blocks.expected_bytes < runtime.get_budget_per_thread() * runtime.count_threads()
    )


def restore_history(context: FitContext, stopping: EarlyStoppingConfig | None, resumes: bool = True) -> TrainingHistory:
    """Return the history of the checkpoint if `resumes`, else that of the warm start, else an empty one."""
    ensemble, state = (context.checkpoint.ensemble, context.checkpoint.state) if resumes else (None, {})
    if (ensemble := ensemble or context.warm_start_model) is None:
        return TrainingHistory(stopping)
    return TrainingHistory(
        stopping,
        baseline=ensemble.aggregator.baseline,
        chunks=list(ensemble.tree_chunks),
        round_statistics=list(state.get("facts", [])),
        n_rounds=ensemble.n_rounds,
        n_warm_start_rounds=0 if context.warm_start_model is None else context.warm_start_model.n_rounds,
        validation=list(state.get("validation", [])),
        training=list(state.get("training", [])),
    )


def reduce_blocks_once[T](context: FitContext, task: BlockTask[T]) -> T:
    """Sum `task` over all blocks, outside a training loop."""
    with context.checkpoint.save_periodically(lambda: None):  # an error between two trials still saves the first
        return next(context.runtime.run_loop(context.data.blocks, lambda: partial(_yield_reduction, task)))


def _yield_reduction[T](task: BlockTask[T], reduce_blocks: ReduceBlocks) -> Iterator[T]:
    yield reduce_blocks(task)
