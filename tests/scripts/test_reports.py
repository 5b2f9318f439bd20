"""`GPTLAUNCH_METRICS`, `GPTLAUNCH_RESUME` and `smoke`, with scripts that need no framework."""

import json
import os
import pty
import subprocess
from pathlib import Path
from unittest.mock import ANY

import pytest
from hypothesis import given, strategies

from launcher.store.scripts.reports import LONGEST_LINE, ReportReader, _parse
from tests.support.commands import GPTLAUNCH, call, dry_run, refusal, words
from tests.support.runs import recorded
from tests.support.scripts import script

RESUMING = """
    first = int(open(os.environ["GPTLAUNCH_RESUME"]).read()) + 1 if "GPTLAUNCH_RESUME" in os.environ else 1
    for step in range(first, 7):
        report(step=step, loss=1 / step, attempt=int(os.path.exists("crashed")))
        if step == 2:
            open(sys.argv[1], "w").write(str(step))
            report(step=step, checkpoint=sys.argv[1])
        if step == 4 and not os.path.exists("crashed"):
            open("crashed", "w")
            sys.exit(3)
"""


def test_rank_0s_lines_become_the_metrics_with_one_line_for_each_step(train):
    body = """
        report(step=0, val_loss=9)
        for step in (1, 2, 3):
            report(step=step, loss=5 - step + int(os.environ["RANK"]), accuracy=step / 10)
            time.sleep(0.15)
            report(step=step, grad_norm=float("inf") if step == 2 else 1.0)
        report(step=4, val_loss=1.5)
    """
    result = train.command("-g 2 --out run --json", script(body))
    assert (result.code, result.json["last"]) == (0, {"step": 4, "val_loss": 1.5, "timestamp": ANY})
    assert recorded("run")[:3] == [
        {"step": 0, "val_loss": 9},
        {"step": 1, "loss": 4, "accuracy": 0.1, "grad_norm": 1.0},
        {"step": 2, "loss": 3, "accuracy": 0.2, "grad_norm": None},
    ]
    assert call("report run --out page.html").code == 0
    page = Path("page.html").read_text()
    assert ">2.0000<" in page and ">1.5000<" in page and "not finite in 1 of its steps" in page
    status = call("status run --json").json
    assert (status["steps"], status["settings"]) == (None, {})
    assert "not finite" not in call("status run").out


def test_bad_lines_are_passed_over_with_one_warning_of_each_kind(train):
    body = r"""
        lines = [b'{"step": 1, "loss": 1}\r', b'{"step": 2, "lo{"step": 3}', b"[1]", b"", b"\xff", b'{"loss": 1}']
        lines += [b'{"step": 1.5}', b'{"step": -1}', b"[" * 9999, b" " * 10**6 + b"x", b'{"step": true}']
        lines += [b'{"step": 5.0, "loss": NaN, "note": "x", "ok": true}']
        lines += [b'{"step": 4, "loss": 0}', b'{"step": 3, "a": 0}']
        lines += [b'{"step": 6, "loss": 2, "big": 1' + b"0" * 400 + b"}", b'{"step": 7, "loss": 0.']
        open(os.environ["GPTLAUNCH_METRICS"], "ab").write(b"\n".join(lines))
    """
    result = train.command("--out run", script(body))
    assert result.code == 0
    assert recorded("run") == [{"step": 1, "loss": 1}, {"step": 5, "loss": None}, {"step": 6, "loss": 2}]
    for warning in ("A line of $GPTLAUNCH_METRICS", "left out: 'note', 'ok'", "goes back from step 5"):
        assert result.err.count(warning) == 1
    assert result.err.count("GPTLAUNCH_METRICS") == 3


@given(strategies.lists(strategies.integers(1, 2 * LONGEST_LINE), max_size=6))
def test_what_is_read_does_not_depend_on_how_the_writes_are_cut(tmp_path_factory, cuts):
    content = b'{"step": 1, "loss": 2}\n' + b"x" * (2 * LONGEST_LINE) + b'\n{"step": 2, "loss": 1}'
    path = tmp_path_factory.mktemp("cut") / "reports"
    reader, reports = ReportReader(path), []
    for end in [*sorted(cuts), len(content)]:
        path.write_bytes(content[:end])
        reports += reader.read_on()
    reports += reader.read_on(is_final=True)
    assert [report.record for report in reports] == [{"step": 1, "loss": 2}, None, {"step": 2, "loss": 1}]


def test_a_restart_gets_the_checkpoint_and_its_steps_replace_the_lost_ones(train):
    assert train.command("--out run --max-restarts 1 --tensorboard", script(RESUMING), "-- {out}/saved").code == 0
    assert [(record["step"], record["attempt"]) for record in recorded("run")] == list(enumerate([0, 0, 1, 1, 1, 1], 1))
    assert call("status run --json").json["checkpoint"] == os.path.abspath("run/saved")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert [event.step for event in EventAccumulator("run/tensorboard").Reload().Scalars("loss")] == [1, 2, 3, 4, 5, 6]


