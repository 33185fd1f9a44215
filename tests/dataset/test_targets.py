"""Class labels, validation of targets and weights, and task inference."""

import datetime

import numpy as np
import pandas as pd
import pytest

from dask_ensembles import GradientBoostingRegressor, InputError, load
from dask_ensembles.cli.task_inference import infer_task
from dask_ensembles.dataset.dataset import DataInput
from dask_ensembles.progress import Progress
from tests.support import split_at_rows, write_shards

LABELS = [
    ["b", "é <a>"],
    [False, True],
    np.array([-3, 70], np.int8),
    [2**62, 2**62 + 1],
    [1.0, 5.0],
    pd.Categorical(["low", "high"], ["unused", "low", "high"]),
    pd.array([4, 5], "Int64"),
    [datetime.date(2020, 1, 2), datetime.date(1990, 1, 1)],
]


@pytest.mark.parametrize("labels", LABELS, ids=str)
def test_predicted_labels_keep_their_types(make_classifier, labels, tmp_path):
    frame = pd.DataFrame({"x": [0, 1], "y": labels}).iloc[[0, 1] * 30]
    path = write_shards(tmp_path / "data", frame)
    make_classifier().fit(path, "y").save(tmp_path / "m")
    model = load(tmp_path / "m")
    for predicted in (
        model.predict(frame),
        model.predict(path).compute(),
        make_classifier().fit(frame[["x"]], frame.y).predict(frame),
    ):
        assert [(type(label), label) for label in predicted.tolist()] == [
            (type(label), label) for label in frame.y.tolist()
        ]


def test_single_class_partitions_and_single_row_class(make_classifier, client, tmp_path):
    frame = pd.DataFrame({"x": np.repeat([0, 1, 2], [200, 200, 1]), "y": np.repeat(["c", "a", "b"], [200, 200, 1])})
    model = make_classifier().fit(write_shards(tmp_path, *split_at_rows(frame, [200, 400])), "y")
    assert model.classes_.tolist() == ["a", "b", "c"]
    assert model.predict_proba(frame).shape == (401, 3)
    np.testing.assert_array_equal(model.predict(frame[:400]), frame.y[:400])


@pytest.mark.parametrize(
    ("column", "value", "problem"),
    [("y", np.nan, "null or NaN"), ("y", np.inf, "infinite"), ("w", -1, "negative"), ("w", np.nan, "null or NaN")],
)
def test_invalid_target_or_weight_error_names_column_and_file(column, value, problem, tmp_path):
    valid = pd.DataFrame({"x": [1, 2], "y": [0.0, 1.0], "w": 1.0})
    write_shards(tmp_path, valid, valid.assign(**{column: [1.0, value]}), valid)
    with pytest.raises(InputError, match=rf"'{column}' is {problem}.* in \S*part-1"):
        GradientBoostingRegressor().fit(tmp_path, "y", "w")


def test_classifier_rejects_invalid_targets(make_classifier, table, tmp_path):
    with pytest.raises(InputError, match="'x' is continuous"):
        make_classifier().fit(table, "x")
    with pytest.raises(InputError, match="only one class, 'no'"):
        make_classifier().fit(table[table.y == "no"], "y")
    with pytest.raises(InputError, match="more than 2,000 classes"):
        make_classifier().fit(np.zeros((2_001, 1)), np.arange(2_001))
    with pytest.raises(InputError, match=r"label 'maybe' in \S*part-1"):
        make_classifier().fit(table, "y").evaluate(write_shards(tmp_path, table, table.assign(y="maybe")))


@pytest.mark.parametrize(
    ("values", "task"),
    [
        (["a", "b"], "classification"),
        ([True, False], "classification"),
        ([0.0, 1.0], "classification"),
        (pd.Categorical(range(50)), "classification"),
        ([0.5, 1.0], "regression"),
        (range(50), "regression"),
    ],
)
def test_task_is_inferred_from_the_target(values, task, tmp_path):
    frame = pd.DataFrame({"x": 0, "y": values})
    assert infer_task(DataInput(write_shards(tmp_path, frame[:1], frame[1:]), "y"), Progress())[0] == task
