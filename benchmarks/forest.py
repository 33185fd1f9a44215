"""Full trees on 500k x 28 in memory, binning included, on all cores.

scikit-learn takes so long that it grows fewer trees; times and sizes are compared per tree.
"""

import pickle
import tempfile
from functools import partial
from pathlib import Path

import sklearn.ensemble
import sklearnex.ensemble
from dask.system import CPU_COUNT
from sklearn.metrics import brier_score_loss, mean_squared_error

import dask_ensembles
from benchmarks import datasets
from benchmarks.harness import MB, check_target, compare_medians, time_call


def _measure_saved_bytes(model) -> int:
    if not hasattr(model, "ensemble_"):
        return len(pickle.dumps(model))
    with tempfile.TemporaryDirectory() as directory:
        model.save(path := Path(directory, "model"))
        return path.stat().st_size


def measure_run(model, X, y, X_test, y_test) -> dict[str, float]:
    is_classifier, n_trees = hasattr(model, "predict_proba"), model.n_estimators
    predict = (lambda X: model.predict_proba(X)[:, 1]) if is_classifier else model.predict
    model.fit(X[:1000], y[:1000])
    predict(X_test[:1000])
    fit_seconds, _ = time_call(lambda: model.fit(X, y))
    predict_seconds, predicted = time_call(lambda: predict(X_test))
    per_tree = {
        "fit": fit_seconds / n_trees,
        "predict": predict_seconds / n_trees,
        "MB": _measure_saved_bytes(model) / MB / n_trees,
    }
    return {
        "trees": n_trees,
        **per_tree,
        "squared error": (brier_score_loss if is_classifier else mean_squared_error)(y_test, predicted),
    }


def run_benchmark(root: Path, repeats: int) -> None:
    X, (X_test, y_test) = datasets.make_dense_frame(500_000, 0), datasets.load_test_set(root)
    y = X.pop("y")
    regression_targets = [
        labels + frame.x1 * frame.x2 / 2 + frame.x3.abs() for labels, frame in ((y, X), (y_test, X_test))
    ]
    for task, (targets, test_targets), n_trees, n_sklearn_trees in (
        ("Classifier", (y, y_test), 40, 4),
        ("Regressor", regression_targets, 10, 1),
    ):
        name = f"RandomForest{task}"
        models = {
            "dask_ensembles": getattr(dask_ensembles, name)(n_trees, max_samples=1.0, verbose=False),
            "scikit-learn-intelex": getattr(sklearnex.ensemble, name)(n_trees, n_jobs=-1),
            "scikit-learn": getattr(sklearn.ensemble, name)(n_sklearn_trees * CPU_COUNT, n_jobs=-1),
        }
        print(f"{name}, seconds and MB for each tree")
        table = compare_medians(
            {k: partial(measure_run, model, X, targets, X_test, test_targets) for k, model in models.items()}, repeats
        )
        intelex, scikit_learn = (table.iloc[row] / table.iloc[0] for row in (1, 2))
        check_target(f"{name}: times as fast as scikit-learn-intelex", intelex["fit"], at_least=4)
        check_target(f"{name}: times as fast as scikit-learn", scikit_learn["fit"], at_least=20)
        check_target(f"{name}: predicting, times as fast as scikit-learn-intelex", intelex["predict"], at_least=2)
        check_target(f"{name}: squared error over scikit-learn-intelex's", 1 / intelex["squared error"], at_most=1.01)
        check_target(f"{name}: file over scikit-learn's pickle", 1 / scikit_learn["MB"], at_most=0.2)
