"""Every metric name has scikit-learn's meaning in `scoring`, `evaluate` and `permutation_importance`."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, get_scorer, make_scorer

from dask_ensembles import GradientBoostingClassifier, GradientBoostingRegressor, InputError

REGRESSION_NAMES = ["r2", "neg_mean_squared_error", "neg_root_mean_squared_error", "neg_mean_absolute_error"]
CLASSIFICATION_NAMES = ["accuracy", "balanced_accuracy", "neg_log_loss", "roc_auc", "average_precision"]
MULTICLASS_SCORERS = {
    "roc_auc": "roc_auc_ovr",
    "average_precision": make_scorer(average_precision_score, response_method="predict_proba"),
}


def make_dataset(class_count, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(600, 3))
    y = np.exp(X[:, 0] / 2 + rng.normal(0, 0.4, len(X)))
    return X, np.digitize(y, [1.4, 2.0][: class_count - 1]) if class_count else y, rng.integers(0, 4, len(X)) / 2


@pytest.mark.parametrize(
    ("class_count", "loss"), [(0, "squared_error"), (0, "gamma"), (2, "log_loss"), (3, "log_loss")]
)
def test_names_match_scikit_learn_scorers(class_count, loss):
    estimator_class = GradientBoostingClassifier if class_count else GradientBoostingRegressor
    names, reports = CLASSIFICATION_NAMES if class_count else REGRESSION_NAMES, []
    X, y, weights = validation = make_dataset(class_count, seed=1)
    model = estimator_class(15, loss=loss, scoring=names, early_stopping=False, callback=reports.append, random_state=0)
    evaluation = model.fit(*make_dataset(class_count, seed=0), eval_set=[validation]).evaluate(X, y, weights)
    for name in names:
        scorer = get_scorer(MULTICLASS_SCORERS.get(name, name) if class_count > 2 else name)
        expected = scorer(model, X, y, sample_weight=weights)
        tolerance = 1e-3 if name in ("roc_auc", "average_precision") else 1e-6
        assert model.evals_result_["validation_0"][name][-1] == pytest.approx(expected, abs=tolerance)
        assert reports[-1].metrics["validation_0"][name] == model.evals_result_["validation_0"][name][-1]
        assert evaluation[name] == pytest.approx(expected)
        importances = model.permutation_importance(X, y, weights, scoring=name, n_repeats=1)
        assert importances.attrs == {"metric": name, "unpermuted": pytest.approx(expected)}
        assert importances.importance.max() > 0


@pytest.mark.parametrize("name", REGRESSION_NAMES)
def test_early_stopping_maximizes_scikit_learn_scorers(name):
    model = GradientBoostingRegressor(100, learning_rate=0.5, scoring=name, n_iter_no_change=5, random_state=0)
    curve = model.fit(*make_dataset(0, seed=0)).evals_result_["held_out"][name]
    assert 1 < model.n_estimators_ == np.argmax(curve) + 1 < len(curve)


def test_aliases_resolve_to_their_metric():
    X, y, _ = make_dataset(2, seed=0)
    model = GradientBoostingClassifier(3, scoring="auc", early_stopping=True, random_state=0).fit(X, y)
    assert list(model.evals_result_["held_out"]) == ["roc_auc"]
    assert model.evaluate(X, y)["auc"] == model.evaluate(X, y)["roc_auc"]
    assert model.permutation_importance(X, y, scoring="loss", n_repeats=1).attrs["metric"] == "log_loss"
    with pytest.raises(InputError, match="'neg_mean_squared_error' is not a metric"):
        model.set_params(scoring="neg_mean_squared_error").fit(X, y)
