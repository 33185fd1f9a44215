"""Filters across types, Hive key types, intervals and index columns."""

import datetime
import operator
from decimal import Decimal

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dask_ensembles import GradientBoostingClassifier, GradientBoostingRegressor, InputError
from dask_ensembles.dataset.dataset import DataInput, open_dataset
from dask_ensembles.io.arrow_types import decode_array
from dask_ensembles.progress import Progress
from dask_ensembles.runtime.selection import open_runtime

OPERATORS = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}
DAYS = [datetime.date(2024, 1, day) for day in (1, 2, 3)]
TIMESTAMPS = pa.array(pd.to_datetime(DAYS))


def read_column(data, name, filters=None):
    progress = Progress(False)
    with open_runtime(progress, 0) as runtime:
        dataset = open_dataset(runtime, DataInput(data, filters=filters), lambda metadata: [name], progress)
    batches = [batch for partition in dataset.partitions for batch in partition.read_batches(None, [name])]
    return [value for batch in batches for value in decode_array(batch.columns[name]).to_pylist()]


# `position` locates the value among the three rows: 1 equals the middle row, and 1.5 is between it and the last.
@pytest.mark.parametrize(
    ("column", "value", "position"),
    [
        (pa.array(DAYS), datetime.datetime(2024, 1, 2, 12), 1.5),
        (pa.array(DAYS), "2024-01-02T01:00+01:00", 1),
        (pa.array(DAYS, pa.date64()), np.datetime64("2024-01-02T00:00:00.000000001"), 1.5),
        (TIMESTAMPS.cast("timestamp[s]"), "2024-01-02 00:00:00.0005", 1.5),
        (TIMESTAMPS.cast("timestamp[ns]"), "2024-01-02 00:00:00.000000001", 1.5),
        (TIMESTAMPS.cast("timestamp[ns]"), datetime.date(9999, 1, 1), 3),
        (TIMESTAMPS.cast(pa.timestamp("ms", "Asia/Tokyo")), "2024-01-02 09:00", 1),
        (pa.array(pd.period_range("2024-01", periods=3, freq="M")), "2024-02-10", 1.5),
        (pa.array([0, 1, 2], pa.duration("s")), pd.Timedelta("1s 1ns"), 1.5),
        (pa.array([0, 1000, 2000], pa.time32("ms")), datetime.time(0, 0, 1, 1), 1.5),
        (pa.array([0, 1, 2], pa.int8()), 1.5, 1.5),
        (pa.array([0, 1, 2], pa.int8()), 2**70, 3),
        (pa.array([0, 1, 2], pa.uint64()), -np.inf, -1),
        (pa.array([2**60 - 1, 2**60, 2**60 + 1]), float(2**60), 1),
        (pa.array([2**60, 2**60 + 1, 2**60 + 2]), Decimal(2**60 + 1), 1),
        (pa.array([Decimal(10**20 + index) for index in range(3)]), str(10**20 + 1), 1),
        (pa.array([Decimal("0.0"), Decimal("0.1"), Decimal("0.2")]), 0.1, 1),
        (pa.array(np.array([0, 0.1, 0.2], np.float16)), 0.1, 1),
        (pa.array([0, 0.1, 0.2], pa.float32()), 0.1, 1),
        (pa.array([-1.0, -0.0, 1.0]), 0, 1),
        (pa.array(["a", "b", "c"]).dictionary_encode(), "b", 1),
    ],
    ids=lambda value: str(getattr(value, "type", value)),
)
def test_filter_is_exact_across_types(column, value, position, tmp_path):
    table = pa.table({"c": column, "row": [0, 1, 2]})
    pq.write_table(table, tmp_path / "data", row_group_size=1)
    cases = [(name, value, compare) for name, compare in OPERATORS.items()]
    for name, operand, compare in [*cases, ("in", [value], operator.eq), ("not in", [value], operator.ne)]:
        expected = [row for row in range(3) if compare(row, position)]
        for data in (table, tmp_path / "data"):
            assert read_column(data, "row", [("c", name, operand)]) == expected, name


@pytest.mark.parametrize(("column", "value"), [(pa.array(["1", "2"]), 5), (TIMESTAMPS, np.int64(5))])
def test_filter_of_incompatible_type_raises_instead_of_pruning(column, value, tmp_path):
    pq.write_table(pa.table({"c": column}), tmp_path / "data")
    with pytest.raises(InputError, match="the filter on 'c' compares"):
        read_column(tmp_path / "data", "c", [("c", "==", value)])


