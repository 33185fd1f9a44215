"""Every Arrow and pandas type has the same meaning in every role."""

import datetime
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from dask_ensembles import (
    GradientBoostingClassifier,
    GradientBoostingRanker,
    GradientBoostingRegressor,
    InputError,
    load,
)
from tests.support import write_shards

CODES = np.arange(3).repeat(8)
LARGE_IDS = [2**60 + index for index in range(3)]
DATES = [datetime.date(2024, 1, day) for day in (1, 2, 3)]
TIMES = [datetime.time(hour) for hour in (1, 2, 3)]
UUIDS = [uuid.UUID(int=2**127 + index) for index in range(3)]
PERIODS = pd.period_range("2024-01", periods=3, freq="M")
INTERVALS = pd.interval_range(0, 3)
TEXT_TYPES = pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.binary_view(), pa.binary(1), pa.json_()
DECIMAL_TYPES = pa.decimal32(5, 1), pa.decimal64(12, 1), pa.decimal128(20, 1), pa.decimal256(50, 1)
# Each entry has the distinct values of a column, in ascending order.
ARROW_VALUES = [
    *(pa.array([1, 2, 3]).cast(dtype) for dtype in ("int8", "uint32", "float16", "float32")),
    *(pa.array([Decimal(number) for number in (1, 2, 3)], dtype) for dtype in DECIMAL_TYPES),
    *(pa.array(["1", "2", "3"]).cast(dtype) for dtype in TEXT_TYPES),
    *(pa.array(DATES, dtype) for dtype in (pa.date32(), pa.date64())),
    *(pa.array(TIMES, dtype) for dtype in (pa.time32("s"), pa.time64("ns"))),
    *(pa.array([1, 2, 3], dtype) for dtype in (pa.duration("s"), pa.timestamp("ms", "Asia/Tokyo"))),
    *(pa.array([1001, 2001, 3001], dtype) for dtype in (pa.duration("ns"), pa.timestamp("ns"))),
    pa.array([(0, 1, 0), (0, 29, 1000), (1, 0, 0)], pa.month_day_nano_interval()),
    pa.array([False, True]),
    pa.array([0, 1], pa.int8()).cast(pa.bool8()),
    pa.array(UUIDS),
    pa.array(PERIODS.array),
    pa.array(INTERVALS.array),
]
LARGE_VALUES = [
    pa.array(LARGE_IDS),
    pa.array([2**63 + index for index in range(3)], pa.uint64()),
    pa.array(map(Decimal, LARGE_IDS), pa.decimal128(38, 0)),
]
PANDAS_VALUES = [
    *(pd.Series([1, 2, 3], dtype=dtype) for dtype in ("Int8", "UInt64", "Float32", "Sparse[int]", "int16[pyarrow]")),
    *(pd.Series(["a", "b", "c"], dtype=dtype) for dtype in ("str", "string[python]", object)),
    *(pd.Series(objects, dtype=object) for objects in (DATES, TIMES, UUIDS, PERIODS, INTERVALS, [False, True])),
    pd.Series([Decimal(1), Decimal(2), Decimal(3)]),
    pd.Series([False, True], dtype="boolean"),
    pd.Series(pd.date_range("2024-01-01", periods=3, tz="Europe/Oslo")),
    pd.Series(pd.to_timedelta([1, 2, 3], "D")),
    pd.Series(PERIODS),
    pd.Series(INTERVALS),
]
PARAMETERS = {"n_estimators": 1, "learning_rate": 1, "min_samples_leaf": 1, "random_state": 0, "verbose": False}


def repeat_values(distinct, codes):
    if isinstance(distinct, pd.Series):
        return distinct.take(codes).reset_index(drop=True)
    return pa.concat_arrays([distinct[code : code + 1] for code in codes])


def build_cases(distinct, is_large=False):
    codes = CODES % len(distinct)
    codes.sort()
    column = repeat_values(distinct, codes)
    if isinstance(distinct, pd.Series):
        name = f"pandas-{distinct.dtype}-{type(distinct[0]).__name__}"
        encodings = {"decoded": column, "category": column.astype("category")}
    else:
        name = f"arrow-{distinct.type}"
        encodings = {"decoded": column, "dictionary": pa.DictionaryArray.from_arrays(codes, distinct)}
        if distinct.type in (pa.int8(), pa.string(), pa.date32()):
            encodings["run_end"] = pc.run_end_encode(column)
    return [pytest.param(encoded, codes, is_large, id=f"{name}-{key}") for key, encoded in encodings.items()]


