"""The base class of voting and stacking: named members that share one reading and binning of the data."""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import Bunch
from sklearn.utils.validation import check_is_fitted

from dask_ensembles.dataset.dataset import DataInput
from dask_ensembles.dataset.partitions import Batch
from dask_ensembles.dataset.targets import GROUPS, TIME_COLUMN
from dask_ensembles.errors import InputError
from dask_ensembles.estimators import parameter_validation as allow
from dask_ensembles.estimators.base import BaseEnsemble
from dask_ensembles.estimators.parameter_validation import (
    ParameterConstraint,
    check_parameters,
    define_parameter,
    find_non_default_parameters,
    resolve_member,
)
from dask_ensembles.estimators.prediction_mixins import MemberPredictionMixin
from dask_ensembles.forest.trainer import BLOCKS_MEMORY_FRACTION
from dask_ensembles.model.composite import CompositeAggregator
from dask_ensembles.model.serialization.codec import Document
from dask_ensembles.training_data.blocks import TargetValidator
from dask_ensembles.training_data.training_set import DataRequirements, FitInput
from dask_ensembles.type_aliases import ColumnLike, Filters, StorageOptions, TableLike

DEFAULT_MEMBERS = "boosting", "forest", "extra-trees"
DROP = "drop"
BINNING_PARAMETERS = "max_bins", "categorical_features"
_MEMBERS = ParameterConstraint("a list of members", lambda value: isinstance(value, list | tuple) and len(value) > 0)

type Member = BaseEstimator | str  # an estimator, a model type's name, or "drop"


@dataclass(eq=False, repr=False)
class BaseComposite(MemberPredictionMixin, BaseEnsemble):
    """Base class of the ensembles whose members are different, named estimators."""

    estimators: Sequence[Member | tuple[str, Member]] | None = define_parameter(None, _MEMBERS, allow.NONE)
    _: dataclasses.KW_ONLY
    max_samples: float | None = define_parameter(None, allow.integer_range(1, 2**48), allow.FRACTION, allow.NONE)

    def fit(
        self,
        X: TableLike,
        y: ColumnLike | None = None,
        sample_weight: ColumnLike | None = None,
        *,
        groups: ColumnLike | None = None,
        features: Sequence[str] | None = None,
        drop: Sequence[str] | None = None,
        filters: Filters = None,
        storage_options: StorageOptions = None,
    ) -> Self:
        """Fit the members.

        Parameters
        ----------
        X : path, list of paths, Dask collection or table
            Training data with n_rows rows.
        y : str or array-like of shape (n_rows,)
            The target: a column name or values.
        sample_weight : str or array-like of shape (n_rows,), default=None
            Row weights: a column name or values.
        groups : str or array-like of shape (n_rows,), default=None
            Rows with equal values are held out together, in folds and in validation splits.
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
        check_parameters(self)
        columns = {GROUPS: groups, TIME_COLUMN: get_time_column(self)}
        training = DataInput(X, y, sample_weight, filters, storage_options, auxiliary_columns=columns)
        return self._fit(FitInput(training, features, drop))

    @property
    def named_estimators_(self) -> Bunch:
        """The fitted members by name."""
        check_is_fitted(self)
        assert isinstance(self.ensemble_.aggregator, CompositeAggregator)
        names = [member.name for member in self.ensemble_.aggregator.base_members]
        return Bunch(**dict(zip(names, self.estimators_, strict=True)))

    def get_params(self, deep: bool = True) -> dict[str, object]:
        """Return the parameters by name. With `deep`, include each member and its `<member>__<parameter>` keys."""
        parameters: dict[str, object] = super().get_params(deep)
        try:
            members = self._resolve_all_members() if deep else {}
        except InputError, TypeError:  # `fit` reports these
            members = {}
        for name, member in members.items():
            nested = {} if isinstance(member, str) else member.get_params()
            parameters |= {name: member} | {f"{name}__{key}": value for key, value in nested.items()}
        return parameters

    def set_params(self, **parameters: object) -> Self:
        """Set parameters and return self. `<member>` replaces a member, and `<member>__<parameter>` modifies it."""
        if "estimators" in parameters:
            super().set_params(estimators=parameters.pop("estimators"))
        if any(key.partition("__")[0] not in self._get_param_names() for key in parameters):
            self.estimators = [(name, parameters.pop(name, old)) for name, old in self._resolve_all_members().items()]
            self.estimators = list(self._resolve_all_members().items())  # a replacement may be a model type's name
        super().set_params(**parameters)
        return self

    def _resolve_all_members(self) -> dict[str, Member]:
        """Return an estimator or "drop" for each member's name."""
        members: dict[str, Member] = {}
        for entry in DEFAULT_MEMBERS if self.estimators is None else self.estimators:
            if isinstance(entry, list | tuple) and len(entry) == 2:
                name, member = entry
            else:
                name, member = entry if isinstance(entry, str) else type(entry).__name__.lower(), entry
            if not isinstance(name, str) or name in members or "__" in name or name in self._get_param_names():
                raise InputError(
                    f"invalid member name {name!r} in estimators: names must differ from one another and from the "
                    "parameters, and must not contain '__'. Pass (name, estimator) pairs"
                )
            members[name] = member if isinstance(member, str) and member == DROP else resolve_member(member, self)
        return members

    def _resolve_members(self) -> dict[str, BaseEstimator]:
        """Return the members that are not dropped, by name."""
        members = {name: member for name, member in self._resolve_all_members().items() if not isinstance(member, str)}
        if not members:
            raise InputError("every member of estimators is 'drop'")
        return members

    def _get_zero_weight_labels(self) -> frozenset[Hashable]:
        """Return the labels with class_weight 0 in every member, because the members share their bins."""
        label_sets = [
            member._get_zero_weight_labels() if isinstance(member, BaseEnsemble) else frozenset()
            for member in self._resolve_members().values()
        ]
        return frozenset.intersection(*label_sets)

    def _get_data_requirements(self) -> DataRequirements:
        members = self._resolve_members()
        native = {name: member for name, member in members.items() if isinstance(member, BaseEnsemble)}
        for name, member in native.items():
            for key in find_non_default_parameters(member, BINNING_PARAMETERS):
                if repr(getattr(member, key)) != repr(getattr(self, key)):
                    raise InputError(
                        f"the members share their bins, so set {key} on {type(self).__name__}, not on {name!r}"
                    )
        requirements = [get_shared_requirements(member, {}) for member in native.values()]
        validators = [required.check_targets for required in requirements if required.check_targets is not None]
        return DataRequirements(
            is_classifier(self),
            self.max_bins,
            self.categorical_features,
            lambda n_classes: max((required.state_bytes(n_classes) for required in requirements), default=0),
            min((required.memory_fraction for required in requirements), default=BLOCKS_MEMORY_FRACTION),
            is_iterative=sum(required.is_iterative for required in requirements) == len(members),
            check_targets=partial(_run_validators, validators) if validators else None,
        )

    def _serialize_estimator(self) -> Document:
        members = [
            member._serialize_estimator() if isinstance(member, BaseEnsemble) else None for member in self.estimators_
        ]
        return super()._serialize_estimator() | {"members": members}


