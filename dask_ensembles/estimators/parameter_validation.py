"""Declare estimator parameters as dataclass fields with constraints, validate them, and resolve member estimators."""

import dataclasses
import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from sklearn.base import BaseEstimator, is_classifier, is_regressor

import dask_ensembles
from dask_ensembles.errors import InputError, format_suggestion
from dask_ensembles.fit_context import is_integer
from dask_ensembles.limits import MAX_MAGNITUDE
from dask_ensembles.model_types import TREE_MODEL_TYPES

_MAX_INT32 = 2**31 - 1


class ParameterConstraint(NamedTuple):
    """A set of values that a parameter accepts."""

    description: str  # completes "<parameter> must be ..."
    is_satisfied_by: Callable[[Any], bool]


def define_parameter(default: Any, *allowed: ParameterConstraint) -> Any:
    """Return a dataclass field whose value must satisfy one of the `allowed` constraints."""
    return dataclasses.field(default=default, metadata={"allowed": allowed})


def _is_finite(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def integer_range(low: int, high: int = _MAX_INT32) -> ParameterConstraint:
    """Return a constraint that accepts integers from `low` to `high`, inclusive."""
    limits = f"of at least {low}" if high == _MAX_INT32 else f"from {low} to {high:,}"
    return ParameterConstraint(f"an integer {limits}", lambda value: is_integer(value) and low <= value <= high)


def one_of(*choices: str) -> ParameterConstraint:
    """Return a constraint that accepts the strings `choices`."""
    description = " or ".join(map(repr, choices))
    return ParameterConstraint(description, lambda value: isinstance(value, str) and value in choices)


def open_interval(low: float, high: float) -> ParameterConstraint:
    """Return a constraint that accepts numbers between `low` and `high`, exclusive."""
    description = f"a number above {low} and below {high}"
    return ParameterConstraint(description, lambda value: _is_finite(value) and low < value < high)


def _is_collection(value: object) -> TypeGuard[Collection[object]]:
    return isinstance(value, Collection) and not isinstance(value, str | bytes)


def _are_signs(value: object) -> bool:
    signs = value.values() if isinstance(value, Mapping) else value
    return _is_collection(signs) and all(_is_finite(sign) and sign in (-1, 0, 1) for sign in signs)


AUTO = one_of("auto")
FUNCTION = ParameterConstraint("a function", callable)
NAME = ParameterConstraint("a name", lambda value: isinstance(value, str))
NAMES = ParameterConstraint(
    "a list of names", lambda value: isinstance(value, list | tuple) and set(map(type, value)) == {str}
)
SIGNS = ParameterConstraint("a dict from columns to -1, 0 or 1, or a list of those for all columns", _are_signs)
COLUMN_SETS = ParameterConstraint(
    "a list of lists of columns", lambda value: _is_collection(value) and all(map(_is_collection, value))
)
NONE = ParameterConstraint("None", lambda value: value is None)
BOOLEAN = ParameterConstraint("True or False", lambda value: isinstance(value, bool | np.bool_))
POSITIVE = ParameterConstraint("a number above 0", lambda value: _is_finite(value) and value > 0)
NON_NEGATIVE = ParameterConstraint("a number of at least 0", lambda value: _is_finite(value) and value >= 0)
BELOW_ONE = ParameterConstraint(
    "a number of at least 0 and below 1", lambda value: _is_finite(value) and 0 <= value < 1
)
FRACTION = ParameterConstraint("a fraction above 0 and at most 1", lambda value: _is_finite(value) and 0 < value <= 1)
PROPER_FRACTION = ParameterConstraint(
    "a fraction from 0.0001 to 0.99", lambda value: _is_finite(value) and 1e-4 <= value <= 0.99
)
PATH = ParameterConstraint("a path or URL", lambda value: isinstance(value, str | os.PathLike))
COLUMNS = ParameterConstraint(
    "a list of column names or positions", lambda value: isinstance(value, str) or np.ndim(value) == 1
)
GENERATOR = ParameterConstraint(
    "a NumPy generator", lambda value: isinstance(value, np.random.RandomState | np.random.Generator)
)
LABEL_WEIGHTS = ParameterConstraint(
    "a dict from labels to weights from 0 to 1e18",
    lambda value: (
        isinstance(value, Mapping)
        and all(NON_NEGATIVE.is_satisfied_by(weight) and weight <= MAX_MAGNITUDE for weight in value.values())
    ),
)
MEMBER = ParameterConstraint(
    "an estimator or the name of a model type", lambda value: isinstance(value, str) or _is_estimator(value)
)


def check_parameters(estimator: BaseEstimator) -> None:
    """Raise InputError for the first parameter whose value satisfies none of its constraints."""
    for field in dataclasses.fields(estimator):
        value, allowed = getattr(estimator, field.name), field.metadata["allowed"]
        if not any(constraint.is_satisfied_by(value) for constraint in allowed):
            expected = ", or ".join(constraint.description for constraint in allowed)
            raise InputError(f"{field.name} must be {expected}, not {value!r}")


def get_explicit_parameters(estimator: BaseEstimator) -> dict[str, Any]:
    """Return the parameters whose value is not "auto"."""
    # Not `get_params`, which omits the values that a subclass passes to `super().__init__`.
    parameters = {field.name: getattr(estimator, field.name) for field in dataclasses.fields(estimator)}
    return {name: value for name, value in parameters.items() if not (isinstance(value, str) and value == "auto")}


def find_non_default_parameters(estimator: BaseEstimator, names: Iterable[str]) -> list[str]:
    """Return those of `names` that are parameters of `estimator` and differ from their defaults."""
    defaults = {field.name: field.default for field in dataclasses.fields(estimator)}
    return [name for name in names if name in defaults and repr(getattr(estimator, name)) != repr(defaults[name])]


def resolve_member(member: object, ensemble: BaseEstimator) -> BaseEstimator:
    """Return `member`, an estimator or the name of a model type, as a classifier or regressor like `ensemble`."""
    suffix, has_same_task = ("Classifier", is_classifier) if is_classifier(ensemble) else ("Regressor", is_regressor)
    if isinstance(member, str):
        if (prefix := TREE_MODEL_TYPES.get(member.replace("_", "-"))) is None:
            raise InputError(f"unknown model type {member!r}; {format_suggestion(member, TREE_MODEL_TYPES)}")
        return getattr(dask_ensembles, prefix + suffix)()
    if not _is_estimator(member) or not has_same_task(member):
        raise InputError(f"each member of a {type(ensemble).__name__} must be a {suffix.lower()}, not {member!r}")
    return member


def resolve_member_parameter(ensemble: BaseEstimator, name: str, parameters: dict[str, object]) -> dict[str, object]:
    """Prepare `parameters` for `set_params`: if any is nested in the member `name`, make that an estimator."""
    member = parameters.get(name, getattr(ensemble, name))
    if isinstance(member, str) and any(key.startswith(f"{name}__") for key in parameters):
        return parameters | {name: resolve_member(member, ensemble)}
    return parameters


def _is_estimator(value: object) -> bool:
    return not isinstance(value, type) and all(hasattr(value, name) for name in ("fit", "predict", "get_params"))
