"""Serialize estimators: parameters and fitted attributes for model files, and the state for pickles.

The pickle state names no internal module, class or field. `deepcopy`, joblib and skops use the same state.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Set
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, clone

import dask_ensembles
from dask_ensembles.errors import InputError
from dask_ensembles.estimators.legacy_pickles import upgrade_ensemble
from dask_ensembles.metrics.evaluation import Evaluation
from dask_ensembles.model.composite import CompositeAggregator
from dask_ensembles.model.ensemble import Ensemble
from dask_ensembles.model.serialization.codec import (
    decode_labels,
    deserialize_ensemble,
    encode_labels,
    serialize_ensemble,
)
from dask_ensembles.model.serialization.external import serialize_external
from dask_ensembles.model.serialization.file_format import (
    Document,
    deserialize_payload,
    serialize_payload,
    translate_format_errors,
)
from dask_ensembles.model.serialization.public_names import PACKAGE, set_public_module

type EstimatorEncoder = Callable[[BaseEstimator], object]

# Not stored: they do not affect the model, and a checkpoint's URL may contain a password.
_UNSTORED_PARAMETERS = ("checkpoint", "verbose", "callback")
_PREDICTION_METHOD = re.compile(r"(staged_|_)?(predict\w*|decision_function|score_samples)")
FUNCTION_PLACEHOLDER = "a function"  # stored in place of a callable parameter, because a model file contains no code
_ENSEMBLE_KEY = "_serialized_ensemble"


def encode_estimator(estimator: BaseEstimator) -> Document:
    """Encode an estimator's class and parameters. A subclass is stored as the public class that it derives from."""
    public_class = next((base for base in type(estimator).__mro__ if base.__module__ == PACKAGE), None)
    if public_class is None:
        return {"skops": serialize_external(clone(estimator))}
    _check_prediction_methods(type(estimator), public_class)
    parameters = {name: getattr(estimator, name) for name in inspect.signature(public_class).parameters}
    return {"estimator": public_class.__name__, "parameters": encode_parameters(parameters, encode_estimator)}


def _check_prediction_methods(subclass: type, public_class: type) -> None:
    """Raise InputError if `subclass` overrides a prediction method of `public_class`."""
    for name in filter(_PREDICTION_METHOD.fullmatch, dir(public_class)):
        if inspect.getattr_static(subclass, name) is not inspect.getattr_static(public_class, name):
            raise InputError(
                f"Cannot save {subclass.__name__}: it overrides {name}, and a model file contains no code, so it would "
                f"load as {public_class.__name__} and predict differently. Use pickle or joblib instead."
            )


def encode_parameters(parameters: Mapping[str, object], encode_member: EstimatorEncoder = repr) -> Document:
    """Encode the parameters that affect the model. `encode_member` encodes those that are estimators."""
    return {
        name: _encode_value(value, encode_member)
        for name, value in parameters.items()
        if name not in _UNSTORED_PARAMETERS
    }


def _encode_value(value: object, encode_member: EstimatorEncoder = repr) -> object:
    if hasattr(value, "get_params"):
        return {"member": encode_member(value)}
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str):  # (name, member)
        return {"pair": [_encode_value(item, encode_member) for item in value]}
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return None
    if callable(value):
        return FUNCTION_PLACEHOLDER
    if isinstance(value, Mapping) and not all(isinstance(item, Real | np.bool_) for item in value.values()):
        # A third-party member's parameter. Checkpoints compare it, and nothing decodes it.
        return {"items": [[_encode_value(key), _encode_value(item, encode_member)] for key, item in value.items()]}
    if isinstance(value, Mapping):
        labels = [_encode_value(label) for label in value]
        are_json_values = all(isinstance(label, str | int | float) for label in labels)
        return {
            "labels": labels if are_json_values else encode_labels(np.array(labels, object)),
            "weights": list(map(float, value.values())),
        }
    if isinstance(value, Iterable) and not isinstance(value, str):
        items = sorted(value, key=str) if isinstance(value, Set) else value
        return [_encode_value(item, encode_member) for item in items]
    return value.item() if isinstance(value, np.generic) else value


def decode_parameters(encoded: Document, decode_member: Callable[[Document], object]) -> dict[str, Any]:
    """Invert `encode_parameters`. `decode_member` builds the parameters that are estimators."""

    def decode_value(value: object) -> object:
        if not isinstance(value, dict):
            return list(map(decode_value, value)) if isinstance(value, list) else value
        if "member" in value:
            return decode_member(value["member"])
        if "pair" in value:
            return tuple(map(decode_value, value["pair"]))
        return dict(zip(decode_labels(value["labels"]), value["weights"], strict=True))

    return {name: decode_value(value) for name, value in encoded.items()}


def encode_fitted(attributes: Mapping[str, object]) -> Document:
    """Encode fitted attributes for a model file."""
    return {name: value.to_dict() if isinstance(value, Evaluation) else value for name, value in attributes.items()}


def decode_fitted(encoded: Document) -> dict[str, object]:
    """Invert `encode_fitted`."""
    return {
        name: Evaluation.from_dict(value) if name.endswith("evaluation_") else value for name, value in encoded.items()
    }


class PickleMixin:
    """Pickle `ensemble_` in the model file format, and parameters and other attributes as ordinary objects."""

    ensemble_: Ensemble

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("dask_ensembles.") and cls.__name__ in dask_ensembles.__all__:
            set_public_module(cls)

    def __getstate__(self) -> dict[str, object]:
        if "ensemble_" not in vars(self):
            return dict(vars(self))
        third_party_members: list[object] = []

        def register_member(member: object) -> int:
            third_party_members.append(member)
            return len(third_party_members) - 1

        content = serialize_payload(serialize_ensemble(self.ensemble_, register_member))
        return vars(self._copy_without_ensemble()) | {_ENSEMBLE_KEY: (content, third_party_members)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: value for name, value in state.items() if name not in (_ENSEMBLE_KEY, "ensemble_")})
        if "ensemble_" in state:  # the state of release 0.1.0
            self.ensemble_ = upgrade_ensemble(state["ensemble_"])
        elif _ENSEMBLE_KEY in state:
            content, third_party_members = state[_ENSEMBLE_KEY]
            document = deserialize_payload(content, "the pickled estimator")
            with translate_format_errors("the pickled estimator"):
                self._attach_ensemble(deserialize_ensemble(document, third_party_members.__getitem__))

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    def _copy_without_ensemble(self) -> Self:
        """Copy without `ensemble_`, here and in members that share its trees, so that each tree is stored once."""
        duplicate, aggregator = self.__copy__(), self.ensemble_.aggregator
        del duplicate.ensemble_
        if isinstance(aggregator, CompositeAggregator):
            shared_aggregators = [member.aggregator for member in aggregator.members]
            vars(duplicate)["estimators_"] = [
                member._copy_without_ensemble()
                if isinstance(member, PickleMixin) and member.ensemble_.aggregator in shared_aggregators
                else member
                for member in vars(self)["estimators_"]
            ]
        return duplicate

    def _attach_ensemble(self, ensemble: Ensemble) -> None:
        """Set `ensemble_`, here and in the members that `_copy_without_ensemble` removed it from."""
        self.ensemble_ = ensemble
        if isinstance(ensemble.aggregator, CompositeAggregator):
            member_ensembles = ensemble.aggregator.split_members(ensemble.chunks)
            for member, member_ensemble in zip(vars(self)["estimators_"], member_ensembles, strict=False):
                if isinstance(member, PickleMixin) and "ensemble_" not in vars(member):
                    member._attach_ensemble(member_ensemble)
