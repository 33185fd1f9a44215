"""Synthetic datasets, written once as Parquet."""

from pathlib import Path

import numpy as np
import pandas as pd

SHARD_ROWS = 500_000


def make_dense_frame(n_rows: int, seed: int, n_features: int = 28) -> pd.DataFrame:
    """Generate float32 columns, some skewed, and a noisy binary `y` with main effects and interactions."""
    row_rng, model_rng = np.random.default_rng([seed, 1]), np.random.default_rng(0)
    X = row_rng.standard_normal((n_features, n_rows), np.float32)
    log_odds = np.zeros(n_rows, np.float32)
    # Each column has a main effect: pure interactions would add variance that dominates the comparison.
    interactions = (
        lambda a, b: np.sign(a - 0.4) * np.minimum(b + 0.6, 1),
        lambda a, b: np.cos(1.5 * a + b) - 0.2,
        lambda a, b: np.clip((a + 0.5) * (b - 0.5), -2, 2) + 0.2,
        lambda a, b: np.maximum(a, b) - 0.56,
    )
    for term in range(36):
        a, b = model_rng.choice(n_features, 2, replace=False)
        log_odds += float(model_rng.normal(0, 0.45)) * interactions[term % len(interactions)](X[a], X[b])
    X[::5] = np.square(X[::5] + 3)
    y = (row_rng.logistic(size=n_rows) < log_odds).astype(np.int8)
    return pd.DataFrame({**{f"x{j}": column for j, column in enumerate(X)}, "y": y})


def make_text_frame(n_rows: int, seed: int, max_categories: int = 5_000) -> pd.DataFrame:
    """Generate ten text columns with nulls, from 5 categories to `max_categories`, and four numeric columns."""
    row_rng, frame = np.random.default_rng([seed, 2]), make_dense_frame(n_rows, seed, 4)
    for j, n_categories in enumerate(np.geomspace(5, max_categories, 10).astype(int)):
        codes = np.where(row_rng.random(n_rows) < 0.03, -1, (n_categories * row_rng.random(n_rows) ** 2).astype(int))
        frame[f"t{j}"] = pd.Categorical.from_codes(codes, [f"level-{j}-{k}" for k in range(n_categories)]).astype("str")
    return frame


def write_shards(directory: Path, factory, n_shards: int, n_rows: int = SHARD_ROWS, first_seed: int = 0) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(n_shards):
        if not (path := directory / f"part-{index}.parquet").exists():
            factory(n_rows, first_seed + index).to_parquet(temporary_path := directory / "_unfinished", index=False)
            temporary_path.rename(path)
    return directory


def write_tall_dataset(root: Path, n_rows: int = 4_000_000) -> Path:
    """Write Parquet shards and return their directory. Shards after the eighth are hard links to the first eight."""
    distinct = write_shards(root / "tall", make_dense_frame, 8)
    if n_rows == 8 * SHARD_ROWS:
        return distinct
    (directory := root / f"tall-{n_rows}").mkdir(exist_ok=True)
    for index in range(n_rows // SHARD_ROWS):
        if not (path := directory / f"part-{index}.parquet").exists():
            path.hardlink_to(distinct / f"part-{index % 8}.parquet")
    return directory


def load_test_set(root: Path) -> tuple[pd.DataFrame, pd.Series]:
    frame = pd.read_parquet(write_shards(root / "held-out", make_dense_frame, 1, first_seed=1_000))
    return frame.drop(columns="y"), frame["y"]
