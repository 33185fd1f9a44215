"""Warm starts on new values and on rows that overlap the earlier fit's."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

from dask_ensembles import (
    AdaBoostRegressor,
    BaggingRegressor,
    ExtraTreesRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    RandomForestRegressor,
    load,
)
from dask_ensembles.model.ensemble import Ensemble
from dask_ensembles.model.trees import take_first_trees
from tests.estimators.test_checkpoints import interrupt_fit
from tests.model.test_export import predict_with_export
from tests.support import assert_same_model, write_shards

ESTIMATOR_CLASSES = [
    GradientBoostingRegressor,
    RandomForestRegressor,
    ExtraTreesRegressor,
    BaggingRegressor,
    AdaBoostRegressor,
]


def make_batch(index, row_count=1500):
    """Return a batch with new values in every feature; "late" is all-missing in batch 0."""
    rng = np.random.default_rng(index)
    shops, sizes = rng.integers(20 * index, 20 * index + 50, row_count), rng.integers(0, 3 + index, row_count)
    size_names = ["s", "m", "l"] if index == 0 else ["xs", "s", "m", "ml", "l"][-3 - index :]
    frame = pd.DataFrame(
        {
            "time": rng.uniform(index, index + 1, row_count),
            "count": rng.integers(0, 2 + 2 * index, row_count).astype(float),
            "color": rng.choice([f"a{index}", f"b{index}", "c"], row_count),
            "shop": shops.astype(str),
            "size": pd.Categorical.from_codes(sizes, size_names, ordered=True),
            "late": rng.choice(["p", "q"], row_count) if index else None,
        }
    )
    target = (
        3 * frame.time + frame["count"] + 2 * (frame.color == f"a{index}") + shops % 2 + sizes + (frame.late == "p")
    )
    return frame.mask(rng.random(frame.shape) < 0.02).assign(y=target)


def predict_with_first_rounds(model, round_count, frame):
    truncated = model.__copy__()
    aggregator, chunks = model.ensemble_.aggregator, take_first_trees(model.ensemble_.chunks, round_count)
    truncated.ensemble_ = Ensemble(aggregator, chunks)
    is_adaboost = isinstance(model, AdaBoostRegressor)
    return list(model.staged_predict(frame))[round_count - 1] if is_adaboost else truncated.predict(frame)


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_earlier_trees_predict_the_same_after_each_extension(estimator_class, tmp_path):
    probe = pd.concat([make_batch(index).astype({"size": object}) for index in range(3)])
    model = estimator_class(n_estimators=4, max_depth=7, warm_start=True, random_state=0).fit(make_batch(0), "y")
    for index in (1, 2):
        expected, round_count = model.predict(probe), model.n_estimators_
        model.set_params(n_estimators=round_count + 4).fit(make_batch(index), "y").save(tmp_path / "model")
        model = load(tmp_path / "model")
        np.testing.assert_allclose(predict_with_first_rounds(model, round_count, probe), expected, rtol=1e-12)
    size = next(feature for feature in model.ensemble_.aggregator.schema.features if feature.name == "size")
    assert size.categories.to_pylist() == [b"xs", b"s", b"m", b"ml", b"l"]


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
@pytest.mark.parametrize("column", ["time", "count", "color", "late"])
def test_new_trees_split_on_new_values(estimator_class, column):
    first, second = make_batch(0), make_batch(1).dropna()
    effects = {"a1": 1.0, "b1": -1.0, "c": 0.0, "p": 1.0, "q": -1.0}
    target = np.array([effects.get(value, value) for value in second[column]])
    model = estimator_class(n_estimators=1, warm_start=True, random_state=0).fit(first[[column]], first.y / 100)
    assert model.set_params(n_estimators=40).fit(second[[column]], target).score(second[[column]], target) > 0.9


def test_repeated_batches_of_one_distribution_do_not_grow_the_schema():
    rng, model = np.random.default_rng(0), GradientBoostingRegressor(warm_start=True, random_state=0)
    for round_count in range(1, 6):
        X = rng.normal(size=(5000, 2))
        model.set_params(n_estimators=round_count).fit(X, X[:, 0])
    assert [feature.n_bins for feature in model.ensemble_.aggregator.schema.features] == [256, 256]


def test_extension_is_idempotent_and_resumes_from_a_checkpoint(tmp_path):
    def fit_first_batch():
        return GradientBoostingRegressor(3, warm_start=True, random_state=0).fit(make_batch(0), "y")

    second = make_batch(1)
    expected = fit_first_batch().set_params(n_estimators=12).fit(second, "y")
    stepwise = fit_first_batch().set_params(n_estimators=6).fit(second, "y")
    assert_same_model(stepwise.set_params(n_estimators=12).fit(second, "y"), expected)
    resumed = fit_first_batch().set_params(n_estimators=12, checkpoint=tmp_path / "checkpoint")
    interrupt_fit(resumed, second, "y", after_trees=7)
    assert_same_model(resumed.fit(second, "y"), expected)


def test_sparse_features_are_extended():
    first = scipy.sparse.random_array((6000, 40), density=0.06, rng=0, format="csr")
    second = first * 5
    target = second[:, [0]].toarray()[:, 0]
    model = GradientBoostingRegressor(3, learning_rate=0.5, warm_start=True).fit(first, target / 5)
    expected = model.predict(second)
    assert model.set_params(n_estimators=20).fit(second, target).score(second, target) > 0.99
    np.testing.assert_array_equal(list(model.staged_predict(second))[2], expected)


def test_columns_matched_by_position_keep_their_feature_type():
    values = np.arange(400) % 4
    model = GradientBoostingRegressor(2, learning_rate=0.5, warm_start=True, categorical_features=[1])
    model.fit(np.c_[values, values], values).set_params(n_estimators=30, categorical_features=None)
    frame = pd.DataFrame({"a": pd.Categorical(values + 10), "b": np.arange(400) // 100 + 10})
    assert model.fit(frame, target := values + frame.b % 2).score(frame, target) > 0.999
    assert [feature.categories is None for feature in model.ensemble_.aggregator.schema.features] == [True, False]


def test_a_generator_seed_gives_one_longer_fit():
    def make_model(round_count):
        return GradientBoostingRegressor(
            round_count, subsample=0.7, warm_start=True, random_state=np.random.RandomState(1)
        )

    frame = make_batch(0)
    extended = make_model(3).fit(frame, "y").set_params(n_estimators=6).fit(frame, "y")
    assert_same_model(extended, make_model(6).fit(frame, "y"))


def make_sales(seed, row_count=3000):
    """Return about three rows per shop, with noise of variance 1."""
    rng, effects = np.random.default_rng(seed), np.random.default_rng(99).normal(0, 2, 1000)
    shops, price = rng.integers(0, 1000, row_count), rng.normal(size=row_count)
    return pd.DataFrame({"shop": shops.astype(str), "price": price, "y": effects[shops] + rng.normal(size=row_count)})


@pytest.mark.parametrize("change", ["seed", "shuffled", "appended", "window", "native"])
def test_overlapping_rows_do_not_leak_their_targets(change, tmp_path):
    first, added = make_sales(0), make_sales(1, 500)
    second = {
        "shuffled": first.sample(frac=1, random_state=0),
        "appended": pd.concat([added.assign(price=added.price + 9), first]),
        "window": pd.concat([first[500:], added]),
    }.get(change, first)
    model = GradientBoostingRegressor(30, max_depth=3, warm_start=True, random_state=0).fit(first, "y")
    first_loss = model.training_loss_[-1, 1]
    model.save(tmp_path / "model")
    parameters = {"seed": {"random_state": 1}, "native": {"categorical_encoding": "native"}}.get(change, {})
    model = load(tmp_path / "model").set_params(n_estimators=31, **parameters).fit(second, "y")
    assert model.training_loss_[0, 1] == pytest.approx(first_loss, rel=0.1)


@pytest.mark.parametrize("estimator_class", [GradientBoostingRegressor, GradientBoostingClassifier])
@pytest.mark.parametrize("columns", [["shop", "price"], ["shop"]], ids=["distinct_rows", "duplicate_rows"])
def test_disjoint_rows_use_the_stored_statistics(estimator_class, columns):
    first, second = (frame[columns].assign(y=frame.y > 0) for frame in (make_sales(0), make_sales(1)))
    model = estimator_class(20, max_depth=3, warm_start=True, random_state=0).fit(first, "y")
    expected = model.evaluate(second)["log_loss" if estimator_class is GradientBoostingClassifier else "rmse"]
    assert model.set_params(n_estimators=21).fit(second, "y").training_loss_[0, 1] == pytest.approx(expected, rel=0.01)


def test_overlap_is_detected_among_duplicate_rows():
    frame = make_sales(0).drop(columns="price").assign(y=lambda frame: frame.y > 0)
    model = GradientBoostingClassifier(30, max_depth=3, warm_start=True, random_state=0).fit(frame, "y")
    first_loss = model.training_loss_[-1, 1]
    model.set_params(n_estimators=31, random_state=1).fit(frame, "y")
    assert model.training_loss_[0, 1] == pytest.approx(first_loss, rel=0.1)


def test_large_fits_record_only_the_rows_of_rare_categories(monkeypatch):
    monkeypatch.setattr("dask_ensembles.boosting.target_encoding.row_overlap.MAX_RECORDED_ROWS", 4000)
    rare = make_sales(0)
    frame = pd.concat([rare, make_sales(1).assign(shop="frequent")])
    [record] = GradientBoostingRegressor(1).fit(frame, "y").encoding_records_
    assert len(record["row_hashes"]) == len(rare)


def test_overlap_does_not_depend_on_partitioning(client, tmp_path):
    first, second = make_sales(0), pd.concat([make_sales(1, 500), make_sales(0)], ignore_index=True)
    path = write_shards(tmp_path / "data", second[:1000], second[1000:])
    models = [GradientBoostingRegressor(3, warm_start=True, random_state=0).fit(first, "y") for _ in range(2)]
    assert_same_model(
        *(model.set_params(n_estimators=6).fit(data, "y") for model, data in zip(models, (second, path), strict=True))
    )


@pytest.mark.parametrize("dtypes", [(np.float64, np.float32), (np.float32, np.float64)])
def test_a_category_in_another_precision_is_not_added(dtypes):
    first, second = np.tile([0.1, 0.2], 50).astype(dtypes[0]), np.tile([0.1, 0.2, 0.3], 50).astype(dtypes[1])
    model = GradientBoostingRegressor(2, categorical_features=[0], warm_start=True).fit(first[:, None], first)
    expected = model.predict(second[:, None])
    model.set_params(n_estimators=3).fit(second[:, None], second)
    assert len(model.ensemble_.aggregator.schema.features[0].categories) == 3
    np.testing.assert_array_equal(list(model.staged_predict(second[:, None]))[1], expected)


def test_categorical_features_applies_to_struct_fields():
    table = pa.table({"pair": [{"code": index % 3} for index in range(60)]})
    model = GradientBoostingRegressor(1, categorical_features=["pair"]).fit(table, np.arange(60.0))
    assert len(model.ensemble_.aggregator.schema.features[0].categories) == 3


def test_a_tuned_warm_start_holds_out_the_same_rows():
    frame = make_sales(0, 1000)
    model = GradientBoostingRegressor(early_stopping=True, max_depth=2, warm_start=True, random_state=0).fit(frame, "y")
    expected = min(model.evals_result_["held_out"]["rmse"])
    model.set_params(n_estimators=model.n_estimators_ + 1).fit(frame, "y")
    assert model.evals_result_["held_out"]["rmse"][0] == pytest.approx(expected, rel=0.01)


def test_a_checkpoint_with_other_target_statistics_is_not_replayed(tmp_path, monkeypatch):
    frame, model = make_sales(0), GradientBoostingRegressor(6, random_state=0, checkpoint=tmp_path / "checkpoint")
    with monkeypatch.context() as patch:
        patch.setattr("dask_ensembles.boosting.target_encoding.encoder.N_MEAN_BINS", 8)
        interrupt_fit(model, frame, "y")
    with pytest.warns(UserWarning, match="target statistics differ"):
        model.fit(frame, "y")
    assert_same_model(model, GradientBoostingRegressor(6, random_state=0).fit(frame, "y"))


@pytest.mark.parametrize("format", ["lightgbm", "onnx"])
def test_remapped_trees_can_be_exported(format, tmp_path):
    model = RandomForestRegressor(2, max_depth=8, warm_start=True, random_state=0).fit(make_batch(0), "y")
    model.set_params(n_estimators=3).fit(frame := make_batch(2), "y")
    np.testing.assert_allclose(predict_with_export(model, format, frame, tmp_path), model.predict(frame), atol=1e-9)
