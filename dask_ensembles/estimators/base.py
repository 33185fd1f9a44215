"""The base classes of all estimators: the steps of a fit, fitted attributes, warm starts, checkpoints and saving."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from dask_ensembles.dataset.dataset import DataInput
from dask_ensembles.errors import DataChangedError, InputError
from dask_ensembles.estimators import parameter_validation as allow
from dask_ensembles.estimators.inspection_mixin import InspectionMixin
from dask_ensembles.estimators.parameter_validation import check_parameters, define_parameter
from dask_ensembles.estimators.serialization import PickleMixin, encode_estimator, encode_fitted, encode_parameters
from dask_ensembles.fit_context import FitContext, FitResult, is_integer, resolve_seed
from dask_ensembles.io.location import Location
from dask_ensembles.io.output_files import FileType, check_output_path
from dask_ensembles.limits import MAX_BINS
from dask_ensembles.model.ensemble import Ensemble
from dask_ensembles.model.external import ExternalAggregator
from dask_ensembles.model.remapping import remap_ensemble
from dask_ensembles.model.serialization.checkpoints import Checkpoint
from dask_ensembles.model.serialization.codec import serialize_ensemble
from dask_ensembles.model.serialization.file_format import Document, write_payload
from dask_ensembles.progress import Progress
from dask_ensembles.runtime.selection import open_runtime
from dask_ensembles.training_data.training_set import DataRequirements, FitInput, build_training_set
from dask_ensembles.type_aliases import ColumnLike, Filters, PathLike, Seed, StorageOptions, TableLike


@dataclass(kw_only=True, eq=False, repr=False)
class BaseEnsemble(PickleMixin, InspectionMixin, BaseEstimator, ABC):
    """The base class of all estimators. A subclass declares its parameters as fields, and trains in `_fit_ensemble`."""

    categorical_features: Sequence[str | int] | None = define_parameter(None, allow.COLUMNS, allow.NONE)
    max_bins: int = define_parameter(255, allow.integer_range(2, MAX_BINS))
    random_state: Seed = define_parameter(None, allow.integer_range(0, 2**64 - 1), allow.GENERATOR, allow.NONE)
    verbose: bool | int | str = define_parameter("auto", allow.one_of("auto"), allow.BOOLEAN, allow.integer_range(0))

    # The fitted attributes that a model file stores in addition to the ensemble.
    _saved_attributes: ClassVar[tuple[str, ...]] = ("n_estimators_", "seed_", "target_name_", "notes_", "timings_")

    @abstractmethod
    def _get_data_requirements(self) -> DataRequirements:
        """Return how the training data must be read and binned."""

    @abstractmethod
    def _fit_ensemble(self, context: FitContext, /) -> FitResult:
        """Train, and return the ensemble with the fitted attributes that are specific to the model type."""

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
        """Fit the model. If the fit fails, the estimator is unchanged.

        Parameters
        ----------
        X : path, list of paths or table of shape (n_rows, n_columns)
            Parquet data (a file, directory, glob or URL), or a Dask, pandas, Polars, Arrow, NumPy or SciPy table.
        y : str or array-like of shape (n_rows,), default=None
            The target: the name of a column of `X`, or one value per row. Required by supervised estimators.
        sample_weight : str or array-like of shape (n_rows,), default=None
            The row weights: the name of a column of `X`, or one value per row.
        features : list of str, default=None
            The columns to use. By default, all except the target and the weights.
        drop : list of str, default=None
            The columns to exclude.
        filters : list of tuple, default=None
            The rows to use, as ``[(column, operator, value), ...]``.
        storage_options : dict, default=None
            Passed to fsspec, for URLs.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._fit(FitInput(DataInput(X, y, sample_weight, filters, storage_options), features, drop))

    def _fit(self, inputs: FitInput) -> Self:
        """Validate parameters, train, and set the fitted attributes. Restart once if the data changes meanwhile."""
        check_parameters(self)
        y = inputs.training.y
        if y is None and self.__sklearn_tags__().target_tags.required:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        warm_start_model = self._get_warm_start_model()
        progress, checkpoint = Progress(self.verbose), self._open_checkpoint(inputs, warm_start_model)
        try:
            ensemble, attributes = self._run_fit_attempt(inputs, warm_start_model, checkpoint, progress)
        except DataChangedError as error:
            progress.emit_warning(f"Restarting the fit: {error}.")
            checkpoint.discard_progress()
            ensemble, attributes = self._run_fit_attempt(inputs, warm_start_model, checkpoint, progress)
        target = y if isinstance(y, str) else getattr(y, "name", None)
        self._finalize_fit(ensemble, attributes, checkpoint.seed, target if isinstance(target, str) else None, progress)
        checkpoint.mark_complete()
        return self

    def _finalize_fit(
        self, ensemble: Ensemble, attributes: Mapping[str, object], seed: int, target: str | None, progress: Progress
    ) -> None:
        """Set the model type's fitted `attributes` and those that all estimators have."""
        defaults = {"n_estimators_": ensemble.n_rounds, "seed_": seed, "target_name_": target}
        log = {"notes_": progress.notes, "timings_": progress.phase_seconds}
        self._set_fitted_attributes(ensemble, {**defaults, **attributes, **log})

    def _check_parameter_combination(self, auxiliary_columns: Mapping[str, object]) -> None:
        """Raise InputError for parameters that conflict with each other or with the roles in `auxiliary_columns`."""

    def _get_zero_weight_labels(self) -> frozenset[Hashable]:
        """Return the labels with class_weight 0. Their rows do not contribute to the schema."""
        class_weight = getattr(self, "class_weight", None)
        weights = class_weight if isinstance(class_weight, Mapping) else {}
        return frozenset(label for label, weight in weights.items() if weight == 0)

    def _get_warm_start_model(self) -> Ensemble | None:
        """Return the model that a warm start continues, if any."""
        return None

    def _open_checkpoint(self, inputs: FitInput, warm_start_model: Ensemble | None) -> Checkpoint:
        """Open the checkpoint, if any, which also resolves the seed."""
        return Checkpoint(None, {}, resolve_seed(self.random_state))

    def _run_fit_attempt(
        self, inputs: FitInput, warm_start_model: Ensemble | None, checkpoint: Checkpoint, progress: Progress
    ) -> FitResult:
        """Open a runtime, read and bin the data, and call `_fit_ensemble`."""
        requirements = replace(self._get_data_requirements(), zero_weight_labels=self._get_zero_weight_labels())
        if warm_start_model is not None:
            previous = warm_start_model.aggregator
            has_bins = not isinstance(previous, ExternalAggregator)
            requirements = replace(
                requirements, schema=previous.schema, classes=previous.classes, extends_schema=has_bins
            )
        if (resumed := checkpoint.ensemble) is not None:
            requirements = replace(requirements, checkpoint_features=resumed.aggregator.schema.features)
        with open_runtime(progress, inputs.in_memory_size) as runtime:
            progress.record_message(f"Fitting {runtime.describe_location()}.")
            data = build_training_set(runtime, inputs, requirements, progress)
            if checkpoint.location is not None:
                checkpoint.verify_fingerprint(data.compute_fingerprint())
            if resumed is not None:
                progress.record_message(f"Resuming from {checkpoint.location}, after {resumed.n_rounds} trees.")
            warm_start_model = None if warm_start_model is None else remap_ensemble(warm_start_model, data.schema)
            return self._fit_ensemble(FitContext(runtime, data, warm_start_model, checkpoint, progress))

    def _set_fitted_attributes(self, ensemble: Ensemble, attributes: Mapping[str, object]) -> None:
        """Replace all fitted attributes with `attributes` and those derived from `ensemble`."""
        for name in [name for name in vars(self) if name.endswith("_") and not name.startswith("_")]:
            delattr(self, name)
        for name, value in attributes.items():
            setattr(self, name, value)
        self.ensemble_, schema = ensemble, ensemble.aggregator.schema
        self.n_features_in_ = len(schema.columns)
        if schema.has_column_names:
            self.feature_names_in_ = np.array(schema.columns, object)
        if ensemble.aggregator.classes is not None:
            self.classes_ = ensemble.aggregator.classes

    def save(self, path: PathLike, *, storage_options: StorageOptions = None) -> None:
        """Write the fitted model to one file, which `dask_ensembles.load` reads.

        Parameters
        ----------
        path : str or path-like
            A local path or fsspec URL. An existing model file is replaced atomically.
        storage_options : dict, default=None
            Passed to fsspec, for URLs.
        """
        check_is_fitted(self)
        self.ensemble_.aggregator.validate_chunks(self.ensemble_.chunks)  # never write a file that load would reject
        document = {"kind": "model", **self._serialize_estimator(), "ensemble": serialize_ensemble(self.ensemble_)}
        check_output_path(location := Location.build_from_url(path, storage_options), FileType.MODEL | FileType.OTHER)
        write_payload(location, document)

    def _serialize_estimator(self) -> Document:
        """Return the class, parameters and fitted attributes, as a model file stores them."""
        fitted = {name: vars(self)[name] for name in self._saved_attributes if name in vars(self)}
        return encode_estimator(self) | {"fitted": encode_fitted(fitted)}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags


