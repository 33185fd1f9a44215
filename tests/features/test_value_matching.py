"""New data is matched to a model by the meaning of its labels and values, not by their storage."""

import datetime
import pickle
import uuid
from decimal import Decimal

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from dask_ensembles import (
    BaggingRegressor,
    DataWarning,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    InputError,
)
from dask_ensembles.features import categories
from dask_ensembles.io import memory
from dask_ensembles.io.arrow_types import TEXT
from tests.support import assert_same_model, split_frame, write_shards

pytestmark = pytest.mark.filterwarnings("error::dask_ensembles.DataWarning")
CODES = np.tile(np.arange(3), 20)
TARGETS = np.array([0.0, 10.0, 5.0])[CODES]
DOSES = np.array([0.1, 0.2, 0.3])[CODES]
PARAMETERS = {"n_estimators": 2, "learning_rate": 1, "min_samples_leaf": 1, "random_state": 0, "verbose": False}
DOSE_COLUMNS = [
    *(pa.array(DOSES.astype(dtype)) for dtype in (np.float16, np.float32, np.float64)),
    pa.array([Decimal(str(dose)) for dose in DOSES]),
    pa.array(DOSES.astype(np.float32)).dictionary_encode(),
]
OBJECTS = {
    "date": [datetime.date(2024, 1, day) for day in (1, 9, 20)],
    "time": [datetime.time(hour) for hour in (1, 9, 20)],
    "duration": [datetime.timedelta(days) for days in (1, 9, 20)],
    "decimal": [Decimal(text) for text in ("1.5", "9.25", "20.1")],
    "boolean": [True, None, False],
    "list": [[1.0, 2.0], [2.0, 3.0], [3.0, 0.0]],
}


def fit_regressor(X, y=TARGETS, **parameters):
    return GradientBoostingRegressor(**PARAMETERS, **parameters).fit(X, y)


def fit_categorical(column):
    return fit_regressor(pa.table({"value": column}), categorical_features=["value"])


def get_vocabulary(model):
    return model.ensemble_.aggregator.schema.features[0].categories.to_pylist()


# Numeric categories


@pytest.mark.parametrize("training_column", DOSE_COLUMNS, ids=lambda column: str(column.type))
def test_float_categories_match_at_any_precision(training_column):
    model = fit_categorical(training_column)
    for column in DOSE_COLUMNS:
        np.testing.assert_allclose(model.predict(pa.table({"value": column})), TARGETS, atol=0.1)


def test_nearby_float_is_not_a_known_category():
    model = fit_categorical(np.array([0.5, 300.25, 2.0])[CODES])
    predictions = model.predict({"value": [np.nan, 0.5 + 1e-12, 300.3, 300.25]})
    assert predictions[0] == predictions[1] == predictions[2] != predictions[3]


def test_files_of_different_precision_share_categories(tmp_path):
    frame = pd.DataFrame({"value": DOSES})
    path = write_shards(tmp_path, frame[:30].astype(np.float32), frame[30:])
    assert_same_model(fit_regressor(path, categorical_features=["value"]), fit_categorical(DOSES))


def test_large_ids_match_as_floats_unless_ambiguous():
    ids = 2**60 + 1 + CODES * 1024
    np.testing.assert_allclose(fit_categorical(ids).predict({"value": ids.astype(float)}), TARGETS, atol=0.1)
    with pytest.raises(InputError, match="'value' has type float64, in which several categories"):
        fit_categorical(2**60 + CODES).predict({"value": [2.0**60]})


def test_uuid_matches_its_text():
    ids = [uuid.UUID(int=2**127 + int(code)) for code in CODES]
    columns = pa.array(ids), pa.array(map(str, ids))
    for training_column, column in columns, columns[::-1]:
        np.testing.assert_allclose(fit_categorical(training_column).predict({"value": column}), TARGETS, atol=0.1)


def test_external_member_accepts_binary_categories():
    table = pa.table({"value": [bytes([255, code]) for code in CODES]})
    member = make_pipeline(make_column_transformer((OneHotEncoder(), ["value"])), LinearRegression())
    model = BaggingRegressor(member, n_estimators=1, random_state=0, verbose=False).fit(table, TARGETS)
    np.testing.assert_allclose(model.predict(table), TARGETS, atol=1e-3)


# Temporal values


def test_period_is_its_start_time(tmp_path):
    months = pd.period_range("2024-01", periods=3, freq="M")[CODES]
    frame = pd.DataFrame({"value": months}).where(pd.Series(np.arange(60) != 7), axis=0)
    days = frame.assign(value=frame.value.dt.asfreq("D", "start"))
    expected = fit_regressor(frame.assign(value=frame.value.dt.start_time))
    for data in frame, days, frame.astype(object), write_shards(tmp_path, frame[:30], days[30:]):
        assert_same_model(fit_regressor(data), expected)


