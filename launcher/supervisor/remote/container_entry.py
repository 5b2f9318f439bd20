"""Starts the agent inside an image that need not hold gptlaunch. It is run by path, by any Python 3."""

import importlib.util
import os
import sys


def main() -> None:
    if sys.hexversion < 0x030B0000:
        sys.exit("The image's Python is " + sys.version.split()[0] + ", and 3.11 or newer is needed")
    package = os.path.abspath(os.path.join(__file__, "..", "..", ".."))
    # Drop this file's folder. The two libraries that the host lends go last, so that the image's own win.
    sys.path[:] = [*sys.path[1:], "/.gptlaunch/lent"]
    # A mounted home folder's packages were built for the host.
    os.environ.update(GPTLAUNCH_IN_IMAGE="1", PYTHONNOUSERSITE="1")
    spec = importlib.util.spec_from_file_location("launcher", os.path.join(package, "__init__.py"))
    assert spec and spec.loader
    sys.modules["launcher"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["launcher"])
    importlib.import_module("launcher.supervisor.remote.agent").main()


if __name__ == "__main__":
    main()
