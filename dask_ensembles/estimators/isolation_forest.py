"""The isolation forest estimator."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NoReturn, Self, Unpack

from sklearn.base import OutlierMixin
from sklearn.utils.validation import check_is_fitted

from dask_ensembles.dataset.dataset import DataInput
from dask_ensembles.errors import InputError
from dask_ensembles.estimators import parameter_validation as allow
from dask_ensembles.estimators.base import BaseEnsemble
from dask_ensembles.estimators.parameter_validation import ParameterConstraint, define_parameter
from dask_ensembles.estimators.prediction_mixins import PredictionMixin, PredictionOptions
from dask_ensembles.fit_context import FitContext, FitResult
from dask_ensembles.forest.isolation import fit_isolation_forest
from dask_ensembles.forest.trainer import BLOCKS_MEMORY_FRACTION
from dask_ensembles.model.aggregators import IsolationAggregator
from dask_ensembles.model.prediction.output import ANOMALY_SCORES, SCORES, IsolationOutputFormatter
from dask_ensembles.training_data.training_set import DataRequirements, FitInput
from dask_ensembles.type_aliases import ColumnLike, Filters, Predictions, StorageOptions, TableLike

_AT_MOST_HALF = ParameterConstraint(
    "a fraction above 0 and at most 0.5", lambda value: allow.FRACTION.is_satisfied_by(value) and value <= 0.5
)


@dataclass(eq=False, repr=False)
class IsolationForest(OutlierMixin, PredictionMixin, BaseEnsemble):
    """An outlier detector that scores a row by the number of random splits needed to isolate it.

    Parameters
    ----------
    n_estimators : int, default=100
        Number of trees.
    max_samples : int, float or "auto", default="auto"
        Rows per tree: a count or a fraction. "auto" is 256.
    contamination : float or "auto", default="auto"
        Fraction of the training weight, at most 0.5, that counts as outliers. "auto" sets `offset_` to -0.5.
    max_features : int or float, default=1.0
        Count or fraction of the features drawn for each tree.
    bootstrap : bool, default=False
        Draw rows with replacement. Rows with unequal weights always are, in proportion to their weights.
    categorical_features : list of str, int or bool, default=None
        Names, positions or a mask of numeric columns to treat as categorical.
    max_bins : int, default=255
        One more than the maximum number of distinct thresholds per feature. Values below 255 have no effect.
    random_state : int, Generator or RandomState, default=None
        The seed. With None, one is drawn and stored as `seed_`.
    verbose : bool or "auto", default="auto"
        Whether to show progress. "auto" shows it once the fit has taken three seconds.

    Attributes
    ----------
    offset_ : float
        The value of `score_samples` below which a row is an outlier.
    max_samples_ : int
        Rows per tree.
    n_features_in_, feature_names_in_, seed_, notes_, timings_
        The input columns, the seed, the fit's messages, and the seconds spent in each phase.
    """

    n_estimators: int = define_parameter(100, allow.integer_range(1))
    _: KW_ONLY
    max_samples: float | str = define_parameter("auto", allow.AUTO, allow.integer_range(1), allow.FRACTION)
    contamination: float | str = define_parameter("auto", allow.AUTO, _AT_MOST_HALF)
    max_features: float = define_parameter(1.0, allow.FRACTION, allow.integer_range(1))
    bootstrap: bool = define_parameter(False, allow.BOOLEAN)

    _saved_attributes = (*BaseEnsemble._saved_attributes, "max_samples_")
    _formatter_class = IsolationOutputFormatter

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
    ) -> Self:
        """Fit the forest.

        Parameters
        ----------
        X : path, list of paths, Dask collection or table
            Training data with n_rows rows.
        y : str, default=None
            Ignored, except that a column with this name is not used as a feature.
        sample_weight : str or array-like of shape (n_rows,), default=None
            Row weights: a column name or values.
        features, drop : list of str, default=None
            The columns to use as features, and the columns to exclude.
        filters : list, default=None
            Row filters in pyarrow's notation.
        storage_options : dict, default=None
            Passed to fsspec.

        Returns
        -------
        self
        """
        dropped = [] if drop is None else [drop] if isinstance(drop, str) else list(drop)
        if isinstance(y, str):
            dropped.append(y)
        return self._fit(FitInput(DataInput(X, None, sample_weight, filters, storage_options), features, dropped))

    @property
    def offset_(self) -> float:
        """The offset such that `decision_function = score_samples - offset_`."""
        check_is_fitted(self)
        assert isinstance(self.ensemble_.aggregator, IsolationAggregator)
        return self.ensemble_.aggregator.threshold

    def score_samples(self, X: TableLike, **options: Unpack[PredictionOptions]) -> Predictions:
        """Compute the negated anomaly score of each row.

        Parameters
        ----------
        X, **options
            As for `predict`.

        Returns
        -------
        array or Series of shape (n_rows,)
            Between -1 and 0; lower is more abnormal. Lazy for a path or a Dask collection.
        """
        return self._predict_output(ANOMALY_SCORES, X, **options)

    def decision_function(self, X: TableLike, **options: Unpack[PredictionOptions]) -> Predictions:
        """Compute `score_samples(X) - offset_`.

        Parameters
        ----------
        X, **options
            As for `predict`.

        Returns
        -------
        array or Series of shape (n_rows,)
            Negative for an outlier, which `predict` labels -1. Lazy for a path or a Dask collection.
        """
        return self._predict_output(SCORES, X, **options)

    def _open_evaluator(self, *arguments: object, **options: object) -> NoReturn:
        raise InputError(
            "an isolation forest has no target to evaluate against; compare score_samples with your labels, and call "
            "report without data"
        )

    def _get_data_requirements(self) -> DataRequirements:
        return DataRequirements(
            False, self.max_bins, self.categorical_features, lambda n_classes: 0, BLOCKS_MEMORY_FRACTION
        )

    def _fit_ensemble(self, context: FitContext) -> FitResult:
        return fit_isolation_forest(
            context,
            n_estimators=self.n_estimators,
            max_samples=self.max_samples,
            contamination=self.contamination,
            max_features=self.max_features,
            bootstrap=self.bootstrap,
            max_bins=self.max_bins,
        )
