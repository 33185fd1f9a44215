"""Up to 200M x 28 float32 rows (22 GB) on two workers limited to 1 GB each. Needs 11 GB of scratch space."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sklearn.metrics import roc_auc_score

from benchmarks import datasets
from benchmarks.harness import MB, check_target, get_worker_pids, start_cluster, time_call, track_peak_rss
from dask_ensembles import GradientBoostingClassifier, RandomForestClassifier
from dask_ensembles.runtime import spill

BOOSTED_TREES, FOREST_TREES = 8, 8
SMALL, LARGE = 20_000_000, 200_000_000


def _count_streamed_bytes() -> None:
    def count_and_load(spilled):
        spill.streamed += spilled._n_bytes if spilled._mapping_ref() is None else 0
        return original(spilled)

    original, spill._SpilledArray.load_array, spill.streamed = spill._SpilledArray.load_array, count_and_load, 0


def measure_read_seconds_per_byte(size: int = 2**31) -> float:
    """Time two threads that each read a file from the page cache, as scratch files are read if memory allows."""

    def read_file(file) -> None:
        file.seek(0)
        buffer = bytearray(2**21)
        while file.readinto(buffer):
            pass

    with (
        tempfile.TemporaryFile(buffering=0) as a,
        tempfile.TemporaryFile(buffering=0) as b,
        ThreadPoolExecutor(2) as pool,
    ):
        for file in (a, b):
            file.writelines([bytes(2**21)] * (size // 2**21))
        return min(time_call(lambda: list(pool.map(read_file, (a, b))))[0] for _ in range(3)) / (2 * size)


def measure_run(root: Path, n_rows: int) -> tuple[float, float]:
    """Return the seconds and streamed bytes of a boosted tree."""
    path, (X, y) = datasets.write_tall_dataset(root, n_rows), datasets.load_test_set(root)
    boosting, forest = (
        GradientBoostingClassifier(BOOSTED_TREES, verbose=False),
        RandomForestClassifier(FOREST_TREES, verbose=False),
    )
    with start_cluster(memory_limit="1GB") as client:
        pids = get_worker_pids(client)

        def measure_step(name: str, function) -> None:
            with track_peak_rss([os.getpid(), *pids]) as peak_mb:
                seconds, _ = time_call(function)
            print(
                f"{n_rows:11,} rows, {name:19} {seconds:6.1f} s; "
                f"peak MB: worker {max(peak_mb[1:]):.0f}, client with scheduler {peak_mb[0]:.0f}"
            )

        client.run(_count_streamed_bytes)
        measure_step("boosting", lambda: boosting.fit(path, "y"))
        per_tree = (
            boosting.timings_["Boosting"] / BOOSTED_TREES,
            sum(client.run(lambda: spill.streamed).values()) / BOOSTED_TREES,
        )
        measure_step("forest", lambda: forest.fit(path, "y"))
        for name, model in (("boosting", boosting), ("forest", forest)):
            measure_step(f"{name} prediction", lambda model=model: model.predict_proba(path).mean().compute())
        pauses = sum(
            event.get("status") == "paused"
            for events in client.get_events().values()
            for _, event in events
            if isinstance(event, dict)
        )
        print(f"Workers paused: {pauses}; restarted: {len(set(pids) - set(get_worker_pids(client)))}")
    print("Held-out AUC:", *(f"{roc_auc_score(y, model.predict_proba(X)[:, 1]):.4f}" for model in (boosting, forest)))
    return per_tree


def run_benchmark(root: Path, repeats: int) -> None:
    with start_cluster(memory_limit="6GB"):
        for path in (datasets.write_tall_dataset(root), datasets.write_tall_dataset(root, SMALL)):
            model = GradientBoostingClassifier(BOOSTED_TREES, verbose=False).fit(path, "y")
    in_memory = model.timings_["Boosting"] / BOOSTED_TREES * LARGE / SMALL
    measure_run(root, SMALL)
    seconds, streamed = measure_run(root, LARGE)
    read_seconds = streamed * measure_read_seconds_per_byte()
    print(
        f"A tree: {seconds:.1f} s, streaming {streamed / 1e3 / MB:.1f} GB. "
        f"In memory: {in_memory:.1f} s. Bare read: {read_seconds:.1f} s"
    )
    check_target("Over memory plus reading", seconds / (in_memory + read_seconds), at_most=1.2)
