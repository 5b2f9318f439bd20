"""What makes training fast must leave its results alone. How fast it is, the benchmarks say."""

import pytest

from launcher.store.run_folder import RunFolder
from tests.support.training import PARITY, losses

COUNT_GRAPHS = """
import torch, launcher.worker.trainer as t
from torch._dynamo.utils import counters
after_step = t.Trainer._after_step
def show(self, recorder, is_first):
    print("GRAPHS", counters["stats"]["unique_graphs"], flush=True)
    return after_step(self, recorder, is_first)
t.Trainer._after_step = show
"""


def graphs(folder):
    return [int(line.split()[1]) for line in folder.rank_log(0).read_text().splitlines() if line.startswith("GRAPHS")]


def slow(*options):
    return [pytest.param(option, marks=pytest.mark.full) for option in options]


@pytest.mark.parametrize(
    "options",
    [
        "--backend deepspeed -g 2",
        "--backend fsdp -g 2 --zero 3",
        "--backend colossalai -g 2 --zero 2",
        *slow(
            "--backend deepspeed -g 2 --zero 2 -c 1",
            "--backend deepspeed -g 2 --pp 2 --precision fp16",
            "--backend deepspeed -g 2 -m 2 --sequence-parallel",
            "--backend fsdp -g 2 -m 2 --recompute selective",
            "--backend fsdp -g 2 --pp 2 --interleave 2 -c 2",
            "--backend fsdp -g 2 --precision fp32 --attention plain --offload all",
            "--backend colossalai -g 2 --zero 0",
            "--backend colossalai -g 4 --pp 2 -m 2",
        ),
    ],
)
def test_a_compiled_job_follows_the_reference_and_compiles_once(train, options):
    found, limit = train.differences(f"--compile --out run {options}", before=COUNT_GRAPHS)
    assert found.loss <= limit.loss
    assert found.grad_norm <= limit.grad_norm
    assert set(graphs(RunFolder("run"))) in ({1}, {2})


@pytest.mark.full
@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
def test_compiling_keeps_the_dropout_masks(train, recompute):
    base = f"{PARITY} --precision fp32 -s 4 --dropout 0.3 --backend fsdp --eval-steps 0 --recompute {recompute}"
    compiled = train(base, "--compile", before=COUNT_GRAPHS)
    assert losses(compiled) == pytest.approx(losses(train(base)), abs=1e-5)
    assert len(set(graphs(compiled))) == 1
