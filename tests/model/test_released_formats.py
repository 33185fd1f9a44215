"""Files that a release wrote. They are never regenerated: a new format adds a new directory."""

import io
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dask_ensembles import GradientBoostingClassifier, ModelFileError, load
from dask_ensembles.io.location import Location
from dask_ensembles.model.serialization.file_format import read_payload, write_payload

FIXTURE_DIRECTORY = Path(__file__).parent / "version_1"


@pytest.fixture
def rows():
    return pd.read_parquet(FIXTURE_DIRECTORY / "rows.parquet")


@pytest.mark.parametrize("name", sorted(path.stem for path in FIXTURE_DIRECTORY.glob("*.model")))
def test_released_model_loads_with_the_same_predictions(name, rows):
    model = load(FIXTURE_DIRECTORY / f"{name}.model")
    assert (type(model).__name__, model.n_estimators_, model.seed_) == (name, 3, 7)
    expected = json.loads((FIXTURE_DIRECTORY / "predictions.json").read_text())[name]
    predict = getattr(model, "predict_proba", getattr(model, "score_samples", model.predict))
    np.testing.assert_allclose(predict(rows[:10]), expected, rtol=1e-12)


def test_released_checkpoint_resumes(rows, tmp_path):
    checkpoint = shutil.copy(FIXTURE_DIRECTORY / "boosting.checkpoint", tmp_path)
    model = GradientBoostingClassifier(6, checkpoint=checkpoint, random_state=7).fit(rows, "y")
    assert any("after 3 trees" in note for note in model.notes_)
    np.testing.assert_allclose(
        model.predict_proba(rows), GradientBoostingClassifier(6, random_state=7).fit(rows, "y").predict_proba(rows)
    )


# A VotingRegressor of two pipelines, which end in a forest with oob_score=True and in a StackingRegressor.
PIPELINE_MODEL = FIXTURE_DIRECTORY / "pipeline_members.dens"
ignore_sklearn_version = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


@ignore_sklearn_version
def test_released_model_with_our_estimators_in_pipelines_loads(tmp_path):
    load(PIPELINE_MODEL).save(tmp_path / "model")
    for model in (load(PIPELINE_MODEL), load(tmp_path / "model")):
        expected = [1.9695853725658539, 6.360802152165359, 14.003241663497755]
        assert model.predict(np.arange(6.0).reshape(3, 2)) == pytest.approx(expected, rel=1e-12)
        assert model.estimators_[0][-1].oob_evaluation_["rmse"] == pytest.approx(1.0519697570302937)


@ignore_sklearn_version
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("dask_ensembles.data.schema", "other_package.schema", r"trusted=.*other_package"),
        ('\\"mean\\"', '\\"log odds\\"', "does not match its classes"),
    ],
    ids=["untrusted type", "inconsistent model"],
)
def test_migrated_pipeline_member_is_validated(old, new, message, tmp_path):
    document = read_payload(Location.build_from_url(PIPELINE_MODEL))
    chunk, output = document["ensemble"]["trees"][0], io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(chunk["skops"])) as source, zipfile.ZipFile(output, "w") as destination:
        for name in source.namelist():
            destination.writestr(name, source.read(name).replace(old.encode(), new.encode()))
    chunk["skops"] = np.frombuffer(output.getvalue(), np.uint8)
    write_payload(Location.build_from_url(tmp_path / "model"), document)
    with pytest.raises(ModelFileError, match=message):
        load(tmp_path / "model")
