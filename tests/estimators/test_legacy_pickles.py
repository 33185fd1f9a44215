"""`dask-ensembles convert`, on pickles that release 0.1.0 wrote for the cases in test_pins.py."""

import json
import pickle
import zipfile

import pytest
from click.testing import CliRunner

import dask_ensembles as de
from dask_ensembles.cli.main import main
from tests.estimators.test_pickling import list_package_modules
from tests.model.test_pins import (
    FIXTURE_DIRECTORY,
    list_key_paths,
    make_table,
    predict_first_rows,
    read_document,
    summarize_ensemble,
)

ARCHIVE = zipfile.Path(FIXTURE_DIRECTORY / "pickles.zip")
PINS = json.loads((FIXTURE_DIRECTORY / "pins.json").read_text())["models"]
# The fixtures' scikit-learn members stay at the version that wrote them.
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def run_convert(directory, content, *arguments):
    (directory / "old.pkl").write_bytes(content)
    return CliRunner().invoke(
        main, ["convert", str(directory / "old.pkl"), "--out", str(directory / "new"), *arguments]
    )


@pytest.mark.parametrize(
    "source", [path for path in ARCHIVE.iterdir() if path.stem in PINS], ids=lambda path: path.name
)
def test_converted_pickle_equals_the_released_model_file(source, tmp_path):
    result, expected = run_convert(tmp_path, source.read_bytes()), PINS[source.stem]
    assert result.exit_code == 0, result.output
    document, expected_keys = read_document(tmp_path / "new"), set(expected["keys"].split())
    assert expected_keys <= list_key_paths(document)
    summary = summarize_ensemble(document["ensemble"], expected_keys)
    assert (summary["discrete_hash"], summary["float_hash"]) == (expected["discrete_hash"], expected["float_hash"])
    model = de.load(tmp_path / "new")
    assert type(model) is getattr(de, expected["estimator"])
    assert predict_first_rows(model) == pytest.approx(expected["predictions"], rel=1e-12)


def test_pipeline_converts_to_a_new_pickle(tmp_path):
    content = (ARCHIVE / "pipeline_and_cross_validation.pkl").read_bytes()
    assert "--format pickle" in run_convert(tmp_path, content).output
    assert run_convert(tmp_path, content, "--format", "pickle").exit_code == 0
    assert list_package_modules((tmp_path / "new").read_bytes()) == {"dask_ensembles"}
    pipeline, results, expected_predictions, expected_scores = pickle.loads((tmp_path / "new").read_bytes())
    assert pipeline.predict(make_table(1_200)[["number"]][:3]) == pytest.approx(expected_predictions)
    assert results["rmse"].tolist() == expected_scores


def test_current_pickle_converts(tmp_path):
    model = de.load(FIXTURE_DIRECTORY / "VotingRegressor.model")
    assert run_convert(tmp_path, pickle.dumps(model)).exit_code == 0
    assert de.load(tmp_path / "new").seed_ == model.seed_


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param((ARCHIVE / "unfitted.pkl").read_bytes(), "not a fitted", id="unfitted"),
        pytest.param((ARCHIVE / "IsolationForest.pkl").read_bytes()[:500], "Cannot unpickle", id="truncated"),
        pytest.param(b"", "Cannot unpickle", id="empty"),
    ],
)
def test_invalid_input_writes_nothing(content, message, tmp_path):
    assert message in run_convert(tmp_path, content).output
    assert not (tmp_path / "new").exists()


def test_existing_output_requires_overwrite(tmp_path):
    content = (ARCHIVE / "IsolationForest.pkl").read_bytes()
    assert run_convert(tmp_path, content).exit_code == 0
    assert "--overwrite" in run_convert(tmp_path, content).output
    assert run_convert(tmp_path, content, "--overwrite").exit_code == 0


def test_help_warns_that_a_pickle_runs_code():
    assert "runs any code" in CliRunner().invoke(main, ["convert", "--help"]).output


@pytest.mark.parametrize("format", ["model", "pickle"])
def test_out_of_bag_evaluation_converts(format, tmp_path):
    arguments = ["--format", "pickle"] if format == "pickle" else []
    assert run_convert(tmp_path, (ARCHIVE / "RandomForestClassifier.pkl").read_bytes(), *arguments).exit_code == 0
    model = pickle.loads((tmp_path / "new").read_bytes()) if arguments else de.load(tmp_path / "new")
    assert type(model.oob_evaluation_) is de.Evaluation
    assert model.oob_evaluation_["accuracy"] == pytest.approx(model.oob_score_)
    assert "accuracy" in repr(model.oob_evaluation_)
