import random
from types import SimpleNamespace

import dask
import pytest
from distributed import Client

from dask_ensembles import GradientBoostingClassifier, RandomForestClassifier
from tests.support import make_mixed_table, start_local_cluster


@pytest.fixture(autouse=True)
def _distribute_small_data():
    with dask.config.set({"ensembles.min-partition-rows": 100, "ensembles.small-input-cells": 0}):
        yield


@pytest.fixture(autouse=True)
def _fix_drawn_seeds(monkeypatch):
    monkeypatch.setattr("dask_ensembles.fit_context.secrets", SimpleNamespace(randbits=random.Random(0).getrandbits))


@pytest.fixture(scope="session")
def _shared_cluster():
    with start_local_cluster(2) as cluster:
        yield cluster


@pytest.fixture
def client(_shared_cluster):
    """A client of two one-thread worker processes. The cluster is shared, so tests must not change it."""
    with Client(_shared_cluster) as client:
        yield client


@pytest.fixture(params=["boosting", "forest"])
def make_classifier(request):
    """A factory of small classifiers, for boosting and for forests, with sampling enabled."""

    def make_classifier(**parameters):
        parameters = {"n_estimators": 6, "random_state": 3, "verbose": False, **parameters}
        if request.param == "forest":
            return RandomForestClassifier(**parameters)
        return GradientBoostingClassifier(
            **{"subsample": 0.7, "max_features": 0.7, "min_samples_leaf": 3, **parameters}
        )

    return make_classifier


@pytest.fixture
def table():
    return make_mixed_table(2_000)
