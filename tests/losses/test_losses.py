"""Losses and offsets."""

import importlib

import dask.array as da
import dask.dataframe as dd
import lightgbm
import numpy as np
import pandas as pd
import pytest
import sklearn.ensemble
from scipy import special
from sklearn import metrics

from dask_ensembles import ClusterError, GradientBoostingClassifier, GradientBoostingRegressor, InputError, load
from dask_ensembles.boosting.leaf_refit import AbsoluteError, HuberLoss, PinballLoss
from dask_ensembles.losses.classification import ExponentialLoss
from dask_ensembles.losses.regression import TweedieLoss
from tests.boosting.test_oracles import STUMPS, make_discrete_data
from tests.support import assert_same_model, fit_in_process, get_public_data_path, split_frame, write_shards


@pytest.fixture
def claims():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"age": rng.integers(18, 80, 3000), "kind": rng.choice([*"abc"], 3000), "years": rng.random(3000)}
    )
    return frame.assign(n=rng.poisson(frame.years * np.where(frame.age < 30, 3, 1)))


@pytest.mark.parametrize(
    "loss",
    [
        TweedieLoss(1),
        TweedieLoss(1.4),
        TweedieLoss(2),
        ExponentialLoss(2),
        PinballLoss(0.8),
        AbsoluteError(),
        HuberLoss(delta=0.7),
    ],
)
def test_derivatives_are_those_of_the_loss(loss):
    rng, step = np.random.default_rng(0), 1e-4
    scores, targets = (
        rng.normal(size=(1, 200)),
        rng.integers(0, 2, 200) if isinstance(loss, ExponentialLoss) else rng.gamma(2, size=200),
    )
    loss.compute_gradients(scores, targets, derivatives := np.empty((1, 200, 2), np.float32))
    below, at, above = (loss.compute_row_losses(scores + shift, targets) for shift in (-step, 0, step))
    np.testing.assert_allclose(derivatives[0, :, 0], (above - below) / 2 / step, atol=1e-5, rtol=1e-5)
    if not isinstance(loss, PinballLoss):
        np.testing.assert_allclose(derivatives[0, :, 1], (above - 2 * at + below) / step**2, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("parameters", "oracle"),
    [
        ({"loss": "poisson"}, metrics.mean_poisson_deviance),
        ({"loss": "gamma"}, metrics.mean_gamma_deviance),
        ({"loss": "tweedie", "tweedie_power": 1.2}, lambda *pair: metrics.mean_tweedie_deviance(*pair, power=1.2)),
        ({"loss": "quantile", "quantile": 0.9}, lambda *pair: metrics.mean_pinball_loss(*pair, alpha=0.9)),
        ({"loss": "absolute_error"}, metrics.mean_absolute_error),
        ({"loss": "huber", "huber_delta": 0.5}, lambda y, predicted: special.huber(0.5, y - predicted).mean()),
    ],
)
def test_each_loss_decreases_and_is_independent_of_the_runtime(parameters, oracle, client, tmp_path):
    X, y, weights = make_discrete_data(0)
    frame = pd.DataFrame(X, columns=[*"abcdef"]).assign(y=np.exp(y), w=weights)

    def make_model():
        return GradientBoostingRegressor(
            4, learning_rate=0.5, subsample=0.4, sampling="goss", random_state=0, **parameters
        )

    fitted = fit_in_process(make_model(), frame, "y", "w", eval_set=[(frame, frame.y)])
    [curve] = fitted.evals_result_["validation_0"].values()
    assert curve[-1] == pytest.approx(oracle(frame.y, fitted.predict(frame)))
    assert curve[-1] < 0.7 * curve[0]
    assert_same_model(make_model().fit(write_shards(tmp_path, *split_frame(frame, 5)), "y", "w"), fitted)


@pytest.mark.parametrize("quantile", [0.1, 0.5, 0.75])
def test_a_leaf_is_the_weighted_quantile_of_its_rows(quantile):
    X, y, weights = make_discrete_data(1)
    y, model = 1e9 + y, GradientBoostingRegressor(1, loss="quantile", quantile=quantile, learning_rate=1, max_depth=3)
    predicted = model.fit(X, y, weights).predict(X)
    assert model.ensemble_.aggregator.baseline[0] == pytest.approx(
        np.quantile(y, quantile, weights=weights, method="inverted_cdf"), abs=1e-5
    )
    values = np.unique(predicted)
    assert len(values) > 4
    for value, rows in ((value, predicted == value) for value in values):
        assert value == pytest.approx(
            np.quantile(y[rows], quantile, weights=weights[rows], method="inverted_cdf"), abs=1e-5
        )


