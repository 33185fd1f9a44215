"""Runs the Dockerfile's instructions without a container engine, on the host's system and Python as the base."""

import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from string import Template

from tests.deployment.host import ROOT

SYSTEM_DIRECTORIES = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", sys.base_prefix)


@dataclass
class Image:
    app: Path  # the host directory that is mounted as /app
    environment: dict
    user: str = "0:0"
    workdir: str = "/"

    def build_command(self, arguments, environment=None, volumes=None):
        """Return a command line that runs `arguments` with access to only the image and `volumes`."""
        uid, gid = self.user.split(":")
        command = ["bwrap", "--unshare-user", "--uid", uid, "--gid", gid]
        command += ["--proc", "/proc", "--dev", "/dev", "--clearenv"]
        command += [arg for directory in SYSTEM_DIRECTORIES for arg in ("--ro-bind-try", directory, directory)]
        command += ["--tmpfs", "/tmp"]
        for image_path, host_path in {"/app": self.app, **(volumes or {})}.items():
            command += ["--bind", host_path, image_path]
        for name, value in (self.environment | (environment or {})).items():
            command += ["--setenv", name, value]
        return [*command, "--chdir", self.workdir, *arguments]

    def list_kernels(self):
        return {path.name for path in self.app.glob("kernels/**/*.nbc")}


def _copy_context(directory):
    ignored, *exceptions = (ROOT / ".dockerignore").read_text().split()
    assert ignored == "*"
    for name in (pattern[1:] for pattern in exceptions if pattern.startswith("!")):
        _copy_path(ROOT / name, directory / name)
    return directory


def _copy_path(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        shutil.copy(source, target)


def build_image(directory):
    context = _copy_context(directory / "context")
    image = Image(directory / "app", {"PATH": f"{sys.base_prefix}/bin:/usr/bin"})
    image.app.mkdir()
    # As with `docker build`, the package index settings come from the builder's environment.
    build_environment = {name: value for name, value in os.environ.items() if name.startswith(("PIP_", "SSL_"))}
    lines = (ROOT / "deploy/image/Dockerfile").read_text().splitlines()
    for instruction, text in (line.split(maxsplit=1) for line in lines if line and not line.startswith("#")):
        if instruction == "RUN":
            subprocess.run(image.build_command(["sh", "-c", text], build_environment), check=True)
        elif instruction in ("ENV", "ARG"):
            pairs = shlex.split(Template(text).substitute(build_environment | image.environment))
            (image.environment if instruction == "ENV" else build_environment).update(pair.split("=") for pair in pairs)
        elif instruction == "COPY":
            *sources, target = text.split()
            for source in sources:
                image_path = Path(image.workdir, target, Path(source).name if target.endswith("/") else "")
                _copy_path(context / source, image.app / image_path.relative_to("/app"))
        elif instruction == "WORKDIR":
            image.workdir = text
        elif instruction == "USER":
            image.user = text
        else:
            assert instruction in ("FROM", "CMD"), f"{instruction} is not run here"
    return image