def test_a_checkpoint_that_another_run_has_overwritten_is_refused(train):
    assert train.command("--out run", script(RESUMING), "-- shared").code == 1
    Path("shared").write_text("9")
    assert "it has changed since it was saved" in refusal("--resume run", command="run")
    assert "only in its own run" in refusal("--resume run --out other", command="run")
    Path("run/script-notes.json").write_text("{")
    assert "is not as gptlaunch wrote it" in refusal("--resume run", command="run")


@pytest.mark.wide
def test_a_checkpoint_that_the_script_removes_before_it_crashes_comes_back(train):
    body = RESUMING.replace("sys.exit(3)", "os.remove(sys.argv[1]); sys.exit(3)")
    assert train.command("--out run --max-restarts 1", script(body), "-- {out}/saved").code == 0
    assert [record["attempt"] for record in recorded("run")] == [0, 0, 1, 1, 1, 1]


@pytest.mark.wide
def test_a_finished_curve_is_set_aside_when_the_script_starts_over(train):
    options = script("report(step=1, loss=time.time())")
    train.command("--out run", options)
    first = recorded("run")
    assert "starts over" in train.command("--resume auto --out run -- again").err
    assert recorded("run/earlier/1") == first != recorded("run")


@pytest.mark.wide
def test_a_script_that_writes_its_own_metrics_file_keeps_it(train):
    options = script("open(sys.argv[1], 'a').write('mine\\n'); report(step=1, loss=1)")
    assert "writes" in train.command("--out run", options, "-- {out}/metrics.jsonl").err
    train.command("--resume auto --out run -- {out}/metrics.jsonl again")
    assert Path("run/metrics.jsonl").read_text() == "mine\nmine\n"


@pytest.mark.wide
def test_reports_count_as_progress_and_their_end_as_a_hang(train):
    body = "for step in range(1, 13): report(step=step, loss=1); time.sleep(0.25)\ntime.sleep(99)"
    result = train.command("--out run --hang-timeout 2s", script(body))
    assert result.code == 1 and "The job hung" in result.err
    assert len(recorded("run")) == 12


@pytest.mark.wide
def test_compare_tabulates_a_scripts_variants(train):
    body = "job = json.load(open(os.environ['GPTLAUNCH_JOB'])); report(step=1, loss=job['lr'] * job['gpus'])"
    result = train.call("compare --json --lr 0.5 --vary gpus=1,2", script(body))
    rows = result.json["variants"]
    assert [(row["loss"], row["loss_difference"], row["global_batch"]) for row in rows] == [
        (0.5, 0, None),
        (1, 0.5, None),
    ]


def test_the_header_claims_only_what_is_known():
    options = script("")
    shown = call("run --dry-run -g 2", options).out.partition("--- Command")[0]
    assert shown.count("decided by the script") == 2
    assert not any(claim in shown for claim in ("ZeRO", "bf16", "batch 4", "FSDP", "offered"))
    assert "offered --batch 8 --zero 2, for the script" in call("run --dry-run -b 8 --zero 2", options).out
    Path("deaf.py").touch()
    assert any("--zero may not reach the script" in text for text in dry_run("--script deaf.py --zero 2")["warnings"])
    assert not any("reach" in text for text in dry_run("--script deaf.py --zero 2 -- {config}")["warnings"])


def test_a_terminal_gets_a_bar_in_place_of_the_scripts_own():
    body = r"""
        report(settings={"steps": 3})
        for step in (1, 2, 3):
            report(step=step, loss=1 / step)
            time.sleep(0.3)
            print("\rown bar", step, end="\rsaid once\n" if step == 2 else "")
    """
    ours, theirs = pty.openpty()
    command = [GPTLAUNCH, *words("run", script(body))]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError), open(ours, "rb", buffering=0) as terminal:
            while True:
                shown += terminal.read(4096)
    assert process.returncode == 0
    assert b"3/3" in shown and b"loss 0.3333" in shown and b"said once" in shown
    assert b"own bar" not in shown


@pytest.mark.wide
@pytest.mark.thinned("full", keep_every=2)
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("import no_such_module", "No module named"),
        ("report(step=1, loss=1)\nif os.environ['RANK'] == '1': 1 / 0\ntime.sleep(99)", "ZeroDivisionError"),
        ("report(step=1, loss=1); time.sleep(99)", "The job hung"),
        ("time.sleep(99)", "The job hung"),
        ("report(step=1, loss=1); report(step=2, loss=float('nan')); time.sleep(99)", "not finite at step 2"),
    ],
)
def test_smoke_fails_a_script_that_breaks(train, body, expected):
    result = train.call("smoke -g 2 --hang-timeout 2s --max-restarts 3", script(body))
    assert result.code == 1
    assert expected in result.out and "Restart" not in result.err


