"""The gradient boosting classifier, regressor and ranker."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self, Unpack

import numpy as np

from dask_ensembles.boosting.leaf_refit import AbsoluteError, HuberLoss, PinballLoss
from dask_ensembles.dataset.dataset import DataInput
from dask_ensembles.dataset.targets import BASE_MARGIN, GROUP
from dask_ensembles.errors import InputError
from dask_ensembles.estimators import parameter_validation as allow
from dask_ensembles.estimators.boosting_base import BaseGradientBoosting, EvalSets
from dask_ensembles.estimators.parameter_validation import AUTO, define_parameter
from dask_ensembles.estimators.prediction_mixins import (
    ClassificationMixin,
    PredictionOptions,
    RegressionMixin,
)
from dask_ensembles.fit_context import ClassWeight
from dask_ensembles.losses.base import CustomLoss, Loss
from dask_ensembles.losses.classification import ExponentialLoss, LogLoss
from dask_ensembles.losses.ranking import LambdaRank
from dask_ensembles.losses.regression import SquaredError, TweedieLoss
from dask_ensembles.model.ensemble import LOG_ODDS, SUM
from dask_ensembles.model.prediction.output import PROBABILITIES, SCORES
from dask_ensembles.runtime.base import LazyPickle
from dask_ensembles.training_data.training_set import FitInput
from dask_ensembles.type_aliases import ColumnLike, Filters, MemoryTableLike, Predictions, StorageOptions, TableLike

_REGRESSION_LOSSES = "squared_error", "absolute_error", "huber", "quantile", "poisson", "gamma", "tweedie"
_LOSS_BY_PARAMETER = {"quantile": "quantile", "huber_delta": "huber", "tweedie_power": "tweedie"}

type LossFunction = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray | float]]


@dataclass(kw_only=True, eq=False, repr=False)
class GradientBoostingClassifier(ClassificationMixin, BaseGradientBoosting):
    """Histogram-based gradient boosting for classification.

    Parameters
    ----------
    n_estimators : int or "auto", default="auto"
        Number of boosting rounds. With "auto", the fit tunes the round count and every other "auto" parameter. With
        an integer, those take the fixed values given below.
    learning_rate : float or "auto", default="auto"
        Factor on each leaf value. Fixed value: 0.1.
    grow_policy : {"auto", "depthwise", "leafwise", "symmetric"}, default="auto"
        Tree growth order. "auto" is "leafwise" if `max_leaf_nodes` is set, else "depthwise".
    max_depth : int, None or "auto", default="auto"
        Maximum tree depth, or None for no limit. Fixed value: 6, or None for leafwise trees.
    max_leaf_nodes : int, None or "auto", default="auto"
        Maximum number of leaves per tree. "auto" is 31 for leafwise trees, else None.
    min_samples_leaf : int or "auto", default="auto"
        Minimum number of rows in a leaf. Fixed value: 20.
    min_child_weight : float, default=1e-3
        Minimum sum of hessians in a leaf.
    min_split_gain : float, default=0.0
        Minimum gain of a split; half of XGBoost's `gamma`.
    l1_regularization : float, default=0.0
        L1 penalty on the leaf values.
    l2_regularization : float or "auto", default="auto"
        L2 penalty on the leaf values. Fixed value: 1.0.
    max_delta_step : float, None or "auto", default="auto"
        Maximum absolute leaf value, before the learning rate. Fixed value: None, or 2.0 with a log link.
    sampling : {"auto", "uniform", "goss", "gradient"}, default="auto"
        Row sampling method. Fixed value: "uniform".
    subsample : float or "auto", default="auto"
        Fraction of the rows sampled per round. Fixed value: 1.0, or 0.25 with gradient-based sampling.
    colsample_bytree : float, default=1.0
        Fraction of the features sampled per round.
    max_features : float, int, {"sqrt", "log2"}, None or "auto", default="auto"
        Fraction or number of the features sampled per split. Fixed value: 1.0.
    monotonic_cst : dict or array-like of shape (n_features,), default=None
        Monotonic constraint by column: 1 for increasing, -1 for decreasing, 0 for none.
    interaction_cst : list of lists of columns, {"pairwise", "no_interactions"}, default=None
        Sets of columns that may occur together on a path from root to leaf.
    categorical_encoding : {"auto", "statistics", "native"}, default="auto"
        For columns with more than 32 categories: ordered target statistics, splits on category sets, or ("auto")
        statistics plus those splits if there are enough rows per category.
    time_column : str, default=None
        Column that orders the rows for target statistics. By default the order is random.
    early_stopping : bool or "auto", default="auto"
        Whether to stop by the first metric of the last validation set, and keep the best round. "auto" does so if
        there are validation rows, or `validation_fraction` or `n_iter_no_change` is set; a tuned fit may also.
    validation_fraction : float or "auto", default="auto"
        Fraction of the rows held out for early stopping if there is no validation set. Fixed value: 0.1.
    n_iter_no_change : int or "auto", default="auto"
        Number of rounds without improvement after which to stop. Fixed value: 10.
    tol : float, default=1e-7
        Minimum improvement, as a fraction of the best metric value.
    scoring : str or list of str, default="loss"
        Metrics to compute on the validation sets after each round.
    callback : callable, default=None
        Called after each round with an object that has `n_rounds` and `metrics`. A true result stops the fit.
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
    loss : {"log_loss", "exponential"} or callable, default="log_loss"
        A callable `loss(y, scores)` returns gradients and hessians with the shape of `scores`.
    class_weight : dict or "balanced", default=None
        Weights by class label, which multiply `sample_weight`.

    Attributes
    ----------
    n_estimators_ : int
        Number of rounds in the model, after early stopping.
    settings_ : dict
        The resolved value of each "auto" parameter.
    evals_result_ : dict of str to dict of str to list of float
        Metric values by validation set, metric and round.
    training_loss_ : ndarray of shape (n_evaluations, 2)
        The round and the loss on a sample of the training rows, every tenth round.
    n_features_in_ : int
        Number of feature columns.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names, if the training data has any.
    feature_importances_ : ndarray of shape (n_features_in_,)
        Each column's fraction of the total split gain.
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    """

    loss: str | LossFunction = define_parameter("log_loss", allow.one_of("log_loss", "exponential"), allow.FUNCTION)
    class_weight: ClassWeight = define_parameter(None, allow.LABEL_WEIGHTS, allow.one_of("balanced"), allow.NONE)

    def _build_loss(self, n_classes: int | None) -> Loss:
        assert n_classes is not None
        if callable(self.loss):
            return CustomLoss(LazyPickle(self.loss), LOG_ODDS, LogLoss.metric)
        if self.loss == "exponential" and n_classes > 2:
            raise InputError(f'loss="exponential" requires two classes; got {n_classes}')
        return ExponentialLoss(2) if self.loss == "exponential" else LogLoss(n_classes)

    def _get_fitted_loss(self) -> Loss | None:
        return self._build_loss(len(self.classes_)) if self.loss in ("log_loss", "exponential") else None

    def decision_function(self, X: TableLike, **options: Unpack[PredictionOptions]) -> Predictions:
        """Return the raw scores: the log odds of the second of two classes, or one score per class.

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

    def staged_predict_proba(
        self, X: MemoryTableLike, *, base_margin: ColumnLike | None = None
    ) -> Iterator[np.ndarray]:
        """Yield the class probabilities after each round.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            Data in memory.
        base_margin : str, float or array-like, default=None
            As in `fit`; required if the fit used it.

        Yields
        ------
        ndarray of shape (n_samples, n_classes)
        """
        return self._predict_stages(PROBABILITIES, X, base_margin=base_margin)

    def staged_decision_function(
        self, X: MemoryTableLike, *, base_margin: ColumnLike | None = None
    ) -> Iterator[np.ndarray]:
        """Yield the raw scores after each round.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            Data in memory.
        base_margin : str, float or array-like, default=None
            As in `fit`; required if the fit used it.

        Yields
        ------
        ndarray of shape (n_samples,) for two classes, else (n_samples, n_classes)
        """
        return self._predict_stages(SCORES, X, base_margin=base_margin)


