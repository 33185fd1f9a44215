"""Predicting from raw NumPy values with 100 boosted trees of depth 6, on 28 features."""

import timeit
from functools import partial
from pathlib import Path

from sklearn.metrics import log_loss

from benchmarks import datasets
from benchmarks.harness import check_target, compare_medians, time_call
from benchmarks.in_process import get_estimator_factories


def run_benchmark(root: Path, repeats: int) -> None:
    X, (X_test, y_test) = datasets.make_dense_frame(200_000, 0), datasets.load_test_set(root)
    y, X, X_test = X.pop("y"), X.to_numpy(), X_test.to_numpy().copy("C")
    model, xgboost, lightgbm = (
        get_estimator_factories(6, X)[name](100).fit(X, y) for name in ("dask_ensembles", "XGBoost", "LightGBM")
    )

    def measure_run(predict) -> dict[str, float]:
        predict(X_test[:10_000])
        seconds, probabilities = time_call(lambda: predict(X_test))
        one_row = min(timeit.repeat(partial(predict, X_test[:1]), number=200, repeat=5)) / 200
        return {
            "500k rows, seconds": seconds,
            "one row, µs": 1e6 * one_row,
            "log loss": log_loss(y_test, probabilities),
        }

    methods = {
        "dask_ensembles": model.predict_proba,
        "XGBoost": xgboost.get_booster().inplace_predict,
        "LightGBM": lightgbm.booster_.predict,
    }
    table = compare_medians({name: partial(measure_run, method) for name, method in methods.items()}, repeats)
    check_target(
        "Batch prediction: times as fast as the faster rival", table.iloc[1:, 0].min() / table.iloc[0, 0], at_least=3
    )
    check_target("One row: times as fast as XGBoost", table.iloc[1, 1] / table.iloc[0, 1], at_least=2)
