"""An output is complete, old or new, after a fault in any step of its replacement."""

import errno
import hashlib
import itertools
import json
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from dask_ensembles import GradientBoostingRegressor, InputError
from dask_ensembles.io import output_files
from dask_ensembles.io.location import Location
from dask_ensembles.io.output_files import FileType, check_output_path, commit_files, stage_files, write_atomic

KILL_AT_RENAME = """
import os, sys
from tests.io.test_output_files import write_dataset

sys.addaudithook(lambda event, arguments: os._exit(9) if event == sys.argv[2] else None)
write_dataset(sys.argv[1], [4, 5])
"""


@pytest.fixture(params=["local", "memory"])
def root(request, tmp_path):
    """The URL of an empty directory."""
    return str(tmp_path) if request.param == "local" else f"memory://{uuid.uuid4().hex}"


@pytest.fixture
def disable_exchange(monkeypatch):
    monkeypatch.setattr(output_files, "_exchange_directory", lambda *arguments: False)


@pytest.fixture
def exit_on_sigterm():
    previous_handler = signal.signal(signal.SIGTERM, lambda *arguments: sys.exit(1))
    yield
    signal.signal(signal.SIGTERM, previous_handler)


def raise_io_error():
    raise OSError(errno.EIO, "injected error")


def raise_sigterm():
    signal.raise_signal(signal.SIGTERM)


def intercept_moves(patch, callback, indices=None):
    """Call `callback` before directory file move whose index is in `indices`, or before every move."""
    move_file, counter = output_files._move_file, itertools.count()

    def move_after_callback(source, destination):
        if indices is None or next(counter) in indices:
            callback()
        move_file(source, destination)

    patch.setattr(output_files, "_move_file", move_after_callback)


def write_dataset(url, values, storage_options=None):
    """Replace the dataset at `url` with one file per value."""
    directory, names = (
        Location.build_from_url(url, storage_options),
        [f"prediction.{index}.parquet" for index in range(len(values))],
    )
    old_names = [name for name in output_files.list_names(directory) if not output_files.is_hidden(name)]
    with stage_files(directory) as staging:
        for name, value in zip(names, values, strict=True):
            with output_files.open_durable(staging.locate_file(name)) as stream:
                pd.DataFrame({"value": [value]}).to_parquet(stream, index=False)
        commit_files(directory, staging, old_names, names)


def read_dataset(url, storage_options=None):
    return pd.read_parquet(url, storage_options=storage_options).value.tolist()


@pytest.mark.parametrize("move_index", range(5))
@pytest.mark.parametrize(("fault", "expected"), [(raise_io_error, [1, 2, 3]), (raise_sigterm, [4, 5])])
@pytest.mark.usefixtures("disable_exchange", "exit_on_sigterm")
def test_directory_is_complete_after_fault(root, fault, expected, move_index, monkeypatch):
    write_dataset(url := f"{root}/scores", [1, 2, 3])
    intercept_moves(monkeypatch, fault, [move_index])
    with pytest.raises((OSError, SystemExit)):
        write_dataset(url, [4, 5])
    assert read_dataset(url) == expected
    assert len(output_files.list_names(Location.build_from_url(url))) == len(expected)


def test_directory_is_restored_if_object_store_fails_to_delete_after_copy(monkeypatch):
    write_dataset(url := f"memory://{uuid.uuid4().hex}", [1, 2, 3])
    move, counter = MemoryFileSystem.mv, itertools.count()

    def copy_and_fail(filesystem, source, destination):
        if next(counter) == 4:
            filesystem.cp_file(source, destination)
            raise_io_error()
        move(filesystem, source, destination)

    monkeypatch.setattr(MemoryFileSystem, "mv", copy_and_fail)
    with pytest.raises(OSError, match="injected"):
        write_dataset(url, [4, 5])
    assert read_dataset(url) == [1, 2, 3]


@pytest.mark.usefixtures("disable_exchange")
def test_reader_fails_between_moves_and_one_hidden_copy_is_complete(root, monkeypatch):
    """The state between two moves is the state that a killed process leaves."""
    write_dataset(url := f"{root}/scores", [1, 2, 3])

    def check_state():
        with pytest.raises(pa.ArrowInvalid, match="INCOMPLETE"):
            read_dataset(url)
        directories = [
            Location.build_from_url(f"{url}/{name}") for name in output_files.list_names(Location.build_from_url(url))
        ]
        copies = [
            read_dataset(str(directory))
            for directory in directories
            if "/_" in directory.path[-30:] and output_files.list_names(directory)
        ]
        assert [1, 2, 3] in copies or [4, 5] in copies

    intercept_moves(monkeypatch, check_state)
    write_dataset(url, [4, 5])
    assert read_dataset(url) == [4, 5]


@pytest.mark.usefixtures("disable_exchange")
def test_persistent_error_keeps_backup_and_next_write_recovers(root, monkeypatch):
    write_dataset(url := f"{root}/scores", [1, 2, 3])
    with monkeypatch.context() as patch:
        intercept_moves(patch, raise_io_error, range(4, 100))
        with pytest.raises(OSError, match="injected"):
            write_dataset(url, [4, 5])
    [backup] = [name for name in output_files.list_names(Location.build_from_url(url)) if name.endswith("backup")]
    assert read_dataset(f"{url}/{backup}") == [1, 2, 3]
    write_dataset(url, [6, 7])
    assert sorted(output_files.list_names(Location.build_from_url(url))) == [
        "prediction.0.parquet",
        "prediction.1.parquet",
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="requires renameat2")
def test_local_directory_is_exchanged_with_its_mode_and_hidden_files(tmp_path):
    write_dataset(directory := tmp_path / "scores [v2]", [1, 2, 3])
    (directory / ".gitignore").write_text("*")
    directory.chmod(0o750)
    (link := tmp_path / "link").symlink_to(directory)
    inode = directory.stat().st_ino
    write_dataset(link, [4, 5])
    assert read_dataset(link) == [4, 5]
    assert ((directory / ".gitignore").read_text(), directory.stat().st_mode & 0o777) == ("*", 0o750)
    assert sorted(os.listdir(tmp_path)) == ["link", "scores [v2]"]
    if directory.stat().st_ino == inode:
        pytest.skip("the file system does not support RENAME_EXCHANGE")


