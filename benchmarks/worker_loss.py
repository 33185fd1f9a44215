"""100 boosted trees on 4M x 28, with one of two workers killed halfway."""

import os
import signal
import time
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks import datasets
from benchmarks.harness import check_target, compare_medians, start_cluster, time_call
from dask_ensembles import GradientBoostingClassifier
from dask_ensembles.progress import ProgressPhase


def measure_run(root: Path, kills_worker: bool) -> dict[str, float]:
    """Time one fit. It is paused during the replacement worker's start-up: joining and loading the kernels."""
    small, advance, start_up = (
        datasets.write_shards(root / "small", datasets.make_dense_frame, 2, 150_000),
        ProgressPhase.advance_steps,
        [],
    )

    def warm_up() -> None:
        GradientBoostingClassifier(2, subsample=0.9, verbose=False).fit(small, "y")

    def replace_worker() -> None:
        address = min(client.nthreads())
        os.kill(client.run(os.getpid)[address], signal.SIGKILL)
        while address in client.nthreads() or len(client.nthreads()) < 2:
            time.sleep(0.05)
        warm_up()

    def advance_and_kill(phase, *arguments) -> None:
        advance(phase, *arguments)
        if kills_worker and not start_up and phase._unit == "trees" and phase._completed >= 50:
            start_up.append(time_call(replace_worker)[0])

    with start_cluster() as client:
        warm_up()
        with mock.patch.object(ProgressPhase, "advance_steps", advance_and_kill):
            seconds, _ = time_call(
                lambda: GradientBoostingClassifier(100, verbose=False).fit(datasets.write_tall_dataset(root), "y")
            )
    return {"seconds": seconds, "start-up": sum(start_up), "other": seconds - sum(start_up)}


def run_benchmark(root: Path, repeats: int) -> None:
    table = compare_medians(
        {"no failure": partial(measure_run, root, False), "killed": partial(measure_run, root, True)}, repeats
    )
    check_target("Over the fit with no failure", table["other"].iloc[1] / table["other"].iloc[0], at_most=1.25)
