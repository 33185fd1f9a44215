"""`cross_validate` and `CrossValidator`."""

import gc

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import mean_absolute_error

from dask_ensembles import (
    BaggingRegressor,
    CrossValidator,
    GradientBoostingRegressor,
    InputError,
    RandomForestRegressor,
    StackingClassifier,
    VotingRegressor,
    cross_validate,
)
from dask_ensembles.io.parquet import ParquetFragment
from dask_ensembles.runtime import local
from dask_ensembles.training_data import folds
from tests.meta.members import RecordingRegressor, make_boosting, make_forest
from tests.runtime.faults import is_cluster_clean
from tests.support import split_frame, wait_until, write_shards


def get_fold_rows(validator, n_rows):
    """Return each fold's row indices, for data whose first column is the row index."""
    result = validator.evaluate(VotingRegressor([RecordingRegressor()]), return_estimators=True)
    return [
        np.setdiff1d(np.arange(n_rows), model.estimators_[0].X_.iloc[:, 0]).astype(int) for model in result.estimators
    ]


def add_row_index(table):
    return pd.concat([pd.DataFrame({"row_index": np.arange(len(table))}), table], axis=1)


def test_each_fold_equals_a_fit_with_no_weight_on_it(table):
    # Folds share the bins of all rows, so each feature value must occur in every fold for the bins to be equal.
    table = table.assign(shop=(np.arange(2000) * 7 % 100).astype(str), gappy=table.gappy.round().clip(-1, 1))
    table, features = add_row_index(table.assign(w=np.arange(2000) % 3 + 1.0)), ["gappy", "town", "shop", "y"]
    model = GradientBoostingRegressor(5, learning_rate=0.3, early_stopping=True, random_state=1)
    with CrossValidator(model, table, "x", "w", cv=3) as validator:
        fold_rows = get_fold_rows(validator, len(table))
    result = cross_validate(model, table, "x", "w", cv=3, features=features)
    np.testing.assert_array_equal(np.sort(np.concatenate(fold_rows)), table.row_index)
    predicted = np.empty(len(table))
    for rows, mae in zip(fold_rows, result["mae"], strict=True):
        model.fit(table.assign(w=table.w * ~table.row_index.isin(rows)), "x", "w", features=features)
        assert model.ensemble_.aggregator.schema.target_encodings
        predicted[rows] = model.predict(table.iloc[rows])
        assert mae == pytest.approx(mean_absolute_error(table.x[rows], predicted[rows], sample_weight=table.w[rows]))
    assert result.pooled["mae"] == pytest.approx(mean_absolute_error(table.x, predicted, sample_weight=table.w))
    assert "2,000 rows held out, in 3 folds" in repr(result)


@pytest.mark.parametrize("model_class", [GradientBoostingRegressor, RandomForestRegressor])
def test_no_held_out_target_reaches_a_folds_model(model_class, table):
    table = add_row_index(table.assign(shop=(np.arange(2000) * 7 % 300).astype(str)))
    model = model_class(
        5, **({"learning_rate": 0.3, "early_stopping": True} if model_class is GradientBoostingRegressor else {})
    )
    with CrossValidator(model, table, "x", cv=2) as validator:
        rows, first = get_fold_rows(validator, len(table))[0], validator.evaluate(return_estimators=True)
    corrupted = table.assign(x=table.x.mask(table.row_index.isin(rows), -3 * table.x + 1))
    second = cross_validate(model, corrupted, "x", cv=2, return_estimators=True)
    np.testing.assert_array_equal(first.estimators[0].predict(table), second.estimators[0].predict(table))
    assert not np.allclose(first.estimators[1].predict(table), second.estimators[1].predict(table))


def test_a_folds_bootstrap_has_one_draw_per_training_row(table):
    result = cross_validate(BaggingRegressor(None, 1), table, "x", cv=4, return_estimators=True)
    assert [model.max_samples_ for model in result.estimators] == [1500] * 4


