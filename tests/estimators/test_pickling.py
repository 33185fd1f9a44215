"""Pickling, copying and introspection of the public classes."""

import copy
import dataclasses
import datetime
import decimal
import inspect
import io
import pickle
import pydoc
import sys

import cloudpickle
import joblib
import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_html_repr

import dask_ensembles as de
from tests.model.test_pins import ESTIMATORS, fit_case, make_table, predict_first_rows


class MeanRegressor(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.mean_ = float(np.mean(y))
        return self

    def predict(self, X):
        return np.full(len(X), self.mean_)


class ShiftedRegressor(de.GradientBoostingRegressor):
    def __init__(self, shift=0.0):
        super().__init__(3, random_state=0)
        self.shift = shift

    def predict(self, X):
        return super().predict(X) + self.shift


def list_package_modules(content):
    """Return the modules of this package that a pickle imports from."""
    modules = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    RecordingUnpickler(io.BytesIO(content)).load()
    return {module for module in modules if module.startswith("dask_ensembles")}


def copy_with_joblib(value):
    joblib.dump(value, stream := io.BytesIO())
    return joblib.load(io.BytesIO(stream.getvalue()))


def copy_with_skops(value):
    content = skops.io.dumps(value)
    type_names = skops.io.get_untrusted_types(data=content)
    assert all(name.count(".") == 1 for name in type_names if name.startswith("dask_ensembles"))
    return skops.io.loads(content, trusted=type_names)


def copy_with_pickle(value):
    content = pickle.dumps(value)
    assert list_package_modules(content) == {"dask_ensembles"}
    return pickle.loads(content)


def copy_with_cloudpickle(value):
    return pickle.loads(cloudpickle.dumps(value))


def assert_same_fields(actual, expected):
    """Compare recursively, so that a field that the codec omits is noticed."""
    if isinstance(expected, BaseEstimator):
        assert repr(actual) == repr(expected)
    elif dataclasses.is_dataclass(expected):
        assert type(actual) is type(expected)
        for field in dataclasses.fields(expected):
            assert_same_fields(getattr(actual, field.name), getattr(expected, field.name))
    elif isinstance(expected, list | tuple):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_same_fields(actual_item, expected_item)
    else:
        np.testing.assert_array_equal(actual, expected)


COPY_FUNCTIONS = copy.copy, copy.deepcopy, copy_with_pickle, copy_with_cloudpickle, copy_with_joblib, copy_with_skops


@pytest.mark.parametrize("name", [name for name in ESTIMATORS if name != "many_rows"])
def test_estimator_round_trips(name):
    model = fit_case(name)
    assert not [attribute for attribute in vars(model) if attribute.startswith("_")]  # a rename would change its key
    for copy_function in COPY_FUNCTIONS:
        restored = copy_function(model)
        assert (type(restored), repr(restored), vars(restored).keys()) == (type(model), repr(model), vars(model).keys())
        assert predict_first_rows(restored) == predict_first_rows(model)
    assert_same_fields(restored.ensemble_, model.ensemble_)
    assert repr(copy_with_pickle(clone(model))) == repr(model)


@pytest.mark.parametrize(
    "labels",
    [
        np.array([True, False]),
        np.array([1, 2**63 + 1], np.uint64),
        np.array(["a", "b"]),
        np.array([b"a", b"\xff"], object),
        np.array(["2020-01-01", "2021-01-01"], "datetime64[ns]"),
        np.array([1, 2], "timedelta64[ns]"),
        pd.date_range("2020", periods=2, tz="Europe/Paris"),
        pd.period_range("2020", periods=2, freq="M"),
        pd.interval_range(0, 2),
        np.array([datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)]),
        np.array([decimal.Decimal("1.0"), decimal.Decimal("2.0")]),
    ],
    ids=lambda labels: f"{labels.dtype} {type(labels[0]).__name__}",
)
def test_class_labels_round_trip(labels):
    X = np.arange(40.0)[:, None] % 2
    model = de.RandomForestClassifier(2, random_state=0).fit(X, labels[np.arange(40) % 2])
    assert repr(copy_with_pickle(model).predict(X[:2])) == repr(model.predict(X[:2]))


def test_nested_members_share_their_trees_with_the_parent():
    table, forest = make_table(1_200), de.RandomForestRegressor(10)
    model = de.VotingRegressor([("inner", de.VotingRegressor([("forest", forest)]))], random_state=0)
    original = model.fit(table, "value", features=["number", "color"]).estimators_[0].estimators_[0]
    restored = copy_with_pickle(model).estimators_[0].estimators_[0]
    np.testing.assert_array_equal(restored.predict(table), original.predict(table))
    assert len(pickle.dumps(model)) < 1.5 * len(pickle.dumps(original))


def test_attributes_that_model_files_omit_are_kept():
    model = fit_case("RandomForestClassifier").set_params(checkpoint="progress", verbose=2)
    model.custom_attribute = {"owner": 1}
    restored = copy_with_pickle(model)
    assert (restored.checkpoint, restored.verbose, restored.custom_attribute) == ("progress", 2, {"owner": 1})
    np.testing.assert_array_equal(restored.oob_decision_function_, model.oob_decision_function_)
    assert restored.oob_evaluation_.to_dict() == model.oob_evaluation_.to_dict()


def test_third_party_members_and_callables_need_no_skops(monkeypatch):
    monkeypatch.setitem(sys.modules, "skops.io", None)
    table, member = make_table(1_200), make_pipeline(FunctionTransformer(lambda X: X), MeanRegressor())
    model = de.VotingRegressor([("mean", member), ("boosting", de.GradientBoostingRegressor(2, callback=lambda _: 0))])
    model.fit(table, "value", features=["number"])
    assert predict_first_rows(copy_with_cloudpickle(model)) == predict_first_rows(model)


@pytest.mark.parametrize("copy_function", [copy.deepcopy, copy_with_cloudpickle, copy_with_skops])
def test_subclass_keeps_its_class_and_parameters(copy_function):
    model = ShiftedRegressor(shift=5.0).fit(make_table(1_200), "value", features=["number", "city"])
    restored = copy_function(model)
    assert type(restored) is ShiftedRegressor
    assert predict_first_rows(restored) == predict_first_rows(model)


@pytest.mark.parametrize("copy_function", [copy_with_pickle, copy_with_skops])
def test_cross_validation_result_round_trips(copy_function):
    model, table = de.GradientBoostingClassifier(2), make_table(1_200)
    result = de.cross_validate(model, table, "label", cv=2, features=["number", "color"], return_estimators=True)
    restored = copy_function(result)
    assert (repr(restored), restored.pooled.to_dict()) == (repr(result), result.pooled.to_dict())
    assert predict_first_rows(restored.estimators[1]) == predict_first_rows(result.estimators[1])


@pytest.mark.parametrize("name", [name for name in de.__all__ if isinstance(getattr(de, name), type)])
def test_public_class_supports_introspection(name):
    cls = getattr(de, name)
    assert f"class {name}" in inspect.getsource(cls)
    assert f"class {name}" in pydoc.plain(pydoc.render_doc(cls))
    assert pickle.loads(pickle.dumps(cls)) is cls
    if issubclass(cls, BaseEstimator) and "estimator" not in inspect.signature(cls).parameters:
        assert name in estimator_html_repr(cls())
