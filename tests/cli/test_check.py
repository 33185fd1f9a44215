"""The `check` command, and the preflight checks that `train` runs."""

import dataclasses
import subprocess
import sys

import dask
import fsspec
import pytest

from dask_ensembles import GradientBoostingClassifier, load
from dask_ensembles.boosting.row_state import BYTES_PER_OUTPUT
from dask_ensembles.cli.diagnostics.capacity import MemoryEstimate, check_capacity
from dask_ensembles.cli.diagnostics.checks import compare_versions
from dask_ensembles.cli.diagnostics.worker_info import WorkerResources, list_starting_workers
from tests.runtime.faults import open_dedicated_client
from tests.support import assert_same_model, wait_until

GIB = 2**30
WORKER = WorkerResources("a", 64 * GIB, 4, 16 * GIB, 8 * GIB, "/scratch", 1, "ext4", 10 * GIB)
TRAIN = "--target y --set n_estimators=3 --set learning_rate=0.1 --set random_state=1 --quiet"


@pytest.fixture
def write_on_workers(client, table):
    """Return a function that writes a file to the memory filesystem of `workers`, unreadable by other processes."""

    def write_on_workers(workers, rows=table):
        contents = rows.to_parquet()
        client.run(lambda: fsspec.filesystem("memory").pipe_file("/private/0.parquet", contents), workers=workers)

    yield write_on_workers
    client.run(lambda: fsspec.filesystem("memory").rm("/private", recursive=True), on_error="ignore")


@pytest.fixture
def run_on_cluster(run_cli, client):
    return lambda line, **options: run_cli(f"{line} --scheduler {client.scheduler.address}", **options)


def test_only_the_workers_can_read_and_only_the_client_can_write(run_on_cluster, client, write_on_workers, table):
    write_on_workers(list(client.nthreads()))
    report = run_on_cluster("check memory://private --target y").stdout.splitlines()
    assert [line.split()[0] for line in report] == ["ok"] * 4
    assert "2 workers can read the data (1 file" in report[1]
    assert "2,000 rows of 5 features" in report[2]
    run_on_cluster(f"train memory://private --out memory://check/model --overwrite {TRAIN}")
    expected = GradientBoostingClassifier(3, learning_rate=0.1, random_state=1).fit(table, "y")
    assert_same_model(load("memory://check/model"), expected)


@pytest.mark.parametrize("index", [0, 1])
def test_worker_without_data_is_named(run_on_cluster, client, write_on_workers, index):
    worker_without_data = (workers := sorted(client.nthreads())).pop(index)
    write_on_workers(workers)
    assert (
        f"problem  {worker_without_data} cannot read the data"
        in run_on_cluster("check memory://private", succeeds=False).stdout
    )
    [line] = run_on_cluster(f"train memory://private --out m {TRAIN}", succeeds=False).stderr.splitlines()
    assert line.startswith(f"Error: {worker_without_data} cannot read the data")


def test_file_size_mismatch_is_reported(run_on_cluster, client, write_on_workers, table):
    first, second = client.nthreads()
    write_on_workers([first])
    write_on_workers([second], table[:10])
    assert "on another worker" in run_on_cluster("check memory://private", succeeds=False).stdout


def test_worker_with_different_source_is_named(run_on_cluster, client):
    def patch_digest(digest):
        import dask_ensembles.build as build

        vars(build).setdefault("real_digest", build.compute_source_digest)
        build.compute_source_digest = (lambda: digest) if digest else vars(build).pop("real_digest")

    worker = min(client.nthreads())
    client.run(patch_digest, "other", workers=[worker])
    try:
        assert (
            f"another version of dask-ensembles is on {worker};" in run_on_cluster("check data", succeeds=False).stdout
        )
    finally:
        client.run(patch_digest, None, workers=[worker])


