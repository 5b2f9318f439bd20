"""Users' scripts for the tests: the examples as they are, and small ones written on the spot."""

import json
import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest
import yaml

from launcher.store.run.folder import RunFolder
from tests.support.commands import ROOT
from tests.support.runs import recorded

EXAMPLES = ROOT / "examples"
REPORT = """
import json, os, signal, sys, time
def report(**fields):
    with open(os.environ["GPTLAUNCH_METRICS"], "a") as file:
        print(json.dumps(fields), file=file)
"""


def script(body, name="train.py"):
    """It has `report`, and needs no framework."""
    Path(name).write_text(REPORT + textwrap.dedent(body))
    return f"--backend fsdp --script {name}"


def at_optimizer_step(number, action, rank=1):
    """Code for `before`. In the first attempt, that rank does `action` as its optimizer begins the step."""
    return f"""
import itertools, os, signal, torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
count = itertools.count(1)
def interfere(*_):
    if next(count) == {number} and (os.environ["RANK"], os.environ["RESTART"]) == ("{rank}", "0"):
        {action}
register_optimizer_step_pre_hook(interfere)
"""


SIGNAL_ITSELF = "os.kill(os.getpid(), signal.SIGTERM)"
KILL_ITSELF = "os.kill(os.getpid(), signal.SIGKILL)"


SLEEPS_ON_RANK_1 = """
import pathlib, time
import torch, torch.distributed as dist

def read_shard():
    pathlib.Path("asleep").touch()
    time.sleep(600)

dist.init_process_group("gloo")
print("I am rank", dist.get_rank(), flush=True)
if dist.get_rank() == 1:
    time.sleep(1)
    read_shard()
dist.all_reduce(torch.ones(1))
"""


OWN_SCRIPTS = ROOT / "tests/support/own_scripts"
TRAINER = f"--backend fsdp --zero 0 --script-args hf --script {OWN_SCRIPTS}/with_trainer.py"
ZERO = f"--zero 2 --script-args hf --script {OWN_SCRIPTS}/with_trainer.py"
LIGHTNING = f"--backend fsdp --script {OWN_SCRIPTS}/with_lightning.py"
LOOP = f"--backend fsdp --script {OWN_SCRIPTS}/with_reports.py"
EVERY_KIND = pytest.mark.parametrize(
    "kind",
    [TRAINER, *(pytest.param(kind, marks=pytest.mark.full) for kind in (LIGHTNING, LOOP))],
    ids=["trainer", "lightning", "loop"],
)


def knobs(**values):
    """Set up the scripts in `own_scripts/`."""
    Path("knobs.json").write_text(json.dumps(values))


def once(**variables):
    """Code for `before`. It tells one of those scripts what befalls it in this launch only."""
    return f"import os; os.environ.update({ {name.upper(): str(value) for name, value in variables.items()}!r})\n"


def losses(run, name="loss"):
    return {record["step"]: record[name] for record in recorded(run) if name in record}


def done(result):
    assert result.code == 0, result.out + result.err
    return result


def stopped(result):
    assert result.code == 143, result.out + result.err
    return result


def failed(result):
    """Return what it said of that."""
    assert result.code == 1, result.out + result.err
    return result.err


def newest(run):
    return RunFolder(run).script_checkpoints().newest()


def write_project(pause_s=0.3):
    """Write `tiny_llama.py`, with its config and its data."""
    shutil.copy(OWN_SCRIPTS / "tiny_llama.py", ".")
    # It is too large for the run's copy of its project.
    np.random.default_rng(0).integers(64, size=2**19).tofile("rows.bin")
    arguments = {"per_device_train_batch_size": 2}
    Path("llama.yaml").write_text(yaml.dump({"data_file": "rows.bin", "pause_s": pause_s, "arguments": arguments}))
