"""Fills the kernel cache by fitting small models of the common types."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import dask_ensembles

# Small and large tables use different kernels: for example, a large table's bin edges come from a sample.
SMALL_ROWS, LARGE_ROWS = 2_000, 150_000
FEW_TREES = {"n_estimators": 3, "random_state": 0}
FITS = [
    (SMALL_ROWS, "GradientBoosting", {"random_state": 0}, None),
    (
        LARGE_ROWS,
        "GradientBoosting",
        FEW_TREES | {"learning_rate": 0.1, "early_stopping": False, "subsample": 1.0},
        None,
    ),
    (
        LARGE_ROWS,
        "GradientBoosting",
        FEW_TREES | {"learning_rate": 0.1, "early_stopping": True, "subsample": 0.5},
        "count",
    ),
    (SMALL_ROWS, "RandomForest", FEW_TREES | {"oob_score": True}, "count"),
    (LARGE_ROWS, "RandomForest", FEW_TREES, None),
]

rng = np.random.default_rng(0)
x = rng.normal(size=LARGE_ROWS)
table = pd.DataFrame({"x": x, "category": rng.choice([*"abcdefgh"], LARGE_ROWS), "count": rng.poisson(3, LARGE_ROWS)})
noisy = x + rng.normal(size=LARGE_ROWS)
targets = [("Classifier", noisy > 0), ("Classifier", np.digitize(noisy, [-1, 1])), ("Regressor", noisy)]

with tempfile.TemporaryDirectory() as directory:
    path = Path(directory, "table.parquet")
    for task, target in targets:
        for n_rows, model_type, parameters, weight in FITS:
            table.assign(y=target)[:n_rows].to_parquet(path)
            model = getattr(dask_ensembles, model_type + task)(verbose=False, **parameters)
            model.fit(path, "y", weight).evaluate(path)
