"""Real sshd servers and a real Slurm, in network namespaces of their own. Each node has made-up GPUs and adapters."""

import contextlib
import os
import shlex
import shutil
import signal
import socket
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import gpu_node
from tests.support.commands import real, started, wait_until, words

# `make cluster-tools` installs Kubernetes and Apptainer there.
TOOLS = Path(sys.prefix, "tools/bin")
_SYSTEM_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin:{TOOLS}"


def tool(name):
    return Path(shutil.which(name, path=f"{TOOLS}:{_SYSTEM_PATH}"))


def require(*programs):
    if os.geteuid():
        pytest.skip("making network namespaces needs root")
    if missing := [name for name in programs if not shutil.which(name, path=_SYSTEM_PATH)]:
        pytest.skip(f"needs {', '.join(missing)}, which .ci/run installs")


def system(*parts, env=None):
    env = os.environ | {"PATH": _SYSTEM_PATH} | (env or {})
    return subprocess.run(words(*parts), check=True, capture_output=True, text=True, env=env).stdout


@contextlib.contextmanager
def mounted(folder, size):
    """A small file system of its own."""
    path = Path(folder).absolute()
    path.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "none", path], capture_output=True).returncode:
        pytest.skip("mounting a file system needs root")
    try:
        yield path
    finally:
        system("umount --lazy", path)


class Namespace:
    def __init__(self, role, folder, hidden=()):
        self.name, self._log, self._daemons = f"gptlaunch-{os.getpid()}-{role}", folder / f"{role}.log", []
        system("ip netns add", self.name)
        # `ip netns exec` would hide /sys/fs/cgroup, without which slurmd does not start.
        self.prefix = ["nsenter", f"--net=/run/netns/{self.name}"]
        if hidden:
            mounts = "".join(f"mount -t tmpfs none {shlex.quote(str(path))} && " for path in hidden)
            self.prefix += ["unshare", "--mount", "sh", "-c", f'{mounts}exec "$@"', "sh"]
        self.run("ip link set lo up")

    def run(self, *parts, env=None):
        return system(self.prefix, *parts, env=env)

    def spawn(self, *parts, env=None):
        # A bare environment, as at boot, so that nothing reaches a rank unless gptlaunch sends it.
        env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", **(env or {})}
        with self._log.open("a") as log:
            self._daemons.append(subprocess.Popen(words(self.prefix, *parts), stdout=log, stderr=log, env=env, cwd="/"))

    def pids(self):
        """All of them descend from what this test started here."""
        return [int(pid) for pid in system("ip netns pids", self.name).split()]

    def commands(self):
        """Map each process that is still there to its words."""
        found = {}
        for pid in self.pids():
            with contextlib.suppress(psutil.Error):
                found[pid] = psutil.Process(pid).cmdline()
        return found

    def power_off(self):
        while pids := self.pids():
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        while self._daemons:
            self._daemons.pop().wait()

    def close(self):
        self.power_off()
        system("ip netns delete", self.name)


class Cluster:
    head: Namespace
    env: dict

    def real(self, *parts, env=None, prefix=(), **settings):
        return real(*parts, env=self.env | (env or {}), prefix=[*self.head.prefix, *prefix], **settings)

    def started(self, *parts, env=None):
        return started(*parts, env=self.env | (env or {}), prefix=self.head.prefix)


