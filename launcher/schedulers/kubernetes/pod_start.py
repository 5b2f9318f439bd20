"""Starts gptlaunch in an image that lacks it. A ConfigMap brings this file, with gptlaunch's source beside it.

It is run by path, by any Python 3. The libraries that the image lacks are installed into a folder of their own.
"""

import os
import re
import runpy
import subprocess
import sys
import tarfile

HERE = os.path.dirname(os.path.abspath(__file__))
OURS = os.path.join(os.path.dirname(HERE), "unpacked")
LENT = os.path.join(OURS, "lent")


def refuse(text: str) -> None:
    print(text, file=sys.stderr)
    sys.exit(2)


def numbers(version: str) -> "list[int]":
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def is_met(requirement: str) -> bool:
    from importlib import metadata

    try:
        version = numbers(metadata.version(re.split("[<>=]", requirement)[0]))
    except metadata.PackageNotFoundError:
        return False
    bounds = re.findall(r"(>=|<)([\d.]+)", requirement)
    return all((version >= numbers(bound)) == (sign == ">=") for sign, bound in bounds)


def install() -> None:
    with tarfile.open(os.path.join(HERE, "gptlaunch.tar.xz")) as archive:
        archive.extractall(OURS, filter="data")
    with open(os.path.join(HERE, "needed.txt")) as needed:
        lacking = [line for line in needed.read().split() if not is_met(line)]
    if lacking:
        print("Installing what gptlaunch needs and the image lacks: " + " ".join(lacking), flush=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-cache-dir", "--disable-pip-version-check"]
        # Most jobs need only some of them, so a cluster without an index may get by.
        if subprocess.call([*pip, "--retries=2", "--target", LENT, "--upgrade", *lacking]):
            print("pip has failed. Going on with what the image has.", flush=True)
    open(os.path.join(OURS, "installed"), "w").close()


def main() -> None:
    if sys.hexversion < 0x030B0400:
        refuse("The image's Python is " + sys.version.split()[0] + ", and 3.11.4 or newer is needed. See --python.")
    if not os.path.exists(os.path.join(OURS, "installed")):
        install()
    # The ranks take from there only what the image lacks altogether.
    os.environ["GPTLAUNCH_LENT"] = LENT
    sys.path[:1] = [OURS, LENT]
    try:
        runpy.run_module("launcher", run_name="__main__")
    except ImportError as error:
        refuse(str(error) + ". Add that library to the image, or let the Pods reach an index for pip.")


if __name__ == "__main__":
    main()
