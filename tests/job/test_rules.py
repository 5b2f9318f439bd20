import pytest

from launcher.job.spec import Job
from tests.support.commands import call, dry_run, refusal


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("-g 7 -b 2 --global-batch 256", ["--batch 2 x dp 7 = 14", "--global-batch 252", "--global-batch 266"]),
        ("-m 8 -g 8 -h 768 -e 12", ["--mp 8", "--heads 12", "1, 2, 4"]),
        ("-g 4 -m 4 --pp 2", ["--mp 4 x --pp 2 = 8", "--nodes 1 x --gpus 4", "--gpus 8"]),
        ("-g 2 --pp 2 --zero 2", ["DeepSpeed cannot", "--zero 1", "--backend fsdp"]),
        ("-h 100 -e 8", ["--hidden 100", "--heads 5", "--hidden 96"]),
        ("-b 2 --accum 2 --global-batch 8", ["= 4", "--global-batch 4", "--accum 4"]),
        ("-g 4 --pp 4", ["at least 4 layers", "--layers 4"]),
        ("-g 2 --pp 2 --accum 1 --backend fsdp", ["at least 2 micro-batches", "--accum 2"]),
        ("-q 64 --max-positions 32", ["--seq 32", "--max-positions 64"]),
        ("--sequence-parallel", ["--no-sequence-parallel"]),
        ("--placement auto --zero 1", ["--backend colossalai --zero 3"]),
        ("--backend colossalai --zero 3 -g 2 -m 2", ["Gemini", "--backend fsdp"]),
        ("-c 2 --recompute none", ["--recompute full"]),
        ("--lr 1e-5 --min-lr 1e-4", ["--min-lr 1e-06"]),
        ("--no-save --keep 2", ["--keep", "Use --save"]),
        ("--vocab 100", ["ids up to 255", "--vocab 256"]),
        ("-z --zero 0", ["--zero 1"]),
        ("--warmup-steps 3 --warmup-fraction 0.1", ["only one"]),
        ("-q 1000000", ["too few for --seq"]),
    ],
)
def test_a_refusal_names_the_cause_and_a_value_that_works(options, expected):
    message = refusal(options)
    assert [text for text in expected if text not in message] == []


def test_all_problems_come_together():
    errors = call("run --dry-run --json -m 3 -g 4 -h 100 --lr fast --backend fdsp --data missing").json["errors"]
    for topic in ("--lr must be", "did you mean fsdp", "--hidden 100", "--heads 8", "= 4 ranks", "--data"):
        assert any(topic in error for error in errors), topic


def test_a_value_that_cannot_be_read_causes_no_further_complaints():
    assert call("run --dry-run --json -g eight -m 4").json["errors"] == [
        "--gpus must be a whole number from 1 to 1,024, not 'eight'."
    ]


@pytest.mark.parametrize("options", ["--lr nan", "--lr inf", "-s 0", "-s 1.5", "-b -1", "--dropout 1", "-p 70000"])
def test_numbers_out_of_range_are_refused(options):
    assert "must be" in refusal(options)


def test_layers_are_split_unevenly_and_none_is_dropped():
    result = dry_run("-g 4 --pp 4 -l 30")
    assert any("7, 8, 8, 7" in warning for warning in result["warnings"])
    for layers in range(8, 40):
        spans = Job(pp=4, interleave=2).layout.chunk_layers(layers)
        assert [layer for span in spans for layer in span] == list(range(layers))
        assert max(map(len, spans)) - min(map(len, spans)) <= 1


def test_an_odd_head_width_is_only_a_warning():
    assert any("head width 100" in warning for warning in dry_run("-h 800 -e 8")["warnings"])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("-g 8 -m 4", (4, 1, 8)),
        ("-g 2 --global-batch 12", (3, 2, 12)),
        ("-g 2 --global-batch 12 --accum 3", (2, 3, 12)),
        ("-g 2 -b 2 --global-batch 12", (2, 3, 12)),
        ("--preset gpt3-175b -g 8 -n 128 -m 8 --pp 8", (4, 24, 1536)),
        ("--preset gpt3-175b -b 1 --accum 2", (1, 2, 2)),
        ("-g 2 --pp 2 --backend fsdp", (2, 2, 4)),
    ],
)
def test_any_two_batch_numbers_give_the_third(options, expected):
    job = dry_run(options)["job"]
    assert (job["batch"], job["accum"], job["global_batch"]) == expected


def test_defaults_give_way_and_replacements_are_announced():
    result = dry_run("--backend colossalai --precision fp32 -g 2 -m 2")
    assert result["job"]["zero"] == 0
    assert any("--zero is 0" in warning for warning in result["warnings"])
    result = dry_run("--backend fsdp --offload optimizer")
    assert result["job"]["offload"] == "all"
    assert any("--offload all replaces" in warning for warning in result["warnings"])
    assert dry_run("--zero 0")["job"]["grad_dtype"] == "fp32"
    assert dry_run("--zero 3 -z")["job"]["zero"] == 3
    assert dry_run("-c 2")["job"]["recompute"] == "full"
