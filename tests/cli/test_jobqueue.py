"""The jobs that `--cluster` writes for each batch system, from the shipped configuration. None is submitted."""

import os
import re
import signal
import subprocess
import sys

import dask
import pytest
import yaml

from dask_ensembles import ClusterError, InputError
from dask_ensembles.cli.jobqueue import build_cluster_options, import_jobqueue, parse_walltime, start_batch_cluster
from tests.deployment.host import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="batch systems run on Linux")


@pytest.fixture
def jobqueue(tmp_path, monkeypatch):
    """Yield dask-jobqueue with the shipped configuration and no batch system command on PATH."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(dask.config, "PATH", str(tmp_path))
    sigint_handler, module = signal.getsignal(signal.SIGINT), import_jobqueue()
    assert signal.getsignal(signal.SIGINT) is sigint_handler
    shipped = yaml.safe_load((ROOT / "deploy/hpc/jobqueue.yaml").read_text())["jobqueue"]
    settings = {
        f"jobqueue.{system}.{name}": value
        for system, section in shipped.items()
        for name, value in (section | {"interface": "lo"}).items()
    }
    with dask.config.set(settings | {"jobqueue.lsf.lsf-units": "mb"}):
        yield module


@pytest.mark.parametrize(
    ("system", "header"),
    [
        ("slurm", "#SBATCH -t 04:00:00"),
        ("pbs", "#PBS -l walltime=04:00:00"),
        ("sge", "-pe smp 16"),
        ("lsf", "#BSUB -W 04:00"),
    ],
)
def test_job_script_has_tls_local_scratch_and_lifetime(jobqueue, system, header):
    with getattr(jobqueue, f"{system.upper()}Cluster")(**build_cluster_options(system, None)) as cluster:
        script = cluster.job_script()
    for fragment in (header, " tls://127.0.0.1:", "--tls-key ~/", "--nthreads 16 --memory-limit 64.00GiB"):
        assert fragment in script
    assert '--local-directory "${TMPDIR:-/tmp}"' in script
    assert "--lifetime 13800s --lifetime-stagger 300s" in script


def test_missing_submit_command_is_named(jobqueue):
    with pytest.raises(ClusterError, match=r"pbs refused a worker's job: .*'qsub'"), start_batch_cluster("pbs", 2, 2):
        pass


@pytest.mark.slow
def test_command_deletes_tls_key(jobqueue, tmp_path):
    settings = {"jobqueue": {"pbs": dask.config.get("jobqueue.pbs")}}
    environment = os.environ | {"DASK_INTERNAL_INHERIT_CONFIG": dask.config.serialize(settings)}
    command = [sys.executable, "-m", "dask_ensembles", "check", "data", "--cluster=pbs", "--workers=1"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert "pbs refused a worker's job" in process.stderr
    assert not list(tmp_path.glob(".dask-jobqueue*"))


def test_user_configuration_is_respected_and_validated(jobqueue):
    with dask.config.set({"jobqueue.slurm.worker-extra-args": ["--lifetime", "1h"]}):
        assert re.findall(
            r"--lifetime\S* \S+", " ".join(build_cluster_options("slurm", None)["worker_extra_args"])
        ) == ["--lifetime 1h"]
    with dask.config.set({"jobqueue.slurm.processes": 4}), pytest.warns(UserWarning, match="one process"):
        build_cluster_options("slurm", None)
    with (
        dask.config.set({"jobqueue.slurm.cores": None}),
        pytest.raises(InputError, match=r"set jobqueue\.slurm\.cores"),
    ):
        build_cluster_options("slurm", None)
    with dask.config.set({"jobqueue.slurm.walltime": "soon"}), pytest.raises(InputError, match="walltime is 'soon'"):
        build_cluster_options("slurm", None)


@pytest.mark.parametrize(
    ("system", "walltime", "seconds"),
    [
        ("slurm", 90, 5400),
        ("slurm", "10:30", 630),
        ("slurm", "2-12", 216_000),
        ("slurm", "1-00:30", 88_200),
        ("slurm", "UNLIMITED", 0),
        ("pbs", 90, 90),
        ("pbs", "10:30", 630),
        ("sge", "01:02:03", 3723),
        ("lsf", "10:30", 37_800),
        ("lsf", 90, 5400),
    ],
)
def test_parse_walltime(system, walltime, seconds):
    assert parse_walltime(system, walltime) == seconds
