"""A laptop, and a real Slurm behind a real sshd. They share no folder, and the cluster begins with only a Python."""

import contextlib
import json
import os
import shutil
import signal
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from tests.support import wheels
from tests.support.cluster import Cluster, Namespace, SlurmCluster, system, tool
from tests.support.commands import ROOT, wait_until

ADDRESS = "10.98.0.2"
PASSPHRASE = "open-sesame"


def own_requirements(*, with_frameworks):
    left_out = () if with_frameworks else ("torch", "deepspeed", "tensorboard", "plotly")
    return [line for line in metadata.requires("gptlaunch") if "extra" not in line and not line.startswith(left_out)]


class Laptop(Cluster):
    """`login` has fish for a shell, prints a banner, and knows Slurm and its wheels only after a login.

    It sees none of the folders in `own`, and nothing of gptlaunch's source.
    """

    def __init__(self, stack, own):
        folder = self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gl")))
        self.home, self.wheels, self._rules = folder / "far/home", folder / "far/wheels", folder / "link"
        for path in (self.home / ".config/fish", self.wheels, folder / "far/bin", folder / "bin", folder / "run"):
            path.mkdir(parents=True)
        (folder / "far/bin/python3").symlink_to(os.path.realpath(sys.executable))
        wheels.pack(own_requirements(with_frameworks=False), self.wheels)
        self.slurm = SlurmCluster(folder, stack, "login", hidden=[ROOT / "launcher", ROOT / "templates", *own])
        self.head = stack.enter_context(contextlib.closing(Namespace("laptop", folder, hidden=[self.home])))
        self.head.run("ip link add wifi type veth peer name outside netns", self.slurm.head.name)
        for side, device, address in ((self.head, "wifi", "10.98.0.1"), (self.slurm.head, "outside", ADDRESS)):
            side.run(f"ip addr add {address}/24 dev {device}")
            side.run(f"ip link set {device} up")
        self._write_keys_and_configs()
        self.shape_link()
        self.env = {"PATH": f"{folder}/bin:{os.environ['PATH']}", "XDG_RUNTIME_DIR": str(folder / "run")}
        Path("/run/sshd").mkdir(exist_ok=True)
        self.slurm.head.spawn("/usr/sbin/sshd -D -e -p 22 -p 2222 -f", folder / "sshd_config")
        wait_until(lambda: ":22" in self.slurm.head.run("ss -ltn"))

    def _write_keys_and_configs(self):
        folder, fish = self.folder, tool("fish")
        for key in ("host", "user"):
            system("ssh-keygen -q -t ed25519 -N '' -f", folder / key)
        shutil.copy(folder / "user", folder / "locked")
        system("ssh-keygen -q -p -P '' -N", PASSPHRASE, "-f", folder / "locked")
        (folder / "known").write_text(f"ours {(folder / 'host.pub').read_text()}")
        (folder / "banner").write_text("Authorised users only\n")
        login = f"cd {self.home} && exec env HOME={self.home} SHELL={fish} PATH={folder}/far/bin:/usr/bin:/bin {fish}"
        (folder / "sshd_config").write_text(
            f"HostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\nBanner {folder}/banner\nStrictModes no\n"
            f"UsePAM no\nPidFile none\nPermitUserRC no\nSetEnv HOME={self.home}\n"
            f'ForceCommand {login} -c "$SSH_ORIGINAL_COMMAND"\n'
        )
        (self.home / ".config/fish/config.fish").write_text(
            "printf 'Welcome {'\n"
            f"if status is-login; set -gx SLURM_CONF {folder}/slurm.conf; set -gx UV_FIND_LINKS {self.wheels}; end\n"
        )
        (self.home / ".config/uv").mkdir()
        (self.home / ".config/uv/uv.toml").write_text("offline = true\nno-index = true\n")
        relay = (
            f"{os.path.realpath(sys.executable)} -IS {Path(__file__).with_name('link_relay.py')} %h %p {self._rules}"
        )
        (folder / "ssh_config").write_text(
            f"Host login\n HostKeyAlias ours\n ProxyCommand {relay}\n"
            "Host behind\n HostName 127.0.0.1\n HostKeyAlias ours\n ProxyJump login\n"
            "Host direct second\n HostKeyAlias ours\n"
            f"Host guarded\n HostKeyAlias ours\n Port 2222\n IdentityFile {folder}/locked\n"
            f"Host * !guarded\n IdentityFile {folder}/user\n"
            f"Host *\n HostName {ADDRESS}\n UserKnownHostsFile {folder}/known\n"
            " StrictHostKeyChecking yes\n"
        )
        # ssh finds the user's configuration through the password database, which a test must not touch.
        for place in ("bin", "far/bin"):
            (folder / place / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/ssh_config "$@"\n')
            (folder / place / "ssh").chmod(0o755)

    def shape_link(self, **rules):
        """Give the link to `login` a `delay`, or break it after so many bytes `up` or `down`."""
        self._rules.with_suffix(".new").write_text(json.dumps(rules))
        self._rules.with_suffix(".new").replace(self._rules)

    def carried(self, direction):
        return sum(map(int, self._rules.with_suffix(f".{direction}").read_text().split()))

    def cut_link(self):
        for pid, command in self.head.commands().items():
            if any(word.endswith("link_relay.py") for word in command):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def logins(self):
        return (self.folder / "login.log").read_text().count("Accepted publickey")

    def leftovers(self):
        return [command for command in map(" ".join, self.slurm.head.commands().values()) if "python" in command]
