"""Overwrite checks and atomic writers for files and directories, local or on any fsspec file system."""

import contextlib
import ctypes
import enum
import os
import shutil
import signal
import sys
import threading
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from glob import has_magic
from pathlib import Path
from typing import IO

from dask_ensembles.errors import InputError
from dask_ensembles.io.location import Location

MODEL_SIGNATURE = b"\x89DENS\r\n\x1a"
PARQUET_SIGNATURE = b"PAR1"
# Not valid Parquet, so a reader of the directory fails instead of returning a mixture of two outputs.
INCOMPLETE_MARKER = "INCOMPLETE.parquet"
_STAGING_PREFIX = "_unfinished-"
_TERMINATION_SIGNALS = [member for member in signal.Signals if member.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class FileType(enum.Flag):
    """The classes of existing files that an output may be allowed to replace."""

    MODEL = enum.auto()
    PARQUET = enum.auto()
    OTHER = enum.auto()


def detect_file_type(location: Location) -> FileType:
    """Classify a file by its signature. An empty file is both MODEL and OTHER."""
    prefix = location.filesystem.cat_file(location.path, start=0, end=len(MODEL_SIGNATURE))
    if not prefix:
        return FileType.MODEL | FileType.OTHER
    if MODEL_SIGNATURE.startswith(prefix):
        return FileType.MODEL
    return FileType.PARQUET if prefix.startswith(PARQUET_SIGNATURE) else FileType.OTHER


def check_output_path(location: Location, replaceable: FileType = FileType.OTHER, *, overwrite: bool = True) -> None:
    """Raise unless `location` is writable, and is new or `overwrite` is set and its type is in `replaceable`.

    The type check protects a model or a data file from swapped arguments.
    """
    check_writable(location)
    if not location.filesystem.exists(location.path):
        return
    if not detect_file_type(location) & replaceable:
        problem = "exists and is not a model" if replaceable == FileType.MODEL else "holds a model or data"
        raise InputError(f"{location} {problem}; choose another output path")
    if not overwrite:
        raise InputError(f"{location} exists; pass --overwrite to replace it")


def check_writable(location: Location) -> None:
    """Raise OSError unless a file can be created in the parent directory of `location`."""
    with _reserve_temporary_file(location) as temporary:
        location.filesystem.pipe_file(temporary.path, MODEL_SIGNATURE)


@contextlib.contextmanager
def open_atomic(location: Location) -> Iterator[IO[bytes]]:
    """Yield a stream whose content replaces `location` in one step if the block succeeds."""
    with _reserve_temporary_file(location) as temporary:
        with open_durable(temporary) as stream:
            yield stream
        _move_file(temporary, location)


def write_atomic(location: Location, content: bytes) -> None:
    """Replace `location` with `content` in one step."""
    with open_atomic(location) as stream:
        stream.write(content)


def write_with_sidecar(location: Location, content: bytes, sidecar: Location, sidecar_content: bytes) -> None:
    """Replace a file and its small sidecar file. After an error or a termination signal, both are old or both new."""
    filesystem = sidecar.filesystem
    previous_content = filesystem.cat_file(sidecar.path) if filesystem.exists(sidecar.path) else None
    with _reserve_temporary_file(location) as temporary:
        with open_durable(temporary) as stream:
            stream.write(content)
        with _defer_signals():
            try:
                write_atomic(sidecar, sidecar_content)
                _move_file(temporary, location)
            except BaseException:
                if previous_content is not None:
                    write_atomic(sidecar, previous_content)
                elif filesystem.exists(sidecar.path):
                    filesystem.rm_file(sidecar.path)
                raise


@contextlib.contextmanager
def open_durable(location: Location) -> Iterator[IO[bytes]]:
    """Open `location` for writing. A local file is synced, so that a later rename cannot expose unwritten data."""
    if location.is_local:
        Path(location.path).parent.mkdir(parents=True, exist_ok=True)
    with location.filesystem.open(location.path, "wb") as stream:
        yield stream
        if location.is_local:
            stream.flush()
            os.fsync(stream.fileno())


def list_names(directory: Location) -> list[str]:
    """Return the current entry names of `directory`, or an empty list if it does not exist."""
    filesystem = directory.filesystem
    filesystem.invalidate_cache()
    paths = filesystem.ls(directory.path, detail=False) if filesystem.exists(directory.path) else []
    return [path.rstrip("/").rpartition("/")[2] for path in paths if path.rstrip("/") != directory.path.rstrip("/")]


def is_hidden(name: str) -> bool:
    """Return whether Parquet readers skip a directory entry with this name."""
    return name.startswith((".", "_"))


@dataclass(frozen=True)
class StagingArea:
    """A hidden subdirectory of an output directory, for files that are not part of the output."""

    directory: Location

    def locate_file(self, name: str) -> Location:
        """Return the location of the staged copy of the output file `name`."""
        # The suffix hides the file from Dask and from globs, which also search hidden subdirectories.
        return _join_path(self.directory, f"{name}.tmp")


@contextlib.contextmanager
def stage_files(directory: Location) -> Iterator[StagingArea]:
    """Yield a new staging area in `directory`, and delete it afterwards."""
    staging = StagingArea(_join_path(directory, f"{_STAGING_PREFIX}{uuid.uuid4().hex[:8]}"))
    try:
        yield staging
    finally:
        _remove_tree(staging.directory)


def commit_files(directory: Location, staging: StagingArea, old_names: Sequence[str], new_names: Sequence[str]) -> None:
    """Replace the files `old_names` of `directory` with the files `new_names` of `staging`.

    The replacement is one atomic step for a single file, and for a local directory that Linux can exchange. Otherwise
    it is rolled back after an error, and a killed process leaves INCOMPLETE_MARKER and one complete hidden copy.
    """
    with _defer_signals():
        if len(new_names) == 1 and set(old_names) <= set(new_names):
            _move_file(staging.locate_file(new_names[0]), _join_path(directory, new_names[0]))
        elif not _exchange_directory(directory, staging, old_names, new_names):
            _replace_files(directory, staging, old_names, new_names)
        for name in list_names(directory):
            if name.startswith(_STAGING_PREFIX):  # the backup, and whatever killed processes left
                _remove_tree(_join_path(directory, name))


def _exchange_directory(
    directory: Location, staging: StagingArea, old_names: Sequence[str], new_names: Sequence[str]
) -> bool:
    """Swap `directory` with a sibling of hard links to the new files. Return False if that is not possible."""
    if sys.platform != "linux" or not directory.is_local:
        return False
    path = Path(directory.path).resolve()
    # A shell's working directory would follow the old inode.
    if not hasattr(libc := ctypes.CDLL(None), "renameat2") or Path.cwd().is_relative_to(path):
        return False
    sibling = Path(_make_temporary_path(str(path)))

    def select_ignored(parent: str, names: list[str]) -> list[str]:
        staging_names = [name for name in names if name.startswith(_STAGING_PREFIX)]
        return [*old_names, *staging_names] if parent == str(path) else []

    try:
        # Keeps the directory's permissions and the user's other files.
        shutil.copytree(str(path), sibling, symlinks=True, ignore=select_ignored, copy_function=os.link)
        os.chown(sibling, -1, path.stat().st_gid)
        for name in new_names:
            (sibling / name).hardlink_to(staging.locate_file(name).path)
        sys.audit("os.rename", str(sibling), str(path), -1, -1)  # ctypes bypasses the audit event of a rename
        return not libc.renameat2(_AT_FDCWD, bytes(sibling), _AT_FDCWD, bytes(path), _RENAME_EXCHANGE)
    except OSError:  # a mount point, a read-only parent, or no support for hard links
        return False
    finally:
        shutil.rmtree(sibling, ignore_errors=True)


def _replace_files(
    directory: Location, staging: StagingArea, old_names: Sequence[str], new_names: Sequence[str]
) -> None:
    """Move every old file to a backup, then every new file into `directory`, so that one set is always complete."""
    filesystem, marker = directory.filesystem, _join_path(directory, INCOMPLETE_MARKER)
    backup = StagingArea(Location(filesystem, f"{staging.directory.path}-backup"))
    moves = [(_join_path(directory, name), backup.locate_file(name)) for name in old_names if name != INCOMPLETE_MARKER]
    moves += [(staging.locate_file(name), _join_path(directory, name)) for name in new_names]
    message = (
        f"The replacement of the files in {directory} was interrupted. Run the command again with --overwrite. "
        f"The new files are in {staging.directory}, or the old files are in {backup.directory}."
    )
    was_incomplete, started_count = filesystem.exists(marker.path), 0
    try:
        if directory.is_local:
            Path(backup.directory.path).mkdir()
        filesystem.pipe_file(marker.path, message.encode())
        for source, destination in moves:
            started_count += 1
            _move_file(source, destination)
        filesystem.rm_file(marker.path)
    except BaseException:
        for source, destination in reversed(moves[:started_count]):
            filesystem.invalidate_cache()
            if not filesystem.exists(source.path):
                _move_file(destination, source)
            elif filesystem.exists(destination.path):  # an object store copied the file and failed to delete it
                filesystem.rm_file(destination.path)
        if not was_incomplete and filesystem.exists(marker.path):
            filesystem.rm_file(marker.path)
        _remove_tree(backup.directory)
        raise


@contextlib.contextmanager
def _defer_signals() -> Iterator[None]:
    """Deliver termination signals after the block. Only the main thread can set signal handlers."""
    received: list[int] = []
    is_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {
        signal_number: signal.signal(signal_number, lambda signum, _: received.append(signum))
        for signal_number in _TERMINATION_SIGNALS
        if is_main_thread and signal.getsignal(signal_number) is not None
    }
    try:
        yield
    finally:
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)
        for signum in received:
            signal.raise_signal(signum)


