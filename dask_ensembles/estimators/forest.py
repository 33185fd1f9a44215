"""Random forests and extra trees, and the base class that they share with bagging."""

from dataclasses import dataclass

import numpy as np
from sklearn.base import is_classifier

from dask_ensembles.errors import InputError
from dask_ensembles.estimators import parameter_validation as allow
from dask_ensembles.estimators.base import BaseTreeEnsemble
from dask_ensembles.estimators.parameter_validation import define_parameter
from dask_ensembles.estimators.prediction_mixins import (
    ClassificationMixin,
    MemberClassificationMixin,
    MemberPredictionMixin,
    RegressionMixin,
)
from dask_ensembles.fit_context import ClassWeight, FitContext, FitResult
from dask_ensembles.forest.trainer import BLOCKS_MEMORY_FRACTION, ForestOptions, ForestTrainer
from dask_ensembles.training_data.training_set import DataRequirements

FEATURE_COUNTS = allow.one_of("sqrt", "log2"), allow.FRACTION, allow.integer_range(1), allow.NONE
CRITERIA = allow.one_of("gini", "entropy", "log_loss")
CLASS_WEIGHTS = allow.LABEL_WEIGHTS, allow.one_of("balanced", "balanced_subsample"), allow.NONE
_OUT_OF_BAG_PREDICTIONS = "oob_decision_function_", "oob_prediction_"
_SAVED_ATTRIBUTES = "max_samples_", "oob_score_", "oob_evaluation_", "oob_curve_", "bootstraps_id_"


@dataclass(kw_only=True, eq=False, repr=False)
class BaseForest(MemberPredictionMixin, BaseTreeEnsemble):
    """Base class of the ensembles that average independently fitted members."""

    criterion: str = define_parameter("squared_error", allow.one_of("squared_error"))
    max_features: float | str | None = define_parameter(1.0, *FEATURE_COUNTS)
    max_depth: int | None = define_parameter(None, allow.integer_range(1), allow.NONE)
    min_samples_split: float = define_parameter(2, allow.integer_range(2), allow.PROPER_FRACTION)
    min_samples_leaf: float = define_parameter(1, allow.integer_range(1), allow.PROPER_FRACTION)
    min_weight_fraction_leaf: float = define_parameter(0.0, allow.BELOW_ONE)
    bootstrap: bool = define_parameter(True, allow.BOOLEAN)
    max_samples: float | str | None = define_parameter(
        "auto", allow.AUTO, allow.integer_range(1, 2**48), allow.POSITIVE, allow.NONE
    )
    oob_score: bool = define_parameter(False, allow.BOOLEAN)

    _saved_attributes = (*BaseTreeEnsemble._saved_attributes, *_SAVED_ATTRIBUTES)

    def _get_data_requirements(self) -> DataRequirements:
        if self.oob_score and not self.bootstrap and self.max_samples in ("auto", None):
            raise InputError(
                "out-of-bag scores need bootstrap=True, or a max_samples that leaves rows out; "
                f"got max_samples={self.max_samples!r}"
            )
        return DataRequirements(
            is_classifier(self), self.max_bins, self.categorical_features, lambda n_classes: 0, BLOCKS_MEMORY_FRACTION
        )

    def _fit_ensemble(self, context: FitContext) -> FitResult:
        class_weight, bootstraps_id = getattr(self, "class_weight", None), getattr(self, "bootstraps_id_", None)
        return self._create_trainer(context).fit_ensemble(class_weight, bootstraps_id)

    def _create_trainer(self, context: FitContext) -> ForestTrainer:
        return ForestTrainer(context, self, ForestOptions())

    def __getstate__(self) -> dict[str, object]:
        # A lazy array would pickle the training data's task graph, and any credentials in it.
        state = super().__getstate__()
        return {k: v for k, v in state.items() if k not in _OUT_OF_BAG_PREDICTIONS or isinstance(v, np.ndarray)}


