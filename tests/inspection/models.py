"""Small additive models for each task, named "<model type> <task>", and the table that they are fitted on."""

import dataclasses
import functools
import warnings

import numpy as np
import pandas as pd

import dask_ensembles
from dask_ensembles.model.ensemble import Ensemble
from tests.support import fit_in_process, make_mixed_table

MODEL_NAMES = [f"{name} {task}" for name in ("boosting", "forest") for task in ("binary", "multiclass", "regression")]
GRADES = pd.CategoricalDtype(["low", "fair", "good", "best"], ordered=True)
FEATURES = ["x", "gappy", "count", "town", "when", "shop", "grade", "flat"]


def make_table(n_rows=1_500, seed=0):
    """Return a table of mixed types, with a target column for each task and the weights `w`."""
    frame, rng = make_mixed_table(n_rows, seed), np.random.default_rng([seed, 1])
    shops, grades = rng.integers(-1, 70, n_rows), rng.integers(-1, 4, n_rows)
    frame = frame.assign(
        shop=pd.array([None if shop < 0 else f"shop {shop}" for shop in shops], "str"),
        grade=pd.Categorical.from_codes(grades, dtype=GRADES),
        flat=1.0,
    )
    is_late = frame.when > "2020-03-01"
    amount = frame.x + 2 * frame.gappy.isna() + (shops % 3 == 2) + 0.5 * grades + is_late + (frame.y == "yes")
    return frame.rename(columns={"y": "binary"}).assign(
        regression=amount,
        multiclass=np.array(["a", "b", "c"])[np.digitize(amount + rng.normal(size=n_rows), [1, 3])],
        w=rng.exponential(size=n_rows) * (rng.random(n_rows) < 0.9),
    )


def build_estimator(model_name, **parameters):
    """Return an unfitted estimator whose fit can be exported."""
    model_type, task = model_name.split()
    name = {"boosting": "GradientBoosting", "forest": "RandomForest"}[model_type]
    model = getattr(dask_ensembles, name + ("Regressor" if task == "regression" else "Classifier"))()
    defaults = {"learning_rate": 0.3, "max_depth": 5} if model_type == "boosting" else {"min_samples_leaf": 2}
    if "categorical_encoding" in model.get_params():
        defaults["categorical_encoding"] = "native"
    return model.set_params(**{"n_estimators": 5, "random_state": 0, "verbose": False, **defaults, **parameters})


@functools.cache
def get_fitted_model(model_name, **parameters):
    """Return a cached fitted model, which tests must not modify."""
    with warnings.catch_warnings(action="ignore", category=dask_ensembles.DataWarning):
        return fit_in_process(
            build_estimator(model_name, **parameters), make_table(), model_name.split()[1], features=FEATURES
        )


def predict_response(model, X, **options):
    """Return a classifier's probabilities, or a regressor's values."""
    return model.predict_proba(X, **options) if hasattr(model, "classes_") else model.predict(X, **options)


def make_non_additive(model):
    """Return a copy with the same predictions, whose aggregator disables the fast paths for additive models."""
    aggregator, copy = model.ensemble_.aggregator, object.__new__(type(model))
    fields = {field.name: getattr(aggregator, field.name) for field in dataclasses.fields(aggregator)}
    subclass = type("OpaqueAggregator", (type(aggregator),), {"is_additive": False})
    vars(copy).update(vars(model), ensemble_=Ensemble(subclass(**fields), model.ensemble_.chunks))
    return copy


def convert_to_matrix(frame, schema):
    """Encode `frame` as an exported model's input, using only the export's JSON `schema`."""
    columns = []
    for feature in schema["features"]:
        column = frame[feature["name"]]
        if "categories" in feature:
            column = column.astype(object).map({value: code for code, value in enumerate(feature["categories"])})
        elif feature["kind"] == "timestamps":
            assert feature["unit"].startswith("microseconds since 1970")
            column = (column - pd.Timestamp(0)) / pd.Timedelta(1, "us")
        columns.append(column.to_numpy(np.float64, na_value=np.nan))
    return np.column_stack(columns)
