"""`--profile`, and what a dry run says about faster settings."""

import gzip
import json
from pathlib import Path

import pytest

from launcher.store.run.profile import Profile
from launcher.worker.monitoring import trace
from tests.support.commands import TINY, call, dry_run, refusal
from tests.support.faults import fault
from tests.support.runs import curve

JOB = f"{TINY} -s 5 --eval-steps 0"


def span(name, category, start, stop):
    return {"ph": "X", "name": name, "cat": category, "ts": start * 1e6, "dur": (stop - start) * 1e6}


def test_on_a_gpu_each_moment_counts_once_and_a_hidden_message_is_free():
    events = [
        span(trace.STEP, "user_annotation", 0, 20),
        span(trace.STEP, "gpu_user_annotation", 0, 99),
        span(trace.DATA, "user_annotation", 0, 1),
        span("aten::mm", "cpu_op", 1, 20),
        span("nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT", "kernel", 2, 8),
        span("ncclDevKernel_AllReduce_Sum_f32_RING_LL", "kernel", 6, 11),
        span("pytorch_flash::flash_fwd_kernel<cutlass::bfloat16_t>", "kernel", 11, 15),
        span("at::native::vectorized_elementwise_kernel", "kernel", 15, 18),
        span("sm90_xmma_gemm_bf16bf16_bf16f32", "kernel", 30, 40),
        {"ph": "M", "name": "process_name"},
    ]
    expected = {"products": 6, "attention": 4, "messages": 3, "data": 1, "rest": 6}
    assert trace.seconds_by_part(events, on_gpu=True) == pytest.approx(expected)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        ("--backend deepspeed -g 2", [0]),
        ("--backend fsdp -g 2 --pp 2", [0, 1]),
        ("--backend colossalai -g 2 -m 2", [0]),
    ],
)
def test_a_profile_is_written_printed_and_reported_and_changes_no_loss(train, options, ranks):
    result = train.command(JOB, options, "-g 2 --accum 2 --profile 2:3 --out run")
    assert result.code == 0, result.err
    profile = Profile.read(Path("run/profile"))
    assert (profile.first_step, profile.last_step, [own.rank for own in profile.ranks]) == (2, 3, ranks)
    for own in profile.ranks:
        assert all(own.seconds.values())
        assert f"profile of steps 2 to 3 on rank {own.rank}" in result.out
        events = json.loads(gzip.decompress(Path(f"run/profile/steps-2-3-rank-{own.rank}.json.gz").read_bytes()))
        steps = [event["dur"] for event in events["traceEvents"] if event["name"] == trace.STEP]
        assert len(steps) == 2
        assert own.step_s == pytest.approx(sum(steps) / 2e6)
    assert curve("run") == curve(train(JOB, options, "-g 2 --accum 2").path)
    assert call("report run --out page.html").code == 0
    assert f"{profile.ranks[0].share('attention'):.0%}" in Path("page.html").read_text().partition('id="profile"')[2]


@pytest.mark.full
def test_slow_data_shows_as_such(train):
    slow = fault("from launcher.data.samples import Samples\nslow_down(Samples, 'share', 1)")
    profile = Profile.read(train(JOB, "--backend fsdp --profile 4", before=slow).profile)
    assert profile.ranks[0].seconds["data"] > 0.2


def test_a_stop_keeps_the_steps_so_far_and_a_resume_profiles_the_others(train):
    stopping = "from launcher.worker.engines.base import Engine\n"
    stopping += "ahead_of(Engine, 'set_learning_rate', lambda _, step: step == 2 and stop())"
    assert train.command(JOB, "--profile 2:4 --out run", before=fault(stopping)).code == 143
    assert Profile.read(Path("run/profile")).steps == "step 2"
    assert "is over, since the job goes on after step 2. Use --profile 4:5" in refusal("--resume run --profile 1:2")
    assert train.command("--resume run").code == 0
    assert Profile.read(Path("run/profile")).steps == "steps 3 to 4"


def test_the_run_folders_name_does_not_break_the_trace(train):
    assert train.command(JOB, "--profile 2", ["--out", 'a"b']).code == 0
    assert Profile.read(Path('a"b/profile')).steps == "step 2"


@pytest.mark.parametrize(
    "failure",
    [
        "failing_to_open('trace.json', times=1)",
        "from torch.profiler import profile\nreplace(profile, 'start', lambda _: 1 / 0)",
        "from torch.profiler import profile\nreplace(profile, 'export_chrome_trace', lambda *_: None)",
    ],
    ids=["storage", "start", "export"],
)
def test_a_profile_that_cannot_be_written_does_not_end_the_job(train, failure):
    result = train.command(JOB, "--profile 2 --out run", before=fault(failure))
    assert result.code == 0
    assert "Cannot write the profile" in result.err


@pytest.mark.parametrize("steps", ["0:2", "3:2", "1:21", "2:", "two", "1:2:3", "2.5"])
def test_what_is_no_range_of_steps_is_refused(steps):
    assert "such as 10:12, of at most 20 steps" in refusal("-s 100 --profile", steps)


def test_steps_that_would_say_nothing_are_refused_or_warned_of():
    assert "goes past the job's last step, 5. Use --profile 3:5" in refusal("-s 5 --profile 10:12")
    assert any("mostly start-up" in warning for warning in dry_run("--profile 1:2")["warnings"])
    Path("train.py").write_text("")
    assert any("--profile" in warning for warning in dry_run("--script train.py --profile 2:3")["warnings"])


def test_a_dry_run_says_when_auto_would_be_much_faster():
    job = "--preset llama3.1-8b --hardware h100-80gb -g 8 -n 4 --partition gpu --pp 8 --global-batch 32"
    asked, chosen = dry_run(job), dry_run(job, "--auto")
    gain = asked["estimate"]["step_time_s"] / chosen["estimate"]["step_time_s"]
    assert f"--auto would be {gain:.1f} times as fast. It would choose --backend fsdp" in asked["hints"][0]
    assert chosen["hints"] == []
    assert dry_run("--preset gpt3-1.3b --hardware h100-80gb -g 8")["hints"] == []


def test_a_dry_run_says_when_compiling_should_pay():
    job = "--preset gpt2 --hardware h100-80gb -g 8 -b 16"
    assert "hint: --compile may be about" in call("run --dry-run -s 100k", job).out
    for other in ("-s 10", "-s 100k --compile", "-s 100k --no-compile", "-s 100k --zero 3"):
        assert not any("--compile" in hint for hint in dry_run(job, other)["hints"])
    assert dry_run("-s 100k")["hints"] == []
