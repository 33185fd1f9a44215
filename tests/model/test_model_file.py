"""Saving and loading model files, including corrupt ones."""

import pickle

import numpy as np
import pytest

from dask_ensembles import GradientBoostingClassifier, ModelFileError, RandomForestClassifier, load
from dask_ensembles.io.location import Location
from dask_ensembles.model.serialization import file_format
from tests.support import assert_same_model, write_shards


@pytest.fixture
def model_path(make_classifier, table, tmp_path):
    make_classifier().fit(table, "y").save(tmp_path / "m")
    return tmp_path / "m"


@pytest.mark.parametrize("url", ["{}/new directory/m.dens", "memory://models/m.dens"])
def test_model_round_trips(make_classifier, table, url, tmp_path):
    model = make_classifier(
        class_weight={"yes": np.float32(2)}, categorical_features=["count"], max_depth=np.int64(4)
    ).fit(table, "y")
    model.save(url.format(tmp_path))
    loaded = load(url.format(tmp_path))
    assert_same_model(loaded, model)
    assert loaded.get_params() == model.get_params() | {"verbose": "auto"}
    assert vars(loaded).keys() == vars(model).keys()
    assert dict(loaded.evaluate(table)) == dict(model.evaluate(table))


def test_truncated_modified_and_unrelated_files_are_rejected(model_path):
    original, rng = model_path.read_bytes(), np.random.default_rng(0)
    truncated = [original[:length] for length in (0, 5, 12, 40, len(original) // 2, len(original) - 1)]
    modified = [
        original[:i] + bytes([original[i] ^ 1]) + original[i + 1 :] for i in rng.integers(12, len(original), 20)
    ]
    for content in (*truncated, *modified, original + b"\0", pickle.dumps({})):
        model_path.write_bytes(content)
        with pytest.raises(ModelFileError, match=r"is damaged|is not a dask-ensembles model"):
            load(model_path)


def test_newer_format_version_requires_an_upgrade(model_path):
    original = model_path.read_bytes()
    model_path.write_bytes(original[:8] + b"\x63" + original[9:])
    with pytest.raises(ModelFileError, match=r"format version 99.*upgrade"):
        load(model_path)


def test_invalid_trees_with_a_valid_checksum_are_rejected_or_safe(model_path, table):
    location, rng, n_rejected = Location.build_from_url(model_path), np.random.default_rng(0), 0
    original = model_path.read_bytes()
    for _ in range(150):
        model_path.write_bytes(original)
        document = file_format.read_payload(location)
        chunk, name = document["ensemble"]["trees"][0], rng.choice(["starts", "splits"])
        chunk[name] = chunk[name].copy()
        chunk[name].flat[rng.integers(chunk[name].size)] = rng.choice([-(2**31), -9999, -1, 0, 1, 9999, 2**31 - 1])
        file_format.write_payload(location, document)
        try:
            assert np.isfinite(load(model_path).predict_proba(table[:200])).all()
        except ModelFileError:
            n_rejected += 1
    assert n_rejected > 75


def test_failed_save_preserves_the_existing_file(model_path, table, monkeypatch):
    def fail_after_partial_write(stream, document):
        stream.write(b"half")
        raise OSError(28, "No space left on device")

    before, model = model_path.read_bytes(), GradientBoostingClassifier(1).fit(table, "y")
    monkeypatch.setattr(file_format, "_write_document", fail_after_partial_write)
    with pytest.raises(OSError, match=r"cannot write .*No space"):
        model.save(model_path)
    assert model_path.read_bytes() == before
    assert list(model_path.parent.iterdir()) == [model_path]


def test_stored_model_contains_no_data_path_or_password(table, tmp_path):
    data, url = write_shards(tmp_path / "secret-path", table), "memory://user:password123@host/progress"
    model = RandomForestClassifier(30, oob_score=True, checkpoint=url).fit(data, "y")
    model.save(tmp_path / "m")
    assert b"password123" not in (tmp_path / "m").read_bytes()
    assert b"secret-path" not in pickle.dumps(model)
    assert load(tmp_path / "m").oob_score_ == model.oob_score_
