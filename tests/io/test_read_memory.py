"""Batches and lazy partitions are bounded by bytes, and a large row group is decoded once."""

import logging
from concurrent.futures import ThreadPoolExecutor

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from distributed import Client, LocalCluster

from dask_ensembles import GradientBoostingRegressor
from dask_ensembles.dataset.dataset import DataInput, open_dataset
from dask_ensembles.dataset.partitions import LAZY_BYTES_PER_ELEMENT, PARTITION_ELEMENTS
from dask_ensembles.errors import DataChangedError
from dask_ensembles.io import parquet
from dask_ensembles.io.arrow_types import decode_array
from dask_ensembles.io.fragments import MAX_BATCH_BYTES
from dask_ensembles.io.parquet import ParquetFragment
from dask_ensembles.progress import Progress
from dask_ensembles.runtime.selection import open_runtime


def plan_reads(data, partition_elements=PARTITION_ELEMENTS):
    progress = Progress(False)
    with open_runtime(progress, 0) as runtime:
        return open_dataset(runtime, data, lambda metadata: metadata.names, progress, partition_elements).partitions


def make_text(row_count, distinct_count):
    return pa.array([f"{row % distinct_count:08}" * 625 for row in range(row_count)])


@pytest.fixture
def small_worker():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.CRITICAL}
    with (
        LocalCluster(n_workers=1, threads_per_worker=1, memory_limit="1GB", **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.mark.parametrize("distinct_count", [2, 100, 8_000])
def test_batches_and_kept_columns_are_bounded_by_bytes(distinct_count, tmp_path):
    table = pa.table({"text": make_text(8_000, distinct_count)})
    pq.write_table(table, tmp_path / "a")
    for data in (tmp_path, table, table.cast(pa.schema({"text": pa.string_view()}))):
        batches = [
            batch for partition in plan_reads(DataInput(data)) for batch in partition.read_batches(None, ["text"])
        ]
        assert sum(batch.n_rows for batch in batches) == len(table)
        assert max(decode_array(batch.columns["text"]).nbytes for batch in batches) < 1.01 * MAX_BATCH_BYTES
    partitions = plan_reads(DataInput(tmp_path, additional_columns=["text"]), 2**18)
    assert max(partition.n_rows for partition in partitions) * 5_000 <= LAZY_BYTES_PER_ELEMENT * 2**18


def test_split_row_group_is_decoded_once_in_any_order(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_MAX_UNCACHED_BYTES", 2**20)
    pq.write_table(pa.table({"row": np.arange(200_000)}), tmp_path / "a")
    partitions = plan_reads(DataInput(tmp_path), 2**15)
    assert len(partitions) > 10
    calls, read_row_groups = [], ParquetFragment._read_row_groups
    monkeypatch.setattr(ParquetFragment, "_read_row_groups", lambda *args: calls.append(args) or read_row_groups(*args))

    def read_rows(partition):
        return np.concatenate([batch.columns["row"] for batch in partition.read_batches(None, ["row"])])

    partitions = np.random.default_rng(0).permutation(partitions)
    with ThreadPoolExecutor(3) as pool:
        for partition, rows in zip(partitions, pool.map(read_rows, partitions), strict=True):
            np.testing.assert_array_equal(rows, partition.first_row + np.arange(partition.n_rows))
    assert len(calls) == 1
    pq.write_table(pa.table({"row": -np.arange(200_000)}), tmp_path / "a")
    with pytest.raises(DataChangedError):
        read_rows(partitions[0])


@pytest.mark.slow
def test_large_row_group_is_predicted_on_1gb_worker(small_worker, tmp_path):
    column = np.resize(np.arange(50, dtype=np.int8), 20_000_000)
    pq.write_table(pa.table({"x": column}), tmp_path / "a", row_group_size=len(column))
    model = GradientBoostingRegressor(2, verbose=False).fit(pd.DataFrame({"x": column[:500]}), column[:500])
    assert small_worker.compute(model.predict(tmp_path).count()).result(timeout=120) == len(column)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::dask_ensembles.DataWarning")
@pytest.mark.parametrize("is_path", [True, False], ids=["path", "dask"])
def test_long_text_is_fitted_and_predicted_on_1gb_worker(is_path, small_worker, tmp_path):
    x = np.random.default_rng(0).normal(size=60_000)
    table = pa.table({"text": make_text(len(x), len(x)), "x": x, "y": x})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=len(x) if is_path else len(x) // 4)
    data = tmp_path if is_path else dd.read_parquet(tmp_path, split_row_groups=True)
    workers = set(small_worker.nthreads())
    model = GradientBoostingRegressor(2, verbose=False).fit(data, "y")
    kept_bytes = model.predict_frame(data, keep=["text"]).text.str.len().sum()
    assert small_worker.compute(kept_bytes).result(timeout=120) == 5_000 * len(x)
    assert set(small_worker.nthreads()) == workers
