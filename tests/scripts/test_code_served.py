"""What a script reads of a project that is edited after its launch."""

import contextlib
import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from tests.support.commands import call, dry_run, real, refusal
from tests.support.projects import write

pytestmark = pytest.mark.wide
JOB = "--backend fsdp --out run --script train.py"
AGAIN = "run --resume auto --out run"


def output():
    return Path("run/logs/rank-0.log").read_text()


def test_edited_moved_and_removed_code_runs_as_it_was_copied_and_outputs_land_in_the_project():
    script = """
        import inspect, json, multiprocessing, os, pathlib, pickle, subprocess, sys
        import edited, removed.inner, moved, space.part, ignored
        def read(name):
            return pathlib.Path(name).read_text()
        def in_worker():
            return edited.value
        if __name__ == "__main__":
            here = pathlib.Path(__file__).parent
            found = [edited.value, removed.inner.value, moved.value, space.part.value, ignored.value]
            found += [inspect.getsource(edited).split("'")[1], read("a.yaml"), read(here / "prompt.txt")]
            found += [read("link.yaml"), *(read(f"conf/{name}") for name in os.listdir("conf"))]
            found.append(subprocess.check_output([sys.executable, "-B", "tool.py", "old"], text=True).strip())
            own_path = os.environ | {"PYTHONPATH": "."}
            child = [sys.executable, "-c", "import edited; print(edited.value)"]
            found.append(subprocess.check_output(child, env=own_path, text=True).strip())
            found.append(os.read(os.open("a.yaml", os.O_RDONLY), 9).decode())
            assert os.stat("a.yaml").st_mode & 0o200
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                found.append(pool.apply(in_worker))
            assert pickle.loads(pickle.dumps([open, os.stat])) == [open, os.stat] and open("a.yaml").name == "a.yaml"
            assert os.path.getsize("a.yaml") == 3 and edited.__file__ == str(here / "edited.py")
            (here / "found.json").write_text(json.dumps(found))
    """
    modules = ("edited.py", "removed/__init__.py", "removed/inner.py", "moved.py", "space/part.py", "ignored.py")
    write(dict.fromkeys(modules, "value = 'old'") | dict.fromkeys(("a.yaml", "prompt.txt", "conf/b.yaml"), "old"))
    write({"train.py": script, "tool.py": "import sys; print(sys.argv[1])", ".gitignore": "ignored.py"})
    Path("link.yaml").symlink_to("a.yaml")
    dry_run(JOB)
    for folder in ("removed", "space", "conf"):
        shutil.rmtree(folder)
    Path("train.py").unlink()
    write(dict.fromkeys(("edited.py", "moved/__init__.py", "a.yaml", "prompt.txt", "tool.py"), "value = 'newer'"))
    subprocess.run(["python3", "-m", "compileall", "-q", "edited.py"], check=True)
    result = real(AGAIN)
    assert result.code == 0, result.err + output()
    assert json.loads(Path("found.json").read_text()) == ["old"] * 14


def test_what_the_run_itself_writes_or_removes_is_read_back_also_after_a_restart():
    script = """
        import os, pathlib, shutil, subprocess
        if not os.path.exists("crashed"):
            pathlib.Path("crashed").touch()
            pathlib.Path("state.json").write_text("own")
            pathlib.Path("draft").write_text("own")
            os.replace("draft", "best.yaml")
            subprocess.run("printf own > weights.pt; printf own > stats.json; rm done.txt", shell=True)
            shutil.rmtree("configs")
            os._exit(1)
        print([pathlib.Path(name).read_text() for name in ("state.json", "best.yaml", "weights.pt", "stats.json")])
        print(os.path.exists("configs"), os.path.exists("configs/a.yaml"), "configs" in os.listdir())
        assert not os.path.exists("done.txt")
    """
    write({"train.py": script} | dict.fromkeys(("state.json", "best.yaml", "weights.pt", "configs/a.yaml"), "earlier"))
    write({"stats.json": "earlier", "done.txt": ""})
    result = real("run --max-restarts 1", JOB)
    assert result.code == 0 and "['own', 'own', 'own', 'own']\nFalse False False" in output()
    assert "weights.pt has changed since the run began" in result.err and "state.json" not in result.err
    assert not any("changed" in warning for warning in dry_run("--resume auto --out run")["warnings"])
    os.utime("best.yaml", (time.time() + 9,) * 2)
    assert "best.yaml changed after the last attempt" in " ".join(dry_run("--resume auto --out run")["warnings"])


