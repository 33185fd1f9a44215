"""The shapes of data that the comparisons run on. Each is a training table with a target `y`, and a test table."""

import functools
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.datasets import load_breast_cancer

from benchmarks import datasets
from dask_ensembles.cli.demo import write_flights

REAL_DATA = Path(__file__).parents[2] / "shared" / "data" / "real"


@dataclass(frozen=True)
class TrainTestSplit:
    """Text columns are categorical, as the other libraries require. Parquet is written when a path is requested."""

    X: Any
    y: np.ndarray
    X_test: Any
    y_test: np.ndarray
    depth: int
    directory: Path
    n_shards: int

    @property
    def n_rows(self) -> int:
        return len(self.y)

    @property
    def n_classes(self) -> int:
        return int(self.y.max()) + 1

    @functools.cached_property
    def path(self) -> Path:
        return self._write_parquet("all", self.n_rows)

    @functools.cached_property
    def warm_up_path(self) -> Path:
        return self._write_parquet("some", min(self.n_rows, 4_000_000 // self.X.shape[1]))

    def _write_parquet(self, name: str, n_rows: int) -> Path:
        step = -(-n_rows // self.n_shards)
        frame = pd.concat([self.X[:n_rows], pd.Series(self.y[:n_rows], name="y")], axis=1)
        return datasets.write_shards(
            self.directory / name, lambda _, k: frame[k * step : (k + 1) * step], self.n_shards
        )


@dataclass(frozen=True)
class Shape:
    factory: Callable[[], tuple]
    depth: int = 6
    n_shards: int = 4

    def load(self, directory: Path) -> TrainTestSplit:
        X, y, n_test = self.factory()
        if isinstance(X, pd.DataFrame):
            X = X.astype(dict.fromkeys(X.select_dtypes(["str", "string"]), "category")).reset_index(drop=True)
        return TrainTestSplit(X[:-n_test], y[:-n_test], X[-n_test:], y[-n_test:], self.depth, directory, self.n_shards)


def _split_target(frame: pd.DataFrame, target: str, n_test: int) -> tuple:
    return frame.drop(columns=target), frame[target].to_numpy().astype(np.int8), n_test


def _make_dense(n_rows: int, n_features: int = 28, n_test: int = 200_000) -> tuple:
    return _split_target(datasets.make_dense_frame(n_rows + n_test, 0, n_features), "y", n_test)


def _load_cancer() -> tuple:
    frame = load_breast_cancer(as_frame=True).frame.sample(frac=1, random_state=0)
    return _split_target(frame.rename(columns=lambda name: name.replace(" ", "_")), "target", 140)


def _make_ten_classes() -> tuple:
    X, rng = _make_dense(150_000, n_test=50_000)[0], np.random.default_rng(0)
    waves = np.sin(np.sqrt(np.abs(X.to_numpy())) * rng.normal(0, 3, 28)) @ rng.normal(0, 0.6, (28, 10))
    return X, (waves + rng.gumbel(size=waves.shape)).argmax(axis=1).astype(np.int8), 50_000


def _load_flights() -> tuple:
    with tempfile.TemporaryDirectory() as directory:
        write_flights(Path(directory))
        train, test = (pd.read_parquet(Path(directory, name)) for name in ("train", "test"))
    frame = pd.concat([train, test], ignore_index=True)
    text = frame[["carrier", "origin", "dest", "flight"]].astype("str")
    is_missing = np.random.default_rng(0).random(text.shape) < 0.03
    return _split_target(
        frame.assign(**text.mask(is_missing), time_hour=frame.time_hour.astype("int64")), "late", len(test)
    )


def _load_claims() -> tuple:
    frame = pd.read_parquet(REAL_DATA / "fremtpl2.parquet").sample(frac=1, random_state=0)
    return _split_target(frame.assign(ClaimNb=frame.ClaimNb > 0), "ClaimNb", 130_000)


def _make_sparse() -> tuple:
    rng = np.random.default_rng(0)
    columns = (10_000 * rng.random((120_000, 10)) ** 3).astype(np.int32)  # some are common, as words are
    X = sparse.csr_matrix(
        (rng.geometric(0.5, columns.size).astype(np.float32), columns.ravel(), np.arange(0, columns.size + 1, 10)),
        (len(columns), 10_000),
    )
    X.sum_duplicates()
    return X, (X @ rng.normal(0, 0.5, 10_000) > rng.logistic(size=len(columns))).astype(np.int8), 20_000


def _make_survey() -> tuple:
    """Generate five-point ordinal features with missing values, and a few numeric features."""
    X, y, n_test = _make_dense(400_000, 80, 100_000)
    answers = (
        X.iloc[:, 10:].rank(pct=True).mul(5).apply(np.ceil).mask(np.random.default_rng(0).random((len(X), 70)) < 0.1)
    )
    return pd.concat([X.iloc[:, :10], answers.astype(np.float32)], axis=1), y, n_test


def _make_sensors() -> tuple:
    """Generate a time series of sensors with drift, constant periods and missing values, and a three-class target."""
    rng, n_rows, n_sensors = np.random.default_rng(0), 360_000, 120
    readings = rng.standard_t(3, (n_sensors, n_rows)) + rng.normal(0, 0.003, (n_sensors, n_rows)).cumsum(axis=1)
    readings[:40] = np.maximum(readings[:40] - 1, 0)
    readings[40:60] = readings[40:60].round(1)
    states = rng.normal(0, 0.3, (3, n_sensors)) @ np.tanh(readings * np.roll(readings, 1, axis=0) + readings)
    readings[60:90][(rng.random((30, n_rows // 1_000)) < 0.1).repeat(1_000, axis=1)] = np.nan
    X = pd.DataFrame(readings.T, columns=[f"s{j}" for j in range(n_sensors)])
    return X, (states + rng.gumbel(size=states.shape)).argmax(axis=0).astype(np.int8), 60_000


SHAPES = {
    "tall": Shape(functools.partial(_make_dense, 4_000_000), n_shards=8),
    "wide": Shape(functools.partial(_make_dense, 100_000, 1_000, 20_000)),
    "569 rows": Shape(_load_cancer, n_shards=2),
    "20,000 rows": Shape(functools.partial(_make_dense, 20_000), n_shards=2),
    "10 classes": Shape(_make_ten_classes),
    "flights": Shape(_load_flights),
    **({"fremtpl2": Shape(_load_claims)} if REAL_DATA.exists() else {}),
    "sparse": Shape(_make_sparse),
    "depth 10": Shape(functools.partial(_make_dense, 1_000_000), depth=10),
    "survey": Shape(_make_survey),
    "sensors": Shape(_make_sensors),
}


def iter_selected_shapes(root: Path) -> Iterator[tuple[str, TrainTestSplit]]:
    for name in click.get_current_context().params["shapes"] or SHAPES:
        print(f"\n{name}")
        yield name, SHAPES[name].load(root / f"{name} shape")
