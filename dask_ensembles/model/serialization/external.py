"""Store third-party estimators in a model file with skops, which constructs only trusted types."""

import contextlib
import importlib
import pkgutil
import re
import sys
import zipfile
from collections.abc import Sequence
from types import ModuleType

import dask.config
import numpy as np

from dask_ensembles.errors import InputError, ModelFileError, require_extra
from dask_ensembles.model.serialization.public_names import LegacyRecord, migrate_skops_archive

# Components of scikit-learn's estimators that skops does not trust by default. They hold arrays and no callables.
_TRUSTED_TYPES = (
    "sklearn.calibration._CalibratedClassifier",
    "sklearn.calibration._SigmoidCalibration",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.metrics._dist_metrics.ChebyshevDistance64",
    "sklearn.metrics._dist_metrics.EuclideanDistance64",
    "sklearn.metrics._dist_metrics.ManhattanDistance64",
    "sklearn.metrics._dist_metrics.MinkowskiDistance64",
    "sklearn.neighbors._ball_tree.BallTree",
    "sklearn.neighbors._kd_tree.KDTree",
    "sklearn.neural_network._stochastic_optimizers.AdamOptimizer",
    "sklearn.neural_network._stochastic_optimizers.SGDOptimizer",
    "sklearn.tree._tree.Tree",
    "numpy.dtype",
    f"{LegacyRecord.__module__}.{LegacyRecord.__name__}",
)
# This package's estimators, as steps of a Pipeline member. They validate their state as `load` validates a file.
_PUBLIC_TYPE_NAME = re.compile(r"dask_ensembles\.\w*(Classifier|Regressor|Ranker|Forest|Evaluation)")
_DATA_PACKAGES = {"collections", "datetime", "decimal", "numpy", "pandas", "scipy", "sklearn"}


def require_skops() -> ModuleType:
    """Import `skops.io`, or raise an ImportError that names the extra to install."""
    with require_extra("skops"):
        return importlib.import_module("skops.io")


def serialize_external(estimator: object) -> np.ndarray:
    """Return `estimator` as a skops archive in a uint8 array."""
    skops = require_skops()
    try:
        data = skops.dumps(estimator)
        skops.loads(data, trusted=skops.get_untrusted_types(data=data))  # verify that it can be loaded
    except Exception as error:
        raise InputError(f"skops cannot store the member {type(estimator).__name__} ({error}); use pickle") from error
    return np.frombuffer(data, np.uint8)


def deserialize_external(stored: np.ndarray, trusted: Sequence[str] = ()) -> object:
    """Load an estimator from a skops archive. `trusted` names the types it may contain beyond the default ones."""
    data = _read_archive(stored)
    if untrusted_types := sorted(_list_untrusted_types(data).difference(trusted)):
        raise ModelFileError(
            "its members use code from outside scikit-learn's known types. If you trust that code and the file: "
            f"load(path, trusted={untrusted_types}), or --trust for each"
        )
    skops = require_skops()
    return skops.loads(data, trusted=skops.get_untrusted_types(data=data))  # all were checked above


def load_checkpoint_member(stored: np.ndarray, prototype: object) -> object:
    """Load a fitted clone of the estimator `prototype`, whose code the resuming fit runs in any case.

    It may also contain classes, but no further functions, from the prototype's packages and from `_DATA_PACKAGES`.
    """
    prototype_types = _list_untrusted_types(serialize_external(prototype).tobytes())
    packages = _DATA_PACKAGES | {name.partition(".")[0] for name in prototype_types} - sys.stdlib_module_names
    stored_types = _list_untrusted_types(_read_archive(stored))
    unlisted_types = stored_types.difference(prototype_types, dask.config.get("ensembles.trusted-types", ()))
    if untrusted_types := sorted(name for name in unlisted_types if not _is_class_from(name, packages)):
        raise ModelFileError(
            f"its members contain the untrusted types {untrusted_types}. If you trust that code and the file, add "
            "them to the Dask setting ensembles.trusted-types"
        )
    return deserialize_external(stored, list(stored_types))


def _is_class_from(name: str, packages: set[str]) -> bool:
    """Return whether the qualified `name` is a class that one of `packages` defines."""
    if name.partition(".")[0] in packages:
        with contextlib.suppress(ImportError, AttributeError):
            resolved = pkgutil.resolve_name(name)
            return isinstance(resolved, type) and resolved.__module__.partition(".")[0] in packages
    return False


def _read_archive(stored: np.ndarray) -> bytes:
    try:
        return migrate_skops_archive(stored.tobytes())
    except zipfile.BadZipFile as error:
        raise ValueError(f"a member cannot be read: {error}") from None


def _list_untrusted_types(data: bytes) -> set[str]:
    names = require_skops().get_untrusted_types(data=data)
    return {name for name in names if name not in _TRUSTED_TYPES and not _PUBLIC_TYPE_NAME.fullmatch(name)}