def test_date_key_is_pruned_by_timestamp(tmp_path):
    pq.write_to_dataset(pa.table({"day": DAYS, "row": [0, 1, 2]}), tmp_path, ["day"])
    assert read_column(tmp_path, "row", [("day", "<", "2024-01-02 12:00")]) == [0, 1]


@pytest.mark.parametrize(
    "keys",
    [
        pd.Series(["01", "02"]),
        pd.Series(["NULL", "1"]),
        pd.Series(["2024-01-01", "2024-01-02"]),
        pd.Series(["01", "02"], dtype="category"),
        pd.Series([1, 2], dtype="category"),
        pd.Series([0.1, 0.2], dtype="float32"),
        pd.Series([False, True]),
        pd.Series([Decimal("0.10"), Decimal("0.25")], dtype=pd.ArrowDtype(pa.decimal128(3, 2))),
        pd.Series([datetime.time(1, 2), datetime.time(3, 4)], dtype="time64[us][pyarrow]"),
        pd.Series(pd.to_timedelta(["1D", "2D"])),
        pd.Series(pd.to_datetime([1, 2])),
        pd.Series(pd.to_datetime(DAYS[:2]).tz_localize("Europe/Oslo")),
    ],
    ids=lambda keys: f"{keys.dtype}-{keys[0]}",
)
def test_hive_key_has_its_pandas_type(keys, tmp_path):
    frame = pd.DataFrame({"key": keys, "x": 0})
    frame.to_parquet(tmp_path / "pandas", partition_cols=["key"])
    dd.from_pandas(frame, npartitions=1).to_parquet(tmp_path / "dask", partition_on=["key"], write_metadata_file=True)
    for writer in ("pandas", "dask"):
        assert set(read_column(tmp_path / writer, "key")) == set(keys), writer


@pytest.mark.parametrize(
    ("keys", "expected"),
    [(["01", "02"], [1, 2]), (["1", "NULL"], [1, None]), (["NULL", "a"], ["NULL", "a"]), (["NULL"], ["NULL"])],
)
def test_hive_key_is_inferred_unless_in_common_metadata(keys, expected, tmp_path):
    table = pa.table({"key": keys, "x": range(len(keys))})
    pq.write_to_dataset(table, tmp_path, ["key"])
    assert read_column(tmp_path, "key") == expected
    pq.write_metadata(table.schema, tmp_path / "_common_metadata")
    assert read_column(tmp_path, "key") == keys
    assert read_column(tmp_path / f"key={keys[0]}", "key") == keys[:1]


def test_hive_key_is_read_as_the_type_of_the_model(tmp_path):
    frame = pd.DataFrame({"month": np.repeat(["01", "02"], 20), "y": np.repeat([0, 1], 20)})
    frame.to_parquet(tmp_path / "typed", partition_cols=["month"], index=False)
    pq.write_to_dataset(pa.table(frame).replace_schema_metadata(), tmp_path / "untyped", ["month"])
    for training in (frame, frame.astype({"month": int})):
        model = GradientBoostingClassifier(3, min_samples_leaf=1, verbose=False).fit(training, "y")
        for name in ("typed", "untyped"):
            assert model.predict(tmp_path / name, filters=[("month", "==", "02")]).compute().tolist() == [1] * 20
    assert model.fit(tmp_path / "typed", "month").classes_.tolist() == ["01", "02"]


def test_interval_is_a_duration(tmp_path):
    rows = "VALUES (INTERVAL '1 month 2 days 3 seconds'), (NULL), (INTERVAL '1 hour')"
    duckdb.sql(f"SELECT delay, {{'inner': delay}} AS nested FROM ({rows}) t(delay)").write_parquet(str(tmp_path / "a"))
    expected = [datetime.timedelta(32, 3), None, datetime.timedelta(hours=1)]
    assert read_column(tmp_path, "delay") == expected
    assert read_column(tmp_path, "nested") == [{"inner": value} for value in expected]
    assert read_column(tmp_path, "delay", [("delay", ">", "1 day")]) == expected[:1]


@pytest.mark.parametrize("name", ["__null_dask_index__", "__index_level_0__"])
def test_index_column_without_pandas_metadata_is_not_a_feature(name, tmp_path):
    pq.write_table(pa.table({name: [5, 7], "x": [0, 1], "y": [0, 1]}), tmp_path / "a")
    assert GradientBoostingRegressor(1, verbose=False).fit(tmp_path, "y").feature_names_in_.tolist() == ["x"]
