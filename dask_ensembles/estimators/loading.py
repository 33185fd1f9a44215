"""Load an estimator from a model file."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from sklearn.base import BaseEstimator, is_classifier

from dask_ensembles.errors import ModelFileError
from dask_ensembles.estimators.adaboost import AdaBoostClassifier, AdaBoostRegressor
from dask_ensembles.estimators.bagging import BaggingClassifier, BaggingRegressor
from dask_ensembles.estimators.composite import BaseComposite
from dask_ensembles.estimators.forest import (
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from dask_ensembles.estimators.gradient_boosting import (
    GradientBoostingClassifier,
    GradientBoostingRanker,
    GradientBoostingRegressor,
)
from dask_ensembles.estimators.isolation_forest import IsolationForest
from dask_ensembles.estimators.serialization import decode_fitted, decode_parameters
from dask_ensembles.estimators.stacking import StackingClassifier, StackingRegressor
from dask_ensembles.estimators.voting import VotingClassifier, VotingRegressor
from dask_ensembles.io.location import Location
from dask_ensembles.model.composite import CompositeAggregator
from dask_ensembles.model.ensemble import Ensemble
from dask_ensembles.model.external import ExternalMember
from dask_ensembles.model.serialization.codec import deserialize_ensemble
from dask_ensembles.model.serialization.external import deserialize_external
from dask_ensembles.model.serialization.file_format import Document, read_payload, translate_format_errors
from dask_ensembles.type_aliases import PathLike, StorageOptions

ESTIMATORS = (
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    GradientBoostingRanker,
    AdaBoostClassifier,
    AdaBoostRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    BaggingClassifier,
    BaggingRegressor,
    VotingClassifier,
    VotingRegressor,
    StackingClassifier,
    StackingRegressor,
    IsolationForest,
)


def load(path: PathLike, *, storage_options: StorageOptions = None, trusted: Sequence[str] = ()) -> Any:
    """Load an estimator from a file that its `save` method wrote.

    A model file contains no code, and loading it runs none.

    Parameters
    ----------
    path : str or path-like
        A local path or fsspec URL.
    storage_options : dict, default=None
        Passed to fsspec, for URLs.
    trusted : sequence of str, default=()
        The qualified names of types from outside scikit-learn that the model's members may contain.

    Returns
    -------
    estimator
        The fitted estimator, of the public class that was saved.

    Raises
    ------
    FileNotFoundError
        If `path` does not exist.
    ModelFileError
        If the file is not a valid model, has a newer format version, or contains an untrusted type.
    """
    location = Location.build_from_url(path, storage_options)
    document = read_payload(location)
    if document.get("kind") == "checkpoint":
        raise ModelFileError(f"{location} is the checkpoint of an unfinished fit; run that fit again to finish it")
    with translate_format_errors(location):
        ensemble = deserialize_ensemble(document["ensemble"], partial(deserialize_external, trusted=trusted))
        return _build_fitted_estimator(document, ensemble, trusted)


def _build_fitted_estimator(document: Document, ensemble: Ensemble, trusted: Sequence[str]) -> BaseEstimator:
    """Build the estimator that `document` describes, and any members, around the decoded `ensemble`."""
    model, aggregator = _build_estimator(document, trusted), ensemble.aggregator
    if (
        not ensemble.n_trees
        or is_classifier(model) != (aggregator.classes is not None)
        or isinstance(model, BaseComposite) != isinstance(aggregator, CompositeAggregator)
    ):
        raise ValueError(f"its trees do not match its estimator, {type(model).__name__}")
    stored = {name: value for name, value in document["fitted"].items() if name in model._saved_attributes}
    attributes = decode_fitted(stored)
    if isinstance(aggregator, CompositeAggregator):
        attributes["estimators_"] = [
            _get_external_model(member) if entry is None else _build_fitted_estimator(entry, member, trusted)
            for entry, member in zip(document["members"], aggregator.split_members(ensemble.chunks), strict=False)
        ]
    model._set_fitted_attributes(ensemble, attributes)
    return model


def _build_estimator(document: Document, trusted: Sequence[str]) -> BaseEstimator:
    """Build an unfitted estimator from the result of `encode_estimator`."""
    if "skops" in document:
        return deserialize_external(document["skops"], trusted)
    estimator_class = {cls.__name__: cls for cls in ESTIMATORS}[document["estimator"]]
    return estimator_class(**decode_parameters(document["parameters"], partial(_build_estimator, trusted=trusted)))


def _get_external_model(member: Ensemble) -> object:
    if not isinstance(chunk := member.chunks[0], ExternalMember):
        raise ValueError("a member has trees but no estimator")
    return chunk.model
