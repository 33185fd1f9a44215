"""Columns are matched by label, whatever the labels' type, unless one side has only positions."""

import datetime

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from dask_ensembles import GradientBoostingRegressor, InputError, load

MATRIX = np.random.default_rng(0).normal(size=(100, 4))
TARGETS = MATRIX[:, :3] @ [1.0, 2.0, 3.0]
# The first three labels are the model's, and the fourth is new.
LABELS = {
    "integers": [101, 102, 103, 104],
    "from_one": [1, 2, 3, 0],
    "from_zero": [0, 1, 2, 3],
    "tuples": [("a", 1), ("a", 2), ("b", 1), ("b", 2)],
    "dates": [datetime.date(2024, 1, day) for day in (1, 2, 3, 4)],
    "floats": [0.5, 1.5, 2.5, 3.5],
    "mixed": [1, "b", 2.5, "d"],
}


def fit_regressor(X, y=TARGETS):
    return GradientBoostingRegressor(3, random_state=0, verbose=False).fit(X, y)


@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_columns_are_matched_by_label(labels, tmp_path):
    frame = pd.DataFrame(MATRIX, columns=pd.Index(labels))
    fit_regressor(frame.iloc[:, :3]).save(tmp_path / "model")
    model = load(tmp_path / "model")
    expected = model.predict(MATRIX[:, :3])
    for data in frame.iloc[:, [2, 0, 1]], frame.iloc[:, ::-1], pd.DataFrame(MATRIX[:, :3]):
        np.testing.assert_array_equal(model.predict(data), expected)
    incomplete = frame.iloc[:, [3, 1, 2]]
    for data in incomplete, dd.from_pandas(incomplete, npartitions=1):
        with pytest.raises(InputError, match="lacks the model's column") as raised:
            model.predict(data)
        assert str(labels[0]) in str(raised.value)


def test_dummy_columns_from_zero_are_labels():
    model = fit_regressor(pd.get_dummies(np.arange(100) % 3 + 1))
    assert not hasattr(model, "feature_names_in_")
    with pytest.raises(InputError, match="lacks the model's column '3'"):
        model.predict(pd.get_dummies([0, 1, 2]))


def test_unlabeled_columns_are_matched_by_position():
    matrix = MATRIX[:, :3]
    named, default = pd.DataFrame(matrix, columns=[*"abc"]), pd.DataFrame(matrix)
    expected = fit_regressor(matrix).predict(matrix)
    for training_data, data in (matrix, default.set_axis([7, 8, 9], axis=1)), (default, named), (named, default):
        np.testing.assert_array_equal(fit_regressor(training_data).predict(data), expected)
    with pytest.raises(InputError, match="X has 4 features"):
        fit_regressor(default).predict(pd.DataFrame(MATRIX))


@pytest.mark.parametrize("label", [0, 3])
def test_target_with_integer_label_is_not_a_feature(label):
    frame = pd.DataFrame(MATRIX)
    model, features = fit_regressor(frame, frame[label]), frame.drop(columns=label)
    assert model.n_features_in_ == 3
    assert model.score(frame, frame[label]) == pytest.approx(model.score(features.to_numpy(), frame[label]))