@pytest.mark.parametrize("loss", ["absolute_error", "huber"])
def test_robust_losses_ignore_outliers(loss):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, (400, 1))
    clean = x[:, 0] * np.sin(x[:, 0]) / 3
    y = clean + rng.normal(0, 0.3, 400) + (rng.random(400) < 0.05) * rng.choice([-1, 1], 400) * rng.uniform(10, 30, 400)
    model = GradientBoostingRegressor(300, loss=loss, max_depth=2, min_samples_leaf=5).fit(x, y)
    assert metrics.root_mean_squared_error(clean, model.predict(x)) < (0.16 if loss == "absolute_error" else 0.45)


def test_poisson_equals_scikit_learn():
    X, y, _ = make_discrete_data(2)
    counts, parameters = (
        np.random.default_rng(0).poisson(np.exp(y)),
        {"loss": "poisson", "max_depth": 3, "l2_regularization": 1},
    )
    reference = sklearn.ensemble.HistGradientBoostingRegressor(max_iter=8, **parameters).fit(X, counts)
    np.testing.assert_allclose(
        GradientBoostingRegressor(8, max_delta_step=None, **parameters).fit(X, counts).predict(X),
        reference.predict(X),
        rtol=1e-5,
    )


def test_exponential_loss_gives_probabilities():
    x, y = np.repeat([[0.0], [1]], 100, axis=0), np.append(np.arange(100) < 20, np.arange(100) < 70)
    model = GradientBoostingClassifier(40, loss="exponential", **STUMPS).fit(x, y)
    np.testing.assert_allclose(model.predict_proba([[0], [1]])[:, 1], [0.2, 0.7], atol=1e-5)


def test_custom_loss_equals_the_built_in_loss(client, tmp_path):
    X, y, weights = make_discrete_data(0)
    custom = GradientBoostingRegressor(5, loss=lambda y, scores: (scores - y, 1)).fit(X, y, weights)
    expected = GradientBoostingRegressor(5).fit(X, y, weights, base_margin=0).predict(X, base_margin=0)
    custom.save(tmp_path / "m")
    np.testing.assert_array_equal(load(tmp_path / "m").predict(X), expected)

    def compute_softmax_derivatives(y, scores):
        probabilities = special.softmax(scores, axis=1)
        return probabilities - np.eye(3)[y], 1.5 * probabilities * (1 - probabilities)

    labels, zeros = np.digitize(y, [0.3, 1]), np.zeros((len(y), 3))
    expected_probabilities = (
        GradientBoostingClassifier(3, max_depth=2).fit(X, labels, base_margin=zeros).predict_proba(X, base_margin=zeros)
    )
    np.testing.assert_allclose(
        GradientBoostingClassifier(3, max_depth=2, loss=compute_softmax_derivatives).fit(X, labels).predict_proba(X),
        expected_probabilities,
        atol=1e-5,
    )
    with pytest.raises(InputError, match="must return gradients and hessians"):
        GradientBoostingRegressor(1, loss=lambda y, scores: 1 / 0).fit(X, y)


def test_custom_loss_does_not_stop_early_on_an_unrelated_metric(claims):
    model = GradientBoostingRegressor(30, loss=lambda y, scores: (np.exp(scores) - y, np.exp(scores)))
    assert model.fit(claims, "n", eval_set=[claims]).n_estimators_ == 30


def test_module_missing_on_the_workers_raises_and_kills_no_worker(client, claims, tmp_path, monkeypatch):
    (tmp_path / "custom_losses.py").write_text("def squared(y, scores): return scores - y, 1")
    monkeypatch.syspath_prepend(tmp_path)
    workers, loss = client.nthreads(), importlib.import_module("custom_losses").squared
    with pytest.raises(ClusterError, match="No module named 'custom_losses'"):
        GradientBoostingRegressor(1, loss=loss).fit(claims, "n")
    assert client.nthreads() == workers


def test_log_link_is_invariant_to_the_target_scale(claims):
    models = [GradientBoostingRegressor(30, loss="poisson").fit(claims[["age"]], claims.n * unit) for unit in (1, 1e-9)]
    np.testing.assert_allclose(models[1].predict(claims), 1e-9 * models[0].predict(claims), rtol=0.05)


def test_exposure_accepts_every_input_type(claims, client, tmp_path):
    def make_model():
        return GradientBoostingRegressor(30, loss="poisson", max_depth=1, learning_rate=0.3)

    path, X = write_shards(tmp_path / "d", *split_frame(claims, 3)), claims[["age", "kind"]]
    fitted = fit_in_process(make_model(), claims, "n", exposure="years")
    assert list(fitted.feature_names_in_) == ["age", "kind"]
    fitted.save(tmp_path / "m")
    rates, lazy = load(tmp_path / "m").predict(X, exposure=1.0), dd.from_pandas(claims, npartitions=3)
    np.testing.assert_allclose([rates[X.age < 30].mean(), rates[X.age >= 30].mean()], [3, 1], rtol=0.1)
    for other in (
        make_model().fit(path, "n", exposure="years"),
        make_model().fit(X, claims.n, exposure=claims.years.to_numpy()),
    ):
        assert_same_model(other, fitted)
    for predicted in (
        fitted.predict(claims),
        fitted.predict(X, exposure=claims.years.to_numpy()),
        fitted.predict(path).compute(),
        fitted.predict(lazy[["age", "kind"]], exposure=lazy.years).compute(),
        list(fitted.staged_predict(claims))[-1],
    ):
        np.testing.assert_allclose(predicted, rates * claims.years)
    for without_exposure in (X, lazy[["age", "kind"]], write_shards(tmp_path / "x", X)):
        with pytest.raises(InputError, match="exposure"):
            fitted.predict(without_exposure)


