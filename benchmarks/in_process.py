"""Boosting a table in memory, binning included, on all cores: 100 trees, at a learning rate of 0.1."""

import multiprocessing
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import xgboost
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import log_loss

from benchmarks.harness import check_target, compare_medians, get_rss_mb, time_call, track_peak_rss
from benchmarks.shapes import iter_selected_shapes
from dask_ensembles import GradientBoostingClassifier

MATCHING_LOSS = 1.05  # a rival whose loss is further above the best has not done the same job


def get_estimator_factories(depth: int, X) -> dict[str, Callable]:
    """Return a factory for each library, which takes the number of trees."""
    rate = {"learning_rate": 0.1, "max_depth": depth}
    make_lightgbm = partial(lightgbm.LGBMClassifier, num_leaves=2**depth, reg_lambda=1.0, verbose=-1, **rate)
    text = list(X.select_dtypes("category")) if isinstance(X, pd.DataFrame) else []
    factories = {
        "dask_ensembles": partial(GradientBoostingClassifier, categorical_encoding="native", verbose=False, **rate),
        "XGBoost": lambda n: xgboost.XGBClassifier(n_estimators=n, enable_categorical=True, **rate),
        "LightGBM": lambda n: make_lightgbm(n_estimators=n),
        "LightGBM, quantized": lambda n: make_lightgbm(n_estimators=n, use_quantized_grad=True),
    }
    if sys.version_info < (3, 15):  # CatBoost has no later build
        import catboost

        factories["CatBoost"] = partial(
            catboost.CatBoostClassifier, cat_features=text, verbose=0, allow_writing_files=False, **rate
        )
    if isinstance(X, pd.DataFrame) and all(X[name].nunique() <= 255 for name in text):  # it takes nothing else
        settings = {"max_leaf_nodes": None, "l2_regularization": 1.0, "early_stopping": False, **rate}
        factories["scikit-learn"] = lambda n: HistGradientBoostingClassifier(max_iter=n, **settings)
    return factories


def _measure_in_child(name: str, factory: Callable, X, y, X_test, y_test, results) -> None:
    if name == "CatBoost" and isinstance(X, pd.DataFrame):  # it refuses null categories
        X, X_test = (
            frame.assign(**{k: v.cat.codes for k, v in frame.select_dtypes("category").items()})
            for frame in (X, X_test)
        )
    step = max(1, len(y) // 2_000)
    factory(2).fit(X[::step], y[::step])
    [idle] = get_rss_mb([os.getpid()])
    with track_peak_rss([os.getpid()]) as peak_mb:
        seconds, model = time_call(lambda: factory(100).fit(X, y))
    results.send(
        {"seconds": seconds, "MB": peak_mb[0] - idle, "log loss": log_loss(y_test, model.predict_proba(X_test))}
    )


def measure_run(*arguments) -> dict[str, float]:
    """Run in a separate process, so that memory freed by an earlier run is not reused."""
    context = multiprocessing.get_context("fork")
    results, sender = context.Pipe(duplex=False)
    (process := context.Process(target=_measure_in_child, args=(*arguments, sender))).start()
    sender.close()
    try:
        return results.recv()
    finally:
        process.join()


def run_benchmark(root: Path, repeats: int) -> None:
    ratios = []
    for shape, data_split in iter_selected_shapes(root):
        data = (X := data_split.X), data_split.y, data_split.X_test, data_split.y_test
        candidates = {
            name: partial(measure_run, name, factory, *data)
            for name, factory in get_estimator_factories(data_split.depth, X).items()
        }
        table = compare_medians(candidates, repeats, len(candidates) - 1)
        rivals = table.iloc[1:][table["log loss"].iloc[1:] <= MATCHING_LOSS * table["log loss"].iloc[1:].min()]
        ratios.append(table["seconds"].iloc[1:].min() / table["seconds"].iloc[0])
        check_target(
            f"In process, {shape}: times as fast as the fastest rival", ratios[-1], at_least=2 if shape == "tall" else 1
        )
        if rivals["seconds"].min() > table["seconds"].iloc[1:].min():
            print(f"Among rivals within 5% of the best loss: {rivals['seconds'].min() / table['seconds'].iloc[0]:.3g}")
    check_target("In process: geometric mean", np.exp(np.mean(np.log(ratios))), at_least=2)
