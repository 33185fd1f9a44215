"""The voting estimators."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dask_ensembles.errors import InputError
from dask_ensembles.estimators import parameter_validation as allow
from dask_ensembles.estimators.composite import BaseComposite
from dask_ensembles.estimators.parameter_validation import ParameterConstraint, define_parameter
from dask_ensembles.estimators.prediction_mixins import ClassificationMixin, MemberClassificationMixin, RegressionMixin
from dask_ensembles.fit_context import FitContext, FitResult
from dask_ensembles.meta.voting import fit_voting, is_native
from dask_ensembles.model.composite import HARD_VOTE
from dask_ensembles.model.external import PREDICT_PROBA
from dask_ensembles.training_data.training_set import DataRequirements

_WEIGHTS = ParameterConstraint(
    "a list of non-negative numbers",
    lambda value: isinstance(value, list | tuple | np.ndarray) and all(map(allow.NON_NEGATIVE.is_satisfied_by, value)),
)


@dataclass(kw_only=True, eq=False, repr=False)
class BaseVoting(BaseComposite):
    """Base class of the voting estimators."""

    weights: Sequence[float] | np.ndarray | None = define_parameter(None, _WEIGHTS, allow.NONE)

    def _resolve_weights(self) -> np.ndarray:
        """Return the weights of the members that are not dropped."""
        names, members = self._resolve_all_members(), self._resolve_members()
        weights = np.ones(len(names)) if self.weights is None else np.array(self.weights, np.float64)
        if len(weights) != len(names):
            raise InputError(
                f"weights must have one value per member; got {len(weights)} weights for {len(names)} members"
            )
        weights = weights[[name in members for name in names]]
        if not weights.any():
            raise InputError(f"weights must be positive for at least one member; got {self.weights!r}")
        return weights

    def _get_data_requirements(self) -> DataRequirements:
        self._resolve_weights()
        members = self._resolve_members()
        for name, member in members.items():
            if getattr(self, "voting", None) == "soft" and not hasattr(member, PREDICT_PROBA):
                raise InputError(f"voting='soft' needs probabilities, but the member {name!r} has no predict_proba")
        if self.max_samples is not None and all(map(is_native, members.values())):
            raise InputError(
                f"max_samples={self.max_samples} applies only to members from other libraries, and there are none; "
                "set the members' parameters instead"
            )
        return super()._get_data_requirements()

    def _fit_ensemble(self, context: FitContext) -> FitResult:
        voting = getattr(self, "voting", None)
        return fit_voting(context, self._resolve_members(), self.max_samples, voting, self._resolve_weights())


@dataclass(kw_only=True, eq=False, repr=False)
class VotingClassifier(ClassificationMixin, MemberClassificationMixin, BaseVoting):
    """A weighted vote of different classifiers.

    Parameters
    ----------
    estimators : list, default=None
        The members: estimators, model types such as "forest", or `(name, member)` pairs. None means "boosting",
        "forest" and "extra-trees". Members from this package share one binning of the data.
    voting : {"hard", "soft"}, default="hard"
        Count votes, with ties going to the first class, or average the probabilities. After a hard vote,
        `predict_proba` returns vote fractions.
    weights : list of float, default=None
        One weight per member. None weights them equally.
    max_samples : int or float, default=None
        Count or fraction of the rows, drawn without replacement, for members from other libraries. None is all rows.
    categorical_features : list of str, int or bool, default=None
        Names, positions or a mask of numeric columns to treat as categorical.
    max_bins : int, default=255
        Maximum number of bins per numeric feature, excluding the bin for missing values.
    random_state : int, Generator or RandomState, default=None
        The seed. With None, one is drawn and stored as `seed_`.
    verbose : bool or "auto", default="auto"
        Whether to show progress. "auto" shows it once the fit has taken three seconds.

    Attributes
    ----------
    estimators_ : list
        The fitted members, excluding dropped ones. `named_estimators_` has them by name.
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    n_features_in_, feature_names_in_, seed_, notes_, timings_
        The input columns, the seed, the fit's messages, and the seconds spent in each phase.
    """

    voting: str = define_parameter("hard", allow.one_of("hard", "soft"))

    def _get_default_metric(self) -> str:
        return "accuracy" if self.ensemble_.aggregator.aggregation_type == HARD_VOTE else "log_loss"


@dataclass(kw_only=True, eq=False, repr=False)
class VotingRegressor(RegressionMixin, BaseVoting):
    """A weighted mean of different regressors.

    Parameters
    ----------
    estimators : list, default=None
        The members: estimators, model types such as "forest", or `(name, member)` pairs. None means "boosting",
        "forest" and "extra-trees". Members from this package share one binning of the data.
    weights : list of float, default=None
        One weight per member. None weights them equally.
    max_samples : int or float, default=None
        Count or fraction of the rows, drawn without replacement, for members from other libraries. None is all rows.
    categorical_features : list of str, int or bool, default=None
        Names, positions or a mask of numeric columns to treat as categorical.
    max_bins : int, default=255
        Maximum number of bins per numeric feature, excluding the bin for missing values.
    random_state : int, Generator or RandomState, default=None
        The seed. With None, one is drawn and stored as `seed_`.
    verbose : bool or "auto", default="auto"
        Whether to show progress. "auto" shows it once the fit has taken three seconds.

    Attributes
    ----------
    estimators_ : list
        The fitted members, excluding dropped ones. `named_estimators_` has them by name.
    n_features_in_, feature_names_in_, seed_, notes_, timings_
        The input columns, the seed, the fit's messages, and the seconds spent in each phase.
    """
