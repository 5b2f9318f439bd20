"""Disks that fill up, file servers that stumble, and files that change under a run."""

import errno
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from launcher.cli.terminal.progress import Lines
from launcher.store.checkpoints.reader import Checkpoint
from launcher.store.run.folder import RunFolder
from launcher.supervisor.failures import Breakdown, blaming_full_disk
from tests.support.cluster import mounted
from tests.support.commands import call, refusal, started, wait_until
from tests.support.faults import fault
from tests.support.runs import QUICK, contents, curve, recorded, steps_in

JOB = f"{QUICK} -g 2 --save-every 2 --decay-steps 6"
NO_PAUSES = "from launcher.worker.checkpointing import restore\nreplace(restore, '_PAUSES_S', (0, 0, 0))\n"


@pytest.fixture(scope="module")
def saved_once(train):
    return train(JOB, "-s 4")


@pytest.fixture
def saved(saved_once):
    return RunFolder(shutil.copytree(saved_once.path, Path("run").absolute()))


@pytest.mark.parametrize("file", ["manifest.json", "rank-1-0.safetensors"])
def test_a_passing_error_in_reading_a_checkpoint_is_waited_out(train, saved, file):
    # The manifest's first readers only list the run's checkpoints.
    stumble = f"ahead_of(restore, '_open_together', lambda *_: failing_to_open('step-4/{file}', 2))"
    result = train.command("--resume run -s 6", before=fault(NO_PAUSES + stumble))
    assert result.code == 0, result.err
    assert "STUMBLED" in saved.rank_log(0).read_text() + saved.rank_log(1).read_text()
    assert sorted(os.listdir("run/checkpoints")) == ["step-2", "step-4", "step-6"]


@pytest.mark.wide
@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE, errno.EACCES], ids=errno.errorcode.get)
def test_a_checkpoint_that_cannot_be_read_is_not_called_damaged(train, saved, number):
    before = contents("run/checkpoints")
    checked_by_rank_1 = list(Checkpoint(saved.path / "checkpoints/step-4").files)[1]
    broken = f"if is_rank(1): failing_to_open('step-4/{checked_by_rank_1}', 99, {number})"
    result = train.command("--resume run -s 6", before=fault(NO_PAUSES + broken))
    assert result.code == 1
    assert "Rank 1 cannot read the checkpoint" in result.err
    assert contents("run/checkpoints") == before


def test_damage_that_only_one_node_sees_is_not_believed(train, saved):
    before = contents("run/checkpoints")
    stale_view = """
from launcher.store.checkpoints.reader import Checkpoint, CheckpointDamage

def miss(checkpoint, name):
    raise CheckpointDamage(f"{name} is missing")

if is_rank(1):
    replace(Checkpoint, "check_size", miss)
"""
    result = train.command("--resume run -s 6", before=fault(stale_view))
    assert result.code == 1
    assert "only as seen from there" in result.err
    assert contents("run/checkpoints") == before


def test_each_file_of_a_checkpoint_is_checked_by_one_rank(train, saved):
    note = "from launcher.store.checkpoints.reader import Checkpoint\n"
    note += "ahead_of(Checkpoint, 'check_size', lambda _, name: print('CHECKED', name))"
    train("--resume run -s 5", before=fault(note))
    logs = [saved.rank_log(rank).read_text().splitlines() for rank in range(2)]
    checked = [[line.split()[1] for line in log if line.startswith("CHECKED")] for log in logs]
    assert all(checked)
    assert sorted(checked[0] + checked[1]) == sorted(set(os.listdir("run/checkpoints/step-4")) - {"manifest.json"})


DAMAGE = {
    "a line of NULs": bytes(300) + b"\n",
    "NULs without an end": bytes(300),
    "not a record": b"[1]\n",
    "half a record": b'{"step": 2}\n',
    "not text": b"\xff{\n",
}


@pytest.mark.wide
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_line_of_metrics_ends_nothing_and_is_gone_after_a_resume(train, damage):
    append = f"""
from launcher.worker.engines.base import Engine

def spoil(_, step):
    if step == 3:
        with own_run().metrics.open("ab") as file:
            file.write({damage!r})

ahead_of(Engine, "set_learning_rate", spoil)
"""
    result = train.command(QUICK, "-s 4 --log-every 1 --out run", before=fault(append))
    assert result.code == 0, result.err
    assert steps_in("run/checkpoints") == [4]
    assert "step    4 of 4" in call("status run").out
    assert train.command("--resume run -s 5").code == 0
    assert [record["step"] for record in recorded("run")] == [1, 2, 3, 4, 5]


def test_a_display_that_fails_ends_nothing(train, monkeypatch):
    monkeypatch.setattr(Lines, "on_step", lambda *_: 1 / 0)
    result = train.command(QUICK, "-s 4 --log-every 1 --out run")
    assert result.code == 0, result.err
    assert result.err.count("cannot be shown") == 1
    assert steps_in("run/checkpoints") == [4]


