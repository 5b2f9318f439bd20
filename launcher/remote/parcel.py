"""Packs this very gptlaunch for a host that has none."""

import io
import platform
import re
from typing import Any

import launcher
from launcher.store.code.own_files import FRAMEWORKS, NEEDED, PACKAGE, needed_packages, own_digest, own_files

_FIRST_MODULES = ("store/locks.py", "store/homes.py", "hosts/built_once.py", "wire.py", "remote/far_end/arrival.py")
# `eval` and `export` need these, and nobody could add them to an environment that we keep.
_FOR_MODELS = ("transformers>=4.56", "peft")


def first_program(*, with_frameworks: bool) -> str:
    """Return the Python program that a session begins with."""
    version = f"{launcher.__version__}-{own_digest()}{'-frameworks' if with_frameworks else ''}"
    modules = "\n".join((PACKAGE / name).read_text("utf-8") for name in _FIRST_MODULES)
    return re.sub(r"(?m)^from launcher\..*", "", modules) + f"\narrive({version!r})"


def parcel_for(machine: str, *, with_frameworks: bool) -> dict[str, Any]:
    """Return the message from which a host installs gptlaunch. It brings uv if the host can run ours."""
    import zipfile

    from uv import find_uv_bin

    packed, needed = io.BytesIO(), needed_packages()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for name, path in own_files():
            archive.write(path, name)
        archive.writestr(NEEDED, "\n".join(needed))
        if (platform.system(), platform.machine()) == ("Linux", machine):
            archive.write(find_uv_bin(), "bin/uv")
    # On an old system, uv then goes back to the versions that have a wheel for it.
    arguments = ["--only-binary", "torch,pyarrow,numpy,tokenizers,orjson", "--compile-bytecode", *needed, *_FOR_MODELS]
    if not with_frameworks:
        arguments = ["--only-binary", ":all:", *(line for line in needed if not line.startswith(FRAMEWORKS))]
    return {"body": packed.getvalue(), "python": ">=3.11", "arguments": arguments}
