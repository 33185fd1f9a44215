"""An isolated host for services: Linux namespaces with only a loopback interface and a separate process table."""

import itertools
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
HOSTNAME = "node"
TIMEOUT_SECONDS = 600
# Slurm resolves no name unless some address besides 127.0.0.1 is configured.
_INIT_SCRIPT = (
    f"ip link set lo up; ip address add 127.0.0.2/8 dev lo; hostname {HOSTNAME}; "
    'mount --bind "$0" /etc/hosts; echo; cat; :'
)


class Process:
    """A background command on a host, with its output in a log file."""

    def __init__(self, popen, log):
        self._popen, self._log = popen, log

    @property
    def output(self):
        return self._log.read_text()

    def is_running(self):
        return self._popen.poll() is None

    def send_signal(self, signal_number):
        [command] = psutil.Process(self._popen.pid).children()
        command.send_signal(signal_number)

    def kill(self):
        """Kill the command and its descendants, as stopping a container does."""
        descendants = psutil.Process(self._popen.pid).children(recursive=True) if self.is_running() else []
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.wait_for_exit()

    def wait_for_exit(self):
        return self._popen.wait(TIMEOUT_SECONDS)

    def wait_for_success(self):
        assert self.wait_for_exit() == 0, self.output
        return self.output

    def wait_until(self, condition):
        """Return the first truthy result of `condition`. Fail on timeout, or if this process exits."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not (result := condition()):
            assert self.is_running() and time.monotonic() < deadline, self.output
            time.sleep(0.2)
        return result


class Host:
    """A runner of commands in the namespaces of `init_pid`."""

    def __init__(self, directory, init_pid):
        self.directory, self._log_indices = directory, itertools.count()
        self._nsenter_command = ["nsenter", f"--target={init_pid}", "--net", "--mount", "--uts", "--pid"]
        path = [Path(sys.executable).parent, ROOT / ".venv-kubernetes" / "bin", "/usr/sbin", "/usr/bin"]
        self.environment = {"PATH": os.pathsep.join(map(str, path)), "HOME": str(directory)}

    def _wrap_command(self, command, cwd):
        env_command = ["env", "--default-signal", f"--chdir={cwd or self.directory}"]
        return [*self._nsenter_command, *env_command, *map(str, command)]

    def start_process(self, *command, cwd=None, environment=None):
        log = self.directory / f"{next(self._log_indices)}-{Path(command[0]).name}.log"
        with log.open("w") as stream:
            popen = subprocess.Popen(
                self._wrap_command(command, cwd),
                env=self.environment | (environment or {}),
                stdin=subprocess.DEVNULL,
                stdout=stream,
                stderr=subprocess.STDOUT,
            )
        return Process(popen, log)

    def try_command(self, *command, cwd=None, environment=None):
        environment = self.environment | (environment or {})
        return subprocess.run(
            self._wrap_command(command, cwd), env=environment, capture_output=True, text=True, check=False
        )

    def run_command(self, *command, **options):
        result = self.try_command(*command, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout


@contextmanager
def start_isolated_host(directory, names=()):
    """Yield a host that resolves `names` to 127.0.0.1. Its processes exit when this one does, even if it is killed."""
    (hosts := directory / "hosts").write_text(f"127.0.0.1 localhost {HOSTNAME} {' '.join(names)}\n")
    namespaces = ["--net", "--mount", "--uts", "--pid"]
    command = ["unshare", *namespaces, "--fork", "--mount-proc", "bash", "-ec", _INIT_SCRIPT, hosts]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as unshare_process:
        assert unshare_process.stdout.readline(), "these tests need Linux and root"
        [init_process] = psutil.Process(unshare_process.pid).children()
        yield Host(directory, init_process.pid)
