"""AdaBoost, bagging, extra trees and isolation-forest scoring on 500k x 28 in memory, binning included, on all cores.

scikit-learn's AdaBoost and bagging take so long that they grow only a few trees; times are compared per tree.
"""

from functools import partial
from pathlib import Path

import joblib
import sklearn.ensemble
from dask.system import CPU_COUNT
from sklearn.metrics import roc_auc_score

from benchmarks import datasets
from benchmarks.harness import check_target, compare_medians, time_call
from dask_ensembles import AdaBoostClassifier, BaggingClassifier, ExtraTreesClassifier, IsolationForest

N_ROWS = 500_000


def run_benchmark(root: Path, repeats: int) -> None:
    X, (X_test, y_test) = datasets.make_dense_frame(N_ROWS, 0), datasets.load_test_set(root)
    y = X.pop("y")

    def measure_fit(model) -> dict[str, float]:
        model.set_params(random_state=0).fit(X[:1000], y[:1000])
        seconds, _ = time_call(lambda: model.fit(X, y))
        auc = roc_auc_score(y_test, model.predict_proba(X_test)[:, 1])
        return {
            "trees": model.n_estimators,
            "seconds": seconds,
            "seconds per tree": seconds / model.n_estimators,
            "AUC": auc,
        }

    def compare_candidates(title: str, measure_run, column: str, at_least: float, model_under_test, rival, **others):
        print(f"\n{title}")
        models = {"dask_ensembles": model_under_test, "scikit-learn": rival, **others}
        table = compare_medians({name: partial(measure_run, model) for name, model in models.items()}, repeats)
        check_target(
            f"{title}: times as fast as scikit-learn", table[column].iloc[1] / table[column].iloc[0], at_least=at_least
        )
        return table

    table = compare_candidates(
        "AdaBoost",
        measure_fit,
        "seconds per tree",
        20,
        AdaBoostClassifier(verbose=False),
        sklearn.ensemble.AdaBoostClassifier(n_estimators=5),
        same_tree_count=AdaBoostClassifier(5, verbose=False),
    )
    check_target(
        "AUC below scikit-learn's, with as many trees, by", table["AUC"].iloc[1] - table["AUC"].iloc[2], at_most=0.005
    )

    n_sklearn_trees = min(2 * CPU_COUNT, 10)
    model_under_test, rival = (
        BaggingClassifier(verbose=False),
        sklearn.ensemble.BaggingClassifier(None, n_sklearn_trees, n_jobs=-1),
    )
    table = compare_candidates(
        "Bagging",
        measure_fit,
        "seconds per tree",
        20,
        model_under_test,
        rival,
        same_tree_count=BaggingClassifier(None, n_sklearn_trees, verbose=False),
    )
    check_target(
        "AUC below scikit-learn's, with as many trees, by", table["AUC"].iloc[1] - table["AUC"].iloc[2], at_most=0.005
    )

    model_under_test = ExtraTreesClassifier(30, max_samples=1.0, verbose=False)
    table = compare_candidates(
        "Extra trees", measure_fit, "seconds", 4, model_under_test, sklearn.ensemble.ExtraTreesClassifier(30, n_jobs=-1)
    )
    check_target("AUC below scikit-learn's by", table["AUC"].iloc[1] - table["AUC"].iloc[0], at_most=0.005)

    def measure_scoring(model) -> dict[str, float]:
        with joblib.parallel_config("threading", n_jobs=-1):  # which is how scikit-learn scores on several cores
            model.score_samples(X[:100_000])
            seconds, scores = time_call(lambda: model.score_samples(X))
        return {"seconds": seconds, "mean score": scores.mean()}

    forests = IsolationForest(verbose=False).fit(X), sklearn.ensemble.IsolationForest(n_jobs=-1).fit(X)
    compare_candidates("Isolation forest of 100 trees, scoring", measure_scoring, "seconds", 3, *forests)
