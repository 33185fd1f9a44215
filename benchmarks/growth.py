"""Leaf-wise growth and sampling by gradient, from Parquet on two one-thread workers: 4M x 28."""

from functools import partial
from pathlib import Path

from benchmarks.harness import check_target, compare_medians
from benchmarks.on_cluster import fit_dask_ensembles, fit_lightgbm, fit_xgboost, measure_run
from benchmarks.shapes import SHAPES
from dask_ensembles import GradientBoostingClassifier

SAMPLED = {"sampling": "gradient", "subsample": 0.1, "random_state": 0}


def run_benchmark(root: Path, repeats: int) -> None:
    data_split = SHAPES["tall"].load(root / "tall shape")
    leafwise = {
        "dask_ensembles": partial(fit_dask_ensembles, max_leaf_nodes=255, max_depth=None),
        "lightgbm.dask": partial(fit_lightgbm, num_leaves=255, max_depth=-1),
    }
    seconds = compare_medians({name: partial(measure_run, fit, data_split) for name, fit in leafwise.items()}, repeats)[
        "seconds"
    ]
    check_target("255 leaves: times as fast as lightgbm.dask", seconds.iloc[1] / seconds.iloc[0], at_least=2)

    target_loss, candidates = (
        measure_run(fit_xgboost, data_split)["log loss"],
        {"xgboost.dask": partial(measure_run, fit_xgboost, data_split)},
    )
    for rate in (0.1, 0.3):  # the rounds that reach the goal are found first, untimed

        def has_reached_target(report):
            return report.metrics["validation_0"]["log_loss"] <= target_loss

        model = GradientBoostingClassifier(
            300, learning_rate=rate, early_stopping=False, callback=has_reached_target, **SAMPLED
        )
        n_trees = (
            model.set_params(verbose=False)
            .fit(data_split.path, "y", eval_set=(data_split.X_test, data_split.y_test))
            .n_estimators_
        )
        fit = partial(fit_dask_ensembles, learning_rate=rate, **SAMPLED)
        candidates[f"{n_trees} sampled trees at a rate of {rate}"] = partial(measure_run, fit, data_split, n_trees)
    table = compare_medians(candidates, repeats)
    for name, seconds in table["seconds"].iloc[1:].items():
        check_target(f"XGBoost's loss by {name}: times sooner", table["seconds"].iloc[0] / seconds, at_least=5)
