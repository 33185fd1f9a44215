"""Stored keys, data fingerprints and seeded models, as release 0.1.0 wrote them.

These tests use only the public API and the bytes of files. Never regenerate version_1/pins.json to make one pass:
a difference means that existing checkpoints no longer resume, or that a seed gives another model.
"""

import contextlib
import functools
import hashlib
import json
import math
import os
import platform
import shutil
import struct
import sys
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from llvmlite.binding import get_host_cpu_name
from sklearn.base import is_classifier
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeRegressor

import dask_ensembles as de

FIXTURE_DIRECTORY = Path(__file__).parent / "version_1"
SAMPLED = {"subsample": 0.7, "colsample_bytree": 0.8, "max_features": 0.7, "min_samples_leaf": 5}
# Keys below these are the names of metrics or phases, which are data.
OPEN_MAPPINGS = {"timings_", "metrics", "constant", "bounds", "curves", "evals_result_"}

requires_reference_platform = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"),
    reason="the pins are from x86-64 Linux; floating-point rounding can choose other splits elsewhere",
)


def make_members(task):
    return [
        ("boosting", getattr(de, f"GradientBoosting{task}")(3, **SAMPLED)),
        ("forest", getattr(de, f"RandomForest{task}")(3, max_depth=4)),
    ]


ESTIMATORS = {
    "GradientBoostingClassifier": lambda: de.GradientBoostingClassifier(5, early_stopping=True, **SAMPLED),
    "GradientBoostingRegressor": lambda: de.GradientBoostingRegressor(5, **SAMPLED),
    "GradientBoostingRanker": lambda: de.GradientBoostingRanker(5, **SAMPLED),
    "AdaBoostClassifier": lambda: de.AdaBoostClassifier(5, max_depth=2),
    "AdaBoostRegressor": lambda: de.AdaBoostRegressor(5),
    "RandomForestClassifier": lambda: de.RandomForestClassifier(20, max_depth=4, oob_score=True),
    "RandomForestRegressor": lambda: de.RandomForestRegressor(5, max_features=0.5, min_samples_leaf=5),
    "ExtraTreesClassifier": lambda: de.ExtraTreesClassifier(5, max_depth=6),
    "ExtraTreesRegressor": lambda: de.ExtraTreesRegressor(5, max_depth=6, max_samples=0.5),
    "BaggingClassifier": lambda: de.BaggingClassifier(n_estimators=5, max_features=0.6, max_depth=5),
    "BaggingRegressor": lambda: de.BaggingRegressor(n_estimators=5, max_features=0.6, max_depth=5),
    "VotingClassifier": lambda: de.VotingClassifier(make_members("Classifier"), voting="soft", weights=[2, 1]),
    "VotingRegressor": lambda: de.VotingRegressor(make_members("Regressor")),
    "StackingClassifier": lambda: de.StackingClassifier(make_members("Classifier"), cv=2),
    "StackingRegressor": lambda: de.StackingRegressor(make_members("Regressor"), cv=2),
    "IsolationForest": lambda: de.IsolationForest(5, max_features=0.8, contamination=0.1),
    # More rows than the samples for bin edges and target encodings, so that their random keys matter.
    "many_rows": lambda: de.GradientBoostingRegressor(2, max_depth=3),
    "nested_members": lambda: de.BaggingRegressor(de.RandomForestRegressor(2, max_depth=3), n_estimators=2),
    "third_party_members": lambda: de.VotingRegressor(
        [("tree", DecisionTreeRegressor(splitter="random", max_depth=3)), ("linear", LinearRegression())]
    ),
}
CHECKPOINTED = ["GradientBoostingClassifier", "RandomForestRegressor", "AdaBoostClassifier", "AdaBoostRegressor"]


