"""A rehearsed peak beside that of a real run of the same script."""

import os
import subprocess
import sys

import pytest

from launcher.hosts.ports import reserve_port
from tests.support.commands import ROOT
from tests.support.rehearsals import ONE_GPU, SCRIPTS, rehearsed

KINDS = ["fsdp2", "none", "ddp", "fsdp1", "zero1", "zero2", "zero3"]


def real_peak(way, kind, ranks):
    with reserve_port() as holder:
        env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(holder.getsockname()[1])}
        env |= {"WORLD_SIZE": str(ranks), "PYTHONPATH": str(ROOT), "DS_ACCELERATOR": "cuda", "GLOO_SOCKET_IFNAME": "lo"}
        command = [sys.executable, "-m", "tests.support.tracked_run", way, SCRIPTS / "sharded.py", kind]
        started = [
            subprocess.Popen(command, env=env | {"RANK": rank, "LOCAL_RANK": rank}, stdout=subprocess.PIPE)
            for rank in map(str, range(ranks))
        ]
        outputs = [process.communicate(timeout=300)[0] for process in started]
    return int(outputs[0].split()[-1])


@pytest.mark.wide
@pytest.mark.thinned("full", keep_every=8)
@pytest.mark.parametrize(("way", "kind"), [*(("labelled", kind) for kind in KINDS), ("cpu", "none")])
def test_the_peak_is_that_of_a_real_run(way, kind, record_property):
    ranks = 1 if kind == "none" else 2
    found = rehearsed(ONE_GPU, f"--gpus {ranks} --script", SCRIPTS / "sharded.py", "--", kind)
    # Only a GPU has cuBLAS's workspaces.
    peak, real = found["peak_bytes"] - found["memory_bytes"]["workspaces"], real_peak(way, kind, ranks)
    record_property("bytes", [peak, real])
    assert peak == pytest.approx(real, rel=0.001)
    count = 2 * 2048 * 256 + 2048 + 3 * (2 * 256 * 2048 + 2048 + 256)
    assert found["parameters"] == found["trainable_parameters"] == count
