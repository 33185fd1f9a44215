"""An error during a fit saves the completed trees."""

import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression

import dask_ensembles as de
from dask_ensembles.progress import ProgressPhase
from tests.estimators.test_weights import make_imbalanced_frame


@pytest.mark.parametrize(
    "model",
    [
        de.GradientBoostingClassifier(8),
        pytest.param(de.GradientBoostingClassifier(), marks=pytest.mark.slow),
        de.AdaBoostClassifier(8),
        de.RandomForestClassifier(8),
        de.BaggingClassifier(LogisticRegression(), 8),
    ],
    ids=repr,
)
@pytest.mark.parametrize("error_type", [de.InputError, OSError])
def test_error_saves_a_resumable_checkpoint(model, error_type, tmp_path, monkeypatch):
    frame, path, advance = make_imbalanced_frame(300, 0), tmp_path / "checkpoint", ProgressPhase.advance_steps

    def fail_after_a_tree(phase, *arguments):
        advance(phase, *arguments)
        if phase._unit == "trees" and phase._completed >= 2:
            raise error_type("storage failure")

    model = clone(model).set_params(random_state=0, checkpoint=path)
    with monkeypatch.context() as patch, pytest.raises(error_type, match="storage failure"):
        patch.setattr(ProgressPhase, "advance_steps", fail_after_a_tree)
        model.fit(frame, "y")
    assert path.exists()
    assert any(note.startswith("Resuming") for note in model.fit(frame, "y").notes_)
    assert (model.predict_proba(frame) == clone(model).fit(frame, "y").predict_proba(frame)).all()