@dataclass(kw_only=True, eq=False, repr=False)
class GradientBoostingRegressor(RegressionMixin, BaseGradientBoosting):
    """Histogram-based gradient boosting for regression.

    Parameters
    ----------
    n_estimators : int or "auto", default="auto"
        Number of boosting rounds. With "auto", the fit tunes the round count and every other "auto" parameter. With
        an integer, those take the fixed values given below.
    learning_rate : float or "auto", default="auto"
        Factor on each leaf value. Fixed value: 0.1.
    grow_policy : {"auto", "depthwise", "leafwise", "symmetric"}, default="auto"
        Tree growth order. "auto" is "leafwise" if `max_leaf_nodes` is set, else "depthwise".
    max_depth : int, None or "auto", default="auto"
        Maximum tree depth, or None for no limit. Fixed value: 6, or None for leafwise trees.
    max_leaf_nodes : int, None or "auto", default="auto"
        Maximum number of leaves per tree. "auto" is 31 for leafwise trees, else None.
    min_samples_leaf : int or "auto", default="auto"
        Minimum number of rows in a leaf. Fixed value: 20.
    min_child_weight : float, default=1e-3
        Minimum sum of hessians in a leaf.
    min_split_gain : float, default=0.0
        Minimum gain of a split; half of XGBoost's `gamma`.
    l1_regularization : float, default=0.0
        L1 penalty on the leaf values.
    l2_regularization : float or "auto", default="auto"
        L2 penalty on the leaf values. Fixed value: 1.0.
    max_delta_step : float, None or "auto", default="auto"
        Maximum absolute leaf value, before the learning rate. Fixed value: None, or 2.0 with a log link.
    sampling : {"auto", "uniform", "goss", "gradient"}, default="auto"
        Row sampling method. Fixed value: "uniform".
    subsample : float or "auto", default="auto"
        Fraction of the rows sampled per round. Fixed value: 1.0, or 0.25 with gradient-based sampling.
    colsample_bytree : float, default=1.0
        Fraction of the features sampled per round.
    max_features : float, int, {"sqrt", "log2"}, None or "auto", default="auto"
        Fraction or number of the features sampled per split. Fixed value: 1.0.
    monotonic_cst : dict or array-like of shape (n_features,), default=None
        Monotonic constraint by column: 1 for increasing, -1 for decreasing, 0 for none.
    interaction_cst : list of lists of columns, {"pairwise", "no_interactions"}, default=None
        Sets of columns that may occur together on a path from root to leaf.
    categorical_encoding : {"auto", "statistics", "native"}, default="auto"
        For columns with more than 32 categories: ordered target statistics, splits on category sets, or ("auto")
        statistics plus those splits if there are enough rows per category.
    time_column : str, default=None
        Column that orders the rows for target statistics. By default the order is random.
    early_stopping : bool or "auto", default="auto"
        Whether to stop by the first metric of the last validation set, and keep the best round. "auto" does so if
        there are validation rows, or `validation_fraction` or `n_iter_no_change` is set; a tuned fit may also.
    validation_fraction : float or "auto", default="auto"
        Fraction of the rows held out for early stopping if there is no validation set. Fixed value: 0.1.
    n_iter_no_change : int or "auto", default="auto"
        Number of rounds without improvement after which to stop. Fixed value: 10.
    tol : float, default=1e-7
        Minimum improvement, as a fraction of the best metric value.
    scoring : str or list of str, default="loss"
        Metrics to compute on the validation sets after each round.
    callback : callable, default=None
        Called after each round with an object that has `n_rounds` and `metrics`. A true result stops the fit.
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
    loss : str or callable, default="squared_error"
        One of "squared_error", "absolute_error", "huber", "quantile", "poisson", "gamma" and "tweedie".
        A callable `loss(y, scores)` returns gradients and hessians with the shape of `scores`.
    quantile : float or "auto", default="auto"
        The quantile of `loss="quantile"`. "auto" is 0.5.
    huber_delta : float or "auto", default="auto"
        The error at which `loss="huber"` becomes linear. "auto" is the 0.9 quantile of the initial absolute errors.
    tweedie_power : float or "auto", default="auto"
        The variance power of `loss="tweedie"`, between 1 and 2. "auto" is 1.5.

    Attributes
    ----------
    n_estimators_ : int
        Number of rounds in the model, after early stopping.
    settings_ : dict
        The resolved value of each "auto" parameter.
    evals_result_ : dict of str to dict of str to list of float
        Metric values by validation set, metric and round.
    training_loss_ : ndarray of shape (n_evaluations, 2)
        The round and the loss on a sample of the training rows, every tenth round.
    n_features_in_ : int
        Number of feature columns.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names, if the training data has any.
    feature_importances_ : ndarray of shape (n_features_in_,)
        Each column's fraction of the total split gain.
    """

    loss: str | LossFunction = define_parameter("squared_error", allow.one_of(*_REGRESSION_LOSSES), allow.FUNCTION)
    quantile: float | str = define_parameter("auto", AUTO, allow.open_interval(0, 1))
    huber_delta: float | str = define_parameter("auto", AUTO, allow.POSITIVE)
    tweedie_power: float | str = define_parameter("auto", AUTO, allow.open_interval(1, 2))

    def _check_parameter_combination(self, auxiliary_columns: Mapping[str, object]) -> None:
        super()._check_parameter_combination(auxiliary_columns)
        for name, loss in _LOSS_BY_PARAMETER.items():
            if getattr(self, name) != "auto" and self.loss != loss:
                raise InputError(f"{name} requires loss={loss!r}; got loss={self.loss!r}")

    def _build_loss(self, n_classes: int | None) -> Loss:
        if callable(self.loss):
            return CustomLoss(LazyPickle(self.loss), SUM, SquaredError.metric)
        if self.loss in ("poisson", "gamma", "tweedie"):
            return TweedieLoss({"poisson": 1, "gamma": 2}.get(self.loss) or _resolve_auto(self.tweedie_power, 1.5))
        if self.loss == "huber":
            return HuberLoss(delta=_resolve_auto(self.huber_delta, 0.0))
        if self.loss == "quantile":
            return PinballLoss(_resolve_auto(self.quantile, 0.5))
        return AbsoluteError() if self.loss == "absolute_error" else SquaredError()

    def _get_fitted_loss(self) -> Loss | None:
        if "huber_delta" in self.settings_:
            return HuberLoss(delta=self.settings_["huber_delta"])
        return self._build_loss(None) if self.loss in _REGRESSION_LOSSES else None


