"""`fit(groups=)`: internal validation and target statistics never split a group."""

import numpy as np
import pandas as pd
import pytest

from dask_ensembles import (
    AdaBoostClassifier,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    StackingClassifier,
    VotingClassifier,
    cross_validate,
)
from dask_ensembles.boosting.row_state import RowWeighting
from dask_ensembles.errors import InputError
from tests.support import assert_same_model, fit_in_process, write_shards


def make_patients(patient_count=200, seed=0):
    """Return eight near-duplicate rows per patient, in random order."""
    rng = np.random.default_rng(seed)
    features, patients = rng.normal(size=(patient_count, 2)), rng.permutation(np.arange(8 * patient_count) // 8)
    labels = features[:, 0] + rng.normal(size=patient_count) > 0
    frame = pd.DataFrame(features[patients] + rng.normal(0, 0.01, (len(patients), 2)), columns=["a", "b"])
    return frame.assign(y=labels[patients], patient=patients)


@pytest.fixture
def held_out_masks(monkeypatch):
    masks, compute_mask = [], RowWeighting.compute_validation_mask

    def record_mask(weighting, block):
        masks.append(compute_mask(weighting, block))
        return masks[-1]

    monkeypatch.setattr(RowWeighting, "compute_validation_mask", record_mask)
    return masks


@pytest.mark.parametrize("estimator_class", [GradientBoostingClassifier, AdaBoostClassifier])
@pytest.mark.parametrize(("patient_count", "expected_count"), [(4, 1), (200, 20), (5000, 500)])
def test_each_group_is_on_one_side(estimator_class, patient_count, expected_count, held_out_masks):
    frame = make_patients(patient_count).assign(y=lambda frame: frame.patient % 2)
    model = fit_in_process(estimator_class(2, early_stopping=True, random_state=0), frame, "y", groups="patient")
    held_out_fractions = pd.Series(held_out_masks[-1]).groupby(frame.patient).mean()
    assert set(held_out_fractions) == {0, 1}
    assert held_out_fractions.sum() == pytest.approx(expected_count, rel=0.1)
    assert model.feature_names_in_.tolist() == ["a", "b"]


def test_the_only_group_of_a_class_is_not_held_out(held_out_masks):
    frame = make_patients(6).assign(y=lambda frame: frame.patient == 0)
    for seed in range(5):
        model = GradientBoostingClassifier(1, validation_fraction=0.5, random_state=seed)
        fit_in_process(model, frame, "y", groups="patient")
        assert not held_out_masks[-1][frame.y].any()


def test_a_single_group_cannot_be_split():
    frame = make_patients(20).assign(patient=0)
    with pytest.raises(InputError, match="groups has 1 distinct"):
        GradientBoostingRegressor(5, early_stopping=True).fit(frame, "a", groups="patient")
    assert GradientBoostingRegressor(max_depth=1).fit(frame, "a", groups="patient").n_estimators_ == 300


def test_cross_validation_passes_its_groups_to_the_tuner():
    result = cross_validate(GradientBoostingClassifier(random_state=0), make_patients(), "y", groups="patient", cv=2)
    assert result.pooled["log_loss"] < np.log(2)


def test_target_statistics_exclude_the_rows_group():
    frame = make_patients(300)
    frame = frame.assign(address=frame.patient.astype(str))[["address", "y", "patient"]]
    model = GradientBoostingClassifier(20, random_state=0).fit(frame, "y", groups="patient")
    assert model.training_loss_[-1, 1] == pytest.approx(np.log(2), abs=0.02)


def test_an_eval_set_needs_no_groups():
    frame, validation = make_patients(), make_patients(seed=1).drop(columns="patient")
    for groups in ("patient", frame.patient.to_numpy()):
        model = GradientBoostingClassifier(2).fit(frame, "y", features=["a"], groups=groups, eval_set=[validation])
        assert list(model.evals_result_) == ["validation_0"]


def test_the_split_does_not_depend_on_partitioning(client, tmp_path):
    frame = make_patients().assign(address=lambda frame: (frame.patient // 3).astype(str))
    path = write_shards(tmp_path / "data", frame[:500], frame[500:])
    expected, actual = (GradientBoostingClassifier(5, early_stopping=True, random_state=0) for _ in range(2))
    fit_in_process(expected, frame.drop(columns="patient"), "y", groups=frame.patient.to_numpy())
    assert_same_model(actual.fit(path, "y", groups="patient"), expected)


@pytest.mark.parametrize("estimator_class", [VotingClassifier, StackingClassifier])
def test_members_receive_the_groups(estimator_class, held_out_masks):
    frame = make_patients(50)
    fit_in_process(estimator_class([GradientBoostingClassifier(2, early_stopping=True)]), frame, "y", groups="patient")
    assert held_out_masks
    for mask in held_out_masks:
        assert set(pd.Series(mask).groupby(frame.patient).mean()) == {0, 1}
