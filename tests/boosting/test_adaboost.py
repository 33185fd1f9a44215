import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
import sklearn.ensemble
from sklearn.datasets import load_breast_cancer, make_friedman1, make_hastie_10_2
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.tree import DecisionTreeClassifier

from dask_ensembles import InputError
from dask_ensembles.estimators.adaboost import AdaBoostClassifier, AdaBoostRegressor
from tests.boosting.test_oracles import make_discrete_data
from tests.estimators.test_checkpoints import interrupt_fit
from tests.support import assert_same_model, fit_in_process, make_mixed_table, split_frame, write_shards

X10 = np.array([(3, 3), (1, 6), (6, 7), (9, 9), (10, 5), (2, 10), (5, 1), (7, 2), (8, 8), (4, 4)], float)
Y10 = np.array([-1, 1, -1, 1, 1, -1, -1, -1, -1, 1])


@pytest.fixture(params=["threads", "cluster"])
def runtime(request):
    if request.param == "cluster":
        request.getfixturevalue("client")


@pytest.mark.usefixtures("runtime")
def test_three_stumps_match_a_manual_calculation():
    model = AdaBoostClassifier(3, criterion="error").fit(X10, Y10)
    np.testing.assert_allclose(model.estimator_errors_, [1 / 5, 3 / 16, 2 / 13], rtol=1e-6)
    np.testing.assert_allclose(model.estimator_weights_, np.log([4, 13 / 3, 5.5]), rtol=1e-6)
    np.testing.assert_array_equal(next(model.staged_predict([[8.5, 0], [8.51, 0]])), [-1, 1])
    np.testing.assert_array_equal(model.predict(X10), Y10)


@pytest.mark.parametrize("resample", [False, True])
def test_error_covers_all_rows_and_is_one_half_after_reweighting(resample):
    X, y = make_hastie_10_2(500, random_state=0)
    model, weights = AdaBoostClassifier(6, resample=resample, random_state=0).fit(X, y), np.ones(len(y))
    totals = np.cumsum(model.estimator_weights_)[:, None] * list(model.staged_decision_function(X))
    for votes, error, estimator_weight in zip(
        np.diff(totals, axis=0, prepend=0), model.estimator_errors_, model.estimator_weights_, strict=True
    ):
        is_misclassified = np.sign(votes) != y
        assert np.average(is_misclassified, weights=weights) == pytest.approx(error)
        weights *= np.exp(estimator_weight * is_misclassified)
        assert np.average(is_misclassified, weights=weights) == pytest.approx(0.5)


@pytest.mark.parametrize(("n_classes", "depth", "rate"), [(2, 1, 1.0), (4, 1, 0.5), (3, 3, 1.0)])
def test_classifier_equals_scikit_learn(n_classes, depth, rate):
    X, y, sample_weight = make_discrete_data(0)
    y = np.searchsorted(np.quantile(y, np.arange(1, n_classes) / n_classes), y)
    reference = sklearn.ensemble.AdaBoostClassifier(
        DecisionTreeClassifier(max_depth=depth), n_estimators=10, learning_rate=rate
    )
    actual, reference = (
        AdaBoostClassifier(10, max_depth=depth, learning_rate=rate).fit(X, y, sample_weight),
        reference.fit(X, y, sample_weight),
    )
    np.testing.assert_allclose(actual.estimator_errors_, reference.estimator_errors_, rtol=1e-5)
    np.testing.assert_allclose(actual.decision_function(X), reference.decision_function(X), atol=1e-5)
    np.testing.assert_allclose(actual.predict_proba(X), reference.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("runtime", ["threads", pytest.param("cluster", marks=pytest.mark.slow)], indirect=True)
def test_hastie_error_curve(runtime):
    X, y = make_hastie_10_2(4000, random_state=1)
    stages = list(
        AdaBoostClassifier(400, max_bins=2000).fit(X[:2000], y[:2000]).staged_predict(X[2000:])
    )  # exact splits
    errors = [np.mean(stages[n - 1] != y[2000:]) for n in (1, 10, 50, 100, 400)]
    np.testing.assert_allclose(errors, [0.458, 0.348, 0.219, 0.176, 0.120], atol=0.005)


@pytest.mark.slow
def test_breast_cancer_accuracy():
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    scores = cross_val_score(AdaBoostClassifier(300), *load_breast_cancer(return_X_y=True), cv=folds)
    assert scores.mean() == pytest.approx(0.975, abs=0.012)


def test_fit_stops_on_zero_error_or_random_guessing():
    perfect = AdaBoostClassifier().fit(X10, X10[:, 0] > 4)
    assert (perfect.n_estimators_, perfect.estimator_errors_, perfect.score(X10, X10[:, 0] > 4)) == (1, [0], 1)
    with pytest.raises(InputError, match="no better than random guessing"):
        AdaBoostClassifier().fit([[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0])
    assert AdaBoostClassifier().fit(np.zeros((4, 1)), [0, 1, 1, 1]).n_estimators_ == 1
    assert AdaBoostRegressor(resample=False).fit(X10, 1.0 * (X10[:, 0] > 4)).n_estimators_ == 1


def test_one_bad_bootstrap_sample_does_not_end_the_fit():
    X, y = load_breast_cancer(return_X_y=True)
    assert AdaBoostClassifier(150, resample=True, random_state=0).fit(X[:, :3], y).n_estimators_ == 150


def test_warm_start_continues_after_a_learner_with_zero_error_on_other_rows():
    model = AdaBoostClassifier(5, warm_start=True).fit(X10, np.where(X10[:, 0] > 4, 1, -1))
    assert model.fit(X10, Y10).n_estimators_ == 5


@pytest.mark.slow
def test_weights_stay_finite_on_noisy_labels():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 4))
    y = (X[:, 0] > 0) ^ (rng.random(300) < 0.2)
    model = AdaBoostClassifier(2000, max_depth=3).fit(X, y)
    assert model.n_estimators_ == 2000
    assert np.isfinite(model.estimator_weights_).all()
    assert (model.margins(X, y) > 0).all()


