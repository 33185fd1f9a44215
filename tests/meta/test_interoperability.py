"""Meta-estimators combined with class weights, losses, the command line, saving and export."""

import json
import re
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import dask_ensembles as de
from dask_ensembles.cli.options import SavedModel
from dask_ensembles.cli.train import build_estimator


@pytest.mark.parametrize("member", [de.GradientBoostingClassifier(5), LogisticRegression()])
def test_a_members_class_weight_follows_the_label(member, table):
    X, y = table[["x", "count"]], np.where(table.y == "yes", 1, 2)
    bagged = de.BaggingClassifier(member, 2, random_state=0).set_params(estimator__class_weight={1: 50})
    assert np.mean(bagged.fit(X, y).predict(X) == 1) > 0.9


def test_cross_validation_measures_the_fitted_loss(table):
    result = de.cross_validate(de.GradientBoostingRegressor(3, loss="quantile"), table, "x", cv=2)
    np.testing.assert_allclose(result["pinball_loss"], result["mae"] / 2)


def test_a_member_specified_by_name_can_be_tuned(table):
    settings = {"final_estimator__n_estimators": 3, "adaboost__n_estimators": 2, "final_estimator": "forest"}
    stack = build_estimator("stacking", "classification", settings | {"estimators": ["adaboost"], "cv": 2}).fit(
        table, "y"
    )
    assert (stack.estimators_[0].n_estimators_, stack.final_estimator_.n_estimators_) == (2, 3)
    assert de.BaggingRegressor("boosting").set_params(estimator__max_depth=2).estimator.max_depth == 2


def test_output_path_does_not_overwrite_data_or_a_model(table, tmp_path):
    table.to_parquet(data := tmp_path / "data")
    (model := de.RandomForestClassifier(2).fit(table, "y")).save(saved := tmp_path / "model")
    for write in (lambda: model.report(data), lambda: model.save(data), lambda: model.export(saved, "lightgbm")):
        with pytest.raises(de.InputError, match="holds a model or data"):
            write()
    assert de.load(saved).score(data, "y") == model.score(table, "y")


def test_command_line_accepts_trusted_types(table, tmp_path):
    numbers = make_column_transformer(("passthrough", make_column_selector("^x$")))
    de.VotingClassifier([make_pipeline(numbers, LogisticRegression())]).fit(table, "y").save(
        path := str(tmp_path / "m")
    )
    with pytest.raises(de.ModelFileError, match="--trust") as error:
        SavedModel(path, ()).load_estimator({})
    assert SavedModel(path, re.findall(r"'([\w.]+)'", str(error.value))).load_estimator({})[0].score(table, "y") > 0.6


def test_documented_encoding_recipe_matches_the_export(table, tmp_path):
    frame = table.assign(
        band=pd.cut(table.x, 4),
        flag=pd.Categorical(table.gappy > 0),
        day=pd.Categorical(table.when.dt.floor("30D")),
        raw=table.town.dropna().map(str.encode),
        age=table.when - table.when.min(),
    ).drop(columns=["x", "town", "when"])
    model = de.RandomForestClassifier(5, random_state=0).fit(frame, "y")
    model.export(path := tmp_path / "m", "lightgbm")
    recipe = re.search(
        r"def encode.*?\nX = [^\n]*", (Path(__file__).parents[2] / "docs/export.md").read_text("utf-8"), re.S
    )[0]
    exec(
        recipe,
        names := {"frame": frame, "schema": json.loads(Path(f"{path}.schema.json").read_text()), "np": np, "pd": pd},
    )
    np.testing.assert_allclose(
        lightgbm.Booster(model_file=path).predict(names["X"]), model.predict_proba(frame)[:, 1], atol=1e-12
    )