def test_model_of_period_ordinals_reads_periods_as_ordinals():
    """Version 0.1.0 stored a period feature as numbers."""
    months = pd.period_range("2024-01", periods=3, freq="M")[CODES]
    np.testing.assert_allclose(fit_regressor({"value": months.asi8}).predict({"value": months}), TARGETS, atol=0.1)


def test_datetime_among_dates_keeps_its_time():
    times = [datetime.date(2024, 1, 1), datetime.datetime(2024, 1, 1, 6), datetime.datetime(2024, 1, 1, 12)]
    column = np.array(times)[CODES]
    assert_same_model(fit_regressor({"value": column}), fit_regressor({"value": pd.to_datetime(column)}))


@pytest.mark.parametrize("dtype", ["M8[M]", "M8[D]", "M8[h]", "m8[D]", "M8[ms]"])
def test_numpy_time_units(dtype):
    matrix = CODES.astype(dtype)[:, None]
    assert_same_model(fit_regressor(matrix), fit_regressor(matrix.astype(f"{dtype[0]}8[us]")))


# Object columns of Dask frames


@pytest.fixture
def object_frame():
    frame = pd.DataFrame(OBJECTS, dtype=object).take(CODES).reset_index(drop=True)
    return frame.assign(text=np.array(["a", "b", "c"])[CODES], y=TARGETS)


@pytest.mark.parametrize("source", ["from_pandas", "from_delayed", "from_map"])
def test_dask_object_columns_are_read_as_in_pandas(object_frame, source):
    shards = split_frame(object_frame, 2)
    data = {
        "from_pandas": lambda: dd.from_pandas(object_frame, npartitions=2),
        "from_delayed": lambda: dd.from_delayed(list(map(dask.delayed, shards))),
        "from_map": lambda: dd.from_map(shards.__getitem__, [0, 1]),
    }[source]()
    expected = fit_regressor(object_frame, "y")
    assert_same_model(fit_regressor(data, "y"), expected)
    np.testing.assert_array_equal(expected.predict(data).compute(), expected.predict(object_frame))
    assert expected.score(data, "y") == pytest.approx(expected.score(object_frame, TARGETS))


def test_dask_steps_that_read_converted_text_are_unchanged(object_frame):
    data = dd.from_pandas(object_frame, npartitions=3).repartition(npartitions=2)
    data = data[data["date"] != "2024-01-09"].assign(day=lambda frame: frame["date"].str[-2:].astype(int))
    frame = object_frame[CODES != 1].assign(day=lambda frame: [date.day for date in frame["date"]])
    expected = fit_regressor(frame, "y")
    assert_same_model(fit_regressor(data, "y"), expected)
    assert_same_model(fit_regressor(data.drop(columns="y"), data["y"]), expected)


def test_dask_object_labels_keep_their_type(object_frame):
    data = dd.from_pandas(object_frame, npartitions=2)
    model = GradientBoostingClassifier(**PARAMETERS).fit(data[["y"]], data["date"])
    assert model.classes_.tolist() == OBJECTS["date"]


@pytest.mark.parametrize("transform", [dd.DataFrame.persist, dd.DataFrame.clear_divisions])
def test_converted_text_is_parsed_for_prediction(object_frame, transform):
    frame = object_frame.drop(columns="list")
    data = transform(dd.from_pandas(frame, npartitions=2))
    for name in frame.columns.drop("y"):
        model = fit_regressor(frame[[name]])
        np.testing.assert_array_equal(model.predict(data).compute(), model.predict(frame))


def test_fit_on_irreversibly_converted_objects_warns(object_frame):
    with pytest.warns(DataWarning, match="as text in 'date', 'time', 'duration', 'decimal', 'list', and"):
        fit_regressor(dd.from_pandas(object_frame, npartitions=2).persist(), "y")


def test_dask_categorical_of_uuids():
    frame = pd.DataFrame({"value": pd.Categorical([uuid.UUID(int=int(code)) for code in CODES]), "y": TARGETS})
    assert_same_model(fit_regressor(dd.from_pandas(frame, npartitions=2), "y"), fit_regressor(frame, "y"))


def test_model_of_converted_text_reads_text(object_frame):
    """Version 0.1.0 fitted the text of a Dask frame's objects."""
    frame = object_frame[["date", "y"]]
    model, data = fit_regressor(frame.astype({"date": str}), "y"), dd.from_pandas(frame, npartitions=2)
    np.testing.assert_allclose(model.predict(data).compute(), TARGETS, atol=0.1)
    assert model.score(data, "y") > 0.99


