"""Rejected submissions and the lifetime of the TLS key, with mocks of sbatch and scancel. No job runs."""

import sys

import dask
import pytest

from dask_ensembles import ClusterError, InputError
from dask_ensembles.cli import jobqueue
from dask_ensembles.cli.jobqueue import STARTUP_ATTEMPT_COUNT, import_jobqueue, start_batch_cluster
from tests.support import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="batch systems run on Linux")
SBATCH = """#!/bin/sh
read number < count
echo $((number += 1)) > count.new
/bin/mv count.new count
if {rejection_condition}; then echo "sbatch: error: over quota" >&2; exit 1; fi
echo {output}
"""


class SlurmMock:
    def __init__(self, directory):
        self.directory = directory
        (directory / "count").write_text("0\n")
        self._write_command("scancel", '#!/bin/sh\necho "$1" >> cancelled\n')

    def _write_command(self, name, source):
        (self.directory / name).write_text(source)
        (self.directory / name).chmod(0o755)

    def configure_sbatch(self, rejection_condition, output="$number"):
        self._write_command("sbatch", SBATCH.format(rejection_condition=rejection_condition, output=output))

    def count_submissions(self):
        return int((self.directory / "count").read_text())

    def list_cancelled_jobs(self):
        return sorted((self.directory / "cancelled").read_text().split())

    def list_key_files(self):
        return list((self.directory / "keys").rglob("*"))


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(dask.config, "PATH", str(tmp_path))
    monkeypatch.setattr(jobqueue, "INITIAL_RETRY_SECONDS", 0.02)
    import_jobqueue()
    (tmp_path / "keys").mkdir()
    settings = {"cores": 1, "memory": "1GB", "interface": "lo", "shared-temp-directory": "~/keys"}
    with dask.config.set({f"jobqueue.slurm.{name}": value for name, value in settings.items()}):
        yield SlurmMock(tmp_path)


def test_first_job_is_resubmitted_and_key_is_deleted_on_close(slurm):
    slurm.configure_sbatch("[ $number -lt 3 ]")
    with start_batch_cluster("slurm", 1, 1) as cluster:
        assert "--tls-key ~/keys/" in cluster.job_script()
        assert slurm.list_key_files()
        assert not any(path.stat().st_mode & 0o077 for path in slurm.list_key_files())
    assert slurm.list_cancelled_jobs() == ["3"]
    assert not slurm.list_key_files()


def test_permanent_rejection_raises_with_reason(slurm):
    slurm.configure_sbatch("true")
    with pytest.raises(ClusterError, match=r"refused a worker's job: .*over quota"), start_batch_cluster("slurm", 1, 1):
        pass
    assert slurm.count_submissions() >= STARTUP_ATTEMPT_COUNT
    assert not slurm.list_key_files()


def test_job_with_unparsable_id_is_not_resubmitted(slurm):
    slurm.configure_sbatch("false", output="queued")
    with pytest.raises(ClusterError, match="Could not parse job id"), start_batch_cluster("slurm", 1, 1):
        pass
    assert slurm.count_submissions() == 1


def test_later_job_is_resubmitted_until_accepted(slurm):
    slurm.configure_sbatch("[ $number -gt 1 ] && [ $number -lt 7 ]")
    with pytest.warns(UserWarning, match="over quota") as warnings, start_batch_cluster("slurm", 1, 2) as cluster:
        cluster.adapt(minimum=2, maximum=2, interval="20ms")
        wait_until(lambda: slurm.count_submissions() == 7)
    assert sum("over quota" in str(warning.message) for warning in warnings) == 1
    assert slurm.list_cancelled_jobs() == ["1", "7"]


@pytest.mark.filterwarnings("ignore:slurm refused")
def test_cluster_error_includes_unresolved_rejection(slurm):
    slurm.configure_sbatch("[ $number -gt 1 ]")
    with pytest.raises(ClusterError, match=r"no workers; .*over quota"), start_batch_cluster("slurm", 1, 2) as cluster:
        cluster.adapt(minimum=2, maximum=2, interval="20ms")
        wait_until(lambda: slurm.count_submissions() > 2)
        raise ClusterError("no workers")


def test_missing_key_directory_names_the_setting(slurm):
    (slurm.directory / "keys").rmdir()
    with pytest.raises(InputError, match=r"jobqueue\.slurm\.shared-temp-directory"), start_batch_cluster("slurm", 1, 1):
        pass
