"""`describe`, `report` and their CLI commands."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import dask.dataframe as dd
import lightgbm
import numpy as np
import pytest
from click.testing import CliRunner

from dask_ensembles import InputError
from dask_ensembles.cli import inspect_model
from dask_ensembles.inspection.report.tree_preview import build_tree_preview
from tests.inspection.models import FEATURES, build_estimator, get_fitted_model, make_non_additive, make_table
from tests.support import write_shards

SCRIPT = "<script>document.title='ran'</script>"


def extract_figures(page):
    """Return the text in each figure, by caption."""
    images = re.findall(r'<img alt="([^"]*)" src="data:image/svg\+xml;base64,([^"]*)"', page)
    return {name: " ".join(ElementTree.fromstring(base64.b64decode(data)).itertext()) for name, data in images}


def write_markup_report(path):
    """Write and return a report whose column names and labels contain HTML, TeX and control characters."""
    frame = make_table(400).rename(columns={"x": SCRIPT, "gappy": "$\\nope{$ \x07 速度"})
    frame = frame.assign(y=frame.binary.map({"no": "<b>", "yes": "_</svg>"}), town="<i>" + frame.town)
    model = build_estimator("boosting binary").fit(frame, "y", features=[*frame.columns[:2], "town"])
    model.report(path, frame)
    return path.read_text(encoding="utf-8")


def test_describe_lists_columns_settings_and_tree_sizes(tmp_path):
    model = get_fitted_model("forest multiclass")
    description = model.describe()
    encodings = description.columns["read as"]
    assert list(encodings.index) == FEATURES
    assert (encodings["town"], encodings["grade"]) == ("text, 8 categories", "text, 4 ordered categories")
    assert encodings["when"].startswith("timestamps") and encodings["flat"] == "numbers, 1 bin"
    np.testing.assert_array_equal(description.columns.gain, model.feature_importances_)
    assert description.settings["min_samples_leaf"] == 2 and "checkpoint" not in description.settings
    assert description.timings == model.timings_ and "Growing trees" in repr(description)
    assert (
        "Surveying" in description.to_dict()["timings"] and "Scanning data" in description.build_tables()["Time"].index
    )
    assert json.loads(json.dumps(description.to_dict(), allow_nan=False))["labels"] == ["a", "b", "c"]
    model.export(tmp_path / "model", "lightgbm")
    nodes = lightgbm.Booster(model_file=tmp_path / "model").trees_to_dataframe().groupby("tree_index")
    assert list(description.trees.depth) == list(nodes.node_depth.max()[::3] - 1)
    assert list(description.trees.leaves) == list(nodes.size()[::3] // 2 + 1)


def test_tree_preview_describes_split_conditions():
    frame = make_table().assign(y=lambda table: 10.0 * table.town.isin(["b", "e"]) + (table["count"] > 2))
    model = build_estimator("forest regression", bootstrap=False).fit(frame, "y", features=["town", "count"])
    root = build_tree_preview(model.ensemble_)
    assert root.condition == "town in 'b', 'e'" and root.children[0].condition.startswith("count ≤ 2.5")
    assert root.children[0].weight_fraction == pytest.approx((frame.y >= 10).mean())
    assert [child.value for child in root.children[0].children] == ["10", "11"]


def test_report_escapes_column_names_and_labels(tmp_path):
    page = write_markup_report(tmp_path / "report.html")
    assert "<script" not in page and "<i>" not in page and "&lt;script&gt;" in page
    assert not re.search(r"https?:|<link|url\(", page)
    figures = extract_figures(page)
    assert {"ROC curve", "Calibration", "Gain in training", "Partial dependence on town"} < set(figures)
    assert "_</svg>" in figures["Confusion matrix"] and "_</svg>" in figures["ROC curve"]
    assert "$\\nope{$ \\x07 速度" in figures["Permutation importance"]


def test_regression_report_of_a_non_additive_model_on_a_cluster(client, tmp_path):
    model, test = make_non_additive(get_fitted_model("forest regression")), make_table(600, seed=1)
    model.report(tmp_path / "report.html", dd.from_pandas(test, 2), sample_weight=test.w.to_numpy())
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert {"Residuals", "Permutation importance", "Partial dependence on grade"} < set(extract_figures(page))
    assert f"{model.evaluate(test, sample_weight='w')['rmse']:.5g}" in page


def test_missing_extra_error_has_the_install_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    monkeypatch.delitem(sys.modules, "dask_ensembles.inspection.report.page", raising=False)
    with pytest.raises(ImportError, match=r'pip install "dask-ensembles\[report\]"'):
        get_fitted_model("forest binary").report(tmp_path / "report.html")


def test_describe_report_and_export_commands(tmp_path, monkeypatch):
    def run_command(command, line):
        return CliRunner().invoke(command, line, catch_exceptions=False).stdout

    monkeypatch.chdir(tmp_path)
    build_estimator("boosting binary").fit(make_table(), "binary", features=["x"]).save("model")
    write_shards(tmp_path / "data", test := make_table(300, seed=1))
    assert "GradientBoostingClassifier for 'binary': 5 trees" in run_command(inspect_model.describe, "model")
    assert json.loads(run_command(inspect_model.describe, "model --json"))["settings"]["learning_rate"] == 0.3
    run_command(inspect_model.report, "model --out out/page.html")
    assert "Made without data" in (tmp_path / "out/page.html").read_text(encoding="utf-8")
    run_command(
        inspect_model.report, "model data --out out/page.html --overwrite --filter 'x > 0' --threshold 0.2 --workers 0"
    )
    page = (tmp_path / "out/page.html").read_text(encoding="utf-8")
    assert f"Measured on {(test.x > 0).sum()} rows" in page and "threshold of 0.2" in page
    run_command(inspect_model.export, "model --format lightgbm --out out/model.txt")
    assert lightgbm.Booster(model_file="out/model.txt").num_trees() == 5
    for command, line, message in [
        (inspect_model.export, "model --format onnx --out out/model.txt", "pass --overwrite"),
        (inspect_model.export, "model --format onnx --out model --overwrite", "holds a model or data"),
        (inspect_model.report, "model --out data/part-0.parquet --overwrite", "holds a model or data"),
        (inspect_model.report, "model --out new.html --target y", "needs data"),
    ]:
        with pytest.raises(InputError, match=message):
            run_command(command, line)


@pytest.mark.slow
def test_chromium_renders_every_figure_and_runs_no_script(tmp_path):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    page = write_markup_report(tmp_path / "report.html")
    # Without the page's policy, an injected script would run, like this one, which counts the rendered images.
    count = "document.body.append(`drawn ${[...document.images].filter(image => image.naturalWidth).length}`)"
    probed = re.sub(r'<meta http-equiv="Content-Security-Policy"[^>]*>', f"<script>onload=()=>{count}</script>", page)
    (tmp_path / "probed.html").write_text(probed, encoding="utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    command = [chromium, *flags.split(), "--disable-component-update", f"--user-data-dir={tmp_path / 'profile'}"]
    command += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []

    def run_chromium(name, *actions):
        url = (tmp_path / name).as_uri()
        return subprocess.run([*command, *actions, url], capture_output=True, check=True, timeout=120).stdout.decode()

    document = run_chromium("probed.html", "--dump-dom")
    assert f"drawn {page.count('<img ')}" in document and "<title>GradientBoostingClassifier" in document
    assert document.count("<script") == 1
    run_chromium("report.html", f"--screenshot={tmp_path / 'page.png'}", "--window-size=1400,1200")
    from matplotlib.image import imread

    is_blue = np.isclose(imread(tmp_path / "page.png")[:, :, :3] * 255, [0x25, 0x63, 0xA8], atol=2).all(axis=2)
    assert is_blue.sum() > 2_000  # the figures' lines and bars