@pytest.mark.full
def test_a_json_config_that_is_edited_under_a_running_job_is_served_at_its_restart():
    script = """
        import os, subprocess
        print("read", open("config.json").read())
        if not os.path.exists("crashed"):
            subprocess.run("touch crashed; printf newer > config.json", shell=True)
            os._exit(1)
    """
    write({"train.py": script, "config.json": "old"})
    assert real("run --max-restarts 1", JOB).code == 0 and output().count("read old") == 2


@pytest.mark.full
def test_a_file_that_the_copy_lacks_is_named_if_it_has_changed():
    write({"train.py": "import local; open('rows.txt').read()", "local.py": "", "rows.txt": ""})
    write({".gitignore": "local.py\nrows.txt"})
    dry_run(JOB)
    write({"local.py": "a = 1", "rows.txt": "more"})
    warnings = real(AGAIN).err
    assert all(f"{name} has changed since the launch, and is not in" in warnings for name in ("local.py", "rows.txt"))


@pytest.mark.full
def test_after_a_failure_changed_code_has_to_be_chosen():
    write({"train.py": "1 / 0"})
    assert call("run", JOB).code == 1
    assert call("run --dry-run --resume auto --out run").code == 0
    write({"train.py": "print('fixed')"})
    refused = refusal("--resume auto --out run")
    assert "train.py changed" in refused and "--code current" in refused and "--code saved" in refused
    assert "ZeroDivisionError" in call(AGAIN, "--code saved").err
    assert call(AGAIN, "--code current").code == 0 and "fixed" in output()
    assert Path("run/earlier/code-1/code/train.py").read_text() == "1 / 0"


@pytest.mark.full
def test_launch_sh_by_hand_runs_the_copy_and_says_so():
    write({"train.py": "print('old')"})
    dry_run(JOB)
    write({"train.py": "print('newer')"})
    subprocess.run(["bash", "run/launch.sh"], check=True, env=os.environ)
    assert "old" in output().split() and "train.py has changed since the launch" in output()


@pytest.mark.parametrize("again", ["--resume auto --out {}/run", "--job {}/run/job.json --out again"])
@pytest.mark.parametrize("has_moved", [False, True])
def test_the_runs_own_config_is_read_from_another_folder_and_after_the_project_has_moved(again, has_moved):
    script = "import sys, helper\nprint('read', helper.value, *(open(it.split('=')[-1]).read() for it in sys.argv[1:]))"
    write({"src/train.py": script, "src/helper.py": "value = 'old'", "src/a.yaml": "old", "b.yaml": "old"}, "project")
    root = Path("project").absolute()
    with contextlib.chdir("project/src"):
        dry_run("--backend fsdp --out ../run --script train.py --code-root .. -- a.yaml", f"b={root}/b.yaml")
    place = Path("elsewhere/src")
    if has_moved:
        root = root.rename(Path("elsewhere").absolute())
    write({"src/helper.py": "value = 'new'", "src/a.yaml": "new", "b.yaml": "new"}, "elsewhere")
    with contextlib.chdir(place):
        result = real("run", again.format(root))
    assert "read old old old" in result.out, result.out + result.err
    assert ("takes its place" in result.err) == has_moved


def failed_in(project, out):
    script = (
        "import os, sys; print('read', open('prompt.txt').read(), os.getcwd()); sys.exit('FIXED' not in os.environ)"
    )
    write({"train.py": script, "prompt.txt": "old"}, project)
    with contextlib.chdir(project):
        assert real("run --backend fsdp --script train.py --out", out).code == 1
    return "run --env FIXED=1 --resume auto --out"


@pytest.mark.full
@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
@pytest.mark.parametrize("code", ["saved", "current"])
def test_a_run_follows_the_project_that_it_was_moved_or_copied_with(move, code):
    again = failed_in("first", "runs/a")
    move("first", "second")
    write({"second/prompt.txt": "new"})
    os.utime("second/prompt.txt", (1, 1))
    word = {"saved": "old", "current": "new"}[code]
    assert f"read {word} {Path('second').absolute()}" in real(again, "second/runs/a --code", code).out


def test_only_an_empty_folder_stands_in_for_a_project_that_is_gone():
    again = failed_in("project", "../run")
    shutil.rmtree("project")
    assert "in its new place, or in an empty folder" in real(again, "run --code saved").err
    Path("empty").mkdir()
    with contextlib.chdir("empty"):
        assert f"read old {Path.cwd()}" in real(again, "../run --code saved").out


def test_a_json_config_that_an_argument_names_is_served_before_it_was_ever_read():
    script = "import os, sys\nos.system('echo new > a.json')\nprint('read', open(sys.argv[1]).read())"
    write({"train.py": script, "a.json": "old"})
    assert "read old" in real("run", JOB, "-- a.json").out
