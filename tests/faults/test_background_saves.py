"""Checkpoints are written while training goes on, and keep every promise that they had."""

import hashlib
import threading
import weakref

import numpy as np
import pytest
from safetensors.numpy import load_file

from launcher.store.checkpoints import writer as checkpoint_writer
from launcher.store.checkpoints.writer import RankWriter
from launcher.store.run.folder import RunFolder
from launcher.units import GIB
from tests.support.commands import call
from tests.support.faults import fault
from tests.support.runs import QUICK, curve, steps_in

JOB = f"{QUICK} -s 6 --save-every 2 -g 2"


@pytest.fixture(scope="module")
def undisturbed(train):
    return curve(train(JOB).path)


def test_a_checkpoint_that_is_written_two_steps_later_holds_its_own_step(train, undisturbed):
    run = train(JOB, "--save-every 3", before=fault("hold_first_save(until_step=5)"))
    assert curve(run.path) == undisturbed
    assert curve(train("--resume", run.path / "checkpoints/step-3", "--out resumed").path) == undisturbed


@pytest.mark.wide
def test_a_stop_waits_for_the_save_that_is_under_way_and_saves_its_own_step(train):
    result = train.command(JOB, "--out run", before=fault("hold_first_save(until_step=3, action=stop)"))
    assert result.code == 143
    assert sorted(steps_in("run/checkpoints")) == [2, 3]


def test_an_error_in_a_later_step_lets_the_save_finish(train):
    result = train.command(JOB, "--out run", before=fault("hold_first_save(until_step=3, action=lambda: 1 / 0)"))
    assert result.code == 1
    assert "ZeroDivisionError" in result.err
    assert steps_in("run/checkpoints") == [2]


@pytest.mark.wide
def test_an_error_on_another_rank_lets_rank_0_publish(train):
    slow = "from launcher.worker.checkpointing.saver import Saver\nslow_down(Saver, '_publish', 3)\n"
    failing = "hold_first_save(until_step=3, action=lambda: is_rank(1) and 1 / 0)"
    assert train.command(JOB, "--out run", before=fault(slow + failing)).code == 1
    assert steps_in("run/checkpoints") == [2]


@pytest.mark.full
def test_a_save_that_is_stuck_shows_as_a_hang(train):
    options = "-s 1M --save-every 0.1s --hang-timeout 4s --out run"
    result = train.command(JOB, options, before=fault("is_rank(1) and hold_first_save(until_step=0)"))
    assert result.code == 1
    assert "checkpoint_writer.py" in result.err or "saver.py" in result.err


def test_a_kill_leaves_no_half_of_it(train, undisturbed):
    result = train.command(JOB, "--out run", before=fault("hold_first_save(until_step=3, action=kill)"))
    assert result.code == 1
    assert steps_in("run/checkpoints") == []
    assert train.command("--resume auto --out run").code == 0
    assert curve("run") == undisturbed


@pytest.mark.parametrize("steps", [2, 10_000], ids=["at the end", "on the way"])
def test_one_ranks_failure_to_write_is_reported_and_nothing_is_published(train, steps):
    failing = fault("failing_to_open('rank-1-0.safetensors', times=1)")
    result = train.command(JOB, "-s", steps, "--out run", before=failing)
    assert result.code == 1
    assert "Cannot save step 2" in result.err
    assert "Input/output error" in result.err
    assert steps_in("run/checkpoints") == []
    assert RunFolder("run").read_status()["state"] == "failed"


def test_the_writer_holds_no_more_than_its_buffer_and_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_writer, "_FILE_BYTES", 4000)
    may_write, added = threading.Event(), threading.Semaphore(0)
    writer = RankWriter(tmp_path, 0, buffer_bytes=10_000, on_progress=may_write.wait)

    def add_all():
        for number in range(6):
            writer.add("table", 1000 * number, {"weight": np.full(1000, number, np.float32)})
            added.release()

    adding = threading.Thread(target=add_all)
    adding.start()
    assert [added.acquire(timeout=seconds) for seconds in (60, 60, 0.2)] == [True, True, False]
    may_write.set()
    adding.join()
    files = writer.finish()
    assert [entry["stretches"] for entry in files.values()] == [[("table", 1000 * n, 1000)] for n in range(6)]
    for name, entry in files.items():
        content = (tmp_path / name).read_bytes()
        assert (entry["bytes"], entry["sha256"]) == (len(content), hashlib.sha256(content).hexdigest())


def test_after_a_failure_the_writer_takes_no_more(tmp_path):
    (tmp_path / "draft").touch()
    writer = RankWriter(tmp_path / "draft", 0, buffer_bytes=0, on_progress=lambda: None)
    held = []
    for number in range(5):
        array = np.zeros(1000, np.float32)
        writer.add_tensors(str(number), {"values": array})
        held.append(weakref.ref(array))
    del array
    assert [reference() is None for reference in held[1:]] == [True] * 4
    with pytest.raises(FileExistsError):
        writer.finish()


def test_the_library_reads_what_the_writer_lays_out(tmp_path):
    tensors = {"codes": np.arange(15, dtype=np.uint8).reshape(3, 5), "scales": np.array([0.5, 2], np.float32)}
    writer = RankWriter(tmp_path, 0, buffer_bytes=0, on_progress=lambda: None)
    writer.add_tensors("mixed.safetensors", tensors)
    writer.finish()
    np.testing.assert_equal(load_file(tmp_path / "mixed.safetensors"), tensors)


def test_the_plan_counts_the_copy_up_to_its_bound_and_it_never_decides_what_fits():
    def planned(options):
        return call("plan --json --hardware h100-80gb -g 8 --zero 3 -c 1", options).json

    whole, unsaved = planned("--preset llama3.1-8b"), planned("--preset llama3.1-8b --no-save")
    assert whole["checkpoint_copy_bytes"] == 12 * whole["parameters"]
    assert unsaved["checkpoint_copy_bytes"] == 0
    assert whole["host_memory_bytes"] == unsaved["host_memory_bytes"]
    assert "its copy takes 89.75 GiB" in call("plan --hardware h100-80gb -g 8 --zero 3 -c 1 --preset llama3.1-8b").out
    assert planned("--preset qwen3-32b")["checkpoint_copy_bytes"] == 8 * 16 * GIB
    offloading = "--preset llama3.1-70b --offload all"
    assert planned(offloading)["headroom"] == planned(f"{offloading} --no-save")["headroom"]
