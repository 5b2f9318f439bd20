"""Takes file locks, on file systems that may have none. It must work in Python 3.6, as `built_once.py` must."""

import fcntl
from typing import IO, Any


def lock_if_possible(file: "IO[Any] | int", mode: int) -> bool:
    """Take a lock with `flock`, and return False if the file system has none.

    Only BlockingIOError means that another process holds it. Lustre, Cray's DVS and NFS each have other errors.
    """
    try:
        fcntl.flock(file, mode)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True