@functools.cache
def make_table(row_count):
    """Return mixed columns and three targets, using only arithmetic that is identical on every CPU."""
    uniform = (np.random.PCG64(0).random_raw((8, row_count)) >> 11) * 2.0**-53
    color_codes, city_codes = (uniform[3] * 6).astype(int), (uniform[4] * 60).astype(int)
    signal = 3 * uniform[0] + uniform[1] + (color_codes % 2) + (city_codes % 7) / 3 + uniform[6]
    return pd.DataFrame(
        {
            "number": uniform[0],
            "nullable": np.where(uniform[7] < 0.2, np.nan, uniform[1]),
            "integer": (uniform[2] * 10).astype(np.int64),
            "color": pd.array(np.array([*"rgbcm", None])[color_codes], "str"),
            "city": pd.array(np.array([f"city {code}" for code in range(60)])[city_codes], "str"),
            "timestamp": (1_600_000_000 + uniform[5] * 1e7).astype(np.int64).astype("datetime64[s]"),
            "value": signal,
            "label": np.array(["low", "medium", "high"])[np.digitize(signal, [3.3, 4.6])],
            "relevance": np.digitize(signal, [3, 4, 5]),
            "query": np.arange(row_count) // 10,
        }
    )


def fit_case(name, **parameters):
    model = ESTIMATORS[name]().set_params(random_state=7, verbose=False, **parameters)
    table = make_table(120_000 if name == "many_rows" else 1_200)
    features = list(table.columns[: {"third_party_members": 1}.get(name, 6)])
    if name == "GradientBoostingRanker":
        return model.fit(table, "relevance", group="query", features=features)
    target = None if name == "IsolationForest" else "label" if is_classifier(model) else "value"
    return model.fit(table, target, features=features)


def read_document(path):
    """Parse a file as docs/model-files.md specifies it."""
    content = Path(path).read_bytes()
    assert content[:12] == b"\x89DENS\r\n\x1a\x01\0\0\0"
    assert hashlib.sha256(content[:-32]).digest() == content[-32:]

    def decode_array(entry):
        if "$array" not in entry:
            return entry
        dtype, shape, offset, length = entry["$array"]
        byte_count = math.prod(shape) * np.dtype(dtype).itemsize
        return np.frombuffer(pa.decompress(content[offset : offset + length], byte_count, "zstd"), dtype).reshape(shape)

    (json_length,) = struct.unpack("<Q", content[-40:-32])
    return json.loads(content[-40 - json_length : -40], object_hook=decode_array)


def iterate_leaves(value, path=()):
    """Yield each scalar, array or empty container with the keys that lead to it. List indices are left out."""
    if isinstance(value, dict) and value and not OPEN_MAPPINGS.intersection(path):
        for key in sorted(value):
            yield from iterate_leaves(value[key], (*path, key))
    elif isinstance(value, list) and value:
        for item in value:
            yield from iterate_leaves(item, path)
    else:
        yield path, value


def list_key_paths(document):
    """Return each key prefixed by its parent key, such as "head.baseline"."""
    paths = {path for path, _ in iterate_leaves(document)}
    return {".".join(path[max(end - 2, 0) : end]) for path in paths for end in range(1, len(path) + 1)}


def summarize_ensemble(ensemble, key_paths):
    """Hash the discrete and the floating-point values separately, skipping keys that later releases added."""
    discrete, floats, sums = hashlib.sha256(), hashlib.sha256(), {}
    for path, value in iterate_leaves(ensemble, ("ensemble",)):
        if ".".join(path[-2:]) not in key_paths or path[-1] in ("skops", "n_bytes"):  # these follow other libraries
            continue
        array = np.asarray(value)
        content = repr((path, array.dtype.str, array.shape, array.tolist())).encode()
        if array.dtype.kind != "f":
            discrete.update(content)
            continue
        sums[path[-1]] = sums.get(path[-1], 0.0) + float(np.abs(array, dtype=np.float64).sum())
        if "linear" not in path:  # fitted by scikit-learn, with BLAS
            floats.update(content)
    return {"discrete_hash": discrete.hexdigest()[:16], "float_hash": floats.hexdigest()[:16], "float_sums": sums}


