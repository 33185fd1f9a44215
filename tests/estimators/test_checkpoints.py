"""Checkpoints and warm starts."""

import dask
import numpy as np
import pytest

from dask_ensembles import (
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    InputError,
    ModelFileError,
    RandomForestClassifier,
    load,
)
from dask_ensembles.progress import ProgressPhase
from tests.support import assert_same_model, make_mixed_table, split_frame, write_shards


def interrupt_fit(model, *arguments, after_trees=3, **options):
    advance = ProgressPhase.advance_steps

    def advance_and_interrupt(phase, *args):
        advance(phase, *args)
        if phase._unit == "trees" and phase._completed >= after_trees:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ProgressPhase, "advance_steps", advance_and_interrupt)
        model.fit(*arguments, **options)
    assert not hasattr(model, "ensemble_") or model.warm_start


def test_resumed_fit_equals_the_uninterrupted_fit(make_classifier, table, tmp_path):
    path = tmp_path / "fit.checkpoint"
    interrupt_fit(make_classifier(n_estimators=20, random_state=None, checkpoint=path), table, "y")
    with pytest.raises(ModelFileError, match="unfinished fit"):
        load(path)
    shards = write_shards(tmp_path / "data", *split_frame(table, 3))
    resumed = make_classifier(n_estimators=20, random_state=None, checkpoint=path).fit(shards, "y")
    assert any(note.startswith("Resuming") for note in resumed.notes_)
    assert_same_model(resumed, make_classifier(n_estimators=20, random_state=resumed.seed_).fit(table, "y"))
    assert [entry.name for entry in tmp_path.iterdir()] == ["data"]


@pytest.mark.parametrize("after_trees", [2, 14])
def test_early_stopping_state_is_restored(table, tmp_path, after_trees):
    def make_model(**options):
        return GradientBoostingClassifier(200, learning_rate=0.5, early_stopping=True, random_state=0, **options)

    uninterrupted = make_model().fit(table, "y")
    assert 2 < uninterrupted.n_estimators_ < 14
    interrupt_fit(make_model(checkpoint=tmp_path / "c"), table, "y", after_trees=after_trees)
    resumed = make_model(checkpoint=tmp_path / "c").fit(table, "y")
    assert_same_model(resumed, uninterrupted)
    assert resumed.evals_result_ == uninterrupted.evals_result_


def test_checkpoint_is_saved_periodically_to_a_url(make_classifier, table, monkeypatch):
    import fsspec

    existed, advance, memory = [], ProgressPhase.advance_steps, fsspec.filesystem("memory")
    monkeypatch.setattr(
        ProgressPhase, "advance_steps", lambda *args: (existed.append(memory.exists("/fit")), advance(*args))
    )
    with dask.config.set({"ensembles.checkpoint-interval": "0 s"}):
        make_classifier(checkpoint="memory://fit").fit(table, "y")
    assert any(existed)
    assert not memory.exists("/fit")


def test_checkpoint_of_another_fit_is_rejected_and_preserved(make_classifier, table, tmp_path):
    path = tmp_path / "c"
    interrupt_fit(make_classifier(checkpoint=path), table, "y")
    saved, relabeled = path.read_bytes(), table.assign(y=["maybe" if y == "yes" else y for y in table.y])
    with pytest.raises(ModelFileError, match=r"other settings \(max_bins was"):
        make_classifier(checkpoint=path, max_bins=9).fit(table, "y")
    for other in (relabeled, table[1:], table[::-1], make_mixed_table(2000, seed=1)):
        with pytest.raises(ModelFileError, match="other data"):
            make_classifier(checkpoint=path).fit(other, "y")
    assert path.read_bytes() == saved


def test_other_file_types_are_rejected_as_checkpoints(make_classifier, table, tmp_path):
    make_classifier().fit(table, "y").save(tmp_path / "model")
    (tmp_path / "notes").write_text("user data")
    for name, problem in (("model", "finished model"), ("notes", "not a dask-ensembles model")):
        with pytest.raises(ModelFileError, match=problem):
            make_classifier(checkpoint=tmp_path / name).fit(table, "y")
    with pytest.raises(OSError, match="cannot write"):
        make_classifier(checkpoint=tmp_path / "notes" / "inside").fit(table, "y")
    assert (tmp_path / "notes").read_text() == "user data"


def test_warm_start_adds_trees_to_a_loaded_model(make_classifier, table, tmp_path):
    make_classifier(n_estimators=4, warm_start=True).fit(table, "y").save(tmp_path / "m")
    model = load(tmp_path / "m").set_params(n_estimators=12, checkpoint=tmp_path / "c")
    interrupt_fit(model, table, "y", after_trees=7)
    assert model.n_estimators_ == 4
    assert_same_model(model.fit(table, "y"), make_classifier(n_estimators=12).fit(table, "y"))
    assert_same_model(model.fit(table, "y"), make_classifier(n_estimators=12).fit(table, "y"))
    with pytest.raises(InputError, match="below the 12"):
        model.set_params(n_estimators=5).fit(table, "y")


def test_warm_start_on_new_rows(table):
    other = make_mixed_table(900, seed=5)
    model = GradientBoostingClassifier(3, warm_start=True).fit(table, "y")
    before, loss = model.predict_proba(other), model.evaluate(other)["log_loss"]
    model.set_params(n_estimators=20).fit(other, "y")
    np.testing.assert_array_equal(list(model.staged_predict_proba(other))[2], before)
    assert model.evaluate(other)["log_loss"] < 0.8 * loss
    forest = RandomForestClassifier(30, warm_start=True, oob_score=True).fit(table, "y")
    with pytest.raises(InputError, match="needs the same rows"):
        forest.set_params(n_estimators=40).fit(other, "y")
    assert (
        forest.fit(table, "y").oob_score_
        == RandomForestClassifier(40, oob_score=True, random_state=forest.seed_).fit(table, "y").oob_score_
    )


def test_settings_distinguish_counts_from_fractions_and_warm_start_models(make_classifier, table, tmp_path):
    interrupt_fit(make_classifier(max_features=1, checkpoint=tmp_path / "a"), table, "y")
    with pytest.raises(ModelFileError, match="max_features was 1"):
        make_classifier(max_features=1.0, checkpoint=tmp_path / "a").fit(table, "y")
    first, second = (make_classifier(n_estimators=2, warm_start=True).fit(rows, "y") for rows in (table, table[:900]))
    interrupt_fit(first.set_params(n_estimators=9, checkpoint=tmp_path / "b"), table, "y", after_trees=4)
    with pytest.raises(ModelFileError, match="warm_start was"):
        second.set_params(n_estimators=9, checkpoint=tmp_path / "b").fit(table, "y")


def test_diverging_fit_leaves_no_checkpoint(table, tmp_path):
    with pytest.raises(InputError, match="lower the learning rate"):
        GradientBoostingRegressor(100, learning_rate=50, checkpoint=tmp_path / "c").fit(table, "x")
    assert not list(tmp_path.iterdir())
