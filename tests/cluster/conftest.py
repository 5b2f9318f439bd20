import contextlib
import tempfile
from pathlib import Path

import pytest

from tests.support.cluster import SlurmCluster, SshCluster, require
from tests.support.kubernetes import KubernetesCluster


def cluster_fixture(kind, *programs):
    @pytest.fixture(scope="module")
    def cluster():
        require("ip", "gcc", *programs)
        with contextlib.ExitStack() as stack:
            # Short, because sockets live there.
            yield kind(Path(stack.enter_context(tempfile.TemporaryDirectory())), stack)

    return cluster


ssh = cluster_fixture(SshCluster, "ssh", "sshd")
slurm = cluster_fixture(SlurmCluster, "slurmctld", "slurmd", "munged", "sbatch")
control_plane = cluster_fixture(KubernetesCluster, "etcd", "kube-apiserver", "kubectl", "openssl")


@pytest.fixture
def kubernetes(control_plane):
    yield control_plane
    control_plane.clear()
