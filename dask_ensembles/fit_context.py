"""The state that an estimator passes to a trainer, and the resolution of parameters against the training data."""

import math
import secrets
from collections.abc import Callable, Hashable, Mapping
from numbers import Integral
from typing import NamedTuple

import numpy as np

from dask_ensembles.errors import InputError, format_abridged
from dask_ensembles.model.ensemble import Ensemble
from dask_ensembles.model.serialization.checkpoints import Checkpoint
from dask_ensembles.progress import Progress
from dask_ensembles.runtime.base import Runtime
from dask_ensembles.training_data.training_set import TrainingSet
from dask_ensembles.type_aliases import Seed

type ClassWeight = Mapping[Hashable, float] | str | None
type FitResult = tuple[Ensemble, dict[str, object]]  # the model, and the fitted attributes of its model type


class FitContext(NamedTuple):
    """The runtime, binned training set, checkpoint (which has the seed) and progress display of one fit."""

    runtime: Runtime
    data: TrainingSet
    warm_start_model: Ensemble | None  # remapped to `data.schema`
    checkpoint: Checkpoint
    progress: Progress


def is_integer(value: object) -> bool:
    """Return whether `value` is a Python or NumPy integer, and not a bool."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def resolve_seed(random_state: Seed) -> int:
    """Convert `random_state` to an integer seed. A generator is advanced; None gives a random seed."""
    if isinstance(random_state, np.random.RandomState | np.random.Generator):
        return int.from_bytes(random_state.bytes(4), "little")
    return secrets.randbits(32) if random_state is None else int(random_state)


def resolve_count(value: float | str | None, total: float, rounding: Callable[[float], int] = int) -> int:
    """Convert a count, a fraction of `total`, "sqrt", "log2" or None (all) to a count, as scikit-learn does."""
    if value is None:
        return max(1, rounding(total))
    if isinstance(value, str):
        return max(1, int(math.sqrt(total) if value == "sqrt" else math.log2(total)))
    return int(value) if is_integer(value) else max(1, rounding(value * total))


def resolve_feature_count(max_features: float | str | None, n_features: int) -> int:
    """Convert `max_features` to a count of at most `n_features`."""
    return min(resolve_count(max_features, n_features), n_features)


def resolve_class_weights(class_weight: ClassWeight, classes: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Return the weight of each class. `totals` has the sum of each class's sample weights."""
    if isinstance(class_weight, str):
        weights = np.zeros(len(totals))
        np.divide(totals.sum() / np.count_nonzero(totals), totals, out=weights, where=totals > 0)
        return weights
    labels, provided = classes.tolist(), class_weight or {}
    unknown = [label for label in provided if label not in labels]
    if unknown and not all(label in provided for label in labels):  # a fold may lack one of the classes
        raise InputError(
            f"class_weight names {unknown[0]!r}, which is not a class; the classes are {format_abridged(labels)}"
        )
    weights = np.array([provided.get(label, 1) for label in labels], np.float64)
    if not weights @ totals:
        raise InputError("class_weight leaves no row with any weight")
    return weights
