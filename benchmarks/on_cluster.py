"""Boosting from Parquet to a model on two one-thread workers: 100 trees, at a learning rate of 0.1."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import dask.dataframe as dd
import pandas as pd
from distributed import wait
from sklearn.metrics import log_loss

from benchmarks.harness import (
    check_target,
    compare_medians,
    get_rss_mb,
    get_worker_pids,
    start_cluster,
    time_call,
    track_peak_rss,
)
from benchmarks.shapes import TrainTestSplit, iter_selected_shapes
from dask_ensembles import GradientBoostingClassifier


def fit_dask_ensembles(client, data_split: TrainTestSplit, path: Path, n_trees: int, **settings):
    settings = {"max_depth": data_split.depth, "categorical_encoding": "native", "random_state": 0} | settings
    return GradientBoostingClassifier(n_trees, verbose=False, **settings).fit(path, "y").predict_proba


def _persist_frame(data_split: TrainTestSplit, path: Path):
    # Read once, so that X and y share their partitions. xgboost.dask refuses them otherwise.
    frame = dd.read_parquet(path).astype(data_split.X_test.select_dtypes("category").dtypes.to_dict()).persist()
    wait(frame)
    return frame.drop(columns="y"), frame["y"]


def fit_xgboost(client, data_split: TrainTestSplit, path: Path, n_trees: int):
    from xgboost import dask as dxgb

    settings = {"max_depth": data_split.depth, "eta": 0.1, "max_bin": 256, "objective": "binary:logistic"}
    settings |= {"objective": "multi:softprob", "num_class": data_split.n_classes} if data_split.n_classes > 2 else {}
    data = dxgb.DaskQuantileDMatrix(client, *_persist_frame(data_split, path), enable_categorical=True)
    return dxgb.train(client, settings, data, n_trees)["booster"].inplace_predict


def fit_lightgbm(client, data_split: TrainTestSplit, path: Path, n_trees: int, **settings):
    from lightgbm import DaskLGBMClassifier

    settings = {"max_depth": data_split.depth, "num_leaves": 2**data_split.depth} | settings
    model = DaskLGBMClassifier(n_estimators=n_trees, reg_lambda=1.0, verbose=-1, **settings)
    return model.fit(*_persist_frame(data_split, path)).booster_.predict


def _import_kernels():
    import dask_ensembles.boosting.loop  # noqa: F401


def measure_run(
    fit: Callable, data_split: TrainTestSplit, n_trees: int = 100, workers: int = 2, threads: int = 1
) -> dict[str, float]:
    """Measure one fit on a new cluster, after a small warm-up fit."""
    with start_cluster(workers, threads) as client:
        client.run(_import_kernels)
        idle = get_rss_mb(pids := get_worker_pids(client))
        fit(client, data_split, data_split.warm_up_path, 2)
        with track_peak_rss(pids) as peak_mb:
            seconds, predict = time_call(lambda: fit(client, data_split, data_split.path, n_trees))
    memory = max(peak - base for peak, base in zip(peak_mb, idle, strict=True))
    return {
        "seconds": seconds,
        "worker MB": memory,
        "log loss": log_loss(data_split.y_test, predict(data_split.X_test)),
    }


def measure_rival(fit: Callable, data_split: TrainTestSplit) -> dict[str, float]:
    try:
        return measure_run(fit, data_split)
    except Exception as error:  # lightgbm.dask's workers crash on some data
        print(f"{fit.__name__} failed: {error}")
        return {}


def run_benchmark(root: Path, repeats: int) -> None:
    fits = {"dask_ensembles": fit_dask_ensembles, "xgboost.dask": fit_xgboost, "lightgbm.dask": fit_lightgbm}
    for name, data_split in iter_selected_shapes(root):
        if not isinstance(data_split.X_test, pd.DataFrame):
            continue
        candidates = {
            candidate: partial(measure_run if fit is fit_dask_ensembles else measure_rival, fit, data_split)
            for candidate, fit in fits.items()
        }
        if name == "tall":
            candidates["one worker, two threads"] = partial(
                measure_run, fit_dask_ensembles, data_split, workers=1, threads=2
            )
            candidates["one worker, one thread"] = partial(measure_run, fit_dask_ensembles, data_split, workers=1)
        table = compare_medians(candidates, repeats, len(fits) - 1)
        ratios = table.iloc[0] / table.iloc[1:3].min()
        target = 3 if name == "tall" else 2 if data_split.n_rows >= 100_000 else 1
        check_target(f"On a cluster, {name}: times as fast as the faster rival", 1 / ratios["seconds"], at_least=target)
        if name == "tall":
            check_target("On a cluster, tall: log loss over the better rival's", ratios["log loss"], at_most=1.003)
            check_target("On a cluster, tall: peak memory over the leaner rival's", ratios["worker MB"], at_most=0.5)
            check_target(
                "Two workers against one, tall", table["seconds"].iloc[4] / table["seconds"].iloc[0], at_least=1.8
            )