def get_shared_requirements(estimator: BaseEnsemble, auxiliary_columns: Mapping[str, object]) -> DataRequirements:
    """Validate `estimator`, and return its data requirements as one of several fits on the same blocks."""
    check_parameters(estimator)
    for name in find_non_default_parameters(estimator, ("checkpoint", "warm_start")):
        raise InputError(f"{type(estimator).__name__} cannot have {name} as a member or in cross-validation")
    estimator._check_parameter_combination(auxiliary_columns)
    labels = estimator._get_zero_weight_labels()
    return dataclasses.replace(estimator._get_data_requirements(), allow_sparse=False, zero_weight_labels=labels)


def get_time_column(estimator: BaseEnsemble) -> str | None:
    """Return the `time_column` of `estimator` or of its members, which must agree because they share their blocks."""
    names = set(_iter_time_columns(estimator))
    if len(names) > 1:
        raise InputError(f"all members that take a time_column must have the same one; got {sorted(names, key=str)}")
    return names.pop() if names else None


def _iter_time_columns(estimator: object) -> Iterator[str | None]:
    if isinstance(estimator, BaseComposite):
        for member in estimator._resolve_members().values():
            yield from _iter_time_columns(member)
    elif isinstance(estimator, BaseEnsemble) and hasattr(estimator, TIME_COLUMN):
        yield getattr(estimator, TIME_COLUMN)


def _run_validators(validators: list[TargetValidator], batch: Batch, column: pa.Array, targets: np.ndarray) -> None:
    for validate in validators:
        validate(batch, column, targets)