def test_a_base_margin_continues_another_model():
    X, y, _ = make_discrete_data(0)
    for labels in (y > 0.6, np.digitize(y, [0.3, 1])):
        margins = GradientBoostingClassifier(2, max_depth=2).fit(X, labels).decision_function(X)
        continued = GradientBoostingClassifier(3, max_depth=2).fit(X, labels, base_margin=margins)
        expected = GradientBoostingClassifier(5, max_depth=2).fit(X, labels).predict_proba(X)
        np.testing.assert_allclose(
            continued.predict_proba(da.from_array(X, 700), base_margin=margins).compute(), expected
        )
        with pytest.raises(InputError, match="fitted with base_margin"):
            continued.predict(X)


@pytest.mark.parametrize(
    ("parameters", "options", "message"),
    [
        ({"loss": "gamma"}, {}, "'n' is 0 in the data, but this loss needs values above 0"),
        ({}, {"exposure": "years"}, "exposure needs loss="),
        ({"loss": "poisson"}, {"exposure": -np.ones(3000)}, "exposure .* is negative"),
        ({"loss": "poisson"}, {"exposure": "year"}, "did you mean 'years'"),
        ({"loss": "tweedie"}, {"exposure": np.zeros(3000)}, "above 0 where the exposure is 0"),
        ({"quantile": 0.9}, {}, "quantile requires loss='quantile'"),
        ({}, {"base_margin": np.zeros(3000), "eval_set": [([[1]], [1])]}, "must both have base_margin"),
    ],
)
def test_invalid_loss_arguments_raise(claims, parameters, options, message):
    with pytest.raises(InputError, match=message):
        GradientBoostingRegressor(1, **parameters).fit(claims, "n", **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target", "exposure", "parameters", "lightgbm_parameters", "metric"),
    [
        (
            "fremtpl2",
            "ClaimNb",
            "Exposure",
            {"loss": "poisson"},
            {"objective": "poisson"},
            metrics.mean_poisson_deviance,
        ),
        (
            "bemtpl97",
            "amount",
            "expo",
            {"loss": "tweedie"},
            {"objective": "tweedie"},
            lambda *pair: metrics.mean_tweedie_deviance(*pair, power=1.5),
        ),
        (
            "flights",
            "arr_delay",
            None,
            {"loss": "quantile", "quantile": 0.9},
            {"objective": "quantile", "alpha": 0.9},
            lambda *pair: metrics.mean_pinball_loss(*pair, alpha=0.9),
        ),
        (
            "flights",
            "arr_delay",
            None,
            {"loss": "huber", "huber_delta": 30},
            {"objective": "huber", "alpha": 30},
            lambda y, predicted: special.huber(30, y - predicted).mean(),
        ),
    ],
)
def test_real_data_loss_matches_lightgbm(name, target, exposure, parameters, lightgbm_parameters, metric):
    X = pd.read_parquet(get_public_data_path(f"real/{name}.parquet"))
    y, years = X.pop(target).to_numpy(float), X.pop(exposure).to_numpy(float) if exposure else None
    X = X.select_dtypes(exclude=["datetime", "datetimetz"])
    X, test = (
        X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category")),
        np.random.default_rng(0).random(len(X)) < 0.25,
    )
    reference = lightgbm.LGBMRegressor(max_depth=5, num_leaves=32, reg_lambda=1, verbose=-1, **lightgbm_parameters)
    model = GradientBoostingRegressor(100, max_depth=5, **parameters)
    if exposure:
        rate = y[~test].sum() / years[~test].sum()
        expected = (
            reference.fit(X[~test], y[~test], init_score=np.log(rate * years[~test])).predict(X[test])
            * rate
            * years[test]
        )
        predicted = model.fit(X[~test], y[~test], exposure=years[~test]).predict(X[test], exposure=years[test])
    else:
        expected, predicted = (estimator.fit(X[~test], y[~test]).predict(X[test]) for estimator in (reference, model))
    ratio = metric(y[test], predicted) / metric(y[test], expected)
    print(f"{name} {parameters}: {ratio:.4f} of LightGBM's loss")
    assert ratio < 1.01
