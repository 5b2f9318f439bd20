"""Launching a job on real cards, and two ranks on a machine that has only one."""

from concurrent.futures import ThreadPoolExecutor

from launcher.hosts.gpus import find_gpus
from launcher.hosts.ports import reserve_port
from tests.support.commands import real

_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def run_on_gpus(ranks, *options, env=None):
    """Runs the job to its end, and returns what the first node printed."""
    if len(find_gpus().visible) >= ranks:
        results = [real("run --device cuda -g", ranks, *options, env=env, timeout=900)]
    else:
        results = _as_nodes_of_one_card(ranks, options, env or {})
    assert [result.code for result in results] == [0] * len(results), results[0].err
    return results[0]


def _as_nodes_of_one_card(nodes, options, env):
    """NCCL refuses two ranks on one card, unless it takes them for two hosts. It then talks over sockets."""
    with reserve_port() as holder, ThreadPoolExecutor(nodes) as pool:
        common = f"run --device cuda -g 1 -n {nodes} --master-addr 127.0.0.1 -p {holder.getsockname()[1]}"

        def run_node(node):
            own = env | _LOOPBACK | {"NCCL_HOSTID": f"node-{node}"}
            return real(common, "--node-rank", node, *options, env=own, timeout=900)

        return list(pool.map(run_node, range(nodes)))
