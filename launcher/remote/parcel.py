"""Packs this very gptlaunch for a host that has none."""

import hashlib
import io
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import launcher
from launcher.job.sources import presets_folder
from launcher.templating import built_in_folder

_PACKAGE = Path(launcher.__file__).parent
_FIRST_MODULES = ("store/locks.py", "hosts/built_once.py", "remote/wire.py", "remote/far_end/arrival.py")
# Only the ranks and `report` import these, and they weigh gigabytes.
_FRAMEWORKS = ("torch", "deepspeed", "tensorboard", "plotly")
# `eval` and `export` need these, and nobody could add them to an environment that we keep.
_FOR_MODELS = ("transformers>=4.56", "peft")


def _files() -> Iterator[tuple[str, str]]:
    """Yield each file's name in an installed package, and its path here."""
    folders = {"launcher": _PACKAGE, "launcher/templates": built_in_folder(), "launcher/presets": presets_folder()}
    for name, top in folders.items():
        for folder, inner, files in os.walk(top):
            inner[:] = sorted(set(inner) - {"__pycache__", "templates", "presets"})
            for file in sorted(files):
                if file.endswith((".py", ".j2", ".toml", ".cpp")) and file[0] != ".":
                    yield f"{name}{folder.removeprefix(str(top))}/{file}", f"{folder}/{file}"


def first_program(*, with_frameworks: bool) -> str:
    """Return the Python program that a session begins with."""
    digest = hashlib.sha256()
    for name, path in _files():
        with open(path, "rb", buffering=0) as file:
            digest.update(name.encode() + file.readall())
    version = f"{launcher.__version__}-{digest.hexdigest()[:12]}{'-frameworks' if with_frameworks else ''}"
    modules = "\n".join((_PACKAGE / name).read_text("utf-8") for name in _FIRST_MODULES)
    return re.sub(r"(?m)^from launcher\..*", "", modules) + f"\narrive({version!r})"


def parcel_for(machine: str, *, with_frameworks: bool) -> dict[str, Any]:
    """Return the message from which a host installs gptlaunch. It brings uv if the host can run ours."""
    import zipfile
    from importlib.metadata import requires

    from uv import find_uv_bin

    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for name, path in _files():
            archive.write(path, name)
        if (platform.system(), platform.machine()) == ("Linux", machine):
            archive.write(find_uv_bin(), "bin/uv")
    needed = [line for line in requires("gptlaunch") or () if "extra ==" not in line]
    # On an old system, uv then goes back to the versions that have a wheel for it.
    arguments = ["--only-binary", "torch,pyarrow,numpy,tokenizers,orjson", "--compile-bytecode", *needed, *_FOR_MODELS]
    if not with_frameworks:
        arguments = ["--only-binary", ":all:", *(line for line in needed if not line.startswith(_FRAMEWORKS))]
    return {"body": packed.getvalue(), "python": ">=3.11", "arguments": arguments}
