"""The installed command, the real launchers and the built-in trainer together."""

import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from launcher.backends import BACKEND_NAMES
from launcher.job.parity import allowed, largest_differences
from launcher.store.checkpoints.reader import Checkpoint, list_checkpoints
from launcher.store.run.folder import RunFolder
from tests.support.commands import TINY, dry_run, is_alive, real, slowed, started, wait_until
from tests.support.training import job_of, losses

RUN = RunFolder("run")
METRICS = {"step", "loss", "lr", "grad_norm", "step_time_s", "tokens_per_s", "tflops", "peak_memory_bytes"}
METRICS |= {"timestamp"}


@pytest.mark.wide
@pytest.mark.parametrize(
    ("backend", "shorter"),
    [("deepspeed", "-q 64"), *(pytest.param(backend, "", marks=pytest.mark.full) for backend in BACKEND_NAMES)],
)
def test_the_main_job_learns_on_eight_sharded_ranks_and_compiles_nothing(backend, shorter, tmp_path):
    Path("launcher.py").write_text("raise SystemExit('the wrong launcher')\n")
    result = real(
        "run --mp 4 --gpus 8 --json --backend",
        backend,
        shorter,
        env={"TORCH_EXTENSIONS_DIR": str(tmp_path / "built")},
        timeout=900,
    )
    assert result.code == 0, result.err
    folder = RunFolder(result.json["out"])
    assert folder.path.parent == tmp_path / "runs"
    assert losses(folder)[-1] < losses(folder)[0] - 1
    assert [record["step"] for record in folder.read_metrics()] == list(range(1, 51))
    assert set(folder.read_metrics()[-1]) == METRICS | {"val_loss"}
    status = folder.read_status()
    assert (status["state"], status["error"], [rank["rank"] for rank in status["ranks"]]) == (
        "completed",
        None,
        list(range(8)),
    )
    assert all(rank["parameters_held"] < 560_640 / 2 and not is_alive(rank["pid"]) for rank in status["ranks"])
    assert all(folder.rank_log(rank).exists() for rank in range(8))
    assert not Path("built").exists()


@pytest.mark.full
@pytest.mark.parametrize("backend", BACKEND_NAMES)
def test_tensor_pipeline_and_data_parallelism_together(backend):
    result = real("run --mp 2 --pp 2 --gpus 8 --zero 1 --accum 2 -q 32 -s 10 --out run --backend", backend, timeout=900)
    assert result.code == 0, result.err
    assert losses(RUN)[-1] < losses(RUN)[0] - 0.5
    imported = set(RUN.read_status()["versions"])
    if backend == "fsdp":
        assert not imported & {"deepspeed", "colossalai"}
    else:
        assert backend in imported


@pytest.mark.full
@pytest.mark.parametrize("backend", BACKEND_NAMES)
def test_one_replica_of_eight_tensor_ranks_has_the_single_process_gradient(train, backend):
    result = real("run --mp 8 --gpus 8 --zero 2 --accum 2 -s 3 --out run --backend", backend, timeout=900)
    assert result.code == 0, result.err
    found = largest_differences(RUN.read_metrics(), train.reference("--accum 2 -s 3"))
    assert found.grad_norm <= allowed(job_of(RUN)).grad_norm