class SshCluster(Cluster):
    """A head and three hosts, which print banners. `hostfile` has alpha, and beta, which cannot see `private`.

    Each host has a disk of its own at `own`, which is empty again after a boot.
    """

    ADDRESSES = {"alpha": "10.99.0.2", "beta": "10.99.0.3", "gamma": "10.99.0.4"}  # noqa: RUF012

    def __init__(self, folder, stack):
        self.folder, self.private, self.hostfile = folder, folder / "private", folder / "hosts"
        self.private.mkdir()
        self.own = folder / "own"
        self.own.mkdir()
        self.hostfile.write_text("alpha slots=1\nroot@beta slots=1 port=2222  # another port\n")
        self.head = stack.enter_context(contextlib.closing(Namespace("head", folder)))
        for command in ("link add switch type bridge", "addr add 10.99.0.1/24 dev switch", "link set switch up"):
            self.head.run("ip", command)
        self._write_keys_and_configs()
        self._with_devices = gpu_node.build(folder / "devices")
        self.hosts = {}
        for name, address in self.ADDRESSES.items():
            host = self.hosts[name] = stack.enter_context(contextlib.closing(Namespace(name, folder)))
            self.head.run(f"ip link add to-{name} type veth peer name net-{name} netns", host.name)
            self.head.run(f"ip link set to-{name} master switch up")
            host.run(f"ip addr add {address}/24 dev net-{name}")
            host.run(f"ip link set net-{name} up")
            self.boot(name)

    def _write_keys_and_configs(self):
        folder = self.folder
        for key in ("host", "user"):
            system("ssh-keygen -q -t ed25519 -N '' -f", folder / key)
        (folder / "known").write_text(f"ours {(folder / 'host.pub').read_text()}")
        (folder / "banner").write_text("Authorised users only\n")
        (folder / "sshd_config").write_text(
            f"HostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\nBanner {folder}/banner\nStrictModes no\n"
            f"SetEnv GPTLAUNCH_HOME={folder}/own/.gptlaunch\n"
            'UsePAM no\nPidFile none\nForceCommand printf "Welcome {"; eval "$SSH_ORIGINAL_COMMAND"\n'
        )
        hosts = "".join(f"Host {name}\n HostName {at}\n HostKeyAlias ours\n" for name, at in self.ADDRESSES.items())
        (folder / "ssh_config").write_text(
            f"{hosts}Host stranger\n HostName 10.99.0.2\n"
            "Host behind-*\n HostName 10.99.0.4\n HostKeyAlias ours\n ProxyJump alpha\n"
            f"Host *\n IdentityFile {folder}/user\n UserKnownHostsFile {folder}/known\n"
        )
        # ssh finds the user's configuration through the password database, which a test must not touch.
        (folder / "bin").mkdir()
        (folder / "bin/ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/ssh_config "$@"\n')
        (folder / "bin/ssh").chmod(0o755)
        self.env = {"PATH": f"{folder}/bin:{os.environ['PATH']}"}

    def boot(self, name):
        port, hide = (2222, f"mount -t tmpfs none {self.private}; ") if name == "beta" else (22, "")
        hide += f"mount -t tmpfs none {self.own}; "
        Path("/run/sshd").mkdir(exist_ok=True)
        self.hosts[name].spawn(
            self._with_devices, ["sh", "-c", f"{hide}exec /usr/sbin/sshd -D -e -p {port} -f {self.folder}/sshd_config"]
        )
        wait_until(lambda: f":{port}" in self.hosts[name].run("ss -ltn"))

    def own_disk(self, name):
        """The path from which this machine sees that host's `own`."""
        (pid,) = [pid for pid, command in self.hosts[name].commands().items() if "listener" in " ".join(command)]
        return Path(f"/proc/{pid}/root{self.own}")

    def on_host(self, name, *parts, env):
        command = words(self.hosts[name].prefix, self._with_devices, *parts)
        return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)

    @contextlib.contextmanager
    def down(self, name, how="power"):
        if how == "link":
            self.set_link(name, "down")
        else:
            self.hosts[name].power_off()
        try:
            yield
        finally:
            if how == "link":
                self.set_link(name, "up")
            else:
                self.boot(name)

    def set_link(self, name, state):
        self.head.run(f"ip link set to-{name} {state}")

    def leftovers(self):
        commands = []
        for pid in (pid for host in self.hosts.values() for pid in host.pids()):
            with contextlib.suppress(OSError):
                commands.append(Path(f"/proc/{pid}/cmdline").read_text())
        return [command for command in commands if command and "sshd" not in command]


