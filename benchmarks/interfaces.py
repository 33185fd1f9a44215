"""100 boosted trees of depth 6 through each interface, compared with other libraries in process."""

import pickle
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import dask.dataframe as dd
from sklearn.metrics import log_loss

from benchmarks.harness import compare_medians, start_cluster, time_call
from benchmarks.in_process import get_estimator_factories
from benchmarks.shapes import SHAPES, TrainTestSplit
from dask_ensembles import load


def train_on_command_line(path: Path, *options: str):
    with tempfile.TemporaryDirectory() as directory:
        settings = "--set=n_estimators=100", "--set=categorical_encoding=native", *options
        command = "train", path, "--target=y", f"--out={directory}/m", "--quiet", *settings
        subprocess.run([sys.executable, "-m", "dask_ensembles", *command], check=True)
        return load(f"{directory}/m")


def train_lightgbm_script(path: Path, model):
    """Run a LightGBM script that, like the command line, includes start-up, imports, reading and saving."""
    script = (
        "import pickle, sys, pandas; X = pandas.read_parquet(sys.argv[1]); y = X.pop('y');"
        "pickle.dump(pickle.load(sys.stdin.buffer).fit(X, y), sys.stdout.buffer)"
    )
    command = [sys.executable, "-c", script, path]
    return pickle.loads(subprocess.check_output(command, input=pickle.dumps(model)))


def compare_interfaces(data_split: TrainTestSplit, repeats: int) -> None:
    factories, X, y, path = get_estimator_factories(6, data_split.X), data_split.X, data_split.y, data_split.path

    def measure_run(fit) -> dict[str, float]:
        seconds, model = time_call(fit)
        return {"seconds": seconds, "log loss": log_loss(data_split.y_test, model.predict_proba(data_split.X_test))}

    def measure_fit(name: str, *data) -> dict[str, float]:
        factories[name](2).fit(*data)
        return measure_run(lambda: factories[name](100).fit(*data))

    def measure_on_cluster(data, *size: int) -> dict[str, float]:
        with start_cluster(*size):
            return measure_dask_ensembles(data, "y")

    measure_dask_ensembles, is_numeric = partial(measure_fit, "dask_ensembles"), X.select_dtypes("category").empty
    candidates = {
        **({"NumPy": partial(measure_dask_ensembles, X.to_numpy(), y)} if is_numeric else {}),
        "pandas": partial(measure_dask_ensembles, X, y),
        "path, in process": partial(measure_dask_ensembles, path, "y"),
        "path, one worker of two threads": partial(measure_on_cluster, path, 1, 2),
        "path, two workers": partial(measure_on_cluster, path, 2, 1),
        "Dask frame, two workers": partial(measure_on_cluster, dd.read_parquet(path), 2, 1),
        "command line": partial(measure_run, partial(train_on_command_line, path)),
        "command line, --workers 2": partial(measure_run, partial(train_on_command_line, path, "--workers=2")),
        **{f"{name}, pandas": partial(measure_fit, name, X, y) for name in ("XGBoost", "LightGBM")},
        "LightGBM, as a script": partial(measure_run, partial(train_lightgbm_script, path, factories["LightGBM"](100))),
    }
    compare_medians(candidates, repeats)


def run_benchmark(root: Path, repeats: int) -> None:
    for name in ("20,000 rows", "flights", "depth 10"):
        data_split = SHAPES[name].load(root / f"{name} shape")
        print(f"\n{data_split.n_rows:,} x {data_split.X.shape[1]}")
        compare_interfaces(data_split, repeats)