@contextlib.contextmanager
def _reserve_temporary_file(location: Location) -> Iterator[Location]:
    """Yield an unused path in the directory of `location`, and delete its file afterwards."""
    filesystem, path = location.filesystem, _resolve_path(location)
    filesystem.invalidate_cache()
    if filesystem.isdir(path):
        raise IsADirectoryError(f"{location} is a directory")
    if location.is_local and Path(location.path).exists() and not Path(path).is_file():
        raise OSError(f"cannot write {location}: it is not a regular file")
    if not location.is_local and has_magic(path):  # fsspec would expand the destination of a move as a glob
        raise OSError(f"cannot write {location}: an output URL must not contain *, ? or [")
    temporary = Location(filesystem, _make_temporary_path(path))
    try:
        if location.is_local:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
        yield temporary
    except OSError as error:
        raise OSError(f"cannot write {location}: {error.strerror or type(error).__name__}") from error
    finally:
        with contextlib.suppress(OSError):
            filesystem.rm_file(temporary.path)


def _move_file(source: Location, destination: Location) -> None:
    """Move a file. A local destination keeps its permissions."""
    if not destination.is_local:
        destination.filesystem.mv(source.path, destination.path)
        return
    path = _resolve_path(destination)
    with contextlib.suppress(OSError):  # the destination is new, or its file system has no modes
        shutil.copymode(path, source.path)
    Path(source.path).replace(path)


def _resolve_path(location: Location) -> str:
    """Follow local symbolic links, so that a rename replaces the target and not the link."""
    return Path(os.path.realpath(location.path)).as_posix() if location.is_local else location.path


def _make_temporary_path(path: str) -> str:
    parent, separator, name = path.rpartition("/")
    return f"{parent}{separator}.{name[:100]}.{uuid.uuid4().hex[:8]}.tmp"


def _join_path(directory: Location, name: str) -> Location:
    return Location(directory.filesystem, f"{directory.path.rstrip('/')}/{name}")


def _remove_tree(directory: Location) -> None:
    if directory.is_local:  # fsspec would expand the path as a glob
        shutil.rmtree(directory.path, ignore_errors=True)
        return
    with contextlib.suppress(OSError):
        directory.filesystem.rm(directory.path, recursive=True)
