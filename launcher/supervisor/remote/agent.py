"""Runs on every host of an ssh or Slurm job: answers questions about it, and starts and ends its launcher.

It talks in lines of JSON over standard input and output, so secrets never touch a command line. When its input
closes or falls silent, it ends everything that it started.
"""

import contextlib
import json
import os
import queue
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from launcher.hosts.facts import Questions, gather_facts
from launcher.hosts.gpus import troubled_gpus
from launcher.hosts.network import node_environment
from launcher.supervisor.confinement import confined
from launcher.supervisor.processes import Launchers
from launcher.supervisor.remote.framing import as_lines
from launcher.supervisor.remote.route import BEAT_S, SILENCE_S

_CONNECT_S = 3


class _Agent:
    def __init__(self, node: int) -> None:
        self.node = node
        self.launchers: Launchers | None = None
        # One thread at a time may touch the launchers.
        self.busy = threading.Lock()
        self.listener: socket.socket | None = None
        self._speaking = threading.RLock()

    def say(self, **message: Any) -> None:
        with self._speaking, contextlib.suppress(OSError):
            for line in as_lines(self.node, message):
                os.write(1, line)

    def hello(self, env: dict[str, str], port: int, token: str, is_alone: bool) -> dict[str, Any]:
        """Take on the job's variables. On node 0, also listen on the rendezvous port, so the others can try it."""
        os.environ.update(env)
        if self.node:
            return {}
        try:
            if is_alone:
                self.listener = socket.create_server(("127.0.0.1", port))
            else:
                both = socket.has_dualstack_ipv6()
                family = socket.AF_INET6 if both else socket.AF_INET
                self.listener = socket.create_server(("", port), family=family, dualstack_ipv6=both, backlog=4096)
        except OSError as error:
            return {"fault": f"port {port} cannot be used ({os.strerror(error.errno or 0)}). Leave --port out"}
        threading.Thread(target=self._greet, args=(self.listener, token), daemon=True).start()
        reached_at = os.environ.get("SSH_CONNECTION", "").split()[2:3]
        own = [a.address for found in psutil.net_if_addrs().values() for a in found if a.family == socket.AF_INET]
        addresses = [*reached_at, socket.gethostname(), *sorted(own, key=lambda address: address.startswith("127."))]
        return {"port": self.listener.getsockname()[1], "addresses": addresses}

    @staticmethod
    def _greet(listener: socket.socket, token: str) -> None:
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as visitor, contextlib.suppress(OSError):
                    visitor.sendall(token.encode())

    def reach(self, address: str, port: int, token: str) -> dict[str, Any]:
        with contextlib.suppress(OSError), socket.create_connection((address, port), _CONNECT_S) as master:
            if master.recv(len(token), socket.MSG_WAITALL) == token.encode():
                return {"address": master.getpeername()[0]}
        return {"address": None}

    def probe(self, questions: list[Any], env: dict[str, str]) -> dict[str, Any]:
        os.environ.update(env)
        return {"facts": gather_facts(Questions(*questions), os.environ)}

    def launch(self, script: str, master: str, port: int, hosts: list[str], is_warm: bool) -> dict[str, Any]:
        if self.listener:
            # Closing alone would leave it listening while the other thread waits in accept.
            self.listener.shutdown(socket.SHUT_RDWR)
            self.listener.close()
            self.listener = None
        log = Path(script).parent / "logs" / f"launcher-{self.node}.log"
        env = node_environment(os.environ, self.node, master, port) | {"GPTLAUNCH_HOST": hosts[self.node]}
        with self.busy:
            self.launchers = self.launchers or Launchers(is_warm=is_warm)
            self.launchers.start(confined(Path(script).parent, ["bash", script]), log, env)
        return {}

    def end_attempt(self) -> dict[str, Any]:
        with self.busy:
            if self.launchers:
                self.launchers.end_attempt()
        return {}

    def troubled_gpus(self, count: int) -> dict[str, Any]:
        return {"cards": troubled_gpus(count, os.environ)}

    def show_life(self) -> None:
        """Say how the launcher stands. An attempt's exit code never follows the answer that it has been ended."""
        if not self.busy.acquire(blocking=False):
            self.say(launcher_code=None)
            return
        try:
            self.say(launcher_code=self.launchers.poll() if self.launchers else None)
        finally:
            self.busy.release()

    def answer(self, request: dict[str, Any]) -> None:
        try:
            self.say(answer=getattr(self, request.pop("do"))(**request))
        except OSError as error:
            self.say(answer={"fault": str(error)})


def main() -> None:
    # Under Slurm the node's number is read here, inside the task. In the batch script it would be 0 for every node.
    agent = _Agent(int(sys.argv[1] if sys.argv[1:] else os.environ["SLURM_PROCID"]))
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        signal.signal(number, lambda received, _: agent.say(signal=received))
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_read_into, args=(lines,), daemon=True).start()
    heard_at, spoke_at = time.monotonic(), 0.0
    while time.monotonic() - heard_at < SILENCE_S:
        with contextlib.suppress(queue.Empty):
            line, heard_at = lines.get(timeout=0.2), time.monotonic()
            if not line:
                break
            if line.strip():
                # Answer in a thread, so that a slow answer is not mistaken for a dead node.
                threading.Thread(target=agent.answer, args=(json.loads(line),), daemon=True).start()
        if time.monotonic() - spoke_at > BEAT_S:
            spoke_at = time.monotonic()
            agent.show_life()
    with agent.busy:
        if agent.launchers:
            agent.launchers.close()
    # The reading thread may still hold standard input, which a normal exit would wait for.
    os._exit(0)


def _read_into(lines: "queue.SimpleQueue[bytes]") -> None:
    with contextlib.suppress(OSError):
        for line in sys.stdin.buffer:
            lines.put(line)
    lines.put(b"")


if __name__ == "__main__":
    main()
