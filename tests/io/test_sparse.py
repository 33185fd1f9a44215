"""Sparse matrices give the same models as dense ones, without being densified."""

import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from dask_ensembles import GradientBoostingClassifier, GradientBoostingRegressor, RandomForestRegressor, load
from dask_ensembles.features import profiling
from tests.support import assert_same_model, fit_in_process, write_shards


def make_sparse_data(n_rows, n_columns, density, seed=0):
    rng = np.random.default_rng(seed)
    X = sparse.random_array(
        (n_rows, n_columns), density=density, rng=rng, data_sampler=rng.standard_normal, format="csr"
    )
    return X, X[:, :30] @ rng.normal(size=30) + rng.normal(0, 0.05, n_rows)


@pytest.mark.parametrize("parameters", [{}, {"subsample": 0.4, "colsample_bytree": 0.5, "max_leaf_nodes": 9}])
def test_sparse_and_dense_blocks_give_the_same_model(parameters, client, tmp_path, monkeypatch):
    X, y = make_sparse_data(1500, 60, 0.05)
    X = sparse.hstack([X, np.c_[y + np.sin(np.arange(1500)), np.arange(1500) % 3]], format="csr")
    X.data[::17] = np.nan

    def make_model():
        return GradientBoostingRegressor(6, min_samples_leaf=3, categorical_features=[61], random_state=0, **parameters)

    make_model().fit(X, y).save(tmp_path / "m")
    others = [
        load(tmp_path / "m"),
        make_model().fit(X.toarray(), y),
        make_model().fit(da.from_array(sparse.csr_matrix(X), (400, -1), asarray=False), y),
    ]
    assert sum(feature.sparse for feature in others[0].ensemble_.aggregator.schema.features) == 60
    monkeypatch.setattr(profiling, "MIN_SPARSE_FEATURES", 10**6)
    dense = fit_in_process(make_model(), X.toarray(), y)
    for other in others:
        assert_same_model(other, dense)
        for matrix in (X.tocoo(), X.toarray()):
            np.testing.assert_array_equal(other.predict(matrix), dense.predict(X))


def test_one_hot_columns_in_files_are_kept_sparse(tmp_path):
    category = np.arange(2000) % 50
    frame = pd.get_dummies(pd.Series(category), prefix="is").assign(y=category % 7 == 0)
    model = GradientBoostingClassifier(5, max_depth=8, learning_rate=1).fit(write_shards(tmp_path, frame), "y")
    assert model.ensemble_.aggregator.schema.n_words == 0
    assert model.score(tmp_path, "y") == 1


def test_rare_values_of_a_wide_table_get_bin_edges(monkeypatch):
    monkeypatch.setattr(profiling, "SAMPLE_ELEMENTS", 50_000)
    X, y = make_sparse_data(60_000, 40, 0.005)
    models = [RandomForestRegressor(1, max_depth=2, random_state=0).fit(matrix, y) for matrix in (X, X.toarray())]
    assert_same_model(*models)
    assert min(feature.n_bins for feature in models[0].ensemble_.aggregator.schema.features) > 200


def test_sampled_sparse_and_dense_matrices_get_the_same_bin_edges(monkeypatch):
    monkeypatch.setattr(profiling, "SAMPLE_ELEMENTS", 10_000)
    X, y = make_sparse_data(9_000, 40, 0.05)
    X.data = np.where(X.indices % 2, X.data.round(), X.data)
    X.data[::13] = np.nan
    X = sparse.hstack([X, np.c_[np.ones(9_000), np.arange(9_000) % 255 + 1, np.zeros(9_000)]], format="csr")
    assert_same_model(*(GradientBoostingRegressor(2).fit(matrix, y) for matrix in (X, X.toarray())))


@pytest.mark.slow
def test_large_matrix_is_never_densified():
    X, y = make_sparse_data(100_000, 10_000, 0.001)
    GradientBoostingRegressor(1).fit(X[:2000, :99], y[:2000]).predict(X[:99, :99])
    tracemalloc.start()
    model = GradientBoostingRegressor(5, min_samples_leaf=5).fit(X, y)
    assert model.score(X, y) > 0.05
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.5 * np.prod(X.shape)
