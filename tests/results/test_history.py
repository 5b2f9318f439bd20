"""A run's attempts, where its time went, and `diff`."""

import json
import time
from pathlib import Path

import pytest

from launcher.store.run.attempts import Attempt, Attempts
from launcher.store.run.folder import RunFolder
from tests.support.commands import TINY, call, dry_run, real
from tests.support.projects import write
from tests.support.scripts import script

RUN = RunFolder("run")


def attempt(started_at, seconds, ended_by, steps=None, **parts):
    """It starts for 10 s, and each step takes 1 s."""
    if steps:
        first, last = steps
        parts |= {"first_step": first, "last_step": last, "starting_s": 10, "trained": [(last, last - first + 1)]}
    return Attempt(started_at, started_at + seconds, ["a"], 4, ended_by=ended_by, **parts)


def status_with(attempts, **status):
    dry_run("--out run")
    Attempts(attempts).write(RUN.path)
    RUN.update_status(**status)
    return call("status run --json").json


def test_steps_that_are_made_again_are_lost_and_so_is_an_attempt_without_any():
    attempts = [
        attempt(1000, 115, "crash", (1, 100), queued_at=940, saving_s=2),
        attempt(1115, 8, "crash"),
        attempt(2000, 90, "completed", (81, 150), validating_s=6),
    ]
    found = status_with(attempts, state="completed")
    assert found["time_s"] == {"queued": 60, "starting": 20, "training": 150, "validating": 6, "saving": 6, "lost": 31}
    assert (found["goodput"], found["gpu_hours"]) == pytest.approx((150 / 213, 4 * 213 / 3600))
    assert [(one["first_step"], one["ended_by"]) for one in found["attempts"]] == [
        (1, "crash"),
        (None, "crash"),
        (81, "completed"),
    ]
    (row,) = call("list --json").json["runs"]
    assert [row[key] for key in ("goodput", "gpu_hours", "time_s")] == [
        found[k] for k in ("goodput", "gpu_hours", "time_s")
    ]
    assert "0.24 GPU-hours, 70% goodput" in call("status run").out


def test_a_run_whose_supervisor_was_killed_keeps_only_what_it_saved():
    found = status_with([attempt(1000, 60, None, (1, 50))], state="running", saved_step=30)
    assert (found["time_s"]["training"], found["time_s"]["lost"]) == (30, 20)
    assert found["attempts"][0]["ended_by"] == "killed"


def test_what_was_never_recorded_is_not_made_up():
    silent = status_with([attempt(1000, 900, "completed")], state="completed")
    assert (silent["goodput"], silent["time_s"]["starting"], silent["gpu_hours"]) == (None, None, 1)
    Path("run/attempts.json").write_text("{torn")
    unknown = call("status run --json").json
    assert (unknown["attempts"], unknown["gpu_hours"], unknown["code"], unknown["result"]) == ([], None, None, None)


@pytest.mark.wide
def test_a_scripts_attempts_have_their_steps_their_code_and_their_errors():
    body = """
        first = 3 if "GPTLAUNCH_RESUME" in os.environ else 1
        for step in range(first, 6):
            time.sleep(0.2)
            report(step=step, loss=1 / step, **{"<b>reward": step})
            if step == 2:
                open("state", "w").write("saved")
                report(step=2, checkpoint="state")
            if (first, step) == (1, 4):
                time.sleep(0.2)
                raise ValueError("its own")
    """
    began = time.time()
    assert call("run --out run --max-restarts 1", script(body)).code == 0
    found = call("status run --json").json
    assert sum(found["time_s"].values()) <= time.time() - began and found["time_s"]["lost"] > 0.4
    steps = [(one["first_step"], one["last_step"], one["ended_by"], one["code"]) for one in found["attempts"]]
    assert steps == [(1, 4, "crash", found["code"]["sha256"]), (3, 5, "completed", found["code"]["sha256"])]
    assert "ValueError: its own" in found["attempts"][0]["error"]
    times = [record["timestamp"] for record in RUN.read_metrics()]
    assert began < times[0] and times == sorted(times)
    assert call("report run --out page.html").code == 0
    page = Path("page.html").read_text()
    assert "attempt 2, after: crash" in page and "lt;b" in page and "<b>reward" not in page


@pytest.mark.full
def test_a_resume_with_another_rate_is_marked():
    assert real("run --out run --backend fsdp --steps 2 --lr 0.01", TINY).code == 0
    assert real("run --resume run --steps 4 --lr 0.02").code == 0
    first, second = call("status run --json").json["attempts"]
    assert first["changed"] == {} and second["changed"].items() >= {"lr": [0.01, 0.02], "steps": [2, 4]}.items()
    assert (second["first_step"], second["last_step"]) == (3, 4)
    assert "changed from step 3, " in call("status run").out and "lr: 0.01 to 0.02" in call("diff run run").err


def test_diff_names_settings_code_packages_and_data():
    write({"train.py": "rate = 1\n", "gone.py": "", "rows.bin": "a", ".gitignore": "*.bin"})
    dry_run("--backend fsdp --script train.py --out one -- rows.bin")
    assert call("diff one one --json").json == {"settings": {}, "code": {}, "packages": {}, "data": {}}
    write({"train.py": "rate = 2\n", "rows.bin": "ab"})
    Path("gone.py").unlink()
    dry_run("--backend fsdp --gpus 2 --script train.py --out two -- rows.bin")
    noted = json.loads(Path("two/packages.json").read_text())
    Path("two/packages.json").write_text(json.dumps(noted | {"packages": noted["packages"] | {"extra": "1.0"}}))
    found = call("diff one two --json").json
    assert found["settings"]["gpus"] == [1, 2] and found["packages"] == {"extra": [None, "1.0"]}
    assert found["code"].keys() == {"train.py", "gone.py"} and found["code"]["gone.py"][1] is None
    assert [value.split()[0] for value in found["data"][str(Path("rows.bin").absolute())]] == ["1", "2"]
    assert "-rate = 1\n+rate = 2" in call("diff one two").out
    dry_run("--out three")
    assert call("diff one three --json").json["code"] is None


def test_prepare_notes_its_inputs():
    Path("a.jsonl").write_text('{"body": "text"}\n')
    assert call("prepare a.jsonl --field body --tokenizer bytes --out tokens").code == 0
    inputs = json.loads(Path("tokens.gptlaunch.json").read_text())["inputs"]
    assert (inputs["field"], inputs["file_count"]) == ("body", 1)
    assert inputs["files"][0].items() >= {"path": str(Path("a.jsonl").absolute()), "bytes": 17}.items()


@pytest.mark.full
@pytest.mark.parametrize("steps", ["[1, 2, 3] * 2", "range(10, 70, 10)"])
def test_a_loop_that_counts_anew_or_reports_rarely_has_trained_all_along(steps):
    body = f"for step in {steps}:\n    time.sleep(1)\n    report(step=step, train_loss=1)"
    assert call("run --out run", script(body)).code == 0
    assert 5.5 < call("status run --json").json["time_s"]["training"] < 9