@dataclass(eq=False, repr=False)
class BaseTreeEnsemble(BaseEnsemble):
    """The base class of estimators that add trees in sequence, and so support warm starts and checkpoints."""

    n_estimators: int = define_parameter(100, allow.integer_range(1))
    _: KW_ONLY
    warm_start: bool = define_parameter(False, allow.BOOLEAN)
    checkpoint: PathLike | None = define_parameter(None, allow.PATH, allow.NONE)

    def _get_warm_start_model(self) -> Ensemble | None:
        model: Ensemble | None = getattr(self, "ensemble_", None) if self.warm_start else None
        if model is not None and is_integer(self.n_estimators) and self.n_estimators < model.n_rounds:
            raise InputError(
                f"n_estimators={self.n_estimators} is below the {model.n_rounds} already fitted with warm_start"
            )
        return model

    def _open_checkpoint(self, inputs: FitInput, warm_start_model: Ensemble | None) -> Checkpoint:
        # Only an integer gives the same seed again: a generator has advanced since the previous fit.
        keeps_seed = warm_start_model is not None and not is_integer(self.random_state)
        seed = self.seed_ if keeps_seed else resolve_seed(self.random_state)
        if self.checkpoint is None:
            return Checkpoint(None, {}, seed)
        settings = {"the estimator": type(self).__name__, **encode_parameters(self.get_params(), get_class_name)}
        settings["warm_start"] = None if warm_start_model is None else warm_start_model.compute_digest()
        location = inputs.training.resolve_location(self.checkpoint)
        return Checkpoint(location, settings, seed, getattr(self, "estimator", None))


def get_class_name(estimator: object) -> str:
    """Return the unqualified name of the estimator's class."""
    return type(estimator).__name__
