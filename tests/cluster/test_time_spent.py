"""Where the time of a run on a real Slurm goes."""

import os
import signal
import time

import pytest

from launcher.store.run.folder import RunFolder
from tests.support.commands import TINY, slowed, wait_until

pytestmark = pytest.mark.full
RUN = RunFolder("run")


def reaches(step):
    wait_until(lambda: (RUN.last_metrics() or {"step": 0})["step"] >= step)


def state_is(state):
    wait_until(lambda: RUN.read_status()["state"] == state, 300)
    return time.time()


def test_the_parts_add_up_over_a_crash_a_requeue_and_a_stop(slurm, record_property):
    job = "--out run --backend fsdp --device cpu --partition main --time 10"
    job += " --steps 60 --save-every 10 --eval-every 10 --max-restarts 1"
    env = slowed(0.3)
    number = slurm.real("run --json", job, TINY, env=env).json["slurm_job"]
    first_submitted = time.time()
    reaches(15)
    os.kill(RUN.read_status()["ranks"][0]["pid"], signal.SIGKILL)
    wait_until(lambda: RUN.read_status()["restarts"])
    reaches(25)
    slurm.ask("scancel --batch --signal=USR1", number)
    reaches(40)
    RUN.messages.ask_to_stop()
    wall_s = state_is("interrupted") - first_submitted
    wait_until(slurm.is_empty)
    assert slurm.real("run --resume run --partition main", env=env).code == 0
    resubmitted = time.time()
    wall_s += state_is("completed") - resubmitted
    wait_until(slurm.is_empty)
    found = slurm.real("status run --json").json
    record_property("seconds", [wall_s, found["time_s"]])
    assert [one["ended_by"] for one in found["attempts"]] == ["crash", "time limit", "stop", "completed"]
    assert sum(found["time_s"].values()) == pytest.approx(wall_s, rel=0.02)
    assert min(found["time_s"].values()) > 0 and found["time_s"]["lost"] > 5 * 0.3
    steps_s = sum(record["step_time_s"] for record in RUN.read_metrics())
    assert found["time_s"]["training"] == pytest.approx(steps_s, rel=0.1)
