"""Rows with zero sample weight or class weight do not contribute to the schema."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

from dask_ensembles import (
    AdaBoostClassifier,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    RandomForestClassifier,
    VotingClassifier,
)


def describe_schema(model):
    return [
        (
            feature.name,
            feature.logical_type,
            feature.edges.tolist(),
            feature.categories and feature.categories.to_pylist(),
            feature.sparse,
        )
        for feature in model.ensemble_.aggregator.schema.features
    ]


def make_frame(row_count=1200):
    """Rows with the label "ignored" have separate values in every column."""
    rng = np.random.default_rng(0)
    labels = rng.choice(["no", "yes", "ignored"], row_count)
    is_ignored = labels == "ignored"
    categories = np.where(is_ignored, "z", rng.choice(["a", "b"], row_count))
    return pd.DataFrame(
        {
            "continuous": rng.random(row_count) + 10 * is_ignored + (labels == "yes"),
            "discrete": rng.integers(0, 3, row_count) + 0.5 * is_ignored,
            "text": categories,
            "dictionary": pd.Categorical(categories),
            "otherwise_missing": np.where(is_ignored, 1.0, np.nan),
            "y": labels,
        }
    )


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: GradientBoostingClassifier(1),
        lambda: AdaBoostClassifier(1),
        lambda: RandomForestClassifier(1),
        lambda: VotingClassifier([RandomForestClassifier(1)]),
    ],
    ids=["boosting", "adaboost", "forest", "voting"],
)
def test_zero_sample_weight_equals_dropping_the_rows(make_model):
    frame = make_frame()
    is_kept = frame.y != "ignored"
    expected = describe_schema(make_model().fit(frame[is_kept], "y"))
    assert describe_schema(make_model().fit(frame, "y", is_kept * 1.0)) == expected


@pytest.mark.parametrize("estimator_class", [GradientBoostingClassifier, RandomForestClassifier])
def test_zero_class_weight_equals_dropping_the_rows(estimator_class):
    frame = make_frame()
    model = estimator_class(1, class_weight={"ignored": 0}).fit(frame, "y")
    assert describe_schema(model) == describe_schema(estimator_class(1).fit(frame[frame.y != "ignored"], "y"))
    assert model.classes_.tolist() == ["ignored", "no", "yes"]


def test_string_views_are_filtered():
    table = pa.table({"text": pa.array(["a", "b", "z"] * 20, pa.string_view())})
    model = GradientBoostingRegressor(1).fit(table, np.arange(60.0), np.tile([1.0, 1.0, 0.0], 20))
    assert describe_schema(model)[0][3] == [b"a", b"b"]


def test_zero_weight_rows_do_not_shrink_the_sample(monkeypatch):
    monkeypatch.setattr("dask_ensembles.features.profiling.SAMPLE_ROWS", (500, 500))
    X, weights = np.random.default_rng(0).random((20_000, 1)), np.arange(20_000) % 50 == 0
    expected = describe_schema(GradientBoostingRegressor(1).fit(X[weights], X[weights, 0]))
    assert describe_schema(GradientBoostingRegressor(1).fit(X, X[:, 0], weights * 1.0)) == expected


def test_sparse_matrices_exclude_zero_weight_rows():
    X, is_kept = scipy.sparse.random_array((900, 40), density=0.05, rng=0, format="csr"), np.arange(900) % 3 > 0
    target = np.arange(900.0)
    expected = describe_schema(GradientBoostingRegressor(1).fit(X[is_kept], target[is_kept]))
    assert describe_schema(GradientBoostingRegressor(1).fit(X, target, is_kept * 1.0)) == expected


def test_a_warm_start_adds_no_bins_for_zero_weight_rows():
    frame = make_frame()
    is_kept = frame.y != "ignored"
    model = GradientBoostingRegressor(1, warm_start=True).fit(frame[is_kept], "continuous")
    expected = describe_schema(model)
    assert describe_schema(model.set_params(n_estimators=2).fit(frame, "continuous", is_kept * 1.0)) == expected


def test_shared_bins_exclude_a_class_only_if_every_member_does():
    frame, weighted = make_frame(), RandomForestClassifier(1, class_weight={"ignored": 0})
    for other, expected in ((weighted, [b"a", b"b"]), (RandomForestClassifier(1), [b"a", b"b", b"z"])):
        model = VotingClassifier([("first", weighted), ("second", other)]).fit(frame, "y")
        assert describe_schema(model)[2][3] == expected
