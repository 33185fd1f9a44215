import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

from dask_ensembles import GradientBoostingClassifier, GradientBoostingRegressor, InputError
from dask_ensembles.boosting.grower import grower
from dask_ensembles.boosting.grower.grower import GrowerConfig
from dask_ensembles.boosting.grower.histogram import COUNT, PartialHistograms
from dask_ensembles.boosting.grower.histogram_layout import HistogramLayout
from dask_ensembles.boosting.grower.nodes import SplitConstraints
from dask_ensembles.model.trees import SPLIT_FEATURE
from dask_ensembles.runtime.reduction import sum_terms
from tests.support import assert_same_model, get_trees, make_mixed_table


def test_missing_values_follow_the_better_branch():
    x = np.tile([1.0, 2, 3, 4, np.nan], 40)[:, None]
    for equivalent_value in (1, 4):
        y = np.nan_to_num(x[:, 0], nan=equivalent_value) > 2.5
        np.testing.assert_array_equal(GradientBoostingClassifier(20, max_depth=1).fit(x, y).predict(x), y)


def test_one_split_separates_any_set_of_categories():
    X = pd.DataFrame({"category": np.tile([*"abcdefgh"], 50)})
    y = X.category.isin([*"adfg"]) * 1.0
    model = GradientBoostingRegressor(1, max_depth=1, learning_rate=1, l2_regularization=0).fit(X, y)
    np.testing.assert_allclose(model.predict(X), y, atol=1e-7)


def test_class_weights_are_sample_weights(table):
    weights = np.where(table.y == "yes", 4.0, 1.0)
    by_class = GradientBoostingClassifier(5, class_weight={"yes": 4}).fit(table, "y")
    assert_same_model(by_class, GradientBoostingClassifier(5).fit(table, "y", weights))
    balanced = GradientBoostingClassifier(1, class_weight="balanced").fit(table[table.x > 0], "y")
    assert balanced.ensemble_.aggregator.baseline == pytest.approx([0], abs=1e-12)
    with pytest.raises(InputError, match="class_weight names 'Yes'"):
        GradientBoostingClassifier(class_weight={"Yes": 4}).fit(table, "y")


def test_sampling_of_rows_and_columns(table):
    def fit_model(**parameters):
        return get_trees(GradientBoostingRegressor(30, random_state=0, **parameters).fit(table.drop(columns="y"), "x"))

    assert np.mean([tree.leaf_weights.sum() for tree in fit_model(subsample=0.3)]) == pytest.approx(600, rel=0.03)
    used = [set(tree.splits[:, SPLIT_FEATURE]) for tree in fit_model(colsample_bytree=0.5)]
    assert max(map(len, used)) == 2
    assert len(set.union(*used)) == 4
    single_feature_trees = fit_model(max_features=1)
    assert len({tree.splits[0, SPLIT_FEATURE] for tree in single_feature_trees}) == 4
    assert max(len(set(tree.splits[:, SPLIT_FEATURE])) for tree in single_feature_trees) == 4


def test_leaves_are_non_empty_and_sum_to_the_sample_size():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(1000, 8)), rng.normal(size=1000)
    settings = {"max_depth": 7, "min_samples_leaf": 1, "colsample_bytree": 0.5, "max_features": 0.5, "random_state": 0}
    for subsample in (0.5, 1.0):
        for tree in get_trees(GradientBoostingRegressor(20, subsample=subsample, **settings).fit(X, y)):
            assert tree.leaf_weights.min() >= 1
            assert tree.leaf_weights.sum() == pytest.approx(1000 * subsample, abs=70 * (subsample < 1))


def test_early_stopping_keeps_the_best_round(table):
    validation = make_mixed_table(700, seed=1)
    model = GradientBoostingClassifier(300, learning_rate=0.4, n_iter_no_change=7).fit(
        table, "y", eval_set=[validation]
    )
    full = GradientBoostingClassifier(model.n_estimators_ + 7, learning_rate=0.4).fit(table, "y")
    stages = list(full.staged_predict_proba(validation))
    losses = [log_loss(validation.y, stage) for stage in stages]
    np.testing.assert_allclose(model.evals_result_["validation_0"]["log_loss"], losses)
    assert model.n_estimators_ == np.argmin(losses) + 1
    np.testing.assert_array_equal(model.predict_proba(validation), stages[model.n_estimators_ - 1])


