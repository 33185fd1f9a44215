"""Cross-validation that reads and bins the data once, for all folds and all parameter settings."""

import inspect
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.utils import get_tags

from dask_ensembles.dataset.dataset import DataInput
from dask_ensembles.dataset.targets import GROUPS, OFFSETS, TIME_COLUMN
from dask_ensembles.errors import InputError
from dask_ensembles.estimators.base import BaseEnsemble
from dask_ensembles.estimators.composite import BINNING_PARAMETERS, get_shared_requirements, get_time_column
from dask_ensembles.estimators.stacking import CV_CONSTRAINTS
from dask_ensembles.fit_context import FitContext, resolve_seed
from dask_ensembles.inspection.evaluation import compute_loss_scores, summarize_held_out
from dask_ensembles.meta.held_out import HeldOutRows, evaluate_fold
from dask_ensembles.metrics.evaluation import Evaluation
from dask_ensembles.metrics.registry import Score
from dask_ensembles.metrics.summary import MetricSummary
from dask_ensembles.model.serialization.checkpoints import Checkpoint
from dask_ensembles.model.serialization.public_names import set_public_module
from dask_ensembles.progress import Progress
from dask_ensembles.runtime.reduction import sum_terms
from dask_ensembles.runtime.selection import open_runtime
from dask_ensembles.training_data.folds import assign_folds, validate_block_targets
from dask_ensembles.training_data.training_set import DataRequirements, FitInput, build_training_set
from dask_ensembles.type_aliases import ColumnLike, Filters, Seed, StorageOptions, TableLike


@set_public_module
@dataclass(frozen=True, repr=False, eq=False)
class CrossValidation:
    """The result of a cross-validation. `result[metric_name]` is an array of shape (n_folds,).

    Attributes
    ----------
    folds : list of Evaluation
        The metrics of each fold.
    pooled : Evaluation
        The metrics of all out-of-fold predictions together.
    estimators : list
        The model of each fold; empty without `return_estimators=True`.
    """

    folds: list[Evaluation]
    pooled: Evaluation
    estimators: list[BaseEnsemble]

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        """Pickle by public class name and field order, which renaming does not change."""
        return type(self), (self.folds, self.pooled, self.estimators)

    def __getitem__(self, metric: str) -> np.ndarray:
        return np.array([fold[metric] for fold in self.folds])

    def to_frame(self) -> pd.DataFrame:
        """Return a DataFrame with one row per fold: its row count ("rows") and its metrics."""
        return pd.DataFrame([{"rows": fold.n_rows, **fold} for fold in self.folds]).rename_axis("fold")

    def __repr__(self) -> str:
        frame, n_folds = self.to_frame().drop(columns="rows"), len(self.folds)
        table = pd.DataFrame({"mean": frame.mean(), "std": frame.std(ddof=0), "pooled": dict(self.pooled)})
        title = f"{self.pooled.n_rows:,} rows held out, in {n_folds} {'folds' if n_folds > 1 else 'fold'}"
        return f"{title}\n{table.to_string(float_format='{:.5g}'.format)}"


