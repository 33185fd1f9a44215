"""Tree ensembles on Dask."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dask_ensembles.errors import ClusterError, DataWarning, InputError, ModelFileError
    from dask_ensembles.estimators.adaboost import AdaBoostClassifier, AdaBoostRegressor
    from dask_ensembles.estimators.bagging import BaggingClassifier, BaggingRegressor
    from dask_ensembles.estimators.cross_validation import CrossValidation, CrossValidator, cross_validate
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
    from dask_ensembles.estimators.loading import load
    from dask_ensembles.estimators.stacking import StackingClassifier, StackingRegressor
    from dask_ensembles.estimators.voting import VotingClassifier, VotingRegressor
    from dask_ensembles.metrics.evaluation import Evaluation

__version__ = "0.1.0"

__all__ = [
    "AdaBoostClassifier",
    "AdaBoostRegressor",
    "BaggingClassifier",
    "BaggingRegressor",
    "ClusterError",
    "CrossValidation",
    "CrossValidator",
    "DataWarning",
    "Evaluation",
    "ExtraTreesClassifier",
    "ExtraTreesRegressor",
    "GradientBoostingClassifier",
    "GradientBoostingRanker",
    "GradientBoostingRegressor",
    "InputError",
    "IsolationForest",
    "ModelFileError",
    "RandomForestClassifier",
    "RandomForestRegressor",
    "StackingClassifier",
    "StackingRegressor",
    "VotingClassifier",
    "VotingRegressor",
    "cross_validate",
    "load",
]


def __getattr__(name: str) -> Any:
    # Lazy, so that workers and the scheduler do not pay for importing scikit-learn.
    if name in __all__:
        for module_name in ("errors", "estimators.loading", "estimators.cross_validation"):
            module = importlib.import_module(f"{__name__}.{module_name}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
