"""Lists this very gptlaunch, for a machine that has none."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import launcher
from launcher.job.sources import presets_folder
from launcher.templating import built_in_folder

PACKAGE = Path(launcher.__file__).parent
# A copy that was sent has no metadata, and lists the packages that it needs in this file.
NEEDED = "launcher/needed.txt"
# Only the ranks and `report` import these, and they weigh gigabytes.
FRAMEWORKS = ("torch", "deepspeed", "tensorboard", "plotly")


def own_files() -> Iterator[tuple[str, str]]:
    """Yield each file's name in an installed package, and its path here."""
    folders = {"launcher": PACKAGE, "launcher/templates": built_in_folder(), "launcher/presets": presets_folder()}
    for name, top in folders.items():
        for folder, inner, files in os.walk(top):
            inner[:] = sorted(set(inner) - {"__pycache__", "templates", "presets"})
            for file in sorted(files):
                if file.endswith((".py", ".j2", ".toml", ".cpp")) and file[0] != ".":
                    yield f"{name}{folder.removeprefix(str(top))}/{file}", f"{folder}/{file}"


def own_digest() -> str:
    digest = hashlib.sha256()
    for name, path in own_files():
        with open(path, "rb", buffering=0) as file:
            digest.update(name.encode() + file.readall())
    return digest.hexdigest()[:12]


def needed_packages() -> list[str]:
    from importlib.metadata import requires

    if (PACKAGE.parent / NEEDED).exists():
        return (PACKAGE.parent / NEEDED).read_text().splitlines()
    return [line for line in requires("gptlaunch") or () if "extra ==" not in line]
