"""Input layouts: files written by Spark, pandas, Polars, DuckDB and Dask, and separately passed columns."""

import datetime
import decimal
import logging
import shutil

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dask_ensembles import DataWarning, GradientBoostingClassifier, InputError, load
from dask_ensembles.io.parquet import ParquetFragment
from tests.support import assert_same_model, fit_in_process, split_at_rows, split_frame, write_shards


def fit_classifier(*arguments, **options):
    return GradientBoostingClassifier(3, subsample=0.8, random_state=0).fit(*arguments, **options)


def test_files_directories_globs_and_lists_are_read_in_natural_order(table, tmp_path):
    directory, expected = (
        write_shards(tmp_path / "mes données [v2]", *split_frame(table, 12)),
        fit_classifier(table, "y"),
    )
    shutil.copytree(directory, tmp_path / "plain")
    table.to_parquet(tmp_path / "one", row_group_size=150)
    files = [directory / f"part-{index}.parquet" for index in range(12)]
    for data in (
        directory,
        f"{directory}/",
        files,
        tmp_path / "plain" / "part-*",
        tmp_path / "one",
        f"file://{directory}",
    ):
        assert_same_model(fit_classifier(data, "y"), expected)


def test_metadata_and_empty_files_are_skipped_and_extensions_ignored(table, tmp_path):
    write_shards(tmp_path, table[:900], table[:0], table[900:])
    (tmp_path / "part-0.parquet").rename(tmp_path / "part-0.PARQUET")
    (tmp_path / "part-2.parquet").rename(tmp_path / "part-2")
    (tmp_path / "_temporary").mkdir()
    for name in ("_SUCCESS", "_metadata", ".part-0.crc", "part-2.crc", ".DS_Store", "_temporary/part-9.parquet"):
        (tmp_path / name).write_bytes(b"not data")
    (tmp_path / "part-3.parquet").touch()
    with pytest.warns(DataWarning, match=r"empty files.*part-3"):
        assert_same_model(fit_classifier(tmp_path, "y"), fit_classifier(table, "y"))


@pytest.mark.slow
def test_five_thousand_tiny_files(tmp_path):
    frame = pa.table({"x": np.arange(10_000) % 17, "y": np.arange(10_000) % 17 > 5})
    assert_same_model(
        fit_classifier(write_shards(tmp_path, *split_frame(frame, 5_000)), "y"), fit_classifier(frame, "y")
    )


def test_files_of_each_writer_give_the_same_model(table, tmp_path):
    polars.from_pandas(table).write_parquet(tmp_path / "polars")
    duckdb.from_arrow(pa.table(table)).write_parquet(str(tmp_path / "duckdb"))
    dd.from_pandas(table, npartitions=3).to_parquet(tmp_path / "dask", write_metadata_file=True)
    table.set_index(pd.Index(np.arange(len(table)) * 3 % 1009, name="id")).to_parquet(tmp_path / "pandas")
    pq.write_table(pa.table(table), tmp_path / "spark", flavor="spark", store_schema=False)
    for path in tmp_path.iterdir():
        model = fit_classifier(path, "y")
        assert model.feature_names_in_.tolist() == ["x", "gappy", "count", "town", "when"]
        assert_same_model(model, fit_classifier(table, "y"))


def test_hive_keys_are_typed_features_or_the_target(table, tmp_path):
    days = [datetime.date(2020, 1, day) for day in (9, 10, 11)]
    frame = table.assign(
        day=np.resize(days, len(table)), town=table.town.replace({"a": "a/b é"}), count=table["count"] % 2 * 8 + 2
    )
    keys = ["y", "count", "day", "town"]
    pq.write_to_dataset(pa.table(frame), tmp_path, partition_cols=keys)
    model = GradientBoostingClassifier(10).fit(tmp_path, "y")
    logical_types = {feature.name: feature.logical_type for feature in model.ensemble_.aggregator.schema.features}
    assert [logical_types[key] for key in keys[1:]] == ["numbers", "timestamps", "text"]
    in_memory = GradientBoostingClassifier(10).fit(frame, "y", features=model.feature_names_in_)
    assert_same_model(model, in_memory)
    assert model.evaluate(tmp_path / "y=no").n_rows == (frame.y == "no").sum()


