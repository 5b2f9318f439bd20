from collections import Counter, defaultdict

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from launcher.job.settings import Settings, Source
from launcher.plan.hardware import load_hardware
from launcher.proxy.from_job import pipeline_order
from launcher.proxy.patterns import ranks_per_replica
from launcher.proxy.program import Op, peer
from launcher.proxy.spec import SHAPING, Spec, check_numbers, proxy_names, read_numbers
from launcher.rules.resolve import resolve
from tests.support.commands import call, refusal

A = 4 * 25_165_824
HALOS = 4 * 2 * (2_097_152 + 2 * 1_048_576 + 2 * 524_288 + 2 * 262_144 + 131_072)
DENSE = 4 * (65_536 + 256 + 128)


def both_ways(count, size):
    return {"send": (count, size), "recv": (count, size)}


# Each is a rank of a proxy at full size, with its microseconds of compute, and the count and bytes of each message.
@pytest.mark.parametrize(
    ("name", "world", "rank", "microseconds", "messages"),
    [
        ("gpt3", 384, 1, 9_167_040, {**both_ways(384, 384 * A), "all_reduce": (769, 768 * A + 4 * 452_984_832)}),
        ("gpt3", 768, 95, 9_167_040, {**both_ways(192, 192 * A), "all_reduce": (769, 768 * A + 4 * 452_984_832)}),
        (
            "gpt3-moe",
            1536,
            5,
            14_369_664,
            {
                **both_ways(384, 384 * A),
                "all_to_all": (768, 768 * A),
                "all_reduce": (2, 4 * (75_497_472 + 603_979_776)),
            },
        ),
        ("gpt3-one-step", 384, 0, 15_915, {**both_ways(1, A), "all_reduce": (2, 2 * A)}),
        ("gpt3-one-step", 384, 1, 31_830, {**both_ways(1, A), "all_reduce": (2, 2 * A)}),
        ("gpt3-moe-one-step", 1536, 2, 24_947, {**both_ways(1, A), "all_to_all": (2, 2 * A)}),
        ("gpt3-moe-one-step", 1536, 3, 49_895, {**both_ways(1, A), "all_to_all": (2, 2 * A)}),
        ("gpt2-large", 8, 0, 0, {**both_ways(8, 32 * 808_960), "all_reduce": (12, 4 * (85_317_120 + 11 * 19_677_440))}),
        ("gpt2-large", 8, 7, 0, {**both_ways(8, 32 * 808_960), "all_reduce": (12, 4 * (84_008_960 + 11 * 19_677_440))}),
        ("gpt2-large", 4, 1, 0, both_ways(16, 64 * 808_960)),
        ("bert-large", 8, 2, 0, {**both_ways(16, 64 * 1_049_600), "all_reduce": (6, 24 * 12_596_224)}),
        ("bert-large", 8, 3, 0, {**both_ways(8, 32 * 1_049_600), "all_reduce": (6, 4 * (45_984_572 + 5 * 12_596_224))}),
        ("bert-large", 8, 4, 0, {**both_ways(8, 32 * 1_049_600), "all_reduce": (6, 4 * (44_379_136 + 5 * 12_596_224))}),
        ("resnet50", 8, 3, 0, {**both_ways(6, 4 * 25_559_081), "all_reduce": (6, 4 * 25_559_081)}),
        ("resnet152", 16, 3, 357_000, {"all_reduce": (10, 4 * 60_192_808)}),
        ("resnet152-scal", 512, 3, 189_000, {"all_reduce": (10, 4 * 60_192_808)}),
        ("resnet152-scal", 2048, 3, 82_997, {"all_reduce": (10, 4 * 60_192_808)}),
        (
            "cosmoflow",
            8,
            5,
            93_610,
            {
                **both_ways(16, HALOS),
                "all_gather": (3, DENSE),
                "reduce_scatter": (3, 4 * DENSE),
                "all_reduce": (6, 4 * 5_755_345),
            },
        ),
        (
            "dlrm",
            24,
            5,
            3_091,
            {"all_to_all": (2, 8 * 24 * (262_144 // 24)), "all_reduce": (2, 4 * (728_065 + 49_536))},
        ),
    ],
    ids=lambda value: value if isinstance(value, str | int) else "",
)
def test_counts_bytes_and_compute_are_the_references(name, world, rank, microseconds, messages):
    ranks = call(f"proxy {name} --dry-run --json -g 4 -n {world // 4}").json["ranks"]
    assert len(ranks) == world
    assert ranks[rank]["compute_s"] == pytest.approx(microseconds / 1e6)
    assert {kind: (op["count"], op["bytes"]) for kind, op in ranks[rank]["ops"].items() if op["count"]} == messages


def groups_of(name, world, rank):
    ops = Spec(name, read_numbers(name, {}), world, 1, 0, 1, False).program(rank)
    return {op.group.label: list(op.group.ranks) for op in ops if op.kind.startswith(("all", "reduce"))}


def test_groups_are_the_references():
    assert groups_of("gpt3", 768, 97) == {"tensor": [1, 97, 193, 289], "data": [97, 481]}
    moe = groups_of("gpt3-moe", 3072, 1633)
    assert moe == {
        "expert": list(range(1537, 3072, 96)),
        "expert gradient": [97, 1633],
        "data": list(range(1, 3072, 96)),
    }
    assert groups_of("cosmoflow", 8, 6) == {"model": [4, 5, 6, 7], "dense gradient": [2, 6], "world": list(range(8))}


def test_1f1b_and_interleaving_have_their_textbook_orders():
    assert "".join(phase[0] for phase, _ in pipeline_order(1, 4, 1, 5)) == "fffbfbfbbb"
    assert [f"{phase[0]}{chunk}" for phase, chunk in pipeline_order(1, 2, 2, 2)] == "f0 f0 f1 b1 f1 b1 b0 b0".split()  # noqa: SIM905


def simulate(programs, overlaps=True):
    """Under the strictest rules: a send ends only once it is received. Fails if ranks disagree or get stuck."""
    posted, seen = defaultdict(dict), [Counter() for _ in programs]
    places, waiting, handles = [0] * len(programs), [[] for _ in programs], [defaultdict(list) for _ in programs]

    def post(rank, op):
        is_pair = op.kind in ("send", "recv")
        members = (rank, op.group.ranks[0])[:: 1 if op.kind == "send" else -1] if is_pair else tuple(op.group.ranks)
        assert rank in members and all(0 <= member < len(programs) for member in members)
        seen[rank][is_pair, members] += 1
        key = (is_pair, members, seen[rank][is_pair, members])
        posted[key][rank] = (is_pair or op.kind, op.bytes)
        (handles[rank][op.handle] if op.handle and (overlaps or is_pair) else waiting[rank]).append(key)

    def is_met(key):
        assert len(set(posted[key].values())) == 1
        return len(posted[key]) == len(key[1])

    while True:
        before = list(places)
        for rank, ops in enumerate(programs):
            while all(map(is_met, waiting[rank])) and places[rank] < len(ops):
                op, waiting[rank] = ops[places[rank]], []
                places[rank] += 1
                if op.kind == "wait":
                    waiting[rank] = handles[rank].pop(op.handle, [])
                elif op.kind != "compute":
                    post(rank, op)
        if places == before:
            assert places == [len(ops) for ops in programs], "deadlock"
            assert all(map(is_met, posted)), "a message was never met"
            assert not any(handles), "a message was never waited for"
            return


def test_the_simulation_notices_a_deadlock():
    with pytest.raises(AssertionError, match="deadlock"):
        simulate([[Op(kind, 1, 4, peer("", 1 - rank)) for kind in ("send", "recv")] for rank in range(2)])


@settings(max_examples=150)
@given(st.sampled_from(proxy_names()), st.lists(st.integers(1, 4), min_size=6, max_size=6), st.booleans())
def test_no_reference_proxy_can_deadlock(name, sizes, overlaps):
    numbers = read_numbers(name, {})
    shaping = {key: size for key, size in zip(SHAPING.values(), sizes, strict=False) if key in numbers}
    numbers |= shaping | ({"layers": 2 * shaping["stages"]} if shaping else {})
    spec = Spec(name, numbers, ranks_per_replica(numbers) * sizes[5], 0.5, 0, 1, False)
    assume(not list(check_numbers(spec, 1)))
    simulate([spec.program(rank) for rank in range(spec.world_size)], overlaps)


@pytest.mark.wide
@settings(max_examples=150)
@given(st.lists(st.integers(0, 3), min_size=10, max_size=10), st.booleans())
def test_no_jobs_proxy_can_deadlock(picks, overlaps):
    mp, pp, dp = 1 + picks[0] % 2, 1 + picks[1], (1, 2, 2, 4)[picks[2]]
    interleave, backend = 1 + picks[3] % 3 * (pp > 1), ("fsdp", "fsdp", "deepspeed", "colossalai")[picks[4]]
    flags = {"gpus": mp * pp * dp, "mp": mp, "pp": pp, "interleave": interleave, "backend": backend, "zero": picks[5]}
    flags |= {
        "accum": pp * (1 + picks[6]),
        "layers": pp * interleave + picks[7],
        "sequence_parallel": mp > 1 and picks[8] > 1,
    }
    flags |= [{}, {"ckpt_layers": 2}, {"shard_size": 1}, {"recompute": "selective"}][picks[9]]
    job, problems, *_ = resolve(Settings([Source("", "flags", flags)]))
    assume(not problems)
    spec = Spec("job", {"job": job.to_json(), "hardware": load_hardware("h200")}, job.world_size, 1, 0, 1, False)
    simulate([spec.program(rank) for rank in range(job.world_size)], overlaps)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("gpt3 -g 8 -n 50", "such as 384 or 768, not 400. Use --gpus 8 --nodes 48, or --gpus 8 --nodes 96"),
        ("cosmoflow -g 6", "--gpus 4 --nodes 1, or --gpus 8"),
        ("resnet152-scal -g 8 -n 40", "--nodes 32, or --gpus 8 --nodes 64"),
        ("gpt3-one-step --pp 3 --mp 1 -g 3", "--pp 4"),
        ("bert-large -g 4 -l 10", "--layers 8, or --layers 12"),
        ("dlrm --pp 2", "no use for --pp"),
        ("dlrm --lr 1", "no use for --lr"),
        ("dlrm --scale 0", "above 0"),
        ("resnet", "did you mean resnet50"),
    ],
)
def test_bad_input_is_refused_with_what_would_work(options, expected):
    assert expected in refusal(options, command="proxy")


def test_buffers_that_cannot_fit_are_refused_with_a_scale_that_would():
    scale = refusal("resnet50 -g 2 --scale 1e6", command="proxy").rpartition("Use ")[2].strip().rstrip(".")
    assert "buffers" not in call("proxy resnet50 -g 2 --dry-run", scale).err
