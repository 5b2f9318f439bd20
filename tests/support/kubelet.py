"""Plays the kubelet, which needs a container engine: runs each bound Pod in mount and PID namespaces of its own.

Every image is this machine's own software, but for one whose name holds "missing", which cannot be pulled.
"""

import base64
import contextlib
import json
import os
import re
import shlex
import signal
import ssl
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil

PORT = 10250
FOLDER = Path(sys.argv[1])
TRUST = ssl.create_default_context(cafile=FOLDER / "certs/apiserver.crt")
containers = {}


def api(path, method="GET", body=None):
    kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
    headers = {"Authorization": "Bearer admin", "Content-Type": kind}
    request = urllib.request.Request(
        f"https://127.0.0.1:6443/api/v1/{path}", body and json.dumps(body).encode(), headers
    )
    request.method = method
    with urllib.request.urlopen(request, context=TRUST) as answer:
        return json.load(answer)


def path_of(pod, kind="pods", name=None):
    return f"namespaces/{pod['metadata']['namespace']}/{kind}/{name or pod['metadata']['name']}"


def report(pod, phase, state):
    container = pod["spec"]["containers"][0]
    status = {"name": container["name"], "image": container["image"], "state": state, "restartCount": 0}
    api(f"{path_of(pod)}/status", "PATCH", {"status": {"phase": phase, "containerStatuses": [status]}})


def expanded(text, env):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: env.get(found[1], found[0]) if found[1] else "$", text)


def environment(pod):
    container = pod["spec"]["containers"][0]
    env = {name: os.environ[name] for name in ("PATH", "HOME", "PYTHONPATH") if name in os.environ}
    env |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "6443"}
    env |= {"OMP_NUM_THREADS": "1"} | json.loads((FOLDER / "image-variables").read_text())
    for source in container.get("envFrom", []):
        secret = api(path_of(pod, "secrets", source["secretRef"]["name"]))
        env |= {name: base64.b64decode(value).decode() for name, value in secret["data"].items()}
    for variable in container["env"]:
        if "valueFrom" in variable:
            value = pod
            for plain, quoted in re.findall(r"(\w+)|\['(.*)'\]", variable["valueFrom"]["fieldRef"]["fieldPath"]):
                value = value[plain or quoted]
        else:
            value = expanded(variable.get("value", ""), env)
        env[variable["name"]] = value
    return env


def projected(pod, volume):
    """Write out a ConfigMap, or the token of the Pod's service account."""
    folder = FOLDER / f"{volume['name']}-{pod['metadata']['uid']}"
    folder.mkdir()
    if "configMap" in volume:
        found = api(path_of(pod, "configmaps", volume["configMap"]["name"]))
        files = {name: text.encode() for name, text in found["data"].items()}
        files |= {name: base64.b64decode(text) for name, text in found["binaryData"].items()}
    else:
        token = api(f"{path_of(pod, 'serviceaccounts', pod['spec']['serviceAccountName'])}/token", "POST", {"spec": {}})
        files = {"token": token["status"]["token"].encode(), "ca.crt": (FOLDER / "certs/apiserver.crt").read_bytes()}
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def mounting(pod):
    """The names under a headless Service all stand for this machine."""
    hosts = FOLDER / f"hosts-{pod['metadata']['uid']}"
    service = api(path_of(pod, "services", pod["spec"]["subdomain"]))
    assert service["spec"]["clusterIP"] == "None"
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    first = f"{pod['spec']['hostname'].rpartition('-')[0]}-0.{pod['spec']['subdomain']}"
    hosts.write_text(f"127.0.0.1 localhost {os.uname().nodename} {first}\n")
    commands = [["mount", "--bind", str(hosts), "/etc/hosts"], ["mount", "-t", "tmpfs", "none", str(FOLDER / "mnt")]]
    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    # What a Pod makes here must not reach this machine.
    commands += [["mount", "-t", "tmpfs", "none", folder] for folder in ("/var/tmp", "/run")]
    for mount in [*pod["spec"]["containers"][0]["volumeMounts"]]:
        volume, path = volumes[mount["name"]], mount["mountPath"]
        if claim := volume.get("persistentVolumeClaim"):
            commands += [["mkdir", "-p", path], ["mount", "--bind", str(FOLDER / "claims" / claim["claimName"]), path]]
        elif volume.get("emptyDir") == {}:
            commands += [["mkdir", "-p", path], ["mount", "-t", "tmpfs", "none", path]]
        elif "configMap" in volume or "projected" in volume:
            commands += [["mkdir", "-p", path], ["mount", "--bind", str(projected(pod, volume)), path]]
    return "".join(f"{shlex.join(command)} && " for command in commands)


