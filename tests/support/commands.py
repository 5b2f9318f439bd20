"""Ways to call gptlaunch: in this process, and as the installed command."""

import contextlib
import io
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from launcher.cli.main import run_command
from launcher.job import learning_rate
from launcher.supervisor.remote import route

GPTLAUNCH = str(Path(sys.executable).with_name("gptlaunch"))
ROOT = Path(__file__).parents[2]
TINY = "-l 2 -h 32 -e 4 -q 16"


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def words(*parts):
    """Strings are split as a shell would. Paths, numbers and lists are taken as they are."""
    split = [
        shlex.split(part) if isinstance(part, str) else part if isinstance(part, list) else [part] for part in parts
    ]
    return [str(word) for part in split for word in part]


def call(*parts):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = run_command(words(*parts))
    return Result(code, out.getvalue(), err.getvalue())


def dry_run(*parts):
    result = call("run --dry-run --json", *parts)
    assert result.code == 0, result.err
    return result.json


def refusal(*parts, command="run --dry-run"):
    result = call(command, *parts)
    assert result.code == 2, result
    return result.err


def real(*parts, env=None, timeout=300, prefix=(), **settings):
    done = subprocess.run(
        [*prefix, GPTLAUNCH, *words(*parts)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        timeout=timeout,
        **settings,
    )
    assert "Traceback" not in done.stderr, done.stderr
    return Result(done.returncode, done.stdout, done.stderr)


@contextlib.contextmanager
def started(*parts, env=None, prefix=()):
    process = subprocess.Popen(
        [*prefix, GPTLAUNCH, *words(*parts)],
        # Under nohup, the tests would hand on an ignored SIGHUP.
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | (env or {}),
    )
    try:
        yield process
    finally:
        process.kill()
        process.communicate()


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def in_every_python(code, *, adds=False):
    """An environment in which each interpreter runs `code` as it starts, on other hosts too."""
    Path("site").mkdir(exist_ok=True)
    with Path("site/sitecustomize.py").open("a" if adds else "w") as file:
        file.write(code)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(Path("site").absolute()), os.environ.get("PYTHONPATH")]))}


def slowed(seconds):
    """Every optimizer step takes this much longer."""
    # Python would only print that the patch has failed, and go on.
    assert hasattr(learning_rate, "learning_rate")
    return in_every_python(
        "import os, time\n"
        "if 'RANK' in os.environ:\n"
        "    import launcher.job.learning_rate as schedule\n"
        "    rate = schedule.learning_rate\n"
        f"    schedule.learning_rate = lambda job, step: time.sleep({seconds} * (step > 1)) or rate(job, step)\n"
    )


def impatient(*, adds=False):
    """A silent node is given up after a third of the usual time."""
    timers = f"route.BEAT_S = {route.BEAT_S / 3}\nroute.SILENCE_S = {route.SILENCE_S / 3}\n"
    return in_every_python(f"from launcher.supervisor.remote import route\n{timers}", adds=adds)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
