"""Quantile, absolute-error and Huber losses converge when many targets are equal."""

import numpy as np
import pytest

from dask_ensembles import GradientBoostingRegressor
from tests.estimators.test_checkpoints import interrupt_fit
from tests.support import assert_same_model


def make_segments(segment_count, row_count, lower_fraction):
    """Return features, targets that equal the segment's mode or are 1 below it, and each row's mode."""
    rng = np.random.default_rng(1)
    segments = rng.integers(0, segment_count, row_count)
    modes = 2.0 * rng.permutation(segment_count)[segments]
    return np.c_[segments, rng.normal(size=row_count)], modes - (rng.random(row_count) < lower_fraction), modes


@pytest.mark.parametrize(("segment_count", "row_count"), [(3, 1_500), (20, 12_000)])
@pytest.mark.parametrize(
    ("parameters", "lower_fraction"),
    [
        ({"loss": "quantile", "quantile": 0.9}, 0.3),
        ({"loss": "quantile", "quantile": 0.1}, 0.0),
        ({"loss": "absolute_error"}, 0.2),
        ({"loss": "huber", "huber_delta": 1e-4}, 0.2),
    ],
)
def test_every_segment_reaches_its_quantile(parameters, lower_fraction, segment_count, row_count):
    X, y, modes = make_segments(segment_count, row_count, lower_fraction)
    predictions = GradientBoostingRegressor(100, random_state=0, **parameters).fit(X, y).predict(X)
    assert np.quantile(np.abs(predictions - modes), 0.95) < 0.1


def test_huber_delta_ignores_rounding_of_the_median():
    X = np.arange(1000.0)[:, None]
    y = np.where(X[:, 0] < 950, 0.1, 3.1)
    model = GradientBoostingRegressor(100, loss="huber").fit(X, y)
    assert model.settings_["huber_delta"] == pytest.approx(3)
    assert np.quantile(np.abs(model.predict(X) - y), 0.99) < 0.01


def test_resumed_fit_uses_the_same_smoothing(tmp_path):
    X, y, _ = make_segments(5, 500, 0.3)
    model = GradientBoostingRegressor(10, loss="quantile", quantile=0.8, random_state=0, checkpoint=tmp_path / "c")
    interrupt_fit(model, X, y)
    assert_same_model(model.fit(X, y), GradientBoostingRegressor(**model.get_params()).fit(X, y))
