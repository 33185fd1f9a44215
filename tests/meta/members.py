"""Small ensemble members, and test doubles."""

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

from dask_ensembles import GradientBoostingClassifier, RandomForestClassifier


def make_boosting(**parameters):
    return GradientBoostingClassifier(**{"n_estimators": 6, "learning_rate": 0.3, "max_depth": 3, **parameters})


def make_forest(**parameters):
    return RandomForestClassifier(**{"n_estimators": 6, **parameters})


def make_tree_pipeline():
    """Return a classifier for the columns of `make_mixed_table`."""
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["town"]), ("passthrough", ["x", "gappy"])
    )
    return make_pipeline(columns.set_params(sparse_threshold=0), DecisionTreeClassifier(max_depth=5))


class RecordingRegressor(RegressorMixin, BaseEstimator):
    """Records its training data. Predicts the first column, plus 0.5 for a value that occurred in training."""

    def fit(self, X, y, sample_weight=None):
        self.X_, self.y_, self.weights_ = X, y, np.ones(len(y)) if sample_weight is None else sample_weight
        return self

    def predict(self, X):
        first = np.asarray(X)[:, 0].astype(float)
        return first + 0.5 * np.isin(first, np.asarray(self.X_)[:, 0].astype(float))


class ConstantClassifier(ClassifierMixin, BaseEstimator):
    """Predicts `probability` for the second class."""

    def __init__(self, probability=0.5):
        self.probability = probability

    def fit(self, X, y):
        self.classes_ = np.unique(y)
        return self

    def predict_proba(self, X):
        return np.tile([1 - self.probability, self.probability], (len(X), 1))

    def predict(self, X):
        return self.classes_[self.predict_proba(X).argmax(axis=1)]
