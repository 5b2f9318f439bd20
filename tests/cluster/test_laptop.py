"""`--on`, through a real sshd to a real Slurm, from a machine that shares no folder with them."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from uv import find_uv_bin

from launcher.store.run.handle import Handle
from tests.support import wheels
from tests.support.cluster import require
from tests.support.commands import ROOT, TINY, real, wait_until, words
from tests.support.laptop import PASSPHRASE, Laptop
from tests.support.manual import commands_in
from tests.support.projects import commit_all, copied, write
from tests.support.scripts import EXAMPLES, REPORT, done, losses

pytestmark = pytest.mark.wide
full = pytest.mark.full
JOB = f"--backend fsdp --device cpu --python {sys.executable} --script train.py"
QUEUED = f"{JOB} --partition main --memory 1G"
HELD = f"{QUEUED} --sbatch=--hold"
QUICK = REPORT + "import helper\nprint('value', helper.VALUE, sys.argv[1:])\nreport(step=1, loss=helper.VALUE)\n"
ENDLESS = REPORT + "for step in range(1, 3000):\n    report(step=step, loss=1)\n    time.sleep(0.2)\n"


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    require("ip", "gcc", "ssh", "sshd", "slurmctld", "slurmd", "munged", "sbatch", "fish")
    with contextlib.ExitStack() as stack:
        yield Laptop(stack, own=[tmp_path_factory.getbasetemp()])


@pytest.fixture
def laptop(machines):
    write({"train.py": QUICK, "helper.py": "VALUE = 1\n", ".gitignore": "runs/\n.state/\n*.local\n"})
    commit_all()
    yield machines
    machines.shape_link()
    machines.slurm.ask("scancel --partition=main")
    wait_until(machines.slurm.is_empty)


def home_of(handle):
    return Path(Handle.around(handle).home)


def state_of(laptop, run):
    return done(laptop.real("status --json", run)).json["state"]


def queued_jobs(laptop):
    return laptop.slurm.ask("squeue --noheader --format=%i").split()


def test_a_job_is_sent_submitted_and_followed_through_its_handle_over_one_login(laptop):
    write({"helper.py": "VALUE = 2\n", "new.yaml": "a: 1\n", "mine.local": "", ".env": "KEY=1\n"})
    nasty = ["two words", "$(touch x) `id` 'a' \"b\" \\ ! é"]
    submitted = done(
        laptop.real("run --on login --json --out runs/a", HELD, "--", nasty, f"--config={Path.cwd()}/new.yaml")
    ).json
    logins, home = laptop.logins(), home_of("runs/a")
    assert (submitted["out"], submitted["on"], submitted["home"]) == (f"{Path.cwd()}/runs/a", "login", str(home))
    assert copied(home) == [".gitignore", "helper.py", "new.yaml", "train.py"]
    assert "+VALUE = 2" in (home / "code.diff").read_text()

    write({"helper.py": "VALUE = 3\n"})
    second = done(laptop.real("run --on login --out runs/b", QUEUED))
    assert "Follow it with: gptlaunch status runs/b" in second.out
    assert "value 3" in done(laptop.real("logs runs/b --follow")).out
    laptop.slurm.ask("scontrol release", submitted["slurm_job"])
    assert f"value 2 {[*nasty, f'--config={home.parents[1]}/new.yaml']}" in done(laptop.real("logs runs/a -f")).out

    status = done(laptop.real("status runs/a --json")).json
    assert (status["state"], status["code"]["commit"], status["code"]["dirty"]) == ("completed", commit_of_head(), True)
    rows = done(laptop.real("list --json")).json["runs"]
    assert [(Path(row["out"]).name, row["on"], row["loss"]) for row in rows] == [("a", "login", 2), ("b", "login", 3)]
    assert [run["name"] for run in done(laptop.real("report runs/a runs/b --json")).json["runs"]] == ["a", "b"]
    assert list(done(laptop.real("diff runs/a runs/b --json")).json["code"]) == ["helper.py"]
    assert "pull runs/a" in laptop.real("generate runs/a --prompt x").err.replace(f"{Path.cwd()}/", "")
    assert laptop.logins() == logins


def commit_of_head():
    return subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True).stdout.strip()


def test_only_changes_are_sent_and_nothing_made_over_there_is_lost(laptop):
    Path("table.bin").write_bytes(os.urandom(3_000_000))
    write({"old/module.py": ""})
    done(laptop.real("doctor --on login:work", JOB))
    write({"other/train.py": ""})
    assert "another project" in laptop.real("doctor --on login:work --code-root other", JOB).err
    shutil.rmtree("other")
    there, before = laptop.home / "work", laptop.carried("up")
    write({"helper.py": "VALUE = 'edited there'", "output.txt": "kept"}, there)
    shutil.rmtree("old")
    again = done(laptop.real("doctor --on login:work --json", JOB))
    assert laptop.carried("up") - before < 50_000
    assert "helper.py had other content there" in again.json["warnings"][0] and again.json["warnings"][0] in again.err
    assert (there / "helper.py").read_text() == "VALUE = 1\n" and not (there / "old").exists()
    assert [path.read_text() for path in there.glob(".gptlaunch/replaced/*/*")] == ["VALUE = 'edited there'"]
    assert (there / "output.txt").read_text() == "kept"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (f"{QUEUED} -- --data set.local", "set.local is not on login. It does not travel"),
        pytest.param(f"{QUEUED} -- --data_dir text", "text/b.local is not on login", marks=full),
        ("--python {python} --data /scratch/none.bin", "On login: "),
        ("--backend fsdp --script train.py", "Give --requirements FILE"),
    ],
)
def test_a_refusal_names_the_machine_and_leaves_no_handle(laptop, options, message):
    write({"set.local": "data", "text/a.txt": "", "text/b.local": ""})
    refused = laptop.real("run --on login --out runs/a", options.replace("{python}", sys.executable))
    assert refused.code == 2 and message in refused.err and "On login: " in refused.err
    assert not Path("runs/a").exists() and not queued_jobs(laptop)


@full
def test_paths_that_the_host_has_or_that_the_script_makes_are_not_refused(laptop):
    write({"text/a.txt": "", "text/sample.local": "", "exp.local/old": ""})
    write({"corpus.txt": ""}, home := laptop.folder / "home")
    write({"corpus.txt": "", "own/text/whole.jsonl": ""}, laptop.home)
    write({"a.yaml": "data: text/sample.local\noutput_dir: exp.local\n"})
    arguments = "-- --config a.yaml --data_dir text --work_dir exp.local --eval_file '~/corpus.txt'"
    launched = done(laptop.real("run --on login:own --out runs/a", HELD, arguments, env={"HOME": str(home)}))
    assert "text/sample.local is not on login" in launched.err and "exp.local is not on" in launched.err
    assert "corpus.txt is not" not in launched.err and launched.err.count("In a.yaml, ") == 1
    assert f"{laptop.home}/corpus.txt" in (home_of("runs/a") / "job.json").read_text()
    for mistake in ("--out runs/a", "--after runs/a", "--job runs/a/job.json", "--on login:other --out runs/a"):
        assert "stands for a run" in laptop.real("run", mistake, JOB).err
    shutil.rmtree(home_of("runs/a"))
    assert "On login: " in laptop.real("status runs/a").err


@full
def test_a_command_that_names_its_script_indirectly_runs_todays_code(laptop):
    write({"other.py": QUICK})
    varied = JOB.replace("--script train.py", "--vary script=train.py,other.py")
    done(laptop.real("compare --on login --out sweep", varied))
    done(laptop.real("run --on login --out runs/a", JOB))
    write({"helper.py": "VALUE = 2\n"})
    assert "value 2" in done(laptop.real("run --on login --job runs/a/job.json --code current --out runs/b")).out

    write({"helper.py": "VALUE = 3\n"})
    folder = home_of("runs/a").parents[1]
    write({"there.toml": 'script = "train.py"\n'}, folder)
    write({".gitignore": "runs/\n.state/\nother.py\n", "other.py": "private"})
    subprocess.run(words("git rm --cached --ignore-unmatch other.py"), check=True)
    assert "value 3" in done(laptop.real("run --on login --job there.toml", JOB.replace("--script train.py", ""))).out
    assert not (folder / "other.py").exists()


@full
def test_a_file_of_a_home_folder_stays_here_once_it_is_ignored(laptop):
    shutil.rmtree(".git")
    write({"texts/a.txt": "Some text. " * 100, "texts/notes.txt": "public", "b.txt": "More text. " * 100})
    env, command = {"HOME": os.getcwd()}, "prepare --on login:loose --tokenizer bytes"
    done(laptop.real(command, "texts --out t", env=env))
    write({"texts/.gitignore": "notes.txt", "texts/notes.txt": "private", "texts/a.txt": "newer"})
    done(laptop.real(command, "b.txt --out b", env=env))
    there = laptop.home / "loose/texts"
    assert [(there / name).read_text() for name in ("a.txt", "notes.txt")] == ["newer", "public"]


@full
def test_an_absolute_link_into_the_project_leads_to_the_hosts_file(laptop):
    write({"configs/a.yaml": "a: 1"})
    Path("configs/current.yaml").symlink_to(Path("configs/a.yaml").absolute())
    done(laptop.real("doctor --on login:linked", JOB))
    assert (laptop.home / "linked/configs/current.yaml").resolve() == laptop.home / "linked/configs/a.yaml"


@full
def test_a_command_is_repeated_once_its_run_is_known_and_a_long_one_holds_no_other_up(laptop):
    write({"train.py": ENDLESS})
    for _ in range(2):
        with laptop.started("run --on login --resume auto --out runs/a", JOB) as process:
            wait_until(lambda: laptop.real("status runs/a --json").json.get("state") == "running")
            laptop.cut_link()
            assert process.wait(30) == 1 and "not started twice" not in process.stderr.read()
        done(laptop.real("stop runs/a"))

    os.mkfifo(slow := laptop.home / "slow.txt")
    with laptop.started("prepare --on login --out data/t --tokenizer bytes", slow) as process:
        with slow.open("w") as text:
            done(laptop.real("run --on login --out runs/b", HELD, timeout=30))
            text.write("Some text. " * 100)
        assert process.wait(30) == 0


def test_a_secret_reaches_the_ranks_and_neither_a_disk_nor_a_command_line(laptop):
    write(
        {
            "train.py": REPORT
            + "report(step=1, loss=len(os.environ['MY_TOKEN'] + os.environ['HF_TOKEN']))\ntime.sleep(60)"
        }
    )
    secrets = {"MY_TOKEN": "a1b2c3d4e5f6", "HF_TOKEN": "hf_0123456789abcdefghij"}
    done(laptop.real("run --on login --detach --out runs/a --env MY_TOKEN", JOB, env=secrets))
    assert wait_until(lambda: laptop.real("status runs/a --json").json["last"])["loss"] == 35
    assert not [line for line in laptop.leftovers() for value in secrets.values() if value in line]
    done(laptop.real("stop runs/a"))
    places = [".", laptop.home / "gptlaunch", laptop.home / ".local/share/gptlaunch/commands"]
    assert subprocess.run(words("grep -rlF", *(f"-e {value}" for value in secrets.values()), places)).returncode == 1


def test_a_job_outlives_the_link_and_a_follower_and_stops_for_ctrl_c(laptop):
    write({"train.py": ENDLESS})
    with laptop.started("run --on login --out runs/a", JOB) as process:
        wait_until(lambda: Handle.around("runs/a") and (home_of("runs/a") / "metrics.jsonl").exists())
        laptop.cut_link()
        assert process.wait(30) == 1 and "The job goes on" in process.stderr.read()
    with laptop.started("logs runs/a --follow") as process:
        time.sleep(1.5)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    assert state_of(laptop, "runs/a") == "running"
    assert "train.py" in done(laptop.real("stacks runs/a")).out
    assert done(laptop.real("stop runs/a --json")).json["state"] == "interrupted"
    wait_until(lambda: not laptop.leftovers(), 20)

    assert "use --resume auto --out runs/a." in laptop.real("run --resume runs/a").err
    with laptop.started("run --resume auto --out runs/a") as process:
        wait_until(lambda: process.poll() is not None or state_of(laptop, "runs/a") == "running")
        assert process.poll() is None, process.stderr.read()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert state_of(laptop, "runs/a") == "interrupted"


@pytest.mark.parametrize("out", ["", pytest.param("--out runs/a", marks=full)])
def test_a_link_that_is_cut_as_the_job_is_submitted_never_submits_it_twice(laptop, out):
    waiting = laptop.home / "submitting"
    slow = laptop.folder / "far/bin/sbatch"
    slow.write_text(f'#!/bin/sh\ntouch {waiting}; sleep 1; exec /usr/bin/sbatch "$@"\n')
    slow.chmod(0o755)
    with laptop.started("run --on login --json", out, HELD) as process:
        wait_until(waiting.exists)
        laptop.cut_link()
        assert process.wait(30) == 1 and "nothing is started twice" in process.stderr.read()
    write({"helper.py": "VALUE = 2\n"})
    again = done(laptop.real("run --on login --json", out, HELD))
    assert "have changed since" in again.json["warnings"][0]
    slow.unlink()
    waiting.unlink()
    assert [again.json["slurm_job"]] == queued_jobs(laptop) and "not started twice" in again.err
    assert state_of(laptop, again.json["out"]) == "queued"
    assert laptop.real("run --on login --json", out, HELD).code == (2 if out else 0)


def test_a_link_that_is_cut_while_files_are_sent_changes_nothing_and_the_rest_follows(laptop):
    done(laptop.real("doctor --on login:cut", JOB))
    write({"helper.py": "VALUE = 2\n"})
    for number in range(8):
        Path(f"part-{number}.bin").write_bytes(os.urandom(1_000_000))
    laptop.shape_link(up=6_000_000)
    assert laptop.real("run --on login:cut --out runs/a", HELD).code == 1
    assert (laptop.home / "cut/helper.py").read_text() == "VALUE = 1\n" and not queued_jobs(laptop)
    laptop.shape_link()
    before = laptop.carried("up")
    done(laptop.real("run --on login:cut --out runs/a", HELD))
    assert laptop.carried("up") - before < 5_000_000 and len(queued_jobs(laptop)) == 1
    for path in (*Path().glob("*.bin"), Path("helper.py")):
        assert (home_of("runs/a") / "code" / path).read_bytes() == path.read_bytes()


def test_a_pull_that_is_cut_leaves_no_folder_and_goes_on(laptop):
    saves = "open(os.path.dirname(os.environ['GPTLAUNCH_JOB']) + '/weights.pt', 'wb').write(os.urandom(20_000_000))"
    write({"train.py": f"{QUICK}{saves}"})
    done(laptop.real("run --on login --out runs/a", JOB))
    laptop.shape_link(down=12_000_000)
    assert laptop.real("pull runs/a --out results").code == 1 and not Path("results").exists()
    laptop.shape_link()
    assert done(laptop.real("pull runs/a --out results --json")).json["fetched_bytes"] < 12_000_000
    assert Path("results/weights.pt").read_bytes() == (home_of("runs/a") / "weights.pt").read_bytes()
    assert done(laptop.real("pull runs/a --out results --json")).json["fetched_bytes"] == 0
    write({"results/launch.sh": "mine", "results/weights.pt": "mine"})
    write({"weights.pt": "newer"}, home_of("runs/a"))
    (home_of("runs/a") / "final").symlink_to(laptop.wheels)
    warnings = " ".join(done(laptop.real("pull runs/a --out results --json")).json["warnings"])
    kept = [Path("results", name).read_text() for name in ("launch.sh", ".replaced/1/weights.pt", "weights.pt")]
    assert kept == ["mine", "mine", "newer"] and "final is a link" in warnings and "saved no model" in warnings
    assert state_of(laptop, "results") == "completed" and not list(Path().glob(".results*"))
    assert "something other" in laptop.real("pull runs/a --out .git").err


@full
def test_a_link_that_is_cut_while_gptlaunch_or_an_environment_is_installed_leaves_nothing_half_done(laptop):
    shutil.rmtree(laptop.home / ".local/share/gptlaunch", ignore_errors=True)
    versions = laptop.home / ".local/share/gptlaunch/versions"
    laptop.shape_link(up=5_000_000)
    assert laptop.real("doctor --on login", JOB).code == 1
    assert not list(versions.glob("[!.]*"))
    laptop.shape_link()
    with laptop.started("doctor --on login", JOB) as process:
        wait_until(lambda: list(versions.glob(".*/environment")))
        laptop.cut_link()
        assert process.wait(30) == 1
    done(laptop.real("doctor --on login", JOB))
    assert len([path for path in versions.iterdir() if path.is_dir() and not path.is_symlink()]) == 1

    wheels.pack(["torch"], laptop.wheels)
    write({"requirements.txt": "torch\n"})
    job = "run --on login --requirements requirements.txt --wait " + QUEUED.replace(f"--python {sys.executable}", "")
    with laptop.started(job) as process:
        wait_until(lambda: list(versions.parent.glob("environments/.*/pyvenv.cfg")))
        laptop.cut_link()
        assert process.wait(30) == 1
    assert "value 1" in done(laptop.real(job)).out
    assert len(done(laptop.real("list --json")).json["runs"]) == 1


@full
def test_a_sweep_has_one_handle_for_its_variants(laptop):
    write({"train.py": REPORT + "report(step=1, loss=float(sys.argv[1]))"})
    done(laptop.real("compare --on login --out sweep --wait", QUEUED, "--vary a=3,2 -- {a}"))
    done(laptop.real("compare --out sweep --wait", QUEUED, "--vary a=3,2,1 -- {a}"))
    assert done(laptop.real("status sweep --json")).json["best"] == "a=1"
    assert done(laptop.real("status sweep/a-2 --json")).json["last"]["loss"] == 2
    assert [one["best"] for one in done(laptop.real("list --json")).json["comparisons"]] == ["a=1"]
    assert len(done(laptop.real("report sweep --json")).json["runs"]) == 3
    done(laptop.real("pull sweep --out results"))
    assert done(laptop.real("status results --json")).json["best"] == "a=1"


@full
def test_data_is_prepared_and_trained_on_over_there_and_goes_on_here(laptop):
    wheels.pack(["torch", "deepspeed", "tensorboard", "plotly", "transformers", "peft"], laptop.wheels)
    write({"text/a.txt": "The quick brown fox. " * 500, "unrelated.txt": ""})
    assert "--on login --data" in done(laptop.real("prepare --on login text --out data/t --tokenizer bytes")).out
    job = f"{TINY} --backend fsdp --device cpu --steps 4 --data data/t --partition main --wait --out runs/a"
    done(laptop.real("run --on login", job, timeout=900))
    assert not (home_of("runs/a").parents[1] / "unrelated.txt").exists()
    done(laptop.real("run --resume runs/a --steps 6 --wait"))
    assert done(laptop.real("pull runs/a --out results --json")).json["result"].endswith("step-6")
    assert done(laptop.real("generate results --prompt The --max-tokens 4 --json")).json["text"]

    assert done(laptop.real("eval --on login runs/a --data text/a.txt --json")).json["loss"] > 0
    exported = done(laptop.real("export --on login runs/a --out model --partition main --wait --json")).json["out"]
    done(laptop.real("pull", exported, "--out exported"))
    assert Path("exported/result/config.json").is_file()
    task = done(laptop.real("prepare --on login text --out text --tokenizer bytes --launcher local --json")).json["out"]
    assert done(laptop.real("pull", task, "--out prepared --json")).json["result"] is None


@full
def test_the_head_of_a_hostfile_is_reached_through_a_jump_host(laptop):
    write({"hosts": "direct slots=1\nsecond slots=1\n"})
    done(laptop.real("run --on behind --hostfile hosts --out runs/a", JOB))
    assert "value 1" in done(laptop.real("logs runs/a --rank 1")).out

    write({"train.py": ENDLESS})
    assert (
        done(laptop.real("run --on behind --hostfile hosts --out runs/b --detach --json", JOB)).json["on"] == "behind"
    )
    laptop.cut_link()
    wait_until(lambda: len(losses(home_of("runs/b"))) > 10)
    assert done(laptop.real("stop runs/b --json")).json["state"] == "interrupted"
    wait_until(lambda: not laptop.leftovers(), 20)


@full
def test_the_guide_takes_a_trl_script_to_a_host_that_has_only_a_python(laptop):
    write_trl_project(laptop)
    large, small = "gpu --gpus 8 --memory 200G", "main --gpus 2 --device cpu --memory 3G --steps 300"
    shown = {}
    for line in commands_in(ROOT / "docs/laptop.md", "gptlaunch"):
        command = line.removeprefix("gptlaunch ")
        if large in command:
            command = f"{command.replace(large, small)} -- --model_name base"
        if command.startswith("stop"):
            with laptop.started("logs runs/a --follow") as follower:
                cut_at = wait_until(lambda: losses(home_of("runs/a")), 300)
                laptop.cut_link()
                assert follower.wait(30) == 1
            wait_until(lambda at=cut_at: len(losses(home_of("runs/a"))) > len(at))
        shown[command.split()[0]] = done(laptop.real(command, timeout=900))
    status = done(laptop.real("status results --json")).json
    assert [attempt["ended_by"] for attempt in status["attempts"]] == ["stop", "completed"]
    assert "login" in shown["doctor"].out and "this machine" not in shown["doctor"].out
    assert list(losses("results")) == list(range(1, 301))
    trained, untrained = answers_of(home_of("runs/a") / "model")
    assert trained != untrained and trained.strip() in shown["generate"].out
    assert str(laptop.home) in (home_of("runs/a") / "launch.sh").read_text()
    assert sys.prefix not in (home_of("runs/a") / "launch.sh").read_text()


def answers_of(adapter):
    """What peft itself answers to the guide's question, with the host's adapter and without it."""
    import peft
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    question = [{"role": "user", "content": "What is the capital of Peru?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained("base"), adapter)
    for context in (contextlib.nullcontext, model.disable_adapter):
        with context():
            tokens = model.generate(**prompt, max_new_tokens=20, do_sample=False, eos_token_id=tokenizer.eos_token_id)
        yield tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def write_trl_project(laptop):
    """A tiny model that has learnt nothing, the example, and a lock of the host's wheels."""
    import transformers

    needed = ["torch", "trl", "peft"]
    wheels.pack(needed, laptop.wheels)
    shutil.copy(EXAMPLES / "trl_lora_chat.py", "sft.py")
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained("base")
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.set_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.2, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained("base")
    python = "{}.{}".format(*sys.version_info)
    Path("pyproject.toml").write_text(
        f'[project]\nname = "mine"\nversion = "1"\nrequires-python = "=={python}.*"\ndependencies = {needed}\n'
        f"[tool.uv]\nenvironments = [\"sys_platform == 'linux' and platform_machine == '{os.uname().machine}'\"]\n"
    )
    subprocess.run(words(find_uv_bin(), "lock --offline --no-index --find-links", laptop.wheels), check=True)


