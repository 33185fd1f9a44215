"""The estimators' prediction methods. Data in memory gives NumPy; a path or a Dask collection gives a lazy result."""

from collections.abc import Iterator
from typing import TypedDict, Unpack

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from dask_ensembles.dataset.targets import BASE_MARGIN, EXPOSURE
from dask_ensembles.inspection.evaluation import compute_accuracy, compute_r2
from dask_ensembles.io.dask_collections import is_dask_collection
from dask_ensembles.io.location import is_paths
from dask_ensembles.model.ensemble import Ensemble
from dask_ensembles.model.prediction.dispatch import OffsetLike, PassthroughSelector, predict_stages, predict_table
from dask_ensembles.model.prediction.output import (
    LABELS,
    LABELS_AND_PROBABILITIES,
    PROBABILITIES,
    OutputFormatter,
    build_member_ensemble,
)
from dask_ensembles.type_aliases import ColumnLike, Filters, Predictions, StorageOptions, TableLike


class PredictionOptions(TypedDict, total=False):
    """The keyword arguments of `PredictionMixin.predict`, which documents them."""

    keep: PassthroughSelector
    filters: Filters
    storage_options: StorageOptions
    exposure: OffsetLike
    base_margin: OffsetLike


class PredictionMixin:
    """The prediction methods of every estimator."""

    ensemble_: Ensemble
    verbose: bool | int | str
    _formatter_class = OutputFormatter

    def predict(self, X: TableLike, **options: Unpack[PredictionOptions]) -> Predictions:
        """Predict a class label or a value for each row, in order.

        Parameters
        ----------
        X : path, Dask collection or in-memory table of shape (n_rows, n_columns)
            The rows. Columns are matched by name if the model was fitted with names.
        keep : str or list of str, default=None
            Columns of `X` to copy to the result, which makes it a frame.
        filters : list, default=None
            Row filters in pyarrow's notation, if `X` is a path.
        storage_options : dict, default=None
            Passed to fsspec, if `X` is a path.
        exposure, base_margin : str, array-like of shape (n_rows,) or float, default=None
            For a model that was fitted with that offset: a column name, a value for each row, or one number.
            By default, the column that the fit used.

        Returns
        -------
        predictions : ndarray, Dask array or Dask Series of shape (n_rows,)
            NumPy for data in memory, a Dask array for a Dask array, and a lazy Series for a path or a Dask frame.
            With `keep`, a frame of the kept columns and `prediction`.
        """
        return self._predict_output(LABELS, X, **options)

    def predict_frame(self, X: TableLike, **options: Unpack[PredictionOptions]) -> Predictions:
        """Predict labels or values, and any class probabilities, in one pass.

        Parameters
        ----------
        X : path, Dask frame or in-memory table of shape (n_rows, n_columns)
            The rows.
        **options
            `keep`, `filters`, `storage_options`, `exposure` and `base_margin`, as for `predict`.

        Returns
        -------
        predictions : pandas or Dask frame
            The kept columns, `prediction`, and `proba_<label>` for each class of a classifier or `score` for an
            isolation forest. It is lazy unless `X` is in memory.
        """
        return self._predict_output(LABELS_AND_PROBABILITIES, X, **options)

    def _predict_output(self, output_type: str, X: TableLike, **options: Unpack[PredictionOptions]) -> Predictions:
        if not hasattr(self, "ensemble_"):  # check_is_fitted takes as long as predicting a row
            check_is_fitted(self)
        formatter = self._formatter_class(self.ensemble_.aggregator, self.ensemble_.n_trees, output_type)
        return predict_table(self, self.ensemble_, formatter, X, **options)

    def _predict_stages(
        self, output_type: str, X: TableLike, exposure: OffsetLike = None, base_margin: OffsetLike = None
    ) -> Iterator[np.ndarray]:
        check_is_fitted(self)
        offsets = {EXPOSURE: exposure, BASE_MARGIN: base_margin}
        return predict_stages(type(self).__name__, self.ensemble_, output_type, X, offsets)