def test_folds_are_stratified_by_default():
    y = np.random.default_rng(0).permutation(np.repeat([0, 1], [900, 100]))
    stratified, unstratified = (
        cross_validate(make_forest(), np.zeros((1000, 1)), y, stratify=stratify) for stratify in (None, False)
    )
    assert stratified["accuracy"].tolist() == [0.9] * 5
    assert unstratified.to_frame().rows.tolist() == [200] * 5
    assert len(set(unstratified["accuracy"])) > 1


@pytest.mark.parametrize(("n_groups", "max_balanced_groups"), [(5, 4096), (200, 10)])
def test_no_group_is_in_two_folds(n_groups, max_balanced_groups, table, monkeypatch):
    monkeypatch.setattr(folds, "MAX_BALANCED_GROUPS", max_balanced_groups)
    groups = np.arange(len(table)) % n_groups
    with CrossValidator(RandomForestRegressor(), add_row_index(table), "x", groups=groups) as validator:
        fold_groups = [set(groups[rows]) for rows in get_fold_rows(validator, len(table))]
    assert all(fold_groups)
    assert sum(map(len, fold_groups)) == len(set.union(*fold_groups)) == n_groups


def test_a_search_reads_the_files_no_more_than_one_fit_does(table, tmp_path, monkeypatch):
    shards, reads, read = write_shards(tmp_path, *split_frame(table, 3)), [], ParquetFragment.read_batches
    monkeypatch.setattr(ParquetFragment, "read_batches", lambda *args: reads.append(1) or read(*args))
    make_boosting().fit(shards, "y")
    reads_per_fit = len(reads)
    with CrossValidator(make_boosting(), shards, "y", cv=3) as validator:
        initial_bytes = local._memory_tracker.used_bytes
        losses = [validator.evaluate(max_depth=depth).pooled["log_loss"] for depth in (1, 3, 1)]
        gc.collect()
        assert local._memory_tracker.used_bytes <= initial_bytes
    assert losses[0] == losses[2] > losses[1]
    assert len(reads) == 2 * reads_per_fit


@pytest.mark.parametrize("options", [pytest.param({}, marks=pytest.mark.slow), {"groups": "count"}])
def test_a_cluster_gives_the_same_metrics(options, table, client):
    model = StackingClassifier([make_boosting(n_estimators=2), make_forest(n_estimators=2)], cv=0.5)
    with dask.config.set({"ensembles.small-input-cells": 10**9, "ensembles.min-partition-rows": 10**9}):
        expected = cross_validate(model, table, "y", cv=2, **options)
    with dask.config.set({"ensembles.min-partition-rows": 600}):
        actual = cross_validate(model, dd.from_pandas(table, npartitions=3), "y", cv=2, **options)
    pd.testing.assert_frame_equal(actual.to_frame(), expected.to_frame(), rtol=1e-12)
    wait_until(lambda: is_cluster_clean(client))


def test_exposure_reaches_the_held_out_predictions():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": np.zeros(2000), "years": rng.uniform(1, 100, 2000)})
    model = GradientBoostingRegressor(2, learning_rate=0.1, loss="poisson")
    assert cross_validate(model, frame, rng.poisson(frame.years), exposure="years", cv=2).pooled["r2"] > 0.9


def test_invalid_parameters_raise_descriptive_errors(table):
    for model, options, message in (
        (LogisticRegression(), {}, "of this package"),
        (make_forest(), {"cv": 1}, "cv must be"),
        (make_forest(), {"exposure": "x"}, "takes no exposure"),
        (make_forest(), {"groups": "count", "stratify": True}, "stratify=True needs"),
        (make_forest(), {"groups": np.arange(2000) % 3}, "only 3 groups"),
    ):
        with pytest.raises(InputError, match=message):
            cross_validate(model, table, "y", **options)
    with CrossValidator(GradientBoostingRegressor(), table, "x") as validator:
        with pytest.raises(InputError, match="another max_bins"):
            validator.evaluate(max_bins=9)
        with pytest.raises(InputError, match="at least 0"):
            validator.evaluate(loss="poisson")
    with pytest.raises(InputError, match="closed"):
        validator.evaluate()
