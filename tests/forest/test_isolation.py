"""Isolation forests."""

import numpy as np
import pandas as pd
import pytest
import sklearn.ensemble

from dask_ensembles import InputError, IsolationForest
from dask_ensembles.model.ensemble import Ensemble
from dask_ensembles.model.tree_structure import compute_tree_depth
from tests.support import get_trees, split_frame, write_shards


def fit_forest(X, *arguments, **parameters):
    return IsolationForest(*arguments, random_state=0, **parameters).fit(X)


@pytest.mark.parametrize(
    "parameters", [{}, {"max_features": 1}, {"max_samples": 0.25}, {"max_samples": 64, "bootstrap": True}]
)
def test_scores_are_scikit_learns_within_seed_noise(parameters):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=2000), rng.lognormal(size=2000), rng.poisson(2, 2000)])
    reference_class = sklearn.ensemble.IsolationForest
    reference = np.array(
        [reference_class(random_state=seed, **parameters).fit(X).score_samples(X) for seed in range(4)]
    )
    scores = fit_forest(X, 300, **parameters).score_samples(X)
    assert np.abs(scores - reference.mean(axis=0)).mean() < reference.std(axis=0, ddof=1).mean()


@pytest.mark.parametrize("outlier", [1e6, np.inf, -50])
@pytest.mark.parametrize("in_training", [False, True])
def test_an_outlier_far_beyond_the_bins_is_detected(outlier, in_training):
    X = np.random.default_rng(0).normal(size=(3000, 1))
    model = fit_forest(np.vstack([X, [[outlier]] * 5]) if in_training else X, max_bins=32)
    assert model.predict([[outlier], [0]]).tolist() == [-1, 1]
    if in_training:  # a quantile bin would not separate it from the most extreme inliers
        assert model.score_samples([[outlier]]) < model.score_samples(X).min()
    else:
        reference = (
            sklearn.ensemble.IsolationForest(random_state=0).fit(X).score_samples([[np.clip(outlier, -1e9, 1e9)]])
        )
        assert model.score_samples([[outlier]]) == pytest.approx(reference, abs=0.05)


@pytest.mark.parametrize("max_bins", [4, 255, 60_000])
def test_binned_trees_reproduce_the_training_leaf_counts(max_bins, table, monkeypatch):
    monkeypatch.setattr("dask_ensembles.forest.isolation.MIN_BINS", 2)
    rows = table[:200].assign(grade=pd.Categorical.from_codes(table["count"][:200] % 4 - 1, [*"cab"], ordered=True))
    model = fit_forest(rows, 10, max_bins=max_bins)
    aggregator = model.ensemble_.aggregator
    assert max(len(feature.edges) for feature in aggregator.schema.features) < max_bins
    for tree in get_trees(model):
        assert compute_tree_depth(tree) <= 8
        model.ensemble_ = Ensemble(
            aggregator, [tree._replace(values=np.arange(len(tree.values), dtype=float)[:, None] / 9)]
        )
        leaves = np.round(-9 * np.log2(-model.score_samples(rows))).astype(int)
        np.testing.assert_array_equal(np.bincount(leaves), tree.leaf_weights)


def test_rare_and_unseen_categories_and_rare_nulls_are_abnormal():
    X = pd.DataFrame({"town": np.repeat([*"abc"], [500, 480, 20]), "x": np.tile([1.0] * 49 + [np.nan], 20)})
    scores = fit_forest(X).score_samples(pd.DataFrame({"town": [*"acza"], "x": [1, 1, 1, np.nan]}))
    assert (scores[1:] < scores[0] - 0.05).all()


def test_contamination_sets_the_fraction_of_outliers(tmp_path):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(4000, 4))).add_prefix("f")
    model = fit_forest(shards := write_shards(tmp_path, *split_frame(X, 3)), contamination=0.05)
    np.testing.assert_array_equal(model.decision_function(X), model.score_samples(X) - model.offset_)
    frame = model.predict_frame(shards).compute()
    assert list(frame) == ["prediction", "score"]
    assert (frame.prediction == -1).sum() == (frame.score < 0).sum() == pytest.approx(200, abs=1)


def test_zero_weight_rows_are_ignored():
    X = np.random.default_rng(0).normal(size=(2000, 2)) + np.repeat([0, 10], 1000)[:, None]
    model = IsolationForest(contamination=0.1, random_state=0).fit(X, sample_weight=np.repeat([3, 0], 1000))
    assert (model.predict(X) == -1).reshape(2, -1).mean(axis=1) == pytest.approx([0.1, 1], abs=0.002)


def test_target_column_is_dropped_and_evaluate_raises(table):
    model = IsolationForest(5).fit(table, "y")
    assert "y" not in model.feature_names_in_
    with pytest.raises(InputError, match="no target"):
        model.evaluate(table, "count")
    assert fit_forest(np.ones((1, 2)), 5).score_samples([[3, 4]]) == -0.5
