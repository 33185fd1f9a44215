"""Compatibility with scikit-learn's estimator checks and meta-estimators."""

import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils.estimator_checks import parametrize_with_checks

from dask_ensembles import InputError, RandomForestClassifier, RandomForestRegressor
from dask_ensembles.estimators.loading import ESTIMATORS
from tests.support import assert_same_model


def list_expected_failures(estimator):
    """Return the checks that scikit-learn's own forests and boosters also fail."""
    reason = "a weight is not a repetition: bins, bootstraps and min_samples_leaf count rows"
    return {f"check_sample_weight_equivalence_on_{layout}_data": reason for layout in ("dense", "sparse")}


def make_small_estimator(estimator):
    name = estimator.__name__
    if name.startswith(("Voting", "Stacking")):
        forest = RandomForestClassifier if name.endswith("Classifier") else RandomForestRegressor
        tree = DecisionTreeClassifier if name.endswith("Classifier") else DecisionTreeRegressor
        return estimator([forest(3), tree(max_depth=3)], **({"cv": 2} if name.startswith("Stacking") else {}))
    if name.startswith("GradientBoosting"):
        return estimator(20, learning_rate=0.1, min_samples_leaf=3)
    return estimator(n_estimators=10)


@parametrize_with_checks(
    [make_small_estimator(cls) for cls in ESTIMATORS if "Ranker" not in cls.__name__],
    expected_failed_checks=list_expected_failures,
)
@pytest.mark.filterwarnings("ignore")
def test_estimator_checks(estimator, check):
    check(estimator)


def test_grid_search_over_a_pipeline(make_classifier):
    pipeline = make_pipeline(StandardScaler(), model := make_classifier(n_estimators=20))
    depth = f"{type(model).__name__.lower()}__max_depth"
    search = GridSearchCV(pipeline, {depth: [1, 4]}, scoring="neg_log_loss").fit(*load_iris(return_X_y=True))
    assert search.best_params_ == {depth: 4}


def test_clone_and_pickle(make_classifier, table):
    model = make_classifier().fit(table, "y")
    assert_same_model(model, clone(model).fit(table, "y"))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(table), model.predict_proba(table))
    assert len({model, clone(model)}) == 2


def test_seed_is_resolved_and_reported(make_classifier, table):
    first, second = (make_classifier(random_state=None).fit(table, "y") for _ in range(2))
    assert not np.array_equal(first.predict_proba(table), second.predict_proba(table))
    assert_same_model(first, make_classifier(random_state=first.seed_).fit(table, "y"))
    assert_same_model(*(make_classifier(random_state=np.random.RandomState(1)).fit(table, "y") for _ in range(2)))


@pytest.mark.parametrize(
    ("name", "value"), [("n_estimators", 0), ("max_depth", 2.5), ("max_features", "most"), ("max_bins", 10**6)]
)
def test_error_names_the_invalid_parameter_and_value(make_classifier, table, name, value):
    with pytest.raises(InputError, match=f"^{name} must be .* not {value!r}"):
        make_classifier(**{name: value}).fit(table, "y")


def test_n_estimators_is_positional():
    assert RandomForestClassifier(300).n_estimators == 300
