"""Real daemons on nodes with 8 made-up H100s and InfiniBand, a thousand hosts, and long messages."""

import contextlib
import json
import os
import resource
import sys
from pathlib import Path

import pytest
import yaml

from launcher.hosts import fabric
from launcher.hosts.network import node_environment
from launcher.job.hosts import Host
from launcher.store.run.folder import RunFolder
from launcher.supervisor.remote.framing import Joiner, as_lines
from launcher.supervisor.remote.route import Connection, Route
from launcher.supervisor.remote.session import Session
from tests.support.cluster import require
from tests.support.commands import GPTLAUNCH, TINY, dry_run, real, refusal, started, words
from tests.support.gpu_node import build_driver, with_torch_for_cuda
from tests.support.scripts import script
from tests.support.training import losses

RUN = RunFolder("run")
full = pytest.mark.full
SHOWS_ITSELF = """
    import resource
    json.dump([dict(os.environ), resource.getrlimit(resource.RLIMIT_MEMLOCK)], open(f"seen-{os.environ['RANK']}", "w"))
"""
LONG_FOLDER = Path(*["a long name, with spaces and ümlauts " * 5] * 12)


@pytest.fixture(autouse=True)
def _cards_are_visible(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")


def seen_by_ranks(count):
    return [json.loads(Path(f"seen-{rank}").read_text()) for rank in range(count)]


@pytest.mark.wide
def test_a_job_starts_on_slurms_full_size_nodes_from_a_login_node_with_a_low_limit(slurm):
    """Each host's answer also names the long paths, and the shell asks Slurm to cut lines anywhere."""
    command = words("run -g 8 -n 2 --partition gpu --wait --out", LONG_FOLDER / "run", script(SHOWS_ITSELF))
    LONG_FOLDER.mkdir(parents=True)
    env = with_torch_for_cuda() | {"SLURM_UNBUFFEREDIO": "1"}
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    result = slurm.real(command, env=env, prefix=["prlimit", f"--memlock=65536:{hard}"])
    assert result.code == 0, result.out + result.err
    assert "TCP" not in result.out
    for rank, (variables, limits) in enumerate(seen_by_ranks(16)):
        assert (variables["SLURMD_NODENAME"], variables["LOCAL_RANK"]) == (f"g{1 + rank // 8}", str(rank % 8))
        assert variables["CUDA_VISIBLE_DEVICES"] == "0,1,2,3,4,5,6,7"
        assert limits == [hard, hard]


@full
def test_the_main_job_comes_to_its_first_cuda_call_on_slurm_and_trains_there_on_cpus(slurm):
    job = "run --mp 4 --gpus 8 --nodes 2 --partition gpu --wait"
    result = slurm.real(job, "--out on-cards", env=with_torch_for_cuda())
    assert "16 GPUs on 2 nodes" in result.out
    assert "sees 0 GPUs, and --gpus is 8" in RunFolder("on-cards").read_status()["error"]
    result = slurm.real(job, "--device cpu --out run", timeout=1200)
    assert result.code == 0, result.out + result.err
    assert len(losses(RUN)) == 50
    assert losses(RUN)[-1] < losses(RUN)[0] - 1


@pytest.mark.wide
def test_over_ssh_the_cards_and_adapters_are_found_and_nccl_gets_the_interface_that_works(ssh):
    Path("hosts").write_text("alpha slots=8\ngamma slots=8\n")
    env = with_torch_for_cuda()
    checks = ssh.real("doctor --json --hostfile hosts", env=env).json["checks"]
    # The hosts have only this machine's memory.
    assert all("of the host's" in row["detail"] for row in checks if row["level"] != "ok")
    assert all(text in str(checks) for text in ("8 x NVIDIA H100", "InfiniBand (mlx5_0", "for CUDA 13.0"))
    assert ssh.real("run --hostfile hosts -g 1", script(SHOWS_ITSELF), env=env).code == 0
    assert [variables["NCCL_SOCKET_IFNAME"] for variables, _ in seen_by_ranks(2)] == ["=net-alpha", "=net-gamma"]


def test_the_users_and_the_sites_choice_of_interface_stand(monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())
    monkeypatch.setattr(fabric, "SITE_CONF", Path("site.conf"))

    def chosen(**environment):
        return node_environment(environment, 0, "127.0.0.1", 29500).get("NCCL_SOCKET_IFNAME")

    assert (chosen(), chosen(NCCL_SOCKET_IFNAME="ib")) == ("=lo", "ib")
    for name in ("site.conf", ".nccl.conf", "named.conf"):
        Path(name).write_text("# NCCL_SOCKET_IFNAME=eth\n")
        assert chosen(NCCL_CONF_FILE=name) == "=lo"
        Path(name).write_text("NCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME=ib\n")
        assert chosen(NCCL_CONF_FILE=name * (name == "named.conf")) is None
        Path(name).unlink()


@pytest.mark.wide
def test_a_hard_limit_on_locked_memory_is_refused_where_nccl_would_use_infiniband(ssh):
    limited = "prlimit --memlock=65536:65536 setpriv --bounding-set=-ipc_lock"
    doctor = words(limited, [GPTLAUNCH], "doctor -g 8 -n 2 --node-rank 0 --master-addr alpha -p 29511 --out run")
    env = with_torch_for_cuda()
    refused = ssh.on_host("alpha", doctor, env=env)
    assert refused.returncode == 1
    assert "may lock only 64 KiB" in " ".join(refused.stdout.split())
    assert ssh.on_host("alpha", doctor, "--env NCCL_IB_DISABLE=1", env=env).returncode == 0


def node_on(ssh, node, hosts_file, *options):
    """Start one node's part on a host that has this as its /etc/hosts."""
    Path(f"hosts-{node}").write_text(hosts_file)
    inside = ["unshare", "--mount", "sh", "-c", f'mount --bind hosts-{node} /etc/hosts && exec "$@"', "sh"]
    prefix = [*ssh.hosts[("alpha", "gamma")[node]].prefix, *inside]
    return started("run -n 2 --master-addr first -p 29511 --out run --node-rank", node, *options, prefix=prefix)


@full
def test_node_0_does_not_take_loopback_because_its_own_name_stands_for_that(ssh):
    job = f"{TINY} --device cpu --backend fsdp -s 2"
    with node_on(ssh, 0, "127.0.1.1 first\n", job) as first, node_on(ssh, 1, "10.99.0.2 first\n", job) as second:
        assert (first.wait(120), second.wait(60)) == (0, 0), first.stderr.read()
    assert len(losses(RUN)) == 2


@pytest.mark.wide
def test_a_master_that_is_loopback_on_another_host_is_named(ssh):
    job = ["--device", "cpu", *words(script("pass"))]
    with node_on(ssh, 0, "127.0.1.1 first\n", job) as first, node_on(ssh, 1, "127.0.1.1 first\n", job):
        assert first.wait(60) == 1
        assert "On node 1, --master-addr first stands for that node itself" in first.stderr.read()


@pytest.mark.parametrize("text", ['"\\' * 5000, "\N{ROCKET} " * 5000, "", " " * 959], ids=len)
def test_a_message_travels_in_lines_that_slurm_leaves_whole(text):
    lines = as_lines(16383, {"answer": text})
    assert max(map(len, lines)) < 1024
    joiner = Joiner()
    *parts, whole = (joiner.take(f"16383: {line.decode().strip()}") for line in lines)
    assert set(parts) <= {(16383, None)}
    assert whole == (16383, {"answer": text})


THOUSAND_TASKS = """
import itertools, json, sys
from launcher.supervisor.remote.framing import as_lines
for request in filter(str.strip, sys.stdin):
    text = json.loads(request)["text"]
    tasks = [as_lines(node, {"answer": {"text": f"{node} {text}"}}) for node in range(1000)]
    sys.stdout.buffer.writelines(filter(None, itertools.chain(*itertools.zip_longest(*tasks))))
    sys.stdout.flush()
"""


def test_a_thousand_hosts_long_answers_arrive_whole_over_one_connection():
    hosts = [Host(f"gpu-{number:04}") for number in range(1000)]
    says_hello = "from launcher.supervisor.remote.framing import *; print(as_lines(0, {})[0].decode(), flush=True)"
    connection = Connection([sys.executable, "-c", says_hello + THOUSAND_TASKS], range(1000))
    text = "/a long/path " * 1000
    with contextlib.closing(Session(Route(hosts, [connection], os.environ, {}), None)) as session:
        answers = session.ask_all("repeat", text=text)
    assert answers == [{"text": f"{node} {text}"} for node in range(1000)]


def test_srun_may_not_be_told_to_cut_lines_anywhere():
    assert "through srun's own streams" in refusal("--partition p --srun=-u")


@pytest.mark.wide
def test_a_pod_finds_a_driver_that_is_mounted_as_on_gke():
    require("unshare", "gcc")
    build_driver(Path("local/nvidia/lib64"))
    volume = Path("volume").absolute()
    volume.mkdir()
    text = dry_run("--image a:1 -g 9 --volume", [f"shared:{volume}"], "--out", volume / "run")["files"]["job.yaml"]
    (container,) = list(yaml.safe_load_all(text))[1]["spec"]["template"]["spec"]["containers"]
    env = {variable["name"]: variable["value"] for variable in container["env"] if "value" in variable}
    mount = 'mount -t overlay -o "lowerdir=$PWD/local:/usr/local" overlay /usr/local && exec "$@"'
    result = real("pod", env=env, prefix=["unshare", "--mount", "sh", "-c", mount, "sh"])
    assert "--gpus is 9, and 8 GPUs are visible" in result.err
