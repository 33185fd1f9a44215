import numpy as np
import pandas as pd
import pytest

from dask_ensembles import GradientBoostingClassifier, GradientBoostingRegressor, InputError, load
from dask_ensembles.boosting.target_encoding.encoder import OrderedTargetEncoder
from tests.estimators.test_checkpoints import interrupt_fit
from tests.support import assert_same_model, fit_in_process, split_frame, write_shards


def make_visits(n_rows, seed=0):
    """Return rows whose target depends on the user and the (shop, day) pair, but not on shop or day alone."""
    effect_rng, rng = np.random.default_rng(99), np.random.default_rng(seed)
    user, shop, day = (rng.integers(0, n, n_rows) for n in (500, 40, 7))
    pairs = effect_rng.normal(0, 1.5, (40, 7))
    signal = effect_rng.normal(size=500)[user] + (pairs - pairs.mean(axis=0) - pairs.mean(axis=1)[:, None])[shop, day]
    frame = pd.DataFrame({"user": user, "shop": shop, "day": day}).astype(str)
    return frame.assign(y=signal + rng.logistic(size=n_rows) > 0)


def test_target_encodings_and_crosses_outperform_native_splits():
    auto, native = (
        GradientBoostingClassifier(60, categorical_encoding=name, random_state=0) for name in ("auto", "native")
    )
    losses = [
        model.fit(make_visits(6000), "y").evaluate(make_visits(6000, seed=1))["log_loss"] for model in (auto, native)
    ]
    assert losses[0] < 0.97 * losses[1]
    assert auto.settings_["target_statistics"][:3] == [["user"], ["shop"], ["shop", "day"]]
    assert native.settings_["target_statistics"] == []


@pytest.mark.parametrize("rows_per_id", [1, 2, 4])
@pytest.mark.filterwarnings("ignore:.*looks like an id")
def test_ids_with_a_random_target_score_like_the_baseline(rows_per_id):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"id": (np.arange(8000) // rows_per_id).astype(str), "x": rng.normal(size=8000)})
    noise = rng.random(8000) < 0.5
    model = GradientBoostingClassifier(30, max_depth=3, random_state=0).fit(X[["id"]], noise)
    assert model.evaluate(X[["id"]], rng.permutation(noise))["log_loss"] == pytest.approx(np.log(2), abs=0.01)
    assert model.training_loss_[-1, 1] == pytest.approx(np.log(2), abs=0.01)
    assert model.fit(X, noise ^ ((X.x > 0) & noise)).feature_importances_[0] < 0.02


@pytest.mark.parametrize("time_column", [None, "when"])
def test_encoding_excludes_the_rows_label_and_later_labels(time_column, monkeypatch):
    frame, encoded, encode = (
        make_visits(2000)[["shop", "y"]].assign(when=np.arange(2000)[::-1]),
        [],
        OrderedTargetEncoder.__call__,
    )
    monkeypatch.setattr(
        "dask_ensembles.boosting.target_encoding.encoder.compute_quantile_edges",
        lambda values, n: np.linspace(0, max(values.max(), 1), n)[1:],
    )
    monkeypatch.setattr(
        OrderedTargetEncoder, "__call__", lambda *arguments: (encoded.append(encode(*arguments)), encoded[-1])[1]
    )
    pair = [frame.index[(frame.shop == "7") & (frame.y == label)][3] for label in (True, False)]
    for labels in (frame.y, frame.y ^ frame.index.isin([pair[0], frame.index[~frame.y & (frame.shop == "8")][0]])):
        fit_in_process(
            GradientBoostingClassifier(1, time_column=time_column, random_state=0),
            frame.assign(y=labels),
            "y",
            features=["shop"],
        )
    changed = np.flatnonzero((encoded[0] != encoded[1]).any(axis=0) & (frame.shop == "7"))
    assert len(changed)
    assert pair[0] not in changed
    assert not time_column or changed.max() < pair[0]


def test_resumed_and_warm_started_fits_are_identical(client, tmp_path):
    frame = make_visits(3000).assign(when=np.arange(3000), w=np.arange(3000) % 3)
    frame["y"] = frame.y + (frame.day == "1").astype(int)

    def make_model(n_estimators=6, **options):
        return GradientBoostingClassifier(n_estimators, max_depth=3, time_column="when", random_state=0, **options)

    reference, path = (
        fit_in_process(make_model(), frame, "y", "w"),
        write_shards(tmp_path / "d", *split_frame(frame, 5)),
    )
    interrupt_fit(make_model(checkpoint=tmp_path / "c"), frame, "y", "w")
    make_model(2, warm_start=True).fit(path, "y", "w").save(tmp_path / "m")
    for other in (make_model(checkpoint=tmp_path / "c"), load(tmp_path / "m").set_params(n_estimators=6)):
        assert_same_model(other.fit(path, "y", "w"), reference)
        np.testing.assert_array_equal(other.predict_proba(path).compute(), reference.predict_proba(frame))


def test_warm_start_on_new_rows_preserves_earlier_predictions():
    model, other = GradientBoostingRegressor(5, warm_start=True).fit(make_visits(3000), "y"), make_visits(3000, seed=1)
    before = model.predict(other)
    np.testing.assert_array_equal(
        list(model.set_params(n_estimators=9).fit(other, "y").staged_predict(other))[4], before
    )


def test_the_time_column_is_checked():
    for parameters, message in (({}, "holds text"), ({"categorical_encoding": "native"}, "disables")):
        with pytest.raises(InputError, match=message):
            GradientBoostingClassifier(1, time_column="day", **parameters).fit(make_visits(100), "y")


def test_effects_that_a_target_mean_cannot_represent_are_learned():
    rng = np.random.default_rng(0)
    category, x = rng.integers(0, 50, 4000), rng.normal(size=4000)
    X = pd.DataFrame({"category": category.astype(str), "x": x, "when": 0})
    assert GradientBoostingClassifier(10).fit(X, category % 20).score(X, category % 20) == 1
    assert GradientBoostingRegressor(40).fit(X, (-1) ** category * x).score(X, (-1) ** category * x) > 0.9
    X["category"] = (category := rng.integers(0, 300, 4000)).astype(str)
    assert GradientBoostingRegressor(40, time_column="when").fit(X, category % 2).score(X, category % 2) > 0.9
