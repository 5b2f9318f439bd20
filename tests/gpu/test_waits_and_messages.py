"""How often a step makes the host wait for the GPU, and how many messages it sends, counted on the pretend GPU."""

import json
from collections import Counter
from pathlib import Path

import pytest

from tests.support import pretend_gpu
from tests.support.faults import fault
from tests.support.matrix import short
from tests.support.training import MIXTURES, PARITY

OBSTACLE = pretend_gpu.obstacle()
pytestmark = [pytest.mark.wide, pytest.mark.skipif(bool(OBSTACLE), reason=str(OBSTACLE))]

# Two blocks and two micro-batches. The step that is watched lies between two reports.
JOB = f"{PARITY} -l 2 -s 4 -g 2 --log-every 10 --eval-steps 0 --no-save --device cuda"
# The most waits in the framework's own code, and the most messages.
LIMITS = {
    "--backend deepspeed": (3, 5),
    "--backend deepspeed --zero 2 --precision fp16": (8, 7),
    "--backend deepspeed --pp 2": (5, 8),
    "--backend fsdp": (0, 7),
    "--backend fsdp --zero 3 --precision fp16 --dropout 0.1": (0, 17),
    "--backend fsdp --pp 2": (0, 6),
    "--backend fsdp -m 2": (0, 23),
    "--backend fsdp --cp 2 --experts 4": (0, 27),
    "--backend colossalai": (7, 5),
    "--backend colossalai --zero 2 --precision fp16": (40, 8),
}


def third_step(train, *options, before=""):
    folder = train(JOB, *options, module="tests.support.step_probe", before=before)
    return [json.loads(path.read_text()) for path in sorted(folder.path.glob("step-*.json"))]


def messages(step):
    return [event for event in step["events"] if event != "product"]


@pytest.mark.thinned("full", keep_every=3)
@pytest.mark.parametrize("options", LIMITS, ids=short)
def test_no_wait_is_ours_and_the_counts_do_not_grow(train, options):
    most_waits, most_messages = LIMITS[options]
    steps = third_step(train, options)
    assert len(steps) == 2
    for step in steps:
        assert [place for place in step["waits"] if place.startswith("launcher")] == []
        assert len(step["waits"]) <= most_waits, Counter(step["waits"])
        assert len(messages(step)) <= most_messages, Counter(messages(step))


def test_spread_experts_wait_once_in_each_block_and_a_report_is_seen_to_wait(train):
    step = third_step(train, MIXTURES["mixtral"], "--backend fsdp --ep 2 --log-every 1")[0]
    waits = Counter(place.partition(":")[0] for place in step["waits"])
    assert waits["launcher.worker.parallel.expert"] == 2 * 2
    assert waits["launcher.worker.monitoring.recorder"] > 0


def test_deepspeeds_default_reduces_while_the_last_backward_pass_goes_on(train):
    zero = {"stage": 1, "reduce_bucket_size": 20_000}
    Path("ds.json").write_text(json.dumps({"bf16": {"enabled": True}, "zero_optimization": zero}))
    events = third_step(train, "--backend deepspeed --grad-dtype fp32 -d ds.json")[0]["events"]
    products_after = events[events.index("allreduce") :].count("product")
    assert 0 < products_after < events.count("product") / 2


@pytest.mark.full
def test_colossalai_would_send_a_bucket_for_each_vector(train):
    unmended = "from launcher.worker.engines import colossalai_fixes as f\nf.reduce_vectors_last = print"
    assert len(messages(third_step(train, "--backend colossalai", before=unmended)[0])) > 20


@pytest.mark.parametrize("options", ["", "--sequence-parallel"])
def test_a_column_layers_message_travels_while_its_weights_gradient_is_computed(train, options):
    noting = fault(
        "from launcher.worker.parallel import columns\nfrom tests.support import step_probe\n"
        "ahead_of(columns, '_finish', lambda work: step_probe.events.append('wait'))"
    )
    events = " ".join(third_step(train, "--backend fsdp -m 2", options, before=noting)[0]["events"])
    overlapped = "allreduce product wait"
    if options:
        overlapped = "allgather_base product reduce_scatter_base wait product wait"
    # Two in each block, of each micro-batch.
    assert events.count(overlapped) == 2 * 2 * 2
