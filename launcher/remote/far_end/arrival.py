"""Is the first code to run on a host: it installs the caller's gptlaunch if that is missing, and hands over to it.

It is sent as one text with the modules that it imports, and must work in Python 3.6 with the standard library.
"""

import contextlib
import io
import os
import platform
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from launcher.hosts.built_once import Build, BuildError, build_once
from launcher.store.homes import data_home
from launcher.wire import GREETING, PATIENCE_S, LinkLost, Wire

_LOGIN_S = 30
_MARK = "@gptlaunch-environment"


def arrive(version: str) -> None:
    wire = Wire(0, 1, PATIENCE_S)
    _take_login_environment()
    wire.write(GREETING)
    target = data_home() / "versions" / version

    def say(text: str) -> None:
        # An installation goes on without the link, and is then there for the next try.
        with contextlib.suppress(LinkLost):
            wire.send("note", text=text)

    try:
        build_once(target, lambda build: _install(build, wire), say)
        python = str(target / "environment" / "bin" / "python")
        os.execv(python, [python, "-P", "-m", "launcher", "serve"])
    except BuildError as error:
        wire.send("refusal", text=f"gptlaunch could not be installed in {target.parent}.\n{error}")
    except OSError as error:
        advice = "Remove that if it is damaged, or set GPTLAUNCH_HOME there to a folder with room."
        wire.send("refusal", text=f"gptlaunch cannot be kept in {target}: {error.strerror}. {advice}")
    except LinkLost:
        pass


def _take_login_environment() -> None:
    """Add what a login would have set. ssh runs a command without one, and many sites then lack Slurm."""
    with contextlib.suppress(OSError, subprocess.SubprocessError), tempfile.TemporaryFile() as printed:
        # csh takes -l only as its sole argument.
        subprocess.run(
            [os.environ.get("SHELL") or "sh", "-l"],
            input=f"echo {_MARK}; exec env -0\n".encode(),
            stdout=printed,
            stderr=subprocess.DEVNULL,
            timeout=_LOGIN_S,
        )
        printed.seek(0)
        _, mark, entries = os.fsdecode(printed.read()).partition(f"{_MARK}\n")
        before = os.environ.get("PATH", "")
        if mark:
            os.environ.update(entry.partition("=")[::2] for entry in entries.split("\0") if "=" in entry[1:])
        folders = f"{os.environ.get('PATH', '')}:{before}".split(":")
        os.environ["PATH"] = ":".join(sorted(set(folders) - {""}, key=folders.index))


def _install(build: Build, wire: Wire) -> None:
    wire.send("install", machine=platform.machine())
    parcel = wire.receive()
    unpacked, environment = build.folder / "parcel", build.folder / "environment"
    zipfile.ZipFile(io.BytesIO(parcel["body"])).extractall(unpacked)
    uv = unpacked / "bin" / "uv"
    if uv.exists():
        uv.chmod(0o700)
    else:
        build.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", unpacked, "uv"], {}, Path.home())
    build.run([uv, "venv", "--quiet", "--no-project", "--python", parcel["python"], environment], {}, Path.home())
    python = environment / "bin" / "python"
    build.run([uv, "pip", "install", "--python", python, *parcel["arguments"]], {}, Path.home())
    uv.unlink()
    package = next(environment.glob("lib/python*/site-packages")) / "launcher"
    (unpacked / "launcher").rename(package)
    build.run([python, "-m", "compileall", "-q", "-j", "4", package], {}, Path.home())
