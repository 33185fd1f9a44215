"""The memory budget determines which arrays are spilled, and never changes a model."""

import resource
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import pytest
from sklearn.base import clone

from dask_ensembles import GradientBoostingRegressor, RandomForestClassifier, RandomForestRegressor
from dask_ensembles.dataset import dataset
from dask_ensembles.forest import trainer
from dask_ensembles.forest.grower.out_of_core import OutOfCoreGrower
from dask_ensembles.runtime import local, spill
from tests.runtime.faults import is_cluster_clean, open_dedicated_client
from tests.support import assert_same_model, fit_in_process, make_mixed_table, wait_until


def record_results(monkeypatch, owner, function):
    """Patch `function` on `owner`, and return a list that receives the result of each call."""
    results = []
    monkeypatch.setattr(owner, function.__name__, lambda *args: results.append(result := function(*args)) or result)
    return results


@pytest.mark.parametrize("budget", ["0", "60kB"])
def test_spilling_blocks_and_row_state_preserves_model(make_classifier, table, budget, tmp_path, monkeypatch):
    def fit_model():
        extra = (
            {"oob_score": True, "n_estimators": 25}
            if hasattr(make_classifier(), "bootstrap")
            else {"early_stopping": True}
        )
        return make_classifier(class_weight="balanced", **extra).fit(dd.from_pandas(table, npartitions=5), "y", "count")

    expected = fit_model()
    spills = record_results(monkeypatch, spill._ScratchFile, spill._ScratchFile.append_array)
    with dask.config.set({"ensembles.memory-budget": budget, "ensembles.scratch-directory": tmp_path}):
        model = fit_model()
    assert_same_model(model, expected)
    assert getattr(model, "oob_score_", 0) == getattr(expected, "oob_score_", 0)
    assert spills
    assert local._memory_tracker.used_bytes == 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (RandomForestRegressor(3, max_samples=1.0, min_samples_leaf=2, random_state=0), "x"),
        (RandomForestClassifier(3, criterion="entropy", max_depth=7, random_state=0), "count"),
    ],
)
def test_out_of_core_bootstrap_gives_same_tree(model, target, monkeypatch):
    table = make_mixed_table(6_000)
    expected = clone(model).fit(table, target)
    out_of_core_splits = record_results(monkeypatch, OutOfCoreGrower, OutOfCoreGrower._split_node)
    with dask.config.set({"ensembles.memory-budget": "200kB"}):
        assert_same_model(model.fit(table, target), expected)
    assert len(out_of_core_splits) > 20


@pytest.mark.slow
def test_spilling_on_a_cluster(make_classifier, table, tmp_path):
    settings = {"ensembles.memory-budget": "40kB", "ensembles.scratch-directory": str(tmp_path / "scratch")}
    expected = fit_in_process(make_classifier(), table, "y")
    with dask.config.set(settings), open_dedicated_client() as client:
        model = make_classifier().fit(table, "y")
        assert model.evaluate(table)["log_loss"] == expected.evaluate(table)["log_loss"]
        assert (tmp_path / "scratch").exists()
        wait_until(lambda: is_cluster_clean(client))
    assert_same_model(model, expected)


def test_full_disk_error_names_directory_and_required_bytes(make_classifier, table, tmp_path):
    make_classifier().fit(table, "y")  # so that no kernel is cached under the limit
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with dask.config.set({"ensembles.memory-budget": "0", "ensembles.scratch-directory": tmp_path}):
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
        try:
            with pytest.raises(OSError, match=f"scratch directory {tmp_path} is full .* needs more than"):
                make_classifier().fit(table, "y")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_budget_scales_with_memory_limit():
    budgets = [spill.compute_memory_budget(gigabytes * 10**9) for gigabytes in (0.5, 1, 16)]
    assert 0 < budgets[0] < budgets[1] <= 0.3e9
    assert 8e9 < budgets[2] < 0.7 * 16e9  # Dask pauses a worker at 80%


def test_many_small_partitions_are_merged(make_classifier, tmp_path, monkeypatch):
    partition_lists = record_results(monkeypatch, dataset, dataset.plan_partitions)
    with dask.config.set({"ensembles.min-partition-rows": 32_768}):
        make_classifier(n_estimators=1).fit(dd.from_pandas(make_mixed_table(100_000), npartitions=256), "y")
    assert len(partition_lists[0]) <= 4


@pytest.mark.slow
def test_forest_is_sent_to_each_worker_once(client, tmp_path):
    table = make_mixed_table(25_000)
    model = fit_in_process(RandomForestRegressor(40, random_state=0), table, "x")
    size = sum(chunk.n_bytes for chunk in model.ensemble_.chunks)
    assert size > 20e6

    client.run(start_counting_bytes)
    np.testing.assert_array_equal(model.predict(dd.from_pandas(table, npartitions=500)).compute(), model.predict(table))
    assert max(client.run(stop_counting_bytes).values()) < 1.4 * size


def start_counting_bytes():
    from distributed.comm import tcp

    tcp.original_read, tcp.received = tcp.read_bytes_rw, []
    tcp.read_bytes_rw = lambda stream, n_bytes: tcp.received.append(n_bytes) or tcp.original_read(stream, n_bytes)


def stop_counting_bytes():
    from distributed.comm import tcp

    tcp.read_bytes_rw = tcp.original_read
    return sum(tcp.received)


def test_tree_batch_samples_stay_within_budget(monkeypatch):
    tree_batches = record_results(monkeypatch, trainer, trainer.gather_samples)
    with dask.config.set({"ensembles.memory-budget": "1MB", "ensembles.threads": 1}):
        RandomForestClassifier(200, max_depth=1).fit(make_mixed_table(20_000), "y")
    batch_sizes = [
        sum(chunk.packed_bins.nbytes + chunk.records.nbytes for sample in batch for chunk in sample)
        for batch in tree_batches
    ]
    assert max(batch_sizes) < 250_000


def test_deep_boosted_trees_are_unchanged_by_zero_budget(table):
    def fit_model():
        return GradientBoostingRegressor(2, max_depth=32, min_samples_leaf=1).fit(table, "x")

    with dask.config.set({"ensembles.memory-budget": "0"}):
        spilled_model = fit_model()
    assert len(spilled_model.ensemble_.chunks[0].splits) > 600
    assert_same_model(spilled_model, fit_model())


def test_spilled_array_is_mapped_once_and_only_while_referenced(tmp_path):
    spilled = spill.SpillAllocator(spill.MemoryTracker(), 0, tmp_path).store_array(np.arange(5_000))
    views = spilled.load_array(), spilled.load_array()
    assert np.shares_memory(*views)
    assert str(tmp_path) in Path("/proc/self/maps").read_text()
    del views
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
