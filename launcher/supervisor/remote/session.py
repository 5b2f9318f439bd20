"""Manages the supervisor's end of the connections to the agents."""

import contextlib
import json
import os
import selectors
import subprocess
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from launcher.hosts.network import address_for_all
from launcher.job.hosts import name_some
from launcher.supervisor.processes import allow_many_open_files
from launcher.supervisor.remote.framing import Joiner
from launcher.supervisor.remote.login_throttle import LoginThrottle
from launcher.supervisor.remote.route import BEAT_S, SILENCE_S, Connection, Route

_ANSWER_S = 90
# This exceeds an agent's own timeout, so that a lost node's ranks have ended before anything is restarted.
LOST_AFTER_S = SILENCE_S + 3 * BEAT_S


class NodesFailed(Exception):
    def __init__(self, faults: Mapping[str, str], check: str = "connection", *, has_lost_nodes: bool = False) -> None:
        self.faults, self.check, self.has_lost_nodes = dict(faults), check, has_lost_nodes
        by_fault: dict[str, list[str]] = {}
        for name, fault in faults.items():
            by_fault.setdefault(fault, []).append(name)
        super().__init__("\n".join(f"Node {name_some(names)}: {fault}" for fault, names in by_fault.items()))


class _Channel:
    def __init__(self, connection: Connection, environment: Mapping[str, str]) -> None:
        self.connection = connection
        self.nodes = connection.nodes
        self.opened_at = time.monotonic()
        self.program = connection.command[0]
        self.process = subprocess.Popen(
            connection.command,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        assert self.process.stdin and self.process.stdout
        self.input, self.output = self.process.stdin, self.process.stdout
        os.set_blocking(self.input.fileno(), False)
        self.unsent = self.unread = b""
        self.joiner = Joiner()
        self.chatter: deque[str] = deque(maxlen=3)

    def send(self, content: bytes = b"") -> None:
        self.unsent += content
        if self.unsent and not self.input.closed:
            with contextlib.suppress(OSError):
                self.unsent = self.unsent[os.write(self.input.fileno(), self.unsent) :]


class Session:
    def __init__(self, route: Route, master_addr: str | None) -> None:
        self.names = [host.label for host in route.hosts]
        self.signals: list[int] = []
        self.launcher_codes: dict[int, int] = {}
        self._first_host = route.hosts[0].name
        self._master_addr = master_addr
        self._start_s = route.start_s
        self._answers: dict[int, dict[str, Any]] = {}
        self._heard_at: dict[int, float] = {}
        self._closed: dict[int, str] = {}
        self._beat_at = time.monotonic()
        self._selector = selectors.DefaultSelector()
        self._channels: list[_Channel] = []
        allow_many_open_files()
        try:
            self._connect(route)
        except BaseException:
            self.close()
            raise

    def _connect(self, route: Route) -> None:
        """Open the connections, and return once each has answered or failed."""
        pacing = LoginThrottle(route.connections)
        opening: list[_Channel] = []
        while pacing.has_waiting or opening:
            for connection in pacing.due([channel.opened_at for channel in opening]):
                opening += self._open(connection, route.environment)
            self.pump(0.02)
            for channel in list(opening):
                if not self._heard_at.keys().isdisjoint(channel.nodes):
                    pacing.note_success()
                elif channel.nodes[0] in self._closed:
                    if pacing.tries_again(channel.connection, " ".join(channel.chatter)):
                        self._forget(channel)
                elif time.monotonic() - channel.opened_at > route.start_s:
                    self._closed |= dict.fromkeys(channel.nodes, f"it did not answer within {route.start_s:g} s.")
                else:
                    continue
                opening.remove(channel)

    def _open(self, connection: Connection, environment: Mapping[str, str]) -> list[_Channel]:
        try:
            channel = _Channel(connection, environment)
        except OSError as error:
            fault = f"{connection.command[0]} cannot be started here ({error.strerror})."
            self._closed |= dict.fromkeys(connection.nodes, fault)
            return []
        self._channels.append(channel)
        self._selector.register(channel.output, selectors.EVENT_READ, channel)
        return [channel]

    def _forget(self, channel: _Channel) -> None:
        self._channels.remove(channel)
        for node in channel.nodes:
            del self._closed[node]
        channel.process.kill()
        channel.process.communicate()

    def pump(self, seconds: float) -> None:
        """Send heartbeats and read what has arrived. This must be called every few seconds."""
        if time.monotonic() - self._beat_at > BEAT_S:
            self._beat_at = time.monotonic()
            for channel in self._channels:
                channel.send(b"\n")
        for key, _ in self._selector.select(seconds):
            self._read(key.data)

    def _read(self, channel: _Channel) -> None:
        content = os.read(channel.output.fileno(), 2**16)
        *lines, channel.unread = (channel.unread + (content or b"\n")).split(b"\n")
        for line in (line.decode(errors="replace").strip() for line in lines):
            try:
                self._take(*channel.joiner.take(line))
                # Output from before the agent's message, such as a login banner, cannot explain why it ends.
                if len(channel.nodes) == 1:
                    channel.chatter.clear()
            except ValueError:
                # srun labels each line with its task's number.
                if line and not line.rstrip(":").isdigit():
                    channel.chatter.append(line[:300])
        if not content:
            self._selector.unregister(channel.output)
            words = " / ".join(channel.chatter) or "it said nothing"
            self._closed |= dict.fromkeys(channel.nodes, f"{channel.program} ended: {words}")

    def _take(self, node: int, message: dict[str, Any] | None) -> None:
        self._heard_at[node] = time.monotonic()
        if message is None:
            return
        if "answer" in message:
            self._answers[node] = message["answer"]
        if "signal" in message:
            self.signals.append(message["signal"])
        if message.get("launcher_code") is not None:
            self.launcher_codes[node] = message["launcher_code"]

    def _lost(self) -> dict[int, str]:
        silent = [node for node, when in self._heard_at.items() if time.monotonic() - when > LOST_AFTER_S]
        return dict.fromkeys(silent, f"it has not answered for {LOST_AFTER_S} s.") | self._closed

    def lost(self) -> dict[str, str]:
        return {self.names[node]: fault for node, fault in self._lost().items()}

    def ask(self, do: str, **details: Any) -> tuple[dict[str, dict[str, Any]], dict[str, str]]:
        """Ask every node at once. Return the answers, and what went wrong with the nodes that gave none."""
        self._answers = {}
        for channel in self._channels:
            channel.send(json.dumps({"do": do, **details}).encode() + b"\n")
        # One connection can stand for many nodes, of which some are still starting.
        limit_s = _ANSWER_S if len(self._heard_at) == len(self.names) else self._start_s
        deadline = time.monotonic() + limit_s
        while len(self._answers.keys() | self._lost().keys()) < len(self.names) and time.monotonic() < deadline:
            self.pump(0.05)
            for channel in self._channels:
                channel.send()
        answers, faults, lost = {}, {}, self._lost()
        for node, name in enumerate(self.names):
            answer = self._answers.get(node)
            if answer is None:
                faults[name] = lost.get(node, f"it did not answer within {limit_s:g} s.")
            elif "fault" in answer:
                faults[name] = f"{answer['fault']}."
            else:
                answers[name] = answer
        return answers, faults

    def ask_all(self, do: str, **details: Any) -> list[dict[str, Any]]:
        answers, faults = self.ask(do, **details)
        if faults:
            raise NodesFailed(faults, has_lost_nodes=bool(self._lost()))
        return list(answers.values())

    def find_master(self, env: Mapping[str, str], port: int) -> tuple[str, int]:
        """Return an address and a port of node 0 that every node has just reached."""
        token = os.urandom(8).hex()
        is_alone = len(self.names) == 1
        first = self.ask_all("hello", env=dict(env), port=port, token=token, is_alone=is_alone)[0]
        if is_alone:
            return "127.0.0.1", first["port"]
        candidates = [self._master_addr] if self._master_addr else [self._first_host, *first["addresses"]]
        fewest = self.names
        for address in dict.fromkeys(candidates):
            reached = [
                reply["address"] for reply in self.ask_all("reach", address=address, port=first["port"], token=token)
            ]
            if all(reached):
                return address_for_all(reversed(reached)), first["port"]
            fewest = min(fewest, [name for name, way in zip(self.names, reached, strict=True) if not way], key=len)
        tried = f"port {first['port']} of {self.names[0]} at {', '.join(dict.fromkeys(candidates))}"
        raise NodesFailed(
            dict.fromkeys(fewest, f"it cannot reach {tried}. Check --master-addr and firewalls."), "way to master"
        )

    def close(self) -> None:
        """Close the agents' input, which tells them to end what they started. Wait until they have, or are lost."""
        for channel in self._channels:
            with contextlib.suppress(OSError):
                channel.input.close()
        deadline = time.monotonic() + LOST_AFTER_S
        while self._heard_at.keys() - self._lost().keys() and time.monotonic() < deadline:
            self.pump(0.05)
        for channel in self._channels:
            # srun needs the chance to cancel its step.
            channel.process.terminate()
        for channel in self._channels:
            with contextlib.suppress(subprocess.TimeoutExpired):
                channel.process.wait(2)
            channel.process.kill()
            channel.output.close()
        self._selector.close()
