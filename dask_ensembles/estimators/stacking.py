"""The stacking estimators."""

from dataclasses import KW_ONLY, dataclass
from typing import Self

from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.utils.validation import check_is_fitted

from dask_ensembles.errors import InputError
from dask_ensembles.estimators import parameter_validation as allow
from dask_ensembles.estimators.composite import BaseComposite
from dask_ensembles.estimators.parameter_validation import (
    MEMBER,
    define_parameter,
    resolve_member,
    resolve_member_parameter,
)
from dask_ensembles.estimators.prediction_mixins import ClassificationMixin, MemberClassificationMixin, RegressionMixin
from dask_ensembles.fit_context import FitContext, FitResult
from dask_ensembles.meta.stacking import StackingConfig, fit_stacking
from dask_ensembles.model.ensemble import Ensemble
from dask_ensembles.model.external import DECISION_FUNCTION, PREDICT, PREDICT_PROBA, ExternalMember
from dask_ensembles.progress import Progress
from dask_ensembles.training_data.folds import MAX_FOLDS
from dask_ensembles.training_data.training_set import DataRequirements

CV_CONSTRAINTS = allow.integer_range(2, MAX_FOLDS), allow.PROPER_FRACTION
_METHODS = PREDICT_PROBA, DECISION_FUNCTION, PREDICT


@dataclass(eq=False, repr=False)
class BaseStacking(BaseComposite):
    """Base class of the stacking estimators."""

    final_estimator: BaseEstimator | str | None = define_parameter(None, MEMBER, allow.NONE)
    _: KW_ONLY
    cv: float = define_parameter(5, *CV_CONSTRAINTS)
    passthrough: bool = define_parameter(False, allow.BOOLEAN)

    @property
    def final_estimator_(self) -> BaseEstimator:
        """The fitted meta-learner."""
        check_is_fitted(self)
        member = self.ensemble_.chunks[-1]
        assert isinstance(member, ExternalMember)
        if not isinstance(member.model, Ensemble):
            return member.model
        model = clone(self._resolve_final_estimator())
        model._finalize_fit(member.model, {}, self.seed_, None, Progress())
        return model

    def set_params(self, **parameters: object) -> Self:
        """Set parameters and return self. `<member>` replaces a member, and `<member>__<parameter>` modifies it."""
        return super().set_params(**resolve_member_parameter(self, "final_estimator", parameters))

    def _resolve_final_estimator(self) -> BaseEstimator:
        if self.final_estimator is not None:
            return resolve_member(self.final_estimator, self)
        from sklearn.linear_model import LogisticRegression, RidgeCV

        return LogisticRegression(max_iter=1000) if is_classifier(self) else RidgeCV()

    def _build_config(self) -> StackingConfig:
        """Validate and resolve the parameters."""
        members, requested, methods = self._resolve_members(), getattr(self, "stack_method", PREDICT), {}
        for name, member in members.items():
            available = [method for method in _METHODS if requested in ("auto", method) and hasattr(member, method)]
            if not available:
                raise InputError(f"stack_method={requested!r}, but the member {name!r} has no such method")
            methods[name] = available[0]
        final, is_default = self._resolve_final_estimator(), self.final_estimator is None
        return StackingConfig(members, methods, final, is_default, self.cv, bool(self.passthrough), self.max_samples)

    def _get_data_requirements(self) -> DataRequirements:
        self._build_config()  # raises before the data is read
        return super()._get_data_requirements()

    def _fit_ensemble(self, context: FitContext) -> FitResult:
        return fit_stacking(context, self._build_config())


@dataclass(kw_only=True, eq=False, repr=False)
class StackingClassifier(ClassificationMixin, MemberClassificationMixin, BaseStacking):
    """A classifier fitted on the out-of-fold predictions of its members.

    Parameters
    ----------
    estimators : list, default=None
        The members: estimators, model types such as "forest", or `(name, member)` pairs. None means "boosting",
        "forest" and "extra-trees". Members from this package share one binning of the data.
    final_estimator : estimator or str, default=None
        The meta-learner. None means logistic regression.
    cv : int or float, default=5
        Number of stratified folds, or the fraction of a single holdout, in which case the members are not refitted on
        all rows.
    stack_method : {"auto", "predict_proba", "decision_function", "predict"}, default="auto"
        The members' output that the meta-learner gets. "auto" takes the first method that each member has.
    passthrough : bool, default=False
        Also give the raw features to the meta-learner.
    max_samples : int or float, default=None
        Count or fraction of the rows, drawn without replacement, for the meta-learner and members from other libraries.
        None is all rows, with a cap for the default meta-learner.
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
    final_estimator_ : estimator
        The fitted meta-learner.
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    n_features_in_, feature_names_in_, seed_, notes_, timings_
        The input columns, the seed, the fit's messages, and the seconds spent in each phase.
    """

    stack_method: str = define_parameter("auto", allow.one_of("auto", *_METHODS))

    def _get_default_metric(self) -> str:
        # A meta-learner without predict_proba casts one hard vote.
        return "log_loss" if hasattr(self._resolve_final_estimator(), PREDICT_PROBA) else "accuracy"


@dataclass(kw_only=True, eq=False, repr=False)
class StackingRegressor(RegressionMixin, BaseStacking):
    """A regressor fitted on the out-of-fold predictions of its members.

    Parameters
    ----------
    estimators : list, default=None
        The members: estimators, model types such as "forest", or `(name, member)` pairs. None means "boosting",
        "forest" and "extra-trees". Members from this package share one binning of the data.
    final_estimator : estimator or str, default=None
        The meta-learner. None means ridge regression.
    cv : int or float, default=5
        Number of folds, or the fraction of a single holdout, in which case the members are not refitted on all rows.
    passthrough : bool, default=False
        Also give the raw features to the meta-learner.
    max_samples : int or float, default=None
        Count or fraction of the rows, drawn without replacement, for the meta-learner and members from other libraries.
        None is all rows, with a cap for the default meta-learner.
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
    final_estimator_ : estimator
        The fitted meta-learner.
    n_features_in_, feature_names_in_, seed_, notes_, timings_
        The input columns, the seed, the fit's messages, and the seconds spent in each phase.
    """