def test_metrics_that_cannot_be_written_travel_with_the_checkpoint(train, saved_once):
    broken = "from launcher.store.run import metrics\nreplace(metrics, 'append', lambda *_, **__: os.stat('/absent'))"
    result = train.command(JOB, "-s 4 --out run", before=fault(broken))
    assert result.code == 0, result.err
    assert "The steps are kept" in result.err
    assert "could not be written past step 0" in result.err
    assert recorded("run") == []
    assert train.command("--resume run").code == 0
    assert curve("run") == curve(saved_once.path)


@pytest.mark.wide
@pytest.mark.parametrize("then", ["pass", "os._exit(1)"], ids=["while saving", "with no word from the rank"])
def test_a_full_disk_is_named_and_spends_no_restart(train, then):
    with mounted("disk", "4m") as disk:
        fill = f"""
from launcher.worker.engines.base import Engine

def fill(_, step):
    if step == 3:
        fill_disk({str(disk)!r})
        {then}

finish_each_save()
ahead_of(Engine, "set_learning_rate", fill)
"""
        result = train.command(QUICK, "-s 4 --save-every 2 --max-restarts 2 --out disk/run", before=fault(fill))
        assert result.code == 1
        assert "No space left" in result.err
        assert "Restart" not in result.err
        assert ("Cannot save step 4" in result.err) == (then == "pass")
        assert "No space left" in call("status disk/run --json").json["error"]
        (disk / "filler").unlink()
        assert train.command("--resume disk/run").code == 0
        assert steps_in("disk/run/checkpoints") == [2, 4]
        assert [record["step"] for record in recorded("disk/run")] == [1, 2, 3, 4]


def test_a_failure_is_blamed_on_a_disk_that_has_only_a_little_room_left():
    crash = Breakdown("Rank 0 exited with code 1.")
    assert blaming_full_disk(crash, [Path()]) == crash

    def write_little(data):
        if len(data) > 2**16:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with mock.patch.object(tempfile, "TemporaryFile") as opened:
        opened.return_value.__enter__.return_value.write = write_little
        blamed = blaming_full_disk(crash, [Path()])
    assert "No space left" in blamed.error
    assert not blamed.may_pass


def prepare(text, *options):
    Path("text.txt").write_text(text * 400)
    assert call("prepare text.txt --tokenizer bytes --out corpus", *options).code == 0


def test_a_restart_does_not_train_on_data_that_was_replaced(train):
    prepare("the other text. ")
    os.mkdir("other")
    for path in Path().glob("corpus.*"):
        path.rename(f"other/{path}")
    prepare("the first text. ")
    swap_and_crash = f"""
from launcher.worker.engines.base import Engine

def swap(_, step):
    if step == 3:
        os.replace({os.path.abspath("other/corpus.bin")!r}, {os.path.abspath("corpus.bin")!r})
        kill()

finish_each_save()
ahead_of(Engine, "set_learning_rate", swap)
"""
    options = "--data corpus -s 4 --save-every 2 --max-restarts 3 --out run"
    result = train.command(QUICK, options, before=fault(swap_and_crash))
    assert result.code == 1
    assert "corpus.bin has changed since the job was launched" in result.err
    assert RunFolder("run").read_status()["restarts"] == 1
    assert steps_in("run/checkpoints") == [2]
    assert "has changed" in refusal("--resume auto --out run --data corpus")
    asked_for = train.command("--resume run --data corpus")
    assert asked_for.code == 0
    assert "the content of" in asked_for.err


def test_a_job_that_waited_in_the_queue_refuses_data_that_changed_meanwhile(train, monkeypatch):
    prepare("the first text. ")
    assert call("run --dry-run", QUICK, "--data corpus -s 2 --out run").code == 0
    prepare("the other text. ", "--overwrite")
    assert train.by_hand("run") == [1]
    assert "has changed since the job was launched" in RunFolder("run").rank_log(0).read_text()
    for name, value in {"GPTLAUNCH_BATCH": os.path.abspath("run"), "SLURM_JOB_ID": "7"}.items():
        monkeypatch.setenv(name, value)
    assert "has changed since the job was submitted" in train.command("--resume auto --out run --launcher local").err


def test_a_launch_that_was_killed_while_it_tokenized_is_taken_up_again(train):
    Path("big.txt").write_text("some words. " * 4000)
    Path("site").mkdir()
    # Halts it just before the tokens get their name.
    Path("site/sitecustomize.py").write_text(
        "import os, sys, time\n"
        "def halt(event, details):\n"
        "    if event == 'os.rename' and '/data/' in str(details[1]):\n"
        "        os.mkdir('halted')\n"
        "        time.sleep(600)\n"
        "sys.addaudithook(halt)\n"
    )
    options = f"{QUICK} -s 2 --data big.txt --tokenizer bytes --resume auto --out run"
    with started("run", options, env={"PYTHONPATH": os.path.abspath("site")}):
        wait_until(Path("halted").exists)
    assert os.listdir("run/data")
    Path("run/notes.txt").touch()
    assert "is not empty" in refusal(options)
    Path("run/notes.txt").unlink()
    assert train.command(options).code == 0
    assert not list(Path("run/data").glob(".*"))
