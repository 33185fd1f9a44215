"""A search with Optuna that reads and bins its Parquet files once. With a Dask client, the workers hold the bins."""

import tempfile
from pathlib import Path

import optuna
import pandas as pd
from sklearn.datasets import make_friedman1

from dask_ensembles import CrossValidator, GradientBoostingRegressor

optuna.logging.set_verbosity(optuna.logging.WARNING)

with tempfile.TemporaryDirectory() as directory:
    for index in range(4):
        X, y = make_friedman1(1000, noise=1, random_state=index)
        pd.DataFrame(X).add_prefix("x").assign(y=y).to_parquet(Path(directory, f"part-{index}.parquet"))

    with CrossValidator(GradientBoostingRegressor(40, verbose=False), directory, "y", cv=3) as validator:

        def objective(trial: optuna.Trial) -> float:
            result = validator.evaluate(
                learning_rate=trial.suggest_float("learning_rate", 0.03, 0.5, log=True),
                max_depth=trial.suggest_int("max_depth", 2, 6),
                min_samples_leaf=trial.suggest_int("min_samples_leaf", 5, 100, log=True),
            )
            return result.pooled["rmse"]

        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
        study.optimize(objective, n_trials=12)
        print(study.best_params)
        print(validator.evaluate(**study.best_params).pooled)
