"""scikit-learn's configuration, metadata routing, weights and missing classes, for members from other libraries."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, RidgeClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dask_ensembles import (
    BaggingClassifier,
    BaggingRegressor,
    InputError,
    StackingClassifier,
    StackingRegressor,
    VotingClassifier,
    VotingRegressor,
    cross_validate,
    load,
)
from tests.meta.members import RecordingRegressor, make_boosting

MODEL_TYPES = ["bagging", "voting", "stacking"]
X = pd.DataFrame(np.random.default_rng(0).normal(size=(240, 2)), columns=["a", "b"])
Y = 3 * X.a + X.b**2
WEIGHTS = np.where(X.a > 1, 9.0, 1.0)


def build_ensemble(model_type, member):
    """Return a regressor that fits `member` on all rows."""
    if model_type == "bagging":
        return BaggingRegressor(member, 2, bootstrap=False, random_state=0)
    return VotingRegressor([member]) if model_type == "voting" else StackingRegressor([member], cv=2, random_state=0)


def get_first_member(model):
    return model.ensemble_.chunks[0].model


class ConfigProbe(RegressorMixin, BaseEstimator):
    """Records `working_memory` in `fit`, and predicts its current value."""

    def fit(self, X, y):
        self.working_memory_ = sklearn.get_config()["working_memory"]
        return self

    def predict(self, X):
        return np.full(len(X), float(sklearn.get_config()["working_memory"]))


@pytest.mark.filterwarnings("ignore:.*drawn by every")
def test_config_reaches_fit_and_prediction(fit_location):
    with sklearn.config_context(working_memory=7), dask.config.set({"ensembles.threads": 2}):
        model = BaggingRegressor(ConfigProbe(), 4, oob_score=True, random_state=0).fit(X, Y)
        stack = StackingRegressor([ConfigProbe()], KNeighborsRegressor(), cv=2).fit(X, Y)
    assert fit_location in model.notes_[0]
    assert {chunk.model.working_memory_ for chunk in model.ensemble_.chunks} == {7}
    assert np.nanmin(model.oob_prediction_) == np.nanmax(model.oob_prediction_) == 7
    assert (np.asarray(stack.final_estimator_._fit_X) == 7).all()
    with sklearn.config_context(working_memory=9):
        assert (model.predict(X) == 9).all()
        assert model.evaluate(dd.from_pandas(X.assign(y=9.0), 2), "y")["rmse"] == 0
        lazy_predictions = model.predict(dd.from_pandas(X, 2))
    assert (lazy_predictions.compute() == 9).all()


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_transform_output_of_fit_applies_to_later_predictions(model_type, tmp_path):
    member = make_pipeline(StandardScaler(), make_column_transformer(("passthrough", ["a"])), LinearRegression())
    with sklearn.config_context(transform_output="pandas"):
        model = build_ensemble(model_type, member).fit(X, Y)
        expected = clone(member).fit(X, Y).predict(X)
    np.testing.assert_allclose(model.predict(X), expected, atol=0.2)
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(load(tmp_path / "model").predict(X), model.predict(X))


@pytest.fixture
def routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


def build_pipeline(scaler_request, ridge_request):
    scaler = StandardScaler().set_fit_request(sample_weight=scaler_request)
    return make_pipeline(scaler, Ridge().set_fit_request(sample_weight=ridge_request))


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.parametrize("requests", [(True, True), (False, True), (True, False), (False, False)])
@pytest.mark.usefixtures("routing")
def test_weights_reach_exactly_the_steps_that_request_them(model_type, requests):
    member = get_first_member(build_ensemble(model_type, build_pipeline(*requests)).fit(X, Y, WEIGHTS))
    expected = build_pipeline(*requests).fit(X, Y, **({"sample_weight": WEIGHTS} if any(requests) else {}))
    np.testing.assert_allclose(member[0].mean_, expected[0].mean_)
    np.testing.assert_allclose(member.predict(X), expected.predict(X))


@pytest.mark.usefixtures("routing")
def test_unset_request_is_an_error_for_user_weights():
    with pytest.raises(InputError, match=r"metadata routing.*StandardScaler"):
        VotingRegressor([build_pipeline(None, True)]).fit(X, Y, WEIGHTS)


@pytest.mark.parametrize("requests", [(None, None), (None, True), (True, False), (False, False)])
@pytest.mark.usefixtures("routing")
def test_bootstrap_counts_are_independent_of_metadata_requests(requests):
    actual, expected = (
        BaggingRegressor(build_pipeline(*step_requests), 2, random_state=0).fit(X, Y).predict(X)
        for step_requests in (requests, (True, True))
    )
    np.testing.assert_allclose(actual, expected)


@pytest.mark.parametrize(
    "model",
    [
        BaggingRegressor(KNeighborsRegressor(), 2),
        *(build_ensemble(model_type, make_pipeline(StandardScaler(), Ridge())) for model_type in MODEL_TYPES),
    ],
)
def test_values_of_zero_weight_rows_have_no_effect(model):
    weights = WEIGHTS * (np.arange(len(X)) % 3 > 0)
    altered = X.mask(np.tile(weights[:, None] == 0, 2), 1e6), Y.mask(weights == 0, -1e6)
    actual, expected = (
        clone(model).set_params(random_state=0).fit(*data, weights).predict(X) for data in (altered, (X, Y))
    )
    np.testing.assert_array_equal(actual, expected)


class ConsecutiveLabelClassifier(LogisticRegression):
    """Requires the labels 0, 1, 2..., as XGBoost does."""

    def fit(self, X, y, sample_weight=None):
        assert np.unique(y).tolist() == list(range(y.max() + 1))
        return super().fit(X, y, sample_weight)


def make_labels(class_count):
    """Return labels whose first class has one row."""
    labels = np.where((X.a > 0) & (class_count == 3), "c", "b")
    labels[0] = "a"
    return labels


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    "member",
    [ConsecutiveLabelClassifier(), LogisticRegression(class_weight={"a": 2}), RidgeClassifier(), make_boosting()],
)
def test_bootstrap_may_omit_a_class(member, class_count):
    labels = make_labels(class_count)
    model = BaggingClassifier(member, 5, random_state=0).fit(X, labels)
    assert any(chunk.class_indices is not None for chunk in model.ensemble_.chunks)
    np.testing.assert_allclose(model.predict_proba(X).sum(axis=1), 1)
    assert ((model.predict_members(X) == labels[:, None]).mean(axis=0) > 0.9).all()


@pytest.mark.parametrize("class_count", [2, 3])
def test_member_with_omitted_class_is_saved(class_count, tmp_path):
    model = BaggingClassifier(LogisticRegression(), 5, random_state=0).fit(X, make_labels(class_count))
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(load(tmp_path / "model").predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("method", ["predict_proba", "decision_function", "predict"])
def test_fold_may_omit_a_class(method, class_count):
    labels = make_labels(class_count)
    model = StackingClassifier([LogisticRegression()], cv=2, stack_method=method, random_state=0)
    assert model.fit(X, labels).score(X, labels) > 0.95
    assert cross_validate(model, X, labels, cv=2).pooled["accuracy"] > 0.95


def test_class_with_zero_weight_has_zero_probability():
    labels = make_labels(3)
    model = VotingClassifier([LogisticRegression()], voting="soft").fit(X, labels, labels != "a")
    expected = LogisticRegression().fit(X[1:], labels[1:]).predict_proba(X)
    np.testing.assert_allclose(model.predict_proba(X)[:, -2:], expected)


@pytest.mark.parametrize(
    "model",
    [VotingClassifier([LogisticRegression(), GaussianNB()]), StackingClassifier([GaussianNB()], RidgeClassifier())],
)
def test_hard_vote_has_no_log_loss(model):
    labels = Y > 1
    model = clone(model).fit(X, labels)
    for evaluation in (model.evaluate(X, labels), cross_validate(model, X, labels, cv=2).pooled):
        assert np.isnan(evaluation["log_loss"])
        assert evaluation["accuracy"] > 0.8
    pd.testing.assert_frame_equal(
        model.permutation_importance(X, labels, n_repeats=1),
        model.permutation_importance(X, labels, n_repeats=1, scoring="accuracy"),
    )
    with pytest.raises(InputError, match="log_loss"):
        model.permutation_importance(X, labels, scoring="log_loss")


@pytest.mark.parametrize("bootstrap", [True, False])
def test_zero_weight_rows_do_not_count_towards_sample_size(bootstrap):
    model = BaggingRegressor(RecordingRegressor(), 2, bootstrap=bootstrap, random_state=0).fit(
        X, Y, np.arange(len(X)) < 60
    )
    assert [chunk.model.weights_.sum() for chunk in model.ensemble_.chunks] == [60, 60]


@pytest.mark.slow
def test_report_of_hard_vote_uses_accuracy(tmp_path):
    VotingClassifier([GaussianNB()]).fit(X, Y > 1).report(tmp_path / "report.html", X, Y > 1)
    assert "accuracy" in (tmp_path / "report.html").read_text(encoding="utf-8")
