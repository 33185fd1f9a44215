"""Voting and stacking."""

import dask
import numpy as np
import pandas as pd
import pytest
import sklearn.ensemble
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dask_ensembles import (
    AdaBoostRegressor,
    GradientBoostingRegressor,
    InputError,
    RandomForestClassifier,
    RandomForestRegressor,
    StackingClassifier,
    StackingRegressor,
    VotingClassifier,
    VotingRegressor,
)
from dask_ensembles.features.bin_mapper import BinMapper
from dask_ensembles.meta import stacking
from tests.meta.members import ConstantClassifier, RecordingRegressor, make_boosting, make_forest
from tests.support import assert_same_model

IDS = np.arange(600.0)


def test_votes_match_manual_calculation(fit_location):
    X, y, members = np.zeros((4, 1)), [0, 1, 0, 1], [(str(p), ConstantClassifier(p)) for p in (0.9, 0.4, 0.45)]
    hard, soft = (VotingClassifier(members, voting=voting).fit(X, y) for voting in ("hard", "soft"))
    assert fit_location in hard.notes_[0]
    assert (hard.predict(X)[0], soft.predict(X)[0]) == (0, 1)
    assert soft.predict_proba(X)[0, 1] == pytest.approx(0.5833, abs=5e-5)
    assert VotingClassifier(members, weights=[3, 1, 1]).fit(X, y).predict(X)[0] == 1


@pytest.mark.slow
def test_stack_accuracy_matches_the_reference(reference_split, fit_location):
    X, X_test, y, y_test = reference_split
    scaled = [make_pipeline(StandardScaler(), member) for member in (KNeighborsClassifier(15), LogisticRegression())]
    members = [("forest", RandomForestClassifier(300)), ("neighbors", scaled[0]), ("linear", scaled[1])]
    model = StackingClassifier(members, random_state=0).fit(X, y)
    assert fit_location in model.notes_[0]
    accuracies = (model.predict_members(X_test) == y_test[:, None]).mean(axis=0)
    np.testing.assert_allclose(accuracies, [0.860, 0.838, 0.682], atol=0.012)
    assert model.score(X_test, y_test) == pytest.approx(0.882, abs=0.012)


@pytest.mark.parametrize("voting", ["hard", "soft"])
def test_a_weighted_vote_equals_scikit_learns(voting):
    X, y = load_iris(return_X_y=True)
    members = [
        ("a", GaussianNB()),
        ("dropped", "drop"),
        ("b", KNeighborsClassifier()),
        ("c", LogisticRegression(alpha=100)),
    ]
    model, reference = (
        model_class(members, voting=voting, weights=[1, 9, 2, 3]).fit(X, y)
        for model_class in (VotingClassifier, sklearn.ensemble.VotingClassifier)
    )
    method = "predict" if voting == "hard" else "predict_proba"
    np.testing.assert_allclose(getattr(model, method)(X), getattr(reference, method)(X), atol=1e-9)


def test_native_members_equal_standalone_fits(table):
    table = table.assign(shop=np.random.default_rng(0).integers(0, 300, len(table)).astype(str))
    members = [
        GradientBoostingRegressor(5, learning_rate=0.3, random_state=1),
        RandomForestRegressor(3, random_state=2),
        AdaBoostRegressor(4, random_state=3),
    ]
    model = VotingRegressor(members, weights=[1, 2, 3]).fit(table, "x")
    standalone = [clone(member).fit(table, "x") for member in members]
    assert standalone[0].ensemble_.aggregator.schema.target_encodings
    for actual, reference in zip(model.estimators_, standalone, strict=True):
        assert_same_model(actual, reference)
    expected = np.average([member.predict(table) for member in standalone], 0, [1, 2, 3])
    np.testing.assert_allclose(model.predict(table), expected, atol=1e-12)
    expected = np.average([member.feature_importances_ for member in standalone], 0, [1, 2, 3])
    np.testing.assert_allclose(model.feature_importances_, expected)


def test_a_stack_bins_each_row_once(table, monkeypatch):
    binned, bin_batch = [], BinMapper.__call__
    monkeypatch.setattr(
        BinMapper, "__call__", lambda self, batch: binned.append(batch.n_rows) or bin_batch(self, batch)
    )
    StackingClassifier([make_boosting(), make_forest()], cv=3).fit(table, "y")
    assert sum(binned) == len(table)


@pytest.mark.parametrize(("cv", "n_seen"), [(3, 600), (0.25, 150)])
def test_the_meta_learner_sees_only_out_of_fold_predictions(cv, n_seen):
    members = [RecordingRegressor(), RandomForestRegressor(1, bootstrap=False, max_bins=600)]
    model = StackingRegressor(members, RecordingRegressor(), cv=cv, passthrough=True, max_bins=600, random_state=0)
    final = model.fit(IDS[:, None], IDS, IDS + 1).final_estimator_
    assert len(final.y_) == pytest.approx(n_seen, abs=0 if cv > 1 else 25)
    np.testing.assert_array_equal(final.X_[:, [0, 2]].T, [final.y_, final.y_])
    assert (final.X_[:, 1] != final.y_).all()
    np.testing.assert_array_equal(final.weights_, final.y_ + 1)
    assert len(model.estimators_[0].y_) == (600 if cv > 1 else 600 - len(final.y_))