def run_by_hand(folder):
    done = subprocess.run(["bash", folder.launch_script], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr + "".join(log.read_text() for log in folder.logs.iterdir())


def test_launch_sh_runs_by_hand_from_a_copy_and_keeps_earlier_results():
    out = Path('it\'s a "run" $(mkdir evaluated)')
    dry_run(TINY, "-s 2 --backend fsdp --out original")
    copy = RunFolder(shutil.copytree("original", out))
    run_by_hand(copy)
    first = losses(copy)
    (out / "fsdp.json").write_text((out / "fsdp.json").read_text().replace('"lr": 0.001', '"lr": 0.01'))
    run_by_hand(copy)
    assert (losses(copy)[0], copy.read_status()["state"]) == (first[0], "completed")
    assert losses(copy)[1] != first[1]
    assert losses(RunFolder(out / "earlier/1")) == first
    assert not Path("original/metrics.jsonl").exists()
    assert not list(Path().rglob("evaluated"))


def test_an_edited_config_outlives_a_resume_and_is_set_aside_with_a_warning_when_it_cannot(train):
    dry_run(TINY, "-s 2 --backend fsdp --warmup-steps 0 --schedule constant --out run")
    config = Path("run/fsdp.json")
    config.write_text(edited := config.read_text().replace('"lr": 0.001', '"lr": 0.01'))
    assert "your edits" not in train.command("--resume auto --out run").err
    assert "your edits no longer apply" in train.command("--resume run -s 3 --lr 0.002").err
    assert [record["lr"] for record in RUN.read_metrics()] == [0.01, 0.01, 0.002]
    assert Path("run/fsdp.edited.json").read_text() == edited


@pytest.mark.wide
@pytest.mark.thinned("full", keep_every=2)
@pytest.mark.parametrize(
    ("backend", "number", "step_s"),
    [
        ("deepspeed", signal.SIGUSR1, 0.5),
        ("fsdp", signal.SIGTERM, 0.5),
        pytest.param("fsdp", signal.SIGTERM, 40, marks=pytest.mark.full),
    ],
)
def test_a_signal_saves_at_the_next_step_and_the_run_resumes_exactly(train, backend, number, step_s):
    options = f"{TINY} -s 40 -g 2 --backend {backend}"
    with started("run --out run", options, env=slowed(step_s)) as process:
        wait_until(RUN.read_metrics)
        process.send_signal(number)
        assert process.wait(150) == 128 + number
    status = RUN.read_status()
    assert status["state"] == "interrupted"
    assert not any(is_alive(rank["pid"]) for rank in status["ranks"])
    assert [path.name for path in list_checkpoints(RUN.path / "checkpoints")] == [f"step-{len(losses(RUN))}"]
    assert losses(train("--resume run")) == losses(train(options))


def test_a_diverged_run_fails_and_is_not_restarted(train):
    result = train.command("--lr 1e30 --precision fp32 --backend fsdp --max-restarts 3 --out run", TINY)
    assert result.code == 1
    assert "The loss has been nan" in result.err
    assert (RUN.read_status()["state"], RUN.read_status()["restarts"]) == ("failed", 0)


@pytest.mark.parametrize(("backend", "kills"), [("fsdp", 3), pytest.param("deepspeed", 20, marks=pytest.mark.full)])
@pytest.mark.full
def test_killing_ranks_or_launchers_at_random_moments_loses_nothing(train, backend, kills):
    options = f"{TINY} -g 2 -s {12 * kills} --dropout 0.1 --backend {backend}"
    command = f"run {options} --save-every 1 --keep 2 --max-restarts 50 --resume auto --out run"
    chance, victims = random.Random(kills), ["rank", "launcher", "gptlaunch"] * kills
    killed, seen = 0, set()

    def fresh_ranks():
        pids = [rank["pid"] for rank in RUN.read_status().get("ranks", ())]
        return pids if pids and not seen.intersection(pids) else None

    while killed < kills:
        with started(command, env=slowed(0.05)) as process:
            while killed < kills and process.poll() is None:
                pids = wait_until(fresh_ranks)
                seen.update(pids)
                time.sleep(chance.uniform(0, 0.3))
                # Every other kill waits for a save to be under way.
                while killed % 2 and not any(RUN.path.glob("checkpoints/.draft-*")):
                    assert is_alive(pids[0])
                victim = {
                    "rank": chance.choice(pids),
                    "launcher": psutil.Process(process.pid).children(recursive=True)[1].pid,
                }
                os.kill(victim.get(victims[killed], process.pid), signal.SIGKILL)
                if victims[killed] == "gptlaunch":
                    # Its ranks can be gone before it is, and the loop would then wait for a restart.
                    process.wait()
                killed += 1
                wait_until(lambda pids=pids: not any(map(is_alive, pids)), 30)
                for path in list_checkpoints(RUN.path / "checkpoints"):
                    Checkpoint(path).verify()
    assert len(losses(RUN)) < 12 * kills
    result = real(command)
    assert result.code == 0, result.err
    assert [record["step"] for record in RUN.read_metrics()] == list(range(1, 12 * kills + 1))
    assert losses(RUN) == losses(train(options))
    assert len(os.listdir("run/checkpoints")) == 2
