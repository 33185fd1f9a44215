"""Estimate the size of a forest, and derive from it the default number of draws per tree."""

import numpy as np
from dask.utils import format_bytes

from dask_ensembles.errors import InputError
from dask_ensembles.forest.grower.histogram import ForestSplitConstraints
from dask_ensembles.settings import get_memory_limit

MAX_AUTO_DRAWS = 1_000_000
TARGET_TREE_BYTES = 5_000_000
MAX_GUARANTEED_CLASS_DRAWS = 1_000
DISTINCT_ROWS_PER_DRAW = 0.63  # in a full bootstrap
ESTIMATE_MARGIN = 4  # the factor by which an easy problem's trees may be smaller than the estimate


def estimate_tree_bytes(
    n_draws: int, n_classes: int | None, constraints: ForestSplitConstraints, replace: bool, random_splits: bool
) -> float:
    """Estimate the size of one tree on a noisy problem. `n_classes` is None for regression."""
    leaves_per_draw = DISTINCT_ROWS_PER_DRAW if n_classes is None else 0.15 if n_classes == 2 else 0.35
    n_leaves = min(leaves_per_draw * (2 if random_splits else 1), DISTINCT_ROWS_PER_DRAW / constraints.min_samples_leaf)
    n_leaves *= n_draws if replace else n_draws / DISTINCT_ROWS_PER_DRAW
    return min(n_leaves, 2.0 ** min(constraints.max_depth, 40)) * (24 + 4 * (n_classes or 2))


def compute_auto_draws(
    n_classes: int | None, constraints: ForestSplitConstraints, replace: bool, random_splits: bool
) -> int:
    """Return the cap of `max_samples="auto"`. It depends on the task and the parameters, never on the machine."""
    tree_bytes = estimate_tree_bytes(MAX_AUTO_DRAWS, n_classes, constraints, replace, random_splits)
    return int(MAX_AUTO_DRAWS * min(1, TARGET_TREE_BYTES / tree_bytes))


def compute_min_class_draws(n_draws: int, class_counts: np.ndarray) -> np.ndarray:
    """Return the minimum number of draws of each class when a default cap limits a sample to `n_draws`."""
    return class_counts.clip(max=np.clip(n_draws // (4 * len(class_counts)), 1, MAX_GUARANTEED_CLASS_DRAWS))


def check_forest_fits(n_bytes: float, margin: float = 1) -> None:
    """Raise InputError if a forest of `n_bytes / margin` bytes exceeds the memory of this process."""
    if n_bytes / margin > (capacity := get_memory_limit() * 0.8):
        raise InputError(
            f"this forest would take about {format_bytes(int(n_bytes))}, but {format_bytes(int(capacity))} of memory "
            "is available to this process. Lower max_samples, max_depth or n_estimators, or raise min_samples_leaf"
        )