def test_groups_do_not_cross_folds():
    frame = pd.DataFrame({"customer": IDS % 50, "again": (IDS % 50).astype(str), "y": IDS % 50})
    model = StackingRegressor([RecordingRegressor()], RecordingRegressor(), random_state=0)
    assert (model.fit(frame, "y", drop="again").final_estimator_.X_.iloc[:, 0] % 1 == 0.5).all()
    assert (model.fit(frame, "y", groups="again").final_estimator_.X_.iloc[:, 0] % 1 == 0).all()
    assert model.feature_names_in_.tolist() == ["customer"]


def test_a_stack_on_random_labels_scores_like_the_baseline():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"x": rng.normal(size=4000), "shop": rng.integers(0, 500, 4000).astype(str), "y": rng.integers(0, 2, 4000)}
    )
    members = [
        make_boosting(n_estimators=20, max_depth=6),
        ("stopped", make_boosting(early_stopping=True)),
        make_forest(),
    ]
    model = StackingClassifier(members, random_state=0).fit(frame[:2000], "y")
    assert model.named_estimators_.randomforestclassifier.score(frame[:2000], "y") > 0.85
    assert model.evaluate(frame[2000:])["accuracy"] == pytest.approx(0.5, abs=0.03)
    assert model.evaluate(frame[2000:])["log_loss"] == pytest.approx(np.log(2), abs=0.01)


@pytest.mark.parametrize(("method", "width"), [("auto", 3), ("decision_function", 3), ("predict", 1)])
def test_the_stack_method_selects_the_meta_features(method, width):
    X, y = load_iris(return_X_y=True)
    members = [make_boosting(min_samples_leaf=2), RidgeClassifier()]
    model = StackingClassifier(members, LogisticRegression(), stack_method=method, random_state=0).fit(X, y)
    names = ["predict_proba", "decision_function"] if method == "auto" else [method] * 2
    meta_features = np.column_stack(
        [getattr(member, name)(X) for member, name in zip(model.estimators_, names, strict=True)]
    )
    assert meta_features.shape[1] == 2 * width
    np.testing.assert_allclose(model.predict_proba(X), model.final_estimator_.predict_proba(meta_features), atol=1e-9)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_the_default_meta_learner_is_logistic_regression(n_classes):
    X, y = load_iris(return_X_y=True)
    default, explicit = (
        StackingClassifier([make_forest()], final, random_state=0).fit(X, y % n_classes).predict_proba(X)
        for final in (None, LogisticRegression())
    )
    np.testing.assert_allclose(default, explicit, atol=1e-12)


def test_the_default_meta_learner_takes_a_sample_of_many_rows(table, monkeypatch):
    monkeypatch.setattr(stacking, "MAX_LINEAR_ELEMENTS", 1000)
    monkeypatch.setattr(stacking, "MIN_LINEAR_ROWS", 10)
    model = StackingClassifier([make_forest()], cv=2, random_state=0).fit(table[:1500], "y")
    assert "The meta-learner is fitted on 500 rows" in " ".join(model.notes_)
    assert model.score(table[1500:], "y") > 0.72


def test_max_samples_lets_external_members_fit_in_memory():
    with dask.config.set({"ensembles.memory-budget": "40kB", "ensembles.threads": 1}):
        with pytest.raises(
            InputError, match=r"the member 'recordingregressor' needs its 600 rows.*max_samples=\d+ would fit"
        ):
            StackingRegressor([RecordingRegressor()], RecordingRegressor()).fit(IDS[:, None], IDS)
        model = StackingRegressor([RecordingRegressor()], RecordingRegressor(), max_samples=100, random_state=0).fit(
            IDS[:, None], IDS
        )
    assert len(set(model.estimators_[0].y_)) == len(model.final_estimator_.y_) == 100


def test_members_can_be_configured_by_name(table):
    small = {
        "boosting__n_estimators": 3,
        "boosting__learning_rate": 0.5,
        "forest__n_estimators": 2,
        "extra-trees": "drop",
    }
    model = clone(VotingClassifier().set_params(**small)).fit(table, "y")
    assert {name: member.n_estimators_ for name, member in model.named_estimators_.items()} == {
        "boosting": 3,
        "forest": 2,
    }
    assert model.predict_members(table, keep="x").columns.tolist() == ["x", "boosting", "forest"]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (VotingClassifier([make_forest(), make_forest()]), "names must differ"),
        (VotingClassifier([make_forest()], weights=[1, 2]), "2 weights for 1 members"),
        (VotingClassifier([RidgeClassifier()], voting="soft"), "has no predict_proba"),
        (VotingClassifier([make_forest(max_bins=9)]), "set max_bins on VotingClassifier"),
        (VotingClassifier([make_forest(warm_start=True)]), "cannot have warm_start"),
        (VotingClassifier([make_forest(max_depth=0)]), "max_depth must be"),
        (
            VotingClassifier([make_forest()], max_samples=9),
            "max_samples=9 applies only to members from other libraries",
        ),
        (VotingRegressor([GradientBoostingRegressor(loss="poisson")]), "at least 0"),
        (StackingClassifier([make_forest()], stack_method="decision_function"), "no such method"),
        (StackingClassifier([RecordingRegressor()]), "must be a classifier"),
        (StackingClassifier([make_forest()], cv=1), "cv must be"),
        (StackingClassifier([make_forest()], cv=2, passthrough=True), "(?s)LogisticRegression failed.*original values"),
    ],
)
def test_invalid_parameters_raise_descriptive_errors(model, message, table):
    with pytest.raises(InputError, match=message):
        model.fit(table, "x" if isinstance(model, VotingRegressor) else "y")
