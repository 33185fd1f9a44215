"""Both submission modes, on a real Slurm, with the files in deploy/hpc."""

import os
import re
import shutil
import signal
import sys

import pytest
import yaml

from dask_ensembles import GradientBoostingClassifier, RandomForestClassifier, load
from dask_ensembles.numerics.kernel_cache import get_cache_directory
from tests.deployment.host import ROOT
from tests.deployment.slurm import start_slurm
from tests.runtime.faults import RESUME_FILE
from tests.support import assert_same_model, fit_in_process, split_frame, write_shards

pytestmark = [pytest.mark.services, pytest.mark.timeout(900)]

BOOSTING = {"n_estimators": 12, "learning_rate": 0.1, "subsample": 0.7, "random_state": 3}
FILES = ["data", "--target=y", "--out=my model"]
TRAIN = [*FILES, *(f"--set={name}={value}" for name, value in BOOSTING.items())]
ENDLESS_TRAIN = [*FILES, "--set=n_estimators=1000000", "--set=learning_rate=0.1", "--set=early_stopping=false"]
PRELOAD_TEMPLATE = """
from tests.runtime.faults import inject_fault

def dask_setup(worker):
    inject_fault({phase!r}, {directory!r}, skipped_calls={skipped_calls})
"""
# Prints whether Dask sends its handshake to a client with an optional certificate and key.
TLS_PROBE_SCRIPT = """
import contextlib, socket, ssl, sys
context, handshake = ssl.create_default_context(), b""
context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
if sys.argv[2:]:
    context.load_cert_chain(*sys.argv[2:])
with socket.create_connection(("127.0.0.1", sys.argv[1])) as tcp_socket, contextlib.suppress(OSError):
    handshake = context.wrap_socket(tcp_socket).recv(1)
print(bool(handshake))
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with start_slurm(tmp_path_factory.mktemp("slurm")) as slurm:
        yield slurm


class User:
    """A cluster user whose home has the data and the shipped configuration, resized for a single node."""

    def __init__(self, slurm, home):
        self.slurm, self.home, self.fault_directory = slurm, home, home / "fault"
        self.environment = {
            "HOME": str(home),
            "TMPDIR": str(home / "node-local"),
            "PYTHONPATH": str(ROOT),
            "NUMBA_CACHE_DIR": str(get_cache_directory().parent),
            "NETWORK_INTERFACE": "lo",
            "DASK_ENSEMBLES__MIN_PARTITION_ROWS": "100",
            "DASK_ENSEMBLES__SMALL_INPUT_CELLS": "0",
            "DASK_ENSEMBLES__CHECKPOINT_INTERVAL": "0",
            "DASK_DISTRIBUTED__DEPLOY__LOST_WORKER_TIMEOUT": "1s",
        }
        for directory in (".config/dask", "node-local", "fault"):
            (home / directory).mkdir(parents=True)
        self.write_config()

    def write_config(self, **changes):
        shipped = yaml.safe_load((ROOT / "deploy/hpc/jobqueue.yaml").read_text())
        shipped["jobqueue"]["slurm"] |= {
            "cores": 1,
            "memory": "2GiB",
            "interface": "lo",
            "death-timeout": 600,
        } | changes
        (self.home / ".config/dask/jobqueue.yaml").write_text(yaml.safe_dump(shipped))

    def block_workers(self, phase="starting a round", skipped_calls=3):
        (preload := self.home / "preload.py").write_text(
            PRELOAD_TEMPLATE.format(phase=phase, directory=str(self.fault_directory), skipped_calls=skipped_calls)
        )
        self.environment["DASK_DISTRIBUTED__WORKER__PRELOAD"] = repr([str(preload)])

    def find_blocked_pid(self):
        return next((path.name for path in self.fault_directory.iterdir()), None)

    def resume_workers(self):
        (self.fault_directory / RESUME_FILE).touch()

    def start_cli(self, *arguments):
        command = ["dask-ensembles", *arguments, "--cluster=slurm"]
        return self.slurm.host.start_process(*command, cwd=self.home, environment=self.environment)

    def submit_batch(self, *arguments):
        script = shutil.copy(ROOT / "deploy/hpc/train.sbatch", self.home)
        sizes = ["--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=1", "--mem=5G"]
        command = ["sbatch", "--parsable", *sizes, script, *arguments]
        return self.slurm.host.run_command(*command, cwd=self.home, environment=self.environment).strip()

    def read_log(self, job):
        log = self.home / f"slurm-{job}.out"
        return log.read_text() if log.exists() else ""

    def wait_while_queued(self, job, condition):
        def check_condition():
            queued, result = job in self.slurm.list_jobs(), condition()
            assert result or queued, self.read_log(job)
            return result

        return self.slurm.wait_until(check_condition)

    def find_files_containing(self, text):
        return self.slurm.host.try_command("grep", "-rls", text, self.home).stdout.splitlines()

    def assert_no_jobs_or_keys_remain(self):
        assert not self.slurm.list_jobs("pending,running")
        self.slurm.wait_for_empty_queue()
        assert not self.find_files_containing("PRIVATE KEY")

    def assert_client_certificate_is_required(self, address):
        [key] = self.find_files_containing("PRIVATE KEY")
        certificate = self.find_files_containing("BEGIN CERTIFICATE")[0]
        assert not os.stat(key).st_mode & 0o077
        probe = [sys.executable, "-c", TLS_PROBE_SCRIPT, address.removeprefix("tls://127.0.0.1:")]
        assert self.slurm.host.run_command(*probe).strip() == "False"
        assert self.slurm.host.run_command(*probe, certificate, key).strip() == "True"


@pytest.fixture
def user(slurm, table, tmp_path):
    write_shards(tmp_path / "data", *split_frame(table, 4))
    yield User(slurm, tmp_path)
    slurm.host.run_command("scancel", "--user=root")
    slurm.wait_for_empty_queue()


@pytest.fixture
def local_model(table):
    return fit_in_process(GradientBoostingClassifier(**BOOSTING, verbose=False), table, "y")


def parse_scheduler_address(output):
    return output.partition("on the cluster at ")[2].split()[0]


def test_cancelled_worker_job_is_replaced_and_model_is_unchanged(slurm, user, local_model):
    user.block_workers()
    train = user.start_cli("train", *TRAIN, "--workers=2")
    cancelled_job = slurm.find_job_id(train.wait_until(user.find_blocked_pid))
    first_jobs = set(slurm.list_jobs())
    assert len(first_jobs) == 2
    assert list((user.home / "node-local").glob("dask-scratch-space*/worker-*"))
    user.assert_client_certificate_is_required(parse_scheduler_address(train.output))
    assert "PRIVATE KEY" not in slurm.host.run_command("scontrol", "write", "batch_script", cancelled_job, "-")

    slurm.host.run_command("scancel", cancelled_job)
    train.wait_until(lambda: set(slurm.list_jobs()) - first_jobs)
    user.resume_workers()
    assert "Lost the worker" in train.wait_for_success()
    assert_same_model(load(user.home / "my model"), local_model)
    user.assert_no_jobs_or_keys_remain()


def test_adaptive_cluster_scales_up_for_forest(slurm, user, table):
    user.block_workers("binning", 0)
    settings = ["--model=forest", "--set=n_estimators=6", "--set=random_state=3"]
    train = user.start_cli("train", *FILES, *settings, "--workers=0:3")
    train.wait_until(lambda: len(slurm.list_jobs()) == 3)
    user.resume_workers()
    train.wait_for_success()
    assert_same_model(
        load(user.home / "my model"), fit_in_process(RandomForestClassifier(6, random_state=3), table, "y")
    )
    user.assert_no_jobs_or_keys_remain()


def test_ctrl_c_cancels_running_and_queued_jobs_and_keeps_the_checkpoint(slurm, user):
    user.block_workers()
    train = user.start_cli("train", *TRAIN, "--checkpoint=progress", "--workers=4")
    train.wait_until(user.find_blocked_pid)
    train.wait_until((user.home / "progress").exists)
    assert slurm.list_jobs("pending")
    train.send_signal(signal.SIGINT)
    assert train.wait_for_exit() == 1
    assert "Traceback" not in train.output
    assert (user.home / "progress").exists()
    user.assert_no_jobs_or_keys_remain()


def test_worker_retires_before_walltime_and_sighup_cancels_its_replacement(slurm, user):
    user.write_config(walltime="00:00:10")  # which Slurm itself rounds up to a minute
    train = user.start_cli("train", *ENDLESS_TRAIN, "--workers=1")
    [first] = train.wait_until(slurm.list_jobs)
    train.wait_until(lambda: set(slurm.list_jobs()) - {first})
    assert "worker-lifetime-reached" in (user.home / f"dask-logs/dask-worker-{first}.err").read_text()
    train.send_signal(signal.SIGHUP)
    assert train.wait_for_exit() == 128 + signal.SIGHUP
    user.assert_no_jobs_or_keys_remain()


@pytest.mark.parametrize(
    ("changes", "target", "cause"),
    [({}, "Y", "did you mean 'y'"), ({"queue": "absent"}, "y", "invalid partition specified: absent")],
)
def test_failure_prints_one_line_and_leaves_no_job(user, changes, target, cause):
    user.write_config(**changes)
    train = user.start_cli("train", "data", f"--target={target}", "--out=model", "--workers=3", "--quiet")
    assert train.wait_for_exit() == 1
    [line] = train.output.splitlines()
    assert cause in line
    user.assert_no_jobs_or_keys_remain()


def test_check_waits_for_every_job(user):
    output = user.start_cli("check", "data", "--workers=2", "--memory-limit=1GiB").wait_for_success()
    assert "2 workers can read the data" in output
    assert "on 2 workers with 2.00 GiB in all" in output
    user.assert_no_jobs_or_keys_remain()


def test_batch_job_survives_worker_loss_and_resumes_after_time_limit(slurm, user, local_model):
    user.block_workers()
    job = user.submit_batch(*TRAIN)
    blocked_pid = user.wait_while_queued(job, user.find_blocked_pid)
    user.wait_while_queued(job, (checkpoint := user.home / f"job-{job}.checkpoint").exists)
    user.assert_client_certificate_is_required(parse_scheduler_address(user.read_log(job)))

    nanny = slurm.host.run_command("ps", "-o", "ppid=", blocked_pid).strip()
    slurm.host.run_command("kill", "-KILL", nanny, blocked_pid)
    user.wait_while_queued(job, lambda: "Lost the worker" in user.read_log(job))
    user.wait_while_queued(job, lambda: len(list(user.fault_directory.iterdir())) == 2)

    slurm.host.run_command("scancel", "--batch", "--signal=USR1", job)  # as Slurm does two minutes before the limit
    user.wait_while_queued(job, lambda: "Restarts=1" in slurm.describe_job(job))
    user.resume_workers()
    slurm.wait_for_empty_queue()
    assert "JobState=COMPLETED" in slurm.describe_job(job), user.read_log(job)
    assert "Resuming from" in user.read_log(job)
    assert_same_model(load(user.home / "my model"), local_model)
    assert not checkpoint.exists()
    user.assert_no_jobs_or_keys_remain()


def test_batch_job_checkpoints_when_preempted_and_exits_when_cancelled(slurm, user):
    user.environment["DASK_ENSEMBLES__CHECKPOINT_INTERVAL"] = "1 day"
    job = user.submit_batch(*ENDLESS_TRAIN, "--checkpoint", "custom.checkpoint")
    user.wait_while_queued(job, lambda: re.search(r"Boosting: [1-9]", user.read_log(job)))
    slurm.host.run_command("scontrol", "requeue", job)
    user.wait_while_queued(job, lambda: "Resuming from" in user.read_log(job))
    slurm.host.run_command("scancel", job)
    slurm.wait_for_empty_queue()
    assert (user.home / "custom.checkpoint").exists()
    user.assert_no_jobs_or_keys_remain()


def test_batch_job_fails_if_fit_fails(slurm, user):
    job = user.submit_batch("data", "--target=Y", "--out=model")
    slurm.wait_for_empty_queue()
    assert "JobState=FAILED" in slurm.describe_job(job)
    assert "did you mean 'y'" in user.read_log(job)
    user.assert_no_jobs_or_keys_remain()