@dataclass(kw_only=True, eq=False, repr=False)
class GradientBoostingRanker(BaseGradientBoosting):
    """LambdaMART: gradient boosting that maximizes NDCG. Higher predictions rank first.

    Parameters
    ----------
    n_estimators : int or "auto", default="auto"
        Number of boosting rounds. With "auto", the fit tunes the round count and every other "auto" parameter. With
        an integer, those take the fixed values given below.
    learning_rate : float or "auto", default="auto"
        Factor on each leaf value. Fixed value: 0.1.
    grow_policy : {"auto", "depthwise", "leafwise", "symmetric"}, default="auto"
        Tree growth order. "auto" is "leafwise" if `max_leaf_nodes` is set, else "depthwise".
    max_depth : int, None or "auto", default="auto"
        Maximum tree depth, or None for no limit. Fixed value: 6, or None for leafwise trees.
    max_leaf_nodes : int, None or "auto", default="auto"
        Maximum number of leaves per tree. "auto" is 31 for leafwise trees, else None.
    min_samples_leaf : int or "auto", default="auto"
        Minimum number of rows in a leaf. Fixed value: 20.
    min_child_weight : float, default=1e-3
        Minimum sum of hessians in a leaf.
    min_split_gain : float, default=0.0
        Minimum gain of a split; half of XGBoost's `gamma`.
    l1_regularization : float, default=0.0
        L1 penalty on the leaf values.
    l2_regularization : float or "auto", default="auto"
        L2 penalty on the leaf values. Fixed value: 1.0.
    max_delta_step : float, None or "auto", default="auto"
        Maximum absolute leaf value, before the learning rate. Fixed value: None, or 2.0 with a log link.
    sampling : {"auto", "uniform", "goss", "gradient"}, default="auto"
        Row sampling method. Fixed value: "uniform".
    subsample : float or "auto", default="auto"
        Fraction of the rows sampled per round. Fixed value: 1.0, or 0.25 with gradient-based sampling.
    colsample_bytree : float, default=1.0
        Fraction of the features sampled per round.
    max_features : float, int, {"sqrt", "log2"}, None or "auto", default="auto"
        Fraction or number of the features sampled per split. Fixed value: 1.0.
    monotonic_cst : dict or array-like of shape (n_features,), default=None
        Monotonic constraint by column: 1 for increasing, -1 for decreasing, 0 for none.
    interaction_cst : list of lists of columns, {"pairwise", "no_interactions"}, default=None
        Sets of columns that may occur together on a path from root to leaf.
    categorical_encoding : {"auto", "statistics", "native"}, default="auto"
        For columns with more than 32 categories: ordered target statistics, splits on category sets, or ("auto")
        statistics plus those splits if there are enough rows per category.
    time_column : str, default=None
        Column that orders the rows for target statistics. By default the order is random.
    early_stopping : bool or "auto", default="auto"
        Whether to stop by the first metric of the last validation set, and keep the best round. "auto" does so if
        there are validation rows, or `validation_fraction` or `n_iter_no_change` is set; a tuned fit may also.
    validation_fraction : float or "auto", default="auto"
        Fraction of the rows held out for early stopping if there is no validation set. Fixed value: 0.1.
    n_iter_no_change : int or "auto", default="auto"
        Number of rounds without improvement after which to stop. Fixed value: 10.
    tol : float, default=1e-7
        Minimum improvement, as a fraction of the best metric value.
    scoring : str or list of str, default="loss"
        Metrics to compute on the validation sets after each round.
    callback : callable, default=None
        Called after each round with an object that has `n_rounds` and `metrics`. A true result stops the fit.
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
    truncation_level : int, default=30
        A pair of rows contributes gradients only if either is among this many at the top of its group.

    Attributes
    ----------
    n_estimators_ : int
        Number of rounds in the model, after early stopping.
    settings_ : dict
        The resolved value of each "auto" parameter.
    evals_result_ : dict of str to dict of str to list of float
        Metric values by validation set, metric and round.
    training_loss_ : ndarray of shape (n_evaluations, 2)
        The round and the loss on a sample of the training rows, every tenth round.
    n_features_in_ : int
        Number of feature columns.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names, if the training data has any.
    feature_importances_ : ndarray of shape (n_features_in_,)
        Each column's fraction of the total split gain.
    group_name_ : str or None
        The name of the `group` column, if `fit` was given one.
    """

    truncation_level: int = define_parameter(30, allow.integer_range(1))

    _saved_attributes = (*BaseGradientBoosting._saved_attributes, "group_name_")

    def fit(  # type: ignore[override]
        self,
        X: TableLike,
        y: ColumnLike | None = None,
        sample_weight: ColumnLike | None = None,
        *,
        group: ColumnLike | None = None,
        features: Sequence[str] | None = None,
        drop: Sequence[str] | None = None,
        filters: Filters = None,
        storage_options: StorageOptions = None,
        eval_set: EvalSets = None,
        validation_filter: Filters = None,
        base_margin: ColumnLike | None = None,
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : path, list of paths, or table of shape (n_samples, n_features)
            Parquet (a file, directory or glob), or a Dask, pandas, Polars, Arrow, NumPy or SciPy table.
        y : str or array-like of shape (n_samples,)
            The relevance, from 0 to 60: a column name, or one value per row.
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
        group : str or array-like of shape (n_samples,)
            The query of each row. The rows of a query must be consecutive, and number at most 10,000.
        base_margin : str, float or array-like of shape (n_samples,), default=None
            Initial raw scores, which replace the intercept.

        Returns
        -------
        self
            The fitted estimator.
        """
        if group is None:
            raise InputError("a ranker needs group, the column that identifies each row's query; got None")
        training = DataInput(
            X, y, sample_weight, filters, storage_options, auxiliary_columns={GROUP: group, BASE_MARGIN: base_margin}
        )
        self._validate_and_fit(FitInput(training, features, drop, (), validation_filter), eval_set)
        self.group_name_ = name if isinstance(name := training.auxiliary_columns[GROUP], str) else None
        return self

    def score(
        self,
        X: TableLike,
        y: ColumnLike | None = None,
        sample_weight: ColumnLike | None = None,
        *,
        group: ColumnLike | None = None,
    ) -> float:
        """Return the mean NDCG@10 over the groups.

        Parameters
        ----------
        X, y, sample_weight, group
            As in `fit`.

        Returns
        -------
        float
        """
        return self.evaluate(X, y, sample_weight, group=group)[LambdaRank.metric]

    def _build_loss(self, n_classes: int | None) -> Loss:
        return LambdaRank(self.truncation_level)

    def _get_fitted_loss(self) -> None:
        return None


def _resolve_auto(value: float | str, default: float) -> float:
    return default if value == "auto" else float(value)
