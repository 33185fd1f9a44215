"""The local runtime, on jobs whose sources are Dask partitions."""

import threading
from contextlib import closing

import dask
import pytest

from dask_ensembles.runtime.base import Job
from dask_ensembles.runtime.local import LocalRuntime


def build_jobs(sources):
    return [Job(lambda context, value: value, "a job", source=source) for source in sources]


def test_result_is_yielded_before_other_partitions_finish():
    result_received = threading.Event()
    jobs = build_jobs([dask.delayed(int)(7), dask.delayed(lambda: result_received.wait(30))()])
    with closing(LocalRuntime(2, 2**30)) as runtime:
        results = runtime.run_jobs(jobs)
        assert next(results) == (0, 7)
        result_received.set()
        assert list(results) == [(1, True)]


def test_partition_error_propagates_to_caller():
    with closing(LocalRuntime(2, 2**30)) as runtime, pytest.raises(ZeroDivisionError):
        runtime.gather_results(build_jobs(dask.delayed(divmod)(1, k) for k in range(5)))


def test_close_cancels_pending_partitions_and_joins_threads():
    computed, initial_threads = [], set(threading.enumerate())

    def compute_partition(index):
        computed.append(index)
        threading.Event().wait(0.05)

    with closing(LocalRuntime(1, 2**30)) as runtime:
        next(runtime.run_jobs(build_jobs(dask.delayed(compute_partition)(k) for k in range(500))))
    assert len(computed) < 500
    assert not [
        thread for thread in set(threading.enumerate()) - initial_threads if thread.name.startswith("dask-ensembles")
    ]
