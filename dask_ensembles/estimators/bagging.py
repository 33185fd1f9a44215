"""Bagging of the built-in trees or of any scikit-learn estimator."""

from dataclasses import dataclass
from typing import Self

from sklearn.base import BaseEstimator

from dask_ensembles.errors import InputError
from dask_ensembles.estimators import parameter_validation as allow
from dask_ensembles.estimators.forest import CLASS_WEIGHTS, CRITERIA, BaseForest
from dask_ensembles.estimators.parameter_validation import (
    MEMBER,
    define_parameter,
    find_non_default_parameters,
    resolve_member,
    resolve_member_parameter,
)
from dask_ensembles.estimators.prediction_mixins import ClassificationMixin, MemberClassificationMixin, RegressionMixin
from dask_ensembles.fit_context import ClassWeight, FitContext, resolve_feature_count
from dask_ensembles.forest.trainer import ForestOptions, ForestTrainer
from dask_ensembles.meta.bagging import ExternalBaggingTrainer
from dask_ensembles.model.serialization.external import require_skops
from dask_ensembles.training_data.training_set import DataRequirements

_TREE_PARAMETERS = (
    "criterion",
    "max_depth",
    "min_samples_split",
    "min_samples_leaf",
    "min_weight_fraction_leaf",
    "class_weight",
    "max_bins",
    "categorical_features",
)


@dataclass(eq=False, repr=False)
class _EstimatorParameter:
    """As the last base class, this makes `estimator` the first positional parameter."""

    estimator: BaseEstimator | str | None = define_parameter(None, MEMBER, allow.NONE)


@dataclass(eq=False, repr=False)
class BaseBagging(BaseForest, _EstimatorParameter):
    """Base class of the bagging estimators."""

    n_estimators: int = define_parameter(10, allow.integer_range(1))

    def set_params(self, **parameters: object) -> Self:
        """Set parameters and return self. `estimator__<name>` also works if `estimator` is a model type's name."""
        super().set_params(**resolve_member_parameter(self, "estimator", parameters))
        return self

    def _get_data_requirements(self) -> DataRequirements:
        if self.estimator is not None:
            resolve_member(self.estimator, self)
            for name in find_non_default_parameters(self, _TREE_PARAMETERS):
                raise InputError(
                    f"{name}={getattr(self, name)!r} applies only to the built-in trees (estimator=None); "
                    "set the estimator's parameters instead"
                )
            if self.checkpoint is not None:
                require_skops()
        return super()._get_data_requirements()

    def _create_trainer(self, context: FitContext) -> ForestTrainer:
        n_features = resolve_feature_count(self.max_features, len(context.data.schema.features))
        options = ForestOptions(features_per_tree=n_features, hard_votes=getattr(self, "voting", None) == "hard")
        if self.estimator is None:
            return ForestTrainer(context, self, options)
        return ExternalBaggingTrainer(context, self, options, resolve_member(self.estimator, self))


