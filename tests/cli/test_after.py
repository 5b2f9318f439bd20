"""`--after` where gptlaunch itself waits, and the commands that become jobs."""

import contextlib
import json
import os
from pathlib import Path

import pytest

from launcher.store.run.folder import RunFolder
from launcher.store.run.writers import note_writer
from tests.support.commands import TINY, call, dry_run, real, refusal, started, wait_until
from tests.support.scripts import script

HELD = """
    while not os.path.exists("go"):
        time.sleep(0.05)
    sys.exit(open("go").read() == "crash")
"""


def state(run):
    return call("status --json", run).json.get("state")


@contextlib.contextmanager
def waiting(run, *command):
    with started(*command) as process:
        wait_until(lambda: state(run) in ("queued", "running") or process.poll())
        yield process


def test_what_can_never_complete_is_refused():
    assert "is no run" in refusal("--after nowhere")
    dry_run(TINY, "--out first")
    assert "was not started" in refusal(TINY, "--after first", command="run")
    RunFolder("first").update_status(state="failed", error="it broke")
    assert "has failed" in refusal(TINY, "--after first", command="run")


def test_only_what_an_earlier_run_writes_is_left_unchecked():
    dry_run("-l 3 -h 48 -e 4 -q 16 --out first")
    planned = dry_run("--after first --init-from first --data first/more --epochs 2 --out second")
    assert (planned["job"]["layers"], planned["job"]["hidden"]) == (3, 48) and not Path("second").exists()
    assert "typo" in refusal("--after first --data typo")
    assert "needs its checkpoint now" in refusal("--after first --resume first --out second")
    dry_run(script("pass"), "--out scripted")
    assert dry_run("--after scripted --data typo")


def test_a_run_that_never_began_still_waits_and_files_that_are_there_are_not_waited_for():
    dry_run(TINY, "--out first")
    dry_run(TINY, "--out second")
    saved = json.loads(Path("second/job.json").read_text())
    Path("second/job.json").write_text(json.dumps(saved | {"after": [str(Path("first").absolute())]}))
    assert "was not started" in refusal("--resume auto --out second", command="run")
    Path("text.txt").write_text("The quick brown fox. " * 100)
    note_writer("tokens", str(Path("first").absolute()))
    os.utime(".tokens.run", (1, 1))
    assert call("prepare text.txt --tokenizer bytes --out tokens").code == 0
    assert dry_run(TINY, "--data tokens --after tokens")["job"]["vocab"] == 256


def test_a_command_is_checked_before_it_becomes_a_job():
    assert "needs gptlaunch" in call("prepare text.txt --out t --tokenizer bytes --python /bin/false").err
    Path("model").mkdir()
    Path("model/a").touch()
    assert "does not exist" in refusal("missing.txt --out tokens --launcher local", command="prepare")
    assert "no standard input" in refusal("- --out tokens --partition cpu", command="prepare")
    assert "nothing is ever overwritten" in refusal("run --out model --partition cpu", command="export")
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "ending",
    [
        pytest.param("crash", marks=pytest.mark.wide),
        *(pytest.param(word, marks=pytest.mark.full) for word in ("success", "stop")),
    ],
)
def test_a_job_waits_with_its_code_and_says_why_it_never_began(ending):
    later = script("print('as it was given')", "later.py")
    with (
        waiting("first", "run --out first", script(HELD)),
        waiting("second", "run --out second --after first", later) as second,
    ):
        script("print('edited')", "later.py")
        if ending == "stop":
            assert call("stop second --json").json["stopped"]
        Path("go").write_text(ending)
        assert second.wait(60) == {"success": 0, "crash": 1, "stop": 143}[ending]
    if ending == "success":
        assert "as it was given" in call("logs second").out
    else:
        assert not RunFolder("second").rank_log(0).exists()
        assert ("first failed: " in call("status second --json").json["error"]) == (ending == "crash")


@pytest.mark.full
def test_a_chain_reads_the_data_that_replaces_older_data_and_the_weights_that_an_export_writes():
    for name, count in (("old", 100), ("new", 500)):
        Path(f"{name}.txt").write_text("The quick brown fox jumps over the lazy dog. " * count)
    assert call("prepare old.txt --tokenizer bytes --out tokens").code == 0
    with (
        waiting("first", "run --out first", script(HELD)),
        waiting("tokens", "prepare new.txt --tokenizer bytes --out tokens --overwrite --after first"),
        waiting("run", f"run {TINY} --backend fsdp --data tokens --epochs 0.05 --after tokens --out run"),
        waiting("model", "export run --out model --after run"),
        waiting("more", "run --init-from model --backend fsdp --data tokens -s 1 --after model --out more") as last,
    ):
        assert call("status run --json").json["steps"] is None
        Path("go").touch()
        assert last.wait(200) == 0, last.stderr.read()
    assert call("status run --json").json["steps"] == 17
    assert RunFolder("more").read_job().job.model_spec.shape == RunFolder("run").read_job().job.model_spec.shape


@pytest.mark.full
def test_a_queued_commands_error_is_its_runs():
    Path("empty.txt").touch()
    result = real("prepare empty.txt --tokenizer bytes --out tokens --launcher local --json")
    assert (result.code, result.json["state"]) == (1, "failed") and "no text" in result.json["error"].lower()
