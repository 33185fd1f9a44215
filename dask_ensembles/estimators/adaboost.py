"""The AdaBoost classifier and regressor."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Self, Unpack, cast

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from dask_ensembles.boosting.adaboost import ROUND_ERROR, ROUND_MAX_ERROR, ROUND_WEIGHT, AdaBoostConfig, train_adaboost
from dask_ensembles.boosting.adaboost_tasks import EXPONENTIAL, LINEAR, SQUARE, AdaBoostLoss
from dask_ensembles.boosting.history import EarlyStoppingConfig
from dask_ensembles.dataset.dataset import DataInput
from dask_ensembles.dataset.targets import GROUPS
from dask_ensembles.errors import InputError, format_abridged
from dask_ensembles.estimators import parameter_validation as allow
from dask_ensembles.estimators.base import BaseTreeEnsemble
from dask_ensembles.estimators.boosting_base import EvalSets
from dask_ensembles.estimators.parameter_validation import (
    AUTO,
    ParameterConstraint,
    define_parameter,
    get_explicit_parameters,
)
from dask_ensembles.estimators.prediction_mixins import (
    ClassificationMixin,
    PredictionMixin,
    PredictionOptions,
    RegressionMixin,
)
from dask_ensembles.fit_context import FitContext
from dask_ensembles.io.dask_collections import is_dask_array, is_dask_frame
from dask_ensembles.model.aggregators import (
    compute_margins,
)
from dask_ensembles.model.encoding import make_auxiliary_name
from dask_ensembles.model.ensemble import Ensemble
from dask_ensembles.model.prediction.output import LABELS, PROBABILITIES, SCORES
from dask_ensembles.training_data.training_set import DataRequirements, FitInput, build_validation_inputs
from dask_ensembles.type_aliases import ColumnLike, Filters, MemoryTableLike, Predictions, StorageOptions, TableLike

if TYPE_CHECKING:
    import dask.dataframe as dd

# Above 2, each reweighting overshoots by more than the previous one.
_STABLE_LEARNING_RATE = ParameterConstraint(
    "a number above 0 and at most 2", lambda value: allow.POSITIVE.is_satisfied_by(value) and value <= 2
)
_ROUND_ATTRIBUTES = {
    "estimator_errors_": ROUND_ERROR,
    "estimator_weights_": ROUND_WEIGHT,
    "largest_errors_": ROUND_MAX_ERROR,
}


@dataclass(eq=False, repr=False)
class BaseAdaBoost(PredictionMixin, BaseTreeEnsemble):
    """The base class of the AdaBoost estimators, which document the parameters."""

    n_estimators: int = define_parameter(50, allow.integer_range(1))
    _: dataclasses.KW_ONLY
    learning_rate: float = define_parameter(1.0, _STABLE_LEARNING_RATE)
    max_depth: int = define_parameter(1, allow.integer_range(1, 32))
    min_samples_leaf: int = define_parameter(1, allow.integer_range(1))
    resample: bool = define_parameter(False, allow.BOOLEAN)

    _saved_attributes = (*BaseTreeEnsemble._saved_attributes, *_ROUND_ATTRIBUTES, "evals_result_")

    def staged_predict(self, X: MemoryTableLike) -> Iterator[np.ndarray]:
        """Yield the predictions after each round.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            Data in memory.

        Yields
        ------
        ndarray of shape (n_samples,)
        """
        return self._predict_stages(LABELS, X)

    def _get_data_requirements(self) -> DataRequirements:
        return DataRequirements(
            is_classifier(self),
            self.max_bins,
            self.categorical_features,
            lambda n_classes: 10 + 8 * n_classes,
            memory_fraction=1.0,
            allow_sparse=True,
            is_iterative=True,
        )

    def _train_ensemble(
        self,
        context: FitContext,
        loss: AdaBoostLoss,
        criterion: str | None = None,
        validation_fraction: float = 0.0,
        stopping: EarlyStoppingConfig | None = None,
    ) -> tuple[Ensemble, dict[str, object]]:
        """Call the trainer, and return the ensemble and the fitted attributes."""
        rate, min_samples_leaf = float(self.learning_rate), int(self.min_samples_leaf)
        config = AdaBoostConfig(
            self.n_estimators,
            rate,
            self.max_depth,
            min_samples_leaf,
            self.resample,
            loss,
            criterion,
            validation_fraction,
            stopping,
        )
        statistics, layout = [], None
        if context.warm_start_model is not None:
            statistics = list(zip(*(getattr(self, name).tolist() for name in _ROUND_ATTRIBUTES), strict=True))
            layout = self.ensemble_.aggregator.schema.layout
        result = train_adaboost(context, config, statistics, layout)
        fitted = {name: result.round_statistics[:, column] for name, column in _ROUND_ATTRIBUTES.items()}
        return result.ensemble, {**fitted, "evals_result_": result.evals_result}


@dataclass(kw_only=True, eq=False, repr=False)
class AdaBoostClassifier(ClassificationMixin, BaseAdaBoost):
    """AdaBoost for classification: SAMME, on stumps or deeper trees.

    Parameters
    ----------
    n_estimators : int, default=50
        Maximum number of rounds. The fit ends sooner if a tree has zero error or is no better than random guessing.
    learning_rate : float, default=1.0
        Factor on each tree's weight; at most 2.
    max_depth : int, default=1
        Maximum tree depth.
    min_samples_leaf : int, default=1
        Minimum number of rows in a leaf.
    resample : bool, default=False
        Fit each tree on a Poisson bootstrap sample drawn by weight, instead of on the weighted rows.
    criterion : {"gini", "error"}, default="gini"
        Split criterion: Gini impurity, or misclassified weight.
    early_stopping : bool or "auto", default="auto"
        Whether to stop by validation accuracy, and keep the best round. "auto" does so if there are validation rows,
        or `validation_fraction` or `n_iter_no_change` is set.
    validation_fraction : float or "auto", default="auto"
        Fraction of the rows held out for early stopping if there is no validation set. "auto" is 0.1.
    n_iter_no_change : int or "auto", default="auto"
        Number of rounds without improvement after which to stop. "auto" is 30.
    categorical_features : str, list of str or int, or bool mask, default=None
        Numeric columns to treat as categorical.
    max_bins : int, default=255
        Maximum number of bins of a numeric column, besides the bin for missing values.
    warm_start : bool, default=False
        Keep the fitted trees, and add rounds up to `n_estimators`.
    checkpoint : str or path, default=None
        Path or URL where progress is saved periodically. An interrupted fit resumes from it.
    random_state : int, RandomState or Generator, default=None
        Seed of every random draw. With None, a seed is drawn and stored as `seed_`.
    verbose : bool, int or "auto", default="auto"
        Whether to show progress. "auto" shows it once the fit has taken three seconds.

    Attributes
    ----------
    n_estimators_ : int
        Number of trees in the model.
    estimator_weights_, estimator_errors_ : ndarray of shape (n_estimators_,)
        The weight and the weighted training error of each tree.
    n_features_in_ : int
        Number of feature columns.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names, if the training data has any.
    feature_importances_ : ndarray of shape (n_features_in_,)
        Each column's fraction of the total split gain.
    evals_result_ : dict of str to dict of str to list of float
        Accuracy by validation set and round.
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    """

    criterion: str = define_parameter("gini", allow.one_of("gini", "error"))
    early_stopping: bool | str = define_parameter("auto", AUTO, allow.BOOLEAN)
    validation_fraction: float | str = define_parameter("auto", AUTO, allow.PROPER_FRACTION)
    n_iter_no_change: int | str = define_parameter("auto", AUTO, allow.integer_range(1))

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
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : path, list of paths, or table of shape (n_samples, n_features)
            Parquet (a file, directory or glob), or a Dask, pandas, Polars, Arrow, NumPy or SciPy table.
        y : str or array-like of shape (n_samples,)
            The class labels: a column name, or one value per row.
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
            uses the last.
        validation_filter : list of (column, operator, value), default=None
            Rows of `X` to use for validation instead of training.
        groups : str or array-like of shape (n_samples,), default=None
            Group labels, in any row order. A group stays on one side of the internal validation split.

        Returns
        -------
        self
            The fitted estimator.
        """
        training = DataInput(X, y, sample_weight, filters, storage_options, auxiliary_columns={GROUPS: groups})
        return self._fit(
            FitInput(training, features, drop, build_validation_inputs(eval_set, training), validation_filter)
        )

    def _fit_ensemble(self, context: FitContext) -> tuple[Ensemble, dict[str, object]]:
        has_validation, provided = len(context.data.datasets) > 1, get_explicit_parameters(self)
        is_implied = has_validation or "validation_fraction" in provided or "n_iter_no_change" in provided
        fraction, stopping = 0.0, None
        if provided.get("early_stopping", is_implied):
            fraction = 0.0 if has_validation else float(provided.get("validation_fraction", 0.1))
            stopping = EarlyStoppingConfig(provided.get("n_iter_no_change", 30), tolerance=0, higher_is_better=True)
        return self._train_ensemble(context, AdaBoostLoss(None), self.criterion, fraction, stopping)

    def decision_function(self, X: TableLike, **options: Unpack[PredictionOptions]) -> Predictions:
        """Return the centered weighted votes, or for two classes their difference, as in scikit-learn.

        Parameters
        ----------
        X : path or table of shape (n_samples, n_features)
        **options
            As in `predict`.

        Returns
        -------
        array of shape (n_samples,) for two classes, else (n_samples, n_classes)
            Lazy if `X` is a path or a Dask collection.
        """
        return self._predict_output(SCORES, X, **options)

    def staged_predict_proba(self, X: MemoryTableLike) -> Iterator[np.ndarray]:
        """Yield the class probabilities after each round.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            Data in memory.

        Yields
        ------
        ndarray of shape (n_samples, n_classes)
        """
        return self._predict_stages(PROBABILITIES, X)

    def staged_decision_function(self, X: MemoryTableLike) -> Iterator[np.ndarray]:
        """Yield the result of `decision_function` after each round.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            Data in memory.

        Yields
        ------
        ndarray of shape (n_samples,) for two classes, else (n_samples, n_classes)
        """
        return self._predict_stages(SCORES, X)

    def margins(
        self, X: TableLike, y: ColumnLike, *, filters: Filters = None, storage_options: StorageOptions = None
    ) -> Predictions:
        """Return each row's fraction of the votes for its true class, minus the largest fraction for another class.

        Parameters
        ----------
        X : path or table of shape (n_samples, n_features)
        y : str or array-like of shape (n_samples,)
            The true labels: a column name, or values in the same form as `X`.
        filters, storage_options
            As in `predict`.

        Returns
        -------
        array of shape (n_samples,)
            Values in [-1, 1]. Lazy if `X` is a path or a Dask collection.
        """
        if is_dask_frame(X) and is_dask_frame(y):
            X, y = cast("dd.DataFrame", X).assign(**{make_auxiliary_name("y"): y}), make_auxiliary_name("y")
        keep = y if isinstance(y, str) else None
        probabilities = self.predict_proba(X, keep=keep, filters=filters, storage_options=storage_options)
        of_array, of_frame = (
            partial(_compute_array_margins, self.classes_),
            partial(_compute_frame_margins, self.classes_),
        )
        if isinstance(probabilities, np.ndarray | pd.DataFrame):
            return np.asarray(of_frame(probabilities) if keep else of_array(probabilities, y))
        if is_dask_array(probabilities):
            import dask.array as da

            labels = da.asarray(y).rechunk(probabilities.chunks[:1])
            return da.blockwise(of_array, "i", probabilities, "ij", labels, "i", concatenate=True, dtype=np.float64)
        if keep is None:
            raise InputError(
                f"if X is a path or a Dask frame, y must be a column name or a Dask Series; got {type(y).__name__}"
            )
        return cast("dd.DataFrame", probabilities).map_partitions(of_frame, meta=("margin", np.float64))