def test_a_passphrase_is_asked_for_once(laptop):
    asking = laptop.folder / "ask"
    asking.write_text(f"#!/bin/sh\necho asked >> {Path.cwd()}/questions.local; echo {PASSPHRASE}\n")
    asking.chmod(0o755)
    env = {"SSH_ASKPASS": str(asking), "SSH_ASKPASS_REQUIRE": "force"}
    done(laptop.real("run --on guarded --out runs/a", HELD, env=env))
    for command in ("status runs/a", "stop runs/a", "pull runs/a --out results"):
        done(laptop.real(command, env=env))
    assert Path("questions.local").read_text() == "asked\n"


def test_a_host_that_cannot_be_reached_is_named_with_sshs_own_words(laptop):
    refused = laptop.real("run --on unknown-key --out runs/a --json", JOB)
    assert refused.code == 1 and "Host key verification failed" in refused.json["errors"][0]
    Handle(Path("runs/b").absolute(), "unknown-key", "/a/b", "/a", os.getcwd()).write()
    assert [row["state"] for row in done(laptop.real("list --json")).json["runs"]] == ["unreachable"]


def test_only_inputs_that_stay_behind_are_named():
    rows = json.dumps([{"image": f"images.local/{number}"} for number in range(50)])
    write({f"images.local/{number}": "" for number in range(50)})
    write({"train.py": "", "train.local": "", "rows.json": rows, "data/a.txt": "", ".gitignore": "*.local"})
    for name, target in {"linked": "/usr/share", "data/b.txt": "a.txt", "current": "data"}.items():
        Path(name).symlink_to(target)
    commit_all()
    dry = "--on nowhere --dry-run --json"
    arguments = "--data_path rows.json --data_dir linked --train_dir data --eval_dir current"
    warnings = done(real("run", dry, "--script train --", arguments)).json["warnings"]
    staying = [warning.partition(" does not travel")[0] for warning in warnings if "has to be on" in warning]
    assert staying == ["In rows.json, images.local/0", "The script's linked"]
    write({"b.txt": "Some text. " * 9000, "c.txt": "More text. " * 9000})
    assert done(real("compare", dry, "--vary data=b.txt,c.txt")).json["sent"] == ["b.txt", "c.txt"]