def test_smoke_runs_a_large_job_on_a_few_ranks_here_for_a_bounded_time(train):
    body = "while True: print('ranks', os.environ['WORLD_SIZE']); time.sleep(0.1)"
    job = "--nodes 16 --gpus 8 --global-batch 1024 --partition big --wandb project --checkpoint-dir real"
    result = train.call("smoke --script-time 1s --json", job, script(body))
    assert result.code == 0, result.err
    assert "ranks 2" in result.err
    assert any("reported none" in item for item in result.json["untested"])
    small = result.json["miniature"]
    assert (small["checkpoint_dir"], small["wandb"], small["partition"]) == (None, None, None)
    assert "no --script" in refusal("--script-steps 3", command="smoke")


def test_plan_and_the_check_of_fit_take_a_scripts_model_from_the_option():
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
    Path("config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 32000, **shape}))
    job = f"--hardware h100-80gb -g 8 -b 1 --seq 2048 {script('')}"
    assert "--model has the plan made by formulas" in refusal("--force", job, command="plan")
    job += " --model config.json"
    own = call(
        "plan --json --hardware h100-80gb -g 8 -b 1 --seq 2048",
        "--backend fsdp --model config.json --zero 3 --grad-dtype bf16",
    )
    scripts, ours = call("plan --json --zero 3", job).json["memory_bytes"], own.json["memory_bytes"]
    assert all(scripts[part] == ours[part] for part in ("parameters", "gradients", "optimizer", "activations"))
    assert scripts["buffers"] > ours["buffers"]
    assert "trains every weight with AdamW" in call("plan", job).out
    assert any("That assumes" in text and "--zero" in text for text in dry_run(job, "--zero 0")["warnings"])
    layouts = call("plan --search --json", job).json["layouts"]
    assert layouts and {(layout["mp"], layout["pp"], layout["backend"]) for layout in layouts} == {(1, 1, "fsdp")}
    assert "Add --script-args" in refusal(job, "--auto")
    assert "--fsdp" in dry_run(job, "--auto --script-args hf --device cuda")["command"]


@pytest.mark.full
def test_a_checkpoint_is_noted_although_rank_0s_parent_is_killed_with_it(train):
    body = """
        if "GPTLAUNCH_RESUME" not in os.environ:
            os.kill(os.getppid(), signal.SIGSTOP)
            open("saved", "w")
            report(step=1, loss=2, checkpoint="saved")
            time.sleep(99)
        report(step=2, loss=1)
    """
    assert train.command("--out run --hang-timeout 2s --max-restarts 1", script(body)).code == 0
    assert [record["loss"] for record in recorded("run")] == [2, 1]


@pytest.mark.wide
def test_by_hand_a_script_goes_on_from_its_checkpoint_and_starts_again_once_it_has_finished():
    dry_run("--out run", script(RESUMING), "-- {out}/saved")
    states, attempts = [], []
    for _ in range(3):
        subprocess.run(["bash", "run/launch.sh"], capture_output=True)
        states.append(call("status run --json").json["state"])
        attempts.append([record["attempt"] for record in recorded("run")])
    assert states == ["failed", "completed", "completed"]
    assert attempts == [[0] * 4, [0, 0, 1, 1, 1, 1], [1] * 6]
    assert len(recorded("run/earlier/1")) == 6


@pytest.mark.wide
def test_compare_fails_a_variant_whose_value_the_script_has_not_taken(train):
    result = train.call(
        "compare --force --vary zero=0,3", script("report(settings={'zero': 0}); report(step=1, train_loss=1)")
    )
    assert result.out.count("failed: Rank 0 failed: The script does not run with what you set: --zero is 3") == 1
    assert 'reported train_loss, and no "loss"' in result.err


def test_a_newcomers_flags_get_a_pointer():
    assert "follow --" in refusal(script(""), "--epochs 3")
    assert "--accelerate-config" in refusal(script(""), "--config_file a.yaml")


@pytest.mark.wide
def test_a_run_whose_newest_checkpoint_was_removed_goes_back_to_the_one_before(train):
    body = """
        if "GPTLAUNCH_RESUME" in os.environ:
            sys.exit(print("from", os.path.basename(os.environ["GPTLAUNCH_RESUME"])))
        for step, name in enumerate(("best", "last"), 1):
            open(name, "w")
            report(step=step, checkpoint=name)
        sys.exit(1)
    """
    assert train.command("--out run", script(body)).code == 1
    os.remove("last")
    result = train.command("--resume run")
    assert result.code == 0 and "from best" in result.out and "It goes back to step 1" in result.err


@pytest.mark.wide
def test_a_crash_is_restarted_although_the_launcher_has_the_other_ranks_stop_in_good_order():
    body = """
        if os.path.exists("crashed"):
            sys.exit()
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        time.sleep(0.5)
        if os.environ["RANK"] == "1":
            open("crashed", "w")
            os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(99)
    """
    result = call("run -g 2 --max-restarts 1", script(body))
    assert result.code == 0 and "Restart 1 of 1" in result.err


@pytest.mark.parametrize("spent", ["[]", '["resting", 1.0]', '["saving", "long"]', '["saving", -1.0]'])
def test_a_line_that_only_looks_like_our_own_is_a_fault(spent):
    assert _parse(f'{{"$spent": {spent}}}'.encode()).fault
