"""Hangs, explained by the ranks' stacks, and ranks that are slower than the rest."""

import os
import signal
from pathlib import Path

import pytest

from launcher.store.run.folder import RunFolder
from launcher.supervisor.stacks import RankStack, grouped, in_full, summary
from launcher.worker.monitoring.stragglers import Times, slow_ranks
from tests.support.commands import TINY, dry_run, real, refusal, slowed, started, wait_until
from tests.support.scripts import SLEEPS_ON_RANK_1, script
from tests.support.training import losses

RUN = RunFolder("run")
C10D = "/env/lib/python3.11/site-packages/torch/distributed/distributed_c10d.py"
full = pytest.mark.full


def stack(*frames):
    lines = [f'  File "{file}", line {line} in {function}' for function, file, line in frames]
    return "\n".join(["Thread 0x01 (most recent call first):", *lines]) + "\n"


def on_hosts(texts):
    return grouped(RankStack(rank, f"gpu{rank // 8 + 1:02}", text) for rank, text in enumerate(texts))


def test_the_odd_rank_is_named_with_its_host_and_function():
    texts = [stack(("all_reduce", C10D, 9), ("step", "/code/train.py", 5))] * 64
    texts[17] = stack(("read_shard", "/code/loader.py", 88), ("step", "/code/train.py", 3))
    groups = on_hosts(texts)
    assert summary(groups) == "63 ranks wait in all_reduce; rank 17 on gpu03 is in read_shard, loader.py:88."
    assert "Ranks 0-16, 18-63 on gpu01, gpu02, gpu03, gpu04 and 4 more:" in in_full(groups)


def test_ranks_in_different_collectives_are_told_apart_by_their_callers():
    texts = [stack(("all_reduce", C10D, 9), ("step", "/t.py", 5))] * 8 + [
        stack(("barrier", C10D, 7), ("save", "/t.py", 8))
    ]
    assert summary(on_hosts(texts)) == (
        "8 ranks on gpu01 wait in all_reduce, called from step, t.py:5; "
        "rank 8 on gpu02 waits in barrier, called from save, t.py:8."
    )


def test_a_thousand_different_stacks_still_make_one_short_sentence():
    text = summary(on_hosts(stack(("step", "/t.py", line)) for line in range(1024)))
    assert "1020 more groups are elsewhere" in text
    assert len(text) < 300


def assert_sleeper_is_explained(start, call, host, *options):
    Path("sleeps.py").write_text(SLEEPS_ON_RANK_1)
    explanation = f"ank 0 waits in all_reduce; rank 1 on {host} is in read_shard, sleeps.py:7."
    with start("run --out run --device cpu --script sleeps.py --hang-timeout 10", *options) as process:
        wait_until(Path("asleep").exists)
        assert explanation in call("stacks run --json").json["summary"]
        assert process.wait(120) == 1
    assert explanation in RUN.read_status()["error"]
    assert "read_shard" in max(RUN.logs.glob("stacks-*.txt")).read_text()


@pytest.mark.parametrize("backend", ["fsdp", pytest.param("deepspeed", marks=full)])
@pytest.mark.full
def test_a_sleeping_rank_is_explained_on_this_machine(backend):
    assert_sleeper_is_explained(started, real, os.uname().nodename, "-g 2 --backend", backend)
    assert "The run's state is failed, so it has no stacks" in refusal("run", command="stacks")


@full
def test_a_sleeping_rank_is_explained_over_ssh(ssh):
    assert_sleeper_is_explained(ssh.started, ssh.real, "beta", "--backend fsdp --hostfile", ssh.hostfile)


@full
def test_a_sleeping_rank_is_explained_under_slurm(slurm):
    assert_sleeper_is_explained(slurm.started, slurm.real, "n2", "--backend fsdp --launcher slurm -n 2 --wait")


@pytest.mark.wide
def test_a_rank_that_holds_the_interpreter_or_is_stopped_is_still_accounted_for():
    body = """
        import re
        def match_for_ever():
            open("ready-" + os.environ["RANK"], "w").write(str(os.getpid()))
            re.match("(a*)*b", "a" * 99)
        match_for_ever()
    """
    with started("run --out run -g 2", script(body)) as process:
        pid = int(
            wait_until(lambda: Path("ready-0").exists() and Path("ready-1").exists() and Path("ready-1").read_text())
        )
        os.kill(pid, signal.SIGSTOP)
        text = real("stacks run --json").json["summary"]
        process.send_signal(signal.SIGINT)
    assert "called from match_for_ever, train.py" in text
    assert "is stopped by a signal" in text


@full
def test_taking_stacks_leaves_the_losses_as_they_were(train):
    job = f"{TINY} --device cpu -g 2 -s 12"
    with started("run --out run", job, env=slowed(0.5)) as process:
        wait_until(lambda: losses(RUN))
        groups = real("stacks run --json").json["groups"]
        assert process.wait(120) == 0
    assert sorted(rank for group in groups for rank in group["ranks"]) == [0, 1]
    assert losses(RUN) == losses(train(job))


def test_the_flight_recorder_is_on_for_gpus_and_yields_to_the_user(monkeypatch):
    env = dry_run("--device cuda --out a")["env"]
    assert env["TORCH_FR_DUMP_TEMP_FILE"].endswith("/a/logs/nccl-trace-")
    assert (env["TORCH_FR_BUFFER_SIZE"], env["TORCH_NCCL_DUMP_ON_TIMEOUT"]) == ("2000", "1")
    assert "TORCH_NCCL_TRACE_BUFFER_SIZE" not in env
    monkeypatch.setenv("TORCH_NCCL_TRACE_BUFFER_SIZE", "0")
    assert dry_run("--device cuda")["env"]["TORCH_FR_BUFFER_SIZE"] == "0"
    assert "TORCH_FR_BUFFER_SIZE" not in dry_run("--device cpu")["env"]


@pytest.mark.parametrize(
    ("odd", "expected"),
    [
        (Times("b", 0.001, 0.02), [3]),
        (Times("b", 0.4, 0.01), [3]),
        (Times("b", 0.001, 0.011), []),
        (Times("b", 0.03, 0.01), []),
    ],
)
def test_a_rank_is_slow_if_it_costs_each_step_a_tenth(odd, expected):
    assert list(slow_ranks([Times("a", 0.001, 0.01)] * 3 + [odd], block_passes=72, step_s=1.0)) == expected


@full
def test_a_rank_with_slow_storage_is_warned_of_once(train):
    slow_reads = """
import os, time
from launcher.data import samples
if os.environ["RANK"] == "1":
    share = samples.Samples.share
    samples.Samples.share = lambda *given: time.sleep(0.15) or share(*given)
"""
    result = train.call("run --out run", TINY, "--backend fsdp -g 2 -s 40 --eval-steps 0", before=slow_reads)
    assert result.err.count("has been slower than the rest") == 1
    assert "Rank 1 on" in result.err
