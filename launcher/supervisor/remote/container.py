"""Builds the commands that start a program inside an image, for each container runtime."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from launcher.job.cluster_values import Mount

# gptlaunch's own mounts appear under this folder in the container.
OURS = "/.gptlaunch"
IMAGES_PYTHON = "python3"
# A first start downloads and unpacks the image.
START_S = 1800
# Docker passes on no variable unless it is named.
_FOR_DOCKER = (
    *("CUDA_VISIBLE_DEVICES", "NODE_RANK", "MASTER_ADDR", "GPTLAUNCH_PORT", "SLURM_JOB_ID", "SLURM_PROCID"),
    "SSH_CONNECTION",
)
# Run as the host's user, who has no entry in the image's /etc/passwd and no home there.
_DOCKER_RUN = (
    'exec docker run --user="$(id -u):$(id -g)" $(printf " --group-add=%s" $(id -G)) '
    '--env=USER="$(id -un)" --env=HOME=/tmp "$@"'
)


class Container(NamedTuple):
    runtime: str
    image: str
    python: str
    mounts: Sequence[Mount]
    on_gpu: bool = False
    # The names of further variables to pass on.
    variables: Sequence[str] = ()

    def agent(self) -> list[str]:
        """Return the command that starts an agent inside the container, as `AGENT` does outside."""
        return [*self.entrance(), self.python, "-s", str(Path(__file__).with_name("container_entry.py"))]

    def entrance(self) -> list[str]:
        """Return the prefix that runs a command in the container. It is empty for Pyxis, which uses `srun_options`."""
        if self.runtime == "apptainer":
            return self._apptainer()
        if self.runtime == "docker":
            return self._docker()
        return []

    def _apptainer(self) -> list[str]:
        # Apptainer passes the host's variables in, and these would hide the image's own.
        command = ["env", "-uPYTHONPATH", "-uPYTHONHOME", "-uCUDA_HOME", "apptainer", "exec", "--no-eval"]
        if self.on_gpu:
            command.append("--nv")
        command += [f"--mount={_as_fields(mount)}" for mount in self._outermost_first()]
        is_located = self.image.startswith("/") or "://" in self.image
        if is_located:
            return [*command, self.image]
        return [*command, f"docker://{self.image.replace('#', '/')}"]

    def _docker(self) -> list[str]:
        command = ["sh", "-c", _DOCKER_RUN, "docker", "--rm", "--interactive", "--init", "--entrypoint="]
        command += ["--network=host", "--ipc=host", "--ulimit=memlock=-1", "--ulimit=stack=67108864"]
        if self.on_gpu:
            command.append("--gpus=all")
        command += [f"--env={name}" for name in dict.fromkeys((*_FOR_DOCKER, *self.variables))]
        for mount in self._outermost_first():
            if mount.source.startswith("/dev/") and not mount.source.startswith("/dev/shm"):
                command.append(f"--device={mount.source}:{mount.target}")
            else:
                command.append(f"--mount={_as_fields(mount)}")
        return [*command, self.image.removeprefix("docker://").replace("#", "/")]

    def srun_options(self) -> list[str]:
        if self.runtime != "pyxis":
            return []
        image = self.image.removeprefix("docker://")
        registry, has_path, name = image.partition("/")
        if has_path and "#" not in image and ("." in registry or ":" in registry):
            image = f"{registry}#{name}"
        return [f"--container-image={image}", f"--container-mounts={','.join(map(str, self._outermost_first()))}"]

    def _outermost_first(self) -> list[Mount]:
        return sorted(self.mounts, key=lambda mount: mount.target.count(os.sep))


def _as_fields(mount: Mount) -> str:
    """Return the value of --mount, which both Docker and Apptainer read as a line of CSV."""
    paths = [f"source={mount.source}", f"target={mount.target}"]
    fields = ["type=bind", *('"{}"'.format(path.replace('"', '""')) for path in paths)]
    if mount.is_read_only:
        fields.append("readonly")
    return ",".join(fields)
