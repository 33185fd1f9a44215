"""The vocabularies of categorical features."""

import numpy as np
import pandas as pd
import pytest

from dask_ensembles import DataWarning, GradientBoostingClassifier, RandomForestClassifier
from tests.support import assert_same_model, fit_in_process, make_mixed_table, split_frame, write_shards


def test_categories_are_matched_by_value_not_by_code(make_classifier, tmp_path):
    shards = [pd.DataFrame({"c": pd.Categorical(["a", other] * 50), "y": [False, other == "b"] * 50}) for other in "cb"]
    model = make_classifier(n_estimators=30).fit(write_shards(tmp_path, *shards), "y")
    assert_same_model(model, make_classifier(n_estimators=30).fit(pd.concat(shards).astype({"c": str}), "y"))
    new_data = pd.DataFrame({"c": pd.Categorical([*"abc"], categories=[*"zcba"])})
    assert model.predict(new_data).tolist() == [False, True, False]


def test_integers_can_be_declared_categorical(tmp_path):
    frame = pd.DataFrame({"other": 0, "zip": np.tile(np.arange(8) + 2**60, 50)})
    y = frame.zip % 2 == 0
    for declared in (["zip"], "zip", [1], [False, True]):
        assert (
            GradientBoostingClassifier(1, max_depth=1, categorical_features=declared).fit(frame, y).score(frame, y) == 1
        )
    small = frame.assign(zip=frame.zip % 8)
    model = GradientBoostingClassifier(1, max_depth=1).fit(
        write_shards(tmp_path, small.astype({"zip": "category"}), small), [*y, *y]
    )
    assert model.score(small.astype(float), y) == 1


def test_unseen_category_is_treated_as_missing(make_classifier, table):
    model = make_classifier().fit(table, "y")
    np.testing.assert_array_equal(*(model.predict_proba(table.assign(town=town)) for town in ("nowhere", None)))


def test_an_ordered_categorical_keeps_its_order(tmp_path):
    size = pd.Categorical(["small", "medium", "large"] * 40, ["small", "medium", "large"], ordered=True)
    frame = pd.DataFrame({"size": size, "y": size == "medium"})
    for data in (frame, write_shards(tmp_path, frame[:2], frame[2:])):
        stump = RandomForestClassifier(1, max_depth=1, bootstrap=False).fit(data, "y")
        assert stump.ensemble_.aggregator.schema.features[0].categories.to_pylist() == [b"small", b"medium", b"large"]
        assert stump.score(frame, "y") < 0.7


def test_id_column_is_ignored(make_classifier, table):
    with pytest.warns(DataWarning, match="'id' looks like an id"):
        model = make_classifier().fit(table.assign(id=[f"row {i}" for i in range(len(table))]), "y")
    assert model.feature_importances_[-1] == 0


@pytest.mark.slow
def test_high_cardinality_keeps_frequent_categories(tmp_path):
    frame, rng = make_mixed_table(300_000), np.random.default_rng(1)
    is_frequent = rng.random(len(frame)) < 0.2
    frame["user"] = np.where(is_frequent, "regular " + frame.y, rng.integers(0, 2**60, len(frame)).astype(str))
    with pytest.warns(DataWarning, match="'user' has more than 16,383 categories: kept the 2 most frequent"):
        model = GradientBoostingClassifier(20).fit(write_shards(tmp_path, *split_frame(frame, 3)), "y")
        assert_same_model(model, fit_in_process(GradientBoostingClassifier(20), frame, "y"))
    assert model.score(frame[is_frequent], "y") > 0.99


def test_more_than_256_categories():
    frame = pd.DataFrame({"c": np.tile(np.arange(1_000), 30)})
    y = np.random.default_rng(0).random(1_000)[frame.c] < 0.5
    assert GradientBoostingClassifier(2, learning_rate=1).fit(frame.astype(str), y).score(frame.astype(str), y) == 1
    assert RandomForestClassifier(5).fit(frame.astype(str), y).score(frame.astype(str), y) == 1
