"""Runs on a file system without locks, and on one that shows new files late."""

import fcntl
import time
from pathlib import Path

import psutil
import pytest

from launcher.hosts import side_packages
from launcher.store.run.folder import RunFolder
from tests.support.commands import real, started, wait_until
from tests.support.file_systems import ERRORS_OF_FLOCK, in_every_process, without_flock
from tests.support.runs import QUICK, recorded, steps_in
from tests.support.scripts import script

RUN = RunFolder("run")
SAVES_WHEN_TOLD = """
    received = []
    signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    time.sleep(0.5)
    report(step=1, loss=1)
    while not received:
        time.sleep(0.02)
    open("saved", "w").close()
    report(step=1, checkpoint="saved")
    sys.exit(143)
"""


@pytest.fixture(params=ERRORS_OF_FLOCK)
def no_locks(request, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", fcntl.flock)
    without_flock(ERRORS_OF_FLOCK[request.param])
    return in_every_process(f"without_flock({ERRORS_OF_FLOCK[request.param]})")


@pytest.mark.full
def test_without_locks_a_run_is_running_for_as_long_as_it_lives_and_no_longer(no_locks):
    with started("run --out run --device cpu", script(SAVES_WHEN_TOLD), env=no_locks) as process:
        wait_until(lambda: recorded("run") or process.poll() is not None)
        assert real("status run --json", env=no_locks).json["state"] == "running"
        assert "Another job is writing" in real("run --out run --resume auto", env=no_locks).err
        # As when the machine loses power: nobody gets to write the status.
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for member in family:
                action(member)
    assert RUN.read_status()["state"] == "running"
    assert real("status run --json", env=no_locks).json["state"] == "interrupted"
    assert real("stop run", env=no_locks, timeout=60).code == 0


def test_without_locks_checkpoints_are_claimed_pruned_and_resumed(train):
    before = "from tests.support.file_systems import without_flock; without_flock(524)"
    train(QUICK, "-s 3 --save-every 1 --keep 1 --checkpoint-dir saved --out run", before=before)
    train("--resume run -s 4", before=before)
    assert steps_in("saved") == [4]


def test_without_locks_a_side_folder_is_installed(no_locks, monkeypatch):
    monkeypatch.setenv("GPTLAUNCH_COLOSSALAI_DIR", "side")
    monkeypatch.setattr(side_packages, "_pip_install", lambda words, *_: Path(words[1]).mkdir(exist_ok=True))
    side_packages.install(print)
    assert side_packages.is_installed()


@pytest.mark.wide
def test_requests_and_reports_are_seen_although_new_files_show_late():
    """A failed look-up is remembered for a minute, and the job is ended after its grace."""
    env = in_every_process(f"showing_new_files_late({str(RUN.path.absolute())!r})")
    with started("run --out run --device cpu -g 2 --grace 20", script(SAVES_WHEN_TOLD), env=env) as process:
        wait_until(lambda: recorded("run") or process.poll() is not None)
        time.sleep(0.5)
        assert "silent" not in real("stacks run", env=env).out
        assert real("stop run --json", env=env).json["stopped"]
        assert process.wait(30) == 143
    assert RUN.script_checkpoints().newest().step == 1
