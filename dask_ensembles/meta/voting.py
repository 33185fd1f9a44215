"""Train a voting ensemble, and fit the named members that stacking and cross-validation also need.

A native member is an estimator of this package, which trains on the blocks that the ensemble has already binned. An
external member is any other estimator, which is fitted in one task on raw values.
"""

from collections.abc import Mapping
from typing import Protocol, TypeIs

import numpy as np
from sklearn.base import BaseEstimator, clone

from dask_ensembles.features.raw_values import estimate_raw_row_bytes
from dask_ensembles.fit_context import FitContext, FitResult, resolve_count, resolve_seed
from dask_ensembles.forest.bootstrap import BootstrapConfig
from dask_ensembles.forest.raw_samples import check_sample_fits
from dask_ensembles.meta.member_fitting import (
    MemberFitTask,
    check_weight_support,
    clone_as_member,
    fit_external_members,
)
from dask_ensembles.model.composite import HARD_VOTE, SOFT_VOTE, VotingAggregator
from dask_ensembles.model.ensemble import Ensemble
from dask_ensembles.model.external import PREDICT, PREDICT_PROBA, ExternalAggregator
from dask_ensembles.model.serialization.checkpoints import Checkpoint
from dask_ensembles.numerics.keyed_random import RandomStream, make_key
from dask_ensembles.progress import Progress
from dask_ensembles.training_data.folds import MaskedTrainingSet, copy_blocks, count_training_rows
from dask_ensembles.training_data.training_set import DataRequirements
from dask_ensembles.type_aliases import Seed

type Members = Mapping[str, BaseEstimator]


class NativeEstimator(Protocol):
    """The part of this package's estimators that fits them on existing blocks."""

    random_state: Seed
    ensemble_: Ensemble

    def _get_data_requirements(self) -> DataRequirements: ...

    def _fit_ensemble(self, context: FitContext, /) -> FitResult: ...

    def _finalize_fit(
        self, ensemble: Ensemble, fitted: dict[str, object], seed: int, target: str | None, progress: Progress, /
    ) -> None: ...


def is_native(estimator: object) -> TypeIs[NativeEstimator]:
    """Return whether `estimator` is from this package."""
    return hasattr(type(estimator), "_fit_ensemble")  # not the instance: a wrapper may delegate attribute access


def fit_voting(
    context: FitContext, members: Members, max_samples: float | None, voting: str | None, weights: np.ndarray
) -> FitResult:
    """Fit `members` and combine them with `weights`. `voting` is "hard", "soft", or None for regression."""
    methods = dict.fromkeys(members, PREDICT_PROBA if voting == "soft" else PREDICT)
    models, ensembles = fit_named_members(context, members, methods, max_samples)
    aggregation_type = HARD_VOTE if voting == "hard" else SOFT_VOTE
    ensemble = VotingAggregator.build_ensemble(context.data.schema, aggregation_type, ensembles, weights=weights)
    return ensemble, {"estimators_": models, "n_estimators_": len(models)}


def fit_named_members(
    context: FitContext, members: Members, methods: Mapping[str, str], max_samples: float | None
) -> tuple[list[object], dict[str, Ensemble]]:
    """Return the fitted clones of `members`, and their ensembles by name.

    External members are fitted on `max_samples` rows, and predict with the method that `methods` names.
    """
    data, seed, features = context.data, context.checkpoint.seed, np.arange(len(context.data.schema.features))
    tasks = {
        name: MemberFitTask.build_for_data(clone_as_member(member, data.classes, seed, i, True), data, features)
        for i, (name, member) in enumerate(members.items())
        if not is_native(member)
    }
    sampling = build_member_sampling(context, members, max_samples)
    chunks = dict(zip(tasks, fit_external_members(context.runtime, data, sampling, [*tasks.values()]), strict=True))
    models, ensembles = list[object](), {}
    for i, (name, member) in enumerate(members.items()):
        if name in chunks:
            aggregator = ExternalAggregator.build_from_schema(data.schema, data.classes, methods[name])
            model, ensembles[name] = chunks[name].model, Ensemble(aggregator, [chunks[name]])
        else:
            model = fit_native_member(context, member, int(make_key(seed, RandomStream.MEMBER, i)) % 2**32)
            ensembles[name] = model.ensemble_
        models.append(model)
    return models, ensembles


def build_member_sampling(context: FitContext, members: Members, max_samples: float | None) -> BootstrapConfig:
    """Return the sampling of the external members' rows. Raise InputError if a member cannot be fitted on them."""
    data, n_rows = context.data, count_training_rows(context.data)
    n_draws = min(resolve_count(max_samples, n_rows), n_rows)
    for name, member in members.items():
        if not is_native(member):
            check_sample_fits(context.runtime, n_draws, estimate_raw_row_bytes(data.schema), f"the member {name!r}")
            check_weight_support(member, data)
    return BootstrapConfig.build_from_training_set(data, context.checkpoint.seed, n_draws, replace=False)


def fit_native_member[E: NativeEstimator](context: FitContext, estimator: E, default_seed: int) -> E:
    """Fit a clone of `estimator` on the blocks of `context`, with `default_seed` if its `random_state` is None."""
    model: E = clone(estimator)
    runtime, dataset, progress = context.runtime, context.data.datasets[0], context.progress
    seed = default_seed if model.random_state is None else resolve_seed(model.random_state)
    if isinstance(context.data, MaskedTrainingSet) and hasattr(model, "oob_score"):
        model.oob_score = False  # it would count the held-out rows
    with copy_blocks(runtime, context.data, model._get_data_requirements().memory_fraction) as data:
        ensemble, fitted = model._fit_ensemble(FitContext(runtime, data, None, Checkpoint(None, {}, seed), progress))
    target_name = dataset.target if dataset.target in dataset.column_metadata.available_names else None
    model._finalize_fit(ensemble, fitted, seed, target_name, progress)
    return model
