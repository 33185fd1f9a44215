"""Evaluating and explaining 100 boosted trees of depth 6 on 28 columns, compared with other libraries."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import xgboost
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.inspection import permutation_importance

from benchmarks import datasets
from benchmarks.harness import check_target, compare_medians, get_worker_pids, start_cluster, time_call, track_peak_rss
from dask_ensembles import GradientBoostingClassifier

TRAINING_ROWS, PERMUTED_ROWS, EXPLAINED_ROWS = 200_000, 50_000, 20_000


def measure_seconds(function) -> dict[str, float]:
    return {"seconds": time_call(function)[0]}


def benchmark_evaluation(model, data, predict, repeats: int) -> None:
    candidates = {
        "predict_proba": predict,
        "evaluate": partial(model.evaluate, data),
        "evaluate, weighted": partial(model.evaluate, data, sample_weight="w"),
    }
    for function in candidates.values():
        function()
    times = compare_medians(
        {name: partial(measure_seconds, function) for name, function in candidates.items()}, 3 * repeats
    )["seconds"]
    for name in list(candidates)[1:]:
        check_target(f"{name}, over predict_proba", times[name] / times["predict_proba"], at_most=1.3)


def make_weighted_frame(n_rows: int, seed: int) -> pd.DataFrame:
    return datasets.make_dense_frame(n_rows, seed).assign(w=np.random.default_rng(seed).exponential(size=n_rows))


def benchmark_permutation_importance(model, rival, X: pd.DataFrame, y: pd.Series, repeats: int) -> None:
    print(f"Permutation importance by log loss, {len(X):,} rows, 3 repeats")
    rival_importance = partial(permutation_importance, rival, X, y, scoring="neg_log_loss", n_repeats=3, random_state=0)

    def measure_run(function) -> dict[str, float]:
        seconds, importances = time_call(function)
        return {"seconds": seconds, "maximum importance": importances.max()}

    model.permutation_importance(X[:100], y[:100])
    candidates = {
        "ours": partial(measure_run, lambda: model.permutation_importance(X, y, n_repeats=3).importance),
        "scikit-learn": partial(measure_run, lambda: rival_importance().importances_mean),
        "scikit-learn, n_jobs=2": partial(measure_run, lambda: rival_importance(n_jobs=2).importances_mean),
    }
    times = compare_medians(candidates, repeats)["seconds"]
    check_target("speed-up over the faster of those", times.drop("ours").min() / times["ours"], at_least=5)


def benchmark_shap(model, rival, X: pd.DataFrame, repeats: int) -> None:
    print(f"SHAP values, {len(X):,} rows")
    booster, matrix = rival.get_booster(), xgboost.DMatrix(X)
    leaves = model.describe().trees.leaves.mean(), np.mean([tree.count("leaf") for tree in booster.get_dump()])
    model.shap_values(X[:100])
    candidates = {
        "ours": lambda: measure_seconds(lambda: model.shap_values(X)) | {"leaves per tree": leaves[0]},
        "XGBoost": lambda: (
            measure_seconds(lambda: booster.predict(matrix, pred_contribs=True)) | {"leaves per tree": leaves[1]}
        ),
    }
    times = compare_medians(candidates, repeats)["seconds"]
    check_target("speed-up", times["XGBoost"] / times["ours"], at_least=1)


def benchmark_memory(model, root: Path) -> None:
    print("Peak memory in MB with 10 trees, on two workers that restart for each size")
    methods = {
        "evaluate": model.evaluate,
        "permutation_importance": partial(model.permutation_importance, columns=["x1", "x2"], n_repeats=2),
        "partial_dependence": partial(model.partial_dependence, columns="x1", grid_resolution=4),
        "shap_values": lambda path: model.shap_values(path).map_partitions(len).compute(),
    }
    results = {}
    for n_rows in (1_000_000, 10_000_000):
        path = datasets.write_tall_dataset(root, n_rows)
        with start_cluster() as client:
            for name, function in methods.items():
                with track_peak_rss([os.getpid(), *get_worker_pids(client)]) as peak_mb:
                    function(path)
                results[name, n_rows] = {"client": peak_mb[0], "worker": max(peak_mb[1:])}
    table = pd.DataFrame(results).T.unstack()
    print(table.round().to_string())
    growth = table.xs(10_000_000, axis=1, level=1) / table.xs(1_000_000, axis=1, level=1)
    check_target("maximum growth from 1M to 10M rows", growth.max(axis=None), at_most=1.2)


def run_benchmark(root: Path, repeats: int) -> None:
    X = datasets.make_dense_frame(TRAINING_ROWS, 0)
    y, (X_test, y_test), shape = X.pop("y"), datasets.load_test_set(root), {"learning_rate": 0.1, "max_depth": 6}
    make_model = partial(GradientBoostingClassifier, early_stopping=False, random_state=0, verbose=False, **shape)
    model = make_model(100).fit(X, y)
    frame = pd.read_parquet(path := datasets.write_shards(root / "weighted", make_weighted_frame, 4))
    print(f"{len(frame):,} rows in memory")
    benchmark_evaluation(model, frame, partial(model.predict_proba, frame), repeats)
    del frame
    print("The same rows as Parquet, on two workers")
    with start_cluster():
        benchmark_evaluation(model, path, lambda: model.predict_proba(path).map_partitions(len).compute(), repeats)
    sklearn_model = HistGradientBoostingClassifier(
        max_iter=100, max_leaf_nodes=None, early_stopping=False, **shape
    ).fit(X, y)
    benchmark_permutation_importance(model, sklearn_model, X_test[:PERMUTED_ROWS], y_test[:PERMUTED_ROWS], repeats)
    benchmark_shap(model, xgboost.XGBClassifier(n_estimators=100, **shape).fit(X, y), X_test[:EXPLAINED_ROWS], repeats)
    benchmark_memory(make_model(10).fit(X, y), root)
