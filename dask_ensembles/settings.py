"""Machine settings, from `dask.config` under `ensembles`, and this process's resource limits. None changes a model.

Dask reads only the root cgroup's memory limit and the innermost CPU quota. Slurm and systemd set theirs on nested
cgroups, and a limit on any ancestor applies, so this module reads the whole hierarchy.
"""

import functools
import math
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import dask.config
import psutil
from dask.system import CPU_COUNT

PROC_DIRECTORY = Path("/proc/self")
MEMORY_LIMIT_FILES = "memory.max", "memory.high", "memory.limit_in_bytes"  # two of cgroup v2, one of v1
DEFAULTS: dict[str, object] = {
    "scratch-directory": None,
    "memory-fraction": 0.6,
    "memory-budget": None,
    "threads": None,
    "small-input-cells": 5_000_000,
    "min-partition-rows": 32_768,
    "wait-for-workers": "30 minutes",
    "checkpoint-interval": "60 seconds",
    "trusted-types": [],
}
dask.config.update_defaults({"ensembles": DEFAULTS})


def get_setting(name: str) -> Any:
    """Return the value of `ensembles.<name>` in Dask's configuration, or its default."""
    return dask.config.get(f"ensembles.{name}", DEFAULTS[name])


def get_local_thread_count() -> int:
    """Return the thread count for in-process work: `ensembles.threads` if set, otherwise the CPU count."""
    return int(get_setting("threads") or get_cpu_count())


def get_memory_limit() -> int:
    """Return the minimum of the host's memory, the cgroup limits and RLIMIT_RSS, in bytes."""
    limits: list[int] = [psutil.virtual_memory().total]
    for directory in _find_cgroup_directories("memory"):
        limits += _read_integers(*(directory / name for name in MEMORY_LIMIT_FILES))
    if sys.platform == "linux":
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_RSS)[1])
    return min(limit for limit in limits if limit > 0)


def get_available_memory() -> int:
    """Return `get_memory_limit()`, reduced to what other processes have left free on the host."""
    free_bytes: int = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    return min(get_memory_limit(), free_bytes)


@functools.cache  # every prediction calls it
def get_cpu_count() -> int:
    """Return the minimum of the CPU affinity and the cgroup quotas, rounded up."""
    counts = [CPU_COUNT]
    for directory in _find_cgroup_directories("cpu"):
        match _read_integers(directory / "cpu.max", directory / "cpu.cfs_quota_us", directory / "cpu.cfs_period_us"):
            case [quota, period]:
                counts.append(math.ceil(quota / period))
    return min(counts)


def _find_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and of its visible ancestors, in cgroup v1 and v2."""
    cgroups: dict[str, PurePosixPath] = {}  # by filesystem type
    for line in _read_text(PROC_DIRECTORY / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            cgroups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read_text(PROC_DIRECTORY / "mountinfo").splitlines():
        _, _, _, root, mount_point, *_, filesystem_type, _, options = line.split(" ")
        if filesystem_type in cgroups and (filesystem_type == "cgroup2" or controller in options.split(",")):
            # A container may mount only a subtree of the hierarchy.
            cgroup = cgroups[filesystem_type]
            relative_path = cgroup.relative_to(root) if cgroup.is_relative_to(root) else PurePosixPath()
            yield from (Path(mount_point, path) for path in (relative_path, *relative_path.parents))


def _read_integers(*paths: Path) -> list[int]:
    """Return the non-negative integers in the files. "max" and "-1", which mean no limit, are skipped."""
    return [int(field) for path in paths for field in _read_text(path).split() if field.isdecimal()]


def _read_text(path: Path) -> str:
    """Return "" if `path` is unreadable: the files that exist depend on the platform and the enabled controllers."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
