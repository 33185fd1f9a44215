"""The examples, the demo, the installed package and the parameter reference."""

import dataclasses
import io
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from dask_ensembles import settings
from dask_ensembles.cli.cluster_setup import connect_to_cluster
from dask_ensembles.estimators.loading import ESTIMATORS

ROOT = Path(__file__).parents[1]


def run_command(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.slow
@pytest.mark.parametrize(("name", "metric"), [("in_memory", "ROC AUC"), ("parquet_on_a_cluster", "R2")])
def test_examples(name, metric, tmp_path):
    output = run_command(sys.executable, ROOT / "examples" / f"{name}.py", cwd=tmp_path)
    assert float(re.search(rf"{metric} +(\S+)", output)[1]) > 0.85


def test_every_parameter_and_setting_is_described():
    docs = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "docs").glob("*.md"))
    names = {field.name for estimator in ESTIMATORS for field in dataclasses.fields(estimator)} | set(settings.DEFAULTS)
    assert not [name for name in names if not re.search(rf"`{name}[`=]", docs)]


def test_progress_bar_in_terminal(make_classifier, table, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := type("Terminal", (io.StringIO,), {"isatty": lambda self: True})())
    make_classifier(verbose=True).fit(table, "y")
    assert re.search(r"\r(Boosting|Growing trees): 100%\|.*\| 6/6 trees.* remaining\]", terminal.getvalue())


def test_short_fit_is_silent_by_default(make_classifier, table, capsys):
    make_classifier().fit(table, "y")
    make_classifier(verbose="auto").fit(table, "y")
    assert capsys.readouterr() == ("", "")


def test_local_cluster_listens_only_on_loopback():
    with connect_to_cluster(workers=1):
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        hosts = {
            socket.laddr.ip
            for process in processes
            for socket in process.net_connections()
            if socket.status == "LISTEN"
        }
    assert hosts == {"127.0.0.1"}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_demo_runs_from_installed_package(source, tmp_path):
    copy, target = tmp_path / "copy", tmp_path / "installed"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    if source == "wheel":
        run_command(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, copy)
        [requirement] = tmp_path.glob("*.whl")
    else:
        for step in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm copy"):
            run_command("git", *step.split(), cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    run_command(sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, requirement)
    shutil.rmtree(copy)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(target))
        assert str(target) in run_command(
            sys.executable, "-c", "import dask_ensembles as d; print(d.__file__)", cwd=tmp_path
        )
        output = run_command(target / "bin" / "dask-ensembles", "demo", cwd=tmp_path)
    assert [float(auc) > 0.76 for auc in re.findall(r"ROC AUC +(\S+)", output)] == [True, True]


@pytest.mark.slow
def test_ensemble_comparison_example(tmp_path):
    output = run_command(sys.executable, ROOT / "examples" / "compare_ensembles.py", cwd=tmp_path)
    errors = [float(error) for error in re.findall(r"test error (\S+)", output)]
    assert len(errors) >= 7
    assert max(errors) < 0.25
    assert (tmp_path / "ensembles.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_optuna_example(tmp_path):
    output = run_command(sys.executable, ROOT / "examples" / "optuna_search.py", cwd=tmp_path)
    assert float(re.search(r"R2 +(\S+)", output)[1]) > 0.9