def test_early_stopping_keeps_the_best_round(table):
    validation = make_mixed_table(500, seed=1)
    model = AdaBoostClassifier(500, max_depth=3, n_iter_no_change=5).fit(table, "y", eval_set=[validation])
    curve = model.evals_result_["validation_0"]["accuracy"]
    assert (model.n_estimators_, len(curve)) == (np.argmax(curve) + 1, np.argmax(curve) + 6)
    assert model.score(validation, "y") == pytest.approx(max(curve))


def test_margins_accepts_every_input_type(table, tmp_path):
    model, X = AdaBoostClassifier(8).fit(table, "y"), table.drop(columns="y")
    expected = np.where(table.y == "yes", 1, -1) * model.decision_function(X) / 2
    lazy = dd.from_pandas(table, npartitions=3)
    for arguments in ((X, table.y), (table, "y"), (lazy, lazy.y), (write_shards(tmp_path, table), "y")):
        np.testing.assert_allclose(np.asarray(model.margins(*arguments)), expected, atol=1e-12)
    model.fit(X10, Y10)
    np.testing.assert_array_equal(model.margins(da.from_array(X10, 4), Y10).compute(), model.margins(X10, Y10))
    with pytest.raises(InputError, match="a label for each row"):
        model.margins(X10, Y10 + 1)


@pytest.mark.parametrize("loss", ["linear", "square", "exponential"])
def test_regression_is_as_accurate_as_scikit_learns(loss):
    train, test = (make_friedman1(1500, noise=1, random_state=seed) for seed in (0, 1))
    actual, reference = (
        np.mean(
            [
                estimator_class(n_estimators=40, loss=loss, random_state=seed).fit(*train).score(*test)
                for seed in range(2)
            ]
        )
        for estimator_class in (AdaBoostRegressor, sklearn.ensemble.AdaBoostRegressor)
    )
    assert actual == pytest.approx(reference, abs=0.025)


@pytest.mark.parametrize(("estimator", "target"), [(AdaBoostClassifier, "y"), (AdaBoostRegressor, "x")])
def test_resumed_and_warm_started_fits_are_identical(estimator, target, table, client, tmp_path):
    def make_model(n_estimators=8, **options):
        return estimator(n_estimators, max_depth=2, resample=True, random_state=0, **options)

    reference = fit_in_process(make_model(), table, target, "count")
    interrupt_fit(make_model(checkpoint=tmp_path / "c"), table, target, "count")
    resumed = make_model(checkpoint=tmp_path / "c").fit(
        write_shards(tmp_path / "d", *split_frame(table, 5)), target, "count"
    )
    extended = make_model(3, warm_start=True).fit(table, target, "count").set_params(n_estimators=8)
    for other in (resumed, extended.fit(table, target, "count")):
        assert_same_model(other, reference)
        np.testing.assert_array_equal(other.estimator_weights_, reference.estimator_weights_)
    np.testing.assert_array_equal(resumed.predict(tmp_path / "d").compute(), list(reference.staged_predict(table))[-1])
