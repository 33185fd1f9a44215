"""Resolve the "auto" parameters of gradient boosting. The rules depend only on the size and shape of the data.

With an integer `n_estimators`, the others take `DEFAULT_PARAMETERS`. Otherwise the fit is tuned, and finds its round
count from the user's validation rows, from an internal validation split or, if rows are too few for one, from trials.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dask_ensembles.boosting.grower.grower import DEPTHWISE, LEAFWISE, SYMMETRIC
from dask_ensembles.boosting.row_sampling import GRADIENT_SAMPLING, UNIFORM
from dask_ensembles.losses.base import CustomLoss, Loss
from dask_ensembles.model.ensemble import LOG_ODDS

type Settings = dict[str, Any]  # parameter values by name, as in `settings_`

DEFAULT_PARAMETERS: Settings = {
    "n_estimators": 100,
    "learning_rate": 0.1,
    "grow_policy": DEPTHWISE,
    "max_depth": 6,
    "max_leaf_nodes": None,
    "min_samples_leaf": 20,
    "l2_regularization": 1.0,
    "max_delta_step": None,
    "sampling": UNIFORM,
    "subsample": 1.0,
    "max_features": 1.0,
    "categorical_encoding": "auto",
    "validation_fraction": 0.1,
    "n_iter_no_change": 10,
}
ROUND_COUNT_PARAMETERS = "n_estimators", "validation_fraction", "n_iter_no_change"  # the others affect each tree
SEARCHED_PARAMETERS = "max_depth", "categorical_encoding"
DEFAULT_LEAF_COUNT, DEFAULT_GRADIENT_SUBSAMPLE = 31, 0.25
TINY, SMALL, MEDIUM, LARGE = 100, 10_000, 100_000, 1_000_000  # row counts
TARGET_SAMPLE_ROWS = 2_000_000
TRIAL_LEARNING_RATE, MIN_LEARNING_RATE = 0.15, 0.02
FINAL_FIT_FACTOR = 1.2  # with all rows and a lower learning rate, the final fit overfits later than a trial


class DataShape(NamedTuple):
    """The properties of the data that the rules use."""

    n_rows: int
    n_outputs: int
    has_validation: bool
    has_high_cardinality: bool


class TrialResult(NamedTuple):
    """The best round of a tuning trial, and its validation loss."""

    n_rounds: int  # 0 if the validation rows do not define the metric
    loss: float


@dataclass(frozen=True)
class AutoParameterResolver:
    """The rules for one fit: which trials to run, and the final settings given their results."""

    provided: Settings  # the parameters that are not "auto"
    shape: DataShape
    loss: Loss

    def plan_trials(self) -> list[Settings]:
        """Return the settings of each trial. Trials with the same "draw" hold out the same rows."""
        n_rows, provided = self.shape.n_rows, self.provided
        if "n_estimators" in provided or "early_stopping" in provided or self.shape.has_validation:
            return []
        if not (self._has_metric and TINY <= n_rows < LARGE):
            return []
        rate = max(TRIAL_LEARNING_RATE * (1 if n_rows < MEDIUM else 1.5), provided.get("learning_rate", 0))
        settings = self._apply_provided(self._get_tuned_defaults() | {"n_iter_no_change": 20})
        settings |= {"n_estimators": self._max_rounds // 2, "learning_rate": rate}
        has_fixed_size = {"max_depth", "max_leaf_nodes"} & provided.keys() or settings["grow_policy"] == LEAFWISE
        searches_encoding = self.shape.has_high_cardinality and settings["categorical_encoding"] == "auto"
        variants = [settings | {"categorical_encoding": "statistics"} if searches_encoding else settings]
        if not has_fixed_size and n_rows < MEDIUM:
            variants.append(variants[0] | {"max_depth": 4})
        if searches_encoding:
            variants.append(settings)
        return [variant | {"draw": draw} for variant in variants for draw in range(3 if n_rows < SMALL else 1)]

    def resolve_parameters(self, results: Sequence[TrialResult]) -> Settings:
        """Return the settings of the final fit, given one result for each planned trial."""
        provided, shape = self.provided, self.shape
        stops_early = "validation_fraction" in provided or "n_iter_no_change" in provided
        stops_early |= shape.has_validation and self._has_metric
        if "n_estimators" in provided:
            settings = self._apply_provided(DEFAULT_PARAMETERS | {"max_delta_step": self.loss.max_safe_step})
        elif results:
            settings, stops_early = self._resolve_from_trials(results), False
        else:
            stops_early |= self._has_metric and shape.n_rows >= LARGE
            defaults = self._get_tuned_defaults()
            if provided.get("early_stopping", stops_early):
                defaults |= {"n_estimators": self._max_rounds, "learning_rate": 0.05 if shape.n_rows < MEDIUM else 0.1}
            settings = self._apply_provided(defaults)
        if not provided.get("early_stopping", stops_early):
            return settings | {"n_iter_no_change": None, "validation_fraction": None}
        return settings | {"validation_fraction": None} if shape.has_validation else settings

    @property
    def _has_metric(self) -> bool:
        """False for a custom loss without `scoring`: it has no value, and its scores may be on any scale."""
        return not isinstance(self.loss, CustomLoss) or self.provided["scoring"] != "loss"

    @property
    def _max_rounds(self) -> int:
        n_rounds = np.interp(math.log10(self.shape.n_rows), [3, 4, 5, 5.5, 7], [600, 2400, 2400, 1200, 1000])
        return max(200, int(n_rounds / math.sqrt(self.shape.n_outputs)))

    def _get_tuned_defaults(self) -> Settings:
        n_rows, log_rows = self.shape.n_rows, math.log10(self.shape.n_rows)
        gradient_sampling = {
            "sampling": GRADIENT_SAMPLING,
            "subsample": round(float(np.clip(TARGET_SAMPLE_ROWS / n_rows, 0.05, 0.5)), 3),
        }
        return DEFAULT_PARAMETERS | {
            "n_estimators": 100 if n_rows < TINY else 300,
            "learning_rate": 0.1 if n_rows < TINY else round(float(np.interp(log_rows, [3, 6], [0.025, 0.1])), 3),
            "max_depth": round(np.interp(log_rows, [3, 4, 5, 7], [6, 7, 8, 10])),
            "min_samples_leaf": round(np.interp(log_rows, [1.5, 3, 5, 7], [1, 3, 5, 50])),
            "l2_regularization": 0.3 if self.shape.n_outputs > 1 else 3.0,
            "max_delta_step": 4.0 if self.loss.aggregation_type == LOG_ODDS else self.loss.max_safe_step,
            "max_features": 0.5,
            "validation_fraction": round(float(np.clip(50_000 / n_rows, 0.01, 0.2)), 3),
            "n_iter_no_change": 50,
            **(gradient_sampling if n_rows >= MEDIUM else {"subsample": 0.6 if n_rows >= TINY else 1.0}),
        }

    def _apply_provided(self, defaults: Settings) -> Settings:
        """Override `defaults` with the provided parameters and the values that those imply."""
        provided, settings = self.provided, dict(defaults)
        if provided.get("grow_policy", LEAFWISE if provided.get("max_leaf_nodes") else None) == LEAFWISE:
            settings |= {"grow_policy": LEAFWISE, "max_depth": None, "max_leaf_nodes": DEFAULT_LEAF_COUNT}
        if provided.get("grow_policy") == SYMMETRIC:
            settings["max_depth"] = min(settings["max_depth"], 8)
        if provided.get("sampling", UNIFORM) != UNIFORM and settings["subsample"] == 1:
            settings["subsample"] = DEFAULT_GRADIENT_SUBSAMPLE
        return settings | {name: provided[name] for name in DEFAULT_PARAMETERS if name in provided}

    def _resolve_from_trials(self, results: Sequence[TrialResult]) -> Settings:
        """Select the variant with the lowest loss, and rescale its round count to the final learning rate."""
        settings, trials = self._apply_provided(self._get_tuned_defaults()), self.plan_trials()
        by_variant: dict[tuple[object, ...], list[TrialResult]] = {}
        for trial, result in zip(trials, results, strict=True):
            variant = tuple(map(trial.get, SEARCHED_PARAMETERS))
            by_variant.setdefault(variant, []).extend([result] if result.n_rounds else [])
        best = min(by_variant, key=lambda variant: sum(result.loss for result in by_variant[variant]))
        if not by_variant[best]:
            return settings
        mean_rounds = float(np.mean([result.n_rounds for result in by_variant[best]]))
        rate_times_rounds = FINAL_FIT_FACTOR * trials[0]["learning_rate"] * mean_rounds
        round_budget = self._max_rounds * (0.6 if self.shape.n_rows < MEDIUM else 0.35)
        rate = self.provided.get("learning_rate") or round(max(rate_times_rounds / round_budget, MIN_LEARNING_RATE), 3)
        settings |= {"learning_rate": rate, "n_estimators": min(math.ceil(rate_times_rounds / rate), 100_000)}
        return settings | dict(zip(SEARCHED_PARAMETERS, best, strict=True))
