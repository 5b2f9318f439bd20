"""File systems that this machine lacks, played inside every Python process of a job."""

import builtins
import errno
import fcntl
import io
import os
import time

# Cray's DVS answers with the kernel's own ENOTSUPP, for which Python has no name.
ERRORS_OF_FLOCK = {"dvs": 524, "lustre": errno.ENOSYS}
_REMEMBERED_S = 60


def in_every_process(call):
    """Return an environment in which each interpreter makes this call of the module's as it starts."""
    from tests.support.commands import in_every_python

    return in_every_python(f"import runpy\nexec({call!r}, runpy.run_path({__file__!r}))\n", adds=True)


def without_flock(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    fcntl.flock = fail


def showing_new_files_late(root):
    """Each process is an NFS client: it remembers a failed look-up until it opens that folder, or changes it."""
    missing = {}

    def looking_up(real, changes_folder=lambda *_, **__: False):
        def look_up(path=".", *given, **named):
            if isinstance(path, int) or named.get("dir_fd") is not None:
                return real(path, *given, **named)
            whole = os.path.abspath(os.fsdecode(path))
            if not whole.startswith(root):
                return real(path, *given, **named)
            folder, name = os.path.split(whole)
            if changes_folder(*given, **named):
                missing.pop(folder, None)
            elif time.monotonic() < missing.get(folder, {}).get(name, 0):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            try:
                result = real(path, *given, **named)
            except FileNotFoundError:
                missing.setdefault(folder, {})[name] = time.monotonic() + _REMEMBERED_S
                raise
            if real.__name__ in ("open", "listdir", "scandir"):
                missing.pop(whole, None)
            return result

        return look_up

    def renaming(real):
        def rename(source, target, **named):
            missing.pop(os.path.dirname(os.path.abspath(target)), None)
            real(source, target, **named)

        return rename

    builtins.open = io.open = looking_up(io.open, lambda mode="r", *_, **__: mode.strip("bt") not in ("r", "r+"))
    os.open = looking_up(os.open, lambda flags, *_, **__: flags & os.O_CREAT)
    os.mkdir = looking_up(os.mkdir, lambda *_, **__: True)
    os.stat, os.listdir, os.scandir = map(looking_up, (os.stat, os.listdir, os.scandir))
    os.rename, os.replace = renaming(os.rename), renaming(os.replace)
