"""The grower's optimizations must not change any tree."""

import dask
import numpy as np
import pandas as pd
import pytest

from dask_ensembles import AdaBoostClassifier, GradientBoostingClassifier, GradientBoostingRegressor
from dask_ensembles.boosting import driver
from dask_ensembles.boosting.grower import grower, histogram
from dask_ensembles.boosting.grower.histogram_layout import FeaturePacking
from dask_ensembles.boosting.grower.splitting import MAX_SPLIT_CATEGORIES
from tests.support import assert_same_model, fit_in_process, get_trees, make_mixed_table

MODELS = {
    "native_categories": lambda: GradientBoostingClassifier(
        4, min_samples_leaf=3, categorical_encoding="native", random_state=0
    ),
    "sampled": lambda: GradientBoostingClassifier(4, subsample=0.4, colsample_bytree=0.5, random_state=0),
    "symmetric": lambda: GradientBoostingClassifier(3, grow_policy="symmetric", random_state=0),
    "adaboost": lambda: AdaBoostClassifier(4, max_depth=3, random_state=0),
}


def make_mixed_cardinality_table(seed):
    rng, frame = np.random.default_rng(seed), make_mixed_table(3_000, seed)
    low_cardinality = {f"few{k}": rng.integers(0, rng.integers(2, 12), len(frame)) for k in range(2 + 4 * seed)}
    sparse = {f"rare{k}": rng.poisson(0.05, len(frame)) for k in range(40 * (seed % 2))}
    frame = frame.assign(
        **low_cardinality, **sparse, none=np.nan, same=1, code=rng.integers(0, 300, len(frame)).astype(str)
    )
    return frame.assign(y=((frame.y == "yes") + frame.few0 + frame.few1 // 2) % 3)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", MODELS)
def test_feature_packing_preserves_model(name, seed, monkeypatch):
    frame, calls, pack_features = make_mixed_cardinality_table(seed), [], FeaturePacking.pack_features
    reference = MODELS[name]().fit(frame, "y")
    monkeypatch.setattr(driver, "MIN_PACKED_ROWS", 0)
    monkeypatch.setattr(
        FeaturePacking, "pack_features", lambda *arguments: (calls.append(1), pack_features(*arguments))[1]
    )
    assert_same_model(MODELS[name]().fit(frame, "y"), reference)
    assert calls


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", MODELS)
def test_threads_and_small_gather_buffer_preserve_model(name, seed, monkeypatch):
    reference = fit_in_process(MODELS[name](), frame := make_mixed_cardinality_table(seed), "y")
    monkeypatch.setattr(histogram, "GATHERED_ROWS", 37)
    monkeypatch.setattr(grower, "MIN_BINS_PER_THREAD", 1)
    monkeypatch.setattr(driver, "MIN_PACKED_ROWS", 0)
    with dask.config.set({"ensembles.threads": 3}):
        assert_same_model(MODELS[name]().fit(frame, "y"), reference)


@pytest.mark.parametrize(
    "parameters", [{}, {"l1_regularization": 30.0}, {"max_delta_step": 0.1, "min_child_weight": 400}]
)
@pytest.mark.parametrize("seed", range(4))
def test_gain_bounds_match_exhaustive_search(parameters, seed):
    frame = make_mixed_cardinality_table(seed).drop(columns="code")
    bounded, exhaustive = (
        GradientBoostingRegressor(30, max_depth=1, learning_rate=1, grow_policy=policy, **parameters).fit(frame, "y")
        for policy in ("depthwise", "symmetric")
    )
    np.testing.assert_array_equal(bounded.predict(frame), exhaustive.predict(frame))


def test_categorical_split_limits_its_smaller_side():
    category = np.arange(20_000) % 200
    X = pd.DataFrame({"category": category.astype(str)})
    model = GradientBoostingRegressor(1, max_depth=1, categorical_encoding="native").fit(X, category / 200)
    assert get_trees(model)[0].leaf_weights.min() == 100 * MAX_SPLIT_CATEGORIES
