"""What schedulers do to a job: signals to every process, warnings of the time limit, and long waits."""

import signal
import textwrap
from pathlib import Path

import psutil
import pytest

from launcher.runner import supervision
from launcher.store.run.folder import RunFolder
from launcher.supervisor.supervise import Bounds
from tests.support.commands import real, refusal, started, wait_until
from tests.support.runs import QUICK, recorded
from tests.support.scripts import EXAMPLES, at_optimizer_step, script

RUN = RunFolder("run")
full = pytest.mark.full
# As Slurm does. The pause lets the rank notice a worker that has died.
SIGNAL_EVERYONE = (
    "import psutil, time; "
    "[process.send_signal(signal.SIG{name}) for process in psutil.Process().children(recursive=True)]; "
    "os.kill(os.getpid(), signal.SIG{name}); time.sleep(0.5)"
)


@pytest.mark.wide
@pytest.mark.parametrize("name", ["TERM", pytest.param("USR1", marks=full)])
def test_a_trainer_with_loader_workers_saves_when_every_process_is_signalled(train, name):
    options = f"--backend fsdp --zero 0 --script-args hf --script {EXAMPLES}/hf_trainer.py"
    before = at_optimizer_step(3, SIGNAL_EVERYONE.format(name=name), rank=0)
    result = train.command("--out run", options, "-- --dataloader_num_workers 2", before=before)
    assert result.code == 128 + getattr(signal, f"SIG{name}"), result.err
    assert RUN.script_checkpoints().newest().step == 3


def test_lightning_with_loader_workers_saves_when_every_process_is_signalled(train):
    source = (EXAMPLES / "lightning_trainer.py").read_text()
    Path("train.py").write_text(source.replace("[:80], batch_size=8", "[:80], batch_size=8, num_workers=2"))
    before = at_optimizer_step(3, SIGNAL_EVERYONE.format(name="TERM"), rank=0)
    result = train.command("--out run --backend fsdp --script train.py", before=before)
    assert result.code == 143, result.err
    assert RUN.script_checkpoints().newest().step == 3


@pytest.mark.wide
@pytest.mark.parametrize("way", ["fork", "spawn", pytest.param("forkserver", marks=full)])
def test_a_loops_workers_outlive_the_signal_and_are_still_ended_by_their_loader(train, way):
    body = f"""
        import multiprocessing, torch
        if __name__ == "__main__":
            signal.signal(signal.SIGTERM, lambda *_: None)
            batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1, multiprocessing_context="{way}"))
            next(batches)
            for worker in multiprocessing.active_children():
                os.kill(worker.pid, signal.SIGTERM)
            time.sleep(0.3)
            report(step=1, loss=sum(next(batches).item() for _ in range(10)))
    """
    result = train.command("--out run", script(body))
    assert result.code == 0, result.err
    assert recorded("run")[0]["loss"] == 55


WARNS_ITS_SUPERVISOR = """
    report(step=1, loss=2{saved})
    time.sleep(0.5)
    os.kill({supervisor}, signal.SIGUSR1)
    time.sleep({seconds})
    report(step=2, loss=1)
"""


@pytest.fixture
def warned(train, monkeypatch):
    """Runs a loop without a handler, which gets Slurm's warning of the time limit."""
    monkeypatch.setattr(supervision, "Bounds", lambda _, *rest: Bounds(signal.SIGUSR1, *rest))

    def run(seconds, saved=""):
        body = WARNS_ITS_SUPERVISOR.format(saved=saved, supervisor=psutil.Process().pid, seconds=seconds)
        return train.command("--out run --grace 2", script(body))

    return run


@pytest.mark.wide
def test_the_time_warning_does_not_end_a_loop_that_has_no_handler(warned):
    assert warned(3).code == 0
    assert [record["step"] for record in recorded("run")] == [1, 2]


@pytest.mark.wide
def test_such_a_loop_is_ended_in_time_to_be_requeued_if_it_has_saved(warned):
    assert warned(600, ", checkpoint=__file__").code == 128 + signal.SIGUSR1
    assert RUN.script_checkpoints().newest().step == 1


