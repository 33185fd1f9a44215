"""Model files and checkpoints of subclasses and third-party members, and checkpoints after errors."""

import argparse
from collections import Counter

import dask
import numpy as np
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import dask_ensembles as de
from tests.estimators.test_pickling import MeanRegressor, ShiftedRegressor
from tests.model.test_pins import interrupt_at_first_checkpoint, make_table, predict_first_rows


class SmallForest(de.RandomForestRegressor):
    def __init__(self, size=2):
        super().__init__(size, max_depth=3)
        self.size = size


class CountingRegressor(MeanRegressor):
    def fit(self, X, y):
        self.counts_, self.scaler_ = Counter(np.round(y).tolist()), StandardScaler().fit(X)
        return super().fit(X, y)


class NamespaceRegressor(MeanRegressor):
    def fit(self, X, y):
        self.summary_ = argparse.Namespace(row_count=len(X))
        return super().fit(X, y)


def select_columns(X, mode):
    return X


def fit_model(model):
    return model.fit(make_table(1_200), "value", features=["number", "integer"])


@pytest.mark.parametrize(
    "model",
    [
        SmallForest(),
        de.VotingRegressor([SmallForest()]),
        de.VotingRegressor([make_pipeline(StandardScaler(), de.RandomForestRegressor(2))]),
    ],
    ids=["subclass", "voting member", "pipeline step"],
)
def test_saved_model_loads_without_trusted_types(model, tmp_path):
    fit_model(model).save(tmp_path / "model")
    assert predict_first_rows(de.load(tmp_path / "model")) == predict_first_rows(model)


def test_saved_subclass_loads_as_its_public_class(tmp_path):
    fit_model(SmallForest(size=4)).save(tmp_path / "model")
    loaded = de.load(tmp_path / "model")
    assert (type(loaded), loaded.n_estimators, loaded.max_depth) == (de.RandomForestRegressor, 4, 3)


def test_subclass_fits_with_the_parameters_that_it_passes_to_its_base():
    model = fit_model(ShiftedRegressor())
    assert model.n_estimators_ == model.describe().settings["n_estimators"] == 3


def test_subclass_that_overrides_predict_is_not_saved(tmp_path):
    with pytest.raises(de.InputError, match="ShiftedRegressor: it overrides predict"):
        fit_model(ShiftedRegressor(1.0)).save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "member",
    [CountingRegressor(), make_pipeline(FunctionTransformer(select_columns, kw_args={"mode": "all"}), MeanRegressor())],
    ids=["fitted library objects", "function and dict parameters"],
)
def test_checkpoint_with_third_party_member_resumes(member, tmp_path):
    model = de.BaggingRegressor(member, n_estimators=4, random_state=0)
    expected = predict_first_rows(fit_model(model))
    with interrupt_at_first_checkpoint(tmp_path / "checkpoint"):
        fit_model(model.set_params(checkpoint=tmp_path / "checkpoint"))
    assert predict_first_rows(fit_model(model)) == expected
    assert any("Resuming" in note for note in model.notes_)


def test_checkpoint_type_from_another_package_must_be_trusted(tmp_path):
    model = de.BaggingRegressor(NamespaceRegressor(), n_estimators=4, checkpoint=tmp_path / "checkpoint")
    with interrupt_at_first_checkpoint(tmp_path / "checkpoint"):
        fit_model(model)
    with pytest.raises(de.ModelFileError, match=r"argparse\.Namespace.*trusted-types"):
        fit_model(model)
    with dask.config.set({"ensembles.trusted-types": ["argparse.Namespace"]}):
        assert any("Resuming" in note for note in fit_model(model).notes_)


@pytest.mark.parametrize("error_type", [de.InputError, ValueError, OSError])
def test_error_during_fit_saves_the_checkpoint(error_type, tmp_path):
    def raise_after_two_rounds(report):
        if report.n_rounds == 2:
            raise error_type("injected")

    model = de.GradientBoostingRegressor(5, callback=raise_after_two_rounds, checkpoint=tmp_path / "checkpoint")
    with pytest.raises(error_type, match="injected"):
        fit_model(model)
    assert any("Resuming" in note for note in fit_model(model.set_params(callback=None)).notes_)