@dataclass(kw_only=True, eq=False, repr=False)
class RandomForestClassifier(ClassificationMixin, MemberClassificationMixin, BaseForest):
    """A random forest classifier: trees on bootstraps of all rows, with averaged probabilities.

    Parameters
    ----------
    n_estimators : int, default=100
        Number of trees.
    criterion : {"gini", "entropy", "log_loss"}, default="gini"
        The impurity that splits minimize.
    max_features : int, float, {"sqrt", "log2"} or None, default="sqrt"
        Count or fraction of the features drawn for each split.
    max_depth : int, default=None
        Maximum depth of a tree.
    min_samples_split, min_samples_leaf : int or float, default=2 and 1
        Minimum distinct rows in a node to split and in a leaf: a count, or a fraction of all rows.
    min_weight_fraction_leaf : float, default=0.0
        Minimum fraction of a tree's weight in each leaf.
    bootstrap : bool, default=True
        Draw rows with replacement, in proportion to their weights. Otherwise the drawn rows keep their weights.
    max_samples : int, float, "auto" or None, default="auto"
        Draws per tree: a count, or a fraction of the rows. "auto" is all rows, capped so that a tree is about 5 MB.
    oob_score : bool, default=False
        Score each row with the trees that did not draw it. Needs `bootstrap` or a subsample.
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
        Each column's fraction of the total gain.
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
    max_features: float | str | None = define_parameter("sqrt", *FEATURE_COUNTS)
    class_weight: ClassWeight = define_parameter(None, *CLASS_WEIGHTS)


@dataclass(kw_only=True, eq=False, repr=False)
class RandomForestRegressor(RegressionMixin, BaseForest):
    """A random forest regressor: the mean of trees on bootstraps of all rows.

    Parameters
    ----------
    n_estimators : int, default=100
        Number of trees.
    criterion : {"squared_error"}, default="squared_error"
        The impurity that splits minimize.
    max_features : int, float, {"sqrt", "log2"} or None, default=1.0
        Count or fraction of the features drawn for each split.
    max_depth : int, default=None
        Maximum depth of a tree.
    min_samples_split, min_samples_leaf : int or float, default=2 and 1
        Minimum distinct rows in a node to split and in a leaf: a count, or a fraction of all rows.
    min_weight_fraction_leaf : float, default=0.0
        Minimum fraction of a tree's weight in each leaf.
    bootstrap : bool, default=True
        Draw rows with replacement, in proportion to their weights. Otherwise the drawn rows keep their weights.
    max_samples : int, float, "auto" or None, default="auto"
        Draws per tree: a count, or a fraction of the rows. "auto" is all rows, capped so that a tree is about 5 MB.
    oob_score : bool, default=False
        Score each row with the trees that did not draw it. Needs `bootstrap` or a subsample.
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
        Each column's fraction of the total gain.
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


@dataclass(kw_only=True, eq=False, repr=False)
class BaseExtraTrees(BaseForest):
    """Base class of the forests with random thresholds."""

    bootstrap: bool = define_parameter(False, allow.BOOLEAN)

    def _create_trainer(self, context: FitContext) -> ForestTrainer:
        return ForestTrainer(context, self, ForestOptions(random_splits=True))


@dataclass(kw_only=True, eq=False, repr=False)
class ExtraTreesClassifier(ClassificationMixin, MemberClassificationMixin, BaseExtraTrees):
    """An extra-trees classifier: a forest whose splits try one random threshold per feature.

    Parameters
    ----------
    n_estimators : int, default=100
        Number of trees.
    criterion : {"gini", "entropy", "log_loss"}, default="gini"
        The impurity that splits minimize.
    max_features : int, float, {"sqrt", "log2"} or None, default="sqrt"
        Count or fraction of the features drawn for each split.
    max_depth : int, default=None
        Maximum depth of a tree.
    min_samples_split, min_samples_leaf : int or float, default=2 and 1
        Minimum distinct rows in a node to split and in a leaf: a count, or a fraction of all rows.
    min_weight_fraction_leaf : float, default=0.0
        Minimum fraction of a tree's weight in each leaf.
    bootstrap : bool, default=False
        Draw rows with replacement, in proportion to their weights. Otherwise the drawn rows keep their weights.
    max_samples : int, float, "auto" or None, default="auto"
        Draws per tree: a count, or a fraction of the rows. "auto" is all rows, capped so that a tree is about 5 MB.
    oob_score : bool, default=False
        Score each row with the trees that did not draw it. Needs `bootstrap` or a subsample.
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
        Each column's fraction of the total gain.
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
    max_features: float | str | None = define_parameter("sqrt", *FEATURE_COUNTS)
    class_weight: ClassWeight = define_parameter(None, *CLASS_WEIGHTS)


@dataclass(kw_only=True, eq=False, repr=False)
class ExtraTreesRegressor(RegressionMixin, BaseExtraTrees):
    """An extra-trees regressor: a forest whose splits try one random threshold per feature.

    Parameters
    ----------
    n_estimators : int, default=100
        Number of trees.
    criterion : {"squared_error"}, default="squared_error"
        The impurity that splits minimize.
    max_features : int, float, {"sqrt", "log2"} or None, default=1.0
        Count or fraction of the features drawn for each split.
    max_depth : int, default=None
        Maximum depth of a tree.
    min_samples_split, min_samples_leaf : int or float, default=2 and 1
        Minimum distinct rows in a node to split and in a leaf: a count, or a fraction of all rows.
    min_weight_fraction_leaf : float, default=0.0
        Minimum fraction of a tree's weight in each leaf.
    bootstrap : bool, default=False
        Draw rows with replacement, in proportion to their weights. Otherwise the drawn rows keep their weights.
    max_samples : int, float, "auto" or None, default="auto"
        Draws per tree: a count, or a fraction of the rows. "auto" is all rows, capped so that a tree is about 5 MB.
    oob_score : bool, default=False
        Score each row with the trees that did not draw it. Needs `bootstrap` or a subsample.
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
        Each column's fraction of the total gain.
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
