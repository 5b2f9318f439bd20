"""Runs a job's CUDA branches on the pretend GPU with real values, and real ranks that talk over gloo.

`over_gloo.py` sets a rank up for that, and `waits.py` notes where the host would wait.
docs/measurements.md says what all this can show.
"""

import shutil


def obstacle():
    """Why it cannot run here, if it cannot."""
    return None if shutil.which("g++") else "the pretend GPU needs g++"
