"""Paths and URLs on fsspec file systems, and detection of a file that changes between two reads."""

import os
import re
import socket
import time
from dataclasses import dataclass, field

import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from dask_ensembles.errors import InputError
from dask_ensembles.type_aliases import PathLike, StorageOptions

# Fields of fsspec's `info` that change with the contents, by backend, in order of preference.
_VERSION_FIELDS = (
    *("ETag", "etag", "generation", "sha", "blob_id"),
    *("mtime", "Last-Modified", "last_modified", "modificationTime", "modify"),
)


@dataclass(frozen=True)
class Location:
    """A path and the file system that it is on."""

    filesystem: fsspec.AbstractFileSystem
    path: str

    @classmethod
    def build_from_url(cls, url: PathLike, storage_options: StorageOptions = None) -> Location:
        """Resolve a local path or an fsspec URL, passing `storage_options` to its file system."""
        try:
            location = cls(*fsspec.url_to_fs(os.fspath(url), **(storage_options or {})))
        except ValueError as error:
            raise InputError(str(error)) from None
        location.clear_listing_cache()
        return location

    def clear_listing_cache(self) -> None:
        """Discard cached listings and sizes: fsspec shares one instance, and its cache, across a whole process."""
        filesystem = self.filesystem
        while isinstance(filesystem, fsspec.AbstractFileSystem):
            filesystem.invalidate_cache()
            filesystem = vars(filesystem).get("fs")  # the target of a chained URL

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, LocalFileSystem)

    def __str__(self) -> str:
        """Return the path or URL without any password or signature."""
        if self.is_local:
            return self.path
        return re.sub(r"(?<=//)[^/]*@|\?.*=.*", "", self.filesystem.unstrip_protocol(self.path))

    def __repr__(self) -> str:
        return f"Location({self})"


def is_paths(data: object) -> bool:
    """Return whether `data` is a path, or a non-empty list or tuple of paths."""
    items = data if isinstance(data, list | tuple) else [data]
    return len(items) > 0 and all(isinstance(item, str | os.PathLike) for item in items)


@dataclass(frozen=True)
class FileVersion:
    """The metadata that identifies the contents of a file."""

    size: int | None
    tag: str | None = None  # of a remote file
    scope: str = ""  # the host or process that may have its own copy of the file, which the next fields describe
    mtime: float = 0
    inode: int = 0
    ctime: float = 0
    observed_at: float = field(default_factory=time.time)

    def matches(self, current: FileVersion) -> bool:
        """Return whether `current`, which was read later, describes the same contents."""
        if (self.size, self.tag) != (current.size, current.tag):
            return False
        if self.scope != current.scope:
            return self.mtime == current.mtime or current.mtime < self.observed_at
        # FUSE can renumber inodes and chmod updates ctime, but only a replacement changes both.
        return self.mtime == current.mtime and (self.inode == current.inode or self.ctime == current.ctime)


def read_file_version(location: Location) -> FileVersion:
    """Read the current version of a file, bypassing cached listings."""
    if location.is_local:
        stat = os.stat(location.path)
        return FileVersion(stat.st_size, None, socket.gethostname(), stat.st_mtime, stat.st_ino, stat.st_ctime)
    location.clear_listing_cache()
    info = location.filesystem.info(location.path)
    if isinstance(location.filesystem, MemoryFileSystem):
        return FileVersion(info["size"], None, f"{socket.gethostname()}:{os.getpid()}", info["created"].timestamp())
    return FileVersion(info["size"], next((str(info[name]) for name in _VERSION_FIELDS if info.get(name)), None))
