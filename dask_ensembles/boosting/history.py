"""The events that a boosting loop yields, and the training history that they accumulate into."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dask_ensembles.errors import InputError
from dask_ensembles.losses.base import Loss
from dask_ensembles.model.trees import TreeChunkBuilder, Trees


class StartEvent(NamedTuple):
    """The baseline prediction, and the loss with its data-dependent parameters resolved."""

    baseline: np.ndarray
    loss: Loss


class RoundEvent(NamedTuple):
    """The trees of one round."""

    trees: Trees
    round_statistics: tuple[float, ...] = ()  # only AdaBoost has any


class EvaluationEvent(NamedTuple):
    """The metric values after `n_rounds` rounds."""

    n_rounds: int
    training: float | None  # the loss on a sample of the training rows, if computed in this round
    validation: list[list[float]]  # by validation set and metric


type TrainingEvent = StartEvent | RoundEvent | EvaluationEvent


class CannotValidateError(InputError):
    """The validation split leaves the metric undefined, or leaves no training rows."""


class EarlyStoppingConfig(NamedTuple):
    """The stopping rule, which applies to the first metric of the last validation set."""

    n_iter_no_change: int
    tolerance: float  # the minimum improvement, as a fraction of the best value so far
    higher_is_better: bool


@dataclass
class TrainingHistory:
    """The trees and metrics so far, from which a loop resumes. The client and the loop each have a copy."""

    stopping: EarlyStoppingConfig | None
    start: StartEvent | None = None
    baseline: np.ndarray | None = None  # that of a checkpoint or warm start takes precedence over `start`
    chunks: list[Trees] = field(default_factory=list)
    round_statistics: list[tuple[float, ...]] = field(default_factory=list)
    n_rounds: int = 0
    n_warm_start_rounds: int = 0
    validation: list[list[list[float]]] = field(default_factory=list)  # by round, from `n_warm_start_rounds`
    training: list[list[float]] = field(default_factory=list)  # [round, loss] pairs
    last_evaluated_round: int = -1
    _best: tuple[int, float, int] = (0, np.inf, 0)  # the round, its loss, and the `validation` entries scanned

    def copy(self) -> TrainingHistory:
        """Return an independent history, with the trees merged into few chunks."""
        return dataclasses.replace(
            self,
            chunks=TreeChunkBuilder(self.chunks).build_chunks(),
            round_statistics=list(self.round_statistics),
            validation=list(self.validation),
            training=list(self.training),
        )

    def record_event(self, event: TrainingEvent) -> None:
        """Apply `event`. Metrics that a checkpoint already holds are not appended again."""
        if isinstance(event, StartEvent):
            self.start = event
            self.baseline = event.baseline if self.baseline is None else self.baseline
        elif isinstance(event, RoundEvent):
            self.chunks.append(event.trees)
            self.round_statistics += [event.round_statistics] if event.round_statistics else []
            self.n_rounds += 1
        else:
            self.last_evaluated_round = event.n_rounds
            if event.validation and event.n_rounds == self.n_warm_start_rounds + len(self.validation):
                self.validation.append(event.validation)
            if event.training is not None and (not self.training or self.training[-1][0] < event.n_rounds):
                self.training.append([event.n_rounds, event.training])

    def record_new_events(self, events: Iterator[TrainingEvent]) -> Iterator[TrainingEvent]:
        """Record and yield `events`, skipping repeats: the runtime counts every yielded item as progress."""
        for event in events:
            if not isinstance(event, EvaluationEvent) or event.n_rounds > self.last_evaluated_round:
                self.record_event(event)
                yield event

    @property
    def best_round(self) -> int:
        """The round count with the best validation metric, or `n_rounds` without early stopping."""
        if self.stopping is None:
            return self.n_rounds
        best_round, best_loss, n_scanned = self._best
        for n_rounds, metrics in enumerate(self.validation[n_scanned:], self.n_warm_start_rounds + n_scanned):
            if np.isnan(loss := -metrics[-1][0] if self.stopping.higher_is_better else metrics[-1][0]):
                raise CannotValidateError(
                    "the validation rows do not define the metric: they have zero weight, or only one class. "
                    "Increase validation_fraction, or pass an eval_set"
                )
            if n_rounds > 0 and (not best_round or loss < best_loss - self.stopping.tolerance * abs(best_loss)):
                best_round, best_loss = n_rounds, loss
        self._best = best_round, best_loss, len(self.validation)
        return best_round or self.n_rounds

    @property
    def best_loss(self) -> float:
        """The metric at the last computed `best_round`, signed so that lower is better."""
        return self._best[1]

    @property
    def should_stop(self) -> bool:
        """Whether `n_iter_no_change` rounds have passed since the best one."""
        return self.stopping is not None and self.n_rounds - self.best_round >= self.stopping.n_iter_no_change