# Unseen categories


def test_column_of_only_unseen_categories_warns(tmp_path):
    frame = pd.DataFrame({"city": np.array(["oslo", "rome", "lima"])[CODES], "y": TARGETS})
    model, unseen = fit_regressor(frame, "y"), frame.assign(city=frame.city.str.upper())
    path = write_shards(tmp_path, unseen)
    for call in (lambda: model.predict(unseen), lambda: model.predict(path).compute(), lambda: model.evaluate(unseen)):
        with pytest.warns(DataWarning, match="column 'city'") as caught:
            call()
        assert len(caught) == 1
    for data in unseen[:1], pd.concat([unseen, frame[:1]]), frame.assign(city=None):
        model.predict(data)


@pytest.mark.slow
def test_unseen_category_warning_reaches_the_client(client, tmp_path):
    model = fit_regressor({"city": np.array(["oslo", "rome", "lima"])[CODES]})
    with pytest.warns(DataWarning, match="column 'city'"):
        model.predict(write_shards(tmp_path, pa.table({"city": ["OSLO"] * 9}))).compute()


# Input types


def test_dict_of_columns_is_paired_by_position():
    columns = {
        "a": pd.Series(CODES, index=range(60, 0, -1)),
        "b": pd.Series(DOSES),
        "c": pa.array(CODES),
        "d": [1] * 60,
    }
    assert_same_model(fit_regressor(columns), fit_regressor(pd.DataFrame({"a": CODES, "b": DOSES, "c": CODES, "d": 1})))


@pytest.mark.parametrize(
    ("data", "type_name"),
    [
        ({"a": 1}, "dict"),
        ({1}, "set"),
        (iter([]), "list_iterator"),
        (dask.delayed(1), "dask.Delayed"),
        (None, "NoneType"),
    ],
)
def test_unsupported_input_names_its_type(data, type_name):
    with pytest.raises(InputError, match=type_name):
        fit_regressor(data)


def test_stored_index_column_is_not_a_feature():
    frame = pd.DataFrame({"__null_dask_index__": np.arange(60), "value": CODES})
    for data in frame, pa.table(dict(frame)):
        assert fit_regressor(data).feature_names_in_.tolist() == ["value"]


# Long text


def count_categories(column, batch_rows):
    merged = categories.CategoryCounts()
    for start in range(0, len(column), batch_rows):
        counts = categories.CategoryCounts()
        counts.add_batch(batch := column[start : start + batch_rows], np.arange(len(batch)))
        counts.compact_buffers()
        assert len(pickle.dumps(counts)) < 2 * categories.MAX_VOCABULARY_BYTES
        merged.merge_sketch(counts)
    return merged.build_vocabulary(TEXT)[0]


def test_vocabulary_is_bounded_in_bytes_for_any_partitioning(monkeypatch):
    monkeypatch.setattr(categories, "MAX_VOCABULARY_BYTES", 100_000)
    column = pa.array([f"{index % 200:é>2500}" for index in range(400)])
    vocabulary = count_categories(column, 400)
    assert len(vocabulary) == 200
    assert vocabulary.nbytes < 100_000
    assert count_categories(column, 7) == count_categories(column, 150) == vocabulary


@pytest.mark.parametrize("max_bytes", [1_000, 100_000])
def test_long_categories_are_matched(max_bytes, monkeypatch):
    monkeypatch.setattr(categories, "MAX_VOCABULARY_BYTES", max_bytes)
    table = pa.table({"value": [f"{code:x>5000}" for code in CODES]})
    model = fit_regressor(table)
    assert (len(get_vocabulary(model)[0]) == 5000) == (max_bytes > 15_000)
    np.testing.assert_allclose(model.predict(table), TARGETS, atol=0.1)


@pytest.mark.parametrize("storage", ["str", "object", "arrow", "view", "numpy"])
def test_memory_batches_are_bounded_in_bytes(storage, monkeypatch):
    monkeypatch.setattr(memory, "MAX_BATCH_BYTES", 100_000)
    texts = [f"{index:x>5000}" for index in range(200)]
    data = {
        "arrow": pa.table({"value": texts}),
        "view": pa.table({"value": pa.array(texts, pa.string_view())}),
        "numpy": np.array(texts)[:, None],
    }.get(storage)
    fragment = memory.wrap_table(pd.DataFrame({"value": texts}, dtype=storage) if data is None else data)
    batches = list(fragment.read_batches(None, fragment.names, 0, fragment.n_rows))
    assert max(batch.nbytes for batch in batches) <= 100_000
    assert [text for batch in batches for text in batch[0].to_pylist()] == texts
