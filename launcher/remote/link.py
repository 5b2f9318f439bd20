"""Opens a session with the gptlaunch on another machine, through the user's own ssh."""

import contextlib
import hashlib
import os
import signal
import stat
import subprocess
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from launcher.problems import Failure, Refusal
from launcher.remote.parcel import first_program, parcel_for
from launcher.wire import GREETING, LinkLost, Message, Wire

SHARED_FOR = "8h"
# Every kind of shell reads this alike. All that comes from a user travels on standard input.
_COMMAND = """exec python3 -IS -c 'exec(eval(open(0,"rb",0,closefd=False).readline()))'"""
# Each applies where the user's configuration leaves the option at this value.
_UNLESS_CHOSEN = {"serveraliveinterval 0": "ServerAliveInterval=10", "connecttimeout none": "ConnectTimeout=20"}


class Unreachable(Failure):
    pass


def _sharing(configuration: bytes) -> list[str]:
    """Return the options with which later commands use the same connection, and so ask for no password."""
    # A socket's path is limited to about a hundred bytes.
    base = os.environ.get("XDG_RUNTIME_DIR") or tempfile.gettempdir()
    folder = Path(base if len(base) < 30 and base.isascii() and base.replace("/", "").isalnum() else "/tmp")
    folder /= f"gptlaunch-{os.getuid()}"
    folder.mkdir(0o700, exist_ok=True)
    facts = folder.lstat()
    if facts.st_uid != os.getuid() or stat.S_IMODE(facts.st_mode) & 0o077:
        raise Refusal(f"{folder} is not yours alone, and would hold your connections. Set XDG_RUNTIME_DIR.")
    # ssh's own %C would confuse two hosts of one name that lie behind different proxies.
    name = hashlib.sha256(configuration).hexdigest()[:32]
    return ["ControlMaster=auto", f"ControlPath={folder}/{name}", f"ControlPersist={SHARED_FOR}"]


def _ssh_command(host: str) -> list[str]:
    try:
        shown = subprocess.run(["ssh", "-G", "-T", "--", host], stdin=subprocess.DEVNULL, capture_output=True).stdout
    except FileNotFoundError:
        raise Refusal(f"Reaching {host} needs ssh, which is not installed here. Install OpenSSH's client.") from None
    chosen = os.fsdecode(shown).splitlines()
    options = ["RemoteCommand=none", "ClearAllForwardings=yes", "ForwardX11=no"]
    options += [option for default, option in _UNLESS_CHOSEN.items() if default in chosen]
    if not any(line.startswith("controlpath ") for line in chosen):
        options += _sharing(shown)
    elif "controlpersist no" in chosen:
        options += ["ControlMaster=auto", f"ControlPersist={SHARED_FOR}"]
    return ["ssh", "-T", *(word for option in options for word in ("-o", option)), "--", host, _COMMAND]


class Link:
    def __init__(
        self, host: str, say: Callable[[str], None], warn: Callable[[str], None], *, with_frameworks: bool = False
    ) -> None:
        """Start to connect. `say` gets the lines that ssh and an installation print, and `warn` the host's warnings."""
        self.host, self._say, self._warn, self._with_frameworks = host, say, warn, with_frameworks
        self._last_words: deque[str] = deque(maxlen=3)
        self._has_arrived = False
        command = _ssh_command(host)
        # ssh needs the terminal for a password, and must outlast a Ctrl-C that is meant for the job.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            self._ssh = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
            self._listener = threading.Thread(target=self._pass_on, args=[self._ssh.stderr], daemon=True)
            self._listener.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        assert self._ssh.stdin and self._ssh.stdout
        self.wire = Wire(self._ssh.stdout.fileno(), self._ssh.stdin.fileno())
        with contextlib.suppress(LinkLost):
            self.wire.write(f"{first_program(with_frameworks=with_frameworks)!a}\n".encode())

    def _pass_on(self, errors: IO[bytes]) -> None:
        # A buffered read would hold a lock that Python needs as it exits.
        for line in open(errors.fileno(), "rb", buffering=0, closefd=False):  # noqa: SIM115
            if text := line.decode(errors="replace").rstrip():
                self._last_words.append(text)
                self._say(text)

    def arrive(self) -> Message:
        """Wait until gptlaunch runs over there, and return its first message."""
        self.wire.read_through(GREETING)
        self._has_arrived = True
        self._last_words.clear()
        while (message := self.receive())["kind"] == "install":
            self._say(f"Installing gptlaunch on {self.host}. That is done once for each version.")
            self.wire.send("parcel", **parcel_for(message["machine"], with_frameworks=self._with_frameworks))
        return message

    def receive(self) -> Message:
        while (message := self.wire.receive())["kind"] in ("note", "warning"):
            show = self._say if message["kind"] == "note" else self._warn
            show(f"{self.host}: {message['text']}")
        if message["kind"] == "refusal":
            raise Refusal(f"On {self.host}: {message['text']}")
        if message["kind"] == "failure":
            raise Failure(f"On {self.host}: {message['text']}")
        return message

    def describe_loss(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._ssh.wait(2)
        self._listener.join(0.2)
        said = self._last_words[-1].rstrip(".") if self._last_words else "the connection was closed"
        if self._has_arrived:
            return f"The link to {self.host} was lost: {said}."
        if self._ssh.returncode == 255:
            return f"ssh cannot reach {self.host}: {said}. Check that `ssh {self.host}` works."
        return f"Python could not be started on {self.host}: {said}. `ssh {self.host} python3 -V` has to work."

    def close(self) -> None:
        self._ssh.terminate()
        assert self._ssh.stdin and self._ssh.stdout
        self._ssh.stdin.close()
        self._ssh.stdout.close()
        self._ssh.wait()


@contextlib.contextmanager
def linked(
    host: str,
    say: Callable[[str], None],
    advice: Callable[[], str] = str,
    *,
    warn: Callable[[str], None] | None = None,
    with_frameworks: bool = False,
) -> Iterator[Link]:
    """Yield a link. If it is lost, the failure ends with the `advice` of that moment."""
    with contextlib.closing(Link(host, say, warn or say, with_frameworks=with_frameworks)) as link:
        try:
            yield link
        except LinkLost:
            raise Unreachable(f"{link.describe_loss()} {advice()}".strip()) from None
