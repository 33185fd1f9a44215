"""The estimators' methods that evaluate, explain and export a fitted model."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict, Unpack

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils.validation import check_is_fitted

from dask_ensembles.dataset.dataset import DataInput
from dask_ensembles.dataset.targets import BASE_MARGIN, EXPOSURE, GROUP
from dask_ensembles.errors import InputError, require_extra
from dask_ensembles.estimators.parameter_validation import integer_range
from dask_ensembles.estimators.serialization import encode_parameters
from dask_ensembles.inspection.context import PredictionContext, open_prediction_context
from dask_ensembles.inspection.description import Description, compute_tree_sizes, describe_columns
from dask_ensembles.inspection.evaluation import Evaluator, evaluate_model
from dask_ensembles.inspection.partial_dependence import compute_partial_dependence
from dask_ensembles.inspection.permutation_importance import (
    ColumnSets,
    compute_permutation_importance,
    resolve_column_sets,
)
from dask_ensembles.inspection.report.tree_preview import build_tree_preview
from dask_ensembles.inspection.tree_shap import build_shap_ensemble
from dask_ensembles.io.location import Location
from dask_ensembles.io.output_files import check_output_path, write_atomic
from dask_ensembles.losses.base import Loss
from dask_ensembles.losses.ranking import LambdaRank
from dask_ensembles.metrics.evaluation import Evaluation
from dask_ensembles.model.ensemble import Ensemble
from dask_ensembles.model.export.exporter import check_export_format, export_ensemble
from dask_ensembles.model.prediction.dispatch import OffsetLike, PassthroughSelector, predict_table
from dask_ensembles.progress import Progress
from dask_ensembles.type_aliases import (
    ColumnLike,
    ColumnSelector,
    Filters,
    PathLike,
    Predictions,
    StorageOptions,
    TableLike,
)


class DataOptions(TypedDict, total=False):
    """The keyword arguments that say how to read a dataset. `PredictionMixin.predict` documents them."""

    filters: Filters
    storage_options: StorageOptions
    exposure: OffsetLike
    base_margin: OffsetLike


class InspectionMixin:
    """The evaluation, explanation and export methods of every estimator."""

    ensemble_: Ensemble
    target_name_: str | None
    notes_: list[str]
    timings_: dict[str, float]
    verbose: bool | int | str
    get_params: Callable[..., dict[str, Any]]

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each column's fraction of the splits' total gain, of shape (n_columns,)."""
        check_is_fitted(self)
        return self.ensemble_.compute_feature_importances()

    def evaluate(
        self,
        X: TableLike,
        y: ColumnLike | None = None,
        sample_weight: ColumnLike | None = None,
        *,
        threshold: float | None = None,
        group: ColumnLike | None = None,
        **options: Unpack[DataOptions],
    ) -> Evaluation:
        """Compute all of the model's metrics in one pass over data of any size.

        Parameters
        ----------
        X : path, Dask collection or in-memory table of shape (n_rows, n_columns)
            The rows.
        y : str or array-like of shape (n_rows,), default=None
            The targets, or the name of their column. By default, the column that the model was fitted on.
        sample_weight : str or array-like of shape (n_rows,), default=None
            Row weights, or the name of their column.
        threshold : float, default=None
            With two classes, predict the second where its probability is at least this.
        group : str or array-like of shape (n_rows,), default=None
            Query ids, or the name of their column. Adds NDCG over groups of consecutive rows with equal ids.
        **options
            `filters`, `storage_options`, `exposure` and `base_margin`, as for `predict`.

        Returns
        -------
        evaluation : Evaluation
            A mapping from metric name to value, with baselines, per-class metrics and the confusion matrix.
        """
        with self._open_evaluator(X, y, sample_weight, threshold, group, options, single_pass=True) as opened:
            return evaluate_model(*opened)

    def permutation_importance(
        self,
        X: TableLike,
        y: ColumnLike | None = None,
        sample_weight: ColumnLike | None = None,
        *,
        columns: ColumnSets | None = None,
        scoring: str | None = None,
        n_repeats: int = 5,
        random_state: int = 0,
        threshold: float | None = None,
        group: ColumnLike | None = None,
        **options: Unpack[DataOptions],
    ) -> pd.DataFrame:
        """Measure how much a metric worsens when each column is shuffled.

        Parameters
        ----------
        X, y, sample_weight
            As for `evaluate`.
        columns : list or dict, default=None
            Column names or positions; by default, all. The columns of a nested list are shuffled together, and a
            dict names such lists.
        scoring : str, default=None
            A metric of `evaluate`, or "ndcg@k". By default "ndcg@10" with groups, else the fitted loss, log loss
            or RMSE.
        n_repeats : int, default=5
            The number of shuffles of each column.
        random_state : int, default=0
            The seed of the shuffles.
        threshold, group, **options
            As for `evaluate`.

        Returns
        -------
        importances : pandas.DataFrame
            The mean `importance` and its `std` over the repeats, most important first. A positive importance
            means that shuffling worsened the metric.
        """
        check_is_fitted(self)
        _validate_integer("n_repeats", n_repeats, 1)
        _validate_integer("random_state", random_state, 0, 2**64 - 1)
        column_sets = resolve_column_sets(columns, self.ensemble_.aggregator.schema)
        with self._open_evaluator(X, y, sample_weight, threshold, group, options) as opened:
            return compute_permutation_importance(*opened, column_sets, scoring, n_repeats, random_state)

    def partial_dependence(
        self,
        X: TableLike,
        columns: ColumnSelector,
        sample_weight: ColumnLike | None = None,
        *,
        grid_resolution: int = 20,
        custom_values: Mapping[Any, Sequence[object]] | None = None,
        **options: Unpack[DataOptions],
    ) -> pd.DataFrame:
        """Compute the mean prediction over all rows at each point of a grid of column values.

        Parameters
        ----------
        X : path, Dask collection or in-memory table of shape (n_rows, n_columns)
            The rows.
        columns : str, int or list of them
            The names or positions of the columns to vary. Several give every combination of their values.
        sample_weight : str or array-like of shape (n_rows,), default=None
            Row weights, or the name of their column.
        grid_resolution : int, default=20
            The maximum number of values of a column: its quantiles from 5% to 95%, or its most frequent
            categories. A missing value is added if the column has any.
        custom_values : dict, default=None
            By column, the values to use instead. A list or struct column requires them.
        **options
            `filters`, `storage_options`, `exposure` and `base_margin`, as for `predict`.

        Returns
        -------
        dependence : pandas.DataFrame
            The mean `prediction`, or `proba_<label>` for each class, indexed by the grid.
        """
        check_is_fitted(self)
        _validate_integer("grid_resolution", grid_resolution, 2)
        schema, custom_values = self.ensemble_.aggregator.schema, custom_values or {}
        indices = schema.get_column_indices(columns, "columns")
        if not isinstance(custom_values, Mapping):
            raise InputError(f"custom_values must be a dict of values by column; got {type(custom_values).__name__}")
        grids = {schema.get_column_indices(name, "custom_values")[0]: grid for name, grid in custom_values.items()}
        if unused := grids.keys() - indices:
            raise InputError(f"custom_values has {schema.columns[min(unused)]!r}, which is not in columns={columns!r}")
        data = _build_input(X, None, sample_weight, **options)
        with open_prediction_context(self.ensemble_, data, Progress(self.verbose)) as context:
            return compute_partial_dependence(context, indices, grid_resolution, grids)

    def shap_values(
        self,
        X: TableLike,
        *,
        keep: PassthroughSelector = None,
        filters: Filters = None,
        storage_options: StorageOptions = None,
        exposure: OffsetLike = None,
        base_margin: OffsetLike = None,
    ) -> Predictions:
        """Compute each column's exact path-dependent SHAP value for each row. The model must be additive.

        Parameters
        ----------
        X : path, Dask collection or in-memory table of shape (n_rows, n_columns)
            The rows.
        keep, filters, storage_options, exposure, base_margin
            As for `predict`.

        Returns
        -------
        values : ndarray or Dask array of shape (n_rows, n_columns + 1), or a frame
            Lazy where `predict` is. The last column is the base value, and each row sums to its raw prediction. A
            frame has `shap_<column>` and `base_value`. More than two classes add a last axis to an array, and
            `_<label>` to a frame's column names.
        """
        check_is_fitted(self)
        options = DataOptions(
            filters=filters, storage_options=storage_options, exposure=exposure, base_margin=base_margin
        )
        return predict_table(self, *build_shap_ensemble(self.ensemble_), X, keep=keep, **options)

    def describe(self) -> Description:
        """Summarize the fitted model, without data.

        Returns
        -------
        description : Description
            The `columns`, resolved `settings`, sizes of the `trees`, learning `curves`, `timings` and `notes`. It
            prints as tables, and has `to_dict()`.
        """
        check_is_fitted(self)
        aggregator, parameters = self.ensemble_.aggregator, self.get_params(deep=False)
        settings = {name: parameters[name] for name in encode_parameters(dict.fromkeys(parameters))}
        return Description(
            estimator=type(self).__name__,
            target=self.target_name_,
            labels=None if aggregator.classes is None else aggregator.classes.tolist(),
            columns=describe_columns(aggregator.schema, getattr(self, "feature_importances_", None)),
            settings=settings | getattr(self, "settings_", {}) | {"random_state": getattr(self, "seed_", None)},
            n_members=len(getattr(self, "estimators_", ())) or self.ensemble_.n_trees,
            trees=compute_tree_sizes(self.ensemble_),
            curves=self._collect_curves(),
            out_of_bag=getattr(self, "oob_evaluation_", None),
            timings=dict(getattr(self, "timings_", {})),
            notes=list(self.notes_),
        )

    def report(
        self,
        path: PathLike,
        X: TableLike | None = None,
        y: ColumnLike | None = None,
        sample_weight: ColumnLike | None = None,
        *,
        threshold: float | None = None,
        group: ColumnLike | None = None,
        **options: Unpack[DataOptions],
    ) -> None:
        """Write a self-contained HTML report. This requires the extra `dask-ensembles[report]`.

        Parameters
        ----------
        path : str or path-like
            The file to write, local or on any fsspec file system.
        X : path, Dask collection or in-memory table, default=None
            The rows for metrics, permutation importance and partial dependence. Without them, the report has
            `describe()` and any out-of-bag metrics.
        y, sample_weight, threshold, group, **options
            As for `evaluate`.
        """
        with require_extra("report"):
            from dask_ensembles.inspection.report.page import collect_report_data, render_report

        if not isinstance(path, str | os.PathLike):
            raise InputError(f"path must be the file to write, and the data follows it; got {type(path).__name__}")
        description, report_data = self.describe(), None
        check_output_path(location := _build_input(path, None, None, **options).resolve_location(path))
        arguments = {"y": y, "sample_weight": sample_weight, "threshold": threshold, "group": group, **options}
        if X is not None:
            with self._open_evaluator(X, y, sample_weight, threshold, group, options) as opened:
                report_data = collect_report_data(*opened, description.columns.get("gain"))
        elif unused := [name for name, value in arguments.items() if value is not None and name != "storage_options"]:
            raise InputError(f"{unused[0]} needs data to apply to, but X is None")
        write_atomic(location, render_report(description, build_tree_preview(self.ensemble_), report_data))

    def export(self, path: PathLike, format: str, *, storage_options: StorageOptions = None) -> None:
        """Write the model in another library's format, and the encoding of its inputs to `<path>.schema.json`.

        Parameters
        ----------
        path : str or path-like
            The file to write, local or on any fsspec file system.
        format : {"lightgbm", "onnx"}
            LightGBM's text format, or ONNX.
        storage_options : dict, default=None
            Passed to fsspec.
        """
        check_is_fitted(self)
        export_ensemble(self.ensemble_, format, Location.build_from_url(path, storage_options))

    def _get_fitted_loss(self) -> Loss | None:
        return None

    def _get_default_metric(self) -> str:
        """Return the name of the metric that is closest to the training objective."""
        if loss := self._get_fitted_loss():
            return loss.metric
        return LambdaRank.metric if hasattr(self, "group_name_") else "log_loss" if is_classifier(self) else "rmse"

    @contextmanager
    def _open_evaluator(
        self,
        X: TableLike,
        y: ColumnLike | None,
        sample_weight: ColumnLike | None,
        threshold: float | None,
        group: ColumnLike | None,
        options: DataOptions,
        single_pass: bool = False,
    ) -> Iterator[tuple[PredictionContext, Evaluator]]:
        """Open labelled data for evaluation. `y` and `group` default to the columns that the fit used."""
        check_is_fitted(self)
        if (y := self.target_name_ if y is None else y) is None:
            raise InputError("y is required, because the model's target had no name; pass a column name or values")
        group = getattr(self, "group_name_", None) if group is None else group
        data = _build_input(X, y, sample_weight, group, **options)
        with open_prediction_context(self.ensemble_, data, Progress(self.verbose), single_pass) as context:
            metric, loss = self._get_default_metric(), self._get_fitted_loss()
            yield context, Evaluator(context.predictor, context.target_reader, metric, loss, threshold)

    def _collect_curves(self) -> dict[str, pd.DataFrame]:
        """Return the learning curves by metric, with a column for each dataset."""
        by_metric: dict[str, dict[str, pd.Series]] = {}
        if len(training := np.asarray(getattr(self, "training_loss_", ()))):
            by_metric[self._get_default_metric()] = {"training sample": _convert_to_curve(training)}
        for name, metrics in getattr(self, "evals_result_", {}).items():
            for metric, values in metrics.items():
                by_metric.setdefault(metric, {})[name] = pd.Series(values, range(1, len(values) + 1), np.float64)
        curves = {metric: pd.DataFrame(columns).rename_axis("rounds") for metric, columns in by_metric.items()}
        if len(out_of_bag := np.asarray(getattr(self, "oob_curve_", ()))):
            metric = "error_rate" if is_classifier(self) else "rmse"
            curves[metric] = pd.DataFrame({"out of bag": _convert_to_curve(out_of_bag)}).rename_axis("members")
        return {metric: curve for metric, curve in curves.items() if len(curve)}


