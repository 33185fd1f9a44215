"""Detection of Delta, Iceberg and Hudi tables, whose directories also contain the files of deleted rows.

Their files are rejected, except for listed files of a Delta table that the `deltalake` package confirms as current.
"""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from dask_ensembles.errors import InputError
from dask_ensembles.io.location import Location

DELTA_HINT = (
    "A Delta table without deletion vectors or column mapping can be passed as deltalake.DeltaTable(path).file_uris()"
)
_DELTA_LOG = "_delta_log"
# The metadata directory in a table's root: the format, and an expression that reads the current rows.
_FORMATS = {
    _DELTA_LOG: ("a Delta", "deltalake.DeltaTable(path).to_pyarrow_table()"),
    ".hoodie": ("a Hudi", "spark.read.format('hudi').load(path)"),
    "metadata": ("an Iceberg", "pyiceberg's table.scan().to_arrow()"),
}
_ICEBERG_METADATA = re.compile(r"(v\d+|\d{5,}-.+)(\.gz)?\.metadata\.json(\.gz)?|version-hint\.text|snap-\d+-.+\.avro")
_MAX_CONCURRENT_REQUESTS = 16
_S3_OPTION_NAMES = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "endpoint_url": "aws_endpoint_url",
    "region_name": "aws_region",
}


def reject_table_formats(
    root: Location, paths: Iterable[str], explicit_paths: Collection[str], may_exist: Callable[[str], bool]
) -> None:
    """Raise `InputError` if any of `paths`, on the file system of `root`, is in a table and may have deleted rows.

    `explicit_paths` are those that the user listed individually. `may_exist` saves requests for listed directories.
    """
    paths_by_directory = defaultdict[str, set[str]](set)
    for path in paths:
        for variant in {path, _resolve_links(root, path)}:
            for directory in _iterate_ancestors(variant):
                paths_by_directory[directory].add(path)
    metadata_paths = [f"{directory}/{name}" for directory in sorted(paths_by_directory) for name in _FORMATS]
    candidates = [Location(root.filesystem, path) for path in metadata_paths if may_exist(path)]
    with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
        results = list((map if root.is_local else pool.map)(_is_table_metadata, candidates))
    for candidate in itertools.compress(candidates, results):
        directory, _, name = candidate.path.rpartition("/")
        table, table_paths = Location(root.filesystem, directory), paths_by_directory[directory]
        problem = "its Parquet files also contain deleted rows"
        if name == _DELTA_LOG and table_paths.issubset(explicit_paths):
            if (delta_problem := _find_delta_problem(table, table_paths)) is None:
                continue
            problem = delta_problem
        table_format, expression = _FORMATS[name]
        raise InputError(
            f"{table} is {table_format} table, and {problem}. Read the current rows with {expression}, and pass them "
            f"or write them to Parquet files outside the table{f'. {DELTA_HINT}' if name == _DELTA_LOG else ''}"
        )


def _find_delta_problem(table: Location, paths: Iterable[str]) -> str | None:
    """Return why the files `paths` of a Delta table cannot be read as plain Parquet, or None if they can."""
    try:
        from deltalake import DeltaTable
    except ImportError:
        return "its files cannot be verified, because deltalake is not installed in the process that lists them"
    try:
        delta_table = DeltaTable(str(table), storage_options=_convert_storage_options(table))
        reader_features = delta_table.protocol().reader_features or ()
        column_mapping = delta_table.metadata().configuration.get("delta.columnMapping.mode", "none")
        uris = delta_table.file_uris()
    except Exception as error:  # the types vary by backend, and the text can contain a signed URL
        return f"deltalake cannot read its log ({type(error).__name__})"
    if "deletionVectors" in reader_features:
        return "it uses deletion vectors, so its current files can contain deleted rows"
    if column_mapping != "none":
        return "it uses column mapping, so its files do not have the table's column names"
    live_paths = {_resolve_links(table, table.filesystem._strip_protocol(uri)) for uri in uris}
    if stale_paths := [path for path in paths if _resolve_links(table, path) not in live_paths]:
        return f"{Location(table.filesystem, min(stale_paths))} is not a file of its current version"
    return None


def _convert_storage_options(table: Location) -> dict[str, str]:
    """Translate the fsspec options of `table` for deltalake, which shares the names of the Azure credentials."""
    options = table.filesystem.storage_options
    options = {**options, **(options.get("client_kwargs") or {})}
    names = _S3_OPTION_NAMES if "s3" in table.filesystem.protocol else {}
    converted = {names.get(name, name): value for name, value in options.items() if isinstance(value, str)}
    if options.get("anon"):
        converted["skip_signature"] = "true"
    if endpoint := converted.get("aws_endpoint_url"):
        converted["allow_http"] = str(endpoint.startswith("http://")).lower()
    return converted


def _resolve_links(root: Location, path: str) -> str:
    return os.path.realpath(path).replace(os.sep, "/") if root.is_local else path


def _iterate_ancestors(path: str) -> Iterator[str]:
    """Yield the directories above `path`, starting at its bucket or host."""
    is_url = "://" in path
    segments = (path.partition("?")[0] if is_url else path).split("/")
    return ("/".join(segments[:depth]) for depth in range(3 if is_url else 1, len(segments)))


def _is_table_metadata(directory: Location) -> bool:
    # Access to a file does not imply access to its ancestors, and each backend has its own exception types.
    with suppress(Exception):
        if not directory.path.endswith("/metadata"):
            return bool(directory.filesystem.isdir(directory.path))
        paths = directory.filesystem.ls(directory.path, detail=False)
        return any(_ICEBERG_METADATA.fullmatch(path.rpartition("/")[2]) for path in paths)
    return False