class Container:
    def __init__(self, pod):
        env = environment(pod)
        command = [expanded(word, env) for word in pod["spec"]["containers"][0]["command"]]
        inside = ["sh", "-c", f'mount -t proc proc /proc && {mounting(pod)}exec "$@"', "sh", *command]
        self.process = subprocess.Popen(
            # With --fork, unshare would exit with 1 for a process that was killed.
            ["unshare", "-m", "-p", "sh", "-c", '"$@"; exit $?', "sh", *inside],
            env=env,
            cwd="/",
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self.lines = []
        self.deadline = None
        self.reader = threading.Thread(target=self._read)
        self.reader.start()
        (FOLDER / f"pid-{pod['metadata']['name']}").write_text(str(self.process.pid))

    def _read(self):
        for line in self.process.stdout:
            self.lines.append((datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%f000Z"), line))

    def rotated_lines(self):
        """Once a test has made that file, all that the container had printed by then is gone."""
        with contextlib.suppress(FileNotFoundError):
            rotated_at = datetime.fromtimestamp((FOLDER / "rotated").stat().st_mtime, UTC)
            return sum(datetime.fromisoformat(when) < rotated_at for when, _ in self.lines)
        return 0

    def send(self, number):
        with contextlib.suppress(psutil.Error):
            for first in psutil.Process(self.process.pid).children():
                first.send_signal(number)

    def ending(self):
        code = self.process.returncode
        last_words = b"".join(line for _, line in self.lines[-80:])[-2048:].decode(errors="replace")
        return {"exitCode": code, "reason": "Error" if code else "Completed", "message": last_words if code else ""}


def look_after(pod):
    name, is_deleted = pod["metadata"]["name"], "deletionTimestamp" in pod["metadata"]
    container = containers.get(name)
    if (FOLDER / f"dead-{pod['metadata']['uid']}").exists():
        return
    if pod["status"]["phase"] in ("Succeeded", "Failed"):
        if is_deleted:
            api(path_of(pod), "DELETE", {"gracePeriodSeconds": 0})
    elif container is None and is_deleted:
        report(pod, "Failed", {"terminated": {"exitCode": 137, "reason": "ContainerStatusUnknown"}})
    elif container is None and "missing" in pod["spec"]["containers"][0]["image"]:
        report(pod, "Pending", {"waiting": {"reason": "ErrImagePull", "message": "manifest unknown"}})
    elif container is None:
        containers[name] = Container(pod)
        report(pod, "Running", {"running": {}})
    elif container.process.poll() is not None:
        container.reader.join()
        report(pod, "Failed" if container.process.returncode else "Succeeded", {"terminated": container.ending()})
    elif is_deleted and container.deadline is None:
        container.deadline = time.monotonic() + pod["metadata"]["deletionGracePeriodSeconds"]
        container.send(signal.SIGTERM)
    elif is_deleted and time.monotonic() > container.deadline:
        container.send(signal.SIGKILL)


class Logs(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urllib.parse.urlparse(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        container = containers[url.path.split("/")[3]]
        self.send_response(200)
        self.end_headers()
        sent, goes_on = 0, True
        while goes_on:
            goes_on = "follow" in query and container.reader.is_alive()
            sent = max(sent, container.rotated_lines())
            for when, line in container.lines[sent:]:
                sent += 1
                if when[:19] >= query.get("sinceTime", "")[:19]:
                    self.wfile.write(f"{when} ".encode() * ("timestamps" in query) + line)
            time.sleep(0.05)


def main():
    server = ThreadingHTTPServer(("127.0.0.1", PORT), Logs)
    identity = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    identity.load_cert_chain(FOLDER / "certs/apiserver.crt", FOLDER / "certs/apiserver.key")
    server.socket = identity.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    while True:
        time.sleep(0.3)
        with contextlib.suppress(urllib.error.URLError):
            for pod in api("pods?fieldSelector=spec.nodeName!=")["items"]:
                with contextlib.suppress(urllib.error.HTTPError):
                    look_after(pod)


main()