def get_exportable_parameters(estimator: BaseEstimator, format: str, offsets: Collection[str] = ()) -> dict[str, str]:
    """Return the parameters to set so that a fit with `offsets` can be exported. Raise if there are none."""
    check_export_format(format, offsets)
    parameters, name = estimator.get_params(deep=False), type(estimator).__name__
    if not name.startswith(("GradientBoosting", "RandomForest", "ExtraTrees", "Bagging")):
        raise InputError(f"{format} cannot express {name}; only gradient boosting, forests and bagged trees export")
    if (member := parameters.get("estimator")) is not None:
        raise InputError(f"{format} cannot express {name} with estimator={member!r}; use estimator=None to bag trees")
    if time_column := parameters.get("time_column"):
        raise InputError(f"{format} cannot express target statistics, which time_column={time_column!r} requires")
    return {"categorical_encoding": "native"} if "categorical_encoding" in parameters else {}


def _build_input(
    X: TableLike,
    y: ColumnLike | None,
    sample_weight: ColumnLike | None,
    group: ColumnLike | None = None,
    /,
    *,
    filters: Filters = None,
    storage_options: StorageOptions = None,
    exposure: OffsetLike = None,
    base_margin: OffsetLike = None,
) -> DataInput:
    auxiliary_columns = {EXPOSURE: exposure, BASE_MARGIN: base_margin, GROUP: group}
    return DataInput(X, y, sample_weight, filters, storage_options, auxiliary_columns=auxiliary_columns)


def _validate_integer(name: str, value: object, *limits: int) -> None:
    if not (constraint := integer_range(*limits)).is_satisfied_by(value):
        raise InputError(f"{name} must be {constraint.description}; got {value!r}")


def _convert_to_curve(points: np.ndarray) -> pd.Series:
    """Convert (n_points, 2) pairs of a round or member count and a metric value to a Series."""
    return pd.Series(points[:, 1], points[:, 0].astype(np.int64))
