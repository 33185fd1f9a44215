"""Workers are killed, added and retired at random. `CHAOS_SEEDS=50 pytest -m slow -k chaos` runs more seeds."""

import contextlib
import os
import signal
import time

import dask.dataframe as dd
import numpy as np
import pytest

from dask_ensembles import GradientBoostingClassifier, RandomForestClassifier
from tests.runtime.faults import open_dedicated_client, run_in_background
from tests.support import assert_same_model, fit_in_process, make_mixed_table, split_frame, write_shards

pytestmark = pytest.mark.slow
MAX_FAULTS = 4
MAX_WORKERS = 4


@pytest.fixture(scope="module")
def large_table():
    return make_mixed_table(40_000)


def inject_random_fault(cluster, rng):
    nannies = [nanny for nanny in cluster.workers.values() if nanny.pid and nanny.worker_address]
    action = rng.choice(["kill", "kill", "kill all", "add", "retire"])
    if action == "add" or not nannies:
        cluster.scale(min(len(cluster.workers) + 1, MAX_WORKERS))
    elif action == "retire" and len(cluster.workers) > 1:
        cluster.sync(cluster.scale_down, [rng.choice(list(cluster.workers)).item()])
    else:
        for nanny in nannies if action == "kill all" else [nannies[rng.integers(len(nannies))]]:
            with contextlib.suppress(ProcessLookupError, TypeError):
                os.kill(nanny.pid, signal.SIGKILL)


@pytest.mark.parametrize("seed", range(int(os.environ.get("CHAOS_SEEDS", "4"))))
def test_random_chaos_preserves_model(seed, large_table, tmp_path):
    def make_model():
        if seed % 2:
            return RandomForestClassifier(200, min_samples_leaf=5, oob_score=True, random_state=seed)
        return GradientBoostingClassifier(
            600, subsample=0.7, early_stopping=True, n_iter_no_change=600, random_state=seed
        )

    rng, n_faults = np.random.default_rng(seed), 0
    data = [
        write_shards(tmp_path, *split_frame(large_table, 9)),
        dd.from_pandas(large_table, npartitions=7),
        large_table,
    ][seed % 3]
    with open_dedicated_client() as client, run_in_background(make_model().fit, data, "y") as future:
        while n_faults < MAX_FAULTS:
            time.sleep(rng.uniform(0.1, 2.5))
            if future.done():
                break
            inject_random_fault(client.cluster, rng)
            n_faults += 1
        fitted = future.result(200)
    expected = fit_in_process(make_model(), large_table, "y")
    assert n_faults
    assert_same_model(fitted, expected)
    assert getattr(fitted, "oob_score_", 0) == getattr(expected, "oob_score_", 0)