class ClassificationMixin(ClassifierMixin, PredictionMixin):
    """The prediction and scoring methods of classifiers."""

    def predict_proba(self, X: TableLike, **options: Unpack[PredictionOptions]) -> Predictions:
        """Predict the probability of each class for each row.

        Parameters
        ----------
        X : path, Dask collection or in-memory table of shape (n_rows, n_columns)
            The rows.
        **options
            `keep`, `filters`, `storage_options`, `exposure` and `base_margin`, as for `predict`.

        Returns
        -------
        probabilities : ndarray, Dask array or frame of shape (n_rows, n_classes)
            In the order of `classes_`, and lazy where `predict` is. A frame has the columns `proba_<label>`.
        """
        return self._predict_output(PROBABILITIES, X, **options)

    def score(self, X: TableLike, y: ColumnLike, sample_weight: ColumnLike | None = None) -> float:
        """Return the accuracy of the predictions for `X`.

        Parameters
        ----------
        X : path, Dask collection or in-memory table of shape (n_rows, n_columns)
            The rows.
        y : str or array-like of shape (n_rows,)
            The true labels, or the name of their column.
        sample_weight : str or array-like of shape (n_rows,), default=None
            Row weights. A column name requires `y` to be one too, unless `X` is a path or a Dask collection.

        Returns
        -------
        score : float
            The weighted fraction of rows that are classified correctly.
        """
        if _requires_evaluate(X, y):
            return float(self.evaluate(X, y, sample_weight)["accuracy"])
        predictions = np.asarray(self.predict(X))  # before `classes_`, to raise NotFittedError
        return compute_accuracy(self.classes_, y, predictions, sample_weight)


class RegressionMixin(RegressorMixin, PredictionMixin):
    """The prediction and scoring methods of regressors."""

    def score(self, X: TableLike, y: ColumnLike, sample_weight: ColumnLike | None = None) -> float:
        """Return the coefficient of determination, R², of the predictions for `X`.

        Parameters
        ----------
        X : path, Dask collection or in-memory table of shape (n_rows, n_columns)
            The rows.
        y : str or array-like of shape (n_rows,)
            The true targets, or the name of their column.
        sample_weight : str or array-like of shape (n_rows,), default=None
            Row weights. A column name requires `y` to be one too, unless `X` is a path or a Dask collection.

        Returns
        -------
        score : float
            1 for exact predictions, and 0 for those of the mean of `y`.
        """
        if _requires_evaluate(X, y):
            return float(self.evaluate(X, y, sample_weight)["r2"])
        return compute_r2(y, np.asarray(self.predict(X)), sample_weight)


def _requires_evaluate(X: object, y: object) -> bool:
    return is_paths(X) or is_dask_collection(X) or is_dask_collection(y) or isinstance(y, str)


class MemberPredictionMixin:
    """The predictions of each member of a forest, bagging, voting or stacking ensemble."""

    ensemble_: Ensemble
    verbose: bool | int | str

    def predict_members(
        self,
        X: TableLike,
        *,
        keep: PassthroughSelector = None,
        filters: Filters = None,
        storage_options: StorageOptions = None,
    ) -> Predictions:
        """Predict a class label or a value for each row with each member.

        Parameters
        ----------
        X : path, Dask collection or in-memory table of shape (n_rows, n_columns)
            The rows.
        keep, filters, storage_options
            As for `predict`.

        Returns
        -------
        predictions : ndarray, Dask array or frame of shape (n_rows, n_members)
            Lazy where `predict` is. A frame has a column named after each member.
        """
        return self._predict_members(LABELS, X, keep=keep, filters=filters, storage_options=storage_options)

    def _predict_members(self, output_type: str, X: TableLike, **options: Unpack[PredictionOptions]) -> Predictions:
        check_is_fitted(self)
        return predict_table(self, *build_member_ensemble(self.ensemble_, output_type), X, **options)


class MemberClassificationMixin(MemberPredictionMixin):
    """The class probabilities of each member of an ensemble."""

    def predict_members_proba(
        self,
        X: TableLike,
        *,
        keep: PassthroughSelector = None,
        filters: Filters = None,
        storage_options: StorageOptions = None,
    ) -> Predictions:
        """Predict the probability of each class for each row with each member.

        Parameters
        ----------
        X : path, Dask collection or in-memory table of shape (n_rows, n_columns)
            The rows.
        keep, filters, storage_options
            As for `predict`.

        Returns
        -------
        probabilities : ndarray or Dask array of shape (n_rows, n_members, n_classes), or a frame
            Lazy where `predict` is. A frame has the columns `<member>_proba_<label>`.
        """
        return self._predict_members(PROBABILITIES, X, keep=keep, filters=filters, storage_options=storage_options)
