"""Expansion of paths, directories and globs into a fixed list of data files with their Hive keys."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from glob import has_magic
from typing import NotRequired, TypedDict

from dask.utils import natural_sort_key
from fsspec.utils import glob_translate

from dask_ensembles.errors import InputError
from dask_ensembles.io.hive_keys import parse_key_texts
from dask_ensembles.io.location import Location
from dask_ensembles.io.table_formats import reject_table_formats


@dataclass(frozen=True)
class DataFile:
    """A listed file. `size` is in bytes."""

    location: Location
    size: int
    key_texts: dict[str, str | None]  # the value of each `key=value` ancestor directory
    outer_keys: frozenset[str]  # the keys in the common prefix of all roots, which are not features by default


class _ListingEntry(TypedDict):
    name: str
    type: str
    size: int
    islink: NotRequired[bool]


def list_files(roots: Sequence[Location]) -> list[DataFile]:
    """List the data files of each root in order: a file, a directory or a glob. No file may occur twice."""
    listers = {root.filesystem: _FileLister(root) for root in roots}
    files = [
        (Location(root.filesystem, path), size)
        for root in roots
        for path, size in listers[root.filesystem].list_data_files(root)
    ]
    for filesystem, lister in listers.items():
        paths = [location.path for location, _ in files if location.filesystem is filesystem]
        explicit_paths = {root.path for root in roots if root.filesystem is filesystem}
        reject_table_formats(lister.root, paths, explicit_paths, lister.may_exist)
    if duplicates := [path for path, count in Counter(location for location, _ in files).items() if count > 1]:
        raise InputError(f"the paths overlap: {duplicates[0]} would be read more than once")
    segments_by_depth = zip(*map(_get_literal_prefix, roots), strict=False)
    common_depth = len(list(itertools.takewhile(lambda segments: len(set(segments)) == 1, segments_by_depth)))
    directories = [location.path.split("/")[:-1] for location, _ in files]
    inner_keys = {key for path in directories for key in parse_key_texts(path[common_depth:])}
    return [
        DataFile(location, size, keys, frozenset(keys.keys() - inner_keys))
        for (location, size), keys in zip(files, map(parse_key_texts, directories), strict=True)
    ]


def _get_literal_prefix(root: Location) -> list[str]:
    """Return the path segments of `root` before the first one with a wildcard."""
    return list(itertools.takewhile(lambda segment: not has_magic(segment), root.path.rstrip("/").split("/")))


class _FileLister:
    """A lister for one file system. Unlike fsspec's `find` and `glob`, it raises for an unlistable directory."""

    def __init__(self, root: Location) -> None:
        root.clear_listing_cache()
        self.root, self._filesystem = root, root.filesystem
        self._listed_directories: set[str] = set()
        self._seen_paths: set[str] = set()

    def may_exist(self, path: str) -> bool:
        """Return False if an earlier listing shows that `path` does not exist."""
        return path in self._seen_paths or path.rpartition("/")[0] not in self._listed_directories

    def list_data_files(self, root: Location) -> list[tuple[str, int]]:
        """Return the path and size of each data file that `root` selects, in natural order."""
        if self._filesystem.isfile(root.path):
            return [(root.path, self._filesystem.size(root.path))]
        if self._filesystem.isdir(root.path):
            sizes = self._walk_directory(root.path.rstrip("/"))
        elif has_magic(root.path):
            prefix = _get_literal_prefix(root)
            sizes = self._expand_glob("/".join(prefix), root.path.rstrip("/").split("/")[len(prefix) :])
        else:
            raise FileNotFoundError(f"no such file or directory: {root}")
        if not sizes:
            raise FileNotFoundError(f"no data files in {root}")
        paths = sorted(sizes, key=lambda path: (natural_sort_key(path), path))
        return [(path, sizes[path] or self._filesystem.size(path)) for path in paths]  # HTTP listings have no sizes

    def _list_directory(self, directory: str) -> list[_ListingEntry]:
        try:
            entries: list[_ListingEntry] = self._filesystem.ls(directory or self._filesystem.root_marker, detail=True)
        except FileNotFoundError, NotADirectoryError:
            return []
        except OSError as error:
            location = Location(self._filesystem, directory)
            raise InputError(f"the directory {location} cannot be listed: {error.strerror or error}") from None
        self._listed_directories.add(directory)
        self._seen_paths.update(entry["name"].rstrip("/") for entry in entries)
        return [entry for entry in entries if entry["name"].rstrip("/") != directory]

    def _is_directory(self, entry: _ListingEntry) -> bool:
        return entry["type"] == "directory" or (bool(entry.get("islink")) and self._filesystem.isdir(entry["name"]))

    def _walk_directory(self, directory: str) -> dict[str, int]:
        """Return the size of each data file below `directory`."""
        # `find` takes one request per 1,000 objects of an object store, and omits whatever it cannot list.
        entries = self._filesystem.find(f"{directory}/", withdirs=True, detail=True)
        parents = {path.rstrip("/").rpartition("/")[0] for path in entries if path.rstrip("/") != directory}
        self._listed_directories |= parents
        self._seen_paths.update(path.rstrip("/") for path in entries)
        if directory not in parents:
            entries = {entry["name"]: entry for entry in self._list_directory(directory)}
        sizes: dict[str, int] = {}
        for name, entry in entries.items():
            path = name.rstrip("/")
            if path in parents or any(map(_is_ignored_name, path[len(directory) :].lstrip("/").split("/"))):
                continue
            if self._is_directory(entry):
                sizes |= self._walk_directory(path)
            elif path == name:  # otherwise an object store's directory marker
                sizes[path] = entry["size"]
        return sizes

    def _expand_glob(self, directory: str, segments: Sequence[str]) -> dict[str, int]:
        """Return the size of each data file that matches `segments` below `directory`, or is below a match."""
        if segments[0] == "**":
            pattern = re.compile(glob_translate("/".join(segments)))
            return {
                path: size
                for path, size in self._walk_directory(directory).items()
                for path_segments in [path[len(directory) :].lstrip("/").split("/")]
                if any(pattern.match("/".join(path_segments[: depth + 1])) for depth in range(len(path_segments)))
            }
        sizes: dict[str, int] = {}
        pattern = re.compile(glob_translate(segments[0]))
        for entry in self._list_directory(directory):
            path = entry["name"].rstrip("/")
            if _is_ignored_name(name := path.rpartition("/")[2]) or not pattern.match(name):
                continue
            if self._is_directory(entry):
                sizes |= self._expand_glob(path, segments[1:]) if segments[1:] else self._walk_directory(path)
            elif not segments[1:]:
                sizes[path] = entry["size"]
        return sizes


def _is_ignored_name(name: str) -> bool:
    """Return whether a file or directory name denotes metadata or temporary output, not data."""
    return name in ("", "lost+found") or name.endswith((".crc", "_$folder$")) or (name[0] in "._" and "=" not in name)