def predict_first_rows(model):
    predict = getattr(model, "predict_proba", getattr(model, "score_samples", model.predict))
    return predict(make_table(1_200)[:3]).ravel().tolist()


@contextlib.contextmanager
def interrupt_at_first_checkpoint(path):
    """Interrupt a fit directly after it has written its first checkpoint."""
    replace_file = os.replace

    def replace_and_interrupt(source, destination):
        if Path(destination) != path:
            return replace_file(source, destination)
        if not path.exists():
            replace_file(source, destination)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, dask.config.set({"ensembles.checkpoint-interval": "0s"}):
        patch.setattr("os.replace", replace_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            yield


@pytest.fixture(scope="module")
def pins():
    return json.loads((FIXTURE_DIRECTORY / "pins.json").read_text())


@pytest.fixture(scope="module", params=ESTIMATORS)
def saved_case(request, tmp_path_factory):
    model, path = fit_case(request.param), tmp_path_factory.mktemp("pins") / "model"
    model.save(path)
    return request.param, model, read_document(path)


def test_model_file_has_the_released_keys(saved_case, pins):
    name, _, document = saved_case
    assert set(pins["models"][name]["keys"].split()) <= list_key_paths(document)
    assert (document["kind"], document["estimator"]) == ("model", pins["models"][name]["estimator"])


@requires_reference_platform
def test_seeded_model_equals_the_released_model(saved_case, pins):
    name, model, document = saved_case
    expected = pins["models"][name]
    summary = summarize_ensemble(document["ensemble"], set(expected["keys"].split()))
    assert summary["discrete_hash"] == expected["discrete_hash"]
    assert summary["float_sums"] == pytest.approx(expected["float_sums"], rel=1e-5)
    assert predict_first_rows(model) == pytest.approx(expected["predictions"], rel=1e-5)
    assert document["fitted"].get("bootstraps_id_") == expected["bootstraps_id"]
    if get_host_cpu_name() == pins["cpu_name"]:  # the last bits depend on the CPU's vector instructions
        assert summary["float_hash"] == expected["float_hash"]


@requires_reference_platform
def test_permutation_importance_uses_the_released_permutations(pins):
    importances = fit_case("GradientBoostingRegressor").permutation_importance(make_table(1_200), n_repeats=2)
    assert importances["importance"].to_dict() == pytest.approx(pins["permutation_importance"], rel=1e-5)


def test_description_has_the_released_keys(pins):
    assert set(pins["description_keys"]) <= fit_case("AdaBoostClassifier").describe().to_dict().keys()


@pytest.mark.parametrize("name", CHECKPOINTED)
def test_checkpoint_has_the_released_keys_and_fingerprint(name, tmp_path):
    with interrupt_at_first_checkpoint(tmp_path / "checkpoint"):
        fit_case(name, checkpoint=tmp_path / "checkpoint")
    document, expected = read_document(tmp_path / "checkpoint"), read_document(FIXTURE_DIRECTORY / f"{name}.checkpoint")
    assert list_key_paths(expected) <= list_key_paths(document)
    assert expected["settings"].items() <= document["settings"].items()
    for key in ("kind", "seed", "fingerprint"):
        assert document[key] == expected[key]


@pytest.mark.parametrize("name", CHECKPOINTED)
def test_released_checkpoint_resumes_to_the_uninterrupted_model(name, tmp_path):
    resumed = fit_case(name, checkpoint=shutil.copy(FIXTURE_DIRECTORY / f"{name}.checkpoint", tmp_path))
    assert any("Resuming" in note for note in resumed.notes_)
    uninterrupted, table = fit_case(name), make_table(1_200)
    method = "predict_proba" if is_classifier(resumed) else "predict"
    np.testing.assert_allclose(getattr(resumed, method)(table), getattr(uninterrupted, method)(table), rtol=1e-6)
