"""Reading and binning Parquet, compared with a plain pyarrow read of the same columns, in process on all cores."""

from functools import partial
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks import datasets
from benchmarks.harness import check_target, compare_medians, time_call
from dask_ensembles.dataset.dataset import DataInput
from dask_ensembles.progress import Progress
from dask_ensembles.runtime.selection import open_runtime
from dask_ensembles.training_data.training_set import DataRequirements, FitInput, build_training_set


def read_and_bin(path: Path) -> None:
    requirements = DataRequirements(True, 255, None, lambda n_classes: 0, 1.0)
    with open_runtime(Progress()) as runtime:
        build_training_set(runtime, FitInput(DataInput(path, "y")), requirements, Progress())


def measure_ratio(first, second, repeats: int) -> float:
    def measure_run(function):
        return {"seconds": time_call(function)[0]}

    for _, function in (first, second):
        function()
    table = compare_medians(
        {name: partial(measure_run, function) for name, function in (first, second)}, 2 * repeats + 1
    )
    return table["seconds"].iloc[0] / table["seconds"].iloc[1]


def run_benchmark(root: Path, repeats: int) -> None:
    def make_candidate(name, path):
        return name, partial(read_and_bin, path)

    for name, path in {
        "4M x 28 numbers": datasets.write_tall_dataset(root),
        "4M x 14, mostly text": datasets.write_shards(root / "text", datasets.make_text_frame, 8),
    }.items():
        times = measure_ratio(make_candidate(name, path), ("pyarrow", partial(pq.read_table, path)), repeats)
        check_target("Over the bare read", times, at_most=2.5)
    files = [
        make_candidate(
            f"{n:,} files of 50 rows",
            datasets.write_shards(root / f"files-{n}", partial(datasets.make_text_frame, max_categories=20), n, 50),
        )
        for n in (5_000, 500)
    ]
    check_target("Ten times the files cost", measure_ratio(*files, 1), at_most=11)
    for max_categories in (10_000, 1_000_000):
        directories = {
            n: datasets.write_shards(root / f"categories-{n}", partial(datasets.make_text_frame, max_categories=n), 2)
            for n in (max_categories, max_categories // 10)
        }
        check_target(
            "Ten times the categories cost",
            measure_ratio(*(make_candidate(f"up to {n:,} categories", path) for n, path in directories.items()), 1),
            at_most=11,
        )
