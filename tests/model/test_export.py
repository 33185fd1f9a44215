"""Exported models, run in LightGBM and ONNX Runtime."""

import json
import sys

import lightgbm
import numpy as np
import onnx
import pandas as pd
import pytest

from dask_ensembles import InputError
from dask_ensembles.estimators.inspection_mixin import get_exportable_parameters
from tests.inspection.models import (
    FEATURES,
    MODEL_NAMES,
    build_estimator,
    convert_to_matrix,
    get_fitted_model,
    make_non_additive,
    make_table,
    predict_response,
)

parametrize_formats = pytest.mark.parametrize("format", ["lightgbm", "onnx"])


def predict_with_export(model, format, frame, directory, **offsets):
    model.export(path := directory / "exported", format)
    schema = json.loads((directory / "exported.schema.json").read_text())
    assert schema["labels"] == (model.classes_.tolist() if hasattr(model, "classes_") else None)
    matrix = convert_to_matrix(frame, schema)
    if format == "lightgbm":
        result = lightgbm.Booster(model_file=path).predict(matrix, num_threads=1)
        return np.column_stack([1 - result, result]) if len(schema["labels"] or []) == 2 else result
    onnx.checker.check_model(path, full_check=True)
    onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime has no build for this version of Python")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    [result] = session.run(None, {"X": matrix, **offsets})
    return result if schema["labels"] else result[:, 0]


def make_boundary_rows(model, frame):
    """Return rows with numbers and timestamps at or next to thresholds, some infinite values and unseen categories."""
    rng, changed = np.random.default_rng(0), {}
    for feature in model.ensemble_.aggregator.schema.features:
        edges = feature.edges
        if feature.logical_type == "timestamps":
            changed[feature.name] = pd.to_datetime(
                rng.choice(edges, len(frame)).astype(np.int64) + rng.integers(-1, 2, len(frame)), unit="us"
            )
        elif feature.categories is None:
            neighbors = [
                np.nextafter(edges.astype(dtype), dtype(to))
                for dtype in (np.float32, np.float64)
                for to in (-np.inf, np.inf)
            ]
            values = np.concatenate(
                [edges, edges.astype(np.float32), *neighbors, [np.nan, np.inf, -np.inf] * (1 + len(edges) // 20)]
            )
            changed[feature.name] = rng.choice(values[~(abs(values) < 1e-35) | (values == 0)], len(frame))
        else:
            changed[feature.name] = frame[feature.name].astype("str").mask(rng.random(len(frame)) < 0.1, "unknown")
    return frame.assign(**changed)


@parametrize_formats
@pytest.mark.parametrize("case", MODEL_NAMES)
def test_exported_model_predicts_the_same(case, format, tmp_path):
    model = get_fitted_model(case)
    frame = pd.concat([make_table(seed=1), make_boundary_rows(model, make_table(6_000, seed=2))])
    tolerance = 1e-7 if (case, format) == ("forest multiclass", "lightgbm") else 1e-12
    np.testing.assert_allclose(
        predict_with_export(model, format, frame, tmp_path), predict_response(model, frame), atol=tolerance, rtol=0
    )


@parametrize_formats
def test_float64_thresholds_and_integer_categories(format, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"big": 2**24 + rng.integers(0, 2, 4_000), "code": rng.integers(-300, 300, 4_000)})
    y = frame.big % 2 + 2.0 * (frame.code % 7 < 3)
    model = build_estimator("forest regression", categorical_features=["code"]).fit(frame, y)
    assert model.score(frame, y) > 0.95
    np.testing.assert_allclose(predict_with_export(model, format, frame, tmp_path), model.predict(frame), atol=1e-12)


@parametrize_formats
def test_single_leaf_trees_and_special_characters_in_names(format, tmp_path):
    frame = pd.DataFrame(0.0, range(40), ["a b", "a_b", "x\ntree_sizes=1", '{"é":[,]}', ""])
    model = build_estimator("boosting binary").fit(frame, np.arange(40) < 10)
    np.testing.assert_allclose(predict_with_export(model, format, frame, tmp_path), model.predict_proba(frame))


def test_lightgbm_encodes_pandas_categories(tmp_path):
    model, frame = get_fitted_model("boosting regression"), make_table(200, seed=1)[FEATURES]
    model.export(tmp_path / "model", "lightgbm")
    prepared = frame.astype({"town": "category", "shop": "category"}).assign(
        when=frame.when.dt.as_unit("us").astype(int)
    )
    booster = lightgbm.Booster(model_file=tmp_path / "model")
    np.testing.assert_allclose(booster.predict(prepared), model.predict(frame))
    assert booster.feature_name() == FEATURES and len(booster.dump_model()["tree_info"]) == 5


def test_unsupported_models_are_rejected(tmp_path):
    tiny = build_estimator("forest regression").fit(np.arange(40)[:, None] * 1e-40, np.arange(40.0))
    for model, format, message in [
        (tiny, "lightgbm", "reads values as small as .* as zero, but the model splits 'x0'"),
        (make_non_additive(tiny), "onnx", "export to onnx needs a sum or mean of trees"),
        (tiny, "onx", "did you mean 'onnx'"),
    ]:
        with pytest.raises(InputError, match=message):
            model.export(tmp_path / "model", format)
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="no input for exposure"):
        get_exportable_parameters(tiny, "lightgbm", ["exposure"])


def test_missing_extra_error_has_the_install_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r'pip install "dask-ensembles\[onnx\]"'):
        get_fitted_model("forest binary").export(tmp_path / "model", "onnx")
