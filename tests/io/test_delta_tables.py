"""Listed files of a Delta table are read only if deltalake confirms that they contain the current rows."""

import sys

import numpy as np
import pandas as pd
import pytest

from dask_ensembles import GradientBoostingClassifier, InputError

deltalake = pytest.importorskip("deltalake", reason="deltalake is needed to write and verify Delta tables")

FRAME = pd.DataFrame({"x": np.arange(40.0), "region": ["east", "north é"] * 20, "y": np.repeat(["no", "yes"], 20)})


def fit_classifier(data, **options):
    return GradientBoostingClassifier(2, verbose=False).fit(data, "y", **options)


def write_two_versions(url, **options):
    """Write a table and overwrite it. Return the file URIs of the stale version and of the current one."""
    versions = []
    for frame in FRAME.assign(y="stale"), FRAME:
        deltalake.write_deltalake(url, frame, partition_by=["region"], mode="overwrite", **options)
        versions.append(deltalake.DeltaTable(url, **options).file_uris())
    return versions


def test_current_files_are_read(tmp_path):
    _, uris = write_two_versions(tmp_path / "my table")
    model = fit_classifier(uris)
    assert model.classes_.tolist() == ["no", "yes"]
    assert model.feature_names_in_.tolist() == ["x", "region"]
    assert len(model.predict(uris).compute()) == len(FRAME)
    (tmp_path / "link").symlink_to(tmp_path / "my table")
    assert model.evaluate([uri.replace("my table", "link") for uri in uris]).n_rows == len(FRAME)
    assert model.evaluate(uris[0]).n_rows == len(FRAME) // 2


def test_list_with_stale_file_is_rejected(tmp_path):
    stale_uris, uris = write_two_versions(tmp_path)
    with pytest.raises(InputError, match=r"a Delta table.*not a file of its current version.*file_uris\(\)") as raised:
        fit_classifier([*uris, stale_uris[0]])
    assert stale_uris[0] in str(raised.value)


@pytest.mark.parametrize("pattern", ["", "region=east", "*/*.parquet"])
def test_directory_or_glob_is_rejected(pattern, tmp_path):
    deltalake.write_deltalake(tmp_path, FRAME, partition_by=["region"])
    with pytest.raises(InputError, match=r"a Delta table.*file_uris\(\)"):
        fit_classifier(tmp_path / pattern)


@pytest.mark.parametrize(
    ("configuration", "feature"),
    [
        ({"delta.enableDeletionVectors": "true"}, "deletion vectors"),
        ({"delta.columnMapping.mode": "name"}, "column mapping"),
    ],
)
def test_table_with_unsupported_feature_is_rejected(configuration, feature, tmp_path):
    deltalake.write_deltalake(tmp_path, FRAME, configuration=configuration)
    with pytest.raises(InputError, match=f"a Delta table, and it uses {feature}"):
        fit_classifier(deltalake.DeltaTable(tmp_path).file_uris())


def test_files_are_rejected_without_deltalake(tmp_path, monkeypatch):
    _, uris = write_two_versions(tmp_path)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(InputError, match=r"a Delta table.*deltalake is not installed"):
        fit_classifier(uris)


def test_error_for_delta_table_object_names_file_uris(tmp_path):
    deltalake.write_deltalake(tmp_path, FRAME)
    with pytest.raises(InputError, match=r"unsupported type deltalake\.DeltaTable.*file_uris\(\)"):
        fit_classifier(deltalake.DeltaTable(tmp_path))


@pytest.mark.slow
def test_s3_table_is_verified_with_the_storage_options(monkeypatch):
    import fsspec

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        options = {"key": "k", "secret": "s", "endpoint_url": endpoint, "client_kwargs": {"region_name": "us-east-1"}}
        fsspec.filesystem("s3", **options).call_s3("create_bucket", Bucket="delta")
        delta_options = {
            "aws_access_key_id": "k",
            "aws_secret_access_key": "s",
            "aws_endpoint_url": endpoint,
            "aws_region": "us-east-1",
            "allow_http": "true",
        }
        stale_uris, uris = write_two_versions("s3://delta/table", storage_options=delta_options)
        assert fit_classifier(uris, storage_options=options).classes_.tolist() == ["no", "yes"]
        with pytest.raises(InputError, match="not a file of its current version"):
            fit_classifier(stale_uris, storage_options=options)
    finally:
        server.stop()
