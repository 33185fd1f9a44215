"""The parameters and `fit` that the three gradient boosting estimators share."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier

from dask_ensembles.boosting.driver import RoundReport
from dask_ensembles.boosting.grower.constraints import NO_INTERACTIONS, PAIRWISE
from dask_ensembles.boosting.grower.grower import DEPTHWISE, LEAFWISE, SYMMETRIC
from dask_ensembles.boosting.row_sampling import GOSS, GRADIENT_SAMPLING, UNIFORM
from dask_ensembles.boosting.row_state import BYTES_PER_OUTPUT
from dask_ensembles.boosting.trainer import BoostingTrainer
from dask_ensembles.dataset.dataset import DataInput
from dask_ensembles.dataset.targets import BASE_MARGIN, EXPOSURE, GROUPS, TIME_COLUMN
from dask_ensembles.errors import InputError
from dask_ensembles.estimators import parameter_validation as allow
from dask_ensembles.estimators.base import BaseTreeEnsemble
from dask_ensembles.estimators.parameter_validation import AUTO, define_parameter
from dask_ensembles.estimators.prediction_mixins import PredictionMixin
from dask_ensembles.estimators.serialization import FUNCTION_PLACEHOLDER
from dask_ensembles.fit_context import FitContext
from dask_ensembles.losses.base import Loss
from dask_ensembles.model.ensemble import EXP, Ensemble
from dask_ensembles.model.prediction.output import LABELS
from dask_ensembles.training_data.training_set import DataRequirements, FitInput, build_validation_inputs
from dask_ensembles.type_aliases import ColumnLike, Filters, MemoryTableLike, StorageOptions, TableLike

MAX_SYMMETRIC_DEPTH = 16

type EvalSets = TableLike | tuple[object, ...] | Sequence[TableLike | tuple[object, ...]] | None


@dataclass(eq=False, repr=False)
class BaseGradientBoosting(PredictionMixin, BaseTreeEnsemble):
    """The base class of the gradient boosting estimators, which document the parameters."""

    n_estimators: Any = define_parameter(
        "auto", AUTO, allow.integer_range(1)
    )  # int or "auto", which the base type excludes
    _: dataclasses.KW_ONLY
    learning_rate: float | str = define_parameter("auto", AUTO, allow.POSITIVE)
    grow_policy: str = define_parameter("auto", AUTO, allow.one_of(DEPTHWISE, LEAFWISE, SYMMETRIC))
    max_depth: int | str | None = define_parameter("auto", AUTO, allow.integer_range(1), allow.NONE)
    max_leaf_nodes: int | str | None = define_parameter("auto", AUTO, allow.integer_range(2), allow.NONE)
    min_samples_leaf: int | str = define_parameter("auto", AUTO, allow.integer_range(1))
    min_child_weight: float = define_parameter(1e-3, allow.NON_NEGATIVE)
    min_split_gain: float = define_parameter(0.0, allow.NON_NEGATIVE)
    l1_regularization: float = define_parameter(0.0, allow.NON_NEGATIVE)
    l2_regularization: float | str = define_parameter("auto", AUTO, allow.NON_NEGATIVE)
    max_delta_step: float | str | None = define_parameter("auto", AUTO, allow.POSITIVE, allow.NONE)
    sampling: str = define_parameter("auto", AUTO, allow.one_of(UNIFORM, GOSS, GRADIENT_SAMPLING))
    subsample: float | str = define_parameter("auto", AUTO, allow.FRACTION)
    colsample_bytree: float = define_parameter(1.0, allow.FRACTION)
    max_features: float | str | None = define_parameter(
        "auto", AUTO, allow.FRACTION, allow.integer_range(1), allow.one_of("sqrt", "log2"), allow.NONE
    )
    monotonic_cst: Mapping[str | int, int] | Sequence[int] | np.ndarray | None = define_parameter(
        None, allow.SIGNS, allow.NONE
    )
    interaction_cst: Iterable[Iterable[str | int]] | str | None = define_parameter(
        None, allow.COLUMN_SETS, allow.one_of(PAIRWISE, NO_INTERACTIONS), allow.NONE
    )
    categorical_encoding: str = define_parameter("auto", allow.one_of("auto", "statistics", "native"))
    time_column: str | None = define_parameter(None, allow.NAME, allow.NONE)
    early_stopping: bool | str = define_parameter("auto", AUTO, allow.BOOLEAN)
    validation_fraction: float | str = define_parameter("auto", AUTO, allow.PROPER_FRACTION)
    n_iter_no_change: int | str = define_parameter("auto", AUTO, allow.integer_range(1))
    tol: float = define_parameter(1e-7, allow.BELOW_ONE)
    scoring: str | Sequence[str] = define_parameter("loss", allow.NAME, allow.NAMES)
    callback: Callable[[RoundReport], object] | None = define_parameter(None, allow.FUNCTION, allow.NONE)

    _saved_attributes = (
        *BaseTreeEnsemble._saved_attributes,
        "settings_",
        "evals_result_",
        "training_loss_",
        "encoding_records_",
    )

    @abstractmethod
    def _build_loss(self, n_classes: int | None) -> Loss:
        """Return the loss that the parameters select."""

    def fit(
        self,
        X: TableLike,
        y: ColumnLike | None = None,
        sample_weight: ColumnLike | None = None,
        *,
        features: Sequence[str] | None = None,
        drop: Sequence[str] | None = None,
        filters: Filters = None,
        storage_options: StorageOptions = None,
        eval_set: EvalSets = None,
        validation_filter: Filters = None,
        groups: ColumnLike | None = None,
        exposure: ColumnLike | None = None,
        base_margin: ColumnLike | None = None,
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : path, list of paths, or table of shape (n_samples, n_features)
            Parquet (a file, directory or glob), or a Dask, pandas, Polars, Arrow, NumPy or SciPy table.
        y : str or array-like of shape (n_samples,)
            The target: a column name, or one value per row.
        sample_weight : str or array-like of shape (n_samples,), default=None
            Row weights: a column name, or one value per row.
        features, drop : list of str, default=None
            Columns to use (by default, all that have no other role), and columns to exclude.
        filters : list of (column, operator, value), default=None
            Rows to use.
        storage_options : dict, default=None
            Passed to fsspec, for URLs.
        eval_set : list, default=None
            Validation sets, each a table with the target column, `(X, y)` or `(X, y, sample_weight)`. Early stopping
            uses the last. A tuple may end with a dict of other columns, such as `{"base_margin": values}`.
        validation_filter : list of (column, operator, value), default=None
            Rows of `X` to use for validation instead of training.
        groups : str or array-like of shape (n_samples,), default=None
            Group labels, in any row order. A group stays on one side of the internal validation split, and its
            rows are excluded from one another's target statistics.
        exposure : str, float or array-like of shape (n_samples,), default=None
            For a loss with a log link, the quantity that the expected target is proportional to.
        base_margin : str, float or array-like of shape (n_samples,) or (n_samples, n_classes), default=None
            Initial raw scores, which replace the intercept.

        Returns
        -------
        self
            The fitted estimator.
        """
        auxiliary_columns = {EXPOSURE: exposure, BASE_MARGIN: base_margin, GROUPS: groups}
        training = DataInput(X, y, sample_weight, filters, storage_options, auxiliary_columns=auxiliary_columns)
        return self._validate_and_fit(FitInput(training, features, drop, (), validation_filter), eval_set)

    def staged_predict(
        self, X: MemoryTableLike, *, exposure: ColumnLike | None = None, base_margin: ColumnLike | None = None
    ) -> Iterator[np.ndarray]:
        """Yield the predictions after each round.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            Data in memory.
        exposure, base_margin : str, float or array-like, default=None
            As in `fit`; required if the fit used them.

        Yields
        ------
        ndarray of shape (n_samples,)
        """
        return self._predict_stages(LABELS, X, exposure, base_margin)

    def _validate_and_fit(self, fit_input: FitInput, eval_set: EvalSets) -> Self:
        training = fit_input.training
        if getattr(self, "loss", None) == FUNCTION_PLACEHOLDER:
            raise InputError("a model file does not store a loss function; call set_params(loss=...) before refitting")
        allow.check_parameters(self)
        self._check_parameter_combination(training.auxiliary_columns)
        if self.time_column:
            training.auxiliary_columns = {**training.auxiliary_columns, TIME_COLUMN: self.time_column}
        return self._fit(dataclasses.replace(fit_input, eval_sets=build_validation_inputs(eval_set, training)))

    def _check_parameter_combination(self, auxiliary_columns: Mapping[str, object]) -> None:
        aggregation_type = self._build_loss(2).aggregation_type
        if EXPOSURE in auxiliary_columns and aggregation_type != EXP:
            raise InputError('exposure needs loss="poisson", "gamma" or "tweedie"; other losses take base_margin')
        if self.time_column and self.categorical_encoding == "native":
            raise InputError(
                f'time_column={self.time_column!r} orders the statistics that categorical_encoding="native" disables'
            )
        if self.grow_policy == SYMMETRIC and self.max_leaf_nodes not in ("auto", None):
            raise InputError(
                f"a symmetric tree's size is set by max_depth, not by max_leaf_nodes; got {self.max_leaf_nodes} leaves"
            )
        if self.grow_policy == SYMMETRIC and self.max_depth not in ("auto", *range(1, MAX_SYMMETRIC_DEPTH + 1)):
            raise InputError(
                f"a symmetric tree needs a max_depth of at most {MAX_SYMMETRIC_DEPTH}; got {self.max_depth}"
            )
        if self.warm_start and hasattr(self, "ensemble_"):
            if self.n_estimators == "auto":
                raise InputError('warm_start needs an integer n_estimators, the total number of rounds; got "auto"')
            aggregator, offsets = self.ensemble_.aggregator, auxiliary_columns.keys() & {EXPOSURE, BASE_MARGIN}
            if aggregator.offsets.keys() != offsets or aggregator.aggregation_type != aggregation_type:
                raise InputError("warm_start needs the same link, exposure and base_margin as the previous fit")

    def _get_fitted_loss(self) -> Loss | None:
        return self._build_loss(len(self.classes_) if is_classifier(self) else None)

    def _get_data_requirements(self) -> DataRequirements:
        return DataRequirements(
            is_classifier(self),
            self.max_bins,
            self.categorical_features,
            lambda n_classes: BYTES_PER_OUTPUT * (n_classes if n_classes > 2 else 1),
            memory_fraction=1.0,
            allow_sparse=True,
            is_iterative=True,
            check_targets=self._build_loss(2).check_targets,
        )

    def _fit_ensemble(self, context: FitContext) -> tuple[Ensemble, dict[str, object]]:
        previous = {} if context.warm_start_model is None else vars(self)
        result = BoostingTrainer(
            context,
            self._build_loss(context.data.n_classes),
            allow.get_explicit_parameters(self),
            previous.get("settings_", {}),
            previous.get("encoding_records_", []),
        ).train_model()
        return result.ensemble, {
            "evals_result_": result.evals_result,
            "training_loss_": result.training_loss,
            "encoding_records_": result.encoding_records,
            "settings_": result.settings,
        }