def test_eval_set_forms_and_validation_filter_agree(table):
    def fit_model(*arguments, **options):
        return GradientBoostingClassifier(200, learning_rate=0.4).fit(*arguments, **options)

    late = table.when >= "2020-04-01"
    X, y = table.drop(columns="y"), table.y
    by_filter = fit_model(table, "y", validation_filter=[("when", ">=", "2020-04-01")])
    assert by_filter.n_estimators_ < 100
    assert_same_model(by_filter, fit_model(table[~late], "y", eval_set=table[late]))
    assert_same_model(by_filter, fit_model(X[~late], y[~late], eval_set=[(X[:50], y[:50]), (X[late], y[late])]))
    with pytest.raises(InputError, match="matches no row"):
        fit_model(table, "y", validation_filter=[("x", ">", 99)])


def test_eval_set_is_monitored_without_early_stopping(table):
    model = GradientBoostingClassifier(60, learning_rate=0.5, early_stopping=False)
    assert model.fit(table[:1000], "y", eval_set=[table[1000:]]).n_estimators_ == 60
    assert len(model.evals_result_["validation_0"]["log_loss"]) == 60


def test_validation_fraction_is_stratified():
    X, y = np.arange(1000.0)[:, None], np.arange(1000) >= 990
    for seed in range(5):
        model = GradientBoostingClassifier(1, early_stopping=True, validation_fraction=0.2, random_state=seed).fit(X, y)
        assert model.ensemble_.aggregator.baseline == pytest.approx([np.log(8 / 792)])


def test_small_batches_of_histograms_grow_the_same_trees(table, monkeypatch):
    def fit_model():
        return GradientBoostingClassifier(4, max_features=0.5, random_state=0).fit(table.dropna(), "town")

    expected = fit_model()
    monkeypatch.setattr(grower, "BATCH_BYTES", 60_000)
    monkeypatch.setattr(grower, "MAX_CACHE_BYTES", 200_000)
    np.testing.assert_array_equal(fit_model().decision_function(table), expected.decision_function(table))


def test_separable_classes_with_extreme_weights_stay_finite():
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(300, 2)), 10.0 ** rng.uniform(-6, 6, 300)
    settings = {"learning_rate": 0.5, "max_depth": 3, "min_samples_leaf": 1, "min_child_weight": 0}
    model = GradientBoostingClassifier(1000, l2_regularization=0, **settings).fit(X, X[:, 0] > 0, weights)
    assert np.isfinite(model.decision_function(X)).all()
    assert model.score(X, X[:, 0] > 0, weights) > 0.9999
    assert all((tree.leaf_weights > 0).all() for tree in get_trees(model))


def test_one_huge_target_does_not_round_other_gradients_to_zero():
    x = np.append(np.tile([0.0, 1], 500), 2)[:, None]
    model = GradientBoostingRegressor(60, learning_rate=0.5, min_samples_leaf=1, l2_regularization=0)
    np.testing.assert_allclose(model.fit(x, np.append(x[:-1], 1e12)).predict([[0], [1]]), [0, 1], atol=1e-3)


@pytest.mark.parametrize("n_rows", [2**29, 2**31, 2**33])
def test_counts_beyond_32_bits(n_rows):
    one_worker = np.array(
        [[[0, 0, 0], [-n_rows, n_rows, n_rows], [-n_rows, n_rows, n_rows], [2 * n_rows, n_rows, n_rows]]]
    )
    summed, layout = sum_terms([PartialHistograms([one_worker])] * 3), np.array([[0, 0, 255, 4, 0, -1]])
    config = GrowerConfig(layout, 0, 9 * n_rows, 1, 1, SplitConstraints(min_samples_leaf=20), np.zeros(1, int), 1)
    nodes = (
        grower.TreeGrower(config, lambda block_task: summed)
        .grow_trees(0, HistogramLayout.build_from_features(layout, np.array([0])), np.ones((1, 2)))
        .nodes
    )
    assert nodes["sums"][1:, COUNT].tolist() == [6 * n_rows, 3 * n_rows]
    assert nodes["gain"][0] == pytest.approx(9 * n_rows)


def test_more_rows_in_one_node_than_a_packed_count_holds():
    x = (np.arange(2_300_000) % 100 == 0).astype(np.float32)[:, None]
    [tree] = get_trees(GradientBoostingRegressor(1, max_depth=1).fit(x, x[:, 0]))
    assert tree.leaf_weights.tolist() == [2_277_000, 23_000]


@pytest.mark.parametrize("weight", [1 / 2000, 1e-50])
def test_tiny_weights_still_learn(make_classifier, table, weight):
    model = make_classifier(
        n_estimators=30, **({"bootstrap": False} if hasattr(make_classifier(), "bootstrap") else {})
    )
    expected = model.fit(table, "y").score(table, "y")
    assert model.fit(table, "y", np.full(len(table), weight)).score(table, "y") == pytest.approx(expected, abs=0.02)