def test_staged_files_are_invisible_to_dask(tmp_path):
    write_dataset(tmp_path / "scores", [1])
    with stage_files(Location.build_from_url(tmp_path / "scores")) as staging:
        with output_files.open_durable(staging.locate_file("prediction.0.parquet")) as stream:
            pd.DataFrame({"value": [2]}).to_parquet(stream, index=False)
        assert dd.read_parquet(tmp_path / "scores").compute(scheduler="sync").value.tolist() == [1]


@pytest.fixture(scope="module")
def models():
    X = np.random.default_rng(0).normal(size=(100, 3))
    return [GradientBoostingRegressor(2, verbose=False).fit(X[:, :count], X[:, 0]) for count in (2, 3)]


@pytest.mark.parametrize("move_index", range(2))
@pytest.mark.parametrize(("fault", "feature_count"), [(raise_io_error, 2), (raise_sigterm, 3)])
@pytest.mark.usefixtures("exit_on_sigterm")
def test_export_matches_its_schema_after_fault(root, models, fault, feature_count, move_index, monkeypatch):
    models[0].export(url := f"{root}/model.txt", "lightgbm")
    intercept_moves(monkeypatch, fault, [move_index])
    with pytest.raises((OSError, SystemExit)):
        models[1].export(url, "lightgbm")
    filesystem = Location.build_from_url(url).filesystem
    schema = json.loads(filesystem.cat_file(f"{url}.schema.json"))
    assert len(schema["features"]) == feature_count
    assert schema["sha256"] == hashlib.sha256(filesystem.cat_file(url)).hexdigest()
    assert len(output_files.list_names(Location.build_from_url(root))) == 2


def test_export_does_not_replace_model_at_schema_path(root, models):
    models[0].save(f"{root}/model.txt.schema.json")
    with pytest.raises(InputError, match=r"schema\.json holds a model"):
        models[0].export(f"{root}/model.txt", "lightgbm")


@pytest.mark.parametrize("method", ["save", "report"])
def test_file_is_unchanged_after_failed_write(root, models, method, monkeypatch):
    location = Location.build_from_url(f"{root}/output")
    write_atomic(location, b"old content")
    intercept_moves(monkeypatch, raise_io_error)
    with pytest.raises(OSError, match="cannot write"):
        getattr(models[0], method)(f"{root}/output")
    assert location.filesystem.cat_file(location.path) == b"old content"
    assert output_files.list_names(Location.build_from_url(root)) == ["output"]


@pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX modes and links")
def test_write_keeps_symbolic_link_and_mode(tmp_path):
    (target := tmp_path / "target").touch(0o600)
    (link := tmp_path / "link").symlink_to(target)
    write_atomic(Location.build_from_url(link), b"new")
    assert (Path.readlink(link), target.read_bytes(), target.stat().st_mode & 0o777) == (target, b"new", 0o600)


@pytest.mark.parametrize(
    ("content", "replaceable", "overwrite", "message"),
    [
        (b"PAR1 data", FileType.MODEL | FileType.OTHER, True, "holds a model or data"),
        (output_files.MODEL_SIGNATURE, FileType.OTHER, True, "holds a model or data"),
        (b"text", FileType.MODEL, True, "is not a model"),
        (b"text", FileType.OTHER, False, "pass --overwrite"),
        (b"", FileType.MODEL, False, "pass --overwrite"),
    ],
)
def test_check_output_path_rejects_existing_file(root, content, replaceable, overwrite, message):
    write_atomic(location := Location.build_from_url(f"{root}/output"), content)
    with pytest.raises(InputError, match=message):
        check_output_path(location, replaceable, overwrite=overwrite)


@pytest.mark.slow
def test_s3_directory_is_restored_after_error_and_then_replaced(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    try:
        endpoint_url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        options = {"key": "testing", "secret": "testing", "endpoint_url": endpoint_url}
        pytest.importorskip("s3fs").S3FileSystem(**options).mkdir("bucket")
        write_dataset(url := "s3://bucket/scores", [1, 2, 3], options)
        intercept_moves(monkeypatch, raise_io_error, [4])
        with pytest.raises(OSError, match="injected"):
            write_dataset(url, [4, 5], options)
        assert read_dataset(url, options) == [1, 2, 3]
        write_dataset(url, [4, 5], options)
        assert read_dataset(url, options) == [4, 5]
        assert len(output_files.list_names(Location.build_from_url(url, options))) == 2
    finally:
        server.stop()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="requires renameat2")
@pytest.mark.parametrize(("event", "expected"), [("os.rename", [1, 2, 3]), ("shutil.rmtree", [4, 5])])
def test_local_directory_is_complete_after_kill(tmp_path, event, expected):
    """The events come directly before and after the exchange."""
    write_dataset(directory := tmp_path / "scores", [1, 2, 3])
    command = [sys.executable, "-c", KILL_AT_RENAME, directory, event]
    assert subprocess.run(command, cwd=Path(__file__).parents[2], check=False).returncode == 9
    assert read_dataset(directory) == expected