@pytest.mark.slow
def test_worker_stuck_in_startup_is_skipped(run_cli, tmp_path):
    (tmp_path / "dask_ensembles.py").write_text("import threading; threading.Event().wait()")
    with open_dedicated_client(1) as client:
        address = client.scheduler.address
        run_cli(f"check data --scheduler {address}")  # from now on, each new worker has to import the package
        command = [sys.executable, "-m", "dask", "worker", address, "--no-nanny", "--dashboard-address=127.0.0.1:0"]
        with subprocess.Popen(command, cwd=tmp_path) as worker:
            try:
                wait_until(lambda: list_starting_workers(client), 120)
                stdout = run_cli(f"check data --scheduler {address}").stdout
            finally:
                worker.kill()
    assert "1 worker can read" in stdout
    assert "warning  skipped tcp:" in stdout


def test_version_mismatch_severity():
    client_versions = dict.fromkeys(["dask", "distributed", "numba", "numpy", "pandas", "pyarrow"], "1") | {
        "python": "3.11.7"
    }

    def get_statuses(**overrides):
        return [
            result.status
            for result in compare_versions(
                {"the client": client_versions, "a": client_versions | overrides, "b": client_versions | overrides}
            )
        ]

    assert get_statuses(python="3.11.9") == []
    assert get_statuses(numpy="2") == ["warning"]
    assert get_statuses(python="3.12.7") == get_statuses(distributed="2") == get_statuses(numba=None) == ["problem"]


@pytest.mark.parametrize(
    ("options", "row_bytes"), [("--target y --model forest", 24), ("--target y", 24 + BYTES_PER_OUTPUT)]
)
def test_memory_estimate_depends_on_model_type(run_cli, options, row_bytes):
    assert f"about {dask.utils.format_bytes(2_000 * row_bytes)}" in run_cli(f"check data {options}").stdout


def test_memory_estimate_depends_on_columns_rows_and_classes(run_cli, table):
    rows = table[table["count"] < 4]
    stdout = run_cli("check data --target count --features x --filter count<4").stdout
    assert f"{len(rows):,} rows of 1 feature," in stdout
    assert f"about {dask.utils.format_bytes(len(rows) * (4 + 16 + 4 * BYTES_PER_OUTPUT))}" in stdout


def test_unwritable_scratch_directory_is_a_problem(run_cli):
    with dask.config.set({"ensembles.scratch-directory": "data/part-0.parquet/scratch"}):
        assert "cannot write scratch files" in run_cli("check data", succeeds=False).stdout


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's tmpfs")
def test_tmpfs_scratch_is_a_problem_only_when_spilling(run_cli):
    with dask.config.set({"ensembles.scratch-directory": "/dev/shm"}):
        assert "all of it stays in memory" in run_cli("check data").stdout
        with dask.config.set({"ensembles.memory-budget": "1kB"}):
            assert "is itself in memory (tmpfs)" in run_cli("check data", succeeds=False).stdout


@pytest.mark.parametrize(
    ("gibibytes", "overrides", "statuses", "text"),
    [
        (16, {}, ["ok"], "all of it stays in memory"),
        (30, {"host": "b"}, ["ok"], "14.00 GiB of it will be streamed"),
        (30, {}, ["problem"], "needs 14.00 GiB of scratch for 1, 2, and /scratch has 10.00 GiB free"),
        (30, {"host": "b", "threads": 12}, ["problem"], "needs 14.50 GiB of scratch for 2,"),
        (30, {"host": "b", "scratch_filesystem": "lustre"}, ["warning", "ok"], "is on the network"),
        (1, {"memory_limit": GIB // 4}, ["problem"], "limit of 2 is 256.00 MiB"),
        (1, {"memory_limit": 60 * GIB}, ["warning", "ok"], "add up to 76.00 GiB, but it has 64.00 GiB"),
    ],
)
def test_check_capacity(gibibytes, overrides, statuses, text):
    results = check_capacity(
        {"1": WORKER, "2": dataclasses.replace(WORKER, **overrides)}, MemoryEstimate(1, 1, gibibytes * GIB, 1)
    )
    assert [result.status for result in results] == statuses
    assert text in results[0].text
