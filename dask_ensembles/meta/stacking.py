"""Train a stacking ensemble: fit the members on folds, and the meta-learner on their out-of-fold predictions."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from sklearn.base import BaseEstimator

from dask_ensembles.features.raw_values import estimate_raw_row_bytes
from dask_ensembles.fit_context import FitContext, FitResult, resolve_count
from dask_ensembles.forest.bootstrap import BootstrapConfig
from dask_ensembles.forest.raw_samples import RawSample, check_sample_fits, concatenate_samples
from dask_ensembles.forest.sizing import compute_min_class_draws
from dask_ensembles.meta.held_out import HeldOutRows, predict_held_out
from dask_ensembles.meta.member_fitting import MemberFitTask, check_weight_support, clone_as_member
from dask_ensembles.meta.voting import Members, build_member_sampling, fit_named_members
from dask_ensembles.model.composite import STACK, BaseEstimatorsAggregator, StackingAggregator
from dask_ensembles.model.ensemble import Aggregator, Ensemble
from dask_ensembles.model.external import PREDICT, PREDICT_PROBA, ExternalAggregator, ExternalMember, LinearModel
from dask_ensembles.progress import Progress
from dask_ensembles.runtime.base import Job, TaskContext
from dask_ensembles.training_data.blocks import CLASS_ROW_COUNT
from dask_ensembles.training_data.folds import assign_folds, count_training_rows, exclude_fold

# The default meta-learner is linear. It has few parameters, so a larger table would not improve it.
MAX_LINEAR_ELEMENTS, MIN_LINEAR_ROWS = 2**21, 10_000

type _IndexedSample = tuple[np.ndarray, RawSample]  # row indices in the training set, and the rows


@dataclass(frozen=True)
class StackingConfig:
    """The resolved parameters of a stacking estimator."""

    members: Members
    methods: Mapping[str, str]  # by member, the prediction method whose output the meta-learner gets
    final_estimator: BaseEstimator
    is_default_final_estimator: bool
    cv: float
    passthrough: bool
    max_samples: float | None


def fit_stacking(context: FitContext, config: StackingConfig) -> FitResult:
    """Fit the members on each fold, the meta-learner on their predictions, and the members again on all rows.

    With a single holdout, the members are not fitted again.
    """
    runtime, data, seed = context.runtime, context.data, context.checkpoint.seed
    fit_members = partial(
        fit_named_members, members=config.members, methods=config.methods, max_samples=config.max_samples
    )
    build_member_sampling(context, config.members, config.max_samples)  # raises before any work on the folds
    sampling, out_of_fold = _build_meta_sampling(context, config), list[_IndexedSample]()
    options = {"methods": list(config.methods.values()), "passthrough": config.passthrough}
    with (
        assign_folds(runtime, data, config.cv, data.classes is not None, seed) as folds,
        context.progress.track_phase("Fitting on folds", folds.n_folds, "folds") as phase,
    ):
        for fold in range(folds.n_folds):
            with exclude_fold(runtime, data, folds, fold) as training_data:
                models, ensembles = fit_members(context._replace(data=training_data, progress=Progress()))
            base = BaseEstimatorsAggregator.build_ensemble(data.schema, STACK, ensembles, **options)
            build_rows = partial(_build_meta_rows, base.aggregator)
            out_of_fold += predict_held_out(context, folds, fold, base, sampling, build_rows)
            phase.advance_steps()
    meta_learner = _fit_meta_learner(context, config, out_of_fold)
    if folds.n_folds > 1:
        models, ensembles = fit_members(context)
    ensemble = StackingAggregator.build_ensemble(
        data.schema, STACK, ensembles | {"final_estimator": meta_learner}, **options
    )
    return ensemble, {"estimators_": models, "n_estimators_": len(models)}


def _build_meta_sampling(context: FitContext, config: StackingConfig) -> BootstrapConfig:
    """Return the sampling of the meta-learner's rows. Raise InputError if it cannot be fitted on them."""
    data, n_rows, held_out_fraction = context.data, count_training_rows(context.data), min(config.cv, 1)
    columns_per_member = data.n_classes if data.n_classes and data.n_classes > 2 else 1
    row_bytes = 8 * len(config.members) * columns_per_member + config.passthrough * estimate_raw_row_bytes(data.schema)
    n_draws, min_draws = min(resolve_count(config.max_samples, n_rows), n_rows), None
    max_draws = int(max(MAX_LINEAR_ELEMENTS * 8 // (row_bytes + 8), MIN_LINEAR_ROWS) / held_out_fraction)
    if config.is_default_final_estimator and config.max_samples is None and n_draws > max_draws:
        n_draws = max_draws
        min_draws = compute_min_class_draws(n_draws, data.cumulative_class_totals[-1, :, CLASS_ROW_COUNT])
        context.progress.record_message(
            f"The meta-learner is fitted on {int(n_draws * held_out_fraction):,} rows. "
            "Set max_samples=1.0 to remove this cap."
        )
    check_sample_fits(context.runtime, int(n_draws * held_out_fraction), row_bytes, "the meta-learner")
    check_weight_support(config.final_estimator, data)
    return BootstrapConfig.build_from_training_set(data, context.checkpoint.seed, n_draws, False, None, min_draws)


def _build_meta_rows(aggregator: Aggregator, held_out: HeldOutRows) -> _IndexedSample:
    """Convert the members' raw predictions to the meta-learner's training rows."""
    assert isinstance(aggregator, BaseEstimatorsAggregator)
    features = aggregator.build_meta_features(held_out.inputs, held_out.raw_predictions)
    return held_out.row_indices, RawSample(features, held_out.targets, held_out.weights)


def _fit_meta_learner(context: FitContext, config: StackingConfig, segments: Sequence[_IndexedSample]) -> Ensemble:
    """Fit the meta-learner in one job, on the rows of `segments` in data order."""
    data, sample = context.data, concatenate_samples([sample for _, sample in segments])
    order = np.argsort(np.concatenate([row_indices for row_indices, _ in segments]))
    sample = RawSample(sample.values.take(order), sample.targets[order], sample.weights[order])
    estimator = clone_as_member(config.final_estimator, data.classes, context.checkpoint.seed, -1, keep_seeds=True)
    task = MemberFitTask.build_for_data(estimator, data, np.arange(sample.values.num_columns))
    job = Job(partial(_run_meta_task, task, sample, config.is_default_final_estimator), "fitting the meta-learner")
    method = PREDICT_PROBA if hasattr(estimator, PREDICT_PROBA) else PREDICT
    aggregator = ExternalAggregator.build_from_schema(data.schema, data.classes, method)
    return Ensemble(aggregator, context.runtime.gather_results([job]))


def _run_meta_task(task: MemberFitTask, sample: RawSample, is_linear: bool, context: TaskContext) -> ExternalMember:
    """Run `task`. If `is_linear`, keep only the coefficients, which can be saved without skops."""
    member = task(sample)
    model: BaseEstimator = member.model
    if not (is_linear and hasattr(model, "coef_")):  # a sample of one class gives a DummyClassifier
        return member
    coef, intercept = np.atleast_2d(model.coef_), np.atleast_1d(model.intercept_)
    linear = LinearModel(coef, intercept, getattr(model, "classes_", None))
    return dataclasses.replace(member, model=linear, n_bytes=coef.nbytes)