@pytest.mark.parametrize("options", [["--variant", "--job j.toml"], ["--vary=--script=a.py,b.py"]])
def test_a_sweep_whose_variants_name_the_script_takes_the_whole_project(options):
    write({"a.py": "", "b.py": "", "helper.py": "", "j.toml": 'script = "a.py"'})
    commit_all()
    shown = done(real("compare --on nowhere --dry-run --json", options, "--vary a=1,2 -- {a}")).json
    assert "helper.py" in shown["sent"]


@pytest.mark.parametrize(
    "options", ["--script=~/{}/train.py", "--script train.py -- --config=~/{}/a.yaml", "--job j.toml"]
)
def test_a_path_from_the_home_folder_that_means_two_files_is_refused(options):
    name, env = Path.cwd().name, {"HOME": str(Path.cwd().parent)}
    write({"train.py": "", "a.yaml": "", "j.toml": f'script = "~/{name}/train.py"'})
    commit_all()
    refused = real("run --on nowhere --dry-run", options.format(name), env=env)
    assert refused.code == 2 and "is another place on nowhere" in refused.err
    done(real(f"run --on nowhere:{name} --dry-run", options.format(name), env=env))


def test_a_package_travels_whole_for_its_environment():
    write({"pyproject.toml": '[project]\nname = "mine"\n[build-system]\n', "src/mine/__init__.py": ""})
    commit_all()
    shown = done(real("run --on nowhere --dry-run --json --requirements pyproject.toml")).json
    assert "src/mine/__init__.py" in shown["sent"]


def test_a_dry_run_contacts_no_host(laptop):
    before = laptop.logins()
    shown = done(
        laptop.real("run --on direct --dry-run --json --out runs/a --gpus 8 --partition gpu --script train.py")
    ).json
    assert (
        shown["sent"] == [".gitignore", "helper.py", "train.py"] and "--gpus-per-node=8" in shown["files"]["job.sbatch"]
    )
    assert laptop.logins() == before and not Path("runs").exists()
    write({"text/a.txt": "", "text/b.local": ""})
    warned = done(laptop.real("run --on direct --dry-run --script train.py --requirements nope.txt -- --data text")).err
    assert "text/b.local does not travel" in warned and "nope.txt is no file here" in warned
