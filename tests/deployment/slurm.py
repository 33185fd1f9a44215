"""A real Slurm of one node with two processors."""

import os
from contextlib import contextmanager

from tests.deployment.host import HOSTNAME, start_isolated_host

CONFIGURATION = """
ClusterName=test
SlurmctldHost={name}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={directory}/munge.sock,cred_expire=5
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MessageTimeout=60
NodeName={name} NodeAddr=127.0.0.1 CPUs=2 RealMemory=16000
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


class Slurm:
    def __init__(self, host, controller):
        self.host, self.wait_until = host, controller.wait_until

    def list_jobs(self, states="pending,running,completing"):
        return self.host.run_command("squeue", "--noheader", "--format=%i", f"--states={states}").split()

    def find_job_id(self, process_id):
        variables = self.host.run_command("cat", f"/proc/{process_id}/environ").split("\0")
        return dict(variable.split("=", 1) for variable in variables if variable)["SLURM_JOB_ID"]

    def describe_job(self, job):
        return self.host.run_command("scontrol", "show", "job", job)

    def wait_for_empty_queue(self):
        self.wait_until(lambda: not self.list_jobs())


@contextmanager
def start_slurm(directory):
    (directory / "slurm.conf").write_text(CONFIGURATION.format(name=HOSTNAME, directory=directory))
    (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\nCgroupAutomount=no\n")
    (directory / "munge.key").touch(0o600)
    (directory / "munge.key").write_bytes(os.urandom(128))
    for name in ("state", "spool"):
        (directory / name).mkdir()
    with start_isolated_host(directory) as host:
        host.environment["SLURM_CONF"] = str(directory / "slurm.conf")
        files = [f"--{suffix}-file={directory}/munge.{suffix}" for suffix in ("key", "pid", "seed")]
        munge = host.start_process("munged", "--foreground", "--force", f"--socket={directory}/munge.sock", *files)
        munge.wait_until((directory / "munge.sock").exists)
        controller = host.start_process("slurmctld", "-D")
        host.start_process("slurmd", "-D").wait_until(
            lambda: host.try_command("sinfo", "-h", "-o", "%t").stdout.strip() == "idle"
        )
        yield Slurm(host, controller)
