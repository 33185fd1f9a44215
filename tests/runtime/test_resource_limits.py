"""Memory and CPU limits of nested cgroups, and the scratch directory that a fit spills to."""

import dask
import numpy as np
import pytest

from dask_ensembles import GradientBoostingRegressor, settings
from dask_ensembles.cli.diagnostics.worker_info import measure_resources
from dask_ensembles.runtime.spill import get_scratch_directory
from dask_ensembles.settings import get_cpu_count, get_memory_limit

V2_CGROUPS = "0::/slurm/job/step\n"
V1_CGROUPS = "5:memory:/slurm/job/step\n4:cpu,cpuacct:/slurm/job\n3:cpuset:/other\n0::/\n"
MOUNTS = """\
21 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw
22 21 0:20 {root} {directory}/v2 rw shared:2 master:3 - cgroup2 cgroup2 rw,nsdelegate
23 21 0:21 {root} {directory}/memory rw - cgroup cgroup rw,memory
24 21 0:22 {root} {directory}/cpu rw - cgroup cgroup rw,cpu,cpuacct
25 21 0:23 {root} {directory}/cpuset rw - cgroup cgroup rw,cpuset
"""


@pytest.fixture
def mock_cgroups(tmp_path, monkeypatch):
    def write_files(cgroups, limit_files, root="/"):
        files = {"cgroup": cgroups, "mountinfo": MOUNTS.format(root=root, directory=tmp_path), **limit_files}
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(content))

    monkeypatch.setattr(settings, "PROC_DIRECTORY", tmp_path)
    monkeypatch.setattr(settings, "CPU_COUNT", 64)
    get_cpu_count.cache_clear()
    yield write_files
    get_cpu_count.cache_clear()


@pytest.mark.parametrize(
    ("cgroups", "limit_files", "root"),
    [
        (V2_CGROUPS, {"v2/slurm/job/step/memory.max": 5000}, "/"),
        (V2_CGROUPS, {"v2/slurm/job/step/memory.max": "max", "v2/slurm/memory.max": 5000}, "/"),
        (V2_CGROUPS, {"v2/slurm/job/step/memory.max": 9000, "v2/slurm/job/memory.high": 5000}, "/"),
        (V2_CGROUPS, {"v2/memory.max": 5000, "v2/slurm/memory.low": 10, "v2/slurm/sibling/memory.max": 10}, "/"),
        (V2_CGROUPS, {"v2/step/memory.max": 5000}, "/slurm/job"),
        (V1_CGROUPS, {"memory/memory.limit_in_bytes": 2**63, "memory/slurm/job/memory.limit_in_bytes": 5000}, "/"),
        (V1_CGROUPS, {"memory/memory.limit_in_bytes": 5000}, "/slurm/job/step"),
    ],
)
def test_memory_limit_is_minimum_over_ancestors(mock_cgroups, cgroups, limit_files, root):
    mock_cgroups(cgroups, limit_files, root)
    assert get_memory_limit() == 5000


@pytest.mark.parametrize(
    ("cgroups", "limit_files", "expected"),
    [
        (V2_CGROUPS, {"v2/slurm/job/step/cpu.max": "max 100000"}, 64),
        (V2_CGROUPS, {"v2/slurm/job/step/cpu.max": "800000 100000", "v2/slurm/cpu.max": "125000 50000"}, 3),
        (V1_CGROUPS, {"cpu/slurm/cpu.cfs_quota_us": 50_000, "cpu/slurm/cpu.cfs_period_us": 100_000}, 1),
        (V1_CGROUPS, {"cpu/slurm/cpu.cfs_quota_us": -1, "cpu/slurm/cpu.cfs_period_us": 100_000}, 64),
        ("", {}, 64),
    ],
)
def test_cpu_count_is_minimum_over_ancestors(mock_cgroups, cgroups, limit_files, expected):
    mock_cgroups(cgroups, limit_files)
    assert get_cpu_count() == expected


def fit_regressor():
    X = np.random.default_rng(0).normal(size=(2_000, 3))
    return GradientBoostingRegressor(2, verbose=False).fit(X, X[:, 0])


@pytest.mark.parametrize("small_input_cells", [0, 10**6])
def test_in_process_fit_applies_cgroup_limits(mock_cgroups, tmp_path, small_input_cells):
    mock_cgroups(V2_CGROUPS, {"v2/slurm/memory.max": 5000, "v2/slurm/cpu.max": "300000 100000"})
    config = {"scratch-directory": str(tmp_path / "scratch"), "small-input-cells": small_input_cells}
    with dask.config.set({f"ensembles.{name}": value for name, value in config.items()}):
        assert "on 3 threads" in fit_regressor().notes_[0]
    assert (tmp_path / "scratch").is_dir()


@pytest.mark.parametrize("directory", ["file", "file/child"])
def test_unusable_scratch_directory_names_the_setting(tmp_path, directory):
    (tmp_path / "file").touch()
    with dask.config.set({"ensembles.scratch-directory": str(tmp_path / directory), "ensembles.memory-budget": 1}):
        for function in (fit_regressor, lambda: measure_resources(None)):
            with pytest.raises(OSError, match=r"is not usable .* ensembles\.scratch-directory"):
                function()


def test_scratch_directory_expands_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with dask.config.set({"ensembles.scratch-directory": "~/scratch"}):
        assert get_scratch_directory() == tmp_path / "scratch"
