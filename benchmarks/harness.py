"""Cluster start-up, timing, memory measurement and result tables."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pandas as pd
import psutil
from distributed import Client, LocalCluster

MB = 1e6
MAX_REPEATED_SLOWDOWN = 1.3
TARGET_RESULTS: list[str] = []


@contextmanager
def start_cluster(n_workers: int = 2, threads: int = 1, **options) -> Iterator[Client]:
    options = {"dashboard_address": "127.0.0.1:0", "silence_logs": logging.ERROR, **options}
    with LocalCluster(n_workers=n_workers, threads_per_worker=threads, **options) as local, Client(local) as client:
        yield client


def time_call(function: Callable[[], object]) -> tuple[float, object]:
    start_time = time.perf_counter()
    result = function()
    return time.perf_counter() - start_time, result


def get_worker_pids(client: Client) -> list[int]:
    return list(client.run(os.getpid).values())


def get_rss_mb(pids: list[int]) -> list[float]:
    return [psutil.Process(pid).memory_info().rss / MB for pid in pids]


@contextmanager
def track_peak_rss(pids: list[int]) -> Iterator[list[float]]:
    """Yield each process's peak RSS in MB, sampled 20 times a second."""
    peak_mb, done = get_rss_mb(pids), threading.Event()

    def poll_rss() -> None:
        while not done.wait(0.05):
            peak_mb[:] = map(max, peak_mb, get_rss_mb(pids), strict=True)

    poller = threading.Thread(target=poll_rss)
    poller.start()
    try:
        yield peak_mb
    finally:
        done.set()
        poller.join()


def compare_medians(
    candidates: dict[str, Callable[[], dict[str, float]]], repeats: int, n_rivals: int = 0
) -> pd.DataFrame:
    """Print and return median measurements. Runs are interleaved, so that machine noise affects all candidates.

    The `n_rivals` candidates after the first only establish the fastest rival, so a much slower one runs once.
    """
    runs = [{"": name, **run_benchmark()} for name, run_benchmark in candidates.items()]
    seconds = {run[""]: run["seconds"] for run in runs[1 : 1 + n_rivals] if "seconds" in run}
    skipped = {name for name, elapsed in seconds.items() if elapsed > MAX_REPEATED_SLOWDOWN * min(seconds.values()) + 1}
    runs += [
        {"": name, **run_benchmark()}
        for _ in range(repeats - 1)
        for name, run_benchmark in candidates.items()
        if name not in skipped
    ]
    table = pd.DataFrame(runs).groupby("", sort=False).median()
    print(table.to_string(float_format=lambda value: f"{value:.5g}"))
    return table


def check_target(
    description: str, value: float, *, at_least: float | None = None, at_most: float | None = None
) -> None:
    met = value >= at_least if at_most is None else value <= at_most
    target = f"at least {at_least:g}" if at_most is None else f"at most {at_most:g}"
    TARGET_RESULTS.append(f"{description:<76} {value:8.4g}   {target:<15} {'met' if met else 'MISSED'}")
    print(TARGET_RESULTS[-1], flush=True)
