"""The `train`, `predict` and `evaluate` commands, and their errors."""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner

from dask_ensembles import GradientBoostingClassifier, RandomForestRegressor, load
from dask_ensembles.cli.main import main
from dask_ensembles.cli.options import parse_filter
from dask_ensembles.model_types import MODEL_TYPES
from tests.support import assert_same_model, split_frame, write_shards

BOOSTING = {"n_estimators": 40, "learning_rate": 0.3, "random_state": 1}
SETTINGS = [f"--set={name}={value}" for name, value in BOOSTING.items()]


def test_help_and_usage_errors_import_no_large_library():
    script = """
import sys
from click.testing import CliRunner
from dask_ensembles.cli.main import main

assert CliRunner().invoke(main, ["--help"]).exit_code == 0
for name in main.commands:
    assert CliRunner().invoke(main, [name, "--help"]).exit_code == 0
    assert CliRunner().invoke(main, [name, "--unknown"]).exit_code == 2
print(sorted(sys.modules.keys() & {"numpy", "pandas", "dask.dataframe", "sklearn"}))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_train_evaluate_and_predict_on_a_cluster(run_cli, table, _shared_cluster):
    cluster_option = f"--scheduler {_shared_cluster.scheduler_address}"
    stderr = run_cli(f"train data --target y --out m --set n_estimators=4 --set random_state=1 {cluster_option}").stderr
    assert all(text in stderr for text in ("Task: classification", "on the cluster", "4/4 trees, training log_loss"))
    assert "\r" not in stderr
    model = GradientBoostingClassifier(4, random_state=1).fit(table, "y")
    assert_same_model(load("m"), model)
    assert json.loads(run_cli(f"evaluate m data --json {cluster_option}").stdout)["metrics"] == pytest.approx(
        dict(model.evaluate(table))
    )
    run_cli(f"predict m data --out scores --keep when {cluster_option}")
    pd.testing.assert_frame_equal(pd.read_parquet("scores"), model.predict_frame(table, keep=["when"]))


@pytest.mark.parametrize(
    ("size_factor", "options", "expected"),
    [
        (None, [], "in this process"),
        (1.5, [], "in this process"),
        pytest.param(0.9, [], "on the cluster", marks=pytest.mark.slow),
        pytest.param(1.5, ["--eval-set=data"], "on the cluster", marks=pytest.mark.slow),
        pytest.param(None, ["--workers=1"], "on the cluster", marks=pytest.mark.slow),
    ],
)
@pytest.mark.usefixtures("run_cli")
def test_cluster_starts_only_for_large_files_or_on_request(size_factor, options, expected, monkeypatch):
    if size_factor:
        size = sum(path.stat().st_size for path in Path("data").iterdir())
        monkeypatch.setattr("dask_ensembles.cli.cluster_setup.SMALL_FILES_BYTES", size_factor * size)
    result = CliRunner().invoke(main, ["train", "data", "--target=y", "--out=m", *SETTINGS, *options])
    assert result.exit_code == 0, result.output
    assert expected in result.stderr


@pytest.mark.usefixtures("run_cli")
def test_check_reports_missing_path_as_problem():
    result = CliRunner().invoke(main, ["check", "nowhere"])
    assert (result.exit_code, result.stdout.split()[0]) == (1, "problem")


def test_every_argument_of_fit_has_a_flag(run_cli, table):
    run_cli(
        "train data --target y --out a --sample-weight count --drop gappy "
        "--eval-set data/part-0.parquet --checkpoint c",
        "--filter",
        "town not in a,b",
        *SETTINGS,
    )
    rows = table[~table.town.isin(["a", "b", None])].dropna(subset="town")
    options = {"eval_set": split_frame(table, 3)[0]}
    assert_same_model(
        load("a"), GradientBoostingClassifier(**BOOSTING).fit(rows, "y", "count", drop="gappy", **options)
    )
    run_cli(
        "train data --target y --out b --features x --features town --validation-filter when>=2020-04-01", *SETTINGS
    )
    options = {"features": ["x", "town"], "validation_filter": [("when", ">=", "2020-04-01")]}
    assert_same_model(load("b"), GradientBoostingClassifier(**BOOSTING).fit(table, "y", **options))
    result = run_cli(
        "train data --target count --task regression --model forest --out f "
        "--set random_state=1 --set oob_score=true --quiet"
    )
    assert (result.stdout[:13], result.stderr) == ("Out-of-bag R2", "")
    assert_same_model(load("f"), RandomForestRegressor(random_state=1).fit(table, "count"))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("train nowhere --target y --out m", "no such file or directory"),
        ("train data --target Y --out m", "did you mean 'y'"),
        ("train data --target y --out m --set max_dept=3", "did you mean 'max_depth'"),
        ("train data --target y --out m --set max_depth=deep", "max_depth must be"),
        ("train data --target gappy --out m", "'gappy' is null or NaN in"),
        ("train data --target y --out m --filter y==no", "only one class"),
        ("train data --target y --out m --filter x", "is not COLUMN OP VALUE"),
        ("train data --target y --out m --filter x>high", "compares numbers with 'high'"),
        ("train data --target y --out m --task regression", "the target 'y' holds text in"),
        ("train data --target y --out data/part-0.parquet/m", "cannot write"),
        ("train data --target y --out data/part-0.parquet", "is not a model"),
        ("train data --target y --out data/part-0.parquet --overwrite", "is not a model"),
        ("train data --target y --out m --set checkpoint=5", "checkpoint must be"),
        ("train data --target y --out m --workers 1 --memory-limit lots", "--memory-limit"),
        ("train data --target y --out m --filter town<>a", "is not one condition"),
        ("train data --target y --out m --filter town==null", "is not one condition"),
        ("train data --target y --out data --overwrite", "is a directory"),
        ("train data --target y --out m --model forest --eval-set data", "takes no --eval-set"),
        ("train data --target y --out m --cluster slurm --workers 0", "--cluster needs --workers"),
        ("train data --target y --out m --cluster slurm --scheduler 127.0.0.1:9", "only one of"),
        ("train data --target y --out m --cluster slurm --workers 1 --set max_dept=3", "did you mean 'max_depth'"),
        ("train data --target y --out m --workers 1:3", "needs --cluster"),
        ("train data --target y --out m --cluster pbs --workers 3:1", "must be a non-negative integer or MIN:MAX"),
        ("train data --target y --out m --workers -1", "must be a non-negative integer or MIN:MAX"),
        ("check data --target Y", "did you mean 'y'"),
        ("check data --task regression", "needs --target"),
        ("train nonsense://data --target y --out m", "nonsense"),
        ("evaluate data/part-0.parquet data", "not a dask-ensembles model"),
        ("predict m data --out scores", "no such file"),
    ],
)
def test_user_error_prints_one_line(run_cli, line, expected, tmp_path):
    [stderr] = run_cli(line, "--quiet", succeeds=False).stderr.splitlines()
    assert expected in stderr
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_predict_replaces_only_predictions_and_requires_overwrite(run_cli, table, tmp_path):
    run_cli("train data --target y --out m --set n_estimators=2")
    assert "pass --overwrite" in run_cli("train data --target y --out m", succeeds=False).stderr
    assert "read as input data" in run_cli("predict m data --out data/scores", succeeds=False).stderr
    assert (
        "not one condition" in run_cli("predict m data --out s --filter", "town == a or x > 1", succeeds=False).stderr
    )
    run_cli("predict m data --out scores --keep x --keep x")
    assert "--overwrite" in run_cli("predict m data --out scores", succeeds=False).stderr
    assert "not a prediction file" in run_cli("predict m data --out data --overwrite", succeeds=False).stderr
    write_shards(tmp_path / "bad", table, table.assign(x="text"))
    run_cli("predict m bad --out scores --overwrite", succeeds=False)
    assert len(pd.read_parquet("scores")) == len(table)
    run_cli("predict m data/part-0.parquet --out scores --overwrite --filter count==0")
    assert len(pd.read_parquet("scores")) == (split_frame(table, 3)[0]["count"] == 0).sum()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("year<=2026", ("year", "<=", "2026")),
        ("home town == 'New York'", ("home town", "==", "New York")),
        ("'days in stock' > 3", ("days in stock", ">", "3")),
        ("days in stock > 3", ("days in stock", ">", "3")),
        ('state in NY, "Washington, DC"', ("state", "in", ["NY", "Washington, DC"])),
        ("y is not null", ("y", "is not", None)),
    ],
)
def test_parse_filter(text, expected):
    assert parse_filter(text) == expected


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_model_type_trains_and_predicts(run_cli, table, model_type):
    members = (
        "--set=estimators=['forest','adaboost']" if model_type in ("voting", "stacking") else "--set=n_estimators=20"
    )
    run_cli(f"train data --target y --out m --model {model_type}", members, "--filter=count > 3")
    run_cli("predict m data --out scores")
    assert type(load("m")).__name__ == f"{MODEL_TYPES[model_type]}Classifier"
    assert (pd.read_parquet("scores").prediction == table.y).mean() > 0.65


def test_single_task_models_train(run_cli, table):
    run_cli("train data --out i --model isolation-forest --drop y")
    run_cli("predict i data --out scores")
    assert set(pd.read_parquet("scores").prediction) == {-1, 1}
    write_shards(Path("sorted"), table.dropna().sort_values("town"))
    run_cli("train sorted --target count --out r --model ranker --group town --set n_estimators=3")
    assert "NDCG" in run_cli("evaluate r sorted").stdout


def test_exposure_implies_regression(run_cli, table):
    write_shards(Path("claims"), table.assign(years=table.x.abs()))
    stderr = run_cli(
        "train claims --target count --out m --set loss=poisson --exposure years --set n_estimators=3"
    ).stderr
    assert "Task: regression" in stderr
    run_cli("predict m data --out rates --exposure 1")
    assert pd.read_parquet("rates").prediction.tolist() == load("m").predict(table, exposure=1).tolist()
    assert "years" in run_cli("evaluate m data", succeeds=False).stderr


def test_export_option_restricts_the_model(run_cli, table):
    write_shards(Path("many"), table.assign(code=(table.index % 99).astype(str)))
    run_cli("train many --target y --out m --export lightgbm --set n_estimators=3")
    load("m").export("m.txt", "lightgbm")
    assert (
        "cannot express"
        in run_cli("train many --target y --out a --export onnx --model adaboost", succeeds=False).stderr
    )
