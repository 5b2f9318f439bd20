"""`list`, `status` and `logs`."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from datetime import datetime
from pathlib import Path

import pytest

from launcher.store.run.folder import RunFolder
from launcher.store.run.mirror import Mirror, as_news
from tests.support.commands import GPTLAUNCH, ROOT, TINY, call, dry_run, refusal
from tests.support.runs import QUICK


def staged(name, steps_made=0, options="", **status):
    dry_run(TINY, "-s 1000 --out", [name], options)
    folder = RunFolder(name)
    records = [{"step": step, "loss": 9 / step, "step_time_s": 2.0} for step in range(1, steps_made + 1)]
    folder.metrics.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    if status:
        folder.update_status(**status)
    return folder


def listed(*options):
    return {os.path.relpath(row["out"]): row for row in call("list --json", *options).json["runs"]}


def test_list_finds_every_run_once_and_nothing_else():
    staged("runs/10", 3, state="failed", error="Rank 0 failed: no luck\nLog: there")
    staged("runs/9", 4, state="running")
    staged("runs/9/branch")
    staged("elsewhere/deep/down/live", 100, state="running")
    staged(".hidden/run")
    staged("runs/damaged").job_file.write_text("{")
    shutil.copytree(ROOT / "tests/released/0.2.0/comparison", "runs/old")
    Path("runs/latest").symlink_to("9")
    Path("runs/loop").symlink_to("..")
    Path("other").mkdir()
    Path("other/job.json").write_text("{}")
    Path("other/comparison.json").write_text("[]")
    with RunFolder("elsewhere/deep/down/live").lock():
        rows, table = listed(), call("list").out
    assert {name: row["state"] for name, row in rows.items() if not row["comparison"]} == {
        "elsewhere/deep/down/live": "running",
        "runs/9": "interrupted",
        "runs/9/branch": "not started",
        "runs/10": "failed",
        "runs/damaged": "unreadable",
    }
    assert list(rows).index("runs/9") < list(rows).index("runs/10")
    assert rows["runs/old/zero-3"]["comparison"] == os.path.abspath("runs/old")
    assert (rows["runs/10"]["step"], rows["runs/10"]["steps"], rows["runs/10"]["loss"]) == (3, 1000, 3)
    for part in ("about 30 min 0 s left", "Rank 0 failed: no luck\n", "a comparison of", "\n  zero-3"):
        assert part in table
    assert list(listed("runs/10")) == ["runs/10"]
    assert "There is no run" in call("list other").out
    assert "not a folder" in refusal("nowhere", command="list")


def test_list_asks_slurm_once_for_all_its_jobs(monkeypatch):
    for number, state in enumerate(("queued", "running", "running", "completed"), 11):
        folder = staged(f"run{number}", state=state)
        folder.submission_note("slurm").write_text(str(number))
    Path("bin").mkdir()
    Path("bin/squeue").write_text('#!/bin/sh\necho "$3" >> asked\necho "PENDING (Priority)||11\nRUNNING (None)||12"\n')
    Path("bin/squeue").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()))
    assert [row["state"] for row in listed().values()] == ["queued", "running", "interrupted", "completed"]
    assert Path("asked").read_text() == "--jobs=11,12,13\n"
    Path("bin/squeue").unlink()
    assert call("list").err.count("cannot be asked") == 1


def test_a_run_on_a_volume_that_is_out_of_sight_is_listed_with_what_it_has_told():
    dry_run(TINY, "--image train:1 --volume shared:/mnt/unseen --out /mnt/unseen/run")
    mirror = Mirror("/mnt/unseen/run")
    mirror.take_in(as_news(last={"step": 3, "loss": 2.5}, validated={"step": 2, "val_loss": 2.75}))
    mirror.take_in(as_news(last={"step": 4, "loss": 2.25}, started_at="2026-01-02T03:04:05+00:00"))
    mirror.take_in(as_news(state="completed"))
    (row,) = call("list --json /mnt/unseen").json["runs"]
    assert (row["out"], row["step"], row["val_loss"]) == ("/mnt/unseen/run", 4, 2.75)
    assert row["started_at"] == "2026-01-02T03:04:05+00:00"
    assert call("status --json /mnt/unseen/run").json["ended_at"] is None


def test_status_has_the_time_left_the_restarts_and_a_validation_from_long_ago():
    folder = staged("run", 0, "-s 10000 --max-restarts 3")
    with folder.metrics.open("w") as file:
        file.write('{"step": 1, "loss": 5, "val_loss": 4.5, "start_val_loss": 6, "step_time_s": 500}\n')
        file.writelines(f'{{"step": {step}, "loss": 4, "step_time_s": 3}}\n' for step in range(2, 4001))
    with folder.lock():
        folder.note_launch()
        folder.update_status(restarts=2)
        shown, text = call("status run --json").json, call("status run").out
    assert [shown[key] for key in ("val_loss", "val_step", "seconds_left", "restarts")] == [4.5, 1, 18000, 2]
    for part in ("loss 4.5000 at step 1", "about 5 h 0 min, until", "2 restarts", "running for"):
        assert part in text
    # Its process is gone now.
    assert call("status run --json").json["seconds_left"] is None


def test_a_stop_is_no_error_and_logs_read_as_the_run_did(train):
    stop_at_step_3 = (
        "import os, signal\n"
        "from launcher.worker import trainer\n"
        "make_step = trainer.Trainer._make_step\n"
        "def stopping(self, step, batches):\n"
        "    print('chatter', flush=True)\n"
        "    if step == 3: os.kill(os.getpid(), signal.SIGTERM)\n"
        "    make_step(self, step, batches)\n"
        "trainer.Trainer._make_step = stopping"
    )
    began = time.time()
    first = train.command(QUICK, "-s 5 --eval-every 2 --out run", before=stop_at_step_3)
    assert first.code == 128 + signal.SIGTERM
    assert "Stopped by SIGTERM." in first.err
    stopped = call("status run --json").json
    assert (stopped["state"], stopped["stopped"], stopped["resumed_at"]) == ("interrupted", True, None)
    started, ended = (datetime.fromisoformat(stopped[key]).timestamp() for key in ("started_at", "ended_at"))
    assert began - 1 <= started <= ended <= time.time()
    for text in (first.err, call("status run").out, call("logs run").out):
        assert not re.search("(?m)^error", text)
    assert "gptlaunch run --resume run" in call("status run").out
    call("report run")
    assert '<pre class="error">' not in Path("report.html").read_text()

    second = train.command("--resume run")
    resumed = call("status run --json").json
    assert resumed["started_at"] == stopped["started_at"]
    assert stopped["ended_at"] <= resumed["resumed_at"] <= resumed["ended_at"]
    progress = [line for line in (first.out + second.out).splitlines() if line.startswith(("step", "saved", "cont"))]
    log = call("logs run").out.splitlines()
    assert sorted(log[3:-1]) == sorted(progress)
    assert (log[0], log[-1]) == (first.out.splitlines()[0], "Done.")
    assert call("logs run -n 2").out.splitlines() == log[-3:-1]
    assert call("logs run --raw").out == call("logs run --rank 0").out == RunFolder("run").rank_log(0).read_text()

    RunFolder("run").update_status(state="failed", error="Rank 0 failed.")
    assert "chatter" in call("logs run").out
    assert call("logs run").out.endswith("error: Rank 0 failed.\n")


def test_a_stop_that_lost_work_is_still_an_error():
    staged("run", state="interrupted", error="Stopped by SIGTERM. The ranks had not finished within --grace 5s.")
    assert "error   Stopped" in call("status run").out
    assert not call("status run --json").json["stopped"]


def test_a_released_run_shows_its_stop_and_no_times_that_it_did_not_note():
    shutil.copytree(ROOT / "tests/released/0.2.0/stopped", "run")
    shown = call("status run --json").json
    assert (shown["error"], shown["stopped"], shown["started_at"]) == ("Stopped by SIGTERM.", True, None)
    RunFolder("run").note_launch()
    assert "started_at" not in RunFolder("run").read_status()


@pytest.mark.parametrize("lines", [1, 100_000], ids=["quiet", "talkative"])
def test_following_a_log_ends_with_its_reader(lines):
    folder = staged("run", state="running")
    folder.rank_log(0).write_text("a line\n" * lines)
    with folder.lock():
        done = subprocess.run(f"{GPTLAUNCH} logs run --raw -f | head -1", shell=True, capture_output=True, timeout=120)
    assert (done.stdout, done.stderr) == (b"a line\n", b"")


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        *(("job.json", {key: value}) for key, value in (("inputs", None), ("checkpoint_dir", 3), ("steps", "1k"))),
        *(("job.json", {key: value}) for key, value in (("backend", "other"), ("log_every", 0), ("out", 3))),
        *(("status.json", {key: value}) for key, value in (("state", None), ("started_at", "noon"), ("error", 3))),
        ("status.json", {"started_at": "2026-01-01T00:00:00"}),
        ("metrics.jsonl", {"loss": float("nan"), "val_loss": float("inf")}),
    ],
)
def test_a_damaged_run_is_shown_or_refused_and_hides_no_other(file, damage):
    staged("whole", 1, state="completed")
    folder = staged("damaged", 1, state="failed", started_at="2026-01-01T00:00:00+00:00")
    folder.update_status(ended_at="2026-01-01T01:00:00+00:00")
    folder.rank_log(0).write_text('{"kind": "note", "text": 3}\n{"step": 1, "loss": 2.0, "lr": 1.0}\n')
    path = folder.path / file
    path.write_text(json.dumps(json.loads(path.read_text()) | damage) + "\n")
    assert listed()["whole"]["state"] == "completed"
    assert "damaged" in call("list").out
    for command in ("status", "status --json", "logs"):
        result = call(command, "damaged")
        assert result.code == 0 or (result.code == 2 and "job.json" in result.err)


def test_list_tells_a_diverged_run_and_a_comparison_that_it_cannot_read():
    staged("sweep/a", state="failed").metrics.write_text('{"step": 1, "loss": null}\n')
    Path("sweep/comparison.json").write_text('{"format": 99}')
    result = call("list")
    assert " nan " in result.out
    assert "has format 99" in result.err


def test_a_follower_gets_the_traceback_of_a_run_that_fails_meanwhile(monkeypatch):
    folder = staged("run", state="running")
    folder.rank_log(0).write_text("chatter\n")

    def fail(_):
        with folder.rank_log(0).open("a") as log:
            log.write("Traceback: no luck\n")
        folder.update_status(state="failed", error="Rank 0 failed.")

    with folder.lock():
        stuck = call("logs -n 20 run")
        assert (stuck.out, "--raw shows it" in stuck.err) == ("", True)
        monkeypatch.setattr("launcher.cli.terminal.follow.time.sleep", fail)
        assert call("logs -f run").out.endswith("Traceback: no luck\nerror: Rank 0 failed.\n")


@pytest.mark.parametrize("follow", ["", "-f"])
def test_a_scripts_progress_bar_is_shown_as_it_was_last_drawn(follow):
    Path("train.py").touch()
    dry_run("--script train.py --out run")
    RunFolder("run").rank_log(0).write_bytes(b"\r 1/3\r 2/3\r    \rloss 2\r\n\r 2/3\r 3/3\n")
    assert call("logs -n 9 run", follow).out.startswith("loss 2\n 3/3\n")
    assert "1/3" in call("logs --raw run").out