CASES = [
    *(case for distinct in [*ARROW_VALUES, *PANDAS_VALUES] for case in build_cases(distinct)),
    *(case for distinct in LARGE_VALUES for case in build_cases(distinct, is_large=True)),
]


@pytest.mark.parametrize(("column", "codes", "is_large"), CASES)
def test_type_in_every_role(column, codes, is_large, tmp_path):
    build_table = pd.DataFrame if isinstance(column, pd.Series) else pa.table
    table, targets = build_table({"value": column, "code": codes}), codes.astype(float)

    # Feature and category. Numeric features are compared as float64, which does not separate large ids.
    for categorical_features in [["value"]] if is_large else [None, ["value"]]:
        regressor = GradientBoostingRegressor(
            **PARAMETERS, l2_regularization=0, categorical_features=categorical_features
        )
        regressor.fit(table, targets, features=["value"])
        np.testing.assert_allclose(regressor.predict(table), targets, atol=1e-4)

    # Group.
    ranker = GradientBoostingRanker(**PARAMETERS)
    features = pd.DataFrame({"position": np.arange(len(codes))})
    relevances = np.arange(len(codes)) % 5
    expected = ranker.fit(features, relevances, group=codes).evaluate(features, relevances, group=codes)["ndcg@3"]
    assert ranker.evaluate(features, relevances, group=column)["ndcg@3"] == expected

    # Label, after a round trip through a model file.
    GradientBoostingClassifier(**PARAMETERS).fit(table, "value").save(tmp_path / "model")
    classifier = load(tmp_path / "model")
    assert len(classifier.classes_) == codes.max() + 1
    assert classifier.score(table, column) == classifier.evaluate(table, "value")["accuracy"] == 1

    # Kept column.
    result = classifier.predict_frame(table, keep=["value"])
    assert classifier.score(table, result["value"]) == classifier.score(table, result["prediction"]) == 1


@pytest.mark.parametrize(
    "labels",
    [PERIODS, INTERVALS, UUIDS, DATES, LARGE_IDS, pd.to_datetime([1, 2, 3])],
    ids=lambda labels: str(labels[0]),
)
def test_labels_and_kept_columns_are_returned_unchanged(labels, tmp_path):
    frame = pd.DataFrame({"code": CODES, "label": repeat_values(pd.Series(labels), CODES)})
    path = write_shards(tmp_path / "data", frame)
    GradientBoostingClassifier(**PARAMETERS).fit(path, "label").save(tmp_path / "model")
    result = load(tmp_path / "model").predict_frame(path, keep=["label"]).compute()
    assert result["prediction"].tolist() == result["label"].tolist() == frame["label"].tolist()


def test_bool8_labels_are_booleans():
    labels = pa.array(CODES, pa.int8()).cast(pa.bool8())
    assert GradientBoostingClassifier(**PARAMETERS).fit(CODES[:, None], labels).classes_.tolist() == [False, True]


def test_null_column_is_missing_as_feature_and_rejected_as_label():
    table = pa.table({"empty": pa.nulls(len(CODES)), "code": CODES})
    assert GradientBoostingClassifier(**PARAMETERS).fit(table, CODES).score(table, CODES) == 1
    with pytest.raises(InputError, match="'empty' is null"):
        GradientBoostingClassifier(**PARAMETERS).fit(table, "empty")


def test_score_counts_unknown_labels_as_wrong_and_rejects_other_types():
    X, dates = CODES[:, None], np.array(DATES)[CODES]
    model = GradientBoostingClassifier(**PARAMETERS).fit(X[:16], dates[:16])
    assert model.score(X, dates) == model.score(X, pd.to_datetime(dates)) == pytest.approx(2 / 3)
    assert model.score(X, dates, pa.array(map(Decimal, (CODES < 2).tolist()))) == 1
    with pytest.raises(InputError, match="y holds text, but the model's classes are timestamps"):
        model.score(X, dates.astype(str))


def test_regressor_scores_decimal_targets():
    targets = pa.array([Decimal(int(code)) / 4 for code in CODES])
    model = GradientBoostingRegressor(**PARAMETERS).fit(CODES[:, None], targets)
    assert model.score(CODES[:, None], targets) == model.score(CODES[:, None], CODES / 4)