class CrossValidator:
    """Binned data and its folds, on which several estimators or settings can be evaluated.

    Use it as a context manager, or call `close`, to release the data.

    Parameters
    ----------
    estimator : classifier or regressor of this package
        The default estimator of `evaluate`. Its parameters determine the binning.
    X : path, list of paths, Dask collection or table
        Training data with n_rows rows.
    y : str or array-like of shape (n_rows,)
        The target: a column name or values.
    sample_weight : str or array-like of shape (n_rows,), default=None
        Row weights: a column name or values.
    cv : int or float, default=5
        Number of folds, or the fraction of a single holdout.
    stratify : bool, default=None
        Spread each class evenly over the folds. None does so for a classifier with folds and without `groups`.
    groups : str or array-like of shape (n_rows,), default=None
        Rows with equal values are held out together, in folds and in validation splits.
    random_state : int, Generator or RandomState, default=0
        Seeds the fold assignment, and an estimator whose `random_state` is None.
    features, drop : list of str, default=None
        The columns to use as features, and the columns to exclude.
    filters : list, default=None
        Row filters in pyarrow's notation.
    storage_options : dict, default=None
        Passed to fsspec.
    **columns : str or array-like of shape (n_rows,)
        `exposure` and `base_margin`, if the estimator's `fit` takes them.
    """

    def __init__(
        self,
        estimator: BaseEnsemble,
        X: TableLike,
        y: ColumnLike,
        sample_weight: ColumnLike | None = None,
        *,
        cv: float = 5,
        stratify: bool | None = None,
        groups: ColumnLike | None = None,
        random_state: Seed = 0,
        features: Sequence[str] | None = None,
        drop: Sequence[str] | None = None,
        filters: Filters = None,
        storage_options: StorageOptions = None,
        **columns: ColumnLike | None,
    ) -> None:
        self._columns = {name: value for name, value in columns.items() if value is not None}
        self._estimator, self._lock, seed = estimator, threading.Lock(), resolve_seed(random_state)
        self._requirements = self._validate_estimator(estimator)
        if y is None:
            raise InputError("cross-validation needs a target, but y is None")
        if not any(constraint.is_satisfied_by(cv) for constraint in CV_CONSTRAINTS):
            allowed = ", or ".join(constraint.description for constraint in CV_CONSTRAINTS)
            raise InputError(f"cv must be {allowed}, not {cv!r}")
        if stratify and not (is_classifier(estimator) and groups is None and cv > 1):
            raise InputError("stratify=True needs a classifier, an integer cv, and groups=None")
        auxiliary_columns = {GROUPS: groups, TIME_COLUMN: get_time_column(estimator), **columns}
        training = DataInput(X, y, sample_weight, filters, storage_options, auxiliary_columns=auxiliary_columns)
        fit_input, progress = FitInput(training, features, drop), Progress(estimator.verbose)
        with ExitStack() as stack:
            runtime = stack.enter_context(open_runtime(progress, fit_input.in_memory_size))
            progress.record_message(f"Cross-validating {runtime.describe_location()}.")
            data = build_training_set(runtime, fit_input, self._requirements, progress)
            self._context = FitContext(runtime, data, None, Checkpoint(None, {}, seed), progress)
            self._folds = stack.enter_context(assign_folds(runtime, data, cv, stratify in (None, True), seed))
            self._stack: ExitStack | None = stack.pop_all()

    def evaluate(
        self, estimator: BaseEnsemble | None = None, *, return_estimators: bool = False, **parameters: object
    ) -> CrossValidation:
        """For each fold, fit a clone of an estimator on the other rows and evaluate it on the fold.

        Parameters
        ----------
        estimator : classifier or regressor of this package, default=None
            None means the constructor's estimator. Another one must have the same task and binning parameters.
        return_estimators : bool, default=False
            Keep each fold's model in the result.
        **parameters
            Passed to the clone's `set_params`.

        Returns
        -------
        CrossValidation
        """
        model = clone(self._estimator if estimator is None else estimator).set_params(**parameters)
        requirements, context, folds = self._validate_estimator(model), self._context, self._folds
        self._check_same_binning(model, requirements)
        summaries, models = [], []
        with self._lock, Progress(model.verbose).track_phase("Cross-validating", folds.n_folds, "folds") as phase:
            if self._stack is None:
                raise InputError("this CrossValidator is closed")
            if requirements.check_targets is not None:
                validate_block_targets(context.runtime, context.data, requirements.check_targets)
            for fold in range(folds.n_folds):
                fold_context = context._replace(progress=Progress())
                fitted, summary = evaluate_fold(fold_context, folds, fold, model, _build_summarizer)
                summaries.append(summary)
                if return_estimators:
                    models.append(fitted)
                phase.advance_steps()
        # Vote fractions are not probabilities.
        undefined = {"log_loss": Score(math.nan)} if fitted._get_default_metric() == "accuracy" else {}
        *evaluations, pooled = (
            summary.build_evaluation(
                context.data.classes, compute_loss_scores(fitted._get_fitted_loss(), summary) | undefined
            )
            for summary in (*summaries, sum_terms(summaries))
        )
        return CrossValidation(evaluations, pooled, models)

    def _validate_estimator(self, estimator: object) -> DataRequirements:
        """Check that `estimator` can be cross-validated, and return its data requirements."""
        class_name = type(estimator).__name__
        if not isinstance(estimator, BaseEnsemble) or not (is_classifier(estimator) or is_regressor(estimator)):
            raise InputError(f"cross-validation takes a classifier or regressor of this package, not {class_name}")
        for name in self._columns:
            if name not in OFFSETS or name not in inspect.signature(estimator.fit).parameters:
                raise InputError(f"cross-validation of {class_name} takes no {name}")
        if getattr(estimator, "oob_score", False):
            raise InputError("oob_score=True would count the held-out rows; set oob_score=False for cross-validation")
        return get_shared_requirements(estimator, self._columns)

    def _check_same_binning(self, model: BaseEnsemble, requirements: DataRequirements) -> None:
        """Raise InputError unless the blocks that were built for the constructor's estimator also suit `model`."""
        settings = {name: (getattr(model, name), getattr(self._estimator, name)) for name in BINNING_PARAMETERS}
        settings["task"] = get_tags(model).estimator_type, get_tags(self._estimator).estimator_type
        settings[TIME_COLUMN] = get_time_column(model), get_time_column(self._estimator)
        for name, (new, old) in settings.items():
            if repr(new) != repr(old):
                raise InputError(
                    f"the data was read for another {name}: {old!r}, not {new!r}; open a new CrossValidator"
                )
        if not self._requirements.zero_weight_labels <= requirements.zero_weight_labels:
            raise InputError("the bins exclude the classes that had class_weight 0; open a new CrossValidator")

    def close(self) -> None:
        """Release the binned data. Closing again has no effect."""
        stack, self._stack = self._stack, None
        if stack is not None:
            stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()


def _build_summarizer(model: BaseEnsemble) -> Callable[[HeldOutRows], MetricSummary]:
    return partial(summarize_held_out, model.ensemble_.aggregator, model.ensemble_.n_trees, model._get_fitted_loss())


def cross_validate(
    estimator: BaseEnsemble,
    X: TableLike,
    y: ColumnLike,
    sample_weight: ColumnLike | None = None,
    *,
    return_estimators: bool = False,
    **options: Any,
) -> CrossValidation:
    """Compute the metrics of `estimator.evaluate` on each fold, reading and binning the data once.

    Parameters
    ----------
    estimator : classifier or regressor of this package
        It is cloned for each fold.
    X : path, list of paths, Dask collection or table
        Training data with n_rows rows.
    y : str or array-like of shape (n_rows,)
        The target: a column name or values.
    sample_weight : str or array-like of shape (n_rows,), default=None
        Row weights: a column name or values.
    return_estimators : bool, default=False
        Keep each fold's model in the result.
    **options
        The keyword arguments of `CrossValidator`, such as `cv`, `stratify`, `groups` and `random_state`.

    Returns
    -------
    CrossValidation
    """
    with CrossValidator(estimator, X, y, sample_weight, **options) as validator:
        return validator.evaluate(return_estimators=return_estimators)