@dataclass(kw_only=True, eq=False, repr=False)
class BaggingClassifier(ClassificationMixin, MemberClassificationMixin, BaseBagging):
    """A bagging classifier: a vote of members fitted on random samples of the rows and features.

    Parameters
    ----------
    estimator : estimator or str, default=None
        A scikit-learn estimator, or a model type such as "boosting"; each clone is fitted in one task on raw values.
        None uses the built-in trees, to which alone the tree, binning and class weight parameters apply.
    n_estimators : int, default=10
        Number of members.
    voting : {"soft", "hard"}, default="soft"
        Average the probabilities, or count votes, whose fractions `predict_proba` then returns. Members without
        `predict_proba` always vote.
    criterion : {"gini", "entropy", "log_loss"}, default="gini"
        The impurity that splits minimize.
    max_features : int, float, {"sqrt", "log2"} or None, default=1.0
        Count or fraction of the features drawn for each member.
    max_depth : int, default=None
        Maximum depth of a tree.
    min_samples_split, min_samples_leaf : int or float, default=2 and 1
        Minimum distinct rows in a node to split and in a leaf: a count, or a fraction of all rows.
    min_weight_fraction_leaf : float, default=0.0
        Minimum fraction of a tree's weight in each leaf.
    bootstrap : bool, default=True
        Draw rows with replacement, in proportion to their weights. Otherwise the drawn rows keep their weights.
    max_samples : int, float, "auto" or None, default="auto"
        Draws per member: a count, or a fraction of the rows. "auto" is all rows, capped so that a built-in tree is
        about 5 MB.
    oob_score : bool, default=False
        Score each row with the members that did not draw it. Needs `bootstrap` or a subsample.
    class_weight : dict, "balanced" or "balanced_subsample", default=None
        Weights by label, or inversely proportional to the class frequencies of the data or of each bootstrap.
    warm_start : bool, default=False
        Keep the fitted members, and add more up to `n_estimators`.
    checkpoint : str or path, default=None
        A path or URL to which the fit is saved periodically, and from which it resumes.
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
    feature_importances_ : ndarray of shape (n_features,)
        Each column's fraction of the total gain. Only for the built-in trees.
    max_samples_ : int or None
        Draws per member; None if each member takes every row once.
    oob_score_ : float
        Unweighted out-of-bag accuracy. `oob_evaluation_` has all metrics. The `oob_*` attributes need `oob_score`.
    oob_decision_function_ : array of shape (n_rows, n_classes)
        Out-of-bag probabilities; a lazy Dask array unless the training data was in memory.
    oob_curve_ : ndarray of shape (n_points, 2)
        Numbers of members, and their out-of-bag error rate.
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    n_features_in_, feature_names_in_, seed_, notes_, timings_
        The input columns, the seed, the fit's messages, and the seconds spent in each phase.
    """

    criterion: str = define_parameter("gini", CRITERIA)
    class_weight: ClassWeight = define_parameter(None, *CLASS_WEIGHTS)
    voting: str = define_parameter("soft", allow.one_of("soft", "hard"))


@dataclass(kw_only=True, eq=False, repr=False)
class BaggingRegressor(RegressionMixin, BaseBagging):
    """A bagging regressor: the mean of members fitted on random samples of the rows and features.

    Parameters
    ----------
    estimator : estimator or str, default=None
        A scikit-learn estimator, or a model type such as "boosting"; each clone is fitted in one task on raw values.
        None uses the built-in trees, to which alone the tree, binning and class weight parameters apply.
    n_estimators : int, default=10
        Number of members.
    criterion : {"squared_error"}, default="squared_error"
        The impurity that splits minimize.
    max_features : int, float, {"sqrt", "log2"} or None, default=1.0
        Count or fraction of the features drawn for each member.
    max_depth : int, default=None
        Maximum depth of a tree.
    min_samples_split, min_samples_leaf : int or float, default=2 and 1
        Minimum distinct rows in a node to split and in a leaf: a count, or a fraction of all rows.
    min_weight_fraction_leaf : float, default=0.0
        Minimum fraction of a tree's weight in each leaf.
    bootstrap : bool, default=True
        Draw rows with replacement, in proportion to their weights. Otherwise the drawn rows keep their weights.
    max_samples : int, float, "auto" or None, default="auto"
        Draws per member: a count, or a fraction of the rows. "auto" is all rows, capped so that a built-in tree is
        about 5 MB.
    oob_score : bool, default=False
        Score each row with the members that did not draw it. Needs `bootstrap` or a subsample.
    warm_start : bool, default=False
        Keep the fitted members, and add more up to `n_estimators`.
    checkpoint : str or path, default=None
        A path or URL to which the fit is saved periodically, and from which it resumes.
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
    feature_importances_ : ndarray of shape (n_features,)
        Each column's fraction of the total gain. Only for the built-in trees.
    max_samples_ : int or None
        Draws per member; None if each member takes every row once.
    oob_score_ : float
        Unweighted out-of-bag R². `oob_evaluation_` has all metrics. The `oob_*` attributes need `oob_score`.
    oob_prediction_ : array of shape (n_rows,)
        Out-of-bag predictions; a lazy Dask array unless the training data was in memory.
    oob_curve_ : ndarray of shape (n_points, 2)
        Numbers of members, and their out-of-bag RMSE.
    n_features_in_, feature_names_in_, seed_, notes_, timings_
        The input columns, the seed, the fit's messages, and the seconds spent in each phase.
    """
