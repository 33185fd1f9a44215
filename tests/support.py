"""Data and comparisons that many tests use."""

import itertools
import logging
import time
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from distributed import LocalCluster

from dask_ensembles.model.trees import Trees

PUBLIC_DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"


def get_public_data_path(name):
    if not (PUBLIC_DATA_DIRECTORY / name).exists():
        pytest.skip(f"{name} is public data that this project may not ship")
    return PUBLIC_DATA_DIRECTORY / name


def start_local_cluster(n_workers, threads=1, **options):
    options = {"dashboard_address": "127.0.0.1:0", "silence_logs": logging.CRITICAL, "memory_limit": "2GB", **options}
    return LocalCluster(n_workers=n_workers, threads_per_worker=threads, **options)


def make_mixed_table(n_rows, seed=0):
    """Return a frame of numbers, nulls, text and timestamps, with a text target `y`."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "x": rng.normal(size=n_rows),
            "gappy": np.where(rng.random(n_rows) < 0.2, np.nan, rng.normal(size=n_rows)),
            "count": rng.poisson(3, n_rows),
            "town": pd.array(rng.choice(np.array([*"abcdefgh", None]), n_rows), "str"),
            "when": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 10**7, n_rows), "s"),
        }
    )
    signal = frame.x + frame.gappy.fillna(1) + 2 * frame.town.isin(["b", "e"]) - 0.3 * frame["count"]
    return frame.assign(y=np.where(signal + rng.normal(size=n_rows) > 0, "yes", "no"))


def write_shards(directory, *shards, **options):
    directory.mkdir(parents=True, exist_ok=True)
    for index, shard in enumerate(shards):
        arrow = shard if isinstance(shard, pa.Table) else pa.Table.from_pandas(shard, preserve_index=False)
        pq.write_table(arrow, directory / f"part-{index}.parquet", **options)
    return directory


def split_frame(frame, n_shards):
    return split_at_rows(frame, np.linspace(0, len(frame), n_shards + 1).astype(int)[1:-1])


def split_at_rows(frame, boundaries):
    return [frame[start:stop] for start, stop in itertools.pairwise([0, *boundaries, len(frame)])]


def fit_in_process(model, *arguments, **options):
    """Fit the reference model: in this process and in one partition, even if there is a cluster."""
    with dask.config.set({"ensembles.small-input-cells": 10**12, "ensembles.min-partition-rows": 10**9}):
        model.fit(*arguments, **options)
    assert "in this process" in model.notes_[0]
    return model


def assert_same_model(first, second):
    """Assert that the schemas, baselines and trees are bit-identical."""
    actual, expected = first.ensemble_, second.ensemble_
    for a, b in zip(actual.aggregator.schema.features, expected.aggregator.schema.features, strict=True):
        np.testing.assert_array_equal(a.edges, b.edges, a.name)
        assert a.categories == b.categories, a.name
    np.testing.assert_array_equal(actual.aggregator.classes, expected.aggregator.classes)
    np.testing.assert_array_equal(actual.aggregator.baseline, expected.aggregator.baseline)
    for name, a, b in zip(
        Trees._fields, *(Trees.concatenate_trees(ensemble.chunks) for ensemble in (actual, expected)), strict=True
    ):
        np.testing.assert_array_equal(a, b, name)


def get_trees(model):
    return [chunk.slice_trees(i, i + 1) for chunk in model.ensemble_.chunks for i in range(chunk.n_trees)]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"the condition was not met in {seconds} s"
        time.sleep(0.02)
