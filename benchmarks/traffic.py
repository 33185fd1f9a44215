"""Bytes of responses into the scheduler for each boosted tree of depth 6, on 28 features, as workers are added."""

import pickle
from pathlib import Path
from unittest import mock

import dask

from benchmarks import datasets
from benchmarks.harness import MB, start_cluster
from dask_ensembles import GradientBoostingClassifier
from dask_ensembles.runtime.cluster import scheduler_plugin

N_TREES = 10


def measure_run(path: Path, n_workers: int) -> None:
    sizes, sum_terms = [], scheduler_plugin.sum_terms

    def count_and_sum(responses):
        sizes.extend(len(pickle.dumps(response, protocol=5)) for response in responses)
        return sum_terms(responses)

    with (
        start_cluster(n_workers, processes=False, memory_limit=0),
        mock.patch.object(scheduler_plugin, "sum_terms", count_and_sum),
    ):
        GradientBoostingClassifier(N_TREES, verbose=False).fit(path, "y")
    print(f"{n_workers:3} workers: {sum(sizes) / N_TREES / MB:5.1f} MB in {len(sizes) / N_TREES:.0f} messages")


def run_benchmark(root: Path, repeats: int) -> None:
    with dask.config.set({"ensembles.min-partition-rows": 1_000}):
        for n_workers in (2, 8, 32):
            measure_run(datasets.write_shards(root / "many", datasets.make_dense_frame, 64, 5_000), n_workers)
