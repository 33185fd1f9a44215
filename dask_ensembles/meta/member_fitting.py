"""Fit external members: any scikit-learn estimator, in one task, on a sample of raw values."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import cloudpickle
import numpy as np
import sklearn
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.utils.metadata_routing import MetadataRouter, get_routing_for_object, process_routing
from sklearn.utils.validation import has_fit_parameter

from dask_ensembles.errors import InputError, format_abridged
from dask_ensembles.features.raw_values import RawValueReader
from dask_ensembles.forest.bootstrap import BootstrapConfig
from dask_ensembles.forest.raw_samples import RawRowCache, RawSample, cache_raw_rows
from dask_ensembles.forest.trainer import run_jobs_in_order
from dask_ensembles.model.composite_input import SklearnConfig, call_with_config
from dask_ensembles.model.external import ExternalMember, convert_to_estimator_input, translate_estimator_errors
from dask_ensembles.numerics.keyed_random import make_key
from dask_ensembles.runtime.base import Job, Runtime, TaskContext
from dask_ensembles.training_data.training_set import TrainingSet


def clone_as_member(
    estimator: BaseEstimator, classes: np.ndarray | None, seed: int, member_index: int, keep_seeds: bool
) -> BaseEstimator:
    """Clone `estimator`, key each nested `class_weight` by class index, and seed each nested `random_state`.

    With `keep_seeds`, only a `random_state` that is None is set.
    """
    estimator = clone(estimator)
    indices = {label: index for index, label in enumerate([] if classes is None else classes.tolist())}
    for name, weights in _find_class_weights(estimator).items():
        if unknown := [label for label in weights if label not in indices]:
            raise InputError(
                f"{name} names {unknown[0]!r}, which is not a class; the classes are {format_abridged(indices)}"
            )
        estimator.set_params(**{name: {indices[label]: weight for label, weight in weights.items()}})
    states = _find_nested_parameters(estimator, "random_state")
    names = [name for name, state in states.items() if state is None or not keep_seeds]
    return estimator.set_params(**{name: int(make_key(seed, name, member_index)) % 2**31 for name in names})


def _find_nested_parameters(estimator: BaseEstimator, name: str) -> dict[str, object]:
    """Return the parameters called `name` at any depth, by their `set_params` keys."""
    return {key: value for key, value in estimator.get_params().items() if key.split("__")[-1] == name}


def _find_class_weights(estimator: BaseEstimator) -> dict[str, Mapping[Hashable, float]]:
    parameters = _find_nested_parameters(estimator, "class_weight")
    return {key: value for key, value in parameters.items() if isinstance(value, Mapping)}


@dataclass(frozen=True)
class MemberFitTask:
    """Fits a clone of `estimator` on the `features` columns of a sample."""

    estimator: BaseEstimator
    sample_index: int
    features: np.ndarray
    has_column_names: bool
    n_classes: int | None  # None for regression
    is_weighted: bool  # whether the user passed sample_weight
    is_bootstrap: bool  # whether the sample's weights are draw counts
    sklearn_config: SklearnConfig = field(default_factory=sklearn.get_config)

    @classmethod
    def build_for_data(
        cls,
        estimator: BaseEstimator,
        data: TrainingSet,
        features: np.ndarray,
        sample_index: int = 0,
        is_bootstrap: bool = False,
    ) -> Self:
        """Build a task that takes the remaining fields from `data`."""
        is_weighted, has_names = data.datasets[0].weight is not None, data.schema.has_column_names
        return cls(estimator, sample_index, features, has_names, data.n_classes, is_weighted, is_bootstrap)

    def __call__(self, sample: RawSample) -> ExternalMember:
        return call_with_config(self.sklearn_config, self._fit_member, sample)

    def _fit_member(self, sample: RawSample) -> ExternalMember:
        model, values = clone(self.estimator), sample.values.select(self.features.tolist())
        targets, class_indices, options = sample.targets, None, {}
        if self.n_classes is not None:
            # Some estimators require consecutive labels, and many require at least two.
            present, targets = np.unique(targets, return_inverse=True)
            if len(present) < self.n_classes:
                class_indices = present.astype(np.int64)
                for name, weights in _find_class_weights(model).items():
                    renumbered = {new: weights[old] for new, old in enumerate(present.tolist()) if old in weights}
                    model.set_params(**{name: renumbered})
            if len(present) == 1:
                from sklearn.dummy import DummyClassifier

                return ExternalMember(DummyClassifier().fit([[0.0]], [0]), self.features, 0, class_indices)
        # Under metadata routing, a step that requests weights gets them even if they are all 1.
        if (sample.weights != 1).any() or (self.is_weighted and self.sklearn_config["enable_metadata_routing"]):
            if argument := (_find_count_argument if self.is_bootstrap else find_weight_argument)(model):
                options[argument] = sample.weights
            elif self.is_bootstrap:
                rows = np.repeat(np.arange(len(targets)), sample.weights.astype(np.int64))
                values, targets = values.take(rows), targets[rows]
        with translate_estimator_errors(model, values):
            model.fit(convert_to_estimator_input(values, self.has_column_names), targets, **options)
        if type(model).__module__.partition(".")[0] == "dask_ensembles":
            model = model.ensemble_
        return ExternalMember(model, self.features, len(cloudpickle.dumps(model)), class_indices)


def fit_external_members(
    runtime: Runtime, data: TrainingSet, sampling: BootstrapConfig, tasks: Sequence[MemberFitTask]
) -> Iterator[ExternalMember]:
    """Run each task as a job on its sample, and yield the members in order. The sample indices must be ascending."""
    if not tasks:
        return
    reader = RawValueReader(data.schema, data.datasets[0].columns)
    indices = range(tasks[0].sample_index, tasks[-1].sample_index + 1)
    with cache_raw_rows(runtime, data, reader, sampling, indices) as cache:
        jobs = [
            Job(partial(_draw_and_fit, task, cache), f"fitting {type(task.estimator).__name__}", cache.dependencies)
            for task in tasks
        ]
        runtime.request_threads(len(jobs))
        yield from run_jobs_in_order(runtime, jobs)


def _draw_and_fit(task: MemberFitTask, cache: RawRowCache, context: TaskContext) -> ExternalMember:
    return task(next(cache.draw_samples([task.sample_index], context)))


def _split_final_step(estimator: BaseEstimator) -> tuple[str, BaseEstimator]:
    """Return the parameter prefix and the last step of a pipeline, or "" and any other estimator."""
    from sklearn.pipeline import Pipeline

    if not isinstance(estimator, Pipeline):
        return "", estimator
    name, step = estimator.steps[-1]
    prefix, final_step = _split_final_step(step)
    return f"{name}__{prefix}", final_step


def _requests_weights(estimator: BaseEstimator) -> bool:
    return bool(get_routing_for_object(estimator).consumes("fit", ["sample_weight"]))


def find_weight_argument(estimator: BaseEstimator) -> str | None:
    """Return the argument of `fit` for weights, or None if metadata routing declines them. Raise if there is none.

    Without metadata routing, a pipeline's weights go to its last step.
    """
    prefix, final_step = _split_final_step(estimator)
    name, has_parameter = type(estimator).__name__, has_fit_parameter(final_step, "sample_weight")
    if not sklearn.get_config()["enable_metadata_routing"]:
        if has_parameter:
            return f"{prefix}sample_weight"
    elif isinstance(routing := get_routing_for_object(estimator), MetadataRouter):
        try:
            process_routing(estimator, "fit", sample_weight=np.ones(1))
        except UnsetMetadataPassedError as error:
            raise InputError(f"metadata routing cannot pass sample_weight to {name}: {error}") from None
        except TypeError:  # no step requests them
            if has_parameter:
                return None
        else:
            return "sample_weight" if _requests_weights(estimator) else None
    elif has_parameter or _requests_weights(estimator):
        # An estimator with no request gets the weights, as the default meta-learner must.
        return None if routing.fit.requests.get("sample_weight") is False else "sample_weight"
    raise InputError(f"sample_weight was passed, but {name}.fit takes no sample_weight")


def check_weight_support(estimator: BaseEstimator, data: TrainingSet) -> None:
    """Raise InputError if `data` has sample weights and `estimator` cannot accept them."""
    if data.datasets[0].weight is not None:
        find_weight_argument(estimator)


def _find_count_argument(estimator: BaseEstimator) -> str | None:
    """Return the argument of `fit` for a bootstrap's draw counts, or None if the rows must be repeated instead."""
    try:
        argument = find_weight_argument(estimator)
        return argument if find_weight_argument(_split_final_step(estimator)[1]) else None
    except InputError:
        return None