def _compute_array_margins(classes: np.ndarray, probabilities: np.ndarray, labels: ColumnLike) -> np.ndarray:
    codes = pd.Index(classes).get_indexer(np.asarray(labels))
    if len(codes) != len(probabilities) or (codes < 0).any():
        raise InputError(f"y must have a label for each row, from the classes {format_abridged(classes.tolist())}")
    return compute_margins(probabilities, codes)


def _compute_frame_margins(classes: np.ndarray, frame: pd.DataFrame) -> pd.Series:
    """Return the margins of a frame whose columns are the labels, then the class probabilities."""
    margins = _compute_array_margins(classes, frame.iloc[:, 1:].to_numpy(), frame.iloc[:, 0])
    return pd.Series(margins, frame.index, name="margin")


@dataclass(kw_only=True, eq=False, repr=False)
class AdaBoostRegressor(RegressionMixin, BaseAdaBoost):
    """AdaBoost for regression: AdaBoost.R2, which predicts the weighted median of its trees.

    Parameters
    ----------
    n_estimators : int, default=50
        Maximum number of rounds. The fit ends sooner if a tree has zero error or is no better than random guessing.
    learning_rate : float, default=1.0
        Factor on each tree's weight; at most 2.
    max_depth : int, default=3
        Maximum tree depth.
    min_samples_leaf : int, default=1
        Minimum number of rows in a leaf.
    resample : bool, default=True
        Fit each tree on a Poisson bootstrap sample drawn by weight, instead of on the weighted rows.
    loss : {"linear", "square", "exponential"}, default="linear"
        The function of a row's absolute error, relative to the maximum, that updates its weight.
    categorical_features : str, list of str or int, or bool mask, default=None
        Numeric columns to treat as categorical.
    max_bins : int, default=255
        Maximum number of bins of a numeric column, besides the bin for missing values.
    warm_start : bool, default=False
        Keep the fitted trees, and add rounds up to `n_estimators`.
    checkpoint : str or path, default=None
        Path or URL where progress is saved periodically. An interrupted fit resumes from it.
    random_state : int, RandomState or Generator, default=None
        Seed of every random draw. With None, a seed is drawn and stored as `seed_`.
    verbose : bool, int or "auto", default="auto"
        Whether to show progress. "auto" shows it once the fit has taken three seconds.

    Attributes
    ----------
    n_estimators_ : int
        Number of trees in the model.
    estimator_weights_, estimator_errors_ : ndarray of shape (n_estimators_,)
        The weight and the weighted training error of each tree.
    n_features_in_ : int
        Number of feature columns.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names, if the training data has any.
    feature_importances_ : ndarray of shape (n_features_in_,)
        Each column's fraction of the total split gain.
    """

    max_depth: int = define_parameter(3, allow.integer_range(1, 32))
    resample: bool = define_parameter(True, allow.BOOLEAN)
    loss: str = define_parameter(LINEAR, allow.one_of(LINEAR, SQUARE, EXPONENTIAL))

    def _fit_ensemble(self, context: FitContext) -> tuple[Ensemble, dict[str, object]]:
        return self._train_ensemble(context, AdaBoostLoss(self.loss))