def test_selection_of_columns_and_rows(table, tmp_path):
    frame = table.assign(w=table.x.abs(), nested=[[{"a": 1}]] * len(table))
    path, filtered = (
        write_shards(tmp_path, *split_frame(frame, 4)),
        frame[(frame["count"] > 1) & frame.town.isin(["a", "b"])],
    )
    expected = fit_classifier(filtered[["x", "gappy", "when"]], filtered.y, filtered.w)
    filters = [("count", ">", 1), ("town", "in", ["a", "b"])]
    for data in (path, frame, dd.from_pandas(frame.drop(columns="nested").assign(nested=0), npartitions=3)):
        assert_same_model(fit_classifier(data, "y", "w", drop=["nested", "count", "town"], filters=filters), expected)
        assert_same_model(fit_classifier(data, "y", "w", features=["x", "gappy", "when"], filters=filters), expected)
    disjunction_model = fit_classifier(path, "y", features=["x"], filters=[[("x", "<", -1)], [("gappy", "is", None)]])
    assert_same_model(
        disjunction_model, fit_classifier(frame[(frame.x < -1) | frame.gappy.isna()], "y", features=["x"])
    )
    with pytest.raises(InputError, match="cannot also be a feature"):
        fit_classifier(path, "y", features=["x", "y"])
    with pytest.raises(InputError, match=r"no rows .* that pass the filters"):
        fit_classifier(path, "y", filters=[("x", ">", 99)])


def test_filters_and_columns_are_pushed_down(table, tmp_path, monkeypatch):
    table.assign(n=range(len(table))).to_parquet(tmp_path / "data", row_group_size=100)
    reads, read = [], ParquetFragment.read_batches
    monkeypatch.setattr(
        ParquetFragment, "read_batches", lambda self, *args: reads.append((self.n_rows, args[1])) or read(self, *args)
    )
    fit_classifier(tmp_path / "data", "y", features=["x"], filters=[("n", "<", 250)])
    assert {n_rows for n_rows, _ in reads} == {300}
    assert {name for _, columns in reads for name in columns} & set(table) == {"x", "y"}


def test_a_column_absent_from_some_files_is_missing_there(table, tmp_path):
    write_shards(tmp_path, table[:700], table[700:].drop(columns=["gappy", "town"]))
    with pytest.warns(DataWarning, match=r"Absent from some files.*'gappy', 'town'.*part-1"):
        model = fit_classifier(tmp_path, "y")
    table.loc[700:, ["gappy", "town"]] = None
    assert_same_model(model, fit_classifier(table, "y"))


def test_uneven_partitions_and_more_workers_than_rows(make_classifier, table, client, tmp_path):
    chunks, expected = split_at_rows(table[:101], [0, 100, 100]), fit_in_process(make_classifier(), table[:101], "y")
    assert_same_model(make_classifier().fit(write_shards(tmp_path / "some", *chunks), "y"), expected)
    assert_same_model(make_classifier().fit(dd.from_map(lambda chunk: chunk, chunks, meta=table[:0]), "y"), expected)
    for empty in (write_shards(tmp_path / "none", table[:0]), table[:0], dd.from_pandas(table, 2).query("x > 99")):
        with pytest.raises(InputError, match="no rows"):
            make_classifier().fit(empty, "y")


def test_x_and_y_from_one_lazy_frame(make_classifier, table, client, tmp_path):
    lazy = dd.read_parquet(write_shards(tmp_path, *split_frame(table, 8)))
    assert_same_model(
        make_classifier().fit(lazy.drop(columns="y"), lazy.y), fit_in_process(make_classifier(), table, "y")
    )


def test_differently_partitioned_x_and_y_are_aligned_or_rejected(table):
    X, y = table[:100].drop(columns="y"), table.y[:100]
    lazy_x, lazy_y = (dd.from_map(lambda chunk: chunk, split_at_rows(data, [row])) for data, row in ((X, 60), (y, 40)))
    assert_same_model(fit_classifier(lazy_x, lazy_y), fit_classifier(X, y))
    with pytest.raises(InputError, match="index of y differs from that of partition 0"):
        fit_classifier(lazy_x, dd.from_map(lambda chunk: chunk, split_at_rows(y[::-1], [60])))
    with pytest.raises(InputError, match="100 rows, but y has 99"):
        fit_classifier(lazy_x, y[1:])


def test_a_lazy_graph_is_evaluated_once(table, client, tmp_path):
    def record_call(chunk):
        (tmp_path / f"{chunk.index[0]}").touch(exist_ok=False)
        return chunk

    lazy = dd.from_map(record_call, split_frame(table, 3), meta=table[:0])
    assert_same_model(fit_classifier(lazy.drop(columns="y"), lazy.y), fit_classifier(table, "y"))


def test_errors_name_the_file_or_column(table, tmp_path):
    path = write_shards(tmp_path / "data", *split_frame(table, 3))
    for options in ({"y": "Y"}, {"drop": ["twon"]}, {"features": ["twon"]}, {"filters": [("twon", "==", "a")]}):
        with pytest.raises(InputError, match=r"did you mean '(y|town)'"):
            fit_classifier(path, **{"y": "y"} | options)
    with pytest.raises(FileNotFoundError, match=r"no such file or directory.*elsewhere"):
        fit_classifier(tmp_path / "elsewhere", "y")
    corrupt_path = path / "part-1.parquet"
    original = corrupt_path.read_bytes()
    for content in (original[:-100], original[:20] + bytes(3000) + original[3020:], b"hello"):
        corrupt_path.write_bytes(content)
        with pytest.raises(InputError, match=r"part-1\.parquet cannot be read as Parquet"):
            fit_classifier(path, "y")


