"""A real Kubernetes control plane in a network namespace, with two nodes that `kubelet.py` plays."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.cluster import Cluster, Namespace, system, tool
from tests.support.commands import wait_until, words

_CONTROLLERS = "job,garbagecollector,serviceaccount,persistentvolume-binder,resourcequota"


class KubernetesCluster(Cluster):
    """Its claim `shared` is `claim` here. The Pods mount it at `mount`, which is not there for anyone else."""

    def __init__(self, folder, stack):
        self.folder, self.claim, self.mount = folder, folder / "claims/shared", folder / "mnt/shared"
        self.claim.mkdir(parents=True)
        self.mount.parent.mkdir()
        self.options = ["--image", "registry.example/train:1", "--volume", f"shared:{self.mount}", "--device", "cpu"]
        self.head = stack.enter_context(contextlib.closing(Namespace("kubernetes", folder)))
        self._write_kubectl()
        self._start_control_plane()
        self.set_image_variables({})
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        inherited = {name: os.environ[name] for name in ("HOME", "PYTHONPATH") if name in os.environ}
        self.head.spawn(
            [sys.executable, "-P", Path(__file__).with_name("kubelet.py"), folder], env=inherited | {"PATH": path}
        )
        self.create(_node("one"), _node("two"), *_claim("shared", self.claim))
        wait_until(lambda: self.listed("serviceaccounts") and self.listed("pvc")[0]["status"]["phase"] == "Bound")

    def _write_kubectl(self):
        """`exec` needs a streaming protocol of the kubelet's, so it goes straight to the Pod's namespaces."""
        folder = self.folder
        server = {"server": "https://127.0.0.1:6443", "certificate-authority": f"{folder}/certs/apiserver.crt"}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": "admin"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))
        (folder / "bin").mkdir()
        (folder / "bin/kubectl").write_text(
            "#!/bin/bash\n"
            'if [[ " $* " == *" exec "* ]]; then\n'
            "  while [[ $1 != exec ]]; do shift; done\n"
            f"  first=$(pgrep -P $(cat {folder}/pid-$2))\n"
            "  while [[ $1 != -- ]]; do shift; done\n"
            f'  shift; exec nsenter -m -p -t $first env -i PATH={shlex.quote(str(Path(sys.executable).parent))} "$@"\n'
            "fi\n"
            f'exec {tool("kubectl")} "$@"\n'
        )
        (folder / "bin/kubectl").chmod(0o755)
        self.env = {
            "PATH": f"{folder}/bin:{os.environ['PATH']}",
            "KUBECONFIG": str(folder / "kubeconfig"),
            "KUBECACHEDIR": str(folder / "cache"),
        }

    def _start_control_plane(self):
        folder = self.folder
        system("openssl genrsa -out", folder / "sa.key", 2048)
        (folder / "tokens.csv").write_text("admin,admin,1,system:masters\n")
        etcd = "http://127.0.0.1:2379"
        self.head.spawn(
            tool("etcd"),
            f"--data-dir={folder}/etcd --listen-client-urls={etcd} --advertise-client-urls={etcd}",
            "--listen-peer-urls=http://127.0.0.1:2380",
        )
        self.head.spawn(
            tool("kube-apiserver"),
            f"--etcd-servers={etcd} --cert-dir={folder}/certs --bind-address=127.0.0.1 --advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24 --authorization-mode=RBAC",
            f"--service-account-key-file={folder}/sa.key --service-account-signing-key-file={folder}/sa.key",
            f"--service-account-issuer=https://127.0.0.1:6443 --token-auth-file={folder}/tokens.csv",
            "--disable-admission-plugins=TaintNodesByCondition",
        )
        wait_until(self._is_ready)
        shared = f"--kubeconfig={folder}/kubeconfig --leader-elect=false --secure-port=0"
        self.head.spawn(tool("kube-controller-manager"), shared, f"--controllers={_CONTROLLERS}")
        self.head.spawn(tool("kube-scheduler"), shared)

    def _is_ready(self):
        with contextlib.suppress(subprocess.CalledProcessError):
            return self.ask("get --raw /readyz") == "ok"
        return False

    def ask(self, *parts, text=None):
        command = words(self.head.prefix, tool("kubectl"), *parts)
        env = os.environ | self.env
        return subprocess.run(command, input=text, check=True, capture_output=True, text=True, env=env).stdout

    def create(self, *objects):
        self.ask("create -f -", text=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))

    def listed(self, kind):
        return json.loads(self.ask("get -o json", kind))["items"]

    def set_image_variables(self, variables):
        (self.folder / "image-variables").write_text(json.dumps(variables))

    def running_pod(self, index):
        for pod in self.listed("pods"):
            if pod["status"]["phase"] == "Running" and pod["spec"]["hostname"].endswith(f"-{index}"):
                return pod["metadata"]["name"]
        raise AssertionError(f"Pod {index} is not running")

    def evict(self, index):
        name = self.running_pod(index)
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self.ask(f"create --raw /api/v1/namespaces/default/pods/{name}/eviction -f -", text=json.dumps(eviction))

    def kill(self, index):
        """Its first process, which takes the others with it."""
        starter = int((self.folder / f"pid-{self.running_pod(index)}").read_text())
        psutil.Process(starter).children()[0].kill()

    def kill_with_its_node(self, index):
        """No kubelet ever reports its end, and it is deleted as the node controller would delete it."""
        name = self.running_pod(index)
        (self.folder / f"dead-{self.ask('get pod', name, '-o jsonpath={.metadata.uid}')}").touch()
        self.kill(index)
        self.ask("delete pod --wait=false --grace-period=1", name)

    def clear(self):
        self.ask("delete jobs,services,secrets,resourcequotas --field-selector metadata.name!=kubernetes")
        self.ask("delete pods --all --grace-period 1")
        self.set_image_variables({})
        (self.folder / "rotated").unlink(missing_ok=True)
        for entry in self.claim.iterdir():
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def _node(name):
    room = {"cpu": "4", "memory": "16Gi", "pods": "20", "example.com/link": "1"}
    status = {
        "capacity": room,
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
    }
    return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": {"pool": name}}, "status": status}


def _claim(name, folder):
    size, modes = {"storage": "1Gi"}, ["ReadWriteMany"]
    volume = {"capacity": size, "accessModes": modes, "hostPath": {"path": str(folder)}}
    claim = {"resources": {"requests": size}, "accessModes": modes, "volumeName": name}
    for kind, spec in (("PersistentVolume", volume), ("PersistentVolumeClaim", claim)):
        yield {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec}