class SlurmCluster(Cluster):
    """The small nodes n1 and n2, and in the partition `gpu` the full-size g1 and g2. `urgent` preempts the others."""

    def __init__(self, folder, stack, role="slurm", hidden=()):
        self.head = stack.enter_context(contextlib.closing(Namespace(role, folder, hidden)))
        # With only 127.0.0.1, the daemons' address lookups find no usable interface.
        self.head.run("ip addr add 127.0.0.2/8 dev lo")
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}
        (folder / "state").mkdir()
        sizes = dict.fromkeys(("n1", "n2"), "CPUs=2 RealMemory=8192 Gres=gpu:4")
        sizes |= dict.fromkeys(("g1", "g2"), "CPUs=224 RealMemory=2060000 Gres=gpu:h100:8")
        for number in range(8):
            os.mknod(folder / f"gpu{number}", stat.S_IFCHR | 0o600, os.makedev(240, number))
        (folder / "gres.conf").write_text(
            f"NodeName=n[1-2] Name=gpu File={folder}/gpu[0-3]\n"
            f"NodeName=g[1-2] Name=gpu Type=h100 File={folder}/gpu[0-7]\n"
        )
        (folder / "slurm.conf").write_text(
            f"ClusterName=test\nSlurmctldHost={socket.gethostname().split('.')[0]}(127.0.0.1)\nSlurmUser=root\n"
            f"AuthInfo=socket={folder}/munge,cred_expire=5\nStateSaveLocation={folder}/state\n"
            f"SlurmctldPidFile={folder}/ctld.pid\nSlurmdPidFile={folder}/%n.pid\nSlurmdSpoolDir={folder}/spool-%n\n"
            "ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\nJobAcctGatherType=jobacct_gather/none\n"
            "SlurmdParameters=config_overrides\nSelectType=select/cons_tres\nMpiDefault=none\nReturnToService=2\n"
            "SchedulerParameters=batch_sched_delay=0,sched_interval=1\nKillWait=5\n"
            "PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\nGresTypes=gpu\n"
            + "".join(
                f"NodeName={name} NodeHostname={name} NodeAddr=127.0.0.1 Port={port} {size}\n"
                for port, (name, size) in enumerate(sizes.items(), 6901)
            )
            + "PartitionName=main Nodes=n[1-2] Default=YES GraceTime=40\n"
            "PartitionName=gpu Nodes=g[1-2]\n"
            "PartitionName=spot Nodes=n[1-2] PreemptMode=REQUEUE\n"
            "PartitionName=patient Nodes=n[1-2] GraceTime=120\n"
            "PartitionName=urgent Nodes=n[1-2] PriorityTier=2 PreemptMode=OFF\n"
        )
        (folder / "key").write_bytes(os.urandom(64))
        (folder / "key").chmod(0o600)
        files = f"--key-file={folder}/key --socket={folder}/munge --pid-file={folder}/m.pid --seed-file={folder}/seed"
        self.head.spawn("munged --foreground --force", files)
        wait_until((folder / "munge").exists)
        self.head.spawn("slurmctld -D", env=self.env)
        with_devices = gpu_node.build(folder / "devices")
        for name in sizes:
            self.head.spawn(with_devices, "slurmd -D -N", name, env=self.env)
        wait_until(lambda: self.ask("sinfo --noheader --partition=main,gpu --format=%D,%t").strip() == "4,idle", 60)

    def ask(self, *parts):
        return self.head.run(*parts, env=self.env)

    def agent_on(self, node):
        nodes = {}
        for pid in self.head.pids():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                if "launcher.supervisor.remote.agent" in process.cmdline() and process.name() != "srun":
                    nodes[process.environ()["SLURMD_NODENAME"]] = process
        return nodes[node]

    def is_empty(self):
        return not self.ask("squeue --noheader").strip()
