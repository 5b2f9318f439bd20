"""A folder that a script saves into has one owner, wherever it lies."""

import contextlib
import shutil
from pathlib import Path

import pytest

from tests.support.commands import real, refusal
from tests.support.projects import write
from tests.support.runs import contents
from tests.support.scripts import EXAMPLES, LIGHTNING, LOOP, TRAINER, done, failed, knobs, losses, once, script, stopped

full = pytest.mark.full
NO_ATTRIBUTES = """
import errno, os
def refuse(*_): raise OSError(errno.ENOTSUP, "Operation not supported")
os.setxattr = refuse
"""


@pytest.mark.wide
@pytest.mark.parametrize("naming", ["--checkpoint-dir shared", pytest.param("-- --output_dir shared", marks=full)])
def test_a_second_run_is_refused_a_named_folder_before_the_launch(train, naming):
    knobs(steps=2)
    done(train.command(TRAINER, "--out first", naming))
    assert "holds the files of another run" in refusal(TRAINER, naming)
    assert "holds the files of the run" in refusal("--checkpoint-dir shared")
    shutil.rmtree("shared")
    done(train.command(TRAINER, "--out second", naming))


@pytest.mark.wide
@pytest.mark.parametrize(
    ("kind", "values", "before"),
    [
        pytest.param(f"{TRAINER.replace('--script-args hf', '')}", {"finds_checkpoint": True}, "", id="trainer"),
        pytest.param(LOOP, {}, "", id="loop"),
        pytest.param(LOOP, {"overwrites": True}, NO_ATTRIBUTES, id="loop that overwrites", marks=full),
        pytest.param(LIGHTNING, {"saver": {"save_last": True}}, NO_ATTRIBUTES, id="lightning", marks=full),
    ],
)
def test_a_second_run_cannot_touch_a_folder_that_the_script_names_itself(train, kind, values, before):
    own = {"arguments": {"output_dir": "shared", "save_total_limit": 1}} if "trainer" in kind else {}
    knobs(steps=4, folder="shared", **own, **values)
    done(train.command(kind, "--out first", before=before))
    kept = contents("shared")
    assert str(Path("first").absolute()) in failed(train.command(kind, "--out second", before=before))
    assert contents("shared") == kept
    assert any(Path("shared").rglob(".owner.json")) == bool(before)


@full
def test_the_variants_of_a_comparison_do_not_share_a_folder(train):
    knobs(steps=2)
    result = train.call("compare --json --vary lr=0.1,0.2", TRAINER, "-- --output_dir shared")
    assert [row["state"] for row in result.json["variants"]] == ["completed", "completed"]
    assert sorted(path.name for path in Path("shared").iterdir()) == ["lr-0.1", "lr-0.2"]


@full
def test_a_script_cannot_save_into_another_runs_own_folder(train):
    knobs(steps=2)
    done(train.command(TRAINER, "--out first"))
    assert "holds the files of another run" in refusal(TRAINER, "-- --output_dir first/model")


@full
def test_a_moved_run_keeps_its_folder_and_a_copy_does_not_get_it(train):
    knobs(steps=6)
    stopped(train.command(LOOP, "--out run --checkpoint-dir outside", before=once(stop_at=2)))
    shutil.copytree("run", "copy")
    assert "a copy of the other" in refusal("--resume copy", command="run")
    shutil.move("run", "moved")
    done(train.command("--resume moved"))
    assert list(losses("moved")) == [1, 2, 3, 4, 5, 6]
    assert "a copy of the other" in refusal("--resume copy", command="run")


@full
def test_runs_may_share_their_working_folder_but_not_a_checkpoints_name(train):
    options = script("open(sys.argv[1], 'w').write(sys.argv[2]); report(step=1, checkpoint=sys.argv[1])")
    done(train.command(options, "-- one.pt first"))
    done(train.command(options, "-- two.pt second"))
    assert "is about to remove or overwrite" in failed(train.command(options, "-- one.pt third"))
    assert Path("one.pt").read_text() == "first"


@full
def test_a_script_that_wants_an_empty_folder_gets_one_where_the_note_is_a_file(train, monkeypatch):
    monkeypatch.setattr("launcher.store.ownership.note_owner_unseen", lambda *_: False)
    done(train.command("--checkpoint-dir outside", script("assert not os.listdir('outside')")))


@full
def test_a_trial_leaves_the_folder_to_the_real_run(train):
    knobs(steps=2, folder="shared")
    done(train.call("smoke", LOOP))
    done(train.command(LOOP))


@full
def test_a_loop_that_reports_its_whole_folder_does_not_claim_the_one_above(train):
    body = (
        "os.makedirs(sys.argv[1], exist_ok=True); open(sys.argv[1] + '/x', 'w'); report(step=5, checkpoint=sys.argv[1])"
    )
    for name in ("run-1", "run-2"):
        done(train.command(script(body), "--", f"scratch/{name}"))
    assert "is about to remove or overwrite" in failed(train.command(script(body), "-- scratch/run-1"))


@full
def test_checkpoints_beside_the_run_are_found_after_the_project_has_moved():
    write({"project/train.py": (EXAMPLES / "hf_trainer.py").read_text()})
    with contextlib.chdir("project"):
        job = "--backend fsdp --zero 0 --script train.py --script-args hf --out runs/a -s 4 --save-every 2"
        assert real("run", job, "-- --output_dir outputs").code == 0
    Path("project").rename("moved")
    resumed = real("run --resume moved/runs/a -s 6")
    assert resumed.code == 0, resumed.err
    assert real("status moved/runs/a --json").json["attempts"][-1]["first_step"] == 5
    assert Path("moved/outputs/checkpoint-6").is_dir() and not Path("project").exists()
