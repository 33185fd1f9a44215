"""Listing and rereading files: table formats, unlistable directories, replaced files and cached listings."""

import functools
import http.server
import os
import sys
import threading
import uuid
from dataclasses import replace

import fsspec
import numpy as np
import pandas as pd
import pytest

from dask_ensembles import GradientBoostingRegressor, InputError
from dask_ensembles.errors import DataChangedError
from dask_ensembles.io.listing import list_files
from dask_ensembles.io.location import Location, read_file_version

FRAME = pd.DataFrame({"x": np.arange(40.0), "y": np.arange(40.0)})
METADATA_FILES = {
    "Delta": "_delta_log/00000000000000000000.json",
    "Hudi": ".hoodie/hoodie.properties",
    "Iceberg": "metadata/00001-6a1f0c52-7d5e-4c0e-9d55-1b2f3c4d5e6f.metadata.json",
}


@pytest.fixture(scope="module")
def model():
    return GradientBoostingRegressor(3, min_samples_leaf=1, verbose=False).fit(FRAME, "y")


@pytest.fixture(params=["file", "memory"])
def root(request, tmp_path):
    if request.param == "file":
        yield tmp_path.as_posix()
    else:
        yield (url := f"memory://{uuid.uuid4().hex}")
        fsspec.filesystem("memory").rm(url, recursive=True)


def write_files(root, *names, frame=FRAME):
    for name in names:
        with fsspec.open(f"{root}/{name}", "wb") as stream:
            stream.write(frame.to_parquet(compression=None))


def list_names(root, pattern):
    prefix = Location.build_from_url(root).path
    return [
        file.location.path.removeprefix(f"{prefix}/")
        for file in list_files([Location.build_from_url(f"{root}/{pattern}")])
    ]


def deny_listing(monkeypatch, directory):
    scandir = os.scandir

    def scan_directory(path):
        if os.path.samefile(path, directory):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scan_directory)


@pytest.mark.parametrize("table_format", METADATA_FILES)
def test_table_format_is_rejected_by_any_path(table_format, root):
    write_files(root, "table/data/k=1/a.parquet", "plain/a.parquet", f"table/{METADATA_FILES[table_format]}")
    for path in ("", "table", "table/data/", "table/data/k=1", "table/data/k=1/a.parquet", "**/*.parquet", "t*/d*/*"):
        with pytest.raises(InputError, match=f"table is an? {table_format} table"):
            list_files([Location.build_from_url(f"{root}/plain/a.parquet"), Location.build_from_url(f"{root}/{path}")])
    assert list_names(root, "plain") == list_names(root, "*/*.parquet") == ["plain/a.parquet"]


def test_table_format_is_rejected_through_symlink_and_by_each_reader(model, tmp_path):
    write_files(tmp_path, "table/k=1/a.parquet", f"table/{METADATA_FILES['Delta']}")
    (path := tmp_path / "link").symlink_to(tmp_path / "table" / "k=1")
    for read in (
        model.predict,
        model.evaluate,
        lambda path: GradientBoostingRegressor().fit(FRAME, "y", eval_set=path),
    ):
        with pytest.raises(InputError, match="Delta"):
            read(path)


def test_ordinary_metadata_directory_is_accepted(root):
    write_files(root, "data/a.parquet", "metadata/sales.metadata.json")
    assert list_names(root, "data") == ["data/a.parquet"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.parquet", ["a.parquet"]),
        ("b/*", ["b/c/e.parquet", "b/d.parquet"]),
        ("*/c", ["b/c/e.parquet"]),
        ("[b]/?.parquet", ["b/d.parquet"]),
        ("**/[ae].parquet", ["a.parquet", "b/c/e.parquet"]),
        ("**/c/*", ["b/c/e.parquet"]),
        ("b/**", ["b/c/e.parquet", "b/d.parquet"]),
    ],
)
def test_glob_matches(pattern, expected, root):
    write_files(root, "a.parquet", "b/d.parquet", "b/c/e.parquet", "b/_temporary/e.parquet")
    assert list_names(root, pattern) == expected


@pytest.mark.parametrize("pattern", ["", "a", "a/denied", "*/*/*.parquet", "**/*.parquet", "a/*"])
def test_unlistable_directory_raises(pattern, tmp_path, monkeypatch):
    write_files(tmp_path, "a/allowed/0.parquet", "a/denied/0.parquet")
    deny_listing(monkeypatch, tmp_path / "a" / "denied")
    with pytest.raises(InputError, match="a/denied cannot be listed: Permission denied"):
        list_names(tmp_path, pattern)