@pytest.mark.wide
def test_the_time_warning_spares_the_ranks_that_have_no_handler(train):
    body = """
        if os.environ["RANK"] == "0":
            signal.signal(signal.SIGUSR1, lambda *_: open("warned", "w").close())
            report(step=1, loss=2)
            time.sleep(0.5)
            os.kill(SUPERVISOR, signal.SIGUSR1)
        while not os.path.exists("warned"):
            time.sleep(0.05)
        time.sleep(1)
        open(f"saved-{os.environ['RANK']}", "w").close()
        sys.exit(138)
    """
    train.command("--out run -g 2", script(body.replace("SUPERVISOR", str(psutil.Process().pid))))
    assert sorted(path.name for path in Path().glob("saved-*")) == ["saved-0", "saved-1"]


def test_a_finished_job_does_not_wait_for_ever_to_close_its_groups(train):
    before = """
        import time, torch.distributed as dist
        from launcher.worker import boot
        from tests.support.faults import replace
        replace(boot, "CLOSING_S", 1)
        replace(dist, "destroy_process_group", lambda: time.sleep(600))
    """
    result = train.command(QUICK, "-s 1 --out run", before=textwrap.dedent(before))
    assert result.code == 0
    assert "finished its work, and was ended by SIGALRM" in result.err


@full
def test_each_start_gets_its_time_to_start():
    body = "sys.exit(0 if os.path.exists('crashed') else open('crashed', 'w').write('x'))"
    result = real("run --device cpu --setup 'sleep 2' --hang-timeout 2s --max-restarts 1", script(body))
    assert result.code == 0, result.err
    assert "hung" not in result.err


@full
def test_a_rank_that_is_busy_for_longer_than_the_group_waits_is_named():
    body = """
        import datetime, torch.distributed as dist
        def prepare_data():
            time.sleep(600)
        dist.init_process_group("gloo")
        group = dist.new_group(timeout=datetime.timedelta(seconds=2))
        if dist.get_rank() == 0:
            prepare_data()
        dist.barrier(group)
    """
    result = real("run --device cpu -g 2", script(body))
    assert all(text in result.err for text in ("ank 0 on", "is in prepare_data", "was busy", "--ddp_timeout"))
    assert "cannot reach" not in result.err
    assert "own --ddp_timeout follows --" in refusal("--ddp_timeout 7200")


@pytest.mark.wide
@pytest.mark.parametrize("backend", ["fsdp", "deepspeed"])
@pytest.mark.parametrize("is_script", [True, pytest.param(False, marks=full)])
def test_a_job_on_one_machine_listens_only_on_loopback(backend, is_script):
    body = "import torch.distributed as dist; dist.init_process_group('gloo'); report(step=1, loss=1); time.sleep(600)"
    job = script(body) if is_script else f"{QUICK} -s 1000000"
    with started("run --device cpu --out run -g 2", job, "--backend", backend) as process:
        wait_until(lambda: RUN.last_metrics() or process.poll() is not None)
        family = psutil.Process(process.pid).children(recursive=True)
        listening = [it.laddr for member in family for it in member.net_connections() if it.status == "LISTEN"]
    assert RUN.read_job().job.port in [address.port for address in listening]
    assert {address.ip for address in listening} == {"127.0.0.1"}


@full
def test_a_loader_worker_that_is_stuck_in_native_code_is_still_ended():
    job = script("""
        import ctypes, torch
        torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.1
        class Stuck(torch.utils.data.IterableDataset):
            def __iter__(self):
                yield 1
                mutex = ctypes.create_string_buffer(64)
                while True:
                    ctypes.CDLL(None).pthread_mutex_lock(mutex)
        for batch in torch.utils.data.DataLoader(Stuck(), num_workers=1):
            time.sleep(0.5)
            break
        """)
    assert real("run", job, timeout=120).code == 0