def test_code_in_csv_error_converts_the_file(table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table.to_csv("it's.csv", index=False)
    with pytest.raises(InputError, match="is not Parquet") as caught:
        fit_classifier("it's.csv", "y")
    exec(str(caught.value).partition("first: ")[2])
    assert fit_classifier("converted", "y", drop="when").evaluate(table).n_rows == len(table)


@pytest.mark.slow
def test_s3_credentials_are_not_written_to_files_or_logs(table, client, caplog):
    import fsspec
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        options = {
            "key": "k",
            "secret": "hush-hush",
            "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        }
        s3 = fsspec.filesystem("s3", **options)
        s3.mkdir("bucket")
        dd.from_pandas(table, npartitions=3).to_parquet("s3://bucket/my data", storage_options=options)
        with caplog.at_level(logging.INFO):
            model = GradientBoostingClassifier(3, subsample=0.8, random_state=0, checkpoint="s3://bucket/progress")
            model.fit("s3://bucket/my data", "y", storage_options=options).save(
                "s3://bucket/m", storage_options=options
            )
        assert_same_model(load("s3://bucket/m", storage_options=options), fit_classifier(table, "y"))
        predicted = model.predict("s3://bucket/my data/*.parquet", storage_options=options).compute()
        np.testing.assert_array_equal(predicted, model.predict(table))
        assert s3.ls("bucket", refresh=True) == ["bucket/m", "bucket/my data"]
        assert "hush-hush" not in caplog.text + str(s3.cat("bucket/m")) + str(client.get_worker_logs())
    finally:
        server.stop()


@pytest.mark.parametrize(
    "codes", [["00501", "10001"], ["1.1", "1.10"], ["0x1F", "20"], ["A1", "10"], ["1" * 23, "1" * 22 + "2"]]
)
def test_hive_keys_that_are_codes_stay_text(codes, tmp_path):
    frame = pd.DataFrame({"x": 0, "code": np.repeat(codes, 40), "y": np.repeat([0, 1], 40)})
    frame.to_parquet(tmp_path, partition_cols=["code"], index=False)
    model = fit_classifier(tmp_path, "y")
    assert model.score(frame, "y") == model.score(tmp_path / f"code={codes[1]}", "y") == 1
    assert set(model.predict(tmp_path / f"code={codes[1]}", keep="code").compute().code) == {codes[1]}
    assert fit_classifier(tmp_path, "code").classes_.tolist() == sorted(codes)


def test_overlapping_paths_are_rejected(table, tmp_path):
    with pytest.raises(InputError, match="would be read more than once"):
        fit_classifier([write_shards(tmp_path, table), tmp_path / "part-0.parquet"], "y")


@pytest.mark.parametrize(
    ("column", "operator", "value"),
    [
        (pa.array([1, 2, 3]).cast(pa.decimal128(22, 2)), "<", decimal.Decimal("2.50")),
        (pa.array([1, 2, 3e7], pa.float32()), "<", 20_000_000),
        (pa.array([2**63 + 1, 2**64 - 1, 3], pa.uint64()), ">", 5),
        (pa.array([2**60 + 1, 2**60 + 3, 3]), ">", 1e18),
        (pa.array([1, 2, None], pa.timestamp("ns")), "<", "9999-12-31"),
        (pa.array(pd.Categorical(["mid", "hi", "lo"], ["lo", "mid", "hi"], ordered=True)), ">=", "mid"),
        (pa.array(pd.Categorical(["lo", "mid", "hi"], ["lo", "mid", "hi"], ordered=True)), "<", "hi"),
    ],
    ids=lambda value: str(getattr(value, "type", value)),
)
def test_filters_compare_in_the_column_type(column, operator, value, tmp_path):
    rows = pa.table({"c": column, "x": [0, 1, 2], "y": [0, 1, 2]})
    for data in (rows, write_shards(tmp_path, rows, row_group_size=1)):
        assert fit_classifier(data, "y", features=["x"], filters=[("c", operator, value)]).classes_.tolist() == [0, 1]


def test_separately_passed_target_is_not_a_feature(table):
    for frame in (table, dd.from_pandas(table, 2)):
        assert_same_model(fit_classifier(frame, frame.y), fit_classifier(table, "y"))
        assert "x" in fit_classifier(frame, frame.x > 0).feature_names_in_


def test_dropped_array_columns_are_optional_at_prediction():
    X = np.random.default_rng(0).normal(size=(200, 3))
    model, expected = (
        fit_classifier(X, X[:, 2] > 0, drop=["x1"]),
        fit_classifier(X[:, ::2], X[:, 2] > 0).predict_proba(X[:, ::2]),
    )
    for data in (X, X[:, ::2], pd.DataFrame(X)):
        np.testing.assert_array_equal(model.predict_proba(data), expected)