@pytest.mark.parametrize("directory", ["", "metadata", "data/_temporary", "data/lost+found"])
def test_unlistable_directory_without_data_is_ignored(directory, tmp_path, monkeypatch):
    write_files(tmp_path, "data/0.parquet")
    (tmp_path / directory).mkdir(exist_ok=True)
    deny_listing(monkeypatch, tmp_path / directory)
    assert list_names(tmp_path, "data") == list_names(tmp_path, "data/*") == ["data/0.parquet"]


def test_replacement_with_identical_footer_is_detected(model, root):
    write_files(root, "a.parquet")
    predictions = model.predict(f"{root}/a.parquet")
    write_files(root, "a.parquet", frame=FRAME[::-1].reset_index(drop=True))
    with pytest.raises(DataChangedError, match=r"a\.parquet changed"):
        predictions.compute()


def test_replacement_with_preserved_mtime_is_detected(model, tmp_path):
    write_files(tmp_path, "a.parquet")
    predictions, stat = model.predict(tmp_path / "a.parquet"), (tmp_path / "a.parquet").stat()
    (tmp_path / "a.parquet").chmod(0o600)
    np.testing.assert_array_equal(predictions.compute(), model.predict(FRAME))
    write_files(tmp_path, "b.parquet", frame=FRAME[::-1].reset_index(drop=True))
    os.utime(tmp_path / "b.parquet", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    (tmp_path / "b.parquet").replace(tmp_path / "a.parquet")
    with pytest.raises(DataChangedError):
        predictions.compute()


def test_earlier_copy_on_another_host_is_the_same_version(tmp_path):
    write_files(tmp_path, "a", "b")
    version = replace(read_file_version(Location.build_from_url(tmp_path / "a")), scope="other")
    for offset, expected in ((-60, True), (60, False)):
        os.utime(tmp_path / "b", (0, version.observed_at + offset))
        assert version.matches(read_file_version(Location.build_from_url(tmp_path / "b"))) == expected


@pytest.mark.slow
def test_http_file_is_read_unless_in_a_table(model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)  # the log here is a placeholder

    class RangeHandler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if not (byte_range := self.headers["Range"]):
                return super().do_GET()
            first, last = map(int, byte_range.removeprefix("bytes=").split("-"))
            self.send_response(206)
            self.end_headers()
            return self.wfile.write((tmp_path / self.path[1:]).read_bytes()[first : last + 1])

    write_files(tmp_path, "plain/a.parquet", "table/a.parquet", f"table/{METADATA_FILES['Delta']}")
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(RangeHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            for path in ("plain/a.parquet", "plain/*.parquet"):
                np.testing.assert_array_equal(model.predict(f"{url}/{path}").compute(), model.predict(FRAME))
            with pytest.raises(InputError, match="Delta"):
                model.predict(f"{url}/table/a.parquet")
        finally:
            server.shutdown()


@pytest.mark.slow
def test_s3_changes_by_another_client_are_seen(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)  # the log here is a placeholder
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        options = {"key": "k", "secret": "s", "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}"}
        reader = fsspec.filesystem("s3", **options)
        writer = fsspec.filesystem("s3", skip_instance_cache=True, **options)
        writer.mkdir("listing")
        writer.pipe_file("listing/data/k=1/0.parquet", FRAME.to_parquet())
        predictions = model.predict("s3://listing/data", storage_options=options)
        reader.ls("listing/data/k=1")
        writer.pipe("listing/data/k=1/0.parquet", pd.concat([FRAME, FRAME]).to_parquet())
        writer.pipe("listing/data/k=1/1.parquet", FRAME.to_parquet())
        with pytest.raises(DataChangedError):
            predictions.compute()
        for path in ("", "/data", "/data/*/*.parquet", "/**/*.parquet"):
            assert len(model.predict(f"s3://listing{path}", storage_options=options).compute()) == 3 * len(FRAME)
        for table_format, name in METADATA_FILES.items():
            writer.pipe({f"listing/{table_format}/{key}": FRAME.to_parquet() for key in (name, "k=1/0.parquet")})
            for path in ("", "/k=1", "/*/*.parquet", "/k=1/0.parquet"):
                with pytest.raises(InputError, match=f"an? {table_format} table"):
                    model.predict(f"s3://listing/{table_format}{path}", storage_options=options)
    finally:
        server.stop()
