"""Every option on a command line takes effect or is an error."""

import click
import numpy as np
import pytest
from click.testing import CliRunner
from sklearn.base import clone

from dask_ensembles import GradientBoostingClassifier, RandomForestRegressor, load
from dask_ensembles.cli.main import main
from dask_ensembles.cli.options import StrictCommand
from tests.support import assert_same_model

WARM_START = "train data --out model --overwrite --set warm_start=True"


def test_every_command_rejects_repeated_options():
    assert [name for name, command in main.commands.items() if not isinstance(command, StrictCommand)] == []


def test_aliases_count_as_one_option_and_flags_may_repeat():
    parameters = [click.Option(["--name", "-n"]), click.Option(["--flag"], is_flag=True)]
    command = StrictCommand("example", params=parameters)
    assert "--name takes one value" in CliRunner().invoke(command, ["--name=a", "-n", "b"]).stderr
    assert CliRunner().invoke(command, ["--flag", "--flag", "--name", "--name"]).exit_code == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train data --out m --target y --target=x", "--target takes one value"),
        ("predict m data --out a --out b", "--out takes one value"),
        ("train data --out m --target y --set max_depth=2 --set max_depth=3", "--set max_depth takes one value"),
        ("check data --storage-option key=secret --storage-option key=secret", "--storage-option key takes one value"),
        ("train data --out m --target y --checkpoint a --set checkpoint=b", "conflicts with --checkpoint"),
        ("train data --out m --target y --quiet --set verbose=True", "conflicts with --quiet"),
        ("train data --out m --target y --trust package.Type", "--trust requires"),
        ("report m --out page.html", "--workers requires DATA"),
        ("check data --model isolation-forest --target y", "has no --target"),
        ("check data --model ranker --target count --task regression", "has no --task"),
    ],
)
def test_ignored_option_is_an_error(run_cli, line, message):
    [error] = run_cli(line, succeeds=False).stderr.splitlines()
    assert message in error
    assert "secret" not in error


@pytest.mark.parametrize(
    ("model", "target"),
    [(GradientBoostingClassifier(3, learning_rate=0.3), "y"), (RandomForestRegressor(3, max_depth=3), "count")],
)
def test_warm_start_extends_saved_model_with_its_parameters(run_cli, table, model, target):
    model = clone(model).fit(table, target)
    model.save("model")
    run_cli(f"{WARM_START} --target {target} --set n_estimators=5")
    assert_same_model(load("model"), model.set_params(warm_start=True, n_estimators=5).fit(table, target))


def test_warm_start_rejects_conflicting_options(run_cli, table):
    (model := GradientBoostingClassifier(3).fit(table, "y")).save("model")
    for options, message in {
        "--set n_estimators=5 --model forest": "conflicts with --model forest",
        "--set n_estimators=5 --task regression": "conflicts with --task regression",
        "--set n_estimators=2": "n_estimators=2",
        "": "must exceed its current 3",
    }.items():
        assert message in run_cli(f"{WARM_START} --target y {options}", succeeds=False).stderr
    np.testing.assert_array_equal(load("model").predict_proba(table), model.predict_proba(table))


@pytest.mark.filterwarnings("default:warm_start=True")
def test_warm_start_without_saved_model_warns(run_cli):
    assert "does not exist; training a new model" in run_cli(f"{WARM_START} --target y --set n_estimators=2").stderr
    assert load("model").n_estimators_ == 2
